"""jaxspec's side of `benchmarks.jobs`, which gives it a model's name and a pattern of jobs."""

import dataclasses
import sys
import time
from typing import Any

import jax

import jaxspec
from benchmarks.llama import TARGET, random_model
from benchmarks.workloads import MODELS, Job, chosen, report
from jaxspec import models


def build(name: str) -> models.Llama:
    sizes = MODELS[name]._asdict() | {"head_dim": MODELS[name].hidden_size // TARGET.num_heads}
    is_fp8 = (narrow := sizes.pop("narrow")) == "fp8"
    model = random_model(dataclasses.replace(TARGET, **sizes, kv_dtype="fp8" if is_fp8 else None))
    return models.quantize(model, narrow, activations=is_fp8) if narrow else model


def warm_up(target: models.Llama, job: Job) -> float:
    """Runs each of the job's programs, but ends its requests early. Gives the time to compile."""
    prompts, started = job.prompts(0), time.perf_counter()
    with jaxspec.Engine(target, logprobs=job.logprobs) as engine:
        options: dict[str, Any] = {"max_new_tokens": job.budgets, "n": job.n, "last": True}
        requests = engine.add_batch(jax.random.key(0), prompts, **options)
        while engine.busy:
            running = engine.step(seconds=0)
            for request in running[len(running) * 4 // 5 :]:
                engine.abort(request)
    reading = sum(request.result().prefill_seconds for request in requests)
    return time.perf_counter() - started - engine.seconds - reading


def measure(target: models.Llama, name: str, job: Job) -> None:
    """By the wall clock, on prompts that it has not seen."""
    compiling, prompts, key = warm_up(target, job), job.prompts(1), jax.random.key(1)
    options: dict[str, Any] = {"max_new_tokens": job.budgets, "n": job.n, "logprobs": job.logprobs}
    options["stream"] = (lambda *_: None) if job.streams else None
    started = time.perf_counter()
    results = jaxspec.generate(key, target, None, prompts, **options)
    figures = {"seconds": time.perf_counter() - started, "compiling": compiling}
    results = [each for samples in results for each in samples] if job.n > 1 else results
    figures["prefill"] = sum(each.prefill_seconds for each in results)
    figures["decoding"] = results[0].seconds
    report(name, job, [len(each.tokens) for each in results], **figures)


def main() -> None:
    model, only = sys.argv[1:]
    target = build(model)
    for name, job in chosen(only)[model].items():
        measure(target, name, job)


if __name__ == "__main__":
    main()
