"""Chooses between an operation's definition and its kernels."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, get_args

import jax
from jax import lax

from jaxspec import checks
from jaxspec.pallas import probe
from jaxspec.pallas.lowering import Backend

Implementation = Literal["triton", "interpret", "xla"]

_REMEDY = "Install jaxspec-llm's `cuda` or `rocm` extra on a machine with a GPU"


def default_implementation() -> Implementation:
    """What `implementation=None` runs on the default device: Triton if it works, else XLA."""
    if jax.default_backend() != "gpu":
        return "xla"
    if problem := triton_problem():
        _warn_of_fallback(problem)
        return "xla"
    return "triton"


@functools.cache
def triton_problem() -> str | None:
    """Why Triton kernels cannot run here, or None if a trial launch gave the right answer."""
    if jax.default_backend() != "gpu":
        return f"JAX's default backend is {jax.default_backend()}, not a GPU"
    # A new thread is outside whatever `jit`, `vmap` or mesh the caller is in.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(probe.check_launch).exception()
    return None if error is None else f"a trial launch raised {type(error).__name__}: {error}"


def run[T](
    implementation: Implementation | None,
    definition: Callable[[], T],
    kernels: Callable[[Backend], T],
) -> T:
    """Computes one operation in the way asked for."""
    checks.option("implementation", implementation, (*get_args(Implementation), None))
    if implementation is None and default_implementation() == "triton":
        # A machine with a GPU can still be asked to compute on its CPU.
        triton = functools.partial(kernels, "triton")
        return lax.platform_dependent(cuda=triton, rocm=triton, default=definition)
    if implementation is None or implementation == "xla":
        return definition()
    if implementation == "triton" and (problem := triton_problem()):
        raise RuntimeError(
            f'implementation="triton" cannot run: {problem}. {_REMEDY}, '
            'or pass implementation="xla" or "interpret".'
        )
    return kernels(implementation)


@functools.cache
def _warn_of_fallback(problem: str) -> None:
    warnings.warn(
        f"jaxspec is using XLA, which samples the same distribution more slowly, because "
        f"{problem}. {_REMEDY}.",
        RuntimeWarning,
        stacklevel=2,
    )
