"""Exact verification of a chain of drafts, from logits."""

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, PRNGKeyArray, UInt32

from jaxspec import checks
from jaxspec.implementation import Implementation, run
from jaxspec.pallas import verify as kernels
from jaxspec.pallas.survey import Rows
from jaxspec.rules.chain import PADDING, Verdict, residual, stop_by_match, stop_by_ratio
from jaxspec.rules.distribution import Sampling
from jaxspec.rules.drafts import Drafts
from jaxspec.rules.indexing import take
from jaxspec.rules.noise import Noise, Stream, key_words
from jaxspec.sampling import all_probs, draw, draw_rows, may_filter, scalar_sampling

Method = Literal["auto", "target_only", "token"]


def verify(
    key: PRNGKeyArray,
    draft_tokens: Int[ArrayLike, " K"],
    target_logits: Float[ArrayLike, "K+1 vocab"],
    draft_logits: Float[ArrayLike, "K draft_vocab"] | None = None,
    *,
    sampling: Sampling = Sampling(),
    draft_sampling: Sampling | None = None,
    draft_vocab: Int[ArrayLike, " draft_vocab"] | None = None,
    position: Int[ArrayLike, ""] | None = None,
    method: Method = "auto",
    implementation: Implementation | None = None,
) -> Verdict:
    """Accepts a prefix of the drafts and adds one token, distributed as the target's own.

    With target distribution p and draft distribution q, "token" accepts draft x with
    probability min(1, p(x) / q(x)) and replaces the first failure by a draw from
    max(p - q, 0). "target_only" samples each row as `sample` would and accepts drafts while
    they match. At temperature 0 both are greedy verification.

    Args:
        key: A JAX random key. "token" needs a fresh one each round; "target_only" needs a
            fresh key or a later `position`.
        draft_tokens: Target ids. -1 ends the chain early.
        target_logits: Row i predicts the token after the first i drafts.
        draft_logits: Row i is what draft i was sampled from. Leave it out for drafts that
            were chosen in any other way.
        sampling: The target's temperature and filters.
        draft_sampling: How the drafts were drawn from `draft_logits`; `sampling` by default.
        draft_vocab: The target id of each column of `draft_logits`, if not its own index.
        position: Row i uses the noise of `position + i`; 0 by default.
        method: "auto" is "token" with `draft_logits` and "target_only" without.
        implementation: "triton", "interpret", "xla", or None for the fastest that works.

    Returns:
        A `Verdict`. Malformed drafts and target rows are reported in its `status`.

    Examples:
        >>> logits = jnp.eye(3)  # the target's greedy text is 0, 1, 2
        >>> greedy = Sampling(temperature=0.0)
        >>> verify(jax.random.key(0), jnp.array([0, 2]), logits, sampling=greedy).tokens
        Array([ 0,  1, -1], dtype=int32)

    References:
        Leviathan, Kalman and Matias, "Fast Inference from Transformers via Speculative
        Decoding", 2023.
    """
    tokens = checks.integers("draft_tokens", draft_tokens, ("K",))
    logits = checks.floats("target_logits", target_logits, (len(tokens) + 1, "vocab"))
    target = Rows(logits, scalar_sampling("sampling", sampling))
    method = choose_method(method, "draft_logits", draft_logits is not None)
    draft_sampling = sampling if draft_sampling is None else draft_sampling

    draft, draft_size = None, 0
    if draft_logits is not None:
        draft_logits = checks.floats("draft_logits", draft_logits, (len(tokens), "draft_vocab"))
        draft_size = draft_logits.shape[1]
        if method == "token":
            drawn_by = scalar_sampling("draft_sampling", draft_sampling)
            draft = Rows(at_least_one_row(draft_logits, 0), drawn_by)
    if draft_vocab is not None:
        _check_one_to_one(draft_vocab)
        draft_vocab = checks.integers("draft_vocab", draft_vocab, (draft_size or "draft_vocab",))
        draft_size = len(draft_vocab)

    return _verify(
        key_words(checks.key(key)),
        checks.integers("position", 0 if position is None else position, ()),
        Drafts.locate(at_least_one_row(tokens, PADDING), logits.shape[1], draft_size, draft_vocab),
        target,
        draft,
        filtered=may_filter(logits, sampling, sampling if draft is None else draft_sampling),
        implementation=implementation,
    )


def choose_method(method: Method, name: str, has_distribution: bool) -> Method:
    """Resolves "auto", and refuses a method that needs the missing argument `name`."""
    checks.option("method", method, get_args(Method))
    if method == "auto":
        return "token" if has_distribution else "target_only"
    if method == "token" and not has_distribution:
        raise ValueError(
            f'method="token" needs {name}, to know how the drafts were sampled; got none. '
            'Use method="target_only" for drafts that were not sampled.'
        )
    return method


def at_least_one_row(array: Array, fill: int) -> Array:
    """Kernels take no empty operands, so no drafts become one draft of padding."""
    return array if len(array) else jnp.full((1, *array.shape[1:]), fill, array.dtype)


def _check_one_to_one(draft_vocab: ArrayLike) -> None:
    if not checks.is_traced(draft_vocab) and np.ndim(draft_vocab) == 1:
        ids, counts = np.unique(np.asarray(draft_vocab), return_counts=True)
        if wrong := ids[(counts > 1) | (ids < 0)].tolist():
            raise ValueError(f"draft_vocab must hold distinct ids, 0 or more; got {wrong[0]}")


@functools.partial(jax.jit, static_argnames=("filtered", "implementation"))
def _verify(
    key: UInt32[Array, "2"],
    position: Int[Array, ""],
    drafts: Drafts,
    target: Rows,
    draft: Rows | None,
    *,
    filtered: bool,
    implementation: Implementation | None,
) -> Verdict:
    if draft is None:
        return run(
            implementation,
            lambda: _target_only(Noise.of(key, position), drafts, target),
            lambda backend: kernels.verify_target_only(
                key, position, drafts, target, filtered=filtered, backend=backend
            ),
        )
    return run(
        implementation,
        lambda: _token(Noise.of(key, position), drafts, target, draft),
        lambda backend: kernels.verify_token(
            key, position, drafts, target, draft, filtered=filtered, backend=backend
        ),
    )


def _target_only(noise: Noise, drafts: Drafts, target: Rows) -> Verdict:
    samples = draw_rows(target, noise)
    tokens, _, known = drafts.read(take, jnp.arange(len(samples), dtype=jnp.int32))
    stop = stop_by_match(tokens, known, samples)
    return stop.verdict(tokens, samples[stop.row])


def _token(noise: Noise, drafts: Drafts, target: Rows, draft: Rows) -> Verdict:
    p, q = all_probs(target), all_probs(draft)
    rows, ids = (jnp.arange(size, dtype=jnp.int32) for size in p.shape)
    tokens, columns, known = drafts.read(take, rows)
    usable, coins = ~jnp.isnan(p[:, 0]), noise.ahead(rows).coin()
    stop = stop_by_ratio(
        tokens, known, usable, take(p, rows, tokens), take(q, rows, columns), coins
    )
    excess = residual(p[stop.row], take(q, stop.row, drafts.columns_of(take, ids)))
    weights = jnp.where(stop.rejected & jnp.any(excess > 0), excess, p[stop.row])
    return stop.verdict(tokens, draw(weights, noise.ahead(stop.row), Stream.RESAMPLE))
