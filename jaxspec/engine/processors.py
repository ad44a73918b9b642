"""Readies processors for the engine: the one that all requests share, and their own."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.decoding import processing
from jaxspec.decoding.processing import Closure, Stateful, Table, as_pytree
from jaxspec.engine.request import Request
from jaxspec.protocols import Context, Processor, has_state
from jaxspec.utils.closures import convert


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


class OwnProcessors:
    """The requests' own, in NumPy and of one structure, so that they can lie in a batch of slots.

    Attributes:
        unused: Stands in the slot of a request that has none. None while no request has any.
    """

    def __init__(self, *sizes: int) -> None:
        """`sizes` are as for `converted`."""
        self.sizes, self.unused = sizes, cast(_Optional | None, None)
        self._ready = weakref.WeakKeyDictionary[Request, Processor]()

    def add(self, requests: Sequence[Request]) -> bool:
        """All or nothing. True if the slots need other shapes from now on."""
        given = {id(p): p for r in requests if (p := r.settings.processor) is not None}
        if not given:
            return False
        ready = {key: jax.device_get(converted(p, *self.sizes)) for key, p in given.items()}
        is_in_use = any(not request.done for request in self._ready)
        each, old = [*ready.values()], self.unused and self.unused.processor
        if old is not None and (is_in_use or _layout(old) == _layout(each[0])):
            each.append(old)
        if len({_layout(processor)[0] for processor in each}) > 1:
            raise ValueError(
                "the processors of several prompts may differ only in their values; use "
                "jaxspec.processors.chain to apply several"
            )
        if len(shapes := {_layout(processor)[1] for processor in each}) > 1:
            raise ValueError(f"a list of processors must hold arrays of one shape; got {shapes}")
        largest = jax.tree.map(_padded, *each, is_leaf=_is_table)
        self.unused = _Optional(np.False_, largest)
        self._ready.update(
            {r: ready[key] for r in requests if (key := id(r.settings.processor)) in ready}
        )
        return old is None or _shapes(old) != _shapes(largest)

    def of(self, request: Request) -> Processor | None:
        if self.unused is None or request not in self._ready:
            return self.unused
        pair = self._ready[request], self.unused.processor
        return _Optional(np.True_, jax.tree.map(_padded, *pair, is_leaf=_is_table))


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


def _is_table(part: Any) -> bool:
    return isinstance(part, Table)


def _layout(processor: Processor) -> tuple[Any, tuple[Any, ...]]:
    """Its structure, and the shapes that padding cannot change."""
    parts = jax.tree.leaves(processor, is_leaf=_is_table)
    return jax.tree.structure(processor), tuple(np.shape(x) for x in parts if not _is_table(x))


def _shapes(processor: Processor) -> Any:
    types = [(np.shape(x), np.asarray(x).dtype) for x in jax.tree.leaves(processor)]
    return jax.tree.structure(processor), types


def _padded(first: Any, *others: Any) -> Any:
    """The first part, in a shape and a type that would hold any of them."""
    if not _is_table(first):
        return np.asarray(first, np.result_type(*map(np.asarray, (first, *others))))
    tables = [part.entries for part in (first, *others)]
    added = np.max([table.shape for table in tables], axis=0) - tables[0].shape
    return Table(np.pad(_padded(*tables), [(0, count) for count in added]))
