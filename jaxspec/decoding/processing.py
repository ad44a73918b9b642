"""Takes a logits processor, and any state that it has, along the text and each draft's path."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.core.indexing import PADDING
from jaxspec.core.tree import Tree
from jaxspec.protocols import Context, Processor, has_state
from jaxspec.utils import checks


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Closure:
    """A plain function, whose values `jit` cannot see."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stateful:
    """A `StatefulProcessor` from its three functions."""

    init: Callable[[Context], Any]
    advance: Callable[[Any, Array], Any]
    process: Processor

    def __call__(self, logits: Array, context: Context) -> Array:
        return self.process(logits, context)


def as_pytree(processor: Any) -> Processor:
    if not callable(processor):
        raise TypeError(f"processor must be a function of logits and a context; got {processor!r}")
    if not jax.tree_util.all_leaves([processor]):
        return processor
    if has_state(processor):
        return Stateful(*map(Closure, (processor.init, processor.advance, processor)))
    return Closure(processor)


def init_state(processor: Any, prompt: Context) -> Any:
    return jax.tree.map(jnp.asarray, processor.init(prompt)) if has_state(processor) else None


def advance_state(processor: Any, state: Any, token: Int[Array, ""]) -> Any:
    if not has_state(processor):
        return state
    after = processor.advance(state, token)
    old, new = (jax.tree.map(lambda x: list(jnp.shape(x)), each) for each in (state, after))
    if old != new:
        raise ValueError(f"the processor's state must keep its shapes, {old}; got {new}")
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), after, state)


def state_after(processor: Any, text: Context, start: Int[Array, ""] | None = None) -> Any:
    """Goes on from `text.state`, which is that at `start`, or else from the prompt."""
    if not has_state(processor):
        return None
    state = text.state
    if start is None:
        start = text.prompt_length
        tokens = jnp.where(jnp.arange(len(text.tokens)) < start, text.tokens, PADDING)
        state = init_state(processor, text._replace(tokens=tokens, length=start, state=None))
    return lax.fori_loop(
        start, text.length, lambda i, state: advance_state(processor, state, text.tokens[i]), state
    )


def process(processor: Processor, logits: Array, context: Context) -> Float[Array, " vocab"]:
    processed = checks.floats("the processor's result", processor(logits, context), logits.shape)
    return processed.astype(jnp.float32)


def process_nodes(
    processor: Processor,
    logits: Float[Array, "N vocab"],
    nodes: Int[Array, " N"],
    tree: Tree,
    committed: Context,
) -> Float[Array, "N vocab"]:
    """Gives each row the committed text, which ends with the root, and its own path."""
    capacity, places = len(committed.tokens), tree.positions(committed.length - 1)

    def one(row: Array, on_path: Array, place: Array) -> Array:
        tokens = committed.tokens.at[jnp.where(on_path, places, capacity)].set(nodes, mode="drop")
        context = committed._replace(tokens=tokens, length=jnp.minimum(place + 1, capacity))
        state = state_after(processor, context, committed.length)
        return process(processor, row, context._replace(state=state))

    return jax.vmap(one)(logits.astype(jnp.float32), tree.mask, places)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cursor:
    """A `Guide`. The vocabulary is the target's, since the processor was made for that."""

    processor: Processor
    context: Context
    vocab_size: int = dataclasses.field(metadata={"static": True})

    def process(
        self, logits: Float[Array, " draft_vocab"], vocab: Int[Array, " draft_vocab"] | None = None
    ) -> Float[Array, " draft_vocab"]:
        """If the processor leaves the drafter no distribution, its own is kept."""
        row = logits = logits.astype(jnp.float32)
        if vocab is None and len(logits) == self.vocab_size:
            row = process(self.processor, row, self.context)
        else:
            ids = jnp.arange(len(logits)) if vocab is None else vocab
            row = jnp.full(self.vocab_size, -jnp.inf, jnp.float32).at[ids].set(row, mode="drop")
            row = process(self.processor, row, self.context)
            row = row.at[ids].get(mode="fill", fill_value=-jnp.inf)
        return jnp.where(jnp.isfinite(jnp.max(row)), row, logits)

    def after(self, token: Int[Array, ""]) -> Self:
        text, token = self.context, jnp.clip(token, 0, self.vocab_size - 1)
        longer = text._replace(
            tokens=text.tokens.at[text.length].set(token, mode="drop"),
            length=jnp.minimum(text.length + 1, len(text.tokens)),
            state=advance_state(self.processor, text.state, token),
        )
        return self.at(longer)

    def at(self, context: Context) -> Self:
        return dataclasses.replace(self, context=context)


class Table(NamedTuple):
    """An array that zeros may pad, so that prompts with tables of other sizes share a batch."""

    entries: Any
