import chex
import jax
import numpy as np
import pytest

from jaxspec import models, training
from jaxspec.training.migration import as_first_released, head_digest
from tests.checkpoints import FIXTURES, with_mtp

KEY, SAVED = jax.random.key(0), FIXTURES / "saved_heads/v1"
# What the first release wrote in a checkpoint of a run that began from each of these heads.
DIGESTS = {
    "dspark": "0f44bf3d03ec35f678b9ecd7932a3eae7cacdd1cae634766c25950e724ffbf5d",
    "eagle3": "787c0ca51c769e37be57ba4985386bac5d14f6c213ae2898ad267a727acfa15e",
    "deepseek_mtp": "dd832a6f52e269b5ee3b2330f59d06d39ce3f3589785d644eaba5e4a23e7e044",
}


@pytest.fixture(scope="module")
def target():
    return models.load(FIXTURES / "qwen3")


@pytest.fixture(scope="module")
def corpus():
    random = np.random.default_rng(0)
    states = {tap: random.normal(size=(2, 7, 16)).astype("f4") for tap in (-1, 0, 1, 2)}
    return training.Corpus(random.integers(48, size=(2, 8)), states, np.ones((2, 7), bool))


@pytest.mark.parametrize("name", DIGESTS)
def test_a_saved_head_has_the_digest_that_it_had(target, name):
    target = models.load(FIXTURES / "deepseek_v4", fp8=False) if "deepseek" in name else target
    assert head_digest(models.load_head(SAVED / name, target)) == DIGESTS[name]


@pytest.mark.parametrize("kind", ["dspark", "eagle3"])
@pytest.mark.slow_repeats
def test_a_new_head_is_made_again_as_it_was(target, corpus, kind):
    earlier = as_first_released(KEY, training.new_head(KEY, kind, target, corpus), target, corpus)
    saved = models.load_head(SAVED / kind, target)
    assert earlier.taps == saved.taps
    chex.assert_trees_all_equal_shapes(*map(jax.tree.leaves, (earlier, saved)))
    if kind == "dspark":
        assert (earlier.config.layers.window, earlier.config.window_from_anchor) == (2, True)


def test_v4s_head_with_its_first_embedding_is_another_head(corpus, tmp_path):
    target = models.load(folder := with_mtp("deepseek_v4", tmp_path / "model"))
    earlier = as_first_released(KEY, head := models.load_head(folder, target), target, corpus)
    assert (head.zero_first_embedding, earlier.zero_first_embedding) == (True, False)
    assert head_digest(earlier) != head_digest(head)


@pytest.mark.slow
def test_an_earlier_run_resumes_with_its_own_head(target, corpus, tmp_path):
    def run(head, steps=2):
        return training.distil(KEY, head, target, corpus, steps=steps, checkpoint=tmp_path)

    head = training.new_head(KEY, "dspark", target, corpus)
    expected = run(as_first_released(KEY, head, target, corpus))
    chex.assert_trees_all_equal(resumed := run(head), expected)
    assert resumed.config.markov_head_type == "rnn"
    with pytest.raises(ValueError, match="other settings"):
        run(head, steps=3)
