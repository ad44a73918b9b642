import numpy as np
import pytest

from jaxspec.engine.request import Request
from jaxspec.engine.sizing import Memory


@pytest.mark.parametrize(
    ("pages", "slot_pages", "prompt", "budget", "expected"),
    [
        (4096, 0, 640, 640, 256),  # 15 pages each, halfway
        (4096, 0, 640, 1024, 128),
        (4096, 0, 64, 100_000, 256),  # a large budget is seldom used up
        (4096, 0, 4096, 64, 32),
        (4096, 64, 64, 64, 16),
        (10, 0, 4096, 64, 1),
    ],
)
def test_default_slots_fit_halfway_through_the_output(pages, slot_pages, prompt, budget, expected):
    requests = [Request(i, np.zeros(prompt, int), budget, prompt + budget) for i in range(300)]
    memory = Memory(total=pages, page=1, slot=slot_pages, lookahead=0)
    assert memory.num_slots(requests, None, engine=None) == expected


def test_prompts_of_any_length_get_the_same_pool_within_a_small_capacity():
    memory = Memory(total=2**30, page=2**10, slot=0, lookahead=0)

    def pages(prompt, capacity):
        return memory.first_pages([[Request(0, np.zeros(prompt, int), 8, capacity)]], 1, capacity)

    assert pages(20, 384) == pages(250, 384) == 6
    assert pages(20, 2**14) < pages(250, 2**14) < 8
