import dataclasses

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from jaxspec import Sampling, generate, models, training
from jaxspec.training import distillation, recording
from jaxspec.training.loss import DraftVocab, distillation_loss
from tests.checkpoints import FIXTURES

KEY = jax.random.key(0)
PROMPTS = [[1 + i % 15] * (1 + i % 3) for i in range(45)]


@pytest.fixture(scope="module")
def target():
    return models.Llama(models.LlamaConfig(16, 16, 32, 1, 2, 1, 8), rngs=nnx.Rngs(0))


def accepted_length(target, head):
    options = {"sampling": Sampling(0.0), "max_new_tokens": 18, "capacity": 24}
    results = generate(KEY, target, head.drafter(target, 3), [[0, i] for i in range(16)], **options)
    return 16 * 18 / sum(result.num_steps for result in results)


@pytest.fixture(scope="module")
def corpus(target):
    return training.record(KEY, target, PROMPTS, (0, 1), length=24, batch_size=32)


@pytest.fixture(scope="module")
def more_texts(target):
    """With fewer, what a head gains on other prompts depends on its first weights."""
    return training.record(KEY, target, PROMPTS * 8, (0, 1), length=24, batch_size=32)


def test_the_corpus_holds_the_targets_own_states(target, corpus):
    text = jax.numpy.asarray(corpus.tokens[44])
    assert (text[:3].tolist(), corpus.generated[44].tolist()) == (
        [15] * 3,
        [False] * 2 + [True] * 21,
    )
    run = jax.jit(
        lambda: target.extend_tapped(target.init_cache(23), text[:-1], 0, taps=(-1, 1))[1]
    )
    for tap, expected in zip((-1, 1), run(), strict=True):
        np.testing.assert_allclose(
            corpus.states[tap][44].astype("f4"), expected, rtol=0.01, atol=1e-4
        )


@pytest.mark.parametrize("kind", training.KINDS)
@pytest.mark.slow
def test_training_raises_acceptance_on_other_prompts(target, more_texts, kind):
    untrained = training.new_head(KEY, kind, target, more_texts)
    trained = training.distil(KEY, untrained, target, more_texts, steps=300)
    assert accepted_length(target, trained) > accepted_length(target, untrained) + 0.4
    unmoved = training.distil(KEY, trained, target, more_texts, steps=3, learning_rate=0.0)
    chex.assert_trees_all_equal(unmoved, trained)


@pytest.mark.slow
def test_the_size_of_a_channel_does_not_matter(target, corpus):
    sizes = 2.0 ** np.arange(-4, 12, dtype="f4")
    scaled = {tap: (corpus.states[tap] * sizes).astype(corpus.states[tap].dtype) for tap in (0, 1)}
    plain, wide = (
        training.distil(KEY, training.new_head(KEY, "eagle3", target, each), target, each, steps=20)
        for each in (corpus, corpus._replace(states=corpus.states | scaled))
    )
    rescaled = wide.fc.weight[...] * np.tile(sizes, (1, len(wide.taps)))
    np.testing.assert_allclose(rescaled, plain.fc.weight[...], atol=1e-3)


@pytest.mark.slow
def test_a_head_is_tuned_with_its_own_embedding_and_output_layer(target, more_texts, tmp_path):
    config = training.new_head(KEY, "eagle3", target, more_texts).config
    config = dataclasses.replace(config, own_embedding=True, fc_norm=True)
    models.save_head(models.Eagle3(config, rngs=nnx.Rngs(1)), tmp_path)
    head = models.load_head(tmp_path, target)
    tuned = training.distil(KEY, head, target, more_texts)
    assert accepted_length(target, tuned) > accepted_length(target, head) + 0.4
    chex.assert_trees_all_equal(tuned.embeddings(target), head.embeddings(target))


def test_the_loss_follows_a_reduced_vocabulary(target, corpus):
    def loss_with(ids):
        head = training.new_head(KEY, "eagle3", target, corpus)
        head.config = dataclasses.replace(head.config, draft_vocab_size=len(ids))
        head.d2t.set_value(jax.numpy.asarray(ids - np.arange(len(ids))))
        head.lm_head.weight.set_value(target.embeddings.output_weight[ids])
        rows = np.flatnonzero(np.isin(ids, [3, 7, 12]))
        return jax.jit(distillation_loss)(KEY, head, DraftVocab.of(head, target), corpus, rows)

    np.testing.assert_allclose(loss_with(np.array([12, 3, 7])), loss_with(np.arange(16)), rtol=1e-5)


