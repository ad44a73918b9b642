"""From a JSON schema to a regular expression, by outlines-core.

That library skips keywords that it does not know, and pastes names and patterns in unescaped. So
it is given only forms for which every match is valid, and the rest are refused by name.
"""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from jaxspec.processors import automata

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly"}
_ANNOTATIONS |= {"writeOnly", "$schema", "$id", "$comment", "$defs", "definitions"}
_KEYWORDS: dict[str, set[str]] = {
    "null": set(),
    "boolean": set(),
    "integer": set(),
    "number": set(),
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPES |= {list: "array", dict: "object"}
_FORMATS = "date", "time", "date-time", "uuid"
_NEED_ESCAPES = [*range(0x20), *b'"\\']


def to_pattern(schema: Mapping[str, Any]) -> str:
    if not isinstance(schema, Mapping):
        raise TypeError(
            f"schema must be a dictionary or JSON text; got {schema!r:.80}. "
            "For a Pydantic model, pass its model_json_schema()."
        )
    text = json.dumps(_plain(schema, schema, ()))
    pattern = automata.outlines().json_schema.build_regex_from_schema(text)
    # A schema's digits are ASCII, and Rust's are any script's.
    return re.sub(r"\\.", lambda escape: "[0-9]" if escape[0] == r"\d" else escape[0], pattern)


def _plain(schema: Any, root: Mapping[str, Any], entered: tuple[str, ...]) -> dict[str, Any]:
    """The schema without references or lists of types. `entered` are the references above it."""
    inner = functools.partial(_plain, root=root, entered=entered)
    if schema is not True and not isinstance(schema, Mapping):
        raise ValueError(f"a schema must be an object; got {schema!r:.80}")
    own = {} if schema is True else {k: v for k, v in schema.items() if k not in _ANNOTATIONS}
    if not own:
        return {"anyOf": [{}]}  # which puts brackets around the pattern's alternatives
    if "$ref" in own:
        _refuse(own.keys() - {"$ref"}, "beside $ref")
        return _plain(_look_up(own["$ref"], root, entered), root, (*entered, own["$ref"]))
    if "anyOf" in own:
        _refuse(own.keys() - {"anyOf"}, "beside anyOf")
        return {"anyOf": list(map(inner, own["anyOf"]))}

    types = own.pop("type", ["object"] if "properties" in own else list(_KEYWORDS))
    types = types if isinstance(types, list) else [types]
    if not types or not all(name in list(_KEYWORDS) for name in types):
        raise ValueError(f"a schema's type must be among {', '.join(_KEYWORDS)}; got {types}")
    if listing := next((name for name in ("const", "enum") if name in own), None):
        _refuse(own.keys() - {listing}, f"beside {listing}")
        values, types = (
            own.get("enum", [own.get("const")]),
            types + ["integer"] * ("number" in types),
        )
        if not (values := [value for value in values if _TYPES.get(type(value)) in types]):
            raise ValueError(f"the schema's {listing} has no value of its type")
        return {"enum": list(map(_checked_constant, values))}

    _refuse(own.keys() - set().union(*_KEYWORDS.values()), "")
    options = []
    for name in types:
        part = {"type": name} | {key: own[key] for key in own.keys() & _KEYWORDS[name]}
        options.append(_BUILDERS[name](part, inner) if name in _BUILDERS else part)
    return {"anyOf": options}


def _string(schema: dict[str, Any], _: Any) -> dict[str, Any]:
    for name in schema.keys() & {"pattern", "format"}:
        _refuse(schema.keys() - {"type", name}, f"beside {name}")
    if schema.get("format", _FORMATS[0]) not in _FORMATS:
        raise ValueError(f"a schema's format must be one of {_FORMATS}; got {schema['format']!r}")
    if "pattern" not in schema:
        return schema
    if automata.over_bytes(pattern := schema["pattern"]).moves[:, _NEED_ESCAPES].any():
        raise ValueError(
            f"the schema's pattern {pattern!r} can match a quote, a backslash or a control "
            "character, which JSON must escape; name the characters that it may match"
        )
    # Anchors cannot hold between the quotes. The whole string must match in any case.
    bare = re.sub(r"(\\.|\[\^?\]?(?:\\.|[^]])*\])|[$^]", lambda match: match[1] or "", pattern)
    return schema | {"pattern": f"(?:{bare})"}


def _array(schema: dict[str, Any], inner: Any) -> dict[str, Any]:
    if schema.get("minItems", 0) > schema.get("maxItems", float("inf")):
        raise ValueError("the schema's minItems is above its maxItems")
    return schema | ({"items": inner(schema["items"])} if "items" in schema else {})


def _object(schema: dict[str, Any], inner: Any) -> dict[str, Any]:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if missing := [name for name in required if name not in properties]:
        raise ValueError(f"the schema requires {missing[0]!r}, which is not among its properties")
    others = schema.get("additionalProperties", True)
    if not properties and others is not False:
        return {"type": "object"} | (
            {} if others is True else {"additionalProperties": inner(others)}
        )
    return {
        "properties": {_escaped(name): inner(each) for name, each in properties.items()},
        "required": list(map(_escaped, required)),
    }


_BUILDERS = {"string": _string, "array": _array, "object": _object}


def _escaped(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _checked_constant(value: Any) -> Any:
    for name in value if isinstance(value, dict) else ():
        if not re.fullmatch(r"[\w -]*", name):
            raise ValueError(f"in a schema's const or enum, a name must be words; got {name!r}")
    if isinstance(value, dict | list):
        list(map(_checked_constant, value.values() if isinstance(value, dict) else value))
    return value


def _look_up(reference: str, root: Any, entered: tuple[str, ...]) -> Any:
    if reference in entered:
        raise ValueError(f"the schema's $ref {reference!r} is recursive, which is not supported")
    place, *names = reference.split("/")
    try:
        return functools.reduce(lambda part, name: part[name], names, {"#": root}[place])
    except (KeyError, TypeError):
        raise ValueError(f"the schema's $ref {reference!r} names no part of it") from None


def _refuse(keywords: set[str], where: str) -> None:
    if keywords:
        raise ValueError(f"the schema keyword {min(keywords)!r} is not supported {where}".strip())
