import dataclasses
import itertools
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jaxspec import Sampling, Status, TopKTree, decode_step, generate, init, models, testing
from jaxspec.decoding import prefill
from jaxspec.ops.linear import project
from jaxspec.training.teacher_forcing import teacher_force
from tests.checkpoints import FIXTURES, copy_of, edit_tensors
from tests.support import assert_distributed
from tests.toy import Trigram

KEY, GREEDY = jax.random.key(0), Sampling(0.0)
NATIVE = ["eagle3", "dflash", "mtp"]
KINDS = [*NATIVE, "dspark", "dflash2"]
DSPARKS = ["dspark", "dspark_rnn", "dspark_gated", "deepseek_dspark"]
LAYOUTS = [*NATIVE, *DSPARKS, "dflash2", "dflash_sliding"]
LAYOUTS += ["eagle3_fc_norm", "eagle3_input_norm", "eagle3_sliding"]


@pytest.fixture(scope="module")
def target():
    return models.load(FIXTURES / "qwen3")


@jax.jit
def first_draft(target, drafter, prompt):
    state = init(KEY, target, drafter, prompt, max_new_tokens=8, sampling=GREEDY)
    return drafter.propose(KEY, state.drafter, state.tokens, state.length, GREEDY)[0]


def target_of(name):
    return models.load(FIXTURES / ("deepseek_v4" if "deepseek" in name else "qwen3"), fp8=False)


def assert_recorded_logits(name, folder, target):
    recorded = np.load(FIXTURES / name / "expected.npz")
    draft = first_draft(
        target, models.load_drafter(folder, target, num_drafts=3), recorded["prompt"]
    )
    np.testing.assert_allclose(draft.logits, recorded["logits"], atol=2e-5)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.slow_repeats
def test_logits_equal_those_of_speculators_before_and_after_saving(name, tmp_path):
    assert_recorded_logits(name, FIXTURES / name, target := target_of(name))
    models.save_head(models.load_head(FIXTURES / name, target), tmp_path)
    assert_recorded_logits(name, tmp_path, target)
    if name in NATIVE:
        files = [folder / "model.safetensors" for folder in (tmp_path, FIXTURES / name)]
        chex.assert_trees_all_equal(*map(safetensors.numpy.load_file, files), strict=True)


@pytest.mark.parametrize("name", [*DSPARKS, "dflash2", "dflash_sliding"])
@pytest.mark.slow_repeats
def test_training_sees_the_block_that_drafting_does_and_the_recorded_confidence(name):
    recorded, target = np.load(FIXTURES / name / "expected.npz"), target_of(name)
    head, prompt = models.load_head(FIXTURES / name, target), recorded["prompt"]
    best = recorded["logits"].argmax(axis=1)
    text = jnp.append(prompt, best if head.vocab is None else head.vocab[best])

    @jax.jit
    def force(target, head):
        cache, tables = target.init_cache(len(text)), head.embeddings(target)
        features = target.extend_tapped(cache, text[:-1], 0, taps=head.taps)[1]
        wanted = jnp.arange(len(text) - 1) == len(prompt) - 1
        rows = teacher_force(KEY, head, tables, text, features, wanted)
        states, positions, _, links = jax.tree.map(lambda x: x[:3], rows)
        linked = 0 if links.vector is None else project(links.vector, [head.successors])[0]
        return tables.logits(states) + linked, positions, links.confidence

    logits, positions, confidence = force(target, head)
    assert positions.tolist() == [len(prompt) - 1 + i for i in range(3)]
    is_candidate = np.isfinite(recorded["logits"])
    np.testing.assert_allclose(logits[is_candidate], recorded["logits"][is_candidate], atol=2e-5)
    if name in DSPARKS:
        np.testing.assert_allclose(jax.nn.sigmoid(confidence), recorded["confidences"], atol=1e-5)


