"""The references are exact, and `verify` draws from the distribution that they give.

The first is shown by summing over every possible draft, and the second by chi-squared tests.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import Sampling, Tree, verify
from jaxspec.core.verify_methods import VERIFIERS, Algorithm
from jaxspec.core.verify_rejection import traversal
from tests.support import (
    assert_distributed,
    emulation_is_slow,
    expected_probs,
    logits_of,
    reference_outcomes,
    slow,
    trials,
)

TREE, FAN = (-1, 0, 0, 1, 1, 2, 3), (-1, 0, 0, 0, 2, 2)
LENGTHS = range(1, 9)


def chain(num_drafts):
    return tuple(range(-1, num_drafts))


def shapes_for(method):
    shapes = {"chain": [chain(4)], "tree": [TREE, FAN], None: [TREE, FAN, chain(4)]}
    return shapes[VERIFIERS[method].sampled]


def path_to(parents, node):
    return [*path_to(parents, parents[node]), node] if node else []


def language_models(vocab, depth, zeros):
    """A target and a drafter near it. `model[len(text)][text]` is the next token's distribution."""
    random, target, drafter = np.random.default_rng(0), [], []
    for length in range(depth + 1):
        p = random.uniform(0.2, 1, (vocab,) * (length + 1))
        for model, weights in (target, p), (drafter, p * random.lognormal(0, 0.7, p.shape)):
            if zeros:  # in about half of the rows, one token is impossible
                banned = random.integers(2 * vocab, size=(*p.shape[:-1], 1))
                weights = weights * (np.arange(vocab) != banned)
            model.append(weights / weights.sum(-1, keepdims=True))
    return target, drafter


def text_probs(model):
    return functools.reduce(lambda texts, following: texts[..., None] * following, model)


def assert_exact(method, parents, vocab):
    """One round, continued by the target, must give every text the target's own probability."""
    paths = [np.array(path_to(parents, node), int) - 1 for node in range(len(parents))]
    target, drafter = language_models(vocab, max(map(len, paths)), zeros=True)
    drafts = np.array(list(itertools.product(range(vocab), repeat=len(parents) - 1)))
    each = np.arange(len(drafts))

    def rows(model):
        found = [model[len(path)][*drafts[:, path].T] for path in paths]
        return np.stack(np.broadcast_arrays(*found), axis=1)

    p, q = rows(target), rows(drafter)
    chances, undrawn = np.ones(len(drafts)), q.copy()
    for x, parent in zip(drafts.T, parents[1:], strict=True):
        chances *= undrawn[each, parent, x] / np.maximum(undrawn[:, parent].sum(1), 1e-300)
        undrawn[each, parent, x] = 0
    drafts, p, q, chances = (array[chances > 0] for array in (drafts, p, q, chances))
    with jax.enable_x64(True):
        run = jax.jit(jax.vmap(functools.partial(reference_outcomes, method, parents)))
        outcomes = chances[:, None, None] * np.asarray(run(drafts, p, q))

    texts = np.zeros(())
    for length, following in enumerate(target):
        texts = texts[..., None] * following
        for node, path in enumerate(paths):
            if len(path) == length:
                emitted = *drafts[:, path].T[..., None], np.tile(range(vocab), (len(drafts), 1))
                np.add.at(texts, emitted, outcomes[:, node])
    np.testing.assert_allclose(texts, text_probs(target), rtol=1e-9, atol=1e-15)


every_case = pytest.mark.parametrize(
    ("method", "parents"),
    [
        slow(method, parents) if number else (method, parents)
        for method in VERIFIERS
        for number, parents in enumerate(shapes_for(method))
    ],
    ids=lambda value: {chain(4): "chain", TREE: "tree", FAN: "fan"}.get(value),
)


@every_case
def test_each_reference_is_exact(method, parents):
    assert_exact(method, parents, vocab=4)


@pytest.mark.parametrize("num_drafts", LENGTHS)
def test_the_block_reference_is_exact(num_drafts):
    assert_exact("block", chain(num_drafts), vocab=3)


def texts_with_early_stops(method, is_offered, vocab=3, num_drafts=3):
    """Sums over every chain, cut before the first draft that is not offered."""
    target, drafter = language_models(vocab, num_drafts, zeros=False)
    emitted = [np.zeros((vocab,) * (length + 1)) for length in range(num_drafts + 1)]
    run = jax.jit(functools.partial(reference_outcomes, method), static_argnums=0)
    for drafts in itertools.product(range(vocab), repeat=num_drafts):
        p, q = (
            [model[i][drafts[:i]] for i in range(num_drafts + 1)] for model in (target, drafter)
        )
        count = [*map(is_offered, q, drafts), False].index(False)
        rows = np.array(p[: count + 1]), np.array(q[: count + 1])
        with jax.enable_x64(True):
            outcomes = (
                np.asarray(run(chain(count), np.int32(drafts[:count]), *rows)) if count else p
            )
        for length in range(count + 1):
            emitted[length][drafts[:length]] += text_probs(drafter[:-1])[drafts] * outcomes[length]
    texts = np.zeros(())
    for following, ended in zip(target, emitted, strict=True):
        texts = texts[..., None] * following + ended
    return texts, text_probs(target)


@pytest.mark.parametrize("method", ["block", slow("token")])
def test_stopping_by_confidence_is_exact_and_stopping_by_the_draft_itself_is_not(method):
    offers = []

    def is_confident(row, _):
        offers.append(row.max() >= 0.5)
        return offers[-1]

    np.testing.assert_allclose(*texts_with_early_stops(method, is_confident), rtol=1e-9)
    assert offers[0]
    assert not all(offers)
    biased, expected = texts_with_early_stops(method, lambda _, draft: draft == 0)
    assert abs(biased - expected).sum() > 0.05


