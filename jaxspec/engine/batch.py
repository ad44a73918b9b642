"""The requests in flight at one set of sizes: each visit to the device, and its results."""

import dataclasses
import functools
import math
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxspec.core.indexing import PADDING
from jaxspec.decoding.state import Finish, Info
from jaxspec.engine import programs, sizing
from jaxspec.engine.cascades import cascade_for, could_share
from jaxspec.engine.pacing import Pacer, pacer_for
from jaxspec.engine.packing import pad_rows
from jaxspec.engine.processors import OwnProcessors
from jaxspec.engine.programs import MOST_STEPS, Visit
from jaxspec.engine.reading import Reader
from jaxspec.engine.request import Request
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import Scheduler, Seat
from jaxspec.ops.attention.paged_cache import PAGE_SIZE
from jaxspec.utils import meshes

# Slots are refilled once this share of the sequences has ended, so that prompts share a pass.
_REFILLS_AT = 1 / 16
# A narrower step is another compilation, so it must be wanted for this many tokens. Unless it is
# compiled beside the first, it must also save this factor.
_NARROWS_FOR, _NARROWS_BY = 128, 4


@dataclasses.dataclass
class Totals:
    """Of an engine's decoding. `plain_seconds` is what "auto" estimates for no drafts."""

    seconds: float = 0.0
    plain_seconds: float = 0.0
    num_steps: int = 0
    num_slot_steps: int = 0


class _Flight(NamedTuple):
    """A visit that has been launched."""

    result: Future[Any]
    seats: list[Seat | None]  # by row
    num_drafts: int | None
    started: float
    catching_up: float


