"""Dense and grouped products with FP8, FP4 and 4-bit integer weights, against NumPy."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.core import int4
from jaxspec.core.quantized import INT4, Quantized
from jaxspec.ops.linear import project
from jaxspec.ops.sparse.grouped_matmul import grouped_matmul
from jaxspec.pallas import linear
from jaxspec.utils import devices
from tests.support import HAS_GPU, slow

FN, FNUZ, FP4, BF16 = jnp.float8_e4m3fn, jnp.float8_e4m3fnuz, jnp.float4_e2m1fn, jnp.bfloat16
E8M0 = jnp.float8_e8m0fnu


def random_weight(shape, codes_type, block, dtype=BF16):
    """A quantised weight, and its values."""
    random = np.random.default_rng(shape)
    codes = random.normal(0, 2, shape).clip(-6, 6)
    scales = 2.0 ** random.integers(-6, -2, (*shape[:-2], *-(np.negative(shape[-2:]) // block)))

    def spread(blocks):
        return np.kron(blocks, np.ones(block))[..., : shape[-2], : shape[-1]]

    if codes_type == INT4:
        codes, zeros = (random.integers(16, size=size) for size in (shape, scales.shape))
        arrays = int4.pack(jnp.uint8(codes)), int4.join(jnp.float32(3 * scales), jnp.uint8(zeros))
        values = (codes - spread(zeros)) * spread(3 * scales)
        return Quantized(*arrays, INT4, block, jnp.dtype(dtype)), values
    codes = codes.astype(codes_type)
    values = codes.astype("f4") * spread(scales)
    codes, scales = codes.view("u1"), scales.astype("f4")
    if codes_type == FP4:
        codes = (codes[..., ::2] | codes[..., 1::2] << 4).view("u4")
        scales = scales.astype(E8M0).view("u1")
    arrays = jnp.asarray(codes), jnp.asarray(scales)
    return Quantized(*arrays, jnp.dtype(codes_type), block, jnp.dtype(dtype)), values


def rows(*shape, dtype=BF16):
    return np.random.default_rng(0).integers(-1, 2, shape).astype(dtype)


def on(chip):
    return devices.assume(chip) if chip and not HAS_GPU else contextlib.nullcontext()


def assert_rounds(actual, expected):
    np.testing.assert_allclose(actual.astype("f4"), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize(
    ("codes_type", "block", "count", "chip"),
    [
        (FN, (128, 128), 3, "sm_90"),
        slow(FNUZ, (128, 128), 35, None),
        slow(FN, (5, 12), 2, None),
        slow(FP4, (1, 32), 2, None),
        (INT4, (1, 64), 3, "sm_90"),
        slow(INT4, (1, 96), 20, "gfx942"),
        slow(FN, (1, 608), 3, "sm_90"),
        slow(FN, (128, 128), 150, "sm_80"),
    ],
)
def test_dense(implementation, codes_type, block, count, chip):
    pairs = [random_weight((size, 608), codes_type, block) for size in (130, 7)]
    (weights, values), x = zip(*pairs, strict=True), rows(2, count, 608)
    run = jax.vmap(lambda x: project(x, weights, implementation=implementation))
    with on(chip):
        for product, weight in zip(jax.jit(run)(x), values, strict=True):
            assert_rounds(product, x.astype("f4") @ weight.T)


@pytest.mark.slow
def test_a_quantised_gate_beside_a_plain_weight(implementation):
    (gate, values), up, x = random_weight((130, 520), FN, (128, 128)), rows(130, 520), rows(3, 520)
    (actual,) = project(x, [gate, up], gated=True, implementation=implementation)
    first, second = x.astype("f4") @ values.T, x.astype("f4") @ up.T.astype("f4")
    expected = first / (1 + np.exp(-first)) * second
    np.testing.assert_allclose(actual.astype("f4"), expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize(
    ("codes_type", "block", "dtype"),
    [
        (FP4, (1, 32), BF16),
        slow(FNUZ, (32, 64), BF16),
        slow(FN, (128, 128), jnp.float32),
        slow(INT4, (1, 32), jnp.float16),
        slow(INT4, (1, 160), jnp.float32),
    ],
)
def test_grouped_with_rows_that_belong_to_other_devices(implementation, codes_type, block, dtype):
    (weight, values), x = (
        random_weight((3, 70, 160), codes_type, block, dtype),
        rows(21, 160, dtype=dtype),
    )
    groups = np.resize([2, -3, 0, 3, 2, 2, 9], 21)
    expected = np.einsum("ni,noi->no", x.astype("f4"), values[groups.clip(0, 2)])
    expected[(groups < 0) | (groups > 2)] = 0
    assert_rounds(grouped_matmul(x, weight, groups, implementation), expected)


@pytest.mark.parametrize("shift", [-100, 4, 5, 115])
def test_fp4_scales_from_tiny_to_huge(implementation, shift):
    (weight, values), x = random_weight((2, 8, 160), FP4, (1, 32)), rows(2, 160)
    scales = (weight.scales.astype("i4") + shift).astype("u1").at[1, 3, 2].set(255)  # a NaN
    weight = dataclasses.replace(weight, scales=scales)
    actual = np.asarray(grouped_matmul(x, weight, np.arange(2), implementation), "f8")
    assert_rounds(actual[0] / 2.0**shift, values[0] @ x[0].astype("f4"))
    assert not np.isfinite(actual[1, 3])


def rows_to_round(count, width, codes_type):
    """Rows with different peaks, and their nearest values in FP8, which bfloat16 holds too."""
    random = np.random.default_rng(1)
    x = random.normal(0, 1, (count, width)).clip(-3, 3).astype(BF16).astype("f4")
    x[:, 5], scales = -3.5, 2 ** np.float32(random.integers(-3, 3, (count, 1)))
    step = 3.5 / (224 if codes_type == FNUZ else 448)
    return (x * scales).astype(BF16), (x / step).astype(codes_type).astype("f4") * step * scales


def assert_near(actual, expected):
    """Hopper's FP8 instructions keep 14 bits of a sum. Rows left unrounded are 25 times as far."""
    errors = np.abs(actual.astype("f4") - expected) - 2**-8 * np.abs(expected)
    np.testing.assert_array_less(errors.max(1), 1e-3 * np.abs(expected).max(1))


