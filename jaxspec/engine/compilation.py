"""Compiles the programs of one call of `generate` side by side, and keeps the time apart."""

import time
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jaxspec.pallas.lowering import precompile

_MAPS, _MAP_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
# The rest is room for the programs of one call.
_SHARE_OF_MAPS = 0.6


class Compiler:
    """A key stands for a jitted function and its arguments' shapes.

    Tracing and lowering stay on the caller's thread, where its JAX settings hold.

    Attributes:
        seconds: How long the caller has been kept waiting.
    """

    def __init__(self, *, has_kernels: bool) -> None:
        self.seconds, self._has_kernels = 0.0, has_kernels
        self._compiled: dict[Hashable, Future[Any]] = {}
        # Each CPU kernel takes memory maps, and XLA crashes when Linux refuses one more.
        if not has_kernels and _is_short_of_maps():
            jax.clear_caches()

    def start(self, key: Hashable, function: Any, *arguments: Any) -> None:
        """Sets XLA to work on a function that will be needed soon."""
        if key not in self._compiled:
            started, traced = time.perf_counter(), function.trace(*arguments)
            if self._has_kernels:
                precompile(traced.jaxpr)
            pool = ThreadPoolExecutor(1)
            self._compiled[key] = pool.submit(traced.lower().compile)
            pool.shutdown(wait=False)
            self.seconds += time.perf_counter() - started

    def call(self, key: Hashable, function: Any, *arguments: Any) -> Any:
        self.start(key, function, *arguments)
        started = time.perf_counter()
        self._compiled[key].result()
        self.seconds += time.perf_counter() - started
        return function(*arguments)


def _is_short_of_maps() -> bool:
    try:
        return _MAPS.read_bytes().count(b"\n") > _SHARE_OF_MAPS * int(_MAP_LIMIT.read_text())
    except OSError:  # not Linux
        return False
