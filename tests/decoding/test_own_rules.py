import jax
import jax.numpy as jnp
import pytest

from jaxspec import Finish, ModelDrafter, Tree, Verdict, generate, sample, testing, verify
from jaxspec.decoding.own_rules import checked_verdict
from tests.toy import Trigram

KEY = jax.random.key(0)


def leviathan(key, draft, logits, sampling):
    return verify(key, draft.tokens, logits, draft.logits, sampling=sampling, method="token")


def credulous(key, draft, logits, sampling):
    tokens = jax.vmap(sample, (0, 0, None))(jax.random.split(key, len(logits)), logits, sampling)
    return Verdict.from_decisions(draft.tokens, draft.tokens >= 0, tokens)


@pytest.mark.slow
def test_the_assertion_tells_an_exact_rule_from_a_biased_one():
    models = Trigram.random(0), ModelDrafter(Trigram.random(1), 2)
    testing.assert_matches_distribution(*models, [1], method=leviathan)
    with pytest.raises(AssertionError, match="does not have the target's distribution"):
        testing.assert_matches_distribution(*models, [1], method=credulous)


def test_a_rule_keeps_stops_budgets_and_streaming():
    target, streamed = Trigram.counting(), [[], []]
    options = {"stop_tokens": [3], "max_new_tokens": 5, "method": credulous}
    results = generate(
        KEY,
        target,
        ModelDrafter(target),
        [[0], [5]],
        stream=lambda i, new: streamed[i].extend(new),
        **options,
    )
    assert [result.tokens for result in results] == streamed == [[1, 2, 3], [6, 7, 8, 9, 0]]
    assert [result.finish for result in results] == [Finish.STOP_TOKEN, Finish.LENGTH]


def test_a_changed_value_is_used_and_compiles_nothing(caplog):
    target, settings = Trigram.counting(), {}

    def first_few(key, draft, logits, sampling):
        accepted = jnp.arange(len(draft.tokens)) < settings["count"]
        return Verdict.from_decisions(draft.tokens, accepted, logits.argmax(1))

    def num_steps(count, method):
        settings["count"] = count
        options = {"max_new_tokens": 6, "method": method}
        return generate(KEY, target, ModelDrafter(target), [0], **options).num_steps

    with jax.log_compiles():
        assert num_steps(0, first_few) == 6
    assert "Compiling jit(advance)" in caplog.text
    caplog.clear()
    with jax.log_compiles():
        assert num_steps(1, first_few) == 3
        assert num_steps(2, lambda *arguments: first_few(*arguments)) == 2
    assert "Compiling jit(advance)" not in caplog.text


@pytest.mark.parametrize(
    ("tokens", "count", "path", "expected"),
    [
        ([2, 3, 0, -1], 2, [0, 2, 3, -1], ([2, 3, -1, -1], [0, 2, 3, -1], 4)),  # after a bad row
        ([1, 0, 0, 0], 1, [0, 1, 2, 3], ([1, 0, -1, -1], [0, 1, -1, -1], 0)),
        ([1, 2, 3, 0], 3, [0, 1, 2, 3], ([1, 2, -1, -1], [0, 1, -1, -1], 0)),  # across the tree
        ([4, 0, -1, -1], 1, [0, 1, -1, -1], ([4, -1, -1, -1], [0, -1, -1, -1], 0)),  # no draft
        ([5, -1, -1, -1], 0, [0, -1, -1, -1], ([-1] * 4, [0, -1, -1, -1], 4)),
        ([-1] * 4, 9, [-1] * 4, ([-1] * 4, [0, -1, -1, -1], 4)),
    ],
)
def test_a_verdict_is_cut_to_what_the_caches_hold(tokens, count, path, expected):
    logits, tree = jnp.zeros((4, 5)).at[3, 0].set(jnp.nan), Tree.from_parents([-1, 0, 0, 2])
    verdict = checked_verdict(Verdict(tokens, count, path, 0), jnp.array([1, 2, 3]), tree, logits)
    assert (verdict.tokens.tolist(), verdict.path.tolist(), verdict.status) == expected


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"must return a jaxspec\.Verdict; got a tuple"):
        generate(KEY, Trigram.counting(), None, [0], method=lambda *_: ())
    with pytest.raises(ValueError, match=r"accepted must be 2 booleans; got float32\[2\]"):
        Verdict.from_decisions([1, 2], [0.5, 0.5], [0, 0, 0])
