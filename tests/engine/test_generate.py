import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import (
    Finish,
    ModelDrafter,
    NGramDrafter,
    SampledTree,
    Sampling,
    Status,
    TopKTree,
    generate,
    processors,
    sample,
)
from jaxspec.engine.runner import Runner
from tests.support import assert_distributed
from tests.toy import Ragged, Trigram

KEY = jax.random.key(0)
TARGET, COUNTER = Trigram.random(0, size=7), Trigram.counting()
SMALL = Trigram(TARGET.table + Trigram.random(1, size=7).table / 2)


@pytest.mark.parametrize(
    ("drafter", "implementation"),
    [
        (None, "xla"),
        (NGramDrafter(), "interpret"),
        (ModelDrafter(SMALL), "triton"),
        (ModelDrafter(SMALL, sampled=False), "xla"),
    ],
    ids=["none", "ngram", "sampled-triton", "argmax"],
    indirect=["implementation"],
)
@pytest.mark.slow_repeats
def test_target_only_text_is_that_of_plain_sampling(implementation, drafter):
    sampling, text = Sampling(0.6, top_p=0.95), [3, 1]
    for position in range(2, 18):
        logits = TARGET.table[text[-2], text[-1]]
        text.append(int(sample(KEY, logits, sampling, position=position)))
    options = {"sampling": sampling, "method": "target_only", "implementation": implementation}
    result = generate(KEY, TARGET, drafter, text[:2], max_new_tokens=16, **options)
    assert result.tokens == text[2:]
    assert (result.num_accepted > 0) == (drafter is not None)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("token", {"num_drafts": 3}),
        ("block", {"num_drafts": 3}),
        ("target_only", {"tree": TopKTree(2, 2, 5)}),
        ("recursive", {"tree": SampledTree((2, 2))}),
        ("traversal", {"tree": SampledTree((2, 2))}),
    ],
)
@pytest.mark.slow_repeats
def test_whole_texts_have_the_targets_distribution_under_filters_and_penalties(method, options):
    target, drafter = Trigram.random(0), ModelDrafter(Trigram.random(1), **options)
    settings = {"temperature": 1.2, "top_p": 0.85}
    results = generate(
        KEY,
        target,
        drafter if drafter.tree else Ragged(drafter),
        [[1, 0]] * 6000,
        max_new_tokens=4,
        capacity=12,
        sampling=Sampling(**settings),
        processor=processors.penalties(frequency=0.4),
        method=method,
    )
    outcomes = np.ravel_multi_index(np.transpose([result.tokens for result in results]), (3,) * 4)
    assert_distributed(outcomes, target.text_probs([1, 0], 4, frequency=0.4, **settings))
    assert {result.num_steps for result in results} >= {2, 3}


def test_each_sequence_of_a_ragged_batch_has_its_own_limits():
    results = generate(
        KEY,
        COUNTER,
        ModelDrafter(COUNTER),
        [[0], [5, 6, 7], np.array([1, 2]), [4]],
        max_new_tokens=[3, 9, 9, 0],
        stop_tokens=[[], [1, 2], [4], []],
    )
    assert [result.tokens for result in results] == [[1, 2, 3], [8, 9, 0, 1], [3, 4], []]
    reasons = [Finish.LENGTH, Finish.STOP_TOKEN, Finish.STOP_TOKEN, Finish.LENGTH]
    assert [result.finish for result in results] == reasons


@pytest.mark.slow
def test_a_sequence_does_not_depend_on_its_batch_or_budget():
    drafter, sampling = ModelDrafter(SMALL), Sampling(1.2, top_k=5)
    alone = generate(
        jax.random.key(7), TARGET, drafter, [1, 2], sampling=sampling, max_new_tokens=40
    )
    batch = generate(
        [jax.random.key(seed) for seed in range(4, 12)],
        TARGET,
        drafter,
        [[6] * (1 + 20 * row) if row != 3 else [1, 2] for row in range(8)],
        sampling=[sampling if row == 3 else Sampling(row / 4) for row in range(8)],
        max_new_tokens=31,
    )
    assert batch[3].tokens == alone.tokens[:31]


def test_one_key_gives_equal_prompts_different_texts():
    first, second = generate(KEY, TARGET, None, jnp.ones((2, 1), int), max_new_tokens=20)
    assert first.tokens != second.tokens


def test_no_prompts_give_no_results():
    assert (
        generate(KEY, TARGET, None, []) == generate(KEY, TARGET, None, np.ones((0, 3), int)) == []
    )


def test_a_list_of_keys_equals_their_array_and_compiles_nothing_for_its_length(caplog):
    keys = jax.random.split(KEY, 70)
    listed, options = list(keys), {"max_new_tokens": 2, "batch_size": 64}
    expected = generate(keys, TARGET, None, [[1]] * 70, **options)
    generate(listed[:2], TARGET, None, [[1]] * 2, **options)
    with jax.log_compiles():
        assert generate(listed, TARGET, None, [[1]] * 70, **options) == expected
    assert "Compiling" not in caplog.text


def test_the_callers_arrays_survive_donation():
    keys, sampling = jax.random.split(KEY), Sampling(jnp.ones(2))
    runs = [generate(keys, TARGET, None, [[1], [1]], sampling=sampling) for _ in range(2)]
    assert runs[0] == runs[1]


