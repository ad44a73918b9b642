import dataclasses
import json
import os
import pathlib
import stat
import sys

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jaxspec import Sampling, init, models
from jaxspec.models.checkpoints.checkpoint import Checkpoint
from jaxspec.models.heads import loading
from tests.checkpoints import FIXTURES, copy_of, edit_json, edit_tensors, ill_typed

KEY, GREEDY, SAVED = jax.random.key(0), Sampling(0.0), "saved_heads/v1"
FAMILIES = {"eagle3": "qwen3", "dflash": "qwen3", "mtp": "qwen3", "deepseek_mtp": "deepseek_v4"}
FAMILIES["dspark"] = "qwen3"


@pytest.fixture(scope="module")
def targets():
    loaded = {family: models.load(FIXTURES / family, fp8=False) for family in {*FAMILIES.values()}}
    return {name: loaded[family] for name, family in FAMILIES.items()}


@pytest.fixture(scope="module")
def head(targets):
    return models.load_head(FIXTURES / "mtp", targets["mtp"])


@pytest.mark.parametrize(
    "name",
    ["eagle3", "dflash", "mtp", "dspark", pytest.param("deepseek_mtp", marks=pytest.mark.slow)],
)
def test_heads_of_format_1_draft_as_they_did(targets, name):
    recorded = np.load(FIXTURES / SAVED / name / "expected.npz")

    @jax.jit
    def draft(target, drafter):
        state = init(KEY, target, drafter, recorded["prompt"], max_new_tokens=8, sampling=GREEDY)
        return drafter.propose(KEY, state.drafter, state.tokens, state.length, GREEDY)[0]

    drafter = models.load_drafter(FIXTURES / SAVED / name, targets[name], num_drafts=3)
    np.testing.assert_allclose(draft(targets[name], drafter).logits, recorded["logits"], atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_heads_of_format_1_load_whole(targets, name, tmp_path):
    models.save_head(models.load_head(FIXTURES / SAVED / name, targets[name]), tmp_path)
    old, new = Checkpoint(FIXTURES / SAVED / name), Checkpoint(tmp_path)
    assert new.config["jaxspec_format_version"] == 1
    for key, value in old.config.items():  # more keys are written now
        assert new.config[key] == (new.config[key] | value if isinstance(value, dict) else value)
    assert (
        models.load_head(new, targets[name]).config == models.load_head(old, targets[name]).config
    )
    tensors = [{key: read() for key, read in each.tensors().items()} for each in (old, new)]
    chex.assert_trees_all_equal(*tensors, strict=True)


@pytest.mark.parametrize("name", ["eagle3", "dflash", "mtp", "deepseek_mtp"])
def test_the_table_makes_a_head_of_the_class_that_loads_it(targets, name):
    target, checkpoint = targets[name], Checkpoint(FIXTURES / SAVED / name)
    cls = loading.head_class(name.removeprefix("deepseek_"), target)
    assert [each for each in loading.HEADS if each.announced_by(checkpoint.config)] == [cls]
    new = nnx.eval_shape(lambda: cls.for_target(target, np.arange(48), rngs=nnx.Rngs(0)))
    assert cls.taps_for(target) == models.load_head(checkpoint, target).taps
    assert list(new.taps) == sorted(cls.taps_for(target))
    assert new.feature_projection is getattr(new, "fc", None)


def test_deepseeks_head_uses_its_targets_kernels():
    target = models.load(FIXTURES / "deepseek_v4", implementation="interpret")
    head = models.load_head(FIXTURES / SAVED / "deepseek_mtp", target)
    cache, state = head.init_cache(8)
    assert "pallas_call" in str(jax.make_jaxpr(head.advance)(cache, state[:1], state[None], 0))


def test_a_kind_that_does_not_fit_the_target_is_refused(targets):
    with pytest.raises(
        ValueError, match="for a DeepseekV4 must be one of 'mtp', 'dspark'; got 'eagle3'"
    ):
        loading.head_class("eagle3", targets["deepseek_mtp"])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("name", "key", "neutral", "other"),
    [
        ("dflash", "attention_value_scale", 1.0, 0.612),
        ("dflash", "input_embedding_scale", 1.0, 2.0),
        ("dflash", "output_multiplier", 1.0, 2.0),
        ("dflash", "final_logit_softcapping", None, 30.0),
        ("dflash", "is_neox_style", True, False),
        ("dflash", "projector_type", None, "dspark"),
        ("eagle3", "use_aux_hidden_state", True, False),
        ("eagle3", "use_last_layernorm", True, False),
        ("eagle3", "logit_scale", 1.0, 0.5),
    ],
)
def test_an_option_that_changes_the_drafts_is_refused(
    targets, tmp_path, name, key, neutral, other, nested
):
    folder, section = copy_of(name, tmp_path / "head"), f"{name.removesuffix('3')}_config"
    own = Checkpoint(folder).config[section]

    def load(value):
        change = {section: own | {key: value}} if nested else {key: value}
        edit_json(folder / "config.json", **change)
        return models.load_head(folder, targets[name])

    assert load(neutral).taps == (1, 2)
    with pytest.raises(models.CheckpointError, match=f"{key}={other!r} is not supported"):
        load(other)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("dflash", {"dflash_config": {"mask_token_id": 1, "novelty": 2}}, "novelty=2"),
        ("dflash", {"dflash_config": {"mask_token_id": 48}}, "mask_token_id must be below 48"),
        ("dflash", {"block_size": 1}, "block_size must be an integer, 2 or more"),
        ("dflash", {"layer_types": ["sliding_attention"] * 2}, "lacks 'sliding_window'"),
        ("eagle3", {"sliding_window": 8}, "sliding_window=8"),
        ("eagle3", {"num_hidden_layers": 2}, "num_hidden_layers must be 1"),
        ("eagle3", {"jaxspec_format_version": 2}, "jaxspec_format_version=2"),
        ("mtp", {"num_nextn_predict_layers": 2}, "num_nextn_predict_layers=2"),
        ("deepseek_mtp", {"dspark_block_size": 5}, "lacks 'dspark_noise_token_id'"),
        ("deepseek_mtp", {"compress_ratios": [0, 4, 128, 4]}, "compress_ratios must be 0"),
    ],
)
def test_what_is_unsupported_is_named(targets, tmp_path, name, config, message):
    with pytest.raises(models.CheckpointError, match=message):
        models.load_head(copy_of(f"{SAVED}/{name}", tmp_path / "head", **config), targets[name])


