import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxspec import (
    ModelDrafter,
    PromptCache,
    Sampling,
    TopKTree,
    adapters,
    generate,
    init,
    models,
    testing,
)
from jaxspec.models.checkpoints.checkpoint import Checkpoint
from tests.checkpoints import FIXTURES, copy_of, ill_typed, with_mtp
from tests.support import each_kernel

KEY, GREEDY = jax.random.key(0), Sampling(0.0)
each_checkpoint = pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
extend = jax.jit(models.Qwen35.extend)


def case(name="qwen3_5", **options):
    recorded = np.load(FIXTURES / name / "expected.npz")
    return models.load(FIXTURES / name, **options), recorded["tokens"], recorded["logits"]


@each_checkpoint
@pytest.mark.slow_repeats
def test_logits_equal_transformers_whole_and_in_uneven_pieces(name):
    model, tokens, logits = case(name)
    for sizes in [100], [7, 2, 70, 1, 20]:
        cache, start = model.init_cache(100), 0
        for size in sizes:
            piece = np.resize(tokens[start : start + size], 100)
            actual, cache = extend(model, cache, piece, start, num_valid=size)
            np.testing.assert_allclose(
                actual[:size], logits[start : (start := start + size)], atol=1e-4
            )


def assert_rolls_back(model, tokens, logits):
    """After every length of partial acceptance, with a rejected token that overflows."""
    table = model.embed_tokens.embedding
    table[...] = table[...].at[unused := np.setdiff1d(np.arange(48), tokens[:32])[0]].set(jnp.inf)
    cache, start = model.init_cache(48), 0
    for count in [1, 2, 3, 4, 5] * 2:
        piece = np.r_[tokens[start : start + count], [unused] * (5 - count)].astype("i4")
        actual, cache = extend(model, cache, piece, start)
        np.testing.assert_allclose(
            actual[:count], logits[start : (start := start + count)], atol=1e-4
        )
    assert np.isnan(extend(model, cache, piece, start - 17)[0]).all()


def test_a_rollback_is_exact_and_one_too_deep_gives_nan():
    assert_rolls_back(*case())


@each_kernel
@pytest.mark.slow
def test_a_rollback_is_exact_on_the_kernels(implementation):
    assert_rolls_back(*case(implementation=implementation))


@pytest.mark.slow
def test_it_obeys_the_protocol():
    testing.assert_obeys_protocol(case()[0])


@each_checkpoint
@pytest.mark.slow
def test_the_mtp_head_equals_one_of_transformers_layers_before_and_after_saving(name, tmp_path):
    model = models.load(folder := with_mtp(name, tmp_path / "model"))
    recorded = np.load(folder / "expected.npz")

    @jax.jit
    def draft(model, drafter):
        state = init(KEY, model, drafter, recorded["tokens"][:12], max_new_tokens=8)
        return drafter.propose(KEY, state.drafter, state.tokens, state.length, GREEDY)[0].logits

    models.save_head(models.load_head(folder, model), tmp_path / "head")
    for source in folder, tmp_path / "head":
        drafter = models.load_drafter(source, model, num_drafts=3)
        np.testing.assert_allclose(draft(model, drafter), recorded["mtp"], atol=1e-4)


@pytest.mark.slow
def test_speculation_with_samples_and_a_prompt_cache_follows_the_argmax(tmp_path):
    model, tokens, _ = case()
    drafter, cache = models.load_drafter(with_mtp("qwen3_5", tmp_path / "m"), model), PromptCache()
    options = {"sampling": GREEDY, "stop_tokens": [], "n": 3, "batch_size": 2, "capacity": 128}

    def continued(prompt):
        results = generate(
            KEY, model, drafter, prompt, max_new_tokens=10, prompt_cache=cache, **options
        )
        text = np.r_[prompt, results[0].tokens]
        logits, _ = extend(model, model.init_cache(100), np.resize(text, 100), 0, num_valid=100)
        best = logits[len(prompt) - 1 : len(text) - 1].argmax(axis=1).tolist()
        assert [result.tokens for result in results] == [best] * 3
        return text, [result.num_cached for result in results]

    text, num_cached = continued(tokens[:70])
    assert num_cached == [0, 69, 69]
    assert continued(np.r_[text, 5, 6])[1][0] > 70
    # The state cannot go back that far, though the pages are there.
    assert continued(np.r_[tokens[:40], 47, 47])[1][0] == 0


@pytest.mark.slow
def test_generation_accepts_every_number_of_drafts():
    model, tokens, _ = case()
    options = {"sampling": GREEDY, "stop_tokens": [], "max_new_tokens": 15}
    plain = generate(KEY, model, None, tokens[:20], **options).tokens
    guesses = (
        jnp.array([*tokens[:20], *plain, *[0] * 4]).at[jnp.array([20, 22, 25, 29])].add(1) % 48
    )
    drafter = adapters.drafter(lambda text, _, length: text[length + jnp.arange(4)], guesses)
    result = generate(KEY, model, drafter, tokens[:20], **options)
    assert (result.tokens, result.num_steps) == (plain, 5)


def test_a_smaller_model_with_its_own_head_drafts_as_a_model_and_trees_are_refused(tmp_path):
    config = dataclasses.replace(models.load_config(FIXTURES / "qwen3_5"), hidden_size=32)
    larger = nnx.eval_shape(lambda: models.Qwen35(config, rngs=nnx.Rngs(0)))
    drafter = models.load_drafter(with_mtp("qwen3_5", tmp_path / "model"), larger)
    assert isinstance(drafter, ModelDrafter)
    with pytest.raises(ValueError, match="a Qwen35, cannot read trees"):
        generate(KEY, drafter.model, ModelDrafter(drafter.model, tree=TopKTree()), [1])


@each_checkpoint
def test_a_config_is_read_as_it_was_written_and_every_ill_typed_value_is_named(name):
    checkpoint = Checkpoint(FIXTURES / name)
    config, checkpoint.generation_config = models.load_config(checkpoint), {}
    assert models.Qwen35Config.from_json(config.to_json(), {}) == config
    for key, checkpoint.config in ill_typed(config.to_json()):
        with pytest.raises(models.CheckpointError, match=key):
            models.load_config(checkpoint)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"attn_output_gate": False}, "attn_output_gate=False"),
        ({"mamba_ssm_dtype": "bfloat16"}, "mamba_ssm_dtype='bfloat16'"),
        ({"linear_num_key_heads": 3}, "linear_num_key_heads must divide"),
        ({"rope_parameters": {"partial_rotary_factor": 0.2}}, "partial_rotary_factor must give"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types must be"),
    ],
)
def test_what_is_unsupported_is_named(tmp_path, config, message):
    with pytest.raises(models.CheckpointError, match=message):
        models.load_config(copy_of("qwen3_5_moe", tmp_path / "model", **config))
