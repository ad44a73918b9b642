"""The Llama family in Flax NNX, for one sequence. Attributes are named as in transformers."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from jaxspec import checks
from jaxspec.models.config import LlamaConfig
from jaxspec.models.layers import linear, precision_for


class LayerCache(NamedTuple):
    keys: Float[Array, "kv_heads capacity D"]
    values: Float[Array, "kv_heads capacity D"]


Cache = tuple[LayerCache, ...]


def _norm(size: int, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(size, epsilon=config.norm_epsilon, param_dtype=dtype, rngs=rngs)


class Attention(nnx.Module):
    """Causal, grouped-query attention over a cache."""

    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        width, kv_width = (n * config.head_dim for n in (config.num_heads, config.num_kv_heads))
        self.q_proj = linear(config.hidden_size, width, config.qkv_bias, dtype, rngs)
        self.k_proj = linear(config.hidden_size, kv_width, config.qkv_bias, dtype, rngs)
        self.v_proj = linear(config.hidden_size, kv_width, config.qkv_bias, dtype, rngs)
        self.o_proj = linear(width, config.hidden_size, config.output_bias, dtype, rngs)
        if config.qk_norm:
            self.q_norm = _norm(config.head_dim, config, dtype, rngs)
            self.k_norm = _norm(config.head_dim, config, dtype, rngs)

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        cache: LayerCache,
        positions: Int[Array, " T"],
        end: Int[Array, ""],
    ) -> tuple[Float[Array, "T hidden"], LayerCache]:
        """Writes the tokens at `positions` below `end`, then attends."""
        config = self.config
        q, k, v = (
            projection(x).reshape(len(x), -1, config.head_dim)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = config.rope.rotate(q, positions), config.rope.rotate(k, positions)

        capacity = cache.keys.shape[1]
        places = jnp.where(positions < end, positions, capacity)
        keys = cache.keys.at[:, places].set(k.swapaxes(0, 1), mode="drop")
        values = cache.values.at[:, places].set(v.swapaxes(0, 1), mode="drop")

        einsum = functools.partial(jnp.einsum, precision=precision_for(x.dtype))
        slots = jnp.arange(capacity)
        q = q.reshape(len(x), config.num_kv_heads, -1, config.head_dim)
        scores = einsum("thgd,hsd->htgs", q, keys, preferred_element_type=jnp.float32)
        visible = (slots <= positions[:, None, None]) & (slots < end)
        # Stale slots are removed by selection, since zero times NaN is NaN.
        scores = jnp.where(visible, scores * config.head_dim**-0.5, jnp.finfo(jnp.float32).min)
        weights = jax.nn.softmax(scores).astype(x.dtype)
        mixed = einsum("htgs,hsd->thgd", weights, jnp.where(slots[:, None] < end, values, 0))
        return self.o_proj(mixed.reshape(len(x), -1)), LayerCache(keys, values)


class MLP(nnx.Module):
    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = linear(hidden, inner, config.mlp_bias, dtype, rngs)
        self.up_proj = linear(hidden, inner, config.mlp_bias, dtype, rngs)
        self.down_proj = linear(inner, hidden, config.mlp_bias, dtype, rngs)

    def __call__(self, x: Float[Array, "T hidden"]) -> Float[Array, "T hidden"]:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.input_layernorm = _norm(config.hidden_size, config, dtype, rngs)
        self.self_attn = Attention(config, dtype, rngs)
        self.post_attention_layernorm = _norm(config.hidden_size, config, dtype, rngs)
        self.mlp = MLP(config, dtype, rngs)

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        cache: LayerCache,
        positions: Int[Array, " T"],
        end: Int[Array, ""],
    ) -> tuple[Float[Array, "T hidden"], LayerCache]:
        attended, cache = self.self_attn(self.input_layernorm(x), cache, positions, end)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(nnx.Module):
    """A `jaxspec.Model` with random weights; `models.load` gives one with trained weights."""

    max_rollback = None

    def __init__(
        self, config: LlamaConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.embed_tokens = nnx.Embed(
            config.vocab_size, config.hidden_size, param_dtype=dtype, rngs=rngs
        )
        self.layers = nnx.List([Layer(config, dtype, rngs) for _ in range(config.num_layers)])
        self.norm = _norm(config.hidden_size, config, dtype, rngs)
        if not config.tied_embeddings:
            self.lm_head = linear(config.hidden_size, config.vocab_size, False, dtype, rngs)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_length(self) -> int:
        return self.config.max_length

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return self.config.stop_tokens

    def __call__(self, tokens: Int[ArrayLike, " T"] | Sequence[int]) -> Float[Array, "T vocab"]:
        """The logits of the token after each of `tokens`. Traced ids are clamped."""
        if not checks.is_traced(tokens):
            checks.token_ids("tokens", tokens, self.vocab_size)
        tokens = checks.integers("tokens", tokens, ("T",))
        return self.extend(self.init_cache(len(tokens)), tokens, 0)[0]

    def init_cache(self, capacity: int) -> Cache:
        if capacity > self.max_length:
            raise ValueError(f"the model holds {self.max_length} tokens; got {capacity}")
        shape = (self.config.num_kv_heads, capacity, self.config.head_dim)
        dtype = self.embed_tokens.embedding.dtype
        return tuple(
            LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in self.layers
        )

    def extend(
        self,
        cache: Cache,
        tokens: Int[Array, " T"],
        start: Int[ArrayLike, ""],
        *,
        num_valid: Int[ArrayLike, ""] | None = None,
        last_only: bool = False,
    ) -> tuple[Float[Array, "rows vocab"], Cache]:
        """See `jaxspec.Model.extend`."""
        start = jnp.clip(start, 0, cache[0].keys.shape[1])
        num_valid = jnp.clip(len(tokens) if num_valid is None else num_valid, 0, len(tokens))
        positions = start + jnp.arange(len(tokens))
        embedding = self.embed_tokens.embedding[...]
        # A drafter can be handed an id from the target's padding.
        x = embedding.at[tokens].get(mode="clip", wrap_negative_indices=False)
        caches = []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache = layer(x, layer_cache, positions, start + num_valid)
            caches.append(layer_cache)
        x = self.norm(x[jnp.maximum(num_valid - 1, 0)][None] if last_only else x)
        if self.config.tied_embeddings:
            logits = jnp.einsum("th,vh->tv", x, embedding, precision=precision_for(x.dtype))
        else:
            logits = self.lm_head(x)
        return logits, tuple(caches)
