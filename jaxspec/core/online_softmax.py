"""Attention a tile of keys at a time, by online softmax (Milakov and Gimelshein, 2018).

This is FlashAttention's recurrence (Dao et al., 2022), with scores in base 2.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

LOG2_E = math.log2(math.e)
NO_MAX = -1e30  # finite, so that a row with no keys gives no NaN


class Accumulator(NamedTuple):
    """Each row's sums over the keys so far, with weights relative to its largest score."""

    max: Float[Array, "*rows"]
    sumexp: Float[Array, "*rows"]
    values: Float[Array, "*rows D"]

    @classmethod
    def empty(cls, *shape: int) -> "Accumulator":
        rows = shape[:-1]
        zeros = jnp.zeros(rows, jnp.float32), jnp.zeros(shape, jnp.float32)
        return cls(jnp.full(rows, NO_MAX, jnp.float32), *zeros)

    def add(self, scores: Float[Array, "*rows n"], mix: Callable[[Array], Array]) -> "Accumulator":
        """Adds a tile. `mix` multiplies the tile's values by its weights."""
        largest = jnp.maximum(self.max, jnp.max(scores, axis=-1))
        return self._add(largest, scores - largest[..., None], mix)

    def add_scaled(
        self,
        products: Float[Array, "*rows n"],
        factor: Float[Array, ""],
        exists: Bool[Array, ""],
        mix: Callable[[Array], Array],
    ) -> "Accumulator":
        """`add` of `products * factor` if the tile exists, with one multiply-add for each score.

        `factor` must not be negative.
        """
        peak = jnp.where(exists, jnp.max(products, axis=-1) * factor, NO_MAX)
        largest = jnp.maximum(self.max, peak)
        shift = jnp.where(exists, -largest, -math.inf)
        return self._add(largest, products * factor + shift[..., None], mix)

    def _add(self, largest: Array, shifted: Array, mix: Callable[[Array], Array]) -> "Accumulator":
        weights, decay = jnp.exp2(shifted), jnp.exp2(self.max - largest)
        sumexp = self.sumexp * decay + jnp.sum(weights, axis=-1)
        return Accumulator(largest, sumexp, self.values * decay[..., None] + mix(weights))

    def merge(self, other: "Accumulator") -> "Accumulator":
        """With the same rows' sums over other keys."""
        largest = jnp.maximum(self.max, other.max)
        own, theirs = jnp.exp2(self.max - largest), jnp.exp2(other.max - largest)
        values = self.values * own[..., None] + other.values * theirs[..., None]
        return Accumulator(largest, self.sumexp * own + other.sumexp * theirs, values)

    def result(self) -> Float[Array, "*rows D"]:
        """Zeros for a row with no keys."""
        return self.values * jnp.where(self.sumexp == 0, 0, 1 / self.sumexp)[..., None]


def hide(
    scores: Float[Array, "*heads rows n"],
    values: Float[Array, "*heads n D"],
    visible: Bool[Array, "#*heads rows n"],
) -> tuple[Float[Array, "*heads rows n"], Float[Array, "*heads n D"]]:
    """Masks the scores, and keeps a value that is not finite from the rows that do not see it.

    A weight of zero would not, as 0 * NaN is NaN. So the NaN moves from the value to its scores.
    """
    wide = values.astype(jnp.float32)
    poison = jnp.sum(wide * 0, axis=-1)[..., None, :]
    cleared = jnp.where(jnp.isfinite(wide), wide, 0).astype(values.dtype)
    return jnp.where(visible, scores + poison, -math.inf), cleared
