"""The scheduler against a pretend device, whose pages hold the text that was written to them."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec import Finish, Info
from jaxspec.engine.prefixes import Prefix, TextIndex, common_length
from jaxspec.engine.request import Request
from jaxspec.engine.scheduler import Rules, Scheduler
from jaxspec.ops.attention.paged_cache import PAGE_SIZE, count_pages


class Device:
    """Entry p of a sequence is a hash of the weights and of its tokens up to p.

    A sequence's own state is the entries that it has read, and the furthest that it ever read.
    """

    def __init__(self, rules, keeps_texts=False):
        self.memory, self.states = np.full((rules.max_pages, PAGE_SIZE), -1), {}
        self.rules, self.keeps_texts, self.weights = rules, keeps_texts, 1
        self.num_read, self.num_preempted, self.unfinished = 0, 0, []
        self.open()

    def open(self, kept=()):
        self.scheduler = Scheduler(self.rules, kept)
        self.scheduler.keeps_texts = self.keeps_texts
        for request in self.unfinished:
            self.scheduler.add(request)

    def add(self, requests):
        self.unfinished += requests
        for request in requests:
            self.scheduler.add(request)
        return requests

    def entries_of(self, text):
        return self.weights * np.cumsum((text + 1) * np.arange(1, len(text) + 1) ** 3)

    def write(self, seat, entries, start):
        held, reach = self.states[seat]
        assert start <= len(held)
        if self.rules.max_rollback is not None:
            assert start == 0 or reach - start <= self.rules.max_rollback
        self.states[seat] = [*held[:start], *entries], max(reach, start + len(entries))
        for position, entry in enumerate(entries, start):
            self.memory[seat.pages[position // PAGE_SIZE], position % PAGE_SIZE] = entry

    def read(self, num_tokens=50):
        scheduler = self.scheduler
        while admitted := scheduler.admit(num_tokens) or scheduler.reading:
            for seat in admitted if isinstance(admitted, list) else ():
                if seat.copy:
                    self.memory[seat.copy[1]] = self.memory[seat.copy[0]]
                reused = self.entries_of(seat.text)[: seat.num_read].tolist(), 0
                self.states[seat] = seat.caches or ([], 0) if self.rules.has_snapshots else reused
            for seat in list(scheduler.reading.values()):
                end = min(seat.read_to, seat.num_read + num_tokens)
                if end > seat.num_read:
                    self.write(seat, self.entries_of(seat.text)[seat.num_read : end], seat.num_read)
                self.num_read, seat.num_read = self.num_read + end - seat.num_read, end
                if end == seat.read_to:
                    if scheduler.wants_text(seat):
                        scheduler.keep(seat, self.states[seat])
                    scheduler.go_on(seat)

    def visit(self):
        scheduler = self.scheduler
        for request, seat in list(scheduler.running.items()):
            if request.done:
                scheduler.retire(request, self.keeps_texts, self.states[seat])
        self.num_preempted += len(scheduler.reserve())
        self.read()
        assert_counted(scheduler)
        for request, seat in scheduler.running.items():
            self.step(request, seat)
        self.unfinished = [request for request in self.unfinished if not request.done]

    def step(self, request, seat):
        start, left = request.length - 1, request.max_length - request.length
        expected = self.entries_of(request.text)[:-1].tolist()
        assert self.memory[seat.pages].ravel()[:start].tolist() == expected
        assert self.states[seat][0][:start] == expected
        count = min(1 + request.length % (self.rules.lookahead + 1), left)
        new, one = np.arange(request.length, request.length + count) % 3, np.ones(1, int)
        finish = Finish.LENGTH if count == left else Finish.RUNNING
        request.record(Info(new[None], count * one, one, one, one), finish)
        seat.length += count
        self.write(seat, [-1] * (self.rules.lookahead + 1), start)  # rejected drafts
        self.write(seat, self.entries_of(request.text)[start:-1], start)

    def run(self):
        while self.unfinished:
            self.visit()
            assert self.scheduler.running or not self.unfinished
        self.visit()


def assert_counted(scheduler):
    live = Counter(page for seat in scheduler.running.values() for page in seat.pages)
    kept = Counter(page for prefix in scheduler.pages.prefixes for page in prefix.pages)
    assert (scheduler.pages.live, scheduler.pages.references) == (live, live + kept)
    assert scheduler.pages.high_water <= scheduler.rules.max_pages


def requests_for(sizes, n=1, first=5):
    """Each prompt is some of a common text, and then tokens of its own."""
    requests = []
    for number, (shared, own, budget) in enumerate(sizes, first):
        prompt = np.r_[np.arange(shared) % 3, np.full(own, number)].astype(np.int32)
        requests += [Request(0, prompt, budget, len(prompt) + budget) for _ in range(n)]
    return requests


SIZES = st.tuples(st.integers(1, 200), st.integers(0, 70), st.integers(1, 130))
EVENTS = st.one_of(
    st.tuples(
        st.just("add"), st.tuples(st.lists(SIZES, min_size=1, max_size=4), st.integers(1, 3))
    ),
    st.tuples(st.sampled_from(["visits", "abort", "follow up"]), st.integers(0, 70)),
    st.tuples(st.sampled_from(["new weights", "interruption"]), st.none()),
)


@settings(max_examples=100)
@given(
    first=st.lists(SIZES, min_size=1, max_size=6),
    events=st.lists(EVENTS, max_size=8),
    sizes=st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(0, 12)),
    lookahead=st.sampled_from([0, 4, 70]),
    kind=st.sampled_from(["paged", "in slots", "recurrent"]),
    keeps_texts=st.booleans(),
)
def test_every_request_finishes_on_its_own_text_and_no_page_leaks(
    first, events, sizes, lookahead, kind, keeps_texts
):
    (num_slots, num_lanes, spare), rollback = sizes, lookahead + 20 if kind == "recurrent" else None
    pages = count_pages(399 + lookahead) + spare
    rules = Rules(num_slots, num_lanes, pages, lookahead, rollback, 5, kind != "paged")
    device = Device(rules, keeps_texts)
    requests = device.add(requests_for(first))[:]
    for event, value in events:
        if event == "add":
            requests += device.add(requests_for(*value, first=len(requests) + 5))
        elif event == "visits":
            for _ in range(value):
                device.visit()
        elif event == "abort" and device.unfinished:
            device.unfinished.pop(value % len(device.unfinished)).finish = Finish.CANCELLED
        elif event == "follow up":
            text = requests[value % len(requests)].text[:390]
            requests += device.add([Request(0, text[: len(text) - value % len(text)], 9, 400)])
        elif event == "new weights":
            device.weights += 1
            device.open()
        elif event == "interruption":
            device.open(device.scheduler.pages.prefixes)
    device.run()
    assert all(len(r.output) == r.room or r.finish == Finish.CANCELLED for r in requests)
    assert sorted(device.scheduler.free_slots) == list(range(num_slots))
    assert not device.scheduler.pages.live


def test_the_newest_request_is_preempted_and_read_again():
    device = Device(Rules(2, 2, max_pages=6))
    older, newer = device.add(requests_for([(0, 10, 250), (0, 10, 250)]))
    while not older.done:
        device.visit()
    assert (device.num_preempted, device.num_read, newer.length) == (1, 9 + 9, 129)
    device.run()
    assert device.num_read == 9 + 128  # its prompt was still cached


def test_samples_share_one_prefill_and_its_pages():
    requests = (device := Device(Rules(4, 4, 99))).add(requests_for([(200, 0, 9)], n=4))
    device.run()
    assert (device.num_read, [r.num_cached for r in requests]) == (199, [0, 199, 199, 199])
    assert device.scheduler.pages.high_water == 3 + 4


@pytest.mark.parametrize(
    "kind", [{}, {"has_snapshots": True}, {"has_snapshots": True, "max_rollback": 8}]
)
def test_a_system_prompt_is_read_once(kind):
    device = Device(Rules(3, 3, 99, **kind))
    requests = device.add(requests_for([(150, 40, 2)] * 7))
    device.run()
    assert [request.num_cached for request in requests] == [0, *[149] * 6]


def test_a_state_is_saved_where_a_second_text_parts_from_the_first():
    device = Device(Rules(1, 1, 99, max_rollback=8, has_snapshots=True), keeps_texts=True)
    cached = []
    for request in requests_for([(150, 40, 2)] * 3):
        device.add([request])
        device.run()
        cached.append(request.num_cached)
    assert cached == [0, 0, 149]


def test_what_a_prefix_can_give():
    def reusable(text, reach, max_rollback=None):
        common = common_length(np.arange(10), np.array(text))
        return Prefix(np.arange(10), [], None, reach).num_reusable(common, len(text), max_rollback)

    assert [reusable(range(12), 9), reusable(range(10), 9), reusable(range(10), 14)] == [9, 9, 8]
    assert [reusable([0, 1, 2, 3, 9, 9], 9), reusable([7, 1], 9), reusable([0], 9)] == [3, 0, 0]
    assert [reusable([0, 1, 2, 3, 9, 9], 9, limit) for limit in (6, 5)] == [3, 0]


@given(texts=st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1), min_size=1, max_size=9))
def test_the_index_gives_the_texts_with_the_most_in_common_first(texts):
    (query, *texts), index = [np.array(text, np.int32) for text in texts], TextIndex()
    for text in texts:
        index.add(text, text)
    for text in texts[::3]:
        index.remove(text, text)
    del texts[::3]
    expected = sorted((common_length(query, text) for text in texts), reverse=True)
    assert [common for common, _ in index.nearest(query)] == expected