@pytest.mark.slow
def test_dspark_stops_at_the_first_draft_that_its_confidence_head_doubts(target):
    recorded = np.load(FIXTURES / "dspark/expected.npz")
    least = float(np.sort(recorded["confidences"])[:2].mean())
    drafter = models.load_drafter(FIXTURES / "dspark", target, num_drafts=3, min_confidence=least)
    kept = recorded["logits"].argmax(axis=1)[: recorded["confidences"].argmin()].tolist()
    assert (
        first_draft(target, drafter, recorded["prompt"]).tokens.tolist() == [*kept, -1, -1, -1][:3]
    )


@pytest.mark.slow
def test_v4s_dspark_in_fp8_gives_the_greedy_text():
    target = models.load(FIXTURES / "deepseek_v4")
    drafter = models.load_drafter(FIXTURES / "deepseek_dspark", target)
    testing.assert_greedy_matches_plain(target, drafter, np.arange(100) % 47, num_tokens=20)


def test_an_mtp_head_in_the_targets_own_folder(tmp_path):
    folder = copy_of("qwen3", tmp_path / "model", num_nextn_predict_layers=1)
    head = safetensors.numpy.load_file(FIXTURES / "mtp/model.safetensors")
    copies = [f"model.layers.2.{name}.weight" for name in ("embed_tokens", "shared_head.head")]
    edit_tensors(
        folder, lambda own: own | head | dict.fromkeys(copies, own["model.embed_tokens.weight"])
    )
    assert_recorded_logits("mtp", folder, models.load(folder))


@pytest.mark.parametrize(
    ("name", "options"), [*((kind, {}) for kind in KINDS), ("eagle3", {"tree": TopKTree(6, 2, 24)})]
)
@pytest.mark.slow_repeats
def test_greedy_text_is_the_targets_and_the_heads_cache_is_as_if_recomputed(
    target, name, options, monkeypatch
):
    monkeypatch.setattr(prefill, "CHUNK", 16)
    drafter = models.load_drafter(FIXTURES / name, target, **options)

    @jax.jit
    @jax.vmap
    def run(first):
        def start(prompt, length):
            sizes = {"prompt_length": length, "max_new_tokens": 30, "capacity": 56}
            return init(KEY, target, drafter, prompt, sampling=GREEDY, stop_tokens=[], **sizes)

        state, infos = jax.lax.scan(
            lambda state, _: decode_step(target, drafter, state), start(first[None], 1), length=31
        )
        text = state.tokens[:31]
        return text, target(text).argmax(1), infos, state.drafter, start(text, 31).drafter

    texts, best, infos, *states = jax.device_get(run(jnp.arange(48)))
    np.testing.assert_array_equal(texts[:, 1:], best[:, :-1])
    assert 0 < infos.num_accepted.sum() < infos.num_drafted.sum()
    committed = jax.tree.map(lambda x: x[:, 0, :30] if x.ndim == 5 else x, states)
    chex.assert_trees_all_close(*committed, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_sampled_texts_have_the_targets_distribution(kind):
    config, rngs = models.LlamaConfig(3, 8, 8, 1, 1, 1, 8), nnx.Rngs(0)
    target = models.Llama(config, rngs=rngs)
    if kind == "eagle3":
        head = models.Eagle3(models.Eagle3Config(config, (0, 1), 8, 2), rngs=rngs)
        head.d2t[...] = jnp.array([2, -1])
    elif kind == "dflash":
        head = models.DFlash(models.DFlashConfig(config, (1,), 1, 3, 0), rngs=rngs)
    elif kind == "dflash2":
        options = {"conv_group_size": 4, "selector_rank": 2, "selector_top_k": 2}
        head = models.DFlash2(models.DFlash2Config(config, (1,), 1, 3, 0, **options), rngs=rngs)
    elif kind == "dspark":
        head = models.DSpark(models.DSparkConfig(config, (1,), 1, 2, 0, markov_rank=2), rngs=rngs)
    else:
        head = models.MTP(config, rngs=rngs)
    options = {"max_new_tokens": 4, "capacity": 6}
    drafter = head.drafter(target, 2, min_confidence=0.3 * (kind == "dspark"))
    results = generate(KEY, target, drafter, [1, 0], n=4000, **options)
    texts = np.array([[1, 0, *text] for text in itertools.product(range(3), repeat=4)])
    probs = jax.jit(jax.vmap(lambda text: jax.nn.softmax(target(text))[np.arange(1, 5), text[2:]]))(
        texts
    )
    outcomes = np.ravel_multi_index(np.transpose([result.tokens for result in results]), (3,) * 4)
    assert_distributed(outcomes, np.prod(probs, axis=1))
    assert {result.num_steps for result in results} >= {2, 3}


def test_default_taps_are_the_published_ones():
    assert models.heads.eagle3.default_taps(32) == (2, 16, 29)
    assert [tap - 1 for tap in models.heads.dflash_config.default_taps(36, 5)] == [1, 9, 17, 25, 33]


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_extra_or_misshapen_tensor_is_named(target, kind, tmp_path):
    stored = safetensors.numpy.load_file(FIXTURES / kind / "model.safetensors")
    name = next(name for name in stored if name.endswith("mlp.up_proj.weight"))
    for tensors, message in (
        ({k: v for k, v in stored.items() if k != name}, "lacks tensor .*mlp.up_proj.weight"),
        (stored | {name + "2": stored[name]}, f"{name}2 has no place"),
        (stored | {name: stored[name][1:]}, rf"{name} must have shape \(24, 16\); got \(23, 16\)"),
    ):
        shutil.copy(FIXTURES / kind / "config.json", tmp_path)
        safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
        with pytest.raises(models.CheckpointError, match=message):
            models.load_head(tmp_path, target)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [{"hidden_size": 32}, {"vocab_size": 50}, {"num_layers": 1}])
