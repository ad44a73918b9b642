"""Heads mean here what they mean in vLLM 0.36 and SGLang 1.0, whose rules these tests state."""

import dataclasses
import json
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from flax import nnx

from jaxspec import Sampling, models, testing
from jaxspec.models.heads import mask_embedding
from jaxspec.models.weights import shapes_of
from tests.checkpoints import FIXTURES, copy_of, edit_json, edit_tensors, with_mtp

KEY, IDS = jax.random.key(0), np.arange(48)
LAYER = models.LlamaConfig(48, 16, 8, 1, 2, 1, 8, qk_norm=True)
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 3}


@pytest.fixture(scope="module")
def target():
    return models.load(FIXTURES / "qwen3")


def saved_config(head, folder):
    models.save_head(head, folder)
    return transformers.AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("cls", [models.Eagle3, models.DFlash, models.DFlash2, models.DSpark])
def test_a_new_heads_config_has_what_the_engines_read(cls, tmp_path):
    # Its heads do not divide its width, as in Qwen3.5-27B, and its default taps repeat one.
    sizes = dataclasses.replace(LAYER, num_heads=3, num_layers=6)
    target = models.Llama(sizes, rngs=nnx.Rngs(0))
    config = saved_config(head := cls.for_target(target, IDS, rngs=nnx.Rngs(0)), tmp_path)
    assert head.taps == (2, 3)  # the engines collect states as the layers run
    assert models.load_head(tmp_path, target).export()[0] == head.export()[0]
    if cls is models.Eagle3:
        assert config.eagle_aux_hidden_state_layer_ids == [2, 3]
        assert config.eagle_config["eagle_aux_hidden_state_layer_ids"] == [1, 2]
    else:
        assert (config.dflash_config["target_layer_ids"], config.model_type) == ([1, 2], "qwen3")
        assert not head.config.window_from_anchor
    if cls is models.DSpark:
        assert (config.markov_rank, config.markov_head_type) == (16, "vanilla")
        assert config.enable_confidence_head is config.confidence_head_with_markov is True


def test_a_new_dspark_head_for_v4_has_a_layer_for_each_tap():
    target = models.load(FIXTURES / "deepseek_v4")
    head = shapes_of(lambda rngs: models.DeepseekDSpark.for_target(target, IDS, rngs=rngs))
    assert len(head.layers) == len(head.taps) == 3


def test_other_options_are_saved_where_the_engines_read_them(tmp_path):
    layers = dataclasses.replace(LAYER, num_layers=2, tied_embeddings=True)
    causal = models.DFlashConfig(layers, (1,), 2, 3, 0, causal_layers=(0, 1))
    assert causal.to_json()["is_causal"] is True
    with pytest.raises(ValueError, match=r"causal_layers must be .*; got \(1,\)"):
        dataclasses.replace(causal, causal_layers=(1,)).to_json()
    layer = dataclasses.replace(layers, num_layers=1)
    head = models.Eagle3(models.Eagle3Config(layer, (1,), 16, 8), rngs=nnx.Rngs(0))
    config = saved_config(head, tmp_path)
    assert (config.architectures, config.tie_word_embeddings) == (["Eagle3Qwen3ForCausalLM"], False)


@pytest.mark.parametrize("ids", [[1, 3], [2, 3], [3, 4]])
def test_sglang_finds_the_same_taps_after_saving_for_deepseek_v3s_family(tmp_path, ids):
    target, key = models.load(FIXTURES / "glm_moe_dsa"), "eagle_aux_hidden_state_layer_ids"
    head = models.load_head(copy_of("eagle3", tmp_path / "head", eagle_config={key: ids}), target)
    written = saved_config(head, tmp_path / "saved").eagle_config[key]
    assert tuple(i + (written[0] == 1) for i in written) == head.taps
    assert models.load_head(tmp_path / "saved", target).taps == head.taps


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.slow_repeats
def test_a_window_counts_from_each_slot_in_drafting_and_in_training(causal):
    anchor, size, window = 5, 4, 3
    layers = dataclasses.replace(LAYER, window=window, sliding_layers=(0,))
    config = models.DFlashConfig(layers, (1,), 2, size, 0, causal_layers=(0,) * causal)
    head = models.DFlash(config, rngs=nnx.Rngs(0))

    @jax.jit
    @jax.vmap
    def states(rows):
        cache = head.write_context(head.init_cache(16), [rows[:anchor]], 0)
        trained = head.read_blocks([rows], rows[None, anchor:], jnp.array([anchor]))[0]
        return jnp.stack([head.read_block(cache, rows[anchor:], jnp.int32(anchor))[0], trained])

    # Each text but the last has one position changed.
    count = anchor + size
    rows = np.random.default_rng(0).normal(size=(count, 16)) + np.eye(count + 1, count)[..., None]
    *changed, plain = np.asarray(states(rows.astype("f4")))
    distances = anchor + np.arange(size) - np.arange(count)[:, None]
    expected = (abs(distances) < window) & ((distances >= 0) | (not causal))
    for way in 0, 1:
        assert (abs(changed - plain).max(axis=3)[:, way] > 1e-4).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "changes", "from_anchor"),
    [
        ("dflash", SLIDING, False),
        ("dflash", SLIDING | {"jaxspec_format_version": 1}, True),
        ("dflash_sliding", {}, True),  # in the layout of `speculators`
    ],
)
def test_a_window_keeps_the_meaning_that_it_was_trained_with(
    target, tmp_path, name, changes, from_anchor
):
    head = models.load_head(copy_of(name, tmp_path / "head", **changes), target)
    models.save_head(head, tmp_path / "saved")
    for each in head, models.load_head(tmp_path / "saved", target):
        assert each.config.window_from_anchor is from_anchor


