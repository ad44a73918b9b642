import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.extend.random import threefry2x32_p

from jaxspec.core.intrinsics import histogram, iota, load, loop, pick, store
from jaxspec.pallas.lowering import LoweringError, launch, programs_in

FLOATS = np.float32(
    [-np.inf, -7.5, -1e-9, 0, 3e-6, 0.25, 2, 2, 1e30, np.inf, np.nan, -1, 1, 5, 6, 7]
)
INTEGERS = np.int32([-(2**31), -7, -1, 0, 1, 6, 7, 2**31 - 1] * 2)

only_kernels = pytest.mark.parametrize("implementation", ["interpret", "triton"], indirect=True)


def mapped(function, values, backend):
    def apply(values, out):
        store(out, iota(16), value=function(load(values, iota(16))))

    result = jax.eval_shape(function, values)
    return launch(apply, values, out=jax.ShapeDtypeStruct((16,), result.dtype), backend=backend)


def lowered(function, *arguments):
    (program,) = programs_in(jax.make_jaxpr(function)(*arguments).jaxpr)
    return program


def fibonacci(x):
    return lax.fori_loop(0, 5, lambda _, pair: (pair[1], pair[0] + pair[1]), (x, x))[0]


def namesake(name):
    """A user's own jitted function, which happens to be called as an intrinsic is."""
    namespace = {}
    exec(f"def {name}(x, y): return x - y", namespace)
    return jax.jit(namespace[name])


def in_bfloat16(x):
    # Each step is rounded once, since XLA may keep more bits through a chain of them.
    chosen = jnp.where(iota(16) < 8, jnp.exp(x), jnp.sqrt(x))
    return jnp.where(iota(16) < 2, jnp.max(jnp.where(x < 9, x, 0)), chosen)


UNARY = ["exp", "expm1", "sqrt", "square", "tanh", "floor", "ceil", "round", "argmin"]
AMOUNTS = np.int32([0, 1, 31, 32, 33, 64, 255, -1] * 2)

