"""The `jax.numpy` definitions of verification from logits."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxspec.drawing import all_probs, draw, draw_rows, row_probs
from jaxspec.pallas.rows import Rows
from jaxspec.rules.chain import PADDING, Odds, Verdict, stop_by_match, verify_by_ratio
from jaxspec.rules.drafts import Drafts, Weights
from jaxspec.rules.indexing import take
from jaxspec.rules.methods import Verifier
from jaxspec.rules.noise import Noise, Stream
from jaxspec.rules.tree import Tree
from jaxspec.rules.walks import Nodes, StoredRow, walk_by_match, walk_with_noise


def match_chain(noise: Noise, drafts: Drafts, target: Rows) -> Verdict:
    samples = draw_rows(target, noise)
    tokens, _, known = drafts.read(take, indices(len(samples)))
    stop = stop_by_match(tokens, known, samples)
    return stop.verdict(tokens, samples[stop.row])


def weigh_chain(
    noise: Noise, drafts: Drafts, target: Rows, draft: Rows, *, as_block: bool
) -> Verdict:
    p, q = all_probs(target), all_probs(draft)
    rows, ids = map(indices, p.shape)
    tokens, columns, known = drafts.read(take, rows)

    def draw_residual(row: Array, discount: Array, rival: Array) -> Array:
        weights = drafts.excess(take, stored_row(p, row).probs, stored_row(q, row).probs, discount)
        return draw(weights(ids), noise.ahead(row), Stream.RESAMPLE, rival)

    return verify_by_ratio(
        Odds(tokens, known, ~jnp.isnan(p[:, 0]), take(p, rows, tokens), take(q, rows, columns)),
        noise,
        draw_residual,
        lambda row: draw(p[row], noise.ahead(row), Stream.RESAMPLE),
        block_size=len(rows) - 1 if as_block else None,
    )


def match_tree(noise: Noise, tree: Tree, drafts: Drafts, target: Rows) -> Verdict:
    nodes = Nodes(take, tree, drafts)

    def sample(node: Array) -> Array:
        probs = row_probs(target.logits[node], target.sampling)
        return draw(probs, noise.ahead(nodes.depth(node)), Stream.SAMPLE)

    return walk_by_match(nodes, sample, indices(len(target.logits)))


def weigh_tree(
    noise: Noise, tree: Tree, drafts: Drafts, sources: list[Rows], verifier: Verifier
) -> Verdict:
    nodes, probs = Nodes(take, tree, drafts), [all_probs(source) for source in sources]
    rows, ids = map(indices, probs[0].shape)
    readers = [functools.partial(stored_row, each) for each in probs]
    end = walk_with_noise(verifier, nodes, readers, noise, row_total, rows)
    resample = functools.partial(
        draw, noise=noise.ahead(nodes.depth(end.node)), stream=Stream.RESAMPLE
    )
    token = resample(end.weights(ids))
    token = jnp.where(token == PADDING, resample(probs[0][end.node]), token)
    return nodes.verdict(end.node, end.status, token, rows)


def indices(size: int) -> Array:
    return jnp.arange(size, dtype=jnp.int32)


def stored_row(probs: Array, row: Array) -> StoredRow:
    values = probs[row].astype(jnp.float32)
    return StoredRow(take, probs, row, jnp.sum(jnp.where(values >= 0, values, jnp.nan)))


def row_total(weights: Weights, size: int) -> Array:
    return jnp.sum(weights(indices(size)))
