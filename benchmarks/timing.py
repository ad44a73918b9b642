"""One clock for JAX and for the PyTorch peers: the GPU's own record of each kernel."""

import collections
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.case import Call
from benchmarks.synthetic import normal

CALLS, _SECONDS = 20, 1


def kernel_times(call: Call) -> dict[str, float]:
    """Mean microseconds in each kernel or fill, over `CALLS` calls, or fewer if they are slow."""

    def run(count: int) -> None:
        for number in range(count):
            jax.block_until_ready(call(number))

    run(1)
    started = time.perf_counter()
    run(2)
    count = min(max(int(2 * _SECONDS / (time.perf_counter() - started)), 2), CALLS)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run(count)
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
    lines = [line for plane in planes if "GPU" in plane.name for line in plane.lines]
    times: dict[str, float] = collections.defaultdict(float)
    for event in (event for line in lines if "Stream" in line.name for event in line.events):
        if "Memcpy" not in event.name:
            times[event.name] += event.duration_ns / 1e3 / count
    if not times:
        raise RuntimeError("the profiler saw no GPU work")
    return dict(times)


def wall_microseconds(call: Call) -> float:
    """With the gaps between kernels, and any copies."""
    jax.block_until_ready(call(0))
    started = time.perf_counter()
    jax.block_until_ready([call(number) for number in range(CALLS)])
    return (time.perf_counter() - started) / CALLS * 1e6


def ceilings() -> tuple[float, float]:
    """Bytes read and written by a large copy, and bfloat16 matrix operations, per microsecond."""
    values, square = normal(0, (2**28,)), normal(0, (2**13, 2**13), jnp.bfloat16)
    copy = sum(kernel_times(lambda _: -values).values())
    product = sum(kernel_times(lambda _: square @ square).values())
    return 2 * values.nbytes / copy, 2 * len(square) ** 3 / product
