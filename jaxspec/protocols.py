"""All that decoding asks of a model and of a drafter. Both handle one sequence.

Each is a pytree, so that `jit` takes its weights as arguments and not as constants.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxspec.core.sampling_params import Sampling
from jaxspec.core.tree import Tree
from jaxspec.core.verdict import Verdict
from jaxspec.dispatch import Implementation


class Model(Protocol):
    """A causal language model with a cache that can be rolled back."""

    @property
    def vocab_size(self) -> int:
        """The width of the logits."""

    @property
    def max_length(self) -> int | None:
        """The most tokens that a sequence may hold, or None for no limit."""

    @property
    def max_rollback(self) -> int | None:
        """How many of its latest tokens a smaller `start` can take back, or None for all."""

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens that end a text unless the caller names others."""

    def init_cache(self, capacity: int) -> Any:
        """An empty cache for `capacity` tokens, as a pytree of arrays."""

    def extend(
        self,
        cache: Any,
        tokens: Int[Array, " T"],
        start: Int[ArrayLike, ""],
        *,
        num_valid: Int[ArrayLike, ""] | None = None,
        last_only: bool = False,
    ) -> tuple[Float[Array, "rows vocab"], Any]:
        """Reads `tokens` at positions from `start`; returns their logits and the new cache.

        Whatever is cached at or after `start` is ignored. Only the first `num_valid` tokens
        are written, and none past the capacity. With `last_only`, the logits have one row:
        that of the last valid token.
        """


class TappedModel(Model, Protocol):
    """A model that shows its hidden states, which EAGLE-3, DFlash and MTP heads draft from."""

    def extend_tapped(
        self,
        cache: Any,
        tokens: Int[Array, " T"],
        start: Int[ArrayLike, ""],
        *,
        taps: tuple[int, ...],
        **options: Any,
    ) -> tuple[Float[Array, "rows vocab"], list[Float[Array, "T *hidden"]], Any]:
        """`extend`, with a state for each tap.

        Tap i is the residual stream after i layers, and -1 is that after the final norm.
        """


class ModelHints(Protocol):
    """What a model may also declare. Each is false unless it does.

    Attributes:
        has_unknown_limit: It may lack any position beyond the prompt and the budget.
        needs_exact_capacity: It is shown every position of its capacity, which is not rounded up.
        has_parallel_branches: Its step has many small launches that do not depend on one another.
    """

    has_unknown_limit: bool
    needs_exact_capacity: bool
    has_parallel_branches: bool


class Branches(NamedTuple):
    """Where some tokens stand in a tree, whose nodes take up consecutive cache entries.

    Attributes:
        num_cached: Nodes already in the cache, just before `start`. The tree's first entry is
            `start - num_cached`, and every token sees all that comes before that.
        depths: A token's position is that of the tree's first entry plus its depth.
        mask: Which of the tree's entries each token sees, its own included.
    """

    num_cached: Int[Array, ""]
    depths: Int[Array, " T"]
    mask: Bool[Array, "T nodes"]

    @classmethod
    def of(cls, tree: Tree) -> "Branches":
        """For reading a whole tree at once."""
        return cls(jnp.int32(0), tree.positions(0), tree.mask)


class TreeModel(Model, Protocol):
    """A model that can verify and draft trees."""

    def extend(
        self,
        cache: Any,
        tokens: Int[Array, " T"],
        start: Int[ArrayLike, ""],
        *,
        num_valid: Int[ArrayLike, ""] | None = None,
        last_only: bool = False,
        branches: Branches | None = None,
    ) -> tuple[Float[Array, "rows vocab"], Any]:
        """With `branches`, tokens are still cached in order from `start`."""

    def compact(self, cache: Any, start: Int[Array, ""], path: Int[Array, " N"]) -> Any:
        """Moves entry `start + path[i]` to `start + i`, wherever `path[i]` is not -1."""


