r"""From a schema's regular expressions to one deterministic automaton over code points.

Validators read a pattern in two ways: `\d`, `\w` and `\s` are ASCII or of any script, `.` may
match a carriage return, and `$` may match before a last line break. A string is allowed only if
it is valid either way.
"""

import collections
import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxspec.processors.schemas.grammar import Bits, Budget, partition
from jaxspec.processors.schemas.syntax import Syntax, characters_of, parse

_ANY_CHARACTER = "(?s:.)"
_ANYTHING: Syntax = ("repeat", ("chars", _ANY_CHARACTER), 0, None)
# The two threads that have matched: here at the string's end, and whatever follows.
_END, _MATCHED = 0, 1

# Matches if any member does. Each is a node that reads a character, or else an `_All`.
Threads = frozenset[Any]


class _All(NamedTuple):
    required: frozenset[Threads]
    banned: Threads


class Language(NamedTuple):
    """A deterministic automaton that starts in state 0, with no edge to a dead end."""

    edges: list[list[tuple[Bits, int]]]
    accepts: list[bool]

    def has(self, text: str) -> bool:
        states = [0]
        for code in map(ord, text):
            states = [to for at in states for chars, to in self.edges[at] if chars >> code & 1]
        return any(self.accepts[state] for state in states)


def language(patterns: Iterable[str], banned: Iterable[str], budget: Budget) -> Language:
    """The strings in which every pattern finds a match, apart from the `banned` ones."""
    machine = _Machine(budget)
    required = []
    for pattern in patterns:
        readings = {parse(pattern, is_ascii) for is_ascii in (True, False)}
        required += [machine.start(("sequence", _ANYTHING, each), _MATCHED) for each in readings]
    words = [("sequence", *(("chars", re.escape(char)) for char in word)) for word in banned]
    found = [_all(required, machine.start(("choice", *words), _END))]
    (alphabet, letters_of), split = machine.alphabet(), functools.cache(partition)
    numbers, edges = {found[0]: 0}, []
    for threads in found:
        row: dict[int, Bits] = collections.defaultdict(int)
        atoms = sorted({_ANY_CHARACTER, *machine.atoms(threads)})
        for letters, owners in split(tuple(letters_of[atom] for atom in atoms)):
            after = machine.step(threads, {atoms[owner] for owner in owners})
            if (number := numbers.setdefault(after, len(found))) == len(found):
                found.append(after)
            row[number] |= letters
        edges.append(row)
    accepts = list(map(_has_matched, found))
    blocks = _equivalence_classes(edges, accepts, budget)

    @functools.cache
    def characters(letters: Bits) -> Bits:
        budget.spend(100 + 10 * letters.bit_count())
        return sum(chars for n, chars in enumerate(alphabet) if letters >> n & 1)

    members = {block: state for state, block in enumerate(blocks)}
    rows = [_joined((blocks[to], x) for to, x in edges[at].items()) for at in members.values()]
    accepts = [accepts[at] for at in members.values()]
    is_live = [accepts[at] or row.keys() != {at} for at, row in enumerate(rows)]
    live_rows = [[(characters(row[to]), to) for to in row if is_live[to]] for row in rows]
    return Language(live_rows, accepts)


def _joined(pairs: Iterable[tuple[int, Bits]]) -> dict[int, Bits]:
    joined: dict[int, Bits] = collections.defaultdict(int)
    for state, letters in pairs:
        joined[state] |= letters
    return joined


def _equivalence_classes(
    edges: list[dict[int, Bits]], accepts: list[bool], budget: Budget
) -> list[int]:
    """Each state's, by Hopcroft's algorithm, numbered in their order of appearance."""
    sources = collections.defaultdict(list)
    for at, row in enumerate(edges):
        for to, letters in row.items():
            sources[to].append((at, letters))
    block_of = list(map(int, accepts))
    blocks = [{at for at, block in enumerate(block_of) if block == n} for n in (0, 1)]
    pending = {0, 1}
    while pending:
        entering = _joined(pair for to in blocks[pending.pop()] for pair in sources[to])
        budget.spend(len(entering))
        groups = collections.defaultdict(set)
        for at, letters in entering.items():
            groups[block_of[at], letters].add(at)
        for (block, _), group in groups.items():
            if len(group) < len(rest := blocks[block]):
                rest -= group
                pending.add(len(blocks) if block in pending or len(group) < len(rest) else block)
                for at in group:
                    block_of[at] = len(blocks)
                blocks.append(group)
    order = {block: n for n, block in enumerate(dict.fromkeys(block_of))}
    return [order[block] for block in block_of]


