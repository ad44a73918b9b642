"""Records a tiny multimodal Qwen3.5 and a text-only one with experts, from transformers.

transformers has no MTP head for them, so one is put together from its layers, as vLLM does. Run it
as `make_fixtures.py` is.
"""

import copy
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from torch import nn

FOLDER = Path(__file__).parent / "fixtures"
KNOWN, STEPS = 12, 3
TEXT = {
    "vocab_size": 48,
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "max_position_embeddings": 256,
    "mtp_num_hidden_layers": 1,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
VISION = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "patch_size": 2}
VISION |= {"out_hidden_size": 16, "num_position_embeddings": 4}


def randomised(module):
    for label, parameter in module.named_parameters():
        mean = -2 if "A_log" in label else float("linear_attn.norm" in label)
        parameter.normal_(mean, 0.3)
    return module.eval()


def mtp_logits(model, text, tokens):
    """A head's tensors, and its logits for three greedy drafts."""
    config, head = copy.deepcopy(text.config), nn.Module()
    config.layer_types = ["full_attention"]
    head.layers = nn.ModuleList([type(text.layers[0])(config, 0)])
    head.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
        setattr(head, name, copy.deepcopy(text.norm))
    randomised(head)
    states, tokens, found = text(tokens[:, : KNOWN - 1]).last_hidden_state, tokens[:, 1:KNOWN], []
    for _ in range(STEPS):
        positions = torch.arange(size := tokens.shape[1])[None]
        embedded = head.pre_fc_norm_embedding(text.embed_tokens(tokens))
        x = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(states)], -1))
        mask = torch.full((1, 1, size, size), -torch.inf).triu(1)
        x = head.norm(head.layers[0](x, text.rotary_emb(x, positions), mask))[:, -1:]
        found.append(model.lm_head(x)[0, 0])
        tokens = torch.cat([tokens, found[-1].argmax().view(1, 1)], 1)
        states = torch.cat([states, x], 1)
    return {f"mtp.{name}": x for name, x in head.state_dict().items()}, torch.stack(found)


def record(name, model):
    text = getattr(randomised(model).model, "language_model", model.model)
    tokens = torch.randint(48, (1, 100))
    head, drafts = mtp_logits(model, text, tokens)
    model.save_pretrained(folder := FOLDER / name)
    safetensors.torch.save_file(head, folder / "mtp.safetensors")
    np.savez(folder / "expected.npz", tokens=tokens[0], logits=model(tokens).logits[0], mtp=drafts)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    dense = TEXT | {"intermediate_size": 24}
    whole = transformers.Qwen3_5Config(text_config=dense, vision_config=VISION)
    record("qwen3_5", transformers.Qwen3_5ForConditionalGeneration(whole))
    mixture = transformers.Qwen3_5MoeTextConfig(
        **TEXT, **EXPERTS, shared_expert_intermediate_size=8
    )
    record("qwen3_5_moe", transformers.Qwen3_5MoeForCausalLM(mixture))
