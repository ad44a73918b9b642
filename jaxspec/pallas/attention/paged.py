"""Paged attention for decoding, speculative steps and prefill.

The rows of a program's products are one key head's query heads, for several tokens, so those
read the cache once. A call with few rows is split along the keys too: split-KV, or
flash-decoding (Dao et al., 2023).
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.core.fp8_pages import Fp8Pages, Pool
from jaxspec.core.intrinsics import Ref, iota, load, store
from jaxspec.core.online_softmax import LOG2_E, NO_MAX, Accumulator
from jaxspec.core.sharing import Runs
from jaxspec.core.visibility import Visibility
from jaxspec.pallas.attention import configs
from jaxspec.pallas.attention.cascade import Prefix
from jaxspec.pallas.attention.key_tiles import Cache, KeyLoop, Scalar, count_blocks, find_block
from jaxspec.pallas.lowering import Backend, launch
from jaxspec.pallas.operands import matrix_axis
from jaxspec.utils.vmap import planned


class _Block(NamedTuple):
    """A program's rows: `group` queries of one key `head` for each token, up to the token `end`."""

    first_row: Scalar
    end: Scalar | int
    head: Scalar
    group: int
    tiles: configs.Tiles

    def places(self) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
        """Each row's token and query head."""
        rows, group = iota(self.tiles.rows), jnp.int32(self.group)
        # Otherwise the offsets are constants, and need no registers.
        if self.tiles.rows % self.group:
            rows += lax.rem(self.first_row, group)
        tokens = lax.div(self.first_row, group) + lax.div(rows, group)
        return tokens, self.head * group + lax.rem(rows, group)


def attend(
    q: Float[Array, "T H D"],
    keys: Pool,
    values: Pool,
    page_table: Int[Array, " N"],
    visibility: Visibility,
    scale: Float[Array, ""],
    prefix: Prefix | None = None,
    *,
    architecture: str | None,
    backend: Backend,
) -> Float[Array, "T H D"]:
    """Reads only the keys after any `prefix`."""
    (num_tokens, num_heads, width), (_, page_size, kv_heads, _) = q.shape, keys.shape
    num_rows = num_tokens * num_heads // kv_heads
    tiles = configs.tiles(architecture, num_rows, width, q.dtype.itemsize)
    grid = kv_heads, pl.cdiv(num_rows, tiles.rows)
    result = jax.ShapeDtypeStruct(q.shape, q.dtype)

    def plan(batch: int) -> int:
        return configs.num_splits(max(batch, 1) * math.prod(grid), len(page_table) * page_size)

    def run(num_splits: int, *operands: Any) -> Array:
        partials = jax.eval_shape(lambda: Accumulator.empty(*q.shape[:2], num_splits, width))
        out = launch(
            functools.partial(_attend_pages, tiles=tiles, num_splits=num_splits),
            *operands,
            out=result if num_splits == 1 else partials,
            grid=(num_splits, *grid),
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
            backend=backend,
        )
        if num_splits == 1:
            return out
        return launch(_merge_pages, out, out=result, grid=q.shape[:2], backend=backend)

    return planned(plan, run, q, Cache(keys, values, page_table), visibility, scale, prefix)


