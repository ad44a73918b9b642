"""Kernels written as JAX's Pallas tutorials write them, against the interpreter and NumPy."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jaxspec.pallas.lowering import LoweringError, programs_in, to_triton

pytestmark = pytest.mark.parametrize("implementation", ["triton"], indirect=True)
pallas_call = functools.partial(pl.pallas_call, interpret=True)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def like(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def add_vectors(size):
    def add_vectors_kernel(x_ref, y_ref, o_ref):
        o_ref[...] = x_ref[...] + y_ref[...]

    spec = pl.BlockSpec((32,), lambda i: (i,))
    grid = (pl.cdiv(size, 32),)
    call = pallas_call(
        add_vectors_kernel, like(size), grid=grid, in_specs=[spec] * 2, out_specs=spec
    )
    return call, (normal(size), np.arange(size, dtype="f4")), np.add


def softmax(function):
    def softmax_kernel(x_ref, o_ref):
        o_ref[:, :] = function(x_ref[:, :])

    spec = pl.BlockSpec((4, 64), lambda i: (i, 0))
    call = pallas_call(softmax_kernel, like(10, 64), grid=(3,), in_specs=[spec], out_specs=spec)
    return call, (normal(10, 64),), lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)


def stable_softmax(x):
    numerator = jnp.exp(x - jnp.max(x, axis=-1, keepdims=True))
    return numerator / jnp.sum(numerator, axis=-1, keepdims=True)


def softmax_of_ragged_rows():
    def softmax_kernel(x_ref, o_ref):
        o_ref[:] = stable_softmax(jnp.where(jnp.arange(64) < 50, x_ref[:], -jnp.inf))

    spec = pl.BlockSpec((None, 64), lambda i: (i, 0))
    call = pallas_call(softmax_kernel, like(3, 50), grid=(3,), in_specs=[spec], out_specs=spec)
    return call, (normal(3, 50),), jax.nn.softmax


def matmul_kernel(x_ref, y_ref, z_ref):
    z_ref[...] = jax.nn.relu(x_ref[...] @ y_ref[...])


def looping_matmul_kernel(x_ref, y_ref, z_ref):
    def body(k, acc):
        return acc + jnp.dot(x_ref[:, pl.ds(k * 16, 16)], y_ref[pl.ds(k * 16, 16), :])

    z_ref[...] = jax.nn.relu(jax.lax.fori_loop(0, 4, body, jnp.zeros(z_ref.shape)))


def matmul(kernel):
    call = pallas_call(
        kernel,
        like(40, 50),
        grid=(3, 2),
        in_specs=[
            pl.BlockSpec((16, 64), lambda i, j: (i, 0)),
            pl.BlockSpec((64, 32), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((16, 32), lambda i, j: (i, j)),
    )
    return call, (normal(40, 64), normal(64, 50)), lambda x, y: np.maximum(x @ y, 0)


def accumulating_matmul(rows=40, columns=50):
    def matmul_kernel(x_ref, y_ref, z_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            z_ref[...] = jnp.zeros_like(z_ref)

        z_ref[...] += x_ref[...] @ y_ref[...]

    call = pallas_call(
        matmul_kernel,
        like(rows, columns),
        grid=(pl.cdiv(rows, 16), pl.cdiv(columns, 32), 4),
        in_specs=[
            pl.BlockSpec((16, 16), lambda i, j, k: (i, k)),
            pl.BlockSpec((16, 32), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((16, 32), lambda i, j, k: (i, j)),
    )
    return call, (normal(rows, 64), normal(64, columns)), np.matmul


def sum_pairs():
    def kernel(x_ref, o_ref):
        first = pl.program_id(0) % 2 == 0
        o_ref[...] = jnp.where(first, 0, o_ref[...]) + x_ref[...]

    specs = {
        "in_specs": [pl.BlockSpec((None, 8), lambda i: (i, 0))],
        "out_specs": pl.BlockSpec((None, 8), lambda i: (i // 2, 0)),
    }
    call = pallas_call(kernel, like(3, 8), grid=(6,), **specs)
    return call, (normal(6, 8),), lambda x: x.reshape(3, 2, 8).sum(1)


def last_program_wins():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[pl.program_id(0)]

    return pallas_call(kernel, like(8), grid=(5,)), (normal(5, 8),), lambda x: x[-1]


def reverse():
    def kernel(x_ref, o_ref):
        o_ref[pl.program_id(0)] = x_ref[pl.num_programs(0) - 1 - pl.program_id(0)]

    return pallas_call(kernel, like(7), grid=(7,)), (normal(7),), np.flip


def double_in_place():
    def kernel(x_ref, o_ref):
        o_ref[...] = 2 * x_ref[...]

    spec = pl.BlockSpec((8,), lambda i: (i,))
    options = {"in_specs": [spec], "out_specs": spec, "input_output_aliases": {0: 0}}
    call = pallas_call(kernel, like(30), grid=(2,), **options)
    return call, (normal(30),), lambda x: np.concatenate([2 * x[:16], x[16:]])


def histogram():
    def kernel(bins_ref, _, o_ref):
        jax.ref.addupdate(o_ref, bins_ref[pl.program_id(0)], jnp.float32(1))

    call = pallas_call(kernel, like(3), grid=(5,), input_output_aliases={1: 0})
    arguments = np.int32([2, 0, 2, 2, 0]), np.ones(3, "f4")
    return call, arguments, lambda bins, start: start + np.bincount(bins)


# With each, how many programs may run at once.
CASES = {
    "vector add": (add_vectors(64), 2),
    "vector add that overhangs": (add_vectors(100), 4),
    "softmax": (softmax(stable_softmax), 3),
    "jax.nn.softmax": (softmax(jax.nn.softmax), 3),
    "softmax of ragged rows": (softmax_of_ragged_rows(), 3),
    "matmul": (matmul(matmul_kernel), 6),
    "matmul with a loop": (matmul(looping_matmul_kernel), 6),
    "matmul that accumulates": (accumulating_matmul(), 6),
    "matmul that accumulates in one block": (accumulating_matmul(16, 32), 1),
    "sum of pairs": (sum_pairs(), 1),
    "last program wins": (last_program_wins(), 1),
    "reverse": (reverse(), 7),
    "in place": (double_in_place(), 2),
    "histogram": (histogram(), 1),
}


def program_of(call, *arguments):
    (program,) = programs_in(jax.make_jaxpr(call)(*arguments).jaxpr)
    return program


@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_interpreter_and_no_programs_race(implementation, name):
    (call, arguments, reference), parallel = CASES[name]
    actual = to_triton(call)(*arguments)
    with jax.default_matmul_precision("highest"):  # or on a GPU the interpreter would use TF32
        interpreted = call(*arguments)
    chex.assert_trees_all_close(actual, interpreted, reference(*arguments), atol=2e-5)
    assert program_of(call, *arguments).grid_size == parallel


def test_vmap_of_a_kernel_that_accumulates(implementation):
    call, (_, y), _ = accumulating_matmul()
    batched, x = jax.vmap(to_triton(call), (0, None)), normal(2, 40, 64)
    np.testing.assert_allclose(jax.jit(batched)(x, y), x @ y, atol=2e-5)


def test_blocks_inside_shard_map_and_in_64_bit_mode(implementation):
    call, (x,), reference = sum_pairs()
    mesh, whole = jax.make_mesh((1,), ("devices",)), jax.P()
    run = jax.shard_map(
        to_triton(call), mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
    )
    with jax.enable_x64(True), jax.set_mesh(mesh):
        np.testing.assert_allclose(jax.jit(run)(x), reference(x), atol=1e-6)


def test_accesses_to_an_output_are_ordered_across_threads(implementation):
    def accesses(call, arguments, _):
        return re.findall(r"tl\.(load|store|debug_barrier)", program_of(call, *arguments).source)

    assert accesses(*add_vectors(64)) == ["load", "load", "store"]
    assert accesses(*sum_pairs()) == ["load", "load", "debug_barrier", "store", "debug_barrier"]


@pytest.mark.parametrize(
    "index",
    [
        lambda x: x[1, 2, 3],
        lambda x: x[-1, 1:5, ::2],
        lambda x: x[..., 0][:, 1],
        lambda x: x[jnp.arange(2), :, 7 - jnp.arange(2)],
        lambda x: x[:, jnp.arange(4)[:, None] - 2, jnp.arange(2)],
        lambda x: x[:, jnp.arange(2) * 3, 4:],
    ],
)
def test_refs_are_indexed_as_arrays_are(implementation, index):
    def kernel(x_ref, o_ref):
        o_ref[...] = index(x_ref)

    x = jnp.asarray(normal(4, 8, 8))
    np.testing.assert_array_equal(to_triton(pallas_call(kernel, index(x)))(x), index(x))


def test_views_of_refs_and_two_outputs(implementation):
    def kernel(x_ref, row_ref, sum_ref):
        row_ref.at[pl.ds(4, 4)][...] = x_ref.at[1:][1, 2:6]
        row_ref[:4] = x_ref.at[:, 0][pl.ds(1, 4)]
        sum_ref[...] = row_ref[...].sum()

    x = np.arange(35, dtype="f4").reshape(5, 7)
    row, total = to_triton(pallas_call(kernel, (like(8), like())))(x)
    assert (row.tolist(), total) == ([7, 14, 21, 28, 16, 17, 18, 19], 140)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_overhang_holds_what_it_does_in_the_interpreter(implementation, dtype):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]

    call = pallas_call(kernel, like(8, dtype=dtype), in_specs=[pl.BlockSpec((8,), lambda: (0,))])
    np.testing.assert_array_equal(to_triton(call)(np.ones(5, dtype)), call(np.ones(5, dtype)))


def test_indices_out_of_range_stay_in_bounds(implementation):
    def kernel(x_ref, o_ref):
        places = pl.ds(pl.program_id(0) * 4, 4)
        o_ref[places] = x_ref[places] + 1

    x = normal(10)
    np.testing.assert_array_equal(to_triton(pallas_call(kernel, like(10), grid=(5,)))(x), x + 1)


def copy(x_ref, o_ref, *_):
    o_ref[...] = x_ref[...]


SHIFTED = {
    "grid": (2,),
    "in_specs": [pl.BlockSpec((4,), lambda i: (1 - i,))],
    "out_specs": pl.BlockSpec((4,), lambda i: (i,)),
}


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (lambda x, o: copy(o, x), {}, "write to an input only if it is in input_output_aliases"),
        (lambda x, o: copy(x.at[:3], o.at[:3]), {}, r"`get` at .*powers of two: \(3,\)"),
        (copy, {**SHIFTED, "input_output_aliases": {0: 0}}, "needs the BlockSpec of its output"),
        (copy, {"scratch_shapes": [pl.ANY((8,), jnp.float32)]}, "scratch_shapes"),
        (copy, {"in_specs": [pl.BlockSpec((pl.Element(8),), lambda: (0,))]}, "integers or None"),
    ],
)
def test_what_is_not_accepted_is_refused(implementation, kernel, options, message):
    with pytest.raises(LoweringError, match=message):
        to_triton(pallas_call(kernel, like(8), **options))(normal(8))


def test_only_a_pallas_call_is_accepted(implementation):
    with pytest.raises(TypeError, match=r"call must be the result of pl.pallas_call; .*\['sin'\]"):
        to_triton(jax.lax.sin)(normal(8))
