"""The indexer's score of every cached key, for each query."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.core.indexing import take
from jaxspec.dispatch import Implementation, run_differentiably
from jaxspec.fp8.formats import needs_widening
from jaxspec.ops.sparse.index_cache import STORED_NAMES, IndexCache, checked
from jaxspec.pallas.sparse import index_scores as kernels
from jaxspec.utils import checks, devices
from jaxspec.utils.chunks import chunk_size, map_recomputing


def index_scores(
    q: Float[ArrayLike, "T H D"],
    weights: Float[ArrayLike, "T H"],
    cache: IndexCache,
    page_table: Int[ArrayLike, " N"],
    lengths: Int[ArrayLike, " T"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "T N*P"]:
    """Scores key j for query t: scale[j] * sum over h of weights[t, h] * relu(q[t, h] . key[j]).

    Args:
        q: From `prepare_index_queries`, or anything else with the dtype of `cache.codes`.
        weights: Of the heads, with the queries' scales folded in. They may be negative.
        cache: The keys.
        page_table: The page that holds each run of P positions.
        lengths: How many keys each query sees.
        implementation: "triton", "interpret", "xla", or None for the fastest that works.

    Returns:
        float32 scores; -inf at or past a length, and for a page that the cache lacks.

    Examples:
        >>> cache = IndexCache(jnp.array([[[2.0], [-1.0], [9.0]]]), jnp.full((1, 3), 0.5))
        >>> index_scores(jnp.ones((1, 1, 1)), jnp.array([[3.0]]), cache, [0], [2])
        Array([[  3.,   0., -inf]], dtype=float32)
    """
    cache = checked(cache)
    q, weights, lengths = check_queries(q, weights, lengths, cache)
    arguments = q, weights, cache.codes, cache.scales, cache.pages(page_table).table, lengths
    return _index_scores(arguments, needs_widening(q.dtype), devices.is_hopper(), implementation)


def check_queries(
    q: ArrayLike, weights: ArrayLike, lengths: ArrayLike, cache: IndexCache
) -> tuple[Array, Array, Array]:
    q = checks.operand("q", q, ("T", "H", cache.codes.shape[2]), STORED_NAMES)
    if q.dtype != cache.codes.dtype:
        raise TypeError(
            f"q must have the cache's dtype, {cache.codes.dtype}; got {q.dtype}. "
            "Use prepare_index_queries, or fp8.convert between the two formats."
        )
    weights = checks.operand("weights", weights, q.shape[:2])
    return q, weights, checks.integers("lengths", lengths, (len(q),))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _index_scores(
    arguments: tuple[Array, ...],
    widen: bool,
    is_hopper: bool,
    implementation: Implementation | None,
) -> Array:
    kernel = functools.partial(kernels.index_scores, widen=widen, is_hopper=is_hopper)
    return run_differentiably(implementation, _definition, kernel, *arguments)


def _definition(
    q: Array, weights: Array, codes: Array, scales: Array, page_table: Array, lengths: Array
) -> Array:
    num_pages, page_size, width = codes.shape
    has_page = jnp.repeat((page_table >= 0) & (page_table < num_pages), page_size)
    exists = has_page[None] & (jnp.arange(len(has_page))[None] < lengths[:, None])
    # Unused memory is cleared as well as masked, so that its NaN cannot reach a gradient.
    used = jnp.any(exists, axis=0)
    keys = take(codes, page_table).astype(jnp.float32).reshape(-1, width)
    keys = jnp.where(used[:, None], keys, 0)
    sums = map_recomputing(
        lambda query: weighted_matches(query[0], query[1], keys),
        (q, weights),
        chunk_size(q.shape[1] * len(keys)),
    )
    scales = jnp.where(used, take(scales, page_table).ravel(), 0)
    return jnp.where(exists, sums * scales[None], -jnp.inf)


def weighted_matches(
    q: Float[Array, "H D"], weights: Float[Array, " H"], keys: Float[Array, "n D"]
) -> Float[Array, " n"]:
    """One query's scores, in float32."""
    matches = jnp.matmul(q.astype(jnp.float32), keys.T, precision=lax.Precision.HIGHEST)
    return jnp.sum(weights.astype(jnp.float32)[:, None] * jnp.maximum(matches, 0), axis=0)
