"""What kernels need and Pallas lacks: accesses that stay in bounds, indexing, and exact division.

An intrinsic is a `jax.jit` function defined in this file. The Pallas interpreter runs its body;
the lowering emits a Triton form instead.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, Shaped, UInt16, UInt32

# A kernel's view of an operand. Pallas exports no type for it.
Ref = Any


def iota(size: int) -> Int[Array, " padded"]:
    """Counts from 0 to the first power of two that holds `size`, as Triton's tiles must."""
    return lax.iota(jnp.int32, pl.next_power_of_2(size))


def loop[T](
    start: int | Int[Array, ""],
    stop: int | Int[Array, ""],
    body: Callable[[Int[Array, ""], T], T],
    state: T,
) -> T:
    """A `fori_loop` whose counter is int32 even in 64-bit mode. The bounds may be traced."""
    return lax.fori_loop(start, stop, lambda i, state: body(jnp.int32(i), state), state)


def load(
    ref: Ref, *index: ArrayLike, fill: float = 0, where: ArrayLike = True, view: Any = None
) -> Array:
    """Gathers `ref[index]`, giving `fill` where an index is out of range or `where` is false.

    There is one index for each axis, and they broadcast together. Negative indices do not wrap.
    `view` reads the bits as another type. Unlike a later bitcast, it lets a matrix operand stay
    in shared memory.
    """
    indices, mask = _address(ref, index, where)
    return masked_load(ref, mask, jnp.asarray(fill, ref.dtype if view is None else view), *indices)


def store(ref: Ref, *index: ArrayLike, value: ArrayLike, where: ArrayLike = True) -> None:
    """Scatters `value` to `ref[index]`, skipping the places that `load` would fill."""
    indices, mask = _address(ref, index, where)
    value = jnp.broadcast_to(jnp.asarray(value).astype(ref.dtype), mask.shape)
    masked_store(ref, mask, value, *indices)


def atomic_add(ref: Ref, *index: ArrayLike, value: ArrayLike, where: ArrayLike = True) -> None:
    """Like `store`, but adds. Any program may name any place, and the order is not fixed."""
    indices, mask = _address(ref, index, where)
    value = jnp.broadcast_to(jnp.asarray(value).astype(ref.dtype), mask.shape)
    masked_add(ref, mask, value, *indices)


def _address(
    ref: Ref, index: tuple[ArrayLike, ...], where: ArrayLike
) -> tuple[list[Int[Array, "..."]], Bool[Array, "..."]]:
    indices = [jnp.asarray(axis, jnp.int32) for axis in index]
    mask = jnp.asarray(where)
    for axis, size in zip(indices, ref.shape, strict=True):
        mask &= (axis >= 0) & (axis < size)
    return indices, mask


@jax.jit
def exact_divide(x: Array, y: Array) -> Array:
    """Correctly rounded float32 division; `/` may be two steps of rounding off."""
    # XLA approximates, or multiplies by a reciprocal; in float64 neither reaches float32's bits.
    with jax.enable_x64(True):
        return (x.astype(jnp.float64) / y.astype(jnp.float64)).astype(jnp.float32)


@jax.jit
def e2m1_value(bits: UInt16[Array, "*n"]) -> Float[Array, "*n"]:
    """An FP4 code's value in bfloat16, from its sign in bit 15 and the rest in bits 6 to 8."""
    # Triton takes the bits for a bfloat16 and scales it. One is subnormal, which XLA would flush.
    shifted = lax.bitcast_convert_type(bits & 0x8000 | (bits & 0x1C0) << 3, jnp.float16)
    return (shifted * 2**14).astype(jnp.bfloat16)


@jax.jit
def add_product(
    total: Float[Array, "*stack m n"], x: Float[Array, "*stack m k"], y: Float[Array, "*stack k n"]
) -> Float[Array, "*stack m n"]:
    """`total + x @ y` within the matrix instruction. For FP8, Triton would add afterwards."""
    return total + jnp.matmul(x, y, preferred_element_type=jnp.float32)


@jax.jit
def paired_fma(
    x: Float[Array, "*n"], y: Float[Array, "*n"], z: Float[Array, "*n"]
) -> Float[Array, "*n"]:
    """`x * y + z` in 16 bits, two at a time, on NVIDIA's chips from Ampere on.

    Left to pair them by itself, the assembler swaps each register's halves, and swaps them back.
    """
    return (x.astype(jnp.float32) * y.astype(jnp.float32) + z.astype(jnp.float32)).astype(x.dtype)


@jax.jit
def pick(values: Shaped[Array, " n"], places: Int[Array, "*m"]) -> Shaped[Array, "*m"]:
    """`values[places]` of a tile, for one place or a row of them; 0 where there is none."""
    return values.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def histogram(bins: UInt32[Array, "*n"], size: int) -> Int[Array, " size"]:
    """How often each bin occurs in a tile. The last of the `size` also takes all the higher."""
    # With no mask and nothing out of range, Triton's atomic additions need no branches.
    return count_bins(iota(size), jnp.minimum(bins, size - 1).astype(jnp.int32).ravel())


@jax.jit
def count_bins(places: Int[Array, " size"], bins: Int[Array, " n"]) -> Int[Array, " size"]:
    return (0 * places).at[bins].add(1)


def prefetch(ref: Ref, *index: ArrayLike) -> None:
    """Starts to bring these elements into an NVIDIA chip's L2 cache, for a later `load`."""
    indices, mask = _address(ref, index, True)
    masked_prefetch(ref, mask, *indices)


@jax.jit
def masked_prefetch(ref: Ref, mask: Array, *indices: Array) -> None:
    # An effect that changes nothing, so that the call and its arguments stay in the jaxpr.
    masked_store(ref, mask, ref[...].at[indices].get(mode="clip"), *indices)


@jax.jit
def barrier(ref: Ref) -> None:
    """Lets the program's later loads see its earlier stores, which other threads may have made."""
    ref[...] = ref[...]  # an effect, so that the call stays in the jaxpr


@jax.jit
def masked_load(ref: Ref, mask: Array, fill: Array, *indices: Array) -> Array:
    return jnp.where(mask, ref[...].at[indices].get(mode="clip").view(fill.dtype), fill)


@jax.jit
def masked_store(ref: Ref, mask: Array, value: Array, *indices: Array) -> None:
    # A leading axis of one gives masked writes, a scalar's too, somewhere to fall off.
    ref[...] = ref[...][None].at[(~mask).astype(jnp.int32), *indices].set(value, mode="drop")[0]


@jax.jit
def masked_add(ref: Ref, mask: Array, value: Array, *indices: Array) -> None:
    ref[...] = ref[...][None].at[(~mask).astype(jnp.int32), *indices].add(value, mode="drop")[0]
