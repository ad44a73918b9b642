"""Tokens per target call on second samples of the same prompts, with SmolLM2-135M-Instruct."""

import jax

import jaxspec
from benchmarks.heads import accepted_length
from benchmarks.prompts import PROMPTS
from jaxspec import models
from jaxspec.commands.generate import DEFAULT_DRAFT

DRAFTS = 4


def main() -> None:
    target = models.load(DEFAULT_DRAFT)
    prompts = list(map(models.load_tokenizer(DEFAULT_DRAFT).chat, PROMPTS))
    for temperature in 0.7, 0.3:
        options = {"max_new_tokens": 64, "sampling": jaxspec.Sampling(temperature)}
        suffixes = jaxspec.SuffixDrafter(DRAFTS)
        jaxspec.generate(jax.random.key(0), target, suffixes, prompts, **options)
        for drafter in jaxspec.NGramDrafter(DRAFTS), suffixes:
            results = jaxspec.generate(jax.random.key(1), target, drafter, prompts, **options)
            label = f"T = {temperature}, {type(drafter).__name__}"
            print(f"{label}: {accepted_length(results)}", flush=True)


if __name__ == "__main__":
    main()
