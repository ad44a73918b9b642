"""Finds where the filters cut a row, from a shortlist of its largest logits if that is enough."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.core.intrinsics import iota, load, loop, store
from jaxspec.core.logit_stats import Rows
from jaxspec.core.top_k_top_p import ThresholdSearch, find_cut, has_filter
from jaxspec.pallas import configs
from jaxspec.pallas.sampling.softmax import Softmax
from jaxspec.pallas.sampling.value_counts import ValueCounts


def filter_row(source: Rows, row: Int[Array, ""]) -> None:
    """Writes the lowest logit that the filters keep, and the sum of exponentials from it up."""
    sampling = jax.tree.map(load, source.sampling)
    whole = Softmax.read(source._replace(cuts=None, totals=None), row)
    size = source.logits.shape[1]

    def by_bisection() -> tuple[Array, Array]:
        edge, shortlist = _shortlist(source, row)

        def total(cut: Array, term: Callable[[Array], Array]) -> Array:
            def total_of(*tiles: Array) -> Array:
                first, *rest = (jnp.where(logits >= cut, term(logits), 0) for logits in tiles)
                return jnp.sum(sum(rest, first), dtype=first.dtype)

            def add_tile(tile: Array, partial: Array) -> Array:
                ids = tile * configs.FILTER.tile + iota(min(configs.FILTER.tile, size))
                return partial + total_of(source.load_logits(row, ids))

            def whole_row() -> Array:
                zero = jnp.zeros((), jax.eval_shape(term, cut).dtype)
                return loop(0, pl.cdiv(size, configs.FILTER.tile), add_tile, zero)

            if size <= configs.SHORTLIST_LANES:
                return total_of(*shortlist)
            return lax.cond(cut > edge, lambda: total_of(*shortlist), whole_row)

        likely = jnp.where(edge > -math.inf, edge, whole.row_max - 8)
        search = ThresholdSearch(source.logits.dtype, whole.row_max, likely)
        return find_cut(sampling, search, whole.total, total)

    def by_histogram() -> tuple[Array, Array]:
        top = jnp.where(whole.row_max == 0, 0, whole.row_max)  # the higher of the two zeros
        keys = ThresholdSearch(source.logits.dtype, top, top)
        counted = ValueCounts.read(source, row, keys)
        cut, kept = find_cut(sampling, counted, whole.total, counted.total)
        depth = keys.key_of(top) - keys.key_of(cut)
        is_within = (cut > -math.inf) & (depth < len(counted.counts) - 1)
        is_within &= jnp.sum(counted.counts) >= sampling.top_k
        return lax.cond(is_within | whole.greedy, lambda: (cut, kept), by_bisection)

    is_counted = source.logits.dtype.itemsize == 2 and size > configs.SHORTLIST_LANES
    unfiltered = jnp.float32(-math.inf), whole.total
    cut, kept = lax.cond(
        has_filter(sampling), by_histogram if is_counted else by_bisection, lambda: unfiltered
    )
    store(source.cuts, row, value=cut)
    store(source.totals, row, value=kept)


def _shortlist(source: Rows, row: Int[Array, ""]) -> tuple[Float[Array, ""], list[Array]]:
    """The largest logit left out, and the top two of each lane. Id i is in lane i % lanes."""
    size = source.logits.shape[1]
    if size <= configs.SHORTLIST_LANES:
        return jnp.float32(-math.inf), [source.load_logits(row, iota(size))]
    lanes = iota(configs.SHORTLIST_LANES)
    at_once = pl.cdiv(min(size, configs.FILTER.tile), len(lanes))

    def insert_tile(tile: Array, best: list[Array]) -> list[Array]:
        starts = [(tile * at_once + i) * len(lanes) for i in range(at_once)]
        for logits in [source.load_logits(row, start + lanes) for start in starts]:
            kept = []
            for held in best:
                kept.append(jnp.maximum(held, logits))
                logits = jnp.minimum(held, logits)
            best = kept
        return best

    empty = [jnp.full(len(lanes), -math.inf, jnp.float32)] * 3
    *shortlist, dropped = loop(0, pl.cdiv(size, at_once * len(lanes)), insert_tile, empty)
    return jnp.max(dropped), shortlist
