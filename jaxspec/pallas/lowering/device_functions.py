"""Triton functions that emitted kernels call where Triton's own differ from JAX's."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def multiply(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@triton.jit
def bitwise_or(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x | y


@triton.jit
def bitwise_and(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x & y


@triton.jit
def argmax(x: tl.tensor, places: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The first NaN, or else the first maximum."""
    wins = (x == tl.reduce(x, axis, maximum, keep_dims=True)) | ~(x == x)
    return tl.reduce(tl.where(wins, places, x.shape[axis]), axis, minimum)


@triton.jit
def pick(x: tl.tensor, places: tl.tensor) -> tl.tensor:
    inside = (places >= 0) & (places < x.shape[0])
    found = tl.gather(x, tl.where(inside, places, tl.zeros((1,), tl.int32)), 0)
    return tl.where(inside, found, 0).to(x.dtype)


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Kahan's form, in which the rounding of `1 + x` cancels."""
    rounded = (1 + x) - 1
    return tl.where(rounded == 0, x, tl.log(1 + x) * tl.where(rounded == x, 1, x / rounded))


@triton.jit
def _mix(x: tl.tensor, y: tl.tensor, distance: tl.constexpr) -> tl.tuple:
    x += y
    return x, ((y << distance) | (y >> (32 - distance))) ^ x


@triton.jit
def threefry2x32(key0: tl.tensor, key1: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """JAX's block cipher (Salmon et al., 2011): five groups of four rounds."""
    key2 = key0 ^ key1 ^ 0x1BD11BDA
    x, y = x + key0, y + key1
    for group in tl.static_range(5):
        x, y = _mix(x, y, 17 if group % 2 else 13)
        x, y = _mix(x, y, 29 if group % 2 else 15)
        x, y = _mix(x, y, 16 if group % 2 else 26)
        x, y = _mix(x, y, 24 if group % 2 else 6)
        key0, key1, key2 = key1, key2, key0
        x, y = x + key0, y + key1 + (group + 1)
    return x, y
