"""The spellings of JSON strings: characters in UTF-8 or escaped, under patterns and lengths."""

import functools
import json
from collections.abc import Iterable, Sequence

import numpy as np

from jaxspec.processors.schemas import formats, patterns
from jaxspec.processors.schemas.grammar import Bits, Fragment, Grammar, bits, flags
from jaxspec.processors.schemas.options import Option, constants, each, limits
from jaxspec.processors.schemas.syntax import CODE_POINTS

_SHORT_ESCAPES = dict(zip(b'"\\/\b\f\n\r\t', b'"\\/bfnrt', strict=True))
_NEED_ESCAPES = bits([*range(0x20), *b'"\\'])
_DELETE, _SURROGATES = 1 << 0x7F, (1 << 0xE000) - (1 << 0xD800)


def _bytes(first: int, count: int = 1) -> tuple[Bits, ...]:
    return tuple(1 << byte for byte in range(first, first + count))


_HEX = tuple(bits(f"{digit:x}{digit:X}".encode()) for digit in range(16))
_TAIL, _ESCAPE = _bytes(0x80, 64), (_bytes(ord("\\")), _bytes(ord("u")))
# A code point is spelt as a number is, and each place has its own digits. Each row has the range
# of the code points that take one to four bytes, and those places.
_UTF8 = [
    (0, 0x80, (_bytes(0, 128),)),
    (0x80, 0x800, (_bytes(0xC0, 32), _TAIL)),
    (0x800, 0x10000, (_bytes(0xE0, 16), _TAIL, _TAIL)),
    (0x10000, 0x140000, (_bytes(0xF0, 5), _TAIL, _TAIL, _TAIL)),
]
_ONE_ESCAPE = (*_ESCAPE, _HEX, _HEX, _HEX, _HEX)
_HIGH, _LOW = ((*_ESCAPE, _HEX[13:14], second, _HEX, _HEX) for second in (_HEX[8:12], _HEX[12:]))
_SURROGATE_PAIR = _HIGH + _LOW


class Strings:
    """Adds strings to a grammar, from after the opening quote to after the closing one."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.language = functools.cache(functools.partial(patterns.language, budget=grammar.budget))
        self.spelling = functools.cache(self._spelling)

    def allows(self, option: Option, text: str) -> bool:
        language, low, high = self._constraints(option)
        listed = constants(option)
        is_listed = listed is None or text in listed
        return is_listed and low <= len(text) <= high and language.has(text)

    def add_constant(self, source: int, text: str, target: int) -> None:
        for spelling in {json.dumps(text, ensure_ascii=is_ascii) for is_ascii in (False, True)}:
            self.grammar.text(source, spelling[1:].encode(errors="backslashreplace"), target)

    def add(self, source: int, option: Option, target: int, banned: Sequence[str] = ()) -> None:
        language, low, high = self._constraints(option, banned)
        if (listed := constants(option)) is not None:
            for text in listed:
                if isinstance(text, str) and low <= len(text) <= high and language.has(text):
                    self.add_constant(source, text, target)
            return
        grammar, closed = self.grammar, self.grammar.state()
        grammar.skip(closed, target)
        edges = [[(self.spelling(chars), to) for chars, to in row] for row in language.edges]
        # Without a maximum, the count of characters stops at the minimum.
        last = low if high == float("inf") else high
        states, found = {(0, 0): grammar.state()}, [(0, 0)]
        grammar.skip(source, states[0, 0])
        for at, length in found:
            if language.accepts[at] and low <= length:
                grammar.edges[states[at, length]].append((1 << ord('"'), closed))
            for spelling, to in edges[at] if length < high else ():
                if (after := (to, int(min(length + 1, last)))) not in states:
                    states[after] = grammar.state()
                    found.append(after)
                grammar.copy(states[at, length], spelling, states[after])

    def _constraints(
        self, option: Option, banned: Iterable[str] = ()
    ) -> tuple[patterns.Language, int, float]:
        names = each(option, "format")
        if unknown := [name for name in names if name not in formats.PATTERNS]:
            raise ValueError(
                f"the schema's format {unknown[0]!r} is not supported; give a pattern in its "
                f"place, or one of {', '.join(formats.PATTERNS)}"
            )
        required = *each(option, "pattern"), *(formats.PATTERNS[name] for name in names)
        low, high = limits(option, "Length")
        high = min([high, *(formats.LONGEST.get(name, high) for name in names)])
        return self.language(required, tuple(banned)), low, high

    def _spelling(self, chars: Bits) -> Fragment:
        """Any one of the characters. In an ASCII set, only those that need it may be escaped."""
        chars &= ~_SURROGATES
        escaped = chars if chars >> 0x80 else chars & (_NEED_ESCAPES | _DELETE)
        self.grammar.budget.spend(3000 if chars >> 0x80 else 100)
        numbers: dict[frozenset[tuple[int, Bits]], int] = {}
        # From the digits that are allowed in some last places, to the state that reads them.
        known: dict[tuple[bytes, tuple[tuple[Bits, ...], ...]], int] = {}

        def row(allowed: np.ndarray, places: tuple[tuple[Bits, ...], ...]) -> dict[int, Bits]:
            blocks, targets = allowed.reshape(len(places[0]), -1), dict[int, Bits]()
            for digit in np.flatnonzero(blocks.any(axis=1)):
                self.grammar.budget.spend(2)
                to = state(blocks[digit], places[1:]) if places[1:] else 1
                targets[to] = targets.get(to, 0) | places[0][digit]
            return targets

        def state(allowed: np.ndarray, places: tuple[tuple[Bits, ...], ...]) -> int:
            if (key := (allowed.tobytes(), places)) not in known:
                targets = frozenset(row(allowed, places).items())
                known[key] = numbers.setdefault(targets, len(numbers) + 2)
            return known[key]

        plain = flags(chars & ~_NEED_ESCAPES, _UTF8[-1][1])
        first: list[tuple[int, Bits]] = []
        for start, end, places in _UTF8:
            first += row(np.pad(plain[start:end], (start, 0)), places).items()
        if escaped:
            allowed = flags(escaped, CODE_POINTS)
            second = [(1, bits(_SHORT_ESCAPES[code] for code in _SHORT_ESCAPES if allowed[code]))]
            second += row(allowed[:0x10000], _ONE_ESCAPE[1:]).items()
            second += row(allowed[0x10000:], _SURROGATE_PAIR[1:]).items()
            after = frozenset(edge for edge in second if edge[1])
            first.append((numbers.setdefault(after, len(numbers) + 2), _ESCAPE[0][0]))
        rows = [(0, first), *((number, targets) for targets, number in numbers.items())]
        edges = [(at, members, to) for at, targets in rows for to, members in targets]
        return Fragment(edges, len(numbers) + 2)
