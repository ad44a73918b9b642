"""EAGLE-3 (Li et al., 2025): one decoder layer over a mix of the target's layers."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.models.checkpoints.checkpoint import CheckpointError, Tensors
from jaxspec.models.checkpoints.config_keys import (
    FLAG,
    SIZE,
    Json,
    architectures_of,
    check_options,
    integer_from,
    list_of,
    read,
    section,
)
from jaxspec.models.deepseek.v32.config import DeepseekV32Config
from jaxspec.models.heads.base import StepwiseHead, in_order, one_stream
from jaxspec.models.heads.config import VERSION, layers_to_json, read_draft_vocab, read_layers
from jaxspec.models.heads.targets import llama_config, takes_llama_layers
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.layers import Linear, apply, dtype_of, norm
from jaxspec.models.llama.config import FIXED, LlamaConfig
from jaxspec.models.llama.layers import Attention, Layout, feed_forward
from jaxspec.models.weights import Buffer, filled
from jaxspec.ops.attention.kv_cache import KVCache
from jaxspec.protocols import Branches

_VARIANTS = "norm_before_fc", "fc_norm", "norm_output", "norm_before_residual"
_ARCHITECTURE = "LlamaForCausalLMEagle3"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_NEW_DRAFT_VOCAB = 8192
_FIXED = FIXED | {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
    "parallel_draft_step": 1,
}


@dataclasses.dataclass(frozen=True)
class Eagle3Config:
    """`draft_vocab_size=None` borrows the target's output layer.

    Attributes:
        sglang_shift: What SGLang adds to the ids in `eagle_config`, for this head's target.
    """

    layer: LlamaConfig
    taps: tuple[int, ...]
    target_hidden_size: int
    draft_vocab_size: int | None = None
    num_target_layers: int | None = None
    own_embedding: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_residual: bool = False
    sglang_shift: int = dataclasses.field(default=1, repr=False)


def default_taps(num_layers: int) -> tuple[int, ...]:
    return min(2, num_layers), num_layers // 2, max(num_layers - 3, 0)


class _Layer(nnx.Module):
    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            norm(config.hidden_size, config.norm_epsilon, dtype, rngs) for _ in range(3)
        )
        self.self_attn = Attention(config, 0, 2 * config.hidden_size, dtype, rngs)
        self.mlp = feed_forward(config, 0, dtype, rngs)


class Eagle3(StepwiseHead):
    kind = "eagle3"

    def __init__(
        self, config: Eagle3Config, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        self.config, self.taps, layer = config, config.taps, config.layer
        hidden, tapped = layer.hidden_size, config.target_hidden_size
        self.fc = Linear(len(self.taps) * tapped, hidden, False, dtype, rngs)
        self.midlayer = _Layer(layer, dtype, rngs)
        self.norm = norm(hidden, layer.norm_epsilon, dtype, rngs)
        if config.norm_before_fc:
            self.input_norm = norm(len(self.taps) * tapped, layer.norm_epsilon, dtype, rngs)
        if config.fc_norm:
            self.fc_norm = nnx.List(
                [norm(tapped, layer.norm_epsilon, dtype, rngs) for _ in self.taps]
            )
        if config.own_embedding:
            self.embed_tokens = nnx.Embed(layer.vocab_size, hidden, param_dtype=dtype, rngs=rngs)
        if config.draft_vocab_size is not None:
            self.lm_head = Linear(hidden, config.draft_vocab_size, False, dtype, rngs)
            self.d2t = Buffer(jnp.zeros(config.draft_vocab_size, jnp.int32))

    @classmethod
    def fits(cls, target: LanguageModel) -> bool:
        return takes_llama_layers(target)

    @classmethod
    def taps_for(cls, target: LanguageModel) -> tuple[int, ...]:
        return default_taps(target.config.num_layers)

    @classmethod
    def for_target(
        cls,
        target: LanguageModel,
        ids_by_frequency: Int[np.ndarray, " vocab"],
        *,
        rngs: nnx.Rngs,
        **changes: Any,
    ) -> Self:
        """Its output layer starts as the target's, for the commonest tokens."""
        sizes, ids = llama_config(target), np.sort(ids_by_frequency[:_NEW_DRAFT_VOCAB])
        layer = sizes.for_head(num_layers=1, qk_norm=False)
        taps = in_order(cls.taps_for(target))
        config = Eagle3Config(layer, taps, sizes.hidden_size, len(ids), sizes.num_layers)
        head = cls(dataclasses.replace(config, **changes), dtype=target.dtype, rngs=rngs)
        head.d2t[...] = jnp.asarray(ids - np.arange(len(ids)), jnp.int32)
        head.lm_head.weight[...] = target.embeddings.output_weight[ids]
        return head

    @property
    def feature_projection(self) -> Linear:
        return self.fc

    def check_target(self, target: LanguageModel) -> None:
        config = self.config
        self.check_made_for(
            target,
            hidden_size=config.target_hidden_size,
            vocab_size=config.layer.vocab_size,
            num_layers=config.num_target_layers,
        )
        if not (config.own_embedding and config.draft_vocab_size):
            self.check_made_for(target, hidden_size=config.layer.hidden_size)

    def init_cache(self, capacity: int) -> tuple[KVCache, Float[Array, " hidden"]]:
        state = jnp.zeros(self.config.layer.hidden_size, dtype_of(self))
        return self.midlayer.self_attn.init_cache(capacity), state

    def project(self, features: list[Array]) -> Float[Array, "T hidden"]:
        if self.config.fc_norm:
            features = [own(one_stream(x)) for own, x in zip(self.fc_norm, features, strict=True)]
        x = self.join(features)
        return apply(self.fc, self.input_norm(x) if self.config.norm_before_fc else x)

    def advance(
        self,
        cache: KVCache,
        embedded: Float[Array, "T hidden"],
        states: Float[Array, "T hidden"],
        start: Int[Array, ""] | int,
        num_valid: Int[Array, ""] | None = None,
        branches: Branches | None = None,
    ) -> tuple[Float[Array, "T hidden"], KVCache]:
        layer, layout = (
            self.midlayer,
            Layout.of(len(states), cache.capacity, start, num_valid, branches),
        )
        normed = layer.hidden_norm(states)
        inputs = jnp.concatenate([layer.input_layernorm(embedded), normed], axis=-1)
        residual = normed if self.config.norm_before_residual else states
        x, cache = layer.self_attn(inputs, cache, layout, residual)
        x = layer.mlp(layer.post_attention_layernorm(x), residual=x)
        return self.norm(x) if self.config.norm_output else x, cache

    def read_out(self, states: Float[Array, "T hidden"]) -> Float[Array, "T hidden"]:
        return states if self.config.norm_output else self.norm(states)

    @classmethod
    def announced_by(cls, saved: Json) -> bool:
        names = " ".join(architectures_of(saved))
        return "Eagle3" in names or (names == "LlamaForCausalLM" and "draft_vocab_size" in saved)

    @classmethod
    def restore(cls, saved: Json, tensors: Tensors, target: LanguageModel) -> Self:
        """From SGLang's layout or that of the `speculators` package."""
        nested, layer = section(saved, "eagle_config"), _read_layer(saved, tensors)
        check_options(saved, _FIXED)
        check_options(nested, _FIXED)
        draft_vocab_size, tensors = read_draft_vocab(saved, tensors, layer.vocab_size)
        taps, is_latent = _read_taps(saved, target), isinstance(target.config, DeepseekV32Config)
        config = Eagle3Config(
            layer,
            taps,
            read(saved, "target_hidden_size", SIZE, None) or layer.hidden_size,
            draft_vocab_size,
            read(saved, "num_target_layers", SIZE, None),
            "embed_tokens.weight" in tensors,
            **{name: read(saved | nested, name, FLAG, False) for name in _VARIANTS},
            sglang_shift=int(not is_latent or taps[0] == 2),
        )
        head = filled(
            lambda rngs: cls(config, dtype=target.dtype, rngs=rngs),
            tensors,
            lambda name: name.removeprefix("model.").replace("layers.0.", "midlayer."),
            saved=saved,
        )
        head.check_vocab(layer.vocab_size)
        return head

    def export(self) -> tuple[Json, dict[str, np.ndarray]]:
        config, tensors = self.config, self.tensors_with_t2d(self.config.layer.vocab_size)
        layer, saved = config.layer, layers_to_json(config.layer)
        if saved["model_type"] == "llama" and layer.hidden_size % layer.num_heads:
            # transformers refuses such a Llama. The engines choose a layer by the architecture.
            saved["model_type"] = "qwen3"
        return saved | {
            "architectures": ["Eagle3Qwen3ForCausalLM" if layer.qk_norm else _ARCHITECTURE],
            "tie_word_embeddings": False,  # or SGLang would drop the head's output layer
            "draft_vocab_size": config.draft_vocab_size,
            "target_hidden_size": config.target_hidden_size,
            "num_target_layers": config.num_target_layers,
            _LAYER_IDS: list(self.taps),  # for vLLM
            "eagle_config": {_LAYER_IDS: [tap - config.sglang_shift for tap in self.taps]},
            **{name: getattr(config, name) for name in _VARIANTS},
        }, tensors


