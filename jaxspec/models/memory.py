"""What a model takes on each device, worked out from its config alone."""

from typing import Any

import jax
import numpy as np
import psutil
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxspec.core.quantized import E2M1, MXFP4_BLOCK, Quantized, is_int4
from jaxspec.fp8 import formats
from jaxspec.models import sharding
from jaxspec.models.checkpoints.checkpoint import CheckpointError
from jaxspec.models.checkpoints.storage import Quantization
from jaxspec.models.weights import is_usually_quantized, may_stay_quantized, named_variables
from jaxspec.ops.attention.kv_cache import KVCache
from jaxspec.utils import devices, meshes
from jaxspec.utils.devices import bytes_of


def as_stored[T: nnx.Module](
    shapes: T, quantization: Quantization, fp8: bool | DTypeLike = True
) -> T:
    """Gives a module of shapes the quantised weights that its config announces, in place."""
    for name, variable in named_variables(shapes).items():
        if len(variable.shape) > 1 and (stored := _announced(quantization, name, variable.shape)):
            fmt = formats.chosen(fp8) if stored[0] == formats.FN else stored[0]
            variable.set_value(Quantized.of_shape(variable.shape, fmt, stored[1], variable.dtype))
    return shapes


def _announced(
    quantization: Quantization, name: str, shape: tuple[int, ...]
) -> tuple[np.dtype, tuple[int, int]] | None:
    """A matrix's format and block."""
    if quantization.schemes and may_stay_quantized(name):
        scheme = quantization.schemes.announced(name)
        return None if scheme is None else (scheme.format, scheme.block_of(name, shape[-1]))
    if not (quantization.is_fp8 and is_usually_quantized(name)):
        return None
    is_fp4 = len(shape) == 3 and quantization.has_fp4_experts
    return (E2M1, MXFP4_BLOCK) if is_fp4 else (formats.FN, quantization.block)


def weight_bytes(shapes: nnx.Module, num_shards: int) -> int:
    """On each of that many devices along "model"."""
    axes = sharding.split(shapes, num_shards)

    def on_each(variable: Any) -> int:
        value, axis = variable.get_value(), axes.get(id(variable))
        if axis is None:
            return bytes_of(value)
        if is_int4(value):  # which cannot be split just anywhere
            value = jax.eval_shape(lambda x: x.cut_every(x.shape[axis] // num_shards, axis), value)
        return bytes_of(value) // num_shards

    return sum(map(on_each, sharding.variables_of(shapes)))


def cache_bytes(shapes: Any, context: int, num_shards: int) -> int:
    """For one sequence. Keys and values go with their heads; every device has all the latents."""
    cache = jax.eval_shape(lambda module: module.init_cache(context), shapes)
    parts = jax.tree.leaves(cache, is_leaf=lambda node: isinstance(node, KVCache))
    return sum(bytes_of(part) // (num_shards if isinstance(part, KVCache) else 1) for part in parts)


def room(mesh: Mesh | None = None) -> int:
    """The most that each device could still hold. A host's CPU devices share its memory."""
    local = [devices.default_device()] if mesh is None else mesh.local_devices
    if free := [count for count in map(devices.free_bytes, local) if count is not None]:
        return min(free)
    return (psutil.virtual_memory().total + psutil.swap_memory().total) // len(local)


def check_fits(source: str, shapes: nnx.Module, mesh: Mesh | None) -> None:
    num_shards = 1 if mesh is None else mesh.shape[meshes.MODEL]
    needed, available = weight_bytes(shapes, num_shards), meshes.least(room(mesh), mesh)
    if needed > available:
        where = "its one device" if num_shards == 1 else f"each of {num_shards} devices"
        raise CheckpointError(
            f"'{source}' cannot fit: its weights need {gigabytes(needed)} on {where}, and there is "
            f"room for {gigabytes(available)}. Split it among more devices; "
            "`python -m jaxspec doctor --model` has the sizes."
        )


def gigabytes(count: int) -> str:
    return f"{count / 1e9:,.2f} GB"
