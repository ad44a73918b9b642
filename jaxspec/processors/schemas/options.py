"""A schema in disjunctive normal form: without `$ref`, `allOf`, `anyOf`, `oneOf` or `const`."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from jaxspec.processors.schemas.grammar import Budget

# Schemas that all hold. An `enum` in one lists no array or object.
Option = tuple[dict[str, Any], ...]

TYPES = "null", "boolean", "integer", "number", "string", "array", "object"


def _is_list(value: Any, of: Any = object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, of) for item in value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value == value


_Kind = tuple[str, Callable[[Any], bool]]
_COUNT: _Kind = "a whole number, 0 or more", lambda x: _is_number(x) and x >= 0 and x % 1 == 0
_NUMBER: _Kind = "a number", _is_number
_TEXT: _Kind = "a string", lambda x: isinstance(x, str)
_LIST: _Kind = "a list", _is_list
_SCHEMA: _Kind = "a schema", lambda x: isinstance(x, Mapping | bool)
_NAMED: _Kind = "an object", lambda x: isinstance(x, Mapping) and _is_list(list(x), str)
KEYWORDS: dict[str, dict[str, _Kind]] = {
    "number": dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _NUMBER)
    | {"multipleOf": ("above 0", lambda x: _is_number(x) and 0 < x < math.inf)},
    "string": {"minLength": _COUNT, "maxLength": _COUNT, "pattern": _TEXT, "format": _TEXT}
    | {"enum": _LIST},
    "array": {"minItems": _COUNT, "maxItems": _COUNT, "prefixItems": _LIST, "items": _SCHEMA},
    "object": {"minProperties": _COUNT, "maxProperties": _COUNT, "propertyNames": _SCHEMA}
    | {"properties": _NAMED, "patternProperties": _NAMED, "additionalProperties": _SCHEMA}
    | {"required": ("a list of names", lambda x: _is_list(x, str))},
}
_KINDS = {keyword: kind for group in KEYWORDS.values() for keyword, kind in group.items()}
_KINDS |= {"$ref": _TEXT, "allOf": _LIST, "anyOf": _LIST, "oneOf": _LIST}
_KINDS["type"] = f"among {', '.join(TYPES)}", lambda x: _is_list(x, str) and set(x) <= set(TYPES)
# Every other keyword of drafts 3 to 2020-12 that constrains a value. The rest are annotations.
_UNSUPPORTED = {"not", "if", "contains", "uniqueItems", "unevaluatedItems", "$dynamicRef"}
_UNSUPPORTED |= {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
_UNSUPPORTED |= {"$recursiveRef", "extends", "disallow", "divisibleBy"}


def each(option: Option, keyword: str) -> list[Any]:
    return [part[keyword] for part in option if keyword in part]


def limits(option: Option, noun: str) -> tuple[int, float]:
    """Such as `minItems` and `maxItems`."""
    low = max(map(int, each(option, f"min{noun}")), default=0)
    return low, min(map(int, each(option, f"max{noun}")), default=math.inf)


def constants(option: Option) -> list[Any] | None:
    """The values that every `enum` lists, if there is one."""
    if not (listings := each(option, "enum")):
        return None
    # Python's True equals 1, and JSON's does not.
    keyed = [{(isinstance(x, bool), x): x for x in listing} for listing in listings]
    return [x for key, x in keyed[0].items() if all(key in other for other in keyed)]


def type_of(value: Any) -> str:
    """Of a constant that is no array or object. Here an integer is no "number"."""
    if _is_number(value) and abs(value) < math.inf:
        return "number" if value % 1 else "integer"
    if value is None or isinstance(value, bool | str):
        return "null" if value is None else "boolean" if isinstance(value, bool) else "string"
    raise ValueError(f"a schema's const or enum must hold JSON values; got {value!r:.80}")


def types(option: Option) -> set[str]:
    found = set(TYPES)
    for names in each(option, "type"):
        found &= {*names, "integer"} if "number" in names else set(names)
    listed = constants(option)
    return found if listed is None else found & set(map(type_of, listed))


def with_implied_type(option: Option) -> Option:
    """Whoever gives `properties` and no `type` wants an object."""
    is_implied = each(option, "properties") and not each(option, "type") + each(option, "enum")
    return (*option, {"type": ["object"]}) if is_implied else option


def required(option: Option) -> list[str]:
    return [name for names in each(option, "required") for name in names]


def named(option: Option) -> list[str]:
    """The properties that are described or required, in the schema's order."""
    return list(dict.fromkeys(itertools.chain(*each(option, "properties"), required(option))))


def property_schemas(option: Option, name: str) -> list[Any]:
    return [
        part.get("properties", {}).get(name, part.get("additionalProperties", True))
        for part in option
    ]


