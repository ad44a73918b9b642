"""Schemas against `jsonschema`, both ways: what can be written is valid, and the reverse."""

import datetime
import decimal
import enum
import ipaddress
import json
import math
import random
import re
import time
import uuid
from typing import Annotated, Any, Literal

import numpy as np
import pytest

from jaxspec.processors import schemas
from jaxspec.processors.automata import BYTES, DEAD, START
from tests.processors.pushdown import read
from tests.support import slow

jsonschema = pytest.importorskip("jsonschema")
pydantic = pytest.importorskip("pydantic")


def accepts(automaton, text):
    return bool(automaton.accepts[read(automaton, text.encode())[0]])


def walk(automaton, rng):
    """A random text, or None if it grows long. It fails at a dead end."""
    state, stack, text = START, (), b""
    while len(text) < 400:
        row = automaton.moves[state, :BYTES]
        targets = sorted(set(row.tolist()) - {DEAD})
        if automaton.accepts[state] and (not targets or rng.random() < 0.15):
            return text.decode()
        assert targets, f"a dead end after {text}"
        byte = bytes([rng.choice(np.flatnonzero(row == rng.choice(targets)).tolist())])
        (state, stack), text = read(automaton, byte, state, stack), text + byte
    return None


def spellings(value):
    return {json.dumps(value), json.dumps(value, ensure_ascii=False, separators=(",", ":"))}


def assert_agrees(schema, values, rng, walks=30, draft=jsonschema.Draft202012Validator):
    validator = draft(schema, format_checker=draft.FORMAT_CHECKER)
    try:
        automaton = schemas.over_bytes(schema)
    except ValueError as error:
        if "no value is valid" not in str(error):
            raise
        assert not any(map(validator.is_valid, values)), schema
        return
    for value in values:
        for text in spellings(value):
            assert accepts(automaton, text) == validator.is_valid(value), (schema, text)
    texts = list(filter(None, (walk(automaton, rng) for _ in range(walks))))
    # A random walk may never hit on what a pattern searches for.
    assert texts or "pattern" in schema
    for text in texts:
        json.dumps(value := json.loads(text), ensure_ascii=False).encode()  # no lone surrogate
        assert validator.is_valid(value), (schema, text)


NUMBERS = [0, 1, 7, 10, 99, 100, 1001, 2**53 + 1, 10**30, 0.1, 0.25, 0.001, 1.5, 99.99, 1234.5]
NUMBERS += [1e-5, 2.5e-7, 6.022e23, 1e16, 1.25e100]
NUMBERS += [-number for number in NUMBERS[1:]]
TEXTS = ["", "a", "ab", "abc1", 'b"', "c.\\", "é\n", "\x7f\x85", "😀", "😀é\x00", "[{", "a/b", "12"]
CONSTANTS = [None, True, False, 1, 10**30, 1.5, 6.02e-23, 'a"\n', "d\\d", "é|", [], [True, [1]]]
CONSTANTS += [{}, {'k"': {"é": None}}]
BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"


def some(rng, **keywords):
    return {name: value for name, value in keywords.items() if rng.random() < 0.5}