@pytest.mark.slow
def test_a_new_dspark_head_for_v4_learns():
    target = models.load(FIXTURES / "deepseek_v4")
    corpus = training.record(
        KEY, target, PROMPTS[:4], training.taps_for("dspark", target), length=8
    )
    head, loss = training.new_head(KEY, "dspark", target, corpus), jax.jit(distillation_loss)
    data = DraftVocab.of(head, target), corpus, np.arange(48)
    trained = training.distil(KEY, head, target, corpus, steps=10)
    assert loss(KEY, trained, *data) < loss(KEY, head, *data) - 0.2


@pytest.mark.slow
def test_a_v4_head_with_fp8_caches_is_tuned():
    target = models.load(FIXTURES / "deepseek_v4")
    corpus = training.record(KEY, target, PROMPTS[:4], training.taps_for("mtp", target), length=8)
    head = models.DeepseekMTP(target.config, rngs=nnx.Rngs(0))
    tuned = training.distil(KEY, head, target, corpus, steps=2)
    assert tuned.layer.self_attn.config.fp8 == head.layer.self_attn.config.fp8 is True
    assert not np.allclose(*(each.layer.self_attn.kv_proj.weight[...] for each in (tuned, head)))


def test_the_rate_warms_up_and_decays():
    steps = np.arange(300)
    expected = 0.02 * np.minimum(np.minimum((steps + 1) / 10, 1), 1.5 * (1 - steps / 300))
    np.testing.assert_allclose(distillation._schedule(0.02, 300)(steps), expected, rtol=1e-4)
    assert distillation._schedule(0.02, 1)(0) == pytest.approx(0.02)


def test_an_interrupted_run_resumes_to_the_same_head(target, corpus, tmp_path, monkeypatch, caplog):
    head, update, calls = training.new_head(KEY, "eagle3", target, corpus), distillation._update, []

    def run(**options):
        return training.distil(KEY, head, target, corpus, **{"steps": 9} | options)

    def interrupted_update(*arguments):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return update(*arguments)

    expected = run()
    monkeypatch.setattr(distillation, "_update", interrupted_update)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path)
    for change in {"steps": 10}, {"learning_rate": 0.1}, {"batch_size": 2}:
        with pytest.raises(ValueError, match=rf"other settings \({next(iter(change))}\)"):
            run(checkpoint=tmp_path, **change)
    other = corpus._replace(tokens=corpus.tokens[::-1])
    with pytest.raises(ValueError, match=r"other settings \(seed, head, corpus\)"):
        training.distil(jax.random.key(1), expected, target, other, steps=9, checkpoint=tmp_path)
    chex.assert_trees_all_equal(run(checkpoint=tmp_path), expected)
    assert (len(calls), caplog.messages) == (9 + 1, [])


def test_a_run_is_saved_as_time_passes(target, corpus, tmp_path, monkeypatch):
    saves = []
    monkeypatch.setattr(distillation, "SECONDS_PER_CHECKPOINT", 0)
    monkeypatch.setattr(distillation.Checkpoints, "save", lambda _, step, state: saves.append(step))
    head = training.new_head(KEY, "eagle3", target, corpus)
    training.distil(KEY, head, target, corpus, steps=3, checkpoint=tmp_path)
    assert saves == [1, 2, 3]


def test_repeated_prompts_get_other_texts_in_each_slice(target, monkeypatch):
    monkeypatch.setattr(recording, "SLICE_SIZE", 2)
    corpus = recording.record_in_slices(KEY, target, [[1]] * 4, (), length=24)
    assert len(np.unique(corpus.tokens, axis=0)) == 4


def test_mistakes_are_named(target, corpus):
    with pytest.raises(
        ValueError, match=r"must be one of 'eagle3', 'dflash', .*'mtp'; got 'medusa'"
    ):
        training.train_head(KEY, "medusa", target, PROMPTS)
    with pytest.raises(ValueError, match="length must exceed the longest prompt's 5; got 4"):
        training.train_head(KEY, "mtp", target, [[1] * 5], length=4)
    with pytest.raises(ValueError, match=r"take [\d.]+ GB, and this host has .*; use fewer texts"):
        training.train_head(KEY, "mtp", target, PROMPTS, length=10**12)
    head = training.new_head(KEY, "eagle3", target, corpus)
    with pytest.raises(ValueError, match="learning_rate must be finite, and 0 or more; got -1"):
        training.distil(KEY, head, target, corpus, learning_rate=-1)
    with pytest.raises(ValueError, match=r"the corpus lacks the head's taps \[0, 1\]"):
        training.distil(KEY, head, target, corpus._replace(states={}))
