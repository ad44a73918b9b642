"""DSpark's two small heads, which run from left to right over a block's states."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.models.heads.blocks import BlockHead, Link
from jaxspec.models.layers import Linear, apply, projection_of, table_of
from jaxspec.ops.embeddings import Embeddings, Projection

MARKOV_TYPES = "vanilla", "gated", "rnn"


class MarkovHead(nnx.Module):
    """A low-rank bias from the draft before a slot or, for "rnn", from all the earlier ones."""

    def __init__(
        self,
        kind: str,
        sizes: tuple[int, int, int, int],
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        """`sizes` are the target's vocabulary, the head's, the hidden width and the rank."""
        self.kind, (vocab, draft_vocab, hidden, rank) = kind, sizes
        self.markov_w1 = nnx.Embed(vocab, rank, param_dtype=dtype, rngs=rngs)
        self.markov_w2 = Linear(rank, draft_vocab, False, dtype, rngs)
        if kind == "gated":
            self.gate_proj = Linear(hidden + rank, rank, True, dtype, rngs)
        if kind == "rnn":
            self.joint_proj = Linear(2 * rank + hidden, 3 * rank, True, dtype, rngs)

    def start_from(self, embeddings: Embeddings) -> None:
        """Gives each token its main components in the target's tables, so that like ones share."""
        variables = self.markov_w1.embedding, self.markov_w2.weight
        tables = embeddings.embedding, embeddings.output_weight
        for variable, table, size in zip(variables, tables, (1, 0.3), strict=True):
            centred = np.asarray(table, np.float32) - np.mean(np.asarray(table, np.float32), axis=0)
            components = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -variable.shape[1] :]
            variable[...] = jnp.asarray(size * components / components.std(), variable.dtype)

    def __call__(self, state: Array, embedded: Array, memory: Any) -> tuple[Array, Any]:
        if self.kind == "gated":
            gate = apply(self.gate_proj, jnp.append(state, embedded))
            return embedded * jax.nn.sigmoid(gate), None
        if self.kind != "rnn":
            return embedded, None
        memory = jnp.zeros_like(embedded) if memory is None else memory
        inputs = jnp.concatenate([memory, embedded, state])
        gate, new, out = jnp.split(apply(self.joint_proj, inputs), 3)
        kept = jax.nn.sigmoid(gate)
        return jnp.tanh(out), kept * memory + (1 - kept) * jnp.tanh(new)


class ConfidenceHead(nnx.Module):
    def __init__(self, inputs: int, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.inputs, self.proj = inputs, Linear(inputs, 1, bias, dtype, rngs)

    def __call__(self, state: Array, embedded: Array | None) -> Float[Array, ""]:
        with_markov = self.inputs > len(state)
        return self.proj(jnp.append(state, embedded) if with_markov else state)[0]  # type: ignore[arg-type]


class MarkovLinked(BlockHead):
    """A block head that may have either of the two."""

    anchor_spacing = 2
    markov_head: MarkovHead | None
    confidence_head: ConfidenceHead | None

    @property
    def successors(self) -> Projection | None:
        return None if self.markov_head is None else projection_of(self.markov_head.markov_w2)

    def link(self, state: Float[Array, " hidden"], previous: Int[Array, ""], memory: Any) -> Link:
        vector = embedded = None
        if self.markov_head is not None:
            embedded = table_of(self.markov_head.markov_w1, "markov_w1")[previous]
            vector, memory = self.markov_head(state, embedded, memory)
        confidence = None if self.confidence_head is None else self.confidence_head(state, embedded)
        return Link(vector, confidence, memory)
