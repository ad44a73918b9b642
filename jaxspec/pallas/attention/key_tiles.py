"""The loop of every paged attention kernel: a block of queries, over a range of keys."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxspec.core.fp8_pages import Fp8Pages, Pool
from jaxspec.core.indexing import PADDING
from jaxspec.core.intrinsics import Ref, iota, load, loop
from jaxspec.core.online_softmax import Accumulator, hide
from jaxspec.pallas.operands import matmul, matrix_axis

Scalar = Int[Array, ""]
# From some positions, and whether the cache has them, to which queries see which.
Sees = Callable[[Int[Array, " n"], Bool[Array, "*n"]], Bool[Array, "rows n"]]


class Cache(NamedTuple):
    keys: Pool
    values: Pool
    page_table: Int[Array, "*runs N"]

    def load_tile(
        self,
        run: tuple[Scalar, ...],
        first: Scalar,
        count: int,
        wanted: Bool[Array, " n"] | None,
        head: Scalar,
    ) -> tuple[Float[Array, "n D"], Float[Array, "n D"], Bool[Array, "*n"]]:
        """Keys and values from a position that is a multiple of `count`, and which exist."""
        (num_pages, page_size, _, width), places = self.keys.shape, iota(count)
        size = jnp.int32(page_size)
        if page_size % count:
            page = load(self.page_table, *run, lax.div(first + places, size), fill=PADDING)
            index = page[:, None], lax.rem(first + places, size)[:, None]
        else:
            page = load(self.page_table, *run, lax.div(first, size), fill=PADDING)
            index = page, (lax.rem(first, size) + places)[:, None]
        where = True if wanted is None else wanted[:, None]

        def read(pool: Pool) -> Array:
            if not isinstance(pool, Fp8Pages):
                return load(pool, *index, head, matrix_axis(width)[None], where=where)
            scales = load(pool.scales, index[0], 0, head, index[1], where=where)
            return pool.values_of(read(pool.codes), scales)

        keys, values = read(self.keys), read(self.values)
        exists = (page >= 0) & (page < num_pages)
        return keys, values, exists if wanted is None else wanted & exists


class KeyLoop(NamedTuple):
    """Attends to `size` keys of one head at a time.

    Attributes:
        run: The row of the page table, if it has several.
        factor: Turns products into scores in base 2.
        is_aligned: Whether a tile lies in one page, and unmasked ranges hold whole tiles.
    """

    cache: Cache
    run: tuple[Scalar, ...]
    head: Scalar
    queries: Float[Array, "rows D"]
    factor: Float[Array, ""]
    size: int
    is_aligned: bool

    def add(
        self, sums: Accumulator, low: Scalar, high: Scalar, sees: Sees | None = None
    ) -> Accumulator:
        """Adds the keys from `low` to `high`. Without `sees`, every query sees them all."""
        cache, run, head, queries, factor, count, is_aligned = self
        size = jnp.int32(count)

        def add_tile(tile: Scalar, sums: Accumulator) -> Accumulator:
            positions = tile * size + iota(count)
            wanted = None if is_aligned else (positions >= low) & (positions < high)
            keys, values, exists = cache.load_tile(run, tile * size, count, wanted, head)
            scores = matmul(queries, keys, transpose=True)
            if sees:
                scores, values = hide(scores * factor, values, sees(positions, exists))

            def mix(weights: Array) -> Array:
                return matmul(weights.astype(values.dtype), values)

            if sees:
                return sums.add(scores, mix)
            if is_aligned:
                return sums.add_scaled(scores, factor, exists, mix)
            absent = jnp.where(exists, 0, -math.inf).astype(jnp.float32)[None]
            return sums.add(scores * factor + absent, mix)

        first, end = lax.div(low, size), jnp.where(low < high, high, 0)
        if not sees:
            return loop(first, lax.div(end + size - 1, size), add_tile, sums)
        # There are few such tiles, and a `while` takes no shared memory to fetch them ahead.
        return lax.while_loop(
            lambda state: state[0] * size < end,
            lambda state: (state[0] + 1, add_tile(*state)),
            (first, sums),
        )[1]


def count_blocks(counts: Ref, rows_each: int, size: int) -> Int[Array, " n"]:
    """How many blocks of `size` rows each entry fills, at `rows_each` for each that it counts."""
    return lax.div(load(counts, iota(counts.shape[0])) * rows_each + size - 1, jnp.int32(size))


def find_block(num_blocks: Int[Array, " n"], number: Scalar) -> tuple[Scalar, Scalar]:
    """The entry that has this block, and the block's number among its own."""
    is_before = jnp.cumsum(num_blocks, dtype=jnp.int32) <= number
    before = jnp.sum(jnp.where(is_before, num_blocks, 0), dtype=jnp.int32)
    return jnp.sum(is_before, dtype=jnp.int32), number - before
