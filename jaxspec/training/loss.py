"""The distillation loss (Hinton et al., 2015): cross-entropy with the target's distribution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from jaxspec.core.quantized import dequantized
from jaxspec.models.heads.base import Head
from jaxspec.models.heads.blocks import BlockHead, Link
from jaxspec.models.language_model import LanguageModel
from jaxspec.ops.embeddings import Embeddings, Projection
from jaxspec.training.corpus import Corpus
from jaxspec.training.teacher_forcing import teacher_force

# A sampled softmax: the commonest tokens, and at each step a new sample of the rest.
_COMMON, _SAMPLED = 2560, 512


class DraftVocab(NamedTuple):
    """The frozen layers around a head. Its output layer has a row for each of `ids`."""

    embeddings: Embeddings
    target_output: Projection
    target_bias: Float[Array, " vocab"]
    ids: Int[Array, " draft_vocab"]

    @classmethod
    def of(cls, head: Head, target: LanguageModel) -> "DraftVocab":
        """A loaded head may have its own embedding and output layer, and must train with them."""
        if (bias := getattr(target, "output_bias", None)) is None:
            bias = jnp.zeros(target.vocab_size)
        ids = jnp.arange(target.vocab_size) if head.vocab is None else head.vocab
        return cls(head.embeddings(target), target.embeddings.output_layer, bias, ids)


def sample_rows(
    random: np.random.Generator, by_frequency: Int[np.ndarray, " draft_vocab"]
) -> Int[np.ndarray, " n"]:
    """The rows of the output layers that one step compares."""
    return np.append(by_frequency[:_COMMON], random.permutation(by_frequency[_COMMON:])[:_SAMPLED])


def distillation_loss(
    key: PRNGKeyArray, head: Head, vocab: DraftVocab, batch: Corpus, rows: Int[Array, " n"]
) -> Float[Array, ""]:
    """The mean over the tokens that the target generated."""
    table, states = as_float32((vocab.embeddings.embedding, batch.states))
    embeddings, ids = vocab.embeddings._replace(embedding=table), vocab.ids[rows]
    bias = as_float32(vocab.target_bias[ids])

    def one_text(key: Array, text: Corpus) -> tuple[Array, Array]:
        features = [jnp.asarray(text.states[tap]) for tap in head.taps]
        tokens, final, generated = map(jnp.asarray, (text.tokens, text.states[-1], text.generated))
        predicted, positions, weights, links = teacher_force(
            key, head, embeddings, tokens, features, generated
        )
        final = final.at[positions].get(mode="clip")
        target_probs = jax.nn.softmax(_outputs(vocab.target_output, final, ids) + bias)
        weights *= generated.at[positions].get(mode="fill", fill_value=False)
        logits = _outputs(embeddings.output_layer, predicted, rows)
        if isinstance(head, BlockHead):
            return _block_loss(head, head.adjust(logits), links, rows, target_probs), weights
        return optax.softmax_cross_entropy(logits, target_probs), weights

    keys = jax.random.split(key, len(batch.tokens))
    losses, weights = jax.vmap(one_text)(keys, batch._replace(states=states))
    return jnp.sum(losses * weights) / jnp.maximum(jnp.sum(weights), 1)


def _block_loss(
    head: BlockHead, logits: Array, links: Link, rows: Array, target_probs: Array
) -> Float[Array, " rows"]:
    linked = logits
    if links.vector is not None and (successors := head.successors) is not None:
        linked += _outputs(successors, links.vector, rows)
    if (count := head.num_candidates) is not None:
        # DFlash 2's selector learns to pick the target's argmax, which is put among the candidates.
        best = jnp.argmax(target_probs, axis=1)
        ranked = jnp.where(jnp.arange(len(rows))[None] == best[:, None], jnp.inf, logits)
        candidates = jax.lax.top_k(jax.lax.stop_gradient(ranked), min(count, len(rows)))[1]
        choosing = -jax.nn.log_softmax(jnp.take_along_axis(linked, candidates, axis=1))[:, 0]
        return optax.softmax_cross_entropy(logits, target_probs) + choosing
    loss = optax.softmax_cross_entropy(linked, target_probs)
    if links.confidence is None:
        return loss
    # DSpark's loss is mostly the L1 distance, which is twice the chance that a sampled draft is
    # rejected. Its confidence learns the chance of acceptance.
    accepted = jnp.sum(jnp.minimum(jax.nn.softmax(linked), target_probs), axis=1)
    doubt = optax.sigmoid_binary_cross_entropy(links.confidence, jax.lax.stop_gradient(accepted))
    return 0.1 * loss + 0.9 * 2 * (1 - accepted) + doubt


def _outputs(layer: Projection, x: Array, rows: Array) -> Float[Array, "T n"]:
    if callable(layer):
        return layer(x)[:, rows]
    return x @ as_float32(jnp.asarray(dequantized(layer))[rows].T)


def as_float32[T](arrays: T) -> T:
    return jax.tree.map(lambda x: x.astype(jnp.float32), arrays)
