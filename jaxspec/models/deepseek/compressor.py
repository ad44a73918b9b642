"""DeepSeek-V4's compressor, which pools each run of tokens into one entry."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.models.layers import Linear, apply_all, norm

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
    ) -> tuple[Float[Array, "n width"], Int[Array, " n"], Float[Array, "R 2 channels"]]:
        """Reads the tokens from `start` to `end`, which may fall short of all of `x`.

        Returns:
            Entries; their numbers, -1 for those that these tokens do not complete; the new ring.
        """
        ratio, look_back, positions = self.ratio, self.span - 1, start + jnp.arange(len(x))
        values, gates = (y.astype(jnp.float32) for y in apply_all(x, self.kv_proj, self.gate_proj))
        fresh = jnp.stack([values, gates + self.position_bias[positions % ratio]], axis=1)
        earlier = ring[(start + jnp.arange(-look_back, 0)) % len(ring)]

        numbers = start // ratio + jnp.arange(-(-len(x) // ratio))
        pooled = ratio * numbers[:, None] + jnp.arange(ratio - self.span, ratio)[None]
        rows = jnp.concatenate([earlier, fresh]).at[pooled - start + look_back].get(mode="clip")
        if self.span > ratio:
            # A token gives its first half to the next entry, and its second half to its own.
            first, second = jnp.split(rows, 2, axis=-1)
            rows = jnp.concatenate([first[:, :ratio], second[:, ratio:]], axis=1)
        values, gates = jnp.unstack(rows, axis=2)
        exists = (pooled >= 0)[..., None]
        weights = jax.nn.softmax(jnp.where(exists, gates, -jnp.inf), axis=1)
        entries = self.kv_norm(jnp.sum(weights * jnp.where(exists, values, 0), axis=1))

        kept = (positions < end) & (positions >= end - len(ring))
        ring = ring.at[jnp.where(kept, positions % len(ring), len(ring))].set(fresh, mode="drop")
        return entries.astype(x.dtype), jnp.where(numbers < end // ratio, numbers, -1), ring
