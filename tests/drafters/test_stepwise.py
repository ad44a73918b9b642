import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec import (
    ModelDrafter,
    NGramDrafter,
    SampledTree,
    Sampling,
    Status,
    TopKTree,
    adapters,
    generate,
)
from tests.support import assert_distributed
from tests.toy import Trigram

KEY = jax.random.key(0)


@jax.jit
def look_up(drafter, tokens, length):
    return drafter.propose(KEY, (), tokens, length, Sampling())[0].tokens


def ngram_drafts(text, **options):
    padded = jnp.array(text + [-1] * (12 - len(text)))
    return look_up(NGramDrafter(3, **options), padded, len(text)).tolist()


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1], [-1, -1, -1]),
        ([1, 2, 3], [-1, -1, -1]),
        ([1, 2, 7, 8, 9, 2, 5, 1, 2], [7, 8, 9]),  # the longest match
        ([2, 7, 8, 2, 5, 6, 9, 2], [5, 6, 9]),  # then the latest
        ([4, 5, 4], [5, 4, 5]),  # a loop goes on
    ],
)
def test_ngram_lookup(text, drafts):
    assert ngram_drafts(text) == drafts


@settings(max_examples=100)
@given(text=st.lists(st.integers(0, 2), min_size=1, max_size=12))
def test_ngram_lookup_equals_a_plain_search(text):
    ends = [
        end
        for n in (3, 2)
        for end in range(len(text) - 1, n - 1, -1)
        if text[end - n : end] == text[-n:]
    ]
    expected = (text[ends[0] :] * 3)[:3] if ends else [-1] * 3
    assert ngram_drafts(text, min_ngram=2, max_ngram=3) == expected


@pytest.mark.parametrize("method", ["token", "target_only"])
def test_a_model_that_drafts_for_itself_is_always_accepted(method):
    model = Trigram.random(0, size=7)
    result = generate(KEY, model, ModelDrafter(model, 3), [2], max_new_tokens=40, method=method)
    assert (result.num_steps, result.num_accepted, result.mean_accepted_length) == (10, 30, 4)


def test_an_argmax_drafter_ignores_the_temperature_and_claims_no_sampling():
    model = Trigram.random(0, size=7)
    drafter, tokens = ModelDrafter(model, 2, sampled=False), jnp.array([2, 5, -1, -1])
    state = drafter.init(tokens[:2], jnp.int32(2), 4)
    draft, _ = drafter.propose(KEY, state, tokens, jnp.int32(2), Sampling(temperature=100.0))
    first = np.argmax(model.table[2, 5])
    assert draft.tokens.tolist() == [first, np.argmax(model.table[5, first])]
    assert draft.sampling is None


@pytest.mark.parametrize("tree", [None, TopKTree(2, 2, 4), SampledTree((2, 1))])
@pytest.mark.slow_repeats
def test_a_draft_model_that_gives_nan_only_costs_speed_and_shows_in_the_status(tree):
    broken = ModelDrafter(Trigram(np.full((10, 10, 10), np.nan, np.float32)), tree=tree)
    result = generate(KEY, Trigram.counting(), broken, [0], max_new_tokens=4)
    assert (result.tokens, result.num_accepted) == ([1, 2, 3, 4], 0)
    assert result.status == Status.BAD_DRAFT_PROBABILITY


def test_a_draft_model_with_a_shorter_context_stops_drafting():
    drafter = ModelDrafter(Trigram.counting(max_length=4), 2)
    result = generate(KEY, Trigram.counting(), drafter, [0], max_new_tokens=9)
    assert (result.tokens, result.num_drafted, result.num_accepted) == ([*range(1, 10)], 3, 3)


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="num_drafts must be an integer, 1 or more; got 0"):
        ModelDrafter(Trigram.counting(), 0)
    with pytest.raises(ValueError, match="max_ngram must be an integer, 3 or more; got 2"):
        NGramDrafter(min_ngram=3, max_ngram=2)


def test_an_unsure_drafter_stops_before_its_draft_and_saves_its_passes():
    passes, table = [], np.array(Trigram.counting().table)
    table[:, 4] = 0  # after 4, anything may come

    def bigram(tokens):
        jax.debug.callback(lambda: passes.append(None))
        return jnp.asarray(table[0])[tokens]

    drafter = ModelDrafter(adapters.recomputing(bigram), 6, min_confidence=0.5)
    text = jnp.array([1, 2, *[-1] * 8])
    state = drafter.init_cache(10)
    draft, _ = jax.jit(drafter.propose)(KEY, state, text, 2, Sampling())
    assert (draft.tokens.tolist(), draft.faulty.item()) == ([3, 4, -1, -1, -1, -1], False)
    assert len(passes) == 3
    with pytest.raises(ValueError, match="min_confidence must be from 0 to 1; got 2"):
        ModelDrafter(drafter.model, min_confidence=2)


@pytest.mark.slow
def test_texts_drafted_with_early_stops_have_the_targets_distribution():
    target, drafter = Trigram.random(0), ModelDrafter(Trigram.random(1), 3, min_confidence=0.55)
    results = generate(KEY, target, drafter, [1], n=8000, max_new_tokens=4, capacity=5)
    texts = np.ravel_multi_index(np.transpose([result.tokens for result in results]), (3,) * 4)
    assert_distributed(texts, target.text_probs([1], 4))
    assert len({result.num_drafted / result.num_steps for result in results}) > 3
