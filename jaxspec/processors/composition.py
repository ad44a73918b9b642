"""Processors made of functions, or of other processors."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.tree_util import Partial

from jaxspec.decoding import processing
from jaxspec.decoding.processing import Stateful, as_pytree
from jaxspec.protocols import Context, Processor


def stateful(
    init: Callable[[Context], Any], advance: Callable[[Any, Array], Any], process: Processor
) -> Processor:
    """A processor with a state. A draft inherits it, and a rejected draft's is dropped.

    Args:
        init: From the prompt's `Context` to the first state, a pytree of arrays.
        advance: From a state and a token, which may be a banned draft, to the next state.
        process: A processor that reads `context.state`.
    """
    return Stateful(*map(as_pytree, (init, advance, process)))  # type: ignore[arg-type]


def chain(*processors: Processor) -> Processor:
    """Applies the processors in turn. Each has its own state."""
    each = list(map(as_pytree, processors))
    if not any(map(processing.has_state, each)):
        return Partial(_process_all, each)
    return Stateful(*(Partial(part, each) for part in (_init_all, _advance_all, _process_all)))


def _init_all(processors: list[Processor], prompt: Context) -> list[Any]:
    return [processing.init_state(each, prompt) for each in processors]


def _advance_all(processors: list[Processor], states: list[Any], token: Array) -> list[Any]:
    pairs = zip(processors, states, strict=True)
    return [processing.advance_state(each, state, token) for each, state in pairs]


def _process_all(processors: list[Processor], logits: Array, context: Context) -> Array:
    for each, state in zip(processors, context.state or [None] * len(processors), strict=True):
        logits = processing.process(each, logits, context._replace(state=state))
    return logits
