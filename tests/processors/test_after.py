import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import ModelDrafter, generate, processors
from jaxspec.decoding.processing import state_after
from jaxspec.processors import Context
from tests.toy import Trigram


@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [
        ([0], [1, 1], [0, 0]),
        ([0], [1, 1, 1, 2, 5, 6], [11, 5]),
        ([0], [1, 1, 2, 1, 1, 2], [4, 4]),
        ([1], [1, 2, 5], [5, 3]),
        ([1, 1, 2], [5], [5, 3]),
        ([1, 1, 2, 0], [5], [0, 0]),
    ],
    ids=["not yet", "a false start", "twice", "across", "ends the prompt", "an earlier turn"],
)
def test_the_processor_sees_only_what_follows_the_run(prompt, output, expected):
    def show(logits, context):
        return jnp.float32([context.state, context.prompt_length])

    processor = processors.after([1, 1, 2], processors.stateful(lambda _: 0, jnp.add, show))
    text = prompt + output
    context = Context(jnp.array(text + [-1] * (7 - len(text))), len(text), len(prompt))
    context = context._replace(state=state_after(processor, context))
    assert processor(jnp.zeros(2), context).tolist() == expected


def test_each_prompt_has_its_own_run_and_drafts_follow_it():
    target, runs = Trigram(np.zeros((3, 3, 3), np.float32)), ["1", "112"]
    only_zero = processors.logit_bias({1: -np.inf, 2: -np.inf}, 3)
    each = [processors.after(list(map(int, run)), only_zero) for run in runs]
    options = {"processor": each, "max_new_tokens": 200}
    results = generate(jax.random.key(0), target, ModelDrafter(target), [[0], [0]], **options)
    for run, result in zip(runs, results, strict=True):
        before, _, rest = "".join(map(str, result.tokens)).partition(run)
        assert (set(rest), result.mean_accepted_length) == ({"0"}, 5)
    assert set(before) == set("012")
