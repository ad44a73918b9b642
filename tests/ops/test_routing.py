import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from jaxspec.ops.routing import top_experts

SCORES = {
    "softmax": lambda x: softmax(x, axis=-1),
    "sigmoid": expit,
    "sqrtsoftplus": lambda x: np.sqrt(np.logaddexp(x, 0)),
}


@pytest.mark.parametrize(
    ("scoring", "count", "bias_rows"),
    [("softmax", 6, 1), ("sigmoid", 40, 3), ("sqrtsoftplus", 160, 1)],
)
def test_the_best_experts_with_ties(implementation, scoring, count, bias_rows):
    random = np.random.default_rng(0)
    logits = random.choice([-40.0, -2, 0, 1, 3], (2, 3, count)).astype("f4")
    bias = random.choice([-np.inf, 0, 2], (bias_rows, count)).astype("f4")
    chosen, own = jax.vmap(lambda x: top_experts(x, bias, scoring, 6, implementation))(logits)
    scores = SCORES[scoring](logits)
    np.testing.assert_array_equal(chosen, np.argsort(-(scores + bias), kind="stable")[..., :6])
    np.testing.assert_allclose(own, np.take_along_axis(scores, np.asarray(chosen), 2), rtol=1e-5)


def test_broken_logits_choose_real_experts_and_give_broken_scores(implementation):
    logits = np.float32([[np.nan] * 5, [0, 1, np.nan, 3, 4]])
    chosen, own = top_experts(logits, np.zeros((1, 5), "f4"), "sigmoid", 2, implementation)
    np.testing.assert_array_equal(chosen, [[0, 1], [2, 4]])
    np.testing.assert_array_equal(np.isnan(own), [[True, True], [True, False]])
