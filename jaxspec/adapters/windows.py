"""Reads a run of cache entries through a function that knows nothing of padding or of overflow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxspec.core.indexing import take
from jaxspec.protocols import Branches
from jaxspec.utils.vmap import batch_max


class Reading(NamedTuple):
    logits: Float[Array, "T vocab"]
    cache: Any
    hidden: list[Float[Array, "T hidden"]]


class Window(NamedTuple):
    """The new tokens are the entries from `start` to `end`, out of `capacity`."""

    start: Int[Array, ""]
    end: Int[Array, ""]
    capacity: int
    branches: Branches | None

    def layout(self, entries: Int[Array, " n"]) -> tuple[Int[Array, " n"], Bool[Array, "n keys"]]:
        """Some entries' positions, and what each sees. All but the new ones form a chain."""
        keys = jnp.arange(self.capacity, dtype=jnp.int32)[None]
        causal = keys <= entries[:, None]
        if self.branches is None:
            return entries, causal
        root, rows = self.start - self.branches.num_cached, entries - self.start
        is_node = (rows >= 0) & (entries < self.end)
        sees = (keys < root) | take(self.branches.mask, rows[:, None], keys - root)
        positions = jnp.where(is_node, root + take(self.branches.depths, rows), entries)
        return positions, jnp.where(is_node[:, None], sees, causal)


def read_around_overflows(
    read: Callable[[Any, Bool[Array, " T"]], Reading],
    cache: Any,
    window: Window,
    entries: Int[Array, " T"],
) -> Reading:
    """Gives NaN logits to each token that overflows and to its descendants, and to no other.

    Most attention multiplies an unseen token's value by zero, so a draft that overflows would spoil
    every row, and the cache. `read` shows a harmless token in place of those that it is told to
    hide. Usually there is one reading; otherwise ever more are hidden, until the culprit is.
    """
    sees = window.layout(entries)[1][:, entries]

    def read_again(carry: Any) -> Any:
        reading, end, lost, _ = carry
        hidden = lost | (entries >= end)
        reading = read(reading.cache, hidden)
        is_spoilt = jnp.any(~jnp.all(reading.logits < jnp.inf, axis=1) & ~hidden)
        narrows, is_found = is_spoilt & (end > window.start), ~is_spoilt & (end < window.end)
        lost |= is_found & jnp.any(sees & (entries == end)[None], axis=1)
        end = jnp.where(is_found, window.end, end - narrows)
        return reading, end, lost, (narrows | is_found).astype(jnp.int32)

    none = jnp.zeros(len(entries), bool)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(read, cache, none)._replace(cache=None))
    start = blank._replace(cache=cache), window.end, none, jnp.int32(1)
    reading, end, lost, _ = lax.while_loop(lambda carry: batch_max(carry[3]) > 0, read_again, start)
    lost |= (entries >= end) & (entries < window.end)
    return reading._replace(logits=jnp.where(lost[:, None], jnp.nan, reading.logits))
