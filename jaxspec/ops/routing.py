"""The choice of each token's experts. The arithmetic is float32."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.dispatch import Implementation, run_differentiably
from jaxspec.pallas import routing as kernels

SCORINGS: dict[str, Callable[[Array], Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
}


def top_experts(
    logits: Float[Array, "T n"],
    bias: Float[Array, "#T n"],
    scoring: str,
    k: int,
    implementation: Implementation | None = None,
) -> tuple[Int[Array, "T k"], Float[Array, "T k"]]:
    """The k experts whose score plus `bias` is highest, and their scores.

    Ties go to the first. A NaN is chosen, so that it shows in the output.
    """

    def plain(logits: Array, bias: Array) -> tuple[Array, Array]:
        scores = SCORINGS[scoring](logits)
        biased = scores + bias
        chosen = lax.top_k(jnp.where(jnp.isnan(biased), jnp.inf, biased), k)[1]
        return chosen, jnp.take_along_axis(scores, chosen, axis=1)

    kernel = functools.partial(kernels.top_experts, score=SCORINGS[scoring], k=k)
    return run_differentiably(implementation, plain, kernel, logits, bias)