def random_case(rng, depth):
    """A schema, and a function for values near it. Their properties are in the schema's order."""
    kind = rng.choice(["integer", "string", "enum", "other"] + ["array", "object", "union"] * depth)
    if kind == "integer":
        bounds = {name: rng.choice([-3, 0, 2.5, 10, 41.0]) for name in rng.sample(BOUNDS, 2)}
        schema = {"type": "integer"} | some(rng, multipleOf=3, **bounds)
        return schema, lambda: rng.randint(-5, 45)
    if kind == "string":
        pattern = rng.choice(["^a", "b", '["\\\\]', "^[^é]*$"])
        keywords = some(rng, minLength=1, maxLength=rng.choice([2, 3.0]), pattern=pattern)
        return {"type": ["string", "null"]} | keywords, lambda: rng.choice([*TEXTS, None])
    if kind == "enum":
        others = some(rng, type=["number", "string", "array"], maxLength=2, minimum=2, maxItems=1)
        return {"enum": rng.sample(CONSTANTS, 6)} | others, lambda: rng.choice(CONSTANTS)
    if kind == "other":
        schema = rng.choice([{}, {"type": "number"}, {"type": "boolean"}, {"const": None}])
        return schema | {"x-unit": "m", "id": "a"}, lambda: rng.choice(CONSTANTS)
    (first, draw_first), (second, draw_second) = (random_case(rng, depth - 1) for _ in range(2))
    if kind == "array":
        counts = some(rng, minItems=rng.randint(1, 2), maxItems=rng.randint(0, 3))
        schema = {"type": "array"} | some(rng, prefixItems=[first], items=second) | counts
        return schema, lambda: [draw_first(), *(draw_second() for _ in "abc")][: rng.randint(0, 4)]
    if kind == "union":
        schema = {"anyOf": [first, {"allOf": [second, some(rng, maxLength=2, minimum=1)]}]}
        return schema, lambda: rng.choice([draw_first, draw_second])()
    names = rng.sample(TEXTS, 4)
    schema = {
        "type": "object",
        "properties": dict(zip(names, [first, second, first][: rng.randint(0, 3)], strict=False)),
        "additionalProperties": rng.choice([False, True, second]),
    }
    schema["required"] = [name for name in schema["properties"] if rng.random() < 0.4]
    draws = list(zip(names, [draw_first, draw_second] * 2, strict=True))
    return schema, lambda: {name: draw() for name, draw in draws if rng.random() < 0.6}


@pytest.mark.parametrize("seeds", [range(40), slow(range(40, 400))])
def test_random_schemas(seeds):
    for rng in map(random.Random, seeds):
        schema, draw = random_case(rng, 3)
        assert_agrees(schema, [draw() for _ in range(40)], rng, walks=15)


@pytest.mark.parametrize("seeds", [range(15), slow(range(15, 150))])
def test_numbers_between_random_bounds(seeds):
    for rng in map(random.Random, seeds):
        bounds = {name: rng.choice(NUMBERS) for name in rng.sample(BOUNDS, rng.randint(1, 2))}
        near = [math.nextafter(x, way) for x in bounds.values() for way in (-math.inf, math.inf)]
        near += [int(x) + step for x in bounds.values() for step in (-1, 0, 1)]
        near += [x * scale for x in bounds.values() for scale in (0.1, 0.99, 1.0, 1.01, 10.0)]
        assert_agrees({"type": "number"} | bounds, NUMBERS + near, rng)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "number"}, "6.022e23 2.99E8 1e+5 15e-3 0.5e01 -0.0", "1e 01 .5 1. +1 NaN"),
        ({"type": "number", "maximum": 7e23}, "6.022e23 7.000e023 7E-99", "7.01e23 1e24 1e100"),
        # These parse as the bound itself.
        ({"type": "number", "exclusiveMinimum": 0}, "5e-324", f"1e-400 0.{1:0400}"),
        ({"type": "number", "exclusiveMaximum": 0.1}, "0.09", "0.09999999999999999999"),
        ({"type": "number", "minimum": -math.inf, "multipleOf": 5.0}, "-15", "7 5.5"),
        ({"const": 2**64 + 1}, "18446744073709551617", "1.8446744073709552e19"),
        ({"enum": [2.0, True], "type": "integer"}, "2 2.0", "1 true"),
        ({"type": "string", "maxLength": 1}, r'"\u0027" "\/" "\uD83D\ude00"', r'"\ud83d" "\x"'),
        # Validators disagree about the invalid ones.
        ({"type": "string", "pattern": r"^\d\w.$"}, '"1_é"', r'"١a." "1é." "1a\r" "1a.\n"'),  # noqa: RUF001
        ({"type": "string", "pattern": r"^\W$"}, '"€"', '"é" "²"'),
        ({"type": "string", "pattern": r"^\p{Lu}\u{e9}$"}, '"Éé"', '"éé"'),
    ],
)
def test_spellings(schema, valid, invalid):
    automaton = schemas.over_bytes(schema)
    assert [text for text in f"{valid} {invalid}".split() if accepts(automaton, text)] == (
        valid.split()
    )


