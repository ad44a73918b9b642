"""Rounds weights, and the rows that they multiply, to the nearest values of a narrow format."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxspec.core import int4
from jaxspec.core.e4m3 import encode, scale_rows
from jaxspec.core.quantized import INT4, Matrix, Quantized, activation_format
from jaxspec.dispatch import without_gradient
from jaxspec.fp8.formats import bound_of, needs_widening
from jaxspec.pallas.lowering import Backend
from jaxspec.pallas.quantize import quantize_rows

_SMALLEST_RANGE = 1e-6


@without_gradient("rounding to FP8", static_argnums=(1,))
def to_fp8(x: Float[Array, "*rows inputs"], format: np.dtype) -> Quantized:
    """With a scale for each row: an output channel of a weight, or a token's activations."""
    scaled, scales = scale_rows(x.astype(jnp.float32), bound_of(format))
    return Quantized(encode(scaled, format), scales, format, (1, x.shape[-1]), x.dtype)


@without_gradient("rounding to 4 bits", static_argnums=(1,))
def to_int4(weight: Float[Array, "*rows inputs"], group_size: int) -> Quantized:
    """Spreads 16 levels, of which one is zero, over each group's range."""
    groups = weight.astype(jnp.float32).reshape(*weight.shape[:-1], -1, group_size)
    low = jnp.minimum(groups.min(-1, keepdims=True), 0)
    high = jnp.maximum(groups.max(-1, keepdims=True), 0)
    # Kernels multiply by the scale in the model's type, so it has no more bits than bfloat16.
    scales = lax.reduce_precision(jnp.maximum(high - low, _SMALLEST_RANGE) / 15, 8, 7)
    zeros = jnp.clip(jnp.round(-low / scales), 0, 15)
    codes = jnp.clip(jnp.round(groups / scales) + zeros, 0, 15).astype(jnp.uint8)
    words = int4.pack(codes.reshape(weight.shape))
    blocks = int4.join(scales, zeros.astype(jnp.uint8))[..., 0]
    return Quantized(words, blocks, INT4, (1, group_size), weight.dtype)


def rows_for(
    weight: Matrix, x: Float[Array, "*rows inputs"], backend: Backend | None = None
) -> Matrix:
    """The rows as this weight takes them: as they are, or in FP8. A `backend` needs a matrix."""
    if (format := activation_format(weight)) is None:
        return x
    if backend is None:
        return to_fp8(jnp.atleast_2d(x), format)
    arrays = quantize_rows(
        x, format, bound_of(format), widen=needs_widening(format), backend=backend
    )
    return Quantized(*arrays, format, (1, x.shape[1]), x.dtype)
