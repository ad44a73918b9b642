"""What only a GPU can show: real vocabularies, huge offsets and repeatability."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import Sampling, Tree, probabilities, sample, verify
from tests.support import assert_distributed

pytestmark = pytest.mark.gpu
KEY = jax.random.key(0)


def random_logits(seed, *shape):
    return (3 * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)


def batched(implementation, **options):
    def one(key, target, noise):
        draft = target[:-1] + noise / 4
        tokens = jax.random.categorical(key, draft.astype(jnp.float32))
        return verify(key, tokens, target, draft, implementation=implementation, **options)

    return jax.jit(jax.vmap(one))


@pytest.mark.parametrize(("size", "num_drafts"), [(50_257, 15), (151_936, 4), (262_144, 1)])
@pytest.mark.parametrize("method", ["token", "target_only", "block"])
def test_real_vocabularies_match_the_definition(size, num_drafts, method):
    case = (
        jax.random.split(KEY, 32),
        random_logits(1, 32, num_drafts + 1, size),
        random_logits(2, 32, num_drafts, size),
    )
    chex.assert_trees_all_equal(
        *(batched(name, method=method)(*case) for name in ("triton", "xla"))
    )


@pytest.mark.parametrize("method", ["target_only", "recursive", "traversal"])
def test_real_trees_match_the_definition(method):
    tree = Tree.from_parents((np.arange(15) - 1) // 2, sampled=True)

    def one(implementation, key, target, noise):
        draft = target + noise / 4
        tokens = jax.lax.top_k(draft[:7], 2)[1].ravel()
        options = {
            "sampling": Sampling(0.5, 50),
            "method": method,
            "implementation": implementation,
        }
        return verify(key, tokens, target, draft, tree=tree, **options)

    case = jax.random.split(KEY, 32), *(random_logits(seed, 32, 15, 50_257) for seed in (1, 2))
    verdicts = [
        jax.jit(jax.vmap(functools.partial(one, name)))(*case) for name in ("triton", "xla")
    ]
    chex.assert_trees_all_equal(*verdicts)
    assert verdicts[0].num_accepted.max() > 1


def test_a_real_vocabulary_has_the_targets_distribution():
    target = random_logits(1, 2, 151_936)
    draft = target[:1] + random_logits(2, 1, 151_936) / 3

    def first_token(key):
        token = sample(key, draft[0], implementation="triton")
        return verify(key, token[None], target, draft, implementation="triton").tokens[0]

    tokens = jax.jit(jax.vmap(first_token))(jax.random.split(KEY, 100_000))
    assert_distributed(np.asarray(tokens), probabilities(target[0]))


def test_rows_past_two_billion_elements_match_their_result_alone():
    logits, keys = (
        jax.jit(lambda: random_logits(0, 15_408, 151_936))(),
        jax.random.split(KEY, 15_408),
    )
    tokens = jax.jit(jax.vmap(lambda k, x: sample(k, x, implementation="triton")))(keys, logits)
    for row in (0, 14_133, 14_134, 14_135, 15_407):
        assert tokens[row] == sample(keys[row], logits[row], implementation="triton")

    # The same rows as one chain, whose offsets are the kernel's own and not the batch's.
    best, options = (
        jnp.argmax(logits, axis=1),
        {"sampling": Sampling(0.0), "implementation": "triton"},
    )
    np.testing.assert_array_equal(verify(KEY, best[:-1], logits, **options).tokens, best)


def test_twenty_runs_are_identical():
    run = batched("triton", sampling=Sampling(top_k=50))
    case = (
        jax.random.split(KEY, 192),
        random_logits(1, 192, 2, 131_072),
        random_logits(2, 192, 1, 131_072),
    )
    chex.assert_trees_all_equal(*(run(*case) for _ in range(20)))


@pytest.mark.parametrize("method", ["token", "target_only"])
def test_extra_memory_is_a_small_share_of_the_logits(method):
    target, draft = random_logits(1, 5, 151_936), random_logits(2, 4, 151_936)
    run = jax.jit(lambda *arrays: verify(*arrays, method=method))
    memory = run.lower(KEY, jnp.arange(4), target, draft).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.05 * target.nbytes