def one_round(key, implementation, drafts, target, draft, *samplings, method, parents):
    is_chain = parents == chain(len(drafts))
    return verify(
        key,
        drafts,
        target,
        draft[:-1] if is_chain else draft,
        sampling=samplings[0],
        draft_sampling=samplings[1],
        tree=None if is_chain else Tree.from_parents(parents, sampled=True),
        method=method,
        implementation=implementation,
    )


def assert_follows(
    reference, implementation, method, parents, seed, *, ids=range(5), padding=0, settings=({}, {})
):
    """Verifies one random set of drafts with many keys. Only the tokens `ids` are possible."""
    random, size = np.random.default_rng(seed), len(parents)
    logits = np.full((2, size, max(ids) + 1), -np.inf, np.float32)
    logits[..., ids] = random.normal(0, 0.5, (size, len(ids)))
    logits[1][:, ids] += random.normal(0, 0.6, (size, len(ids)))
    p, q = (
        np.array([expected_probs(row, **own) for row in rows])
        for rows, own in zip(logits, settings, strict=True)
    )
    # Children are drawn without replacement, favouring those that the drafter overrates, since
    # a draft that it underrates always passes.
    order = np.argsort(-(logits_of(q * q / (p + 0.05)) + random.gumbel(size=q.shape)), axis=1)
    drafts = np.array([order[parents[n], parents[:n].count(parents[n])] for n in range(1, size)])
    kept = size - padding
    drafts[kept - 1 :] = -1
    expected = reference_outcomes(reference, parents[:kept], drafts[: kept - 1], p[:kept], q[:kept])

    samplings = [Sampling(**own).broadcast() for own in settings]
    options = {"method": method, "parents": parents, "count": 20_000}
    verdicts = trials(one_round, implementation, drafts, *logits, *samplings, **options)
    last = np.arange(len(verdicts.path)), verdicts.num_accepted
    nodes, tokens = verdicts.path[last], verdicts.tokens[last]
    assert_distributed(nodes * p.shape[1] + tokens, np.ravel(expected))
    assert not verdicts.status.any()
    for node in np.unique(nodes):
        path = path_to(parents, node)
        assert (verdicts.path[nodes == node, : len(path) + 1] == [0, *path]).all()
        assert (verdicts.tokens[nodes == node, : len(path)] == drafts[np.int32(path) - 1]).all()


@emulation_is_slow
@every_case
def test_verify_follows_the_reference(implementation, method, parents):
    assert_follows(method, implementation, method, parents, seed=0)
    settings = {"temperature": 0.8, "top_p": 0.9}, {"temperature": 1.3, "top_k": 4}
    assert_follows(method, implementation, method, parents, seed=1, settings=settings)


@emulation_is_slow
@pytest.mark.parametrize("num_drafts", LENGTHS)
def test_the_default_follows_the_block_reference(implementation, num_drafts):
    # Each length by padding, so that one compiled program serves all.
    assert_follows("block", implementation, "auto", chain(8), num_drafts, padding=8 - num_drafts)


def test_every_implementation_follows_the_block_reference(implementation):
    assert_follows("block", implementation, "block", chain(8), seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["block", "traversal"])
def test_a_vocabulary_of_several_blocks(implementation, method):
    parents = {"block": chain(3), "traversal": (-1, 0, 0, 1)}[method]
    assert_follows(method, implementation, method, parents, seed=2, ids=[3, 4, 515, 600, 1027])


def draft_and_verify(key, implementation, target, drafter):
    """A round as `generate` runs it, then plain sampling from the target up to a fixed length."""
    num_drafts = len(target) - 1
    verify_key, *keys = jax.random.split(key, 2 * num_drafts + 2)
    drafts = []
    for row in drafter[:-1]:
        drafts.append(jax.random.categorical(keys.pop(), row[*drafts]))
    p, q = (jnp.stack([m[i][*drafts[:i]] for i in range(len(m))]) for m in (target, drafter))
    verdict = verify(verify_key, jnp.stack(drafts), p, q[:-1], implementation=implementation)
    text = []
    for row, token in zip(target, verdict.tokens, strict=True):
        text.append(jnp.where(token < 0, jax.random.categorical(keys.pop(), row[*text]), token))
    return jnp.stack(text), verdict.num_accepted


@emulation_is_slow
@pytest.mark.parametrize("num_drafts", [*map(slow, LENGTHS[:-1]), LENGTHS[-1]])
@pytest.mark.slow
@pytest.mark.optimised
def test_the_default_gives_whole_texts_the_targets_distribution(implementation, num_drafts):
    target, drafter = language_models(2, num_drafts, zeros=False)
    models = [list(map(logits_of, model)) for model in (target, drafter)]
    texts, accepted = trials(draft_and_verify, implementation, *models, count=100_000)
    expected = text_probs(target)
    assert_distributed(np.ravel_multi_index(texts.T, expected.shape), expected.ravel())
    assert set(accepted.tolist()) == set(range(num_drafts + 1))


@emulation_is_slow
def test_a_new_verifier_needs_only_a_walk_and_a_line_in_the_table(implementation, monkeypatch):
    monkeypatch.setitem(VERIFIERS, "walked", Algorithm("chain", traversal))
    assert_follows("block", implementation, "walked", chain(4), seed=0)
