import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxspec.ops.sparse.pooling import pool_runs


@pytest.mark.parametrize(("ratio", "runs", "width"), [(4, 2, 24), (128, 1, 40)])
def test_entries_pool_the_ring_and_the_fresh_tokens(implementation, ratio, runs, width):
    random, span, size = np.random.default_rng(0), runs * ratio, runs * ratio + 3
    text = random.normal(0, 3, (5 * ratio, 2, runs * width)).astype(jnp.bfloat16)
    bias = random.normal(size=(ratio, runs * width)).astype("f4")
    rows = text.astype("f4")
    rows[:, 1] += np.tile(bias, (5, 1))

    starts, count = np.array([0, ratio - 1, 3 * ratio + 2]), ratio + 1
    rings = np.full((3, size, *rows.shape[1:]), np.nan, "f4")  # what was never written is not read
    for ring, start in zip(rings, starts, strict=True):
        for position in range(start):
            ring[position % size] = rows[position]
    fresh = tuple(np.unstack(text[starts[:, None] + np.arange(count)], axis=2))
    pool = jax.vmap(lambda *own: pool_runs(*own[:2], bias, own[2], width, implementation))
    actual = pool(rings, fresh, starts).astype("f4")

    for entries, start in zip(actual, starts, strict=True):
        for entry, number in enumerate(range(start // ratio, (start + count) // ratio)):
            positions = ratio * (number + 1) - span + np.arange(span)
            halves = rows.reshape(-1, 2, runs, width)[positions, :, np.arange(span) // ratio]
            values, gates = np.unstack(halves[positions >= 0], axis=1)
            expected = np.sum(scipy.special.softmax(gates, axis=0) * values, axis=0)
            np.testing.assert_allclose(entries[entry], expected, rtol=2**-8, atol=1e-5)
