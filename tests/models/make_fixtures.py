"""Records transformers' answers in `fixtures/`, for the tests to compare with.

Run it in an environment of its own, since torch pins a Triton that jax-triton refuses:

    uv run --no-project --with torch --with transformers tests/models/make_fixtures.py
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

FIXTURES = Path(__file__).parent / "fixtures"
TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS = [
    "Write a Python function that reverses a string.",
    "Repeat this twice: naïve cafés serve crème brûlée in 東京.",
]
TINY = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "eos_token_id": [2, 5],
}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 1e-2}),
    "llama2_linear_biased": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0},
        },
    ),
    "llama3": (
        "llama",
        {
            "rope_parameters": STRETCH
            | {
                "rope_type": "llama3",
                "rope_theta": 100.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            }
        },
    ),
    "smollm2": ("llama", {"tie_word_embeddings": True, "rope_theta": 100000.0}),
    "qwen2": ("qwen2", {"rope_theta": 1000000.0}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen3_sliding": ("qwen3", WINDOW | {"max_window_layers": 1}),
    "smollm3": ("smollm3", WINDOW | {"no_rope_layer_interval": 2, "pad_token_id": None}),
    "qwen3_yarn": (
        "qwen3",
        {"rope_parameters": STRETCH | {"rope_type": "yarn", "rope_theta": 100.0}},
    ),
}


def record_tiny(name, family, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        # Gains and biases too, which start as ones and zeros.
        for label, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in label else 0, 0.3)
        tokens = torch.randint(config.vocab_size, (40,))
        logits = model(tokens[None]).logits[0]
    model.save_pretrained(FIXTURES / name, max_shard_size="12KB" if name == "llama3" else "1GB")
    np.savez(FIXTURES / name / "expected.npz", tokens=tokens.numpy(), logits=logits.numpy())


def record_greedy_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    model = transformers.AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    cases = []
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = inputs["input_ids"][0].tolist()
        tokens = model.generate(**inputs, max_new_tokens=48, do_sample=False)[
            0, len(ids) :
        ].tolist()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        cases.append({"prompt": prompt, "prompt_tokens": ids, "tokens": tokens, "text": text})
    record = {"model": TARGET, "transformers": transformers.__version__, "cases": cases}
    (FIXTURES / "smollm2_greedy.json").write_text(json.dumps(record) + "\n")


def record_filters():
    logits = 3 * torch.randn(1, 300, generator=torch.Generator().manual_seed(0))
    settings = [(0.7, 50, 0.95, 0), (1.5, 300, 0.9, 0), (1, 7, 1, 0), (2, 200, 0.99, 0.02)]
    probs = []
    for temperature, top_k, top_p, min_p in settings:
        warpers = transformers.LogitsProcessorList(
            [
                transformers.TemperatureLogitsWarper(float(temperature)),
                transformers.TopKLogitsWarper(top_k),
                transformers.TopPLogitsWarper(top_p),
                transformers.MinPLogitsWarper(min_p),
            ]
        )
        probs.append(warpers(None, logits).softmax(-1)[0])
    np.savez(FIXTURES / "warpers.npz", logits=logits[0], settings=settings, probs=np.stack(probs))


if __name__ == "__main__":
    for name, (family, options) in FAMILIES.items():
        record_tiny(name, family, options)
    record_greedy_text()
    record_filters()
