import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.ops.sparse.grouped_matmul import grouped_matmul


def by_rows(x, matrices, groups):
    return jnp.einsum("ni,noi->no", x, jnp.asarray(matrices)[groups], precision="highest")


@pytest.mark.parametrize(("dtype", "count"), [(jnp.float32, 19), (jnp.bfloat16, 70)])
def test_a_batch_with_crowded_and_empty_groups(implementation, dtype, count):
    random = np.random.default_rng(0)
    x, matrices = (
        random.integers(-1, 2, shape).astype(dtype) for shape in ((2, count, 70), (5, 66, 70))
    )
    case = x, matrices, random.choice(5, (2, count), p=[0.1, 0, 0.7, 0.2, 0])
    products = functools.partial(grouped_matmul, implementation=implementation), by_rows
    chex.assert_trees_all_equal(*(jax.vmap(product, (0, None, 0))(*case) for product in products))


def test_gradients_under_vmap():
    def gradients(product):
        def loss(x, matrices):
            return jnp.sum(
                jax.vmap(product, (0, None, None))(x, matrices, jnp.array([2, 0, 2])) ** 2
            )

        return jax.jit(jax.grad(loss, (0, 1)))(
            jnp.arange(12.0).reshape(2, 3, 2), jnp.ones((3, 4, 2))
        )

    chex.assert_trees_all_equal(gradients(grouped_matmul), gradients(by_rows))
