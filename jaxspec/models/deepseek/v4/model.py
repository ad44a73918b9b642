"""The whole of DeepSeek-V4."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from jaxspec.dispatch import Implementation, prefer
from jaxspec.models.deepseek.v4 import tensor_names
from jaxspec.models.deepseek.v4.attention import AttentionCache, DeepseekAttention
from jaxspec.models.deepseek.v4.config import DeepseekV4Config
from jaxspec.models.deepseek.v4.hyper_connections import HyperConnection, Merge
from jaxspec.models.experts import Experts
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.layers import norm


class Layer(nnx.Module):
    def __init__(
        self,
        config: DeepseekV4Config,
        ratio: int,
        hashed: bool,
        dtype: DTypeLike,
        implementation: Implementation | None,
        rngs: nnx.Rngs,
    ) -> None:
        self.attn_hc, self.ffn_hc = HyperConnection(config, rngs), HyperConnection(config, rngs)
        self.input_layernorm, self.post_attention_layernorm = (
            norm(config.hidden_size, config.norm_epsilon, dtype, rngs) for _ in range(2)
        )
        self.self_attn = DeepseekAttention(
            config, ratio, dtype=dtype, implementation=implementation, rngs=rngs
        )
        self.mlp = Experts(
            config.experts, config.hidden_size, dtype, rngs, hashed_vocab=hashed * config.vocab_size
        )

    def __call__(
        self,
        x: Float[Array, "T N hidden"],
        cache: AttentionCache,
        tokens: Int[Array, " T"] | None,
        start: Int[ArrayLike, ""],
        num_valid: Int[Array, ""] | None,
    ) -> tuple[Float[Array, "T N hidden"], AttentionCache]:
        def attend(x: Array) -> tuple[Array, AttentionCache]:
            return self.self_attn.extend(cache, x, start, num_valid=num_valid)

        return self.around(attend, x, tokens)

    def around[C](
        self,
        attend: Callable[[Array], tuple[Array, C]],
        x: Float[Array, "T N hidden"],
        tokens: Int[Array, " T"] | None = None,
    ) -> tuple[Float[Array, "T N hidden"], C]:
        """The layer, with this function in its attention's place."""

        def consult_experts(x: Array) -> tuple[Array, None]:
            return self.mlp(x, jnp.zeros_like(x), tokens), None

        with prefer(self.self_attn.implementation):
            x, cache = self.attn_hc.around(self.input_layernorm, attend, x)
            return self.ffn_hc.around(self.post_attention_layernorm, consult_experts, x)[0], cache


class DeepseekV4(LanguageModel):
    """A `Model` with random weights. `implementation` chooses its kernels. It reads no trees."""

    has_parallel_branches = True  # of small launches, which `generate` then lets overlap

    def __init__(
        self,
        config: DeepseekV4Config,
        *,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(config, dtype, rngs, implementation)
        self.layers = nnx.List(
            [
                Layer(config, ratio, number in config.hash_layers, dtype, implementation, rngs)
                for number, ratio in enumerate(config.ratios)
            ]
        )
        self.hc_head = Merge(config, rngs)

    @classmethod
    def name_of(cls, config: DeepseekV4Config, stored: str) -> str:
        return tensor_names.ours(stored)

    @property
    def max_rollback(self) -> int:
        return self.config.max_rollback

    def init_cache(self, capacity: int) -> tuple[AttentionCache, ...]:
        return self._share_extents(super().init_cache(capacity))

    def extend_tapped(self, cache: Any, *arguments: Any, **options: Any) -> tuple[Array, Any, Any]:
        """See `TappedModel.extend_tapped`."""
        pairs = zip(cache, self._firsts, strict=True)
        cache = [own._replace(extent=cache[first].extent) for own, first in pairs]
        logits, taps, cache = super().extend_tapped(cache, *arguments, **options)
        return logits, taps, self._share_extents(cache)

    def _share_extents(self, cache: Any) -> tuple[AttentionCache, ...]:
        """Layers of one ratio have equal extents. With one between them, XLA computes it once."""
        return tuple(
            own if self._firsts[number] == number else own._replace(extent=None)
            for number, own in enumerate(cache)
        )

    @property
    def _firsts(self) -> list[int]:
        """For each layer, the first that has its ratio."""
        ratios = self.config.ratios[: len(self.layers)]
        return [ratios.index(ratio) for ratio in ratios]

    def _enter(self, cache: Any, tokens: Array, start: ArrayLike, num_valid: Array) -> Any:
        streams = self.embeddings.embed(tokens)[:, None].repeat(self.config.num_streams, axis=1)
        return streams, tokens, start, num_valid

    def _leave(self, x: Float[Array, "T N hidden"]) -> Float[Array, "T hidden"]:
        return self.hc_head(x)
