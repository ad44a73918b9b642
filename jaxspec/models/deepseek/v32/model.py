"""The whole of DeepSeek-V3.2 (DeepSeek-AI, 2025), and of GLM-5."""

import re
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from jaxspec.core.extent import Span
from jaxspec.dispatch import Implementation
from jaxspec.models.deepseek.latent_cache import LatentCache
from jaxspec.models.deepseek.v32.attention import LatentAttention
from jaxspec.models.deepseek.v32.config import DeepseekV32Config
from jaxspec.models.experts import Experts
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.layers import MLP, apply_norm, norm

# The checkpoints' names, and ours.
INDEXER_NAMES = {"indexer.wq_b.": "indexer.q_proj.", "indexer.wk.": "indexer.k_proj."}


class Stream(NamedTuple):
    """The residual stream, and the latest selection. All layers have a token in the same slot."""

    x: Float[Array, "T hidden"]
    slots: Int[Array, "T k"] | None = None


class Layer(nnx.Module):
    def __init__(
        self, config: DeepseekV32Config, number: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        hidden = config.hidden_size
        self.input_layernorm = norm(hidden, config.norm_epsilon, dtype, rngs)
        self.self_attn = LatentAttention(config, number not in config.shared_layers, dtype, rngs)
        self.post_attention_layernorm = norm(hidden, config.norm_epsilon, dtype, rngs)
        self.mlp = (
            MLP(hidden, config.intermediate_size, dtype, rngs)
            if number in config.dense_layers
            else Experts(config.experts, hidden, dtype, rngs)
        )

    def __call__(
        self, stream: Stream, cache: LatentCache, span: Span, *, reuse: bool = False
    ) -> tuple[Stream, LatentCache]:
        """With `reuse`, even a layer that has an indexer takes the stream's selection."""
        x, given = stream.x, stream.slots if reuse or not self.self_attn.has_indexer else None
        x, slots, cache = self.self_attn(apply_norm(self.input_layernorm, x), cache, span, given, x)
        return Stream(self.mlp(apply_norm(self.post_attention_layernorm, x), x), slots), cache


class DeepseekV32(LanguageModel):
    """A `Model` with random weights. `implementation` chooses its kernels. It reads no trees."""

    def __init__(
        self,
        config: DeepseekV32Config,
        *,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(config, dtype, rngs, implementation)
        self.layers = nnx.List([Layer(config, i, dtype, rngs) for i in range(config.num_layers)])

    @classmethod
    def name_of(cls, config: DeepseekV32Config, stored: str) -> str | None:
        # A config may share selections between layers that were each trained with an indexer.
        indexer = re.search(r"layers\.(\d+)\.self_attn\.indexer\.", stored)
        if indexer and int(indexer[1]) in config.shared_layers:
            return None
        for theirs, ours in INDEXER_NAMES.items():
            stored = stored.replace(theirs, ours)
        return stored.removeprefix("model.")

    def _enter(
        self, cache: tuple[LatentCache, ...], tokens: Array, start: ArrayLike, num_valid: Array
    ) -> tuple[Stream, Span]:
        span = Span.of(len(tokens), cache[0].capacity, start, num_valid)
        return Stream(self.embeddings.embed(tokens)), span

    def _stream(self, x: Stream) -> Float[Array, "T hidden"]:
        return x.x
