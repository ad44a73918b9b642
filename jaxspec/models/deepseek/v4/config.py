"""DeepSeek-V4's shapes and options. The defaults are V4-Flash's."""

import dataclasses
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
    check_options,
    per_layer,
    read,
    section,
)
from jaxspec.models.checkpoints.generation import ModelConfig, read_generation
from jaxspec.models.deepseek.indexer import IndexerConfig
from jaxspec.models.experts import ExpertsConfig
from jaxspec.models.rope import Rope
from jaxspec.utils import checks

# Ours, and their names in `config.json`.
_NAMES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "max_length": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "num_heads": "num_attention_heads",
    "head_dim": "head_dim",
    "rope_dim": "qk_rope_head_dim",
    "latent_size": "q_lora_rank",
    "output_groups": "o_groups",
    "output_rank": "o_lora_rank",
    "window": "sliding_window",
    "index_heads": "index_n_heads",
    "index_dim": "index_head_dim",
    "index_top_k": "index_topk",
    "num_experts": "n_routed_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_size": "moe_intermediate_size",
    "routed_scale": "routed_scaling_factor",
    "swiglu_limit": "swiglu_limit",
    "num_streams": "hc_mult",
    "sinkhorn_steps": "hc_sinkhorn_iters",
    "stream_epsilon": "hc_eps",
}
# The rest are sizes.
_KINDS = {
    "norm_epsilon": EPSILON,
    "stream_epsilon": EPSILON,
    "tied_embeddings": FLAG,
    "routed_scale": POSITIVE,
    "swiglu_limit": POSITIVE,
}
# Options that change the result in transformers or an engine, with the one value implemented.
_FIXED = {
    "is_causal": True,
    "per_layer_config": None,
    "hidden_act": "silu",
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "num_key_value_heads": 1,
    "attention_bias": False,
    "mlp_bias": False,
    "hc_pre_from_prev_sublayer": False,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
    "compress_rate_csa": 4,
    "compress_rate_hca": 128,
    "rope_interleave": True,
    "index_topk_freq": 1,
    "index_topk_pattern": None,
    "indexer_types": None,
}
_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}


