"""What the built-in models share: the embedding, the head, and the `Model` protocol."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from jaxspec.core.sampling_params import Sampling
from jaxspec.dispatch import Implementation, prefer
from jaxspec.models.layers import Linear, norm, projection_of, table_of
from jaxspec.models.sharding import Splittable, on_shards
from jaxspec.ops.embeddings import Embeddings
from jaxspec.utils import checks


class LanguageModel(Splittable):
    """A `TappedModel`, once a subclass gives its layers and their caches."""

    split_axes: ClassVar = {"embed_tokens": 0, "lm_head": 0}
    layers: nnx.List

    def __init__(
        self,
        config: Any,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        implementation: Implementation | None = None,
    ) -> None:
        self.config, self.implementation = config, implementation
        self.embed_tokens = nnx.Embed(
            config.vocab_size, config.hidden_size, param_dtype=dtype, rngs=rngs
        )
        self.norm = norm(config.hidden_size, config.norm_epsilon, dtype, rngs)
        if not config.tied_embeddings:
            self.lm_head = Linear(config.hidden_size, config.vocab_size, False, dtype, rngs)

    @classmethod
    def name_of(cls, config: Any, stored: str) -> str | None:
        """The variable that a checkpoint's tensor fills; None for one that is rightly unused."""
        return stored.removeprefix("model.")

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"vocab_size": self.vocab_size}

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_length(self) -> int:
        return self.config.max_length

    @property
    def max_rollback(self) -> int | None:
        return None

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return self.config.stop_tokens

    @property
    def sampling(self) -> Sampling | None:
        """How the checkpoint asks to be sampled, if it does."""
        return self.config.sampling

    @property
    def dtype(self) -> DTypeLike:
        return self.embed_tokens.embedding.dtype

    @property
    def embeddings(self) -> Embeddings:
        head = vars(self).get("lm_head")  # a model with tied embeddings may be given one
        return Embeddings(
            table_of(self.embed_tokens), None if head is None else projection_of(head)
        )

    def __call__(self, tokens: Int[ArrayLike, " T"] | Sequence[int]) -> Float[Array, "T vocab"]:
        """The logits of the token after each of `tokens`. Traced ids are clamped."""
        if not checks.is_traced(tokens):
            checks.token_ids("tokens", tokens, self.vocab_size)
        tokens = checks.integers("tokens", tokens, ("T",))
        return self.extend(self.init_cache(len(tokens)), tokens, 0)[0]

    def init_cache(self, capacity: int) -> tuple[Any, ...]:
        if capacity > self.max_length:
            raise ValueError(f"the model holds {self.max_length} tokens; got {capacity}")
        return tuple(self._init_layer(layer, capacity) for layer in self.layers)

    def extend(
        self, cache: Any, tokens: Int[Array, " T"], start: Int[ArrayLike, ""], **options: Any
    ) -> tuple[Float[Array, "rows vocab"], Any]:
        """See `Model.extend`."""
        logits, _, cache = self.extend_tapped(cache, tokens, start, taps=(), **options)
        return logits, cache

    def extend_tapped(
        self,
        cache: Any,
        tokens: Int[Array, " T"],
        start: Int[ArrayLike, ""],
        *,
        taps: tuple[int, ...],
        num_valid: Int[ArrayLike, ""] | None = None,
        last_only: bool = False,
        **options: Any,
    ) -> tuple[Float[Array, "rows vocab"], list[Array], Any]:
        """See `TappedModel.extend_tapped`."""
        if wrong := [tap for tap in taps if not -1 <= tap <= len(self.layers)]:
            raise ValueError(f"taps must be from -1 to {len(self.layers)}; got {wrong[0]}")
        num_valid = jnp.clip(len(tokens) if num_valid is None else num_valid, 0, len(tokens))
        x, *arguments = self._enter(cache, tokens, start, num_valid, **options)
        streams, caches = [self._stream(x)], []
        with prefer(self.implementation):
            for layer, layer_cache in zip(self.layers, cache, strict=True):
                x, layer_cache = _apply(layer, x, layer_cache, *arguments)
                streams.append(self._stream(x))
                caches.append(layer_cache)
            streams.append(x := self.norm(self._leave(x)))
        logits = self.read_out(x[jnp.maximum(num_valid - 1, 0)][None] if last_only else x)
        return logits, [streams[tap] for tap in taps], tuple(caches)

    def read_out(self, hidden: Float[Array, "T hidden"]) -> Float[Array, "T vocab"]:
        """The output layer alone, for rows of tap -1."""
        with prefer(self.implementation):
            return self.embeddings.logits(hidden)

    def first_layers(self, count: int) -> Self:
        """The model without its later layers, for a `ModelDrafter`. It shares the weights."""
        if checks.count("count", count, 1) > len(self.layers):
            raise ValueError(f"count must be at most the {len(self.layers)} layers; got {count}")
        model = jax.tree.map(lambda weight: weight, self)
        model.layers = nnx.List(list(model.layers)[:count])
        return model

    def _init_layer(self, layer: Any, capacity: int) -> Any:
        return layer.self_attn.init_cache(capacity)

    def _enter(self, cache: Any, tokens: Array, start: ArrayLike, num_valid: Array) -> Any:
        """The first layer's input, then whatever every layer takes after its cache."""
        raise NotImplementedError

    def _stream(self, x: Any) -> Array:
        """The residual stream, out of what one layer hands to the next."""
        return x

    def _leave(self, x: Any) -> Float[Array, "T hidden"]:
        return self._stream(x)


@jax.jit
def _apply(layer: Any, x: Any, cache: Any, *arguments: Any) -> Any:
    """Under `jit`, layers of one kind are traced once between them."""
    return on_shards(lambda own, cache, x, *rest: own(x, cache, *rest), layer, cache, x, *arguments)