def test_the_targets_own_limits_are_the_defaults():
    target = Trigram.counting(max_length=6, stop_tokens=(3,))
    stopped = generate(KEY, target, NGramDrafter(), [0])
    assert (stopped.tokens, stopped.finish) == ([1, 2, 3], Finish.STOP_TOKEN)
    full = generate(KEY, target, NGramDrafter(), [0], stop_tokens=[], max_new_tokens=10**12)
    assert (full.tokens, full.finish) == ([1, 2, 3, 4, 5], Finish.CACHE_FULL)


def test_a_bad_target_row_is_reported_and_spares_the_batch():
    target = Trigram.counting()
    target.table[:, 2] = np.nan
    with pytest.warns(RuntimeWarning, match=r"sequences \[1\] ended early"):
        good, bad = generate(KEY, target, None, [[5], [0]], max_new_tokens=4)
    assert (good.tokens, good.status) == ([6, 7, 8, 9], Status.CLEAN)
    assert (bad.tokens, bad.finish, bad.status) == ([1, 2], Finish.BAD_TARGET_ROW, 4)


def test_streaming_delivers_each_step():
    seen = []
    options = {"max_new_tokens": [5, 2], "stream": lambda *event: seen.append(event)}
    generate(KEY, COUNTER, ModelDrafter(COUNTER, 2), [[0], [6]], **options)
    assert seen == [(0, [1, 2, 3]), (1, [7, 8]), (0, [4, 5])]


def test_the_progress_bar_fills_when_a_stop_token_ends_the_text(capsys):
    generate(KEY, COUNTER, None, [0], max_new_tokens=50, stop_tokens=[3], progress=True)
    assert "50/50" in capsys.readouterr().err


def test_the_loop_stays_on_the_device(monkeypatch):
    visits, advance = [], Runner.advance
    monkeypatch.setattr(Runner, "advance", lambda *a: visits.append(1) or advance(*a))
    assert generate(KEY, COUNTER, None, [0], max_new_tokens=100, progress=True).num_steps == 100
    assert len(visits) <= 5


def test_similar_calls_compile_nothing(caplog):
    generate(KEY, TARGET, ModelDrafter(SMALL), [1, 2, 3], max_new_tokens=10)
    options = {"sampling": Sampling(0, 3, 0.9, 0.1), "stop_tokens": [2, 4], "max_new_tokens": 77}
    with jax.log_compiles():
        generate(KEY, SMALL, ModelDrafter(TARGET), [4] * 40, stream=lambda *_: None, **options)
        assert "Compiling" not in caplog.text
        generate(KEY, TARGET, None, [1], capacity=13)
        assert "Compiling" in caplog.text


@pytest.mark.slow
def test_64_bit_mode_changes_nothing():
    expected = generate(KEY, TARGET, ModelDrafter(SMALL), [1, 2, 3], max_new_tokens=10)
    with jax.enable_x64(True):
        assert generate(KEY, TARGET, ModelDrafter(SMALL), [1, 2, 3], max_new_tokens=10) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts": [[1], []]}, r"prompts\[1\] must have at least one token"),
        ({"prompts": "text"}, "prompt must be a list of token ids"),
        ({"prompts": ["some", "text"]}, "prompt must be a list of token ids"),
        ({"max_new_tokens": [1, 2, 3]}, "one entry for each of 2 prompts; got 3"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be an integer"),
        ({"stop_tokens": [10]}, "stop_tokens must hold ids from 0 to 9; got 10"),
        ({"sampling": Sampling(jnp.ones(3))}, r"temperature must be a scalar or have shape \(2,\)"),
        ({"key": jax.random.split(KEY, 3)}, r"key must have shape \[2\]; got \[3\]"),
        ({"drafter": object()}, "must be pytrees of arrays; got a <class 'object'>"),
        ({"target": "gpt2"}, "must be a model; got the name 'gpt2'. Use models.load"),
        ({"target": jnp.sin}, "must be a jaxspec.Model; .* lacks `vocab_size`. .*adapters"),
        ({"drafter": ModelDrafter("gpt2")}, "must be pytrees of arrays; got a <class 'str'>"),
        ({"drafter": COUNTER}, "Wrap a model in jaxspec.ModelDrafter"),
        ({"n": 0}, "n must be an integer, 1 or more"),
        ({"batch_size": 0}, "batch_size must be an integer, 1 or more"),
        ({"prompt_cache": {}}, "prompt_cache must be a jaxspec.PromptCache"),
        ({"method": "best"}, "method must be one of"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        generate(
            **{"key": KEY, "target": COUNTER, "drafter": None, "prompts": [[1], [2]]} | changes
        )


def test_some_prompts_may_have_no_processor():
    options = {"max_new_tokens": 9, "processor": [None, processors.logit_bias({2: 99.0}, 7)]}
    keys = jax.random.split(KEY)
    plain, biased = generate(keys, TARGET, None, [[1], [1]], **options)
    assert biased.tokens == [2] * 9
    assert plain == generate(keys[0], TARGET, None, [1], max_new_tokens=9)
