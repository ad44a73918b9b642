"""One layer's keys and values, in pages."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec import fp8
from jaxspec.core.fp8_pages import Fp8Pages, Pool, finite_or_nan
from jaxspec.core.indexing import take
from jaxspec.core.paging import Pages
from jaxspec.core.sharing import Sharing
from jaxspec.dispatch import Implementation, resolve, run, suits_fusion
from jaxspec.ops.attention.paged_cache import PAGE_SIZE, PagedCache, count_pages
from jaxspec.ops.attention.xla import unfused
from jaxspec.pallas.attention.append import append
from jaxspec.utils.vmap import into_shared

Pools = tuple[Pool, Pool]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache(PagedCache):
    """A sequence's own pages or, once the engine has given it a table, pages of a common pool.

    Attributes:
        keys: As for `paged_attention`.
        values: Likewise.
        table: The sequence's pages in the pool. None if it has all of them, in order.
        capacity: The most tokens that the sequence holds.
        sharing: As for `paged_attention`.
    """

    keys: Pool
    values: Pool
    table: Int[Array, " N"] | None
    capacity: int = dataclasses.field(metadata={"static": True})
    sharing: Sharing | None = None

    @classmethod
    def empty(
        cls,
        capacity: int,
        kv_heads: int,
        width: int,
        dtype: DTypeLike,
        stored: DTypeLike | None = None,
    ) -> "KVCache":
        """`stored` is an FP8 format to keep them in."""
        shape = max(count_pages(capacity), 1), PAGE_SIZE, kv_heads, width

        def pool() -> Pool:
            if stored is None:
                return jnp.zeros(shape, dtype)
            codes, fmt = jnp.zeros(shape, jnp.uint8), fp8.resolve(dtype=stored)
            scales = jnp.zeros((len(codes), 1, kv_heads, PAGE_SIZE), jnp.float32)
            return Fp8Pages(codes, scales, fmt.dtype, jnp.dtype(dtype), fmt.max, fmt.native)

        return cls(pool(), pool(), None, capacity)

    def with_sharing(self, sharing: Sharing | None) -> "KVCache":
        return dataclasses.replace(self, sharing=sharing)

    def read(self, positions: Int[Array, " T"]) -> tuple[Array, Array]:
        """The keys and values at some positions; zeros where there are none."""
        page, offset = jnp.divmod(self._slots_of(positions), PAGE_SIZE)

        def rows_of(pool: Pool) -> Array:
            if not isinstance(pool, Fp8Pages):
                return take(pool, page, offset)
            scales = pool.scales.at[page, 0, :, offset].get(mode="clip")
            return pool.values_of(rows_of(pool.codes), scales[..., None])

        return rows_of(self.keys), rows_of(self.values)

    def write(
        self,
        positions: Int[Array, " T"],
        keys: Float[Array, "T kv_heads D"],
        values: Float[Array, "T kv_heads D"],
    ) -> "KVCache":
        """Skips positions that are negative, past the capacity, or without a page."""
        return self._update(_scatter, positions, keys, values)[0]

    def append(
        self,
        positions: Int[Array, " T"],
        q: Float[Array, "T H D"],
        k: Float[Array, "T kv_heads D"],
        v: Float[Array, "T kv_heads D"],
        turns: tuple[Float[Array, "T D/2"], Float[Array, "T D/2"]],
        implementation: Implementation | None = None,
    ) -> tuple["KVCache", Float[Array, "T H D"]]:
        """`write`, after RoPE by the cosines and sines in `turns`. Also rotates the queries."""
        implementation = resolve(implementation)

        def rotate_and_scatter(pools: Pools, rows: Any) -> tuple[Pools, Array]:
            slots, q, k, v, turns = rows

            def xla() -> tuple[Pools, Array]:
                places, cos, sin = unfused((slots, *turns))
                new = unfused((rotate(k, cos, sin), v))
                return _scatter(pools, (places, *new))[0], rotate(q, cos, sin)

            # The kernel has no gradient, which only a sequence's own cache is asked for.
            if self.table is None or not suits_fusion(
                [x for x in pools if isinstance(x, Array)], q, k, v
            ):
                return xla()
            return run(implementation, xla, lambda backend: append(pools, *rows, backend=backend))

        return self._update(rotate_and_scatter, positions, q, k, v, turns)

    def _update(self, function: Any, positions: Array, *rows: Any) -> tuple["KVCache", Any]:
        if self.table is not None:
            function = functools.partial(into_shared, function)
        pools, slots = (self.keys, self.values), self._slots_of(positions)
        (keys, values), result = function(pools, (slots, *rows))
        return dataclasses.replace(self, keys=keys, values=values), result

    def _slots_of(self, positions: Int[Array, " T"]) -> Int[Array, " T"]:
        positions = jnp.where(positions < self.capacity, positions, -1).astype(jnp.int32)
        return Pages(self.page_table, len(self.keys), PAGE_SIZE).slots_of(take, positions)


def rotate(
    x: Float[Array, "T heads D"], cos: Float[Array, "T D/2"], sin: Float[Array, "T D/2"]
) -> Float[Array, "T heads D"]:
    """Half-split (GPT-NeoX) RoPE: channel i is paired with channel i + D/2."""
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), cos[:, None], sin[:, None]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def _scatter(pools: Pools, rows: tuple[Array, ...]) -> tuple[Pools, None]:
    # By page, since XLA on a CPU copies a pool of one head that it has to reshape.
    page, offset = jnp.divmod(rows[0], PAGE_SIZE)
    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}

    def with_rows(pool: Pool, new: Array) -> Pool:
        if not isinstance(pool, Fp8Pages):
            return pool.at[page, offset].set(new.astype(pool.dtype), **options)
        fmt, new = fp8.resolve(dtype=pool.format), finite_or_nan(new.astype(pool.dtype))
        codes, scales = fp8.quantize(new, fmt, power_of_two=True, implementation="xla")
        scales = pool.scales.at[page, 0, :, offset].set(scales, **options)
        return dataclasses.replace(
            pool, codes=with_rows(pool.codes, codes.view("u1")), scales=scales
        )

    keys, values = map(with_rows, pools, rows[1:])
    return (keys, values), None
