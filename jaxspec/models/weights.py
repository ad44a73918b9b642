"""Moves named tensors into and out of a module."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.models.checkpoint import CheckpointError, Tensors


class Buffer(nnx.Variable):
    """Saved with the weights, and not trained."""


def filled[T: nnx.Module](
    build: Callable[[nnx.Rngs], T], tensors: Tensors, rename: Callable[[str], str]
) -> T:
    """Gives every variable its tensor, and insists that every tensor has a use."""
    module = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
    unfilled = _named_variables(module)
    for name, read in tensors.items():
        if name.endswith("rotary_emb.inv_freq"):  # older checkpoints store this constant
            continue
        if (variable := unfilled.pop(rename(name), None)) is None:
            raise CheckpointError(f"tensor {name} has no place in the model that the config gives")
        tensor, expected = read(), variable.shape
        is_float = jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize > 1
        if is_float != jnp.issubdtype(variable.dtype, jnp.floating):
            raise CheckpointError(f"tensor {name} has the unsupported type {tensor.dtype}")
        if tensor.shape != expected:
            raise CheckpointError(f"tensor {name} must have shape {expected}; got {tensor.shape}")
        variable.set_value(jnp.asarray(tensor).astype(variable.dtype))
    if unfilled:
        raise CheckpointError(f"the checkpoint lacks tensor {min(unfilled)}")
    return module


def tensors_of(module: nnx.Module) -> dict[str, np.ndarray]:
    """Named as PyTorch would have them."""
    tensors = {}
    for name, variable in _named_variables(module).items():
        value = np.asarray(variable[...])
        tensors[name] = value.astype(np.int64 if value.dtype == np.int32 else value.dtype, "C")
    return tensors


def _named_variables(module: nnx.Module) -> dict[str, Any]:
    nodes, named = dict(nnx.iter_graph(module)), {}
    for path, node in nodes.items():
        if isinstance(node, nnx.Variable):
            *owner, name = path
            is_weight = isinstance(nodes[path[:-1]], nnx.RMSNorm | nnx.Embed)
            label = "weight" if is_weight else name
            named[".".join(map(str, [*owner, label]))] = node
    return named