def test_a_head_for_another_target_is_refused(target, kind, size):
    config = dataclasses.replace(target.config, **size)
    other = nnx.eval_shape(lambda: models.Llama(config, rngs=nnx.Rngs(0)))
    with pytest.raises(models.CheckpointError, match=r"another target: .*(size|layers?) "):
        models.load_head(FIXTURES / kind, target).check_target(other)


def test_other_mistakes_are_named(target, tmp_path):
    with pytest.raises(models.CheckpointError, match="holds no head in a known layout"):
        models.load_head(FIXTURES / "qwen3", target)
    with pytest.raises(ValueError, match="num_drafts must be at most this head's 3"):
        models.load_drafter(FIXTURES / "dflash", target, num_drafts=4)
    with pytest.raises(ValueError, match="the drafter needs hidden states"):
        init(
            KEY,
            Trigram.counting(),
            models.load_drafter(FIXTURES / "mtp", target),
            [0],
            max_new_tokens=1,
        )
    folder = copy_of("eagle3", tmp_path / "head")
    with pytest.raises(FileExistsError, match="exists"):
        models.save_head(models.load_head(folder, target), folder)
    edit_tensors(folder, lambda tensors: tensors | {"d2t": -np.arange(20)})
    with pytest.raises(models.CheckpointError, match="d2t must map to distinct ids"):
        models.load_head(folder, target)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_repeats
def test_a_head_that_turns_nan_shows_in_the_status_and_changes_no_token(target, kind):
    head = models.load_head(FIXTURES / kind, target)
    head.norm.scale[...] = head.norm.scale[...] * jnp.nan
    options = {"sampling": GREEDY, "stop_tokens": [], "max_new_tokens": 4}
    result = generate(KEY, target, head.drafter(target, 2), [1, 2], **options)
    assert result.tokens == generate(KEY, target, None, [1, 2], **options).tokens
    assert result.status == Status.BAD_DRAFT_PROBABILITY
