"""Tensor parallelism as in Megatron-LM (Shoeybi et al., 2019), and expert parallelism.

A layer runs inside `shard_map`, so its kernels see one device's heads or experts. A product with
only some of a weight's inputs or experts ends in a sum over the devices.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxspec.core.quantized import is_quantized
from jaxspec.ops.attention.kv_cache import KVCache
from jaxspec.utils import meshes
from jaxspec.utils.meshes import MODEL

Axes = dict[int, int]  # from a variable's `id` to the axis that it is split on


class Splittable(nnx.Module):
    """A module whose weights can be shared out among devices. The rest are copied to each.

    Attributes:
        split_axes: For each matrix or layer that is split, on which axis of its weight.
        num_shards: Among how many devices they have been split.
    """

    split_axes: ClassVar[dict[str, int]]
    num_shards: int = 1

    @property
    def split_sizes(self) -> dict[str, int]:
        """The sizes that the number of devices must divide."""
        raise NotImplementedError


def shard[T: nnx.Module](model: T, mesh: Mesh) -> T:
    """Splits the heads, the MLPs, the experts and the vocabulary along the mesh's "model" axis.

    `models.load(mesh=...)` does the same without ever holding the whole model.
    """
    if not isinstance(model, Splittable):
        raise TypeError(f"only a built-in model can be sharded; got a {type(model).__name__}")
    if MODEL not in mesh.axis_names:
        raise ValueError(f'mesh must have an axis "{MODEL}"; got {mesh.axis_names}')
    return distribute(model, mesh, jax.device_put)


def distribute[T: nnx.Module](module: T, mesh: Mesh, put: Callable[[Any, Any], Any]) -> T:
    """A copy in which each array is `put(array, its sharding)`."""
    module, mesh = nnx.clone(module), meshes.automatic(mesh)
    axes = split(module, mesh.shape[MODEL])
    for variable in variables_of(module):
        value, sharding = cut_for(mesh, axes.get(id(variable)), variable.get_value())
        variable.set_value(jax.tree.map(lambda array, to=sharding: put(array, to), value))
    return module


def split(module: nnx.Module, num_shards: int) -> Axes:
    """Marks a module as split. Its arrays are yet to be placed."""
    for block in _blocks(module):
        for name, size in block.split_sizes.items():
            if size % num_shards:
                raise ValueError(f"{num_shards} devices cannot share the model's {name}, {size}")
        block.num_shards = num_shards
    return _axes_of(module, num_shards)[0]


def num_shards_of(module: nnx.Module) -> int:
    return max((block.num_shards for block in _blocks(module)), default=1)


def cut_for(mesh: Mesh, axis: int | None, value: Any) -> tuple[Any, NamedSharding]:
    """A value's sharding. If it is quantised, no block may lie on two devices."""
    if axis is not None and is_quantized(value):
        value = value.cut_every(value.shape[axis] // mesh.shape[MODEL], axis)
    return value, NamedSharding(mesh, _spec(axis))


def on_shards[R, C](
    function: Callable[..., tuple[R, C]], module: nnx.Module, cache: C, *arguments: Any
) -> tuple[R, C]:
    """`function(module, cache, *arguments)`, with each device's part of a module that is split."""
    variables, structure = jax.tree.flatten(module, is_leaf=_is_variable)
    num_shards = meshes.split_axes(jax.tree.leaves(variables)[0]).get(MODEL)
    axes, is_known = _axes_of(module, num_shards) if num_shards else ({}, False)
    if not (axes and is_known):
        return function(module, cache, *arguments)

    def run(variables: list[nnx.Variable], *rest: Any) -> tuple[R, C]:
        return function(jax.tree.unflatten(structure, variables), *rest)

    def spec_of(node: Any) -> Any:
        if not isinstance(node, KVCache):
            return P()
        whole = jax.tree.map(lambda _: P(), node)
        return whole.with_pools(dict.fromkeys(node.pools, _spec(2)), whole.table)

    cached = jax.tree.map(spec_of, cache, is_leaf=lambda node: isinstance(node, KVCache))
    specs = [_spec(axes.get(id(each))) for each in variables], cached, *[P()] * len(arguments)
    return meshes.over_model(run, specs, (P(), cached), variables, cache, *arguments)


def variables_of(module: nnx.Module) -> list[nnx.Variable]:
    return jax.tree.leaves(module, is_leaf=_is_variable)


def _axes_of(module: nnx.Module, num_shards: int) -> tuple[Axes, bool]:
    """Also whether every split layer is one of ours. A user's adapter is left to the compiler."""
    axes, is_known = {}, True
    for block in (block for block in _blocks(module) if block.num_shards == num_shards):
        for name, axis in block.split_axes.items():
            part = getattr(block, name, None)
            own = vars(part) if isinstance(part, nnx.Module) else {}
            weight = part if _is_variable(part) else own.get("weight", own.get("embedding"))
            # A subclass or a lookalike would not sum its parts over the devices.
            is_ours = type(part) is nnx.Embed or "sums_its_parts" in vars(type(part))
            is_known &= part is None or _is_variable(part) or is_ours
            if weight is not None:
                axes[id(weight)] = axis
                if axis == 0 and own.get("bias") is not None:
                    axes[id(own["bias"])] = 0
    return axes, is_known


def _blocks(module: nnx.Module) -> list[Splittable]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, Splittable)]


def _spec(axis: int | None) -> P:
    return P() if axis is None else P(*[None] * axis, MODEL)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)
