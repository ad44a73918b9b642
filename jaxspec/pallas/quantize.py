"""Quantises groups of values to FP8."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, UInt8

from jaxspec.core.e4m3 import encode, scale_groups, scale_rows
from jaxspec.core.intrinsics import Ref, iota, load, store
from jaxspec.pallas import configs
from jaxspec.pallas.lowering import Backend, launch


def quantize_groups(
    x: Float[Array, "groups width"],
    dtype: np.dtype,
    bound: float,
    power_of_two: bool,
    *,
    backend: Backend,
) -> tuple[Float[Array, "groups width"], Float[Array, " groups"]]:
    per_program = max(configs.QUANTIZE.tile // pl.next_power_of_2(x.shape[1]), 1)

    def _quantize_tile(values: Ref, out: tuple[Ref, Ref]) -> None:
        groups = pl.program_id(0) * per_program + iota(per_program)
        places = groups[:, None], iota(values.shape[1])
        tile = load(values, *places).astype(jnp.float32)
        scaled, scales = scale_groups(tile, bound, power_of_two)
        store(out[0], *places, value=encode(scaled, dtype))
        store(out[1], groups, value=scales)

    codes, scales = launch(
        _quantize_tile,
        x,
        out=(
            jax.ShapeDtypeStruct(x.shape, jnp.uint8),
            jax.ShapeDtypeStruct((len(x),), jnp.float32),
        ),
        grid=(pl.cdiv(len(x), per_program),),
        num_warps=configs.QUANTIZE.num_warps,
        backend=backend,
    )
    return lax.bitcast_convert_type(codes, dtype), scales


def quantize_rows(
    x: Float[Array, "rows width"], dtype: np.dtype, bound: float, *, widen: bool, backend: Backend
) -> tuple[UInt8[Array, "rows width"], Float[Array, "rows 1"]]:
    """A product's rows, in as few instructions as the chip allows. `widen` encodes by hand."""

    def _quantize_row(values: Ref, out: tuple[Ref, Ref]) -> None:
        row, columns = pl.program_id(0), iota(values.shape[1])
        scaled, scale = scale_rows(load(values, row, columns).astype(jnp.float32), bound)
        codes = encode(scaled, dtype) if widen else scaled.astype(dtype).view(jnp.uint8)
        store(out[0], row, columns, value=codes)
        store(out[1], row, iota(1), value=scale)

    return launch(
        _quantize_row,
        x,
        out=(
            jax.ShapeDtypeStruct(x.shape, jnp.uint8),
            jax.ShapeDtypeStruct((len(x), 1), jnp.float32),
        ),
        grid=(len(x),),
        num_warps=configs.row_warps(x.shape[1]),
        backend=backend,
    )
