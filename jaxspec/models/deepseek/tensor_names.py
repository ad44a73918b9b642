"""DeepSeek's checkpoint layout: its names, its separate experts, and its block-scaled FP8."""

import functools
import re
from collections.abc import Callable

import numpy as np

from jaxspec.models.checkpoint import CheckpointError, Tensors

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
_STACKS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def ours(name: str) -> str:
    name = ".".join(_PARTS.get(part, part) for part in name.removeprefix("model.").split("."))
    for pattern, replacement in _PHRASES.items():
        name = re.sub(pattern, replacement, name)
    return name


def published(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Undoes `ours` and `gather` for a layer with no compressor."""
    parts, renamed = {ours: theirs for theirs, ours in _PARTS.items()}, {}
    for name, tensor in tensors.items():
        owner, _, last = name.rpartition(".")
        name = ".".join(parts.get(part, part) for part in name.split("."))
        name = re.sub(r"(attn|ffn)_hc\.", r"hc_\1_", name).replace("hc_head.", "hc_head_")
        if not owner.endswith(".experts"):
            renamed[name] = tensor
            continue
        for number, matrix in enumerate(tensor):
            for label, part in zip(
                _STACKS[last], np.split(matrix, len(_STACKS[last])), strict=True
            ):
                renamed[f"{name.rpartition('.')[0]}.{number}.{label}.weight"] = part
    return renamed


def gather(tensors: Tensors, block: tuple[int, ...]) -> Tensors:
    """Applies scales to their weights, and stacks each layer's experts."""
    gathered = dict(tensors)
    counts: dict[str, int] = {}
    for name, read in tensors.items():
        weight = re.sub(r"\.(scale|weight_scale_inv)$", ".weight", name)
        if weight != name and weight in tensors:
            gathered[weight] = functools.partial(_dequantize, weight, tensors[weight], read, block)
            del gathered[name]
        if expert := re.match(r"(.*\.experts)\.(\d+)\.", name):
            counts[expert[1]] = max(counts.get(expert[1], 0), int(expert[2]) + 1)
    for owner, count in counts.items():
        for stack, labels in _STACKS.items():
            names = [f"{owner}.{i}.{label}.weight" for i in range(count) for label in labels]
            if missing := [name for name in names if name not in gathered]:
                raise CheckpointError(f"the checkpoint lacks tensor {missing[0]}")
            parts = {name: gathered.pop(name) for name in names}
            gathered[f"{owner}.{stack}"] = functools.partial(_stack, parts, count)
    return gathered


def _stack(parts: Tensors, count: int) -> np.ndarray:
    matrices = [read() for read in parts.values()]
    for name, matrix in zip(parts, matrices, strict=True):
        if (matrix.shape, matrix.dtype) != (first := (matrices[0].shape, matrices[0].dtype)):
            raise CheckpointError(
                f"tensor {name} must be like the other experts', {first}; "
                f"got {matrix.shape, matrix.dtype}"
            )
    return np.stack(matrices).reshape(count, -1, matrices[0].shape[-1])


def _dequantize(
    name: str,
    read: Callable[[], np.ndarray],
    read_scales: Callable[[], np.ndarray],
    block: tuple[int, ...],
) -> np.ndarray:
    codes, scales = read(), read_scales()
    if codes.dtype.name != "float8_e4m3fn" or scales.dtype.kind in "iu":
        raise CheckpointError(
            f"tensor {name} has an unsupported format, {codes.dtype} with {scales.dtype} scales; "
            "of the quantised ones only block-scaled FP8 is supported, and not FP4"
        )
    expected = tuple(-(-size // side) for size, side in zip(codes.shape, block, strict=True))
    if scales.shape != expected:
        raise CheckpointError(
            f"the scales of {name} must have shape {expected}; got {scales.shape}"
        )
    rows, columns = (np.arange(size) // side for size, side in zip(codes.shape, block, strict=True))
    return codes.astype(np.float32) * scales.astype(np.float32)[rows][:, columns]
