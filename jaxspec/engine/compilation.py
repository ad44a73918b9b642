"""Compiles programs side by side, and keeps them for every engine in the process."""

import functools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxspec.pallas.lowering import precompile

_MAPS, _MAP_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
# The rest is room for the programs of one engine.
_SHARE_OF_MAPS = 0.6
_MOST_PROGRAMS = 256

Kinds = tuple[tuple[Any, ...], ...]

# The least recently used is first.
_programs: OrderedDict[Hashable, Future[Any]] = OrderedDict()

_nothing = jax.jit(lambda: 0)


def jax_settings() -> Hashable:
    """Changes with any setting, such as x64, for which JAX would trace a function again."""
    return _nothing.trace().jaxpr


def kinds_of(arrays: Sequence[Any], mesh: Mesh | None) -> Kinds:
    """What a program is compiled for, of each array."""
    return tuple(
        (x.shape, x.dtype, getattr(x, "weak_type", False), mesh and getattr(x, "sharding", None))
        for x in arrays
    )


@functools.lru_cache(256)
def interned[T: Hashable](value: T) -> T:
    """The first of equal values. Comparing two models' structures takes milliseconds."""
    return value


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

    def start(self, tracers: Mapping[Any, Callable[[], Any]]) -> list[Future[Any]]:
        """Sets Triton and XLA to work on the programs whose keys are new."""
        settings, is_gpu = jax_settings(), self._device.platform == "gpu"
        keys = [(key, settings, self._device) for key in tracers]
        started, new = time.perf_counter(), {}
        for key, trace in zip(keys, tracers.values(), strict=True):
            if key not in _programs:
                traced = trace()
                new[key] = traced, precompile(traced.jaxpr) if is_gpu else []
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
