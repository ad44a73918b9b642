"""A recursive transition network over bytes, and its subset construction.

Each string, array or object is a rule that its opening byte calls. That byte alone says when to
push, so the network is a visibly pushdown automaton, which can be made deterministic (Alur and
Madhusudan, 2004). A rule is stored once however often it is used, and may call itself.
"""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxspec.processors import automata
from jaxspec.processors.automata import BYTES, START, Automaton

# A set of bytes or of code points, with one bit for each.
Bits = int

_MOST_WORK = 4_000_000


class Fragment(NamedTuple):
    """An automaton to copy into a grammar. It leads from state 0 to state 1."""

    edges: list[tuple[int, Bits, int]]
    size: int


def bits(members: Iterable[int]) -> Bits:
    return sum(1 << member for member in set(members))


def flags(members: Bits, size: int) -> np.ndarray:
    packed = np.frombuffer(members.to_bytes(size // 8, "little"), np.uint8)
    return np.unpackbits(packed, bitorder="little").astype(bool)


def partition(sets: Sequence[Bits]) -> list[tuple[Bits, tuple[int, ...]]]:
    """The regions of the sets' Venn diagram, each with the indices of the sets that cover it."""
    regions: list[tuple[Bits, tuple[int, ...]]] = [(-1, ())]
    for index, members in enumerate(sets):
        inside = [(region & members, (*owners, index)) for region, owners in regions]
        outside = [(region & ~members, owners) for region, owners in regions]
        regions = [each for each in inside + outside if each[0]]
    return [each for each in regions if each[1]]


class Budget:
    """Counts work, in steps of about a microsecond, so that a refusal is the same everywhere."""

    def __init__(self) -> None:
        self.left = _MOST_WORK

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise ValueError(
                "the schema is too large for an automaton; lower or drop its largest maxLength, "
                "minLength, maxItems or minItems, or simplify its patterns, enums and unions"
            )


class Grammar:
    """A text leads from `START_TEXT` to `END_TEXT`, and a rule from its entry to the next state."""

    START_TEXT, END_TEXT = 0, 1

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.edges: list[list[tuple[Bits, int]]] = [[], []]
        self.skips: dict[int, list[int]] = collections.defaultdict(list)
        self.calls: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        self.openers: dict[int, Bits] = {}

    def state(self) -> int:
        self.budget.spend(5)
        self.edges.append([])
        return len(self.edges) - 1

    def skip(self, source: int, target: int) -> None:
        self.skips[source].append(target)

    def text(self, source: int, text: bytes, target: int | None = None) -> int:
        for byte in text:
            self.edges[source].append((1 << byte, source := self.state()))
        if target is not None:
            self.skip(source, target)
        return source

    def copy(self, source: int, fragment: Fragment, target: int) -> None:
        states = [source, target, *(self.state() for _ in range(fragment.size - 2))]
        self.budget.spend(len(fragment.edges))
        for tail, members, head in fragment.edges:
            self.edges[states[tail]].append((members, states[head]))

    def rule(self, opener: bytes) -> int:
        """A new rule's entry, to which no edge may lead. Its closing byte leads to `entry + 1`."""
        entry, _ = self.state(), self.state()
        self.openers[entry] = bits(opener)
        return entry

    def call(self, source: int, entry: int, target: int) -> None:
        self.budget.spend(1)
        self.calls[source].append((entry, target))

    def live_states(self) -> set[int]:
        """Those from which their rule, or the text, can end."""
        sources, callers = collections.defaultdict(list), collections.defaultdict(list)
        for source, edges in enumerate(self.edges):
            for target in [target for _, target in edges] + self.skips.get(source, []):
                sources[target].append(source)
        for source, calls in self.calls.items():
            for entry, target in calls:
                callers[entry].append((source, target))
                callers[target].append((source, entry))
        live, pending = set(), [self.END_TEXT, *(entry + 1 for entry in self.openers)]
        while pending:
            if (state := pending.pop()) not in live:
                live.add(state)
                pending += sources.get(state, ())
                pending += [source for source, other in callers.get(state, ()) if other in live]
        return live


class _Subsets:
    """Numbers the sets of live states that the construction meets, and yields each once."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar, self.live = grammar, grammar.live_states()
        self.found: list[frozenset[int]] = [frozenset()]
        self.numbers = {frozenset[int](): automata.DEAD}

    def number(self, states: Iterable[int]) -> int:
        kernel = frozenset(states)
        if (number := self.numbers.get(kernel)) is None:
            subset = self._closure(kernel)
            number = self.numbers[kernel] = self.numbers.setdefault(subset, len(self.found))
            if number == len(self.found):
                self.found.append(subset)
        return number

    def __iter__(self) -> Iterator[tuple[int, frozenset[int]]]:
        return enumerate(self.found)  # which grows meanwhile

    def _closure(self, kernel: frozenset[int]) -> frozenset[int]:
        grammar = self.grammar
        seen, pending = set(), list(kernel)
        while pending:
            if (state := pending.pop()) in self.live and state not in seen:
                seen.add(state)
                pending += grammar.skips.get(state, ())
        grammar.budget.spend(len(seen))
        # A state that only skips tells no two subsets apart.
        return frozenset(
            state
            for state in seen
            if grammar.edges[state]
            or state not in grammar.skips
            or state in grammar.calls
            or state in grammar.openers
        )


def determinize(grammar: Grammar) -> Automaton:
    """Its symbols are the bytes, and then one for each set of rules that can end together."""
    subsets, split = _Subsets(grammar), functools.cache(partition)
    if subsets.number([grammar.START_TEXT]) != START:
        raise ValueError("no value is valid under the schema")
    by_bytes: dict[Bits, list[tuple[int, int]]] = collections.defaultdict(list)
    returns: list[tuple[int, int, int]] = []
    columns: dict[int, int] = {}  # of each subset in which rules have ended
    callers = collections.defaultdict(list)
    endings: dict[int, list[int]] = collections.defaultdict(list)

    def link(caller: int, calls: list[tuple[int, int]], ending: int) -> None:
        grammar.budget.spend(len(calls))
        ended = subsets.found[ending]
        after = subsets.number(target for entry, target in calls if entry + 1 in ended)
        returns.append((caller, columns[ending], after))

    for number, subset in subsets:
        targets, calls = collections.defaultdict(list), []
        for state in subset:
            for members, target in grammar.edges[state]:
                targets[members].append(target)
            calls += [each for each in grammar.calls.get(state, ()) if each[1] in subsets.live]
        for entry in {entry for entry, _ in calls}:
            targets[grammar.openers[entry]].append(entry)
            callers[entry].append((number, calls))
            for ending in endings[entry]:
                link(number, calls, ending)
        if (entry := min(subset, default=0) - 1) in grammar.openers and entry + 1 in subset:
            columns[number] = BYTES + len(columns)
            endings[entry].append(number)
            for caller in callers[entry]:
                link(*caller, number)
        groups = list(targets.values())
        grammar.budget.spend(len(subset) + len(groups))
        for members, owners in split(tuple(targets)):
            after = subsets.number(target for owner in owners for target in groups[owner])
            by_bytes[members].append((number, after))

    size, width = len(subsets.found), BYTES + len(columns)
    automata.check_size(size, width)
    moves, exits = np.zeros((size, width), np.int32), np.zeros(size, np.int32)
    for members, pairs in by_bytes.items():
        sources, after = np.array(pairs).T
        moves[sources[:, None], np.flatnonzero(flags(members, BYTES))] = after[:, None]
    for number, column, after in returns:
        moves[number, column] = after
    exits[list(columns)] = list(columns.values())
    accepts = np.array([grammar.END_TEXT in subset for subset in subsets.found])
    opens = np.array([not grammar.openers.keys().isdisjoint(subset) for subset in subsets.found])
    return Automaton(moves, accepts, opens, exits)
