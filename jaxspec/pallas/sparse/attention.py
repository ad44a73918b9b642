"""Split-KV attention (flash-decoding; Dao et al., 2023) over listed rows of a pool.

Each program runs an online softmax (Milakov and Gimelshein, 2018) over one split of a token's
list. A second kernel merges the splits.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.core.indexing import PADDING
from jaxspec.core.intrinsics import Ref, iota, load, loop, store
from jaxspec.core.rows import Rows
from jaxspec.pallas import configs
from jaxspec.pallas.lowering import Backend, launch
from jaxspec.pallas.operands import Operand, matmul, matrix_axis
from jaxspec.pallas.sparse import key_tiles

_LOG2_E = math.log2(math.e)
_NO_MAXIMUM = -1e30  # finite, so that an empty list gives no NaN


class _Softmax(NamedTuple):
    """The state of an online softmax: the running maximum, in base 2, and sums relative to it."""

    maximum: Float[Array, "..."]
    sumexp: Float[Array, "..."]
    values: Float[Array, "... value_dim"]

    def finish(self, sinks: Ref, out: Any, token: Array, heads: Array, channels: Array) -> None:
        """Writes the output, and the log-sum-exp if there is a place for it."""
        row = 0 if sinks.shape[0] == 1 else lax.rem(token, jnp.int32(sinks.shape[0]))
        # The sink, relative to the maximum, may overflow; the output is then rightly zero.
        sumexp = self.sumexp + jnp.exp2(load(sinks, row, heads) * _LOG2_E - self.maximum)
        values = self.values * jnp.where(sumexp == 0, 0, 1 / sumexp)[:, None]
        store(out[0], token, heads[:, None], channels, value=values)
        if out[1] is not None:
            log_sums = self.maximum / _LOG2_E + jnp.log(self.sumexp)
            store(out[1], token, heads, value=log_sums, where=jnp.min(channels) == 0)


def sparse_attention(
    q: Float[Array, "T H D"],
    pools: Sequence[Rows],
    lists: Sequence[Int[Array, "T _"]],
    scale: Float[Array, ""],
    sink: Float[Array, "S H"],
    *,
    value_dim: int,
    with_sums: bool,
    split_size: int | None,
    widen: bool,
    size: configs.AttentionSize,
    backend: Backend,
) -> tuple[Float[Array, "T H value_dim"], Float[Array, "T H"] | None]:
    """The pools are stored alike. The splits share out the tiles of one list after another."""
    (num_tokens, num_heads, _), counts = q.shape, [indices.shape[1] for indices in lists]
    head_blocks = pl.cdiv(num_heads, size.heads)
    num_tiles = sum(pl.cdiv(count, size.keys) for count in counts)
    if split_size is None:
        wanted = max(configs.ATTENTION_PROGRAMS // (num_tokens * head_blocks), 1)
        split_size = max(pl.cdiv(sum(counts), wanted), configs.SHORTEST_SPLIT)
    share = pl.cdiv(split_size, size.keys)
    num_splits = 1 if split_size >= sum(counts) else pl.cdiv(num_tiles, share)

    log_sums = jax.ShapeDtypeStruct(q.shape[:2], jnp.float32) if with_sums else None
    result = jax.ShapeDtypeStruct((num_tokens, num_heads, value_dim), q.dtype), log_sums
    sums = jax.ShapeDtypeStruct((num_tokens, num_splits, num_heads), jnp.float32)
    # Writing these is much of a short call's time. They could overflow float16.
    dtype = jnp.bfloat16 if q.dtype == jnp.bfloat16 else jnp.float32
    partials = _Softmax(sums, sums, jax.ShapeDtypeStruct((*sums.shape, value_dim), dtype))  # type: ignore[arg-type]
    out = launch(
        functools.partial(_attend_split, value_dim=value_dim, size=size, share=share),
        q,
        [pool._replace(codes=Operand.of(pool.codes, widen)) for pool in pools],
        list(lists),
        scale,
        sink,
        out=result if num_splits == 1 else partials,
        grid=(num_tokens, num_splits, head_blocks),
        num_warps=size.num_warps,
        num_stages=size.num_stages,
        backend=backend,
    )
    if num_splits == 1:
        return out
    tile = configs.merge_tile(num_splits, num_heads, value_dim)
    return launch(
        functools.partial(_merge_splits, tile=tile),
        out,
        sink,
        out=result,
        grid=(num_tokens, pl.cdiv(num_heads, tile[1]), pl.cdiv(value_dim, tile[2])),
        num_warps=1,
        backend=backend,
    )


def _attend_split(
    q: Ref,
    pools: list[Rows],
    lists: list[Ref],
    scale: Ref,
    sink: Ref,
    out: tuple[Ref, Ref | None] | _Softmax,
    *,
    value_dim: int,
    size: configs.AttentionSize,
    share: int,
) -> None:
    token, split, tile, together = pl.program_id(0), pl.program_id(1), size.keys, size.heads
    heads, channels = pl.program_id(2) * together + iota(together), matrix_axis(value_dim)
    # Where keys are the values and some more channels, those get a tile of their own.
    shared = value_dim if pools[0].values is None else q.shape[2]
    parts = [(0, shared)] + [(shared, q.shape[2])] * (shared < q.shape[2])
    spans = [(start + matrix_axis(end - start), end) for start, end in parts]
    if size.deinterleaves:
        spans[0] = key_tiles.deinterleaved_channels(shared), shared
    queries = [load(q, token, heads[:, None], span, where=span < end) for span, end in spans]
    factor = scale[...] * _LOG2_E

    def add_tile(
        pool: Rows, indices: Ref, first: Array, count: Any, turn: Array, partial: _Softmax
    ) -> _Softmax:
        number = first + turn
        places = number * tile + iota(tile)
        rows = load(indices, token, places, fill=PADDING)
        if size.prefetches and share > 1:
            later = load(indices, token, places + tile, fill=PADDING, where=turn + 1 < count)
            key_tiles.prefetch_rows(pool, later)
        keys = [key_tiles.load_channels(pool, rows, *part).astype(q.dtype) for part in parts]
        if size.deinterleaves:
            keys[0] = key_tiles.deinterleave(keys[0])
        # Scaled apart, since Triton would chain the products and repeat one in each warp group.
        products = [
            matmul(*pair, transpose=True) * factor for pair in zip(queries, keys, strict=True)
        ]
        exists = (rows >= 0) & (rows < pool.codes.data.shape[0])
        scores = jnp.where(exists, functools.reduce(jnp.add, products), -math.inf)

        def weigh() -> tuple[Array, ...]:
            maximum = jnp.maximum(partial.maximum, jnp.max(scores, axis=1))
            weights = jnp.exp2(scores - maximum[:, None])
            return maximum, jnp.sum(weights, axis=1), weights.astype(q.dtype)

        def nothing() -> tuple[Array, ...]:
            return partial.maximum, jnp.zeros_like(partial.sumexp), jnp.zeros(scores.shape, q.dtype)

        # Without a branch between the two products, Triton repeats the first in each warp group.
        maximum, sumexp, weights = lax.cond(number * tile < indices.shape[1], weigh, nothing)
        decay = jnp.exp2(partial.maximum - maximum)
        listed = keys[0] if pool.values is None else load(pool.values, rows[:, None], channels)
        values = partial.values * decay[:, None] + matmul(weights, listed)
        return _Softmax(maximum, partial.sumexp * decay + sumexp, values)

    partial = _empty(together, len(channels))
    start = split * share
    for pool, indices in zip(pools, lists, strict=True):
        first, whole = jnp.maximum(start, 0), pl.cdiv(indices.shape[1], tile)
        count: Any = min(share, whole) if isinstance(out, _Softmax) else whole
        if len(pools) > 1 and isinstance(out, _Softmax):
            count = jnp.minimum(start + share, whole) - first
        partial = loop(0, count, functools.partial(add_tile, pool, indices, first, count), partial)
        start -= whole
    if size.deinterleaves:
        partial = partial._replace(values=key_tiles.interleave(partial.values))
    if isinstance(out, _Softmax):
        store(out.maximum, token, split, heads, value=partial.maximum)
        store(out.sumexp, token, split, heads, value=partial.sumexp)
        store(out.values, token, split, heads[:, None], channels, value=partial.values)
    else:
        partial.finish(sink, out, token, heads, channels)


def _merge_splits(
    splits: _Softmax, sink: Ref, out: tuple[Ref, Ref | None], *, tile: tuple[int, int, int]
) -> None:
    token, num_splits, lanes = pl.program_id(0), splits.maximum.shape[1], iota(tile[0])[:, None]
    heads, channels = (pl.program_id(axis) * tile[axis] + iota(tile[axis]) for axis in (1, 2))

    def add_splits(turn: Array, merged: _Softmax) -> _Softmax:
        own = turn * len(lanes) + lanes
        maxima = load(splits.maximum, token, own, heads, fill=_NO_MAXIMUM)
        values = load(splits.values, token, own[..., None], heads[:, None], channels)
        values = values.astype(jnp.float32)
        maximum = jnp.maximum(merged.maximum, jnp.max(maxima, axis=0))
        old, new = jnp.exp2(merged.maximum - maximum), jnp.exp2(maxima - maximum)
        return _Softmax(
            maximum,
            merged.sumexp * old + jnp.sum(load(splits.sumexp, token, own, heads) * new, axis=0),
            merged.values * old[:, None] + jnp.sum(values * new[..., None], axis=0),
        )

    empty = _empty(len(heads), len(channels))
    merged = loop(0, pl.cdiv(num_splits, len(lanes)), add_splits, empty)
    merged.finish(sink, out, token, heads, channels)


def _empty(num_heads: int, width: int) -> _Softmax:
    zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
    return _Softmax(zeros(num_heads) + _NO_MAXIMUM, zeros(num_heads), zeros((num_heads, width)))
