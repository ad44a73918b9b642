"""Heads that read a whole block of positions in one pass, and their drafter."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from jaxspec.core.sampling_params import Sampling
from jaxspec.dispatch import Implementation
from jaxspec.drafters.growing import Prediction
from jaxspec.drafters.stepwise import StepwiseDrafter
from jaxspec.models.heads.base import Head
from jaxspec.models.language_model import LanguageModel
from jaxspec.ops.embeddings import Embeddings, Projection, through
from jaxspec.protocols import Draft, Guide


class Block(NamedTuple):
    """A block is the last committed token, its anchor, and then masks.

    Attributes:
        from_anchor: Whether each slot predicts the next token. Otherwise each mask predicts its
            own, and there is one draft fewer.
    """

    size: int
    mask_token: int
    from_anchor: bool

    @property
    def num_drafts(self) -> int:
        return self.size - (not self.from_anchor)

    def tokens(self, anchor: Int[Array, ""]) -> Int[Array, " size"]:
        return jnp.full(self.size, self.mask_token, jnp.int32).at[0].set(anchor)


class Link(NamedTuple):
    """What a slot learns from the draft before it.

    Attributes:
        vector: What `BlockHead.successors` takes.
        confidence: The logit of the chance that the slot's draft is accepted.
        memory: For the next slot.
    """

    vector: Float[Array, " rank"] | None = None
    confidence: Float[Array, ""] | None = None
    memory: Any = None


class BlockHead(Head):
    """A block attends to itself, and to a context made of the target's states before its anchor."""

    samples_by_default: ClassVar[bool] = True
    anchor_spacing: ClassVar[int] = 4  # a text's tokens for each block that training reads

    @property
    def block(self) -> Block:
        raise NotImplementedError

    @property
    def successors(self) -> Projection | None:
        """From a link's vector to what is added to each logit."""
        return None

    @property
    def num_candidates(self) -> int | None:
        """How many of a slot's likeliest tokens it may draft, if not all."""
        return None

    def drafter(self, target: LanguageModel, num_drafts: Any = None, **options: Any) -> Any:
        """Takes the options of `ModelDrafter`. By default it drafts the whole block."""
        self.check_target(target)
        count = self.block.num_drafts if num_drafts is None else num_drafts
        options.setdefault("sampled", self.samples_by_default)
        return BlockDrafter(self, count, embeddings=self.embeddings(target), **options)

    def init_cache(self, capacity: int) -> Any:
        raise NotImplementedError

    def write_context(
        self, cache: Any, features: list[Array], start: Int[Array, ""], num_valid: Int[Array, ""]
    ) -> Any:
        raise NotImplementedError

    def embed(self, embeddings: Embeddings, anchor: Int[Array, ""]) -> Float[Array, "size hidden"]:
        return embeddings.embed(self.block.tokens(anchor))

    def read_block(
        self, cache: Any, embedded: Float[Array, "size hidden"], anchor: Int[Array, ""]
    ) -> tuple[Float[Array, "size hidden"], Any]:
        """Each slot's state. `anchor` is the block's position."""
        raise NotImplementedError

    def read_blocks(
        self, features: list[Array], embedded: Float[Array, "n size hidden"], anchors: Array
    ) -> Float[Array, "n size hidden"]:
        """For training: `read_block` at many places in one text."""
        raise NotImplementedError

    def read_out(self, states: Float[Array, "T hidden"]) -> Float[Array, "T hidden"]:
        """What the output layer takes."""
        return states

    def adjust(self, logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows vocab"]:
        """From the output layer's results to the logits, before any link."""
        return logits

    def link(self, state: Float[Array, " hidden"], previous: Int[Array, ""], memory: Any) -> Link:
        """`memory` is None at the first slot."""
        return Link()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockDrafter(StepwiseDrafter):
    """Reads a block, then draws its drafts from left to right. `head.drafter(target)` makes one."""

    embeddings: Embeddings = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tree is not None:
            raise ValueError(f"a {type(self.model).__name__} head drafts a chain, and no tree")
        if self.num_drafts != "auto" and self.num_drafts > self.max_drafts:
            raise ValueError(
                f"num_drafts must be at most this head's {self.max_drafts}; got {self.num_drafts}"
            )

    @property
    def taps(self) -> tuple[int, ...]:
        return self.model.taps

    @property
    def max_drafts(self) -> int:
        return self.model.block.num_drafts

    @property
    def lookahead(self) -> int:
        return self.model.block.size

    def init(self, prompt: Int[Array, " P"], length: Int[Array, ""], capacity: int) -> Any:
        return self.init_cache(capacity)

    def init_cache(self, capacity: int) -> Any:
        return self.model.init_cache(capacity + self.lookahead)

    def prefill(self, state: Any, *_: Array) -> Any:
        return state  # it learns of the prompt through `observe`

    def observe(
        self,
        state: Any,
        features: list[Array],
        next_tokens: Int[Array, " T"],
        start: Int[Array, ""],
        num_valid: Int[Array, ""],
    ) -> Any:
        return self.model.write_context(state, features, start, num_valid)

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
        head, anchor = self.model, tokens[length - 1]
        embedded = head.embed(self.embeddings, anchor)
        states, state = head.read_block(state, embedded, length - 1)
        states = states[-self.max_drafts :][: self.num_drafts]
        unlinked = head.adjust(self.embeddings.logits(head.read_out(states)))

        def predict(number: Array | int, previous: Array, memory: Any) -> Prediction:
            link = head.link(states[number], previous, memory)
            logits = _linked(head, unlinked[number], link.vector)
            confidence = None if link.confidence is None else jax.nn.sigmoid(link.confidence)
            return Prediction(logits[None], link.memory, None, confidence)

        def advance(drafts: Array, memory: Any, _: None, num_drawn: Array, __: Any) -> Prediction:
            return predict(num_drawn + 1, drafts[0], memory)

        root = predict(0, anchor, None)
        options = sampling, implementation, guide, head.vocab
        return self.grow(key, root, advance, length, *options)[0], state


def _linked(head: BlockHead, logits: Array, vector: Array | None) -> Float[Array, " draft_vocab"]:
    if vector is None or (successors := head.successors) is None:
        return logits
    if head.num_candidates is None:
        return logits + through(successors, vector[None])[0]
    best, columns = jax.lax.top_k(logits, head.num_candidates)
    best += through(successors[columns], vector[None])[0]  # type: ignore[index]
    return jnp.full_like(logits, -jnp.inf).at[columns].set(best)
