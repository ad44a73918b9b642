"""Moves named tensors into and out of a module."""

import dataclasses
import functools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, Sharding
from jax.typing import DTypeLike

from jaxspec.core.quantized import Matrix, Quantized, dequantized, is_e4m3, is_quantized
from jaxspec.fp8 import formats
from jaxspec.models import sharding
from jaxspec.models.checkpoints import storage
from jaxspec.models.checkpoints.checkpoint import CheckpointError, Tensors
from jaxspec.models.checkpoints.config_keys import COUNT, SIZE, Json, read
from jaxspec.utils import meshes
from jaxspec.utils.prefetch import prefetched

_ALIGNMENT = 64  # in bytes, of XLA's CPU buffers
_AHEAD = 2  # tensors that are read while one is placed
_THREADS, _PER_THREAD = 4, 2**22  # the most threads that cast a tensor, and the fewest values each

# From a byte of e4m3fn to that of half its value in e4m3fnuz, where 0x80 is NaN and not -0.
_HALVED = np.arange(256, dtype=np.uint8)
_HALVED[[0x80, 0x7F, 0xFF]] = 0, 0x80, 0x80


class Buffer(nnx.Variable):
    """Saved with the weights, and not trained."""


def may_stay_quantized(name: str) -> bool:
    """Latent attention multiplies by `kv_b_proj` from both sides, so that one is widened."""
    return "_proj" in name and "kv_b_proj" not in name


def is_usually_quantized(name: str) -> bool:
    """Published FP8 checkpoints leave a few small or sensitive matrices wide."""
    is_exception = re.search(r"weights_proj|compressor|eh_proj|in_proj_[ab]\.", name)
    return may_stay_quantized(name) and not is_exception


def filled[T: nnx.Module](
    build: Callable[[nnx.Rngs], T] | T,
    tensors: Tensors,
    rename: Callable[[str], str | None] = str,
    *,
    saved: Json,
    fp8: bool | DTypeLike = True,
    mesh: Mesh | None = None,
    then: Callable[[Any], None] = lambda variable: None,
) -> T:
    """Gives every variable its tensor, and insists first that every tensor has a use.

    Args:
        build: Makes the module; or is the module already, with shapes for arrays.
        tensors: As they are stored.
        rename: Gives a tensor's variable, or None to skip it.
        saved: The contents of `config.json`.
        fp8: The format for FP8 weights, if it is not the device's.
        mesh: Each of this process's devices reads its own part.
        then: Is given each variable as soon as it is filled.
    """
    module: Any = build if isinstance(build, nnx.Module) else shapes_of(build)
    mesh = None if mesh is None else meshes.automatic(mesh)
    axes = {} if mesh is None else sharding.split(module, mesh.shape[meshes.MODEL])
    tensors = storage.gather(tensors, storage.Quantization.from_json(saved))
    variables = named_variables(module)
    names = _matched(tensors, rename, variables)

    def is_plain(stored: Any) -> bool:
        """Such a tensor is cast ahead. The others are read as their parts are placed."""
        return mesh is None and isinstance(stored, np.ndarray)

    def fetch(ours: str) -> Any:
        stored = _checked(names[ours], tensors[names[ours]](), variables[ours])
        return _cast(stored, variables[ours].dtype) if is_plain(stored) else stored

    def placed(ours: str, stored: Any) -> Matrix:
        variable, where = variables[ours], None
        if is_plain(stored):
            return jax.device_put(stored).block_until_ready()
        if is_quantized(stored) and not may_stay_quantized(ours):
            stored = np.asarray(jax.tree.map(_whole, stored).dequantize())
        if mesh is not None:
            stored, where = sharding.cut_for(mesh, axes.get(id(variable)), stored)
        if is_quantized(stored):
            return _place_quantized(stored, variable.dtype, fp8, where)
        return _place(stored, variable.dtype, where)

    for ours, stored in zip(names, prefetched(fetch, names, _AHEAD), strict=True):
        variables[ours].set_value(placed(ours, stored))
        then(variables[ours])
    return module


def shapes_of[T: nnx.Module](build: Callable[[nnx.Rngs], T]) -> T:
    return nnx.eval_shape(lambda: build(nnx.Rngs(0)))


def dequantize[T](model: T) -> T:
    """A copy of a model or a head with its quantised weights widened, for training or editing."""
    return jax.tree.map(dequantized, model, is_leaf=is_quantized)


