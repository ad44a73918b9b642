"""Records draft heads' logits in `fixtures/`, from the PyTorch modules of `speculators` 0.9.

The heads sit on the tiny "qwen3" checkpoint. Run it as `make_fixtures.py` is, `--with speculators`.
"""

import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dflash.model_definitions import Qwen3DFlashDecoderLayer
from speculators.models.dflash2 import DFlash2DraftModel
from speculators.models.dspark import DSparkDraftModel
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.mtp.model_definitions import Qwen3MTPLayer
from torch import nn

FIXTURES = Path(__file__).parent / "fixtures"
TARGET = transformers.AutoModelForCausalLM.from_pretrained(
    FIXTURES / "qwen3", attn_implementation="eager"
)
TOKENS = torch.from_numpy(np.load(FIXTURES / "qwen3/expected.npz")["tokens"])[None]
KNOWN, STEPS, WIDTH = 12, 3, TARGET.config.hidden_size
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "head_dim")
LAYER = {name: getattr(TARGET.config, name) for name in (*SIZES, "num_key_value_heads")}


def streams():
    """What enters each layer, what leaves the last, and that normalised; all before the root."""
    last = []
    hook = TARGET.model.norm.register_forward_pre_hook(lambda _, inputs: last.extend(inputs))
    *entering, final = TARGET(TOKENS[:, : KNOWN - 1], output_hidden_states=True).hidden_states
    hook.remove()
    return [*entering, *last, final]


def randomised(module):
    for label, parameter in module.named_parameters():
        parameter.normal_(1 if "norm" in label else 0, 0.3)
    return module


def save(name, config, tensors, logits, **more):
    (folder := FIXTURES / name).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    np.savez(folder / "expected.npz", prompt=TOKENS[0, :KNOWN], logits=torch.cat(logits), **more)


def greedy_logits(step, states, ids, window=KNOWN + STEPS):
    """Drafts by recomputing everything. `step` gives the next states and their logits."""
    tokens, found = TOKENS[:, 1:KNOWN], []
    for _ in range(STEPS):
        positions = torch.arange(tokens.shape[1])[None]
        mask = torch.full((1, 1, *positions.shape[1:] * 2), -torch.inf).triu(1)
        mask += torch.full_like(mask, -torch.inf).tril(-window)
        outputs, logits = step(tokens, states, positions, mask)
        found.append(logits[:, -1])
        tokens = torch.cat([tokens, ids[logits[:, -1:].argmax(-1)]], 1)
        states = torch.cat([states, outputs[:, -1:]], 1)
    return found


def eagle3(name, window=None, **variant):
    options = {"sliding_window": window, "layer_types": ["sliding_attention"]} if window else {}
    options |= {"num_hidden_layers": 1, "attn_implementation": "eager"}
    layer = transformers.LlamaConfig(**LAYER, **options)
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=20,
        eagle_aux_hidden_state_layer_ids=[1, 2],
        **variant,
    )
    head, ids = randomised(Eagle3DraftModel(config)), torch.randperm(48)[:20].sort().values
    head.d2t[:], head.t2d[ids] = ids - torch.arange(20), True
    tensors = {k: v for k, v in head.state_dict().items() if not k.startswith("verifier")}
    saved = json.loads(config.to_json_string())
    if not variant:  # SGLang's layout, which borrows the target's embedding
        head.embed_tokens = TARGET.model.embed_tokens
        del tensors["embed_tokens.weight"]
        tensors = {k.replace("layers.0", "midlayer"): v for k, v in tensors.items()}
        saved = layer.to_diff_dict() | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": 20,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]},
        }

    def step(tokens, states, positions, mask):
        x = torch.cat([head.embed_tokens(tokens), states], -1)
        x = head.layers[0](x, mask, position_embeddings=head.rotary_emb(x, positions))
        return head.norm(x) if config.norm_output else x, head.lm_head(head.norm(x))

    norms = head.fc_norm or [nn.Identity()] * 2
    features = torch.cat([norm(x) for norm, x in zip(norms, streams()[1:3], strict=True)], -1)
    states = head.fc((head.input_norm or nn.Identity())(features))
    save(name, saved, tensors, greedy_logits(step, states, ids, window or KNOWN + STEPS))


def mtp():
    layer = randomised(Qwen3MTPLayer(TARGET.config))

    def step(tokens, states, positions, mask):
        angles = TARGET.model.rotary_emb(states, positions)
        x = layer(states, TARGET.model.embed_tokens(tokens), mask, position_embeddings=angles)
        return x, TARGET.lm_head(x)

    names = {
        "hidden_layernorm.weight": "hnorm.weight",
        "token_layernorm.weight": "enorm.weight",
        "input_proj.weight": "eh_proj.weight",
        "final_layernorm.weight": "shared_head.norm.weight",
    }
    tensors = {f"model.layers.2.{names.get(k, k)}": v for k, v in layer.state_dict().items()}
    config = TARGET.config.to_diff_dict() | {"num_nextn_predict_layers": 1}
    save("mtp", config, tensors, greedy_logits(step, streams()[-1], torch.arange(48)))


