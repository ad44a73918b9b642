"""`grad` of a public operation is the true gradient or an error, and never a silent zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxspec
from jaxspec import Sampling, adapters, fp8, probabilities
from tests.toy import Trigram

KEY, LOGITS = jax.random.key(0), np.float32([2, 1, 0.5, -3, -np.inf])


@pytest.mark.parametrize("filters", [{"top_k": 3}, {"top_p": 0.99}, {"min_p": 0.1}])
def test_probabilities_has_the_gradient_of_the_softmax_over_the_kept_tokens(filters):
    def actual(logits, temperature):
        return jnp.log(probabilities(logits, Sampling(temperature, **filters)))[1]

    def expected(logits, temperature):
        return jax.nn.log_softmax(logits[:3] / temperature)[1]

    for derivative in jax.grad, jax.hessian:
        both = (jax.jit(derivative(each, (0, 1)))(LOGITS, 0.8) for each in (actual, expected))
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), *both)


def test_probabilities_is_flat_at_temperature_zero_and_nan_for_a_bad_row():
    gradient = jax.jit(jax.grad(lambda x, t: probabilities(x, Sampling(t))[0], (0, 1)))
    assert not np.hstack(gradient(LOGITS, 0.0)).any()
    assert np.isnan(gradient(LOGITS + np.float32(np.nan), 1.0)[0]).all()


def test_verdicts_let_a_gradient_pass_them_by(implementation):
    def loss(logits, temperature):
        options, drafts = {"implementation": implementation}, jnp.array([0])
        first = jaxspec.verify(KEY, drafts, logits, sampling=Sampling(temperature), **options)
        coins = {"coins": jnp.zeros(2), "final_coin": 0.5}
        second = jaxspec.verify_probs(drafts, logits, **coins, **options)
        return logits[1, first.tokens[1]] + logits[1, second.tokens[1]]

    assert jax.jit(jax.grad(loss, (0, 1)))(jnp.eye(2), 0.0)[0].tolist() == [[0, 0], [0, 2]]


@pytest.mark.parametrize("adapted", [False, True])
def test_a_steps_logprobs_have_the_gradient_of_the_processed_softmax(adapted):
    table, bias = np.random.default_rng(0).normal(size=(2, 3)).astype("f4")

    def actual(row, bias):
        target = Trigram(jnp.tile(row, (3, 3, 1)))
        if adapted:
            target = adapters.recomputing(lambda row, text: jnp.tile(row, (len(text), 1)), row)
        options = {"sampling": Sampling(0.5), "processor": Partial(lambda b, x, _: x + b, bias)}
        state = jaxspec.init(KEY, target, None, jnp.array([1]), max_new_tokens=2, **options)
        info = jaxspec.decode_step(target, None, state, logprobs="sampled")[1]
        return info.logprobs[0], info.tokens[0]

    gradients, token = jax.jit(jax.grad(actual, (0, 1), has_aux=True))(table, bias)
    expected = jax.grad(lambda x: jax.nn.log_softmax(x / 0.5)[token])(table + bias)
    np.testing.assert_allclose(gradients, [expected] * 2, atol=1e-5)


@pytest.mark.parametrize("kind", ["recomputing", "cached", "recurrent"])
def test_an_adapted_model_has_its_functions_gradient(kind):
    def total(table, last_only):
        if kind == "recomputing":
            model = adapters.recomputing(lambda table, tokens: table[tokens], table)
        elif kind == "cached":
            model = adapters.cached(lambda w, c, tokens, _: (w[tokens], c), lambda *_: (), table)
        else:
            model = adapters.recurrent(lambda w, n, token: (w[token], n), lambda _: 0, table)
        return model.extend(model.init_cache(4), jnp.array([2, 0]), 0, last_only=last_only)[0].sum()

    gradient = jax.jit(jax.grad(total), static_argnums=1)
    assert gradient(jnp.eye(3), True)[:, 0].tolist() == [1, 0, 0]
    if kind != "recurrent":  # several rows are read in a loop, until none overflows
        with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
            gradient(jnp.eye(3), False)


@pytest.mark.slow
def test_a_loss_may_draw_its_own_tokens_from_an_adapted_model():
    def loss(table):
        target, drafter = adapters.recomputing(lambda w, x: w[x], table), jaxspec.NGramDrafter(2)
        state = jaxspec.init(KEY, target, drafter, [1], max_new_tokens=4, sampling=Sampling(0.0))
        return table[0, jaxspec.decode_step(target, drafter, state)[1].tokens[0]]

    assert jax.jit(jax.grad(loss))(jnp.eye(3))[0].tolist() == [0, 1, 0]


def test_sparse_attentions_probabilities_refuse_a_gradient():
    def loss(q, detach):
        out, probs = jaxspec.sparse_attention(q, jnp.eye(2), [[0, 1]], scale=1, return_probs=True)
        return out[0, 0, 0] + jax.jit(detach)(probs)[0, 0]

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    with pytest.raises(TypeError, match="probabilities have no gradient"):
        gradient(jnp.zeros((1, 1, 2)), jnp.abs)
    assert gradient(jnp.zeros((1, 1, 2)), jax.lax.stop_gradient).tolist() == [[[0.25, -0.25]]]


def test_fp8_values_have_a_gradient_in_their_scales():
    codes = jnp.array([1, 2], jnp.float8_e4m3fn)

    def total(scale):
        return fp8.dequantize(*fp8.convert(codes, scale, jnp.float8_e4m3fnuz)).sum()

    assert jax.jit(jax.grad(total))(0.5) == 3