def tensors_of(module: nnx.Module) -> dict[str, np.ndarray]:
    """Named as PyTorch would have them."""
    tensors = {}
    for name, variable in named_variables(module).items():
        value = meshes.to_host(dequantized(variable.get_value()))
        tensors[name] = value.astype(np.int64 if value.dtype == np.int32 else value.dtype, "C")
    return tensors


def split_off_mtp(tensors: Tensors, config: Json) -> tuple[Tensors, Tensors]:
    """The model's own tensors, and those of an MTP head that its config announces."""
    prefix = rf"(model\.)?(mtp|layers\.{read(config, 'num_hidden_layers', SIZE)})\."
    has_head = read(config, "num_nextn_predict_layers", COUNT, None)
    head = {name: get for name, get in tensors.items() if has_head and re.match(prefix, name)}
    return {name: get for name, get in tensors.items() if name not in head}, head


def named_variables(module: nnx.Module) -> dict[str, Any]:
    nodes, named = dict(nnx.iter_graph(module)), {}
    for path, node in nodes.items():
        if isinstance(node, nnx.Variable):
            *owner, name = path
            is_flax = isinstance(nodes[path[:-1]], nnx.RMSNorm | nnx.LayerNorm | nnx.Embed)
            label = "weight" if is_flax and name != "bias" else name
            named[".".join(map(str, [*owner, label]))] = node
    return named


def _matched(
    tensors: Tensors, rename: Callable[[str], str | None], variables: dict[str, Any]
) -> dict[str, str]:
    """The name of each variable's tensor, in the checkpoint's order."""
    names: dict[str, str] = {}
    for name in tensors:
        # Older checkpoints store RoPE's constants.
        if name.endswith("rotary_emb.inv_freq") or (ours := rename(name)) is None:
            continue
        if ours not in variables or ours in names:
            raise CheckpointError(f"tensor {name} has no place in the model that the config gives")
        names[ours] = name
    if missing := variables.keys() - names.keys():
        raise CheckpointError(f"the checkpoint lacks tensor {min(missing)}")
    return names


def _checked(name: str, stored: Any, variable: Any) -> Any:
    is_float = jnp.issubdtype(stored.dtype, jnp.floating)
    is_code = stored.dtype.itemsize == 1 and stored.dtype != bool
    if is_code or is_float != jnp.issubdtype(variable.dtype, jnp.floating):
        raise CheckpointError(f"tensor {name} has the unsupported type {stored.dtype}")
    if stored.shape != variable.shape:
        raise CheckpointError(f"tensor {name} must have shape {variable.shape}; got {stored.shape}")
    return stored


def _place_quantized(
    stored: Quantized, dtype: np.dtype, fp8: bool | DTypeLike, where: Sharding | None
) -> Quantized:
    """For e4m3fnuz the bytes are kept and the scales doubled, which changes no value."""
    codes, scales = stored.codes, stored.scales
    if not is_e4m3(stored) or formats.chosen(fp8) == stored.format:
        codes, scales = (_place(each, each.dtype, where) for each in (codes, scales))
    else:
        stored = dataclasses.replace(stored, format=formats.FNUZ)
        codes = _place(codes, codes.dtype, where, _HALVED.__getitem__)
        scales = _place(scales, scales.dtype, where, lambda x: 2 * x)
    return dataclasses.replace(stored, codes=codes, scales=scales, dtype=dtype)


def _place(
    stored: Any, dtype: np.dtype, where: Sharding | None, change: Callable[[Any], Any] = np.asarray
) -> Array:
    """Waits for the transfer, so that the host's copies do not pile up."""
    if where is None:
        return jax.device_put(_cast(change(_whole(stored)), dtype)).block_until_ready()
    return jax.make_array_from_callback(
        stored.shape, where, lambda index: _cast(change(stored[index]), dtype)
    ).block_until_ready()


def _whole(stored: Any) -> np.ndarray:
    return stored[(slice(None),) * len(stored.shape)]


def _cast(tensor: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Casts on the host, which compiles nothing, into a buffer that a CPU device need not copy."""
    size = tensor.size * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    aligned = buffer[-buffer.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(tensor.shape)
    # Most of the time goes to page faults, which threads take in parallel.
    if (count := min(tensor.size // _PER_THREAD, _THREADS)) < 2:
        np.copyto(aligned, tensor, casting="unsafe")
        return aligned
    parts = (np.array_split(each.reshape(-1), count) for each in (aligned, tensor))
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(functools.partial(np.copyto, casting="unsafe"), *parts))
    return aligned
