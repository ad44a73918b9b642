"""Whole jobs, as token ids, for any engine. This module imports neither jaxspec nor its peer."""

import json
import re
from typing import Any, Literal, NamedTuple

import numpy as np

VOCAB = 128_256


class Sizes(NamedTuple):
    """Of a Llama with 32 query heads and 8 key heads. "fp8" rounds activations and caches too."""

    num_layers: int
    hidden_size: int
    intermediate_size: int
    tied_embeddings: bool
    narrow: Literal["fp8", "int4"] | None = None


MODELS = {"8B": Sizes(32, 4096, 14_336, False), "1B": Sizes(16, 2048, 8192, True)}
MODELS |= {"FP8": MODELS["8B"]._replace(narrow="fp8"), "int4": MODELS["8B"]._replace(narrow="int4")}


class Job(NamedTuple):
    """Each prompt is `common` tokens that all have, and then so many of its own."""

    lengths: list[int]
    budgets: list[int]
    common: int = 0
    n: int = 1
    logprobs: bool = False
    streams: bool = False
    model: str = "8B"

    def prompts(self, seed: int) -> list[list[int]]:
        """Another seed gives prompts that no prefix cache has seen."""
        ids = np.random.default_rng(seed).integers(VOCAB, size=self.common + sum(self.lengths))
        start, *own = np.split(ids, self.common + np.cumsum([0, *self.lengths[:-1]]))
        return [np.append(start, each).tolist() for each in own]


def alike(count: int, length: int, budget: int, **options: object) -> Job:
    return Job([length] * count, [budget] * count, **options)  # type: ignore[arg-type]


def between(seed: int, count: int, lengths: range, budgets: range, **options: object) -> Job:
    random = np.random.default_rng(seed)
    sizes = (random.integers(each.start, each.stop, count).tolist() for each in (lengths, budgets))
    return Job(*sizes, **options)  # type: ignore[arg-type]


_ROLLOUTS = between(0, 256, range(100, 1025), range(100, 1025))
_TAIL = np.clip(np.random.default_rng(1).lognormal(6, 1, 256), 50, 4096).astype(int)

JOBS = {
    "1 x 256": alike(1, 256, 128),
    "1 x 256, streamed": alike(1, 256, 128, streams=True),
    "shared": alike(256, 50, 128, common=4000),
    "short": alike(2048, 64, 32),
    "256 x 256": alike(256, 256, 128),
    "rollouts": _ROLLOUTS,
    "tail": Job([200] * 256, _TAIL.tolist()),
    "groups": alike(32, 2000, 512, n=8, logprobs=True),
    "documents": alike(16, 8000, 512, n=16, logprobs=True),
    "long": alike(32, 12_000, 512),
    "1 x 30,000": alike(1, 30_000, 128),
    "32 x 4,000": alike(32, 4000, 128),
    # Nothing was tuned to these three.
    "chat": between(2, 96, range(200, 3001), range(50, 401), common=300),
    "few": between(3, 12, range(500, 9001), range(100, 601)),
    "many": between(4, 700, range(20, 401), range(10, 201)),
}
JOBS |= {
    f"{name}, {model}": JOBS[name]._replace(model=model)
    for name, model in (
        ("rollouts", "1B"),
        ("32 x 4,000", "FP8"),
        ("rollouts", "FP8"),
        ("groups", "FP8"),
        ("1 x 256", "int4"),
    )
}


def chosen(only: str) -> dict[str, dict[str, Job]]:
    """The jobs whose names match, by their model."""
    jobs: dict[str, dict[str, Job]] = {}
    for name, job in JOBS.items():
        if re.search(only, name):
            jobs.setdefault(job.model, {})[name] = job
    return jobs


def report(name: str, job: Job, lengths: list[int], **figures: Any) -> None:
    """Prints a JSON line, if the outputs, which have these lengths, are whole."""
    if lengths != np.repeat(job.budgets, job.n).tolist():
        raise AssertionError(f"a sequence of {name} ended early")
    print(json.dumps({"job": name} | {key: round(x, 3) for key, x in figures.items()}), flush=True)
