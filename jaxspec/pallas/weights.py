"""Multiplies a tile of a weight, plain or quantised, by some rows.

Quantised codes are widened in registers and the rows are never rounded, so the product is that of
the dequantised weight.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.core.e4m3 import decode
from jaxspec.core.intrinsics import Ref, e2m1_value, iota, load, loop
from jaxspec.core.quantized import Matrix, Quantized, is_fp4
from jaxspec.pallas.operands import matmul

_SHORTEST_SUM = 16  # of a matrix instruction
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


def in_order_of(weight: Matrix, x: Float[Array, "N inputs"]) -> Float[Array, "N _"]:
    """Puts the channels in the order in which a tile of the weight is decoded."""
    if not is_fp4(weight):
        return x
    blocks = jnp.pad(x, ((0, 0), (0, -x.shape[1] % _FP4_RUN))).reshape(len(x), -1, 4, 4, 2, 4)
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(len(x), -1)


def multiply_rows(
    x: Ref,
    rows: Int[Array, " rows"],
    weights: list[Any],
    group: tuple[Array, ...],
    outputs: Int[Array, "outputs 1"],
    tiles: Tiles,
    widen: bool,
) -> list[Float[Array, "outputs rows"]]:
    """`weight[*group, outputs] @ x[rows].T` for each weight.

    `widen` decodes FP8 by hand, for a chip that lacks the format.
    """
    width, is_split = tiles.inputs, tiles.splits > 1
    run = functools.reduce(math.gcd, (_run_of(weight, width) for weight in weights))

    def add(step: Array, totals: list[Array]) -> list[Array]:
        step = step * tiles.splits + iota(tiles.splits)[:, None, None] if is_split else step
        for part in range(width // run):
            first = step * width + part * run if part else step * width
            inputs = first + iota(run)[None]
            tile = load(x, rows[:, None], inputs)
            totals = [
                total + _multiply(weight, (*group, outputs), first, inputs, tile, widen)
                for total, weight in zip(totals, weights, strict=True)
            ]
        return totals

    zeros = jnp.zeros((*[tiles.splits] * is_split, len(outputs), len(rows)), jnp.float32)
    totals = loop(0, -(-x.shape[1] // (width * tiles.splits)), add, [zeros] * len(weights))
    return [jnp.sum(total, axis=0) if is_split else total for total in totals]


def _run_of(weight: Any, width: int) -> int:
    """The inputs of one product. Within an FP8 block, the scale can wait until after it."""
    is_fp8 = isinstance(weight, Quantized) and not is_fp4(weight)
    return run if is_fp8 and (run := math.gcd(width, weight.block[1])) >= _SHORTEST_SUM else width


def _multiply(
    weight: Any, index: tuple[Array, ...], first: Array, inputs: Array, tile: Array, widen: bool
) -> Float[Array, "*splits outputs rows"]:
    # The weight is the left operand, whose rows a matrix instruction takes most of.
    def times_tile(values: Array) -> Array:
        return matmul(values.astype(tile.dtype), tile, transpose=True)

    if not isinstance(weight, Quantized):
        return times_tile(load(weight, *index, inputs))
    (height, side), width = weight.block, tile.shape[-1]
    if is_fp4(weight):
        return times_tile(_fp4_tile(weight, index, first, width))

    block_row = *index[:-1], lax.div(index[-1], jnp.int32(height))
    codes = load(weight.codes, *index, inputs)
    # By way of float32, since Hopper is slow to turn float16 into bfloat16.
    values = (decode if widen else lax.bitcast_convert_type)(codes, weight.format).astype("f4")
    if side % width == 0:
        return times_tile(values) * load(weight.scales, *block_row, lax.div(first, jnp.int32(side)))
    run = math.gcd(side, width)
    columns = lax.div(first + iota(width // run) * run, jnp.int32(side))
    scales = load(weight.scales, *block_row, columns)[..., None]
    return times_tile((values.reshape(*values.shape[:-1], -1, run) * scales).reshape(values.shape))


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
