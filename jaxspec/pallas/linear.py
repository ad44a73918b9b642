"""Multiplies rows by weights: a few as fast as memory gives them, and many in FP8."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from jaxspec.core.intrinsics import Ref, iota, load, store
from jaxspec.core.quantized import Matrix, activation_format, is_e4m3, is_fp4, is_int4, is_quantized
from jaxspec.pallas.lowering import Backend, launch
from jaxspec.pallas.operands import matrix_axis
from jaxspec.pallas.weights import Tiles, has_row_scales, multiply_rows
from jaxspec.utils.devices import is_before_ampere, shared_memory_limit

# So many rows meet every weight before the next start, which keeps them in the L2 cache.
_BAND = 2048
_CORES = 128  # about as many as the large chips have


def most_rows(architecture: str | None, weights: Sequence[Matrix], gated: bool) -> float:
    """With more, XLA's product is faster, even though it first widens a quantised weight."""
    if any(map(is_fp4, weights)):  # which checkpoints have only for experts
        return 0
    if activation_format(weights[0]) is not None and not is_before_ampere(architecture):
        return math.inf
    if any(map(is_quantized, weights)):
        return 256
    # cuBLAS is faster for one weight, but takes a launch for each.
    return 32 if len(weights) == 1 else 128 if gated else 256


def choose_tiles(
    architecture: str | None, num_rows: int, groups: list[list[Matrix]], gated: bool
) -> Tiles:
    """For an H100. A short weight needs short tiles, to give every core one.

    Widening codes takes more warps than a weight has rows for, so those split the inputs too.
    """
    weights = [weight for group in groups for weight in group]
    num_outputs, memory = sum(g[0].shape[0] for g in groups), shared_memory_limit(architecture)
    has_int4, has_fp8_rows = all(map(is_int4, weights)), activation_format(weights[0]) is not None
    is_alike = has_int4 or all(map(is_e4m3, weights))
    if is_alike and num_rows > 256 and architecture != "sm_90":
        return Tiles(64 if gated else 128, 64, 4, 2 if memory < 2**17 else 3, rows=128)
    if memory < 2**17:
        return Tiles(32, 128, 2, 2)
    if architecture == "sm_90":
        if is_alike and num_rows > 32 and (has_int4 or has_fp8_rows):
            return _large_tiles(num_rows, num_outputs, weights, gated)
        if has_fp8_rows:
            return Tiles(64, 256, 4, 3 if gated else 5)
        if has_int4 and num_rows == 1:
            return Tiles(16, 256, 4, 4, splits=4, fewest_rows=1)
    if has_int4 and num_rows <= 8:
        return Tiles(16, 128, 4, 5, splits=4, fewest_rows=8)
    if num_rows <= 32 and all(map(is_quantized, weights)):
        return Tiles(32, 128, 4, 3, splits=4)
    if num_rows > 64 and not any(map(is_quantized, weights)):
        wide = Tiles(64, 128, 4, 4) if num_rows <= 128 else Tiles(128, 64, 8, 6)
        return (Tiles(64, 64, 4, 3) if gated else wide)._replace(rows=128)
    if gated or num_rows > 32:
        return Tiles(64, 128, 4, 3)
    return Tiles(16, 256, 2, 5) if num_outputs <= 4096 else Tiles(64, 128, 4, 5)


def _large_tiles(num_rows: int, num_outputs: int, weights: list[Matrix], gated: bool) -> Tiles:
    """The largest whose sums fit in Hopper's registers, and of which every core gets one."""
    has_fp8_rows = activation_format(weights[0]) is not None
    if has_fp8_rows and not gated and num_rows <= 256 and num_outputs <= 4096:
        return Tiles(64, 256, 4, 4, rows=128 if num_rows > 128 else 64)
    # Products in FP8 that are scaled block by block need an accumulator more.
    num_sums = (1 + gated) * (1 + (has_fp8_rows and not all(map(has_row_scales, weights))))
    for outputs, rows in (128, 256), (128, 128), (128, 64), (64, 64):
        fits = num_sums * rows <= 256 and rows < 2 * num_rows
        if fits and pl.cdiv(num_outputs, outputs) * pl.cdiv(num_rows, rows) >= _CORES:
            break
    inputs = 128 if has_fp8_rows or num_sums * rows < 256 else 64
    return Tiles(outputs, inputs, outputs // 16, 4, rows=rows)


def multiply(
    x: Matrix,
    weights: Sequence[Matrix],
    residual: Float[Array, "rows outputs"] | None,
    *,
    gated: bool,
    widen: bool,
    architecture: str | None,
    backend: Backend,
) -> list[Float[Array, "rows _"]]:
    """`x` is `Quantized` if the weights take FP8 activations."""
    groups = [list(weights)] if gated else [[weight] for weight in weights]
    num_rows, sizes = x.shape[0], [group[0].shape[0] for group in groups]
    tiles = choose_tiles(architecture, num_rows, groups, gated)
    num_blocks = sum(pl.cdiv(size, tiles.outputs) for size in sizes)
    num_bands = pl.cdiv(num_rows, _BAND)
    band = pl.cdiv(num_rows, num_bands * tiles.rows)
    return launch(
        functools.partial(_stream_weights, tiles=tiles, band=band, widen=widen),
        x,
        groups,
        residual,
        out=[jax.ShapeDtypeStruct((num_rows, size), x.dtype) for size in sizes],
        grid=(num_bands, num_blocks, band),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        backend=backend,
    )


def _stream_weights(
    x: Any,
    groups: list[list[Any]],
    residual: Ref | None,
    out: list[Ref],
    *,
    tiles: Tiles,
    band: int,
    widen: bool,
) -> None:
    """Each result has a group: its weight, or a gate's and an up projection's."""
    block, rows = pl.program_id(1), matrix_axis(min(x.shape[0], tiles.rows), tiles.fewest_rows)
    if x.shape[0] > tiles.rows:
        first = (pl.program_id(0) * band + pl.program_id(2)) * tiles.rows
        rows += first
        if x.shape[0] > _BAND:  # the last band may have tiles to spare
            block = jnp.where(first < x.shape[0], block, -1)

    def multiply_block(weights: list[Any], result: Ref, block: Array) -> None:
        outputs = (block * tiles.outputs + iota(tiles.outputs))[:, None]
        y, *up = multiply_rows(x, rows, weights, (), outputs, tiles, widen)
        if up:
            y = y / (1 + jnp.exp(-y)) * up[0]
        if residual is not None:
            y += load(residual, rows[None], outputs).astype(jnp.float32)
        store(result, rows[None], outputs, value=y)

    for weights, result in zip(groups, out, strict=True):
        count = pl.cdiv(result.shape[1], tiles.outputs)
        own = functools.partial(multiply_block, weights, result, block)
        pl.when((block >= 0) & (block < count))(own)
        block -= count
