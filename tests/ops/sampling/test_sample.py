import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxspec import Sampling, probabilities, sample
from jaxspec.core.logit_stats import Rows
from jaxspec.core.rng import coin_from_bits, exponential_from_bits
from jaxspec.pallas.sampling.softmax_stats import softmax_stats
from tests.support import (
    ROOT,
    assert_distributed,
    each_kernel,
    expected_probs,
    logits_of,
    slow,
    trials,
)

KEY = jax.random.key(0)
NAN, INF = float("nan"), float("inf")

SETTINGS = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.0, 0.3, 1.0, 2.5]),
        "top_k": st.sampled_from([0, 1, 7, 100, 9000, 10**6]),
        "top_p": st.sampled_from([0.0, 0.37, 0.91, 1.0]),
        "min_p": st.sampled_from([0.0, 0.013, 1.0]),
    }
)


def draw_once(key, implementation, logits, sampling):
    return sample(key, logits, sampling, implementation=implementation)


def random_logits(seed, size, dtype=jnp.float32):
    random = np.random.default_rng(seed)
    logits = random.normal(random.choice([-40, 0, 40]), 3, size)
    logits[random.random(size) < 0.1] = -np.inf
    return logits.astype(dtype)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@given(seed=st.integers(0, 2**32), settings=SETTINGS)
def test_probabilities_follow_the_definitions(dtype, seed, settings):
    logits = random_logits(seed, 700, dtype)
    actual, expected = (
        probabilities(logits, Sampling(**settings)),
        expected_probs(logits, **settings),
    )
    np.testing.assert_array_equal(actual[expected > 1e-30] > 0, True)
    np.testing.assert_array_equal(actual[expected == 0], 0)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-30)


def test_probabilities_equal_those_of_transformers_warpers():
    recorded = np.load(ROOT / "tests/models/fixtures/warpers.npz")
    for (temperature, top_k, *shares), probs in zip(
        recorded["settings"], recorded["probs"], strict=True
    ):
        actual = probabilities(recorded["logits"], Sampling(temperature, int(top_k), *shares))
        np.testing.assert_allclose(actual, probs, rtol=1e-5)


