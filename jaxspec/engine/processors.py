"""Readies the processors of one call of `generate`: one that all prompts share, or one each."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.decoding import processing
from jaxspec.decoding.processing import Closure, Stateful, Table, as_pytree, has_state
from jaxspec.protocols import Context, Processor
from jaxspec.utils.closures import convert


def is_list(processor: Any) -> bool:
    return isinstance(processor, Sequence) and not callable(processor)


def converted(processor: Any, vocab_size: int, capacity: int, num_stops: int) -> Processor:
    """A pytree of arrays. Whatever plain functions it holds are traced now, with their values."""
    processor = as_pytree(processor)
    parts = jax.tree.leaves(processor, is_leaf=lambda part: isinstance(part, Closure))
    if not any(isinstance(part, Closure) for part in parts):
        return processor
    tokens, count, stops = (
        jax.ShapeDtypeStruct(x, np.int32) for x in ([capacity], [], [num_stops])
    )
    logits = jax.ShapeDtypeStruct([vocab_size], np.float32)
    text: Any = Context(tokens, count, count, stops)  # type: ignore[arg-type]

    def trace(function: Any, *shapes: Any) -> Any:
        return convert(lambda *x: function(jax.tree.map(jnp.asarray, processor), *x), *shapes)

    init, state = trace(processing.init_state, text)
    process, _ = trace(processing.process, logits, text._replace(state=state))
    if not has_state(processor):
        return process
    return Stateful(init, trace(processing.advance_state, state, count)[0], process)


def alike(processors: Sequence[Any], *sizes: int) -> list[Processor | None]:
    """Each prompt's processor in NumPy, all of one structure and shape. `sizes` are as above."""
    given = {id(each): each for each in processors if each is not None}
    if not given:
        return list(processors)
    ready = [converted(each, *sizes) for each in given.values()]
    if len(set(map(jax.tree.structure, ready))) > 1:
        raise ValueError(
            "a list of processors has one for each prompt, and they may differ only in their "
            "values; use jaxspec.processors.chain to apply several"
        )
    own: dict[int, Any] = dict(zip(given, _of_one_shape(ready), strict=True))
    if any(each is None for each in processors):
        unused = _Optional(np.False_, next(iter(own.values())))
        own = {id(None): unused} | {key: _Optional(np.True_, each) for key, each in own.items()}
    return [own[id(each)] for each in processors]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Optional:
    """Has the same structure either way, so that sequences with and without it share a batch."""

    applies: Any
    processor: Processor

    def init(self, prompt: Context) -> Any:
        return processing.init_state(self.processor, prompt)

    def advance(self, state: Any, token: Array) -> Any:
        return processing.advance_state(self.processor, state, token)

    def __call__(self, logits: Array, context: Context) -> Array:
        return jnp.where(self.applies, processing.process(self.processor, logits, context), logits)


def _of_one_shape(processors: list[Processor]) -> list[Processor]:
    def pad(*parts: Any) -> list[Any]:
        if isinstance(parts[0], Table):
            shape = np.max([part.entries.shape for part in parts], axis=0)
            added = [[(0, n) for n in shape - part.entries.shape] for part in parts]
            return [Table(np.pad(x.entries, n)) for x, n in zip(parts, added, strict=True)]
        if len(shapes := set(map(np.shape, parts))) > 1:
            raise ValueError(f"a list of processors must hold arrays of one shape; got {shapes}")
        return list(np.stack(parts))

    flat = [jax.tree.flatten(each, lambda part: isinstance(part, Table)) for each in processors]
    columns = list(map(pad, *(parts for parts, _ in flat)))
    return [jax.tree.unflatten(flat[0][1], [x[i] for x in columns]) for i in range(len(flat))]