class Batch:
    """The clock decides when the host looks in, and not what runs together.

    Attributes:
        is_last: Whether no more requests will come.
        cascades: Whether steps read shared pages once, as they do from the first that there are.
        first_pages: The least size of the pools.
        lengths: The numbers of drafts to choose among, if any.
        used: The widths of step that are compiled, or soon will be.
    """

    def __init__(
        self,
        runner: Runner,
        schedulers: list[Scheduler],
        own: OwnProcessors,
        first_pages: int,
        lengths: tuple[int, ...],
        totals: Totals,
    ) -> None:
        self.runner, self.schedulers, self.rules = runner, schedulers, schedulers[0].rules
        self.first_pages, self.lengths, self.totals = first_pages, lengths, totals
        self.reader, self.is_last, self.keeps_states = Reader(runner, schedulers, own), False, False
        self.flight: _Flight | None = None
        self.cascades = False
        self.used, self._widths = set[int](), sizing.widths(runner, self.rules.num_slots)
        self._refills_at, self._foreseen = [self.rules.num_slots] * len(schedulers), set[Any]()
        self._setting = hash((runner.plan, runner.kinds, str(runner.device)))

    @property
    def seats(self) -> list[Seat]:
        return [seat for each in self.schedulers for seat in each.running.values()]

    def add(self, requests: Sequence[Request]) -> None:
        """Fills one group after another, but sends a request where its prefix is."""
        loads = [len(each.waiting) + len(each.running) for each in self.schedulers]
        quota = math.ceil((sum(loads) + len(requests)) / len(loads))
        for request in requests:
            groups = [group for group, load in enumerate(loads) if load < quota]
            if len(groups) > 1:
                groups.sort(key=lambda g, r=request: -self.schedulers[g].pages.find(r.text)[1])  # type: ignore[misc]
            self.schedulers[groups[0]].add(request)
            loads[groups[0]] += 1
            self._refills_at[groups[0]] = self.rules.num_slots
        if requests and self.runner.can_cascade and not self.cascades:
            self.cascades = could_share(self._requests())

    def fill(self) -> None:
        """Gives slots and pages to as many requests as can have them."""
        for group, scheduler in enumerate(self.schedulers):
            for seat in scheduler.reserve():
                self._save_drafter(seat)
                self._refills_at[group] = _fewer(len(scheduler.running))
        each = zip(self.schedulers, self._refills_at, strict=True)
        if any(s.waiting and s.free_slots and len(s.running) <= count for s, count in each):
            self.reader.read_all(self._make_room)
            self._refills_at = [_fewer(len(s.running)) for s in self.schedulers]
        self._grow()

    def launch(self, seconds: float) -> None:
        """Starts a visit of about that long."""
        runner, mesh, width = self.runner, self.runner.plan.mesh, self.choose_width()
        fitting = int(np.clip(seconds / _latest_step(self._setting, width).seconds, 1, MOST_STEPS))
        count, num_drafts, catching_up = meshes.least(fitting, mesh), None, 0.0
        if not runner.overlaps or self.lengths:
            self.reader.wait()
        if self.lengths:
            num_drafts, most = (meshes.least(x, mesh) for x in self._pacer(width).choose())
            count, started = min(count, most), time.perf_counter() - runner.compiler.seconds
            if num_drafts:
                self.reader.catch_up()
            catching_up = time.perf_counter() - runner.compiler.seconds - started
        seats, visit = self.visit(width, count)
        started = time.perf_counter() - runner.compiler.seconds
        result = runner.advance(visit, num_drafts)
        started += runner.compiler.seconds
        started = self.reader.wait() or started
        self.flight = _Flight(result, seats, num_drafts, started, catching_up)

    def collect(self, updated: dict[Request, None]) -> None:
        """Waits for the visit, and adds the requests that it changed."""
        flight, has = self.flight, self.runner.traits
        assert flight is not None
        (steps, counts, finishes), ended = flight.result.result()
        self.flight, seconds, num_steps = None, max(ended - flight.started, 1e-6), int(counts.max())
        # Requests keep views of these, which so should be no larger than need be.
        steps = jax.tree.map(lambda field: field[:, :num_steps].copy(), steps)
        falls_behind = flight.num_drafts == 0 and has.is_incremental and has.taps is None
        gains = steps.num_emitted.sum(axis=1).tolist()
        for row, (seat, count) in enumerate(zip(flight.seats, counts.tolist(), strict=True)):
            if seat is None or not count:
                continue
            seat.length += gains[row]
            seat.num_unread += gains[row] * falls_behind
            if not (request := seat.request).done:
                if request not in updated:
                    request.num_seen, updated[request] = len(request.output), None
                own = Info._make([None if x is None else x[row, :count] for x in steps])
                request.record(own, Finish(finishes[row]))
                request.seconds += seconds
        self._time(flight, steps, counts, seconds)

    def retire(self, every: bool = False) -> None:
        """Frees the slots of the requests that have ended or, for other sizes, of `every` one."""
        ended = [(s, x) for s in self.schedulers for r, x in s.running.items() if every or r.done]
        keeps_texts = self.schedulers[0].keeps_texts and self.rules.max_prefixes > 0
        if ended and (keeps_texts or every):
            self.reader.catch_up()
        self.runner.remember(
            [(x.request.prompt, x.request.output) for _, x in ended if x.request.done]
        )
        for scheduler, seat in ended:
            request = seat.request
            if not request.done:
                self._save_drafter(seat)
            elif self.keeps_states:
                state = meshes.to_host(self.reader.snapshot(seat.slot)[1])
                group = self.schedulers.index(scheduler)
                request.drafter_state = jax.tree.map(lambda x, group=group: x[group], state)
            is_kept = keeps_texts or (not request.done and self.rules.max_prefixes > 0)
            is_kept &= request.finish != Finish.BAD_TARGET_ROW
            is_copied = is_kept and self.rules.has_snapshots
            scheduler.retire(
                request, is_kept, self.reader.snapshot(seat.slot) if is_copied else None
            )

    def is_outgrown(self) -> bool:
        """Whether a text is about to fill the capacity, though it may be longer."""
        capacity, last = self.runner.plan.capacity, self._last_length
        return any(x.length > last for x in self.seats if x.request.max_length > capacity)

    def choose_width(self) -> int:
        count = max(len(each.running) for each in self.schedulers)
        best = next(width for width in self._widths if width >= count)
        present = min((width for width in self.used if width >= count), default=None)
        if present is None or (best * _NARROWS_BY <= present and self._is_long()):
            self.used.add(present := best)
        return present

    def visit(self, width: int, count: int) -> tuple[list[Seat | None], Visit]:
        """Each row's seat, and the device's orders."""
        seats, is_in_place = list[Seat | None](), self._is_in_place(width)
        for each in self.schedulers:
            # The longest come first, so that attention does not end by waiting for one of them.
            ordered = sorted(each.running.values(), key=lambda seat: -seat.length)
            rows = (
                {seat.slot: seat for seat in ordered} if is_in_place else dict(enumerate(ordered))
            )
            seats += map(rows.get, range(width))
        until = [(count, self._fewest(group)) for group in range(len(self.schedulers))]
        return seats, self._orders(seats, until)

    def _orders(self, seats: Sequence[Seat | None], until: list[tuple[int, int]]) -> Visit:
        capacity, width = self.runner.plan.capacity, len(seats) // len(self.schedulers)

        def last_length(seat: Seat | None) -> int:
            if seat is None:
                return 0
            last = len(seat.pages) * PAGE_SIZE - self.rules.lookahead
            return min(last, self._last_length) if seat.request.max_length > capacity else last

        places = np.array([seat.slot if seat else PADDING for seat in seats], np.int32)
        tables, cascade = [seat.pages if seat else [] for seat in seats], None
        if self.cascades and width > 1:
            each = [cascade_for(tables[at : at + width]) for at in range(0, len(seats), width)]
            cascade = jax.tree.map(lambda *groups: np.concatenate(groups), *each)
        return Visit(
            None if self._is_in_place(width) else places,
            pad_rows(tables, self.runner.table_width),
            np.array(list(map(last_length, seats)), np.int32),
            np.array(until, np.int32),
            cascade,
        )

    def _is_in_place(self, width: int) -> bool:
        """Own caches are large, and so stay where they are if they can."""
        return width == self.rules.num_slots and self.rules.has_snapshots

    @property
    def _last_length(self) -> int:
        return self.runner.plan.capacity - self.rules.lookahead - 2

    def _fewest(self, group: int) -> int:
        """The device stops when no more than this many run, since the host then has work to do."""
        count = len((scheduler := self.schedulers[group]).running)
        fewest = max((width for width in self._widths if width < count), default=0)
        if scheduler.waiting:
            return max(fewest, min(self._refills_at[group], count - 1))
        return fewest if self.is_last else max(fewest, _fewer(count))

    def _requests(self) -> list[Request]:
        return [r for s in self.schedulers for r in (*s.reading, *s.running, *s.waiting)]

    def _is_long(self) -> bool:
        return any(r.max_length - r.length >= _NARROWS_FOR for r in self._requests())

    def _make_room(self) -> None:
        """Before prompts are read. All that they will need is compiled side by side."""
        runner, first = self.runner, self.schedulers[0]
        self._grow()
        if runner.slots is None:
            self.reader.open(next(request for each in self.schedulers for request in each.reading))
            runner.convert_rule()
        count = len(first.running) + len(first.reading) + len(first.waiting)
        widths = [
            next((w for w in sorted(self.used) + self._widths if w >= count), self._widths[-1])
        ]
        if (occasion := (runner.num_pages, self.cascades, *widths)) in self._foreseen:
            return
        self._foreseen.add(occasion)
        if not (runner.is_cpu or self.lengths) and self._is_long():
            widths += [width for width in reversed(self._widths) if width < widths[0]]
            self.used.update(widths)
        num_drafts = self._pacer(widths[0]).choose()[0] if self.lengths else None
        groups = len(self.schedulers)
        visits = [self._orders([None] * groups * width, [(0, 0)] * groups) for width in widths]
        steps = [(programs.advance, (runner.pools, runner.slots, x), num_drafts) for x in visits]
        runner.prepare([*self.reader.likely_calls(), *steps])

    def _grow(self) -> None:
        needed, most = max(s.pages.high_water for s in self.schedulers), self.rules.max_pages
        if self.runner.shapes.pages and needed > (present := self.runner.num_pages):
            wanted = max(self.first_pages, 4 * present, needed)
            # Pools that might grow again must leave room for their successors.
            self.runner.grow(most if present and 3 * wanted > most else min(wanted, most))
        for each in self.schedulers:  # texts that no later request may want do not grow them
            is_growing = each.keeps_texts or not self.runner.pools
            each.pages.evicts_from = most if is_growing else self.runner.num_pages

    def _save_drafter(self, seat: Seat) -> None:
        """For a drafter whose state no reading of the text could rebuild."""
        if not self.runner.traits.is_incremental and jax.tree.leaves(self.runner.slots.drafter):
            seat.request.drafter_state = self.reader.snapshot(seat.slot)[1]

    def _pacer(self, width: int) -> Pacer:
        return pacer_for((self._setting, width), self.lengths)

    def _time(self, flight: _Flight, steps: Any, counts: np.ndarray, seconds: float) -> None:
        num_steps, width = max(int(counts.max()), 1), len(counts) // len(self.schedulers)
        _latest_step(self._setting, width).seconds = seconds / num_steps
        self.totals.seconds += seconds
        self.totals.num_steps += num_steps
        self.totals.num_slot_steps += int(counts.sum())
        if flight.num_drafts is None:
            return

        def agreed(seconds: float) -> float:
            return meshes.least(max(round(seconds * 1e9), 1), self.runner.plan.mesh) / 1e9

        pacer, is_taken = self._pacer(width), np.arange(num_steps) < counts[:, None]
        pacer.record(flight.num_drafts, num_steps, agreed(seconds), steps.num_accepted[is_taken])
        pacer.charge(agreed(flight.catching_up))
        step = pacer.costs.get(0, seconds / num_steps)
        self.totals.plain_seconds += num_steps * step * float(np.mean(steps.num_emitted[is_taken]))


def _fewer(count: int) -> int:
    return max(count - max(int(count * _REFILLS_AT), 1), 0)


@dataclasses.dataclass
class _Step:
    seconds: float = math.inf


@functools.lru_cache(256)
def _latest_step(setting: Hashable, width: int) -> _Step:
    """A call like an earlier one need not spend a visit on timing a single step."""
    return _Step()
