"""Chooses between an operation's XLA path and its kernels."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Literal, NoReturn, get_args

import jax
from jax import lax

from jaxspec.core.quantized import is_quantized
from jaxspec.pallas import probe
from jaxspec.pallas.lowering import Backend, ShardedOperandError
from jaxspec.utils import checks, meshes

Implementation = Literal["triton", "interpret", "xla"]

_REMEDY = "Install jaxspec-llm's `cuda` or `rocm` extra on a machine with a GPU"

# Unlike a context variable, it is part of the key of `jit`'s cache.
_preferred = jax.make_user_context(None)


def prefer(implementation: Implementation | None) -> AbstractContextManager[Any]:
    """Inside this context, an operation that is given no implementation runs this one."""
    return _preferred(resolve(implementation))


def resolve(implementation: Implementation | None) -> Implementation | None:
    """Call it outside any `custom_vmap` rule, which may run after `prefer` has ended."""
    checks.option("implementation", implementation, (*get_args(Implementation), None))
    return implementation or _preferred.value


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
        return f"JAX's default backend is {jax.default_backend()}, not a GPU. {_REMEDY}"
    # A new thread is outside whatever `jit`, `vmap` or mesh the caller is in.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(probe.check_launch).exception()
    if error is None:
        return None
    remedy = f". {_REMEDY}" if isinstance(error, ImportError) else ""
    return f"a trial launch raised {type(error).__name__}: {error}{remedy}"


def run[T](
    implementation: Implementation | None,
    xla: Callable[[], T],
    kernels: Callable[[Backend], T],
) -> T:
    """Computes one operation in the way asked for."""
    implementation = resolve(implementation)
    if implementation is None and default_implementation() == "triton":
        # A machine with a GPU can still be asked to compute on its CPU.
        triton = functools.partial(kernels, "triton")
        try:
            return lax.platform_dependent(cuda=triton, rocm=triton, default=xla)
        except ShardedOperandError as error:
            _warn_of_fallback(str(error))
    if implementation is None or implementation == "xla":
        return xla()
    if implementation == "triton" and (problem := triton_problem()):
        raise RuntimeError(
            f'implementation="triton" cannot run: {problem}. '
            'implementation="xla" and "interpret" run anywhere.'
        )
    return kernels(implementation)


def suits_fusion(*operands: Any) -> bool:
    """Whether a model's layer should use its kernels: for one 16-bit type, whole on a device."""
    dtypes = {x.dtype for x in jax.tree.leaves(operands, is_leaf=is_quantized)}
    is_narrow = len(dtypes) == 1 and dtypes.pop().itemsize == 2
    return is_narrow and not any(map(meshes.split_axes, jax.tree.leaves(operands)))


def run_differentiably[T](
    implementation: Implementation | None,
    xla: Callable[..., T],
    kernels: Callable[..., T],
    *arguments: Any,
) -> T:
    """Like `run`, for functions of `arguments`. Under `grad` the XLA path runs instead."""

    def operation(*arguments: Any) -> T:
        return run(
            implementation,
            lambda: xla(*arguments),
            lambda backend: kernels(*arguments, backend=backend),
        )

    return with_gradient_of(xla, operation)(*arguments)


def with_gradient_of[T](plain: Callable[..., T], function: Callable[..., T]) -> Callable[..., T]:
    """`function`, except that under `grad` its plain equal runs instead."""
    differentiable = jax.custom_jvp(lambda *arguments: function(*arguments))
    differentiable.defjvp(functools.partial(jax.jvp, plain))
    return differentiable


def without_gradient(
    action: str, static_argnums: tuple[int, ...]
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Jits a function that rounds, and makes differentiating it an error and not a silent zero."""

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(f"{action} has no gradient; pass its inputs through jax.lax.stop_gradient")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        guarded = jax.custom_jvp(function, nondiff_argnums=static_argnums)
        guarded.defjvp(refuse)
        return jax.jit(guarded, static_argnums=static_argnums)

    return decorate


@functools.cache
def _warn_of_fallback(problem: str) -> None:
    warnings.warn(
        f"jaxspec is using XLA, which samples the same distribution more slowly, because "
        f"{problem}.",
        RuntimeWarning,
        stacklevel=2,
    )
