"""DeepSeek-V3.2's lightning indexer: scores paged keys against a few queries at a time."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int, UInt32

from jaxspec.core.indexing import PADDING
from jaxspec.core.intrinsics import Ref, barrier, iota, load, loop, pick, store
from jaxspec.core.logit_stats import along_row
from jaxspec.core.paging import Pages
from jaxspec.pallas import configs
from jaxspec.pallas.lowering import Backend, launch
from jaxspec.pallas.operands import Operand, matmul, matrix_axis
from jaxspec.pallas.sparse.top_k import maxima_shape, select, write_maxima
from jaxspec.utils.vmap import planned

_KEYS_PER_WARP = 16  # of a matrix instruction's rows
_HEADS_PER_RUN = 8  # of its columns, which four threads share


class _Keys(NamedTuple):
    codes: Operand
    scales: Float[Array, "pages P"]
    page_table: Int[Array, " N"]


def index_scores(*arguments: Array, widen: bool, backend: Backend) -> Float[Array, "T N*P"]:
    return _scores_and_maxima(*arguments, group=1, widen=widen, backend=backend)[0]


def index_top_k(
    q: Float[Array, "T H D"],
    weights: Float[Array, "T H"],
    codes: Float[Array, "pages P D"],
    scales: Float[Array, "pages P"],
    pages: Pages,
    lengths: Int[Array, " T"],
    k: int,
    *,
    widen: bool,
    backend: Backend,
) -> Int[Array, "T k"]:
    group = configs.top_k_group(len(pages.table) * pages.size, k)
    arguments = q, weights, codes, scales, pages.table, lengths
    scores, maxima = _scores_and_maxima(*arguments, group=group, widen=widen, backend=backend)
    return select(scores, maxima, lengths, pages, k, backend)


def _scores_and_maxima(
    q: Float[Array, "T H D"],
    weights: Float[Array, "T H"],
    codes: Float[Array, "pages P D"],
    scales: Float[Array, "pages P"],
    page_table: Int[Array, " N"],
    lengths: Int[Array, " T"],
    *,
    group: int,
    widen: bool,
    backend: Backend,
) -> tuple[Float[Array, "T N*P"], UInt32[Array, "T groups"] | None]:
    num_queries, num_heads, width = q.shape
    scores = jax.ShapeDtypeStruct((num_queries, len(page_table) * codes.shape[1]), jnp.float32)
    query_bytes = pl.next_power_of_2(num_heads) * width * (2 if widen else q.dtype.itemsize)
    fitting = min(num_queries, max(configs.SCORES.query_bytes // query_bytes, 1), 8)
    together = pl.next_power_of_2(fitting)
    grid = pl.cdiv(scores.shape[1], configs.SCORES.keys), pl.cdiv(num_queries, together)

    def plan(batch: int) -> int:
        wanted = configs.score_tiles(batch * math.prod(grid), together)
        return min(wanted, pl.next_power_of_2(grid[0]))

    def score(num_tiles: int, *operands: Any) -> Any:
        return launch(
            functools.partial(_score_keys, together=together, num_tiles=num_tiles, group=group),
            *operands,
            out=(scores, maxima_shape(scores, group) if group > 1 else None),
            # Programs that share keys are neighbours, so all but the first find them in L2.
            grid=(pl.cdiv(grid[0], num_tiles), grid[1]),
            num_warps=configs.SCORES.num_warps,
            num_stages=configs.SCORES.num_stages if codes.dtype.itemsize == 1 else 1,
            backend=backend,
        )

    return planned(
        plan,
        score,
        Operand.of(q, widen),
        weights,
        lengths,
        _Keys(Operand.of(codes, widen), scales, page_table),
    )


def _runs(tile: Float[Array, "keys T*H"], num_queries: int) -> list[Float[Array, "keys T run"]]:
    runs = [tile.reshape(len(tile), num_queries, -1)]
    while runs[0].shape[2] > _HEADS_PER_RUN:
        runs = [half for run in runs for half in jnp.split(run, 2, axis=2)]
    return runs


def _score_keys(
    q: Operand,
    weights: Ref,
    lengths: Ref,
    keys: _Keys,
    out: tuple[Ref, Ref | None],
    *,
    together: int,
    num_tiles: int,
    group: int,
) -> None:
    (num_pages, page_size, width), (scores, maxima) = keys.codes.data.shape, out
    channels, lanes = matrix_axis(width, 32), iota(configs.SCORES.keys)
    run = len(lanes) * num_tiles
    first, first_row = pl.program_id(0) * run, pl.program_id(1) * together
    rows = first_row + iota(together)
    longest = functools.reduce(jnp.maximum, [load(lengths, first_row + i) for i in range(together)])

    def page_of(positions: Array) -> Array:
        page = load(keys.page_table, lax.div(positions, jnp.int32(page_size)), fill=PADDING)
        return jnp.where(positions < longest, page, PADDING)

    tile_pages = page_of(first + iota(num_tiles) * len(lanes))

    def locate(tile: Array, places: Array) -> tuple[Array, Array]:
        """The pages and slots of keys. A tile within one page needs no lookup for each key."""
        start, size = first + tile * len(lanes), jnp.int32(page_size)
        if page_size % len(lanes):
            return page_of(start + places), lax.rem(start + places, size)
        return pick(tile_pages, tile), lax.rem(start, size) + places

    def score() -> None:
        # All the queries' heads are the columns of one product.
        num_heads = len(matrix_axis(weights.shape[1]))
        columns = iota(together * num_heads)
        owners, heads = first_row + lax.div(columns, jnp.int32(num_heads)), columns & num_heads - 1
        # Loaded as the product takes them, or Triton copies them to shared memory for each tile.
        queries = q.load(owners, heads, channels[:, None])
        of_columns = load(weights, owners, heads).astype(jnp.float32)
        head_weights = _runs(jnp.broadcast_to(of_columns, (len(lanes), len(columns))), together)
        # Each warp stores the scores of its own keys, so that it need not wait for the others.
        cells = iota(len(lanes) // _KEYS_PER_WARP * together)[:, None]
        own_rows = first_row + (cells & together - 1)
        places = lax.div(cells, jnp.int32(together)) * _KEYS_PER_WARP + iota(_KEYS_PER_WARP)
        limits = load(lengths, own_rows)

        def score_tile(tile: Array, _: None) -> None:
            page, slots = locate(tile, lanes)
            codes = keys.codes.load(along_row(page), slots[:, None], channels)
            page, slots = locate(tile, places)
            scales = load(keys.scales, page, slots)
            # Keys are the rows, so the sum over heads stays within a few threads.
            matches = _runs(jnp.maximum(matmul(codes, queries), 0), together)
            # A chain of fused multiply-adds; `sum` alone would add in a tree, which half fuses.
            sums = jnp.sum(functools.reduce(jnp.add, map(jnp.multiply, matches, head_weights)), 2)
            sums = sums.reshape(-1, _KEYS_PER_WARP, together).swapaxes(1, 2).reshape(places.shape)
            positions = first + tile * len(lanes) + places
            exists = (positions < limits) & (page >= 0) & (page < num_pages)
            store(scores, own_rows, positions, value=jnp.where(exists, scales * sums, -math.inf))

        loop(0, num_tiles, score_tile, None)

    def skip() -> None:
        store(scores, rows[:, None], first + iota(run), value=-math.inf)

    lax.cond(first < longest, score, skip)
    if maxima is not None:  # while the scores are still in L2
        barrier(scores)
        groups = pl.program_id(0) * (run // group) + iota(run // group)
        for i in range(together):
            write_maxima(scores, lengths, maxima, first_row + i, groups, group)
