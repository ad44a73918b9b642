"""Chain verification from logits: target-only, and token by token."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import Backend, Ref, iota, launch, load
from jaxspec.pallas.sample import load_noise, sample_rows
from jaxspec.pallas.softmax import Softmax
from jaxspec.pallas.survey import Rows, block_ids, survey
from jaxspec.pallas.verdict import store_verdict, verdict_shape
from jaxspec.rules.chain import Verdict, at_row, residual, stop_by_match, stop_by_ratio
from jaxspec.rules.drafts import Drafts
from jaxspec.rules.noise import BLOCK, Noise, Stream, race


def verify_target_only(
    key: UInt32[Array, "2"],
    position: Int[Array, ""],
    drafts: Drafts,
    target: Rows,
    *,
    filtered: bool,
    backend: Backend,
) -> Verdict:
    samples = sample_rows(key, position, target, filtered=filtered, backend=backend)
    out = verdict_shape(len(samples))
    return launch(_match_drafts, drafts, samples, out=out, num_warps=1, backend=backend)


def verify_token(
    key: UInt32[Array, "2"],
    position: Int[Array, ""],
    drafts: Drafts,
    target: Rows,
    draft: Rows,
    *,
    filtered: bool,
    backend: Backend,
) -> Verdict:
    return launch(
        _accept_and_resample,
        key,
        position,
        drafts,
        *survey([target, draft], filtered=filtered, backend=backend),
        out=verdict_shape(len(target.logits)),
        num_warps=sizes.TOKEN.num_warps,
        backend=backend,
    )


def _match_drafts(drafts: Drafts, samples: Ref, out: Verdict) -> None:
    rows = iota(samples.shape[0])
    tokens, _, known = drafts.read(load, rows)
    sampled = load(samples, rows)
    stop = stop_by_match(tokens, known, sampled)
    store_verdict(out, stop.verdict(tokens, at_row(sampled, stop.row)))


def _accept_and_resample(
    key: Ref, position: Ref, drafts: Drafts, target: Rows, draft: Rows, out: Verdict
) -> None:
    rows = iota(target.logits.shape[0])
    noise = load_noise(key, position)
    tokens, columns, known = drafts.read(load, rows)
    p, q = Softmax.read(target, rows), Softmax.read(draft, rows)
    coins = noise.ahead(rows).coin()
    stop = stop_by_ratio(tokens, known, p.usable, p.probs(tokens), q.probs(columns), coins)

    p, q = p.at(stop.row), q.at(stop.row)
    noise = noise.ahead(stop.row)

    def residual_at(ids: Int[Array, "*n"]) -> Float[Array, "*n"]:
        return residual(p.probs(ids), q.probs(drafts.columns_of(load, ids)))

    block, from_residual = _race_blocks(p, residual_at, stop.rejected, noise)
    ids = block_ids(block)
    weights = jnp.where(from_residual, residual_at(ids), p.probs(ids))
    token = block * BLOCK + race(weights, noise.token_clocks(Stream.RESAMPLE, iota(BLOCK)))
    store_verdict(out, stop.verdict(tokens, token))


class _Search(NamedTuple):
    unread: Float[Array, "groups n"]  # bounds on the blocks' scores; 0 once read
    leaders: Int[Array, " groups"]  # each group's most promising unread block
    limits: Float[Array, " groups"]  # the leaders' bounds
    winner: Int[Array, ""]
    score: Float[Array, ""]


def _race_blocks(
    target: Softmax,
    residual_at: Callable[[Array], Array],
    rejected: Bool[Array, ""],
    noise: Noise,
) -> tuple[Int[Array, ""], Bool[Array, ""]]:
    """Picks a block by its residual mass if `rejected` and there is any, else by the target's.

    A block's residual mass is at most its target mass, which the survey knows. So blocks are
    read in the order of that bound, a few at a time, until no unread one could win the race.
    The expected number is about 1 / P(rejection), whatever the size of the vocabulary.
    """
    num_blocks = len(iota(target.source.num_blocks))
    groups = iota(min(sizes.TOKEN.tile // BLOCK, num_blocks))
    # Likely tokens have low ids, so neighbouring blocks go to different groups.
    blocks = groups[:, None] + iota(num_blocks // len(groups)) * len(groups)
    clocks_of = functools.partial(noise.block_clocks, Stream.RESAMPLE)
    bounds = target.block_probs(blocks) / clocks_of(blocks)

    def plan(unread: Array, winner: Array, score: Array) -> _Search:
        leaders = groups + lax.argmax(unread, 1, jnp.int32) * len(groups)
        return _Search(unread, leaders, jnp.max(unread, axis=1), winner, score)

    def read_leaders(search: _Search) -> _Search:
        masses = jnp.sum(residual_at(block_ids(search.leaders)), axis=1)
        scores = masses / clocks_of(search.leaders)
        best = jnp.max(scores)
        challenger = jnp.max(jnp.where(scores == best, search.leaders, 0))
        return plan(
            jnp.where(blocks == search.leaders[:, None], 0, search.unread),
            jnp.where(best > search.score, challenger, search.winner),
            jnp.maximum(best, search.score),
        )

    start = plan(bounds, jnp.int32(0), jnp.float32(0))
    favourite = at_row(start.leaders, lax.argmax(start.limits, 0, jnp.int32))
    end = lax.while_loop(lambda s: rejected & (jnp.max(s.limits) > s.score), read_leaders, start)
    return jnp.where(end.score > 0, end.winner, favourite), end.score > 0
