"""Tokens per target call for each verifier, on SmolLM2-360M drafted by the 135M.

All verifiers are tried at every round of the same texts, and those that can share drafts do.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxspec
from benchmarks.prompts import PROMPTS
from jaxspec import models
from jaxspec.commands.generate import DEFAULT_DRAFT, DEFAULT_TARGET
from jaxspec.engine.packing import pad_rows
from jaxspec.protocols import Branches

ROUNDS, COINS, CAPACITY = 12, 16, 128
PLANS: dict[str, tuple[dict[str, Any], list[str]]] = {
    "4 by argmax": ({"sampled": False}, ["target_only"]),
    "4 sampled": ({}, ["token", "block"]),
    "TopKTree(3, 4, 9)": ({"tree": jaxspec.TopKTree(3, 4, 9)}, ["target_only"]),
    "SampledTree((2, 1, 1, 1))": (
        {"tree": jaxspec.SampledTree((2, 1, 1, 1))},
        ["recursive", "traversal"],
    ),
}


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, None, 0, 0, 0))
def start(
    target: Any, drafter: Any, sampling: jaxspec.Sampling, key: Array, prompt: Array, length: Array
) -> jaxspec.State:
    limits = {"max_new_tokens": CAPACITY, "capacity": CAPACITY, "stop_tokens": []}
    return jaxspec.init(
        key, target, drafter, prompt, sampling=sampling, prompt_length=length, **limits
    )


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.vmap, in_axes=(None, None, None, 0))
def emitted(plan: str, target: Any, small: Any, state: jaxspec.State) -> dict[str, Array]:
    options, methods = PLANS[plan]
    keys = jax.random.split(jax.random.fold_in(state.key, state.length), COINS + 1)
    drafter = jaxspec.ModelDrafter(small, **options)
    draft, _ = drafter.propose(keys[-1], state.drafter, state.tokens, state.length, state.sampling)
    nodes = jnp.append(state.tokens[state.length - 1], draft.tokens)
    branches = draft.tree and Branches.of(draft.tree)
    logits, _ = target.extend(state.cache, nodes, state.length - 1, branches=branches)

    def accepted(method: str, key: Array) -> Array:
        how = {"sampling": state.sampling, "tree": draft.tree, "method": method}
        return jaxspec.verify(key, draft.tokens, logits, draft.logits, **how).num_accepted

    return {m: 1 + jax.vmap(functools.partial(accepted, m))(keys[:-1]).mean() for m in methods}


def with_error(by_prompt: np.ndarray) -> str:
    return f"{by_prompt.mean():.2f} ± {by_prompt.std(ddof=1) / len(by_prompt) ** 0.5:.2f}"


def main() -> None:
    target, small = models.load(DEFAULT_TARGET), models.load(DEFAULT_DRAFT)
    prompts = list(map(models.load_tokenizer(DEFAULT_TARGET).chat, PROMPTS))
    drafter = jaxspec.ModelDrafter(small)
    lengths = np.array(list(map(len, prompts)))
    keys = jax.random.split(jax.random.key(0), len(prompts))
    batch = keys, pad_rows(prompts, lengths.max()), lengths
    step = jax.jit(jax.vmap(jaxspec.decode_step, (None, None, 0)))
    for temperature in 0.7, 1.0:
        state, rounds = start(target, drafter, jaxspec.Sampling(temperature), *batch), []
        for _ in range(ROUNDS):
            rounds.append({plan: emitted(plan, target, small, state) for plan in PLANS})
            state, _ = step(target, drafter, state)
        means = jax.tree.map(lambda *values: np.mean(values, axis=0), *rounds)
        for plan, (_, methods) in PLANS.items():
            for method in methods:
                gain = with_error(means[plan][method] - means[plan][methods[0]])
                gain = f", gain {gain}" if method != methods[0] else ""
                print(f"T={temperature} {plan}, {method}: {with_error(means[plan][method])}{gain}")


if __name__ == "__main__":
    main()