def random_pattern(rng, depth):
    if not depth:
        atoms = ["a", "B", ".", r"\d", r"\D", r"\w", r"\W", r"\s", r"\S", r"[^\d]", r"[\w-]", '"']
        return rng.choice([*atoms, r"\\", "[$^]", "[^a]", "[]a]", "😀", r"\x31", "^", r"\Z", ""])
    forms = ["{}{}"] * 3 + ["{}|{}", "({})*{}", "(?:{})+?{}", "({}){{1,2}}{}", "(?={}){}"]
    form = rng.choice([*forms, "(?!{}){}", "(?i:{}){}", r"^({}{})\Z"])
    return form.format(*(random_pattern(rng, rng.randrange(depth)) for _ in range(2)))


@pytest.mark.parametrize("seeds", [range(25), slow(range(25, 250))])
def test_random_patterns(seeds):
    for rng in map(random.Random, seeds):
        texts = ["".join(rng.choices('aAb1 \t-"\\$]😀', k=rng.randrange(5))) for _ in range(80)]
        schema = {"type": "string", "pattern": random_pattern(rng, 4)} | some(rng, maxLength=3)
        assert_agrees(schema, texts, rng, walks=15)


DATES = [
    f"{year:04}-{month:02}-{day:02}"
    for year in (0, 1, 1900, 2000, 2023, 2024)
    for month in range(14)
    for day in (0, 1, 28, 29, 30, 31, 32)
]
TIMES = ["23:59:59Z", "00:00:00.5+05:30", "12:00:00.123456-08:00", "12:00:00", "24:00:00Z"]
URIS = ["https://u:p@example.com:80/a%20b?q=1&r=/#top", "urn:a:b", "/a/b", "a b", "x:%2", "../c"]
FORMATS = {
    "date": DATES,
    "time": TIMES,
    "date-time": [f"{date}T{each}" for date in ("2024-02-29", "2023-02-29") for each in TIMES],
    "duration": ["P1Y2M3DT4H5M6S", "PT0.5S", "P2W", "PT36H", "P", "1D"],
    "email": ["a.b+c@mail.example.com", "o'x@a-b.org", "example.com"],
    "hostname": ["example.com", "a-1.b", "localhost", "-a.com", "a..b", "a" * 64, "a." * 127 + "a"],
    "ipv4": ["0.0.0.0", "255.249.199.10", "256.1.1.1", "1.1.1", "01.1.1.1"],
    "ipv6": [
        "::",
        "::1",
        "2001:DB8::8a2e:370:7334",
        "1:2:3:4:5:6:7:8",
        "::ffff:1.2.3.4",
        "1::2::3",
    ],
    "uri": URIS,
    "uri-reference": URIS,
    "uuid": [str(uuid.UUID(int=7**45)), str(uuid.UUID(int=7**45)).upper(), "a" * 32],
}


@pytest.mark.parametrize("name", [slow(x) if x == "hostname" else x for x in FORMATS])
def test_formats(name):
    # Without its extra, jsonschema would pass any string.
    assert name in jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers
    assert_agrees({"type": "string", "format": name}, FORMATS[name], random.Random(0), walks=100)


def tagged(tag, **others):
    return {"properties": {"tag": tag, **others}, "required": ["tag"]}


