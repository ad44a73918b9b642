"""The names that DeepSeek gives V4's tensors."""

import re

import numpy as np

from jaxspec.models.checkpoints.storage import unstack_experts

# Theirs, and ours. Where two of theirs share one of ours, the later is written.
_PARTS = {
    "embed": "embed_tokens",
    "head": "lm_head",
    "attn": "self_attn",
    "ffn": "mlp",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_sink": "sinks",
    "bias": "e_score_correction_bias",
    "ape": "position_bias",
    "q_norm": "q_a_norm",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_PHRASES = {
    r"hc_(attn|ffn)_": r"\1_hc.",
    r"hc_head(_|\.hc_)": "hc_head.",
    r"(self_attn|compressor)\.norm\.": r"\1.kv_norm.",
    r"indexer\.q_b_proj": "indexer.q_proj",
}


def ours(name: str) -> str:
    name = ".".join(_PARTS.get(part, part) for part in name.removeprefix("model.").split("."))
    for pattern, replacement in _PHRASES.items():
        name = re.sub(pattern, replacement, name)
    return name


def published(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Undoes `ours`, and the stacking of experts, for a layer with no compressor."""
    parts = {ours: theirs for theirs, ours in _PARTS.items()}

    def theirs(name: str) -> str:
        name = ".".join(parts.get(part, part) for part in name.split("."))
        return re.sub(r"(attn|ffn)_hc\.", r"hc_\1_", name).replace("hc_head.", "hc_head_")

    return {theirs(name): tensor for name, tensor in unstack_experts(tensors).items()}
