"""Matrices that are kept as checkpoints store them: block-scaled FP8, or MXFP4.

MXFP4 is from the Open Compute Project's "Microscaling Formats (MX) Specification", 2023.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, UInt8, UInt32

from jaxspec.core.e4m3 import decode
from jaxspec.core.intrinsics import e2m1_value

E2M1, MXFP4_BLOCK = np.dtype(jnp.float4_e2m1fn), (1, 32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A matrix, or a stack of them, whose values are codes times their block's scale.

    Attributes:
        codes: For E4M3, bytes, since XLA on a CPU widens a whole FP8 array to read any of it.
            For E2M1, 32-bit words of eight codes, with the lowest nibble first.
        scales: One for each block: float32 for E4M3, and for E2M1 a byte b that means 2^(b - 127).
        format: E4M3, fn or fnuz; or E2M1.
        block: The rows and columns that share a scale. The last blocks may be smaller.
        dtype: Of the array that it stands for.
    """

    codes: Any
    scales: Any
    format: np.dtype = dataclasses.field(metadata={"static": True})
    block: tuple[int, int] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @classmethod
    def of_shape(
        cls, shape: tuple[int, ...], format: DTypeLike, block: tuple[int, int], dtype: DTypeLike
    ) -> "Quantized":
        """With a `ShapeDtypeStruct` for each array."""
        per_word, types = (8, ("u4", "u1")) if format == E2M1 else (1, ("u1", "f4"))
        shapes = (*shape[:-1], shape[-1] // per_word), scales_shape(shape, block)
        codes, scales = map(jax.ShapeDtypeStruct, shapes, types)
        return cls(codes, scales, jnp.dtype(format), block, jnp.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * (8 if is_fp4(self) else 1)

    def dequantize(self) -> Float[Array, "*groups outputs inputs"]:
        if is_fp4(self):
            values, scales = _decode_e2m1(self.codes), _decode_e8m0(self.scales)
        else:
            values, scales = decode(jnp.asarray(self.codes), self.format), self.scales
        for axis, side in zip((-2, -1), self.block, strict=True):
            scales = lax.slice_in_dim(scales.repeat(side, axis), 0, self.shape[axis], axis=axis)
        return (values.astype(jnp.float32) * scales).astype(self.dtype)

    def cut_every(self, size: int, axis: int) -> "Quantized":
        """The same values, in blocks that do not cross a multiple of `size` on that axis."""
        axis -= len(self.shape) * (axis >= 0)
        if axis < -2 or (side := math.gcd(size, self.block[axis])) == self.block[axis]:
            return self
        owners = np.arange(0, self.shape[axis], side) // self.block[axis]
        block = (side, self.block[1]) if axis == -2 else (self.block[0], side)
        return dataclasses.replace(self, scales=self.scales.take(owners, axis), block=block)


Matrix = Array | Quantized


def scales_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return *shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=True))


def is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized)


def is_fp4(matrix: Matrix) -> bool:
    return isinstance(matrix, Quantized) and matrix.format == E2M1


def dequantized(matrix: Matrix) -> Array:
    return matrix.dequantize() if isinstance(matrix, Quantized) else matrix


def stacked(matrix: Matrix, count: int) -> Matrix:
    """Cuts a matrix's rows into a stack of `count` matrices."""
    if isinstance(matrix, Quantized):
        matrix = matrix.cut_every(matrix.shape[0] // count, 0)
    return jax.tree.map(lambda array: array.reshape(count, -1, array.shape[1]), matrix)


def _decode_e2m1(words: UInt32[Array, "*rows n"]) -> Float[Array, "*rows 8*n"]:
    shifts = lax.broadcasted_iota(jnp.uint32, (1,) * words.ndim + (8,), words.ndim) * 4
    codes = (words[..., None] >> shifts).astype(jnp.uint16).reshape(*words.shape[:-1], -1)
    return e2m1_value((codes & 8) << 12 | (codes & 7) << 6)


def _decode_e8m0(byte: UInt8[Array, "*n"]) -> Float[Array, "*n"]:
    return lax.bitcast_convert_type(byte.astype(jnp.uint32) << 23, jnp.float32)
