"""Teacher forcing: a head's predictions along a whole text in one pass, masked as in drafting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxspec.models.heads.base import Head, StepwiseHead
from jaxspec.models.heads.blocks import BlockHead, Link
from jaxspec.ops.embeddings import Embeddings
from jaxspec.protocols import Branches

# A draft counts only if those before it were accepted, so later ones weigh less.
_DECAY = 0.5


class Predictions(NamedTuple):
    """Row i predicts what the target does at `positions[i]`, which may be past the text's end."""

    states: Float[Array, "rows hidden"]
    positions: Int[Array, " rows"]
    weights: Float[Array, " rows"]
    links: Link = Link()  # with a row for each


def teacher_force(
    key: PRNGKeyArray,
    head: Head,
    embeddings: Embeddings,
    tokens: Array,
    features: list[Array],
    wanted: Bool[Array, " T"],
) -> Predictions:
    """Blocks are costly, so they start at the `wanted` positions while there are any."""
    if isinstance(head, StepwiseHead):
        return _force_steps(key, head, embeddings, tokens, features)
    assert isinstance(head, BlockHead)
    count = max(len(wanted) // head.anchor_spacing, 1)
    anchors = jax.lax.top_k(wanted + jax.random.uniform(key, wanted.shape), count)[1]
    return _force_blocks(anchors, head, embeddings, tokens, features)


def _force_steps(
    key: PRNGKeyArray,
    head: StepwiseHead,
    embeddings: Embeddings,
    tokens: Array,
    features: list[Array],
) -> Predictions:
    """Predicts a first draft at every position.

    At a quarter of them it also predicts a second from its own state, which is EAGLE-3's
    training-time test (Li et al., 2025).
    """
    size, embedded = len(tokens) - 1, embeddings.embed(tokens)
    roots = jax.random.choice(key, size - 1, (size // 4 * head.reads_trees,), replace=False)
    cache, _ = head.init_cache(size + len(roots))
    states, cache = head.advance(cache, embedded[1:], head.project(features), 0)
    if len(roots):
        mask = jnp.hstack(
            [jnp.arange(size)[None] <= roots[:, None], jnp.eye(len(roots), dtype=bool)]
        )
        branches = Branches(jnp.int32(size), roots + 1, mask)
        second, _ = head.advance(cache, embedded[roots + 2], states[roots], size, None, branches)
        states = jnp.concatenate([states, second])
    positions = jnp.append(jnp.arange(size) + 1, roots + 2)
    return Predictions(head.read_out(states), positions, jnp.ones(len(positions)))


def _force_blocks(
    anchors: Array, head: BlockHead, embeddings: Embeddings, tokens: Array, features: list[Array]
) -> Predictions:
    """Predicts masked blocks at the anchors, as DFlash trains (Chen et al., 2026).

    Each slot is linked to the text's own token before it.
    """
    block = head.block
    embedded = jax.vmap(lambda anchor: head.embed(embeddings, anchor))(tokens[anchors])
    states = head.read_blocks(features, embedded, anchors)[:, -block.num_drafts :]
    slots = jnp.arange(block.num_drafts)[None]
    positions = anchors[:, None] + slots

    def link_block(states: Array, previous: Array) -> Link:
        links: list[Link] = []
        for state, token in zip(states, previous, strict=True):
            links.append(head.link(state, token, links[-1].memory if links else None))
        return jax.tree.map(lambda *rows: jnp.stack(rows), *links)

    links = jax.vmap(link_block)(states, tokens.at[positions].get(mode="clip"))
    rows = states, positions, jnp.broadcast_to(_DECAY**slots, positions.shape), links
    flat = Predictions(*jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rows))
    return flat._replace(states=head.read_out(flat.states))
