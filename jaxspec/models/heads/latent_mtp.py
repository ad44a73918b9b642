"""The MTP head of DeepSeek-V3.2 and GLM-5: one more layer of theirs, with its own indexer."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jaxspec.core.extent import Span
from jaxspec.core.indexing import PADDING
from jaxspec.dispatch import Implementation, prefer
from jaxspec.models.checkpoints.checkpoint import Tensors
from jaxspec.models.checkpoints.config_keys import Json
from jaxspec.models.deepseek.latent_cache import LatentCache
from jaxspec.models.deepseek.v32.config import DeepseekV32Config
from jaxspec.models.deepseek.v32.model import INDEXER_NAMES, DeepseekV32, Layer, Stream
from jaxspec.models.heads.mtp import MTP, mtp_tensors, ours
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.sharding import on_shards
from jaxspec.models.weights import shapes_of
from jaxspec.protocols import Branches


class Cache(NamedTuple):
    latents: LatentCache
    # Of the last committed token. Not slots, since a reused text moves to other pages.
    selected_positions: Int[Array, " k"]


class LatentMTP(MTP):
    """`config` is the target's."""

    reads_trees = False
    config_class: ClassVar[Any] = DeepseekV32Config
    layer_class: ClassVar[Any] = Layer

    def __init__(
        self, config: Any, *, implementation: Implementation | None = None, **options: Any
    ) -> None:
        super().__init__(config, **options)
        self.implementation = implementation

    @classmethod
    def for_target(
        cls, target: LanguageModel, ids_by_frequency: Int[np.ndarray, " vocab"], *, rngs: nnx.Rngs
    ) -> Self:
        return cls(target.config, dtype=target.dtype, rngs=rngs)

    def init_cache(self, capacity: int) -> tuple[Cache, Float[Array, " hidden"]]:
        latents, state = super().init_cache(capacity)
        return Cache(latents, jnp.full(self.config.index_top_k, PADDING, jnp.int32)), state

    def advance(
        self,
        cache: Cache,
        embedded: Float[Array, "T hidden"],
        states: Float[Array, "T hidden"],
        start: Int[Array, ""] | int,
        num_valid: Int[Array, ""] | None = None,
        branches: Branches | None = None,
    ) -> tuple[Float[Array, "T hidden"], Cache]:
        span = Span.of(len(states), cache.latents.capacity, start, num_valid)
        x, slots, latents = self._run(cache.latents, embedded, states, span, None)
        last = latents.pages.positions_of(slots[span.end - span.start - 1])
        return x, Cache(latents, jnp.where(span.end > span.start, last, cache.selected_positions))

    def advance_draft(self, *arguments: Any) -> tuple[Float[Array, "T hidden"], Cache]:
        cache, embedded, states, start, *_ = arguments
        span, slots = Span.of(len(states), cache.latents.capacity, start, None), None
        if self.config.shares_between_drafts:
            slots = cache.latents.slots_of(cache.selected_positions)[None]
        x, _, latents = self._run(cache.latents, embedded, states, span, slots)
        return x, cache._replace(latents=latents)

    def _run(
        self, latents: LatentCache, embedded: Array, states: Array, span: Span, slots: Array | None
    ) -> tuple[Float[Array, "T hidden"], Int[Array, "T k"], LatentCache]:
        def run(head: Self, latents: LatentCache, inputs: Any, span: Span, slots: Any) -> Any:
            return head.layer(Stream(head.combine(*inputs), slots), latents, span, reuse=True)

        # As in vLLM, the first entry has no embedding.
        embedded = jnp.where(span.start + jnp.arange(len(states))[:, None] == 0, 0, embedded)
        with prefer(self.implementation):
            stream, latents = on_shards(run, self, latents, (embedded, states), span, slots)
        return self.norm(stream.x), stream.slots, latents

    @classmethod
    def describe(cls, saved: Json, target: LanguageModel, **_: bool) -> Self:
        fp8 = getattr(target.config, "fp8", True)
        config = dataclasses.replace(DeepseekV32Config.from_json(saved, {}), fp8=fp8)
        options: Any = {"dtype": target.dtype, "implementation": target.implementation}
        return shapes_of(lambda rngs: cls(config, **options, rngs=rngs))

    @classmethod
    def restore(cls, saved: Json, tensors: Tensors, target: LanguageModel) -> Self:
        head = cls.describe(saved, target)

        def rename(name: str) -> str | None:
            name = ours(DeepseekV32.name_of(head.config, name) or name)
            # These repeat the target's.
            return None if name in ("embed_tokens.weight", "lm_head.weight") else name

        return head.filled_for(target, saved, mtp_tensors(saved, tensors), rename)

    def export(self) -> tuple[Json, dict[str, np.ndarray]]:
        config, tensors = super().export()
        for theirs, own in INDEXER_NAMES.items():
            tensors = {name.replace(own, theirs): tensor for name, tensor in tensors.items()}
        return config, tensors
