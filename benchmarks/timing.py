"""One clock for JAX and for the PyTorch peers: the GPU's own record of each kernel."""

import collections
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import torch
from torch.profiler import ProfilerActivity, profile

CALLS = 20


def kernel_times(call: Callable[[int], Any]) -> dict[str, float]:
    """Mean microseconds in each kernel or fill, over `call(0)` to `call(CALLS - 1)`."""

    def run(count: int) -> None:
        for number in range(count):
            jax.block_until_ready(call(number))
        torch.cuda.synchronize()

    run(3)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run(CALLS)
    times: dict[str, float] = collections.defaultdict(float)
    for event in trace.key_averages():
        if event.device_time_total and "Memcpy" not in event.key:
            times[event.key] += event.device_time_total / CALLS
    if not times:
        raise RuntimeError("the profiler saw no GPU work")
    return dict(times)


def wall_microseconds(call: Callable[[int], Any]) -> float:
    """With the gaps between kernels, and any copies."""
    jax.block_until_ready(call(0))
    started = time.perf_counter()
    jax.block_until_ready([call(number) for number in range(CALLS)])
    return (time.perf_counter() - started) / CALLS * 1e6


def microseconds(call: Callable[[int], Any]) -> float:
    return sum(kernel_times(call).values())


def ceilings() -> tuple[float, float]:
    """Bytes read and written by a large copy, and bfloat16 matrix operations, per microsecond."""
    values = torch.randn(2**14, 2**15, dtype=torch.bfloat16, device="cuda")
    out, square = torch.empty_like(values), values[: 2**13, : 2**13].contiguous()
    copy = microseconds(lambda _: torch.neg(values, out=out))
    return 2 * values.nbytes / copy, 2 * len(square) ** 3 / microseconds(lambda _: square @ square)


def geometric_mean(values: Iterable[float]) -> float:
    logs = [math.log(value) for value in values]
    return math.exp(sum(logs) / len(logs))
