import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import (
    ModelDrafter,
    SampledTree,
    Sampling,
    TopKTree,
    adapters,
    decode_step,
    generate,
    init,
)
from jaxspec.drafters.growing import Prediction, grow_tree
from tests.support import ROOT
from tests.toy import Trigram

KEY = jax.random.key(0)
TARGET = Trigram.random(0, size=7)
SMALL = Trigram(TARGET.table + Trigram.random(1, size=7).table)


@pytest.mark.parametrize("row", [0, 1])
def test_sglang_eagle_tree(row):
    case = json.loads((ROOT / "tests/data/sglang_eagle_tree.json").read_text())
    # A drafter with those path scores, whose other mass is spread thin.
    steps, parents = [], np.ones(1)
    for scores, tokens in zip(case["score_list"], case["token_list"], strict=True):
        shares = np.array(scores[row]) / parents[:, None]
        probs = np.tile(np.maximum(1 - shares.sum(1, keepdims=True), 1e-12) / 29_996, 30_000)
        np.put_along_axis(probs, np.reshape(tokens[row], shares.shape), shares, axis=1)
        steps.append(jnp.log(probs))
        parents = -np.sort(-np.ravel(scores[row]))[:4]

    def advance(tokens, features, cache, num_cached, branches):
        return Prediction(jnp.stack(steps[1:])[num_cached // 4], None, None)

    root, own = Prediction(steps[0], None, None), slice(8 * row, 8 * row + 8)
    draft = jax.jit(lambda: grow_tree(KEY, root, advance, TopKTree(4, 4, 8), Sampling(), None)[0])()
    assert [case["root_tokens"][row], *draft.tokens.tolist()] == case["draft_tokens"][own]
    assert draft.tree.positions(case["seq_lens"][row]).tolist() == case["positions"][own]
    assert draft.tree.first_child.tolist() == case["retrieve_next_token"][row]
    assert draft.tree.next_sibling.tolist() == case["retrieve_next_sibling"][row]


@pytest.mark.parametrize("plan", [TopKTree(3, 3, 9), SampledTree((3, 2))])
@pytest.mark.slow_repeats
def test_target_only_text_with_a_tree_is_that_of_plain_sampling(plan):
    options = {"method": "target_only", "max_new_tokens": 99, "capacity": 60}
    plain, result = (
        generate(KEY, TARGET, drafter, [3, 1], **options)
        for drafter in (None, ModelDrafter(SMALL, tree=plan))
    )
    assert (len(result.tokens), result.tokens) == (58, plain.tokens)
    assert result.mean_accepted_length > 1.4


def test_a_sampled_tree_from_the_target_itself_is_accepted_to_its_depth():
    drafter = ModelDrafter(TARGET, tree=SampledTree((2, 2, 1)))
    result = generate(KEY, TARGET, drafter, [2], max_new_tokens=40)
    assert (result.num_steps, result.num_drafted, result.num_accepted) == (10, 100, 30)


def test_pairings_that_would_bias_the_output_or_cannot_work_are_refused():
    drafter = ModelDrafter(SMALL, tree=TopKTree())
    state = jax.eval_shape(lambda: init(KEY, TARGET, drafter, [0], max_new_tokens=4))
    with pytest.raises(ValueError, match=r"traversal.* needs"):
        jax.eval_shape(lambda state: decode_step(TARGET, drafter, state, method="traversal"), state)
    with pytest.raises(ValueError, match="cannot read trees"):
        dataclasses.replace(drafter, model=adapters.recomputing(lambda x: jnp.eye(7)[x])).init(
            jnp.zeros(1, int), 1, 4
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TopKTree(2, 2, 8), "num_nodes must be at most 7"),
        (lambda: SampledTree(()), "the length of branching must be"),
        (lambda: SampledTree((2, 0)), "branching must be an integer, 1 or more"),
        (lambda: ModelDrafter(SMALL, tree=(2, 2)), "tree must be a TopKTree or a SampledTree"),
    ],
)
def test_bad_plans_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
