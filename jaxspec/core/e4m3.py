"""E4M3 scales and bytes, in arithmetic that gives the same bits on every chip."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, UInt8

from jaxspec.core.intrinsics import exact_divide

_SMALLEST_PEAK = 1e-4
_MANTISSA = (1 << 23) - 1


def scale_groups(
    x: Float[Array, "groups width"], bound: float, power_of_two: bool
) -> tuple[Float[Array, "groups width"], Float[Array, " groups"]]:
    """Each group over its scale, clipped to `bound`; and the scales, from finite entries alone."""
    peaks = jnp.max(jnp.where(jnp.isfinite(x), jnp.abs(x), 0), axis=1)
    scales = exact_divide(jnp.maximum(peaks, _SMALLEST_PEAK), jnp.float32(bound))
    if power_of_two:
        # Integer steps, because `log2` and `exp2` are not exact.
        bits = lax.bitcast_convert_type(scales, jnp.int32)
        scales = lax.bitcast_convert_type((bits + _MANTISSA) & ~_MANTISSA, jnp.float32)
    return jnp.clip(exact_divide(x, scales[:, None]), -bound, bound), scales


def scale_rows(
    x: Float[Array, "*rows width"], bound: float
) -> tuple[Float[Array, "*rows width"], Float[Array, "*rows 1"]]:
    """Like `scale_groups`, with one multiplication a value. Inf or NaN spoils its whole row."""
    peaks = jnp.maximum(jnp.max(jnp.abs(x), axis=-1, keepdims=True), _SMALLEST_PEAK)
    return x * exact_divide(jnp.full_like(peaks, bound), peaks), peaks * (1 / bound)


def decode(byte: UInt8[Array, "*n"], dtype: DTypeLike) -> Float[Array, "*n"]:
    """A code's value in float16, which holds every one exactly."""
    bits = byte.astype(jnp.uint16)
    shifted = lax.bitcast_convert_type((bits & 0x80) << 8 | (bits & 0x7F) << 7, jnp.float16)
    if dtype == jnp.float8_e4m3fnuz:
        return jnp.where(bits == 0x80, jnp.nan, shifted * 2**7)
    return jnp.where(bits & 0x7F == 0x7F, jnp.nan, shifted * 2**8)


def encode(x: Float[Array, "*n"], dtype: DTypeLike) -> UInt8[Array, "*n"]:
    """The nearest code's byte, ties to even, for float32 values in range or NaN.

    Triton can cast to a format only on chips that have it.
    """
    unsigned_zero = dtype == jnp.float8_e4m3fnuz
    lowest_exponent = -7 if unsigned_zero else -6
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
    normal = rounded - ((126 + lowest_exponent) << 3)
    # Beside 2**23, float32 has room for whole numbers only.
    subnormal = lax.bitcast_convert_type(jnp.abs(x) * 2 ** (3 - lowest_exponent) + 2**23, jnp.int32)
    magnitude = jnp.where(jnp.abs(x) < 2**lowest_exponent, subnormal & 0xF, normal)
    byte = magnitude | (lax.bitcast_convert_type(x, jnp.int32) >> 24 & 0x80)
    if unsigned_zero:
        byte = jnp.where(magnitude == 0, 0, byte)
    return jnp.where(x == x, byte, 0x80 if unsigned_zero else 0x7F).astype(jnp.uint8)
