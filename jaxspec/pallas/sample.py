"""Draws a token from each surveyed row, reading one block of its logits."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Int, UInt32

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import Backend, Ref, iota, launch, load, store
from jaxspec.pallas.softmax import Softmax
from jaxspec.pallas.survey import Rows, block_ids, survey
from jaxspec.rules.chain import PADDING
from jaxspec.rules.noise import BLOCK, Noise, Stream, race


def sample_rows(
    key: UInt32[Array, "2"],
    position: Int[Array, ""],
    source: Rows,
    *,
    filtered: bool,
    backend: Backend,
) -> Int[Array, " rows"]:
    """Samples row `i` with the noise of `position + i`."""
    (source,) = survey([source], filtered=filtered, backend=backend)
    num_rows = len(source.logits)
    return launch(
        _draw_tokens,
        key,
        position,
        source,
        out=jax.ShapeDtypeStruct((num_rows,), jnp.int32),
        grid=(num_rows,),
        num_warps=sizes.DRAW_WARPS,
        backend=backend,
    )


def load_noise(key: Ref, position: Ref) -> Noise:
    return Noise(load(key, 0), load(key, 1), load(position))


def _draw_tokens(key: Ref, position: Ref, source: Rows, tokens: Ref) -> None:
    row = pl.program_id(0)
    noise = load_noise(key, position).ahead(row)
    blocks = iota(source.num_blocks)
    block_clocks = noise.block_clocks(Stream.SAMPLE, blocks)
    token_clocks = noise.token_clocks(Stream.SAMPLE, iota(BLOCK))
    softmax = Softmax.read(source, row)
    block = race(softmax.block_probs(blocks), block_clocks)
    token = block * BLOCK + race(softmax.probs(block_ids(block)), token_clocks)
    store(tokens, row, value=jnp.where(softmax.usable, token, PADDING))
