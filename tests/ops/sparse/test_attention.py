import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import fp8, sparse_attention
from jaxspec.core.rows import Rows
from jaxspec.ops.sparse.attention_pools import attend_to_pools
from jaxspec.pallas import configs
from jaxspec.utils import devices
from tests.support import slow

NAN = float("nan")


def expected_attention(q, pool, indices, scale, sink, value_dim):
    outputs = []
    for query, listed in zip(q.astype(np.float64), indices, strict=True):
        rows = pool.astype(np.float64)[[i for i in listed if 0 <= i < len(pool)]]
        weights = np.exp(scale * query @ rows.T)
        outputs.append(weights @ rows[:, :value_dim] / (weights.sum(1) + np.exp(sink))[:, None])
    return np.stack(outputs)


def random_case(dtype, heads, width, count):
    random = np.random.default_rng(0)
    q, pool = random.normal(size=(2, heads, width)), random.normal(size=(90, width))
    indices = random.integers(1, 100, (2, count)) * random.choice([1, 1, -1], (2, count))
    pool[0] = NAN  # never listed
    return q.astype(dtype), pool.astype(dtype), indices, random.normal(2, 1, heads).astype("f4")


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "value_dim", "split_size", "tolerance"),
    [
        (jnp.float32, 19, 40, 24, 27, 1e-5),
        (jnp.float16, 3, 64, 64, 999, 2e-3),
        (jnp.bfloat16, 64, 576, 512, None, 1e-2),
    ],
)
def test_the_formula(implementation, dtype, heads, width, value_dim, split_size, tolerance):
    q, pool, indices, sink = random_case(dtype, heads, width, 150)
    options = {"scale": width**-0.5, "sink": sink, "value_dim": value_dim}
    actual = sparse_attention(
        q, pool, indices, split_size=split_size, implementation=implementation, **options
    )
    assert actual.dtype == dtype
    expected = expected_attention(q, pool, indices, **options)
    np.testing.assert_allclose(actual.astype(jnp.float32), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("width", "value_dim", "group_size"), [(576, 512, 64), (48, 36, 24), (48, 48, None)]
)
def test_an_fp8_pool(implementation, fp8_dtype, width, value_dim, group_size):
    q, pool, indices, sink = random_case(jnp.bfloat16, 4, width, 40)
    pool = pool * np.geomspace(0.05, 1, width, dtype="f4")
    codes, scales = fp8.quantize(
        pool, fp8.resolve(dtype=fp8_dtype), group_size=group_size, power_of_two=True
    )
    options = {"scale": 0.1, "sink": sink, "value_dim": value_dim}
    scales = scales.at[0].set(NAN)
    actual = sparse_attention(
        q, codes, indices, pool_scales=scales, implementation=implementation, **options
    )
    expected = expected_attention(q, np.asarray(fp8.dequantize(codes, scales)), indices, **options)
    np.testing.assert_allclose(actual.astype(jnp.float32), expected, atol=1e-2)


