"""Chooses the number of drafts from the measured cost of a step, and from recent acceptance.

This is host code that knows no model. Its choices change the speed, and never the text.
"""

import functools
from collections.abc import Hashable

import numpy as np
from jaxtyping import Float, Int

# Acceptance counts half as much after this many steps.
_HALF_LIFE = 32
# The first draft's prior is its record over all time, and a later one's is the draft before it.
# They weigh as much as so many steps.
_FIRST_PRIOR, _LATER_PRIOR = 2, 12
# Plain steps say nothing of acceptance, so drafting has the benefit of this many standard errors.
_OPTIMISM = 0.7
# A length is tried for this many steps. Runs double in length while one stays the best.
_TRIAL_STEPS = 3
# A new length's cost is the least of these runs': XLA on a GPU stalls in a program's first two.
_FIRST_RUNS = 1, 2, _TRIAL_STEPS
_FIRST_LENGTH = 2
# A stall can make a run any number of times slower, above all the first after a switch.
_MOST_RISE, _MOST_RISE_AT_SWITCH = 1.15, 1.03
# The share of the time that may be lost in looking again at the second-best length.
_PROBING = 0.01
_STEADY_STEPS = 16  # at one length, before such a look
# A length must seem this much better than the present one, and one that is not compiled more so.
_TO_SWITCH, _TO_COMPILE = 1.02, 1.06


class Pacer:
    """Call `choose` before each run of steps, and `record` after it.

    Attributes:
        costs: Seconds for a step at each length that has been timed.
    """

    def __init__(self, lengths: tuple[int, ...]) -> None:
        self.lengths, self.costs = lengths, dict[int, float]()
        self._reached, self._accepted = np.zeros((2, lengths[-1]))
        self._first_runs: dict[int, list[float]] = {length: [] for length in lengths}
        self._best = self._last = self._steady_steps = self._steps_since_draft = 0
        self._num_judged = self._num_right = 0  # of first drafts
        self._savings, self._run = 0.0, _TRIAL_STEPS

    def choose(self) -> tuple[int, int]:
        """A number of drafts, and the most steps to take with it."""
        untimed = [n for n in (0, min(_FIRST_LENGTH, self.lengths[-1])) if n not in self.costs]
        if untimed or self._best not in self.costs:
            length = [*untimed, self._best][0]
            return length, _FIRST_RUNS[len(self._first_runs[length])]
        rival = max(self.costs.keys() - {self._best}, key=self._rate)
        # Its cost may be what is wrong, so the best length's stands for it.
        loss = _TRIAL_STEPS * self.costs[self._best] * self._shortfall(rival)
        # Even an equal rival costs visits to the host. Only at rest has a trial much to tell.
        loss += self.costs[self._best] if self._best else 0
        if self._steady_steps >= _STEADY_STEPS and self._savings >= loss:
            return rival, _TRIAL_STEPS
        return self._best, self._run

    def record(
        self, length: int, num_steps: int, seconds: float, accepted: Int[np.ndarray, " n"]
    ) -> None:
        """`accepted` has the number of accepted drafts for each step of each sequence."""
        self._count(length, num_steps, accepted)
        step = seconds / num_steps
        if length not in self.costs:
            (runs := self._first_runs[length]).append(step)
            if len(runs) < len(_FIRST_RUNS):
                return
            step = min(runs)
        self._time(length, step, num_steps)
        if length == self._best:
            self._steady_steps += num_steps
            self._run = max(self._run, self._steady_steps)
            self._savings += _PROBING * seconds
        elif self._steady_steps:
            self._steady_steps = 1
            self._savings = min(self._savings - seconds * self._shortfall(length), 0)

        def merit(length: int) -> float:
            hurdle = _TO_SWITCH if length in self.costs else _TO_COMPILE
            return self._rate(length) / (1 if length == self._best else hurdle)

        if len(self.costs) > 1 and (best := max(self.lengths, key=merit)) != self._best:
            self._best, self._steady_steps = best, 0

    def charge(self, seconds: float) -> None:
        """For time that a change of length cost."""
        self._savings -= seconds

    def _count(self, length: int, num_steps: int, accepted: np.ndarray) -> None:
        self._steps_since_draft += num_steps
        if length:
            decay, places = (
                0.5 ** (self._steps_since_draft / _HALF_LIFE),
                np.arange(length)[:, None],
            )
            self._reached *= decay
            self._accepted *= decay
            self._reached[:length] += np.sum(accepted >= places, axis=1)
            self._accepted[:length] += np.sum(accepted > places, axis=1)
            self._num_judged += len(accepted)
            self._num_right += int(np.count_nonzero(accepted))
            self._steps_since_draft = 0

    def _time(self, length: int, seconds: float, num_steps: int) -> None:
        old = self.costs.setdefault(length, seconds)
        most = _MOST_RISE if length == self._last else _MOST_RISE_AT_SWITCH
        change = min((seconds / old) ** (num_steps / (num_steps + _TRIAL_STEPS)), most)
        # A longer text or a busier machine slows every length. Only a switch compares two.
        for each in self.costs if length == self._last else [length]:
            self.costs[each] *= change
        self._last = length

    def _shortfall(self, length: int) -> float:
        return 1 - self._rate(length) / self._rate(self._best)

    def _rate(self, length: int) -> float:
        """Tokens a second, for one sequence."""
        chances = self._acceptance()
        error = np.sqrt(chances[0] * (1 - chances[0]) / (self._num_judged + 1)) if length else 0
        tokens = 1 + np.cumprod(chances)[:length].sum()
        return tokens * (1 + _OPTIMISM * error) / self._cost(length)

    def _acceptance(self) -> Float[np.ndarray, " K"]:
        """Of each draft, if it is reached."""
        chances, weight = [(self._num_right + 1) / (self._num_judged + 2)], _FIRST_PRIOR
        for accepted, reached in zip(self._accepted, self._reached, strict=True):
            chances.append((accepted + weight * chances[-1]) / (reached + weight))
            weight = _LATER_PRIOR
        return np.array(chances[1:])

    def _cost(self, length: int) -> float:
        """Past the longest length that was timed the guess is hopeful, or none would be tried."""
        lengths, costs = np.transpose(sorted(self.costs.items()))
        if length <= lengths[-1]:
            return float(np.interp(length, lengths, costs))
        slope = max(costs[-1] - costs[-2], 0) / (lengths[-1] - lengths[-2])
        return costs[-1] + slope * (length - lengths[-1]) / 2


@functools.lru_cache(64)
def pacer_for(setting: Hashable, lengths: tuple[int, ...]) -> Pacer:
    """A call goes on from what an earlier one in the same setting found out."""
    return Pacer(lengths)
