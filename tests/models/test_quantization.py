import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxspec import models
from jaxspec.core.quantized import is_e4m3, is_fp4, is_int4, is_quantized
from jaxspec.models import memory, quantization
from jaxspec.models.checkpoints.storage import unstack_experts
from jaxspec.models.weights import named_variables, shapes_of
from jaxspec.ops.rounding import to_fp8, to_int4
from jaxspec.utils.devices import bytes_of
from tests.checkpoints import FIXTURES, copy_of, edit_tensors, quantize, with_wide_experts
from tests.support import python, slow

TOKENS = np.arange(3, 12)


def narrow_weights(model):
    values = {name: each.get_value() for name, each in named_variables(model).items()}
    return {name: value for name, value in values.items() if is_quantized(value)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A mixture of experts that is wide enough for 4 bits, on one device or two."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16}
    folder = copy_of("qwen3_moe", tmp_path_factory.mktemp("wide") / "model", **sizes)
    config, random = models.load_config(folder), np.random.default_rng(0)
    shapes = named_variables(shapes_of(lambda rngs: models.Llama(config, rngs=rngs)))
    tensors = {name: random.normal(0, 0.3, x.shape).astype("f4") for name, x in shapes.items()}
    edit_tensors(folder, lambda _: unstack_experts(tensors))
    return folder


def uneven_weight():
    """Its rows differ in size. One is zero, and one is positive."""
    weight = np.random.default_rng(0).normal(size=(6, 128)) * 10.0 ** np.arange(-3, 3)[:, None]
    weight[1], weight[2] = 0, abs(weight[2])
    return weight.astype("f4")


def test_four_bits_give_the_nearest_of_sixteen_levels_over_each_groups_range():
    weight = uneven_weight()
    groups, values = (x.reshape(6, 4, 32) for x in (weight, to_int4(weight, 32).dequantize()))
    steps = (groups.max(2).clip(0) - groups.min(2).clip(None, 0)) / 15
    # A scale has the eight bits of a bfloat16, and there are up to 15 steps from the zero point.
    assert np.all(abs(values - groups).max(2) <= steps * (0.5 + 15 * 2**-8))


@pytest.mark.parametrize(("fmt", "bound"), [(jnp.float8_e4m3fn, 448), (jnp.float8_e4m3fnuz, 224)])
def test_each_output_channel_fills_the_fp8_format(fmt, bound):
    weight = uneven_weight()
    scales = abs(weight).max(1, keepdims=True).clip(1e-4) / bound
    expected = (weight / scales).astype(fmt).astype("f4") * scales
    np.testing.assert_allclose(to_fp8(weight, jnp.dtype(fmt)).dequantize(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "fmt"),
    [
        (None, "int4"),
        slow("llama3", "fp8"),
        slow("qwen3_5_moe", "fp8"),
        slow("glm_moe_dsa", "fp8"),
        slow("deepseek_v4", "fp8"),
    ],
)
def test_a_model_computes_with_the_values_that_it_stands_for(folder, name, fmt):
    source = folder if name is None else FIXTURES / name
    wide = models.load(source, fp8=False)
    narrow = models.quantize(wide, fmt)
    assert not narrow_weights(wide)
    assert bytes_of(narrow) < 0.8 * bytes_of(wide)
    chex.assert_trees_all_equal(models.load(source, fp8=False, quantize=fmt), narrow)
    run, widened = jax.jit(lambda model: model(TOKENS)), jax.jit(models.dequantize)(narrow)
    np.testing.assert_allclose(run(narrow), run(widened), atol=1e-4)
    for after, before in zip(*map(jax.tree.leaves, (widened, wide)), strict=True):
        assert np.linalg.norm(after - before) <= 0.15 * np.linalg.norm(before)


def test_which_weights_are_quantised_also_under_jit():
    model = models.load(FIXTURES / "qwen3_moe")
    attention = model.layers[1].self_attn
    attention.q_proj = nnx.LoRA(16, 2, 32, base_module=attention.q_proj, rngs=nnx.Rngs(0))
    narrow = jax.eval_shape(lambda x: models.quantize(x, "fp8", activations=True), model)
    weights = narrow_weights(narrow)
    assert all(weight.activations for weight in weights.values())
    assert {name for name in weights if "layers" not in name or "layers.1." in name} == {
        "lm_head.weight",
        "layers.1.mlp.experts.gate_up_proj",
        "layers.1.mlp.experts.down_proj",
        *(
            f"layers.1.self_attn.{x}.weight"
            for x in ("q_proj.base_module", "k_proj", "v_proj", "o_proj")
        ),
    }


def test_loading_rounds_each_tensor_before_it_places_the_next(monkeypatch):
    events, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x: events.append(x.ndim) or put(x))
    monkeypatch.setattr(quantization, "to_fp8", lambda *x: events.append("round") or to_fp8(*x))
    model = models.load(FIXTURES / "qwen3", quantize="fp8")
    assert events.count(2) > 10
    # The embedding alone stays wide.
    assert "".join(map(str, events)).count("2round") == events.count(2) - 1
    assert len(narrow_weights(model)) == events.count(2) - 1


