"""Which cached keys each query of a step attends to."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from jaxspec.core.indexing import Take


class Visibility(NamedTuple):
    """Keys and queries are numbered by their place in the cache.

    Attributes:
        start: The first query's place. Without a mask, query i sees keys up to `start + i`.
        length: No query sees a key from here on.
        oldest: With a sliding window, the first key that each query sees.
        mask: Nonzero where a query sees key `start + j`. It sees all the keys before `start`.
    """

    start: Int[Array, ""]
    length: Int[Array, ""]
    oldest: Int[Array, " T"] | None
    mask: Int[Array, "T nodes"] | None

    def sees(
        self, take: Take, queries: Int[Array, "rows 1"], keys: Int[Array, "1 n"]
    ) -> Bool[Array, "rows n"]:
        if self.mask is None:
            visible = keys < jnp.minimum(self.start + queries + 1, self.length)
        else:
            visible = (keys < self.start) | (take(self.mask, queries, keys - self.start) != 0)
            visible &= keys < self.length
        if self.oldest is not None:
            visible &= keys >= take(self.oldest, queries)
        return visible
