import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import Sampling, Tree, decode_step, generate, init, processors
from jaxspec.decoding.processing import process_nodes
from jaxspec.processors import Context
from tests.support import expected_probs
from tests.toy import Fixed, Trigram

KEY, GREEDY = jax.random.key(0), Sampling(0.0)


def first_step(target, drafts, prompt, processor, implementation):
    @jax.jit
    def run(drafter):
        state = init(
            KEY, target, drafter, prompt, max_new_tokens=9, sampling=GREEDY, processor=processor
        )
        return decode_step(target, drafter, state, implementation=implementation)[1].tokens

    return run(Fixed(jnp.array(drafts))).tolist()


def test_penalties_count_the_drafts(implementation):
    target = Trigram(np.tile(np.float32([2, 1.5]), (2, 2, 1)))
    penalty = processors.penalties(frequency=1.0)
    assert first_step(target, [0, 0], [1], penalty, implementation) == [0, 1, -1]


def test_a_banned_pair_is_seen_in_the_row_after_its_first_token(implementation):
    def ban(logits, context):
        return logits.at[6].add(jnp.where(context.tokens[context.length - 1] == 5, -9, 0))

    target = Trigram(np.exp(Trigram.counting().table))
    assert first_step(target, [5, 6], [4], ban, implementation) == [5, 0, -1]


def test_each_node_sees_its_own_path_alone():
    def show(logits, context):
        return jnp.append(context.tokens, context.length).astype(jnp.float32)

    committed, tree = Context(jnp.array([9, 8, -1, -1]), 2, 1), Tree.from_parents([-1, 0, 0, 2])
    seen = process_nodes(show, jnp.zeros((4, 5)), jnp.array([8, 1, 2, 3]), tree, committed)
    assert seen.tolist() == [[9, 8, -1, -1, 2], [9, 8, 1, -1, 3], [9, 8, 2, -1, 3], [9, 8, 2, 3, 4]]


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        (processors.penalties(repetition=2.0), [2, -8, 4, 4]),
        (processors.penalties(repetition=2.0, count_prompt=True), [2, -8, 2, 4]),
        (processors.penalties(frequency=1.0, presence=0.5), [1.5, -5.5, 4, 4]),
        # 4 / 2 - 2.5, -4 * 2 - 1.5, and the prompt's 4 / 2.
        (
            processors.penalties(repetition=2.0, frequency=1.0, presence=0.5, like_vllm=True),
            [-0.5, -9.5, 2, 4],
        ),
        (processors.penalties(repetition=2.0, frequency=1.0, presence=0.5), [0.75, -11, 4, 4]),
        (
            processors.chain(
                processors.logit_bias({0: 2, 3: -np.inf}, 4), processors.penalties(repetition=2.0)
            ),
            [3, -8, 4, -np.inf],
        ),
    ],
)
def test_known_answers(processor, expected):
    context = Context(jnp.array([2, 0, 1, 0, -1]), 4, 1)
    assert processor(jnp.array([4.0, -4, 4, 4]), context).tolist() == expected


@pytest.mark.parametrize("logprobs", [True, "sampled"])
def test_each_prompt_has_its_own_processor_and_logprobs(logprobs):
    target, drafter = Trigram.random(0), Fixed(jnp.array([1, 1]))
    bans = [processors.logit_bias({token: -np.inf}, 3) for token in (0, 2)]
    options = {
        "processor": bans,
        "logprobs": logprobs,
        "sampling": Sampling(2.0),
        "max_new_tokens": 20,
    }
    for banned, result in zip(
        (0, 2), generate(KEY, target, drafter, [[1, 1]] * 2, **options), strict=True
    ):
        assert (banned in result.tokens, result.num_accepted > 0) == (False, True)
        rows = target.table[[1, 1, *result.tokens[:-2]], [1, *result.tokens[:-1]]]
        if logprobs == "sampled":
            rows = np.where(np.arange(3) == banned, -np.inf, rows / 2)
        expected = [
            expected_probs(row)[token] for row, token in zip(rows, result.tokens, strict=True)
        ]
        np.testing.assert_allclose(np.exp(result.logprobs), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: processors.penalties(repetition=0),
            "repetition must be one finite number above 0",
        ),
        (lambda: processors.logit_bias({4: 1.0}, 4), "biases must hold ids from 0 to 3"),
        (lambda: processors.logit_bias({1: np.nan}, 4), "biases must be finite or -inf"),
        (lambda: processors.after("</think>", print), "tokens must be a list of token ids"),
        (lambda: processors.after([], print), "tokens must have at least one token"),
        (lambda: processors.chain(0.5), "processor must be a function"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
