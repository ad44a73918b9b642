"""The backward pass and the probabilities, against autodiff of dense attention."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec import fp8, sparse_attention
from tests.support import slow

ROWS, VALUE_DIM = 30, 24


def dense(q, keys, values, sink, scale, indices):
    """Attends to the whole pool, with each row weighted by how often it is listed."""
    if values is None:
        keys, values = keys[:, None], keys[:, None, :VALUE_DIM]
    keys, values = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (keys, values))
    listed = (indices[..., None] == jnp.arange(ROWS)).astype(jnp.float32)
    weights = jnp.exp(scale * jnp.einsum("thd,rhd->thr", q, keys, precision="highest"))
    probs = weights / ((weights * listed.sum(1)[:, None]).sum(2) + jnp.exp(sink))[..., None]
    out = jnp.einsum("thr,rhd->thd", probs * listed.sum(1)[:, None], values, precision="highest")
    masses = (probs.sum(1)[:, None] * listed).sum(2)
    return out, masses / jnp.maximum(masses.sum(1, keepdims=True), 1e-30)


def sparse(q, keys, values, sink, scale, indices, **options):
    options |= {"value_dim": VALUE_DIM} if values is None else {"values": values}
    return sparse_attention(q, keys, indices, scale=scale, sink=sink, return_probs=True, **options)


def random_case(dtype, kv_heads, tokens=3, heads=6, width=40, count=20, seed=0):
    """Lists repeat rows and miss some, and the last token's is empty."""
    random = np.random.default_rng(seed)

    def normal(*shape):
        return jnp.asarray(random.normal(size=shape), dtype)

    keys = normal(ROWS, kv_heads, width) if kv_heads else normal(ROWS, width)
    values = normal(ROWS, kv_heads, VALUE_DIM) if kv_heads else None
    indices = random.integers(-4, ROWS + 4, (tokens, count))
    indices[-1] = -1
    sink = normal(heads).astype("f4")
    return normal(tokens, heads, width), keys, values, sink, jnp.float32(0.2), jnp.asarray(indices)


def gradients(attend, *case):
    def loss(*arguments):
        out, probs = attend(*arguments, case[-1])
        return jnp.sum(out * jnp.cos(jnp.arange(out.size)).reshape(out.shape)), (out, probs)

    return jax.grad(loss, range(5), has_aux=True)(*case[:5])


def assert_matches_dense(actual, case, tolerance, transform=lambda function: function):
    wide = jax.tree.map(lambda x: x.astype("f4") if x.dtype == jnp.bfloat16 else x, case)
    expected = jax.jit(transform(functools.partial(gradients, dense)))(*wide)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        bound = tolerance * max(np.abs(theirs).max(), 1)
        np.testing.assert_allclose(ours.astype("f4"), theirs, atol=bound, equal_nan=False)


@pytest.mark.parametrize(
    ("dtype", "kv_heads", "sizes"),
    [
        (jnp.float32, 0, {}),
        slow(jnp.bfloat16, 2, {}),
        slow(jnp.bfloat16, 0, {"tokens": 2, "heads": 70, "width": 136, "count": 140}),
        slow(jnp.float32, 3, {"width": 16}),
    ],
)
def test_every_implementation_gives_the_dense_gradients(implementation, dtype, kv_heads, sizes):
    case = random_case(dtype, kv_heads, **sizes)
    attend = functools.partial(sparse, implementation=implementation)
    actual = jax.jit(functools.partial(gradients, attend))(*case)
    chex.assert_trees_all_equal_dtypes(actual[0], case[:5])
    assert_matches_dense(actual, case, 2e-5 if dtype == jnp.float32 else 2e-2)


@pytest.mark.parametrize("deterministic", [False, slow(True)])
def test_in_chunks_under_vmap_and_checkpoint(implementation, deterministic, monkeypatch):
    monkeypatch.setattr("jaxspec.ops.sparse.attention_backward.chunk_size", lambda _: 2)
    monkeypatch.setattr("jaxspec.ops.sparse.attention_pools.chunk_size", lambda _: 2)
    first, second = (random_case(jnp.float32, 0, tokens=5, seed=seed) for seed in range(2))
    case = jnp.stack([first[0], second[0]]), *first[1:5], jnp.stack([first[5], second[5]])
    batched = functools.partial(jax.vmap, in_axes=(0, None, None, None, None, 0))
    options = {"implementation": implementation, "deterministic": deterministic}
    attend = jax.checkpoint(functools.partial(sparse, **options))
    actual = jax.jit(batched(functools.partial(gradients, attend)))(*case)
    assert_matches_dense(actual, case, 2e-5, batched)


