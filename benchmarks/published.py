"""The settings of published models, from each one's `config.json` on the Hugging Face Hub."""

import json
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxspec.models import memory
from jaxspec.models.checkpoints.checkpoint import Checkpoint
from jaxspec.models.checkpoints.storage import Quantization
from jaxspec.models.heads.loading import announced_head
from jaxspec.models.loading import describe, load_config

FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8"}
FP8 = {"quantization_config": FP8 | {"weight_block_size": [128, 128]}}
YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}

V32 = FP8 | {
    "model_type": "deepseek_v32",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "max_position_embeddings": 163840,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "rope_theta": 10000,
    "rope_scaling": YARN
    | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
    | {"original_max_position_embeddings": 4096},
}
GLM_52 = {key: value for key, value in V32.items() if not key.startswith("rope")} | {
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "max_position_embeddings": 1048576,
    "num_attention_heads": 64,
    "head_dim": 192,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "index_share_for_mtp_iteration": True,
    "indexer_rope_interleave": True,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-05,
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
}
# Its other sizes are the defaults of `DeepseekV4Config`.
V4_FLASH = FP8 | {
    "model_type": "deepseek_v4",
    "expert_dtype": "fp4",
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_nextn_predict_layers": 1,
    "rope_scaling": YARN | {"factor": 16, "original_max_position_embeddings": 65536},
}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "rope_theta": 1000000.0,
}
QWEN35_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "max_position_embeddings": 262144,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_value_heads": 48,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_theta": 10000000, "partial_rotary_factor": 0.25},
}


def first_layers(config: dict[str, Any], count: int) -> dict[str, Any]:
    config = config | {"num_hidden_layers": count}
    if "compress_ratios" in config:  # the last is the MTP head's
        config["compress_ratios"] = [*config["compress_ratios"][:count], 0]
    return config


def folder_with(config: dict[str, Any], folder: Path) -> Path:
    """A checkpoint without its weights."""
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def shapes_of(config: dict[str, Any]) -> tuple[Any, Any]:
    """A model and its MTP head as `load` would give them on a GPU, with shapes for arrays."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint(folder_with(config, Path(folder)))
        target = describe(checkpoint, load_config(checkpoint), jnp.bfloat16)
    head = announced_head(checkpoint).describe(config, target)
    return target, memory.as_stored(head, Quantization.from_json(config))
