"""What `diagnose` and `sweep` found, as numbers, text and plots."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxspec.core.verdict import Status
from jaxspec.decoding.state import Info
from jaxspec.diagnostics.text import ColouredText


class Times(NamedTuple):
    """Seconds for the batch. The first three are run alone, so they need not add up to `step`."""

    draft: float
    target: float
    verification: float
    step: float
    plain_step: float


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What happened, and what it cost.

    Attributes:
        steps: Every step's `Info`, with the axes [prompt, step].
        times: Of a step and its parts.
        batch_accepted_length: Steps of plain decoding that one step of the whole batch replaced.
            It is below the mean accepted length where the batch waits for its slowest sequence.
    """

    steps: Info
    times: Times
    batch_accepted_length: float

    @property
    def mean_accepted_length(self) -> float:
        """Tokens per target call."""
        emitted = np.asarray(self.steps.num_emitted)
        return int(emitted.sum()) / max(int(np.count_nonzero(emitted)), 1)

    @property
    def break_even(self) -> float:
        """The accepted length at which speculation is as fast as plain decoding."""
        return self.times.step / self.times.plain_step

    @property
    def speedup(self) -> float:
        return self.batch_accepted_length / self.break_even

    @property
    def acceptance(self) -> Float[np.ndarray, " K"]:
        """How often each position's draft was accepted, if it was reached; NaN if it never was."""
        steps, places = self.steps, np.arange(self.steps.tokens.shape[-1] - 1)[:, None, None]
        reached = np.sum((steps.num_emitted > places) & (steps.num_drafted > places), axis=(1, 2))
        accepted = np.sum(steps.num_accepted > places, axis=(1, 2))
        return np.where(reached > 0, accepted / np.maximum(reached, 1), np.nan)

    @property
    def faults(self) -> dict[Status, int]:
        """The number of steps that met each kind of malformed draft or row."""
        return {flag: int(np.count_nonzero(self.steps.status & flag.value)) for flag in Status}

    def text(self, decode: Callable[[Sequence[int]], str], prompt: int = 0) -> ColouredText:
        """One prompt's output, for a notebook. `decode` is a tokenizer's."""
        return ColouredText.of(Info(*(field[prompt] for field in self.steps[:-1])), decode)

    def plot(self) -> Any:
        figure, (left, right) = new_figure()
        places = np.arange(len(self.acceptance)) + 1
        left.bar(places, self.acceptance)
        left.set(xlabel="draft position", ylabel="accepted, if reached", ylim=(0, 1), xticks=places)
        labels = [name.replace("_", " ") for name in Times._fields]
        bars = right.barh(labels, 1e3 * np.array(self.times), color=["C0"] * 3 + ["C1", "C7"])
        right.bar_label(bars, fmt="%.3g", padding=2)
        right.set(xlabel="milliseconds", xlim=(0, 1.2e3 * max(self.times)), ylim=(4.6, -0.6))
        figure.suptitle(self._verdict())
        return figure

    def __repr__(self) -> str:
        times = (
            f"{name.replace('_', ' ')} {1e3 * t:.3g}" for name, t in self.times._asdict().items()
        )
        faults = ", ".join(f"{flag.name} {count}" for flag, count in self.faults.items() if count)
        return (
            f"{self._verdict()}\nacceptance by position: {np.round(self.acceptance, 2).tolist()}\n"
            f"milliseconds: {', '.join(times)}\nsteps with malformed input: {faults or 'none'}"
        )

    def _verdict(self) -> str:
        mean, batch = f"{self.mean_accepted_length:.2f}", f"{self.batch_accepted_length:.2f}"
        return (
            f"accepted length {mean}{'' if mean == batch else f' ({batch} for the batch)'}, "
            f"break-even {self.break_even:.2f}: "
            f"{self.speedup:.2f} times the speed of plain decoding"
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """A `Report` for each draft length."""

    reports: dict[int, Report]

    @property
    def speedups(self) -> dict[int, float]:
        """Against one estimate of the plain step, so that its noise cannot change the order."""
        plain = float(np.median([report.times.plain_step for report in self.reports.values()]))
        return {n: r.batch_accepted_length * plain / r.times.step for n, r in self.reports.items()}

    @property
    def best(self) -> int:
        """The fastest draft length; 0 if plain decoding is."""
        speedups = {0: 1.0} | self.speedups
        return max(speedups, key=speedups.__getitem__)

    def plot(self) -> Any:
        figure, (left, right) = new_figure()
        lengths, speedups = list(self.reports), np.array(list(self.speedups.values()))
        accepted = np.array([report.batch_accepted_length for report in self.reports.values()])
        left.plot(lengths, accepted, "o-", label="measured")
        left.plot(lengths, accepted / speedups, "s--", label="break-even")
        left.set(xlabel="draft length", ylabel="tokens per target call", xticks=lengths)
        left.legend()
        right.plot(lengths, speedups, "o-")
        right.axhline(1, color="C7", linestyle=":")
        right.set(xlabel="draft length", ylabel="speed over plain decoding", xticks=lengths)
        figure.suptitle(self._advice())
        return figure

    def __repr__(self) -> str:
        rows = (f"{n} drafts: {speedup:.2f} times plain" for n, speedup in self.speedups.items())
        return "\n".join([*rows, self._advice()])

    def _advice(self) -> str:
        return f"use {self.best} drafts" if self.best else "plain decoding is fastest here"


def new_figure() -> tuple[Any, Any]:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, 2, figsize=(8, 3), layout="constrained")
    pyplot.close(figure)  # or a notebook would show it twice
    return figure, axes
