"""DeepSeek-V4's compressor, which pools each run of tokens into one entry."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.models.layers import Linear, apply_all, apply_norm, norm
from jaxspec.ops.norm import Turns
from jaxspec.ops.sparse.pooling import pool_runs, ring_rows

# Runs of this length are pooled with the run before them, and have an indexer.
SHORT_RUN = 4


class Compressor(nnx.Module):
    """Softmax-gated pooling. A ring buffer, indexed by position, keeps recent values and gates."""

    def __init__(
        self,
        hidden_size: int,
        width: int,
        ratio: int,
        epsilon: float,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.ratio, self.span = ratio, ratio * (runs := 2 if ratio == SHORT_RUN else 1)
        self.width = width
        self.kv_proj = Linear(hidden_size, runs * width, False, dtype, rngs)
        self.gate_proj = Linear(hidden_size, runs * width, False, dtype, rngs)
        self.position_bias = nnx.Param(jnp.zeros((ratio, runs * width), jnp.float32))
        self.kv_norm = norm(width, epsilon, dtype, rngs)

    def init_ring(self, max_rollback: int) -> Float[Array, "R 2 channels"]:
        return jnp.zeros(
            (self.span - 1 + max_rollback, 2, self.position_bias.shape[1]), jnp.float32
        )

    def max_rollback(self, ring: Float[Array, "R 2 channels"]) -> int:
        return len(ring) - (self.span - 1)

    def __call__(
        self,
        ring: Float[Array, "R 2 channels"],
        x: Float[Array, "T hidden"],
        start: Int[Array, ""],
        end: Int[Array, ""],
        turns: Callable[[Int[Array, " n"]], Turns] | None = None,
    ) -> tuple[Float[Array, "n width"], Int[Array, " n"], Float[Array, "R 2 channels"]]:
        """Reads the tokens from `start` to `end`, which may fall short of all of `x`.

        With `turns`, which takes positions, an entry is rotated as its run's first token is.

        Returns:
            Entries; their numbers, -1 for those that these tokens do not complete; the new ring.
        """
        values, gates = apply_all(x, self.kv_proj, self.gate_proj)
        tokens = (values, gates), self.position_bias[...], start
        entries = pool_runs(ring, *tokens, self.width)
        # Unless XLA is told that the ring is read before it is written, it copies it twice.
        entries, ring = lax.optimization_barrier((entries, ring))
        numbers = start // self.ratio + jnp.arange(len(entries))
        angles = None if turns is None else turns(self.ratio * numbers)
        entries = apply_norm(self.kv_norm, entries, angles)

        positions = start + jnp.arange(len(x))
        kept = (positions < end) & (positions >= end - len(ring))
        slots = jnp.where(kept, positions % len(ring), len(ring))
        ring = ring.at[slots].set(ring_rows(*tokens), mode="drop")
        return entries, jnp.where(numbers < end // self.ratio, numbers, -1), ring
