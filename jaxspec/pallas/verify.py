"""Chain verification from logits: target-only, token by token, and as a block."""

import functools

from jax import Array
from jaxtyping import Int, UInt32

from jaxspec.pallas import sizes
from jaxspec.pallas.lowering import Backend, Ref, iota, launch, load
from jaxspec.pallas.race import draw, draw_within, load_noise
from jaxspec.pallas.rows import Rows
from jaxspec.pallas.sample import sample_rows
from jaxspec.pallas.softmax import Softmax
from jaxspec.pallas.survey import survey
from jaxspec.pallas.verdict import store_verdict, verdict_shape
from jaxspec.rules.chain import Odds, Verdict, at_row, stop_by_match, verify_by_ratio
from jaxspec.rules.drafts import Drafts
from jaxspec.rules.noise import Stream


def match_chain(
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


def weigh_chain(
    key: UInt32[Array, "2"],
    position: Int[Array, ""],
    drafts: Drafts,
    target: Rows,
    draft: Rows,
    *,
    as_block: bool,
    filtered: bool,
    backend: Backend,
) -> Verdict:
    return launch(
        functools.partial(_accept_and_resample, as_block=as_block),
        key,
        position,
        drafts,
        *survey([target, draft], filtered=filtered, backend=backend),
        out=verdict_shape(len(target.logits)),
        num_warps=sizes.RATIO_WARPS,
        backend=backend,
    )


def _match_drafts(drafts: Drafts, samples: Ref, out: Verdict) -> None:
    rows = iota(samples.shape[0])
    tokens, _, known = drafts.read(load, rows)
    sampled = load(samples, rows)
    stop = stop_by_match(tokens, known, sampled)
    store_verdict(out, stop.verdict(tokens, at_row(sampled, stop.row)))


def _accept_and_resample(
    key: Ref,
    position: Ref,
    drafts: Drafts,
    target: Rows,
    draft: Rows,
    out: Verdict,
    *,
    as_block: bool,
) -> None:
    num_rows = target.logits.shape[0]
    rows, noise = iota(num_rows), load_noise(key, position)
    tokens, columns, known = drafts.read(load, rows)
    p, q = Softmax.read(target, rows), Softmax.read(draft, rows)

    def draw_residual(row: Array, discount: Array, rival: Array) -> Array:
        own = p.at(row)
        weights = drafts.excess(load, own.probs, q.at(row).probs, discount)
        return draw_within(own, weights, noise.ahead(row), rival)

    verdict = verify_by_ratio(
        Odds(tokens, known, p.usable, p.probs(tokens), q.probs(columns)),
        noise,
        draw_residual,
        lambda row: draw(p.at(row), noise.ahead(row), Stream.RESAMPLE),
        block_size=num_rows - 1 if as_block else None,
    )
    store_verdict(out, verdict)
