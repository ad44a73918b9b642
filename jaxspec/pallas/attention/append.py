"""RoPE on a step's queries and keys, and the write of its keys and values, in one launch."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.core.e4m3 import encode, scale_groups
from jaxspec.core.fp8_pages import Fp8Pages, Pool, finite_or_nan
from jaxspec.core.intrinsics import Ref, exact_divide, iota, load, store
from jaxspec.pallas.lowering import Backend, launch


def append(
    pools: tuple[Pool, Pool],
    slots: Int[Array, " T"],
    q: Float[Array, "T H D"],
    k: Float[Array, "T kv_heads D"],
    v: Float[Array, "T kv_heads D"],
    turns: tuple[Float[Array, "T D/2"], Float[Array, "T D/2"]],
    *,
    backend: Backend,
) -> tuple[tuple[Pool, Pool], Float[Array, "T H D"]]:
    """Gives the pools, updated in place, and the rotated queries. `turns` is cosines and sines."""
    return launch(
        _append_token,
        pools,
        slots,
        q,
        k,
        v,
        turns,
        out=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (pools, q)),
        grid=(len(q),),
        num_warps=8,
        input_output_aliases={number: number for number in range(len(jax.tree.leaves(pools)))},
        backend=backend,
    )


def _append_token(
    pools: Ref, slots: Ref, q: Ref, k: Ref, v: Ref, turns: tuple[Ref, Ref], out: tuple[Ref, Ref]
) -> None:
    ((keys, values), queries), token, half = out, pl.program_id(0), q.shape[2] // 2
    pairs, slot, size = iota(half)[None], load(slots, token), jnp.int32(keys.shape[1])
    place = lax.div(slot, size), lax.rem(slot, size)
    cos, sin = (load(table, token, pairs) for table in turns)

    def read(x: Ref) -> list[Array]:
        heads = iota(x.shape[1])[:, None]
        return [load(x, token, heads, first + pairs).astype(jnp.float32) for first in (0, half)]

    def write(x: Ref, row: tuple[Array, ...], *halves: Array) -> None:
        heads = iota(x.shape[-2])[:, None]
        if isinstance(x, Fp8Pages):
            halves = tuple(
                finite_or_nan(each.astype(x.dtype).astype(jnp.float32)) for each in halves
            )
            peaks = jnp.maximum(*(jnp.where(each == each, jnp.abs(each), 0) for each in halves))
            scales = scale_groups(jnp.where(pairs < half, peaks, 0), x.bound, True)[1][:, None]
            store(x.scales, row[0], 0, heads, row[1], value=scales)
            x, halves = (
                x.codes,
                tuple(encode(exact_divide(each, scales), x.format) for each in halves),
            )
        for first, value in zip((0, half), halves, strict=True):
            store(x, *row, heads, first + pairs, value=value, where=pairs < half)

    # Every load comes before the first store, so that they are all in flight together.
    (qa, qb), (ka, kb), halves = map(read, (q, k, v))
    write(queries, (token,), qa * cos - qb * sin, qa * sin + qb * cos)
    write(keys, place, ka * cos - kb * sin, ka * sin + kb * cos)
    write(values, place, *halves)
