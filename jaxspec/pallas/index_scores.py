"""Scores paged keys against a few queries at a time, on matrix instructions."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import Backend, Ref, iota, launch, load, loop, store
from jaxspec.pallas.operands import Operand, matmul, matrix_axis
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
    together = min(num_queries, max(sizes.SCORES.query_bytes // query_bytes, 1), 8)
    keys_per_program = sizes.SCORES.keys * sizes.SCORE_TILES_PER_PROGRAM
    return launch(
        functools.partial(_score_keys, together=together),
        Operand.of(q, widen),
        weights,
        lengths,
        _Keys(Operand.of(codes, widen), scales, page_table),
        out=jax.ShapeDtypeStruct((num_queries, capacity), jnp.float32),
        # Programs that share keys are neighbours, so all but the first find them in L2.
        grid=(pl.cdiv(capacity, keys_per_program), pl.cdiv(num_queries, together)),
        num_warps=sizes.SCORES.num_warps,
        num_stages=sizes.SCORES.num_stages if codes.dtype.itemsize == 1 else 1,
        backend=backend,
    )


def _score_keys(
    q: Operand, weights: Ref, lengths: Ref, keys: _Keys, out: Ref, *, together: int
) -> None:
    num_pages, page_size, width = keys.codes.data.shape
    heads, channels = matrix_axis(weights.shape[1]), matrix_axis(width, 32)
    lanes = iota(sizes.SCORES.keys)
    first = pl.program_id(0) * (len(lanes) * sizes.SCORE_TILES_PER_PROGRAM)
    rows = [pl.program_id(1) * together + offset for offset in range(together)]
    limits = [load(lengths, row) for row in rows]
    longest = functools.reduce(jnp.maximum, limits)

    def score() -> None:
        queries = [
            (q.load(row, heads[:, None], channels), load(weights, row, heads)) for row in rows
        ]

        def score_tile(tile: Array, _: None) -> None:
            start = first + tile * len(lanes)
            positions = start + lanes
            # A tile within one page needs one look at the table, and its keys are contiguous.
            probe = start if page_size % len(lanes) == 0 else positions
            entry = lax.div(probe, jnp.int32(page_size))
            page = load(keys.page_table, entry, fill=PADDING, where=probe < longest)
            slots = positions - entry * page_size
            codes = keys.codes.load(page[:, None] if page.ndim else page, slots[:, None], channels)
            scales = load(keys.scales, page, slots)
            for row, limit, (query, head_weights) in zip(rows, limits, queries, strict=True):
                # Keys are the rows, so the sum over heads stays within a few threads.
                matches = jnp.maximum(matmul(codes, query, transpose=True), 0)
                scores = scales * jnp.sum(matches * head_weights.astype(jnp.float32), axis=1)
                exists = (positions < limit) & (page >= 0) & (page < num_pages)
                store(out, row, positions, value=jnp.where(exists, scores, -math.inf))

        loop(0, sizes.SCORE_TILES_PER_PROGRAM, score_tile, None)

    def skip() -> None:
        positions = first + iota(len(lanes) * sizes.SCORE_TILES_PER_PROGRAM)
        for row in rows:
            store(out, row, positions, value=-math.inf)

    lax.cond(first < longest, score, skip)
