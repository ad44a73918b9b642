"""Writes the rows that sparse attention reads, quantised as DeepSeek quantises them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxspec import fp8
from jaxspec.core.rows import Rows
from jaxspec.dispatch import Implementation, resolve, run, without_gradient
from jaxspec.pallas.sparse import row_write as kernels
from jaxspec.utils.vmap import into_shared


def write_rows(
    pool: Rows,
    slots: Int[Array, " n"],
    values: Float[Array, "n D"],
    *,
    shared: bool = False,
    implementation: Implementation | None = None,
) -> Rows:
    """Skips slots that are -1 or past the end. `shared` is as for `write_index_keys`."""
    chosen, rows = resolve(implementation), (slots, values)

    def write(pool: Rows, rows: tuple[Array, Array]) -> tuple[Rows, None]:
        if pool.scales is None:
            return _scatter(pool, rows[0], Rows(rows[1])), None
        return _write_fp8(pool, *rows, chosen), None

    return (into_shared(write, pool, rows) if shared else write(pool, rows))[0]


@without_gradient("writing to an FP8 cache", static_argnums=(3,))
def _write_fp8(
    pool: Any, slots: Array, values: Array, implementation: Implementation | None
) -> Rows:
    fmt, width = fp8.resolve(dtype=pool.codes.dtype), pool.codes.shape[1]

    def definition() -> Rows:
        (plain, rotary), size = jnp.split(values, [width], axis=1), width // pool.scales.shape[1]
        new = fp8.quantize(plain, fmt, group_size=size, power_of_two=True, implementation="xla")
        return _scatter(pool, slots, Rows(*new, rotary))

    kernel = functools.partial(kernels.write_rows, pool, slots, values, fmt.max)
    return run(implementation, definition, kernel)


def _scatter(pool: Rows, slots: Array, new: Rows) -> Rows:
    def put(table: Array, values: Array) -> Array:
        return table.at[slots].set(
            values.astype(table.dtype), mode="drop", wrap_negative_indices=False
        )

    return jax.tree.map(put, pool, new)
