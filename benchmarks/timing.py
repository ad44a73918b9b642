"""One clock for JAX and for the PyTorch peers: the GPU's own record of each kernel."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import torch
from torch.profiler import ProfilerActivity, profile

CALLS = 20


def kernel_times(call: Callable[[int], Any]) -> dict[str, float]:
    """Mean microseconds in each kernel, copy or fill, over `call(0)` to `call(CALLS - 1)`."""

    def run(count: int) -> None:
        for number in range(count):
            jax.block_until_ready(call(number))
        torch.cuda.synchronize()

    run(3)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run(CALLS)
    times: dict[str, float] = collections.defaultdict(float)
    for event in trace.key_averages():
        if event.device_time_total:
            times[event.key] += event.device_time_total / CALLS
    if not times:
        raise RuntimeError("the profiler saw no GPU work")
    return dict(times)


def geometric_mean(values: Iterable[float]) -> float:
    logs = [math.log(value) for value in values]
    return math.exp(sum(logs) / len(logs))
