"""The built-in drafters: a small model, n-gram lookup, and none."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, PRNGKeyArray

from jaxspec import checks
from jaxspec.implementation import Implementation
from jaxspec.limits import check_rollback, fitting_capacity
from jaxspec.prefill import prefill
from jaxspec.protocols import Draft, Model
from jaxspec.rules.chain import PADDING
from jaxspec.rules.distribution import Sampling
from jaxspec.sampling import sample

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ModelDrafter:
    """Drafts with a smaller model that shares the target's token ids.

    Attributes:
        model: The small model.
        num_drafts: Tokens to draft each step.
        sampled: Sample with the target's `Sampling`, or else take the argmax.
    """

    model: Model
    num_drafts: int = dataclasses.field(default=4, metadata=_STATIC)
    _: dataclasses.KW_ONLY
    sampled: bool = dataclasses.field(default=True, metadata=_STATIC)

    def __post_init__(self) -> None:
        checks.count("num_drafts", self.num_drafts, 1)

    def init(self, prompt: Int[Array, " P"], length: Int[Array, ""], capacity: int) -> Any:
        check_rollback("draft model", self.model, self.num_drafts)
        return prefill(self.model, prompt, length, fitting_capacity(self.model, capacity))

    def propose(
        self,
        key: PRNGKeyArray,
        state: Any,
        tokens: Int[Array, " capacity"],
        length: Int[Array, ""],
        sampling: Sampling,
        implementation: Implementation | None = None,
    ) -> tuple[Draft, Any]:
        drawn_by = sampling if self.sampled else Sampling(temperature=0.0)

        def choose(logits: Array, position: Array) -> Array:
            return sample(key, logits, drawn_by, position=position, implementation=implementation)

        def draft_next(carry: tuple[Array, Any], position: Array) -> tuple[Any, Any]:
            token, cache = carry
            (logits,), cache = self.model.extend(cache, jnp.maximum(token, 0)[None], position - 1)
            token = choose(logits, position)
            return (token, cache), (token, logits)

        # After a fully accepted step the model has seen neither of the last two tokens.
        start = jnp.maximum(length - 2, 0)
        unseen = tokens.at[start + jnp.arange(2)].get(mode="clip")
        first_logits, cache = self.model.extend(
            state, jnp.maximum(unseen, 0), start, num_valid=length - start, last_only=True
        )
        first = choose(first_logits[0], length)
        positions = length + jnp.arange(1, self.num_drafts, dtype=jnp.int32)
        (_, cache), (rest, rest_logits) = lax.scan(draft_next, (first, cache), positions)
        drafts = jnp.concatenate([first[None], rest])
        if self.model.max_length is not None:  # it may hold fewer tokens than the target
            fits = length + jnp.arange(self.num_drafts) <= self.model.max_length
            drafts = jnp.where(fits, drafts, PADDING)
        logits = jnp.concatenate([first_logits, rest_logits])
        return Draft(drafts, logits, sampling if self.sampled else None), cache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NGramDrafter:
    """Finds the text's ending earlier in the text, and drafts what followed it there.

    The longest match wins, then the latest. With no match there are no drafts.

    Attributes:
        num_drafts: Tokens to draft each step.
        min_ngram: The shortest ending that counts as a match.
        max_ngram: The longest ending that is compared.

    Examples:
        >>> text = jnp.array([7, 8, 9, 5, 7, 8, -1, -1])
        >>> draft, _ = NGramDrafter(3).propose(None, (), text, 6, Sampling())
        >>> draft.tokens
        Array([9, 5, 7], dtype=int32)
    """

    num_drafts: int = dataclasses.field(default=4, metadata=_STATIC)
    _: dataclasses.KW_ONLY
    min_ngram: int = dataclasses.field(default=1, metadata=_STATIC)
    max_ngram: int = dataclasses.field(default=4, metadata=_STATIC)

    def __post_init__(self) -> None:
        checks.count("num_drafts", self.num_drafts, 1)
        checks.count("max_ngram", self.max_ngram, checks.count("min_ngram", self.min_ngram, 1))

    def init(self, prompt: Int[Array, " P"], length: Int[Array, ""], capacity: int) -> tuple[()]:
        return ()

    def propose(
        self,
        key: PRNGKeyArray,
        state: tuple[()],
        tokens: Int[Array, " capacity"],
        length: Int[Array, ""],
        sampling: Sampling,
        implementation: Implementation | None = None,
    ) -> tuple[Draft, tuple[()]]:
        ends, back = jnp.arange(len(tokens)), 1 + jnp.arange(self.max_ngram)[:, None]
        agrees = (tokens[ends - back] == tokens[length - back]) & (ends >= back) & (ends < length)
        matched = jnp.sum(jnp.cumprod(agrees, axis=0), axis=0)
        end = jnp.max(jnp.where(matched == jnp.max(matched), ends, 0))
        # Where the earlier text runs into the present, it is taken to repeat.
        following = tokens[end + jnp.arange(self.num_drafts) % jnp.maximum(length - end, 1)]
        return Draft(jnp.where(jnp.max(matched) >= self.min_ngram, following, PADDING)), state


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NoDrafter:
    """Plain decoding, one token a step: what `drafter=None` means."""

    def init(self, prompt: Int[Array, " P"], length: Int[Array, ""], capacity: int) -> tuple[()]:
        return ()

    def propose(
        self,
        key: PRNGKeyArray,
        state: tuple[()],
        tokens: Int[Array, " capacity"],
        length: Int[Array, ""],
        sampling: Sampling,
        implementation: Implementation | None = None,
    ) -> tuple[Draft, tuple[()]]:
        return Draft(jnp.zeros(0, jnp.int32)), state
