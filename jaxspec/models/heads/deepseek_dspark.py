"""DeepSeek-V4's DSpark head: a few of its sliding-window layers, in the MTP head's place."""

import dataclasses
import re
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.core.rows import Rows
from jaxspec.dispatch import Implementation
from jaxspec.models.checkpoints.checkpoint import CheckpointError, Tensors
from jaxspec.models.checkpoints.config_keys import COUNT, SIZE, Json, check_options, list_of, read
from jaxspec.models.deepseek.v4 import tensor_names
from jaxspec.models.deepseek.v4.config import DeepseekV4Config
from jaxspec.models.deepseek.v4.hyper_connections import Merge
from jaxspec.models.deepseek.v4.model import Layer
from jaxspec.models.heads.blocks import Block
from jaxspec.models.heads.deepseek_mtp import check_v4_target, read_head_config
from jaxspec.models.heads.markov import ConfidenceHead, MarkovHead, MarkovLinked
from jaxspec.models.heads.mtp import announces_mtp, mtp_tensors
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.layers import Linear, apply, norm
from jaxspec.models.sharding import on_shards
from jaxspec.models.weights import shapes_of, tensors_of

Cache = tuple[Rows, ...]  # each layer's ring of context rows

_WITH_THE_FIRST_LAYER = "main_proj", "main_norm"
_WITH_THE_LAST_LAYER = "norm", "hc_head", "markov_head", "confidence_head"
_NEW_BLOCK_SIZE, _NEW_RANK = 3, 256


@dataclasses.dataclass(frozen=True)
class DeepseekDSparkConfig:
    """`model` is the target's. Every slot of a block predicts the next token."""

    model: DeepseekV4Config
    taps: tuple[int, ...]
    block_size: int
    mask_token: int
    markov_rank: int = 256
    num_layers: int = 3


