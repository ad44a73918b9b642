"""The distribution that a row of logits stands for: temperature and the three filters."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Int, UInt32

_RANGES = {
    "temperature": (float(np.finfo(np.float32).max), "a finite number, 0 or more"),
    "top_k": (2**31 - 1, "an integer from 0 to 2**31 - 1"),
    "top_p": (1.0, "between 0 and 1"),
    "min_p": (1.0, "between 0 and 1"),
}


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Sampling:
    """How logits become a distribution. A pytree, so new values never recompile.

    The fields apply in the order below, as in transformers. Ties at a cut all stay.

    Attributes:
        temperature: Divides the logits. 0 is a true argmax, lowest id first.
        top_k: Keeps a token if fewer than this many are likelier. 0 keeps all.
        top_p: Keeps a token if the likelier ones hold less than this share of what `top_k`
            left. The likeliest always stays.
        min_p: Keeps a token if its probability is at least this share of the largest.

    Raises:
        ValueError: If a concrete value is out of range. A traced one makes its rows unusable.
    """

    temperature: ArrayLike = 1.0
    top_k: ArrayLike = 0
    top_p: ArrayLike = 1.0
    min_p: ArrayLike = 0.0

    def __post_init__(self) -> None:
        for name, (largest, expected) in _RANGES.items():
            value = getattr(self, name)
            # None appears in `in_axes`.
            if value is None or isinstance(value, jax.core.Tracer):
                continue
            numbers = np.asarray(value)
            kind = jnp.integer if name == "top_k" else jnp.number
            if not (
                jnp.issubdtype(numbers.dtype, kind)
                and np.all((numbers >= 0) & (numbers.astype(np.float64) <= largest))
            ):
                raise ValueError(f"{name} must be {expected}; got {value!r}")

    def broadcast(self, shape: tuple[int, ...] = ()) -> "Sampling":
        """Makes every field an array of `shape`; with `(batch,)`, ready for `vmap`."""
        arrays = []
        for name in _RANGES:
            if (value := getattr(self, name)) is None:
                raise TypeError(f"{name} must be {_RANGES[name][1]}; got None")
            # NumPy, where it will do, spares a compilation for each Python type.
            xp = jnp if isinstance(value, jax.Array) else np
            array = xp.asarray(value)
            if array.shape not in ((), shape):
                expected = f"a scalar or have shape {shape}" if shape else "a scalar (use vmap)"
                raise ValueError(f"{name} must be {expected}; got shape {array.shape}")
            if name == "top_k" and not jnp.issubdtype(array.dtype, jnp.integer):
                raise TypeError(f"top_k must be an integer; got {array.dtype}")
            dtype = jnp.int32 if name == "top_k" else jnp.float32
            arrays.append(xp.broadcast_to(array.astype(dtype), shape))
        return self.tree_unflatten(None, arrays)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, ArrayLike]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _RANGES], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Iterable[Any]) -> "Sampling":
        # Transformations put arbitrary objects here, so the checks are skipped.
        sampling = object.__new__(cls)
        vars(sampling).update(zip(_RANGES, leaves, strict=True))
        return sampling


def scale_of(temperature: ArrayLike) -> Float[Array, ""]:
    """The factor from logits to base-2 exponents; NaN for a temperature out of range."""
    temperature = jnp.asarray(temperature)
    in_range = (temperature >= 0) & (temperature < math.inf)
    return jnp.where(in_range, math.log2(math.e) / jnp.clip(temperature, 1e-30, 1e30), math.nan)


def weigh(logits: Array, peak: Array, scale: Array, cut: Array | None = None) -> Array:
    """Unnormalised probabilities: 1 at `peak`, 0 below `cut`, and NaN if `cut` is NaN."""
    if cut is None:
        return jnp.exp2((logits - peak) * scale)
    return jnp.where(logits < cut, 0, weigh(logits, jnp.where(cut == cut, peak, cut), scale))


def has_filter(sampling: Sampling) -> Bool[Array, ""]:
    return jnp.asarray((sampling.top_k != 0) | (sampling.top_p != 1) | (sampling.min_p != 0))


def find_cut(
    sampling: Sampling,
    peak: Float[Array, ""],
    total: Callable[[Callable[[Array], Array]], Array],
    dtype: DTypeLike,
) -> Float[Array, ""]:
    """The lowest logit that a row's filters keep; NaN if one of them is out of range.

    Args:
        sampling: Scalar arrays.
        peak: The row's largest logit.
        total: Sums an elementwise function over the row's logits, widened to float32.
        dtype: The type that the logits were stored in, which bounds the search.
    """
    top_k, top_p, min_p = map(jnp.asarray, (sampling.top_k, sampling.top_p, sampling.min_p))
    scale = scale_of(sampling.temperature)

    def count(cut: Array) -> Int[Array, ""]:
        return total(lambda logits: (logits >= cut).astype(jnp.int32))

    def mass(cut: Array) -> Float[Array, ""]:
        return total(lambda logits: jnp.where(logits >= cut, weigh(logits, peak, scale), 0))

    k_cut = _highest_cut(lambda cut: count(cut) >= top_k, top_k > 0, dtype)
    nucleus = jnp.maximum(top_p * mass(k_cut), 1)  # the peak weighs 1, and always stays
    p_cut = _highest_cut(lambda cut: mass(cut) >= nucleus, top_p < 1, dtype)
    min_p_cut = jnp.minimum(peak + jnp.log2(min_p) / scale, peak)
    in_range = (top_k >= 0) & (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    return jnp.where(in_range, jnp.maximum(jnp.maximum(k_cut, p_cut), min_p_cut), math.nan)


def _highest_cut(
    keeps_enough: Callable[[Array], Array], wanted: Bool[Array, ""], dtype: DTypeLike
) -> Float[Array, ""]:
    """Bisects the floats in their order, a bit at a time; -inf if none will do."""
    last_bit = 1 << (23 - jnp.finfo(dtype).nmant)
    sign = jnp.uint32(1 << 31)

    def as_float(rank: UInt32[Array, ""]) -> Float[Array, ""]:
        bits = jnp.where(rank >= sign, rank ^ sign, ~rank) & ~jnp.uint32(last_bit - 1)
        return lax.bitcast_convert_type(bits, jnp.float32)

    def try_bit(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rank, bit = state
        return jnp.where(keeps_enough(as_float(rank | bit)), rank | bit, rank), bit >> 1

    # A loop of no turns costs nothing under `vmap`, where a `cond` would run both branches.
    start = jnp.uint32(0), jnp.where(wanted, sign, 0)
    rank, _ = lax.while_loop(lambda state: state[1] >= last_bit, try_bit, start)
    return jnp.where(rank == 0, -math.inf, as_float(rank))
