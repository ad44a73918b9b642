"""Exact verification of a chain of drafts, from probabilities and the caller's own coins."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec import checks
from jaxspec.implementation import Implementation, run
from jaxspec.pallas import verify_probs as kernels
from jaxspec.rules.chain import PADDING, Verdict, first_past, residual, stop_by_ratio
from jaxspec.rules.drafts import Chain
from jaxspec.rules.indexing import take
from jaxspec.verification import Method, at_least_one_row, choose_method


def verify_probs(
    draft_tokens: Int[ArrayLike, " K"],
    target_probs: Float[ArrayLike, "K+1 vocab"],
    draft_probs: Float[ArrayLike, "K draft_vocab"] | None = None,
    *,
    coins: Float[ArrayLike, " K+1"],
    final_coin: Float[ArrayLike, ""],
    method: Method = "auto",
    implementation: Implementation | None = None,
) -> Verdict:
    """Verifies drafts as SGLang does, with no randomness of its own.

    Draft x of row i is accepted if `coins[i] * q(x) < p(x)`. The last token is the first one
    with positive weight whose running sum exceeds `final_coin` times the total. Its weights
    are max(p - q, 0) after a rejection and p otherwise. "target_only" takes q to be one-hot.

    Args:
        draft_tokens: Target ids. -1 ends the chain early.
        target_probs: Row i is the distribution of the token after the first i drafts.
        draft_probs: Row i is what draft i was sampled from.
        coins: Independent and uniform on [0, 1). The last is unused in a chain.
        final_coin: Another such coin, for the last token.
        method: "auto" is "token" with `draft_probs` and "target_only" without.
        implementation: "triton", "interpret", "xla", or None for the fastest that works.

    Returns:
        A `Verdict`. Malformed drafts and target rows are reported in its `status`.

    Examples:
        >>> p, q = jnp.array([[0.1, 0.6, 0.3]] * 2), jnp.array([[0.6, 0.3, 0.1]])
        >>> verify_probs(jnp.array([0]), p, q, coins=jnp.full(2, 0.5), final_coin=0.7).tokens
        Array([ 2, -1], dtype=int32)
    """
    tokens = checks.integers("draft_tokens", draft_tokens, ("K",))
    target = checks.floats("target_probs", target_probs, (len(tokens) + 1, "vocab"))
    method = choose_method(method, "draft_probs", draft_probs is not None)
    draft, widest_vocab = None, target.shape[1]
    if draft_probs is not None:
        draft = checks.floats("draft_probs", draft_probs, (len(tokens), "draft_vocab"))
        widest_vocab = max(widest_vocab, draft.shape[1])
        draft = at_least_one_row(draft, 0) if method == "token" else None
    return _verify_probs(
        Chain(at_least_one_row(tokens, PADDING), target, draft, widest_vocab),
        checks.coins("coins", coins, (len(target),)),
        checks.coins("final_coin", final_coin, ()),
        implementation=implementation,
    )


@functools.partial(jax.jit, static_argnames="implementation")
def _verify_probs(
    chain: Chain, coins: Array, final_coin: Array, *, implementation: Implementation | None
) -> Verdict:
    return run(
        implementation,
        lambda: _walk_coins(chain, coins, final_coin),
        lambda backend: kernels.verify_probs(chain, coins, final_coin, backend=backend),
    )


def _walk_coins(chain: Chain, coins: Float[Array, " K+1"], final_coin: Float[Array, ""]) -> Verdict:
    target = chain.target_probs.astype(jnp.float32)
    rows, ids = (jnp.arange(size, dtype=jnp.int32) for size in target.shape)
    tokens, known = chain.read_tokens(take, rows)
    totals = jnp.sum(target, axis=1)
    usable = jnp.all(target >= 0, axis=1) & jnp.isfinite(totals) & (totals > 0)
    stop = stop_by_ratio(tokens, known, usable, *chain.read_probs(take, rows, tokens), coins)
    p, q = chain.read_probs(take, stop.row, ids)
    excess = residual(p, q)
    weights = jnp.where(stop.rejected & jnp.any(excess > 0), excess, p)
    return stop.verdict(tokens, first_past(weights, final_coin * jnp.sum(weights)))