@pytest.mark.parametrize("name", ["eagle3", "dflash", "mtp", "deepseek_mtp"])
def test_every_ill_typed_value_is_named(targets, name):
    checkpoint = Checkpoint(FIXTURES / SAVED / name)
    for key, config in ill_typed(checkpoint.config):
        checkpoint.config = config
        with pytest.raises(models.CheckpointError, match=key):
            models.load_head(checkpoint, targets[name])


@pytest.mark.parametrize("name", ["dspark", "dflash2", "dflash_sliding", "eagle3_sliding"])
def test_every_ill_typed_value_of_a_newer_head_is_named(targets, name, tmp_path):
    models.save_head(models.load_head(FIXTURES / name, targets["dflash"]), tmp_path)
    checkpoint = Checkpoint(tmp_path)
    for key, config in ill_typed(checkpoint.config):
        checkpoint.config = config
        if key != "use_sliding_window":  # `layer_types` decides
            with pytest.raises(models.CheckpointError, match=key):
                models.load_head(checkpoint, targets["dflash"])


MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}


@pytest.mark.parametrize(
    ("config", "nested", "expected"),
    [
        (MIXED, {}, ([4, None], (0,))),
        (MIXED, {"causal": False, "swa_window_size": 3}, ([3, None], ())),
        (MIXED | {"is_causal": True}, {"causal": False}, ([4, None], (0, 1))),
        ({}, {"use_swa": True, "swa_window_size": 3}, ([3, 3], ())),
    ],
)
def test_dflashs_windows_and_causal_layers_are_read_as_vllm_reads_them(config, nested, expected):
    saved = Checkpoint(FIXTURES / "dflash").config | config
    read = models.DFlashConfig.from_json(saved | {"dflash_config": saved["dflash_config"] | nested})
    assert (list(map(read.layers.window_of, (0, 1))), read.causal_layers) == expected
    assert models.DFlashConfig.from_json(read.to_json()) == read


def test_dspark_in_deepspecs_layout_with_its_copies_of_the_targets_tables(targets, tmp_path):
    target = targets["dflash"]
    models.save_head(head := models.load_head(FIXTURES / "dspark", target), tmp_path)
    flat = Checkpoint(tmp_path).config["dflash_config"] | {"projector_type": None}
    edit_json(
        tmp_path / "config.json", **flat, dflash_config=None, architectures=["Qwen3DSparkModel"]
    )
    table = np.asarray(target.embeddings.embedding)
    edit_tensors(
        tmp_path, lambda own: own | {"embed_tokens.weight": table, "lm_head.weight": table}
    )
    loaded = models.load_head(tmp_path, target)
    own = {"own_embedding": True, "draft_vocab_size": 48}
    assert loaded.config == dataclasses.replace(head.config, **own)


