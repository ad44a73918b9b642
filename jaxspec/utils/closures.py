"""Closure conversion, so that `jit` knows a function by what it computes and not by its identity.

A fresh closure then compiles nothing new, and an old one cannot keep values that have changed.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, Var, jaxpr_as_fun


@dataclasses.dataclass(frozen=True)
class _Code:
    """Two are equal if they lower to the same program."""

    text: str
    results: Any
    # The text numbers a Python callback, and does not say which it is.
    owner: Any
    jaxpr: Any = dataclasses.field(compare=False)
    key_impls: tuple[Any, ...] = ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Converted:
    """A function for arguments of fixed shapes. Its leaves are the values that it closed over."""

    values: list[Any]
    code: _Code = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: Any) -> Any:
        values = [
            value if impl is None else jax.random.wrap_key_data(value, impl=impl)
            for value, impl in zip(self.values, self.code.key_impls, strict=True)
        ]
        results = jaxpr_as_fun(self.code.jaxpr)(*values, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.code.results, results)


def convert(function: Callable[..., Any], *shapes: Any) -> tuple[Converted, Any]:
    """Traces the function as it is now. Also gives the shapes of its result."""
    # The lambda keeps JAX from reusing an earlier trace.
    closed, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*shapes)
    jaxpr: Any = closed.jaxpr
    captured: dict[Any, Any] = dict(zip(jaxpr.constvars, closed.consts, strict=True))

    def hoisted(atom: Any) -> Any:
        if not isinstance(atom, Literal):
            return atom
        captured[variable := Var(atom.aval)] = np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
        return variable

    equations = [each.replace(invars=list(map(hoisted, each.invars))) for each in jaxpr.eqns]
    outputs = list(map(hoisted, jaxpr.outvars))
    inputs = [*captured, *jaxpr.invars]
    info = jaxpr.debug_info._replace(arg_names=("",) * len(inputs), func_src_info="closure")
    opened = ClosedJaxpr(type(jaxpr)([], inputs, outputs, equations, jaxpr.effects, info), [])

    impls = tuple(jax.random.key_impl(x) if _is_key(x) else None for x in captured.values())
    values = [jax.random.key_data(x) if _is_key(x) else x for x in captured.values()]
    values = [x if isinstance(x, jax.Array) else np.array(x) for x in values]
    text = _lowered(opened)
    owner = id(opened) if "callback" in text else None
    return Converted(values, _Code(text, jax.tree.structure(result), owner, opened, impls)), result


def _lowered(jaxpr: Any) -> str:
    """The program's text, in which every input has its place because it is also an output.

    `keep_unused=True` would do that too, but then JAX's caches never release the program.
    """
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in jaxpr.in_avals]
    return jax.jit(lambda *x: (jaxpr_as_fun(jaxpr)(*x), x)).lower(*types).as_text()


def _is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
