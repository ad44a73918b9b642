"""The whole of Qwen3.5's text model."""

import re
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float

from jaxspec.dispatch import Implementation
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.llama.layers import Layout
from jaxspec.models.qwen.config import Qwen35Config
from jaxspec.models.qwen.layers import Layer, Norm
from jaxspec.ops.attention.paged_cache import is_paged


class Qwen35(LanguageModel):
    """A `Model` with random weights. It reads no trees."""

    norm: Any

    def __init__(
        self,
        config: Qwen35Config,
        *,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(config, dtype, rngs, implementation)
        self.layers = nnx.List([Layer(config, i, dtype, rngs) for i in range(config.num_layers)])
        self.norm = Norm(config.hidden_size, config.norm_epsilon, dtype)

    @classmethod
    def name_of(cls, config: Qwen35Config, stored: str) -> str | None:
        name = re.sub(r"^(model\.)?(language_model\.)?", "", stored)
        return None if name.startswith(("visual.", "mtp.")) else name

    @property
    def max_rollback(self) -> int:
        return self.config.max_rollback

    def _init_layer(self, layer: Any, capacity: int) -> Any:
        return layer.init_cache(capacity)

    def _enter(
        self, cache: Any, tokens: Array, start: ArrayLike, num_valid: Array
    ) -> tuple[Float[Array, "T hidden"], Layout]:
        capacity = next((each.capacity for each in cache if is_paged(each)), self.max_length)
        return self.embeddings.embed(tokens), Layout.of(len(tokens), capacity, start, num_valid)
