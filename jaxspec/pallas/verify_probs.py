"""Chain verification from probabilities and given coins."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import Backend, Ref, iota, launch, load, store
from jaxspec.pallas.verdict import store_verdict, verdict_shape
from jaxspec.rules.chain import Verdict, first_past, residual, stop_by_ratio
from jaxspec.rules.drafts import Chain


def verify_probs(
    chain: Chain, coins: Float[Array, " K+1"], final_coin: Float[Array, ""], *, backend: Backend
) -> Verdict:
    num_rows, vocab = chain.target_probs.shape
    table = jax.ShapeDtypeStruct((num_rows, pl.cdiv(vocab, sizes.PROBS.tile)), jnp.float32)
    run = functools.partial(launch, num_warps=sizes.PROBS.num_warps, backend=backend)
    masses = run(_weigh_tiles, chain, out=(table, table), grid=table.shape)
    return run(_walk_coins, chain, coins, final_coin, *masses, out=verdict_shape(num_rows))


def _tile_ids(chain: Chain, tile: Int[Array, ""]) -> Int[Array, " tile"]:
    return tile * sizes.PROBS.tile + iota(min(sizes.PROBS.tile, chain.target_probs.shape[1]))


def _weigh_tiles(chain: Chain, out: tuple[Ref, Ref]) -> None:
    row, tile = pl.program_id(0), pl.program_id(1)
    p, q = chain.read_probs(load, row, _tile_ids(chain, tile))
    store(out[0], row, tile, value=jnp.sum(jnp.where(p >= 0, p, math.nan)))
    store(out[1], row, tile, value=jnp.sum(residual(p, q)))


def _walk_coins(
    chain: Chain,
    coins: Ref,
    final_coin: Ref,
    target_masses: Ref,
    residual_masses: Ref,
    out: Verdict,
) -> None:
    rows, tiles = map(iota, target_masses.shape)
    tokens, known = chain.read_tokens(load, rows)
    totals = jnp.sum(load(target_masses, rows[:, None], tiles), axis=1)
    usable = jnp.isfinite(totals) & (totals > 0)
    stop = stop_by_ratio(
        tokens, known, usable, *chain.read_probs(load, rows, tokens), load(coins, rows)
    )

    masses = load(residual_masses, stop.row, tiles)
    from_residual = stop.rejected & (jnp.sum(masses) > 0)
    masses = jnp.where(from_residual, masses, load(target_masses, stop.row, tiles))
    threshold = load(final_coin) * jnp.sum(masses)
    tile = first_past(masses, threshold)
    p, q = chain.read_probs(load, stop.row, _tile_ids(chain, tile))
    remainder = threshold - jnp.sum(jnp.where(tiles < tile, masses, 0))
    lane = first_past(jnp.where(from_residual, residual(p, q), p), remainder)
    store_verdict(out, stop.verdict(tokens, tile * sizes.PROBS.tile + lane))
