"""Keeps the prefix cache between calls of `generate`."""

import weakref
from typing import Any

import jax
import numpy as np

from jaxspec.engine.prefixes import Prefix
from jaxspec.engine.programs import Pools
from jaxspec.engine.runner import Runner
from jaxspec.utils import checks


class PromptCache:
    """Lets `generate` skip the part of a prompt that an earlier call has read or written.

    Pass the whole conversation each time: the longest common prefix is reused, for the drafter
    too. With other weights or another drafter than last time, nothing is. The least recently
    used text goes first, when its memory is needed.

    Args:
        max_texts: The most texts that are kept; by default as many as fit.
    """

    def __init__(self, max_texts: int | None = None) -> None:
        self.max_texts = None if max_texts is None else checks.count("max_texts", max_texts, 1)
        self.clear()

    def clear(self) -> None:
        """Forgets every text, and frees the device's memory."""
        self.pools: Pools = []
        self._prefixes: list[list[Prefix]] = []  # for each group of devices
        self._plan: Any = None
        self._own: list[Any] = []
        self._weights: list[Any] = []

    def __len__(self) -> int:
        return sum(map(len, self._prefixes))

    def capacity(self, runner: Runner) -> int:
        """That of the texts, if they are this runner's; otherwise 0."""
        old, new = self._plan, runner.plan
        same_kind = old is not None and (old.structure, old.mesh) == (new.structure, new.mesh)
        return old.capacity if same_kind and all(map(_is_same, self._weights, runner.leaves)) else 0

    def lend(self, runner: Runner) -> list[list[Prefix]]:
        """Hands over what suits the runner. The cache is empty meanwhile, as pools are donated."""
        prefixes = []
        if self.capacity(runner) and self._own == runner.shapes.own:
            runner.pools, prefixes = self.pools, self._prefixes
        self.clear()
        return prefixes

    def keep(self, runner: Runner, prefixes: list[list[Prefix]]) -> None:
        # The weights are not kept alive. NumPy's can change in place, so they are copied.
        self._weights = [
            weakref.ref(leaf) if isinstance(leaf, jax.Array) else np.array(leaf)
            for leaf in runner.leaves
        ]
        self.pools, self._prefixes, self._own = runner.pools, prefixes, runner.shapes.own
        self._plan = runner.plan


def _is_same(kept: Any, leaf: Any) -> bool:
    if isinstance(kept, weakref.ref):
        return kept() is leaf
    return kept.dtype == np.asarray(leaf).dtype and np.array_equal(kept, leaf)
