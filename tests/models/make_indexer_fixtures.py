"""Records the weights, inputs and selections of transformers' indexers in `fixtures/`.

Run it as `make_fixtures.py` is run.
"""

from pathlib import Path

import numpy as np
import torch
import transformers

SHARED = {
    "vocab_size": 512,
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "index_n_heads": 32,
    "index_head_dim": 16,
    "index_topk": 8,
}
LATENT = {
    "intermediate_size": 16,
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "n_group": 1,
    "topk_group": 1,
}
V4 = {
    "head_dim": 32,
    "o_groups": 2,
    "o_lora_rank": 8,
    "sliding_window": 16,
    "layer_types": ["compressed_sparse_attention"],
    "mlp_layer_types": ["moe"],
}
MODELS = {
    "v4": ("deepseek_v4", V4),
    "v3.2": ("deepseek_v32", LATENT),
    "glm": ("glm_moe_dsa", LATENT),
}


def record(name, family, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHARED | options)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    (indexer,) = [module for label, module in model.named_modules() if label.endswith(".indexer")]
    arrays = {}

    def keep(_, args, kwargs, selected):
        x, latent = args[:2] or (kwargs["hidden_states"], kwargs["q_resid"])
        arrays.update(x=x[0], latent=latent[0], selected=selected[0])

    indexer.register_forward_hook(keep, with_kwargs=True)
    with torch.no_grad():
        for label, parameter in indexer.named_parameters():
            arrays[label] = parameter.normal_(1 if "norm" in label else 0, 0.3).detach()
        model(torch.randint(config.vocab_size, (1, 150)))
    path = Path(__file__).parent / f"fixtures/indexer_{name}.npz"
    np.savez_compressed(path, **{label: array.numpy() for label, array in arrays.items()})


if __name__ == "__main__":
    for name, (family, options) in MODELS.items():
        record(name, family, options)
