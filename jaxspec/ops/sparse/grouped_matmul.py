"""A grouped matrix product: each row is multiplied by its own expert's matrix."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.core.indexing import PADDING, take
from jaxspec.core.quantized import Matrix, Quantized, dequantized
from jaxspec.dispatch import Implementation, resolve, run, with_gradient_of
from jaxspec.fp8.formats import needs_widening
from jaxspec.ops.rounding import rows_for
from jaxspec.pallas import configs
from jaxspec.pallas.lowering import Backend
from jaxspec.pallas.sparse import grouped_matmul as kernels
from jaxspec.utils import devices
from jaxspec.utils.vmap import over_rows

_FEW_ROWS = 128


def grouped_matmul(
    x: Float[Array, "N inputs"],
    matrices: Matrix,
    groups: Int[Array, " N"],
    implementation: Implementation | None = None,
) -> Float[Array, "N outputs"]:
    """Row i is `matrices[groups[i]] @ x[i]`, or zeros if there is no such matrix.

    Under `vmap`, sequences share their tiles.
    """
    architecture = devices.architecture_of(devices.default_device())
    return _grouped_matmul(x, matrices, groups, architecture, resolve(implementation))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _grouped_matmul(
    x: Array,
    matrices: Matrix,
    groups: Array,
    architecture: str | None,
    implementation: Implementation | None,
) -> Array:
    count = matrices.shape[0]
    widen = isinstance(matrices, Quantized) and needs_widening(matrices.format)

    def plain(matrices: Matrix, inputs: tuple[Array, Array]) -> Array:
        rows = dequantized(rows_for(matrices, inputs[0]))
        return _definition(rows, matrices, *_tiles(inputs[1], count))

    def product(matrices: Matrix, inputs: tuple[Array, Array]) -> Array:
        def with_kernels(backend: Backend) -> Array:
            options: dict[str, Any] = {"widen": widen, "architecture": architecture}
            rows, tiles = rows_for(matrices, inputs[0], backend), _tiles(inputs[1], count, backend)
            return kernels.multiply(rows, matrices, *tiles, backend=backend, **options)

        return run(implementation, lambda: plain(matrices, inputs), with_kernels)

    exists = (groups >= 0) & (groups < count)
    multiply = with_gradient_of(plain, functools.partial(over_rows, product))
    return jnp.where(exists[:, None], multiply(matrices, (x, groups)), 0)


def _tiles(
    groups: Array, num_groups: int, backend: Backend | None = None
) -> tuple[Int[Array, "tiles rows"], Int[Array, " tiles"]]:
    """Packs the row numbers into tiles of one group each. Spare places and tiles hold -1.

    Rows whose group is out of range are left out.
    """
    size = configs.grouped_rows(len(groups) // num_groups)
    if backend and len(groups) <= _FEW_ROWS:  # a sort takes more launches
        return kernels.tile_for_each_row(groups, num_groups, size, backend)
    groups = jnp.where((groups >= 0) & (groups < num_groups), groups, num_groups)
    num_tiles = min(len(groups), len(groups) // size + num_groups)
    order, counts = jnp.argsort(groups), jnp.bincount(groups, length=num_groups)
    spare = -counts % size
    shifts = take(jnp.cumsum(spare) - spare, groups[order], fill=num_tiles * size)
    rows = jnp.full(num_tiles * size, PADDING, jnp.int32)
    rows = rows.at[jnp.arange(len(groups)) + shifts].set(order.astype(jnp.int32), mode="drop")
    rows = rows.reshape(num_tiles, size)
    return rows, take(groups, rows[:, 0], fill=PADDING)


def _definition(x: Array, matrices: Matrix, rows: Array, owners: Array) -> Array:
    def multiply(tile: tuple[Array, Array]) -> Array:
        matrix = dequantized(jax.tree.map(lambda stack: stack[tile[1]], matrices))
        return jnp.matmul(take(x, tile[0]), matrix.T, precision=lax.Precision.HIGHEST)

    out = jnp.zeros((len(x), matrices.shape[1]), x.dtype)
    products = lax.map(multiply, (rows, owners))
    return out.at[rows].set(products, mode="drop", wrap_negative_indices=False)
