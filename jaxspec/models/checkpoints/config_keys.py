"""Reads the keys of a `config.json`, and names any that is missing, ill-typed or unsupported."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxspec.models.checkpoints.checkpoint import CheckpointError

Json = dict[str, Any]


class Kind(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def integer_from(least: int) -> Kind:
    return Kind(f"an integer, {least} or more", lambda x: type(x) is int and x >= least)


def one_of(*choices: Any) -> Kind:
    return Kind(f"one of {', '.join(map(json.dumps, choices))}", lambda x: x in choices)


def list_of(kind: Kind) -> Kind:
    return Kind(
        f"a list, each item {kind.description}",
        lambda x: isinstance(x, list | tuple) and all(map(kind.accepts, x)),
    )


SIZE, COUNT = integer_from(1), integer_from(0)
POSITIVE = Kind("a positive number", lambda x: type(x) in (int, float) and 0 < x < math.inf)
EPSILON = Kind("a number, 0 or more", lambda x: type(x) in (int, float) and 0 <= x < math.inf)
FLAG = Kind("true or false", lambda x: isinstance(x, bool))
TEXT = Kind("a string", lambda x: isinstance(x, str))
OBJECT = Kind("an object", lambda x: isinstance(x, dict))
_REQUIRED = object()


def read(config: Json, key: str, kind: Kind, default: Any = _REQUIRED) -> Any:
    """The value of `key`. It may be null only if the default is None."""
    value = config.get(key, default)
    if value is _REQUIRED:
        raise CheckpointError(f"config.json lacks {key!r}")
    if value is not default and not kind.accepts(value):
        raise CheckpointError(
            f"the config option {key} must be {kind.description}; got {json.dumps(value):.200}"
        )
    return value


def section(config: Json, key: str) -> Json:
    """A nested object, which is empty if absent or null."""
    return read(config, key, OBJECT, None) or {}


def per_layer[T](config: Json, key: str, count: int, *choices: T) -> list[T]:
    """A list with one of the `choices` for each of `count` layers, and perhaps for more."""
    if len(values := read(config, key, list_of(one_of(*choices)))) < count:
        raise CheckpointError(f"{key} must cover all {count} layers; got {len(values)}")
    return values


def check_options(config: Json, supported: Json) -> None:
    """Refuses keys that are set to anything but the one value that is implemented."""
    for key, value in supported.items():
        if config.get(key) not in (value, None):
            raise CheckpointError(f"the config option {key}={config[key]!r} is not supported")


def architectures_of(config: Json) -> list[str]:
    return list(read(config, "architectures", list_of(TEXT), None) or ())


def describe_architecture(config: Json) -> str:
    names = ", ".join(architectures_of(config)) or "unnamed"
    return f"architecture {names} (model_type {config.get('model_type')!r})"


def model_type_of(config: Json, supported: dict[str, str]) -> str:
    """Checks `model_type` and `architectures` against a mapping from one to the other."""
    model_type, named = read(config, "model_type", TEXT, None), architectures_of(config)
    if model_type not in supported or set(named) - {supported[model_type]}:
        choices = ", ".join(f"{name} ({key!r})" for key, name in supported.items())
        raise CheckpointError(
            f"{describe_architecture(config)} is not supported; use one of {choices}"
        )
    return model_type
