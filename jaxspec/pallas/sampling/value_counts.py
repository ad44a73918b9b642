"""A histogram of a row's highest values, from which the filters' cut follows with no search.

16-bit logits have so few values that a bin for each holds any number of tokens exactly. The bins
cannot reach across zero, where the values are densest.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float, Int

from jaxspec.core.intrinsics import histogram, iota, loop
from jaxspec.core.logit_stats import Rows
from jaxspec.core.top_k_top_p import ThresholdSearch
from jaxspec.pallas import configs


class ValueCounts(NamedTuple):
    """A `Search` that tries every cut at once. The values fall from `row_max`; unused is -inf."""

    row_max: Float[Array, ""]
    values: Float[Array, " bins"]
    counts: Int[Array, " bins"]

    @classmethod
    def read(cls, source: Rows, row: Int[Array, ""], keys: ThresholdSearch) -> "ValueCounts":
        size, width = source.logits.shape[1], configs.FILTER.tile
        bins, top = iota(configs.COUNTED_VALUES), keys.key_of(keys.row_max)

        def add_tile(tile: Array, counts: Array) -> Array:
            logits = source.load_logits(row, tile * width + iota(min(width, size)))
            return counts + histogram(top - keys.key_of(logits), len(bins))

        counts = loop(0, pl.cdiv(size, width), add_tile, jnp.zeros_like(bins))
        values = keys.value_of(top - jnp.uint32(bins))
        is_used = (counts > 0) & (bins < len(bins) - 1) & (values > -math.inf)
        return cls(keys.row_max, jnp.where(is_used, values, -math.inf), counts * is_used)

    def highest(
        self, keeps_enough: Callable[[Array], Array], wanted: Bool[Array, ""], lowest: Array
    ) -> Float[Array, ""]:
        found = jnp.max(jnp.where(keeps_enough(self.values), self.values, -math.inf))
        return jnp.where(wanted, jnp.maximum(found, lowest), lowest)

    def total(self, cut: Array, term: Callable[[Array], Array]) -> Array:
        """From one cut upwards, or from each of `values`."""
        terms = self.counts * term(self.values)
        if cut.ndim:
            return jnp.cumsum(terms, dtype=terms.dtype)
        return jnp.sum(jnp.where(self.values >= cut, terms, 0), dtype=terms.dtype)
