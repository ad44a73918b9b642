"""RMSNorm, alone and followed by RoPE."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from jaxspec.core.intrinsics import Ref, iota, load, store
from jaxspec.pallas.lowering import Backend, launch

_HEADS = 4


def rms_norm(
    x: Float[Array, "T D"], gain: Float[Array, " D"], *, epsilon: float, backend: Backend
) -> Float[Array, "T D"]:
    def _normalise_row(x: Ref, gain: Ref, out: Ref) -> None:
        row, channels = pl.program_id(0), iota(x.shape[1])
        values, gains = load(x, row, channels).astype(jnp.float32), load(gain, channels)
        store(out, row, channels, value=normalised(values, gains, x.shape[1], epsilon))

    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return launch(_normalise_row, x, gain, out=out, grid=(len(x),), num_warps=8, backend=backend)


def normalised(
    values: Float[Array, " padded"], gains: Float[Array, " padded"], width: int, epsilon: float
) -> Float[Array, " padded"]:
    """Of a float32 row that has zeros past its `width`."""
    factor = lax.rsqrt(jnp.sum(values * values) / width + epsilon)
    return values * factor * gains.astype(jnp.float32)


def rotated_norm(
    x: Float[Array, "T H D"],
    gain: Float[Array, " D"] | None,
    turns: tuple[Float[Array, "T pairs"], Float[Array, "T pairs"]],
    *,
    epsilon: float,
    backend: Backend,
) -> Float[Array, "T H D"]:
    """D must be even."""
    (count, num_heads, width), per_program = x.shape, min(pl.next_power_of_2(x.shape[1]), _HEADS)

    def _normalise_and_rotate(x: Ref, gain: Ref | None, turns: tuple[Ref, Ref], out: Ref) -> None:
        token, heads = pl.program_id(0), pl.program_id(1) * per_program + iota(per_program)
        places, pairs = (token, heads[:, None], iota(width)), iota(width // 2)[:, None]
        pairs -= width // 2 - turns[0].shape[1]  # negative for those that are not rotated
        cos, sin = (load(table, token, pairs) for table in turns)
        values = load(x, *places).astype(jnp.float32)
        gains = 1 if gain is None else load(gain, iota(width)).astype(jnp.float32)
        values *= lax.rsqrt(jnp.sum(values * values, 1, keepdims=True) / width + epsilon) * gains
        values = values.astype(x.dtype).astype(jnp.float32).reshape(per_program, -1, 2)
        is_first = iota(2) == 0
        a, b = (
            jnp.sum(jnp.where(own, values, 0), 2, keepdims=True) for own in (is_first, ~is_first)
        )
        turned = jnp.where(is_first, a * cos - b * sin, a * sin + b * cos)
        store(out, *places, value=jnp.where(pairs >= 0, turned, values).reshape(per_program, -1))

    out, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (count, pl.cdiv(num_heads, per_program))
    return launch(_normalise_and_rotate, x, gain, turns, out=out, grid=grid, backend=backend)
