"""Reading a prompt into a model's cache."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Int

from jaxspec.protocols import Model, traits
from jaxspec.utils.vmap import batch_max

# Bounds the activations, and a dense attention's scores, however long the prompt is.
CHUNK = 512


def read(
    model: Any, observer: Any, cache: Any, tokens: Array, start: ArrayLike, **options: Any
) -> tuple[Array, list[Array] | None, Any]:
    """`model.extend`, and the hidden states too if the `observer` is an `ObservingDrafter`."""
    if (has := traits(model, observer)).taps is None:
        logits, cache = model.extend(cache, tokens, start, **options)
        return logits, None, cache
    if not has.is_tapped:
        raise ValueError(
            f"the drafter needs hidden states, and the target, a {type(model).__name__}, gives "
            "none; see jaxspec.protocols.TappedModel"
        )
    return model.extend_tapped(cache, tokens, start, taps=has.taps, **options)


def read_chunk(
    model: Model,
    observer: Any,
    caches: tuple[Any, Any],
    tokens: Int[Array, " T+1"],
    start: Int[Array, ""],
    num_valid: Int[Array, ""],
) -> tuple[Any, Any]:
    """Updates the model's cache and the observer's state. Only the latter sees the last token."""
    cache, observed = caches
    _, features, cache = read(
        model, observer, cache, tokens[:-1], start, num_valid=num_valid, last_only=True
    )
    if features is not None:
        observed = observer.observe(observed, features, tokens[1:], start, num_valid)
    return cache, observed


def prefill(
    model: Model,
    cache: Any,
    prompt: Int[Array, " P"],
    length: Int[Array, ""],
    observer: Any = None,
    observed: Any = None,
) -> tuple[Any, Any]:
    """Caches `prompt[:length - 1]`. The last token is the first step's root.

    Returns:
        The cache, and `observed`, the observer's state, once it has seen the prompt.
    """
    width, end = min(CHUNK, len(prompt)), jnp.asarray(length - 1, jnp.int32)

    def read_next(number: Array, caches: tuple[Any, Any]) -> tuple[Any, Any]:
        start = jnp.minimum(number * width, end)
        tokens = jnp.asarray(prompt).at[start + jnp.arange(width + 1)].get(mode="clip")
        return read_chunk(model, observer, caches, tokens, start, jnp.minimum(end - start, width))

    if len(prompt) <= CHUNK:
        return read_next(jnp.int32(0), (cache, observed))
    return lax.fori_loop(jnp.int32(0), -(-batch_max(end) // width), read_next, (cache, observed))