def test_a_model_that_fits_only_when_quantised_loads(folder, monkeypatch):
    needed = bytes_of(models.load(folder, quantize="int4"))
    monkeypatch.setattr(memory, "room", lambda _: needed)
    models.load(folder, quantize="int4")
    with pytest.raises(models.CheckpointError, match="cannot fit"):
        models.load(folder, quantize="fp8")


@pytest.mark.slow
def test_a_checkpoints_own_codes_are_rounded_again_only_to_fewer_bits(tmp_path):
    quantize(folder := with_wide_experts(copy_of("deepseek_v4", tmp_path / "model")), (16, 16))
    model = models.load(folder)
    stored, asked = narrow_weights(model), narrow_weights(models.load(folder, activations=True))
    chex.assert_trees_all_equal(jax.tree.leaves(asked), jax.tree.leaves(stored))
    assert {(is_e4m3(x), x.activations) for x in asked.values()} == {(True, True), (False, False)}
    for name, weight in narrow_weights(models.quantize(model, "int4")).items():
        if name in stored and weight.shape[-1] % 32 == 0:
            assert is_fp4(weight) if is_fp4(stored[name]) else is_int4(weight)


def test_bad_options_are_named():
    folder = FIXTURES / "qwen3"
    model = models.load(folder)
    for call, message in [
        (lambda: models.quantize(model, "int8"), "format must be .*int4.*int8"),
        (lambda: models.quantize(model, "int4", activations=True), "needs FP8 weights"),
        (lambda: models.quantize(model, "int4", group_size=48), "multiple of 32; got 48"),
        (lambda: models.load(folder, quantize=True), "quantize must be .*fp8"),
        (lambda: models.load(folder, activations=True), "this model has none"),
        (lambda: to_int4(uneven_weight(), 64).cut_every(16, 1), "multiples of 32 inputs; got 16"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="got a dict"):
        models.quantize({}, "fp8")
    with pytest.raises(TypeError, match="rounding to 4 bits has no gradient"):
        jax.grad(lambda weight: to_int4(weight, 32).dequantize().sum())(uneven_weight())


ON_TWO_DEVICES = """
import sys, jax, numpy as np
from jaxspec import models

mesh, run = jax.make_mesh((2,), ("model",)), jax.jit(lambda model: model(np.arange(9)))
for fmt in "fp8", "int4":
    split = models.load(sys.argv[1], quantize=fmt, mesh=mesh)
    codes = split.layers[1].mlp.experts.gate_up_proj.codes
    assert codes.addressable_shards[0].data.size == codes.size // 2
    np.testing.assert_allclose(run(split), run(jax.jit(models.dequantize)(split)), atol=1e-4)
    later = models.quantize(models.load(sys.argv[1], mesh=mesh), fmt)
    np.testing.assert_array_equal(run(later), run(split))
"""


@pytest.mark.slow
def test_a_split_model_is_quantised_where_it_lies(folder):
    result = python("-c", ON_TWO_DEVICES, folder, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert result.returncode == 0, result.stderr
