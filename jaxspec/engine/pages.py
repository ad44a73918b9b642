"""The allocator of cache pages, and the prefixes that keep some for later prompts."""

import dataclasses
import heapq
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Int


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    """A text whose tokens, all but the last, are still cached.

    Attributes:
        tokens: The text.
        pages: Its keys and values, on each of which it holds a reference.
        caches: Whatever else the target and the drafter had cached.
        reach: How far those had read, with rejected drafts; going back from there is a rollback.
    """

    tokens: Int[np.ndarray, " length"]
    pages: list[int]
    caches: Any
    reach: int

    def common_length(self, text: Int[np.ndarray, " length"]) -> int:
        size = min(len(self.tokens), len(text))
        return int(np.argmin(np.append(self.tokens[:size] == text[:size], False)))

    def num_reusable(self, text: Int[np.ndarray, " length"], max_rollback: int | None) -> int:
        # A head's entry depends on the token after it too, so the last common token is left.
        count = self.common_length(text) - 1
        if count != self.reach:  # and its next guess comes from the last token that it reads
            count = min(count, len(text) - 2)
        return max(count, 0) if max_rollback is None or self.reach - count <= max_rollback else 0


class PageAllocator:
    """Hands out up to `limit` pages, lowest first, and counts the references to each."""

    def __init__(self, limit: int, held: Iterable[int] = ()) -> None:
        self.limit, self.references = limit, Counter(held)
        self.high_water = max(self.references, default=-1) + 1
        self._free = [page for page in range(self.high_water) if page not in self.references]

    @property
    def num_free(self) -> int:
        return self.limit - len(self.references)

    def allocate(self, count: int) -> list[int]:
        reused = [heapq.heappop(self._free) for _ in range(min(count, len(self._free)))]
        fresh = range(self.high_water, self.high_water + count - len(reused))
        self.high_water += len(fresh)
        return self.share([*reused, *fresh])

    def share(self, pages: list[int]) -> list[int]:
        self.references.update(pages)
        return pages

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.references[page] -= 1
            if not self.references[page]:
                del self.references[page]
                heapq.heappush(self._free, page)
