"""Grouped matmul for a mixture of experts: each tile of rows takes its own expert's matrix."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.core.indexing import PADDING
from jaxspec.core.intrinsics import Ref, iota, load, store
from jaxspec.core.quantized import Matrix, activation_format, is_fp4, is_int4, is_quantized
from jaxspec.pallas.lowering import Backend, launch
from jaxspec.pallas.weights import Tiles, in_order_of, multiply_rows
from jaxspec.utils.devices import shared_memory_limit


def choose_tiles(architecture: str | None, matrices: Matrix, num_rows: int) -> Tiles:
    """Measured on an H100, with bfloat16, block-scaled FP8 and FP4."""
    if shared_memory_limit(architecture) <= 2**17:
        return Tiles(64, 128 if is_fp4(matrices) else 64, 4, 2)
    if is_fp4(matrices) or is_int4(matrices):
        return Tiles(64, 256, 4, 3)
    is_split = is_quantized(matrices) and activation_format(matrices) is None and num_rows <= 16
    return Tiles(32, 128, 4, 3, splits=4) if is_split else Tiles(64, 128, 4, 4)


def tile_for_each_row(
    groups: Int[Array, " N"], num_groups: int, size: int, backend: Backend
) -> tuple[Int[Array, "N size"], Int[Array, " N"]]:
    """Packs a few rows in one launch. A tile is spare unless its row would come first in one."""

    def _pack_tile(groups: Ref, out: tuple[Ref, Ref]) -> None:
        tile, numbers, places = pl.program_id(0), iota(groups.shape[0]), iota(size)
        owner = load(groups, tile)
        is_same = load(groups, numbers, fill=PADDING) == owner
        ranks = jnp.cumsum(is_same, dtype=jnp.int32) - 1
        rank = jnp.sum(is_same & (numbers < tile), dtype=jnp.int32)
        is_first = (rank % size == 0) & (owner >= 0) & (owner < num_groups)
        matches = is_first & is_same & (ranks == rank + places[:, None])
        store(out[0], tile, places, value=jnp.max(jnp.where(matches, numbers, PADDING), axis=1))
        store(out[1], tile, value=jnp.where(is_first, owner, PADDING))

    out = tuple(jax.ShapeDtypeStruct((len(groups), *rest), jnp.int32) for rest in ([size], []))
    return launch(_pack_tile, groups, out=out, grid=(len(groups),), backend=backend)


def multiply(
    x: Matrix,
    matrices: Matrix,
    rows: Int[Array, "tiles rows"],
    owners: Int[Array, " tiles"],
    *,
    widen: bool,
    architecture: str | None,
    backend: Backend,
) -> Float[Array, "N outputs"]:
    tiles = choose_tiles(architecture, matrices, rows.shape[1])
    return launch(
        functools.partial(_multiply_tile, tiles=tiles, widen=widen),
        in_order_of(matrices, x),
        matrices,
        rows,
        owners,
        out=jax.ShapeDtypeStruct((x.shape[0], matrices.shape[1]), x.dtype),
        grid=(len(rows), pl.cdiv(matrices.shape[1], tiles.outputs)),
        in_specs=[
            *jax.tree.map(lambda _: pl.no_block_spec, (x, matrices)),
            pl.BlockSpec((None, rows.shape[1]), lambda tile, _: (tile, 0)),
            pl.BlockSpec((None,), lambda tile, _: (tile,)),
        ],
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages if x.dtype.itemsize == 2 else 1,
        backend=backend,
    )


def _multiply_tile(
    x: Any, matrices: Any, rows: Ref, owners: Ref, out: Ref, *, tiles: Tiles, widen: bool
) -> None:
    owner = owners[...]
    outputs = (pl.program_id(1) * tiles.outputs + iota(tiles.outputs))[:, None]

    @pl.when(owner >= 0)
    def _() -> None:
        own = rows[...]
        (y,) = multiply_rows(x, own, [matrices], (owner,), outputs, tiles, widen)
        store(out, own[None], outputs, value=y)
