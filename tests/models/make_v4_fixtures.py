"""Records a tiny DeepSeek-V4 from transformers in `fixtures/`. Run it as `make_fixtures.py` is.

transformers has no MTP head, so one is put together from its layers, in the order of SGLang's.
"""

import copy
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

FOLDER = Path(__file__).parent / "fixtures/deepseek_v4"
CONFIG = {
    "vocab_size": 48,
    "hidden_size": 16,
    "moe_intermediate_size": 8,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "head_dim": 16,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "o_groups": 2,
    "o_lora_rank": 8,
    "index_n_heads": 32,
    "index_head_dim": 16,
    "index_topk": 8,
    "sliding_window": 16,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "hc_mult": 2,
    "swiglu_limit": 1.5,
    "max_position_embeddings": 512,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 128,
    },
}


def randomised(module):
    for label, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(1 if "norm" in label else 0, 0.3)
        else:
            tensor[:] = torch.rand(len(tensor), 4).argsort()[:, :2]
    return module


def mtp_head(config):
    config, width, head = copy.deepcopy(config), config.hidden_size, nn.Module()
    config.layer_types, config.mlp_layer_types = ["sliding_attention"], ["moe"]
    head.layer, head.hc_head = v4.DeepseekV4DecoderLayer(config, 0), v4.DeepseekV4HyperHead(config)
    head.enorm, head.hnorm, head.norm = (v4.DeepseekV4RMSNorm(width) for _ in range(3))
    head.e_proj, head.h_proj = (nn.Linear(width, width, bias=False) for _ in range(2))
    return randomised(head)


def mtp_logits(model, head, streams, tokens):
    x = head.e_proj(head.enorm(model.model.embed_tokens(tokens)))[:, :, None]
    positions = torch.arange(tokens.shape[1])[None]
    back = positions.T - positions
    mask = torch.where((back >= 0) & (back < model.config.sliding_window), 0, -torch.inf)
    x = head.layer(
        x + head.h_proj(head.hnorm(streams)),
        position_embeddings={"main": model.model.rotary_emb(x, positions, "main")},
        position_ids=positions,
        attention_mask=mask[None, None],
    )
    return model.lm_head(head.norm(head.hc_head(x)))[0]


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    config = transformers.DeepseekV4Config(**CONFIG, attn_implementation="eager")
    model = randomised(transformers.DeepseekV4ForCausalLM(config).eval())
    tokens, streams, head = torch.randint(48, (1, 300)), [], mtp_head(model.config)
    model.model.hc_head.register_forward_pre_hook(lambda _, inputs: streams.extend(inputs))
    logits = model(tokens).logits[0]
    drafted = mtp_logits(model, head, streams[0][:, :39], tokens[:, 1:40])
    model.save_pretrained(FOLDER)
    np.savez(FOLDER / "expected.npz", tokens=tokens[0], logits=logits, mtp_logits=drafted[-1])
    tensors = {f"mtp.0.{k.removeprefix('layer.')}": v for k, v in head.state_dict().items()}
    safetensors.torch.save_file(tensors, FOLDER / "mtp.safetensors")
