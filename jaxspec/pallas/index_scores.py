"""Scores paged keys against a few queries at a time, on matrix instructions."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import Backend, Ref, iota, launch, load, loop, store
from jaxspec.pallas.operands import Operand, matmul, matrix_axis
from jaxspec.pallas.planning import planned
from jaxspec.pallas.rows import along_row
from jaxspec.rules.chain import PADDING


class _Keys(NamedTuple):
    codes: Operand
    scales: Float[Array, "pages P"]
    page_table: Int[Array, " N"]


def index_scores(
    q: Float[Array, "T H D"],
    weights: Float[Array, "T H"],
    codes: Float[Array, "pages P D"],
    scales: Float[Array, "pages P"],
    page_table: Int[Array, " N"],
    lengths: Int[Array, " T"],
    *,
    widen: bool,
    backend: Backend,
) -> Float[Array, "T N*P"]:
    num_queries, num_heads, width = q.shape
    capacity = len(page_table) * codes.shape[1]
    query_bytes = pl.next_power_of_2(num_heads) * width * (2 if widen else q.dtype.itemsize)
    fitting = min(num_queries, max(sizes.SCORES.query_bytes // query_bytes, 1), 8)
    together = pl.next_power_of_2(fitting)
    grid = pl.cdiv(capacity, sizes.SCORES.keys), pl.cdiv(num_queries, together)

    def score(num_tiles: int, *operands: Any) -> Array:
        return launch(
            functools.partial(_score_keys, together=together, num_tiles=num_tiles),
            *operands,
            out=jax.ShapeDtypeStruct((num_queries, capacity), jnp.float32),
            # Programs that share keys are neighbours, so all but the first find them in L2.
            grid=(pl.cdiv(grid[0], num_tiles), grid[1]),
            num_warps=sizes.SCORES.num_warps,
            num_stages=sizes.SCORES.num_stages if codes.dtype.itemsize == 1 else 1,
            backend=backend,
        )

    return planned(
        lambda batch: min(sizes.score_tiles(batch * math.prod(grid)), pl.next_power_of_2(grid[0])),
        score,
        Operand.of(q, widen),
        weights,
        lengths,
        _Keys(Operand.of(codes, widen), scales, page_table),
    )


def _score_keys(
    q: Operand, weights: Ref, lengths: Ref, keys: _Keys, out: Ref, *, together: int, num_tiles: int
) -> None:
    num_pages, page_size, width = keys.codes.data.shape
    channels, lanes = matrix_axis(width, 32), iota(sizes.SCORES.keys)
    first, first_row = pl.program_id(0) * (len(lanes) * num_tiles), pl.program_id(1) * together
    rows = first_row + iota(together)
    limits = load(lengths, rows)
    longest = functools.reduce(jnp.maximum, [load(lengths, first_row + i) for i in range(together)])

    def score() -> None:
        # All the queries' heads are the columns of one product.
        num_heads = len(matrix_axis(weights.shape[1]))
        columns = iota(together * num_heads)
        owners, heads = first_row + lax.div(columns, jnp.int32(num_heads)), columns & num_heads - 1
        queries = q.load(owners[:, None], heads[:, None], channels)
        head_weights = load(weights, owners, heads).astype(jnp.float32)

        def score_tile(tile: Array, _: None) -> None:
            start = first + tile * len(lanes)
            positions = start + lanes
            # A tile within one page needs one look at the table, and its keys are contiguous.
            probe = start if page_size % len(lanes) == 0 else positions
            entry = lax.div(probe, jnp.int32(page_size))
            page = load(keys.page_table, entry, fill=PADDING, where=probe < longest)
            slots = positions - entry * page_size
            codes = keys.codes.load(along_row(page), slots[:, None], channels)
            # Keys are the rows, so the sum over heads stays within a few threads.
            matches = jnp.maximum(matmul(codes, queries, transpose=True), 0) * head_weights
            sums = jnp.sum(matches.reshape(len(lanes), together, num_heads), axis=2)
            scores = load(keys.scales, page, slots)[:, None] * sums
            exists = (positions[:, None] < limits) & along_row((page >= 0) & (page < num_pages))
            store(out, rows, positions[:, None], value=jnp.where(exists, scores, -math.inf))

        loop(0, num_tiles, score_tile, None)

    def skip() -> None:
        store(out, rows[:, None], first + iota(len(lanes) * num_tiles), value=-math.inf)

    lax.cond(first < longest, score, skip)
