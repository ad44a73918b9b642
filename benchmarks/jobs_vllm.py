"""vLLM's side of `benchmarks.jobs`. It runs in vLLM's own environment, which needs no JAX."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.workloads import MODELS, VOCAB, Job, alike, chosen, report


def start(name: str, folder: str, options: dict[str, Any]) -> Any:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    import transformers
    import vllm

    layers, hidden, intermediate, is_tied, narrow = MODELS[name]
    if narrow:
        options = {"quantization": narrow, "kv_cache_dtype": narrow} | options
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=2**15,
        tie_word_embeddings=is_tied,
        architectures=["LlamaForCausalLM"],
    )
    Path(folder, "config.json").write_text(config.to_json_string())
    return vllm.LLM(
        folder, dtype="bfloat16", load_format="dummy", skip_tokenizer_init=True, **options
    )


def run(llm: Any, job: Job, seed: int) -> tuple[list[int], float]:
    """The outputs' lengths, and the time by the wall clock. The offline engine does not stream."""
    import vllm

    prompts = [vllm.TokensPrompt(prompt_token_ids=ids) for ids in job.prompts(seed)]
    common = {"n": job.n, "logprobs": 0 if job.logprobs else None, "detokenize": False}
    each = [vllm.SamplingParams(max_tokens=x, ignore_eos=True, **common) for x in job.budgets]
    started = time.perf_counter()
    results = llm.generate(prompts, each, use_tqdm=False)
    seconds = time.perf_counter() - started
    return [len(sample.token_ids) for result in results for sample in result.outputs], seconds


def main() -> None:
    model, only, options = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        llm = start(model, folder, json.loads(options))
        for seed, logprobs in enumerate((False, True)):  # it compiles some kernels on first use
            run(llm, alike(32, 1500, 16, n=2, logprobs=logprobs), seed)
        for seed, (name, job) in enumerate(chosen(only)[model].items(), 2):
            lengths, seconds = run(llm, job, seed)
            report(name, job, lengths, seconds=seconds)


if __name__ == "__main__":
    main()