def dflash():
    head = nn.Module()
    head.layers = nn.ModuleList(Qwen3DFlashDecoderLayer(TARGET.config, i) for i in range(2))
    head.fc = nn.Linear(2 * WIDTH, WIDTH, bias=False)
    head.hidden_norm, head.norm = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
    context = randomised(head).hidden_norm(head.fc(torch.cat(streams()[1:3], -1)))
    x = TARGET.model.embed_tokens(torch.tensor([[TOKENS[0, KNOWN - 1], *[47] * STEPS]]))
    angles = TARGET.model.rotary_emb(x, torch.arange(KNOWN + STEPS)[None])
    for layer in head.layers:
        x = layer(context, x, position_embeddings=angles)
    config = TARGET.config.to_diff_dict() | {
        "architectures": ["DFlashDraftModel"],
        "block_size": STEPS + 1,
        "num_target_layers": 2,
        "dflash_config": {"mask_token_id": 47, "target_layer_ids": [0, 1]},
    }
    save("dflash", config, head.state_dict(), [TARGET.lm_head(head.norm(x))[0, 1:]])


def block_head(name, model_class, draft_vocab_size=48, **options):
    """A whole model of `speculators`, with one sliding layer, under its own training mask."""
    windows = {"sliding_window": 4, "use_sliding_window": True, "attn_implementation": "eager"}
    types = ["sliding_attention", "full_attention"]
    layers = transformers.Qwen3Config(**LAYER, **windows, num_hidden_layers=2, layer_types=types)
    config = model_class.config_class(
        transformer_layer_config=layers,
        draft_vocab_size=draft_vocab_size,
        block_size=4,
        aux_hidden_state_layer_ids=[1, 2],
        mask_token_id=47,
        **options,
    )
    head, ids = randomised(model_class(config)), torch.randperm(48)[:draft_vocab_size].sort().values
    head.embed_tokens, borrowed = TARGET.model.embed_tokens, ["embed_tokens", "verifier"]
    if head.use_draft_vocab:
        head.d2t[:], head.t2d[ids] = ids - torch.arange(len(ids)), True
    else:
        head.lm_head, borrowed = TARGET.lm_head, [*borrowed, "lm_head"]
    tensors = {k: v for k, v in head.state_dict().items() if not k.startswith(tuple(borrowed))}

    features = nn.functional.pad(torch.cat(streams()[1:3], -1), (0, 0, 0, 9))
    anchors, text = (torch.arange(KNOWN + 8) == KNOWN - 1)[None], TOKENS[:, : KNOWN + 8]
    inputs = features, text, anchors, features[..., :WIDTH], torch.zeros_like(text)
    states, logits, *_ = head._backbone_forward(*inputs, max_anchors=1)
    # With the anchor's slot unused, its own previous token is the anchor too.
    first = int(not config.sample_from_anchor)
    previous, found, confidences = text[:, KNOWN - 1].repeat(1, 1 + first), [], []
    for slot in range(first, first + STEPS):
        row = logits[:, slot].clone()
        if markov := getattr(head, "markov_head", None):
            row += markov.block_bias(prev_token_ids=previous, hidden_states=states[:, : slot + 1])[
                :, -1
            ]
            both = torch.cat([states[:, slot], markov.prev_embeddings(previous[:, -1])], -1)
            confidences.append(head.confidence_head(both).sigmoid().item())
        if selector := getattr(head, "candidate_selector", None):
            chosen = selector.select(row, states[:, slot], previous[:, -1])
            row = torch.full_like(row, -torch.inf).scatter(1, *chosen)
        found.append(row)
        previous = torch.cat([previous, ids[row.argmax(-1)][None]], 1)
    save(name, json.loads(config.to_json_string()), tensors, found, confidences=confidences)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    eagle3("eagle3")
    eagle3("eagle3_fc_norm", fc_norm=True, norm_output=True)
    eagle3("eagle3_input_norm", norm_before_fc=True, norm_before_residual=True)
    mtp()
    dflash()
    eagle3("eagle3_sliding", window=4, norm_before_residual=True)
    block_head("dflash_sliding", DFlashDraftModel, 20)
    block_head("dflash2", DFlash2DraftModel, conv_group_size=4, selector_rank=6, selector_top_k=5)
    block_head("dspark", DSparkDraftModel, markov_rank=6)
    block_head("dspark_rnn", DSparkDraftModel, markov_rank=6, markov_head_type="rnn")
    gated = {"markov_head_type": "gated", "sample_from_anchor": False}
    block_head("dspark_gated", DSparkDraftModel, 20, markov_rank=6, **gated)
