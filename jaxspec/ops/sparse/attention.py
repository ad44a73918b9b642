"""Attention in which each token reads its own list of rows, and every head shares them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.core.indexing import PADDING
from jaxspec.core.rows import Rows
from jaxspec.dispatch import Implementation
from jaxspec.fp8 import formats
from jaxspec.ops.sparse.attention_pools import attend_to_pools
from jaxspec.utils import checks


def sparse_attention(
    q: Float[ArrayLike, "T H D"],
    pool: Float[ArrayLike, "R *kv_heads D"],
    indices: Int[ArrayLike, "T n"],
    *,
    scale: Float[ArrayLike, ""],
    values: Float[ArrayLike, "R kv_heads V"] | None = None,
    sink: Float[ArrayLike, " H"] | None = None,
    pool_scales: Float[ArrayLike, "R groups"] | None = None,
    value_dim: int | None = None,
    split_size: int | None = None,
    return_probs: bool = False,
    deterministic: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """Gives sum(exp(z) u) / (sum(exp(z)) + exp(sink)) over listed rows u, z = scale * (q . u).

    Args:
        q: In bfloat16, float16 or float32, which is also the result's dtype.
        pool: Rows [R, D] that are both keys and values, in the dtype of `q` or in FP8. With
            `values`, the keys [R, kv_heads, D].
        indices: Rows of the pool. Those that are -1 or out of range are skipped, and a token
            with none gives zeros.
        scale: Multiplies the dot products, and not the sink.
        values: For grouped-query attention. `kv_heads` must divide H.
        sink: For each head, a logit that takes a share of the attention and adds nothing.
        pool_scales: An FP8 pool's scales, for each row or for equal groups of its channels.
        value_dim: Values are the first channels of a row: 512 of V3.2's 576. All by default.
        split_size: A token's rows for one program, in whole tiles. By default it depends on T, and
            so does the rounding; fix it to get the same bits for any T.
        return_probs: Also give each listed row's probability, summed over the heads and
            normalised: the target of `Indexer.loss`. It is float32 [T, n]. A gradient that
            reaches it raises.
        deterministic: Add up the pool's gradient a token at a time. That is slower, but on a GPU
            the rounding otherwise varies between runs.
        implementation: "triton", "interpret", "xla", or None for the fastest that works.

    Returns:
        The output, [T, H, V]; or with `return_probs`, the output and the probabilities.

    Examples:
        >>> pool = jnp.array([[jnp.nan], [2.0]])
        >>> sparse_attention(jnp.zeros((1, 1, 1)), pool, [[1, -1]], scale=1.0, sink=jnp.zeros(1))
        Array([[[1.]]], dtype=float32)
    """
    q = checks.operand("q", q, ("T", "H", "D"))
    indices = checks.integers("indices", indices, (len(q), "n"))
    listed = indices if indices.size else jnp.full((len(q), 1), PADDING, jnp.int32)
    options = {
        "scale": checks.operand("scale", jnp.asarray(scale, jnp.float32), ()),
        "sink": None if sink is None else checks.operand("sink", sink, q.shape[1:2]),
        "split_size": None if split_size is None else checks.count("split_size", split_size, 1),
        "return_logs": return_probs,
        "deterministic": deterministic,
        "implementation": implementation,
    }
    if values is None:
        result = _latent(q, pool, pool_scales, value_dim, listed, options)
    elif pool_scales is None and value_dim is None:
        result = _grouped(q, pool, values, listed, options)
    else:
        raise ValueError("values cannot be given with pool_scales or value_dim")
    if not return_probs:
        return result
    return result[0], _only_a_target(normalised(result[1])[:, : indices.shape[1]])


@jax.custom_vjp
def _only_a_target(probs: Array) -> Array:
    return probs


def _refuse_gradient(_: None, cotangent: Any) -> tuple[None]:
    if not isinstance(cotangent, SymbolicZero):
        raise TypeError(
            "sparse_attention's probabilities have no gradient; "
            "pass them through jax.lax.stop_gradient, as Indexer.loss does"
        )
    return (None,)


_only_a_target.defvjp(lambda probs: (probs.value, None), _refuse_gradient, symbolic_zeros=True)


def normalised(logs: Float[Array, "T n"]) -> Float[Array, "T n"]:
    """Softmax, with zeros for a token that lists nothing."""
    return jax.nn.softmax(logs, where=logs != -jnp.inf)


def _latent(
    q: Array, pool: Any, scales: Any, value_dim: int | None, indices: Array, options: Any
) -> Any:
    width, dtypes = q.shape[2], (q.dtype.name, formats.FN.name, formats.FNUZ.name)
    pool = checks.operand("pool", pool, ("R", width), dtypes)
    value_dim = width if value_dim is None else checks.count("value_dim", value_dim, 1)
    if value_dim > width:
        raise ValueError(f"value_dim must be at most {width}; got {value_dim}")
    rows = Rows(pool, _check_scales(pool, scales))
    return attend_to_pools(q, [rows], [indices], value_dim=value_dim, **options)


def _grouped(q: Array, keys: Any, values: Any, indices: Array, options: Any) -> Any:
    """Each key head counts as a row of its own, and its queries as a token of their own."""
    keys = checks.operand("pool", keys, ("R", "kv_heads", q.shape[2]), (q.dtype.name,))
    values = checks.operand("values", values, (*keys.shape[:2], "V"), (q.dtype.name,))
    (count, num_heads, width), kv_heads = q.shape, keys.shape[1]
    if num_heads % kv_heads:
        raise ValueError(f"q must have a multiple of {kv_heads} heads; got {num_heads}")
    rows = (
        indices.clip(PADDING, len(keys))[:, None] * kv_heads + jnp.arange(kv_heads)[None, :, None]
    )
    result = attend_to_pools(
        q.reshape(count * kv_heads, num_heads // kv_heads, width),
        [Rows(lax.collapse(keys, 0, 2), values=lax.collapse(values, 0, 2))],
        [lax.collapse(rows, 0, 2).astype(jnp.int32)],
        value_dim=values.shape[2],
        **options,
    )
    shape = count, num_heads, values.shape[2]
    if not options["return_logs"]:
        return result.reshape(shape)
    return result[0].reshape(shape), jax.nn.logsumexp(result[1].reshape(rows.shape), axis=1)


def _check_scales(pool: Array, scales: ArrayLike | None) -> Array | None:
    if formats.is_fp8(pool.dtype) == (scales is None):
        raise ValueError(
            "pool_scales must be given for an FP8 pool and for no other; got "
            f"{'none' if scales is None else 'some'} for {pool.dtype}"
        )
    if scales is None:
        return None
    scales = jnp.asarray(scales)
    scales = scales[:, None] if scales.ndim == 1 else scales
    scales = checks.operand("pool_scales", scales, (len(pool), "groups"))
    if pool.shape[1] % scales.shape[1]:
        raise ValueError(
            f"pool_scales must divide {pool.shape[1]} channels evenly; got {scales.shape[1]} groups"
        )
    return scales
