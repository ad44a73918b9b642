"""DeepSeek-V4's MTP head: one sliding-window layer over the target's hyper-connection streams."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.dispatch import Implementation
from jaxspec.models.checkpoints.checkpoint import CheckpointError, Tensors
from jaxspec.models.checkpoints.config_keys import COUNT, FLAG, Json, read
from jaxspec.models.deepseek.v4 import tensor_names
from jaxspec.models.deepseek.v4.attention import AttentionCache
from jaxspec.models.deepseek.v4.config import DeepseekV4Config, read_ratios
from jaxspec.models.deepseek.v4.hyper_connections import Merge
from jaxspec.models.deepseek.v4.model import DeepseekV4, Layer
from jaxspec.models.heads.base import Head, StepwiseHead
from jaxspec.models.heads.mtp import announces_mtp, mtp_tensors
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.layers import Linear, apply, apply_norm, dtype_of, norm
from jaxspec.models.sharding import on_shards
from jaxspec.models.weights import shapes_of, tensors_of
from jaxspec.protocols import Branches

_OUTSIDE_THE_LAYER = "enorm", "hnorm", "norm", "e_proj", "h_proj", "hc_head"


class DeepseekMTP(StepwiseHead):
    """`config` is the target's. With `zero_first_embedding`, entry 0 has none, as in vLLM."""

    kind = "mtp"
    reads_trees = False

    def __init__(
        self,
        config: DeepseekV4Config,
        *,
        zero_first_embedding: bool = True,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.taps, hidden = config, (config.num_layers,), config.hidden_size
        self.zero_first_embedding = zero_first_embedding
        self.enorm, self.hnorm, self.norm = (
            norm(hidden, config.norm_epsilon, dtype, rngs) for _ in range(3)
        )
        self.e_proj, self.h_proj = (Linear(hidden, hidden, False, dtype, rngs) for _ in range(2))
        self.layer = Layer(config, 0, False, dtype, implementation, rngs)
        self.hc_head = Merge(config, rngs)

    @classmethod
    def fits(cls, target: LanguageModel) -> bool:
        return isinstance(target.config, DeepseekV4Config)

    @classmethod
    def taps_for(cls, target: LanguageModel) -> tuple[int, ...]:
        return (target.config.num_layers,)

    @classmethod
    def for_target(
        cls, target: LanguageModel, ids_by_frequency: Int[np.ndarray, " vocab"], *, rngs: nnx.Rngs
    ) -> Self:
        # Rounding to FP8 has no gradient.
        return cls(dataclasses.replace(target.config, fp8=False), dtype=target.dtype, rngs=rngs)

    @property
    def max_rollback(self) -> int:
        return self.config.max_rollback

    def check_target(self, target: LanguageModel) -> None:
        check_v4_target(self, self.config, target)

    def init_cache(self, capacity: int) -> tuple[AttentionCache, Float[Array, "N hidden"]]:
        shape = self.config.num_streams, self.config.hidden_size
        return self.layer.self_attn.init_cache(capacity), jnp.zeros(shape, dtype_of(self))

    def advance(
        self,
        cache: AttentionCache,
        embedded: Float[Array, "T hidden"],
        states: Float[Array, "T N hidden"],
        start: Int[Array, ""] | int,
        num_valid: Int[Array, ""] | None = None,
        branches: Branches | None = None,
    ) -> tuple[Float[Array, "T N hidden"], AttentionCache]:
        def run(head: Self, cache: Any, embedded: Array, states: Array, *span: Any) -> Any:
            embedded, states = apply_norm(head.enorm, embedded), apply_norm(head.hnorm, states)
            x = apply(head.e_proj, embedded)[:, None] + apply(head.h_proj, states)
            return head.layer(x, cache, None, *span)

        if self.zero_first_embedding:
            embedded = jnp.where(start + jnp.arange(len(states))[:, None] == 0, 0, embedded)
        return on_shards(run, self, cache, embedded, states, start, num_valid)

    def read_out(self, states: Float[Array, "T N hidden"]) -> Float[Array, "T hidden"]:
        return apply_norm(self.norm, self.hc_head(states))

    @classmethod
    def announced_by(cls, saved: Json) -> bool:
        is_v4 = announces_mtp(saved, DeepseekV4Config.architectures)
        return is_v4 and not read(saved, "dspark_block_size", COUNT, None)

    @classmethod
    def describe(cls, saved: Json, target: LanguageModel) -> Self:
        config = read_head_config(saved, target)
        options: Any = {"dtype": target.dtype, "implementation": target.implementation}
        return shapes_of(lambda rngs: cls(config, **options, rngs=rngs))

    @classmethod
    def restore(cls, saved: Json, tensors: Tensors, target: LanguageModel) -> Self:
        def rename(name: str) -> str | None:
            # DeepSeek's files repeat the target's embedding and output layer here.
            if name.endswith(("mtp.0.emb.tok_emb.weight", "mtp.0.head.weight")):
                return None
            name = tensor_names.ours(name).removeprefix("mtp.0.")
            return name if name.partition(".")[0] in _OUTSIDE_THE_LAYER else f"layer.{name}"

        head, own = cls.describe(saved, target), mtp_tensors(saved, tensors)
        # A head that was saved alone, and without this key, was trained with that embedding.
        is_published = len(own) < len(tensors)
        head.zero_first_embedding = read(saved, "zero_first_embedding", FLAG, is_published)
        return head.filled_for(target, saved, own, rename)

    def export(self) -> tuple[Json, dict[str, np.ndarray]]:
        tensors = {f"mtp.0.{k.removeprefix('layer.')}": v for k, v in tensors_of(self).items()}
        config = self.config.to_json() | {"num_nextn_predict_layers": 1}
        config["zero_first_embedding"] = self.zero_first_embedding
        return config, tensor_names.published(tensors)


def read_head_config(saved: Json, target: LanguageModel) -> DeepseekV4Config:
    _check_is_v4(target)
    config = dataclasses.replace(DeepseekV4Config.from_json(saved, {}), fp8=target.config.fp8)
    if any(ratios := read_ratios(saved, config.num_layers)[config.num_layers :]):
        raise CheckpointError(f"compress_ratios must be 0 for the draft head; got {ratios}")
    return config


def check_v4_target(head: Head, config: DeepseekV4Config, target: LanguageModel) -> None:
    _check_is_v4(target)
    sizes = "hidden_size", "vocab_size", "num_layers", "num_streams"
    head.check_made_for(target, **{name: getattr(config, name) for name in sizes})


def _check_is_v4(target: LanguageModel) -> None:
    if not isinstance(target, DeepseekV4):
        raise CheckpointError(f"the head was made for DeepSeek-V4; got a {type(target).__name__}")
