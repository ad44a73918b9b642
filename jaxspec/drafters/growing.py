"""Grows a chain or a tree of drafts with anything that predicts one token ahead."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxspec.core.indexing import PADDING, take
from jaxspec.core.logit_stats import is_bad_row
from jaxspec.core.rng import exponential_from_bits
from jaxspec.core.sampling_params import Sampling
from jaxspec.core.tree import Tree
from jaxspec.dispatch import Implementation
from jaxspec.ops.sampling.api import probabilities, sample
from jaxspec.protocols import Branches, Context, Draft
from jaxspec.utils import checks
from jaxspec.utils.vmap import batch_max


class Prediction(NamedTuple):
    """For each node just read, its next token's logits and what its children inherit.

    `confidence` is the chance that a chain's next draft is accepted, if the drafter estimates it.
    """

    logits: Float[Array, "nodes draft_vocab"]
    features: Any
    cache: Any
    confidence: Float[Array, ""] | None = None


# Reads tokens, given their parents' features, the cache, how many drafts that already holds,
# and for a tree their `Branches`.
Advance = Callable[[Array, Any, Any, Array, Branches | None], Prediction]


def guided(
    guide: Any, root: Prediction, advance: Advance, vocab: Int[Array, " draft_vocab"] | None
) -> tuple[Prediction, Advance]:
    """Processes each node's logits. Its children inherit its context with its features."""

    def processed(predicted: Prediction, contexts: Context) -> Prediction:
        logits = jax.vmap(lambda text, row: guide.at(text).process(row, vocab))(
            contexts, predicted.logits
        )
        return predicted._replace(logits=logits, features=(predicted.features, contexts))

    def advance_both(drafts: Array, inherited: Any, *rest: Any) -> Prediction:
        features, contexts = inherited
        contexts = jax.vmap(lambda text, token: guide.at(text).after(token).context)(
            contexts, drafts
        )
        return processed(advance(drafts, features, *rest), contexts)

    return processed(root, jax.tree.map(lambda x: x[None], guide.context)), advance_both


@dataclasses.dataclass(frozen=True)
class TopKTree:
    """EAGLE-2's dynamic tree (Li et al., 2024). Not being sampled, it takes "target_only".

    A node's score is the drafter's probability of its whole path. Each step extends the
    `top_k` best new nodes by their `top_k` likeliest tokens.

    Attributes:
        top_k: Children of a node, and nodes extended in a step.
        steps: Calls of the drafter, and so the greatest depth.
        num_nodes: How many of the best are kept, the root included.
    """

    top_k: int = 4
    steps: int = 5
    num_nodes: int = 8

    def __post_init__(self) -> None:
        top_k, steps = checks.count("top_k", self.top_k, 1), checks.count("steps", self.steps, 1)
        if checks.count("num_nodes", self.num_nodes, 2) > (
            most := 1 + top_k + (steps - 1) * top_k**2
        ):
            raise ValueError(f"num_nodes must be at most {most} here; got {self.num_nodes}")

    @property
    def width(self) -> int:
        return self.top_k

    def children(
        self, key: PRNGKeyArray, depth: Array, logits: Array, sampling: Sampling
    ) -> tuple[Array, Array]:
        """A node's `width` candidate columns, and the factors of their scores."""
        probs = jnp.nan_to_num(jax.nn.softmax(logits.astype(jnp.float32)))
        return _largest(probs, self.width)


@dataclasses.dataclass(frozen=True)
class SampledTree:
    """A fixed tree whose children are drawn without replacement, with the target's `Sampling`.

    Attributes:
        branching: Children of each node at depth 0, 1 and so on.
    """

    branching: tuple[int, ...] = (2, 2, 1, 1)

    def __post_init__(self) -> None:
        counts = tuple(checks.count("branching", count, 1) for count in self.branching)
        checks.count("the length of branching", len(counts), 1)
        object.__setattr__(self, "branching", counts)

    @property
    def steps(self) -> int:
        return len(self.branching)

    @property
    def num_nodes(self) -> int:
        return 1 + sum(itertools.accumulate(self.branching, operator.mul))

    @property
    def width(self) -> int:
        return max(math.prod(self.branching[:-1]), *self.branching)

    def children(
        self, key: PRNGKeyArray, depth: Array, logits: Array, sampling: Sampling
    ) -> tuple[Array, Array]:
        """A node's `width` candidate columns, and 1 for those that the tree has room for."""
        probs = probabilities(logits, sampling)
        # Gumbel-top-k, which samples without replacement (Kool et al., 2019).
        noise = exponential_from_bits(jax.random.bits(key, probs.shape, jnp.uint32))
        columns, _ = _largest(jnp.nan_to_num(probs) / noise, self.width)
        wanted = jnp.arange(self.width) < jnp.array(self.branching)[depth]
        return columns, wanted.astype(jnp.float32)


TreePlan = TopKTree | SampledTree


class _Chain(NamedTuple):
    tokens: Int[Array, " K"]
    logits: Float[Array, "K draft_vocab"]
    is_open: Bool[Array, ""]
    faulty: Bool[Array, ""]
    features: Any
    cache: Any


