"""`num_drafts="auto"`: the choice of a length, with no device, and the text under any choices."""

import collections
import itertools

import jax
import numpy as np
import pytest

from jaxspec import (
    ModelDrafter,
    NGramDrafter,
    PromptCache,
    Thresholds,
    TopKTree,
    decode_step,
    generate,
    init,
    models,
)
from jaxspec.decoding.lengths import lengths_for
from jaxspec.engine.pacing import Pacer
from tests.checkpoints import FIXTURES
from tests.support import slow
from tests.toy import Trigram

KEY, LENGTHS = jax.random.key(0), (0, 1, 2, 4, 8)


def share_of_best(pacer, chance, per_draft, batch, num_steps=600):
    """Runs a pacer on a simulated machine, whose times are noisy and whose first runs stall."""
    random, tokens, seconds, runs = np.random.default_rng(0), 0, 0, collections.Counter()
    while num_steps > 0:
        length, count = pacer.choose()
        count = min(count, 16)
        accepted = np.minimum(random.geometric(1 - chance, count * batch) - 1, length)
        taken = count * (1 + per_draft * length) * random.lognormal(0, 0.03)
        pacer.record(length, count, taken + {0: 30, 1: 6}.get(runs[length], 0), accepted)
        tokens, seconds = tokens + count + accepted.sum() / batch, seconds + taken
        num_steps, runs[length] = num_steps - count, runs[length] + 1
    best = max((1 - chance ** (n + 1)) / (1 - chance) / (1 + per_draft * n) for n in range(9))
    return tokens / seconds / best


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("per_draft", [0.01, 0.15, 0.5])
@pytest.mark.parametrize("chance", [0, 0.4, 0.7, 0.9])
def test_the_pacer_comes_near_the_best_fixed_length(chance, per_draft, batch):
    assert share_of_best(Pacer(LENGTHS), chance, per_draft, batch) > (0.9 if chance else 0.96)


def test_two_misses_in_the_first_three_steps_do_not_end_drafting():
    pacer, costs, accepted = Pacer(LENGTHS), {0: 1.0, 2: 1.8}, iter([0, 0, 0, 0, 2, 0])
    for _ in range(6):  # steps so slow that a run has just one
        length, _ = pacer.choose()
        pacer.record(length, 1, costs[length], np.array([next(accepted)]))
    assert pacer.choose()[0] > 0


def test_a_long_rest_does_not_make_a_useless_drafter_look_good():
    pacer, drafting = Pacer(LENGTHS), []
    for _ in range(60):
        length, count = pacer.choose()
        count = min(count, 64)
        pacer.record(length, count, count * (1 + 0.15 * length), np.zeros(count, int))
        drafting.append(length > 0)
    assert any(drafting[20:]), "it never looked again"
    assert not any(map(all, itertools.pairwise(drafting[20:])))


def test_the_pacer_follows_a_drafter_that_turns_good_and_then_useless():
    pacer = Pacer(LENGTHS)
    shares = [share_of_best(pacer, chance, 0.15, 4, 1500) for chance in (0, 0.8, 0)]
    assert min(shares) > 0.9


def test_the_lengths_keep_within_what_can_be_rolled_back():
    drafter = NGramDrafter("auto")
    assert lengths_for(Trigram.random(0), drafter) == LENGTHS
    assert lengths_for(Trigram.random(0, max_rollback=3), drafter) == (0, 1, 2, 3)


def drafting_itself(target):
    return ModelDrafter(target, "auto")


def with_eagle(target):
    return models.load_drafter(FIXTURES / "eagle3", target, num_drafts="auto")


@pytest.mark.parametrize("make_drafter", [drafting_itself, slow(with_eagle)])
def test_the_text_is_that_of_plain_decoding_whatever_is_chosen(make_drafter, monkeypatch):
    choices = itertools.cycle([(0, 19), (2, 1), (0, 1), (2, 2)])
    monkeypatch.setattr(Pacer, "choose", lambda _: next(choices))
    target, cache = models.load(FIXTURES / "qwen3"), PromptCache()
    drafter, prompts = make_drafter(target), [[1], [2, 3, 4], [5] * 9]
    options = {"max_new_tokens": [45, 9, 30], "stop_tokens": [], "logprobs": True, "batch_size": 2}
    for _ in range(2):
        results = generate(
            KEY, target, drafter, prompts, prompt_cache=cache, **options, capacity=128
        )
        plain = generate(KEY, target, None, prompts, **options, capacity=128)
        for result, expected in zip(results, plain, strict=True):
            assert result.tokens == expected.tokens
            np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-4)
        assert sum(result.num_drafted for result in results) > 0
        if make_drafter is drafting_itself:  # it caught up, so only the budget cuts it short
            assert all(result.num_drafted - result.num_accepted < 2 for result in results)
        prompts = [
            [*prompt, *result.tokens] for prompt, result in zip(prompts, results, strict=True)
        ]
    assert min(result.num_cached for result in results) > 5


def test_a_call_reports_its_speedup_and_a_pure_step_takes_four_drafts():
    target, drafter = Trigram.counting(), NGramDrafter("auto")
    result = generate(KEY, target, drafter, list(range(10)), max_new_tokens=30)
    assert (result.tokens, result.speedup > 0, result.num_accepted > 0) == (
        [*range(10)] * 3,
        True,
        True,
    )
    state = init(KEY, target, drafter, [1], max_new_tokens=9)
    assert jax.eval_shape(lambda: decode_step(target, drafter, state))[1].tokens.shape == (5,)


def test_what_would_let_timing_change_the_text_is_refused():
    target = Trigram.random(0)
    for options in {"method": "block"}, {"lossy": Thresholds(0.5, 0.5)}:
        with pytest.raises(ValueError, match='"auto" needs exact "target_only"'):
            generate(KEY, target, ModelDrafter(target, "auto"), [1], **options)
    with pytest.raises(ValueError, match="are for a chain; got a tree"):
        ModelDrafter(target, "auto", tree=TopKTree())
    with pytest.raises(ValueError, match="an integer or \"auto\"; got 'fast'"):
        NGramDrafter("fast")
