"""Finite automata for regular expressions: over bytes by outlines-core, then over tokens."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

# A symbol that leads to DEAD is banned.
DEAD, START = 0, 1
_BYTES = 256


class Automaton(NamedTuple):
    """A deterministic one, in which an accepting state can be reached from all but `DEAD`."""

    moves: Int[np.ndarray, "states symbols"]
    accepts: Bool[np.ndarray, " states"]


def outlines() -> ModuleType:
    try:
        import outlines_core
    except ImportError as error:
        raise ImportError(
            'constraints need outlines-core; install the extra "jaxspec-llm[constraints]"'
        ) from error
    return outlines_core


def over_bytes(pattern: str) -> Automaton:
    """Accepts the UTF-8 of each text that the pattern matches in full."""
    library = outlines()
    alphabet = library.Vocabulary(_BYTES, {bytes([byte]): [byte] for byte in range(_BYTES)})
    # Without the closing anchor, "1|10" would stop at its first match. outlines-core refuses
    # an anchor that can come first, so a line break is put there, and skipped.
    try:
        index = library.Index(rf"\n(?m:{pattern})\z", alphabet)
    except ValueError as error:
        raise ValueError(
            f"the pattern {pattern!r:.80} is malformed, matches nothing, or needs look-around, "
            "back-references or word boundaries"
        ) from error
    edges = index.get_transitions()
    start = edges[index.get_initial_state()][ord("\n")]
    numbers = {state: n for n, state in enumerate(dict.fromkeys([start, *edges]), START)}
    moves = np.zeros((START + len(numbers), _BYTES + 1), np.int32)
    for state, row in edges.items():
        moves[numbers[state], list(row)] = [numbers.get(after, DEAD) for after in row.values()]
    accepts = np.zeros(len(moves), bool)
    accepts[[numbers[state] for state in index.get_final_states()]] = True
    return _trimmed(moves[:, :_BYTES], accepts)


def over_tokens(
    automaton: Automaton, pieces: Sequence[bytes]
) -> tuple[Automaton, Int[np.ndarray, " vocab"]]:
    """The same language, and each token's symbol. Symbol 0 is for a token that is never allowed.

    Tokens that move every state alike share a symbol, which keeps the table hundreds of times
    smaller than one with a column for each token.
    """
    states = np.arange(len(automaton.moves), dtype=np.int32)
    columns = [np.zeros_like(states), states]
    known = {column.tobytes(): symbol for symbol, column in enumerate(columns)}

    @functools.cache
    def then(symbol: int, byte: int) -> int:
        column = automaton.moves[columns[symbol], byte]
        if (found := known.setdefault(column.tobytes(), len(columns))) == len(columns):
            columns.append(column)
        return found

    found = [functools.reduce(then, piece, 1) if piece else 0 for piece in pieces]
    used, symbols = np.unique([0, *found], return_inverse=True)
    moves = np.stack([columns[symbol] for symbol in used], axis=1)
    return _trimmed(moves, automaton.accepts), symbols[1:].astype(np.int32)


def _trimmed(moves: np.ndarray, accepts: np.ndarray) -> Automaton:
    """Bans each move after which no text could be accepted, and drops the unreachable ones."""
    sources, targets = np.divmod(
        np.unique((np.arange(len(moves))[:, None] * len(moves) + moves)[moves != DEAD]), len(moves)
    )

    def closure(marked: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
        while (new := marked[tails] & ~marked[heads]).any():
            marked[heads[new]] = True
        return marked

    live = closure(accepts.copy(), targets, sources)
    live &= closure(np.arange(len(moves)) == START, sources, targets)
    return Automaton(np.where(live[:, None] & live[moves], moves, DEAD), accepts & live)
