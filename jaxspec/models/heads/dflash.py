"""DFlash (Chen et al., 2026): a whole block of drafts in one pass that is not causal."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jaxspec.models.checkpoints.checkpoint import Checkpoint, Tensors
from jaxspec.models.checkpoints.config_keys import Json, architectures_of
from jaxspec.models.heads import eagle3, mask_embedding
from jaxspec.models.heads.base import in_order
from jaxspec.models.heads.blocks import Block, BlockHead
from jaxspec.models.heads.config import read_draft_vocab
from jaxspec.models.heads.dflash_config import DFlashConfig
from jaxspec.models.heads.targets import llama_config, takes_llama_layers
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.layers import Linear, apply, dtype_of, norm
from jaxspec.models.llama.config import LlamaConfig
from jaxspec.models.llama.layers import Layer, Layout
from jaxspec.models.weights import Buffer, filled
from jaxspec.ops.attention.kv_cache import KVCache
from jaxspec.ops.embeddings import Embeddings
from jaxspec.protocols import Branches

Cache = tuple[KVCache, ...]

_NEW_LAYERS, _NEW_BLOCK_SIZE = 2, 4


class DFlash(BlockHead):
    kind = "dflash"
    samples_by_default = False
    reads_mask_file: ClassVar[bool] = True
    config_class: ClassVar[Any] = DFlashConfig
    architectures: ClassVar[tuple[str, ...]] = (DFlashConfig.architecture,)

    def __init__(self, config: Any, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config, self.taps, layers = config, config.taps, config.layers
        hidden = layers.hidden_size
        self.fc = Linear(len(self.taps) * hidden, hidden, False, dtype, rngs)
        self.hidden_norm, self.norm = (
            norm(hidden, layers.norm_epsilon, dtype, rngs) for _ in range(2)
        )
        # A block's windows come with its layout.
        plain = dataclasses.replace(layers, window=None, sliding_layers=())
        self.layers = nnx.List([self._layer(plain, dtype, rngs) for _ in range(layers.num_layers)])
        if config.own_embedding:
            self.embed_tokens = nnx.Embed(layers.vocab_size, hidden, param_dtype=dtype, rngs=rngs)
        if config.draft_vocab_size is not None:
            self.lm_head = Linear(hidden, config.draft_vocab_size, False, dtype, rngs)
            self.d2t = Buffer(jnp.zeros(config.draft_vocab_size, jnp.int32))

    @classmethod
    def fits(cls, target: LanguageModel) -> bool:
        return takes_llama_layers(target)

    @classmethod
    def taps_for(cls, target: LanguageModel) -> tuple[int, ...]:
        return eagle3.default_taps(target.config.num_layers)

    @classmethod
    def for_target(
        cls,
        target: LanguageModel,
        ids_by_frequency: Int[np.ndarray, " vocab"],
        *,
        rngs: nnx.Rngs,
        **changes: Any,
    ) -> Self:
        """The rarest token serves as its mask."""
        config = cls.config_class(
            cls._new_layers(target),
            in_order(cls.taps_for(target)),
            target.config.num_layers,
            _NEW_BLOCK_SIZE - cls.config_class.from_anchor,
            mask_token=int(ids_by_frequency[-1]),
            **cls._new_options(target),
        )
        return cls(dataclasses.replace(config, **changes), dtype=target.dtype, rngs=rngs)

    @classmethod
    def _new_layers(cls, target: LanguageModel) -> LlamaConfig:
        return llama_config(target).for_head(num_layers=_NEW_LAYERS, qk_norm=True)

    @property
    def feature_projection(self) -> Linear:
        return self.fc

    @property
    def block(self) -> Block:
        return Block(self.config.block_size, self.config.mask_token, self.config.from_anchor)

    def check_target(self, target: LanguageModel) -> None:
        layers = self.config.layers
        sizes = {"hidden_size": layers.hidden_size, "vocab_size": layers.vocab_size}
        self.check_made_for(target, **sizes, num_layers=self.config.num_target_layers)

    def init_cache(self, capacity: int) -> Cache:
        return tuple(layer.self_attn.init_cache(capacity) for layer in self.layers)

    def write_context(
        self, cache: Cache, features: list[Array], start: Any, num_valid: Any = None
    ) -> Cache:
        context = self.hidden_norm(apply(self.fc, self.join(features)))
        layout = Layout.of(len(context), cache[0].capacity, start, num_valid)
        pairs = zip(self.layers, cache, strict=True)
        return tuple(layer.self_attn.write(context, own, layout) for layer, own in pairs)

    def embed(self, embeddings: Embeddings, anchor: Int[Array, ""]) -> Float[Array, "size hidden"]:
        embedded = super().embed(embeddings, anchor)
        if (own := vars(self).get("mask_embedding")) is None:
            return embedded
        is_mask = self.block.tokens(anchor) == self.block.mask_token
        return jnp.where(is_mask[:, None], own[...][None].astype(embedded.dtype), embedded)

    def read_block(
        self, cache: Cache, embedded: Float[Array, "size hidden"], anchor: Int[Array, ""]
    ) -> tuple[Float[Array, "size hidden"], Cache]:
        def layout_of(reach: Any, within: Any) -> Layout:
            branches = Branches(jnp.int32(0), jnp.arange(len(within)), within)
            layout = Layout.of(len(within), cache[0].capacity, anchor, None, branches)
            return layout._replace(window=None if reach is None else reach + within.sum(axis=1))

        return self._run_layers(cache, embedded, layout_of)

    def read_blocks(
        self, features: list[Array], embedded: Float[Array, "n size hidden"], anchors: Array
    ) -> Float[Array, "n size hidden"]:
        length, (count, size, _) = len(features[0]), embedded.shape
        cache = self.write_context(self.init_cache(length + count * size), features, 0)
        own = anchors.repeat(size)
        behind, positions = (
            own[:, None] - jnp.arange(length)[None],
            own + np.tile(range(size), count),
        )

        is_own = np.kron(np.eye(count, dtype=bool), np.ones((size, size), bool))

        def layout_of(reach: Any, within: Any) -> Layout:
            farthest = length if reach is None else jnp.tile(reach, count)[:, None]
            context = (behind > 0) & (behind <= farthest)
            mask = jnp.hstack([context, is_own & jnp.tile(within, (count, count))])
            branches = Branches(jnp.int32(length), positions, mask)
            return Layout.of(count * size, cache[0].capacity, length, None, branches)

        states, _ = self._run_layers(cache, embedded.reshape(count * size, -1), layout_of)
        return states.reshape(embedded.shape)

    @classmethod
    def announced_by(cls, saved: Json) -> bool:
        if "speculators_model_type" in saved:
            return saved["speculators_model_type"] == cls.kind
        return any(architectures_of(saved) == [name] for name in cls.architectures)

    @classmethod
    def restore(cls, saved: Json, tensors: Tensors, target: LanguageModel) -> Self:
        config = cls.config_class.from_json(saved)
        size, tensors = read_draft_vocab(saved, tensors, config.layers.vocab_size)
        own = {"draft_vocab_size": size, "own_embedding": "embed_tokens.weight" in tensors}
        config = dataclasses.replace(config, **own)
        head = filled(lambda rngs: cls(config, dtype=target.dtype, rngs=rngs), tensors, saved=saved)
        head.check_vocab(config.layers.vocab_size)
        return head

    def export(self) -> tuple[Json, dict[str, np.ndarray]]:
        tensors = self.tensors_with_t2d(self.config.layers.vocab_size)
        tensors.pop("mask_embedding", None)  # it has a file of its own
        return self.config.to_json(), tensors

    def read_other_files(self, checkpoint: Checkpoint) -> None:
        config, name = self.config, mask_embedding.FILE
        if self.reads_mask_file and (path := checkpoint.fetch(name) / name).is_file():
            embedding = mask_embedding.read(path, config.mask_token, config.layers.hidden_size)
            self.mask_embedding = Buffer(jnp.asarray(embedding, dtype_of(self)))

    def write_other_files(self, folder: Path) -> list[Path]:
        if (own := vars(self).get("mask_embedding")) is None:
            return []
        path = folder / mask_embedding.FILE
        mask_embedding.write(path, self.config.mask_token, np.array(own[...], np.float32))
        return [path]

    @classmethod
    def _new_options(cls, target: LanguageModel) -> Json:
        return {}

    def _layer(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> Layer:
        return Layer(config, 0, dtype, rngs)

    def _run_layers(
        self,
        cache: Cache,
        x: Float[Array, "T hidden"],
        layout_of: Callable[[Any, Any], Layout],
    ) -> tuple[Float[Array, "T hidden"], Cache]:
        """The blocks' entries in the cache are scratch, past the context."""
        caches = []
        for number, (layer, own) in enumerate(zip(self.layers, cache, strict=True)):
            x, own = layer(x, own, layout_of(*self._seen_in(number)))
            caches.append(own)
        return self.norm(x), tuple(caches)

    def _seen_in(self, layer: int) -> tuple[Int[Array, " size"] | None, Bool[Array, "size size"]]:
        """How many context positions each slot sees, if not all; and which slots it sees."""
        config, slots = self.config, jnp.arange(self.config.block_size)
        distances, window = slots[:, None] - slots[None], config.layers.window_of(layer)
        within = (distances >= 0) | (layer not in config.causal_layers)
        if window is None:
            return None, within
        if config.window_from_anchor:
            return jnp.full_like(slots, window), within
        return jnp.maximum(window - 1 - slots, 0), within & (abs(distances) < window)
