"""Continuous batching (Yu et al., 2022): which sequences have a slot, and which pages.

This is host code that knows no model. When pages run out, the newest sequence is preempted and
later recomputed, as in vLLM (Kwon et al., 2023). The oldest always fits, so all of them finish.
"""

import dataclasses
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxspec.engine.pages import Pages
from jaxspec.engine.prefixes import Prefix, Text, TextIndex
from jaxspec.engine.request import Request
from jaxspec.ops.attention.paged_cache import PAGE_SIZE, count_pages

# A common prefix is worth waiting for, or a snapshot, from this many tokens.
_WORTH_SHARING = 32
# Admission looks past this many requests that wait for another's prompt to be read.
_MOST_DEFERRED = 256


class Rules(NamedTuple):
    """What the scheduler must respect.

    Attributes:
        num_slots: The most sequences that run at once.
        num_lanes: The most whose prompts are read at once.
        max_pages: The most pages in use at once.
        lookahead: How far past its text a step may write.
        max_rollback: How far a prefix's caches can be taken back; None for any distance.
        max_prefixes: How many prefixes may be kept; 0 if none can be reused.
        has_snapshots: Whether a prefix needs a copy of caches that are not in pages.
        rereads: Whether a sequence must read a token itself, for its head's first draft.
        capacity: The longest text that a slot holds.
    """

    num_slots: int
    num_lanes: int
    max_pages: int
    lookahead: int = 0
    max_rollback: int | None = None
    max_prefixes: int = 2**31
    has_snapshots: bool = False
    rereads: bool = False
    capacity: int = 2**31


@dataclasses.dataclass(eq=False)
class Seat:
    """What a request has while it is admitted.

    Attributes:
        text: Its prompt, and its output from before any preemption.
        num_read: How much of that is cached. All but the last token are read before it runs.
        reach: As for a `Prefix`.
        length: Of the text on the device, which may run on past a stop sequence.
        pauses: Where reading is to stop, for a snapshot that other prompts will use.
        caches: The snapshot that it starts from, until its lane has that.
        copy: A prefix's last page and its own, if they part within that page.
        num_unread: Tokens that came while a drafter with a cache was resting.
    """

    request: Request
    slot: int
    lane: int
    pages: list[int]
    text: Text
    num_read: int
    reach: int
    length: int
    pauses: list[int] = dataclasses.field(default_factory=list)
    caches: Any = None
    copy: tuple[int, int] | None = None
    num_unread: int = 0

    @property
    def read_to(self) -> int:
        return self.pauses[0] if self.pauses else len(self.text) - 1


