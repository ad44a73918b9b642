"""The Llama family in Flax NNX, for one sequence. Attributes are named as in transformers."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from jaxspec import checks
from jaxspec.models.config import LlamaConfig
from jaxspec.models.decoder import Layer, LayerCache, Layout, norm
from jaxspec.models.layers import linear, precision_for
from jaxspec.protocols import Branches

Cache = tuple[LayerCache, ...]


class Llama(nnx.Module):
    """A `TreeModel` with random weights; `models.load` gives one with trained weights."""

    max_rollback = None

    def __init__(
        self, config: LlamaConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.embed_tokens = nnx.Embed(
            config.vocab_size, config.hidden_size, param_dtype=dtype, rngs=rngs
        )
        self.layers = nnx.List([Layer(config, dtype, rngs) for _ in range(config.num_layers)])
        self.norm = norm(config.hidden_size, config, dtype, rngs)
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
        dtype = self.embed_tokens.embedding.dtype
        return tuple(LayerCache.empty(self.config, capacity, dtype) for _ in self.layers)

    def extend(
        self,
        cache: Cache,
        tokens: Int[Array, " T"],
        start: Int[ArrayLike, ""],
        *,
        num_valid: Int[ArrayLike, ""] | None = None,
        last_only: bool = False,
        branches: Branches | None = None,
    ) -> tuple[Float[Array, "rows vocab"], Cache]:
        """See `TreeModel.extend`."""
        num_valid = jnp.clip(len(tokens) if num_valid is None else num_valid, 0, len(tokens))
        layout = Layout.of(len(tokens), cache[0].keys.shape[1], start, num_valid, branches)
        embedding = self.embed_tokens.embedding[...]
        # A drafter can be handed an id from the target's padding.
        x = embedding.at[tokens].get(mode="clip", wrap_negative_indices=False)
        caches = []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache = layer(x, layer_cache, layout)
            caches.append(layer_cache)
        x = self.norm(x[jnp.maximum(num_valid - 1, 0)][None] if last_only else x)
        if self.config.tied_embeddings:
            logits = jnp.einsum("th,vh->tv", x, embedding, precision=precision_for(x.dtype))
        else:
            logits = self.lm_head(x)
        return logits, tuple(caches)

    def compact(self, cache: Cache, start: Int[Array, ""], path: Int[Array, " N"]) -> Cache:
        slots = jnp.where(path >= 0, start + jnp.arange(len(path)), cache[0].keys.shape[1])
        return tuple(layer.move(start + path, slots) for layer in cache)
