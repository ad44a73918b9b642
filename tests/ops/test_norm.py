import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.ops.norm import rms_norm, rotated_norm


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_it_equals_the_definition_where_squares_overflow_the_type(implementation, dtype):
    random = np.random.default_rng(0)
    x, gain = (
        random.normal(0, [[900], [1e-3], [0]], (3, 96)).astype(dtype),
        random.normal(size=96).astype(dtype),
    )
    wide = x.astype("f8")
    expected = wide / np.sqrt(np.mean(wide**2, axis=1, keepdims=True) + 1e-5) * gain.astype("f8")
    actual = rms_norm(x, gain, 1e-5, implementation)
    np.testing.assert_allclose(
        actual.astype("f4"), expected, rtol=jnp.finfo(dtype).eps.item(), atol=1e-6
    )


@pytest.mark.parametrize("has_gain", [True, False])
def test_only_the_last_pairs_of_each_head_are_rotated(implementation, has_gain):
    random = np.random.default_rng(0)
    x, gain = (random.normal(size=shape).astype(jnp.bfloat16) for shape in ((3, 5, 20), 20))
    turns = np.exp(1j * random.normal(size=(3, 3))).astype("c8")
    actual = rotated_norm(
        x, gain if has_gain else None, 1e-5, (turns.real, turns.imag), implementation
    )

    wide = x.astype("f8")
    wide /= np.sqrt(np.mean(wide**2, axis=2, keepdims=True) + 1e-5)
    pairs = (wide * (gain.astype("f8") if has_gain else 1)).view("c16")
    pairs[..., -3:] *= turns[:, None]
    np.testing.assert_allclose(np.asarray(actual, "f8").view("c16"), pairs, rtol=2**-7)
