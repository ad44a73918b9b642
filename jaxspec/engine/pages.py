"""The pages of the KV cache, which sequences use and prefixes keep for later prompts."""

import heapq
from collections import Counter
from collections.abc import Iterable

from jaxspec.engine.prefixes import Prefix, Text, TextIndex


class Pages:
    """Hands out up to `limit` pages, lowest first. The least recently used prefix gives way.

    Attributes:
        prefixes: The least recently used is first.
        references: To each page, by sequences and prefixes.
        live: To each page, by sequences alone.
        high_water: No page from here on has ever been used.
        evicts_from: With this many pages referred to, prefixes are evicted before more are taken.
    """

    def __init__(
        self, limit: int, max_prefixes: int, max_rollback: int | None, kept: Iterable[Prefix] = ()
    ) -> None:
        self.limit, self.max_prefixes, self.max_rollback = limit, max_prefixes, max_rollback
        self.evicts_from = limit
        self.prefixes, self.texts = dict.fromkeys(kept), TextIndex[Prefix]()
        for prefix in self.prefixes:
            self.texts.add(prefix.tokens, prefix)
        self.references = Counter(page for prefix in self.prefixes for page in prefix.pages)
        self.live = Counter[int]()
        self.high_water = max(self.references, default=-1) + 1
        self._free = [page for page in range(self.high_water) if page not in self.references]

    def has_room(self, count: int, shared: Iterable[int] = ()) -> bool:
        """For new pages, besides the use of some that a prefix holds."""
        return len(self.live) + count + sum(page not in self.live for page in shared) <= self.limit

    def allocate(self, count: int) -> list[int]:
        while len(self.references) > max(self.evicts_from - count, len(self.live)):
            self._forget(next(iter(self.prefixes)))
        reused = [heapq.heappop(self._free) for _ in range(min(count, len(self._free)))]
        fresh = range(self.high_water, self.high_water + count - len(reused))
        self.high_water += len(fresh)
        return self.share([*reused, *fresh])

    def share(self, pages: list[int]) -> list[int]:
        self.references.update(pages)
        self.live.update(pages)
        return pages

    def release(self, pages: list[int]) -> None:
        _subtract(self.live, pages)
        self._dereference(pages)

    def find(self, text: Text) -> tuple[Prefix | None, int]:
        """The prefix that gives the most of a text, and how many tokens that is."""
        best, most = None, 0
        for common, prefix in self.texts.nearest(text):
            if common - 1 <= most:
                break
            if (count := prefix.num_reusable(common, len(text), self.max_rollback)) > most:
                best, most = prefix, count
            if self.max_rollback is None:
                break
        return best, most

    def touch(self, prefix: Prefix) -> None:
        self.prefixes[prefix] = self.prefixes.pop(prefix)

    def keep(self, prefix: Prefix) -> None:
        """If caches roll back any distance, a text stands for all the texts that it starts with."""
        self.references.update(prefix.pages)
        common, old = next(self.texts.nearest(prefix.tokens), (0, None))
        if old is not None and (self.max_rollback is None or old.reach == prefix.reach):
            if common == len(old.tokens):
                self._forget(old)
            elif common == len(prefix.tokens) and prefix.reach >= common:
                self.touch(old)
                return self._dereference(prefix.pages)
        self.prefixes[prefix] = None
        self.texts.add(prefix.tokens, prefix)
        while len(self.prefixes) > self.max_prefixes:
            self._forget(next(iter(self.prefixes)))

    def _forget(self, prefix: Prefix) -> None:
        del self.prefixes[prefix]
        self.texts.remove(prefix.tokens, prefix)
        self._dereference(prefix.pages)

    def _dereference(self, pages: list[int]) -> None:
        for page in _subtract(self.references, pages):
            heapq.heappush(self._free, page)


def _subtract(counts: Counter[int], pages: list[int]) -> list[int]:
    """Gives the pages whose count falls to zero."""
    gone = []
    for page in pages:
        if count := counts.pop(page) - 1:
            counts[page] = count
        else:
            gone.append(page)
    return gone
