"""The gated delta rule (Yang et al., 2025, "Gated Delta Networks"), with exact rollback.

For each token and head: S = exp(g) S; u = beta (v - k S); S = S + outer(k, u); output q S. That
cannot be inverted, so the stored S lags behind the text, and the later changes are replayed.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float

from jaxspec.core.delta_state import DeltaState, Positions, Tokens
from jaxspec.dispatch import Implementation, resolve, run, with_gradient_of
from jaxspec.pallas import gated_delta as kernels

_CHUNK = 64
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def gated_delta(
    state: DeltaState,
    tokens: Tokens,
    positions: Positions,
    implementation: Implementation | None = None,
) -> tuple[DeltaState, Float[Array, "T H V"]]:
    """Reads the tokens. Padding gives zeros, and no token's NaN reaches an earlier one's output."""
    implementation = resolve(implementation)

    def step(*arguments: Any) -> tuple[DeltaState, Array]:
        return run(
            implementation,
            lambda: _in_chunks(*arguments),
            lambda backend: kernels.gated_delta(*arguments, backend=backend),
        )

    if len(tokens.q) > len(state.keys):
        return _in_chunks(state, tokens, positions)
    return with_gradient_of(_in_chunks, step)(state, tokens, positions)


def _in_chunks(state: DeltaState, tokens: Tokens, at: Positions) -> tuple[DeltaState, Array]:
    count, size, group = len(tokens.q), len(state.keys), tokens.v.shape[1] // tokens.k.shape[1]
    tokens = tokens._replace(q=tokens.q.repeat(group, axis=1), k=tokens.k.repeat(group, axis=1))
    old, new = at.checkpoint + jnp.arange(size), at.start + jnp.arange(count)
    checkpoint = jnp.where(at.checkpoint > 0, state.checkpoint, 0)
    pending = [ring[old % size] for ring in state[1:]]

    # A zero weight would not hide a NaN, so it is taken out, and put back in the results.
    is_finite = jnp.hstack([jnp.isfinite(x).reshape(count, -1) for x in tokens]).all(axis=1)
    is_valid, is_spoilt = new < at.end, jnp.cumsum(~is_finite) > 0
    tokens = Tokens(*(_kept(is_valid & ~is_spoilt, x) for x in tokens))
    results = _scan_chunks(_replay(checkpoint, old < at.start, *pending), tokens)
    updates, outputs = (_kept(is_valid, _kept(~is_spoilt, x, jnp.nan)) for x in results)

    changes = tokens.k, updates, tokens.log_decays
    is_folded = jnp.append(old < jnp.minimum(at.start, at.new_checkpoint), new < at.new_checkpoint)
    joined = map(jnp.concatenate, zip(pending, changes, strict=True))
    places = jnp.where(is_valid & (new >= at.new_checkpoint), new % size, size)
    rings = (x.at[places].set(y, mode="drop") for x, y in zip(state[1:], changes, strict=True))
    return DeltaState(_replay(checkpoint, is_folded, *joined), *rings), outputs


def _replay(matrix: Array, chosen: Bool[Array, " n"], *changes: Array) -> Float[Array, "H K V"]:
    """Applies the chosen tokens' changes, in order."""
    keys, updates, log_decays = (_kept(chosen, x) for x in changes)
    onwards = lax.cumsum(log_decays, reverse=True)
    weights = jnp.exp(jnp.pad(onwards[1:], ((0, 1), (0, 0))))
    added = _einsum("nhk,nhv->hkv", keys * weights[..., None], updates)
    return jnp.exp(onwards[0])[:, None, None] * matrix + added


def _scan_chunks(matrix: Array, tokens: Tokens) -> tuple[Array, Array]:
    """The updates and the outputs, by the chunkwise form, which needs only matrix products."""
    count, size = len(tokens.q), min(len(tokens.q), _CHUNK)

    def in_chunks(x: Array) -> Float[Array, "chunks H size _"]:
        x = jnp.pad(x.reshape(*x.shape[:2], -1), ((0, -count % size), (0, 0), (0, 0)))
        return x.reshape(-1, size, *x.shape[1:]).swapaxes(1, 2)

    q, k, v, log_decays, betas = map(in_chunks, tokens)
    totals, causal = jnp.cumsum(log_decays, axis=2), jnp.tri(size, dtype=bool)[None, None]
    decays = jnp.exp(jnp.where(causal, totals - totals.mT, -jnp.inf))
    # Within a chunk, each update depends on the earlier ones through a triangular system.
    system = betas * decays * _einsum("chik,chjk->chij", k, k)
    sides = betas * jnp.concatenate([jnp.exp(totals) * k, v], axis=3)
    solved = solve_triangular(system, sides, lower=True, unit_diagonal=True)
    scores = decays * _einsum("chik,chjk->chij", q, k)
    at_end = k * decays[:, :, -1, :, None], jnp.exp(totals[:, :, -1:])

    def read_chunk(matrix: Array, chunk: Any) -> tuple[Array, tuple[Array, Array]]:
        (recall, values), q, scores, (k, decay) = chunk
        updates = values - _einsum("hik,hkv->hiv", recall, matrix)
        outputs = _einsum("hik,hkv->hiv", q, matrix) + _einsum("hij,hjv->hiv", scores, updates)
        return decay * matrix + _einsum("hik,hiv->hkv", k, updates), (updates, outputs)

    chunks = jnp.split(solved, k.shape[3:], axis=3), q * jnp.exp(totals), scores, at_end
    results = lax.scan(read_chunk, matrix, chunks)[1]
    return jax.tree.map(lambda x: lax.collapse(x.swapaxes(1, 2), 0, 2)[:count], results)


def _kept(rows: Bool[Array, " n"], x: Array, otherwise: float = 0) -> Array:
    return jnp.where(lax.expand_dims(rows, range(1, x.ndim)), x, otherwise)
