"""Exact top-k without a sort, in two levels.

The k best scores lie in the k groups of adjacent positions with the highest maxima. So a long row
is searched twice: for those groups, and then within them.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int, UInt32

from jaxspec.core.indexing import PADDING
from jaxspec.core.intrinsics import Ref, barrier, iota, load, store
from jaxspec.core.paging import Pages
from jaxspec.core.sort_keys import sort_key
from jaxspec.pallas import configs
from jaxspec.pallas.lowering import Backend, launch
from jaxspec.pallas.sparse.compaction import WORD, write_best
from jaxspec.pallas.sparse.kth_largest import Bracket, SortKeys


def top_k_indices(
    scores: Float[Array, "T L"], lengths: Int[Array, " T"], k: int, *, backend: Backend
) -> Int[Array, "T k"]:
    (num_rows, size), maxima = scores.shape, None
    if (group := configs.top_k_group(size, k)) > 1:
        maxima = launch(
            functools.partial(_group_maxima, group=group),
            scores,
            lengths,
            out=maxima_shape(scores, group),
            grid=(num_rows, pl.cdiv(size, configs.MAXIMA.tile)),
            num_warps=configs.MAXIMA.num_warps,
            backend=backend,
        )
    return select(scores, maxima, lengths, None, k, backend)


def select(
    scores: Float[Array, "T L"],
    maxima: UInt32[Array, "T groups"] | None,
    lengths: Int[Array, " T"],
    pages: Pages | None,
    k: int,
    backend: Backend,
) -> Int[Array, "T k"]:
    """The k best positions of each row, or with `pages` their cache slots.

    Needs the groups' `maxima` where `configs.top_k_group` is above 1.
    """
    num_rows, size = scores.shape
    group = configs.top_k_group(size, k)
    return launch(
        functools.partial(_select_scores, group=group),
        scores,
        lengths,
        pages,
        maxima,
        out=[jax.ShapeDtypeStruct((num_rows, k), jnp.int32)] * (1 if maxima is None else 2),
        grid=(num_rows,),
        num_warps=configs.top_k_warps(max(size // group, min(k * group, size))),
        backend=backend,
    )[0]


def maxima_shape(scores: Array | jax.ShapeDtypeStruct, group: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((scores.shape[0], pl.cdiv(scores.shape[1], group)), jnp.uint32)


def _group_maxima(scores: Ref, lengths: Ref, out: Ref, *, group: int) -> None:
    row, groups = pl.program_id(0), iota(configs.MAXIMA.tile // group)
    groups += pl.program_id(1) * len(groups)
    keys = _keys_from(scores, row, _length_of(scores, lengths, row), groups * group, group)
    store(out, row, groups, value=jnp.max(keys, axis=-1))


def _select_scores(
    scores: Ref,
    lengths: Ref,
    pages: Pages | None,
    maxima: Ref | None,
    out: list[Ref],
    *,
    group: int,
) -> None:
    row, k = pl.program_id(0), out[0].shape[1]
    length, places = _length_of(scores, lengths, row), iota(k)

    def read_groups(words: Array) -> tuple[Array, Array]:
        if maxima is None:  # each score is a group of its own
            return words * WORD, _keys_from(scores, row, length, words * WORD, WORD)
        return words * WORD, load(maxima, row, words[:, None] * WORD + iota(WORD))

    # Before the branch on the length, so that this load need not wait for that one.
    groups = SortKeys.read(read_groups, pl.cdiv(scores.shape[1], group * WORD), WORD)

    def choose() -> None:
        span = groups.span(k, most=lax.div(length - 1, jnp.int32(group)) + 1)
        worst = groups.narrow(span, k)
        write_best(out[-1], row, groups, worst)
        if maxima is not None:
            barrier(out[1])
            choose_within(out[1], span._replace(low=worst.low, from_low=length))

    def choose_within(best: Ref, span: Bracket) -> None:
        width, per_group = min(group, WORD), pl.cdiv(group, WORD)

        def read(words: Array) -> tuple[Array, Array]:
            chosen = load(best, row, lax.div(words, jnp.int32(per_group)), fill=PADDING)
            starts = chosen * group + (words & per_group - 1) * width
            return starts, _keys_from(scores, row, length, starts, width)

        keys = SortKeys.read(read, k * per_group, width)
        # With fewer than k groups, their maxima set no lower bound.
        bracket = lax.cond(span.low > 1, lambda: span, lambda: keys.span(k, most=length))
        write_best(out[0], row, keys, keys.narrow(bracket, k))

    whole_row = jnp.where((length <= k) & (places < length), places, PADDING)
    for chosen in out:
        store(chosen, row, places, value=whole_row)
    barrier(out[0])
    pl.when(length > k)(choose)
    if pages is not None:
        barrier(out[0])
        store(out[0], row, places, value=pages.slots_of(load, load(out[0], row, places)))


def _length_of(scores: Ref, lengths: Ref, row: Int[Array, ""]) -> Int[Array, ""]:
    return jnp.clip(load(lengths, row), 0, scores.shape[1])


def _keys_from(
    scores: Ref, row: Array, length: Array, starts: Int[Array, " n"], width: int
) -> UInt32[Array, "n width"]:
    positions = starts[:, None] + iota(width)
    values = load(scores, row, positions, fill=-math.inf).astype(jnp.float32)
    return jnp.where(positions < length, sort_key(values), 0)
