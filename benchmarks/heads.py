"""Greedy tokens per target call, and speed, for the heads that `python -m jaxspec train` saved."""

import argparse
from pathlib import Path

import jax
import numpy as np

import jaxspec
from benchmarks.prompts import PROMPTS
from jaxspec import models
from jaxspec.commands.generate import DEFAULT_DRAFT
from jaxspec.diagnostics.evaluation import ratio_of_sums


def accepted_length(results: list[jaxspec.Generation]) -> str:
    """With its standard error over the prompts."""
    tokens, steps = np.transpose([(len(result.tokens), result.num_steps) for result in results])
    mean, error = ratio_of_sums([tokens], [steps])
    return f"{mean:.2f} ± {error:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.heads", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", default=DEFAULT_DRAFT)
    arguments = parser.parse_args()
    target = models.load(arguments.target)
    prompts = list(map(models.load_tokenizer(arguments.target).chat, PROMPTS))

    drafters: dict[str, jaxspec.Drafter | None] = {"plain": None}
    for folder in sorted(path.parent for path in arguments.folder.glob("*/config.json")):
        head = models.load_head(folder, target)
        drafters[folder.name] = head.drafter(target, 3)
        if isinstance(head, models.Eagle3):
            drafters[f"{folder.name}, tree"] = head.drafter(target, tree=jaxspec.TopKTree(4, 3, 12))

    options = {"max_new_tokens": 64, "capacity": 128, "sampling": jaxspec.Sampling(0.0)}
    results: dict[str, list[jaxspec.Generation]] = {label: [] for label in drafters}
    for prompt in prompts:  # the drafters take turns, so that drift favours none
        for label, drafter in drafters.items():
            result = jaxspec.generate(jax.random.key(0), target, drafter, prompt, **options)
            results[label].append(result)
    seconds = {label: sum(result.seconds for result in own) for label, own in results.items()}
    for label, own in results.items():
        print(
            f"{label}: {accepted_length(own)}, {seconds['plain'] / seconds[label]:.2f} times plain"
        )


if __name__ == "__main__":
    main()
