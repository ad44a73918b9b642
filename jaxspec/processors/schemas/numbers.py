"""The spellings of JSON numbers between two bounds."""

import json
import math
import re
from collections.abc import Hashable
from decimal import Decimal
from typing import NamedTuple, Self

from jaxspec.processors.schemas.grammar import Budget, Fragment
from jaxspec.processors.schemas.options import Option, each

_PREFIX = re.compile(r"-?(?:(0|[1-9]\d*)(?:\.|(?:\.(\d+))?(?:[eE][+-]?(\d*))?))?")


class Range(NamedTuple):
    """Inclusive bounds, for texts that parse as integers and for those that parse as floats."""

    integers: tuple[Decimal, Decimal]
    floats: tuple[Decimal, Decimal]
    multiple: int | None

    @classmethod
    def of(cls, option: Option) -> Self:
        multiples = each(option, "multipleOf")
        if any(multiple % 1 for multiple in multiples):
            raise ValueError(f"the schema's multipleOf must be a whole number; got {multiples}")
        low, high = _lowest(option, "Minimum", 1), _lowest(option, "Maximum", -1)
        integers, floats = ((x, y.copy_negate()) for x, y in zip(low, high, strict=True))
        return cls(integers, floats, math.lcm(*map(int, multiples)) if multiples else None)

    def spellings(self, value: int | float) -> set[bytes]:
        """Those of a constant, if it is in the range."""
        low, high = self.integers if value % 1 == 0 else self.floats
        exact = int(value) if value % 1 == 0 else Decimal(repr(value))
        if not low <= exact <= high or (self.multiple and exact % self.multiple):
            return set()
        return {json.dumps(value).encode(), str(exact).encode()}

    def fragment(self, is_integer: bool, budget: Budget) -> Fragment:
        """The integers, or else the numbers with a fraction or an exponent.

        Tries each next character after one prefix of each Myhill-Nerode class.
        """
        low, high = bounds = self.integers if is_integer else self.floats
        marks = [bound for bound in bounds if bound.is_finite() and bound]
        prefixes, numbers, edges = ["", ""], dict[Hashable, int](), []
        for at, prefix in enumerate(prefixes):
            targets: dict[int, int] = {}
            for char in "" if at == 1 else "0123456789-" + "+.eE" * (not is_integer):
                budget.spend(10 + len(prefix) // 50)
                text = prefix + char
                if (text == "-" and low >= 0) or not (kind := _class_of(text, marks)):
                    continue
                is_whole = text.lstrip("-").isdigit()
                rest = int(text) % self.multiple if self.multiple and is_whole else 0
                if (to := numbers.setdefault((kind, rest), len(prefixes))) == len(prefixes):
                    prefixes.append(text)
                is_number = char.isdigit() and is_whole == is_integer and not rest
                for state in (to, 1) if is_number and low <= Decimal(text) <= high else (to,):
                    targets[state] = targets.get(state, 0) | 1 << ord(char)
            edges += [(at, members, to) for to, members in targets.items()]
        return Fragment(edges, len(prefixes))


def _lowest(option: Option, name: str, sign: int) -> tuple[Decimal, Decimal]:
    """The least integer and float, times `sign`. Rounding takes no larger text below the float."""
    integers, floats = [Decimal("-inf")], [-math.inf]
    for keyword, is_exclusive in (name.lower(), False), (f"exclusive{name}", True):
        for bound in (sign * value for value in each(option, keyword)):
            nearest = float(Decimal(bound))
            is_outside = nearest < bound or (is_exclusive and nearest == bound)
            floats.append(math.nextafter(nearest, math.inf) if is_outside else nearest)
            if abs(bound) < math.inf:
                bound = math.floor(bound) + 1 if is_exclusive else math.ceil(bound)
            integers.append(Decimal(bound))
    return max(integers), Decimal(repr(max(floats)))


def _class_of(text: str, marks: list[Decimal]) -> Hashable:
    """All that matters of a number's prefix, to compare it with 0 and the marks; None if bad."""
    if not (parts := _PREFIX.fullmatch(text)):
        return None
    whole, fraction, exponent = parts[1] or "", parts[2] or "", parts[3]
    shape, digits = re.sub(r"\d+", "0", text.lower()), (whole + fraction).lstrip("0")
    is_scientific = len(whole) == 1 and whole != "0"
    if marks and exponent is not None and not is_scientific:
        return None  # no finite automaton can weigh an exponent against any number of digits

    def magnitude(power: int) -> Hashable:
        if exponent is not None:
            own, other = exponent.lstrip("0"), str(abs(power))
            return _order(own, other), min(len(own), len(other) + 1)
        if "." not in text:
            return min(len(whole), max(power, 0) + 2)
        if not digits:
            return min(len(fraction), -power)
        own_power = len(digits) - len(fraction) - 1
        return own_power < power, own_power > power, is_scientific

    orders = [
        (magnitude(mark.adjusted()), _order(digits, "".join(map(str, mark.as_tuple().digits))))
        for mark in marks
    ]
    return shape, bool(digits), *orders


def _order(digits: str, other: str) -> int | str:
    """Compares from the left. While they agree, gives how many of the other's digits are read."""
    other = other.rstrip("0")
    padded = other.ljust(len(digits), "0")[: len(digits)]
    return min(len(digits), len(other)) if digits == padded else "<>"[digits > padded]
