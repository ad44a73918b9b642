"""Pure functions that change the target's logits, given the text that leads to them."""

from jaxspec.processors.biases import logit_bias, min_length, penalties
from jaxspec.processors.composition import after, chain, stateful
from jaxspec.processors.constraints import json_schema, regex
from jaxspec.protocols import Context, Processor

__all__ = [
    "Context",
    "Processor",
    "after",
    "chain",
    "json_schema",
    "logit_bias",
    "min_length",
    "penalties",
    "regex",
    "stateful",
]
