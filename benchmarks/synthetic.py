"""Random arrays and weights, made on the device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(
    seed: int, shape: tuple[int, ...], dtype: Any = jnp.float32, spread: float = 1, mean: float = 0
) -> Array:
    return (mean + spread * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def random_weights(shapes: Any, num_experts: int = 1) -> list[Array]:
    """The leaves of a model: small matrices, gains near 1, and routes that take turns."""

    def draw(seed: int, leaf: Any) -> Array:
        if leaf.dtype == jnp.int32:
            return jnp.arange(leaf.size).reshape(leaf.shape) % num_experts
        return normal(seed, leaf.shape, leaf.dtype, 0.02, float(leaf.ndim == 1))

    return [draw(*each) for each in enumerate(jax.tree.leaves(shapes))]
