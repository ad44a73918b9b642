"""Reading a prompt into a model's cache."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from jaxspec.protocols import Model

# Bounds attention's scores at this many queries by the capacity.
CHUNK = 512


def prefill(model: Model, prompt: Int[Array, " P"], length: Int[Array, ""], capacity: int) -> Any:
    """Caches `prompt[:length - 1]`. The last token is the first step's root."""
    width = min(CHUNK, len(prompt))
    chunks = jnp.pad(prompt, (0, -len(prompt) % width)).reshape(-1, width)

    def read_chunk(number: Array, cache: Any) -> Any:
        start = jnp.minimum(number * width, length - 1)
        num_valid = jnp.minimum(length - 1 - start, width)
        return model.extend(cache, chunks[number], start, num_valid=num_valid, last_only=True)[1]

    return lax.fori_loop(0, len(chunks), read_chunk, model.init_cache(capacity))
