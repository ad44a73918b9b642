"""Choosing each query's k best keys, exactly and repeatably."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.core.indexing import PADDING, take
from jaxspec.core.paging import Pages
from jaxspec.core.sort_keys import masked_sort_key
from jaxspec.dispatch import Implementation, run
from jaxspec.fp8.formats import needs_widening
from jaxspec.ops.sparse.index_cache import IndexCache, checked
from jaxspec.ops.sparse.index_scores import check_queries, index_scores
from jaxspec.pallas.sparse import index_scores as score_kernels
from jaxspec.pallas.sparse import top_k as kernels
from jaxspec.utils import checks, devices
from jaxspec.utils.chunks import map_chunks

# `index_top_k` holds at most this many scores of a sequence at once, or else one chunk's.
SCORES_AT_ONCE, SMALLEST_CHUNK = 2**22, 16


def top_k_indices(
    scores: Float[ArrayLike, "T L"],
    lengths: Int[ArrayLike, " T"],
    k: int,
    *,
    implementation: Implementation | None = None,
) -> Int[Array, "T k"]:
    """The positions of each row's k largest scores, ascending, then -1.

    The lower position wins a tie, and the two zeros tie. A row of at most k scores is taken
    whole; in a longer one, NaN and -inf are never chosen.

    Args:
        scores: In float32, bfloat16 or float16.
        lengths: How many scores of each row count. Clamped to between 0 and L.
        k: Any positive integer.
        implementation: "triton", "interpret", "xla", or None for the fastest that works.

    Examples:
        >>> top_k_indices(jnp.array([[0.0, 0.0, 5.0, 0.0], [1.0, 9.0, 9.0, 9.0]]), [4, 1], 2)
        Array([[ 0,  2],
               [ 0, -1]], dtype=int32)
    """
    scores = checks.operand("scores", scores, ("T", "L"))
    lengths = checks.integers("lengths", lengths, (len(scores),))
    k = checks.count("k", k, 1)
    return _top_k_indices(lax.stop_gradient(scores), lengths, k, implementation)


def index_top_k(
    q: Float[ArrayLike, "T H D"],
    weights: Float[ArrayLike, "T H"],
    cache: IndexCache,
    page_table: Int[ArrayLike, " N"],
    lengths: Int[ArrayLike, " T"],
    k: int,
    *,
    implementation: Implementation | None = None,
) -> Int[Array, "T k"]:
    """The cache slots of the keys that `top_k_indices` picks from `index_scores`, or -1.

    A long run of queries is taken in chunks, so memory does not grow as queries times keys.
    """
    cache, k = checked(cache), checks.count("k", k, 1)
    queries = check_queries(q, weights, lengths, cache)
    queries, cache = lax.stop_gradient((queries, cache))
    pages, widen = cache.pages(page_table), needs_widening(cache.codes.dtype)
    is_hopper = devices.is_hopper()

    def select(queries: tuple[Array, ...]) -> Array:
        return _index_top_k(queries, cache, pages, k, widen, is_hopper, implementation)

    chunk = max(SCORES_AT_ONCE // (len(pages.table) * pages.size), SMALLEST_CHUNK)
    return map_chunks(select, queries, chunk)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _top_k_indices(
    scores: Array, lengths: Array, k: int, implementation: Implementation | None
) -> Array:
    return run(
        implementation,
        lambda: _top_k_xla(scores, lengths, k),
        lambda backend: kernels.top_k_indices(scores, lengths, k, backend=backend),
    )


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _index_top_k(
    queries: tuple[Array, ...],
    cache: IndexCache,
    pages: Pages,
    k: int,
    widen: bool,
    is_hopper: bool,
    implementation: Implementation | None,
) -> Array:
    q, weights, lengths = queries

    def xla() -> Array:
        scores = index_scores(q, weights, cache, pages.table, lengths, implementation="xla")
        return pages.slots_of(take, _top_k_xla(scores, lengths, k))

    arguments = q, weights, cache.codes, cache.scales, pages, lengths, k
    kernel = functools.partial(score_kernels.index_top_k, widen=widen, is_hopper=is_hopper)
    return run(implementation, xla, lambda backend: kernel(*arguments, backend=backend))


def _top_k_xla(scores: Array, lengths: Array, k: int) -> Array:
    size = scores.shape[1]
    keys = masked_sort_key(scores, jnp.arange(size)[None], jnp.minimum(lengths, size)[:, None], k)
    best, positions = lax.top_k(jnp.pad(keys, ((0, 0), (0, max(k - size, 0)))), k)
    positions = jnp.sort(jnp.where(best > 0, positions, size), axis=1)
    return jnp.where(positions < size, positions, PADDING)
