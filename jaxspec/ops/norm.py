"""RMSNorm (Zhang and Sennrich, 2019), alone or with RoPE, in one launch where XLA takes two."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxspec.dispatch import Implementation, run_differentiably, suits_fusion
from jaxspec.pallas import norm as kernels

# The cosine and the sine of each pair's angle.
Turns = tuple[Float[Array, "T pairs"], Float[Array, "T pairs"]]


@functools.partial(jax.jit, static_argnames=("epsilon", "implementation"))
def rms_norm(
    x: Float[Array, "T D"],
    gain: Float[Array, " D"],
    epsilon: float,
    implementation: Implementation | None = None,
) -> Float[Array, "T D"]:
    """Its arithmetic is float32."""
    plain = functools.partial(plain_norm, epsilon=epsilon)
    if not suits_fusion(x, gain):
        return plain(x, gain)
    kernel = functools.partial(kernels.rms_norm, epsilon=epsilon)
    return run_differentiably(implementation, plain, kernel, x, gain)


@functools.partial(jax.jit, static_argnames=("epsilon", "implementation"))
def rotated_norm(
    x: Float[Array, "T H D"],
    gain: Float[Array, " D"] | None,
    epsilon: float,
    turns: Turns,
    implementation: Implementation | None = None,
) -> Float[Array, "T H D"]:
    """Each head's RMSNorm, and then `rotate_last_pairs`."""

    def plain(x: Array, gain: Array | None, turns: Turns) -> Array:
        return rotate_last_pairs(plain_norm(x, gain, epsilon), turns)

    if x.shape[2] % 2 or not suits_fusion(x, gain):
        return plain(x, gain, turns)
    kernel = functools.partial(kernels.rotated_norm, epsilon=epsilon)
    return run_differentiably(implementation, plain, kernel, x, gain, turns)


def plain_norm(
    x: Float[Array, "*rows D"], gain: Float[Array, " D"] | None, epsilon: float
) -> Float[Array, "*rows D"]:
    wide = x.astype(jnp.float32)
    factor = lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    if gain is None:
        return (wide * factor).astype(x.dtype)
    return (wide * (factor * lax.broadcast_to_rank(gain, x.ndim))).astype(jnp.result_type(x, gain))


def rotate_last_pairs(x: Float[Array, "T H D"], turns: Turns) -> Float[Array, "T H D"]:
    """Interleaved (GPT-J) RoPE, on as many of the last channels as there are turns for."""
    (cos, sin), width = (table[:, None] for table in turns), 2 * turns[0].shape[1]
    a, b = jnp.unstack(x[..., -width:].reshape(*x.shape[:2], -1, 2), axis=3)
    turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=3).astype(x.dtype)
    return jnp.concatenate([x[..., :-width], lax.collapse(turned, 2)], axis=2)
