"""The shapes and options of DeepSeek-V3.2 and GLM-5. The defaults are V3.2's."""

import dataclasses
import math
from typing import ClassVar

import numpy as np
from jax.typing import DTypeLike

from jaxspec.fp8 import formats
from jaxspec.models.checkpoints import config_keys
from jaxspec.models.checkpoints.checkpoint import CheckpointError
from jaxspec.models.checkpoints.config_keys import (
    COUNT,
    EPSILON,
    FLAG,
    POSITIVE,
    SIZE,
    Json,
    Kind,
    check_options,
    list_of,
    one_of,
    per_layer,
    read,
    section,
)
from jaxspec.models.checkpoints.generation import ModelConfig, read_generation
from jaxspec.models.deepseek.indexer import IndexerConfig
from jaxspec.models.experts import ExpertsConfig
from jaxspec.models.rope import Rope

# Ours, and their names in `config.json`, which must have them all.
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "max_length": "max_position_embeddings",
    "num_heads": "num_attention_heads",
    "query_rank": "q_lora_rank",
    "latent_size": "kv_lora_rank",
    "plain_dim": "qk_nope_head_dim",
    "rope_dim": "qk_rope_head_dim",
    "value_dim": "v_head_dim",
    "index_heads": "index_n_heads",
    "index_dim": "index_head_dim",
    "index_top_k": "index_topk",
}
_ROUTING = {
    "count": ("n_routed_experts", SIZE),
    "per_token": ("num_experts_per_tok", SIZE),
    "size": ("moe_intermediate_size", SIZE),
    "normalise": ("norm_topk_prob", FLAG),
    "scale": ("routed_scaling_factor", POSITIVE),
    "num_groups": ("n_group", SIZE),
    "top_groups": ("topk_group", SIZE),
}
# Options that change the result in transformers or an engine, with the one value implemented.
_FIXED = {
    "is_causal": True,
    "per_layer_config": None,
    "hidden_act": "silu",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "moe_router_dtype": "float32",
    "swiglu_limit": None,
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleave": True,
    "mtp_hidden_states_first": False,
}
_PATTERN = Kind('a string of "F" and "S"', lambda x: isinstance(x, str) and set(x) <= set("FS"))
_V32_EXPERTS = ExpertsConfig(256, 8, 2048, 2048, "sigmoid", True, 2.5, 8, 4)


