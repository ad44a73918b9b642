"""Every operation at a realistic size, in the variants that between them use every kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec import fp8
from jaxspec.coin_verification import verify_probs
from jaxspec.pallas.lowering import Program, programs_in
from jaxspec.rules.distribution import Sampling
from jaxspec.sampling import sample
from jaxspec.verification import verify

_VOCAB, _DRAFT_VOCAB, _DRAFTS, _BATCH = 151_936, 32_000, 4, 8

# Each takes a key and `implementation=`. They are only ever traced, so their arrays are never made.
Example = Callable[..., Any]


def _sample(key: Array, **options: Any) -> Any:
    logits = jnp.zeros(_VOCAB, jnp.float16)
    return sample(key, logits, Sampling(top_p=0.9), **options)


def _verify(draft_size: int | None, key: Array, **options: Any) -> Any:
    target = jnp.zeros((_DRAFTS + 1, _VOCAB), jnp.bfloat16)
    draft = jnp.zeros((_DRAFTS, draft_size), jnp.bfloat16) if draft_size else None
    if draft_size == _DRAFT_VOCAB:
        options |= {"draft_vocab": jnp.arange(_DRAFT_VOCAB), "sampling": Sampling(top_k=50)}
    return verify(key, jnp.arange(_DRAFTS), target, draft, **options)


def _verify_probs(key: Array, **options: Any) -> Any:
    probs, coins = (
        jnp.zeros((_DRAFTS + 1, _VOCAB), jnp.float32),
        jax.random.uniform(key, (_DRAFTS + 1,)),
    )
    return verify_probs(jnp.arange(_DRAFTS), probs, probs[1:], coins=coins, final_coin=0, **options)


def _quantize(chip: str, key: Array, **options: Any) -> Any:
    values = jax.random.normal(key, (64, 512), jnp.bfloat16)
    return fp8.quantize(values, fp8.resolve(chip), group_size=64, power_of_two=True, **options)


OPERATIONS: dict[str, dict[str, Example]] = {
    "sample": {"filtered": _sample},
    "verify": {
        "target_only": functools.partial(_verify, None),
        "token": functools.partial(_verify, _VOCAB),
        "token, filtered, reduced vocabulary": functools.partial(_verify, _DRAFT_VOCAB),
    },
    "verify_probs": {
        "target_only": functools.partial(_verify_probs, method="target_only"),
        "token": _verify_probs,
    },
    "fp8.quantize": {
        "fn": functools.partial(_quantize, "sm_90"),
        "fnuz": functools.partial(_quantize, "gfx942"),
    },
}


@functools.cache
def programs() -> list[tuple[str, Program]]:
    """The Triton program of each launch that the examples make, with the example's name."""
    key = jax.random.key(0)
    return [
        (f"{operation} ({variant})", program)
        for operation, examples in OPERATIONS.items()
        for variant, example in examples.items()
        for program in programs_in(
            jax.make_jaxpr(functools.partial(example, implementation="interpret"))(key).jaxpr,
            _BATCH,
        )
    ]