def grow_chain(
    key: PRNGKeyArray,
    root: Prediction,
    advance: Advance,
    length: Int[Array, ""],
    num_drafts: int,
    sampling: Sampling | None,
    vocab: Int[Array, " draft_vocab"] | None,
    implementation: Implementation | None,
    min_confidence: float = 0.0,
) -> tuple[Draft, Any]:
    """Samples each draft, or without `sampling` takes the argmax. Returns the cache too.

    The chain ends before a draft whose confidence is under `min_confidence`. That is known before
    the draft is drawn, as exactness requires.
    """
    drawn_by = Sampling(temperature=0.0) if sampling is None else sampling

    def add(chain: _Chain, number: Array | int, predicted: Prediction) -> _Chain:
        (row,), position = predicted.logits, length + number
        column = sample(key, row, drawn_by, position=position, implementation=implementation)
        is_open = chain.is_open
        if min_confidence:
            peak = jnp.max(jax.nn.softmax(row.astype(jnp.float32)))
            confidence = peak if predicted.confidence is None else predicted.confidence
            is_open &= ~(confidence < min_confidence)
        return _Chain(
            chain.tokens.at[number].set(jnp.where(is_open, _ids_of(column, vocab), PADDING)),
            chain.logits.at[number].set(row),
            is_open,
            # `sample` gives -1 for a row that is no distribution.
            chain.faulty | (is_open & (column == PADDING)),
            predicted.features,
            predicted.cache,
        )

    def draft_next(number: Array, chain: _Chain) -> _Chain:
        token = jnp.maximum(chain.tokens[number - 1], 0)[None]
        return add(chain, number, advance(token, chain.features, chain.cache, number - 1, None))

    tokens = jnp.full(num_drafts, PADDING, jnp.int32)
    logits = jnp.zeros((num_drafts, root.logits.shape[1]), root.logits.dtype)
    chain = add(_Chain(tokens, logits, jnp.bool(True), jnp.bool(False), None, None), 0, root)
    if min_confidence:
        chain = lax.while_loop(
            lambda state: (state[0] < num_drafts) & (batch_max(jnp.int32(state[1].is_open)) > 0),
            lambda state: (state[0] + 1, draft_next(*state)),
            (jnp.int32(1), chain),
        )[1]
    else:
        numbers = jnp.arange(1, num_drafts, dtype=jnp.int32)
        chain = lax.scan(lambda chain, number: (draft_next(number, chain), None), chain, numbers)[0]
    return Draft(chain.tokens, chain.logits, sampling, vocab, faulty=chain.faulty), chain.cache


def grow_tree(
    key: PRNGKeyArray,
    root: Prediction,
    advance: Advance,
    plan: TreePlan,
    sampling: Sampling,
    vocab: Int[Array, " draft_vocab"] | None,
) -> tuple[Draft, Any]:
    """Extends `plan.width` nodes a step, then keeps the best candidates. Returns the cache too.

    Candidates are numbered as in `Tree.from_candidates`.
    """
    width, sampled = plan.width, isinstance(plan, SampledTree)
    slots = jnp.arange((plan.steps - 1) * width).reshape(-1, width)

    def candidates(depth: Array, logits: Array, scores: Array) -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.fold_in(key, depth), len(logits))
        columns, factors = jax.vmap(plan.children, (0, None, 0, None))(
            keys, depth, logits, sampling
        )
        return _ids_of(columns, vocab).ravel(), (scores[:, None] * factors).ravel()

    def extend(carry: Any, step: Array) -> Any:
        tokens, scores, features, mask, cache = carry
        mask |= slots[step][:, None] == slots.reshape(1, -1)
        branches = Branches(step * width, jnp.full(width, step), mask)
        logits, features, cache, _ = advance(
            jnp.maximum(tokens, 0), features, cache, step * width, branches
        )
        tokens, scores = candidates(step + 1, logits, scores)
        best = lax.top_k(scores, width)[1]
        features, mask = jax.tree.map(lambda x: x[best // width], (features, mask))
        numbers = width + step * width**2 + best
        return (tokens[best], scores[best], features, mask, cache), (
            tokens,
            scores,
            numbers,
            logits,
        )

    tokens, scores = candidates(jnp.int32(0), root.logits, jnp.ones(1, jnp.float32))
    # Row g of the logits gave the candidates of group g; the root's is row 0.
    extended, logits, cache = jnp.arange(-1, width, dtype=jnp.int32), root.logits, root.cache
    if plan.steps > 1:
        features = jax.tree.map(lambda x: x.repeat(width, axis=0), root.features)
        start: Any = tokens, scores, features, jnp.zeros((width, slots.size), bool), cache
        (*_, cache), later = lax.scan(extend, start, jnp.arange(len(slots), dtype=jnp.int32))
        tokens, scores, extended, logits = (
            jnp.concatenate([first, lax.collapse(rest, 0, 2)])
            for first, rest in zip((tokens, scores, extended, logits), later, strict=True)
        )

    selected = jnp.sort(lax.top_k(scores, plan.num_nodes - 1)[1])
    tree = Tree.from_candidates(selected, extended, width, sampled)
    faulty = is_bad_row(logits).any()
    if not sampled:
        return Draft(tokens[selected], tree=tree, faulty=faulty), cache
    rows = jnp.argmax(
        jnp.pad(selected, (1, 0), constant_values=-1)[:, None] == extended[None], axis=1
    )
    logits = logits.at[rows].get(mode="clip")  # a leaf's row is never used
    return Draft(tokens[selected], logits, sampling, vocab, tree, faulty), cache


def _largest(weights: Float[Array, " n"], count: int) -> tuple[Array, Array]:
    """Places and values, in falling order; the place of a zero is -1."""
    values, places = lax.top_k(jnp.pad(weights, (0, max(count - len(weights), 0))), count)
    return jnp.where(values > 0, places, PADDING), values


def _ids_of(columns: Array, vocab: Array | None) -> Array:
    return columns if vocab is None else take(vocab, columns, fill=PADDING)
