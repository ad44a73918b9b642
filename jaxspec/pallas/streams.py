"""A hyper-connection's gates and its block's input, in two launches where XLA takes 80."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from jaxspec.core.intrinsics import Ref, iota, load, store
from jaxspec.core.sinkhorn import sinkhorn
from jaxspec.pallas.lowering import Backend, launch
from jaxspec.pallas.norm import normalised
from jaxspec.pallas.operands import matmul, matrix_axis

_TOKENS, _CHANNELS = 16, 128


def connect(
    x: Float[Array, "T N hidden"], weights: Any, gain: Array, options: Any, backend: Backend
) -> tuple[Float[Array, "T hidden"], Float[Array, "T N"], Float[Array, "T N N"]]:
    """N must be a power of two."""
    (count, num_streams, hidden), (matrix, *rest) = x.shape, weights
    grid = pl.cdiv(count, _TOKENS), pl.cdiv(num_streams * hidden, _CHANNELS)
    float32 = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    out: Any = float32((count, grid[1], len(matrix))), float32((count, grid[1]))
    flat = x.reshape(count, -1)
    sums = launch(_project_streams, flat, matrix, out=out, grid=grid, backend=backend)
    gates = float32((count, num_streams)), float32((count, num_streams, num_streams))
    return launch(
        functools.partial(_merge_streams, options=options),
        x,
        sums,
        *rest,
        gain,
        out=(jax.ShapeDtypeStruct((count, hidden), x.dtype), *gates),
        grid=(count,),
        num_warps=8,
        backend=backend,
    )


def _project_streams(x: Ref, matrix: Ref, out: tuple[Ref, Ref]) -> None:
    """One split of the product, and of the sum of squares."""
    tokens, split = pl.program_id(0) * _TOKENS + iota(_TOKENS), pl.program_id(1)
    channels, gates = split * _CHANNELS + iota(_CHANNELS), matrix_axis(matrix.shape[0])
    values = load(x, tokens[:, None], channels).astype(jnp.float32)
    products = matmul(values, load(matrix, gates[:, None], channels), transpose=True)
    store(out[0], tokens[:, None], split, gates, value=products)
    store(out[1], tokens, split, value=jnp.sum(values * values, axis=1))


def _merge_streams(
    x: Ref, sums: tuple[Ref, Ref], scales: Ref, biases: Ref, gain: Ref, out: Ref, *, options: Any
) -> None:
    (_, count, hidden), token = x.shape, pl.program_id(0)
    splits, streams, channels = iota(sums[1].shape[1]), iota(count), iota(hidden)
    values = load(x, token, streams[:, None], channels).astype(jnp.float32)
    squares, gains = jnp.sum(load(sums[1], token, splits)), load(gain, channels)
    factor = lax.rsqrt(squares / (count * hidden) + options.norm_epsilon)

    def logits(kind: int, gates: Array) -> Array:
        gates += kind * count
        products = jnp.sum(load(sums[0], token, splits[:, None], gates), axis=0)
        return products * factor * load(scales, kind) + load(biases, gates)

    reads, writes, mixing = logits(0, streams), logits(1, streams), logits(2, iota(count**2))
    shares = jax.nn.sigmoid(reads) + options.epsilon
    merged = jnp.sum(shares[:, None] * values, axis=0).astype(x.dtype).astype(jnp.float32)
    store(out[0], token, channels, value=normalised(merged, gains, hidden, options.norm_epsilon))
    store(out[1], token, streams, value=2 * jax.nn.sigmoid(writes))
    mixture = sinkhorn(mixing.reshape(count, count), options.sinkhorn_steps, options.epsilon)
    store(out[2], token, streams[:, None], streams, value=mixture)
