import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.core.rows import RowFormat
from jaxspec.ops.sparse.row_write import write_rows


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.slow_repeats
def test_a_batch_writes_deepseeks_format_and_nothing_else(implementation, fp8_dtype, shared):
    pool = jax.tree.map(lambda x: x + 2, RowFormat(42, 6, 12, fp8_dtype).empty(7))
    sizes = np.array([1e-2, 1, 300]).repeat(14)
    values = np.random.default_rng(0).normal(0, sizes, (2, 3, 42)).astype(jnp.bfloat16)
    slots = np.array([[4, -1, 0], [7, 6, 1]])
    write = functools.partial(write_rows, pool, shared=shared, implementation=implementation)
    actual = jax.jit(jax.vmap(write, out_axes=None if shared else 0))(slots, values)

    groups = values[..., :36].astype("f8").reshape(2, 3, 3, 12)
    bound = 448 if fp8_dtype == jnp.float8_e4m3fn else 224
    scales = 2 ** np.ceil(np.log2(np.abs(groups).max(3) / bound))
    codes = (groups / scales[..., None]).astype(fp8_dtype).reshape(2, 3, 36)
    sequences, rows = np.nonzero((slots >= 0) & (slots < 7))
    places = slots[sequences, rows] if shared else (sequences, slots[sequences, rows])
    for table, new in zip(actual[:3], (codes, scales, values[..., 36:]), strict=True):
        expected = np.full(table.shape, 2.0)
        expected[places] = new[sequences, rows]
        np.testing.assert_array_equal(table.astype("f4"), expected)


def test_rounding_to_fp8_refuses_a_gradient():
    pool = RowFormat(8, 4, 4, jnp.float8_e4m3fn).empty(1)
    with pytest.raises(TypeError, match="FP8 cache has no gradient"):
        jax.grad(lambda x: write_rows(pool, jnp.arange(1), x).scales.sum())(jnp.ones((1, 8)))
