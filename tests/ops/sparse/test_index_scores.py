import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec import IndexCache, index_scores
from jaxspec.pallas.configs import LARGE_SCORING, score_plan
from jaxspec.utils import devices
from tests.support import HAS_GPU


def random_case(seed, dtype, queries=5, heads=3, width=24, page_size=48, table_size=7):
    """Small integers, so that every sum is exact. What no query may see is NaN."""
    random = np.random.default_rng(seed)
    q = random.integers(-4, 5, (queries, heads, width))
    weights = random.integers(-3, 4, (queries, heads))
    table = random.permutation(table_size + 2)[:table_size]
    lengths = random.integers(-5, table_size * page_size + 20, queries)
    keys = random.integers(-4, 5, (table_size * page_size, width)).astype(float)
    scales = 2.0 ** random.integers(-3, 3, len(keys))
    expected = scales * np.einsum("th,thk->tk", weights, np.maximum(q @ keys.T, 0))
    expected[np.arange(len(keys)) >= lengths[:, None]] = -np.inf
    keys[max(lengths.max(), 0) :] = scales[max(lengths.max(), 0) :] = np.nan
    codes = np.full((table_size + 2, page_size, width), np.nan)
    page_scales = codes[..., 0].copy()
    codes[table], page_scales[table] = (
        keys.reshape(-1, page_size, width),
        scales.reshape(-1, page_size),
    )
    cache = IndexCache(codes.astype(dtype), page_scales.astype(np.float32))
    return (q.astype(dtype), weights.astype(np.float32), cache, table, lengths), expected


@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
def test_odd_sizes_in_both_formats(implementation, fp8_dtype, seed):
    arguments, expected = random_case(seed, fp8_dtype, queries=9)
    np.testing.assert_array_equal(index_scores(*arguments, implementation=implementation), expected)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.bfloat16, jnp.float32])
def test_deepseeks_sizes_on_native_instructions(implementation, dtype):
    arguments, expected = random_case(1, dtype, heads=64, width=128, page_size=64)
    with contextlib.nullcontext() if HAS_GPU else devices.assume("sm_90"):
        actual = index_scores(*arguments, implementation=implementation)
    np.testing.assert_array_equal(actual, expected)


def test_a_large_call_multiplies_each_tile_by_two_groups_of_queries(implementation, monkeypatch):
    plans = []

    def as_if_large(batch, *sizes):
        plans.append(score_plan(batch * LARGE_SCORING, *sizes))
        return plans[-1]

    monkeypatch.setattr("jaxspec.pallas.configs.score_plan", as_if_large)
    arguments, expected = random_case(3, jnp.float8_e4m3fn, 7, 64, 128, 64, table_size=3)
    with devices.assume("sm_90"):
        actual = index_scores(*arguments, implementation=implementation)
    np.testing.assert_array_equal(actual, expected)
    assert {plan.products for plan in plans} == (set() if implementation == "xla" else {2})


def test_every_byte_has_its_value(implementation, fp8_dtype):
    codes = np.arange(256, dtype=np.uint8).view(fp8_dtype)
    cache = IndexCache(codes.reshape(1, 256, 1), np.ones((1, 256), np.float32))
    q = np.array([[[1], [-1]]], fp8_dtype)
    scores = index_scores(q, [[1.0, -1.0]], cache, [0], [256], implementation=implementation)
    np.testing.assert_array_equal(scores[0], codes.astype(np.float32))


@pytest.mark.parametrize(
    ("table", "length", "expected"),
    [
        ([0, 0], 1, [3, -np.inf]),
        ([0, 0], 0, [-np.inf] * 2),
        ([-1, 0], 9, [-np.inf, 3]),
        ([0, 1], 2, [3, -np.inf]),
    ],
)
def test_one_key_no_keys_and_missing_pages(implementation, fp8_dtype, table, length, expected):
    cache = IndexCache(np.full((1, 1, 1), 2, fp8_dtype), np.float32([[0.5]]))
    q = np.ones((1, 1, 1), fp8_dtype)
    scores = index_scores(q, [[3.0]], cache, table, [length], implementation=implementation)
    assert scores.tolist() == [expected]


def test_a_batch_shares_one_cache(implementation):
    (q, weights, cache, table, lengths), expected = random_case(2, jnp.float8_e4m3fn)
    run = jax.vmap(
        functools.partial(index_scores, implementation=implementation), (0, 0, None, None, 0)
    )
    np.testing.assert_array_equal(
        run(q[:, None], weights[:, None], cache, table, lengths[:, None])[:, 0], expected
    )


def test_gradients_are_the_definitions_and_ignore_unused_memory(implementation):
    cache = IndexCache(jnp.array([[[2.0], [-1.0], [jnp.nan]]]), jnp.array([[0.5, 1, jnp.nan]]))

    def loss(q, weights, cache):
        return index_scores(q, weights, cache, [0], [2], implementation=implementation)[0, :2].sum()

    q, weights, keys = jax.grad(loss, (0, 1, 2))(
        jnp.full((1, 1, 1), 5.0), jnp.array([[3.0]]), cache
    )
    assert (q.item(), weights.item(), keys.codes.ravel().tolist()) == (3, 5, [7.5, 0, 0])


def test_two_formats_are_an_error():
    cache = IndexCache.empty(1, 1, 1, dtype=jnp.float8_e4m3fnuz)
    with pytest.raises(TypeError, match="cache's dtype, float8_e4m3fnuz; got float8_e4m3fn"):
        index_scores(np.ones((1, 1, 1), jnp.float8_e4m3fn), [[1.0]], cache, [0], [1])


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [32, 64])
def test_a_query_gets_the_same_bits_in_a_call_of_any_size(heads):
    keys = jax.random.split(jax.random.key(0), 4)
    q = jax.random.normal(keys[0], (1024, heads, 128)).astype(jnp.float8_e4m3fn)
    codes = jax.random.normal(keys[1], (512, 64, 128)).astype(q.dtype)
    cache = IndexCache(codes, jax.random.uniform(keys[2], (512, 64)))
    weights, lengths = jax.random.normal(keys[3], q.shape[:2]), 32_000 - 29 * jnp.arange(1024)

    def score(count):
        queries = q[:count], weights[:count], cache, jnp.arange(512), lengths[:count]
        return index_scores(*queries, implementation="triton")

    whole = score(1024)
    for count in 1, 2, 5:
        np.testing.assert_array_equal(score(count), whole[:count])


@pytest.mark.gpu
def test_pages_and_outputs_past_two_gibibytes():
    (q, weights, *_), _ = random_case(0, jnp.float8_e4m3fn, 1, 64, 128, 64)
    cache = IndexCache.empty(540_000, dtype=q.dtype)
    ends = jnp.array([0, 539_999])
    cache = IndexCache(cache.codes.at[ends].set(q[0]), cache.scales.at[ends].set(1))
    table, lengths = jnp.tile(ends, 2**13), jnp.full(513, 2**20)
    rows = jnp.repeat(q, 513, axis=0), jnp.repeat(weights, 513, axis=0)
    scores = index_scores(*rows, cache, table, lengths, implementation="triton")
    expected = weights[0] @ np.maximum(q[0].astype(np.float32) @ q[0].astype(np.float32).T, 0)
    np.testing.assert_array_equal(scores[jnp.array([0, 512])], np.tile(expected, (2, 2**14)))