@pytest.mark.parametrize("size", [None, 48])
def test_an_eagle_head_with_no_output_layer_borrows_the_targets(targets, tmp_path, size):
    folder, target = copy_of("eagle3", tmp_path / "head", draft_vocab_size=size), targets["eagle3"]
    own = "lm_head.weight", "d2t", "t2d"
    edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if k not in own})
    assert (
        models.load_drafter(folder, target).embeddings.output_weight is target.embeddings.embedding
    )


@pytest.mark.parametrize(
    ("family", "ids", "taps"),
    [("qwen3", [0, 1], (1, 2)), ("glm_moe_dsa", [1, 3], (2, 4)), ("glm_moe_dsa", [2, 3], (2, 3))],
)
def test_eagles_layer_ids_are_shifted_where_sglang_shifts_them(tmp_path, family, ids, taps):
    target, nested = models.load(FIXTURES / family), {"eagle_aux_hidden_state_layer_ids": ids}
    head = models.load_head(copy_of("eagle3", tmp_path / "head", eagle_config=nested), target)
    models.save_head(head, tmp_path / "saved")
    assert head.taps == models.load_head(tmp_path / "saved", target).taps == taps


def test_a_pickle_without_pytorch_names_the_step_that_is_needed(targets, tmp_path, monkeypatch):
    folder = copy_of("eagle3", tmp_path / "head")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(models.CheckpointError, match=r"pytorch_model\.bin needs PyTorch; run `pip"):
        models.load_head(folder, targets["eagle3"])


def test_a_pickle_gives_its_weights_and_nothing_else(targets, tmp_path):
    torch, folder = pytest.importorskip("torch"), copy_of("eagle3", tmp_path / "head")
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    tensors = {name: torch.from_numpy(x) for name, x in stored.items()}
    torch.save(
        tensors | {"fc.weight": tensors["fc.weight"].bfloat16()}, folder / "pytorch_model.bin"
    )
    head = models.load_head(folder, targets["eagle3"])
    np.testing.assert_array_equal(head.fc.weight[...], stored["fc.weight"].astype("bfloat16"))
    np.testing.assert_array_equal(head.d2t[...], stored["d2t"])
    torch.save(tensors | {"extra": folder}, folder / "pytorch_model.bin")
    with pytest.raises(models.CheckpointError, match="holds more than weights"):
        models.load_head(folder, targets["eagle3"])


def test_dflash_taps_under_the_name_that_speculators_gives_them(targets, tmp_path):
    options = {"dflash_config": {"mask_token_id": 47}, "aux_hidden_state_layer_ids": [0, 2]}
    folder = copy_of("dflash", tmp_path / "head", **options)
    assert models.load_head(folder, targets["dflash"]).taps == (0, 2)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
def test_a_llama_layer_that_specforge_labels_as_a_qwens(targets, tmp_path, model_type):
    folders = FIXTURES / "eagle3", copy_of("eagle3", tmp_path / "head", model_type=model_type)
    plain, labelled = (models.load_head(folder, targets["eagle3"]) for folder in folders)
    assert labelled.config == plain.config


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_saved_files_have_the_umasks_mode(head, tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        models.save_head(head, tmp_path)
    finally:
        os.umask(before)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {"config.json": mode, "model.safetensors": mode}


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("method", ["write_text", "replace"])
def test_a_save_that_fails_leaves_nothing(head, tmp_path, monkeypatch, method, error):
    (tmp_path / "notes").write_text("mine")
    real = getattr(pathlib.Path, method)

    def fail_on_the_config(path, *arguments):
        if path.name == "config.json":
            raise error
        return real(path, *arguments)

    monkeypatch.setattr(pathlib.Path, method, fail_on_the_config)
    with pytest.raises(error):
        models.save_head(head, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_a_checkpoint_that_appears_while_saving_is_kept(head, tmp_path, monkeypatch):
    save_file = safetensors.numpy.save_file

    def save_beside_a_rival(*arguments):
        save_file(*arguments)
        edit_json(tmp_path / "config.json", rival=True)

    monkeypatch.setattr(safetensors.numpy, "save_file", save_beside_a_rival)
    with pytest.raises(FileExistsError):
        models.save_head(head, tmp_path)
    assert [json.loads(path.read_bytes()) for path in tmp_path.iterdir()] == [{"rival": True}]


def test_an_unwritable_folder_is_found_at_once(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"cannot write to the folder .*head: Not a directory"):
        loading.vacant_folder(tmp_path / "file/head")

    def deny(**_):  # root may write anywhere
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", deny)
    with pytest.raises(PermissionError, match=r"cannot write to the folder .*Permission denied"):
        loading.vacant_folder(tmp_path)
