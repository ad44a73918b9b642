"""Qwen3.5's shapes and options, read from transformers' `config.json`."""

import dataclasses
from typing import ClassVar

from jaxspec.models.checkpoints import config_keys
from jaxspec.models.checkpoints.checkpoint import CheckpointError
from jaxspec.models.checkpoints.config_keys import (
    POSITIVE,
    SIZE,
    Json,
    one_of,
    per_layer,
    read,
    section,
)
from jaxspec.models.llama.config import LlamaConfig
from jaxspec.utils import checks

# Options that change the result in transformers or an engine, with the one value implemented.
_FIXED = {
    "attn_output_gate": True,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "mamba_ssm_dtype": "float32",
    "use_sliding_window": False,
    "layer_scale": False,
    "linear_allow_neg_eigval": False,
}
# Ours, and their names in `config.json`.
_NAMES = {
    "conv_size": "linear_conv_kernel_dim",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
}
_LAYER_TYPES = "full_attention", "linear_attention"
# The first two place an image's tokens, and change nothing for text.
_OWN_ROPE_KEYS = "mrope_section", "mrope_interleaved", "partial_rotary_factor"


@dataclasses.dataclass(frozen=True, repr=False)
class Qwen35Config(LlamaConfig):
    """Qwen3's options, and those of the Gated DeltaNet in each of the `linear_layers`.

    Attributes:
        rotary_share: Of each attention head's channels, which RoPE turns.
        shared_expert_size: The inner width of the expert that takes every token, if there are any.
        max_rollback: How many tokens a sequence can take back, and so the most drafts in a step.
    """

    architectures: ClassVar[dict[str, str]] = {
        "qwen3_5": "Qwen3_5ForConditionalGeneration",
        "qwen3_5_text": "Qwen3_5ForCausalLM",
        "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    }

    linear_layers: tuple[int, ...] = ()
    conv_size: int = 4
    key_dim: int = 128
    value_dim: int = 128
    key_heads: int = 16
    value_heads: int = 32
    rotary_share: float = 0.25
    shared_expert_size: int = 0
    max_rollback: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.count("max_rollback", self.max_rollback, 1)
        if self.value_heads % self.key_heads:
            raise CheckpointError(
                f"linear_num_key_heads must divide the {self.value_heads} value heads; "
                f"got {self.key_heads}"
            )
        if self.rotary_dim not in range(2, self.head_dim + 1, 2):
            raise CheckpointError(
                f"partial_rotary_factor must give an even number of the {self.head_dim} channels; "
                f"got {self.rotary_share}"
            )

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_share)

    @classmethod
    def from_json(cls, config: Json, generation: Json) -> "Qwen35Config":
        has_experts = "moe" in config_keys.model_type_of(config, cls.architectures)
        # vLLM reads `qkv_bias`, where transformers reads `attention_bias`.
        config_keys.check_options(config, _FIXED | {"qkv_bias": bool(config.get("attention_bias"))})
        read(config, "output_gate_type", one_of("silu", "swish"), None)  # two names for one gate
        rope = section(config, "rope_scaling") or section(config, "rope_parameters")
        as_qwen3 = {"head_dim": 256, "num_key_value_heads": 2 if has_experts else 4} | config
        as_qwen3 |= dict.fromkeys(("architectures", "layer_types", "partial_rotary_factor"))
        as_qwen3 |= {"model_type": "qwen3_moe" if has_experts else "qwen3", "norm_topk_prob": True}
        for key in "rope_scaling", "rope_parameters":
            given = section(config, key)
            as_qwen3[key] = {name: given[name] for name in given if name not in _OWN_ROPE_KEYS}
        shared = read(config, "shared_expert_intermediate_size", SIZE) if has_experts else 0
        if has_experts:  # it has no dense layer, but a draft head needs a size for its own
            as_qwen3.setdefault("intermediate_size", 4 * read(config, "hidden_size", SIZE))
        base = LlamaConfig.from_json(as_qwen3, generation)
        return cls(
            **vars(base),
            **{ours: read(config, name, SIZE, getattr(cls, ours)) for ours, name in _NAMES.items()},
            linear_layers=_read_linear_layers(config, base.num_layers),
            rotary_share=read(config | rope, "partial_rotary_factor", POSITIVE, cls.rotary_share),
            shared_expert_size=shared,
        )

    def to_json(self) -> Json:
        family = "qwen3_5_text" if self.experts is None else "qwen3_5_moe_text"
        saved = super().to_json() | {name: getattr(self, ours) for ours, name in _NAMES.items()}
        if self.experts is not None:
            saved |= {"shared_expert_intermediate_size": self.shared_expert_size}
            del saved["mlp_only_layers"]
        return saved | {
            "architectures": [self.architectures[family]],
            "model_type": family,
            "layer_types": [_LAYER_TYPES[i in self.linear_layers] for i in range(self.num_layers)],
            "rope_parameters": self.rope.to_json() | {"partial_rotary_factor": self.rotary_share},
        }


def _read_linear_layers(config: Json, count: int) -> tuple[int, ...]:
    if config.get("layer_types") is None:
        interval = read(config, "full_attention_interval", SIZE, 4)
        return tuple(i for i in range(count) if (i + 1) % interval)
    types = per_layer(config, "layer_types", count, *_LAYER_TYPES)
    return tuple(i for i in range(count) if types[i] == _LAYER_TYPES[1])
