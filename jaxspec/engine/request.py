"""One sequence on its way through `generate`, as the host sees it, and what it becomes."""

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
        seconds: The whole call's decoding time, without compilation and the prompts.
        logprobs: Of each token, if asked for.
        num_cached: Tokens of the prompt that were reused, from a `PromptCache` or another sample.
        prefill_seconds: The time that it took to read this prompt.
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
    """The fields of a `State` that no step changes, in NumPy."""

    key: UInt32[np.ndarray, " words"]
    stop_tokens: Int[np.ndarray, " stops"]
    sampling: Sampling
    processor: Processor | None = None


@dataclasses.dataclass(eq=False)
class Request:
    """A prompt, its limits, and its progress.

    Attributes:
        index: Its place among the results.
        prompt: The same array for all the samples of one prompt.
        budget: `max_new_tokens`.
        max_length: The most that prompt and output can come to.
        settings: None where only the scheduler is run.
        output: The new ids so far.
        steps: Each step's `Info`, in runs with a leading axis.
        length: Of the text on the device, which may run on past a stop sequence.
        pages: Its pages, while it has a slot.
        drafter: While it is set aside, the state of a drafter that prefill cannot rebuild.
        num_unread: Tokens that came while a drafter with a cache was resting.
    """

    index: int
    prompt: Int[np.ndarray, " P"]
    budget: int
    max_length: int
    settings: Any = None
    output: list[int] = dataclasses.field(default_factory=list)
    steps: list[Info] = dataclasses.field(default_factory=list)
    finish: Finish = Finish.RUNNING
    length: int = dataclasses.field(init=False)
    pages: list[int] = dataclasses.field(default_factory=list)
    drafter: Any = None
    num_unread: int = 0
    num_cached: int = 0
    prefill_seconds: float = 0.0

    def __post_init__(self) -> None:
        self.length = len(self.prompt)
        if not self.room:
            self.finish = Finish.CACHE_FULL if self.budget else Finish.LENGTH

    @property
    def room(self) -> int:
        """The most tokens of output."""
        return self.max_length - len(self.prompt)

    @property
    def text(self) -> Int[np.ndarray, " length"]:
        return np.concatenate([self.prompt, np.asarray(self.output, np.int32)])

    def record(self, steps: Info, finish: Finish) -> None:
        """Takes the steps of one run of the device's loop."""
        tokens = np.asarray(steps.tokens)
        new = tokens[tokens != PADDING].tolist()
        self.output += new
        self.length += len(new)
        self.steps.append(steps)
        self.finish = finish

    def stop_at(self, count: int) -> None:
        """Ends the output after `count` tokens, the last of which came in the latest run."""
        if count == len(self.output) and self.finish == Finish.STOP_TOKEN:
            return
        steps: Any = self.steps.pop()
        room = count - len(self.output) + steps.num_emitted.sum()
        room -= np.cumsum(steps.num_emitted) - steps.num_emitted
        emitted = np.minimum(steps.num_emitted, room)
        steps = steps._replace(
            tokens=np.where(
                np.arange(steps.tokens.shape[1]) < room[:, None], steps.tokens, PADDING
            ),
            num_emitted=emitted,
            num_accepted=np.minimum(steps.num_accepted, emitted),
            # As in a step, a fault beyond the end is no fault of the sequence.
            status=np.where(emitted > steps.num_accepted, steps.status, 0),
        )
        self.steps.append(jax.tree.map(lambda field: field[room > 0], steps))
        del self.output[count:]
        self.finish = Finish.STOP_SEQUENCE

    def all_steps(self) -> Any:
        """An `Info` with a leading axis, which is empty if there was no step."""
        none: Any = np.zeros(0, np.int32)
        runs = self.steps or [Info(none.reshape(0, 1), none, none, none, none, none.reshape(0, 1))]
        width = max(run.tokens.shape[1] for run in runs)

        def join(*parts: np.ndarray) -> np.ndarray:
            if parts[0].ndim == 1:
                return np.concatenate(parts)
            fill = PADDING if parts[0].dtype.kind == "i" else 0
            added = [((0, 0), (0, width - part.shape[1])) for part in parts]
            return np.vstack(
                list(map(functools.partial(np.pad, constant_values=fill), parts, added))
            )

        return jax.tree.map(join, *runs)

    def result(self, seconds: float, speedup: float | None, with_logprobs: bool) -> Generation:
        steps = self.all_steps()
        return Generation(
            tokens=self.output,
            finish=self.finish,
            status=Status(int(np.bitwise_or.reduce(steps.status))),
            num_steps=len(steps.status),
            num_drafted=int(steps.num_drafted.sum()),
            num_accepted=int(steps.num_accepted.sum()),
            seconds=seconds,
            logprobs=steps.logprobs[steps.tokens != PADDING].tolist() if with_logprobs else None,
            num_cached=self.num_cached,
            prefill_seconds=self.prefill_seconds,
            speedup=speedup,
        )
