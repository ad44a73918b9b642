import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

from jaxspec import ModelDrafter, NGramDrafter, PromptCache, Sampling, adapters, generate, testing

KEY, GREEDY = jax.random.key(0), Sampling(0.0)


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


def with_a_gru(**options):
    def step(layers, state, token):
        state, _ = layers[1](state, layers[0](token))
        return 4 * state, state

    layers = nnx.Embed(5, 5, rngs=nnx.Rngs(0)), nnx.GRUCell(5, 5, rngs=nnx.Rngs(1))
    return adapters.recurrent(step, lambda _: jnp.ones(5), layers, **options)


def in_linen():
    variables = jax.jit(InLinen().init)(jax.random.key(0), jnp.zeros((1, 2), int))
    return adapters.recomputing(InLinen().apply, variables, batched=True)


@pytest.mark.parametrize(
    "adapt",
    [
        in_linen,
        lambda: adapters.recomputing(InNNX()),
        lambda: adapters.cached(InNNX.step, InNNX.empty, InNNX()),
        with_a_gru,
    ],
    ids=["linen", "nnx", "cached", "recurrent"],
)
@pytest.mark.slow_repeats
def test_an_adapted_model_obeys_the_protocol_and_decodes(adapt):
    model = adapt()
    assert (model.vocab_size, len(jax.tree.leaves(model)) > 0) == (5, True)
    testing.assert_obeys_protocol(model)
    assert testing.assert_greedy_matches_plain(model, NGramDrafter(), [1, 2], num_tokens=12) == []


@pytest.mark.slow
def test_a_recurrent_model_drafts_for_itself_and_reuses_its_prompts():
    model, cache, prompt = with_a_gru(max_rollback=8), PromptCache(), [1, 2, 3, 4] * 20
    options = {"max_new_tokens": 9, "method": "target_only"}
    for num_cached in 0, 80:
        result = generate(KEY, model, ModelDrafter(model, 3), prompt, prompt_cache=cache, **options)
        assert result.tokens == generate(KEY, model, None, prompt, **options).tokens
        assert (result.num_steps, result.num_cached >= num_cached) == (3, True)
        prompt = [*prompt, *result.tokens, 0]


def test_what_a_recurrent_model_cannot_do_is_refused():
    model = with_a_gru(max_rollback=2)
    with pytest.raises(ValueError, match="must roll back 4 tokens, but its max_rollback is 2"):
        generate(KEY, model, NGramDrafter(4), [1])
    _, cache = model.extend(model.init_cache(8), jnp.arange(5), 0)
    assert jnp.isnan(jax.jit(model.extend)(cache, jnp.arange(1), 2)[0]).all()
    with pytest.raises(ValueError, match=r"like init_state's, float32\[2\]; got float32\[\]"):
        adapters.recurrent(lambda state, _: (state, state[0]), lambda: jnp.ones(2))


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


class WithPositions(nnx.Module):
    """Gives NaN beyond its table of positions, and for token 10. Its attention spreads a NaN."""

    def __init__(self, size):
        rngs = nnx.Rngs(0)
        self.tokens, self.positions = nnx.Embed(11, 8, rngs=rngs), nnx.Embed(size, 8, rngs=rngs)

    def __call__(self, tokens):
        return self.step(self.empty(len(tokens)), tokens, 0)[0]

    def empty(self, size):
        return jnp.zeros((size, 1, 8))

    def step(self, cache, tokens, start):
        places = start + jnp.arange(len(tokens))
        x = jnp.where(tokens[:, None] == 10, jnp.nan, self.tokens(tokens) + self.positions(places))
        cache = cache.at[places].set(x[:, None], mode="drop")
        mask = jnp.arange(len(cache)) <= places[:, None]
        mixed = nnx.dot_product_attention(x[:, None], cache, cache, mask=mask[None])[:, 0]
        return self.tokens.attend(mixed - 2 * x).at[:, 10].add(-99), cache

    def adapted(self, kind, **options):
        if kind == "recomputing":
            return adapters.recomputing(self, **options)
        return adapters.cached(WithPositions.step, WithPositions.empty, self, **options)

    def assert_continues(self, prompt, result, count):
        assert len(result.tokens) == count
        best = jax.jit(lambda text: self(text).argmax(axis=1))(jnp.array(prompt + result.tokens))
        assert result.tokens == best[len(prompt) - 1 : -1].tolist()


each_adapter = pytest.mark.parametrize("kind", ["cached", "recomputing"])


@each_adapter
@pytest.mark.parametrize(("size", "declared"), [(100, True), (100, False), (11, False)])
@pytest.mark.slow_repeats
def test_a_model_that_just_holds_the_prompt_and_the_budget_works(kind, size, declared):
    model, prompt = WithPositions(size), [i % 7 for i in range(size - 8)]
    target = model.adapted(kind, max_length=size if declared else None)
    result = generate(KEY, target, NGramDrafter(), prompt, sampling=GREEDY, max_new_tokens=8)
    model.assert_continues(prompt, result, 8)


@each_adapter
@pytest.mark.slow_repeats
def test_a_rejected_draft_that_overflows_changes_nothing(kind):
    model, drafter = WithPositions(30), adapters.drafter(lambda *_: jnp.array([3, 10, 4]))
    prompts, target = [[1, 2], [5]], model.adapted(kind, max_length=30)
    results = generate(KEY, target, drafter, prompts, sampling=GREEDY, max_new_tokens=8)
    for prompt, result in zip(prompts, results, strict=True):
        model.assert_continues(prompt, result, 8)


def test_the_assertion_finds_positions_that_a_model_lacks():
    model = WithPositions(40)

    @jax.tree_util.register_static
    class Unguarded:
        vocab_size, max_length, max_rollback, stop_tokens = 10, 40, None, ()

        def init_cache(self, capacity):
            return model.empty(capacity + 4)

        def extend(self, cache, tokens, start, *, num_valid, last_only):
            logits, cache = model.step(cache, tokens, start)
            return (logits[num_valid - 1][None] if last_only else logits)[:, :10], cache

    with pytest.raises(AssertionError, match="drafts past max_length spoil the last position"):
        testing.assert_obeys_protocol(Unguarded())
