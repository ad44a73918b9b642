"""Gated DeltaNet (Yang et al., 2025): a short convolution, then the gated delta rule."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxspec.core.delta_state import DeltaState, Positions, Tokens
from jaxspec.core.extent import Extent, Span
from jaxspec.models.layers import Linear, add_projection, apply_all, norm
from jaxspec.models.qwen.config import Qwen35Config
from jaxspec.ops.gated_delta import gated_delta

_L2_EPSILON = 1e-6


class DeltaCache(NamedTuple):
    """Its size does not depend on the text's."""

    state: DeltaState
    recent: Float[Array, "R channels"]  # the convolution's inputs, in a ring by position
    extent: Extent


class Convolution(nnx.Module):
    """Causal, and for each channel apart."""

    def __init__(self, channels: int, size: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(rngs.params.normal((channels, 1, size), dtype) / size**0.5)

    def __call__(
        self, x: Float[Array, "T channels"], ring: Float[Array, "R channels"], span: Span
    ) -> tuple[Float[Array, "T channels"], Float[Array, "R channels"]]:
        taps, positions = self.weight[:, 0].T.astype(jnp.float32), span.start + jnp.arange(len(x))
        before = span.start + jnp.arange(1 - len(taps), 0)
        inputs = jnp.concatenate([jnp.where(before[:, None] >= 0, ring[before % len(ring)], 0), x])
        mixed = jnp.sum(
            jnp.stack([inputs[i : i + len(x)] * w[None] for i, w in enumerate(taps)]), 0
        )
        is_kept = (positions < span.end) & (positions >= span.end - len(ring))
        places = jnp.where(is_kept, positions % len(ring), len(ring))
        return mixed, ring.at[places].set(x, mode="drop")


class GatedDeltaNet(nnx.Module):
    """Attributes are named as in transformers. On a mesh, every device has all of it."""

    def __init__(self, config: Qwen35Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config, hidden, heads = config, config.hidden_size, config.value_heads
        values = heads * config.value_dim
        channels = 2 * config.key_heads * config.key_dim + values
        self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a = (
            Linear(hidden, size, False, dtype, rngs) for size in (channels, values, heads, heads)
        )
        self.conv1d = Convolution(channels, config.conv_size, dtype, rngs)
        self.A_log, self.dt_bias = (nnx.Param(jnp.zeros(heads, jnp.float32)) for _ in range(2))
        self.norm = norm(config.value_dim, config.norm_epsilon, dtype, rngs)
        self.out_proj = Linear(values, hidden, False, dtype, rngs)

    def init_cache(self, capacity: int) -> DeltaCache:
        config, weight = self.config, self.conv1d.weight
        sizes = config.value_heads, config.key_dim, config.value_dim, config.max_rollback
        shape = config.conv_size - 1 + config.max_rollback, weight.shape[0]
        return DeltaCache(DeltaState.empty(*sizes), jnp.zeros(shape, weight.dtype), Extent.empty())

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        cache: DeltaCache,
        start: Array,
        num_valid: Array,
        residual: Float[Array, "T hidden"],
    ) -> tuple[Float[Array, "T hidden"], DeltaCache]:
        """Tokens give NaN if `start` leaves a gap, or goes back more than `max_rollback`."""
        config = self.config
        span, extent = cache.extent.extend(
            start, len(x), num_valid, capacity=None, max_rollback=config.max_rollback
        )
        layers = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
        inputs, gates, b, a = apply_all(x, *layers)
        mixed, recent = self.conv1d(inputs, cache.recent, span)
        # The checkpoint only ever moves on, unless another text begins.
        seen = jnp.where((span.start == 0) & (span.end > 0), 0, cache.extent.earliest)
        positions = Positions(seen, extent.earliest, span.start, span.end)
        state, y = gated_delta(cache.state, self._tokens(mixed, b, a), positions)

        y = self.norm(y).reshape(gates.shape) * jax.nn.silu(gates.astype(jnp.float32))
        y = jnp.where(span.refused[:, None], jnp.nan, y).astype(x.dtype)
        return add_projection(residual, self.out_proj, y), DeltaCache(state, recent, extent)

    def _tokens(self, mixed: Float[Array, "T channels"], b: Array, a: Array) -> Tokens:
        config, count = self.config, len(mixed)
        qk, v = jnp.split(jax.nn.silu(mixed), [2 * config.key_heads * config.key_dim], axis=1)
        qk = qk.reshape(count, 2, config.key_heads, config.key_dim)
        qk *= lax.rsqrt(jnp.sum(qk**2, axis=3, keepdims=True) + _L2_EPSILON)
        rates = jax.nn.softplus(a.astype(jnp.float32) + self.dt_bias[...][None])
        return Tokens(
            qk[:, 0] * config.key_dim**-0.5,
            qk[:, 1],
            v.reshape(count, config.value_heads, config.value_dim),
            -jnp.exp(self.A_log[...])[None] * rates,
            jax.nn.sigmoid(b.astype(jnp.float32)),
        )
