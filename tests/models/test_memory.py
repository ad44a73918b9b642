import math

import jax
import pytest

from benchmarks import published
from jaxspec import models
from jaxspec.__main__ import main
from jaxspec.core.quantized import is_quantized
from jaxspec.models import memory
from jaxspec.models.checkpoints.checkpoint import Checkpoint
from jaxspec.models.loading import describe
from tests.checkpoints import copy_of, edit_json, quantize
from tests.support import slow


@pytest.mark.parametrize(
    ("config", "billions"),
    [
        slow(published.QWEN35_27B, 27),
        slow(published.V32, 672),
        slow(published.V4_FLASH, 284),
        slow(published.QWEN3_30B, 31),
    ],
)
def test_a_published_config_gives_its_number_of_parameters(tmp_path, config, billions):
    checkpoint = Checkpoint(published.folder_with(config, tmp_path))
    shapes = describe(checkpoint, models.load_config(checkpoint), "bfloat16")
    count = sum(math.prod(x.shape) for x in jax.tree.leaves(shapes, is_leaf=is_quantized))
    assert round(count / 1e9) == billions


@pytest.mark.parametrize(
    ("config", "gigabytes"), [slow(published.GLM_52, 757), slow(published.V4_FLASH, 160)]
)
def test_eight_devices_each_hold_little_more_than_an_eighth(config, gigabytes):
    modules = published.shapes_of(config)
    whole, each = (sum(memory.weight_bytes(x, count) for x in modules) for count in (1, 8))
    assert (round(whole / 1e9), each <= 1.2 * whole / 8) == (gigabytes, True)


def test_the_estimate_is_what_is_then_loaded(tmp_path):
    quantize(folder := copy_of("qwen3_moe", tmp_path / "model"), (8, 8))
    shapes = describe(Checkpoint(folder), models.load_config(folder), "float32")
    loaded = models.load(folder, dtype="float32")
    assert memory.weight_bytes(shapes, 1) == sum(x.nbytes for x in jax.tree.leaves(loaded))


def test_what_cannot_fit_is_refused_before_any_weight_is_fetched(tmp_path):
    config = published.GLM_52 | {"num_hidden_layers": 4, "n_routed_experts": 2**20}
    with pytest.raises(models.CheckpointError, match=r"cannot fit: its weights need 39,6\d\d.* GB"):
        models.load(published.folder_with(config, tmp_path))


def doctor(capsys, folder, *options):
    code = main(["doctor", "--model", str(folder), *options])
    out, err = capsys.readouterr()
    return code, {line[:18].strip(): line[18:] for line in out.splitlines()}, err


def test_doctor_gives_each_devices_share(tmp_path, capsys):
    folder = published.folder_with(published.QWEN3_30B | {"num_hidden_layers": 2}, tmp_path)
    code, shown, _ = doctor(capsys, folder, "--devices", "4", "--context", "40960")
    layer = 128 * 3 * 768 * 2048 + 2048 * 128 * (32 + 4 + 4 + 32)
    weights, cache = 2 * (2 * layer + 2 * 151936 * 2048) / 4, 2 * 40960 * 2 * 128 * 2
    weights += 2 * 128 * 2048 * 4  # each device has the routers, in float32
    assert (code, shown["model"].endswith(": supported")) == (0, True)
    assert (shown["weights"], shown["cache"]) == (
        f"{weights / 1e9:.2f} GB",
        f"{cache / 1e9:.2f} GB",
    )


def test_doctor_counts_an_mtp_head_or_says_why_it_cannot(tmp_path, capsys):
    config = published.first_layers(published.V4_FLASH, 1)
    shown = doctor(capsys, published.folder_with(config, tmp_path))[1]
    assert (shown["types"], shown["MTP head"]) == ("bfloat16, FP8, FP4 experts", "3.60 GB")
    shown = doctor(capsys, published.folder_with(config | {"dspark_block_size": 5}, tmp_path))[1]
    assert ("MTP head" in shown, "lacks 'dspark_noise" in shown["draft head"]) == (False, True)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "gpt2"}, [], "is not supported"),
        ({}, ["--devices", "3"], "3 devices cannot share the model's num_kv_heads, 2"),
        ({}, ["--devices", "0"], "--devices must be"),
        ({}, ["--context", "9999"], "--context must be at most the model's"),
    ],
)
def test_doctor_names_what_is_wrong(tmp_path, capsys, config, options, message):
    code, _, error = doctor(capsys, copy_of("qwen2", tmp_path / "model", **config), *options)
    assert (code, message in error) == (1, True)


def announcing(**settings):
    return "config.json", {"quantization_config": settings}


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
        ("quantize_config.json", {"bits": 4}, "quantize_config.json announces"),
        ("quant_config.json", {"w_bit": 4}, "quant_config.json announces"),
        ("config.json", {"quantization": {"bits": 4}}, "config.json's quantization"),
        ("config.json", {"compression_config": {"format": "int-quantized"}}, "int-quantized"),
        (*announcing(quant_method="fp8", quant_algo="FP8"), "quant_algo='FP8'"),
        (*announcing(weight_block_size=[8, 8], moe_quant_algo="NVFP4"), "moe_quant_algo='NVFP4'"),
        (*announcing(load_in_4bit=True), "load_in_4bit"),
        (*announcing(quant_method="fp8", ignored_layers=[]), "no weight_block_size"),
        (*announcing(quant_method="fp8", weight_block_size=None), "no weight_block_size"),
    ],
)
def test_doctor_refuses_weights_that_would_not_load(tmp_path, capsys, name, contents, message):
    edit_json((folder := copy_of("qwen2", tmp_path / "model")) / name, **contents)
    code, shown, error = doctor(capsys, folder)
    assert (code, "model" in shown, message in error) == (1, False, True)


def test_transformers_fp8_needs_no_block_size(tmp_path, capsys):
    folder = copy_of("qwen2", tmp_path / "model", quantization_config={"quant_method": "fp8"})
    assert doctor(capsys, folder)[1]["types"] == "float32, FP8"


def test_doctor_needs_a_model_to_size(capsys):
    assert main(["doctor", "--devices", "8"]) == 1
    assert "need --model" in capsys.readouterr().err
