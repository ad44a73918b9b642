import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxspec import Sampling, adapters, generate

KEY, GREEDY, SIZE = jax.random.key(0), Sampling(0.0), 9
HELD = None

last_row = jax.jit(lambda model: model.extend(model.init_cache(4), jnp.array([0]), 0)[0][0])


def counting(step):
    """The table of a bigram model whose next token is `step` higher."""
    return jnp.asarray(np.roll(np.eye(SIZE, dtype="f4"), step, axis=1))


class Policy(nnx.Module):
    def __init__(self):
        self.table = nnx.Param(counting(1))

    def logits(self, tokens):
        return self.table[...][tokens]

    def learn(self, step):
        nnx.update(self, {"table": counting(step)})


class Plain:
    def __init__(self):
        self.params = {"table": counting(1), 0: "keys that cannot be sorted"}

    def logits(self, tokens):
        return self.params["table"][tokens]

    def learn(self, step):
        self.params = self.params | {"table": counting(step)}


def through_a_global(policy):
    global HELD
    HELD = types.SimpleNamespace(policies=[policy])
    return lambda tokens: read_the_global(tokens)


def read_the_global(tokens):
    return jax.lax.map(lambda token: HELD.policies[0].logits(token), tokens)


WAYS = {
    "method": lambda policy: policy.logits,
    "closure": lambda policy: lambda tokens: policy.logits(tokens),
    "default": lambda policy: lambda tokens, *, own=policy: own.logits(tokens),
    "partial": lambda policy: functools.partial(type(policy).logits, policy),
    "jitted": lambda policy: jax.jit(policy.logits),
    "global": through_a_global,
}


@pytest.mark.parametrize("make", [Policy, Plain])
@pytest.mark.parametrize("way", WAYS)
def test_new_weights_are_read_and_compile_nothing(make, way):
    forward = WAYS[way](policy := make())
    model = adapters.recomputing(forward)
    before = jax.tree.structure(model)
    assert last_row(model).argmax() == 1
    policy.learn(2)
    for each in model, adapters.recomputing(forward):
        assert last_row(each).argmax() == 2
        assert jax.tree.structure(each) == before


def test_every_adapter_reads_new_weights():
    policy = Policy()
    cached = adapters.cached(lambda cache, tokens, _: (policy.logits(tokens), cache), jnp.zeros)
    recurrent = adapters.recurrent(lambda state, token: (policy.logits(token), state), lambda: 0)
    tapped = adapters.recomputing(
        lambda tokens: (jnp.eye(SIZE)[tokens], [jnp.eye(SIZE)[tokens]] * 2)
    )
    early = tapped.first_layers(1, lambda x: x @ policy.table[...])
    drafter = adapters.drafter(lambda tokens, length: policy.logits(tokens[:1]).argmax(axis=1))
    guess = jax.jit(lambda own: own.propose(KEY, (), jnp.zeros(4, int), 1, GREEDY)[0].tokens[0])
    for step in 1, 2:
        policy.learn(step)
        assert [last_row(each).argmax() for each in (cached, recurrent, early)] == [step] * 3
        assert guess(drafter) == step


def test_generate_follows_an_update():
    policy = Policy()
    model = adapters.recomputing(lambda tokens: policy.logits(tokens), max_length=8)
    for step in 1, 2:
        policy.learn(step)
        result = generate(KEY, model, None, [0], max_new_tokens=2, sampling=GREEDY)
        assert result.tokens == [step, 2 * step]


def test_a_new_adapter_sees_new_numbers_and_numpy_arrays():
    table, settings = np.array(counting(1)), {"sign": 1.0}

    def forward(tokens):
        return jax.lax.map(lambda token: jnp.asarray(table)[token] * settings["sign"], tokens)

    assert last_row(adapters.recomputing(forward))[1] == 1
    settings["sign"] = -1.0
    assert last_row(adapters.recomputing(forward))[1] == -1
    table[...] = counting(2)
    assert last_row(adapters.recomputing(forward))[2] == -1


def test_an_adapter_made_under_a_trace_may_close_over_its_tracers():
    assert jax.jit(lambda x: last_row(adapters.recomputing(lambda t: x[t])))(counting(3))[3] == 1
