"""Paged attention in XLA: a loop over the pages that the sequence has filled."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import Float, Int

from jaxspec.core.fp8_pages import Pool, take_pages
from jaxspec.core.indexing import PADDING, take
from jaxspec.core.online_softmax import LOG2_E, Accumulator, hide
from jaxspec.core.sharing import Runs
from jaxspec.core.visibility import Visibility
from jaxspec.utils.vmap import with_batch_axis

# Keys in one turn of the loop. An accelerator pays for every launch.
_CPU_TILE, _TILE = 128, 1024
# Queries of one run that share a read of its keys.
_BLOCK = 32


def attend(q: Array, keys: Pool, values: Pool, *rest: Any) -> Float[Array, "T H D"]:
    if jax.default_backend() == "cpu":
        return _one_at_a_time((keys, values), (q, *rest))
    return _attend(q, keys, values, *rest, tile=_TILE)


def attend_runs(
    q: Float[Array, "T H D"],
    keys: Pool,
    values: Pool,
    page_tables: Int[Array, "runs N"],
    runs: Runs,
    visibility: Visibility,
    scale: Float[Array, ""],
) -> Float[Array, "T H D"]:
    """Cuts each run into blocks of queries, and attends for those as for a batch."""
    num_blocks = -(-runs.counts // _BLOCK)
    numbers, ends = jnp.arange(len(q) // _BLOCK + len(num_blocks)), jnp.cumsum(num_blocks)
    run = jnp.sum(ends[None] <= numbers[:, None], axis=1)
    offsets = _BLOCK * (numbers - take(ends - num_blocks, run))
    within = offsets[:, None] + jnp.arange(_BLOCK)[None]
    is_real = within < take(runs.counts, run)[:, None]
    tokens = jnp.where(is_real, take(runs.firsts, run)[:, None] + within, len(q))
    start = (take(visibility.start, run) + offsets).astype(jnp.int32)
    length = jnp.minimum(take(visibility.length, run), start + _BLOCK)
    oldest = None if visibility.oldest is None else take(visibility.oldest, tokens, fill=2**30)
    blocks = take(q, tokens), take(page_tables, run), Visibility(start, length, oldest, None)
    mixed = jax.vmap(lambda q, *rest: attend(q, keys, values, *rest, scale))(*unfused(blocks))
    return jnp.zeros_like(q).at[tokens].set(mixed, mode="drop")


def unfused[T](values: T) -> T:
    """On a CPU, computes the values once, where XLA would repeat the work in each consumer.

    The repeats, in every layer, make a model's program slow to compile and to load.
    """
    return lax.optimization_barrier(values) if jax.default_backend() == "cpu" else values


@custom_vmap
def _one_at_a_time(pools: tuple[Pool, Pool], own: tuple[Any, ...]) -> Array:
    """Under `vmap`, each sequence pays for its own length and not for the longest."""
    return _attend(own[0], *pools, *own[1:], tile=_CPU_TILE)


@_one_at_a_time.def_vmap
def _(size: int, mapped: list[Any], pools: Any, own: Any) -> tuple[Array, bool]:
    q, table, *rest = with_batch_axis(size, mapped[1], own)
    # As one pool, since slicing out a sequence's own would copy it.
    if any(jax.tree.leaves(mapped[0])):
        pools = with_batch_axis(size, mapped[0], pools)
        count = pools[0].shape[1]
        firsts = count * jnp.arange(size, dtype=jnp.int32)[:, None]
        table = jnp.where((table >= 0) & (table < count), table + firsts, PADDING)
        pools = jax.tree.map(lambda pool: lax.collapse(pool, 0, 2), pools)
    if size == 1:
        return _one_at_a_time(pools, jax.tree.map(lambda x: x[0], (q, table, *rest)))[None], True
    return lax.map(functools.partial(_one_at_a_time, pools), (q, table, *rest)), True


def _attend(
    q: Float[Array, "T H D"],
    keys: Pool,
    values: Pool,
    page_table: Int[Array, " N"],
    visibility: Visibility,
    scale: Float[Array, ""],
    *,
    tile: int,
) -> Float[Array, "T H D"]:
    (num_pages, page_size, kv_heads, width), group = keys.shape, q.shape[1] // keys.shape[2]
    per_tile = min(max(tile // page_size, 1), len(page_table))
    tile = per_tile * page_size
    # A key head's query heads, for all the tokens, are the rows of one product.
    rows = q.reshape(len(q), kv_heads, group, width).swapaxes(0, 1).reshape(kv_heads, -1, width)
    tokens = jnp.arange(len(q) * group, dtype=jnp.int32)[:, None] // group
    einsum = functools.partial(
        jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32
    )

    def add_tile(number: Array, sums: Accumulator) -> Accumulator:
        pages = unfused(take(page_table, number * per_tile + jnp.arange(per_tile), fill=PADDING))
        k, v = (
            lax.collapse(take_pages(pool, pages), 0, 2).swapaxes(0, 1) for pool in (keys, values)
        )
        visible = visibility.sees(take, tokens, number * tile + jnp.arange(tile)[None])
        visible &= jnp.repeat((pages >= 0) & (pages < num_pages), page_size)[None]
        scores, v = hide(einsum("hrd,hnd->hrn", rows, k) * (scale * LOG2_E), v, visible[None])
        scores = unfused(scores)
        return sums.add(scores, lambda weights: einsum("hrn,hnd->hrd", weights.astype(v.dtype), v))

    first = jnp.int32(0) if visibility.oldest is None else jnp.min(visibility.oldest) // tile
    last = -(-visibility.length // tile)
    mixed = lax.fori_loop(first, last, add_tile, Accumulator.empty(*rows.shape)).result()
    return mixed.reshape(kv_heads, len(q), -1).swapaxes(0, 1).reshape(q.shape).astype(q.dtype)
