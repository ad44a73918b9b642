"""Manifold-constrained hyper-connections (Xie et al., 2026), which mix several residual streams.

The arithmetic is float32.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxspec.core.sinkhorn import sinkhorn
from jaxspec.dispatch import Implementation, resolve, run, suits_fusion, with_gradient_of
from jaxspec.ops.norm import plain_norm
from jaxspec.pallas import streams as kernels
from jaxspec.utils.vmap import over_rows


class Weights(NamedTuple):
    """The gates are N that read the streams, then perhaps N that write and N * N that mix them."""

    matrix: Float[Array, "gates N*hidden"]
    scales: Float[Array, " kinds"]
    biases: Float[Array, " gates"]


class Options(NamedTuple):
    norm_epsilon: float
    epsilon: float
    sinkhorn_steps: int


def merge(
    x: Float[Array, "T N hidden"], weights: Weights, options: Options
) -> tuple[Float[Array, "T hidden"], Float[Array, "T others"]]:
    """Sums the streams, with gates that they decide. Also gives the other gates' logits."""
    count, flat = x.shape[1], x.reshape(len(x), -1).astype(jnp.float32)
    flat *= lax.rsqrt(jnp.mean(flat**2, axis=1, keepdims=True) + options.norm_epsilon)
    scales = weights.scales[jnp.minimum(jnp.arange(len(weights.biases)) // count, 2)]
    logits = jnp.matmul(flat, weights.matrix.T, precision=lax.Precision.HIGHEST)
    reads, others = jnp.split(logits * scales[None] + weights.biases[None], [count], axis=1)
    shares = jax.nn.sigmoid(reads) + options.epsilon
    return jnp.sum(shares[..., None] * x, axis=1).astype(x.dtype), others


def connect(
    x: Float[Array, "T N hidden"],
    weights: Weights,
    gain: Float[Array, " hidden"],
    options: Options,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "T hidden"], Float[Array, "T N"], Float[Array, "T N N"]]:
    """A block's input, its output's gain in each stream, and each stream's share in each.

    The input is the merged stream after RMSNorm, with this `gain`.
    """
    count, implementation = x.shape[1], resolve(implementation)

    def plain(shared: tuple[Weights, Array], x: Array) -> tuple[Array, Array, Array]:
        merged, logits = merge(x, shared[0], options)
        balance = functools.partial(sinkhorn, steps=options.sinkhorn_steps, epsilon=options.epsilon)
        mixture = jax.vmap(balance)(logits[:, count:].reshape(-1, count, count))
        merged = plain_norm(merged, shared[1], options.norm_epsilon)
        return merged, 2 * jax.nn.sigmoid(logits[:, :count]), mixture

    def fused(shared: tuple[Weights, Array], x: Array) -> tuple[Array, Array, Array]:
        kernel = functools.partial(kernels.connect, x, *shared, options)
        return run(implementation, lambda: plain(shared, x), kernel)

    if count & count - 1 or not suits_fusion(x, gain):
        return plain((weights, gain), x)
    return with_gradient_of(plain, functools.partial(over_rows, fused))((weights, gain), x)
