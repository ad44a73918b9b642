"""Runs an automaton on the host, a byte at a time."""

from jaxspec.processors.automata import START


def read(automaton, text, state=START, stack=()):
    for byte in text:
        moved = automaton.moves[state, byte]
        if automaton.opens[moved]:
            stack = (*stack, state)
        elif automaton.exits[moved]:
            moved, stack = automaton.moves[stack[-1], automaton.exits[moved]], stack[:-1]
        state = moved
    return state, stack
