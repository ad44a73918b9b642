"""Layers that several models share."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike


def precision_for(dtype: DTypeLike) -> lax.Precision | None:
    # By default a GPU multiplies float32 with ten bits of mantissa.
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def linear(inputs: int, outputs: int, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(
        inputs, outputs, use_bias=bias, param_dtype=dtype, precision=precision_for(dtype), rngs=rngs
    )


def norm(size: int, epsilon: float, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(size, epsilon=epsilon, param_dtype=dtype, rngs=rngs)


def unit_rms(x: Array, epsilon: float) -> Array:
    """RMSNorm with no gain, in float32."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + epsilon)
