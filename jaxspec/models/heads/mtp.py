"""Multi-token prediction (DeepSeek-V3, 2024), or NEXTN, with a layer of the Llama family."""

import dataclasses
import re
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.models.checkpoints.checkpoint import CheckpointError, Tensors
from jaxspec.models.checkpoints.config_keys import COUNT, TEXT, Json, check_options, read
from jaxspec.models.checkpoints.storage import unstack_experts
from jaxspec.models.heads.base import StepwiseHead
from jaxspec.models.heads.targets import llama_config
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.layers import Linear, apply, dtype_of, norm
from jaxspec.models.llama.config import LlamaConfig
from jaxspec.models.llama.layers import Layer, Layout
from jaxspec.models.sharding import Splittable, on_shards
from jaxspec.models.weights import shapes_of, split_off_mtp, tensors_of
from jaxspec.protocols import Branches

# The rest of a checkpoint's tensors belong to the layer.
_NAMES = {
    "enorm.weight": "enorm.weight",
    "hnorm.weight": "hnorm.weight",
    "eh_proj.weight": "eh_proj.weight",
    "embed_tokens.weight": "embed_tokens.weight",
    "shared_head.norm.weight": "norm.weight",
    "shared_head.head.weight": "lm_head.weight",
}


class MTP(StepwiseHead, Splittable):
    """`config` is the target's."""

    kind = "mtp"
    taps = (-1,)
    split_axes: ClassVar = LanguageModel.split_axes
    config_class: ClassVar[Any] = LlamaConfig
    layer_class: ClassVar[Any] = Layer

    def __init__(
        self,
        config: Any,
        *,
        own_embedding: bool = False,
        own_head: bool = False,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, hidden = config, config.hidden_size
        self.enorm, self.hnorm, self.norm = (
            norm(hidden, config.norm_epsilon, dtype, rngs) for _ in range(3)
        )
        self.eh_proj = Linear(2 * hidden, hidden, False, dtype, rngs)
        self.layer = self.layer_class(config, config.num_layers, dtype, rngs)
        if own_embedding:
            self.embed_tokens = nnx.Embed(config.vocab_size, hidden, param_dtype=dtype, rngs=rngs)
        if own_head:
            self.lm_head = Linear(hidden, config.vocab_size, False, dtype, rngs)

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"vocab_size": self.config.vocab_size}

    @classmethod
    def fits(cls, target: LanguageModel) -> bool:
        return isinstance(llama_config(target), cls.config_class)

    @classmethod
    def taps_for(cls, target: LanguageModel) -> tuple[int, ...]:
        return cls.taps

    @classmethod
    def for_target(
        cls, target: LanguageModel, ids_by_frequency: Int[np.ndarray, " vocab"], *, rngs: nnx.Rngs
    ) -> Self:
        # A little data cannot train many experts.
        config = llama_config(target)
        dense = (*config.dense_layers, config.num_layers) * bool(config.experts)
        config = dataclasses.replace(config, dense_layers=dense)
        return cls(config, dtype=target.dtype, rngs=rngs)

    def check_target(self, target: LanguageModel) -> None:
        sizes = "hidden_size", "vocab_size", "num_layers"
        self.check_made_for(target, **{name: getattr(self.config, name) for name in sizes})

    def init_cache(self, capacity: int) -> tuple[Any, Float[Array, " hidden"]]:
        state = jnp.zeros(self.config.hidden_size, dtype_of(self))
        return self.layer.self_attn.init_cache(capacity), state

    def advance(
        self,
        cache: Any,
        embedded: Float[Array, "T hidden"],
        states: Float[Array, "T hidden"],
        start: Int[Array, ""] | int,
        num_valid: Int[Array, ""] | None = None,
        branches: Branches | None = None,
    ) -> tuple[Float[Array, "T hidden"], Any]:
        def run(head: Self, cache: Any, embedded: Array, states: Array, layout: Layout) -> Any:
            return head.layer(head.combine(embedded, states), cache, layout)

        layout = Layout.of(len(states), cache.capacity, start, num_valid, branches)
        x, cache = on_shards(run, self, cache, embedded, states, layout)
        return self.norm(x), cache

    def combine(
        self, embedded: Float[Array, "T hidden"], states: Float[Array, "T hidden"]
    ) -> Float[Array, "T hidden"]:
        both = jnp.concatenate([self.enorm(embedded), self.hnorm(states)], axis=-1)
        return apply(self.eh_proj, both)

    @classmethod
    def announced_by(cls, saved: Json) -> bool:
        return announces_mtp(saved, cls.config_class.architectures)

    @classmethod
    def describe(cls, saved: Json, target: LanguageModel, **own: bool) -> Self:
        config = LlamaConfig.from_json(saved, {})
        return shapes_of(lambda rngs: cls(config, **own, dtype=target.dtype, rngs=rngs))

    @classmethod
    def restore(cls, saved: Json, tensors: Tensors, target: LanguageModel) -> Self:
        names = set(map(ours, tensors := mtp_tensors(saved, tensors)))
        own = "embed_tokens.weight" in names, "lm_head.weight" in names
        head = cls.describe(saved, target, own_embedding=own[0], own_head=own[1])
        return head.filled_for(target, saved, tensors, ours)

    def export(self) -> tuple[Json, dict[str, np.ndarray]]:
        published = {own: theirs for theirs, own in _NAMES.items()}
        prefix = f"model.layers.{self.config.num_layers}."
        return self.config.to_json() | {"num_nextn_predict_layers": 1}, {
            prefix + published.get(name, name.removeprefix("layer.")): tensor
            for name, tensor in unstack_experts(tensors_of(self)).items()
        }


def ours(name: str) -> str:
    name = re.sub(r"^(model\.)?layers\.\d+\.", "", name)
    return _NAMES.get(name, f"layer.{name}")


def announces_mtp(saved: Json, architectures: dict[str, str]) -> bool:
    count = read(saved, "num_nextn_predict_layers", COUNT, None)
    return bool(count) and read(saved, "model_type", TEXT, None) in architectures


def mtp_tensors(saved: Json, tensors: Tensors) -> Tensors:
    """The head's tensors, which may be stored beside the target's."""
    check_options(saved, {"num_nextn_predict_layers": 1})
    if not (own := split_off_mtp(tensors, saved)[1]):
        raise CheckpointError("the checkpoint announces an MTP head, and has none of its tensors")
    return own
