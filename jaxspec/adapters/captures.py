"""Finds the weights that a function reaches without being given them, and swaps them for others.

They may be in its closure, its globals or its defaults, or in the objects and functions there.
"""

import copy
import functools
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax

# Pairs of a part's name and the places in that part; None if the part is itself the weights.
Places = tuple[tuple[Hashable, "Places | None"], ...]
Parts = dict[Hashable, Any]

# Their objects hold none of a user's weights, and lead to most of the interpreter's heap.
_LIBRARIES = {"jax", "jaxlib", "numpy", *sys.stdlib_module_names}
JITTED = type(jax.jit(abs))


def find(function: Callable[..., Any], used: list[Any]) -> Places:
    """Where it reaches NNX modules and variables, and those JAX arrays that are in `used`."""
    arrays = {id(x) for x in used if isinstance(x, jax.Array)}
    nnx = sys.modules.get("flax.nnx")  # a user who has a module has imported it
    modules = () if nnx is None else (nnx.Module, nnx.Variable)
    seen: dict[int, tuple[Any, Places]] = {}  # keeps each node alive, so that no id is reused

    def search(node: Any) -> Places | None:
        if id(node) in arrays or (isinstance(node, modules) and not _is_leaf(node)):
            return None
        if id(node) not in seen:
            seen[id(node)] = node, ()  # ends a cycle
            found = [(name, search(part)) for name, part in _open(node)[0].items()]
            seen[id(node)] = node, tuple(pair for pair in found if pair[1] != ())
        return seen[id(node)][1]

    return search(function) or ()


def read(node: Any, places: Places | None) -> Any:
    """What is in those places now, in nested lists."""
    if places is None:
        return node
    parts = _open(node)[0] if places else {}
    return [read(parts[name], inner) for name, inner in places]


def replace(node: Any, places: Places | None, weights: Any) -> Any:
    """A copy with other weights, in the form that `read` gives. The original is not touched."""
    if places is None:
        return weights
    parts, close = _open(node)
    pairs = zip(places, weights, strict=True)
    return close({name: replace(parts[name], inner, new) for (name, inner), new in pairs})


def _open(node: Any) -> tuple[Parts, Callable[[Parts], Any]]:
    """An object's parts, and a function that copies it with some of them changed."""

    def in_order(parts: Any, build: Callable[..., Any]) -> Any:
        own = dict(enumerate(parts))
        return own, lambda new: build(*(own | new).values())

    def with_attributes(new: Parts) -> Any:
        vars(other := copy.copy(node)).update(new)
        return other

    if type(node) is dict:  # JAX would sort its keys
        return node, node.__or__
    if not _is_leaf(node):
        parts, structure = jax.tree.flatten(node, is_leaf=lambda part: part is not node)
        return in_order(parts, lambda *parts: jax.tree.unflatten(structure, parts))
    if isinstance(node, types.MethodType):
        return in_order((node.__func__, node.__self__), types.MethodType)
    if isinstance(node, functools.partial):
        parts = [node.func, node.args, node.keywords]
        return in_order(parts, lambda f, args, options: functools.partial(f, *args, **options))
    if isinstance(node, JITTED):  # its own cache would be stale, and the caller compiles anyway
        return in_order([node.__wrapped__], lambda function: function)  # type: ignore[attr-defined]
    if isinstance(node, types.FunctionType):
        return _open_function(node)
    is_users = type(node).__module__.partition(".")[0] not in _LIBRARIES
    has_state = (is_users and not isinstance(node, type)) or type(node) is types.SimpleNamespace
    return getattr(node, "__dict__", {}) if has_state else {}, with_attributes


def _open_function(function: types.FunctionType) -> tuple[Parts, Callable[[Parts], Any]]:
    """Its cells go by number, and its globals by name."""
    code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
    defaults = function.__defaults__, function.__kwdefaults__
    # An empty cell equals only another.
    parts: Parts = {i: x.cell_contents for i, x in enumerate(cells) if x != types.CellType()}
    if scope.get("__name__", "").partition(".")[0] not in _LIBRARIES:
        parts |= {name: scope[name] for name in sorted(_names(code)) if name in scope}

    def close(new: Parts) -> types.FunctionType:
        closure = tuple(types.CellType(new[i]) if i in new else x for i, x in enumerate(cells))
        changed: Any = {name: value for name, value in new.items() if name in scope}
        other = types.FunctionType(code, scope | changed if changed else scope, closure=closure)
        other.__defaults__, other.__kwdefaults__ = new.get("<defaults>", defaults)
        return other

    return parts | {"<defaults>": defaults}, close


def _names(code: types.CodeType) -> set[str]:
    nested = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*nested)


def _is_leaf(node: Any) -> bool:
    return not jax.tree_util.is_tree_node(type(node))
