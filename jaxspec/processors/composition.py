"""Processors made of functions, or of other processors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int

from jaxspec.core.indexing import PADDING, take
from jaxspec.decoding import processing
from jaxspec.decoding.processing import Stateful, Table, as_pytree
from jaxspec.protocols import Context, Processor
from jaxspec.utils import checks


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


def after(tokens: Sequence[int], processor: Processor) -> Processor:
    """Applies the processor from the end of the first run of these ids, such as `</think>`.

    The run must end in the output or with the prompt's last token, so that one in an earlier
    turn does not count. The processor takes the text after the run for the whole output: its
    state advances from there, and `prompt_length` points there.

    Examples:
        >>> from jaxspec import processors
        >>> banning = after([1, 2], processors.logit_bias({0: -jnp.inf}, 3))
        >>> prompt = Context(jnp.array([1, -1]), 1, prompt_length=1)
        >>> state = banning.advance(banning.init(prompt), 2)
        >>> banning(jnp.zeros(3), Context(jnp.array([1, 2]), 2, 1, state=state))
        Array([-inf,   0.,   0.], dtype=float32)
    """
    ids = checks.token_ids("tokens", tokens, 2**31 - 1)
    return _After(Table(ids[::-1].astype(np.int32) + 1), as_pytree(processor))


class _Progress(NamedTuple):
    recent: Int[Array, " run"]  # the newest first; stays as it is once it matches the run
    start: Int[Array, ""]  # the text's length, up to the end of the run
    inner: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _After:
    run: Table  # its ids plus one, last first, so that padding matches any token
    processor: Processor

    def init(self, prompt: Context) -> _Progress:
        places = prompt.length - 1 - jnp.arange(len(self.run.entries))
        recent = take(prompt.tokens, places, fill=PADDING)
        return _Progress(recent, prompt.length, processing.init_state(self.processor, prompt))

    def advance(self, state: _Progress, token: Int[Array, ""]) -> _Progress:
        waiting = _Progress(jnp.append(token, state.recent[:-1]), state.start + 1, state.inner)
        applying = state._replace(
            inner=processing.advance_state(self.processor, state.inner, token)
        )
        return jax.tree.map(Partial(jnp.where, self._applies(state)), applying, waiting)

    def __call__(self, logits: Float[Array, " vocab"], context: Context) -> Float[Array, " vocab"]:
        inner = context._replace(prompt_length=context.state.start, state=context.state.inner)
        processed = processing.process(self.processor, logits, inner)
        return jnp.where(self._applies(context.state), processed, logits)

    def _applies(self, state: _Progress) -> Bool[Array, ""]:
        return jnp.all((self.run.entries == state.recent + 1) | (self.run.entries == 0))


def _init_all(processors: list[Processor], prompt: Context) -> list[Any]:
    return [processing.init_state(each, prompt) for each in processors]


def _advance_all(processors: list[Processor], states: list[Any], token: Array) -> list[Any]:
    pairs = zip(processors, states, strict=True)
    return [processing.advance_state(each, state, token) for each, state in pairs]


def _process_all(processors: list[Processor], logits: Array, context: Context) -> Array:
    for each, state in zip(processors, context.state or [None] * len(processors), strict=True):
        logits = processing.process(each, logits, context._replace(state=state))
    return logits