class Scheduler:
    """A request waits, is admitted and read in a lane, and then runs in its slot.

    Attributes:
        reading: Seats by request, like `running`, with the oldest first.
        keeps_texts: Whether later requests may come, and want the texts of these.
    """

    def __init__(self, rules: Rules, kept: Iterable[Prefix] = ()) -> None:
        self.rules, self.keeps_texts = rules, True
        self.pages = Pages(rules.max_pages, rules.max_prefixes, rules.max_rollback, kept)
        self.waiting = deque[Request]()
        self.reading: dict[Request, Seat] = {}
        self.running: dict[Request, Seat] = {}
        self.free_slots = list(reversed(range(rules.num_slots)))
        self._free_lanes = list(reversed(range(rules.num_lanes)))
        self._being_read, self._prompts = TextIndex[Seat](), TextIndex[Request]()

    def add(self, request: Request, first: bool = False) -> None:
        (self.waiting.appendleft if first else self.waiting.append)(request)
        if self.rules.has_snapshots:
            self._prompts.add(request.prompt, request)

    def admit(self, num_tokens: int) -> list[Seat]:
        """Gives requests a slot, a lane and pages, until there are that many tokens to read."""
        admitted, deferred = [], []
        num_tokens -= sum(len(seat.text) - 1 - seat.num_read for seat in self.reading.values())
        while self.waiting and self.free_slots and self._free_lanes and num_tokens > 0:
            request = self.waiting.popleft()
            if request.done:
                self._stop_waiting(request)
                continue
            prefix, start = self.pages.find(text := request.text)
            if self.rules.max_prefixes and _gains(self._being_read.longest(text), text, start):
                deferred.append(request)
                if len(deferred) == _MOST_DEFERRED:
                    break
            elif seat := self._seat(request, text, prefix, start):
                admitted.append(seat)
                num_tokens -= len(text) - 1 - start
            else:
                deferred.append(request)
                break
        self.waiting.extendleft(reversed(deferred))
        return admitted

    def wants_text(self, seat: Seat) -> bool:
        """Whether to `keep` a text that has been read as far as its `read_to`."""
        is_wanted = bool(seat.pauses) or self.keeps_texts or not self.rules.has_snapshots
        return is_wanted and self.rules.max_prefixes > 0 and seat.num_read > 0

    def keep(self, seat: Seat, caches: Any = None) -> None:
        """Keeps what has been read of a text, for prompts that start like it."""
        reach = max(seat.reach, seat.num_read + self.rules.rereads)
        self._keep(seat, seat.text[: seat.num_read + 1], caches, reach)

    def go_on(self, seat: Seat) -> bool:
        """For a text that has been read as far as its `read_to`. True if it now runs."""
        del seat.pauses[:1]
        if seat.num_read < len(seat.text) - 1:
            return False
        self.running[seat.request] = self.reading.pop(seat.request)
        self._being_read.remove(seat.text, seat)
        self._free_lanes.append(seat.lane)
        return True

    def reserve(self) -> list[Seat]:
        """Finds pages for a page's worth of further tokens each. Gives the seats preempted."""
        # A visit ends when a sequence runs out, so each gets another page while there are plenty.
        preempted, extra = [], PAGE_SIZE * self.pages.has_room(4 * len(self.running))
        for request, seat in list(self.running.items()):
            if (count := self._pages_for(request, seat.length + extra) - len(seat.pages)) <= 0:
                continue
            while request in self.running and not self.pages.has_room(count):
                preempted.append(self._vacate(next(reversed(self.running))))
                self.add(preempted[-1].request, first=True)
            if request in self.running:
                seat.pages += self.pages.allocate(count)
        return preempted

    def retire(self, request: Request, keeps_text: bool = False, caches: Any = None) -> None:
        """Frees a running request's slot."""
        seat = self.running[request]
        if keeps_text and request.visits:
            # A draft model reads a step's tokens only in the next step.
            text = request.text[: request.length - int(request.visits[-1].num_emitted[-1])]
            self._keep(seat, text, caches, max(seat.reach, seat.length + self.rules.lookahead))
        self._vacate(request)

    def _seat(self, request: Request, text: Text, prefix: Prefix | None, start: int) -> Seat | None:
        shared = [] if prefix is None else prefix.pages[: start // PAGE_SIZE]
        count = self._pages_for(request, len(text)) - len(shared)
        # A spare page for each other sequence, or this one would soon be preempted.
        if not self.pages.has_room(count + len(self.running) + len(self.reading), shared):
            return None
        self._stop_waiting(request)
        places = self.free_slots.pop(), self._free_lanes.pop()
        seat = Seat(request, *places, self.pages.share(shared), text, start, 0, len(text))
        if self.rules.has_snapshots and self.rules.max_prefixes:
            seat.pauses = self._pauses(text, start)
        if prefix is not None:
            self.pages.touch(prefix)
            seat.caches, seat.reach = prefix.caches, prefix.reach * self.rules.has_snapshots
        # This may evict the prefix, whose page is still copied before anything overwrites it.
        seat.pages += self.pages.allocate(count)
        if prefix is not None and start % PAGE_SIZE:
            seat.copy = prefix.pages[start // PAGE_SIZE], seat.pages[start // PAGE_SIZE]
        if not request.visits:
            request.num_cached = start
        self.reading[request] = seat
        self._being_read.add(text, seat)
        return seat

    def _pauses(self, text: Text, start: int) -> list[int]:
        """A state cannot go back far, so it is saved where this text parts from another."""
        end, rollback = len(text) - 1, self.rules.max_rollback
        commons = self._prompts.longest(text), self.pages.texts.longest(text)
        places = {common - 1 for common in commons if _gains(common, text, start)}
        return sorted({end if rollback is None or end - at < rollback else at for at in places})

    def _stop_waiting(self, request: Request) -> None:
        if self.rules.has_snapshots:
            self._prompts.remove(request.prompt, request)

    def _keep(self, seat: Seat, text: Text, caches: Any, reach: int) -> None:
        self.pages.keep(Prefix(text, seat.pages[: count_pages(len(text) - 1)], caches, reach))

    def _vacate(self, request: Request) -> Seat:
        seat = self.running.pop(request)
        self.pages.release(seat.pages)
        self.free_slots.append(seat.slot)
        return seat

    def _pages_for(self, request: Request, length: int) -> int:
        last = min(request.max_length, self.rules.capacity) - 1
        return count_pages(min(length + PAGE_SIZE, last) + self.rules.lookahead)


def _gains(common: int, text: Text, start: int) -> bool:
    """Whether a text that can start from `start` does better to share so many tokens."""
    return common - 1 - start >= _WORTH_SHARING or (common == len(text) and start < common - 2)