class Reader:
    def __init__(self, root: Any, budget: Budget) -> None:
        self.root, self.budget = root, budget

    def options(
        self, schemas: Sequence[Any], entered: tuple[str, ...] = (), is_exact: bool = True
    ) -> list[Option]:
        """A value is valid under all the schemas if it is under any one of these.

        Args:
            schemas: Each is an object or a boolean.
            entered: The references that have led here without entering an array or object.
            is_exact: False reads `oneOf` as `anyOf`, which allows more values.
        """
        return self._product([self._expand(schema, entered, is_exact) for schema in schemas])

    def _product(self, unions: list[list[Option]]) -> list[Option]:
        longest = sum(max(map(len, union), default=0) for union in unions)
        self.budget.spend(math.prod(map(len, unions)) * (1 + longest))
        return [tuple(itertools.chain(*picks)) for picks in itertools.product(*unions)]

    def _expand(self, schema: Any, entered: tuple[str, ...], is_exact: bool) -> list[Option]:
        self.budget.spend(10)
        if isinstance(schema, bool):
            return [()] * schema
        own = _keywords(schema)
        unions = [_listed([schema["const"]])] if "const" in schema else []
        if "enum" in own:
            self.budget.spend(len(own["enum"]))
            unions.append(_listed(own.pop("enum")))
        if (reference := own.pop("$ref", None)) is not None:
            if reference in entered:
                raise ValueError(f"the schema's $ref {reference!r} stands for itself")
            unions.append(self._expand(self._look_up(reference), (*entered, reference), is_exact))
        unions.append(self.options(own.pop("allOf", []), entered, is_exact))
        choices = {
            keyword: [self._expand(choice, entered, is_exact) for choice in own.pop(keyword)]
            for keyword in ("anyOf", "oneOf")
            if keyword in own
        }
        # OpenAPI and Pydantic need a union's tag even if it has a default.
        tag = schema.get("discriminator")
        if is_exact and choices and isinstance(tag, Mapping) and "propertyName" in tag:
            own["required"] = [*own.get("required", []), tag["propertyName"]]
        if is_exact and "oneOf" in choices:
            choices["oneOf"] = self._exclusive(own, choices["oneOf"])
        unions += [list(itertools.chain(*groups)) for groups in choices.values()]
        return self._product([[(own,)], *unions])

    def _look_up(self, reference: str) -> Any:
        place, *names = unquote(reference).split("/")
        try:
            schema = {"#": self.root}[place]
            for name in names:
                key = name.replace("~1", "/").replace("~0", "~")
                schema = schema[int(key) if _is_list(schema) else key]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the schema's $ref {reference!r} names no part of it") from None
        return schema

    def _exclusive(self, own: dict[str, Any], groups: list[list[Option]]) -> list[list[Option]]:
        """The choices of a `oneOf`, narrowed so that no value is valid under two."""

        def narrowed(option: Option, rivals: list[Option]) -> Option:
            option = with_implied_type((own, *option))
            for rival in rivals:
                if self._are_disjoint(option, (own, *rival)):
                    continue
                missing = [name for name in required(rival) if name not in named(option)]
                option += ({"properties": dict.fromkeys(missing[:1], False)},)
                if not self._are_disjoint(option, (own, *rival)):
                    raise ValueError(
                        "the choices of the schema's oneOf must differ in a type, a constant or "
                        "a required property; use anyOf if a value may match several"
                    )
            return option[1:]

        return [
            [narrowed(x, list(itertools.chain(*groups[:n], *groups[n + 1 :]))) for x in group]
            for n, group in enumerate(groups)
        ]

    def _are_disjoint(self, one: Option, other: Option, depth: int = 2) -> bool:
        """True only if no value is valid under both."""
        both = one + other
        self.budget.spend(10 + sum(map(len, each(both, "enum"))))
        shared = types(both)
        if shared != {"object"} or not depth:
            return not shared
        return any(
            all(
                self._are_disjoint(option, (), depth - 1)
                for option in self.options(property_schemas(both, name), is_exact=False)
            )
            for name in required(both)
        )


def _keywords(schema: Any) -> dict[str, Any]:
    """Those that constrain a value, checked, and in the forms of draft 2020-12."""
    if not isinstance(schema, Mapping):
        raise ValueError(f"a schema must be an object or a boolean; got {schema!r:.80}")
    own = dict(schema)
    if own.get("uniqueItems") is False:
        del own["uniqueItems"]
    if refused := own.keys() & _UNSUPPORTED:
        raise ValueError(f"the schema keyword {min(refused)!r} is not supported")
    if isinstance(own.get("type"), str):
        own["type"] = [own["type"]]
    if _is_list(own.get("items")):
        own["prefixItems"], own["items"] = own["items"], own.get("additionalItems", True)
    for bound in "Minimum", "Maximum":
        is_flag = isinstance(own.get(exclusive := f"exclusive{bound}"), bool)
        if is_flag and own.pop(exclusive) and bound.lower() in own:
            own[exclusive] = own.pop(bound.lower())
    own = {keyword: value for keyword, value in own.items() if keyword in _KINDS}
    for keyword, value in own.items():
        expected, fits = _KINDS[keyword]
        if not fits(value):
            raise ValueError(f"a schema's {keyword} must be {expected}; got {value!r:.80}")
    return own


def _listed(values: Sequence[Any]) -> list[Option]:
    """One option for each array or object, and one for all the other values."""
    options: list[dict[str, Any]] = []
    others = []
    for value in values:
        if _is_list(value):
            items = {"prefixItems": [{"const": item} for item in value], "items": False}
            options.append({"type": ["array"], "minItems": len(value)} | items)
        elif isinstance(value, Mapping):
            members = {"properties": {name: {"const": item} for name, item in value.items()}}
            closed = {"type": "object", "required": list(value), "additionalProperties": False}
            options.append(_keywords(closed | members))
        else:
            others.append(value)
    return [(option,) for option in [*options, {"enum": others}]]
