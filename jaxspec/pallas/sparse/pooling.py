"""The pooling of DeepSeek-V4's compressor, in one launch where XLA takes three to five."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.core.intrinsics import Ref, iota, load, store
from jaxspec.pallas.lowering import Backend, launch

_TILE = 2048


def pool_runs(
    ring: Float[Array, "R 2 channels"],
    fresh: tuple[Float[Array, "T channels"], Float[Array, "T channels"]],
    bias: Float[Array, "ratio channels"],
    start: Int[Array, ""],
    *,
    width: int,
    backend: Backend,
) -> Float[Array, "n width"]:
    """`ratio` must be a power of two."""
    ratio, span = len(bias), bias.size // width
    per_program = min(_TILE // span, pl.next_power_of_2(width))

    def _pool_run(ring: Ref, fresh: tuple[Ref, Ref], bias: Ref, starts: Ref, out: Ref) -> None:
        start, entry, offsets = load(starts, 0), pl.program_id(0), iota(span)[:, None]
        channels = pl.program_id(1) * per_program + iota(per_program)
        positions = ratio * (start // ratio + entry + 1) - span + offsets
        columns, exists = offsets // ratio * width + channels, positions >= 0
        slots = jnp.where(exists & (positions < start), positions % ring.shape[0], -1)
        values, gates = (
            load(ring, slots, kind, columns) + load(own, positions - start, columns)
            for kind, own in enumerate(fresh)
        )
        gates += load(bias, offsets % ratio, columns, where=positions >= start)
        gates = jnp.where(exists, gates, -jnp.inf)
        weights = jnp.exp(gates - jnp.max(gates, 0, keepdims=True))
        store(out, entry, channels, value=jnp.sum(weights * values, 0) / jnp.sum(weights, 0))

    out = jax.ShapeDtypeStruct((pl.cdiv(len(fresh[0]), ratio), width), fresh[0].dtype)
    grid = out.shape[0], pl.cdiv(width, per_program)
    return launch(_pool_run, ring, fresh, bias, start[None], out=out, grid=grid, backend=backend)
