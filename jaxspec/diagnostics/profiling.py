"""Generates with and without a drafter, and times the parts of a step."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from jaxspec.core.indexing import PADDING
from jaxspec.core.sampling_params import Sampling
from jaxspec.core.verify_methods import Method
from jaxspec.decoding import step
from jaxspec.decoding.lengths import is_auto
from jaxspec.decoding.state import Info, State
from jaxspec.diagnostics.reports import Report, Sweep, Times
from jaxspec.dispatch import Implementation
from jaxspec.engine.engine import Loop
from jaxspec.engine.inputs import Prompt, make_job
from jaxspec.engine.programs import Models, Pools, program
from jaxspec.engine.request import Request
from jaxspec.protocols import AcceptanceRule, Draft, Drafter, Model
from jaxspec.utils import checks

_REPEATS = 7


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
    if is_auto(drafter):
        raise ValueError('diagnose needs a fixed num_drafts; got "auto". `sweep` compares several.')
    checks.count("max_new_tokens", max_new_tokens, 1)

    def start(drafter: Drafter | None, method: Any, budgets: Any, **options: Any) -> Loop:
        job = make_job(
            key, target, drafter, prompts, max_new_tokens=budgets, sampling=sampling, **options
        )
        return Loop(
            job, {"method": method, "implementation": implementation}, batch_size=batch_size
        )

    def finish(loop: Loop) -> tuple[list[Request], int, float]:
        loop.run()
        return loop.job.requests, loop.num_steps, loop.seconds / loop.num_steps

    parts = _time_parts(start(drafter, method, max_new_tokens))
    requests, num_steps, seconds = finish(start(drafter, method, max_new_tokens))
    lengths = [max(len(request.output), 1) for request in requests]
    _, num_plain_steps, plain_seconds = finish(start(None, "auto", lengths, stop_tokens=[]))
    times = Times(*parts, step=seconds, plain_step=plain_seconds)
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
    each = [request.all_steps() for request in requests]
    count = max(len(steps.status) for steps in each)

    def stack(*fields: np.ndarray) -> np.ndarray:
        shape = len(fields), count, *fields[0].shape[1:]
        padded = np.full(shape, PADDING if fields[0].ndim > 1 else 0, np.int32)
        for row, field in zip(padded, fields, strict=True):
            row[: len(field)] = field
        return padded

    return jax.tree.map(stack, *each)


def _time_parts(loop: Loop) -> tuple[float, float, float]:
    """Drafting, the target and verification, each alone, on the first batch of prompts."""
    loop.fill()
    engine, tables = loop.engine, loop.page_tables()

    def timed(part: Any, *inputs: Any) -> tuple[float, Any]:
        seconds = []
        for _ in range(_REPEATS):
            started = time.perf_counter()
            engine.pools, engine.slots, result = jax.block_until_ready(
                engine.call(part, engine.pools, engine.slots, tables, *inputs)
            )
            seconds.append(time.perf_counter() - started)
        return statistics.median(seconds), result

    drafting, drafts = timed(_draft)
    reading, logits = timed(_read, drafts)
    return drafting, reading, timed(_verify, drafts, logits)[0]


@program(1, 2)
def _draft(models: Models, pools: Pools, slots: State, tables: Array) -> Any:
    def one(state: State) -> tuple[State, Draft]:
        return step.propose(models.target, models.drafter, state, **models.options)

    return models.over_slots(one, pools, slots, tables)


@program(1, 2)
def _read(models: Models, pools: Pools, slots: State, tables: Array, drafts: Draft) -> Any:
    def one(state: State, draft: Draft) -> tuple[State, Array]:
        return step.read_draft(models.target, models.drafter, state, draft)[:2]

    return models.over_slots(one, pools, slots, tables, drafts)


@program(1, 2)
def _verify(models: Models, pools: Pools, slots: State, tables: Array, *inputs: Any) -> Any:
    def one(state: State, draft: Draft, logits: Array) -> Any:
        method = models.options["method"]
        return state, step.judge(models.target, state, draft, logits, method, None)[0]

    return models.over_slots(one, pools, slots, tables, *inputs)
