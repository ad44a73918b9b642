"""Compiles a traced function's Triton kernels side by side. JAX would take them one by one."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

_started: dict[str, Future[None]] = {}


def precompile(jaxpr: Any, platform: str | None = None) -> list[Future[None]]:
    """Starts to fill jax-triton's cache. What fails here fails again where it is really lowered."""

    def lower(call: JaxprEqn) -> None:
        types: list[Any] = [x.aval for x in call.invars]
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
        alone = jax.jit(lambda *inputs: call.primitive.bind(*inputs, **call.params))
        alone.trace(*shapes).lower(lowering_platforms=None if platform is None else (platform,))

    calls, pool = (
        {call.params["fn"].src: call for call in _triton_calls(jaxpr)},
        ThreadPoolExecutor(),
    )
    for source in calls.keys() - _started.keys():
        _started[source] = pool.submit(lower, calls[source])
    pool.shutdown(wait=False)
    return [_started[source] for source in calls]


def _triton_calls(jaxpr: Any) -> Iterator[JaxprEqn]:
    waiting, seen = [jaxpr], set()
    while waiting:
        for equation in waiting.pop().eqns:
            if equation.primitive.name == "triton_kernel_call":
                yield equation
            for inner in jaxprs_in_params(equation.params):
                if id(inner) not in seen:  # a model's layers share theirs
                    seen.add(id(inner))
                    waiting.append(inner)
