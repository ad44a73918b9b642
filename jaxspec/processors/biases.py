"""Penalties, biases and a minimum length."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jaxspec.protocols import Context, Processor
from jaxspec.utils import checks


def penalties(
    *,
    repetition: ArrayLike = 1.0,
    frequency: ArrayLike = 0.0,
    presence: ArrayLike = 0.0,
    count_prompt: bool = False,
    like_vllm: bool = False,
) -> Processor:
    """Discourages the tokens that the output already holds.

    Args:
        repetition: Divides their positive logits and multiplies their negative ones, after
            the other two have been subtracted.
        frequency: Subtracted once for each occurrence.
        presence: Subtracted once.
        count_prompt: Count the prompt's tokens too, as transformers' repetition penalty does.
        like_vllm: Apply `repetition` first, and to the prompt's tokens too, as vLLM does.

    Examples:
        >>> context = Context(jnp.array([2, 0, 0, -1]), 3, prompt_length=1)
        >>> penalties(frequency=0.5)(jnp.ones(3), context)
        Array([0., 1., 1.], dtype=float32)
    """
    given: dict[str, Any] = {"repetition": repetition, "frequency": frequency, "presence": presence}
    for name, value in given.items():
        lowest = 0 if name == "repetition" else -math.inf
        if np.ndim(value) or not (checks.is_traced(value) or lowest < np.float32(value) < math.inf):
            raise ValueError(f"{name} must be one finite number above {lowest}; got {value!r}")
    switches = map(jnp.bool_, (count_prompt, like_vllm))
    return Partial(_penalise, *map(jnp.float32, given.values()), *switches)


def logit_bias(biases: Mapping[int, float], vocab_size: int) -> Processor:
    """Adds a number to the logit of each given token; `-inf` bans it."""
    dense = np.zeros(checks.count("vocab_size", vocab_size, 1), np.float32)
    if biases:
        dense[checks.token_ids("biases", list(biases), vocab_size)] = list(biases.values())
    if not np.all(dense < math.inf):
        raise ValueError(f"biases must be finite or -inf; got {biases!r:.80}")
    return Partial(_add_bias, dense)


def min_length(count: int) -> Processor:
    """Bans the stop tokens until the output has `count` tokens, unless nothing else is left."""
    return Partial(_ban_stops, np.int32(min(checks.count("count", count, 0), 2**31 - 1)))


def is_stop(stop_tokens: Any, vocab_size: int) -> Bool[Array, " vocab"]:
    ids = jnp.asarray(stop_tokens, jnp.int32)
    return jnp.zeros(vocab_size, bool).at[ids].set(True, mode="drop", wrap_negative_indices=False)


def _penalise(
    repetition: Array,
    frequency: Array,
    presence: Array,
    count_prompt: Array,
    like_vllm: Array,
    logits: Float[Array, " vocab"],
    context: Context,
) -> Float[Array, " vocab"]:
    def count_from(start: Array) -> Array:
        places = jnp.arange(len(context.tokens))
        counted = ((places >= start) & (places < context.length)).astype(jnp.int32)
        return jnp.zeros(len(logits), jnp.int32).at[context.tokens].add(counted)

    counts = count_from(jnp.where(count_prompt, 0, context.prompt_length))
    repeats = count_from(jnp.where(count_prompt | like_vllm, 0, context.prompt_length)) > 0
    penalty = jnp.where(counts > 0, frequency * counts + presence, 0)
    lowered = logits - jnp.where(like_vllm, 0, penalty)
    scaled = jnp.where(lowered > 0, lowered / repetition, lowered * repetition)
    return jnp.where(repeats, scaled, lowered) - jnp.where(like_vllm, penalty, 0)


def _add_bias(bias: Array, logits: Array, _: Context) -> Array:
    return logits + checks.floats("the logit bias", bias, logits.shape)


def _ban_stops(count: Array, logits: Array, context: Context) -> Array:
    is_short = context.length - context.prompt_length < count
    others = jnp.where(is_stop(context.stop_tokens, len(logits)), -jnp.inf, logits)
    return jnp.where(is_short & jnp.isfinite(others).any(), others, logits)
