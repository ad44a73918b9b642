"""The Llama family's shapes and options, read from transformers' `config.json`."""

import dataclasses
from typing import Any, ClassVar

from jaxspec.fp8 import formats
from jaxspec.models.checkpoints import config_keys
from jaxspec.models.checkpoints.checkpoint import CheckpointError
from jaxspec.models.checkpoints.config_keys import (
    COUNT,
    EPSILON,
    FLAG,
    SIZE,
    Json,
    list_of,
    per_layer,
    read,
    section,
)
from jaxspec.models.checkpoints.generation import ModelConfig, read_generation
from jaxspec.models.experts import ExpertsConfig
from jaxspec.models.rope import Rope
from jaxspec.utils import checks

# Options that change the result in transformers or an engine, with the one value implemented.
FIXED = {
    "hidden_act": "silu",
    "per_layer_config": None,
    "is_causal": True,
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "rope_interleaved": False,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "logit_scale": 1,
    "final_logit_softcapping": None,
}
# Where transformers' defaults differ between the families.
_DEFAULTS: dict[str, Json] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "smollm3": {"num_key_value_heads": 4, "tie_word_embeddings": True, "sliding_window": None},
    "qwen3": {"head_dim": 128},
}
LAYER_TYPES = FULL, SLIDING = "full_attention", "sliding_attention"
_EXPERT_SIZES = {
    "count": "num_experts",
    "per_token": "num_experts_per_tok",
    "size": "moe_intermediate_size",
}


@dataclasses.dataclass(frozen=True, repr=False)
class LlamaConfig(ModelConfig):
    """Llama 2 and 3 and SmolLM2; with `qkv_bias`, Qwen2; with `qk_norm`, Qwen3.

    With `experts` too it is Qwen3-MoE, in which only the `dense_layers` have a plain MLP. Mistral
    has `sliding_layers`, whose tokens see only the last `window`. SmolLM3 has `nope_layers`, which
    have no RoPE. `kv_dtype` is "fp8" to keep the cache in the device's format, or a format's name.
    """

    architectures: ClassVar[dict[str, str]] = {
        "llama": "LlamaForCausalLM",
        "mistral": "MistralForCausalLM",
        "smollm3": "SmolLM3ForCausalLM",
        "qwen2": "Qwen2ForCausalLM",
        "qwen3": "Qwen3ForCausalLM",
        "qwen3_moe": "Qwen3MoeForCausalLM",
    }

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_length: int = 2048
    rope: Rope = dataclasses.field(default_factory=Rope)
    norm_epsilon: float = 1e-6
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False
    stop_tokens: tuple[int, ...] = ()
    experts: ExpertsConfig | None = None
    dense_layers: tuple[int, ...] = ()
    window: int | None = None
    sliding_layers: tuple[int, ...] = ()
    nope_layers: tuple[int, ...] = ()
    kv_dtype: str | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise CheckpointError(
                f"{self.num_heads} attention heads cannot share {self.num_kv_heads} key heads"
            )
        checks.option("kv_dtype", self.kv_dtype, (None, "fp8", formats.FN.name, formats.FNUZ.name))
        if self.head_dim % 2:
            raise CheckpointError(f"head_dim must be even for RoPE; got {self.head_dim}")

    @classmethod
    def from_json(cls, config: Json, generation: Json) -> "LlamaConfig":
        """Reads the contents of `config.json` and `generation_config.json`."""
        family = config_keys.model_type_of(config, cls.architectures)
        config_keys.check_options(config := _DEFAULTS.get(family, {}) | config, FIXED)
        max_length = read(config, "max_position_embeddings", SIZE, 32768)
        if family == "smollm3" and "rope_theta" not in section(config, "rope_parameters"):
            config = {"rope_theta": 2e6} | config
        rope = Rope.from_config(config, max_length)
        if rope.rope_type == "yarn":
            # Qwen's users turn YaRN on without raising max_position_embeddings.
            max_length = max(max_length, int(rope.factor * rope.original_max_position_embeddings))
        num_layers = read(config, "num_hidden_layers", SIZE)
        nope_layers = _read_nope_layers(config, num_layers) if family == "smollm3" else ()
        hidden_size = read(config, "hidden_size", SIZE)
        num_heads = read(config, "num_attention_heads", SIZE)
        attention_bias = read(config, "attention_bias", FLAG, False)
        attention_bias &= family not in ("qwen2", "mistral")
        return cls(
            vocab_size=read(config, "vocab_size", SIZE),
            hidden_size=hidden_size,
            intermediate_size=read(config, "intermediate_size", SIZE),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=read(config, "num_key_value_heads", SIZE, None) or num_heads,
            head_dim=read(config, "head_dim", SIZE, None) or hidden_size // num_heads,
            max_length=max_length,
            rope=rope,
            norm_epsilon=read(config, "rms_norm_eps", EPSILON, 1e-6),
            qkv_bias=family == "qwen2" or attention_bias,
            output_bias=attention_bias,
            mlp_bias=read(config, "mlp_bias", FLAG, False) and family in ("llama", "smollm3"),
            qk_norm=family in ("qwen3", "qwen3_moe"),
            tied_embeddings=read(config, "tie_word_embeddings", FLAG, False),
            **read_generation(config, generation),
            nope_layers=nope_layers,
            **_read_window(config, num_layers, max_length, nope_layers),
            **(_read_experts(config) if family == "qwen3_moe" else {}),
        )

    def for_head(self, *, num_layers: int, qk_norm: bool) -> "LlamaConfig":
        """Plain layers of this model's sizes, as published draft heads have."""
        heads = self.num_heads, self.num_kv_heads, self.head_dim
        return LlamaConfig(
            *(self.vocab_size, self.hidden_size, self.intermediate_size, num_layers, *heads),
            max_length=self.max_length,
            rope=self.rope,
            norm_epsilon=self.norm_epsilon,
            qk_norm=qk_norm,
            stop_tokens=self.stop_tokens,
            tokenizer_stops=self.tokenizer_stops,
        )

    def window_of(self, layer: int) -> int | None:
        return self.window if layer in self.sliding_layers else None

    def to_json(self) -> Json:
        family = (
            "qwen3" if self.qk_norm else "qwen2" if self.qkv_bias > self.output_bias else "llama"
        )
        layers, extra = range(self.num_layers), dict[str, Any]()
        if self.sliding_layers:
            extra["layer_types"] = [LAYER_TYPES[i in self.sliding_layers] for i in layers]
            extra |= {"sliding_window": self.window, "use_sliding_window": True}
        if family == "llama" and (self.sliding_layers or self.nope_layers):
            family = "smollm3"  # which has every option of a Llama's
            extra["no_rope_layers"] = [int(i not in self.nope_layers) for i in layers]
        if self.experts is not None:
            family = "qwen3_moe"
            extra |= {name: getattr(self.experts, ours) for ours, name in _EXPERT_SIZES.items()}
            extra["norm_topk_prob"] = self.experts.normalise
            extra["mlp_only_layers"] = self.dense_layers
        return extra | {
            "architectures": [LlamaConfig.architectures[family]],
            "model_type": family,
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.max_length,
            "rope_parameters": self.rope.to_json(),
            "rms_norm_eps": self.norm_epsilon,
            "attention_bias": self.output_bias,
            "mlp_bias": self.mlp_bias,
            "tie_word_embeddings": self.tied_embeddings,
            "eos_token_id": self.stop_tokens,
        }


