"""Qwen3.5's MTP head: one more layer of full attention."""

import dataclasses
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Int

from jaxspec.models.checkpoints.checkpoint import CheckpointError, Tensors
from jaxspec.models.checkpoints.config_keys import COUNT, TEXT, Json, check_options, read
from jaxspec.models.checkpoints.storage import unstack_experts
from jaxspec.models.heads.config import VERSION
from jaxspec.models.heads.mtp import MTP
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.qwen.config import Qwen35Config
from jaxspec.models.qwen.layers import Layer, Norm
from jaxspec.models.weights import shapes_of, tensors_of

# The checkpoints' prefixes, and ours.
_NAMES = {
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.fc.": "eh_proj.",
    "mtp.layers.0.": "layer.",
    "mtp.norm.": "norm.",
}
_FIXED = {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}


class Qwen35MTP(MTP):
    """`config` is the target's."""

    config_class: ClassVar[Any] = Qwen35Config
    layer_class: ClassVar[Any] = Layer
    enorm: Any
    hnorm: Any
    norm: Any

    def __init__(self, config: Any, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        self.enorm, self.hnorm, self.norm = (
            Norm(config.hidden_size, config.norm_epsilon, dtype) for _ in range(3)
        )

    @classmethod
    def for_target(
        cls, target: LanguageModel, ids_by_frequency: Int[np.ndarray, " vocab"], *, rngs: nnx.Rngs
    ) -> Self:
        # A little data cannot train many experts.
        config = dataclasses.replace(target.config, experts=None, shared_expert_size=0)
        return cls(config, dtype=target.dtype, rngs=rngs)

    @classmethod
    def announced_by(cls, saved: Json) -> bool:
        is_ours = read(saved, "model_type", TEXT, None) in Qwen35Config.architectures
        return is_ours and bool(read(saved, "mtp_num_hidden_layers", COUNT, None))

    @classmethod
    def serves_another_model(cls, saved: Json, target_config: Any) -> bool:
        own, is_alone = Qwen35Config.from_json(saved, {}), VERSION in saved
        sizes = [(each.hidden_size, each.num_layers) for each in (own, target_config)]
        return not is_alone and sizes[0] != sizes[1]

    @classmethod
    def describe(cls, saved: Json, target: LanguageModel, **_: bool) -> Self:
        check_options(saved, _FIXED)
        config = Qwen35Config.from_json(saved, {})
        return shapes_of(lambda rngs: cls(config, dtype=target.dtype, rngs=rngs))

    @classmethod
    def restore(cls, saved: Json, tensors: Tensors, target: LanguageModel) -> Self:
        if not (own := {name: get for name, get in tensors.items() if name.startswith("mtp.")}):
            raise CheckpointError(
                "the checkpoint announces an MTP head, and has none of its tensors"
            )
        head = cls.describe(saved, target)
        return head.filled_for(target, saved, own, lambda name: _renamed(name, _NAMES))

    def export(self) -> tuple[Json, dict[str, np.ndarray]]:
        published, tensors = {v: k for k, v in _NAMES.items()}, unstack_experts(tensors_of(self))
        return self.config.to_json() | _FIXED, {
            _renamed(name, published): tensor for name, tensor in tensors.items()
        }


def _renamed(name: str, prefixes: dict[str, str]) -> str:
    old = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
    return prefixes.get(old, "") + name.removeprefix(old)
