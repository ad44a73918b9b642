"""Finds the k-th largest sort key within one program, by radix selection (Alabi et al., 2012).

Each round makes a histogram of the keys in an interval, and keeps the bin that holds the k-th. No
key is copied, so no number of close scores can overflow a buffer.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Int, UInt32

from jaxspec.core.intrinsics import histogram, iota, loop
from jaxspec.pallas import configs

_TOP = 2**32 - 1


class Bracket(NamedTuple):
    """The search interval [low, high), and how many keys are at or above each of its ends.

    `from_low` may be an overestimate.
    """

    low: UInt32[Array, ""]
    high: UInt32[Array, ""]
    from_low: Int[Array, ""]
    from_high: Int[Array, ""]


# Given the numbers of some words, gives the first position and the sort keys of each.
Reader = Callable[[Array], tuple[Int[Array, " words"], UInt32[Array, "words width"]]]


class SortKeys(NamedTuple):
    """Sort keys in words, which are runs of up to 16 adjacent positions; 0 marks an empty slot.

    The first tile, usually the whole list, stays in registers.
    """

    first: tuple[Int[Array, " words"], UInt32[Array, "words width"]]
    at: Reader
    num_words: int

    @classmethod
    def read(cls, at: Reader, num_words: int, width: int) -> "SortKeys":
        return cls(at(iota(min(num_words, configs.TOP_K_TILE // width))), at, num_words)

    def fold[T](self, step: Callable[[Array, Array, T], T], state: T) -> T:
        """Passes each tile's starts and keys to `step`."""
        words = iota(len(self.first[0]))

        def later(tile: Array, state: T) -> T:
            return step(*self.at(tile * len(words) + words), state)

        state = step(*self.first, state)
        num_tiles = pl.cdiv(self.num_words, len(words))
        return loop(1, num_tiles, later, state) if num_tiles > 1 else state

    def span(self, k: int, most: Int[Array, ""]) -> Bracket:
        """A bracket for the k-th largest key, of which there are no more than `most`."""
        low = self._lower_bound(k)
        top = self.fold(lambda _, tile, top: jnp.maximum(top, jnp.max(tile)), low)
        return Bracket(low, top + 1, most, jnp.int32(0))

    def _lower_bound(self, k: int) -> UInt32[Array, ""]:
        """The least of k columns' maxima, which k keys reach. It often saves a round."""
        tile = self.first[1]
        if tile.size < k:
            return jnp.uint32(1)
        columns = iota(min(max(k, configs.TOP_K_COLUMNS), tile.size))
        maxima = jnp.max(tile.reshape(-1, len(columns)), axis=0)
        return jnp.maximum(jnp.min(jnp.where(columns < k, maxima, jnp.uint32(_TOP))), 1)

    def narrow(self, bracket: Bracket, k: int) -> Bracket:
        """Narrows until at most k keys are at or above `low`, or those in the bracket all tie."""
        # A bin, the count above it and a flag share an int32, so that one reduction finds all.
        bits = max(min(configs.TOP_K_RADIX_BITS, 30 - k.bit_length()), 1)
        bins = iota(1 << bits)

        def too_wide(bracket: Bracket) -> Array:
            return (bracket.from_low > k) & (bracket.low + 1 < bracket.high)

        def refine(bracket: Bracket) -> Bracket:
            low, high, _, from_high = bracket
            top, reach = high - 1, high - 1 - low
            shift = jnp.maximum(_bit_length(reach), bits) - bits

            def count(_: Array, tile: Array, counts: Array) -> Array:
                # Bins run downwards. A key outside the bracket lands in its lowest bin or beyond.
                return counts + histogram(top - tile >> shift, len(bins))

            counts = self.fold(count, jnp.zeros_like(bins))
            above = from_high + jnp.cumsum(counts) - counts
            facts = (above << bits | bins) << 1 | (above + counts > k)
            facts = jnp.max(jnp.where((above < k) & (above + counts >= k), facts, -1))
            skipped = jnp.uint32(facts >> 1 & len(bins) - 1) << shift
            width = jnp.minimum(jnp.uint32(1) << shift, reach + 1 - skipped)
            inner = Bracket(
                high - skipped - width, high - skipped, k + (facts & 1), facts >> bits + 1
            )
            # Otherwise there are fewer than k keys, and all are taken.
            is_found = (facts >= 0) & (skipped <= reach)
            whole = bracket._replace(from_low=jnp.int32(k))
            return Bracket(*(jnp.where(is_found, *pair) for pair in zip(inner, whole, strict=True)))

        return lax.while_loop(too_wide, refine, bracket)


def _bit_length(x: UInt32[Array, ""]) -> UInt32[Array, ""]:
    """From the exponent of its top bits as a float, which holds them without rounding."""
    leading = jnp.float32(jnp.where(x >> 8 > 0, x >> 8, x))
    exponent = lax.bitcast_convert_type(leading, jnp.uint32) >> 23
    return jnp.where(x >> 8 > 0, exponent - 118, exponent - 126)
