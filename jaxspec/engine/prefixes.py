"""Prefix caching: texts whose caches are kept, and the longest that a prompt starts like."""

import bisect
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

Text = Int[np.ndarray, " length"]


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    """A text whose tokens, all but the last, are still cached.

    Attributes:
        tokens: The text.
        pages: Its keys and values, on each of which it holds a reference.
        caches: A snapshot of whatever else the target and the drafter had cached.
        reach: The furthest that those have ever read, with rejected drafts and with the texts
            that they came from. Going back from there is a rollback.
    """

    tokens: Text
    pages: list[int]
    caches: Any
    reach: int

    def num_reusable(self, common: int, length: int, max_rollback: int | None) -> int:
        """For a text of that length, which has so many tokens in common with this one."""
        # A head's entry depends on the token after it too, so the last common token is left.
        count = common - 1
        if count != self.reach:  # and its next guess comes from the last token that it reads
            count = min(count, length - 2)
        return max(count, 0) if max_rollback is None or self.reach - count <= max_rollback else 0


class TextIndex[T]:
    """Texts in sorted order, where those that start most like a given one are its neighbours."""

    def __init__(self) -> None:
        self._entries: list[tuple[bytes, T]] = []

    def add(self, text: Text, value: T) -> None:
        self._entries.insert(self._place(key := text.tobytes()), (key, value))

    def remove(self, text: Text, value: T) -> None:
        """Equal texts stand in the order of their arrival."""
        place = bisect.bisect_left(self._entries, text.tobytes(), key=operator.itemgetter(0))
        while self._entries[place][1] is not value:
            place += 1
        del self._entries[place]

    def nearest(self, text: Text) -> Iterator[tuple[int, T]]:
        """Each value, with how many tokens it has in common with the text, the most first."""

        def common(place: int) -> int:
            if not 0 <= place < len(self._entries):
                return -1
            return common_length(text, np.frombuffer(self._entries[place][0], text.dtype))

        above = self._place(text.tobytes())
        places, counts = [above - 1, above], [common(above - 1), common(above)]
        while (count := max(counts)) >= 0:
            side = counts.index(count)
            yield count, self._entries[places[side]][1]
            places[side] += 2 * side - 1
            counts[side] = common(places[side])

    def longest(self, text: Text) -> int:
        """The most tokens that any of the texts has in common with this one."""
        return next(self.nearest(text), (0,))[0]

    def _place(self, key: bytes) -> int:
        return bisect.bisect_right(self._entries, key, key=operator.itemgetter(0))


def common_length(first: Text, second: Text) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return place if differs[place := int(differs.argmax())] else size
