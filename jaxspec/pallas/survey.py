"""The one pass over the logits. It leaves two numbers per block, and no probabilities."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import Backend, Ref, iota, launch, load, loop, store
from jaxspec.rules.distribution import Sampling, find_cut, has_filter, scale_of, weigh
from jaxspec.rules.noise import BLOCK


class Rows(NamedTuple):
    """Rows of logits that share one `Sampling`, and what the survey has found in them."""

    logits: Float[Array, "rows vocab"]
    sampling: Sampling
    cuts: Float[Array, " rows"] | None = None  # None when no filter can be on
    peaks: Float[Array, "rows blocks"] | None = None  # each block's largest logit
    masses: Float[Array, "rows blocks"] | None = None  # relative to the block's peak

    @property
    def num_blocks(self) -> int:
        return pl.cdiv(self.logits.shape[1], BLOCK)

    def load_logits(self, row: Int[Array, "..."], ids: Int[Array, "..."]) -> Float[Array, "..."]:
        return load(self.logits, row, ids, fill=-math.inf).astype(jnp.float32)

    def load_cut(self, row: Int[Array, "..."]) -> Float[Array, "..."] | None:
        return None if self.cuts is None else load(self.cuts, row)


def survey(sources: Sequence[Rows], *, filtered: bool, backend: Backend) -> list[Rows]:
    """Fills in the cuts, peaks and masses of all the sources, in shared launches."""
    num_rows = sum(len(source.logits) for source in sources)
    if filtered:
        all_cuts = launch(
            _filter_cuts,
            sources,
            out=[jax.ShapeDtypeStruct((len(source.logits),), jnp.float32) for source in sources],
            grid=(num_rows,),
            num_warps=sizes.CUTS.num_warps,
            backend=backend,
        )
        sources = [s._replace(cuts=cuts) for s, cuts in zip(sources, all_cuts, strict=True)]
    tables = [jax.ShapeDtypeStruct((len(s.logits), s.num_blocks), jnp.float32) for s in sources]
    found = launch(
        _survey_blocks,
        sources,
        out=[(table, table) for table in tables],
        grid=(num_rows, max(pl.cdiv(s.logits.shape[1], sizes.SURVEY.tile) for s in sources)),
        num_warps=sizes.SURVEY.num_warps,
        backend=backend,
    )
    return [s._replace(peaks=p, masses=m) for s, (p, m) in zip(sources, found, strict=True)]


def block_ids(blocks: Int[Array, "*n"]) -> Int[Array, "*n block"]:
    """The token ids in a block, or in each of several."""
    return along_row(blocks) * BLOCK + iota(BLOCK)


def along_row(values: Array) -> Array:
    """Lines up one value per row with a tile of those rows."""
    return values[..., None] if values.ndim else values


def _survey_blocks(sources: Sequence[Rows], out: Sequence[tuple[Ref, Ref]]) -> None:
    tile = pl.program_id(1)

    def survey_tile(source: Rows, row: Int[Array, ""], tables: tuple[Ref, Ref]) -> None:
        blocks_per_tile = sizes.SURVEY.tile // BLOCK
        blocks = tile * blocks_per_tile + iota(min(blocks_per_tile, source.num_blocks))
        logits = source.load_logits(row, block_ids(blocks))
        scale = scale_of(load(source.sampling.temperature))
        peaks = jnp.max(logits, axis=1)
        origins = jnp.where(peaks == -math.inf, 0, peaks)
        masses = jnp.sum(weigh(logits, origins[:, None], scale, source.load_cut(row)), axis=1)
        store(tables[0], row, blocks, value=peaks)
        store(tables[1], row, blocks, value=masses)

    _on_own_row(survey_tile, sources, out)


def _filter_cuts(sources: Sequence[Rows], out: Sequence[Ref]) -> None:
    def cut_row(source: Rows, row: Int[Array, ""], cuts: Ref) -> None:
        sampling = jax.tree.map(load, source.sampling)
        vocab = source.logits.shape[1]
        lanes = iota(min(sizes.CUTS.tile, vocab))

        def fold(combine: Callable[..., Array], term: Callable[[Array], Array]) -> Array:
            def tile_at(tile: Array | int) -> Array:
                return term(source.load_logits(row, tile * len(lanes) + lanes))

            def add_tile(tile: Array, partial: Array) -> Array:
                return combine(partial, tile_at(tile))

            return loop(1, pl.cdiv(vocab, len(lanes)), add_tile, tile_at(0))

        def total(term: Callable[[Array], Array]) -> Array:
            return jnp.sum(fold(jnp.add, term))

        def search() -> Float[Array, ""]:
            peak = jnp.max(fold(jnp.maximum, lambda logits: logits))
            return find_cut(sampling, peak, total, source.logits.dtype)

        store(cuts, row, value=lax.cond(has_filter(sampling), search, lambda: jnp.float32("-inf")))

    _on_own_row(cut_row, sources, out)


def _on_own_row(body: Callable[..., None], sources: Sequence[Rows], out: Sequence[Ref]) -> None:
    """Runs `body` on this program's row. The first grid axis counts the sources' rows in turn."""
    row = pl.program_id(0)
    for source, outputs in zip(sources, out, strict=True):
        num_rows = source.logits.shape[0]
        pl.when((row >= 0) & (row < num_rows))(functools.partial(body, source, row, outputs))
        row -= num_rows
