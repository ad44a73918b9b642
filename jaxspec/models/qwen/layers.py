"""Qwen3.5's decoder layers. Attributes are named as in transformers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxspec.models.experts import Experts
from jaxspec.models.layers import MLP, Linear, add_projection, apply, apply_all, unit_rms
from jaxspec.models.llama.layers import Attention, Layout, feed_forward
from jaxspec.models.qwen.config import Qwen35Config
from jaxspec.models.qwen.delta_net import GatedDeltaNet
from jaxspec.ops.attention.kv_cache import KVCache


class Norm(nnx.Module):
    """RMSNorm whose gain is 1 + its weight."""

    def __init__(self, size: int, epsilon: float, dtype: DTypeLike) -> None:
        self.epsilon, self.weight = epsilon, nnx.Param(jnp.zeros(size, dtype))

    def __call__(self, x: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        gain = lax.broadcast_to_rank(1 + self.weight[...].astype(jnp.float32), x.ndim)
        return (unit_rms(x, self.epsilon) * gain).astype(x.dtype)


class GatedAttention(Attention):
    """Each head's query comes with a gate for its output, and RoPE turns its first channels."""

    config: Qwen35Config
    q_norm: Any
    k_norm: Any

    def __init__(self, config: Qwen35Config, number: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, number, config.hidden_size, dtype, rngs)
        width = 2 * config.num_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, width, config.qkv_bias, dtype, rngs)
        self.q_norm, self.k_norm = (
            Norm(config.head_dim, config.norm_epsilon, dtype) for _ in range(2)
        )

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        cache: KVCache,
        layout: Layout,
        residual: Float[Array, "T hidden"],
    ) -> tuple[Float[Array, "T hidden"], KVCache]:
        def rotate(x: Array) -> Array:
            turned, kept = jnp.split(x, [self.config.rotary_dim], axis=2)
            return jnp.concatenate([self.config.rope.rotate(turned, layout.positions), kept], 2)

        both, k, v = map(self._heads, apply_all(x, self.q_proj, self.k_proj, self.v_proj))
        cache = cache.write(layout.places, rotate(self.k_norm(k)), v)
        mixed = self._attend(rotate(self.q_norm(both[:, ::2])), cache, layout)
        mixed *= jax.nn.sigmoid(both[:, 1::2])
        return add_projection(residual, self.o_proj, mixed.reshape(len(x), -1)), cache


class GatedExperts(Experts):
    """Its shared expert has a gate."""

    def __init__(self, config: Qwen35Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config.experts, config.hidden_size, dtype, rngs)  # type: ignore[arg-type]
        self.shared_expert = MLP(config.hidden_size, config.shared_expert_size, dtype, rngs)
        self.shared_expert_gate = Linear(config.hidden_size, 1, False, dtype, rngs)

    def __call__(self, x: Array, residual: Array, tokens: Array | None = None) -> Array:
        gate = jax.nn.sigmoid(apply(self.shared_expert_gate, x))
        return super().__call__(x, residual) + gate * self.shared_expert(x, jnp.zeros_like(x))


class Layer(nnx.Module):
    def __init__(self, config: Qwen35Config, number: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.input_layernorm, self.post_attention_layernorm = (
            Norm(config.hidden_size, config.norm_epsilon, dtype) for _ in range(2)
        )
        self.is_linear = number in config.linear_layers
        if self.is_linear:
            self.linear_attn = GatedDeltaNet(config, dtype, rngs)
        else:
            self.self_attn = GatedAttention(config, number, dtype, rngs)
        self.mlp = (
            feed_forward(config, number, dtype, rngs)
            if config.experts is None
            else GatedExperts(config, dtype, rngs)
        )

    def init_cache(self, capacity: int) -> Any:
        return (self.linear_attn if self.is_linear else self.self_attn).init_cache(capacity)

    def __call__(
        self, x: Float[Array, "T hidden"], cache: Any, layout: Layout
    ) -> tuple[Float[Array, "T hidden"], Any]:
        normed = self.input_layernorm(x)
        if self.is_linear:
            num_valid = jnp.maximum(layout.length - layout.start, 0)
            x, cache = self.linear_attn(normed, cache, layout.start, num_valid, residual=x)
        else:
            x, cache = self.self_attn(normed, cache, layout, residual=x)
        return self.mlp(self.post_attention_layernorm(x), residual=x), cache
