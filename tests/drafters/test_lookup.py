import jax
import jax.numpy as jnp
from hypothesis import given
from hypothesis import strategies as st

from jaxspec import NGramDrafter, PromptCache, Sampling, SuffixDrafter, generate
from tests.toy import Trigram

KEY = jax.random.key(0)


@jax.jit
def look_up(drafter, tokens, length):
    return drafter.propose(KEY, (), tokens, length, Sampling())[0].tokens


def drafts(drafter, text):
    return look_up(drafter, jnp.array(text + [-1] * (40 - len(text))), len(text)).tolist()


def holding(*texts, max_tokens=256):
    drafter = SuffixDrafter(3, max_tokens=max_tokens)
    for prompt, output in texts:
        drafter.remember(prompt, output)
    return drafter


def test_the_longest_match_wins_and_equal_ones_vote():
    drafter = holding(
        ([1, 2], [3, 4, 5]), ([1, 2], [3, 6, 7]), ([1, 2], [3, 6, 8]), ([0, 1, 2], [9])
    )
    assert drafts(drafter, [1, 2])[:2] == [3, 6]
    assert drafts(drafter, [20]) == [-1] * 3
    assert drafts(holding(([1, 2], [3]), ([0, 1, 2], [9])), [0, 1, 2]) == [9, -1, -1]
    assert drafts(drafter, [7, 7, 7, 1, 2, 5, 5, 5, 7, 7, 7, 1, 2]) == [5] * 3


def test_a_prompts_own_answer_is_found_behind_a_shared_template():
    template = list(range(100, 106))
    drafter = holding(*(([n] * 12 + template, [n, n + 1]) for n in range(12)), max_tokens=4096)
    assert drafts(drafter, [2] * 12 + template) == [2, 3, -1]


@given(texts=st.lists(st.lists(st.integers(0, 9), max_size=300), max_size=4))
def test_the_store_is_bounded_and_keeps_the_newest_text(texts):
    drafter = holding(*(([0], text) for text in texts), ([11], [12, 13, 14, 15]))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(drafter)) == 20 * 256 + 8
    assert drafts(drafter, [11, 12]) == [13, 14, 15]


def test_generate_fills_the_store_between_slots_and_calls_and_the_text_stays_the_same():
    target, drafter, cache = Trigram.random(0, size=40), SuffixDrafter(4), PromptCache()
    keys, prompts, options = [KEY] * 2, [[1, 2, 3, 4]] * 2, {"max_new_tokens": 20, "batch_size": 1}
    first, second = generate(keys, target, drafter, prompts, prompt_cache=cache, **options)
    third, _ = generate(keys, target, drafter, prompts, prompt_cache=cache, **options)
    alone, _ = generate(keys, target, NGramDrafter(4), prompts, **options)
    assert first.tokens == second.tokens == third.tokens == alone.tokens
    assert (first.num_steps > 15, second.num_steps, third.num_steps) == (True, 4, 4)
    assert third.num_cached > 0
