"""Sparse attention over one or more pools: its forward pass, joined to its backward pass."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.core.indexing import PADDING, take
from jaxspec.core.rows import Rows
from jaxspec.dispatch import Implementation, resolve, run
from jaxspec.fp8 import dequantize, formats
from jaxspec.ops.sparse import attention_backward as backward
from jaxspec.ops.sparse.listed_rows import Products, add_in_order, einsum, with_products
from jaxspec.pallas import configs
from jaxspec.pallas.sparse import attention as kernels
from jaxspec.utils import devices
from jaxspec.utils.chunks import chunk_size, map_chunks


class _Operands(NamedTuple):
    q: Float[Array, "T H D"]
    pools: list[Rows]
    lists: list[Int[Array, "T _"]]
    scale: Float[Array, ""]
    sinks: Float[Array, "S H"]  # token t has row t % S


class _Options(NamedTuple):
    value_dim: int
    split_size: int | None
    return_logs: bool
    deterministic: bool
    widen: bool
    architecture: str | None
    implementation: Implementation | None


def attend_to_pools(
    q: Float[Array, "T H D"],
    pools: list[Rows],
    lists: list[Int[Array, "T _"]],
    *,
    scale: Float[ArrayLike, ""],
    sink: Float[Array, "*S H"] | None,
    value_dim: int,
    split_size: int | None = None,
    return_logs: bool = False,
    deterministic: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """`sparse_attention` with one softmax over several pools, stored alike, each with its list.

    With `return_logs` it also gives the log of each listed row's probability, summed over heads.
    The backward pass ignores those, so the caller must let no gradient reach them.
    """
    sink = jnp.full(q.shape[1], -jnp.inf) if sink is None else sink
    sinks = jnp.asarray(sink, jnp.float32).reshape(-1, q.shape[1])
    chip = (
        formats.needs_widening(pools[0].codes.dtype),
        devices.architecture_of(devices.default_device()),
    )
    options = _Options(
        value_dim, split_size, return_logs, deterministic, *chip, resolve(implementation)
    )
    out, logs = _jitted(options, _Operands(q, pools, lists, jnp.asarray(scale, jnp.float32), sinks))
    return (out, logs) if return_logs else out


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: _Options, operands: _Operands) -> tuple[Array, Array | None]:
    if options.return_logs:
        return _attend_and_save(options, operands)[0]
    return _forward(options, operands, with_sums=False)


def _attend_and_save(options: _Options, operands: _Operands) -> Any:
    (out, log_sums), logs = _forward(options, operands, with_sums=True), None
    log_sums = jnp.logaddexp(log_sums, _sink_of_each_token(operands))
    log_sums = jnp.where(log_sums == -jnp.inf, 0, log_sums)
    if options.return_logs:
        masses = functools.partial(backward.log_masses, _saved(operands, log_sums))
        logs = with_products(masses, options.architecture, options.implementation)
    return (out, logs), (operands, out, log_sums)


def _backward(options: _Options, residuals: Any, cotangents: Any) -> tuple[_Operands]:
    operands, out, log_sums = residuals

    def gradients(products: Products) -> backward.Gradients:
        if options.deterministic:
            products = products._replace(add=add_in_order)
        return backward.gradients(_saved(operands, log_sums), out, cotangents[0], products)

    d = with_products(gradients, options.architecture, options.implementation)
    # An unlisted row's zero gradient must not meet a NaN among its codes or its scales.
    finite = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), operands.pools)
    _, to_pools = jax.vjp(functools.partial(_joined, operands.q.dtype), finite)
    d_sinks = jnp.exp(_sink_of_each_token(operands) - log_sums) * d.log_sums
    d_sinks = d_sinks.reshape(-1, *operands.sinks.shape).sum(0)
    no_lists: Any = [None] * len(operands.lists)
    return (_Operands(d.q, to_pools((d.keys, d.values))[0], no_lists, d.scale, d_sinks),)


_attend.defvjp(_attend_and_save, _backward)
_jitted = jax.jit(_attend, static_argnums=0)


def _forward(options: _Options, operands: _Operands, *, with_sums: bool) -> Any:
    """The output and, `with_sums`, each head's log-sum-exp without its sink."""
    size = configs.attention(options.architecture, operands.q, options.value_dim, operands.pools[0])
    sizes = {"value_dim": options.value_dim, "with_sums": with_sums}
    launch: Any = sizes | {"split_size": options.split_size, "widen": options.widen, "size": size}
    return run(
        options.implementation,
        lambda: _forward_in_xla(operands, options.value_dim, with_sums),
        lambda backend: kernels.sparse_attention(*operands, **launch, backend=backend),
    )


def _forward_in_xla(operands: _Operands, value_dim: int, with_sums: bool) -> Any:
    def chunk(tokens: Any) -> tuple[Array, Array | None]:
        (q, lists, sink), pools = tokens, operands.pools
        listed = [
            jax.tree.map(lambda x, at=at: take(x, at), pool)
            for pool, at in zip(pools, lists, strict=True)
        ]
        keys, values = _joined(q.dtype, listed)
        exists = _joined_lists(pools, lists)[:, None] >= 0
        scores = jnp.where(exists, operands.scale * einsum("thd,tnd->thn", q, keys), -jnp.inf)
        peak = jnp.max(scores, axis=2)
        peak = lax.stop_gradient(jnp.where(peak == -jnp.inf, 0, peak))
        weights = jnp.exp(scores - peak[..., None])
        values = keys[..., :value_dim] if values is None else values
        mixed, total = einsum("thn,tnd->thd", weights.astype(q.dtype), values), weights.sum(2)
        with_sink = jnp.where(total == 0, 1, total + jnp.exp(sink - peak))
        out = (mixed / with_sink[..., None]).astype(q.dtype)
        return out, peak + jnp.log(total) if with_sums else None

    size = chunk_size(sum(x.shape[1] for x in operands.lists) * max(operands.q.shape[1:]))
    return map_chunks(chunk, (operands.q, operands.lists, _sink_of_each_token(operands)), size)


def _saved(operands: _Operands, log_sums: Array) -> backward.Saved:
    q, pools, lists, scale, _ = operands
    return backward.Saved(q, *_joined(q.dtype, pools), _joined_lists(pools, lists), scale, log_sums)


def _joined(dtype: Any, pools: list[Rows]) -> tuple[Array, Array | None]:
    """The keys of all the pools, dequantised, and any separate values."""
    keys, scales, rotary, values = jax.tree.map(lambda *x: jnp.concatenate(x, -2), *pools)
    keys = (keys if scales is None else dequantize(keys, scales)).astype(dtype)
    return keys if rotary is None else jnp.concatenate([keys, rotary.astype(dtype)], -1), values


def _joined_lists(pools: list[Rows], lists: list[Array]) -> Int[Array, "T n"]:
    joined, first = [], 0
    for pool, rows in zip(pools, lists, strict=True):
        joined.append(jnp.where((rows >= 0) & (rows < len(pool.codes)), first + rows, PADDING))
        first += len(pool.codes)
    return jnp.hstack(joined)


def _sink_of_each_token(operands: _Operands) -> Float[Array, "T H"]:
    return jnp.tile(operands.sinks, (len(operands.q) // len(operands.sinks), 1))
