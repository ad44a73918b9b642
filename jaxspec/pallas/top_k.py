"""Exact top-k without a sort. The k best groups of neighbours hold the k best scores."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import Backend, Ref, iota, launch, load, publish, store
from jaxspec.pallas.ranks import Bracket, Ranks
from jaxspec.rules.chain import PADDING
from jaxspec.rules.ranking import Pages, rank


def top_k_indices(
    scores: Float[Array, "T L"],
    lengths: Int[Array, " T"],
    pages: Pages | None,
    k: int,
    *,
    backend: Backend,
) -> Int[Array, "T k"]:
    num_rows, size = scores.shape
    group, maxima, out = sizes.top_k_group(size, k), None, [(num_rows, k)]
    if group > 1:
        maxima = launch(
            functools.partial(_group_maxima, group=group, k=k),
            scores,
            lengths,
            out=jax.ShapeDtypeStruct((num_rows, pl.cdiv(size, group)), jnp.uint32),
            grid=(num_rows, pl.cdiv(size, sizes.MAXIMA.tile)),
            num_warps=sizes.MAXIMA.num_warps,
            backend=backend,
        )
        out.append((num_rows, k))
    return launch(
        functools.partial(_select_scores, group=group),
        scores,
        lengths,
        pages,
        maxima,
        out=[jax.ShapeDtypeStruct(shape, jnp.int32) for shape in out],
        grid=(num_rows,),
        num_warps=sizes.top_k_warps(max(size // group, min(k * group, size))),
        backend=backend,
    )[0]


def _group_maxima(scores: Ref, lengths: Ref, out: Ref, *, group: int, k: int) -> None:
    row, groups = pl.program_id(0), iota(sizes.MAXIMA.tile // group)
    groups += pl.program_id(1) * len(groups)
    ranks = _reader(scores, lengths, k)(groups[:, None] * group + iota(group))
    store(out, row, groups, value=jnp.max(ranks, axis=1))


def _select_scores(
    scores: Ref,
    lengths: Ref,
    pages: Pages | None,
    maxima: Ref | None,
    out: list[Ref],
    *,
    group: int,
) -> None:
    row, k, ranks_at = pl.program_id(0), out[0].shape[1], _reader(scores, lengths, out[0].shape[1])
    size, bracket = scores.shape[1], None

    def position_of(places: Array) -> Array:
        if maxima is None:
            return places
        width = jnp.int32(group)
        return load(out[1], row, lax.div(places, width), fill=PADDING) * width + (
            places & width - 1
        )

    if maxima is not None:
        groups = Ranks.read(lambda places: load(maxima, row, places), maxima.shape[1])
        span = groups.span()
        bracket = groups.narrow(span, k)
        _write_best(out[1], groups, bracket, lambda places: places)
        publish(out[1])
        size = k * group

    candidates = Ranks.read(lambda places: ranks_at(position_of(places)), size)
    if bracket is None:
        bracket = candidates.span()
    else:  # with k groups, k scores are at least as good as the worst; with fewer, any may count
        low = jnp.where(bracket.from_low >= k, bracket.low, 1)
        bracket = span._replace(low=low, from_low=candidates.count_from(low))
    _write_best(out[0], candidates, candidates.narrow(bracket, k), position_of)
    if pages is not None:
        publish(out[0])
        places = iota(k)
        store(out[0], row, places, value=pages.slots_of(load, load(out[0], row, places)))


def _reader(scores: Ref, lengths: Ref, k: int) -> Callable[[Array], Array]:
    row = pl.program_id(0)
    length = jnp.clip(load(lengths, row), 0, scores.shape[1])
    return lambda positions: rank(load(scores, row, positions), positions, length, k)


def _write_best(
    out: Ref, ranks: Ranks, bracket: Bracket, value_of: Callable[[Array], Array]
) -> None:
    """Lists all that lie above the bracket and the first within it, in order, then -1."""
    row, k = pl.program_id(0), out.shape[1]
    quota = k - bracket.from_high

    def write(places: Array, tile: Array, seen: tuple[Array, Array]) -> tuple[Array, Array]:
        # One running sum counts both kinds, each in 16 bits.
        kinds = jnp.where(tile >= bracket.high, 1 << 16, (tile >= bracket.low).astype(jnp.int32))
        runs = kinds.reshape(-1, min(len(tile), sizes.SCAN_RUN))
        totals = jnp.sum(runs, axis=1, dtype=jnp.int32)
        before = (jnp.cumsum(runs, axis=1) + (jnp.cumsum(totals) - totals)[:, None]).ravel() - kinds
        above, within = seen[0] + (before >> 16), seen[1] + (before & 0xFFFF)
        chosen = (kinds > 1) | ((kinds == 1) & (within < quota))
        store(out, row, above + jnp.minimum(within, quota), value=value_of(places), where=chosen)
        total = jnp.sum(totals, dtype=jnp.int32)
        return seen[0] + (total >> 16), seen[1] + (total & 0xFFFF)

    ranks.fold(write, (jnp.int32(0), jnp.int32(0)))
    store(out, row, iota(k), value=PADDING, where=iota(k) >= bracket.from_low)