@pytest.mark.parametrize(
    ("codes_type", "block", "count", "chip"),
    [
        (FN, (1, 608), 6, "sm_90"),
        slow(FN, (128, 128), 70, "sm_90"),
        slow(FNUZ, (1, 608), 6, "sm_80"),
        slow(FN, (5, 12), 6, "sm_90"),
    ],
)
def test_activations_are_rounded_token_by_token(implementation, codes_type, block, count, chip):
    weight, values = random_weight((130, 608), codes_type, block)
    weight, (x, rounded) = (
        dataclasses.replace(weight, activations=True),
        rows_to_round(count, 608, codes_type),
    )
    x[1, 9] = np.inf
    run = jax.vmap(lambda x: project(x, [weight], implementation=implementation)[0])
    with on(chip):
        actual = np.asarray(jax.jit(run)(x.reshape(2, -1, 608))).reshape(count, -1)
    assert np.isnan(actual[1].astype("f4")).all()
    assert_near(np.delete(actual, 1, 0), np.delete(rounded, 1, 0) @ values.T)


@pytest.mark.slow
def test_experts_round_their_activations(implementation):
    weight, values = random_weight((3, 70, 160), FN, (1, 160))
    (x, rounded), groups = rows_to_round(9, 160, FN), np.arange(9) % 3
    weight = dataclasses.replace(weight, activations=True)
    with on("sm_90"):
        actual = grouped_matmul(x, weight, groups, implementation)
    assert_near(np.asarray(actual), np.einsum("ni,noi->no", rounded, values[groups]))


def test_only_the_weight_that_asks_gets_rounded_rows_and_they_have_no_gradient():
    (plain, values), (x, rounded) = (
        random_weight((130, 608), FN, (1, 608)),
        rows_to_round(3, 608, FN),
    )
    weights = plain, dataclasses.replace(plain, activations=True)
    for actual, taken in zip(project(x, weights), (x.astype("f4"), rounded), strict=True):
        assert_near(np.asarray(actual), taken @ values.T)

    def gradient(weight):
        return jax.grad(lambda x: project(x, [weight])[0][:, 0].sum())(x)

    assert_rounds(gradient(weights[0])[1], values[0])
    with pytest.raises(TypeError, match="rounding to FP8 has no gradient"):
        gradient(weights[1])


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
def test_prefill_goes_through_the_kernel_in_bands(implementation, monkeypatch):
    monkeypatch.setattr(linear, "_BAND", 200)  # so that the last band has a tile to spare
    (weight, values), (x, rounded) = (
        random_weight((130, 512), FN, (1, 512)),
        rows_to_round(610, 512, FN),
    )
    weight = dataclasses.replace(weight, activations=True)
    run = jax.jit(lambda x: project(x, [weight], implementation=implementation)[0])
    with on("sm_90"):
        assert "bf16[130,512]" not in str(jax.make_jaxpr(run)(x))
        assert_near(np.asarray(run(x)), rounded @ values.T)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
@pytest.mark.parametrize("count", [1, 150])
def test_a_gate_in_four_bits(implementation, count):
    pairs = [random_weight((130, 512), INT4, (1, side)) for side in (128, 64)]
    (weights, values), x = zip(*pairs, strict=True), rows(count, 512) / BF16(16)
    gate, up = (x.astype("f4") @ each.T for each in values)
    run = jax.jit(lambda x: project(x, weights, gated=True, implementation=implementation)[0])
    with on("sm_90"):
        assert_rounds(run(x), gate / (1 + np.exp(-gate)) * up)
