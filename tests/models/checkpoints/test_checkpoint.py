"""The Hub is mocked here: `snapshot_download` serves a folder in the layout of its cache."""

import fnmatch
import pathlib
import shutil
import tracemalloc
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import errors

from jaxspec import models
from jaxspec.models.checkpoints.checkpoint import Checkpoint
from tests.checkpoints import FIXTURES, add_tokenizer, copy_of, edit_tensors

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `tmp_path / NAME` as "us/NAME", and lists the revisions that were asked for."""
    revisions = []

    def download(name, *, revision, allow_patterns, **_):
        revisions.append(revision)
        snapshot = tmp_path / f"models--{name.replace('/', '--')}/snapshots" / COMMIT
        snapshot.mkdir(parents=True, exist_ok=True)
        for path in (tmp_path / name.removeprefix("us/")).iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return revisions


def test_every_loader_takes_a_revision_and_stays_on_its_commit(hub, tmp_path):
    add_tokenizer(copy_of("llama3", tmp_path / "model"))
    copy_of("eagle3", tmp_path / "head")
    target = models.load("us/model", revision="v2")
    assert hub == ["v2", COMMIT, COMMIT]
    assert models.load_config("us/model", revision="v3") == target.config
    assert models.load_tokenizer("us/model", revision="v4").encode("ab") == [0, 1, 2]
    assert models.load_head("us/head", target, revision="v5").kind == "eagle3"
    assert models.load_drafter("us/head", target, revision="v6").model.kind == "eagle3"
    assert models.load_drafter("us/model", target, revision="v7").model.config == target.config
    assert [name for name in hub if name != COMMIT] == ["v2", "v3", "v4", "v5", "v6", "v7"]


def test_a_folder_has_no_revisions():
    with pytest.raises(ValueError, match="revision is for a Hub id; got 'v2'"):
        models.load(FIXTURES / "qwen3", revision="v2")


@pytest.mark.parametrize("load", [models.load, models.load_config, models.load_tokenizer])
def test_a_gated_repository_keeps_the_hubs_advice(monkeypatch, load):
    message = "401 Client Error.\n\nCannot access gated repo.\nAccess is restricted. Please log in."
    gated = errors.GatedRepoError(message, response=mock.MagicMock())
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=gated))
    with pytest.raises(models.CheckpointError, match=r"us/model.*gated repo.*Please log in"):
        load("us/model")


@pytest.mark.parametrize("load", [models.load, models.load_config, models.load_tokenizer])
def test_a_download_that_breaks_off_is_named(monkeypatch, load):
    broken = Exception("peer closed connection")  # httpx's errors are no `OSError`
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=broken))
    with pytest.raises(models.CheckpointError, match=r"us/model.*peer closed.*try again"):
        load("us/model")


@pytest.mark.parametrize("name", ["qwen3", "mtp"])
def test_the_config_is_read_once(monkeypatch, name):
    target, read_bytes, names = models.load(FIXTURES / "qwen3"), pathlib.Path.read_bytes, []
    monkeypatch.setattr(
        pathlib.Path, "read_bytes", lambda path: names.append(path.name) or read_bytes(path)
    )
    models.load_drafter(FIXTURES / name, target)
    assert names.count("config.json") == 1


def test_an_fp8_tensor_is_read_without_its_shard(tmp_path):
    codes = np.arange(6).reshape(2, 3).astype(jnp.float8_e4m3fn)
    tensors = {"large": np.zeros(2**20, np.float32), "codes": codes}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    tracemalloc.start()
    read = Checkpoint(tmp_path).tensors()["codes"]()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(read, codes, strict=True)
    assert peak < 2**20


def test_a_large_tensor_is_cast_whole(tmp_path):
    folder = copy_of("qwen3", tmp_path / "model", vocab_size=600_001)
    large = np.random.default_rng(0).normal(size=(600_001, 16)).astype(jnp.bfloat16)
    edit_tensors(folder, lambda tensors: tensors | {"model.embed_tokens.weight": large})
    loaded = models.load(folder, dtype="float32").embeddings.embedding
    np.testing.assert_array_equal(loaded, large.astype(np.float32), strict=True)


def test_weights_do_not_change_with_their_file(tmp_path):
    path = copy_of("qwen3", tmp_path / "model") / "model.safetensors"
    model, stored = models.load(path.parent), safetensors.numpy.load_file(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    np.testing.assert_array_equal(model.embeddings.embedding, stored["model.embed_tokens.weight"])