@each_kernel
@pytest.mark.parametrize(("dtype", "size"), [slow(jnp.float32, 700), (jnp.bfloat16, 33_001)])
@given(seed=st.integers(0, 2**32 - 1), settings=SETTINGS)
def test_every_implementation_draws_the_same_token(implementation, dtype, size, seed, settings):
    arguments = jax.random.key(seed), random_logits(seed, size, dtype), Sampling(**settings)
    token = sample(*arguments, position=seed // 2, implementation=implementation)
    assert token == sample(*arguments, position=seed // 2, implementation="xla")
    assert expected_probs(arguments[1], **settings)[token] > 0


@pytest.mark.parametrize(
    ("probs", "settings", "expected"),
    [
        ([0.6, 0.4], {}, [0.6, 0.4]),
        ([0.5, 0.3, 0.2], {"top_k": 2}, [0.625, 0.375, 0]),
        ([0.4, 0.2, 0.2, 0.2], {"top_k": 2}, [0.4, 0.2, 0.2, 0.2]),
        ([0.4, 0.25, 0.25, 0.1], {"top_p": 0.5}, [4 / 9, 2.5 / 9, 2.5 / 9, 0]),
        ([0.6, 0.3, 0.1], {"temperature": 0.5, "top_p": 0.7}, [1, 0, 0]),
        ([0.6, 0.3, 0.1], {"min_p": 0.25}, [2 / 3, 1 / 3, 0]),
        # SGLang's joint_top_k_top_p_case. It keeps a fourth token, as it measures top-p first.
        (
            [0.35, 0.25, 0.2, 0.05] + [0.03] * 5,
            {"top_k": 4, "top_p": 0.82},
            [0.4375, 0.3125, 0.25] + [0] * 6,
        ),
    ],
)
def test_frequencies(implementation, probs, settings, expected):
    logits = logits_of(np.pad(probs, (0, 9 - len(probs))))
    sampling = Sampling(**settings).broadcast()
    assert_distributed(trials(draw_once, implementation, logits, sampling), expected)


def test_frequencies_across_blocks_and_positions(implementation):
    # Tokens that share a lane, a block or neither, drawn twice with one key.
    ids, probs = np.array([3, 4, 515, 1029, 1100]), np.array([0.1, 0.15, 0.2, 0.25, 0.3])
    logits = logits_of(np.bincount(ids, probs))

    def draw(key, implementation):
        return [sample(key, logits, position=p, implementation=implementation) for p in (0, 1)]

    first, second = np.searchsorted(ids, trials(draw, implementation))
    assert_distributed(5 * first + second, np.outer(probs, probs).ravel())


def test_rounding_rarely_changes_the_token():
    # Inverting a running sum changes about half of these.
    logits = 2 * jax.random.normal(KEY, (5000,))

    def differs(key, implementation):
        return sample(key, logits) != sample(key, logits.astype(jnp.bfloat16))

    assert trials(differs, "xla", count=1000).mean() < 0.02


@each_kernel
@pytest.mark.parametrize("top_k", [2, 3, 4])
def test_likely_tokens_that_share_a_lane_of_the_shortlist(implementation, top_k):
    logits = np.full(33_001, -9, np.float32)
    logits[[5, 4101, 32_773, 77, 8197]] = 4, 3, 2, 1, 0
    draws = [
        [
            int(sample(KEY, logits, Sampling(50.0, top_k), position=p, implementation=name))
            for p in range(8)
        ]
        for name in (implementation, "xla")
    ]
    assert draws[0] == draws[1]
    assert set(draws[0]) <= set([5, 4101, 32_773, 77][:top_k])


@each_kernel
@pytest.mark.parametrize("dtype", [jnp.bfloat16, slow(jnp.float16)])
def test_the_kernels_cut_a_long_row_where_the_definition_does(implementation, dtype):
    """Cuts within the histogram of values, at its end, and across zero from the maximum."""
    shifts, noise = [0, -8, -40], np.random.default_rng(0).normal(0, 3, 5000)
    filters = [
        (0, 0.95, 0),
        (0, 0.9999, 0),
        (50, 0.9, 0),
        (3000, 0.5, 0),
        (0, 1, 1e-4),
        (9, 1, 0.3),
    ]
    rows = [(noise + shift).astype(dtype) for shift in shifts]
    rows.append(np.where(np.arange(5000) < 7, rows[0], -INF).astype(dtype))

    rows.append(np.append([0.0, -0.0] * 40, -abs(noise[80:])).astype(dtype))

    @jax.jit
    def cuts(logits, sampling):
        (found,) = softmax_stats([Rows(logits, sampling)], filtered=True, backend=implementation)
        return found.cuts, found.totals

    for settings in filters:
        found = cuts(np.stack(rows), Sampling(1.0, *settings).broadcast())
        for row, cut, total in zip(np.float64(rows), *found, strict=True):
            probs = expected_probs(row, 1.0, *settings)
            np.testing.assert_array_equal((row >= cut) & (row > -INF), probs > 0)
            np.testing.assert_allclose(total, 1 / probs.max(), rtol=1e-5)


def test_greedy_takes_the_lowest_of_tied_ids(implementation):
    logits = np.zeros(1500, np.float32)
    logits[[700, 701, 1400]] = 1
    assert sample(KEY, logits, Sampling(temperature=0), implementation=implementation) == 700


@pytest.mark.parametrize("temperature", [0.0, 1e-38, 1e-20, 1.0])
def test_extreme_logits_do_not_overflow(implementation, temperature):
    logits = jnp.array([-3e38, 2.9e38, 3e38, -INF, 0])
    assert sample(KEY, logits, Sampling(temperature), implementation=implementation) == 2


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.0), Sampling(top_k=2, top_p=0.5)])
@pytest.mark.parametrize("row", [[NAN] * 5, [0, 9, 0, 0, NAN], [0, INF, 0, 0, 0], [-INF] * 5])
def test_an_unusable_row_gives_no_token(implementation, row, sampling):
    logits = np.array(row, np.float32)
    assert sample(KEY, logits, sampling, implementation=implementation) == -1
    assert np.isnan(probabilities(logits, sampling)).all()