@pytest.mark.slow
def test_a_pool_that_a_batch_shares_gets_the_sum(implementation):
    q, pool, _, sink, scale, indices = random_case(jnp.float32, 0, tokens=4)

    def gradient(attend):
        def loss(pool):
            case = q.reshape(2, 2, 6, 40), pool, None, sink, scale, indices.reshape(2, 2, 20)
            return jnp.sum(jax.vmap(attend, (0, None, None, None, None, 0))(*case)[0] ** 2)

        return jax.jit(jax.grad(loss))(pool)

    ours = gradient(functools.partial(sparse, implementation=implementation))
    np.testing.assert_allclose(ours, gradient(dense), atol=1e-4)


_jitted = jax.jit(functools.partial(gradients, sparse))


@settings(max_examples=5)
@given(seed=st.integers(0, 99))
def test_a_row_that_nobody_lists_gets_zero_even_if_it_is_nan(seed):
    q, keys, *rest, indices = random_case(jnp.float32, 0, seed=seed)
    unlisted = ~np.isin(np.arange(ROWS), indices)[:, None]
    actual = _jitted(q, jnp.where(unlisted, np.nan, keys), *rest, indices)
    # On a GPU the atomic sums come in any order, so two runs differ in the last bit.
    chex.assert_trees_all_close(actual, _jitted(q, keys, *rest, indices), rtol=0, atol=1e-6)
    chex.assert_tree_all_finite(actual)
    assert not np.where(unlisted, actual[0][1], 0).any()


def test_probabilities_survive_a_sink_that_takes_everything():
    q, pool = np.ones((2, 1, 1), "f4"), np.log(np.float32([[1], [3]]))
    options = {"scale": 1, "sink": np.float32([500]), "return_probs": True}
    _, probs = sparse_attention(q, pool, [[0, 1], [-1, -1]], **options)
    np.testing.assert_allclose(probs, [[0.25, 0.75], [0, 0]], atol=1e-4)


def test_queries_and_scales_have_gradients_through_an_fp8_pool():
    q, pool, _, sink, scale, indices = random_case(jnp.float32, 0)
    codes, scales = fp8.quantize(pool, group_size=8)
    indices, with_nan = jnp.where(indices == 0, -1, indices), codes.at[0].set(np.nan)

    def ours(q, scales):
        return sparse(q, with_nan, None, sink, scale, indices, pool_scales=scales)[0].sum()

    def theirs(q, scales):
        return dense(q, fp8.dequantize(codes, scales), None, sink, scale, indices)[0].sum()

    both = (jax.jit(jax.grad(loss, (0, 1)))(q, scales) for loss in (ours, theirs))
    chex.assert_trees_all_close(*both, rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_the_deterministic_gradient_has_the_same_bits_on_every_run():
    case = random_case(jnp.float32, 0, tokens=512, count=256)
    run = jax.jit(functools.partial(gradients, functools.partial(sparse, deterministic=True)))
    chex.assert_trees_all_equal(*(run(*case) for _ in range(10)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"values": np.ones((2, 3, 4))}, r"values must have shape \[2, 2, V\]"),
        ({"q": np.ones((1, 3, 4))}, "a multiple of 2 heads; got 3"),
        ({"pool": np.ones((2, 4))}, r"pool must have shape \[R, kv_heads, 4\]"),
        ({"value_dim": 4}, "values cannot be given with pool_scales or value_dim"),
    ],
)
def test_bad_keys_and_values_are_named(changes, message):
    arguments = {"q": np.ones((1, 2, 4)), "pool": np.ones((2, 2, 4)), "values": np.ones((2, 2, 4))}
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_attention(**arguments | changes, indices=[[0]], scale=1)
