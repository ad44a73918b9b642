"""Causal attention with grouped queries, over keys and values that lie in pages."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxspec.core.fp8_pages import Fp8Pages, Pool
from jaxspec.core.indexing import take
from jaxspec.core.sharing import Runs, Sharing
from jaxspec.core.visibility import Visibility
from jaxspec.dispatch import Implementation, resolve, with_gradient_of
from jaxspec.ops.attention import batched, reference
from jaxspec.utils import checks, devices, meshes


def paged_attention(
    q: Float[ArrayLike, "T H D"],
    keys: Float[ArrayLike, "pages P kv_heads D"] | Fp8Pages,
    values: Float[ArrayLike, "pages P kv_heads D"] | Fp8Pages,
    page_table: Int[ArrayLike, " N"],
    start: Int[ArrayLike, ""],
    *,
    scale: Float[ArrayLike, ""],
    mask: Bool[ArrayLike, "T nodes"] | None = None,
    window: int | Int[ArrayLike, " T"] | None = None,
    length: Int[ArrayLike, ""] | None = None,
    sharing: Sharing | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "T H D"]:
    """Gives softmax(scale * q . keys) @ values for T tokens whose own keys are already cached.

    The tokens share one read of the cache, and the cost follows `start` and not the table's
    size. Nothing that a token does not see reaches its row, not even a NaN.

    Args:
        q: In bfloat16, float16 or float32, which is also the result's dtype.
        keys: Position p is `keys[page_table[p // P], p % P]`. `kv_heads` must divide H.
        values: Like `keys`.
        page_table: The sequence's pages. One that is -1 or out of range is skipped, and a token
            that sees no key gives zeros.
        start: The first token's position. Token i sees positions up to `start + i`.
        scale: Multiplies the dot products; usually `D ** -0.5`.
        mask: For a tree, whether token i sees position `start + j`. It sees all before `start`.
        window: A token sees only the last so many of those positions, its own included. It is
            one number, or one for each token.
        length: Hides every position from this one on, as for padded tokens.
        sharing: From the engine: which rows of its `vmap` have keys in common.
        implementation: "triton", "interpret", "xla", or None for the fastest that works.

    Examples:
        >>> values = jnp.arange(4.0).reshape(2, 2, 1, 1)  # two pages of two
        >>> paged_attention(jnp.zeros((2, 1, 1)), values, values, [1, 0], 1, scale=1.0).ravel()
        Array([2.5      , 1.6666667], dtype=float32)

    References:
        Kwon et al., "Efficient Memory Management for Large Language Model Serving with
        PagedAttention", 2023. Dao, "FlashAttention-2", 2023.
    """
    q = checks.operand("q", q, ("T", "H", "D"))
    if not (isinstance(keys, Fp8Pages) or isinstance(values, Fp8Pages)):  # a model's own
        shape = "pages", "P", "kv_heads", q.shape[2]
        keys = checks.operand("keys", keys, shape, (q.dtype.name,))
        values = checks.operand("values", values, keys.shape, (q.dtype.name,))
    elif not (isinstance(keys, Fp8Pages) and isinstance(values, Fp8Pages)):
        raise TypeError("keys and values must both be from an FP8 cache, or neither")
    if q.shape[1] % keys.shape[2]:
        raise ValueError(f"q must have a multiple of {keys.shape[2]} heads; got {q.shape[1]}")
    if not len(page_table := checks.integers("page_table", page_table, ("N",))):
        raise ValueError("page_table must have at least one entry; got none")
    if isinstance(sharing, Runs) and (len(q) > 1 or mask is not None):
        raise ValueError(f"runs need one token a row and no mask; got {len(q)} tokens")
    capacity = len(page_table) * keys.shape[1]
    may_be_negative = checks.is_traced(scale) or np.any(np.asarray(scale) < 0)
    scale = checks.operand("scale", jnp.asarray(scale, jnp.float32), ())
    if may_be_negative:  # the kernel needs it positive
        sign = jnp.where(scale < 0, -1, 1)
        q, scale = q * sign.astype(q.dtype), scale * sign
    return _paged_attention(
        sharing,
        q,
        keys,
        values,
        page_table,
        _visibility(len(q), capacity, start, mask, window, length),
        scale,
        architecture=devices.architecture_of(devices.default_device()),
        implementation=implementation,
    )


def _visibility(
    count: int, capacity: int, start: ArrayLike, mask: Any, window: Any, length: Any
) -> Visibility:
    start = jnp.clip(checks.integers("start", start, ()), -count, capacity)
    if mask is not None:
        mask = checks.operand("mask", mask, (count, "nodes"), ("bool",))
    end = start + (count if mask is None else mask.shape[1])
    if length is not None:
        end = jnp.minimum(end, checks.integers("length", length, ()))

    oldest = None
    if window is not None:
        if not np.ndim(window):
            window = np.full(count, checks.count("window", window, 1))
        window = checks.integers("window", window, (count,)).clip(1, 2**30)
        num_seen = jnp.arange(1, count + 1)
        if mask is not None:  # a window counts a node's ancestors, and not its place in the cache
            from_the_end = jnp.cumsum(mask[:, ::-1], axis=1)[:, ::-1]
            mask, num_seen = mask & (from_the_end <= window[:, None]), from_the_end[:, 0]
            num_seen = jnp.minimum(num_seen, window)
        oldest = jnp.maximum(start + num_seen - window, 0).astype(jnp.int32)
    mask = None if mask is None else mask.astype(jnp.int8)
    return Visibility(start, jnp.clip(end, 0, capacity), oldest, mask)


@functools.partial(jax.jit, static_argnames=("architecture", "implementation"))
def _paged_attention(
    *arguments: Any, architecture: str | None, implementation: Implementation | None
) -> Array:
    attend = batched.Attention(resolve(implementation), architecture)

    def on_own_heads(sharing: Sharing | None, q: Array, keys: Array, *rest: Any) -> Array:
        if not (size := meshes.split_axes(q).get(meshes.MODEL)):
            return attend(sharing, q, keys, *rest)
        axis = None if keys.shape[2] % size else meshes.MODEL
        heads, pool = P(None, axis), P(None, None, axis)
        specs = heads, pool, pool, P(), P(), P(), P()
        return meshes.over_model(
            lambda *x: attend(x[-1], *x[:-1]), specs, heads, q, keys, *rest, sharing
        )

    return with_gradient_of(lambda _, *rest: _dense(*rest), on_own_heads)(*arguments)


def _dense(
    q: Array, keys: Pool, values: Pool, table: Array, visibility: Visibility, scale: Array
) -> Array:
    positions = jnp.arange(len(table) * keys.shape[1])[None]
    visible = visibility.sees(take, jnp.arange(len(q))[:, None], positions)
    if isinstance(keys, Fp8Pages) or isinstance(values, Fp8Pages):
        raise TypeError("an FP8 cache has no gradient; load the model without kv_dtype")
    return reference.attend(q, keys, values, table, visible, scale)
