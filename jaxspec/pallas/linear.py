"""Multiplies a decoding step's few rows by weights, as fast as memory gives them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from jaxspec.core.intrinsics import Ref, iota, load, store
from jaxspec.core.quantized import Matrix, is_fp4, is_quantized
from jaxspec.pallas.lowering import Backend, launch
from jaxspec.pallas.operands import matrix_axis
from jaxspec.pallas.weights import Tiles, multiply_rows
from jaxspec.utils.devices import shared_memory_limit


def most_rows(weights: Sequence[Matrix], gated: bool) -> int:
    """With more, XLA's product is used. It must first write out a quantised weight's values."""
    if any(map(is_fp4, weights)):  # which checkpoints have only for experts
        return 0
    if any(map(is_quantized, weights)):
        return 256
    # cuBLAS is faster for one weight, but takes a launch for each.
    return 32 if len(weights) == 1 else 128 if gated else 256


def choose_tiles(
    architecture: str | None, num_rows: int, groups: list[list[Matrix]], gated: bool
) -> Tiles:
    """Measured on an H100. A short weight needs short tiles, to give every core one.

    Widening codes takes more warps than a weight has rows for, so those split the inputs too.
    """
    if shared_memory_limit(architecture) < 2**17:
        return Tiles(32, 128, 2, 2)
    if num_rows <= 32 and all(is_quantized(weight) for group in groups for weight in group):
        return Tiles(32, 128, 4, 3, splits=4)
    if num_rows > 64 and not any(is_quantized(weight) for group in groups for weight in group):
        wide = Tiles(64, 128, 4, 4) if num_rows <= 128 else Tiles(128, 64, 8, 6)
        return (Tiles(64, 64, 4, 3) if gated else wide)._replace(rows=128)
    if gated or num_rows > 32:
        return Tiles(64, 128, 4, 3)
    num_outputs = sum(group[0].shape[0] for group in groups)
    return Tiles(16, 256, 2, 5) if num_outputs <= 4096 else Tiles(64, 128, 4, 5)


def multiply(
    x: Float[Array, "rows inputs"],
    weights: Sequence[Matrix],
    residual: Float[Array, "rows outputs"] | None,
    *,
    gated: bool,
    widen: bool,
    architecture: str | None,
    backend: Backend,
) -> list[Float[Array, "rows _"]]:
    groups = [list(weights)] if gated else [[weight] for weight in weights]
    sizes = [group[0].shape[0] for group in groups]
    tiles = choose_tiles(architecture, len(x), groups, gated)
    grid = (sum(pl.cdiv(size, tiles.outputs) for size in sizes),)
    return launch(
        functools.partial(_stream_weights, tiles=tiles, widen=widen),
        x,
        groups,
        residual,
        out=[jax.ShapeDtypeStruct((len(x), size), x.dtype) for size in sizes],
        grid=grid if len(x) <= tiles.rows else (*grid, pl.cdiv(len(x), tiles.rows)),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        backend=backend,
    )


def _stream_weights(
    x: Ref,
    groups: list[list[Any]],
    residual: Ref | None,
    out: list[Ref],
    *,
    tiles: Tiles,
    widen: bool,
) -> None:
    """Each result has a group: its weight, or a gate's and an up projection's."""
    block, rows = pl.program_id(0), matrix_axis(min(x.shape[0], tiles.rows))
    if x.shape[0] > tiles.rows:
        rows += pl.program_id(1) * tiles.rows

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
