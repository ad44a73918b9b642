"""Generates with and without a drafter, and times the parts of a step."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxspec.core.indexing import PADDING
from jaxspec.core.sampling_params import Sampling
from jaxspec.core.verify_methods import Method
from jaxspec.decoding.state import Info
from jaxspec.diagnostics.reports import Report, Sweep, Times
from jaxspec.dispatch import Implementation
from jaxspec.engine.engine import Engine
from jaxspec.engine.inputs import Prompt
from jaxspec.engine.request import Request
from jaxspec.protocols import AcceptanceRule, Drafter, Model, traits
from jaxspec.utils import checks


def diagnose(
    key: PRNGKeyArray,
    target: Model,
    drafter: Drafter,
    prompts: Prompt | Sequence[Prompt],
    *,
    max_new_tokens: int = 64,
    sampling: Sampling = Sampling(),
    batch_size: int | None = None,
    method: Method | AcceptanceRule = "auto",
    implementation: Implementation | None = None,
) -> Report:
    """Generates as `generate` would, then decodes as many tokens plainly, and reports on both."""
    if drafter is None:
        raise ValueError("diagnose needs a drafter; it times plain decoding too")
    if traits(target, drafter).is_auto:
        raise ValueError('diagnose needs a fixed num_drafts; got "auto". `sweep` compares several.')
    checks.count("max_new_tokens", max_new_tokens, 1)

    @contextlib.contextmanager
    def started(
        drafter: Drafter | None, method: Any, **options: Any
    ) -> Iterator[tuple[Engine, list[Request]]]:
        sizes: dict[str, Any] = {"batch_size": batch_size, "implementation": implementation}
        with Engine(target, drafter, method=method, **sizes) as engine:
            yield engine, engine.add_batch(key, prompts, sampling=sampling, last=True, **options)

    def finish(engine: Engine) -> tuple[int, float]:
        while engine.busy:
            engine.step()
        return engine.num_steps, engine.seconds / engine.num_steps

    with started(drafter, method, max_new_tokens=max_new_tokens) as (engine, requests):
        parts, (num_steps, seconds) = engine.time_parts(), finish(engine)
    lengths = [max(len(request.output), 1) for request in requests]
    with started(None, "auto", max_new_tokens=lengths, stop_tokens=[]) as (engine, _):
        num_plain_steps, plain_seconds = finish(engine)
    times = Times(*parts, seconds, plain_seconds)
    return Report(_all_steps(requests), times, num_plain_steps / num_steps)


def sweep(
    key: PRNGKeyArray,
    target: Model,
    make_drafter: Callable[[int], Drafter],
    prompts: Prompt | Sequence[Prompt],
    lengths: Iterable[int] = (1, 2, 4, 8),
    **options: Any,
) -> Sweep:
    """Diagnoses `make_drafter(length)` for each draft length. `options` are for `diagnose`."""
    if not (lengths := sorted(set(lengths))):
        raise ValueError("lengths must hold at least one draft length")
    return Sweep({n: diagnose(key, target, make_drafter(n), prompts, **options) for n in lengths})


def _all_steps(requests: list[Request]) -> Info:
    """Pads each request's steps to the longest, as a finished sequence would."""
    each = [request.steps() for request in requests]
    count = max(len(steps.status) for steps in each)

    def stack(*fields: np.ndarray) -> np.ndarray:
        shape = len(fields), count, *fields[0].shape[1:]
        padded = np.full(shape, PADDING if fields[0].ndim > 1 else 0, np.int32)
        for row, field in zip(padded, fields, strict=True):
            row[: len(field)] = field
        return padded

    return jax.tree.map(stack, *each)
