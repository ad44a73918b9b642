"""Drafters that predict one token ahead at a time."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int, PRNGKeyArray

from jaxspec.core.indexing import PADDING
from jaxspec.core.sampling_params import Sampling
from jaxspec.core.tree import Tree
from jaxspec.decoding.lengths import check_num_drafts
from jaxspec.decoding.limits import check_model, check_rollback, check_trees, fitting_capacity
from jaxspec.decoding.prefill import prefill
from jaxspec.dispatch import Implementation
from jaxspec.drafters.growing import Advance, Prediction, TreePlan, grow_chain, grow_tree, guided
from jaxspec.protocols import Branches, Draft, Guide

_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class StepwiseDrafter:
    """The options of a drafter that predicts one token ahead at a time.

    Attributes:
        model: What predicts.
        num_drafts: The length of the chain. With "auto", `generate` finds the fastest.
        sampled: Sample the chain with the target's `Sampling`, or else take the argmax.
        tree: Draft a `TopKTree` or a `SampledTree` instead of the chain.
        min_confidence: End the chain where the drafter's likeliest token is less likely than this,
            which saves its remaining passes.
    """

    model: Any
    num_drafts: Any = dataclasses.field(default=4, metadata=_STATIC)
    _: dataclasses.KW_ONLY
    sampled: bool = dataclasses.field(default=True, metadata=_STATIC)
    tree: TreePlan | None = dataclasses.field(default=None, metadata=_STATIC)
    min_confidence: float = dataclasses.field(default=0.0, metadata=_STATIC)

    def __post_init__(self) -> None:
        check_num_drafts(self.num_drafts)
        if not (isinstance(self.min_confidence, int | float) and 0 <= self.min_confidence <= 1):
            raise ValueError(f"min_confidence must be from 0 to 1; got {self.min_confidence!r}")
        if self.tree is not None and (self.min_confidence or self.num_drafts == "auto"):
            raise ValueError('min_confidence and num_drafts="auto" are for a chain; got a tree')
        if not isinstance(self.tree, TreePlan | None):
            raise TypeError(f"tree must be a TopKTree or a SampledTree; got {self.tree!r}")

    @property
    def lookahead(self) -> int:
        if self.tree is None:
            return self.num_drafts
        return max(self.tree.steps * self.tree.width, self.tree.num_nodes)

    @property
    def max_rollback(self) -> int | None:
        return self.model.max_rollback

    def grow(
        self,
        key: PRNGKeyArray,
        root: Prediction,
        advance: Advance,
        length: Int[Array, ""],
        sampling: Sampling,
        implementation: Implementation | None,
        guide: Guide | None,
        vocab: Int[Array, " draft_vocab"] | None = None,
    ) -> tuple[Draft, Any]:
        if guide is not None:
            root, advance = guided(guide, root, advance, vocab)
        if self.tree is not None:
            key = jax.random.fold_in(key, length)
            return grow_tree(key, root, advance, self.tree, sampling, vocab)
        drawn_by = sampling if self.sampled else None
        options = drawn_by, vocab, implementation, self.min_confidence
        return grow_chain(key, root, advance, length, self.num_drafts, *options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ModelDrafter(StepwiseDrafter):
    """Drafts with a smaller model that shares the target's token ids."""

    def init(self, prompt: Int[Array, " P"], length: Int[Array, ""], capacity: int) -> Any:
        return prefill(self.model, self.init_cache(capacity), prompt, length)[0]

    def init_cache(self, capacity: int) -> Any:
        check_model("draft model", self.model)
        if self.tree is None:
            check_rollback("draft model", self.model, self.num_drafts)
        else:
            check_trees("draft model", self.model)
            check_rollback("draft model", self.model, self.tree.steps * self.tree.width)
        return self.model.init_cache(fitting_capacity(self.model, capacity))

    def prefill(
        self, state: Any, tokens: Int[Array, " T"], start: Int[Array, ""], num_valid: Int[Array, ""]
    ) -> Any:
        return self.model.extend(state, tokens, start, num_valid=num_valid, last_only=True)[1]

    def propose(
        self,
        key: PRNGKeyArray,
        state: Any,
        tokens: Int[Array, " capacity"],
        length: Int[Array, ""],
        sampling: Sampling,
        implementation: Implementation | None = None,
        guide: Guide | None = None,
    ) -> tuple[Draft, Any]:
        def advance(
            drafts: Array, _: None, cache: Any, num_cached: Array, branches: Branches | None
        ) -> Prediction:
            options = {} if branches is None else {"branches": branches}
            logits, cache = self.model.extend(cache, drafts, length + num_cached, **options)
            return Prediction(logits, None, cache)

        # Catch the draft cache up. After full acceptance it lacks the last draft and the bonus
        # token. A tree was cached in tree order, so its accepted path is read again.
        width = 2 if self.tree is None else self.tree.steps + 1
        start = jnp.maximum(length - width, 0)
        unseen = jnp.maximum(tokens.at[start + jnp.arange(width)].get(mode="clip"), 0)
        logits, cache = self.model.extend(
            state, unseen, start, num_valid=length - start, last_only=True
        )
        root = Prediction(logits, None, cache)
        draft, cache = self.grow(key, root, advance, length, sampling, implementation, guide)
        if self.model.max_length is not None:  # it may hold fewer tokens than the target
            tree = draft.tree or Tree.chain(self.num_drafts + 1)
            fits = tree.positions(length - 1)[1:] <= self.model.max_length
            draft = draft._replace(tokens=jnp.where(fits, draft.tokens, PADDING))
        return draft, cache
