"""Records a tiny DeepSeek-V4 from transformers in `fixtures/`. Run it as `make_fixtures.py` is.

transformers has no MTP or DSpark head, so they are put together from its layers, as engines do.
"""

import copy
import json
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
        attention_mask={"sliding_attention": mask[None, None]},
    )
    return model.lm_head(head.norm(head.hc_head(x)))[0]


def record_dspark(model, tokens, known=40, rank=6, block=3):
    """The context is given to a layer's attention as its first inputs."""
    width, taps, head = model.config.hidden_size, [], nn.Module()
    head.layers = nn.ModuleList(mtp_head(model.config).layer for _ in range(2))
    head.main_proj, head.proj = (
        nn.Linear(*s, False) for s in ((2 * width, width), (width + rank, 1))
    )
    head.main_norm, head.norm = (v4.DeepseekV4RMSNorm(width) for _ in range(2))
    head.hc_head = v4.DeepseekV4HyperHead(model.config)
    head.markov_w1, head.markov_w2 = nn.Embedding(48, rank), nn.Linear(rank, 48, bias=False)
    for layer in model.model.layers[1:]:
        layer.register_forward_hook(lambda _, __, streams: taps.append(streams.mean(2)))
    model(tokens[:, : known - 1])
    context = randomised(head).main_norm(head.main_proj(torch.cat(taps, -1)))

    ids = torch.cat([tokens[:, :known], torch.full((1, block - 1), 47)], 1)
    x, positions = model.model.embed_tokens(ids), torch.arange(ids.shape[1])[None]
    x = x[:, :, None].repeat(1, 1, model.config.hc_mult, 1)
    mask = torch.where(positions >= known - 1 - model.config.sliding_window, 0, -torch.inf)
    for layer in head.layers:
        layer.input_layernorm.register_forward_hook(
            lambda _, __, normed: torch.cat([context, normed[:, -block:]], 1)
        )
        x = layer(
            x,
            position_embeddings={"main": model.model.rotary_emb(x, positions, "main")},
            position_ids=positions,
            attention_mask={"sliding_attention": mask.expand(1, 1, ids.shape[1], -1)},
        )
    previous, logits, confidences = tokens[0, known - 1], [], []
    for state in head.hc_head(x)[0, -block:]:
        embedded = head.markov_w1(previous)
        logits.append(model.lm_head(head.norm(state)) + head.markov_w2(embedded))
        confidences.append(head.proj(torch.cat([state, embedded])).sigmoid().item())
        previous = logits[-1].argmax()

    def stored(name):
        owner = {"mark": "1.markov_head.", "proj": "1.confidence_head.", "main": "0.", "laye": ""}
        return f"mtp.{owner.get(name[:4], '1.')}{name.removeprefix('layers.')}"

    (folder := FOLDER.with_name("deepseek_dspark")).mkdir(exist_ok=True)
    tensors = {stored(name): tensor for name, tensor in head.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    options = {
        "block_size": block,
        "noise_token_id": 47,
        "target_layer_ids": [1, 2],
        "markov_rank": rank,
    }
    config = json.loads((FOLDER / "config.json").read_text()) | {"n_mtp_layers": 2}
    config |= {f"dspark_{key}": value for key, value in options.items()}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    recorded = {"logits": torch.stack(logits), "confidences": confidences}
    np.savez(folder / "expected.npz", prompt=tokens[0, :known], **recorded)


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
    record_dspark(model, tokens)
