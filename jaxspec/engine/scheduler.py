"""Continuous batching (Yu et al., 2022): which sequences have a slot, and which pages.

This is host code that knows no model. When pages run out, the newest sequence is set aside and
later recomputed, as in vLLM (Kwon et al., 2023). The oldest always fits, so all of them finish.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxspec.engine.pages import PageAllocator, Prefix
from jaxspec.engine.request import Request
from jaxspec.ops.attention.paged_cache import PAGE_SIZE, count_pages


class Rules(NamedTuple):
    """What the scheduler must respect.

    Attributes:
        max_pages: The most pages in use at once.
        lookahead: How far past its text a step may write.
        max_rollback: How far a prefix's caches can be taken back; None for any distance.
        max_prefixes: How many prefixes may be kept; 0 if none can be reused.
        keeps_texts: Keep every text for later prompts, and not just a prompt for its samples.
    """

    max_pages: int
    lookahead: int = 0
    max_rollback: int | None = None
    max_prefixes: int = 1
    keeps_texts: bool = False

    def pages_for(self, request: Request, ahead: int = 0) -> int:
        """Enough for steps until the text is `ahead` tokens longer."""
        return count_pages(min(request.length + ahead, request.max_length - 1) + self.lookahead)


class Admission(NamedTuple):
    """A request that has a slot and pages, and whose text is to be read from `start`.

    Attributes:
        caches: The prefix's, if `start` is above 0.
        copy: A prefix's last page and the request's own, if they part within that page.
    """

    request: Request
    slot: int
    start: int
    caches: Any
    copy: tuple[int, int] | None


class Scheduler:
    def __init__(self, requests: Iterable[Request], num_slots: int, rules: Rules) -> None:
        self.waiting, self.rules = deque(requests), rules
        self.running: dict[int, Request] = {}  # by slot, oldest first
        self.free_slots = list(reversed(range(num_slots)))
        self.adopt([])

    def adopt(self, prefixes: list[Prefix]) -> None:
        """Starts from an earlier call's prefixes, of which the least recently used is first."""
        self.prefixes = prefixes
        self.pages = PageAllocator(self.rules.max_pages, (p for x in prefixes for p in x.pages))

    def admit(self) -> Admission | None:
        """Gives the next request a slot, if there is one and there are pages."""
        if not (self.waiting and self.free_slots):
            return None
        request = self.waiting[0]
        prefix, start = self._best_prefix(request)
        num_shared = start // PAGE_SIZE
        needed = self.rules.pages_for(request, PAGE_SIZE) - num_shared
        # A spare page for each running sequence, or this one would soon be set aside.
        if not self._make_room(needed + len(self.running), keep=prefix):
            if self.running or prefix is None:
                return None
            self._forget(prefix)  # the request fits only without it
            return self.admit()

        shared = [] if prefix is None else self.pages.share(prefix.pages[:num_shared])
        request.pages = shared + self.pages.allocate(needed)
        self.running[slot := self.free_slots.pop()] = self.waiting.popleft()
        if not request.steps:
            request.num_cached = start
        if prefix is None:
            return Admission(request, slot, 0, None, None)
        self.prefixes.remove(prefix)
        self.prefixes.append(prefix)
        copy = (prefix.pages[num_shared], request.pages[num_shared]) if start % PAGE_SIZE else None
        return Admission(request, slot, start, prefix.caches, copy)

    def prefilled(self, request: Request, caches: Any) -> None:
        """Keeps the text that an admitted request has just read, if another may want it."""
        has_sibling = bool(self.waiting) and self.waiting[0].prompt is request.prompt
        if self.rules.keeps_texts or has_sibling:
            self._remember(request, request.text, caches, request.length - 1)
        elif self.prefixes:
            self._forget(self.prefixes[0])

    def reserve(self) -> list[tuple[int, Request]]:
        """Finds pages for the next steps. Returns the requests set aside, with their old slots."""
        if all(request.length <= self.last_length(request) for request in self.running.values()):
            return []
        set_aside = []
        for slot, request in list(self.running.items()):
            while slot in self.running and not self._make_room(self._lacks(request, 0)):
                newest = next(reversed(self.running))
                set_aside.append((newest, self._vacate(newest)))
                self.waiting.appendleft(set_aside[-1][1])
            if slot in self.running:
                request.pages += self.pages.allocate(self._lacks(request, 0))
        # With a page in hand for each, the device's loop is seldom stopped.
        for request in self.running.values():
            wanted = self._lacks(request, PAGE_SIZE)
            request.pages += self.pages.allocate(min(wanted, self.pages.num_free))
        return set_aside

    def last_length(self, request: Request) -> int:
        """The longest text from which a step stays within the request's pages."""
        return len(request.pages) * PAGE_SIZE - self.rules.lookahead

    def retire(self, slot: int, caches: Any = None) -> None:
        """Frees a finished request's slot. With its `caches`, its text is kept."""
        request = self.running[slot]
        if caches is not None:
            # A draft model reads a step's tokens only in the next step.
            text = request.text[: -int(request.steps[-1].num_emitted[-1])]
            self._remember(request, text, caches, request.length + self.rules.lookahead)
        self._vacate(slot)

    def narrow(self, num_slots: int) -> list[int]:
        """Moves the running requests into fewer slots. Returns the old slot of each new one."""
        sources = [*self.running, *self.free_slots][:num_slots]
        self.running = dict(enumerate(self.running.values()))
        self.free_slots = list(reversed(range(len(self.running), num_slots)))
        return sources

    def _vacate(self, slot: int) -> Request:
        request = self.running.pop(slot)
        self.pages.release(request.pages)
        request.pages = []
        self.free_slots.append(slot)
        return request

    def _lacks(self, request: Request, ahead: int) -> int:
        return max(self.rules.pages_for(request, ahead) - len(request.pages), 0)

    def _best_prefix(self, request: Request) -> tuple[Prefix | None, int]:
        text = request.text
        counts = [prefix.num_reusable(text, self.rules.max_rollback) for prefix in self.prefixes]
        if not any(counts):
            return None, 0
        return self.prefixes[int(np.argmax(counts))], max(counts)

    def _remember(self, request: Request, text: np.ndarray, caches: Any, reach: int) -> None:
        pages = self.pages.share(request.pages[: count_pages(len(text) - 1)])
        for old in list(self.prefixes):
            is_within = old.common_length(text) == len(old.tokens)
            if is_within and (self.rules.max_rollback is None or old.reach == reach):
                self._forget(old)
        self.prefixes.append(Prefix(text, pages, caches, reach))
        while len(self.prefixes) > self.rules.max_prefixes:
            self._forget(self.prefixes[0])

    def _make_room(self, count: int, keep: Prefix | None = None) -> bool:
        for prefix in [prefix for prefix in self.prefixes if prefix is not keep]:
            if self.pages.num_free >= count:
                break
            self._forget(prefix)
        return self.pages.num_free >= count

    def _forget(self, prefix: Prefix) -> None:
        self.prefixes.remove(prefix)
        self.pages.release(prefix.pages)
