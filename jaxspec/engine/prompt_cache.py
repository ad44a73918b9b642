"""Keeps the caches of earlier texts between calls of `generate`."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxspec.decoding.limits import fitting_capacity
from jaxspec.engine.inputs import Job
from jaxspec.engine.pages import Prefix
from jaxspec.engine.programs import Pools, count_pages_in
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import Scheduler
from jaxspec.utils import checks


class PromptCache:
    """Lets `generate` skip the part of a prompt that it has already read or written.

    Pass the whole conversation each time: the longest common prefix is reused, for the drafter
    too. With other weights or another drafter than last time, nothing is. The least recently
    used text goes first, when there are too many or when their memory is needed.

    Args:
        max_texts: The most texts that are kept.
    """

    def __init__(self, max_texts: int = 64) -> None:
        self.max_texts = checks.count("max_texts", max_texts, 1)
        self.clear()

    def clear(self) -> None:
        """Forgets every text, and frees the device's memory."""
        self.pools: Pools = []
        self._prefixes: list[list[Prefix]] = []  # for each group of devices
        self._plan: Any = None
        self._slot_shapes: list[Any] = []
        self._weights: list[Any] = []

    def __len__(self) -> int:
        return sum(map(len, self._prefixes))

    def capacity_for(self, job: Job, engine: Runner) -> int:
        """Caches that are not paged are reused only at their own capacity, so it seldom changes."""
        longest = max(request.max_length for request in job.requests)
        if self._is_for(engine) and self._plan.capacity >= longest:
            return self._plan.capacity
        return fitting_capacity(job.target, 2 * job.capacity)

    @contextlib.contextmanager
    def lent(self, engine: Runner, schedulers: list[Scheduler]) -> Iterator[None]:
        """Hands over what suits this call. The cache is empty meanwhile, as pools are donated."""
        most = schedulers[0].rules.max_pages * engine.num_groups
        fits = count_pages_in(self.pools) <= most
        if self._is_for(engine) and self._slot_shapes == engine.slot_shapes and fits:
            engine.pools = self.pools
            for scheduler, prefixes in zip(schedulers, self._prefixes, strict=True):
                scheduler.adopt(prefixes)
        self.clear()
        try:
            yield
        finally:
            # Ctrl-C may have come while the pools were changing hands.
            is_whole = len(engine.pools) == len(engine.page_shapes)
            if is_whole and not any(pool.is_deleted() for pool in jax.tree.leaves(engine.pools)):
                self._keep(engine, schedulers)

    def _keep(self, engine: Runner, schedulers: list[Scheduler]) -> None:
        self.pools, self._plan, self._slot_shapes = engine.pools, engine.plan, engine.slot_shapes
        self._prefixes = [scheduler.prefixes for scheduler in schedulers]
        # The weights are not kept alive. NumPy's can change in place, so they are copied.
        self._weights = [
            weakref.ref(leaf) if isinstance(leaf, jax.Array) else np.array(leaf)
            for leaf in engine.leaves
        ]

    def _is_for(self, engine: Runner) -> bool:
        old, new = self._plan, engine.plan
        same_kind = old is not None and (old.structure, old.mesh) == (new.structure, new.mesh)
        return same_kind and all(map(_is_same, self._weights, engine.leaves))


def _is_same(kept: Any, leaf: Any) -> bool:
    if isinstance(kept, weakref.ref):
        return kept() is leaf
    return kept.dtype == np.asarray(leaf).dtype and np.array_equal(kept, leaf)
