"""A router's scores and its choice of experts, in one launch where XLA takes four."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.core.intrinsics import Ref, iota, load, loop, store
from jaxspec.core.sort_keys import sort_key
from jaxspec.pallas.lowering import Backend, launch


def top_experts(
    logits: Float[Array, "T n"],
    bias: Float[Array, "#T n"],
    *,
    score: Callable[[Array], Array],
    k: int,
    backend: Backend,
) -> tuple[Int[Array, "T k"], Float[Array, "T k"]]:
    def _choose_experts(logits: Ref, bias: Ref, out: tuple[Ref, Ref]) -> None:
        token, experts = pl.program_id(0), iota(logits.shape[1])
        scores = score(load(logits, token, experts, fill=-math.inf))
        biased = scores + load(bias, token if bias.shape[0] > 1 else 0, experts)
        keys = sort_key(jnp.where(jnp.isnan(biased), math.inf, biased))

        def take_best(place: Array, keys: Array) -> Array:
            best = jnp.min(jnp.where(keys == jnp.max(keys), experts, len(experts)))
            store(out[0], token, place, value=best)
            store(out[1], token, place + 0 * experts, value=scores, where=experts == best)
            return jnp.where(experts == best, 0, keys)

        # Key 0 is for padding, and for those already taken.
        loop(0, k, take_best, jnp.where(experts < logits.shape[1], jnp.maximum(keys, 1), 0))

    grid = (len(logits),)
    out = tuple(jax.ShapeDtypeStruct((*grid, k), dtype) for dtype in (jnp.int32, jnp.float32))
    return launch(_choose_experts, logits, bias, out=out, grid=grid, num_warps=1, backend=backend)
