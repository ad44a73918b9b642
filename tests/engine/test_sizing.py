import numpy as np
import pytest

from jaxspec.engine.packing import Piece, Shape, best_shape, pack, share_out
from jaxspec.engine.request import Request
from jaxspec.engine.sizing import Memory


def request(prompt, budget=8, first=0):
    return Request(0, np.full(prompt, first), budget, prompt + budget)


@pytest.mark.parametrize(
    ("pages", "slot_pages", "wanted", "expected"),
    [(4096, 0, 200, 256), (4096, 64, 200, 16), (4096, 64, 3, 4), (10, 64, 200, 1)],
)
def test_default_slots_leave_room_for_a_copy_of_their_caches(pages, slot_pages, wanted, expected):
    memory = Memory(total=pages, page=1, slot=slot_pages, lookahead=0)
    assert memory.num_slots(wanted, request(64)) == expected


def test_prompts_of_any_length_get_the_same_pool_within_a_small_capacity():
    memory = Memory(total=2**30, page=2**10, slot=0, lookahead=0)

    def pages(prompt, capacity):
        return memory.first_pages([request(prompt)], 1, capacity)

    assert pages(20, 384) == pages(250, 384) == 6
    assert pages(20, 2**14) < pages(250, 2**14) < 8


def test_the_first_pool_counts_a_common_prefix_once():
    memory = Memory(total=2**40, page=2**30, slot=0, lookahead=0)
    alike, apart = ([request(4096, first=i * step) for i in range(8)] for step in (0, 1))
    assert (memory.first_pages(alike, 8, 8192), memory.first_pages(apart, 8, 8192)) == (88, 576)


def test_the_pass_follows_the_prompts():
    packed, wide = [Shape(n, 1) for n in (256, 1024, 8192)], [Shape(1, 2048), Shape(8, 256)]
    rows = [best_shape(packed, [lengths], True).rows for lengths in ([9], [500, 400], [90] * 99)]
    assert rows == [256, 1024, 8192]
    assert [best_shape(wide, [lengths], False) for lengths in ([4000], [200] * 8)] == wide


def test_packed_prompts_leave_no_padding_between_them():
    assert share_out(Shape(6, 1), [2, 3, 4, 1], True) == [2, 3, 1, 0]
    assert share_out(Shape(2, 3), [2, 0, 4, 1], False) == [2, 0, 3, 0]
    text = np.arange(10, 20)
    chunk = pack(Shape(6, 1), [Piece(2, text, 0, 2), Piece(0, text, 6, 9)], 3)
    assert chunk.tokens[:5].tolist() == [[10, 11], [11, 12], [16, 17], [17, 18], [18, 19]]
    assert (chunk.starts.tolist(), chunk.lanes.tolist()) == (
        [0, 1, 6, 7, 8, 0],
        [2, 2, 0, 0, 0, -1],
    )
    assert (chunk.firsts.tolist(), chunk.counts.tolist()) == ([2, 0, 0], [3, 0, 2])
