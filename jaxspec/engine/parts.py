"""Times the parts of a step, each as a program of its own."""

import statistics
import time
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxspec.decoding import step
from jaxspec.decoding.state import State
from jaxspec.engine import programs
from jaxspec.engine.batch import Batch
from jaxspec.engine.programs import Models, Pools, Program, program
from jaxspec.protocols import Draft

_REPEATS = 7


def time_parts(batch: Batch) -> tuple[float, float, float]:
    """On a copy of the slots. What it writes to the pages lies beyond the texts."""
    runner, (seats, visit) = batch.runner, batch.visit(batch.choose_width(), 1)
    places = np.array([seat.slot if seat else 0 for seat in seats], np.int32)
    rows = runner.call(programs.gather, runner.slots, places)

    def timed(part: Program, *inputs: Any) -> tuple[float, Any]:
        nonlocal rows
        seconds = []
        for _ in range(_REPEATS):
            started = time.perf_counter()
            runner.pools, rows, result = jax.block_until_ready(
                runner.call(part, runner.pools, rows, visit.tables, *inputs)
            )
            seconds.append(time.perf_counter() - started)
        return statistics.median(seconds), result

    drafting, drafts = timed(_draft)
    reading, logits = timed(_read, drafts)
    return drafting, reading, timed(_verify, drafts, logits)[0]


@program(1, 2, decodes=True)
def _draft(models: Models, pools: Pools, slots: State, tables: Array) -> Any:
    def one(state: State) -> tuple[State, Draft]:
        return step.propose(models.target, models.drafter, state, models.options["method"], None)

    return models.over_slots(one, pools, slots, tables)


@program(1, 2, decodes=True)
def _read(models: Models, pools: Pools, slots: State, tables: Array, drafts: Draft) -> Any:
    def one(state: State, draft: Draft) -> tuple[State, Array]:
        return step.read_draft(models.target, models.drafter, state, draft)[:2]

    return models.over_slots(one, pools, slots, tables, drafts)


@program(1, 2, decodes=True)
def _verify(models: Models, pools: Pools, slots: State, tables: Array, *inputs: Any) -> Any:
    def one(state: State, draft: Draft, logits: Array) -> Any:
        method = models.options["method"]
        return state, step.judge(models.target, state, draft, logits, method, None)[0]

    return models.over_slots(one, pools, slots, tables, *inputs)
