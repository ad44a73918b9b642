"""Top-k, top-p and min-p as one cut: the lowest logit kept, found by bisection and not by a sort.

References:
    Top-k: Fan, Lewis and Dauphin, "Hierarchical Neural Story Generation", 2018.
    Top-p: Holtzman et al., "The Curious Case of Neural Text Degeneration", 2020.
    Min-p: Nguyen et al., "Turning Up the Heat: Min-p Sampling for Creative and Coherent LLM
    Outputs", 2024.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, UInt32

from jaxspec.core.sampling_params import Sampling, exp2_scale, shifted_exp

_SIGN = 1 << 31


class Search(Protocol):
    """Finds the highest cut up to `row_max` that keeps enough, or else gives `lowest`."""

    @property
    def row_max(self) -> Float[Array, ""]: ...

    def highest(
        self, keeps_enough: Callable[[Array], Array], wanted: Bool[Array, ""], lowest: Array
    ) -> Float[Array, ""]: ...


class ThresholdSearch(NamedTuple):
    """Searches the floats of `dtype` up to `row_max`, through integer keys in the same order."""

    dtype: DTypeLike
    row_max: Float[Array, ""]
    likely: Float[Array, ""]  # the first guess at the cut

    def highest(
        self, keeps_enough: Callable[[Array], Array], wanted: Bool[Array, ""], lowest: Array
    ) -> Float[Array, ""]:
        """By galloping and then bisection."""

        def try_cut(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            low, high, stride = state
            stride = jnp.clip(stride, 1, (high - low) >> 1)
            key = high - stride
            enough = keeps_enough(self.value_of(key))
            return jnp.where(enough, key, low), jnp.where(enough, high, key), 2 * stride

        low, top = self.key_of(lowest), self.key_of(self.row_max)
        # A loop of no steps costs nothing under `vmap`, where a `cond` would run both branches.
        start = low, jnp.where(wanted, top + 1, low), top - self.key_of(self.likely)
        return self.value_of(lax.while_loop(lambda s: s[0] + 1 < s[1], try_cut, start)[0])

    @property
    def _spare_bits(self) -> int:
        return 23 - jnp.finfo(self.dtype).nmant

    def key_of(self, value: Float[Array, "*n"]) -> UInt32[Array, "*n"]:
        bits, sign = lax.bitcast_convert_type(value, jnp.uint32), jnp.uint32(_SIGN)
        return jnp.where(bits >= sign, ~bits, bits | sign) >> self._spare_bits

    def value_of(self, key: UInt32[Array, "*n"]) -> Float[Array, "*n"]:
        bits, sign = key << self._spare_bits, jnp.uint32(_SIGN)
        bits = jnp.where(bits >= sign, bits ^ sign, ~key << self._spare_bits)
        return lax.bitcast_convert_type(bits, jnp.float32)


def has_filter(sampling: Sampling) -> Bool[Array, ""]:
    return jnp.asarray((sampling.top_k != 0) | (sampling.top_p != 1) | (sampling.min_p != 0))


def find_cut(
    sampling: Sampling,
    search: Search,
    sumexp: Float[Array, ""],
    total: Callable[[Array, Callable[[Array], Array]], Array],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The lowest logit that the filters keep, and the sum of exponentials from it upwards.

    The sum is NaN if a filter is out of range.

    Args:
        sampling: Scalar arrays.
        search: Over the row's type, up to its largest logit.
        sumexp: The sum of `shifted_exp` over the whole row.
        total: Sums a function over the row's float32 logits, from a cut upwards.
    """
    top_k, top_p, min_p = map(jnp.asarray, (sampling.top_k, sampling.top_p, sampling.min_p))
    scale, no_cut = exp2_scale(sampling.temperature), jnp.float32(-math.inf)
    searchable = (sumexp > 0) & (sampling.temperature != 0)

    def mass(cut: Array) -> Float[Array, ""]:
        return total(cut, lambda logits: shifted_exp(logits, search.row_max, scale))

    def kept_mass(cut: Array) -> Float[Array, ""]:
        return lax.cond(cut > no_cut, mass, lambda _: sumexp, cut)

    cut = search.highest(
        lambda cut: total(cut, lambda _: jnp.int32(1)) >= top_k, searchable & (top_k > 0), no_cut
    )
    nucleus = jnp.maximum(top_p * kept_mass(cut), 1)  # the likeliest token always stays
    cut = search.highest(lambda cut: mass(cut) >= nucleus, searchable & (top_p < 1), cut)
    min_p_cut = jnp.minimum(search.row_max + jnp.log2(min_p) / scale, search.row_max)
    cut = jnp.where(searchable, jnp.maximum(cut, min_p_cut), no_cut)
    in_range = (top_k >= 0) & (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    return cut, jnp.where(in_range, kept_mass(cut), math.nan)