def _read_taps(saved: Json, target: LanguageModel) -> tuple[int, ...]:
    """vLLM names the layers that states enter, and SGLang those that they leave."""
    nested = section(saved, "eagle_config")
    entering = read(saved, _LAYER_IDS, list_of(integer_from(-1)), None)
    ids, is_ours = read(nested, _LAYER_IDS, list_of(integer_from(-2)), None), VERSION in saved
    if ids and not (entering and is_ours):
        # For DeepSeek-V3's family SGLang does so only if they start at 1.
        is_latent = isinstance(target.config, DeepseekV32Config)
        are_left = not is_latent or ids[0] == 1 or is_ours
        return tuple(i + are_left for i in ids)
    entering = entering or read(nested, "layer_ids", list_of(integer_from(-1)), None)
    return tuple(entering or default_taps(target.config.num_layers))


def _read_layer(saved: Json, tensors: Tensors) -> LlamaConfig:
    layer = read_layers(saved)
    if layer.num_layers != 1:
        raise CheckpointError(
            f"num_hidden_layers must be 1 in an EAGLE-3 head; got {layer.num_layers}"
        )
    # SpecForge gives a Qwen's model_type to a plain Llama layer, with no biases or QK norms.
    is_qwen = any(
        name.endswith(("_proj.bias", "q_norm.weight", "k_norm.weight")) for name in tensors
    )
    if architectures_of(saved) == [_ARCHITECTURE] and not is_qwen:
        return dataclasses.replace(layer, qkv_bias=layer.output_bias, qk_norm=False)
    return layer