FUNCTIONS = {
    **{name: (FLOATS, getattr(jnp, name)) for name in UNARY},
    **{name: (FLOATS, getattr(jax.nn, name)) for name in ("relu", "sigmoid")},
    "rsqrt and erf": (FLOATS, lambda x: lax.rsqrt(x) + lax.erf(x)),
    "round ties": (np.arange(-8, 8, dtype="f4") / 2, lambda x: jnp.round(x) + 10 * lax.round(x)),
    "whole powers": (FLOATS, lambda x: x**2 + x**5 + x**-2 + x**0),
    "powers": (FLOATS, lambda x: jnp.minimum(x, 9) ** jnp.where(x < -5, 3.0, 1.5)),
    "any and all": (FLOATS, lambda x: jnp.any(x > 6) + 2 * jnp.all(x > 6) + 4 * jnp.all(x != 9)),
    "product": (INTEGERS, lambda x: jnp.prod(x | 1) + jnp.argmin(x)),
    "an element": (INTEGERS, lambda x: x[1] + x[-2] * x[jnp.max(x) & 5] + (x > 0)[4]),
    "slices": (INTEGERS, lambda x: x.reshape(4, 4)[1:3, ::2].sum() + x.reshape(4, 4)[:, 2].max()),
    "halves": (
        INTEGERS,
        lambda x: jnp.subtract(*jnp.split(x.reshape(2, 4, 2), 2, 1)).max((0, 2))[1],
    ),
    "histogram": (INTEGERS.view(np.uint32), lambda x: histogram(x, 16)),
    "functions of bfloat16": (FLOATS.astype(jnp.bfloat16), in_bfloat16),
    "a short product": (FLOATS, lambda x: (jnp.eye(4) @ jnp.float32(x > 0).reshape(4, 4)).ravel()),
    "long shifts left": (AMOUNTS, lambda n: (-77 << n) ^ (n << 32)),
    "long arithmetic shifts": (AMOUNTS, lambda n: (-77 >> n) ^ (77 >> n) ^ (n >> 40)),
    "long logical shifts": (AMOUNTS, lambda n: lax.shift_right_logical(jnp.int32(-77), n)),
    "long shifts of bytes": (AMOUNTS.astype(np.uint8), lambda n: (n << n) ^ (n >> 8)),
    "a user's exact_divide": (FLOATS, lambda x: namesake("exact_divide")(x, x * 3)),
    "a user's pick": (INTEGERS, lambda x: namesake("pick")(x, iota(16))),
    "arithmetic": (FLOATS, lambda x: (1 - x) * -x / 3 + abs(x)),
    "maximum keeps NaN": (FLOATS, lambda x: jnp.minimum(jnp.maximum(x, 0), 5)),
    "reductions keep NaN": (FLOATS, lambda x: jnp.where(x > 0, jnp.max(x), jnp.min(x))),
    "argmax takes NaN first": (FLOATS, jnp.argmax),
    "argmax takes the first tie": (FLOATS, lambda x: jnp.argmax(jnp.where(x <= 2, x, 0))),
    "NaN differs from itself": (FLOATS, lambda x: (x != x) + 2 * jnp.isfinite(x)),
    "log1p near zero": (FLOATS, jnp.log1p),
    "exp2": (FLOATS, jnp.exp2),
    "bfloat16": (FLOATS.astype(jnp.bfloat16), lambda x: x.astype(jnp.float32)),
    "division truncates": (INTEGERS, lambda x: lax.div(x, 2) ^ lax.rem(x, 4)),
    "division floors": (INTEGERS, lambda x: x // 4 + x % 4),
    "logical shift": (INTEGERS, lambda x: lax.shift_right_logical(x, 3) + (x >> 3) + (x << 1)),
    "unsigned": (INTEGERS.view(np.uint32), lambda x: (x >> 4) + (x > jnp.uint32(2**31))),
    "cumsum": (INTEGERS, jnp.cumsum),
    "two axes": (INTEGERS, lambda x: jnp.sum(x[:, None] * iota(4), 1) + jnp.max(x[:, None] - x)),
    "leading axes": (INTEGERS, lambda x: jnp.max(x[:, None] + iota(8).reshape(2, 1, 4), (0, 2))),
    "pick one, or none": (FLOATS, lambda x: pick(x, jnp.int32(5)) + pick(x, jnp.int32(-1))),
    "pick from a long tile": (INTEGERS, lambda x: pick(iota(256) * 3, jnp.max(x) & 200)),
    "transpose": (INTEGERS, lambda x: x.reshape(2, 2, 4).swapaxes(1, 2).ravel()),
    "pick several": (INTEGERS, lambda x: pick(x, 3 * iota(16) - 7)),
    "carries swap together": (INTEGERS, fibonacci),
    "while": (INTEGERS, lambda x: lax.while_loop(lambda x: jnp.max(x) > 9, lambda x: x >> 1, x)),
    "while that counts": (
        INTEGERS,
        lambda x: sum(
            lax.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, s[1] ^ s[0]), (2, x))
        ),
    ),
    "while whose bound moves": (
        INTEGERS,
        lambda x: (
            x + sum(lax.while_loop(lambda s: s[0] < s[1], lambda s: (s[0] + 1, s[1] // 2), (0, 40)))
        ),
    ),
    "switch": (INTEGERS, lambda x: lax.switch(jnp.max(x) & 1, [abs, lambda x: ~x, lambda x: x], x)),
    "threefry": (
        INTEGERS.view(np.uint32),
        lambda x: sum(threefry2x32_p.bind(jnp.uint32(7), jnp.uint32(2**32 - 1), x, ~x)),
    ),
}


@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_triton_computes_what_jax_does(implementation, name):
    values, function = FUNCTIONS[name]
    actual, expected = mapped(function, values, implementation), jax.jit(function)(values)
    if jnp.issubdtype(expected.dtype, jnp.floating):
        actual, expected = np.float32(actual), np.float32(expected)
        np.testing.assert_allclose(actual, expected, rtol=2e-6)
    else:
        np.testing.assert_array_equal(actual, expected)


def test_variables_of_a_loop_start_as_distinct_values():
    # Given `a, b = x, x` and then `a = b`, Triton 3.6 compiles `a` as a constant.
    source = lowered(lambda x: mapped(fibonacci, x, "interpret"), INTEGERS).source
    assert not re.search(r"= .*\b(v\d+), \1$", source, re.MULTILINE)


@only_kernels
def test_accesses_out_of_range_are_filled_or_dropped(implementation):
    def shift(values, out):
        rows, columns = iota(4)[:, None], iota(8) - 1
        store(out, rows, columns, value=load(values, rows - 1, columns + 1, fill=-5))

    values = np.arange(15, dtype=np.int32).reshape(3, 5)
    result = launch(
        shift, values, out=jax.ShapeDtypeStruct((3, 5), jnp.int32), backend=implementation
    )
    assert result.tolist() == [[-5] * 5, [1, 2, 3, 4, -5], [6, 7, 8, 9, -5]]


@only_kernels
def test_a_kernel_may_broadcast_where_its_caller_may_not(implementation):
    with jax.numpy_rank_promotion("raise"):
        copied = launch(copy_matrix, np.eye(3), out=jnp.eye(3), backend=implementation)
    np.testing.assert_array_equal(copied, np.eye(3))


def copy_matrix(matrix, out):
    places = iota(4)[:, None], iota(4)
    store(out, *places, value=load(matrix, *places))


@only_kernels
def test_nested_vmap_is_one_launch_that_copies_no_shared_operand(implementation):
    def add(x, y, z, out):
        row, column = pl.program_id(0), pl.program_id(1)
        store(out, row, column, value=load(x, row) + load(y, column) + load(z))

    out = jax.ShapeDtypeStruct((2, 3), jnp.int32)
    one = functools.partial(launch, add, out=out, grid=(2, 3), backend=implementation)
    grid = jax.vmap(jax.vmap(one, (1, None, None)), (None, 0, None))
    x, y, z = np.arange(8).reshape(2, 4), 10 * np.arange(15).reshape(5, 3), np.int32(1000)
    np.testing.assert_array_equal(grid(x, y, z), x.T[None, :, :, None] + y[:, None, None] + z)
    text = jax.jit(grid).lower(x, y, z).as_text()
    if implementation == "triton":
        assert (text.count("custom_call"), text.count("broadcast")) == (1, 0)


def sum_rows(bounds, rows, backend):
    def add_rows(bounds, rows, out):
        def add(row, total):
            return total + load(rows, row, iota(4))

        total = loop(load(bounds, 0), load(bounds, 1), add, jnp.zeros(4, jnp.int32))
        store(out, iota(4), value=total)

    return launch(add_rows, bounds, rows, out=rows[0], backend=backend, num_stages=3)


@only_kernels
def test_a_loop_with_traced_bounds_is_a_pipelined_for_loop(implementation):
    rows, bounds = jnp.arange(24).reshape(6, 4), np.int32([[0, 6], [2, 5], [3, 3], [4, 1]])
    totals = jax.vmap(lambda pair: sum_rows(pair, rows, implementation))(bounds)
    np.testing.assert_array_equal(totals, [rows[start:stop].sum(0) for start, stop in bounds])
    source = lowered(lambda pair: sum_rows(pair, rows, "interpret"), bounds[0]).source
    assert re.search(r"for \w+ in tl.range\(v\d+, v\d+, num_stages=3\)", source)
    assert "while" not in source


@only_kernels
@pytest.mark.parametrize("pool_axis", [None, 0])
def test_an_aliased_output_keeps_what_is_not_written(implementation, pool_axis):
    def double(place, _, old, pool):
        store(old, value=load(pool, load(place)))
        store(pool, load(place), value=2 * load(pool, load(place)))

    def update(place, pool):
        return launch(
            lambda place, pool, out: double(place, pool, *out),
            place,
            pool,
            out=(place, pool),
            backend=implementation,
            input_output_aliases={1: 1},
        )

    pool = jnp.int32([1, 2, 3])
    pools = pool if pool_axis is None else jnp.stack([pool, pool])
    old, new = jax.vmap(update, (0, pool_axis))(jnp.int32([2, 0]), pools)
    assert (old.tolist(), new.tolist()) == ([3, 1], [[1, 2, 6], [2, 2, 3]])
    assert pool.tolist() == [1, 2, 3]


@pytest.mark.parametrize(("size", "wide"), [(2**29 - 1, False), (2**29, True)])
def test_offsets_widen_where_an_array_reaches_two_gibibytes(size, wide):
    values = jax.ShapeDtypeStruct((size,), jnp.float32)
    program = lowered(first, values)
    assert ("to(tl.int64)" in program.source) == wide


def first(values):
    def copy_first(values, out):
        store(out, value=load(values, pl.program_id(0)))

    return launch(
        copy_first, values, out=jax.ShapeDtypeStruct((), jnp.float32), backend="interpret"
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: lax.lgamma(x), r"`lgamma` at .*test_lowering.py:\d+.*no Triton rule"),
        (lambda x: x + lax.iota(jnp.float32, 3).sum(), r"`iota` at .*powers of two: \(3,\)"),
        (lambda x: lax.scan(lambda c, x: (c, x + 1), 0, x)[1], "`scan` at .*use `fori_loop`"),
    ],
)
def test_what_cannot_be_lowered_is_named_with_its_line(function, message):
    with pytest.raises(LoweringError, match=message):
        lowered(lambda x: mapped(function, x, "interpret"), FLOATS)


@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
def test_an_unnamed_pair_of_operands(implementation):
    def copy_last(_, values, out):
        out[...] = values[...]

    out = jax.ShapeDtypeStruct(INTEGERS.shape, INTEGERS.dtype)
    result = launch(copy_last, (FLOATS, FLOATS), INTEGERS, out=out, backend=implementation)
    np.testing.assert_array_equal(result, INTEGERS)
