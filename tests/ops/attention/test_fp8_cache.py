"""Keys and values in FP8: what is stored, and attention over it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import fp8, paged_attention
from jaxspec.ops.attention.kv_cache import KVCache
from tests.ops.attention.test_paged import TREE, expected

FORMATS = pytest.mark.parametrize("stored", ["float8_e4m3fn", "float8_e4m3fnuz"])
TABLE = np.array([2, 0, 1], np.int32)


def rounded(x, stored):
    """By ml_dtypes' own cast."""
    peaks = np.abs(x.astype("f8")).max(axis=-1, keepdims=True)
    scales = 2 ** np.ceil(np.log2(peaks / fp8.resolve(dtype=stored).max))
    return (x.astype("f8") / scales).astype(jnp.dtype(stored)).astype("f8") * scales


def filled(stored, implementation, count=150, spoil=lambda keys, values: None):
    random = np.random.default_rng(0)
    q, keys, values = random.normal(size=(3, count, 2, 16)).astype(jnp.bfloat16)
    values *= (10.0 ** random.integers(-3, 1, (count, 2, 1))).astype(values.dtype)
    spoil(keys, values)
    cache = dataclasses.replace(KVCache.empty(192, 2, 16, q.dtype, stored), table=TABLE)
    turns = np.ones((count, 8), "f4"), np.zeros((count, 8), "f4")
    append = jax.jit(KVCache.append, static_argnums=6)
    return (
        append(cache, np.arange(count), q, keys, values, turns, implementation)[0],
        q,
        keys,
        values,
    )


@FORMATS
def test_each_token_and_head_is_rounded_on_its_own(implementation, stored):
    cache, _, *written = filled(stored, implementation, count=70)
    places = np.arange(70)
    for each in cache, cache.write(places, *cache.read(places)):  # a move rounds nothing again
        for found, given in zip(each.read(places), written, strict=True):
            np.testing.assert_array_equal(np.asarray(found, "f8"), rounded(given, stored))


def test_fnuz_codes_stop_at_224_as_everywhere_else(implementation):
    def spoil(keys, values):
        keys[:, :, 0] = 232

    cache, *_ = filled("float8_e4m3fnuz", implementation, count=2, spoil=spoil)
    np.testing.assert_array_equal(cache.keys.scales[TABLE[0], 0, :, :2], 2)


@pytest.mark.parametrize(("count", "options"), [(1, {}), (5, {"mask": TREE})], ids=["one", "tree"])
@FORMATS
def test_attention_is_that_of_the_rounded_values(implementation, stored, count, options):
    def spoil(keys, values):  # a rejected draft
        keys[140 + count], values[140 + count] = np.inf, np.nan

    cache, q, *_ = filled(stored, "xla", spoil=spoil)
    pools = [np.asarray(x).reshape(3, 64, 2, 16) for x in cache.read(np.arange(192))]
    assert np.isnan(pools[0][2, 12 + count].astype("f4")).all()
    wanted = expected(q[:count], *pools, np.arange(3), 140, **options)
    options = options | {"scale": 0.25, "implementation": implementation}
    out = paged_attention(q[:count], cache.keys, cache.values, TABLE, 140, **options)
    np.testing.assert_allclose(out.astype("f4"), wanted, atol=3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 5, 300])
def test_real_sizes_agree_with_xla(count):
    q, k, v = jax.random.normal(jax.random.key(0), (3, 3000, 8, 128), jnp.bfloat16)
    empty = KVCache.empty(3000, 2, 128, q.dtype, fp8.resolve().dtype)
    empty, turns = dataclasses.replace(empty, table=jnp.arange(47)), (jnp.ones((3000, 64)),) * 2

    def attend(name):
        cache, _ = empty.append(jnp.arange(3000), q, k[:, :2], v[:, :2], turns, name)
        arguments = q[:count], cache.keys, cache.values, cache.table, 2600
        return paged_attention(*arguments, scale=0.05, implementation=name).astype("f4")

    np.testing.assert_allclose(attend("triton"), attend("xla"), atol=3e-3)