BAD_SETTINGS = [
    {"temperature": -1.0},
    {"temperature": NAN},
    {"temperature": INF},
    {"top_k": -1},
    {"top_p": 1.5},
    {"top_p": NAN},
    {"min_p": -0.1},
]


@pytest.mark.parametrize("settings", [*BAD_SETTINGS, {"top_k": 2.5}, {"top_p": "high"}])
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be .*; got"):
        Sampling(**settings)


@pytest.mark.parametrize("settings", BAD_SETTINGS)
def test_bad_traced_settings_give_no_token(implementation, settings):
    sampling = jax.jit(lambda settings: Sampling(**settings))(settings)
    assert sample(KEY, jnp.zeros(5), sampling, implementation=implementation) == -1


def test_new_settings_do_not_retrace():
    chex.clear_trace_counter()
    draw = jax.jit(chex.assert_max_traces(lambda s: sample(KEY, jnp.arange(5.0), s), n=1))
    assert [draw(Sampling(0.0)), draw(Sampling(0.9, 1, 0.5, 0.1))] == [4, 4]


def test_settings_are_per_sequence(implementation):
    sampling = Sampling(temperature=jnp.array([0.0, 50.0] * 8)).broadcast((16,))
    draw = jax.vmap(lambda k, s: sample(k, jnp.arange(5.0), s, implementation=implementation))
    tokens = draw(jax.random.split(KEY, 16), sampling)
    assert set(tokens[::2].tolist()) == {4}
    assert len(set(tokens[1::2].tolist())) > 2


def test_every_kind_of_key_works():
    logits = jnp.zeros(1000)
    assert sample(jax.random.PRNGKey(3), logits) == sample(jax.random.key(3), logits)
    assert len({int(sample(jax.random.key(s, impl="rbg"), logits)) for s in range(5)}) == 5


def test_sampling_inside_a_gradient(implementation):
    def loss(logits):
        return logits[sample(KEY, logits, Sampling(0.0), implementation=implementation)]

    assert jax.grad(loss)(jnp.arange(5.0)).tolist() == [0, 0, 0, 0, 1]


def test_the_ends_of_the_hash_stay_in_range():
    ends = jnp.array([0, 0xFFFFFFFF], jnp.uint32)
    assert coin_from_bits(ends).tolist() == [0, 1 - 2**-24]
    np.testing.assert_allclose(exponential_from_bits(ends), [2**-33, 24 * np.log(2)], rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sample(0, jnp.zeros(3)), "key must come from jax.random.key; got 0"),
        (lambda: sample(jax.random.split(KEY), jnp.zeros(3)), r"key must have shape \[\]"),
        (lambda: sample(KEY, jnp.zeros((2, 3))), r"logits .* got \[2, 3\]; use jax.vmap"),
        (lambda: sample(KEY, jnp.zeros(0)), "logits must have at least one token"),
        (lambda: sample(KEY, jnp.arange(3)), "logits must be float32, .*; got int32"),
        (lambda: sample(KEY, jnp.zeros(3), 0.7), "sampling must be a jaxspec.Sampling"),
        (lambda: sample(KEY, jnp.zeros(3), Sampling(jnp.ones(2))), "temperature must be a scalar"),
        (lambda: sample(KEY, jnp.zeros(3), position=0.5), "position must hold integers"),
        (lambda: sample(KEY, jnp.zeros(3), implementation="cuda"), "implementation must be one of"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