class Draft(NamedTuple):
    """A drafter's proposal.

    Attributes:
        tokens: Target ids; -1 ends a chain or a branch. The choice to end it must not depend
            on the token that would have come next.
        logits: What the tokens were chosen from, if there is such a thing; rows as in `verify`.
        sampling: How the tokens were sampled from `logits`, or None if they were not. Only
            sampled drafts can be verified by their probabilities.
        vocab: The target id of each column of `logits`, if not its own index.
        tree: How the tokens branch; None for a chain.
        faulty: Whether the drafter's logits were no distribution, which `Info.status` reports.
    """

    tokens: Int[Array, " K"]
    logits: Float[Array, "rows draft_vocab"] | None = None
    sampling: Sampling | None = None
    vocab: Int[Array, " draft_vocab"] | None = None
    tree: Tree | None = None
    faulty: Bool[Array, ""] | None = None


# Your own acceptance rule: from a key, a draft, the target's logits for each of its nodes after any
# processor, and the target's settings.
AcceptanceRule = Callable[[PRNGKeyArray, Draft, Float[Array, "K+1 vocab"], Sampling], Verdict]


class Drafter(Protocol):
    """Guesses the next few tokens. A poor guess costs time and never changes the distribution."""

    def init(self, prompt: Int[Array, " P"], length: Int[Array, ""], capacity: int) -> Any:
        """The drafter's state, as a pytree, after the first `length` tokens of `prompt`."""

    def propose(
        self,
        key: PRNGKeyArray,
        state: Any,
        tokens: Int[Array, " capacity"],
        length: Int[Array, ""],
        sampling: Sampling,
        implementation: Implementation | None = None,
    ) -> tuple[Draft, Any]:
        """Drafts what follows `tokens[:length]`, given the caller's settings."""


class DrafterHints(Protocol):
    """What a drafter may also declare.

    Attributes:
        num_drafts: With "auto", it is a dataclass whose copies have other values in this field.
        max_drafts: The most that "auto" may choose.
        model: What it drafts with, whose `ModelHints` then hold too.
    """

    num_drafts: int | Literal["auto"]
    max_drafts: int
    model: Any


class IncrementalDrafter(Drafter, Protocol):
    """A drafter whose state is a cache, like a model's, whose prefixes the engine reuses.

    In either kind of cache, the engine keeps every `PagedCache` in pools that sequences share.
    """

    @property
    def lookahead(self) -> int:
        """The most that a step drafts, and that it writes to its cache past the text."""

    @property
    def max_rollback(self) -> int | None:
        """As for a `Model`."""

    def init_cache(self, capacity: int) -> Any:
        """The state before any token."""

    def prefill(
        self, state: Any, tokens: Int[Array, " T"], start: Int[Array, ""], num_valid: Int[Array, ""]
    ) -> Any:
        """Reads a part of the prompt, under the rules of `Model.extend`."""


class ObservingDrafter(Drafter, Protocol):
    """A drafter that reads the target's hidden states. Its `init` comes before the prompt's."""

    @property
    def taps(self) -> tuple[int, ...]:
        """Which states, as in `TappedModel.extend_tapped`."""

    def observe(
        self,
        state: Any,
        features: list[Array],
        next_tokens: Int[Array, " T"],
        start: Int[Array, ""],
        num_valid: Int[Array, ""],
    ) -> Any:
        """Takes the target's states at `num_valid` committed positions from `start`.

        Each position is shown once, in order, with the token that follows it. An
        `IncrementalDrafter` may be taken back to an earlier one.
        """


class HeadState(NamedTuple):
    """An `ObservingDrafter`'s state, if `observe` needs only the cache and replaces `latest`.

    With a paged cache, the engine can then show it all the tokens of several prompts at once.
    """

    cache: Any
    latest: Float[Array, "*state"]  # predicts the first draft


class GuidedDrafter(Drafter, Protocol):
    """A drafter that applies the caller's processor too, so that it drafts what may be accepted."""

    def propose(
        self,
        key: PRNGKeyArray,
        state: Any,
        tokens: Int[Array, " capacity"],
        length: Int[Array, ""],
        sampling: Sampling,
        implementation: Implementation | None = None,
        guide: "Guide | None" = None,
    ) -> tuple[Draft, Any]:
        """A `propose` with a parameter of this name is given a `guide`, if there is a processor."""


