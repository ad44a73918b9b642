import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.models.layers import project


@pytest.mark.parametrize(("batch", "rows"), [(1, 1), (2, 5), (3, 5)])
def test_a_large_weight_gives_the_plain_product_and_gradient(batch, rows):
    random = np.random.default_rng(0)
    x, weight = (
        random.integers(-3, 4, size).astype("f4") for size in ((batch, rows, 128), (512, 128))
    )
    batched = jax.jit(jax.vmap(project, (0, None)))
    np.testing.assert_array_equal(batched(x, weight), x @ weight.T)
    gradient = jax.grad(lambda weight: jnp.sum(batched(x, weight)))(weight)
    np.testing.assert_array_equal(gradient, np.broadcast_to(x.sum((0, 1)), weight.shape))
