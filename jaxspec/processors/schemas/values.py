"""The grammar of the JSON values that are valid under a schema."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxspec.processors.schemas import options
from jaxspec.processors.schemas.grammar import Budget, Grammar
from jaxspec.processors.schemas.numbers import Range
from jaxspec.processors.schemas.options import Option, each, limits
from jaxspec.processors.schemas.strings import Strings

_OPENERS = {"string": b'"', "array": b"[", "object": b"{"}
_WORDS: dict[str, list[bool | None]] = {"null": [None], "boolean": [True, False]}


def grammar_of(schema: Any) -> Grammar:
    writer = _Writer(schema)
    writer.grammar.skip(writer.value(Grammar.START_TEXT, [schema]), Grammar.END_TEXT)
    while writer.unwritten:
        writer.unwritten.pop()()
    return writer.grammar


class _Writer:
    """Its methods add states that follow `source`."""

    def __init__(self, root: Any) -> None:
        self.grammar = Grammar(budget := Budget())
        self.reader, self.strings = options.Reader(root, budget), Strings(self.grammar)
        self.numbers = functools.cache(functools.partial(Range.fragment, budget=budget))
        self.rules: dict[tuple[str, ...], int] = {}
        self.unwritten: list[Callable[[], None]] = []

    def value(self, source: int, schemas: Sequence[Any]) -> int:
        grammar, target = self.grammar, self.grammar.state()
        for option in map(options.with_implied_type, self.reader.options(schemas)):
            types, listed = options.types(option), options.constants(option)
            for name in types & _OPENERS.keys():
                grammar.call(source, self._rule(name, option), target)
            for name in types & _WORDS.keys():
                for word in _WORDS[name]:
                    if listed is None or any(word is other for other in listed):
                        grammar.text(source, json.dumps(word).encode(), target)
            for name in types & {"integer", "number"}:
                self._number(source, name, option, target)
        return target

    def _number(self, source: int, name: str, option: Option, target: int) -> None:
        bounds = Range.of(option)
        if (listed := options.constants(option)) is not None:
            for value in listed:
                for text in bounds.spellings(value) if options.type_of(value) == name else ():
                    self.grammar.text(source, text, target)
        elif name == "integer" or not bounds.multiple:
            self.grammar.copy(source, self.numbers(bounds, name == "integer"), target)

    def _rule(self, name: str, option: Option) -> int:
        """Equal schemas share a rule, which is also what ends a recursion."""
        parts = [
            {key: part[key] for key in options.KEYWORDS[name] if key in part} for part in option
        ]
        unique = {repr(part): part for part in parts if part}
        self.grammar.budget.spend(10 + sum(map(len, unique)) // 50)
        if (key := (name, *unique)) not in self.rules:
            entry = self.rules[key] = self.grammar.rule(_OPENERS[name])
            write = {"string": self.strings.add, "array": self._array, "object": self._object}[name]
            self.unwritten.append(lambda: write(entry, tuple(unique.values()), entry + 1))
        return self.rules[key]

    def _space(self, source: int) -> int:
        """One space, or none."""
        self.grammar.skip(source, target := self.grammar.text(source, b" "))
        return target

    def _separator(self, source: int, symbol: bytes) -> int:
        return self._space(self.grammar.text(self._space(source), symbol))

    def _closing(self, symbol: bytes, target: int) -> int:
        source = self.grammar.state()
        self.grammar.text(self._space(source), symbol, target)
        return source

    def _array(self, source: int, option: Option, target: int) -> None:
        grammar, (low, high) = self.grammar, limits(option, "Items")
        if low > high:
            return
        prefix = max(map(len, each(option, "prefixItems")), default=0)
        closing, end = self._closing(b"]", target), self._space(source)
        for index in range(max(low, prefix + 1) if high == math.inf else int(high)):
            if index >= low:
                grammar.skip(end, closing)
            grammar.skip(self._separator(end, b",") if index else end, start := grammar.state())
            end = self.value(start, [_item_schema(part, index) for part in option])
        grammar.skip(end, closing)
        if high == math.inf:
            grammar.skip(self._separator(end, b","), start)

    def _object(self, source: int, option: Option, target: int) -> None:
        """The named properties come in order, and then any others."""
        grammar, names, required = self.grammar, options.named(option), options.required(option)
        key_schemas, value_schemas = _other_properties(option)
        keys = [key for key in self.reader.options(key_schemas) if "string" in options.types(key)]
        room = _room_for_others(option, bool(keys))
        allowed = self.reader.options(each(option, "propertyNames"))
        closing, missing = self._closing(b"}", target), set(required)
        grammar.skip(opened := self._space(source), ready := grammar.state())
        if not missing and not limits(option, "Properties")[0]:
            grammar.skip(opened, closing)

        def member(key_end: int, schemas: list[Any], following: int) -> None:
            end = self.value(self._separator(key_end, b":"), schemas)
            grammar.skip(self._separator(end, b","), following)
            if not missing:
                grammar.skip(end, closing)

        for name in names:
            key_end, following = grammar.state(), grammar.state()
            if any("string" in options.types(x) and self.strings.allows(x, name) for x in allowed):
                self.strings.add_constant(grammar.text(ready, b'"'), name, key_end)
            if name not in missing:
                grammar.skip(ready, following)
            missing.discard(name)
            member(key_end, options.property_schemas(option, name), ready := following)
        for _ in range(1 if room == math.inf else int(room)):
            key_end = grammar.state()
            for key in keys:
                self.strings.add(grammar.text(ready, b'"'), key, key_end, banned=names)
            member(key_end, value_schemas, ready := ready if room == math.inf else grammar.state())


def _item_schema(part: dict[str, Any], index: int) -> Any:
    prefix = part.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else part.get("items", True)


def _other_properties(option: Option) -> tuple[list[Any], list[Any]]:
    """The schemas of the keys and values of properties that have no name in the schema.

    An object with `properties` gets others only if the schema mentions them, or else the model
    could invent any.
    """
    keys, values = each(option, "propertyNames"), each(option, "additionalProperties")
    if patterns := [pair for x in each(option, "patternProperties") for pair in x.items()]:
        if (
            len(option) > 1
            or len(patterns) > 1
            or options.named(option)
            or values not in ([], [False])
        ):
            raise ValueError(
                "the schema keyword 'patternProperties' is supported only with one pattern, "
                "and without other properties"
            )
        return [*keys, {"pattern": patterns[0][0]}], [patterns[0][1]]
    described = [
        x for named in each(option, "properties") for x in named.values() if x is not False
    ]
    is_closed = False in values or (described and not values)
    return [False] if is_closed else keys, values


def _room_for_others(option: Option, has_others: bool) -> float:
    """How many unnamed properties may follow the named ones."""
    low, high = limits(option, "Properties")
    num_named, num_required = len(options.named(option)), len(set(options.required(option)))
    # An automaton cannot tell whether a key is new, so it can promise only one.
    if low > max(1, num_required):
        raise ValueError("the schema keyword 'minProperties' is not supported above 1")
    if high < num_named or (has_others and high < math.inf and num_required < num_named):
        raise ValueError(
            "the schema keyword 'maxProperties' is not supported where it limits named properties"
        )
    return high - num_named if has_others else 0
