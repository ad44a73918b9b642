"""Work on a long sequence a few tokens at a time, so that its scratch memory is bounded."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# The most float32 values in one of a chunk's temporary arrays.
VALUES_AT_ONCE = 2**26


def chunk_size(values_per_token: int) -> int:
    """A power of two."""
    return 1 << max(VALUES_AT_ONCE // max(values_per_token, 1), 1).bit_length() - 1


def scan_chunks[C, R](
    function: Callable[[C, Any, Array], tuple[C, R]], carry: C, rows: Any, size: int
) -> tuple[C, R]:
    """Runs `function(carry, rows, is_new)`, which gives a carry and a result for each row.

    Padding would copy the arrays, so one chunk may overlap another. `is_new` is false for rows
    that the other will take, which must add nothing to the carry.
    """
    count = len(jax.tree.leaves(rows)[0])
    if count <= size:
        return function(carry, rows, jnp.ones(count, bool))

    def run(carry: C, first: Array | int) -> tuple[C, R]:
        start = jnp.minimum(first, count - size)
        chunk = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), rows)
        return function(carry, chunk, start + jnp.arange(size) >= first)

    def step(state: tuple[C, R], first: Array) -> tuple[tuple[C, R], None]:
        carry, new = run(state[0], first)
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return (carry, jax.tree.map(put, state[1], new)), None

    shapes = jax.eval_shape(run, carry, 0)[1]
    results = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), shapes)
    # Backwards, so that the overlapping chunk's results are the ones overwritten.
    return lax.scan(step, (carry, results), jnp.arange(0, count, size), reverse=True)[0]


def map_chunks[R](function: Callable[[Any], R], rows: Any, size: int) -> R:
    return scan_chunks(lambda _, rows, __: (None, function(rows)), None, rows, size)[1]


def map_recomputing[R](function: Callable[[Any], R], rows: Any, size: int) -> R:
    """Maps a function of one token. Its gradient computes each chunk again, and keeps nothing."""
    return lax.map(jax.checkpoint(function), rows, batch_size=size)


def round_up(size: int) -> int:
    """To a power of two."""
    return 1 << max(size - 1, 0).bit_length()