class DeepseekDSpark(MarkovLinked):
    kind = "dspark"

    def __init__(
        self,
        config: DeepseekDSparkConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.taps, model = config, config.taps, config.model
        hidden, vocab, rank = model.hidden_size, model.vocab_size, config.markov_rank
        self.main_proj = Linear(len(self.taps) * hidden, hidden, False, dtype, rngs)
        self.main_norm, self.norm = (
            norm(hidden, model.norm_epsilon, dtype, rngs) for _ in range(2)
        )
        self.layers = nnx.List(
            [Layer(model, 0, False, dtype, implementation, rngs) for _ in range(config.num_layers)]
        )
        self.hc_head = Merge(model, rngs)
        self.markov_head = MarkovHead("vanilla", (vocab, vocab, hidden, rank), dtype, rngs)
        self.confidence_head = ConfidenceHead(hidden + rank, False, dtype, rngs)

    @classmethod
    def fits(cls, target: LanguageModel) -> bool:
        return isinstance(target.config, DeepseekV4Config)

    @classmethod
    def taps_for(cls, target: LanguageModel) -> tuple[int, ...]:
        return tuple(range(1, target.config.num_layers + 1)[-3:])

    @classmethod
    def for_target(
        cls,
        target: LanguageModel,
        ids_by_frequency: Int[np.ndarray, " vocab"],
        *,
        rngs: nnx.Rngs,
        **changes: Any,
    ) -> Self:
        """The rarest token serves as its mask. SGLang expects a layer for each tap."""
        model = dataclasses.replace(target.config, fp8=False)  # rounding has no gradient
        taps, block = cls.taps_for(target), (_NEW_BLOCK_SIZE, int(ids_by_frequency[-1]))
        config = DeepseekDSparkConfig(model, taps, *block, _NEW_RANK, num_layers=len(taps))
        return cls(dataclasses.replace(config, **changes), dtype=target.dtype, rngs=rngs)

    @property
    def feature_projection(self) -> Linear:
        return self.main_proj

    @property
    def max_rollback(self) -> int:
        return self.config.model.max_rollback

    @property
    def block(self) -> Block:
        return Block(self.config.block_size, self.config.mask_token, from_anchor=True)

    def check_target(self, target: LanguageModel) -> None:
        check_v4_target(self, self.config.model, target)

    def init_cache(self, capacity: int) -> Cache:
        return tuple(layer.self_attn.init_cache(capacity).window for layer in self.layers)

    def write_context(
        self, cache: Cache, features: list[Array], start: Any, num_valid: Any
    ) -> Cache:
        def write(layer: Layer, ring: Rows, *arguments: Any) -> tuple[None, Rows]:
            return None, layer.self_attn.write_context(ring, *arguments)

        arguments = self.main_norm(apply(self.main_proj, self.join(features))), start, num_valid
        pairs = zip(self.layers, cache, strict=True)
        return tuple(on_shards(write, layer, ring, *arguments)[1] for layer, ring in pairs)

    def read_block(
        self, cache: Cache, embedded: Float[Array, "size hidden"], anchor: Int[Array, ""]
    ) -> tuple[Float[Array, "size hidden"], Cache]:
        return self._run_layers(cache, embedded[None], anchor[None])[0], cache

    def read_blocks(
        self, features: list[Array], embedded: Float[Array, "n size hidden"], anchors: Array
    ) -> Float[Array, "n size hidden"]:
        length = len(features[0])
        cache = tuple(layer.self_attn.row_format.empty(length) for layer in self.layers)
        return self._run_layers(self.write_context(cache, features, 0, length), embedded, anchors)

    def read_out(self, states: Float[Array, "T hidden"]) -> Float[Array, "T hidden"]:
        return self.norm(states)

    @classmethod
    def announced_by(cls, saved: Json) -> bool:
        is_v4 = announces_mtp(saved, DeepseekV4Config.architectures)
        return is_v4 and bool(read(saved, "dspark_block_size", COUNT, None))

    @classmethod
    def describe(cls, saved: Json, target: LanguageModel) -> Self:
        check_options(saved, {"sample_from_anchor": True, "enable_confidence_head": True})
        model, mask = read_head_config(saved, target), read(saved, "dspark_noise_token_id", COUNT)
        if mask >= model.vocab_size:
            raise CheckpointError(
                f"dspark_noise_token_id must be below {model.vocab_size}; got {mask}"
            )
        config = DeepseekDSparkConfig(
            model,
            tuple(i + 1 for i in read(saved, "dspark_target_layer_ids", list_of(COUNT))),
            read(saved, "dspark_block_size", SIZE),
            mask,
            read(saved, "dspark_markov_rank", SIZE),
            read(saved, "n_mtp_layers", SIZE, None) or DeepseekDSparkConfig.num_layers,
        )
        options: Any = {"dtype": target.dtype, "implementation": target.implementation}
        return shapes_of(lambda rngs: cls(config, **options, rngs=rngs))

    @classmethod
    def restore(cls, saved: Json, tensors: Tensors, target: LanguageModel) -> Self:
        def rename(name: str) -> str:
            outside = "|".join(_WITH_THE_FIRST_LAYER + _WITH_THE_LAST_LAYER)
            name = re.sub(rf"^mtp\.\d+\.(?=({outside})\.)", "", tensor_names.ours(name))
            return re.sub(r"^mtp\.", "layers.", name)

        head = cls.describe(saved, target)
        return head.filled_for(target, saved, mtp_tensors(saved, tensors), rename)

    def export(self) -> tuple[Json, dict[str, np.ndarray]]:
        def stored(name: str) -> str:
            if name.startswith("layers."):
                return name.replace("layers", "mtp", 1)
            is_last = name.partition(".")[0] in _WITH_THE_LAST_LAYER
            return f"mtp.{is_last * (config.num_layers - 1)}.{name}"

        config = self.config
        return config.model.to_json() | {
            "num_nextn_predict_layers": 1,
            "n_mtp_layers": config.num_layers,
            "dspark_block_size": config.block_size,
            "dspark_noise_token_id": config.mask_token,
            "dspark_target_layer_ids": [tap - 1 for tap in self.taps],
            "dspark_markov_rank": config.markov_rank,
        }, tensor_names.published({stored(k): v for k, v in tensors_of(self).items()})

    def _run_layers(
        self, cache: Cache, embedded: Float[Array, "n size hidden"], anchors: Int[Array, " n"]
    ) -> Float[Array, "n size hidden"]:
        def run(layer: Layer, ring: Rows, x: Array, anchors: Array) -> tuple[Array, Rows]:
            return layer.around(lambda x: (layer.self_attn.read_blocks(ring, x, anchors), ring), x)

        x = embedded.reshape(-1, 1, embedded.shape[2]).repeat(self.config.model.num_streams, axis=1)
        for layer, ring in zip(self.layers, cache, strict=True):
            x, _ = on_shards(run, layer, ring, x, anchors)
        return self.hc_head(x).reshape(embedded.shape)
