import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxspec import models
from jaxspec.__main__ import main
from jaxspec.models import memory
from jaxspec.models.checkpoints.checkpoint import Checkpoint
from jaxspec.models.checkpoints.storage import unstack_experts
from jaxspec.models.loading import describe
from jaxspec.models.weights import tensors_of
from jaxspec.utils.devices import bytes_of
from tests.checkpoints import FIXTURES, copy_of, edit_json, edit_tensors, ill_typed
from tests.support import slow

FP8, INT4 = "compressed_fp8", "compressed_int4"
Q_PROJ, O_PROJ = (f"model.layers.0.self_attn.{name}_proj" for name in "qo")


def settings_of(name):
    return json.loads((FIXTURES / name / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("name", "fp8"), [(FP8, True), slow(FP8, jnp.float8_e4m3fnuz), (INT4, True)]
)
def test_weights_stay_narrow_and_have_the_values_that_the_library_gives(name, fp8):
    model = models.load(FIXTURES / name, dtype="bfloat16", fp8=fp8)
    expected = safetensors.numpy.load_file(FIXTURES / name / "expected.safetensors")
    actual = unstack_experts(tensors_of(jax.jit(models.dequantize)(model)))
    assert len(expected) == 9
    for stored, values in expected.items():
        np.testing.assert_array_equal(actual[stored.removeprefix("model.")], values, stored)

    shapes = describe(Checkpoint(FIXTURES / name), model.config, "bfloat16", fp8=fp8)
    assert memory.weight_bytes(shapes, 1) == bytes_of(model)
    assert bytes_of(model) < 0.8 * bytes_of(jax.eval_shape(models.dequantize, model))


def test_an_fp8_checkpoint_rounds_activations_only_if_asked():
    for asked in False, True:
        attention = models.load(FIXTURES / FP8, activations=asked).layers[0].self_attn
        assert attention.q_proj.weight.activations == asked


@pytest.mark.parametrize(("name", "types"), [(FP8, "bfloat16, FP8"), (INT4, "bfloat16, int4")])
def test_doctor_names_the_format(capsys, name, types):
    assert main(["doctor", "--model", str(FIXTURES / name)]) == 0
    assert f" {types}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        (INT4, "weights.actorder", "group", 'actorder must be .*; got "group"'),
        (INT4, "weights.actorder", True, "actorder must be .*; got true"),
        (INT4, "weights.num_bits", 8, "num_bits must be one of 4; got 8"),
        (INT4, "weights.group_size", 16, "group_size must be a multiple of 32"),
        (INT4, "input_activations", {"type": "int", "num_bits": 8}, "input_activations must be"),
        (INT4, "format", "marlin-24", "format must be .*marlin-24"),
        (FP8, "format", "nvfp4-pack-quantized", "format must be .*nvfp4"),
        (FP8, "weights.strategy", "group", "strategy must be"),
        (FP8, "weights.symmetric", False, "symmetric=False"),
        (FP8, "output_activations", {"num_bits": 8}, "output_activations="),
        (FP8, "targets", ["re:("], "targets must be .*regular expression"),
        (FP8, "/kv_cache_scheme", {"num_bits": 8}, "kv_cache_scheme="),
        (FP8, "/transform_config", {"config_groups": {}}, "transform_config="),
        (FP8, "/sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config="),
    ],
)
def test_doctor_and_the_loader_refuse_alike(tmp_path, capsys, name, path, value, message):
    settings = settings_of(name)
    owner = settings if path.startswith("/") else settings["config_groups"]["group_2"]
    (owner["weights"] if "." in path else owner)[path.strip("/").rpartition(".")[2]] = value
    folder = copy_of(name, tmp_path / "model", quantization_config=settings)
    with pytest.raises(models.CheckpointError, match=message) as refusal:
        models.load(folder)
    assert main(["doctor", "--model", str(folder)]) == 1
    assert str(refusal.value) in capsys.readouterr().err


def test_doctor_knows_which_shapes_four_bits_cannot_have(tmp_path, capsys):
    folder = copy_of(INT4, tmp_path / "model", num_key_value_heads=2)
    assert main(["doctor", "--model", str(folder), "--devices", "2"]) == 1
    assert "split only at multiples of 32 inputs; got 16" in capsys.readouterr().err
    edit_json(folder / "config.json", moe_intermediate_size=40)
    assert main(["doctor", "--model", str(folder)]) == 1
    assert "down_proj must have a multiple of 32 inputs; got 40" in capsys.readouterr().err


def test_an_ill_typed_setting_raises_nothing_but_a_checkpoint_error():
    checkpoint, refused = Checkpoint(FIXTURES / INT4), set()
    for key, settings in ill_typed(settings_of(INT4)):
        checkpoint.config["quantization_config"] = settings
        try:
            models.load_config(checkpoint)
        except models.CheckpointError:
            refused.add(key)
    assert refused >= {"config_groups", "targets", "ignore", "group_size", "symmetric", "type"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{O_PROJ}.weight_zero_point": None}, "lacks tensor .*o_proj.weight_zero_point"),
        ({f"{Q_PROJ}.weight_g_idx": np.zeros(64, "i4")}, "weight_g_idx has no place"),
        ({f"{Q_PROJ}.weight_scale": np.ones((32, 1), "f4")}, r"weight_scale must be .*\(32, 2\)"),
        ({f"{O_PROJ}.weight_zero_point": np.ones((64, 1), "i1")}, "zero_point must be int32"),
    ],
)
def test_a_tensor_that_does_not_fit_its_scheme_is_named(tmp_path, changes, message):
    folder = copy_of(INT4, tmp_path / "model")
    edit_tensors(folder, lambda own: {k: x for k, x in (own | changes).items() if x is not None})
    with pytest.raises(models.CheckpointError, match=message):
        models.load(folder)
