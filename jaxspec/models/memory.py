"""What a model takes on each device, worked out from its config alone."""

from typing import Any

import jax
import psutil
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxspec.core.quantized import E2M1, MXFP4_BLOCK, Quantized
from jaxspec.fp8 import formats
from jaxspec.models import sharding
from jaxspec.models.checkpoints.checkpoint import CheckpointError
from jaxspec.models.checkpoints.storage import Quantization
from jaxspec.models.weights import is_usually_quantized, named_variables
from jaxspec.ops.attention.kv_cache import KVCache
from jaxspec.utils import devices, meshes
from jaxspec.utils.devices import bytes_of


def as_stored[T: nnx.Module](
    shapes: T, quantization: Quantization, fp8: bool | DTypeLike = True
) -> T:
    """Gives a module of shapes the quantised weights that its config announces, in place."""
    for name, variable in named_variables(shapes).items() if quantization.is_fp8 else ():
        shape = variable.shape
        if len(shape) < 2 or not is_usually_quantized(name):
            continue
        if len(shape) == 3 and quantization.has_fp4_experts:
            variable.set_value(Quantized.of_shape(shape, E2M1, MXFP4_BLOCK, variable.dtype))
        else:
            stored = formats.chosen(fp8), quantization.block, variable.dtype
            variable.set_value(Quantized.of_shape(shape, *stored))
    return shapes


def weight_bytes(shapes: nnx.Module, num_shards: int) -> int:
    """On each of that many devices along "model"."""
    axes = sharding.split(shapes, num_shards)
    return sum(
        bytes_of(variable) // (num_shards if id(variable) in axes else 1)
        for variable in sharding.variables_of(shapes)
    )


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
