import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxspec import (
    Finish,
    ModelDrafter,
    SampledTree,
    Sampling,
    TopKTree,
    decode_step,
    generate,
    init,
    models,
    processors,
    testing,
)
from jaxspec.decoding.processing import Cursor
from jaxspec.engine.scheduler import Scheduler
from jaxspec.processors import Context
from jaxspec.utils.closures import convert
from tests.support import assert_distributed, expected_probs, slow
from tests.toy import Fixed, Trigram

KEY = jax.random.key(0)


def ban_the_sum(size=3):
    """Bans the text's sum, modulo the size. One token too many in the state would show."""
    return processors.stateful(
        lambda prompt: jnp.sum(prompt.tokens.clip(0)),
        lambda total, token: total + token,
        lambda logits, context: logits.at[context.state % size].set(-jnp.inf),
    )


@pytest.mark.parametrize(
    "drafter",
    [
        ModelDrafter(Trigram.random(1), 3),
        slow(ModelDrafter(Trigram.random(1), tree=SampledTree((2, 2)))),
        slow(ModelDrafter(Trigram.random(1, 5), tree=TopKTree(2, 2, 5))),
        slow(Fixed(jnp.array([1, 2, 1]))),
    ],
    ids=["chain", "sampled tree", "wider top-k tree", "unguided"],
)
def test_texts_have_the_processed_targets_distribution(drafter):
    target, processor, expected = Trigram.random(0), ban_the_sum(), []
    for output in itertools.product(range(3), repeat=5):
        text, chance = [2, 2], 1
        for token in output:
            logits = np.where(np.arange(3) == sum(text) % 3, -np.inf, target.table[*text[-2:]])
            text, chance = [*text, token], chance * expected_probs(logits)[token]
        expected.append(chance)

    def text_of(key):
        state = init(key, target, drafter, [2, 2], max_new_tokens=5, processor=processor)
        state = jax.lax.fori_loop(0, 5, lambda _, s: decode_step(target, drafter, s)[0], state)
        return state.tokens[2:] @ 3 ** jnp.arange(4, -1, -1)

    assert_distributed(jax.jit(jax.vmap(text_of))(jax.random.split(KEY, 4000)), expected)


def test_a_drafter_equal_to_the_target_loses_no_draft():
    target = Trigram.random(0)
    processor = processors.chain(ban_the_sum(), processors.penalties(frequency=0.3))
    result = generate(
        KEY, target, ModelDrafter(target), [1], processor=processor, max_new_tokens=40
    )
    assert result.mean_accepted_length == 5


@pytest.mark.slow
def test_the_assertions_apply_the_processor():
    arguments = Trigram.random(0), ModelDrafter(Trigram.random(1), 2), [1]
    testing.assert_matches_distribution(*arguments, processor=ban_the_sum())
    assert testing.assert_greedy_matches_plain(*arguments, processor=ban_the_sum()) == []


@pytest.mark.slow
def test_a_sequence_that_is_set_aside_gets_its_state_back(monkeypatch):
    target = models.Llama(models.LlamaConfig(50, 8, 8, 1, 1, 1, 16), rngs=nnx.Rngs(0))
    prompts, replayed = [[1, 2], [3], [4]], []
    processor = ban_the_sum(target.vocab_size)

    def only_the_sum(logits, context):
        return jnp.where(processor(logits, context) > -jnp.inf, -jnp.inf, 0)

    def admit(scheduler, num_tokens, admit=Scheduler.admit):
        seats = admit(scheduler, num_tokens)
        replayed.extend(len(seat.request.output) for seat in seats)
        return seats

    monkeypatch.setattr(Scheduler, "admit", admit)
    page = 64 * sum(x[0, 0].nbytes for x in jax.tree.leaves(target.init_cache(1)))
    forced = processors.stateful(
        processor.init, lambda total, token: total + token + 1, only_the_sum
    )
    options = {"max_new_tokens": 200, "stop_tokens": [], "cache_bytes": 5 * page, "batch_size": 3}
    results = generate(KEY, target, None, prompts, processor=[forced, None, forced], **options)
    assert max(replayed) > 0
    for prompt, result in zip(prompts[::2], results[::2], strict=True):
        totals = sum(prompt) + np.cumsum([0, *result.tokens[:-1]]) + np.arange(200)
        assert result.tokens == (totals % target.vocab_size).tolist()


def test_a_reduced_vocabulary_is_processed_by_the_targets_ids():
    context, logits = Context(jnp.zeros(2, int), 1, 1), jnp.array([1.0, 2.0])
    guide = Cursor(processors.logit_bias({3: 4, 0: -np.inf, 2: -np.inf}, 4), context, 4)
    assert guide.process(logits, jnp.array([0, 3])).tolist() == [-np.inf, 6]
    assert guide.process(logits, jnp.array([0, 2])).tolist() == [1, 2]


def test_a_minimum_length_holds_back_the_callers_stop_tokens():
    target, options = Trigram(np.tile(np.float32([0, 0, 9]), (3, 3, 1))), {"stop_tokens": [2]}
    each = [processors.min_length(count) for count in (0, 6)]
    results = generate(KEY, target, Fixed(jnp.array([1, 2])), [[1]] * 2, processor=each, **options)
    assert [(len(r.tokens), r.finish) for r in results] == [(n, Finish.STOP_TOKEN) for n in (1, 7)]


def test_a_closure_is_neither_compiled_again_nor_stale(caplog):
    target, bias = Trigram.random(0), np.zeros(3, np.float32)

    def first_token(processor):
        options = {"processor": processor, "max_new_tokens": 1, "sampling": Sampling(0.0)}
        return generate(KEY, target, None, [1], **options).tokens[0]

    def favour(size):
        return lambda logits, _: logits + size * jnp.asarray(bias)

    bias[0], kept = 1, favour(99.0)
    tokens = [first_token(kept)]
    with jax.log_compiles():
        bias[1] = 2
        tokens += [first_token(kept), first_token(favour(-99.0))]
    assert tokens == [0, 1, 2]
    assert "Compiling jit(advance)" not in caplog.text
    with jax.log_compiles():
        assert first_token(lambda logits, _: logits.at[1].set(99)) == 1
    assert "Compiling jit(advance)" in caplog.text


def test_closures_share_code_only_if_they_compute_alike():
    def code(function):
        return jax.tree.structure(convert(function, jnp.zeros(3))[0])

    def in_a_branch(size):
        return lambda x: jax.lax.cond(x[0] > 0, lambda: x + np.full(3, size), lambda: x)

    def in_python(size):
        return lambda x: jax.pure_callback(lambda x: x + size, x, x)

    def noisy(seed):
        key = jax.random.key(seed)
        return lambda x: x + jax.random.normal(key, (3,))

    assert code(noisy(0)) == code(noisy(1))
    assert code(in_python(1)) != code(in_python(2))
    for function in noisy(1), in_a_branch(1.0), in_a_branch(2.0):
        converted = convert(function, jnp.zeros(3))[0]
        np.testing.assert_allclose(call(converted, jnp.ones(3)), function(jnp.ones(3)), 1e-6)


call = jax.jit(lambda function, x: function(x))


def test_a_state_that_changes_shape_is_named():
    growing = processors.stateful(lambda _: jnp.zeros(1), jnp.append, lambda logits, _: logits)
    with pytest.raises(ValueError, match=r"must keep its shapes, \[1\]; got \[2\]"):
        generate(KEY, Trigram.random(0), None, [1], processor=growing)
