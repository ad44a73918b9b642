"""Quantises latents and writes them to their pool, in one launch where XLA takes four to six."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.core.e4m3 import encode, scale_groups
from jaxspec.core.intrinsics import Ref, iota, load, store
from jaxspec.core.rows import Rows
from jaxspec.pallas.lowering import Backend, launch


def write_rows(
    pool: Rows, slots: Int[Array, " n"], x: Float[Array, "n D"], bound: float, backend: Backend
) -> Rows:
    """The pool is FP8, and is updated in place."""
    dtype = pool.codes.dtype

    def _write_row(_: Rows, slots: Ref, x: Ref, out: tuple[Ref, Ref, Ref]) -> None:
        (codes, scales, rotary), row = out, pl.program_id(0)
        width, size = codes.shape[1], codes.shape[1] // scales.shape[1]
        slot, groups, last = load(slots, row), iota(scales.shape[1]), iota(rotary.shape[1])
        channels = groups[:, None] * size + iota(size)
        values = load(x, row, channels, where=iota(size) < size).astype(jnp.float32)
        unscaled = load(x, row, width + last)
        scaled, factors = scale_groups(values, bound, power_of_two=True)
        store(codes, slot, channels, value=encode(scaled, dtype), where=iota(size) < size)
        store(scales, slot, groups, value=factors)
        store(rotary, slot, last, value=unscaled)

    tables = lax.bitcast_convert_type(pool.codes, jnp.uint8), pool.scales, pool.rotary
    codes, *rest = launch(
        _write_row,
        tables,
        slots,
        x,
        out=jax.tree.map(lambda table: jax.ShapeDtypeStruct(table.shape, table.dtype), tables),
        grid=(len(x),),
        input_output_aliases={0: 0, 1: 1, 2: 2},
        backend=backend,
    )
    return Rows(lax.bitcast_convert_type(codes, dtype), *rest)
