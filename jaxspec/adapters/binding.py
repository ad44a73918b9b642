"""Joins a user's function and its weights into one pytree.

`jit` keeps what a function closes over as constants, and so would go on using old weights. Here
those weights become leaves too, and a digest of the other constants tells functions apart.
"""

import hashlib
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.tree_util import Partial

from jaxspec.adapters import captures


def bind(function: Callable[..., Any], weights: tuple[Any, ...]) -> Callable[..., Any]:
    """The result is ready once it has been through `trace`."""
    if not callable(function):
        raise TypeError(f"expected a function or a callable module; got {function!r:.80}")
    if isinstance(function, captures.JITTED):  # it may have been traced with older weights
        return bind(function.__wrapped__, weights)  # type: ignore[attr-defined]
    if isinstance(function, types.MethodType) and _holds_only_arrays(function.__self__):
        weights, function = (function.__self__, *weights), function.__func__
    elif not jax.tree_util.all_leaves([function]):
        function, weights = operator.call, (function, *weights)
    return Partial(operator.call, _Function(_Code(function)), *weights)


def trace(trial: Callable[..., Any], *bound: Any) -> None:
    """Runs `trial(*bound)` on shapes, to find what the new functions in `bound` close over."""

    def constants() -> list[Any]:
        # The lambda keeps JAX from reusing an earlier trace.
        return list(_constants(jax.make_jaxpr(lambda *x: trial(*x))(*bound)))

    parts = jax.tree.leaves(bound, is_leaf=lambda node: isinstance(node, _Function))
    new = [x for x in parts if isinstance(x, _Function) and x.code.digest is None]
    found = constants()
    for each in new:
        each.code = each.code._replace(places=captures.find(each.code.function, found))
    digest = _digest(constants() if any(each.code.places for each in new) else found)
    for each in new:
        each.code = each.code._replace(digest=digest)


class _Code(NamedTuple):
    function: Callable[..., Any]
    places: captures.Places = ()
    digest: Any = None


@jax.tree_util.register_pytree_node_class
class _Function:
    """Its leaves are the weights that it closes over, as they are when it is flattened."""

    def __init__(self, code: _Code, weights: list[Any] | None = None) -> None:
        self.code, self.weights = code, weights

    def __call__(self, *arguments: Any) -> Any:
        function, places, _ = self.code
        if self.weights:
            function = captures.replace(function, places, self.weights)
        return function(*arguments)

    def tree_flatten(self) -> tuple[list[Any], _Code]:
        return self.weights or captures.read(self.code.function, self.code.places), self.code

    @classmethod
    def tree_unflatten(cls, code: _Code, weights: Any) -> Self:
        return cls(code, list(weights))


def _holds_only_arrays(owner: Any) -> bool:
    return all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(owner))


def _constants(program: Any) -> Iterator[Any]:
    """Every array and number in a jaxpr, at any depth."""
    jaxpr = getattr(program, "jaxpr", program)
    yield from getattr(program, "consts", ())
    atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
    yield from (atom.val for atom in atoms if isinstance(atom, Literal))
    for equation in jaxpr.eqns:
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if isinstance(inner, Jaxpr | ClosedJaxpr):
                    yield from _constants(inner)


def _digest(constants: list[Any]) -> Any:
    if any(isinstance(value, jax.core.Tracer) for value in constants):
        return object()  # made inside the caller's own trace, and equal to no other
    total = hashlib.sha256()
    for value in constants:
        if jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        total.update(np.asarray(value).tobytes())
    return total.digest()
