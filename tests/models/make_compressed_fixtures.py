"""Records a tiny mixture of experts as compressed-tensors stores it, and as it decompresses it.

Run it as `make_fixtures.py` is, with compressed-tensors installed too.
"""

from pathlib import Path

import safetensors.torch
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.quantization.utils import calculate_qparams

FOLDER = Path(__file__).parent / "fixtures"
CONFIG = transformers.Qwen3MoeConfig(
    architectures=["Qwen3MoeForCausalLM"],
    dtype="bfloat16",
    vocab_size=16,
    hidden_size=64,
    moe_intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    num_experts=2,
    num_experts_per_tok=2,
    max_position_embeddings=64,
)
FP8, INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}
DYNAMIC, STATIC = FP8 | {"strategy": "token", "dynamic": True}, FP8 | {"strategy": "tensor"}
# For each checkpoint, its groups' targets, weights and activations.
GROUPS = {
    "compressed_fp8": [
        (["re:.*q_proj", "re:.*down_proj"], FP8 | {"strategy": "tensor"}, STATIC),
        (["re:.*v_proj", "re:.*[ep]_proj"], FP8 | {"strategy": "channel"}, DYNAMIC),
        (["Linear"], FP8 | {"strategy": "block", "block_structure": [32, 16]}, None),
    ],
    "compressed_int4": [
        (["re:.*q_proj"], INT4 | {"strategy": "group", "group_size": 32}, None),
        (["re:.*v_proj"], INT4 | {"strategy": "channel", "symmetric": False}, None),
        (["Linear"], INT4 | {"strategy": "group", "group_size": 32, "symmetric": False}, None),
    ],
}


def build():
    """With a `Linear` for each expert's matrix, as llm-compressor makes."""
    model = transformers.Qwen3MoeForCausalLM(CONFIG)
    expert = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeMLP
    model.model.layers[0].mlp.experts = torch.nn.ModuleList(expert(CONFIG, 32) for _ in range(2))
    for weight in model.parameters():
        weight.data = torch.randn(weight.shape) * 0.3 + 0.1
    return model.to(torch.bfloat16).requires_grad_(False)


def calibrate(layer):
    """From the least and the greatest of the weights that share each scale."""
    rows, columns = torch.atleast_2d(layer.weight_scale).shape
    blocks = layer.weight.reshape(rows, len(layer.weight) // rows, columns, -1)
    limits = blocks.amin((1, 3)), blocks.amax((1, 3))
    scales, zeros = calculate_qparams(*limits, layer.quantization_scheme.weights)
    for name, value in {"weight_scale": scales, "weight_zero_point": zeros}.items():
        if hasattr(layer, name):
            getattr(layer, name).data.copy_(value.reshape(layer.weight_scale.shape))
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(0.02)


def record(name, groups):
    torch.manual_seed(0)
    model, folder = build(), FOLDER / name
    schemes = {
        f"group_{number}": {"targets": targets, "weights": weights, "input_activations": inputs}
        for number, (targets, weights, inputs) in enumerate(groups)
    }
    config = ct.QuantizationConfig(config_groups=schemes, ignore=["lm_head", "re:.*k_proj$"])
    ct.apply_quantization_config(model, config)
    layers = {name: x for name, x in model.named_modules() if hasattr(x, "quantization_scheme")}
    for layer in layers.values():
        calibrate(layer)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    CONFIG.save_pretrained(folder)
    compressor.update_config(str(folder))
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    compressor.decompress_model(model)
    values = {f"{name}.weight": layer.weight for name, layer in layers.items()}
    safetensors.torch.save_file(values, folder / "expected.safetensors")


if __name__ == "__main__":
    for name, groups in GROUPS.items():
        record(name, groups)
