"""DeepSeek-V4's ratio-4 compressor, which pools each four tokens with the four before them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.models.layers import linear

RATIO = 4
_LOOK_BACK = 2 * RATIO - 1


class Compressor(nnx.Module):
    """Keeps recent tokens' values and gates in a ring, addressed by position."""

    def __init__(self, hidden_size: int, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.kv_proj = linear(hidden_size, 2 * width, False, dtype, rngs)
        self.gate_proj = linear(hidden_size, 2 * width, False, dtype, rngs)
        self.position_bias = nnx.Param(jnp.zeros((RATIO, 2 * width), dtype))
        self.kv_norm = nnx.RMSNorm(width, epsilon=1e-6, param_dtype=dtype, rngs=rngs)

    def init_ring(self, max_rollback: int) -> Float[Array, "R 2 2*width"]:
        return jnp.zeros((_LOOK_BACK + max_rollback, 2, self.position_bias.shape[1]), jnp.float32)

    def __call__(
        self,
        ring: Float[Array, "R 2 2*width"],
        x: Float[Array, "T hidden"],
        start: Int[Array, ""],
        end: Int[Array, ""],
    ) -> tuple[Float[Array, "n width"], Int[Array, " n"], Float[Array, "R 2 2*width"]]:
        """Reads the tokens from `start` to `end`, which may fall short of all of `x`.

        Returns:
            Entries; their numbers, -1 for those that these tokens do not complete; the new ring.
        """
        positions = start + jnp.arange(len(x))
        gates = self.gate_proj(x).astype(jnp.float32) + self.position_bias[positions % RATIO]
        fresh = jnp.stack([self.kv_proj(x).astype(jnp.float32), gates], axis=1)
        earlier = ring[(start + jnp.arange(-_LOOK_BACK, 0)) % len(ring)]

        numbers = start // RATIO + jnp.arange(-(-len(x) // RATIO))
        pooled = RATIO * numbers[:, None] + jnp.arange(-RATIO, RATIO)
        rows = jnp.concatenate([earlier, fresh]).at[pooled - start + _LOOK_BACK].get(mode="clip")
        # A token gives its first half to the next entry, and its second half to its own.
        first, second = jnp.split(rows, 2, axis=-1)
        values, gates = jnp.unstack(
            jnp.concatenate([first[:, :RATIO], second[:, RATIO:]], 1), axis=2
        )
        exists = (pooled >= 0)[..., None]
        weights = jax.nn.softmax(jnp.where(exists, gates, -jnp.inf), axis=1)
        entries = self.kv_norm(jnp.sum(weights * jnp.where(exists, values, 0), axis=1))

        kept = (positions < end) & (positions >= end - len(ring))
        ring = ring.at[jnp.where(kept, positions % len(ring), len(ring))].set(fresh, mode="drop")
        return entries, jnp.where(numbers < end // RATIO, numbers, -1), ring
