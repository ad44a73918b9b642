"""Joins a user's function and its weights into one pytree."""

import operator
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import Partial


def bind(function: Callable[..., Any], weights: tuple[Any, ...]) -> Callable[..., Any]:
    if not callable(function):
        raise TypeError(f"expected a function or a callable module; got {function!r:.80}")
    if jax.tree_util.all_leaves([function]):
        return Partial(function, *weights)
    return Partial(operator.call, function, *weights)
