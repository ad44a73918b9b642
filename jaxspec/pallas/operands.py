"""Loads and multiplies matrix operands, decoding FP8 by hand on chips that lack it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.core.e4m3 import decode
from jaxspec.core.intrinsics import iota, load


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """An array, or on a chip without its FP8 format its bytes, which load as float16."""

    data: Array
    widened_from: np.dtype | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, array: Array, widen: bool) -> "Operand":
        if widen:
            return cls(lax.bitcast_convert_type(array, jnp.uint8), array.dtype)
        return cls(array, None)

    def load(self, *index: ArrayLike, where: ArrayLike = True) -> Array:
        tile = load(self.data, *index, where=where)
        return tile if self.widened_from is None else decode(tile, self.widened_from)


def matrix_axis(size: int, smallest: int = 16) -> Int[Array, " padded"]:
    """Matrix instructions need 16 rows and columns, and 32 terms in an FP8 sum."""
    return iota(max(size, smallest))


def matmul(x: Array, y: Array, *, transpose: bool = False) -> Float[Array, "*stack rows columns"]:
    """`x @ y`, or `x @ y.mT`, in float32."""
    stack = tuple(range(x.ndim - 2))
    axes = ((x.ndim - 1,), (len(stack) + transpose,)), (stack, stack)
    return lax.dot_general(x, y, axes, lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