OBJECTS = [{}, {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"a": "x"}, {"a": 1, "b": 1, "long": 2}]
INTEGER = {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"oneOf": [INTEGER, {"type": "string"}, {"enum": [1.5, None]}]}, CONSTANTS),
        (
            {"oneOf": [tagged({"const": 1}, a=INTEGER), tagged({"enum": [True, 2]}, a={})]},
            [{"tag": tag, "a": a} for tag in (1, True, 2, 3) for a in (1, "x")],
        ),
        ({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, OBJECTS),
        (
            {"properties": {"a": {}, "b": {}}, "additionalProperties": False}
            | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
            OBJECTS,
        ),
        (
            {"allOf": [{"properties": {"a": {}}, "additionalProperties": False}]}
            | {"properties": {"a": INTEGER, "b": {}}},
            OBJECTS,
        ),
        ({"type": "object", "required": ["a"], "additionalProperties": INTEGER}, OBJECTS),
        ({"type": "object", "minProperties": 1, "maxProperties": 2}, OBJECTS),
        (
            {"properties": {"a": {}, "b": {}}, "additionalProperties": True}
            | {"propertyNames": {"enum": ["a", "long"]}},
            [*OBJECTS, {"a": 1, "long": 2}],
        ),
        (
            {"type": "object", "patternProperties": {"^a": INTEGER}, "additionalProperties": False},
            OBJECTS,
        ),
        (
            {"$defs": {"a/b c": {"allOf": [INTEGER]}}, "$ref": "#/$defs/a~1b%20c/allOf/0"}
            | {"maximum": 9},
            [9, 10, "a"],
        ),
        (
            {"type": ["array", "null"], "items": {"$ref": "#"}, "uniqueItems": False},
            [[], [[None, []], [[[[None]]]]], [[[[[1]]]]]],
        ),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, OBJECTS),
        ({"type": "object"}, [json.loads('{"a":[' * 20 + "6.022e23" + "]}" * 20), []]),
    ],
)
def test_combinations(schema, values):
    assert_agrees(schema, values, random.Random(0))


def test_draft_4():
    bounded = INTEGER | {"minimum": 1, "maximum": 3}
    bounded |= {"exclusiveMinimum": True, "exclusiveMaximum": False}
    schema = {"id": "pair", "type": "array", "items": [bounded], "additionalItems": {"enum": [0]}}
    values = [[1], [2], [3, 0, 0], [4], [2, 2]]
    assert_agrees(schema, values, random.Random(0), draft=jsonschema.Draft4Validator)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, pydantic.Field(ge=1, le=9)] = 9


class Dog(pydantic.BaseModel, extra="allow"):
    kind: Literal["dog"] = "dog"
    weight: pydantic.PositiveFloat | None = None


class Sum(pydantic.BaseModel):
    kind: Literal["sum"]
    terms: "list[Annotated[Sum | Cat, pydantic.Field(discriminator='kind')]]"


Colour = enum.Enum("Colour", {"RED": "red", "GREEN": "green"})


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], Dog(weight=1e-7, name="Rex")),
        (Sum, Sum(kind="sum", terms=[Cat(), Sum(kind="sum", terms=[Cat(lives=1)])])),
        (tuple[int, str, Colour | None], (1, "é", Colour.RED)),
        (Annotated[float, pydantic.Field(ge=0, le=1)], 1.0),
        (Annotated[str, pydantic.Field(min_length=2, max_length=9, pattern=r"^\S+$")], 'a"b'),
        (Annotated[list[Cat], pydantic.Field(min_length=1, max_length=500)], [Cat()]),
        (dict[Colour, list[float]], {Colour.GREEN: [6.022e23]}),
        (dict[str, Any], {"a": {"b": [{"c": [[{"d": None}]]}]}}),
        (datetime.datetime, datetime.datetime(2024, 2, 29, 1, 2, 3, 456, datetime.UTC)),
        (datetime.time, datetime.time(1, 2, tzinfo=datetime.UTC)),
        (pydantic.UUID4, uuid.UUID(int=7**45, version=4)),
        (pydantic.IPvAnyAddress, ipaddress.ip_address("::1")),
        (pydantic.SecretStr, pydantic.SecretStr("a")),
    ],
)
def test_pydantic_reads_what_is_written_and_the_reverse(annotation, value):
    adapter, rng = pydantic.TypeAdapter(annotation), random.Random(0)
    automaton = schemas.over_bytes(adapter.json_schema())
    assert accepts(automaton, adapter.dump_json(value).decode())
    for text in filter(None, (walk(automaton, rng) for _ in range(20))):
        adapter.validate_python(json.loads(text))


