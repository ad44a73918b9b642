import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec import Tree, paged_attention
from jaxspec.core.sharing import CASCADE_AXES, Runs
from jaxspec.engine.cascades import cascade_for
from jaxspec.engine.packing import pad_rows

TREE = np.asarray(Tree.from_parents([-1, 0, 0, 1, 3]).mask)


def inputs(count=5, heads=(4, 2), width=16, page=16, pages=12, dtype="f4", seed=0):
    random = np.random.default_rng(seed)
    q = random.normal(size=(count, heads[0], width)).astype(dtype)
    keys, values = random.normal(size=(2, pages + 1, page, heads[1], width)).astype(dtype)
    return q, keys, values, random.permutation(pages + 1)[:pages].astype(np.int32)


def seen_by(token, start, mask=None, window=None, length=None):
    seen = [*range(start + token + 1)]
    if mask is not None:
        seen = [*range(start), *(start + np.flatnonzero(mask[token]))]
    window = window[token] if np.ndim(window) else window
    return [p for p in seen[-(window or 0) :] if length is None or p < length]


def expected(q, keys, values, table, start, **options):
    """A token and a head at a time, in float64."""
    out, page = np.zeros(q.shape), keys.shape[1]
    for token, head in np.ndindex(q.shape[:2]):
        seen = [p for p in seen_by(token, start, **options) if p // page < len(table)]
        if seen := np.array([p for p in seen if 0 <= table[p // page] < len(keys)], int).tolist():
            where = table[np.array(seen) // page], np.mod(seen, page)
            k, v = (
                x[where][:, head * x.shape[2] // q.shape[1]].astype("f8") for x in (keys, values)
            )
            weights = np.exp((scores := 0.25 * k @ q[token, head].astype("f8")) - scores.max())
            out[token, head] = weights @ v / weights.sum()
    return out


def check(implementation, arrays, start, atol=1e-5, **options):
    out = paged_attention(*arrays, start, scale=0.25, implementation=implementation, **options)
    assert out.dtype == arrays[0].dtype
    np.testing.assert_allclose(out.astype("f4"), expected(*arrays, start, **options), atol=atol)


@pytest.mark.parametrize(
    "options",
    [{}, {"mask": TREE}, {"window": 70}, {"mask": TREE, "window": 3}],
    ids=["causal", "tree", "window", "tree in a window"],
)
@settings(max_examples=6)
@given(start=st.integers(0, 195), valid=st.integers(0, 5))
def test_a_speculative_step_equals_the_definition(implementation, options, start, valid):
    check(implementation, inputs(), start, length=start + valid, **options)


@pytest.mark.parametrize(
    ("sizes", "start", "options"),
    [
        ({"count": 1, "page": 64, "pages": 9, "heads": (3, 1)}, 530, {}),
        ({"count": 1, "page": 64, "pages": 9, "heads": (3, 1)}, 530, {"window": 100}),
        ({"count": 2, "page": 64, "pages": 9, "heads": (1, 1)}, 64, {"mask": TREE[3:]}),
        ({"count": 70, "page": 7, "pages": 30, "heads": (3, 1), "width": 24}, 100, {}),
        ({"count": 150, "page": 128, "pages": 2, "heads": (1, 1)}, 0, {"window": 9}),
        ({}, 150, {"mask": TREE, "window": np.array([1, 140, 2, 70, 3])}),
    ],
    ids=[
        "split",
        "split window",
        "later nodes",
        "odd prefill",
        "prefill in a window",
        "own windows",
    ],
)
def test_other_shapes(implementation, sizes, start, options):
    check(implementation, inputs(**sizes), start, **options)


@pytest.mark.parametrize(("dtype", "atol"), [(jnp.bfloat16, 2e-2), (jnp.float16, 2e-3)])
def test_narrow_types(implementation, dtype, atol):
    check(implementation, inputs(dtype=dtype, width=80), 150, atol)


@pytest.mark.parametrize("options", [{}, {"mask": TREE}, {"window": 70}])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_a_token_does_not_see_never_reaches_it(implementation, options, bad):
    q, keys, values, table = arrays = inputs()
    clean, spoilt = expected(*arrays, 100, **options), [31, 102] if "window" in options else [102]
    for position in [*spoilt, *range(105, 192), *range(31 * ("window" in options))]:
        values[table[position // 16], position % 16, :, 3] = bad
        if position > 104:
            keys[table[position // 16], position % 16] = bad
    options = options | {"scale": 0.25, "implementation": implementation}
    out = np.asarray(paged_attention(q, keys, values, table, 100, length=105, **options))
    for token in range(5):
        if {*spoilt} & {*seen_by(token, 100, options.get("mask"), options.get("window"))}:
            assert not np.isfinite(out[token]).all()
        else:
            np.testing.assert_allclose(out[token], clean[token], atol=1e-5)


def test_missing_pages_are_skipped_and_no_keys_give_zeros(implementation):
    *arrays, table = inputs()
    table[[0, 6]] = -1, 99
    for start in 3, 95, -2:
        check(implementation, (*arrays, table), start, length=start + 5)


@pytest.mark.parametrize("shared", [True, False])
def test_nested_vmap_gives_what_a_loop_gives(implementation, shared):
    cases = [inputs(count=2, heads=(2, 1), seed=seed) for seed in range(4)]
    q, keys, values, tables = (
        np.stack(x).reshape(2, 2, *x[0].shape) for x in zip(*cases, strict=True)
    )
    starts, pool = np.array([[0, 170], [64, 33]]), None if shared else 0
    pools = cases[0][1:3] if shared else (keys, values)
    run = functools.partial(paged_attention, scale=0.25, implementation=implementation)
    axes = 0, pool, pool, 0, 0
    out = jax.vmap(jax.vmap(run, axes), axes)(q, *pools, tables, starts)
    for index in np.ndindex(2, 2):
        own = pools if shared else (keys[index], values[index])
        wanted = expected(q[index], *own, tables[index], starts[index])
        np.testing.assert_allclose(out[index], wanted, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"window": 40}])
def test_packed_prompts_give_what_each_token_gives_alone(implementation, options):
    firsts, counts, origins = np.array([[0, 0, 37, 40, 0], [0, 37, 1, 9, 0], [0, 70, 0, 29, 0]])
    (q, keys, values, _), random = inputs(count=50, heads=(3, 1)), np.random.default_rng(0)
    tables, starts = np.full((50, 12), -1), np.zeros(50, int)
    for first, count, origin in zip(firsts, counts, origins, strict=True):
        rows = slice(first, first + count)
        tables[rows], starts[rows] = random.permutation(12), origin + np.arange(count)

    def one(q, table, start):
        given = options | {"sharing": Runs(firsts, counts), "implementation": implementation}
        return paged_attention(q, keys, values, table, start, scale=-0.25, **given)

    out = jax.jit(jax.vmap(one))(-q[:, None], tables, starts)
    for row in np.flatnonzero(tables[:, 0] >= 0):
        wanted = expected(q[row, None], keys, values, tables[row], starts[row], **options)
        np.testing.assert_allclose(out[row], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("count", "options"), [(1, {}), (5, {"mask": TREE}), (2, {"window": 200})], ids=str
)
def test_a_cascade_gives_what_each_sequence_gives_alone(implementation, count, options):
    """Two levels of sharing, a loner, a row that has gone back into its prefix, and NaNs."""
    starts = [*range(9)], [*range(11)], [0, 1, 11, 12], [*range(11)], [], [0, 1, 11, 12], [0, 1]
    tables = [[*pages, 13 + row] for row, pages in enumerate(starts)]
    starts = np.array([64 * len(pages) + 7 * row for row, pages in enumerate(starts)])
    starts[3] = 100
    q, keys, values, _ = inputs(7 * count, (3, 1), page=64, pages=20)
    q, padded = q.reshape(7, count, 3, 16), pad_rows(tables, 12)
    q[5], values[18] = np.nan, np.nan
    cascade = cascade_for(tables, lambda _, num_pages: num_pages > 1)
    assert (cascade.ends.max(axis=1) // 64).tolist() == [9, 11, 4, 11, 0, 4, 2]

    def one(q, table, start, sharing):
        given = options | {"sharing": sharing, "implementation": implementation}
        return paged_attention(q, keys, values, table, start, scale=0.25, **given)

    out = jax.jit(jax.vmap(one, (0, 0, 0, CASCADE_AXES)))(q, padded, starts, cascade)
    for row in range(7):
        wanted = expected(q[row], keys, values, padded[row], starts[row], **options)
        np.testing.assert_allclose(out[row], wanted, atol=1e-5)


def test_the_gradient_is_that_of_dense_attention(implementation):
    *arrays, table = inputs(count=20)

    def ours(*arrays):
        return paged_attention(*arrays, table, 0, scale=0.25, implementation=implementation)

    def dense(q, *pools):
        keys, values = (pool[table].reshape(-1, 2, 16)[:20] for pool in pools)
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(q, keys, values, scale=0.25, is_causal=True)

    gradients = (
        jax.jit(jax.grad(lambda x, f=f: jnp.sum(f(*x) ** 2)))(arrays) for f in (ours, dense)
    )
    chex.assert_trees_all_close(*gradients, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("width", [64, 96, 128, 256])
@pytest.mark.parametrize("count", [1, 5, 300])
def test_real_sizes_agree_with_xla(count, width, dtype):
    arrays = inputs(count, (28, 4), width, page=64, pages=50, dtype=dtype)
    run = functools.partial(paged_attention, *arrays, 2801, scale=width**-0.5)
    outs = (run(implementation=name).astype("f4") for name in ("triton", "xla"))
    chex.assert_trees_all_close(*outs, atol=1e-5 if dtype == jnp.float32 else 2e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": np.zeros((5, 3, 16), "f4")}, "q must have a multiple of 2 heads; got 3"),
        ({"q": np.zeros((5, 4, 16), "f2")}, "keys must be float16; got float32"),
        ({"values": np.zeros((13, 16, 2, 8), "f4")}, r"values must have shape \[13, 16, 2, 16\]"),
        ({"page_table": np.zeros(0, int)}, "page_table must have at least one entry"),
        ({"mask": np.ones((4, 5), bool)}, r"mask must have shape \[5, nodes\]"),
        ({"mask": np.ones((5, 5), "f4")}, "mask must be bool"),
        ({"sharing": Runs(np.zeros(1, int), np.ones(1, int))}, "runs need one token a row"),
        ({"window": 0}, "window must be an integer, 1 or more"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = dict(zip(("q", "keys", "values", "page_table"), inputs(), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        paged_attention(**arguments | changes, start=0, scale=1.0)
