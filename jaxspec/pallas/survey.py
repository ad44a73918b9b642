"""The one pass over the logits. It leaves two numbers per block, and no probabilities."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Int

from jaxspec.pallas import sizes
from jaxspec.pallas.filters import filter_row
from jaxspec.pallas.lowering import Backend, Ref, launch, load, loop, publish, store
from jaxspec.pallas.rows import Rows, block_ids
from jaxspec.rules.distribution import scale_of, weigh


def survey(sources: Sequence[Rows], *, filtered: bool, backend: Backend) -> list[Rows]:
    """Fills in the tables of all the sources' rows, in shared launches."""
    num_rows = sum(len(source.logits) for source in sources)
    found = launch(
        _survey_blocks,
        sources,
        out=[source.block_tables for source in sources],
        grid=(num_rows, max(pl.cdiv(s.logits.shape[1], sizes.SURVEY.tile) for s in sources)),
        num_warps=sizes.SURVEY.num_warps,
        backend=backend,
    )
    sources = _with_tables(sources, found)
    if not filtered:
        return sources
    found = launch(
        _filter_rows,
        sources,
        out=[source.filter_tables for source in sources],
        grid=(num_rows,),
        num_warps=sizes.FILTER.num_warps,
        backend=backend,
    )
    return _with_tables(sources, found)


def survey_row(source: Rows, row: Int[Array, ""]) -> None:
    """Fills in one row's tables for this program's own use."""
    size = sizes.PATH.tile
    num_tiles = pl.cdiv(source.logits.shape[1], size)
    loop(0, num_tiles, lambda tile, _: _survey_tile(tile, size, source, row), None)
    publish(source.masses)
    if source.cuts is not None:
        filter_row(source, row)
        publish(source.cuts)


def _survey_blocks(sources: Sequence[Rows], out: Sequence[dict[str, Ref]]) -> None:
    body = functools.partial(_survey_tile, pl.program_id(1), sizes.SURVEY.tile)
    _on_own_row(body, _with_tables(sources, out))


def _filter_rows(sources: Sequence[Rows], out: Sequence[dict[str, Ref]]) -> None:
    _on_own_row(filter_row, _with_tables(sources, out))


def _survey_tile(tile: Int[Array, ""], size: int, source: Rows, row: Int[Array, ""]) -> None:
    blocks = source.tile_blocks(size)
    blocks += tile * len(blocks)
    logits = source.load_logits(row, block_ids(blocks))
    scale = scale_of(load(source.sampling.temperature))
    peaks = jnp.max(logits, axis=1)
    origins = jnp.where(peaks == -math.inf, 0, peaks)
    store(source.peaks, row, blocks, value=peaks)
    store(source.masses, row, blocks, value=jnp.sum(weigh(logits, origins[:, None], scale), axis=1))


def _with_tables(sources: Sequence[Rows], tables: Sequence[dict[str, Ref]]) -> list[Rows]:
    return [source._replace(**own) for source, own in zip(sources, tables, strict=True)]


def _on_own_row(body: Callable[[Rows, Array], None], sources: Sequence[Rows]) -> None:
    """Runs `body` on this program's row. The first grid axis counts the sources' rows in turn."""
    row = pl.program_id(0)
    for source in sources:
        num_rows = source.logits.shape[0]
        pl.when((row >= 0) & (row < num_rows))(functools.partial(body, source, row))
        row -= num_rows