@dataclasses.dataclass(frozen=True, repr=False)
class DeepseekV32Config(ModelConfig):
    """Shapes and options.

    Attributes:
        dense_layers: Those with a plain MLP in place of experts.
        shared_layers: Those with no indexer, which reuse the latest selection.
        shares_between_drafts: The MTP head's later drafts reuse its first one's selection.
        index_interleaved: The indexer's RoPE pairs neighbours, as GLM's does, and not halves.
        mscale_all_dim: Under YaRN, scores grow by (1 + 0.1 * this * ln factor) ** 2.
        fp8: The caches' format: the device's, the one named, or False for the model's dtype.
    """

    architectures: ClassVar[dict[str, str]] = {
        "deepseek_v32": "DeepseekV32ForCausalLM",
        "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    }

    vocab_size: int = 129_280
    hidden_size: int = 7168
    intermediate_size: int = 18_432
    num_layers: int = 61
    max_length: int = 163_840
    norm_epsilon: float = 1e-6
    tied_embeddings: bool = False
    stop_tokens: tuple[int, ...] = ()
    num_heads: int = 128
    query_rank: int = 1536
    latent_size: int = 512
    plain_dim: int = 128
    rope_dim: int = 64
    value_dim: int = 128
    rope: Rope = Rope(10_000.0, "yarn", 40.0, 4096, attention_factor=1.0)  # noqa: RUF009
    mscale_all_dim: float = 1.0
    index_heads: int = 64
    index_dim: int = 128
    index_top_k: int = 2048
    index_interleaved: bool = False
    shared_layers: tuple[int, ...] = ()
    shares_between_drafts: bool = False
    experts: ExpertsConfig = _V32_EXPERTS
    dense_layers: tuple[int, ...] = (0, 1, 2)
    fp8: bool | DTypeLike = True

    def __post_init__(self) -> None:
        formats.check_choice(self.fp8)
        if 0 in self.shared_layers:
            raise CheckpointError("indexer_types must give the first layer an indexer of its own")
        if self.rope_dim % 2 or self.rope_dim > self.index_dim:
            raise CheckpointError(
                f"qk_rope_head_dim must be even and at most index_head_dim; got {self.rope_dim}"
            )
        if self.rope.gain != 1:
            raise CheckpointError(
                "YaRN needs an attention_factor of 1, or equal values of mscale and mscale_all_dim"
            )

    @property
    def fp8_dtype(self) -> np.dtype | None:
        return None if self.fp8 is False else formats.chosen(self.fp8)

    @property
    def attention_scale(self) -> float:
        stretch = 1 if self.rope.rope_type == "default" else max(self.rope.factor, 1)
        gain = 1 + 0.1 * self.mscale_all_dim * math.log(stretch)
        return gain**2 * (self.plain_dim + self.rope_dim) ** -0.5

    @property
    def indexer(self) -> IndexerConfig:
        sizes = self.hidden_size, self.query_rank, self.index_top_k
        return IndexerConfig(
            "glm" if self.index_interleaved else "v3.2",
            *(*sizes, self.rope, self.index_heads, self.index_dim, self.rope_dim),
            fp8=self.fp8 is not False,
            power_of_two=True,
        )

    @classmethod
    def from_json(cls, config: Json, generation: Json) -> "DeepseekV32Config":
        """Reads the contents of `config.json` and `generation_config.json`."""
        is_glm = config_keys.model_type_of(config, cls.architectures) == "glm_moe_dsa"
        check_options(config, _FIXED)
        read(
            config,
            "layer_types",
            list_of(one_of("indexed_attention", "deepseek_sparse_attention")),
            None,
        )
        sizes = {ours: read(config, name, SIZE) for ours, name in _SIZES.items()}
        routing = {ours: read(config, *key) for ours, key in _ROUTING.items()}
        check_options(config, {"num_experts": routing["count"]})
        shared_size = read(config, "n_shared_experts", COUNT) * routing["size"]
        rope, mscale_all_dim = _read_rope(config, sizes["max_length"])
        return cls(
            **sizes,
            norm_epsilon=read(config, "rms_norm_eps", EPSILON, 1e-5 if is_glm else 1e-6),
            tied_embeddings=read(config, "tie_word_embeddings", FLAG, False),
            **read_generation(config, generation),
            rope=rope,
            mscale_all_dim=mscale_all_dim,
            index_interleaved=read(config, "indexer_rope_interleave", FLAG, is_glm),
            shared_layers=_read_shared_layers(config, sizes["num_layers"]),
            shares_between_drafts=read(config, "index_share_for_mtp_iteration", FLAG, False),
            experts=ExpertsConfig(**routing, shared_size=shared_size, scoring="sigmoid"),
            dense_layers=_read_dense_layers(config, sizes["num_layers"]),
        )

    def to_json(self) -> Json:
        family = "glm_moe_dsa" if self.index_interleaved else "deepseek_v32"
        layers, rope = range(self.num_layers), self.rope.to_json()
        if self.mscale_all_dim:
            rope["mscale_all_dim"] = self.mscale_all_dim
        return {
            **{name: getattr(self, ours) for ours, name in _SIZES.items()},
            **{name: getattr(self.experts, ours) for ours, (name, _) in _ROUTING.items()},
            "architectures": [self.architectures[family]],
            "model_type": family,
            "rms_norm_eps": self.norm_epsilon,
            "tie_word_embeddings": self.tied_embeddings,
            "rope_parameters": rope,
            "n_shared_experts": self.experts.shared_size // self.experts.size,
            "mlp_layer_types": ["dense" if i in self.dense_layers else "sparse" for i in layers],
            "indexer_types": ["shared" if i in self.shared_layers else "full" for i in layers],
            "index_share_for_mtp_iteration": self.shares_between_drafts,
        }


def _read_dense_layers(config: Json, count: int) -> tuple[int, ...]:
    if not config.get("mlp_layer_types"):
        return tuple(range(min(count, read(config, "first_k_dense_replace", COUNT, 3))))
    kinds = per_layer(config, "mlp_layer_types", count, "dense", "sparse")
    return tuple(i for i in range(count) if kinds[i] == "dense")


def _read_shared_layers(config: Json, count: int) -> tuple[int, ...]:
    """From a list, else a pattern, else a frequency."""
    key = "indexer_types" if config.get("indexer_types") else "index_topk_pattern"
    if isinstance(config.get(key), str) and key == "index_topk_pattern":
        config = {key: [{"F": "full", "S": "shared"}[c] for c in read(config, key, _PATTERN)]}
    if config.get(key) is not None:
        kinds = per_layer(config, key, count, "full", "shared")
        return tuple(i for i in range(count) if kinds[i] == "shared")
    period = read(config, "index_topk_freq", COUNT, None) or 1
    offset = read(config, "index_skip_topk_offset", COUNT, 2)
    return tuple(i for i in range(count) if max(i - offset + 1, 0) % period)


def _read_rope(config: Json, max_length: int) -> tuple[Rope, float]:
    """DeepSeek puts YaRN's gain into the scores. Equal mscales leave none for the rotation."""
    key = "rope_scaling" if section(config, "rope_scaling") else "rope_parameters"
    given = dict(section(config, key))
    mscale, all_dim = (read(given, name, EPSILON, None) for name in ("mscale", "mscale_all_dim"))
    given |= {"mscale": None, "mscale_all_dim": None}
    if mscale and mscale == all_dim and given.get("attention_factor") is None:
        given["attention_factor"] = 1.0
    return Rope.from_config(config | {key: given}, max_length), all_dim or 0.0
