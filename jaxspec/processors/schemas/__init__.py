"""From a JSON schema to a pushdown automaton over bytes that accepts only valid values."""

from collections.abc import Mapping
from typing import Any

from jaxspec.processors.automata import Automaton
from jaxspec.processors.schemas.grammar import determinize
from jaxspec.processors.schemas.values import grammar_of


def over_bytes(schema: Mapping[str, Any]) -> Automaton:
    if not isinstance(schema, Mapping):
        raise TypeError(
            f"schema must be a dictionary or JSON text; got {schema!r:.80}. "
            "For a Pydantic model, pass its model_json_schema()."
        )
    try:
        return determinize(grammar_of(schema))
    except RecursionError:
        raise ValueError("the schema or one of its patterns nests too deeply") from None
