"""The scheduler against a pretend device, whose pages hold the text that was written to them."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec import Finish, Info
from jaxspec.engine.pages import Prefix
from jaxspec.engine.request import Request
from jaxspec.engine.scheduler import Rules, Scheduler
from jaxspec.ops.attention.paged_cache import PAGE_SIZE, count_pages


class Device:
    """Entry p of a sequence holds its token p, and a hash of all the tokens before."""

    def __init__(self, rules):
        self.memory = np.full((rules.max_pages, PAGE_SIZE), -1)
        self.rules, self.num_read, self.num_set_aside = rules, 0, 0

    def write(self, request, entries, start):
        for position, entry in enumerate(entries, start):
            self.memory[request.pages[position // PAGE_SIZE], position % PAGE_SIZE] = entry

    def assert_holds_its_text(self, request):
        held = self.memory[request.pages].ravel()[: request.length - 1]
        np.testing.assert_array_equal(held, entries_of(request.text)[:-1])

    def run(self, scheduler):
        while True:
            self.num_set_aside += len(scheduler.reserve())
            while admission := scheduler.admit():
                if admission.copy:
                    self.memory[admission.copy[1]] = self.memory[admission.copy[0]]
                unread = entries_of(admission.request.text)[admission.start : -1]
                self.write(admission.request, unread, admission.start)
                self.num_read += len(unread)
                scheduler.prefilled(admission.request, "caches")
            assert_counted(scheduler)
            if not scheduler.running:
                return
            for slot, request in list(scheduler.running.items()):
                self.step(scheduler, slot, request)

    def step(self, scheduler, slot, request):
        assert request.length <= scheduler.last_length(request)
        self.assert_holds_its_text(request)
        start, left = request.length - 1, request.max_length - request.length
        count = min(1 + request.length % (self.rules.lookahead + 1), left)
        new, one = np.arange(request.length, request.length + count) % 3, np.ones(1, int)
        finish = Finish.LENGTH if count == left else Finish.RUNNING
        request.record(Info(new[None], count * one, one, one, one), finish)
        self.write(request, [-1] * (self.rules.lookahead + 1), start)  # rejected drafts
        self.write(request, entries_of(request.text)[start:-1], start)
        if finish:
            scheduler.retire(slot, "caches" if self.rules.keeps_texts else None)


def entries_of(text):
    return np.cumsum((text + 1) * np.arange(1, len(text) + 1) ** 3)


def assert_counted(scheduler):
    holders = [*scheduler.running.values(), *scheduler.prefixes]
    assert scheduler.pages.references == Counter(p for each in holders for p in each.pages)
    assert scheduler.pages.high_water <= scheduler.rules.max_pages


def requests_for(sizes, n=1):
    """Each prompt is some of a common text, and then tokens of its own."""
    requests = []
    for shared, own, budget in sizes:
        prompt = np.r_[np.arange(shared) % 3, np.full(own, 5 + len(requests))].astype(np.int32)
        for _ in range(n):
            requests.append(Request(len(requests), prompt, budget, len(prompt) + budget))
    return requests


@settings(max_examples=60)
@given(
    sizes=st.lists(
        st.tuples(st.integers(1, 200), st.integers(0, 70), st.integers(1, 200)),
        min_size=1,
        max_size=6,
    ),
    n=st.integers(1, 3),
    num_slots=st.integers(1, 5),
    spare_pages=st.integers(0, 8),
    lookahead=st.sampled_from([0, 4, 70]),
    max_rollback=st.sampled_from([None, 20]),
    keeps_texts=st.booleans(),
)
def test_every_request_finishes_on_its_own_text_and_no_page_leaks(
    sizes, n, num_slots, spare_pages, lookahead, max_rollback, keeps_texts
):
    fewest = count_pages(max(map(sum, sizes)) - 1 + lookahead)
    rules = Rules(
        fewest + spare_pages, lookahead, max_rollback, 4 if keeps_texts else 1, keeps_texts
    )
    device, prefixes = Device(rules), []
    for _ in range(1 + keeps_texts):
        scheduler = Scheduler(requests := requests_for(sizes, n), num_slots, rules)
        scheduler.adopt(prefixes)
        device.run(scheduler)
        assert [len(r.output) for r in requests] == [r.budget for r in requests]
        assert sorted(scheduler.free_slots) == list(range(num_slots))
        prefixes = scheduler.prefixes
    assert keeps_texts or scheduler.pages.num_free == rules.max_pages


def test_the_newest_request_is_set_aside_and_read_again():
    device = Device(rules := Rules(max_pages=6))
    device.run(Scheduler(requests_for([(10, 0, 250), (10, 0, 250)]), 2, rules))
    assert (device.num_set_aside, device.num_read) == (1, 9 + 9 + 192)


def test_samples_share_one_prefill_and_its_pages():
    scheduler = Scheduler(requests := requests_for([(200, 0, 9)], n=4), 4, rules := Rules(99))
    (device := Device(rules)).run(scheduler)
    assert (device.num_read, [r.num_cached for r in requests]) == (199, [0, 199, 199, 199])
    assert scheduler.pages.high_water == 3 + 4


def test_what_a_prefix_can_give():
    def reusable(text, reach, max_rollback=None):
        return Prefix(np.arange(10), [], None, reach).num_reusable(np.array(text), max_rollback)

    assert [reusable(range(12), 9), reusable(range(10), 9), reusable(range(10), 14)] == [9, 9, 8]
    assert [reusable([0, 1, 2, 3, 9, 9], 9), reusable([7, 1], 9), reusable([0], 9)] == [3, 0, 0]
    assert [reusable([0, 1, 2, 3, 9, 9], 9, limit) for limit in (6, 5)] == [3, 0]
