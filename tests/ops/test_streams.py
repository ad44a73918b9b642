import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jaxspec.ops import streams


def test_the_gates_and_the_blocks_input(implementation):
    random, options = np.random.default_rng(0), streams.Options(1e-6, 1e-6, 20)
    x = random.normal(size=(2, 9, 4, 40)).astype(jnp.bfloat16)
    weights = streams.Weights(*(random.normal(size=s).astype("f4") for s in ((24, 160), 3, 24)))
    weights = weights._replace(matrix=weights.matrix / 16)
    gain = random.normal(size=40).astype(x.dtype)
    connect = jax.vmap(lambda x: streams.connect(x, weights, gain, options, implementation))
    merged, gains, mixture = jax.jit(connect)(x)

    x = x.astype("f8")
    unit = (x / np.sqrt(np.mean(x**2, (2, 3), keepdims=True))).reshape(2, 9, 160)
    logits = unit @ weights.matrix.T * weights.scales.repeat([4, 4, 16]) + weights.biases
    gates, balanced = scipy.special.expit(logits), np.exp(logits[..., 8:]).reshape(2, 9, 4, 4)
    for axis in (3, 2) * 20:
        balanced /= balanced.sum(axis, keepdims=True)
    expected = np.einsum("btn,btnh->bth", gates[..., :4], x)
    expected *= gain.astype("f8") / np.sqrt(np.mean(expected**2, 2, keepdims=True))
    # The merged stream is rounded, and so is its norm.
    np.testing.assert_allclose(merged.astype("f4"), expected, rtol=2 * 2**-8, atol=1e-4)
    np.testing.assert_allclose(gains, 2 * gates[..., 4:8], atol=1e-5)
    np.testing.assert_allclose(mixture, balanced, atol=1e-4)
