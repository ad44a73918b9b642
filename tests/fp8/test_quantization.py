import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxspec import fp8

FN, FNUZ = fp8.resolve("gfx950"), fp8.resolve("gfx942")
EVERY_BYTE = np.arange(256, dtype=np.uint8)

both_formats = pytest.mark.parametrize("fmt", [FN, FNUZ], ids=["fn", "fnuz"])


def as_bytes(codes):
    return np.asarray(codes).view(np.uint8)


@both_formats
def test_every_code_and_every_boundary_rounds_as_numpy_does(implementation, fmt):
    values = np.unique(EVERY_BYTE.view(fmt.dtype).astype(np.float32))
    values = values[np.abs(values) <= fmt.max]
    halves = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, halves, np.nextafter(halves, 0), np.nextafter(halves, 2 * halves)])
    codes, scale = fp8.quantize(x, fmt, implementation=implementation)
    assert (codes.dtype, scale) == (fmt.dtype, 1)
    np.testing.assert_array_equal(as_bytes(codes), as_bytes(x.astype(fmt.dtype)))


@both_formats
@pytest.mark.parametrize("power_of_two", [False, True])
@given(seed=st.integers(0, 2**32))
def test_groups_follow_the_formula(implementation, fmt, power_of_two, seed):
    random = np.random.default_rng(seed)
    groups = random.normal(size=(3, 7, 2, 48)) * 10 ** random.uniform(-6, 30, (3, 7, 2, 1))
    groups = groups.astype(jnp.bfloat16)
    scales = np.maximum(np.abs(groups.astype(np.float32)).max(-1), 1e-4) / np.float32(fmt.max)
    if power_of_two:
        scales = np.float32(2 ** np.ceil(np.log2(scales.astype(np.float64))))
    codes = (groups / scales[..., None]).astype(fmt.dtype).reshape(3, 7, 96)
    options = {"group_size": 48, "power_of_two": power_of_two, "implementation": implementation}
    actual = jax.vmap(functools.partial(fp8.quantize, fmt=fmt, **options))(groups.reshape(3, 7, 96))
    np.testing.assert_array_equal(actual[1], scales)
    np.testing.assert_array_equal(as_bytes(actual[0]), as_bytes(codes))


@pytest.mark.parametrize(
    ("peak", "scale", "code"),
    [(1, 2**-8, 256), (0, 2**-22, 0), (448 * 2**-13, 2**-13, 448), (448.00003, 2, 224)],
)
def test_powers_of_two_are_exact(implementation, peak, scale, code):
    x = np.full(128, peak, np.float32)
    codes, scales = fp8.quantize(x, FN, power_of_two=True, implementation=implementation)
    assert (scales, set(codes.tolist())) == (scale, {code})


@both_formats
def test_values_that_are_not_finite_spare_their_neighbours(implementation, fmt):
    x = np.float32([[np.inf, -np.inf, np.nan, 7, -3.5], [0] * 5])
    codes, scales = fp8.quantize(x, fmt, implementation=implementation)
    np.testing.assert_array_equal(
        fp8.dequantize(codes, scales), [[7, -7, np.nan, 7, -3.5], [0] * 5]
    )
    assert scales[1] == np.float32(1e-4) / np.float32(fmt.max)


def test_no_rows(implementation):
    codes, scales = fp8.quantize(np.zeros((0, 8)), group_size=4, implementation=implementation)
    assert (codes.shape, scales.shape) == ((0, 8), (0, 2))


def test_a_byte_is_read_by_its_own_dtype():
    byte = np.uint8([0x38])
    assert [fp8.dequantize(byte.view(fmt.dtype), 1.0)[0] for fmt in (FN, FNUZ)] == [1.0, 0.5]


@pytest.mark.parametrize(("source", "target"), [(FN, FNUZ), (FNUZ, FN), (FN, FN)])
def test_converting_keeps_the_value_of_every_byte(source, target):
    codes, scales = EVERY_BYTE.view(source.dtype)[:, None], np.full(256, 0.3, np.float32)
    converted = fp8.convert(codes, scales, target.dtype)
    assert converted[0].dtype == target.dtype
    np.testing.assert_array_equal(fp8.dequantize(*converted), codes.astype(np.float32) * scales[0])
    ordinary = (EVERY_BYTE != 0x80) & (EVERY_BYTE & 0x7F != 0x7F)
    np.testing.assert_array_equal(as_bytes(converted[0])[ordinary, 0], EVERY_BYTE[ordinary])


def test_a_group_with_240_loses_only_its_smallest_bit():
    codes = np.float32([240, 3 * 2**-10, 224, 3 * 2**-10]).astype(FNUZ.dtype)
    values = fp8.dequantize(*fp8.convert(codes, np.ones(2), FN.dtype))
    assert values.tolist() == [240, 4 * 2**-10, 224, 3 * 2**-10]


CODES = np.zeros((2, 6), FN.dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp8.quantize(np.arange(4)), "the dtype of x must be one of"),
        (lambda: fp8.quantize(1.0), "x must have a last axis"),
        (lambda: fp8.quantize(np.ones(6), group_size=4), "group_size must divide 6"),
        (lambda: fp8.quantize(np.ones(6), FN.dtype), "fmt must come from fp8.resolve"),
        (lambda: fp8.quantize(np.ones(6), FNUZ._replace(max=448)), "fmt.max must be from 1 to 240"),
        (lambda: jax.grad(lambda x: fp8.quantize(x)[1])(np.ones(6)), "quantize has no gradient"),
        (lambda: fp8.dequantize(as_bytes(CODES), np.ones(2)), "the dtype of codes must be"),
        (lambda: fp8.dequantize(CODES, np.ones(2, np.uint8)), "the dtype of scales must be"),
        (lambda: fp8.dequantize(CODES, np.ones(6)), r"codes \[2, 6\], .*; got \[6\]"),
        (lambda: fp8.convert(CODES, np.ones((2, 4)), FNUZ.dtype), r"got \[2, 4\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
