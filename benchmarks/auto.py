"""`num_drafts="auto"` against plain decoding and fixed lengths, on eight prompts.

With `--target`, the models are real. Otherwise they have random weights shaped like Llama-3 8B and
Llama-3.2 1B, for a GPU, and acceptance is simulated.
"""

import argparse
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxspec
from benchmarks import llama
from benchmarks.prompts import PROMPTS
from jaxspec import models
from jaxspec.protocols import Context

FIXED, NUM_PROMPTS = (1, 2, 4, 8), 8
CHANCES = {"good": 0.8, "useless": 0.0}

# From a drafter, a prompt's number or None for all, and a budget, to the results.
Run = Callable[[Any, int | None, int], list[jaxspec.Generation]]


def scripted(logits: Array, context: Context) -> Array:
    """Makes each token its position's number, so that a simulated drafter can know it."""
    return logits.at[context.length].add(1e4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Simulated(jaxspec.ModelDrafter):
    """Does all of a draft model's work, then puts each draft right with some chance."""

    chance: Any = dataclasses.field(kw_only=True)

    def propose(self, key: Array, state: Any, tokens: Array, length: Array, *rest: Any) -> Any:
        draft, state = super().propose(key, state, tokens, length, *rest)
        places = length + jnp.arange(self.num_drafts)
        coins = jax.random.uniform(jax.random.fold_in(key, length), places.shape)
        return jaxspec.Draft(jnp.where(coins < self.chance, places, draft.tokens)), state


def speeds(run: Run, drafters: dict[Any, Any], budget: int, together: bool) -> dict[Any, float]:
    """Tokens a second of decoding. The drafters take turns, so that drift favours none."""
    totals = {name: np.zeros(2) for name in drafters}
    for number in [None] if together else range(NUM_PROMPTS):
        for name, drafter in drafters.items():
            results = run(drafter, number, budget)
            totals[name] += sum(len(result.tokens) for result in results), results[0].seconds
    return {name: tokens / seconds for name, (tokens, seconds) in totals.items()}


def warm_up(run: Run, drafters: dict[Any, Any], budget: int, together: bool) -> None:
    """One whole call each, which compiles, and in which an automatic drafter finds its length."""
    for drafter in drafters.values():
        run(drafter, None if together else 0, budget)


def report(found: dict[Any, float], **labels: Any) -> None:
    plain = found.pop("plain")
    for kind in dict.fromkeys(kind for kind, _ in found):
        own = {length: speed / plain for (each, length), speed in found.items() if each == kind}
        best = max(speed for length, speed in own.items() if length != "auto")
        figures = {"over_plain": {str(k): round(x, 3) for k, x in own.items()}}
        figures |= {"auto_over_best_fixed": round(own["auto"] / best, 3)}
        print(json.dumps({**labels, "drafter": kind, "plain": round(plain, 1), **figures}))


def simulated(batch: int) -> tuple[Run, dict[Any, Any]]:
    target, draft = map(llama.random_model, (llama.TARGET, llama.DRAFT))
    random, drafters = np.random.default_rng(0), {"plain": None}
    prompts = [random.integers(llama.VOCAB, size=n) for n in (20, 40, 70, 100, 130, 170, 210, 250)]
    for kind, chance in CHANCES.items():
        for length in *(FIXED if chance else FIXED[:1]), "auto":
            drafters[kind, length] = Simulated(draft, length, chance=jnp.float32(chance))

    def run(drafter: Any, number: int | None, budget: int) -> list[jaxspec.Generation]:
        options = {"batch_size": batch, "capacity": 384, "n": max(batch // NUM_PROMPTS, 1)}
        options |= {"processor": scripted, "max_new_tokens": budget, "method": "target_only"}
        chosen = prompts if number is None else prompts[number : number + 1]
        return jax.tree.leaves(
            jaxspec.generate(jax.random.key(0), target, drafter, chosen, **options)
        )

    return run, drafters


def real(name: str, drafts: list[str]) -> tuple[Run, dict[Any, Any]]:
    target, chat, drafters = models.load(name), models.load_tokenizer(name).chat, {"plain": None}
    for draft in drafts:
        if draft.isdigit():
            drafter: Any = jaxspec.ModelDrafter(target.first_layers(int(draft)), "auto")
        else:
            drafter = models.load_drafter(draft, target, num_drafts="auto")
        most = getattr(drafter, "max_drafts", FIXED[-1])
        for length in *sorted({min(n, most) for n in FIXED}), "auto":
            drafters[draft, length] = dataclasses.replace(drafter, num_drafts=length)

    def run(drafter: Any, number: int | None, budget: int) -> list[jaxspec.Generation]:
        options = {"max_new_tokens": budget, "sampling": jaxspec.Sampling(0.0)}
        return [
            jaxspec.generate(jax.random.key(0), target, drafter, chat(PROMPTS[number]), **options)
        ]

    return run, drafters


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.auto", description=__doc__)
    parser.add_argument("--target", metavar="ID")
    parser.add_argument(
        "--draft", metavar="ID", nargs="+", default=[], help="or a number of layers"
    )
    parser.add_argument("--batch", type=int, default=1, help="for the simulation")
    parser.add_argument("--tokens", type=int, default=64, help="for each prompt")
    options = parser.parse_args()
    setting = real(options.target, options.draft) if options.target else simulated(options.batch)
    arguments = *setting, options.tokens, options.batch > 1 and not options.target
    warm_up(*arguments)
    report(speeds(*arguments), batch=options.batch)


if __name__ == "__main__":
    main()
