"""Dense and grouped products with FP8 and FP4 weights, against NumPy."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.core.quantized import Quantized
from jaxspec.ops.linear import project
from jaxspec.ops.sparse.grouped_matmul import grouped_matmul
from jaxspec.utils import devices
from tests.support import HAS_GPU, slow

FN, FNUZ, FP4, BF16 = jnp.float8_e4m3fn, jnp.float8_e4m3fnuz, jnp.float4_e2m1fn, jnp.bfloat16
E8M0 = jnp.float8_e8m0fnu


def random_weight(shape, codes_type, block, dtype=BF16):
    """A quantised weight, and its values."""
    random = np.random.default_rng(shape)
    codes = random.normal(0, 2, shape).clip(-6, 6).astype(codes_type)
    scales = 2.0 ** random.integers(-6, -2, (*shape[:-2], *-(np.negative(shape[-2:]) // block)))
    values = codes.astype("f4") * np.kron(scales, np.ones(block))[..., : shape[-2], : shape[-1]]
    codes, scales = codes.view("u1"), scales.astype("f4")
    if codes_type == FP4:
        codes = (codes[..., ::2] | codes[..., 1::2] << 4).view("u4")
        scales = scales.astype(E8M0).view("u1")
    arrays = jnp.asarray(codes), jnp.asarray(scales)
    return Quantized(*arrays, jnp.dtype(codes_type), block, jnp.dtype(dtype)), values


def rows(*shape, dtype=BF16):
    return np.random.default_rng(0).integers(-1, 2, shape).astype(dtype)


def assert_rounds(actual, expected):
    np.testing.assert_allclose(actual.astype("f4"), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize(
    ("codes_type", "block", "count", "chip"),
    [
        (FN, (128, 128), 3, "sm_90"),
        slow(FNUZ, (128, 128), 35, None),
        slow(FN, (5, 12), 2, None),
        slow(FP4, (1, 32), 2, None),
    ],
)
def test_dense(implementation, codes_type, block, count, chip):
    pairs = [random_weight((size, 608), codes_type, block) for size in (130, 7)]
    (weights, values), x = zip(*pairs, strict=True), rows(2, count, 608)
    run = jax.vmap(lambda x: project(x, weights, implementation=implementation))
    with devices.assume(chip) if chip and not HAS_GPU else contextlib.nullcontext():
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
    [(FP4, (1, 32), BF16), slow(FNUZ, (32, 64), BF16), slow(FN, (128, 128), jnp.float32)],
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
