"""Multiplies a tile of a weight, plain or quantised, by some rows.

Quantised codes are widened in registers, so the product is that of the dequantised weight. If the
rows come in FP8 too, the matrix instructions take both as they are.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.core import int4
from jaxspec.core.e4m3 import decode
from jaxspec.core.intrinsics import add_product, e2m1_value, iota, load, loop, paired_fma
from jaxspec.core.quantized import Matrix, Quantized, is_e4m3, is_fp4, is_int4, is_quantized
from jaxspec.pallas.operands import matmul
from jaxspec.utils.devices import has_paired_fma

_SHORTEST_SUM = 16  # of a matrix instruction, and twice that in FP8
# Four threads share a row of a matrix instruction, so they take four of MXFP4's blocks at once.
_FP4_RUN = 128


class Tiles(NamedTuple):
    """A program reads `outputs` rows of a weight, `inputs` columns at a time.

    With `splits`, that many such tiles lie side by side, each with its own warp: split-K.
    """

    outputs: int
    inputs: int
    num_warps: int
    num_stages: int
    splits: int = 1
    rows: int = 64  # the most that it multiplies them by
    fewest_rows: int = 16  # fewer are padded


def in_order_of(weight: Matrix, x: Any) -> Any:
    """Puts the channels in the order in which a tile of the weight is decoded."""
    if not is_fp4(weight):
        return x
    blocks = jnp.pad(x, ((0, 0), (0, -x.shape[1] % _FP4_RUN))).reshape(len(x), -1, 4, 4, 2, 4)
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(len(x), -1)


def multiply_rows(
    x: Any,
    rows: Int[Array, " rows"],
    weights: list[Any],
    group: tuple[Array, ...],
    outputs: Int[Array, "outputs 1"],
    tiles: Tiles,
    widen: bool,
) -> list[Float[Array, "outputs rows"]]:
    """`weight[*group, outputs] @ x[rows].T` for each weight.

    `x` is a ref, or a `Quantized` of refs with a scale for each row. `widen` decodes FP8 by hand,
    for a chip that lacks the format.
    """
    width, is_split, index = tiles.inputs, tiles.splits > 1, (*group, outputs)
    run = functools.reduce(math.gcd, (_run_of(weight, width) for weight in weights))

    def add(step: Array, totals: list[Array]) -> list[Array]:
        step = step * tiles.splits + iota(tiles.splits)[:, None, None] if is_split else step
        for part in range(width // run):
            first = step * width + part * run if part else step * width
            inputs = first + iota(run)[None]
            tile = _load(x, (rows[:, None], inputs), widen)
            totals = [
                _add(total, weight, index, first, inputs, tile, widen)
                for total, weight in zip(totals, weights, strict=True)
            ]
        return totals

    def finish(total: Array, weight: Any) -> Array:
        total = jnp.sum(total, axis=0) if is_split else total
        if has_row_scales(weight):
            total *= _scales(weight, index, 0)
        return total * load(x.scales, rows[None], 0) if is_quantized(x) else total

    zeros = jnp.zeros((*[tiles.splits] * is_split, len(outputs), len(rows)), jnp.float32)
    totals = loop(0, -(-x.shape[1] // (width * tiles.splits)), add, [zeros] * len(weights))
    return list(map(finish, totals, weights))


def has_row_scales(weight: Any) -> bool:
    """Whether it is FP8 with one scale for a whole row, which can wait until after the loop."""
    return is_e4m3(weight) and weight.block[1] >= weight.shape[-1]


def _run_of(weight: Any, width: int) -> int:
    """The inputs of one product. Within an FP8 block, the scale can wait until after it."""
    if not is_e4m3(weight) or has_row_scales(weight):
        return width
    run = math.gcd(width, weight.block[1])
    return run if run >= _SHORTEST_SUM * (1 + weight.activations) else width


def _load(matrix: Any, index: tuple[Array, ...], widen: bool) -> Array:
    """A plain matrix's values, or an FP8 one's without their scales."""
    if not is_quantized(matrix):
        return load(matrix, *index)
    if widen:
        return decode(load(matrix.codes, *index), matrix.format)
    return load(matrix.codes, *index, view=matrix.format)


def _scales(weight: Quantized, index: tuple[Array, ...], columns: ArrayLike) -> Array:
    block_rows = lax.div(index[-1], jnp.int32(weight.block[0]))
    return load(weight.scales, *index[:-1], block_rows, columns)


def _add(
    total: Float[Array, "*splits outputs rows"],
    weight: Any,
    index: tuple[Array, ...],
    first: Array,
    inputs: Array,
    tile: Array,
    widen: bool,
) -> Float[Array, "*splits outputs rows"]:
    # The weight is the left operand, whose rows a matrix instruction takes most of.
    def times_tile(values: Array) -> Array:
        return matmul(values.astype(tile.dtype), tile, transpose=True)

    width = tile.shape[-1]
    if is_fp4(weight):
        return total + times_tile(_fp4_tile(weight, index, first, width))
    if is_int4(weight):
        return total + times_tile(_int4_tile(weight, index, first, width, tile.dtype))
    values = _load(weight, (*index, inputs), widen)
    if not is_quantized(weight):
        return total + times_tile(values)

    if has_row_scales(weight) and weight.activations:
        return add_product(total, values, tile.mT)
    # By way of float32, since Hopper is slow to turn float16 into bfloat16.
    wide, side = values.astype("f4"), weight.block[1]
    if has_row_scales(weight):
        return total + times_tile(wide)
    if side % width == 0:
        scales = _scales(weight, index, lax.div(first, jnp.int32(side)))
        return total + times_tile(values if weight.activations else wide) * scales
    scales = _scales(weight, index, _blocks_from(first, width, side))[..., None]
    wide = (wide.reshape(*scales.shape[:-1], -1) * scales).reshape(wide.shape)
    return total + matmul(wide.astype(weight.dtype), tile.astype(weight.dtype), transpose=True)


def _blocks_from(first: Array, width: int, side: int) -> Int[Array, "*splits runs"]:
    """Cuts a tile into equal runs that cross no block's edge, and gives each one's block."""
    run = math.gcd(side, width // 2)  # with one run, Triton decodes by way of shared memory
    if run == side:  # Triton sees that these are consecutive, and loads them together
        return (first >> side.bit_length() - 1) + iota(width // side)
    return lax.div(first + iota(width // run) * run, jnp.int32(side))


def _int4_tile(
    weight: Quantized, index: tuple[Array, ...], first: Array, width: int, dtype: np.dtype
) -> Float[Array, "*splits outputs width"]:
    """Decodes two codes at a time, as in Marlin (Frantar et al., 2024).

    A code in the last bits of a float whose last bit is worth 1 needs no conversion.
    """
    words = load(weight.codes, *index, (first >> 3) + iota(width // 8))
    blocks = load(weight.scales, *index, _blocks_from(first, width, weight.block[1]))
    half = dtype if dtype.itemsize == 2 else jnp.dtype(jnp.float16)
    magic = int(np.array(2 ** jnp.finfo(half).nmant, half).view(np.uint16))
    # The axes are [*splits, output, block, run, pair, word, half].
    scales, zeros = int4.split(blocks.reshape(*blocks.shape, 1, 1, 1, 1))
    pairs = words.reshape(*blocks.shape, -1, 1, 4) >> 4 * iota(4).astype(jnp.uint32)[:, None]
    pairs = pairs & 0x000F000F | magic * 0x10001
    halves = (pairs[..., None] >> 16 * iota(2).astype(jnp.uint32)).astype(jnp.uint16)
    codes, minus_zeros = halves.view(half), (zeros | magic | 0x8000).astype(jnp.uint16).view(half)
    if has_paired_fma() and dtype == half:
        one, nothing = jnp.ones_like(codes), jnp.full_like(codes, -0.0)
        values = paired_fma(paired_fma(codes, one, minus_zeros), scales.astype(half), nothing)
    else:
        values = (codes + minus_zeros).astype(dtype) * scales.astype(dtype)
    return values.reshape(*words.shape[:-1], width)


def _fp4_tile(
    weight: Quantized, index: tuple[Array, ...], first: Array, width: int
) -> Float[Array, "outputs width"]:
    """Decodes two codes at a time, and in an order that leaves each block with one thread."""
    words = load(weight.codes, *index, (first >> 3) + iota(width // 8))
    exponents = load(weight.scales, *index, (first >> 5) + iota(width // 32)).astype(jnp.uint16)
    scales = lax.bitcast_convert_type(exponents << 7, jnp.bfloat16)
    # The axes are [output, run, block, word, pair, half]. A pair is codes i and i + 4 of a word.
    blocks = len(words), width // _FP4_RUN, 4
    byte, nibble = (4 * iota(4).astype(jnp.uint32) & bit for bit in (8, 4))
    pairs = words.reshape(*blocks, 4, 1) >> byte & 0x000F000F << nibble
    # The product makes two copies of each code: one for its sign, and one for the rest.
    pairs = pairs * (0x1040 >> nibble) & jnp.uint32(0x81C081C0)
    halves = (pairs[..., None] >> 16 * iota(2).astype(jnp.uint32)).astype(jnp.uint16)
    values = e2m1_value(halves) * scales.reshape(*blocks, 1, 1, 1)
    return values.transpose(0, 1, 3, 4, 2, 5).reshape(len(words), width)
