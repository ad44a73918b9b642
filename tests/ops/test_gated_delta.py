import functools

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec.core.delta_state import DeltaState, Positions, Tokens
from jaxspec.ops.gated_delta import gated_delta

RING, HEADS, KEYS, VALUES = 5, 4, 6, 3
read = jax.jit(gated_delta, static_argnums=3)


def random_tokens(random, count):
    q, k = random.normal(size=(2, count, HEADS // 2, KEYS)) / KEYS**0.5
    gates = -random.exponential(0.2, (count, HEADS)), random.random((count, HEADS))
    return Tokens(*(x.astype("f4") for x in (q, k, random.normal(size=(count, HEADS, 3)), *gates)))


def last_output(text):
    """The recurrence itself, in float64."""
    matrix = np.zeros((HEADS, KEYS, VALUES))
    for q, k, v, log_decay, beta in text:
        q, k = q.repeat(2, axis=0), k.repeat(2, axis=0)
        matrix *= np.exp(log_decay)[:, None, None]
        update = beta[:, None] * (v - np.einsum("hk,hkv->hv", k, matrix))
        matrix += k[:, :, None] * update[:, None]
    return np.einsum("hk,hkv->hv", q, matrix)


CALLS = st.tuples(st.sampled_from([3, 70]), st.integers(0, 70), st.integers(0, RING))


@settings(max_examples=8)
@given(calls=st.lists(CALLS, min_size=4, max_size=6))
def test_any_pieces_with_rollbacks_give_the_recurrence(implementation, calls):
    random, text, checkpoint = np.random.default_rng(0), [], 0
    state = jax.tree.map(lambda x: x + np.nan, DeltaState.empty(HEADS, KEYS, VALUES, RING))
    for size, num_valid, num_rejected in calls:
        tokens, num_valid = random_tokens(random, size), min(num_valid, size)
        num_kept = max(num_valid - num_rejected, 0)
        tokens.v[num_kept:] = np.inf
        start, end = len(text), len(text) + num_valid
        at = Positions(checkpoint, checkpoint := max(checkpoint, end - RING), start, end)
        state, outputs = read(state, tokens, jax.tree.map(np.int32, at), implementation)
        text += list(zip(*tokens, strict=True))[:num_kept]
        for row in {0, num_kept // 2, num_kept - 1} if num_kept else ():
            expected = last_output(text[: start + row + 1])
            np.testing.assert_allclose(outputs[row], expected, atol=1e-4, rtol=1e-4)
        assert not np.isfinite(outputs[num_kept:num_valid]).any()
        assert not outputs[num_valid:].any()


def test_a_batch_equals_a_loop(implementation):
    random = np.random.default_rng(1)
    empty = DeltaState.empty(HEADS, KEYS, VALUES, RING)
    states = jax.tree.map(lambda x: random.normal(size=(2, *x.shape)).astype("f4") / 4, empty)
    tokens = jax.tree.map(lambda x: x.reshape(2, 3, *x.shape[1:]), random_tokens(random, 6))
    arguments = states, tokens, Positions(*np.int32([[4, 2], [6, 2], [8, 3], [11, 4]]))
    batch = jax.vmap(functools.partial(gated_delta, implementation=implementation))(*arguments)
    for row in range(2):
        alone = read(*jax.tree.map(lambda x, row=row: x[row], arguments), "xla")
        for actual, expected in zip(*map(jax.tree.leaves, (batch, alone)), strict=True):
            np.testing.assert_allclose(actual[row], expected, atol=1e-5)
