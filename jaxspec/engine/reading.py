"""Admits waiting requests, reads their prompts, and moves them to their slots."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxspec.core.indexing import PADDING
from jaxspec.decoding.state import Finish, State
from jaxspec.engine import programs, sizing
from jaxspec.engine.packing import Piece, Shape, best_shape, pack, pad_rows, share_out
from jaxspec.engine.processors import OwnProcessors
from jaxspec.engine.request import Request
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import Scheduler, Seat

# Sequences that are seated, or whose last pages are copied, in one call.
_AT_ONCE = 16

Groups = Sequence[Sequence[Seat]]  # seats, for each group of devices


class Reader:
    """Launches a pass while the last one runs. With more in flight, Ctrl-C would go unheard."""

    def __init__(self, runner: Runner, schedulers: list[Scheduler], own: OwnProcessors) -> None:
        self.runner, self.schedulers, self.own = runner, schedulers, own
        self.rules = schedulers[0].rules
        # Own processors may hold large tables, which a padding row would copy for nothing.
        is_light = runner.shapes.is_paged and own.unused is None
        self._at_once = min(_AT_ONCE if is_light else 1 if own.unused else 8, self.rules.num_lanes)
        self._pass: tuple[Any, dict[Request, int], float] | None = None
        self._empty: Any = None

    def open(self, request: Request) -> None:
        """Vacant rows are stepped too, so the slots start as copies of a real request."""
        runner, (num_slots, num_lanes, *_) = self.runner, self.rules
        self._empty = self._begin(request.text)
        runner.lanes = self._rows_of(self._empty, [0] * num_lanes)
        rows = self._complete([request] * runner.num_groups * self._at_once, None)
        runner.slots = self._rows_of(rows, [0] * num_slots)

    def read_all(self, make_room: Callable[[], None]) -> None:
        """As many prompts as there are slots and pages for. `make_room` readies the pools."""
        runner = self.runner
        most = max(rows * width for rows, width in self._shapes())
        while True:
            admitted = [
                each.admit(most if runner.shapes.is_paged else 2**62) for each in self.schedulers
            ]
            if not any(each.reading for each in self.schedulers):
                return
            make_room()
            self._start(admitted)
            self._read_chunk()
            ready: list[list[Seat]] = [[] for _ in self.schedulers]
            for seats, each in zip(ready, self.schedulers, strict=True):
                for seat in [x for x in each.reading.values() if x.num_read == x.read_to]:
                    if each.wants_text(seat):
                        has_own = self.rules.has_snapshots
                        each.keep(
                            seat, self._rows_of(runner.lanes, [seat.lane]) if has_own else None
                        )
                    if each.go_on(seat):
                        seats.append(seat)
            self._seat(ready)

    def likely_calls(self) -> list[Any]:
        """For `Runner.prepare`: the calls that the present requests will probably need."""
        first, shapes = self.schedulers[0], self._shapes()
        lengths = [seat.read_to - seat.num_read for seat in first.reading.values()]
        lengths += [r.length - 1 for r in itertools.islice(first.waiting, len(first.free_slots))]
        num_lanes, found = self.rules.num_lanes, []
        if any(lengths := lengths[:num_lanes]):
            found = [best_shape(shapes, [lengths], self.runner.shapes.is_paged)]
            if not self.runner.is_cpu:  # which has few cores to compile on
                found += [shape for shape in shapes if math.prod(shape) < math.prod(found[0])]
        pools, lanes, none = (
            self.runner.pools,
            self.runner.lanes,
            [list[Any]()] * len(self.schedulers),
        )
        chunks = [self._chunk(shape, none, none, num_lanes) for shape in found]
        calls = [(programs.read, (pools, lanes, *chunk), None) for chunk in chunks]
        if pools and (first.keeps_texts or len(first.reading) + len(first.waiting) > 1):
            places = np.zeros(_AT_ONCE * len(self.schedulers), np.int32)
            calls.append((programs.copy_pages, (pools, places, places), None))
        return calls

    def catch_up(self) -> None:
        """Has the drafter of each slot read the tokens that came while it rested."""
        runner = self.runner
        seats = [[x for x in each.running.values() if x.num_unread] for each in self.schedulers]

        def unread(seat: Seat) -> Piece:
            text = seat.request.text  # even before it rested, it lacked the last two tokens
            return Piece(seat.slot, text, max(seat.length - seat.num_unread - 2, 0), len(text) - 1)

        pieces = [list(map(unread, group)) for group in seats]
        while shared := self._share_out(pieces):
            chunk = self._chunk(*shared, seats, self.rules.num_slots)
            caches = runner.slots.cache, runner.slots.drafter
            runner.pools, (cache, state), done = runner.call(
                programs.catch_up, runner.pools, caches, *chunk
            )
            runner.slots = runner.slots._replace(cache=cache, drafter=state)
            jax.block_until_ready(done)
            pieces = [
                [whole._replace(start=part.end) for whole, part in zip(*each, strict=True)]
                for each in zip(pieces, shared[1], strict=True)
            ]
        for seat in itertools.chain(*seats):
            seat.num_unread = 0

    def wait(self) -> float | None:
        """For any pass in flight, whose time its prompts then share. Gives the time of its end."""
        if self._pass is None:
            return None
        (done, counts, started), self._pass = self._pass, None
        jax.block_until_ready(done)
        seconds = (self._clock() - started) / sum(counts.values())
        for request, count in counts.items():
            request.prefill_seconds += count * seconds
        return time.perf_counter()

    def snapshot(self, slot: int) -> Any:
        """That slot's own caches, from every group."""
        return self._rows_of((self.runner.slots.cache, self.runner.slots.drafter), [slot])

    def _start(self, admitted: Groups) -> None:
        """Gives each seat its prefix's last page, and its lane the caches to start from."""
        runner, has = self.runner, self.runner.traits
        copying = [[seat for seat in seats if seat.copy and runner.pools] for seats in admitted]
        for some in _batches(copying, _AT_ONCE):
            pairs = np.array([seat.copy if seat else (0, PADDING) for seat in some], np.int32)
            runner.pools = runner.call(programs.copy_pages, runner.pools, *pairs.T)
        for group, seats in enumerate(admitted if runner.shapes.own else ()):
            for seat in seats:
                if runner.shapes.is_paged and seat.num_read < seat.read_to:
                    continue  # reading replaces all that it has
                cache, state = seat.caches or self._empty
                if not has.is_incremental and jax.tree.leaves(state):
                    state, seat.request.drafter_state = seat.request.drafter_state, None
                    state = self._begin(seat.text)[1] if state is None else state
                # A hollow cache notes its capacity, which may have been another when it was saved.
                caches = jax.tree.unflatten(
                    jax.tree.structure(self._empty), jax.tree.leaves((cache, state))
                )
                places = np.full(runner.num_groups, PADDING, np.int32)
                places[group], seat.caches = seat.lane, None
                runner.lanes = runner.call(programs.scatter, runner.lanes, caches, places)

    def _read_chunk(self) -> None:
        runner, seats = self.runner, [[*each.reading.values()] for each in self.schedulers]
        pieces = [[Piece(x.lane, x.text, x.num_read, x.read_to) for x in group] for group in seats]
        if not (shared := self._share_out(pieces)):
            return
        chunk, started = self._chunk(*shared, seats, self.rules.num_lanes), self._clock()
        runner.pools, runner.lanes, done = runner.call(
            programs.read, runner.pools, runner.lanes, *chunk
        )
        counts = {}
        for seat, piece in zip(itertools.chain(*seats), itertools.chain(*shared[1]), strict=True):
            counts[seat.request], seat.num_read = piece.end - piece.start, piece.end
        if self.wait():
            started = self._clock()
        self._pass = done, counts, started

    def _share_out(self, groups: list[list[Piece]]) -> tuple[Shape, list[list[Piece]]] | None:
        """The next pass's shape, and what it reads of each piece. None if nothing is left."""
        lengths = [[max(x.end - x.start, 0) for x in pieces] for pieces in groups]
        if not any(map(any, lengths)):
            return None
        shape = best_shape(self._shapes(), lengths, splits := self.runner.shapes.is_paged)
        counts = [share_out(shape, each, splits) for each in lengths]
        return shape, [
            [x._replace(end=x.start + count) for x, count in zip(*each, strict=True)]
            for each in zip(groups, counts, strict=True)
        ]

    def _chunk(self, shape: Shape, pieces: list[list[Piece]], seats: Groups, size: int) -> Any:
        """The page tables of `size` lanes, and the rows."""
        tables = np.full((len(pieces), size, self.runner.table_width), PADDING, np.int32)
        for table, own_pieces, own_seats in zip(tables, pieces, seats, strict=True):
            for piece, seat in zip(own_pieces, own_seats, strict=True):
                table[piece.lane, : len(seat.pages)] = seat.pages
        chunks = [pack(shape, [x for x in each if x.end > x.start], size) for each in pieces]
        return np.vstack(list(tables)), jax.tree.map(lambda *x: np.concatenate(x), *chunks)

    def _shapes(self) -> list[Shape]:
        requests = (
            request for each in self.schedulers for request in (*each.reading, *each.running)
        )
        shortest = 2**31
        if self.runner.traits.has_unknown_limit:
            shortest = min((request.max_length for request in requests), default=shortest)
        return sizing.chunk_shapes(self.runner, self.rules.num_lanes, shortest)

    def _seat(self, ready: Groups) -> None:
        for seats in _batches(ready, self._at_once):
            some = next(filter(None, seats))  # which also fills the rows that seat nothing
            lanes = [(seat or some).lane for seat in seats]
            rows = self._complete([(seat or some).request for seat in seats], lanes)
            places = np.array([seat.slot if seat else PADDING for seat in seats], np.int32)
            self.runner.slots = self.runner.call(programs.scatter, self.runner.slots, rows, places)

    def _complete(self, requests: list[Request], lanes: list[int] | None) -> State:
        """The requests as a batched `State`, whose keys are raw."""
        _, capacity, num_stops = self.own.sizes
        settings = [request.settings for request in requests]
        own = [(x.key, x.sampling, self.own.of(r)) for x, r in zip(settings, requests, strict=True)]
        key, sampling, processor = jax.tree.map(lambda *rows: np.array(rows), *own)
        counts = [
            (r.length, len(r.prompt), r.budget - len(r.output), Finish.RUNNING) for r in requests
        ]
        columns: Any = np.array(counts, np.int32).T
        tokens: Any = pad_rows([request.text for request in requests], capacity)
        stops: Any = pad_rows([each.stop_tokens for each in settings], num_stops)
        length, prompt_length, budget, finish = columns
        sizes = length, prompt_length, budget
        rows = State(key, tokens, *sizes, stops, sampling, processor, finish, None, None)
        places = np.array(lanes or [0] * len(requests), np.int32)
        return self.runner.call(programs.complete, rows, self.runner.lanes, places)

    def _begin(self, text: np.ndarray) -> Any:
        """Empty caches. A drafter that is not incremental has read the text."""
        count = self.runner.num_groups
        tokens = pad_rows([text] * count, self.runner.plan.capacity)
        return self.runner.call(programs.begin, tokens, np.full(count, len(text), np.int32))

    def _rows_of(self, batch: Any, places: list[int]) -> Any:
        """The same rows of every group."""
        if not jax.tree.leaves(batch):
            return batch
        places = places * self.runner.num_groups
        return self.runner.call(programs.gather, batch, np.array(places, np.int32))

    def _clock(self) -> float:
        return time.perf_counter() - self.runner.compiler.seconds


def _batches(groups: Groups, size: int) -> Iterator[list[Seat | None]]:
    """`size` seats of each group at a time, padded with None."""
    for first in range(0, max(map(len, groups)), size):
        parts = [seats[first : first + size] for seats in groups]
        yield [seat for part in parts for seat in [*part, *[None] * (size - len(part))]]