@pytest.mark.slow
def test_pydantic_types_whose_schemas_say_less_than_it_checks():
    kinds = tuple[pydantic.HttpUrl, decimal.Decimal, datetime.timedelta]
    values = [["https://example.com/a?b", "1.50", "P1DT1.5S"], ["a b", 1.5, "P1D"]]
    assert_agrees(pydantic.TypeAdapter(kinds).json_schema(), values, random.Random(0))


def test_equal_schemas_share_their_states():
    def num_states(count):
        properties = {f"{n}": {"type": "string", "maxLength": 99, "title": n} for n in range(count)}
        schema = {"properties": properties, "required": list(properties)}
        return len(schemas.over_bytes(schema).moves)

    assert num_states(20) < 1.2 * num_states(1)


def doubling(keyword):
    levels = {f"{n}": {keyword: [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    return {"$ref": "#/$defs/0", "$defs": levels | {"40": INTEGER}}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "maxLength": 2**31 - 1},
        slow({"type": "array", "items": INTEGER, "maxItems": 10**9}),
        slow({"type": "string", "pattern": "a.{40}$"}),
        slow({"type": "string", "pattern": "((a{999}){999}){999}"}),
        slow({"type": "integer", "multipleOf": 10**9 + 7}),
        slow({"properties": {f"field{n}": INTEGER for n in range(5000)}}),
        slow(doubling("anyOf")),
    ],
)
def test_a_schema_that_is_too_large_is_refused_in_seconds(schema):
    start = time.process_time()
    with pytest.raises(ValueError, match="too large"):
        schemas.over_bytes(schema)
    assert time.process_time() - start < 20


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "'uniqueItems' is not supported"),
        ({"items": {"not": INTEGER}}, "'not' is not supported"),
        ({"type": "number", "multipleOf": 0.1}, "multipleOf must be a whole number"),
        ({"type": "object", "minProperties": 2}, "'minProperties' is not supported"),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, "'maxProperties' is not"),
        ({"properties": {"a": {}}, "patternProperties": {"a": {}}}, "'patternProperties' is"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf must differ"),
        ({"oneOf": [tagged({"const": 1}), tagged({"enum": [1.0, 2]})]}, "oneOf must differ"),
        ({"oneOf": [{"properties": {"a": {"const": n}}} for n in (1, 2)]}, "oneOf must differ"),
        ({"type": "string", "format": "regex"}, "format 'regex' is not supported"),
        *[({"pattern": x}, "needs look-behind") for x in ("(?<=a)", r"(a)\1", r"\b", "[[:word:]]")],
        *[({"pattern": x}, "is malformed") for x in ("(a", "a)", "*", "a**", "[a", "a{2,1}")],
        ({"pattern": r"\p{Klingon}"}, "unknown property"),
        ({"pattern": "(" * 2000 + ")" * 2000}, "nests too deeply"),
        ({"anyOf": [{"$ref": "#"}]}, "stands for itself"),
        ({"$ref": "other.json#/a"}, "names no part"),
        ({"type": "text"}, "type must be among"),
        ({"maxLength": "3"}, "maxLength must be a whole number"),
        ({"properties": {"a": "string"}}, "must be an object or a boolean"),
        ({"const": math.nan}, "must hold JSON values"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no value is valid"),
    ],
)
def test_what_cannot_be_enforced_is_refused(schema, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        schemas.over_bytes(schema)
