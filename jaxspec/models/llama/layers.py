"""A Llama-style decoder layer and its cache. Attributes are named as in transformers."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Int

from jaxspec.core.indexing import PADDING
from jaxspec.fp8 import formats
from jaxspec.models.experts import Experts
from jaxspec.models.layers import MLP, Linear, add_projection, apply_all, apply_norm, dtype_of, norm
from jaxspec.models.llama.config import LlamaConfig
from jaxspec.models.sharding import Splittable
from jaxspec.ops.attention.api import paged_attention
from jaxspec.ops.attention.kv_cache import KVCache, rotate
from jaxspec.protocols import Branches


class Layout(NamedTuple):
    """Where some tokens stand in the text and in a cache, and which entries they see.

    Attributes:
        positions: In the text, for RoPE.
        places: In the cache; -1 for padding, which writes nothing.
        start: As for `paged_attention`, like `length` and `mask`.
        window: In place of the layer's own.
    """

    positions: Int[Array, " T"]
    places: Int[Array, " T"]
    start: Int[Array, ""]
    length: Int[Array, ""]
    mask: Bool[Array, "T nodes"] | None
    window: Int[Array, " T"] | None = None

    @classmethod
    def of(
        cls,
        size: int,
        capacity: int,
        start: Int[ArrayLike, ""],
        num_valid: Int[ArrayLike, ""] | None = None,
        branches: Branches | None = None,
    ) -> "Layout":
        """For `size` tokens, with arguments as in `TreeModel.extend`."""
        start = jnp.clip(start, 0, capacity)
        end = start + jnp.clip(size if num_valid is None else num_valid, 0, size)
        positions = start + jnp.arange(size)
        places = jnp.where(positions < end, positions, PADDING)
        # A finished sequence has no valid token, and need not read its cache.
        length = jnp.where(end > start, jnp.minimum(end, capacity), 0)
        if branches is None:
            return cls(positions, places, start, length, None)
        first = start - branches.num_cached
        return cls(first + branches.depths, places, first, length, branches.mask)


class Attention(Splittable):
    """Grouped-query attention over a cache."""

    split_axes: ClassVar = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "o_proj": 1}

    def __init__(
        self, config: LlamaConfig, number: int, inputs: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.config, self.window = config, config.window_of(number)
        self.has_rope = number not in config.nope_layers
        width, kv_width = (n * config.head_dim for n in (config.num_heads, config.num_kv_heads))
        self.q_proj = Linear(inputs, width, config.qkv_bias, dtype, rngs)
        self.k_proj = Linear(inputs, kv_width, config.qkv_bias, dtype, rngs)
        self.v_proj = Linear(inputs, kv_width, config.qkv_bias, dtype, rngs)
        self.o_proj = Linear(width, config.hidden_size, config.output_bias, dtype, rngs)
        if config.qk_norm:
            self.q_norm = norm(config.head_dim, config.norm_epsilon, dtype, rngs)
            self.k_norm = norm(config.head_dim, config.norm_epsilon, dtype, rngs)

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"num_kv_heads": self.config.num_kv_heads}

    def init_cache(self, capacity: int) -> KVCache:
        config, stored = self.config, self.config.kv_dtype
        stored = formats.resolve().dtype.name if stored == "fp8" else stored
        return KVCache.empty(capacity, config.num_kv_heads, config.head_dim, dtype_of(self), stored)

    def write(self, x: Float[Array, "T inputs"], cache: KVCache, layout: Layout) -> KVCache:
        config, (k, v) = self.config, map(self._heads, apply_all(x, self.k_proj, self.v_proj))
        k = rotate(self.k_norm(k) if config.qk_norm else k, *self._turns(layout))
        return cache.write(layout.places, k, v)

    def __call__(
        self,
        x: Float[Array, "T inputs"],
        cache: KVCache,
        layout: Layout,
        residual: Float[Array, "T hidden"],
    ) -> tuple[Float[Array, "T hidden"], KVCache]:
        """Writes the tokens, attends, and adds the result to `residual`."""
        config = self.config
        q, k, v = map(self._heads, apply_all(x, self.q_proj, self.k_proj, self.v_proj))
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        cache, q = cache.append(layout.places, q, k, v, self._turns(layout))
        mixed = self._attend(q, cache, layout)
        return add_projection(residual, self.o_proj, mixed.reshape(len(x), -1)), cache

    def _attend(self, q: Float[Array, "T H D"], cache: KVCache, layout: Layout) -> Array:
        return paged_attention(
            q,
            cache.keys,
            cache.values,
            cache.page_table,
            layout.start,
            scale=self.config.head_dim**-0.5,
            mask=layout.mask,
            window=self.window if layout.window is None else layout.window,
            length=layout.length,
            sharing=cache.sharing,
        )

    def _turns(self, layout: Layout) -> tuple[Array, Array]:
        cos, sin = self.config.rope.turns(layout.positions, self.config.head_dim)
        return (cos, sin) if self.has_rope else (jnp.ones_like(cos), jnp.zeros_like(sin))

    def _heads(self, x: Float[Array, "T width"]) -> Float[Array, "T heads D"]:
        return x.reshape(len(x), -1, self.config.head_dim)


def feed_forward(
    config: LlamaConfig, number: int, dtype: DTypeLike, rngs: nnx.Rngs
) -> MLP | Experts:
    if config.experts is None or number in config.dense_layers:
        return MLP(config.hidden_size, config.intermediate_size, dtype, rngs, bias=config.mlp_bias)
    return Experts(config.experts, config.hidden_size, dtype, rngs)


class Layer(nnx.Module):
    def __init__(self, config: LlamaConfig, number: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.input_layernorm = norm(config.hidden_size, config.norm_epsilon, dtype, rngs)
        self.self_attn = Attention(config, number, config.hidden_size, dtype, rngs)
        self.post_attention_layernorm = norm(config.hidden_size, config.norm_epsilon, dtype, rngs)
        self.mlp = feed_forward(config, number, dtype, rngs)

    def __call__(
        self, x: Float[Array, "T hidden"], cache: KVCache, layout: Layout
    ) -> tuple[Float[Array, "T hidden"], KVCache]:
        x, cache = self.self_attn(apply_norm(self.input_layernorm, x), cache, layout, residual=x)
        return self.mlp(apply_norm(self.post_attention_layernorm, x), residual=x), cache
