"""What a decoding step takes, and what it reports."""

import enum
from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from jaxspec.core.sampling_params import Sampling
from jaxspec.protocols import Context, Processor


class Finish(enum.IntEnum):
    """Why a sequence has ended. At one token, a stop comes before a limit."""

    RUNNING = 0
    STOP_TOKEN = 1
    LENGTH = 2
    CACHE_FULL = 3
    BAD_TARGET_ROW = 4
    BAD_PROMPT = 5
    STOP_SEQUENCE = 6
    CANCELLED = 7


class State(NamedTuple):
    """All that the next step needs. The target has yet to read the last token.

    Attributes:
        key: The sequence's key; steps derive theirs from it and the length.
        tokens: The prompt, the output so far, then -1.
        length: How many of `tokens` are real.
        prompt_length: How many of those are the prompt.
        budget: How many more tokens may be emitted.
        stop_tokens: Tokens that end the sequence, padded with -1.
        sampling: The target's temperature and filters.
        processor: Changes the target's logits first, if there is one.
        finish: A `Finish` value.
        cache: The target's cache.
        drafter: The drafter's state.
        processor_state: That of a `StatefulProcessor`, after all of `tokens`.
    """

    key: PRNGKeyArray
    tokens: Int[Array, "*batch capacity"]
    length: Int[Array, "*batch"]
    prompt_length: Int[Array, "*batch"]
    budget: Int[Array, "*batch"]
    stop_tokens: Int[Array, "*batch stops"]
    sampling: Sampling
    processor: Processor | None
    finish: Int[Array, "*batch"]
    cache: Any
    drafter: Any
    processor_state: Any = None

    @property
    def context(self) -> Context:
        """The text, as a processor is shown it."""
        length = self.length.clip(1, self.tokens.shape[-1])
        text = self.tokens, length, self.prompt_length, self.stop_tokens
        return Context(*text, self.processor_state)


class Info(NamedTuple):
    """What one step did. A step on a finished sequence reports zeros and padding.

    Attributes:
        tokens: The emitted tokens, then -1.
        num_emitted: How many there are.
        num_drafted: How many drafts were proposed.
        num_accepted: How many of the emitted tokens were drafts.
        status: The `Status` bits of the emitted tokens' verification.
        logprobs: Of the emitted tokens, then 0; None unless asked for.
    """

    tokens: Int[Array, "*batch K+1"]
    num_emitted: Int[Array, "*batch"]
    num_drafted: Int[Array, "*batch"]
    num_accepted: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    logprobs: Float[Array, "*batch K+1"] | None = None
