"""The two ends of a language model."""

from typing import NamedTuple

from jax import Array
from jaxtyping import Float, Int

from jaxspec.ops.linear import project


class Embeddings(NamedTuple):
    """A model's way from tokens to vectors and back, which its draft heads borrow."""

    embedding: Float[Array, "vocab hidden"]
    head: Float[Array, "vocab hidden"] | None  # None when tied to the embedding

    def embed(self, tokens: Int[Array, " T"]) -> Float[Array, "T hidden"]:
        # A drafter can be handed an id from the target's padding.
        return self.embedding.at[tokens].get(mode="clip", wrap_negative_indices=False)

    @property
    def output_weight(self) -> Float[Array, "vocab hidden"]:
        return self.embedding if self.head is None else self.head

    def logits(self, x: Float[Array, "T hidden"]) -> Float[Array, "T vocab"]:
        return project(x, [self.output_weight])[0]