def test_v4s_mtp_head_has_no_first_embedding(tmp_path):
    target = models.load(folder := with_mtp("deepseek_v4", tmp_path / "model"), fp8=False)
    models.save_head(head := models.load_head(folder, target), tmp_path / "saved")
    assert models.load_head(tmp_path / "saved", target).zero_first_embedding
    cache, state = head.init_cache(8)

    @jax.jit
    def run(scales):
        return head.advance(cache, scales[:, None] * jnp.ones(16), jnp.stack([state + 1] * 2), 0)[0]

    plain, first, second = (run(np.float32(x)) for x in ([1, 1], [0, 1], [1, 0]))
    assert (np.array_equal(first, plain), np.allclose(second, plain)) == (True, False)


@pytest.mark.parametrize("name", ["dflash", "eagle3_fc_norm"])
@pytest.mark.slow_repeats
def test_a_head_reads_the_mean_of_v4s_streams(target, name):
    head = models.load_head(FIXTURES / name, target)
    streams = list(np.random.default_rng(0).normal(size=(2, 3, 4, 16)).astype("f4"))

    @jax.jit
    def observe(features):
        drafter = head.drafter(target)
        return drafter.observe(drafter.init_cache(8), features, jnp.arange(3), 0, jnp.int32(3))

    chex.assert_trees_all_close(observe(streams), observe([x.mean(1) for x in streams]), atol=1e-5)


@pytest.mark.slow
def test_dflash_drafts_for_v4(tmp_path):
    target = models.load(FIXTURES / "deepseek_v4", fp8=False)
    drafter = models.load_drafter(copy_of("dflash", tmp_path / "head", num_target_layers=3), target)
    testing.assert_greedy_matches_plain(target, drafter, [1, 2, 3], num_tokens=4)


def test_a_trained_mask_embedding_stands_for_the_mask_tokens_row(target, tmp_path, monkeypatch):
    own, table = np.linspace(-1, 1, 16, dtype="f4"), np.array(target.embeddings.embedding)
    folders = [copy_of("dflash", tmp_path / name) for name in ("file", "table")]
    table[
        json.loads((folders[0] / "config.json").read_text())["dflash_config"]["mask_token_id"]
    ] = own
    edit_tensors(folders[1], lambda tensors: tensors | {"embed_tokens.weight": table})
    (folders[0] / "mask_embedding.pt").touch()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(models.CheckpointError, match=r"mask_embedding\.pt needs PyTorch"):
        models.load_head(folders[0], target)
    monkeypatch.setattr(mask_embedding, "read", lambda *_: own)

    @jax.jit
    def logits(drafter):
        arguments = drafter.init_cache(8), jnp.arange(8), jnp.int32(1), Sampling()
        return drafter.propose(KEY, *arguments)[0].logits

    drafters = (models.load_drafter(folder, target, sampled=True) for folder in folders)
    np.testing.assert_allclose(*map(logits, drafters), atol=1e-6)


def test_the_mask_embeddings_file_is_read_and_written(target, tmp_path):
    torch, folder = pytest.importorskip("torch"), copy_of("dflash", tmp_path / "head")
    own, path = torch.arange(16).bfloat16(), folder / "mask_embedding.pt"
    for contents, message in [
        ({"embedding": own, "mask_token_id": 3}, "mask_token_id 3"),
        ({"embedding": own, "per_position": True}, "per_position"),
        (own[:8], "must hold 16 values"),
        ({"embedding": folder}, "damaged"),
    ]:
        torch.save(contents, path)
        with pytest.raises(models.CheckpointError, match=message):
            models.load_head(folder, target)
    torch.save(own[None], path)
    models.save_head(models.load_head(folder, target), tmp_path / "saved")
    saved = torch.load(tmp_path / "saved/mask_embedding.pt")
    assert (saved["embedding"].tolist(), saved["mask_token_id"]) == (own.tolist(), 47)
    assert models.load_head(tmp_path / "saved", target).mask_embedding[...].tolist() == own.tolist()


def test_an_option_that_is_given_twice_must_agree(target, tmp_path):
    models.save_head(models.load_head(FIXTURES / "dspark", target), tmp_path)
    edit_json(tmp_path / "config.json", markov_head_type="rnn")
    with pytest.raises(models.CheckpointError, match="markov_head_type is 'rnn', and 'vanilla'"):
        models.load_head(tmp_path, target)
