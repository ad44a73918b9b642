"""Compiles programs side by side, and keeps them for every engine in the process."""

import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import jax

from jaxspec.pallas.lowering import precompile

_MAPS, _MAP_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
# The rest is room for the programs of one engine.
_SHARE_OF_MAPS = 0.6
_MOST_PROGRAMS = 256

# By what was traced and where its arguments lie; the least recently used is first.
_programs: OrderedDict[Hashable, Future[Any]] = OrderedDict()


class Compiler:
    """Tracing and lowering stay on the caller's thread, where its JAX settings hold.

    Attributes:
        seconds: How long the caller has been kept waiting.
    """

    def __init__(self, device: Any) -> None:
        self.seconds, self._device = 0.0, device
        # Each CPU kernel takes memory maps, and XLA crashes when Linux refuses one more.
        if device.platform == "cpu" and _is_short_of_maps():
            _programs.clear()
            jax.clear_caches()

    def start(self, calls: Sequence[tuple[Any, tuple[Any, ...], Hashable]]) -> list[Future[Any]]:
        """Sets Triton and XLA to work on jitted functions, given their arguments and shardings."""
        started, keys, new = time.perf_counter(), [], {}
        for function, arguments, shardings in calls:
            traced = function.trace(*arguments)
            keys.append(key := (traced.jaxpr, self._device, shardings))
            if key not in _programs:
                new[key] = (
                    traced,
                    precompile(traced.jaxpr) if self._device.platform == "gpu" else [],
                )
        pool = ThreadPoolExecutor()
        for key, (traced, kernels) in new.items():
            wait(kernels)
            _programs[key] = pool.submit(traced.lower().compile)
        pool.shutdown(wait=False)
        for key in keys:
            _programs.move_to_end(key)
        futures = [_programs[key] for key in keys]
        while len(_programs) > _MOST_PROGRAMS:
            _programs.popitem(last=False)
        self.seconds += time.perf_counter() - started
        return futures

    def finish(self, program: Future[Any]) -> Any:
        started = time.perf_counter()
        compiled = program.result()
        self.seconds += time.perf_counter() - started
        return compiled


def _is_short_of_maps() -> bool:
    try:
        return _MAPS.read_bytes().count(b"\n") > _SHARE_OF_MAPS * int(_MAP_LIMIT.read_text())
    except OSError:  # not Linux
        return False
