"""Random arrays and weights, made on the device."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspec.core import int4
from jaxspec.core.quantized import E2M1, INT4, Quantized, is_fp4, is_int4, is_quantized


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(
    seed: int, shape: tuple[int, ...], dtype: Any = jnp.float32, spread: float = 1, mean: float = 0
) -> Array:
    return (mean + spread * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def random_weights(shapes: Any, num_experts: int = 1) -> list[Array]:
    """The leaves of a model: small matrices, gains near 1, and routes that take turns."""

    def draw(seed: int, leaf: Any) -> Any:
        if is_quantized(leaf):
            return random_codes(seed, leaf)
        if leaf.dtype == jnp.int32:
            return jnp.arange(leaf.size).reshape(leaf.shape) % num_experts
        return normal(seed, leaf.shape, leaf.dtype, 0.02, float(leaf.ndim == 1))

    leaves = jax.tree.leaves(shapes, is_leaf=is_quantized)
    return jax.tree.leaves([draw(*each) for each in enumerate(leaves)])


def random_codes(seed: int, shapes: Quantized) -> Quantized:
    """Values whose spread is about 0.02."""
    shape, scales = shapes.codes.shape, shapes.scales
    if is_int4(shapes):
        scale = int4.join(jnp.full(scales.shape, 2**-8), jnp.full(scales.shape, 8))
    else:
        scale = jnp.full(scales.shape, 120 if is_fp4(shapes) else 0.02, scales.dtype)
    return dataclasses.replace(shapes, codes=_codes(seed, shape, shapes.format), scales=scale)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _codes(seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
    def matrix(key: Array) -> Array:
        if dtype in (E2M1, INT4):
            return jax.random.bits(key, shape[-2:], jnp.uint32)
        return jax.random.normal(key, shape[-2:]).astype(dtype).view(jnp.uint8)

    keys = jax.random.split(jax.random.key(seed), math.prod(shape[:-2]))
    return lax.map(matrix, keys).reshape(shape)