def _read_experts(config: Json) -> Json:
    if "num_experts" not in config:  # transformers saves it under another name
        config = config | {"num_experts": read(config, "num_local_experts", SIZE)}
    sizes = {ours: read(config, name, SIZE) for ours, name in _EXPERT_SIZES.items()}
    step = read(config, "decoder_sparse_step", SIZE, 1)
    dense = {i for i in range(read(config, "num_hidden_layers", SIZE)) if (i + 1) % step}
    dense |= set(read(config, "mlp_only_layers", list_of(COUNT), None) or ())
    return {
        "experts": ExpertsConfig(**sizes, normalise=read(config, "norm_topk_prob", FLAG, False)),
        "dense_layers": tuple(sorted(dense)),
    }


def _read_nope_layers(config: Json, count: int) -> tuple[int, ...]:
    if config.get("no_rope_layers") is None:
        interval = read(config, "no_rope_layer_interval", SIZE, 4)
        return tuple(range(interval - 1, count, interval))
    has_rope = per_layer(config, "no_rope_layers", count, 0, 1)
    return tuple(i for i in range(count) if not has_rope[i])


def _read_window(config: Json, count: int, max_length: int, nope_layers: tuple[int, ...]) -> Json:
    family, is_on = config["model_type"], read(config, "use_sliding_window", FLAG, None)
    types = None
    if config.get("layer_types") is not None:
        types = per_layer(config, "layer_types", count, *LAYER_TYPES[: 1 + (family != "llama")])
    if family == "llama":  # transformers' cache obeys a window, and its mask does not
        window = read(config, "sliding_window", SIZE, None) if is_on or not types else None
        if window and window < max_length and is_on is not False:
            raise CheckpointError(f"the config option sliding_window={window} is not supported")
        return {}

    window = None
    if is_on or family == "mistral":
        window = read({"sliding_window": 4096} | config, "sliding_window", SIZE, None)
    layers: Any = range(count)
    if types is not None:
        layers = [i for i in layers if types[i] == SLIDING]
        if layers and window is None:
            raise CheckpointError(
                f"layer_types has {SLIDING}, which needs use_sliding_window and a sliding_window"
            )
    elif family == "smollm3":
        layers = nope_layers
    elif window and family in ("qwen2", "qwen3"):
        layers = layers[read(config, "max_window_layers", COUNT, 28) :]
    return {"window": window, "sliding_layers": tuple(layers)} if window and layers else {}
