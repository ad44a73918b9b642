"""Times `verify` beside vLLM's rejection sampler and the XLA definition, on the same logits."""

import argparse
import functools
import importlib.util
import json
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

import jaxspec
from benchmarks.timing import CALLS, geometric_mean, kernel_times

VOCAB, DRAFTS, BATCHES = 151_936, 4, (1, 8, 64, 256)
METHODS = ("token", "target_only")


class Case(NamedTuple):
    tokens: Array
    target: Array
    draft: Array | None
    sampling: jaxspec.Sampling


@functools.partial(jax.jit, static_argnums=(0, 1))
def make_case(method: str, batch: int) -> Case:
    """bfloat16 logits for which each draft is accepted about 70% of the time."""
    keys = jax.random.split(jax.random.key(batch), 3)
    target = 3 * jax.random.normal(keys[0], (batch, DRAFTS + 1, VOCAB))
    draft = target[:, :DRAFTS] + 0.7 * jax.random.normal(keys[1], (batch, DRAFTS, VOCAB))
    draft = draft.astype(jnp.bfloat16)
    tokens = jax.random.categorical(keys[2], draft.astype(jnp.float32))
    sampling = jaxspec.Sampling().broadcast((batch,))
    if method == "token":
        return Case(tokens, target.astype(jnp.bfloat16), draft, sampling)
    peak = jax.nn.logsumexp(target[:, :DRAFTS], axis=-1) + 0.85
    target = target.at[jnp.arange(batch)[:, None], jnp.arange(DRAFTS), tokens].set(peak)
    return Case(tokens, target.astype(jnp.bfloat16), None, sampling)


def compile_verify(case: Case, implementation: str, *, with_filters: bool = False) -> Any:
    """Temperature is always a run-time value. The filters are too if `with_filters`."""

    def one(key: Array, case: Case) -> jaxspec.Verdict:
        sampling = case.sampling if with_filters else jaxspec.Sampling(case.sampling.temperature)
        return jaxspec.verify(key, *case[:3], sampling=sampling, implementation=implementation)

    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), len(case.tokens)))
    return jax.jit(jax.vmap(one)).lower(keys, case).compile()


def with_fresh_keys(compiled: Any, case: Case) -> Callable[[int], jaxspec.Verdict]:
    keys = [jax.random.split(jax.random.key(seed), len(case.tokens)) for seed in range(CALLS)]
    jax.block_until_ready((keys, case))
    return lambda number: compiled(keys[number], case)


def vllm_call(case: Case) -> Callable[[int], tuple[torch.Tensor, torch.Tensor]]:
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

    batch, width = len(case.tokens), DRAFTS + 1
    arange = functools.partial(torch.arange, dtype=torch.int32, device="cuda")
    rows = arange(batch * width)
    draft = None
    if case.draft is not None:
        draft = types.SimpleNamespace(values=torch.from_dlpack(case.draft), row_mapping=None)
    call = functools.partial(
        rejection_sample,
        target_logits=torch.from_dlpack(case.target).view(-1, VOCAB),
        draft_logits_cache=draft,
        draft_sampled=torch.from_dlpack(jnp.pad(case.tokens, ((0, 0), (1, 0))).ravel()),
        cu_num_logits=arange(batch + 1) * width,
        pos=rows.long(),
        idx_mapping=arange(batch),
        expanded_idx_mapping=rows // width,
        expanded_local_pos=rows % width,
        temperature=torch.from_dlpack(case.sampling.temperature),
        num_speculative_steps=DRAFTS,
    )
    seeds = [arange(batch).long() + batch * number for number in range(CALLS)]
    return lambda number: call(seed=seeds[number])


def measure(method: str, batch: int) -> dict[str, Any]:
    case = make_case(method, batch)
    compiled = compile_verify(case, "triton")
    traced = compile_verify(case, "triton", with_filters=True)
    filters = jaxspec.Sampling(top_k=50, top_p=0.95).broadcast((batch,))
    calls: dict[str, Callable[[int], Any]] = {
        "jaxspec": with_fresh_keys(compiled, case),
        "xla": with_fresh_keys(compile_verify(case, "xla"), case),
        "filters_off": with_fresh_keys(traced, case),
        "filters_on": with_fresh_keys(traced, case._replace(sampling=filters)),
    }
    ours, definition = (
        np.stack([calls[name](number).tokens for number in range(CALLS)])
        for name in ("jaxspec", "xla")
    )
    # Rounding can flip a near-tie, about once in a million tokens.
    if (different := int(np.any(ours != definition, axis=-1).sum())) > 1:
        raise AssertionError(f"{different} verdicts differ from the definition's")
    emitted = {"jaxspec": float(np.sum(ours >= 0, axis=-1).mean())}
    if importlib.util.find_spec("vllm"):
        calls["vllm"] = vllm_call(case)
        emitted["vllm"] = np.mean([calls["vllm"](n)[1].float().mean().item() for n in range(CALLS)])

    kernels = {name: kernel_times(call) for name, call in calls.items()}
    memory = compiled.memory_analysis()
    logits_bytes = sum(logits.nbytes for logits in case[1:3] if logits is not None)
    return {
        "method": method,
        "batch": batch,
        "us": {name: sum(times.values()) for name, times in kernels.items()},
        "extra_memory": (memory.temp_size_in_bytes + memory.output_size_in_bytes) / logits_bytes,
        "emitted": emitted,
        "different_from_definition": different,
        "kernels": kernels,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    arguments = parser.parse_args()
    device = jax.devices()[0].device_kind
    print(f"{device}; GPU time per call in microseconds")
    results = []
    for method in METHODS:
        for batch in BATCHES:
            results.append(result := measure(method, batch))
            times = "  ".join(f"{name} {us:.1f}" for name, us in result["us"].items())
            emitted = "/".join(f"{mean:.2f}" for mean in result["emitted"].values())
            memory = f"{result['extra_memory']:.2%}"
            print(f"{method} B={batch}: {times}  emitted {emitted}  memory {memory}", flush=True)
        if "vllm" in result["us"]:
            for name in ("jaxspec", "filters_off"):
                ratios = [r["us"]["vllm"] / r["us"][name] for r in results[-len(BATCHES) :]]
                print(f"{method}: {name} has {geometric_mean(ratios):.2f}x vLLM's speed")
    if arguments.json:
        arguments.json.write_text(json.dumps({"device": device, "results": results}, indent=1))


if __name__ == "__main__":
    main()
