import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec import IndexCache, index_top_k, top_k_indices
from jaxspec.ops.sparse import top_k as selection
from jaxspec.pallas.configs import ScorePlan

NAN, INF = float("nan"), float("inf")


def expected_top_k(row, length, k):
    row = np.asarray(row, np.float64)[: max(length, 0)]
    best = [j for j in np.argsort(-row, kind="stable") if row[j] > -INF or len(row) <= k][:k]
    return sorted(best) + [-1] * (k - len(best))


@pytest.mark.parametrize(
    ("row", "length", "expected"),
    [
        ([3, 1, 4, 9, 9, 9], 3, [0, 1, 2]),
        ([0, 0, 5, 0, 0, 0], 6, [0, 1, 2]),
        ([-0.0, 0, -0.0, 0, -1, 0], 6, [0, 1, 2]),
        ([NAN, 2, -NAN, 1, NAN, -INF], 6, [1, 3, -1]),
        ([NAN, -INF, 9, 9, 9, 9], 2, [0, 1, -1]),
        ([0, 1e-45, -3e38, INF, 3e-45, -1e-45], 99, [1, 3, 4]),
        ([1, 2, 3, 4, 5, 6], 0, [-1, -1, -1]),
        ([1, 2, 3, 4, 5, 6], -4, [-1, -1, -1]),
    ],
)
def test_known_answers(implementation, row, length, expected):
    indices = top_k_indices(np.float32([row]), [length], 3, implementation=implementation)
    assert indices.tolist() == [expected]


def test_scores_that_differ_in_their_last_bits(implementation):
    order = np.stack([np.arange(8192), np.random.default_rng(0).permutation(8192)])
    scores = np.float32(1 + order * 2.0**-23)
    indices = top_k_indices(scores, [8192] * 2, 2048, implementation=implementation)
    assert indices.tolist() == [np.flatnonzero(row >= 6144).tolist() for row in order]


@pytest.mark.parametrize(
    ("size", "k"), [(9001, 300), (17_001, 8500), (8200, 3), (70, 100), (70, 1)]
)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**32))
def test_a_stable_sort_agrees(implementation, size, k, seed):
    random = np.random.default_rng(seed)
    scores = random.normal(size=(3, size)).astype(np.float32)
    scores[1] = np.maximum(scores[1] - 2.5, 0)  # mostly tied, as after a ReLU
    scores[2, random.random(size) < 0.6] = NAN
    scores[2, random.integers(size, size=2)] = INF
    lengths = random.integers(size - 60, size + 9, 3)
    indices = top_k_indices(scores, lengths, k, implementation=implementation)
    assert indices.tolist() == [
        expected_top_k(*row, k) for row in zip(scores, lengths, strict=True)
    ]


@settings(max_examples=40)
@given(st.lists(st.floats(width=32), min_size=1, max_size=6), st.integers(0, 2**32))
def test_any_floats_however_far_apart_or_tied(implementation, values, seed):
    random = np.random.default_rng(seed)
    bits = random.choice(np.float32(values), (1, 70)).view(np.uint32)
    scores = (bits ^ random.choice(np.uint32([0, 0, 1, 256]), bits.shape)).view(np.float32)
    indices = top_k_indices(scores, [70], 20, implementation=implementation)
    with np.errstate(invalid="ignore"):
        assert indices.tolist() == [expected_top_k(scores[0], 70, 20)]


def test_short_rows_and_rows_of_few_numbers_in_a_long_table(implementation):
    scores = np.random.default_rng(0).normal(size=(3, 9001)).astype(np.float32)
    scores[2, 400:] = NAN
    for lengths in [301, 700, 9001], [300, 1197, 0]:
        indices = top_k_indices(scores, lengths, 300, implementation=implementation)
        rows = zip(scores, lengths, strict=True)
        assert indices.tolist() == [expected_top_k(*row, 300) for row in rows]


@pytest.mark.parametrize("size", [4096, 9001])
def test_rows_whose_best_scores_are_a_fixed_stride_apart(implementation, size):
    """The search starts from a bound that it reads off columns of 1,024 positions or groups."""
    scores = np.random.default_rng(0).normal(size=(4, size)).astype(np.float32)
    columns = np.arange(size) % 1024
    scores[0, columns < 40] += 9  # the bound is nearly the answer
    scores[1, columns < 900] -= 9  # it is far too low
    scores[2, columns < 100] = NAN  # there is none
    scores[3, columns > 0] = NAN  # there are fewer than k numbers
    indices = top_k_indices(scores, [size] * 4, 40, implementation=implementation)
    assert indices.tolist() == [expected_top_k(row, size, 40) for row in scores]


