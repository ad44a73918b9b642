"""The gated delta rule for a decoding step. A program keeps one head's matrix in registers."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from jaxspec.core.delta_state import DeltaState, Positions, Tokens
from jaxspec.core.intrinsics import Ref, barrier, iota, load, loop, store
from jaxspec.pallas.lowering import Backend, launch


def gated_delta(
    state: DeltaState, tokens: Tokens, positions: Positions, *, backend: Backend
) -> tuple[DeltaState, Float[Array, "T H V"]]:
    """The new checkpoint may not be past `start`. The state is updated in place."""
    return launch(
        _delta_rule,
        state,
        tokens,
        positions,
        out=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (state, tokens.v)),
        grid=(len(state.checkpoint),),
        num_warps=8,
        input_output_aliases={number: number for number in range(len(state))},
        backend=backend,
    )


def _delta_rule(_: Ref, tokens: Tokens, positions: Positions, out: tuple[DeltaState, Ref]) -> None:
    (state, outputs), head, at = out, pl.program_id(0), Positions(*map(load, positions))
    (num_heads, key_dim, value_dim), size = state.checkpoint.shape, jnp.int32(state.keys.shape[0])
    key_head = lax.div(head, jnp.int32(num_heads // tokens.k.shape[1]))
    rows, columns, is_live = iota(key_dim)[:, None], iota(value_dim)[None], at.end > at.start

    def replay(position: Array, matrix: Array) -> Array:
        place = lax.rem(position, size), head
        change = load(state.keys, *place, rows) * load(state.updates, *place, columns)
        return jnp.exp(load(state.log_decays, *place)) * matrix + change

    def read_token(number: Array, matrix: Array) -> Array:
        q, k = (load(x, number, key_head, rows) for x in (tokens.q, tokens.k))
        log_decay, beta = load(tokens.log_decays, number, head), load(tokens.betas, number, head)
        matrix *= jnp.exp(log_decay)
        update = beta * (load(tokens.v, number, head, columns) - jnp.sum(k * matrix, 0)[None])
        matrix += k * update
        is_valid = at.start + number < at.end
        output = jnp.where(is_valid, jnp.sum(q * matrix, 0)[None], 0)
        store(outputs, number, head, columns, value=output)
        place = jnp.where(is_valid, lax.rem(at.start + number, size), size), head
        store(state.keys, *place, rows, value=k)
        store(state.updates, *place, columns, value=update)
        store(state.log_decays, *place, value=log_decay)
        return matrix

    matrix = load(state.checkpoint, head, rows, columns, where=is_live & (at.checkpoint > 0))
    matrix = loop(at.checkpoint, at.new_checkpoint, replay, matrix)
    barrier(state.checkpoint)
    has_moved = at.new_checkpoint > at.checkpoint
    store(state.checkpoint, head, rows, columns, value=matrix, where=has_moved)
    matrix = loop(at.new_checkpoint, jnp.where(is_live, at.start, 0), replay, matrix)
    barrier(state.keys)
    loop(0, tokens.q.shape[0], read_token, matrix)