@dataclasses.dataclass(frozen=True, repr=False)
class DeepseekV4Config(ModelConfig):
    """Shapes and options.

    Attributes:
        ratios: For each layer, the tokens in a compressed entry: 4 (with an indexer), 128, or 0
            for a window alone.
        hash_layers: Those that choose experts by the token's id.
        fp8: The caches' format: the device's, the one named, or False for the model's dtype.
        max_rollback: The longest draft. It sizes the rings of recent tokens.
    """

    architectures: ClassVar[dict[str, str]] = {
        "deepseek_v4": "DeepseekV4ForCausalLM",
        "deepseek_ref": "DeepseekV4ForCausalLM",  # SGLang's repacks
    }

    ratios: tuple[int, ...]
    hash_layers: tuple[int, ...] = (0, 1, 2)
    vocab_size: int = 129_280
    hidden_size: int = 4096
    max_length: int = 2**20
    norm_epsilon: float = 1e-6
    tied_embeddings: bool = False
    stop_tokens: tuple[int, ...] = ()
    num_heads: int = 64
    head_dim: int = 512
    rope_dim: int = 64
    latent_size: int = 1024
    output_groups: int = 8
    output_rank: int = 1024
    window: int = 128
    window_rope: Rope = dataclasses.field(default_factory=Rope)
    compressed_rope: Rope = Rope(160_000.0, "yarn", 16.0, 65_536, attention_factor=1.0)  # noqa: RUF009
    index_heads: int = 64
    index_dim: int = 128
    index_top_k: int = 512
    num_experts: int = 256
    experts_per_token: int = 6
    expert_size: int = 2048
    routed_scale: float = 1.5
    swiglu_limit: float = 10.0
    num_streams: int = 4
    sinkhorn_steps: int = 20
    stream_epsilon: float = 1e-6
    fp8: bool | DTypeLike = True
    max_rollback: int = 63

    def __post_init__(self) -> None:
        for ratio in self.ratios:
            checks.option("a compression ratio", ratio, tuple(_RATIOS.values()))
        formats.check_choice(self.fp8)
        checks.count("max_rollback", self.max_rollback, 0)
        if self.compressed_rope.gain != 1 or self.window_rope.gain != 1:
            raise CheckpointError("a RoPE attention_factor other than 1 is not supported")

    @property
    def num_layers(self) -> int:
        return len(self.ratios)

    @property
    def fp8_dtype(self) -> np.dtype | None:
        return None if self.fp8 is False else formats.chosen(self.fp8)

    @property
    def experts(self) -> ExpertsConfig:
        sizes = self.num_experts, self.experts_per_token, self.expert_size, self.expert_size
        return ExpertsConfig(
            *sizes, "sqrtsoftplus", scale=self.routed_scale, limit=self.swiglu_limit
        )

    @property
    def indexer(self) -> IndexerConfig:
        sizes = self.hidden_size, self.latent_size, self.index_top_k
        heads = self.index_heads, self.index_dim, self.rope_dim
        options = {"fp8": self.fp8 is not False, "norm_epsilon": self.norm_epsilon}
        return IndexerConfig("v4", *sizes, self.compressed_rope, *heads, **options)  # type: ignore[arg-type]

    @classmethod
    def from_json(cls, config: Json, generation: Json) -> "DeepseekV4Config":
        """Reads DeepSeek's `config.json` or transformers'."""
        config_keys.model_type_of(config, cls.architectures)
        check_options(config, _FIXED)
        given = {
            ours: read(config, name, _KINDS.get(ours, SIZE), getattr(cls, ours))
            for ours, name in _NAMES.items()
        }
        if factor := read(config, "partial_rotary_factor", POSITIVE, None):
            given["rope_dim"] = int(factor * given["head_dim"])
        count = read(config, "num_hidden_layers", SIZE)
        window_rope, compressed_rope = _read_ropes(config, given)
        return cls(
            ratios=read_ratios(config, count)[:count],
            hash_layers=_read_hash_layers(config, count),
            **read_generation(config, generation),
            window_rope=window_rope,
            compressed_rope=compressed_rope,
            **given,
        )

    def to_json(self) -> Json:
        layers = range(self.num_layers)
        return {name: getattr(self, ours) for ours, name in _NAMES.items()} | {
            "architectures": [self.architectures["deepseek_v4"]],
            "model_type": "deepseek_v4",
            "num_hidden_layers": self.num_layers,
            "compress_ratios": self.ratios,
            "mlp_layer_types": ["hash_moe" if i in self.hash_layers else "moe" for i in layers],
            "rope_parameters": {
                "main": self.window_rope.to_json(),
                "compress": self.compressed_rope.to_json(),
            },
        }


def read_ratios(config: Json, count: int) -> tuple[int, ...]:
    """The compression ratios of the model's `count` layers, and then of any in its MTP head."""
    if config.get("layer_types"):
        return tuple(_RATIOS[kind] for kind in per_layer(config, "layer_types", count, *_RATIOS))
    return tuple(per_layer(config, "compress_ratios", count, *_RATIOS.values()))


def _read_hash_layers(config: Json, count: int) -> tuple[int, ...]:
    if not config.get("mlp_layer_types"):
        return tuple(range(min(count, read(config, "num_hash_layers", COUNT, 3))))
    kinds = per_layer(config, "mlp_layer_types", count, "hash_moe", "moe")
    return tuple(i for i in range(count) if kinds[i] == "hash_moe")


def _read_ropes(config: Json, sizes: Json) -> list[Rope]:
    """For window layers and for compressed ones. In DeepSeek's layout, only those are scaled."""
    given = section(config, "rope_scaling") or section(config, "rope_parameters")
    if "main" not in given:
        theta = read(config, "compress_rope_theta", POSITIVE, 160_000.0)
        given = {"main": {}, "compress": {"attention_factor": 1.0} | given | {"rope_theta": theta}}
    ropes, theta = [], config.get("rope_theta", Rope.rope_theta)
    for name in "main", "compress":
        parameters = dict(read(given, name, config_keys.OBJECT))
        factor = read(parameters, "partial_rotary_factor", POSITIVE, None)
        if factor and int(factor * sizes["head_dim"]) != sizes["rope_dim"]:
            raise CheckpointError(
                f"the {name} RoPE's partial_rotary_factor={factor} must give the model's "
                f"{sizes['rope_dim']} rotary channels"
            )
        own = {"rope_theta": theta, "rope_parameters": parameters | {"partial_rotary_factor": 1}}
        ropes.append(Rope.from_config(own, sizes["max_length"]))
    return ropes