@pytest.mark.parametrize("splits", [1, 8, 16, 32])
def test_the_sink_counts_once_and_empty_splits_not_at_all(implementation, splits):
    pool, indices = np.float32([[NAN], [4], [4], [4]]), np.full((2, 512), -1)
    indices[0, [0, 16, 511]] = 1, 2, 3
    options = {"scale": 1, "split_size": 512 // splits, "implementation": implementation}
    out = sparse_attention(
        np.zeros((2, 3, 1)), pool, indices, sink=np.float32([0, -np.inf, 500]), **options
    )
    np.testing.assert_allclose(out[..., 0], [[3, 4, 0], [0, 0, 0]], rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("split_size", [128, 999])
@pytest.mark.slow_repeats
def test_hoppers_tiles_and_prefetches(implementation, split_size):
    q, pool, indices, sink = random_case(jnp.bfloat16, 4, 128, 150)
    options = {"scale": 0.1, "sink": sink, "value_dim": 128}
    with devices.assume("sm_90"):
        actual = sparse_attention(
            q, pool, indices, split_size=split_size, implementation=implementation, **options
        )
    expected = expected_attention(q, pool, indices, **options)
    np.testing.assert_allclose(actual.astype(jnp.float32), expected, atol=1e-2)


@pytest.mark.parametrize(("group_size", "rotary"), [(64, 0), (128, 64)])
@pytest.mark.parametrize("split_size", [128, 999])
@pytest.mark.slow_repeats
def test_hoppers_reordered_fp8_channels(implementation, group_size, rotary, split_size):
    q, pool, indices, sink = random_case(jnp.bfloat16, 4, 512 + rotary, 150)
    spread = np.geomspace(0.05, 1, 512, dtype="f4")
    codes, scales = fp8.quantize(pool[:, :512] * spread, group_size=group_size, power_of_two=True)
    rows = Rows(codes, scales, jnp.asarray(pool[:, 512:]) if rotary else None)
    assert configs.attention("sm_90", q, 512, rows).deinterleaves
    options = {"scale": 0.1, "sink": sink, "value_dim": 512}
    with devices.assume("sm_90"):
        actual = attend_to_pools(
            q, [rows], [indices], split_size=split_size, implementation=implementation, **options
        )
    pool = np.hstack([fp8.dequantize(codes, scales), pool[:, 512:].astype("f4")])
    expected = expected_attention(q, pool, indices, **options)
    np.testing.assert_allclose(actual.astype(jnp.float32), expected, atol=1e-2)


def test_a_merge_in_blocks_of_channels_equals_no_split(implementation):
    q, pool, indices, sink = random_case(jnp.float32, 3, 300, 150)
    assert configs.merge_tile(10, 3, 300) == (16, 1, 256)
    options = {"scale": 0.05, "sink": sink, "return_probs": True, "implementation": implementation}
    with devices.assume("sm_80"):  # tiles of 16 keys
        split, whole = (
            sparse_attention(q, pool, indices, split_size=size, **options) for size in (16, 999)
        )
    chex.assert_trees_all_close(split, whole, atol=1e-5)


def test_splits_add_at_most_one_rounding_in_bfloat16(implementation):
    q, pool, indices, sink = random_case(jnp.bfloat16, 16, 64, 150)
    options = {"scale": 0.125, "sink": sink, "value_dim": 64}
    expected = expected_attention(q, pool, indices, **options)
    split = sparse_attention(
        q, pool, indices, split_size=64, implementation=implementation, **options
    )
    error, one_rounding = (
        np.linalg.norm(np.asarray(x, np.float64) - expected)
        for x in (split, expected.astype(jnp.bfloat16))
    )
    assert error < 3**0.5 * one_rounding  # of the weights, the splits' sums and the output


def test_a_splits_sums_do_not_overflow_float16(implementation):
    q, pool = np.zeros((1, 1, 1), np.float16), np.float16([[60_000]])
    options = {"scale": 1, "split_size": 64, "implementation": implementation}
    assert sparse_attention(q, pool, np.zeros((1, 128), int), **options) == 60_000


def test_large_scores_do_not_overflow(implementation):
    q, pool = np.float32([[[1], [-1]]]), np.float32([[1000], [2000]])
    out = sparse_attention(q, pool, [[0, 1]], scale=1, implementation=implementation)
    np.testing.assert_allclose(out.ravel(), [2000, 1000], rtol=1e-6)


def test_a_token_is_unchanged_by_its_batch(implementation):
    q, pool, indices, _ = random_case(jnp.float32, 4, 16, 40)
    run = functools.partial(
        sparse_attention, scale=0.3, split_size=16, implementation=implementation
    )
    batched = jax.vmap(run, (0, None, 0))(q[:, None], pool, indices[:, None])
    np.testing.assert_allclose(batched[:, 0], run(q, pool, indices), rtol=1e-5, atol=1e-6)


@pytest.mark.gpu
def test_a_fixed_split_gives_the_same_bits_on_every_run_and_for_any_count():
    q, pool, indices, _ = random_case(jnp.bfloat16, 64, 512, 640)
    run = functools.partial(sparse_attention, scale=0.04, split_size=128, implementation="triton")
    many = [run(q.repeat(100, 0), pool, indices.repeat(100, 0))[::100] for _ in range(20)]
    chex.assert_trees_all_equal(run(q, pool, indices), *many)


def test_the_gradient_is_the_definitions(implementation):
    def output(sink):
        pool = jnp.array([[NAN], [2.0]])
        options = {"scale": 1, "sink": sink, "implementation": implementation}
        return sparse_attention(jnp.zeros((1, 1, 1)), pool, [[1, -1]], **options).sum()

    assert jax.grad(output)(jnp.zeros(1)).tolist() == [-0.5]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pool": np.ones((2, 4), jnp.float8_e4m3fn)}, "pool_scales must be given for an FP8 pool"),
        ({"pool_scales": np.ones(2)}, "for no other; got some for float32"),
        ({"pool": np.ones((2, 4), jnp.float8_e4m3fn), "pool_scales": np.ones((2, 3))}, "3 groups"),
        ({"pool": np.ones((2, 4), jnp.bfloat16)}, "pool must be float32 or .*; got bfloat16"),
        ({"pool": np.ones((2, 5))}, r"pool must have shape \[R, 4\]"),
        ({"value_dim": 5}, "value_dim must be at most 4; got 5"),
        ({"sink": np.zeros(2)}, r"sink must have shape \[1\]"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"q": np.ones((1, 1, 4)), "pool": np.ones((2, 4)), "indices": [[0]], "scale": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_attention(**arguments | changes)


@pytest.mark.parametrize(
    ("rotary", "value_dim", "split_size"), [(16, 64, 16), slow(16, 48, None), slow(32, 64, 32)]
)
def test_two_pools_whose_rotary_channels_are_not_quantised(
    implementation, rotary, value_dim, split_size
):
    random = np.random.default_rng(0)
    values = random.normal(size=(50, 64)).astype(jnp.bfloat16).astype("f4")
    codes, scales = fp8.quantize(values[:, :-rotary], group_size=16)
    values[:, :-rotary] = fp8.dequantize(codes, scales)
    rows = Rows(codes, scales, values[:, -rotary:].astype(jnp.bfloat16))
    pools = [jax.tree.map(lambda x, part=part: x[part], rows) for part in np.s_[:20, 20:]]
    lists = [random.integers(-1, 22, (3, 9)), random.integers(-1, 32, (3, 30))]
    q, sink = random.normal(size=(3, 2, 64)).astype("f4"), np.float32([0, 1])

    options = {"value_dim": value_dim, "split_size": split_size, "implementation": implementation}
    actual = attend_to_pools(q, pools, lists, scale=0.2, sink=sink, **options)
    for token, (first, second) in enumerate(zip(*lists, strict=True)):
        listed = values[[i for i in first if 0 <= i < 20] + [i + 20 for i in second if 0 <= i < 30]]
        weights = np.exp(0.2 * q[token] @ listed.T)
        expected = weights @ listed[:, :value_dim] / (weights.sum(1) + np.exp(sink))[:, None]
        np.testing.assert_allclose(actual[token], expected, atol=1e-5)
