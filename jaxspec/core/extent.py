"""Which positions a cache can be extended from, so that no call reads what is not there."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Int

from jaxspec.utils import checks


class Span(NamedTuple):
    """The tokens of one call.

    Attributes:
        start: The first token's position.
        end: Tokens before this position are written. It is `start` if the call is refused.
        refused: The tokens that are outside the cache's limits.
    """

    start: Int[Array, ""]
    end: Int[Array, ""]
    refused: Bool[Array, " T"]

    @classmethod
    def of(
        cls,
        size: int,
        capacity: int,
        start: Int[ArrayLike, ""],
        num_valid: Int[ArrayLike, ""] | None,
    ) -> "Span":
        """For a cache with no rings, which takes any start. Padding reads nothing."""
        start = jnp.clip(start, 0, capacity).astype(jnp.int32)
        end = jnp.minimum(
            start + jnp.clip(size if num_valid is None else num_valid, 0, size), capacity
        )
        return cls(start, end, start + jnp.arange(size) >= end)


class Extent(NamedTuple):
    """A call may start from `earliest` to `length`, or at 0 to begin another text.

    Attributes:
        earliest: The rings have overwritten tokens that an earlier start would need.
        length: How many tokens have been read and not taken back.
    """

    earliest: Int[Array, ""]
    length: Int[Array, ""]

    @classmethod
    def empty(cls) -> "Extent":
        return cls(jnp.int32(0), jnp.int32(0))

    def extend(
        self,
        start: Int[ArrayLike, ""],
        num_tokens: int,
        num_valid: Int[ArrayLike, ""] | None,
        *,
        capacity: int | None,
        max_rollback: int | None,
    ) -> tuple[Span, "Extent"]:
        """Admits a call. Raises for a `start` that is known, when tracing, to be out of range."""
        asked = start, num_tokens if num_valid is None else num_valid
        start = checks.integers("start", start, ())
        count = checks.integers("num_valid", asked[1], ()).clip(0, num_tokens)
        if not checks.is_traced(asked) and np.asarray(asked[1]) > 0:
            self._check_start(np.asarray(asked[0]).item(), max_rollback)

        legal = (start == 0) | ((self.earliest <= start) & (start <= self.length))
        start = jnp.maximum(start, 0)
        length = start + jnp.where(legal, count, 0)
        end = length if capacity is None else jnp.clip(capacity, start, length)
        rows = jnp.arange(num_tokens)
        span = Span(start, end, (rows >= end - start) & (rows < count))

        earliest = jnp.where((start == 0) & (end > 0), 0, self.earliest)
        if max_rollback is not None:
            earliest = jnp.maximum(earliest, jnp.where(end > start, end - max_rollback, 0))
        # A refused rollback still takes tokens back, or the next call would go on from them.
        length = jnp.where(legal, length, jnp.minimum(start, self.length))
        return span, Extent(earliest, jnp.where(count > 0, length, self.length))

    def _check_start(self, start: int, max_rollback: int | None) -> None:
        if start < 0:
            raise ValueError(f"start must be 0 or more; got {start}")
        if start == 0 or checks.is_traced(self):
            return
        if start > self.length:
            raise ValueError(
                f"start must be at most {self.length}, the tokens in the cache; got {start}"
            )
        if start < self.earliest:
            raise ValueError(
                f"start must be 0 or at least {self.earliest}, since the cache has "
                f"max_rollback={max_rollback}; got {start}"
            )
