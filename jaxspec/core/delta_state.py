"""The state of a gated delta rule, kept so that its latest tokens can be taken back."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int


class DeltaState(NamedTuple):
    """A checkpoint of each head's matrix, and a ring, by position, of the changes since then.

    A token changes a matrix S to exp(log_decay) S + outer(key, update). All are float32.
    """

    checkpoint: Float[Array, "H K V"]
    keys: Float[Array, "R H K"]
    updates: Float[Array, "R H V"]
    log_decays: Float[Array, "R H"]

    @classmethod
    def empty(cls, heads: int, key_dim: int, value_dim: int, max_rollback: int) -> "DeltaState":
        ring = max(max_rollback, 1), heads
        shapes = (heads, key_dim, value_dim), (*ring, key_dim), (*ring, value_dim), ring
        return cls(*(jnp.zeros(shape, jnp.float32) for shape in shapes))


class Tokens(NamedTuple):
    """Each key head serves consecutive value heads. All are float32."""

    q: Float[Array, "T key_heads K"]
    k: Float[Array, "T key_heads K"]
    v: Float[Array, "T H V"]
    log_decays: Float[Array, "T H"]
    betas: Float[Array, "T H"]


class Positions(NamedTuple):
    """Where a call stands in the text. The ring must hold the tokens from `checkpoint` to `start`.

    Attributes:
        checkpoint: How many tokens the checkpoint has seen. At 0 it counts as zeros.
        new_checkpoint: The same after the call, which is within the ring's size of `end`.
        start: The first token's position.
        end: Tokens from here on are padding. If it is `start`, nothing changes.
    """

    checkpoint: Int[Array, ""]
    new_checkpoint: Int[Array, ""]
    start: Int[Array, ""]
    end: Int[Array, ""]
