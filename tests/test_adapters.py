import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

from jaxspec import NGramDrafter, Sampling, adapters, generate, testing


class InLinen(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x = linen.Embed(5, 8)(tokens)
        return linen.Dense(5)(
            x + linen.MultiHeadAttention(2)(x, mask=linen.make_causal_mask(tokens))
        )


class InNNX(nnx.Module):
    """Mixes each token with the mean of those so far."""

    def __init__(self):
        self.embed = nnx.Embed(5, 5, rngs=nnx.Rngs(0))

    def __call__(self, tokens):
        return self.step(self.empty(len(tokens)), tokens, 0)[0]

    def empty(self, size):
        return jnp.zeros((size, 5))

    def step(self, cache, tokens, start):
        cache = jax.lax.dynamic_update_slice(cache, self.embed(tokens), (start, 0))
        seen = jnp.arange(len(cache)) <= start + jnp.arange(len(tokens))[:, None]
        return self.embed(tokens)[:, ::-1] + seen / seen.sum(1, keepdims=True) @ cache, cache


def in_linen():
    variables = jax.jit(InLinen().init)(jax.random.key(0), jnp.zeros((1, 2), int))
    return adapters.recomputing(InLinen().apply, variables, batched=True)


@pytest.mark.parametrize(
    "adapt",
    [
        in_linen,
        lambda: adapters.recomputing(InNNX()),
        lambda: adapters.cached(InNNX.step, InNNX.empty, InNNX()),
    ],
    ids=["linen", "nnx", "cached"],
)
def test_an_adapted_model_obeys_the_protocol_and_decodes(adapt):
    model = adapt()
    assert (model.vocab_size, len(jax.tree.leaves(model)) > 0) == (5, True)
    testing.assert_obeys_protocol(model)
    assert testing.assert_greedy_matches_plain(model, NGramDrafter(), [1, 2], num_tokens=12) == []


def test_a_function_drafts():
    target = adapters.recomputing(lambda tokens: jnp.eye(9)[(tokens + 1) % 9], stop_tokens=[7])
    drafter = adapters.drafter(
        lambda steps, text, length: text[length - 1] + steps, jnp.arange(1, 4)
    )
    result = generate(jax.random.key(0), target, drafter, [0], sampling=Sampling(0.0))
    assert (result.tokens, result.num_steps) == ([1, 2, 3, 4, 5, 6, 7], 2)


def test_a_model_with_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"logits must have shape \[4, vocab\]; got \[1, 4, 5\]"):
        adapters.recomputing(lambda tokens: jnp.zeros((1, len(tokens), 5)))
    with pytest.raises(TypeError, match="expected a function or a callable module"):
        adapters.recomputing({"weights": 1})
