"""DeepSeek-V3.2's lightning indexer: scores paged keys against a few queries at a time."""

import functools
import math
from collections.abc import Callable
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
from jaxspec.core.sort_keys import sort_key
from jaxspec.pallas import configs
from jaxspec.pallas.lowering import Backend, launch
from jaxspec.pallas.operands import Operand, matmul, matrix_axis
from jaxspec.pallas.sparse.top_k import maxima_shape, select
from jaxspec.utils.vmap import planned

_KEYS_PER_WARP = 16  # of a matrix instruction's rows
_HEADS_PER_RUN = 8  # of its columns, which four threads share


class _Keys(NamedTuple):
    codes: Operand
    scales: Float[Array, "pages P"]
    page_table: Int[Array, " N"]


def index_scores(*arguments: Array, **options: Any) -> Float[Array, "T N*P"]:
    return _scores_and_maxima(*arguments, group=1, **options)[0]


def index_top_k(
    q: Float[Array, "T H D"],
    weights: Float[Array, "T H"],
    codes: Float[Array, "pages P D"],
    scales: Float[Array, "pages P"],
    pages: Pages,
    lengths: Int[Array, " T"],
    k: int,
    *,
    backend: Backend,
    **options: Any,
) -> Int[Array, "T k"]:
    group = configs.top_k_group(len(pages.table) * pages.size, k)
    arguments = q, weights, codes, scales, pages.table, lengths
    scores, maxima = _scores_and_maxima(*arguments, group=group, backend=backend, **options)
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
    is_hopper: bool,
    backend: Backend,
) -> tuple[Float[Array, "T N*P"], UInt32[Array, "T groups"] | None]:
    num_queries, num_heads, width = q.shape
    scores = jax.ShapeDtypeStruct((num_queries, len(page_table) * codes.shape[1]), jnp.float32)
    query_bytes = pl.next_power_of_2(num_heads) * width * (2 if widen else q.dtype.itemsize)
    fitting = min(num_queries, max(configs.SCORES.query_bytes // query_bytes, 1), 8)
    together = pl.next_power_of_2(fitting)
    grid = pl.cdiv(scores.shape[1], configs.SCORES.keys), pl.cdiv(num_queries, together)
    may_pair = is_hopper and not widen and configs.has_room_for_two_products(q)

    def score(plan: configs.ScorePlan, *operands: Any) -> Any:
        sizes: Any = {"together": together, "plan": plan, "group": group}
        return launch(
            functools.partial(_score_keys, **sizes, is_hopper=is_hopper),
            *operands,
            out=(scores, maxima_shape(scores, group) if group > 1 else None),
            # Programs that share keys are neighbours, so all but the first find them in L2.
            grid=(pl.cdiv(grid[0], plan.tiles), grid[1] // plan.products),
            num_warps=configs.SCORES.num_warps,
            num_stages=configs.SCORES.num_stages if codes.dtype.itemsize == 1 else 1,
            backend=backend,
        )

    return planned(
        lambda batch: configs.score_plan(batch, *grid, together, may_pair),
        score,
        Operand.of(q, widen),
        weights,
        lengths,
        _Keys(Operand.of(codes, widen), scales, page_table),
    )


def _score_keys(
    q: Operand,
    weights: Ref,
    lengths: Ref,
    keys: _Keys,
    out: tuple[Ref, Ref | None],
    *,
    together: int,
    plan: configs.ScorePlan,
    group: int,
    is_hopper: bool,
) -> None:
    (num_pages, page_size, width), (scores, maxima) = keys.codes.data.shape, out
    channels, lanes = matrix_axis(width, 32), iota(configs.SCORES.keys)
    run, num_rows = len(lanes) * plan.tiles, together * plan.products
    first, first_row = pl.program_id(0) * run, pl.program_id(1) * num_rows
    longest = functools.reduce(jnp.maximum, [load(lengths, first_row + i) for i in range(num_rows)])
    seen = jnp.clip(longest, first, first + run) - first
    num_tiles = lax.div(seen + len(lanes) - 1, jnp.int32(len(lanes)))

    def page_of(positions: Array) -> Array:
        return load(keys.page_table, lax.div(positions, jnp.int32(page_size)), fill=PADDING)

    tile_pages = page_of(first + iota(plan.tiles) * len(lanes))

    def locate(tile: Array, places: Array) -> tuple[Array, Array]:
        """The pages and slots of keys. A tile within one page needs no lookup for each key."""
        start, size = first + tile * len(lanes), jnp.int32(page_size)
        if page_size % len(lanes):
            return page_of(start + places), lax.rem(start + places, size)
        return pick(tile_pages, tile), lax.rem(start, size) + places

    def score() -> None:
        # Each warp stores the scores of its own keys, so that it need not wait for the others.
        cells = iota(len(lanes) // _KEYS_PER_WARP * together)[:, None]
        places = lax.div(cells, jnp.int32(together)) * _KEYS_PER_WARP + iota(_KEYS_PER_WARP)
        starts = [first_row + i * together for i in range(plan.products)]
        scorers = [_scorer(q, weights, start, together, channels, is_hopper) for start in starts]
        own_rows = [start + (cells & together - 1) for start in starts]
        limits = [load(lengths, rows) for rows in own_rows]

        def score_tile(tile: Array, _: None) -> None:
            page, slots = locate(tile, lanes)
            codes = keys.codes.load(along_row(page), slots[:, None], channels)
            page, slots = locate(tile, places)
            scales, positions = load(keys.scales, page, slots), first + tile * len(lanes) + places
            for scorer, rows, limit in zip(scorers, own_rows, limits, strict=True):
                exists = (positions < limit) & (page >= 0) & (page < num_pages)
                value = jnp.where(exists, scales * scorer(codes), -math.inf)
                store(scores, rows, positions, value=value)

        loop(0, num_tiles if plan.tiles > 1 else 1, score_tile, None)  # a lone tile needs no loop

    pl.when(num_tiles > 0)(score)
    rows, rest = first_row + iota(num_rows)[:, None], iota(run)
    store(scores, rows, first + rest, value=-math.inf, where=rest >= num_tiles * len(lanes))
    if maxima is not None:  # while the scores are still in L2
        barrier(scores)
        _write_maxima(scores, maxima, rows, run, group)


def _write_maxima(scores: Ref, out: Ref, rows: Int[Array, "T 1"], run: int, group: int) -> None:
    """A piece at a time, so that it takes no more registers than the scoring does."""
    piece = iota(min(run, configs.SCORES_REREAD // len(rows)) // group)
    first = pl.program_id(0) * (run // group)

    def write(number: Array, _: None) -> None:
        groups = first + number * len(piece) + piece
        positions = groups[:, None] * group + iota(group)
        values = load(scores, rows[..., None], positions, fill=-math.inf)
        store(out, rows, groups, value=jnp.max(sort_key(values), axis=2))

    loop(0, run // group // len(piece), write, None)


def _scorer(
    q: Operand, weights: Ref, first: Array, count: int, channels: Array, is_hopper: bool
) -> Callable[[Array], Array]:
    """Loads `count` queries. Their scores of a tile have a row for each warp and query."""
    # All the queries' heads are the columns of one product.
    num_heads = len(matrix_axis(weights.shape[1]))
    columns = iota(count * num_heads)
    owners, heads = first + lax.div(columns, jnp.int32(num_heads)), columns & num_heads - 1
    # Loaded as the product takes them, or Triton copies them to shared memory for each tile.
    queries = q.load(owners, heads, channels[:, None])
    of_columns = load(weights, owners, heads).astype(jnp.float32)
    head_weights = _runs(jnp.broadcast_to(of_columns, (configs.SCORES.keys, len(columns))), count)

    def score(codes: Float[Array, "keys D"]) -> Float[Array, "warps*T keys_per_warp"]:
        # Keys are the rows, so the sum over heads stays within a few threads.
        matches = _runs(jnp.maximum(matmul(codes, queries), 0), count)
        # A chain of fused multiply-adds. It starts at zero, or either of two products could fuse.
        sums = sum(map(jnp.multiply, matches, head_weights), jnp.float32(0))
        sums = sums.reshape(-1, _KEYS_PER_WARP, count, _HEADS_PER_RUN)
        if not is_hopper:  # where the form below would take more registers
            return jnp.sum(sums, axis=3).swapaxes(1, 2).reshape(-1, _KEYS_PER_WARP)
        sums = _add_pairs(sums.reshape(*sums.shape[:3], 4, 2)).swapaxes(1, 2)
        # For a split, four threads exchange all their sums at once; `jnp.sum` shuffles each.
        return _add_pairs(_add_pairs(sums.reshape(-1, _KEYS_PER_WARP, 2, 2)))

    return score


def _runs(tile: Float[Array, "keys T*H"], num_queries: int) -> list[Float[Array, "keys T run"]]:
    runs = [tile.reshape(len(tile), num_queries, -1)]
    while runs[0].shape[2] > _HEADS_PER_RUN:
        runs = [half for run in runs for half in jnp.split(run, 2, axis=2)]
    return runs


def _add_pairs(pairs: Float[Array, "*n 2"]) -> Float[Array, "*n"]:
    return jnp.add(*jnp.split(pairs, 2, axis=-1)).reshape(pairs.shape[:-1])
