"""The host's loop: fill the slots, run the device for a while, collect, and again."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxspec.decoding.state import Finish, Info
from jaxspec.engine import sizing
from jaxspec.engine.inputs import Job, pad_rows
from jaxspec.engine.pacing import Pacer, pacer_for
from jaxspec.engine.programs import MOST_STEPS
from jaxspec.engine.prompt_cache import PromptCache
from jaxspec.engine.request import Request
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import Scheduler
from jaxspec.utils import meshes
from jaxspec.utils.chunks import round_up
from jaxspec.utils.devices import bytes_of

# Given a request and how much of its output is old. It may end the request.
OnSteps = Callable[[Request, int], None]

# The host looks in about this often, to move the progress bar and to hear Ctrl-C.
SECONDS_PER_VISIT = 0.4
# A narrower batch is another compilation, so it must save this factor, for this many tokens.
_NARROWS_BY, _NARROWS_FOR = 4, 128


class Loop:
    """Decodes a job's requests. The clock decides only the speed.

    Attributes:
        seconds: Spent decoding, without compilation and the prompts.
        num_steps: Steps of the whole batch.
    """

    def __init__(
        self,
        job: Job,
        options: dict[str, Any],
        *,
        batch_size: int | None = None,
        cache_bytes: int | None = None,
        prompt_cache: PromptCache | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        """`options` are for `decode_step`. The other arguments are as for `generate`."""
        if not isinstance(prompt_cache, PromptCache | None):
            raise TypeError(f"prompt_cache must be a jaxspec.PromptCache; got {prompt_cache!r}")
        self.job, self.seconds, self.num_steps = job, 0.0, 0
        self.cache = prompt_cache
        self._plain_seconds = 0.0
        self.engine = engine = Runner(
            job, _for_any_length(options) if job.lengths else options, mesh
        )
        if prompt_cache is not None and job.is_rounded and not engine.is_target_paged:
            engine.set_capacity(prompt_cache.capacity_for(job, engine))

        self.queues = _deal(job.requests, engine.num_groups)
        self.memory = sizing.Memory.of(engine, cache_bytes, prompt_cache)
        self.num_slots = self.memory.num_slots(self.queues[0] or job.requests, batch_size, engine)
        self.may_narrow = batch_size is None and engine.num_groups == 1
        self.memory.check_fits(job.requests, self.num_slots)
        self.rules = sizing.rules(job, engine, self.memory, self.num_slots, prompt_cache)
        self.schedulers = [Scheduler(queue, self.num_slots, self.rules) for queue in self.queues]
        longest = round_up(max(len(request.prompt) for request in job.requests))
        self._latest = _latest_step(
            (engine.plan, self.num_slots, longest, bytes_of(engine.weights))
        )
        if job.lengths:
            engine.num_drafts = self._pacer.choose()[0]

    @property
    def speedup(self) -> float | None:
        return self._plain_seconds / self.seconds if self._plain_seconds else None

    def run(
        self, on_steps: OnSteps | None = None, seconds_per_visit: float = SECONDS_PER_VISIT
    ) -> None:
        """Finishes every request. With no `seconds_per_visit`, `on_steps` sees each step."""
        with (
            contextlib.nullcontext()
            if self.cache is None
            else self.cache.lent(self.engine, self.schedulers)
        ):
            while self.fill():
                fitting = int(np.clip(seconds_per_visit / self._latest.seconds, 1, MOST_STEPS))
                count = meshes.least(fitting, self.engine.plan.mesh)
                started, before = self._clock(), self.num_steps
                if self.job.lengths:
                    self._visit_at_best_length(count, on_steps)
                else:
                    self._visit(count, on_steps)
                self.seconds += (seconds := self._clock() - started)
                self._latest.seconds = max(seconds, 1e-6) / max(self.num_steps - before, 1)

    def fill(self) -> bool:
        """Gives slots and pages to as many requests as can have them; False if all are done."""
        for scheduler in self.schedulers:
            for slot, set_aside in scheduler.reserve():
                if not self.engine.is_incremental:
                    set_aside.drafter = self.engine.caches_of(slot)[1]
        while any(admissions := [scheduler.admit() for scheduler in self.schedulers]):
            self._grow()
            started, requests = self._clock(), [each and each.request for each in admissions]
            if self.engine.slots is None:
                first = next(filter(None, requests))
                self.engine.open_slots(first, self.num_slots)
            widths = sizing.chunk_widths(self.job, self.engine, requests)
            caches = self.engine.prefill(admissions, self._tables(requests), widths)
            self.engine.seat(admissions, caches)
            for scheduler, request in zip(self.schedulers, requests, strict=True):
                if request is not None:
                    request.prefill_seconds += self._clock() - started
                    request.num_unread = 0
                    scheduler.prefilled(request, caches)
        if not any(scheduler.running for scheduler in self.schedulers):
            return False
        self._grow()
        self._narrow()
        return True

    def page_tables(self) -> np.ndarray:
        """Of every slot."""
        return self._tables([request for _, _, request in self._slots()])

    def drafter_state(self, request: Request) -> Any:
        """For `on_steps`."""
        row = [seated for _, _, seated in self._slots()].index(request)
        group, slot = divmod(row, self.num_slots)
        return jax.tree.map(lambda x: x[group], meshes.to_host(self.engine.caches_of(slot)[1]))

    @property
    def _pacer(self) -> Pacer:
        # If other arrays come to have these ids, the pacer soon corrects itself.
        setting = self.engine.plan, self.num_slots, hash(tuple(map(id, self.engine.leaves)))
        return pacer_for(setting, self.job.lengths)

    def _visit_at_best_length(self, count: int, on_steps: OnSteps | None) -> None:
        pacer, mesh = self._pacer, self.engine.plan.mesh

        def agreed(seconds: float) -> float:
            return meshes.least(max(round(seconds * 1e9), 1), mesh) / 1e9

        length, most = (meshes.least(number, mesh) for number in pacer.choose())
        self.engine.num_drafts, started = length, self._clock()
        if length:
            self._catch_up()
        catching_up = agreed(self._clock() - started)
        num_steps, seconds, steps = self._visit(min(count, most), on_steps)
        pacer.record(length, num_steps, agreed(seconds), np.asarray(steps.num_accepted))
        pacer.charge(catching_up)
        step = pacer.costs.get(0, seconds / num_steps)
        self._plain_seconds += num_steps * step * float(np.mean(steps.num_emitted))

    def _catch_up(self) -> None:
        requests = [request for _, _, request in self._slots()]
        if any(request and request.num_unread for request in requests):
            self.engine.catch_up(requests, self.page_tables())

    def _visit(self, count: int, on_steps: OnSteps | None) -> tuple[int, float, Info]:
        """Returns the number of steps, their seconds, and the `Info` of each sequence's each."""
        slots, started = self._slots(), self._clock()
        last_lengths = [0 if r is None else scheduler.last_length(r) for scheduler, _, r in slots]
        until = [(count, self._fewest_running(scheduler)) for scheduler in self.schedulers]
        steps, counts, finishes = self.engine.advance(
            self.page_tables(), np.array(last_lengths, np.int32), np.array(until, np.int32)
        )
        seconds, ended = self._clock() - started, []
        self.num_steps += (num_steps := int(counts.max()))
        falls_behind = self.engine.num_drafts == 0 and self.engine.is_incremental
        falls_behind &= not hasattr(self.job.drafter, "taps")
        for row, (scheduler, slot, request) in enumerate(slots):
            if request is None or not counts[row]:
                continue
            own = Info._make(None if x is None else x[row, : counts[row]].copy() for x in steps)
            num_seen = len(request.output)
            request.record(own, Finish(finishes[row]))
            request.num_unread += falls_behind * (len(request.output) - num_seen)
            if on_steps is not None:
                on_steps(request, num_seen)
            if request.finish != Finish.RUNNING:
                ended.append((scheduler, slot, request))
        self._retire(ended)
        is_taken = np.arange(MOST_STEPS) < counts[:, None]
        return num_steps, seconds, jax.tree.map(lambda field: field[is_taken], steps)

    def _retire(self, ended: list[tuple[Scheduler, int, Request]]) -> None:
        if ended and self.rules.keeps_texts:
            self._catch_up()
        self.engine.remember([request for _, _, request in ended])
        for scheduler, slot, request in ended:
            is_kept = self.rules.keeps_texts and request.finish != Finish.BAD_TARGET_ROW
            scheduler.retire(slot, self.engine.caches_of(slot) if is_kept else None)

    def _fewest_running(self, scheduler: Scheduler) -> int:
        """The device stops when no more than this many run, since the host then has work to do."""
        if scheduler.waiting:
            return len(scheduler.running) - 1
        return self.num_slots // _NARROWS_BY if self.may_narrow else 0

    def _narrow(self) -> None:
        scheduler = self.schedulers[0]
        running = scheduler.running.values()
        if self.may_narrow and len(running) <= self._fewest_running(scheduler):
            if max(request.max_length - request.length for request in running) < _NARROWS_FOR:
                self.may_narrow = False
            else:
                self.num_slots = round_up(len(running))
                self.engine.narrow(scheduler.narrow(self.num_slots))

    def _grow(self) -> None:
        needed, most = max(s.pages.high_water for s in self.schedulers), self.rules.max_pages
        if self.memory.page and needed > (present := self.engine.num_pages):
            first = self.memory.first_pages(self.queues, self.num_slots, self.job.capacity)
            wanted = max(first, 4 * present, needed)
            # Pools that might grow again must leave room for their successors.
            self.engine.grow(most if present and 3 * wanted > most else min(wanted, most))

    def _slots(self) -> list[tuple[Scheduler, int, Request | None]]:
        places = itertools.product(self.schedulers, range(self.num_slots))
        return [(scheduler, slot, scheduler.running.get(slot)) for scheduler, slot in places]

    def _tables(self, requests: list[Request | None]) -> np.ndarray:
        return pad_rows([[] if r is None else r.pages for r in requests], self.engine.table_width)

    def _clock(self) -> float:
        return time.perf_counter() - self.engine.compiler.seconds


@dataclasses.dataclass
class _Step:
    seconds: float = math.inf


@functools.lru_cache(64)
def _latest_step(setting: Hashable) -> _Step:
    """A call like an earlier one need not spend a visit on timing a single step."""
    return _Step()


def _for_any_length(options: dict[str, Any]) -> dict[str, Any]:
    """Only exact target-only verification gives the same text whatever is drafted."""
    method, lossy = options["method"], options.get("lossy")
    if method not in ("auto", "target_only") or lossy is not None:
        got = f"method={method!r}" if lossy is None else f"lossy={lossy}"
        raise ValueError(f'num_drafts="auto" needs exact "target_only" verification; got {got}')
    return options | {"method": "target_only"}


def _deal(requests: list[Request], num_groups: int) -> list[list[Request]]:
    """A queue for each group of devices, in runs, so that a prompt's samples mostly share one."""
    live = [request for request in requests if request.finish == Finish.RUNNING]
    size = max(-(-len(live) // num_groups), 1)
    return [live[group * size : (group + 1) * size] for group in range(num_groups)]
