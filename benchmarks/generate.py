"""Steps of `generate` on a GPU, with random bfloat16 weights shaped like Llama-3 8B."""

import argparse
import json
import re
import time
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxspec
from benchmarks.llama import TARGET, random_model
from benchmarks.timing import ceilings
from jaxspec import models

NEW_TOKENS = 64
TOKEN_BYTES = 2 * 2 * TARGET.num_layers * TARGET.num_kv_heads * TARGET.head_dim


class Workload(NamedTuple):
    lengths: list[int]
    budgets: list[int]
    drafts: int = 0
    capacity: int | None = None


def uniform(batch: int, length: int, **options: Any) -> Workload:
    return Workload([length] * batch, [NEW_TOKENS] * batch, **options)


WORKLOADS = {
    "1 x 256": uniform(1, 256),
    "1 x 30,000": uniform(1, 30_000),
    "1 x 30,000, drafts": uniform(1, 30_000, drafts=4),
    "32 x 4,000": uniform(32, 4000),
    "32 x 4,000, drafts": uniform(32, 4000, drafts=4),
    "32 x 256, capacity 8,192": uniform(32, 256, capacity=8192),
}


def run(target: models.Llama, workload: Workload, seed: int) -> tuple[list[Any], float]:
    random = np.random.default_rng(seed)
    prompts = [random.integers(TARGET.vocab_size, size=length) for length in workload.lengths]
    drafter = jaxspec.NGramDrafter(workload.drafts) if workload.drafts else None
    options = {"max_new_tokens": workload.budgets, "capacity": workload.capacity}
    started = time.perf_counter()
    results = jaxspec.generate(jax.random.key(seed), target, drafter, prompts, **options)
    seconds = time.perf_counter() - started
    if [len(r.tokens) for r in results] != workload.budgets or any(r.status for r in results):
        raise AssertionError("a sequence ended early")
    return results, seconds


def measure(target: models.Llama, workload: Workload, bytes_per_us: float) -> dict[str, float]:
    """By the wall clock. The first call compiles, and the second has other prompts."""
    (_, cold), (results, warm) = (run(target, workload, seed) for seed in range(2))
    figures = {
        "compile_seconds": cold - warm,
        "seconds": warm,
        "prefill_seconds": sum(result.prefill_seconds for result in results),
        "tokens_per_second": sum(workload.budgets) / warm,
    }
    # The limit: the weights but the embedding, and the live keys and values, each read once.
    weights = sum(x.nbytes for x in jax.tree.leaves(target)) - target.embeddings.embedding.nbytes
    live = TOKEN_BYTES * sum(length + NEW_TOKENS // 2 for length in workload.lengths)
    step = 1e3 * results[0].seconds / max(result.num_steps for result in results)
    limit = (weights + live) / bytes_per_us / 1e3
    return figures | {"step_ms": step, "limit_ms": limit, "share_of_limit": limit / step}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generate", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the workloads to run")
    only = parser.parse_args().only
    rate, target = ceilings()[0], random_model(TARGET)
    print(f"{jax.devices()[0].device_kind}: copies {rate / 1e6:.2f} TB/s")
    for name, workload in WORKLOADS.items():
        if re.search(only, name):
            figures = {key: round(x, 3) for key, x in measure(target, workload, rate).items()}
            print(json.dumps({"workload": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
