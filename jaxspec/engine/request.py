"""One sequence on its way through the engine, as the host sees it, and what it becomes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, UInt32

from jaxspec.core.indexing import PADDING
from jaxspec.core.sampling_params import Sampling
from jaxspec.core.verdict import Status
from jaxspec.decoding.state import Finish, Info
from jaxspec.engine.stops import Stops
from jaxspec.protocols import Processor


@dataclasses.dataclass(frozen=True)
class Generation:
    """One sequence's output.

    Attributes:
        tokens: The new ids, with the stop token or stop sequence if there was one.
        finish: Why it ended.
        status: Every `Status` bit that was raised on the way.
        num_steps: Calls of the target, the prompt's aside.
        num_drafted: Drafts proposed.
        num_accepted: Drafts that became output.
        seconds: Decoding time, without compilation and the prompts. From `generate` it is the
            whole call's, and from an `Engine` that of the visits in which this sequence ran.
        logprobs: Of each token, if asked for.
        num_cached: Tokens of the prompt that were reused from another text, and not read.
        prefill_seconds: This prompt's share of the time that it took to read the prompts.
        speedup: With `num_drafts="auto"`, the whole call's speed over that of its plain steps.
    """

    tokens: list[int]
    finish: Finish
    status: Status
    num_steps: int
    num_drafted: int
    num_accepted: int
    seconds: float = dataclasses.field(compare=False)
    logprobs: list[float] | None = None
    num_cached: int = dataclasses.field(default=0, compare=False)
    prefill_seconds: float = dataclasses.field(default=0.0, compare=False)
    speedup: float | None = dataclasses.field(default=None, compare=False)

    @property
    def mean_accepted_length(self) -> float:
        """Tokens per target call; 1 for plain decoding."""
        return len(self.tokens) / max(self.num_steps, 1)

    @property
    def tokens_per_second(self) -> float:
        return len(self.tokens) / self.seconds if self.tokens else 0.0


class Settings(NamedTuple):
    """What a request was added with, besides its prompt and budget. The arrays are NumPy's."""

    key: UInt32[np.ndarray, " words"]
    stop_tokens: Int[np.ndarray, " stops"]
    sampling: Sampling
    processor: Processor | None = None
    stops: Stops | None = None
    has_logprobs: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class Request:
    """A sequence in an `Engine`. Read it, and leave changing it to the engine.

    Attributes:
        index: How many requests the engine had been given before this one.
        prompt: Its token ids.
        budget: `max_new_tokens`.
        max_length: The most that prompt and output can come to.
        output: The new ids so far.
        num_seen: How many of them there were before the latest `step` that gave this request.
        finish: Why it ended, or `Finish.RUNNING`.
        drafter_state: In NumPy, at its end, if the engine was asked to keep that.
    """

    index: int
    prompt: Int[np.ndarray, " P"]
    budget: int
    max_length: int
    settings: Any = None
    output: list[int] = dataclasses.field(default_factory=list)
    num_seen: int = 0
    finish: Finish = Finish.RUNNING
    drafter_state: Any = None
    num_cached: int = 0
    seconds: float = 0.0
    prefill_seconds: float = 0.0
    visits: list[Any] = dataclasses.field(default_factory=list)  # an `Info` of each one's steps

    def __post_init__(self) -> None:
        if not self.room:
            self.finish = Finish.CACHE_FULL if self.budget else Finish.LENGTH

    def __repr__(self) -> str:
        sizes = f"{len(self.prompt)} + {len(self.output)} tokens"
        return f"<Request {self.index}: {sizes}, {self.finish.name}>"

    @property
    def done(self) -> bool:
        return self.finish != Finish.RUNNING

    @property
    def room(self) -> int:
        """The most tokens of output."""
        return self.max_length - len(self.prompt)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def text(self) -> Int[np.ndarray, " length"]:
        """The prompt and the output."""
        return np.concatenate([self.prompt, np.asarray(self.output, np.int32)])

    @property
    def new_tokens(self) -> list[int]:
        """What it gained in the latest `step` that gave this request."""
        return self.output[self.num_seen :]

    def result(self) -> Generation:
        """What there is so far, if it is not done."""
        counts = [(x.num_drafted, x.num_accepted, x.status) for x in self.visits]
        drafted, accepted, status = np.hstack([np.zeros((3, 0), np.int32), *counts])
        logprobs = None
        if self.settings.has_logprobs:
            logprobs = [p for x in self.visits for p in x.logprobs[x.tokens != PADDING].tolist()]
        return Generation(
            tokens=list(self.output),
            finish=self.finish,
            status=Status(int(np.bitwise_or.reduce(status))),
            num_steps=len(status),
            num_drafted=int(drafted.sum()),
            num_accepted=int(accepted.sum()),
            seconds=self.seconds,
            logprobs=logprobs,
            num_cached=self.num_cached,
            prefill_seconds=self.prefill_seconds,
        )

    def steps(self) -> Any:
        """An `Info` with one row for each step so far."""
        none: Any = np.zeros(0, np.int32)
        visits = self.visits or [Info(none.reshape(0, 1), none, none, none, none)]
        width = max(visit.tokens.shape[1] for visit in visits)

        def join(*parts: np.ndarray) -> np.ndarray:
            if parts[0].ndim == 1:
                return np.concatenate(parts)
            pad = functools.partial(np.pad, constant_values=PADDING * (parts[0].dtype.kind == "i"))
            return np.vstack([pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts])

        return jax.tree.map(join, *visits)

    def record(self, steps: Any, finish: Finish) -> None:
        """Takes the steps of one visit."""
        output = self.output + steps.tokens[steps.tokens != PADDING].tolist()
        # In one statement, so that Ctrl-C cannot come between them.
        self.output, self.visits, self.finish = output, [*self.visits, steps], finish

    def end_at(self, count: int, finish: Finish) -> None:
        """Ends the output after `count` tokens, and forgets the steps that came later."""
        room, visits = count, []
        for steps in self.visits:
            left = room - (np.cumsum(steps.num_emitted) - steps.num_emitted)
            emitted = np.minimum(steps.num_emitted, left)
            is_kept = np.arange(steps.tokens.shape[1]) < left[:, None]
            steps = steps._replace(
                tokens=np.where(is_kept, steps.tokens, PADDING),
                num_emitted=emitted,
                num_accepted=np.minimum(steps.num_accepted, emitted),
                # As in a step, a fault beyond the end is no fault of the sequence.
                status=np.where(emitted > steps.num_accepted, steps.status, 0),
            )
            if room > 0:
                visits.append(Info._make(x if x is None else x[left > 0] for x in steps))
                room -= int(visits[-1].num_emitted.sum())
        self.output, self.visits, self.finish = self.output[:count], visits, finish

    def look_for_stops(self) -> None:
        """Among the new tokens."""
        if not (stops := self.settings.stops):
            return
        end = stops.find(self.output, self.num_seen)
        if end is not None and (end < len(self.output) or self.finish != Finish.STOP_TOKEN):
            self.end_at(end, Finish.STOP_SEQUENCE)
