"""The two ends of a language model."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.core.quantized import Matrix, dequantized
from jaxspec.ops.linear import project

# A weight, [outputs, inputs], or the module that a user has put in its layer's place.
Projection = Matrix | Callable[[Array], Array]


class Embeddings(NamedTuple):
    """A model's way from tokens to vectors and back, which its draft heads borrow."""

    embedding: Float[Array, "vocab hidden"]
    head: Projection | None  # None when tied to the embedding

    def embed(self, tokens: Int[Array, " T"]) -> Float[Array, "T hidden"]:
        # A drafter can be handed an id from the target's padding.
        return self.embedding.at[tokens].get(mode="clip", wrap_negative_indices=False)

    @property
    def output_layer(self) -> Projection:
        return self.embedding if self.head is None else self.head

    @property
    def output_weight(self) -> Float[Array, "vocab hidden"]:
        """For a module, the matrix that acts like it on unit vectors."""
        return as_affine(self.output_layer, self.embedding.shape[1], self.embedding.dtype)[0]

    def logits(self, x: Float[Array, "T hidden"]) -> Float[Array, "T vocab"]:
        return through(self.output_layer, x)


def through(layer: Projection, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
    return layer(x) if callable(layer) else project(x, [layer])[0]


def as_affine(
    layer: Projection, inputs: int, dtype: DTypeLike
) -> tuple[Float[Array, "outputs inputs"], Float[Array, " outputs"] | None]:
    """A weight and a bias. A module's are read off its results for unit vectors and for zero."""
    if not callable(layer):
        return dequantized(layer), None
    results = layer(jnp.eye(inputs + 1, inputs, dtype=dtype))
    return (results[:-1] - results[-1:]).T.astype(dtype), results[-1].astype(dtype)
