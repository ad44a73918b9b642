"""Loads a tile of a pool's rows for attention, and dequantises it."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.core.intrinsics import iota, load, prefetch
from jaxspec.core.rows import Rows
from jaxspec.pallas.operands import matrix_axis

_CACHE_LINE = 128
_VECTOR = 8  # 16-bit values in one store


def prefetch_rows(pool: Rows, rows: Int[Array, " n"]) -> None:
    for array in jax.tree.leaves(pool):
        step = _CACHE_LINE // array.dtype.itemsize
        prefetch(array, rows[:, None], iota(pl.cdiv(array.shape[1], step)) * step)


def load_channels(pool: Rows, rows: Int[Array, " n"], start: int, end: int) -> Array:
    """Channels `start` to `end` of the rows, padded with zeros."""
    channels, num_codes = start + matrix_axis(end - start), pool.codes.data.shape[1]
    if start >= num_codes:
        return load(pool.rotary, rows[:, None], channels - num_codes, where=channels < end)
    tile = pool.codes.load(rows[:, None], channels, where=channels < end)
    if pool.scales is None:
        return tile
    group_size = num_codes // pool.scales.shape[1]
    # A scale is loaded once for each run of channels that is sure to share it.
    run = len(channels) if pool.scales.shape[1] == 1 else math.gcd(group_size, start, len(channels))
    firsts = start + iota(len(channels) // run) * run
    groups = lax.div(firsts, jnp.int32(group_size))
    if run == group_size:  # Triton sees that these are adjacent, and so avoids bank conflicts
        groups = start // run + iota(len(firsts))
    scales = load(pool.scales, rows[:, None], groups).astype(jnp.float32)
    scaled = tile.astype(jnp.float32).reshape(len(rows), -1, run) * scales[:, :, None]
    if end <= num_codes:
        return scaled.reshape(tile.shape)
    if end - num_codes == run:  # as in V4, the rotary channels are the last run
        rotary = load(pool.rotary, rows[:, None, None], iota(run)).astype(jnp.float32)
        return jnp.where((firsts == num_codes)[:, None], rotary, scaled).reshape(tile.shape)
    return scaled.reshape(tile.shape) + load(pool.rotary, rows[:, None], channels - num_codes)


def deinterleave(tile: Float[Array, "n width"]) -> Float[Array, "n width"]:
    """Puts the even vectors of each row before the odd ones, which moves nothing between threads.

    A thread widens 16 FP8 codes to two vectors. Side by side, they would conflict with other
    threads' in the banks of shared memory.
    """
    return tile.reshape(len(tile), -1, 2, _VECTOR).swapaxes(1, 2).reshape(tile.shape)


def interleave(tile: Float[Array, "n width"]) -> Float[Array, "n width"]:
    return tile.reshape(len(tile), 2, -1, _VECTOR).swapaxes(1, 2).reshape(tile.shape)


def deinterleaved_channels(width: int) -> Int[Array, " width"]:
    """The order of `deinterleave`, in a form whose vectors Triton can see."""
    places = iota(width)
    vector, half = lax.div(places, jnp.int32(_VECTOR)), lax.div(places, jnp.int32(width // 2))
    return places + (vector * _VECTOR - half * (width - _VECTOR))
