"""Finds the pages that running sequences have in common, for cascade attention."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxspec.core.sharing import Cascade, Spans
from jaxspec.engine.request import Request
from jaxspec.ops.attention.paged_cache import PAGE_SIZE

# On an H100, less than this is read again sooner than its sums are stored and merged.
_FEWEST_PAGES, _FEWEST_SAVED = 4, 24
# Spans are cut so that there are about this many blocks of this many sequences, to fill a GPU.
_BLOCKS, _BLOCK = 32, 16


class _Node(NamedTuple):
    """`size` rows, from `first` in the order, have the same pages from `low` to `high`."""

    first: int
    size: int
    low: int
    high: int


def _pays(num_sequences: int, num_pages: int) -> bool:
    return num_pages >= _FEWEST_PAGES and num_pages * (num_sequences - 1) >= _FEWEST_SAVED


def could_share(requests: Sequence[Request]) -> bool:
    """Whether some prompts start alike, and are enough or long enough for a cascade."""
    groups: dict[bytes, list[int]] = {}
    for request in requests:
        start = request.prompt[: _FEWEST_PAGES * PAGE_SIZE].tobytes()
        groups.setdefault(start, []).append(len(request.prompt) // PAGE_SIZE)
    return any(_pays(len(sizes), max(sizes)) for sizes in groups.values())


def cascade_for(tables: Sequence[list[int]], pays: Callable[[int, int], bool] = _pays) -> Cascade:
    """From each row's pages. Its shapes depend on the number of rows alone."""
    order = sorted(range(len(tables)), key=tables.__getitem__)
    nodes = _nodes([tables[row] for row in order], pays)
    work = sum(-(-node.size // _BLOCK) * (node.high - node.low) for node in nodes)
    piece, num_parts = max(work / _BLOCKS, _FEWEST_PAGES), 8 if len(tables) > 64 else 32
    ends, used = np.zeros((len(tables), num_parts), np.int32), np.zeros(len(tables), int)
    spans, num_spans = np.zeros((5, max(len(tables), 2 * _BLOCKS)), np.int32), 0
    for first, size, low, high in nodes:
        part = used[(rows := order[first : first + size])[0]]
        # Half of the parts are left for what fewer of these rows share beyond.
        wanted = np.clip(round((high - low) / piece), 1, max((num_parts - part) // 2, 1))
        if not (num_pieces := min(wanted, num_parts - part, spans.shape[1] - num_spans)):
            continue
        cuts = PAGE_SIZE * (low + (high - low) * np.arange(num_pieces + 1) // num_pieces)
        for number, span in enumerate(itertools.pairwise(cuts)):
            spans[:, num_spans + number] = first, size, *span, part + number
        ends[rows, part : part + num_pieces], used[rows] = cuts[1:], part + num_pieces
        num_spans += num_pieces
    longest_first = np.argsort(spans[2] - spans[3], kind="stable")
    return Cascade(Spans(np.array(order, np.int32), *spans[:, longest_first]), ends)


def _nodes(tables: Sequence[list[int]], pays: Callable[[int, int], bool]) -> list[_Node]:
    """The branches of a tree of sorted tables that are worth sharing, parents first."""
    commons = np.array([_common(*pair) for pair in itertools.pairwise(tables)], int)
    nodes, pending = [], [(0, len(tables), 0)]
    for first, end, low in pending:
        within = commons[first : end - 1]
        if not len(within) or not pays(end - first, int(within.max()) - low):
            continue
        if is_worth := pays(end - first, (high := int(within.min())) - low):
            nodes.append(_Node(first, end - first, low, high))
        cuts = [first, *(first + 1 + np.flatnonzero(within == high)).tolist(), end]
        pending += [(*pair, high if is_worth else low) for pair in itertools.pairwise(cuts)]
    return nodes


def _common(one: list[int], other: list[int]) -> int:
    """A sequence writes only to pages of its own, so those in common are full."""
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