def attend_runs(
    q: Float[Array, "T H D"],
    keys: Pool,
    values: Pool,
    page_tables: Int[Array, "runs N"],
    runs: Runs,
    visibility: Visibility,
    scale: Float[Array, ""],
    *,
    architecture: str | None,
    backend: Backend,
) -> Float[Array, "T H D"]:
    """`visibility` has a start and a length for each run. Rows outside the runs are not written."""
    (num_tokens, num_heads, width), kv_heads = q.shape, keys.shape[2]
    num_rows = num_tokens * num_heads // kv_heads
    tiles = configs.tiles(architecture, num_rows, width, q.dtype.itemsize)
    # Sixteen warps spill fewer registers than eight, unless they must widen FP8.
    if tiles.rows == 256 and not isinstance(keys, Fp8Pages):
        tiles = tiles._replace(num_warps=16)
    return launch(
        functools.partial(_attend_runs, tiles=tiles),
        q,
        Cache(keys, values, page_tables),
        runs,
        visibility,
        scale,
        out=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(num_rows // tiles.rows + len(runs.firsts), kv_heads),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        backend=backend,
    )


def _attend_pages(
    q: Ref,
    cache: Cache,
    visibility: Visibility,
    scale: Ref,
    prefix: Prefix | None,
    out: Ref | Accumulator,
    *,
    tiles: configs.Tiles,
    num_splits: int,
) -> None:
    group, split = q.shape[1] // cache.keys.shape[2], pl.program_id(0)
    # The last tokens see the most keys, so they start first.
    number = pl.cdiv(q.shape[0] * group, tiles.rows) - 1 - pl.program_id(2)
    block = _Block(number * tiles.rows, q.shape[0], pl.program_id(1), group, tiles)
    visibility = visibility._replace(start=load(visibility.start), length=load(visibility.length))
    known, num_parts = (0, 0) if prefix is None else prefix.extent(visibility)
    sums = _attend_block(q, cache, visibility, scale, block, known, split, num_splits)
    (tokens, heads), channels = block.places(), matrix_axis(q.shape[2])[None]
    if prefix is not None:
        sums = prefix.add_to(sums, tokens, heads, (split, num_parts, num_splits))
    if isinstance(out, Accumulator):
        store(out.max, tokens, heads, split, value=sums.max)
        store(out.sumexp, tokens, heads, split, value=sums.sumexp)
        store(out.values, tokens[:, None], heads[:, None], split, channels, value=sums.values)
    else:
        store(out, tokens[:, None], heads[:, None], channels, value=sums.result())


def _attend_runs(
    q: Ref,
    cache: Cache,
    runs: Runs,
    visibility: Visibility,
    scale: Ref,
    out: Ref,
    *,
    tiles: configs.Tiles,
) -> None:
    group, head = q.shape[1] // cache.keys.shape[2], pl.program_id(1)
    num_blocks = count_blocks(runs.counts, group, tiles.rows)
    number = jnp.sum(num_blocks, dtype=jnp.int32) - 1 - pl.program_id(0)

    @pl.when(number >= 0)
    def _() -> None:
        run, within = find_block(num_blocks, number)
        first = load(runs.firsts, run)
        end = first + load(runs.counts, run)
        block = _Block(first * group + within * tiles.rows, end, head, group, tiles)
        # Queries keep their numbers in the whole call, so the start is moved to match.
        start, length = load(visibility.start, run) - first, load(visibility.length, run)
        own = visibility._replace(start=start, length=length)
        sums = _attend_block(q, cache, own, scale, block, run=(run,))
        tokens, heads = (x[:, None] for x in block.places())
        channels = matrix_axis(q.shape[2])[None]
        store(out, tokens, heads, channels, value=sums.result(), where=tokens < end)


def _attend_block(
    q: Ref,
    cache: Cache,
    visibility: Visibility,
    scale: Ref,
    block: _Block,
    known: Scalar | int = 0,
    split: Scalar | int = 0,
    num_splits: int = 1,
    run: tuple[Scalar, ...] = (),
) -> Accumulator:
    (tokens, heads), tiles, size = block.places(), block.tiles, jnp.int32(block.tiles.keys)
    queries = load(q, tokens[:, None], heads[:, None], matrix_axis(q.shape[2])[None])
    # With several tokens there are masked tiles anyway, and those take the ragged ends too.
    is_aligned = q.shape[0] > 1 and not cache.keys.shape[1] % tiles.keys
    keys = KeyLoop(cache, run, block.head, queries, load(scale) * LOG2_E, tiles.keys, is_aligned)

    def sees(positions: Array, exists: Array) -> Array:
        seen = visibility._replace(length=jnp.where(exists, visibility.length, 0))
        return seen.sees(load, tokens[:, None], positions[None])

    low, common_low, common_high, high = _key_ranges(visibility, block, known)
    if is_aligned:
        common_low = jnp.minimum(lax.div(common_low + size - 1, size) * size, high)
        common_high = jnp.maximum(lax.div(common_high, size) * size, common_low)
    sums = Accumulator.empty(*queries.shape)
    sums = keys.add(sums, *_share(common_low, common_high, split, num_splits, size))
    # The last split has the fewest common keys, and takes those that only some rows see.
    is_last = split == num_splits - 1
    if q.shape[0] > 1 and visibility.oldest is not None:
        sums = keys.add(sums, low, jnp.where(is_last, common_low, 0), sees)
    if q.shape[0] > 1 or visibility.mask is not None:
        sums = keys.add(sums, common_high, jnp.where(is_last, high, 0), sees)
    return sums


def _key_ranges(
    visibility: Visibility, block: _Block, known: Scalar | int
) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """Some row sees the keys between the outer bounds, and every row those between the inner."""
    start, high, size = visibility.start, visibility.length, block.tiles.rows
    first, last = (lax.div(block.first_row + row, jnp.int32(block.group)) for row in (0, size - 1))
    last, common_high = jnp.minimum(last, block.end - 1), start
    if visibility.mask is None:
        common_high, high = start + first + 1, jnp.clip(start + last + 1, 0, high)
    low = common_low = jnp.int32(known)
    if visibility.oldest is not None:
        oldest = load(visibility.oldest, jnp.minimum(first + iota(size), last))
        low, common_low = jnp.min(oldest), jnp.minimum(jnp.max(oldest), high)
    return low, common_low, jnp.clip(common_high, common_low, high), high


def _share(
    low: Scalar, high: Scalar, split: Scalar | int, num_splits: int, size: Scalar
) -> tuple[Scalar, Scalar]:
    """One split's part of a range of keys, cut at the edges of tiles."""
    if num_splits == 1:
        return low, high
    origin = lax.div(low, size) * size
    each = lax.div(high - origin + size * num_splits - 1, size * num_splits) * size
    return jnp.maximum(origin + split * each, low), jnp.minimum(origin + (split + 1) * each, high)


def _merge_pages(splits: Accumulator, out: Ref) -> None:
    row, channels = (pl.program_id(0), pl.program_id(1)), iota(out.shape[2])
    each = iota(splits.max.shape[2])
    maxima = load(splits.max, *row, each, fill=NO_MAX)
    shares = jnp.exp2(maxima - jnp.max(maxima))
    sumexp = jnp.sum(load(splits.sumexp, *row, each) * shares)
    values = jnp.sum(load(splits.values, *row, each[:, None], channels[None]) * shares[:, None], 0)
    store(out, *row, channels, value=values * jnp.where(sumexp == 0, 0, 1 / sumexp))
