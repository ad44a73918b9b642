import math
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxspec import models
from jaxspec.core.quantized import Quantized
from jaxspec.models.checkpoints.checkpoint import Checkpoint
from jaxspec.models.checkpoints.storage import Stack, unstack_experts
from jaxspec.models.layers import Linear
from jaxspec.models.weights import filled, named_variables, shapes_of
from jaxspec.utils.prefetch import prefetched
from tests.checkpoints import FIXTURES, copy_of, edit_tensors, quantize

STORED = Checkpoint(FIXTURES / "quantized").tensors()
each_format = pytest.mark.parametrize("fp8", [jnp.float8_e4m3fn, jnp.float8_e4m3fnuz])


class Holder(nnx.Module):
    def __init__(self, shape, rngs):
        self.a_proj = Linear(shape[1], shape[0], False, jnp.float32, rngs)


def load_matrix(name, fp8=True, **changes):
    tensors = {f"a_proj.{x}": STORED[f"{name}.{x}"] for x in ("weight", "weight_scale_inv")}
    tensors |= {f"a_proj.{key}": lambda value=value: value for key, value in changes.items()}
    saved = {"quantization_config": {"weight_block_size": [4, 16]}}
    shape = STORED[f"{name}.values"]().shape
    holder = filled(lambda rngs: Holder(shape, rngs), tensors, saved=saved, fp8=fp8)
    return holder.a_proj.weight.get_value()


@each_format
@pytest.mark.parametrize("name", ["fp8", "fp8_e8m0", "fp4"])
def test_every_code_has_the_value_that_transformers_gives_it(name, fp8):
    matrix = load_matrix(name, fp8)
    assert matrix.format == (jnp.float4_e2m1fn if name == "fp4" else fp8)
    assert matrix.codes.nbytes == STORED[f"{name}.weight"]().nbytes
    np.testing.assert_array_equal(jax.jit(Quantized.dequantize)(matrix), STORED[f"{name}.values"]())


@each_format
def test_a_nan_stays_one_in_either_format(fp8):
    codes = np.resize(np.uint8([0x7F, 0xFF, 0x80, 0x7E]), (16, 32)).view(jnp.float8_e4m3fn)
    matrix = load_matrix("fp8", fp8, weight=codes, weight_scale_inv=np.ones((4, 2), "f4"))
    np.testing.assert_array_equal(matrix.dequantize()[0, :4], [np.nan, np.nan, 0, 448])


@pytest.mark.parametrize(("size", "axis"), [(6, 0), (8, 0), (12, 1), (3, -1)])
def test_cutting_the_blocks_changes_no_value(size, axis):
    cut = (matrix := load_matrix("fp8")).cut_every(size, axis)
    assert size % cut.block[axis] == 0
    np.testing.assert_array_equal(cut.dequantize(), matrix.dequantize())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp8", {"weight_scale_inv": np.ones((), "f4")}, r"must have shape \(4, 2\); got \(\)"),
        ("fp4", {"weight_scale_inv": np.ones((8, 2), "f4")}, "int8 with float32 scales"),
        ("fp4", {"weight_scale_inv": np.ones((8, 4), "u1")}, r"must have shape \(8, 2\)"),
        ("fp8", {"weight": np.ones((16, 32), "f4")}, "float32 with float32 scales"),
    ],
)
def test_other_formats_are_named(name, changes, message):
    with pytest.raises(models.CheckpointError, match=message):
        load_matrix(name, **changes)


@pytest.mark.parametrize("name", ["qwen3_moe", "glm_moe_dsa"])
def test_a_checkpoint_stays_quantised_and_stands_for_its_values(tmp_path, name):
    plain = quantize(copy_of(name, tmp_path / "fp8"), (5, 12))
    edit_tensors(copy_of(name, tmp_path / "plain"), lambda _: plain)
    loaded, expected = (models.load(tmp_path / each) for each in ("fp8", "plain"))
    layer = loaded.layers[1]
    matrices = layer.self_attn.o_proj.weight, layer.mlp.experts.gate_up_proj
    assert [matrix.codes.nbytes for matrix in matrices] == [math.prod(x.shape) for x in matrices]
    chex.assert_trees_all_equal(jax.jit(models.dequantize)(loaded), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own, name: own.pop(name), r"lacks tensor .*experts\.5\.up_proj"),
        (lambda own, name: own.update({name: own[name][1:]}), r"5\.up_proj.weight must be like"),
    ],
)
def test_an_odd_expert_is_named(tmp_path, change, message):
    folder, name = (
        copy_of("qwen3_moe", tmp_path / "a"),
        "model.layers.1.mlp.experts.5.up_proj.weight",
    )
    edit_tensors(folder, lambda own: (change(own, name), own)[1])
    with pytest.raises(models.CheckpointError, match=message):
        models.load(folder)


def test_a_slice_of_a_stack_reads_only_its_own_experts():
    asked = []
    parts = {str(i): lambda i=i: asked.append(i) or np.full((2, 3), i) for i in range(8)}
    stack = Stack(parts, 4)
    asked.clear()
    assert stack[np.s_[2:3, :, :1]].ravel().tolist() == [4, 4, 5, 5]
    assert asked == [4, 5]


def test_loading_holds_only_a_few_tensors_beyond_the_model(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 12}
    config = models.load_config(folder := copy_of("qwen3_moe", tmp_path / "model", **sizes))
    shapes = named_variables(shapes_of(lambda rngs: models.Llama(config, rngs=rngs)))
    stored = unstack_experts({name: np.zeros(x.shape, "f2") for name, x in shapes.items()})
    edit_tensors(folder, lambda _: stored)
    tracemalloc.start()
    model = models.load(folder, dtype="float32")
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - kept < 2 * max(x.nbytes for x in jax.tree.leaves(model))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a_proj.weight", "b_proj.weight"], "b_proj.weight has no place"),
        (["a_proj.weight", "model.a_proj.weight"], "model.a_proj.weight has no place"),
        ([], "lacks tensor a_proj.weight"),
    ],
)
def test_names_are_checked_before_any_tensor_is_read(names, message):
    tensors = dict.fromkeys(names, lambda: pytest.fail("a tensor was read"))
    with pytest.raises(models.CheckpointError, match=message):
        filled(lambda rngs: Holder((2, 2), rngs), tensors, _without_prefix, saved={})


def _without_prefix(name):
    return name.removeprefix("model.")


def test_reading_runs_only_a_few_tensors_ahead():
    """On a CPU the test of memory cannot see this, since what is read becomes the weight."""
    taken = []
    items = (taken.append(number) or number for number in range(10))
    seen = [(result, len(taken)) for result in prefetched(str, items, 2)]
    assert seen == [(str(number), min(number + 3, 10)) for number in range(10)]
