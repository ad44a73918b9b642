"""Exact verification of a chain or a tree of drafts, from logits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int, PRNGKeyArray, UInt32

from jaxspec.core.draft_vocab import DraftTokens
from jaxspec.core.indexing import PADDING
from jaxspec.core.logit_stats import Rows
from jaxspec.core.rng import Noise, key_words
from jaxspec.core.sampling_params import Sampling
from jaxspec.core.tree import Tree
from jaxspec.core.verdict import Verdict
from jaxspec.core.verify_methods import Method, Thresholds, Verifier, choose_verifier
from jaxspec.dispatch import Implementation, run
from jaxspec.ops.sampling.api import may_filter, scalar_sampling
from jaxspec.ops.sampling.vocab_parallel import is_split
from jaxspec.ops.verification import vocab_parallel, xla
from jaxspec.pallas.lowering import Backend
from jaxspec.pallas.verification.chain import match_chain, rejection_sample_chain
from jaxspec.pallas.verification.tree import match_tree, walk_tree
from jaxspec.utils import checks


def verify(
    key: PRNGKeyArray,
    draft_tokens: Int[ArrayLike, " K"],
    target_logits: Float[ArrayLike, "K+1 vocab"],
    draft_logits: Float[ArrayLike, "rows draft_vocab"] | None = None,
    *,
    sampling: Sampling = Sampling(),
    draft_sampling: Sampling | None = None,
    draft_vocab: Int[ArrayLike, " draft_vocab"] | None = None,
    tree: Tree | None = None,
    position: Int[ArrayLike, ""] | None = None,
    method: Method = "auto",
    lossy: Thresholds | None = None,
    implementation: Implementation | None = None,
) -> Verdict:
    """Accepts a path through the drafts and adds one token, distributed as the target's own.

    With target distribution p and draft distribution q, "token" is rejection sampling: it
    accepts draft x with probability min(1, p(x) / q(x)) and replaces the first failure by a draw
    from max(p - q, 0). "block" judges the whole chain at once, and accepts more. "recursive" and
    "traversal" are the same two for sampled trees. "target_only" samples each row as `sample`
    would and follows the drafts that match. At temperature 0 all are greedy verification.
    `jaxspec.ops.verification.reference` states each in a few lines.

    Args:
        key: A JAX random key, fresh each round. For "target_only" a later `position` will do.
        draft_tokens: Target ids. -1 ends a chain, or a branch, early.
        target_logits: Row i predicts the token after node i. Node 0 is the last committed
            token, and node i + 1 is draft i.
        draft_logits: Row i is what the drafts after node i were sampled from: K rows for a
            chain, K + 1 for a tree. Leave it out for drafts chosen in any other way.
        sampling: The target's temperature and filters.
        draft_sampling: How the drafts were drawn from `draft_logits`; `sampling` by default.
        draft_vocab: The target id of each column of `draft_logits`, if not its own index.
        tree: How the nodes branch; None for a chain.
        position: A row uses the noise of `position` plus its depth; 0 by default.
        method: "auto" is "block" for a sampled chain, "traversal" for a sampled tree, and
            otherwise "target_only". A method that would bias the output raises.
        lossy: Makes "target_only" accept more, at the price of the distribution.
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
        Decoding", 2023. Sun et al., "Block Verification Accelerates Speculative Decoding",
        2024. Chen et al., "Sequoia", 2024. Weng et al., "Traversal Verification for
        Speculative Tree Decoding", 2025.
    """
    tokens = checks.integers("draft_tokens", draft_tokens, ("K",))
    logits = checks.floats("target_logits", target_logits, (len(tokens) + 1, "vocab"))
    sources = [Rows(logits, scalar_sampling("sampling", sampling))]
    sampled_tree = check_tree(tree, len(logits))
    verifier = choose_verifier(
        method, "draft_logits", draft_logits is not None, sampled_tree, lossy
    )

    samplings, draft_size = [sampling], 0
    if draft_logits is not None:
        num_rows = len(tokens) + (tree is not None)
        draft_logits = checks.floats("draft_logits", draft_logits, (num_rows, "draft_vocab"))
        draft_size = draft_logits.shape[1]
        if verifier.algorithm.sampled:
            samplings.append(sampling if draft_sampling is None else draft_sampling)
            drawn_by = scalar_sampling("draft_sampling", samplings[1])
            sources.append(Rows(at_least_one_row(draft_logits, 0), drawn_by))
    if draft_vocab is not None:
        _check_one_to_one(draft_vocab)
        draft_vocab = checks.integers("draft_vocab", draft_vocab, (draft_size or "draft_vocab",))
        draft_size = len(draft_vocab)
    if tree is None and not (verifier.matches_samples or verifier.algorithm.on_chain):
        tree = Tree.chain(len(logits))

    return _verify(
        key_words(checks.key(key)),
        checks.integers("position", 0 if position is None else position, ()),
        tree,
        DraftTokens.locate(
            at_least_one_row(tokens, PADDING), logits.shape[1], draft_size, draft_vocab
        ),
        lax.stop_gradient(sources),  # tokens have no gradient, and kernels no rule for one
        verifier=verifier,
        filtered=may_filter(logits, *samplings),
        implementation=implementation,
    )


def check_tree(tree: Tree | None, num_nodes: int) -> bool | None:
    """Returns whether the tree is sampled, or None for no tree."""
    if tree is None:
        return None
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must be a jaxspec.Tree; got {tree!r}")
    checks.integers("tree.parents", tree.parents, (num_nodes,))
    return tree.sampled


def at_least_one_row(array: Array, fill: int) -> Array:
    """Kernels take no empty operands, so no drafts become one draft of padding."""
    return array if len(array) else jnp.full((1, *array.shape[1:]), fill, array.dtype)


def _check_one_to_one(draft_vocab: ArrayLike) -> None:
    if not checks.is_traced(draft_vocab) and np.ndim(draft_vocab) == 1:
        ids, counts = np.unique(np.asarray(draft_vocab), return_counts=True)
        if wrong := ids[(counts > 1) | (ids < 0)].tolist():
            raise ValueError(f"draft_vocab must hold distinct ids, 0 or more; got {wrong[0]}")


@functools.partial(jax.jit, static_argnames=("verifier", "filtered", "implementation"))
def _verify(
    key: UInt32[Array, "2"],
    position: Int[Array, ""],
    tree: Tree | None,
    drafts: DraftTokens,
    sources: list[Rows],
    *,
    verifier: Verifier,
    filtered: bool,
    implementation: Implementation | None,
) -> Verdict:
    noise, target = Noise.of(key, position), sources[0]
    if is_split(target.logits):
        return vocab_parallel.verify(noise, tree, drafts, sources, verifier, implementation)

    def in_xla() -> Verdict:
        return xla.verify(noise, tree, drafts, xla.Distributions.whole(sources), verifier)

    def kernels(backend: Backend) -> Verdict:
        options: dict[str, Any] = {"filtered": filtered, "backend": backend}
        if tree is None and verifier.matches_samples:
            return match_chain(key, position, drafts, target, **options)
        if tree is None:
            return rejection_sample_chain(
                key, position, drafts, *sources, verifier=verifier, **options
            )
        if verifier.matches_samples:
            return match_tree(key, position, tree, drafts, target, **options)
        return walk_tree(key, position, tree, drafts, sources, verifier=verifier, **options)

    return run(implementation, in_xla, kernels)