def test_positions_become_slots_and_padding_stays_padding(implementation, fp8_dtype):
    scales = np.full((6, 64), NAN, np.float32)
    scales[5, 1] = scales[2, 1] = 1
    cache = IndexCache(np.ones((6, 64, 1), fp8_dtype), scales)
    q, weights = np.ones((2, 1, 1), fp8_dtype), np.ones((2, 1))
    slots = index_top_k(q, weights, cache, [5, 2], [128, 0], 3, implementation=implementation)
    assert slots.tolist() == [[321, 129, -1], [-1] * 3]


@pytest.mark.parametrize(("num_queries", "tiles"), [(3, 1), (4, 4)])
def test_scoring_and_selecting_in_a_long_table(implementation, monkeypatch, num_queries, tiles):
    monkeypatch.setattr("jaxspec.pallas.configs.score_plan", lambda *_: ScorePlan(tiles, 1))
    monkeypatch.setattr("jaxspec.pallas.configs.SCORES_REREAD", 256)
    monkeypatch.setattr("jaxspec.pallas.configs.UNGROUPED_UP_TO", 64)
    random = np.random.default_rng(0)
    keys, q = (
        random.integers(-4, 5, shape).astype("f4") for shape in ((9, 64, 2), (num_queries, 1, 2))
    )
    keys[0] = NAN  # past every length
    table, lengths = np.array([7, 2, 5, 1, 8, 3, 0]), [380, 65, 4, 257][:num_queries]
    cache = IndexCache(keys, np.ones((9, 64), "f4"))
    slots = index_top_k(
        q, np.ones(q.shape[:2]), cache, table, lengths, 5, implementation=implementation
    )
    scores = np.maximum(q[:, 0] @ keys[table].reshape(-1, 2).T, 0)
    best = np.array([expected_top_k(*row, 5) for row in zip(scores, lengths, strict=True)])
    assert slots.tolist() == np.where(best < 0, -1, table[best // 64] * 64 + best % 64).tolist()


def test_prefill_in_chunks(implementation, monkeypatch):
    monkeypatch.setattr(selection, "SCORES_AT_ONCE", 1)
    random = np.random.default_rng(0)
    keys, q = (random.integers(-9, 9, shape).astype("f4") for shape in ((40, 4), (21, 1, 4)))
    cache, lengths = IndexCache(keys.reshape(5, 8, 4), np.ones((5, 8), "f4")), 2 * np.arange(21)
    slots = index_top_k(
        q, q[..., 0], cache, np.arange(5), lengths, 6, implementation=implementation
    )
    scores = q[..., 0] * np.maximum(q[:, 0] @ keys.T, 0)
    assert slots.tolist() == [expected_top_k(*row, 6) for row in zip(scores, lengths, strict=True)]


def test_prefill_memory_does_not_follow_the_number_of_queries():
    def scratch(count):
        def run(q, weights, lengths):
            return index_top_k(q, weights, IndexCache.empty(1), jnp.zeros(512, int), lengths, 8)

        q = jnp.zeros((count, 1, 128), IndexCache.empty(1).codes.dtype)
        compiled = jax.jit(run).lower(q, jnp.zeros((count, 1)), jnp.arange(count)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(8192) < 1.1 * scratch(1024)


@pytest.mark.gpu
def test_twenty_runs_over_crowded_ties_are_identical():
    scores = jnp.maximum(jax.random.normal(jax.random.key(0), (64, 2**18)) - 3, 0)
    lengths = np.full(64, 2**18)
    runs = [top_k_indices(scores, lengths, 2048, implementation="triton") for _ in range(20)]
    chex.assert_trees_all_equal(top_k_indices(scores, lengths, 2048, implementation="xla"), *runs)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="k must be an integer, 1 or more; got 0"):
        top_k_indices(np.ones((1, 4)), [4], 0)
    with pytest.raises(ValueError, match=r"lengths must have shape \[1\]; got \[2\]"):
        top_k_indices(np.ones((1, 4)), [4, 4], 1)
