"""DSpark (DeepSeek-AI, 2026): DFlash, with a Markov head that links its drafts, and confidence."""

import dataclasses
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Int

from jaxspec.models.checkpoints.config_keys import COUNT, FLAG, Json, Kind, one_of
from jaxspec.models.heads.dflash import DFlash
from jaxspec.models.heads.dflash_config import DFlashConfig
from jaxspec.models.heads.markov import MARKOV_TYPES, ConfidenceHead, MarkovHead, MarkovLinked
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.llama.config import LlamaConfig

_NEW_RANK = 256
_NEW_WINDOW = 4  # the least in which all three slots see the target's latest state


@dataclasses.dataclass(frozen=True)
class DSparkConfig(DFlashConfig):
    """Its own fields are named as in `config.json`. At a rank of 0 there is no Markov head."""

    architecture: ClassVar[str] = "DSparkDraftModel"
    fixed_keys: ClassVar[Json] = {"projector_type": "dspark"}
    extra_keys: ClassVar[dict[str, Kind]] = {
        "markov_rank": COUNT,
        "markov_head_type": one_of(*MARKOV_TYPES),
        "enable_confidence_head": FLAG,
        "confidence_head_with_markov": FLAG,
    }

    from_anchor: bool = True
    markov_rank: int = 256
    markov_head_type: str = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True

    def to_json(self) -> Json:
        """SpecForge has these fields in `dflash_config`, and the engines at the top level."""
        return super().to_json() | {key: getattr(self, key) for key in self.extra_keys}


class DSpark(MarkovLinked, DFlash):
    kind = "dspark"
    samples_by_default = True
    reads_mask_file = False  # nor do the engines, for this kind
    config_class: ClassVar[Any] = DSparkConfig
    architectures: ClassVar[tuple[str, ...]] = DSparkConfig.architecture, "Qwen3DSparkModel"

    def __init__(self, config: Any, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        vocab, hidden, rank = (
            config.layers.vocab_size,
            config.layers.hidden_size,
            config.markov_rank,
        )
        sizes = vocab, config.draft_vocab_size or vocab, hidden, rank
        self.markov_head = MarkovHead(config.markov_head_type, sizes, dtype, rngs) if rank else None
        inputs = hidden + rank * config.confidence_head_with_markov
        self.confidence_head = (
            ConfidenceHead(inputs, True, dtype, rngs) if config.enable_confidence_head else None
        )

    @classmethod
    def for_target(
        cls,
        target: LanguageModel,
        ids_by_frequency: Int[np.ndarray, " vocab"],
        *,
        rngs: nnx.Rngs,
        **changes: Any,
    ) -> Self:
        head = super().for_target(target, ids_by_frequency, rngs=rngs, **changes)
        head.markov_head.start_from(target.embeddings)  # type: ignore[union-attr]
        return head

    @classmethod
    def _new_layers(cls, target: LanguageModel) -> LlamaConfig:
        """The first sees only the latest states, at full width, and need not learn to find them."""
        layers = super()._new_layers(target)
        return dataclasses.replace(
            layers, num_kv_heads=layers.num_heads, window=_NEW_WINDOW, sliding_layers=(0,)
        )

    @classmethod
    def _new_options(cls, target: LanguageModel) -> Json:
        return {"markov_rank": min(_NEW_RANK, target.config.hidden_size)}
