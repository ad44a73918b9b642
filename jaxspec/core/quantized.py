"""Matrices that are kept narrow: scaled FP8, MXFP4, or 4-bit integers with zero points.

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

from jaxspec.core import int4
from jaxspec.core.e4m3 import decode
from jaxspec.core.intrinsics import e2m1_value

E2M1, MXFP4_BLOCK = np.dtype(jnp.float4_e2m1fn), (1, 32)
INT4 = np.dtype(jnp.uint4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A matrix, or a stack of them, whose values are codes times their block's scale.

    Attributes:
        codes: For E4M3, bytes, since XLA on a CPU widens a whole FP8 array to read any of it.
            For E2M1, 32-bit words of eight codes, with the lowest nibble first.
            For INT4, such words in the order of `int4.pack`.
        scales: One for each block: float32 for E4M3, and for E2M1 a byte b that means 2^(b - 127).
            For INT4, a word that holds the zero point too, from `int4.join`.
        format: E4M3, fn or fnuz; E2M1; or INT4.
        block: The rows and columns that share a scale. The last blocks may be smaller.
        dtype: Of the array that it stands for.
        activations: Whether the rows that it multiplies are first rounded to its E4M3 format.
    """

    codes: Any
    scales: Any
    format: np.dtype = dataclasses.field(metadata={"static": True})
    block: tuple[int, int] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    activations: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of_shape(
        cls, shape: tuple[int, ...], format: DTypeLike, block: tuple[int, int], dtype: DTypeLike
    ) -> "Quantized":
        """With a `ShapeDtypeStruct` for each array."""
        format = jnp.dtype(format)
        types = {E2M1: ("u4", "u1"), INT4: ("u4", "u4")}.get(format, ("u1", "f4"))
        shapes = (*shape[:-1], shape[-1] // _codes_in_word(format)), scales_shape(shape, block)
        codes, scales = map(jax.ShapeDtypeStruct, shapes, types)
        return cls(codes, scales, format, block, jnp.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * _codes_in_word(self.format)

    def dequantize(self) -> Float[Array, "*groups outputs inputs"]:
        scales = self.scales
        for axis, side in zip((-2, -1), self.block, strict=True):
            scales = lax.slice_in_dim(scales.repeat(side, axis), 0, self.shape[axis], axis=axis)
        if is_fp4(self):
            values, scales = _decode_e2m1(self.codes), _decode_e8m0(scales)
        elif is_int4(self):
            scales, zeros = int4.split(scales)
            values = int4.unpack(self.codes).astype(jnp.int8) - zeros.astype(jnp.int8)
        else:
            values = decode(jnp.asarray(self.codes), self.format)
        return (values.astype(jnp.float32) * scales).astype(self.dtype)

    def cut_every(self, size: int, axis: int) -> "Quantized":
        """The same values, in blocks that do not cross a multiple of `size` on that axis."""
        axis -= len(self.shape) * (axis >= 0)
        if axis < -2 or (side := math.gcd(size, self.block[axis])) == self.block[axis]:
            return self
        if axis == -1 and is_int4(self) and side % int4.RUN:
            raise ValueError(
                f"a 4-bit weight can be split only at multiples of {int4.RUN} inputs; got {size}"
            )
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


def is_int4(matrix: Matrix) -> bool:
    return isinstance(matrix, Quantized) and matrix.format == INT4


def is_e4m3(matrix: Matrix) -> bool:
    return isinstance(matrix, Quantized) and matrix.format not in (E2M1, INT4)


def activation_format(matrix: Matrix) -> np.dtype | None:
    """What the rows that it multiplies are rounded to, if anything."""
    return matrix.format if isinstance(matrix, Quantized) and matrix.activations else None


def dequantized(matrix: Matrix) -> Array:
    return matrix.dequantize() if isinstance(matrix, Quantized) else matrix


def stacked(matrix: Matrix, count: int) -> Matrix:
    """Cuts a matrix's rows into a stack of `count` matrices."""
    if isinstance(matrix, Quantized):
        matrix = matrix.cut_every(matrix.shape[0] // count, 0)
    return jax.tree.map(lambda array: array.reshape(count, -1, array.shape[1]), matrix)


def _codes_in_word(format: np.dtype) -> int:
    return 8 if format in (E2M1, INT4) else 1


def _decode_e2m1(words: UInt32[Array, "*rows n"]) -> Float[Array, "*rows 8*n"]:
    codes = int4.nibbles(words).astype(jnp.uint16)
    return e2m1_value((codes & 8) << 12 | (codes & 7) << 6)


def _decode_e8m0(byte: UInt8[Array, "*n"]) -> Float[Array, "*n"]:
    return lax.bitcast_convert_type(byte.astype(jnp.uint32) << 23, jnp.float32)
