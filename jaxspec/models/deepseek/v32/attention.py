"""Multi-head latent attention (DeepSeek-V2, 2024), over the keys that an indexer selects.

It is in the absorbed form: a token is cached as one latent, which every head reads as it is. Each
head's key matrix is applied to its query, and its value matrix to its output.
"""

import dataclasses
from typing import ClassVar, cast

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.core.extent import Span
from jaxspec.core.indexing import PADDING
from jaxspec.core.rows import RowFormat
from jaxspec.models.deepseek.indexer import Indexer
from jaxspec.models.deepseek.latent_cache import LatentCache, attend
from jaxspec.models.deepseek.v32.config import DeepseekV32Config
from jaxspec.models.layers import (
    Linear,
    add_projection,
    affine_of,
    apply,
    apply_all,
    apply_norm,
    dtype_of,
    norm,
)
from jaxspec.models.sharding import Splittable
from jaxspec.ops.attention.paged_cache import PAGE_SIZE, count_pages
from jaxspec.ops.linear import precision_for
from jaxspec.ops.sparse.index_cache import IndexCache

_CHANNELS_PER_SCALE = 128


class LatentAttention(Splittable):
    """Attributes are named as in transformers."""

    split_axes: ClassVar = {"q_b_proj": 0, "kv_b_proj": 0, "o_proj": 1}

    def __init__(
        self, config: DeepseekV32Config, has_indexer: bool, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.config, self.has_indexer = config, has_indexer
        hidden, heads, latent = config.hidden_size, config.num_heads, config.latent_size

        def linear(inputs: int, outputs: int) -> Linear:
            return Linear(inputs, outputs, False, dtype, rngs)

        self.q_a_proj = linear(hidden, config.query_rank)
        self.q_a_layernorm = norm(config.query_rank, config.norm_epsilon, dtype, rngs)
        self.q_b_proj = linear(config.query_rank, heads * (config.plain_dim + config.rope_dim))
        self.kv_a_proj_with_mqa = linear(hidden, latent + config.rope_dim)
        self.kv_a_layernorm = norm(latent, config.norm_epsilon, dtype, rngs)
        self.kv_b_proj = linear(latent, heads * (config.plain_dim + config.value_dim))
        self.o_proj = linear(heads * config.value_dim, hidden)
        if has_indexer:
            self.indexer = Indexer(config.indexer, dtype=dtype, rngs=rngs)

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"num_heads": self.config.num_heads}

    def init_cache(self, capacity: int) -> LatentCache:
        config, fp8, shape = self.config, self.config.fp8_dtype, (count_pages(capacity), PAGE_SIZE)
        dtype = dtype_of(self) if fp8 is None else fp8
        width = config.latent_size + config.rope_dim
        rows = RowFormat(width, config.rope_dim, _CHANNELS_PER_SCALE, dtype).empty(*shape)
        keys = self.indexer.empty_keys(*shape, fp8) if self.has_indexer else None
        return LatentCache(rows, keys, None, capacity)

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        cache: LatentCache,
        span: Span,
        slots: Int[Array, "T k"] | None,
        residual: Float[Array, "T hidden"],
    ) -> tuple[Float[Array, "T hidden"], Int[Array, "T k"], LatentCache]:
        """Attends to the given `slots`, or to those that it selects. Gives them too."""
        config, positions = self.config, span.start + jnp.arange(len(x))
        query_latent, row = apply_all(x, self.q_a_proj, self.kv_a_proj_with_mqa)
        query_latent = apply_norm(self.q_a_layernorm, query_latent)
        latent, rotary = jnp.split(row, [config.latent_size], axis=1)
        row = jnp.hstack([apply_norm(self.kv_a_layernorm, latent), rotary])
        row = config.rope.rotate_last_pairs(row[:, None], positions, config.rope_dim)[:, 0]
        cache = cache.write(jnp.where(positions < span.end, positions, PADDING), row)
        if slots is None:
            stored = cast(IndexCache, cache.index_keys)
            slots, keys, _ = self.indexer.select(stored, cache.table, None, x, query_latent, span)
            cache = dataclasses.replace(cache, index_keys=keys)

        q = apply(self.q_b_proj, query_latent)
        q = q.reshape(len(x), -1, config.plain_dim + config.rope_dim)
        q = config.rope.rotate_last_pairs(q, positions, config.rope_dim)
        plain, rotary = jnp.split(q, [config.plain_dim], axis=2)
        weight, bias = affine_of(self.kv_b_proj, "kv_b_proj", config.latent_size, x.dtype)
        matrices = weight.reshape(q.shape[1], -1, config.latent_size)
        to_keys, to_values = jnp.split(matrices, [config.plain_dim], axis=1)
        precision = precision_for(x.dtype)
        absorbed = jnp.einsum("thd,hdc->thc", plain, to_keys, precision=precision)
        mixed = attend(
            jnp.concatenate([absorbed, rotary], axis=2),
            [cache.pool],
            [slots],
            scale=config.attention_scale,
            sink=None,
            value_dim=config.latent_size,
        )
        values = jnp.einsum("thc,hdc->thd", mixed, to_values, precision=precision)
        if bias is not None:  # the keys' part would shift all of a query's scores alike
            values += bias.reshape(1, q.shape[1], -1)[..., config.plain_dim :]
        return add_projection(residual, self.o_proj, values.reshape(len(x), -1)), slots, cache
