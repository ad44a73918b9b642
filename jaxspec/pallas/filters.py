"""Finds a surveyed row's cut, reading only its likeliest blocks if they are enough."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import iota, load, store
from jaxspec.pallas.rows import Rows, block_ids
from jaxspec.pallas.softmax import Softmax
from jaxspec.rules.chain import PADDING
from jaxspec.rules.filters import Ladder, find_cut, has_filter


def filter_row(source: Rows, row: Int[Array, ""]) -> None:
    """Writes the row's cut and total."""
    sampling = jax.tree.map(load, source.sampling)
    whole = Softmax.read(source._replace(cuts=None, totals=None), row)
    places = source.tile_blocks(sizes.FILTER.tile)

    def search() -> tuple[Array, Array]:
        edge, likeliest = _likeliest_blocks(source, row, whole.peak, places)

        def total(cut: Array, term: Callable[[Array], Array]) -> Array:
            def add_tile(state: tuple[Array, Array]) -> tuple[Array, Array]:
                tile, partial = state
                blocks = jnp.where(cut > edge, likeliest, tile * len(places) + places)
                logits = source.load_logits(row, block_ids(blocks))
                terms = jnp.where(logits >= cut, term(logits), 0)
                return tile + 1, partial + jnp.sum(terms, dtype=terms.dtype)

            num_tiles = jnp.where(cut > edge, 1, jnp.int32(pl.cdiv(source.num_blocks, len(places))))
            start = jnp.int32(0), jnp.zeros((), jax.eval_shape(term, cut).dtype)
            return lax.while_loop(lambda state: state[0] < num_tiles, add_tile, start)[1]

        ladder = Ladder(source.logits.dtype, whole.peak, jnp.maximum(edge, whole.peak - 8))
        return find_cut(sampling, ladder, whole.total, total)

    unfiltered = jnp.float32(-math.inf), whole.total
    cut, kept = lax.cond(has_filter(sampling), search, lambda: unfiltered)
    store(source.cuts, row, value=cut)
    store(source.totals, row, value=kept)


def _likeliest_blocks(
    source: Rows, row: Int[Array, ""], peak: Float[Array, ""], places: Int[Array, " tile"]
) -> tuple[Float[Array, ""], Int[Array, " tile"]]:
    """An edge, and one tile of blocks that holds every logit above it."""
    edge, blocks = jnp.float32(-math.inf), iota(source.num_blocks)
    if len(blocks) == len(places):
        return edge, places
    peaks = load(source.peaks, row, blocks, fill=-math.inf)
    edge = Ladder(source.logits.dtype, peak, peak - 4).highest(
        lambda cut: jnp.sum(peaks >= cut, dtype=jnp.int32) > len(places), peak < math.inf, edge
    )
    above = peaks > edge
    chosen = above & (jnp.cumsum(above, dtype=jnp.int32) == places[:, None] + 1)
    return edge, jnp.max(jnp.where(chosen, blocks, PADDING), axis=1)
