import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxspec import (
    ModelDrafter,
    NGramDrafter,
    Sampling,
    TopKTree,
    Tree,
    generate,
    models,
    processors,
)
from jaxspec.dispatch import prefer
from jaxspec.protocols import Branches
from tests.checkpoints import FIXTURES
from tests.toy import Trigram

FAMILIES = ["llama2", "llama2_linear_biased", "llama3", "smollm2", "qwen2", "qwen3", "qwen3_yarn"]
FAMILIES += ["mistral", "qwen3_sliding", "smollm3"]
KEY = jax.random.key(0)

forward = jax.jit(lambda model, tokens: model(tokens))
extend = jax.jit(models.Llama.extend, static_argnames="last_only")


def case(name):
    recorded = np.load(FIXTURES / name / "expected.npz")
    return models.load(FIXTURES / name), recorded["tokens"], recorded["logits"]


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_equal_transformers(name):
    model, tokens, logits = case(name)
    np.testing.assert_allclose(forward(model, tokens), logits, atol=2e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_config_is_read_as_it_was_written(name):
    config = models.load_config(FIXTURES / name)
    assert models.LlamaConfig.from_json(config.to_json(), {}) == config


def test_rolling_back_ignores_whatever_is_cached_from_the_start_on():
    model, tokens, logits = case("qwen3_sliding")
    cache = jax.tree.map(lambda x: x + jnp.nan, model.init_cache(48))
    for start in range(0, 36, 3):
        # Three true tokens, then two rejected ones.
        piece = np.r_[tokens[start : start + 3], 7, 7]
        actual, cache = extend(model, cache, piece, start)
        np.testing.assert_allclose(actual[:3], logits[start : start + 3], atol=2e-5)


def test_padding_and_overflow_write_nothing():
    model, tokens, logits = case("llama2")
    last, cache = extend(model, model.init_cache(8), tokens[:8], 0, num_valid=6, last_only=True)
    np.testing.assert_allclose(last, logits[5:6], atol=2e-5)
    assert not any(array[0, 6:].any() for array in jax.tree.leaves(cache))
    actual, full = extend(model, cache, tokens[6:14], 6)
    np.testing.assert_allclose(actual[:2], logits[6:8], atol=2e-5)
    chex.assert_trees_all_equal(*(jax.tree.map(lambda x: x[0, :6], c) for c in (cache, full)))


def test_a_tree_is_read_as_each_path_would_be_and_compacts_to_one():
    model, tokens, logits = case("qwen3_sliding")
    _, cache = extend(model, model.init_cache(48), tokens[:5], 0)
    tree, path = Tree.from_parents([-1, 0, 0, 1, 2]), jnp.array([0, 2, 4, -1, -1])
    branches = Branches.of(tree)
    actual, cache = extend(
        model, cache, np.r_[tokens[5], 7, tokens[6], 7, tokens[7]], 5, branches=branches
    )
    np.testing.assert_allclose(actual[path[:3]], logits[5:8], atol=2e-5)
    actual, _ = extend(model, model.compact(cache, jnp.int32(5), path), tokens[8:13], 8)
    np.testing.assert_allclose(actual, logits[8:13], atol=2e-5)


@pytest.mark.parametrize("drafter", ["model", "ngram"])
@pytest.mark.slow_repeats
def test_greedy_generation_follows_the_models_argmax(drafter):
    model, tokens, _ = case("llama3")
    drafter = NGramDrafter() if drafter == "ngram" else ModelDrafter(model, 3)
    options = {"sampling": Sampling(0.0), "stop_tokens": []}
    result = generate(KEY, model, drafter, tokens[:20], max_new_tokens=20, **options)
    logits = forward(model, np.r_[tokens[:20], result.tokens])
    assert result.tokens == logits[19:-1].argmax(axis=1).tolist()
    assert result.num_accepted > 0


@pytest.mark.gpu
def test_sampled_generation_with_a_real_vocabulary_in_bfloat16():
    config = models.LlamaConfig(
        151_936, 256, 512, num_layers=2, num_heads=4, num_kv_heads=2, head_dim=64
    )
    model = models.Llama(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    options = {
        "sampling": Sampling(0.8, top_p=0.9),
        "implementation": "triton",
        "max_new_tokens": 40,
    }
    results = generate(KEY, model, ModelDrafter(model), [[1], [1], [5, 6, 7]], **options)
    assert [(len(result.tokens), result.status) for result in results] == [(40, 0)] * 3
    assert min(result.mean_accepted_length for result in results) > 3
    assert results[0].tokens != results[1].tokens


def test_bad_tokens_are_named():
    model, _, _ = case("llama2")
    with pytest.raises(ValueError, match="tokens must hold ids from 0 to 47; got 48"):
        model([1, 48])
    with pytest.raises(ValueError, match="the model holds 128 tokens; got 129"):
        model([1] * 129)


@pytest.mark.parametrize("tree", [None, Tree.from_parents([-1, 0, 0, 1])], ids=["chain", "tree"])
def test_a_draft_that_overflows_spoils_only_the_rows_that_follow_it(tree):
    model, tokens, logits = case("qwen2")
    table = model.embed_tokens.embedding
    unused = int(np.setdiff1d(np.arange(48), tokens[:9])[0])
    table[...] = table[...].at[unused].set(jnp.inf)
    _, cache = extend(model, model.init_cache(48), tokens[:5], 0)
    branches = None if tree is None else Branches.of(tree)
    piece = np.r_[tokens[5:7], unused, tokens[7]]
    actual, cache = extend(model, cache, piece, 5, branches=branches)
    sound = [0, 1] if tree is None else [0, 1, 3]
    assert np.flatnonzero(np.isfinite(actual).all(axis=1)).tolist() == sound
    np.testing.assert_allclose(actual[np.array(sound)], logits[5 : 5 + len(sound)], atol=2e-5)
    np.testing.assert_allclose(extend(model, cache, tokens[6:7], 6)[0], logits[6:7], atol=2e-5)


@pytest.mark.parametrize("drafter", [{"num_drafts": 2}, {"tree": TopKTree(2, 2, 4)}])
@pytest.mark.slow
def test_nothing_relies_on_rank_promotion(drafter):
    (model, tokens, _), processor = case("qwen2"), processors.penalties(repetition=1.2)
    with jax.numpy_rank_promotion("raise"):
        options = {"max_new_tokens": 3, "stop_tokens": [], "processor": processor}
        result = generate(KEY, model, ModelDrafter(model, **drafter), tokens[:4], **options)
        ngrams = generate(KEY, Trigram.counting(), NGramDrafter(), [0], max_new_tokens=2)
    assert (len(result.tokens), ngrams.tokens) == (3, [1, 2])


@pytest.mark.parametrize("implementation", ["interpret", "triton"], indirect=True)
@pytest.mark.slow
def test_generation_on_the_kernels_has_the_logits_of_xla(implementation):
    config = models.LlamaConfig(256, 256, 256, 1, num_heads=4, num_kv_heads=2, head_dim=64)
    model = models.Llama(config, dtype=jnp.float16, rngs=nnx.Rngs(0))
    options = {"max_new_tokens": 3, "logprobs": True, "capacity": 16}
    prompts = [[1, 2, 1], [3] * 9]
    results = generate(
        KEY, model, NGramDrafter(2), prompts, implementation=implementation, **options
    )
    for prompt, result in zip(prompts, results, strict=True):
        with prefer("xla"):
            logits = forward(model, np.r_[prompt, result.tokens])[len(prompt) - 1 : -1]
        expected = jax.nn.log_softmax(logits.astype("f4"))[np.arange(3), np.array(result.tokens)]
        np.testing.assert_allclose(result.logprobs, expected, atol=0.01)
