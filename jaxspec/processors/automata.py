"""Automata over bytes, such as a regular expression's by outlines-core, and then over tokens."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxspec.utils.chunks import round_up

# A symbol that leads to DEAD is banned.
DEAD, START = 0, 1
BYTES = 256
_MOST_MOVES = 2**28  # 1 GiB


class Automaton(NamedTuple):
    """A deterministic pushdown automaton. A regular expression's never uses its stack.

    Attributes:
        moves: The next state.
        accepts: Whether the text may end in a state.
        opens: A move to such a state pushes the state that it leaves.
        exits: Where not 0, a move to the state pops another, and goes on from that by this symbol.
    """

    moves: Int[np.ndarray, "states symbols"]
    accepts: Bool[np.ndarray, " states"]
    opens: Bool[np.ndarray, " states"]
    exits: Int[np.ndarray, " states"]


class Spellings(NamedTuple):
    """Each token as symbols: one for each byte that may push or pop, and one for each run between.

    Attributes:
        classes: Tokens of one class are spelt alike. Those of class 0 are never allowed.
        symbols: Each class's, padded with 0.
    """

    classes: Int[np.ndarray, " vocab"]
    symbols: Int[np.ndarray, "classes length"]


def over_bytes(pattern: str) -> Automaton:
    """Accepts the UTF-8 of each text that the pattern matches in full."""
    try:
        import outlines_core
    except ImportError as error:
        raise ImportError(
            'regex needs outlines-core; install the extra "jaxspec-llm[constraints]"'
        ) from error
    alphabet = outlines_core.Vocabulary(BYTES, {bytes([byte]): [byte] for byte in range(BYTES)})
    # Without the closing anchor, "1|10" would stop at its first match. outlines-core refuses
    # an anchor that can come first, so a line break is put there, and skipped.
    try:
        index = outlines_core.Index(rf"\n(?m:{pattern})\z", alphabet)
    except ValueError as error:
        raise ValueError(
            f"the pattern {pattern!r:.80} is malformed, matches nothing, or needs look-around, "
            "back-references or word boundaries"
        ) from error
    edges = index.get_transitions()
    start = edges[index.get_initial_state()][ord("\n")]
    numbers = {state: n for n, state in enumerate(dict.fromkeys([start, *edges]), START)}
    moves = np.zeros((START + len(numbers), BYTES + 1), np.int32)
    for state, row in edges.items():
        moves[numbers[state], list(row)] = [numbers.get(after, DEAD) for after in row.values()]
    accepts, opens = np.zeros((2, len(moves)), bool)
    accepts[[numbers[state] for state in index.get_final_states()]] = True
    return Automaton(moves[:, :BYTES], accepts, opens, np.zeros(len(moves), np.int32))


def over_tokens(automaton: Automaton, pieces: Sequence[bytes]) -> tuple[Automaton, Spellings]:
    """The same language, without the moves after which the tokens could not finish a text.

    Runs of bytes that move every state alike share a symbol, which keeps the table hundreds of
    times smaller than one with a column for each token.
    """
    size = len(automaton.moves)
    # A column is stored as the states that it does not ban, above where it takes them.
    columns = [np.zeros((2, 0), np.int32), np.tile(np.arange(size, dtype=np.int32), (2, 1))]
    known = {column.tobytes(): symbol for symbol, column in enumerate(columns)}

    @functools.cache
    def then(symbol: int, byte: int) -> int:
        sources, targets = columns[symbol]
        targets = automaton.moves[targets, byte]
        column = np.stack([sources, targets])[:, targets != DEAD]
        if (found := known.setdefault(column.tobytes(), len(columns))) == len(columns):
            columns.append(column)
            check_size(size, len(columns) // 2)  # some are only the starts of tokens
        return found

    @functools.cache
    def spell(run: bytes) -> int:
        return functools.reduce(then, run, 1)

    runs = re.compile(rb'[][{}"]|[^][{}"]+' if automaton.opens.any() else rb"(?s).+")
    spelt = [tuple(map(spell, runs.findall(piece))) for piece in pieces]
    numbers: dict[tuple[int, ...], int] = {(): 0}
    classes = [numbers.setdefault(() if 0 in each else each, len(numbers)) for each in spelt]
    # Banned tokens count too, so that schemas share this size and their compiled programs.
    length = max([1, *map(len, spelt)])
    symbols = np.array([each + (0,) * (length - len(each)) for each in numbers])
    exits = [then(1, column) if column else 0 for column in automaton.exits.tolist()]
    used, renamed = np.unique([*symbols.flat, *exits], return_inverse=True)
    symbols, exits_ = np.split(renamed.astype(np.int32), [symbols.size])
    check_size(size, len(used))
    trimmed = _trimmed(automaton._replace(exits=exits_), [columns[symbol] for symbol in used])
    return trimmed, Spellings(np.array(classes, np.int32), symbols.reshape(-1, length))


def check_size(num_states: int, num_symbols: int) -> None:
    if round_up(num_states) * round_up(num_symbols) > _MOST_MOVES:
        raise ValueError(
            f"the constraint is too large: a table of {num_states} states and at least "
            f"{num_symbols} kinds of token would take over 1 GiB"
        )


def _reachable(marked: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """The states that are marked, or to which edges lead from one that is."""
    order = np.argsort(tails, kind="stable")
    starts, heads = np.searchsorted(tails[order], np.arange(len(marked) + 1)), heads[order]
    seen, pending = np.zeros_like(marked), np.flatnonzero(marked).tolist()
    while pending:
        if not seen[state := pending.pop()]:
            seen[state] = True
            targets = heads[starts[state] : starts[state + 1]]
            pending += targets[~seen[targets]].tolist()
    return seen


def _trimmed(automaton: Automaton, columns: list[np.ndarray]) -> Automaton:
    """Tabulates the columns, without the dead ends and the states that no tokens reach."""
    _, accepts, opens, exits = automaton
    sources, targets = np.concatenate(columns, axis=1)
    symbols = np.repeat(np.arange(len(columns)), [column.shape[1] for column in columns])
    while True:
        reached = _reachable(np.arange(len(accepts)) == START, sources, targets)
        # There is no return from an exit that the tokens cannot reach.
        kept = ~np.isin(symbols, np.setdiff1d(exits, exits[reached]))
        if kept.all():
            break
        sources, targets, symbols = sources[kept], targets[kept], symbols[kept]
    # A caller gets to its end by the return, and not by the push.
    stays = ~opens[targets]
    live = reached & _reachable(accepts | (exits > 0), targets[stays], sources[stays])
    moves = np.zeros((len(accepts), len(columns)), np.int32)
    moves[sources, symbols] = np.where(live[sources] & live[targets], targets, DEAD)
    return Automaton(moves, accepts & live, opens, exits)
