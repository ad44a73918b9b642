"""Layers that several models share."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike


def precision_for(dtype: DTypeLike) -> lax.Precision | None:
    # By default a GPU multiplies float32 with ten bits of mantissa.
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def linear(inputs: int, outputs: int, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(
        inputs, outputs, use_bias=bias, param_dtype=dtype, precision=precision_for(dtype), rngs=rngs
    )
