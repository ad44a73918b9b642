"""Samples a token from each row of logits."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Int, UInt32

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import Backend, Ref, launch, store
from jaxspec.pallas.race import draw, load_noise
from jaxspec.pallas.rows import Rows
from jaxspec.pallas.softmax import Softmax
from jaxspec.pallas.survey import survey
from jaxspec.rules.noise import Stream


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


def _draw_tokens(key: Ref, position: Ref, source: Rows, tokens: Ref) -> None:
    row = pl.program_id(0)
    noise = load_noise(key, position).ahead(row)
    store(tokens, row, value=draw(Softmax.read(source, row), noise, Stream.SAMPLE))