class RememberingDrafter(Drafter, Protocol):
    """A drafter that learns from finished texts. Its state must not depend on what it holds."""

    def remember(self, prompt: Sequence[int], output: Sequence[int]) -> None:
        """Changes the drafter's NumPy arrays in place. The engine calls it between steps."""


class Context(NamedTuple):
    """The text before the token that a row of logits predicts, that node's drafts included.

    Attributes:
        tokens: The prompt and the output, then -1.
        length: How many of `tokens` are real.
        prompt_length: How many of them are the prompt.
        stop_tokens: The tokens that end the sequence, padded with -1.
        state: That of a `StatefulProcessor` after this text.
    """

    tokens: Int[Array, " capacity"]
    length: Int[Array, ""]
    prompt_length: Int[Array, ""]
    stop_tokens: Int[ArrayLike, " stops"] | tuple[()] = ()
    state: Any = None


# Runs before temperature and filters.
Processor = Callable[[Float[Array, " vocab"], Context], Float[Array, " vocab"]]


class StatefulProcessor(Protocol):
    """A processor with a state, which each draft inherits from the token before it."""

    def init(self, prompt: Context) -> Any:
        """The state before any output, as a pytree of arrays."""

    def advance(self, state: Any, token: Int[Array, ""]) -> Any:
        """The state after a token, which may be a draft that the processor has banned."""

    def __call__(self, logits: Float[Array, " vocab"], context: Context) -> Float[Array, " vocab"]:
        """Finds the state in `context.state`."""


class Guide(Protocol):
    """The caller's processor, at some point in the text."""

    def process(
        self, logits: Float[Array, " draft_vocab"], vocab: Int[Array, " draft_vocab"] | None = None
    ) -> Float[Array, " draft_vocab"]:
        """A drafter's logits for the next token; `vocab` is as in a `Draft`."""

    def after(self, token: Int[Array, ""]) -> "Guide":
        """The guide one token further on."""


class Traits(NamedTuple):
    """Which of the optional parts of these protocols a target and its drafter have.

    Attributes:
        lacks: The members of a `Model` that the target does not have.
        max_rollback: The least of the two's.
        taps: Those of an `ObservingDrafter`, or else None.
    """

    lacks: tuple[str, ...]
    is_tapped: bool
    reads_trees: bool
    has_unknown_limit: bool
    needs_exact_capacity: bool
    has_parallel_branches: bool
    max_rollback: int | None
    proposes: bool
    is_auto: bool
    max_drafts: int | None
    is_incremental: bool
    taps: tuple[int, ...] | None
    is_guided: bool
    remembers: bool


def traits(target: Any, drafter: Any = None) -> Traits:
    """The one place that asks what a model or a drafter has."""
    members = "vocab_size", "max_length", "max_rollback", "stop_tokens", "init_cache", "extend"
    models, propose = (target, getattr(drafter, "model", None)), getattr(drafter, "propose", None)
    rollbacks: list[Any] = [getattr(each, "max_rollback", None) for each in (target, drafter)]
    num_drafts = getattr(drafter, "num_drafts", None)
    return Traits(
        lacks=tuple(name for name in members if not hasattr(target, name)),
        is_tapped=hasattr(target, "extend_tapped"),
        reads_trees=hasattr(target, "compact"),
        has_unknown_limit=any(getattr(each, "has_unknown_limit", False) for each in models),
        needs_exact_capacity=any(getattr(each, "needs_exact_capacity", False) for each in models),
        has_parallel_branches=getattr(target, "has_parallel_branches", False),
        max_rollback=min((limit for limit in rollbacks if limit is not None), default=None),
        proposes=propose is not None,
        is_auto=isinstance(num_drafts, str) and num_drafts == "auto",
        max_drafts=getattr(drafter, "max_drafts", None),
        is_incremental=hasattr(drafter, "prefill"),
        taps=getattr(drafter, "taps", None),
        is_guided=propose is not None and "guide" in inspect.signature(propose).parameters,
        remembers=hasattr(drafter, "remember"),
    )


def has_state(processor: Any) -> bool:
    """Whether it is a `StatefulProcessor`."""
    return hasattr(processor, "init") and hasattr(processor, "advance")
