"""Exact top-k without a sort: a cheap lower bound makes a shortlist, and bisection ends it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float, Int, UInt32

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import Backend, Ref, iota, launch, load, loop, store
from jaxspec.rules.chain import PADDING
from jaxspec.rules.ranking import Pages, rank

# Fewer bits make the bound a little lower, and the shortlist a little longer.
_BOUND_BITS = 20


def top_k_indices(
    scores: Float[Array, "T L"],
    lengths: Int[Array, " T"],
    pages: Pages | None,
    k: int,
    *,
    backend: Backend,
) -> Int[Array, "T k"]:
    num_rows = len(scores)
    run = functools.partial(launch, grid=(num_rows,), backend=backend)
    # There is room for a whole row, so no crowd of ties can overflow the shortlist.
    tables = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in (scores.shape, (num_rows,))]
    shortlist = run(
        functools.partial(_shortlist_scores, k=k),
        scores,
        lengths,
        out=tables,
        num_warps=sizes.TOP_K.num_warps,
    )
    out = jax.ShapeDtypeStruct((num_rows, k), jnp.int32)
    return run(
        _select_scores, scores, lengths, pages, *shortlist, out=out, num_warps=4 if k <= 512 else 8
    )


def _shortlist_scores(scores: Ref, lengths: Ref, out: list[Ref], *, k: int) -> None:
    row, lanes = pl.program_id(0), iota(min(sizes.TOP_K.tile, scores.shape[1]))
    length = jnp.clip(load(lengths, row), 0, scores.shape[1])

    def ranks_at(positions: Array) -> Array:
        return rank(load(scores, row, positions), positions, length, k)

    # The lanes' maxima are distinct scores, so their k-th largest is at most the row's.
    zeros = jnp.zeros(len(lanes), jnp.uint32)
    maxima = _fold(lambda places, best: jnp.maximum(best, ranks_at(places)), zeros, lanes, length)
    bound = _kth_largest(lambda cut: _count(maxima >= cut), k, _BOUND_BITS)

    def collect(positions: Array, written: Array) -> Array:
        return _append(out[0], row, written, positions, ranks_at(positions) >= bound)

    store(out[1], row, value=_fold(collect, jnp.int32(0), lanes, length))


def _select_scores(
    scores: Ref, lengths: Ref, pages: Pages | None, shortlist: Ref, counts: Ref, out: Ref
) -> None:
    row, k = pl.program_id(0), out.shape[1]
    lanes = iota(min(sizes.TOP_K.tile, 2 * k))
    length, size = jnp.clip(load(lengths, row), 0, scores.shape[1]), load(counts, row)

    def read(places: Array) -> tuple[Array, Array]:
        positions = load(shortlist, row, places, fill=PADDING, where=places < size)
        return positions, rank(load(scores, row, positions), positions, length, k)

    _, first_ranks = read(lanes)  # usually the whole shortlist, so it is kept in registers

    def count_from(cut: Array) -> Array:
        def add(places: Array, count: Array) -> Array:
            return count + _count(read(places)[1] >= cut)

        return _fold(add, _count(first_ranks >= cut), lanes, size, start=len(lanes))

    cut = _kth_largest(count_from, k, 32)

    def emit(places: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        written, ties_left = state
        positions, ranks = read(places)
        tied = ranks == cut
        chosen = (ranks > cut) | (tied & (jnp.cumsum(tied, dtype=jnp.int32) <= ties_left))
        values = positions if pages is None else pages.slots_of(load, positions)
        return _append(out, row, written, values, chosen), ties_left - _count(tied)

    written, _ = _fold(emit, (jnp.int32(0), k - count_from(cut + 1)), lanes, size)
    _fold(lambda places, _: store(out, row, places, value=PADDING), None, lanes, k, start=written)


def _fold[T](
    step: Callable[[Array, T], T], state: T, lanes: Array, end: Array | int, start: Array | int = 0
) -> T:
    """Steps through the places from `start` to `end`, a tile at a time. The last may overshoot."""

    def next_tile(carry: tuple[Array, T]) -> tuple[Array, T]:
        tile, state = carry
        return tile + 1, step(start + tile * len(lanes) + lanes, state)

    def remains(carry: tuple[Array, T]) -> Array:
        return start + carry[0] * len(lanes) < end

    return lax.while_loop(remains, next_tile, (jnp.int32(0), state))[1]


def _kth_largest(count_from: Callable[[Array], Array], k: int, bits: int) -> UInt32[Array, ""]:
    """The leading `bits` of the k-th largest rank; 1, the lowest that counts, if there is none."""

    def try_bit(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        cut, bit = state
        return jnp.where(count_from(cut | bit) >= k, cut | bit, cut), bit >> 1

    return jnp.maximum(loop(0, bits, try_bit, (jnp.uint32(0), jnp.uint32(1 << 31)))[0], 1)


def _append(ref: Ref, row: Array, written: Array, values: Array, keep: Bool[Array, " n"]) -> Array:
    store(ref, row, written + jnp.cumsum(keep, dtype=jnp.int32) - 1, value=values, where=keep)
    return written + _count(keep)


def _count(flags: Bool[Array, " n"]) -> Int[Array, ""]:
    return jnp.sum(flags, dtype=jnp.int32)