class _Machine:
    """Thompson's construction, with look-ahead as a conjunction of threads."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.nodes: list[Syntax] = [("ended",), ("chars", _ANY_CHARACTER, _MATCHED)]
        self.expand = functools.cache(lambda node: self._expand(node, False, set()))

    def start(self, syntax: Syntax, then: int) -> Threads:
        return self._expand(self._add(syntax, then), True, set())

    def alphabet(self) -> tuple[list[Bits], dict[str, Bits]]:
        """The letters, each the characters that no atom tells apart, and each atom's letters."""
        atoms = list({node[1] for node in self.nodes if node[0] == "chars"})
        self.budget.spend(len(atoms) ** 2 + 5000 * sum(len(atom) > 2 for atom in atoms))
        regions = partition(list(map(characters_of, atoms)))
        letters = _joined((x, 1 << n) for n, (_, owners) in enumerate(regions) for x in owners)
        return [chars for chars, _ in regions], {atom: letters[n] for n, atom in enumerate(atoms)}

    def _node(self, *fields: Any) -> int:
        self.budget.spend(5)
        self.nodes.append(fields)
        return len(self.nodes) - 1

    def _add(self, syntax: Syntax, then: int) -> int:
        """The node that matches the syntax and goes on with `then`."""
        self.budget.spend(1)
        match syntax:
            case "sequence", *parts:
                for part in reversed(parts):
                    then = self._add(part, then)
                return then
            case "choice", *parts:
                return self._node("split", [self._add(part, then) for part in parts])
            case "repeat", part, low, high:
                node = then
                if high is None:
                    node = self._node("split", [then])
                    self.nodes[node][1].append(self._add(part, node))
                for _ in range(low, high or 0):
                    node = self._node("split", [then, self._add(part, node)])
                for _ in range(low):
                    node = self._add(part, node)
                return node
            case "look", part, is_required:
                return self._node("look", self._add(part, _MATCHED), is_required, then)
            case ("end",):
                return self._node("look", _END, True, then)
        return self._node(*syntax, then)

    def _expand(self, first: int, at_start: bool, seen: set[int]) -> Threads:
        """The threads that a node stands for, before the next character."""
        threads: set[Any] = set()
        pending = [first]
        while pending:
            if (node := pending.pop()) in seen:
                continue
            self.budget.spend(1)
            seen.add(node)
            match self.nodes[node]:
                case "split", targets:
                    pending += targets
                case "begin", then:
                    pending += [then] * at_start
                case "look", condition, is_required, then:
                    self.budget.spend(len(seen))
                    ahead = self._expand(condition, at_start, set())
                    rest = self._expand(then, at_start, set(seen))
                    threads |= _all([ahead, rest]) if is_required else _all([rest], ahead)
                case _:
                    threads.add(node)
        return _any(threads)

    def atoms(self, threads: Threads) -> Iterable[str]:
        for thread in threads:
            if isinstance(thread, _All):
                for each in (*thread.required, thread.banned):
                    yield from self.atoms(each)
            elif thread != _END:
                yield self.nodes[thread][1]

    def step(self, threads: Threads, atoms: set[str]) -> Threads:
        """The threads after a character that just these atoms match."""
        after: set[Any] = set()
        for thread in threads:
            if isinstance(thread, _All):
                required = [self.step(each, atoms) for each in thread.required]
                after |= _all(required, self.step(thread.banned, atoms))
            elif thread != _END and self.nodes[thread][1] in atoms:
                after |= (more := self.expand(self.nodes[thread][2]))
                self.budget.spend(len(more) // 16)
        self.budget.spend(2 + len(threads))
        return _any(after)


def _any(threads: set[Any]) -> Threads:
    return frozenset([_MATCHED] if _MATCHED in threads else threads)


def _all(required: Iterable[Threads], banned: Threads = frozenset()) -> Threads:
    undecided = frozenset(each for each in required if _MATCHED not in each)
    if _MATCHED in banned or not all(undecided):
        return frozenset()
    if len(undecided) < 2 and not banned:
        return next(iter(undecided), frozenset([_MATCHED]))
    return frozenset([_All(undecided, banned)])


def _has_matched(threads: Threads) -> bool:
    """Whether the string may end here."""
    return any(
        all(map(_has_matched, each.required)) and not _has_matched(each.banned)
        if isinstance(each, _All)
        else each in (_END, _MATCHED)
        for each in threads
    )
