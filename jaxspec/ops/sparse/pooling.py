"""Softmax-gated pooling of each run of tokens into one entry, as in DeepSeek-V4."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxspec.dispatch import Implementation, run_differentiably, suits_fusion
from jaxspec.pallas.sparse import pooling as kernels

# Each token's values, and its gates.
Fresh = tuple[Float[Array, "T channels"], Float[Array, "T channels"]]


@functools.partial(jax.jit, static_argnames=("width", "implementation"))
def pool_runs(
    ring: Float[Array, "R 2 channels"],
    fresh: Fresh,
    bias: Float[Array, "ratio channels"],
    start: Int[Array, ""],
    width: int,
    implementation: Implementation | None = None,
) -> Float[Array, "n width"]:
    """The entries from the one that holds position `start`. An incomplete one is meaningless.

    Args:
        ring: The `ring_rows` of earlier tokens, by position.
        fresh: Of the tokens from `start`.
        bias: Of the gates, for each place in a run.
        start: The first fresh token's position.
        width: If this is half of the channels, a token gives its first half to the next entry
            and its second half to its own.
        implementation: As for other operations.
    """
    plain, arguments = functools.partial(_definition, width=width), (ring, fresh, bias, start)
    if not suits_fusion(fresh):
        return plain(*arguments)
    kernel = functools.partial(kernels.pool_runs, width=width)
    return run_differentiably(implementation, plain, kernel, *arguments)


def ring_rows(
    fresh: Fresh, bias: Float[Array, "ratio channels"], start: Int[Array, ""]
) -> Float[Array, "T 2 channels"]:
    values, gates = (each.astype(jnp.float32) for each in fresh)
    return jnp.stack([values, gates + bias[(start + jnp.arange(len(gates))) % len(bias)]], axis=1)


def _definition(ring: Array, fresh: Fresh, bias: Array, start: Array, width: int) -> Array:
    ratio, span = len(bias), bias.size // width
    earlier = ring[(start + jnp.arange(1 - span, 0)) % len(ring)]
    numbers = start // ratio + jnp.arange(-(-len(fresh[0]) // ratio))
    positions = ratio * numbers[:, None] + jnp.arange(ratio - span, ratio)[None]
    rows = jnp.concatenate([earlier, ring_rows(fresh, bias, start)])
    rows = rows.at[positions - start + len(earlier)].get(mode="clip")
    if span > ratio:
        first, second = jnp.split(rows, 2, axis=-1)
        rows = jnp.concatenate([first[:, :ratio], second[:, ratio:]], axis=1)
    (values, gates), exists = jnp.unstack(rows, axis=2), (positions >= 0)[..., None]
    weights = jax.nn.softmax(jnp.where(exists, gates, -jnp.inf), axis=1)
    return jnp.sum(weights * jnp.where(exists, values, 0), axis=1).astype(fresh[0].dtype)
