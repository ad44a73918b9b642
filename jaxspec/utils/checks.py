"""Argument checks. Each returns the argument as an array, or says what was expected."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

FLOAT_NAMES = ("float32", "bfloat16", "float16")

# A number fixes an axis's size; a name allows any.
Shape = tuple[int | str, ...]


def is_traced(value: Any) -> bool:
    """Whether any part of `value`, which may be a list, is known only at run time."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def floats(name: str, value: ArrayLike | Sequence[Any], shape: Shape) -> Array:
    array = _shaped(name, jnp.asarray(value), shape)
    if array.dtype.name not in FLOAT_NAMES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16; got {array.dtype}")
    if not array.shape[-1]:
        raise ValueError(f"{name} must have at least one token; got shape {array.shape}")
    return array


def operand(
    name: str, value: ArrayLike, shape: Shape, dtypes: Sequence[str] = FLOAT_NAMES
) -> Array:
    """Floats with no empty axis, through which a gradient may flow."""
    array = _shaped(name, jnp.asarray(value), shape)
    if array.dtype.name not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dtypes)}; got {array.dtype}")
    if not array.size:
        raise ValueError(f"{name} must not be empty; got shape {list(array.shape)}")
    return array


def integers(name: str, value: ArrayLike | Sequence[Any], shape: Shape) -> Array:
    if isinstance(value, int | np.integer | np.ndarray) and np.asarray(value).dtype.kind in "iu":
        value = _saturate(np.asarray(value))  # before JAX wraps 64 bits into 32
    array = _shaped(name, jnp.asarray(value), shape)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers; got {array.dtype}")
    return (_saturate(array) if array.size else array).astype(jnp.int32)


def token_ids(name: str, value: ArrayLike | Sequence[int], vocab_size: int) -> np.ndarray:
    """A concrete, non-empty list of ids in the vocabulary."""
    ids = np.asarray(value)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a list of token ids; got {value!r:.80}")
    if not ids.size:
        raise ValueError(f"{name} must have at least one token; got none")
    if unknown := ids[(ids < 0) | (ids >= vocab_size)].tolist():
        raise ValueError(f"{name} must hold ids from 0 to {vocab_size - 1}; got {unknown[0]}")
    return ids


def coins(name: str, value: ArrayLike | Sequence[float], shape: Shape) -> Array:
    return lax.stop_gradient(_shaped(name, jnp.asarray(value, jnp.float32), shape))


def key(value: Any, shape: Shape | None = ()) -> Array:
    """Accepts typed keys and the raw ones of `jax.random.PRNGKey`."""
    dtype = getattr(value, "dtype", None)
    if dtype == jnp.uint32 and value.ndim:
        value = jax.random.wrap_key_data(value)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"key must come from jax.random.key; got {value!r}")
    return value if shape is None else _shaped("key", value, shape)


def option(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def count(name: str, value: Any, minimum: int) -> int:
    """A size, which must be known when tracing."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer, {minimum} or more; got {value!r}")
    return int(value)


def _saturate(array: Any) -> Any:
    limits, narrow = jnp.iinfo(array.dtype), jnp.iinfo(jnp.int32)
    if limits.max <= narrow.max:
        return array
    return array.clip(max(limits.min, narrow.min), narrow.max)


def _shaped(name: str, array: Array, shape: Shape) -> Array:
    fits = array.ndim == len(shape) and all(
        isinstance(wanted, str) or wanted == size
        for wanted, size in zip(shape, array.shape, strict=True)
    )
    if not fits:
        hint = "; use jax.vmap for a batch" if array.ndim > len(shape) else ""
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{expected}]; got {list(array.shape)}{hint}")
    return array
