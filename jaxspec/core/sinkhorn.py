"""The Sinkhorn-Knopp iteration (1967), towards a matrix whose rows and columns all sum to 1."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float


def sinkhorn(logits: Float[Array, "N N"], steps: int, epsilon: float) -> Float[Array, "N N"]:
    """Starts from each row's softmax, and ends with the columns."""

    def normalise(matrix: Array, axis: int) -> Array:
        return matrix / (matrix.sum(axis, keepdims=True) + epsilon)

    # The gradient of `max` is NaN if XLA computes the logits twice and rounds them differently.
    weights = jnp.exp(logits - lax.stop_gradient(logits).max(1, keepdims=True))
    first = normalise(weights / weights.sum(1, keepdims=True) + epsilon, 0)
    return lax.fori_loop(1, steps, lambda _, matrix: normalise(normalise(matrix, 1), 0), first)
