"""Someone else's model, through an adapter. It needs an environment of its own, of 3 GB:

uv run --no-project --with .,gemma,sentencepiece==0.2.1 --with "numpy<2.6" examples/gemma_adapter.py
"""

from typing import Any

import jax
import jax.numpy as jnp
from gemma import gm
from jax import Array

import jaxspec
from jaxspec import adapters, testing

gemma = gm.testing.DummyGemma(dtype=jnp.float32)
variables = gemma.init(jax.random.key(0), jnp.zeros((1, 4), jnp.int32))


def init_cache(variables: Any, size: int) -> Any:
    return gemma.init_cache(batch_size=1, dtype=jnp.float32, cache_length=size)


def forward(variables: Any, cache: Any, tokens: Array, start: Array) -> tuple[Array, Any]:
    cache = {name: layer | {"end_index": start[None]} for name, layer in cache.items()}
    positions = start + jnp.arange(len(tokens))[None]
    mask = jnp.arange(cache["layer_0"]["k"].shape[1]) <= positions[..., None]
    out = gemma.apply(
        variables, tokens[None], positions=positions, cache=cache, attention_mask=mask
    )
    return out.logits[0], out.cache


target = adapters.cached(forward, init_cache, variables)

drafter = jaxspec.NGramDrafter()
testing.assert_obeys_protocol(target)
testing.assert_greedy_matches_plain(target, drafter, [2, 5, 7])
testing.assert_matches_distribution(target, drafter, [2, 5, 7, 2], num_samples=500)
print(jaxspec.generate(jax.random.key(0), target, drafter, [2, 5, 7], max_new_tokens=16))
