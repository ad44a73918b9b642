"""Exact verification from probabilities and the caller's own coins."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.core.draft_vocab import DraftTokens
from jaxspec.core.indexing import PADDING, take
from jaxspec.core.tree import Tree
from jaxspec.core.verdict import Verdict
from jaxspec.core.verify_chain import inverse_cdf
from jaxspec.core.verify_methods import Method, Thresholds, Verifier, choose_verifier
from jaxspec.core.verify_tree import Nodes, Walk
from jaxspec.dispatch import Implementation, run
from jaxspec.ops.verification.api import at_least_one_row, check_tree
from jaxspec.ops.verification.xla import indices, row_total, stored_row
from jaxspec.pallas.verification import probs as kernels
from jaxspec.utils import checks


def verify_probs(
    draft_tokens: Int[ArrayLike, " K"],
    target_probs: Float[ArrayLike, "K+1 vocab"],
    draft_probs: Float[ArrayLike, "rows draft_vocab"] | None = None,
    *,
    coins: Float[ArrayLike, " K+1"],
    final_coin: Float[ArrayLike, ""],
    tree: Tree | None = None,
    method: Method = "auto",
    lossy: Thresholds | None = None,
    implementation: Implementation | None = None,
) -> Verdict:
    """Verifies drafts as SGLang does, with no randomness of its own.

    "token" accepts draft x of row i if `coins[i] * q(x) < p(x)`. "target_only" accepts the
    first child at which the running sum of p exceeds the parent's coin. The last token is the
    first one with positive weight whose running sum exceeds `final_coin` times the total.

    Args:
        draft_tokens: As in `verify`.
        target_probs: Row i is the distribution of the token after node i.
        draft_probs: Row i is what the drafts after node i were sampled from: K rows for a
            chain, K + 1 for a tree.
        coins: Independent and uniform on [0, 1). Coin i tests node i's children, but in
            "recursive" and "traversal" node i itself.
        final_coin: Another such coin, for the last token.
        tree: As in `verify`.
        method: As in `verify`.
        lossy: As in `verify`.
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
    sampled_tree = check_tree(tree, len(target))
    verifier = choose_verifier(method, "draft_probs", draft_probs is not None, sampled_tree, lossy)
    coins = checks.coins("coins", coins, (len(target),))

    sources, draft_size = [target], 0
    if draft_probs is not None:
        num_rows = len(tokens) + (tree is not None)
        draft = checks.floats("draft_probs", draft_probs, (num_rows, "draft_vocab"))
        draft_size = draft.shape[1]
        if verifier.algorithm.sampled:
            sources.append(at_least_one_row(draft, 0))
    return _verify_probs(
        Tree.chain(len(target)) if tree is None else tree,
        DraftTokens.locate(at_least_one_row(tokens, PADDING), target.shape[1], draft_size, None),
        lax.stop_gradient(sources),
        # SGLang numbers a sampled chain's coins by draft, and a walk numbers them by node.
        jnp.roll(coins, 1) if verifier.algorithm.sampled == "chain" else coins,
        checks.coins("final_coin", final_coin, ()),
        verifier=verifier,
        implementation=implementation,
    )


@functools.partial(jax.jit, static_argnames=("verifier", "implementation"))
def _verify_probs(
    tree: Tree,
    drafts: DraftTokens,
    sources: list[Array],
    coins: Array,
    final_coin: Array,
    *,
    verifier: Verifier,
    implementation: Implementation | None,
) -> Verdict:
    def in_xla() -> Verdict:
        nodes, (rows, ids) = Nodes(take, tree, drafts), map(indices, sources[0].shape)
        readers = [functools.partial(stored_row, source) for source in sources]
        end = verifier.walk(Walk(nodes, readers, functools.partial(take, coins), row_total, rows))
        weights = end.weights(ids)
        weights = jnp.where(jnp.any(weights > 0), weights, readers[0](end.node).probs(ids))
        token = inverse_cdf(weights, final_coin * jnp.sum(weights))
        return nodes.verdict(end.node, end.status, token, rows)

    inputs = tree, drafts, sources, coins, final_coin
    return run(
        implementation,
        in_xla,
        lambda backend: kernels.verify_probs(*inputs, verifier=verifier, backend=backend),
    )
