"""Cascade attention: all the queries that share some pages attend to them in one product."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.core.fp8_pages import Pool
from jaxspec.core.indexing import PADDING
from jaxspec.core.intrinsics import Ref, iota, load, store
from jaxspec.core.online_softmax import LOG2_E, NO_MAX, Accumulator
from jaxspec.core.sharing import Spans
from jaxspec.core.visibility import Visibility
from jaxspec.pallas.attention import configs
from jaxspec.pallas.attention.key_tiles import Cache, KeyLoop, Scalar, count_blocks, find_block
from jaxspec.pallas.lowering import Backend, launch
from jaxspec.pallas.operands import matrix_axis


class Prefix(NamedTuple):
    """A sequence's `Cascade.ends`, and its sums over each part: [parts, T, H]."""

    ends: Int[Array, " parts"]
    sums: Accumulator

    def extent(self, visibility: Visibility) -> tuple[Scalar, Scalar]:
        """Its length and number of parts; zeros unless every query sees all of it."""
        ends = load(self.ends, iota(self.ends.shape[0]))
        is_seen = jnp.max(ends) <= jnp.minimum(visibility.start, visibility.length)
        ends = jnp.where(is_seen, ends, 0)
        return jnp.max(ends), jnp.sum(ends > 0, dtype=jnp.int32)

    def add_to(
        self,
        sums: Accumulator,
        tokens: Array,
        heads: Array,
        parts: tuple[Scalar, Scalar | int, int],
    ) -> Accumulator:
        """`parts` has a range's start, stop and step."""
        (first, end, step), channels = parts, matrix_axis(self.sums.values.shape[3])[None]

        def add(part: Scalar, sums: Accumulator) -> tuple[Scalar, Accumulator]:
            other = Accumulator(
                load(self.sums.max, part, tokens, heads, fill=NO_MAX),
                load(self.sums.sumexp, part, tokens, heads),
                load(self.sums.values, part, tokens[:, None], heads[:, None], channels),
            )
            return part + step, sums.merge(other)

        return lax.while_loop(lambda x: x[0] < end, lambda x: add(*x), (first, sums))[1]


def attend_spans(
    q: Float[Array, "B T H D"],
    keys: Pool,
    values: Pool,
    page_tables: Int[Array, "B N"],
    spans: Spans,
    scale: Float[Array, ""],
    num_parts: int,
    *,
    architecture: str | None,
    backend: Backend,
) -> Accumulator:
    """Sums of the shape [B, parts, T, H]. A part that no span names is not written."""
    kv_heads = keys.shape[2]
    tiles = configs.tiles(architecture, configs.SHARING_ROWS, q.shape[3], q.dtype.itemsize)
    # Spans are data, so the programs take turns at however many blocks there are.
    stride = min(pl.cdiv(2 * configs.PROGRAMS, kv_heads), len(spans.firsts))
    return launch(
        functools.partial(_attend_spans, tiles=tiles, stride=stride),
        q,
        Cache(keys, values, page_tables),
        spans,
        scale,
        out=jax.eval_shape(lambda: Accumulator.empty(len(q), num_parts, *q.shape[1:])),
        grid=(stride, kv_heads),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        backend=backend,
    )


def _attend_spans(
    q: Ref,
    cache: Cache,
    spans: Spans,
    scale: Ref,
    out: Accumulator,
    *,
    tiles: configs.Tiles,
    stride: int,
) -> None:
    (_, num_tokens, num_heads, width), (_, page_size, kv_heads, _) = q.shape, cache.keys.shape
    group, head, channels = num_heads // kv_heads, pl.program_id(1), matrix_axis(width)[None]
    num_blocks = count_blocks(spans.counts, num_tokens * group, tiles.rows)

    def attend(number: Scalar) -> Scalar:
        span, within = find_block(num_blocks, number)
        first, count, low, high, part = (load(field, span) for field in spans[1:])
        members, rows = _divmod(within * tiles.rows + iota(tiles.rows), num_tokens * group)
        tokens, heads = _divmod(rows, group)
        sequences = load(spans.order, first + members, fill=PADDING, where=members < count)
        heads += head * group
        queries = load(q, sequences[:, None], tokens[:, None], heads[:, None], channels)
        run, is_aligned = (load(spans.order, first),), not page_size % tiles.keys
        keys = KeyLoop(cache, run, head, queries, load(scale) * LOG2_E, tiles.keys, is_aligned)
        sums = keys.add(Accumulator.empty(*queries.shape), low, high)
        store(out.max, sequences, part, tokens, heads, value=sums.max)
        store(out.sumexp, sequences, part, tokens, heads, value=sums.sumexp)
        places = sequences[:, None], part, tokens[:, None], heads[:, None], channels
        store(out.values, *places, value=sums.values)
        return number + stride

    total = jnp.sum(num_blocks, dtype=jnp.int32)
    lax.while_loop(lambda number: number < total, attend, pl.program_id(0))


def _divmod(x: Int[Array, " n"], y: int) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
    return lax.div(x, jnp.int32(y)), lax.rem(x, jnp.int32(y))
