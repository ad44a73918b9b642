"""Finds the k-th largest of a list of ranks, within one program, by counting."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Int, UInt32

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import iota, loop
from jaxspec.rules.ranking import rank_of, score_of

# Interpolation usually ends the search by then. Bisection always does, within 32 more.
_GUESSES = 16


class Bracket(NamedTuple):
    """Two ranks, and how many of the list are at least each."""

    low: UInt32[Array, ""]
    high: UInt32[Array, ""]
    from_low: Int[Array, ""]
    from_high: Int[Array, ""]

    def guess(self, k: int) -> UInt32[Array, ""]:
        """Where the k-th would be if counts fell exponentially, moved towards the middle."""
        # A float's bits are a fair logarithm.
        most, wanted, least = (
            lax.bitcast_convert_type(jnp.float32(count) + 0.5, jnp.int32)
            for count in (self.from_low, k, self.from_high)
        )
        share = 0.125 + 0.75 * jnp.float32(most - wanted) / jnp.float32(most - least)
        return rank_of((1 - share) * score_of(self.low) + share * score_of(self.high))


class Ranks(NamedTuple):
    """The first tile, usually the whole list, stays in registers. A rank of 0 is no entry."""

    first: UInt32[Array, " tile"]
    at: Callable[[Array], Array]
    size: int

    @classmethod
    def read(cls, at: Callable[[Array], Array], size: int) -> "Ranks":
        return cls(at(iota(min(size, sizes.TOP_K_TILE))), at, size)

    def fold[T](self, step: Callable[[Array, Array, T], T], state: T) -> T:
        """Passes each tile's places and ranks to `step`."""
        lanes = iota(len(self.first))

        def later(tile: Array, state: T) -> T:
            places = tile * len(lanes) + lanes
            return step(places, self.at(places), state)

        state = step(lanes, self.first, state)
        num_tiles = pl.cdiv(self.size, len(lanes))
        return loop(1, num_tiles, later, state) if num_tiles > 1 else state

    def count_from(self, cut: Array) -> Int[Array, ""]:
        return self.fold(lambda _, tile, n: n + jnp.sum(tile >= cut, dtype=jnp.int32), jnp.int32(0))

    def least_from(self, cut: Array) -> UInt32[Array, ""]:
        none = jnp.uint32(2**32 - 1)
        return self.fold(
            lambda _, tile, least: jnp.minimum(least, jnp.min(jnp.where(tile >= cut, tile, none))),
            none,
        )

    def span(self) -> Bracket:
        one = jnp.uint32(1)
        top = self.fold(lambda _, tile, top: jnp.maximum(top, jnp.max(tile)), one)
        return Bracket(self.least_from(one), top + 1, self.count_from(one), jnp.int32(0))

    def narrow(self, bracket: Bracket, k: int) -> Bracket:
        """Until at most k lie from `low` up, or all within the bracket are tied."""

        def too_wide(state: tuple[Array, Bracket]) -> Array:
            _, bracket = state
            return (bracket.from_low > k) & (bracket.low + 1 < bracket.high)

        def split(state: tuple[Array, Bracket]) -> tuple[Array, Bracket]:
            turn, bracket = state
            low, high, from_low, from_high = bracket
            cut = jnp.where(turn < _GUESSES, bracket.guess(k), low + (high - low >> 1))
            # Dropping the least is the quick way past one too many, and past a crowd of ties.
            drops = (from_low == k + 1) | ((turn >= 8) & (turn & 3 == 0))
            low = lax.cond(drops, self.least_from, lambda low: low, low)
            cut = jnp.where(drops, low + 1, jnp.clip(cut, low + 1, high - 1))
            count = self.count_from(cut)
            enough = count >= k
            return turn + 1, Bracket(
                jnp.where(enough, cut, low),
                jnp.where(enough, high, cut),
                jnp.where(enough, count, from_low),
                jnp.where(enough, from_high, count),
            )

        return lax.while_loop(too_wide, split, (jnp.int32(0), bracket))[1]
