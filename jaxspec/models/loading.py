"""Builds a model from a checkpoint."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxspec import checks
from jaxspec.models.checkpoint import (
    CheckpointError,
    Source,
    fetch,
    open_tensors,
    read_json,
    require,
)
from jaxspec.models.config import LlamaConfig
from jaxspec.models.llama import Llama


def load(source: Source, *, dtype: DTypeLike | None = None) -> Llama:
    """Loads a Llama, SmolLM2, Qwen2 or Qwen3 checkpoint.

    Args:
        source: A folder in transformers' layout, or a Hugging Face Hub id.
        dtype: float32, bfloat16 or float16. By default float32 on a CPU, where the narrow
            types are slow, and elsewhere the checkpoint's own.

    Raises:
        CheckpointError: Naming the file, architecture, option or tensor that is at fault.
    """
    config = load_config(source)
    if dtype is not None:
        checks.option("dtype", jnp.dtype(dtype).name, checks.FLOAT_NAMES)
    tensors = open_tensors(source)
    if dtype is None:
        stored = tensors.get("model.layers.0.mlp.up_proj.weight")
        dtype = stored().dtype if stored and jax.default_backend() != "cpu" else jnp.float32
    # As in transformers, a head that is stored is used even if the config ties it.
    if "lm_head.weight" in tensors:
        config = dataclasses.replace(config, tied_embeddings=False)
    model = nnx.eval_shape(lambda: Llama(config, dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0)))
    _fill(model, tensors)
    return model


def load_config(source: Source) -> LlamaConfig:
    """Reads and checks a checkpoint's configuration without fetching its weights."""
    folder = fetch(source, "config.json", "generation_config.json")
    config = read_json(require(folder / "config.json"))
    return LlamaConfig.from_json(config, read_json(folder / "generation_config.json"))


def _fill(model: Llama, tensors: dict[str, Callable[[], np.ndarray]]) -> None:
    """Gives every parameter its tensor, and insists that every tensor has a use."""
    unfilled = {
        ".".join(map(str, [*path[:-1], "bias" if path[-1] == "bias" else "weight"])): (path, node)
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Param)
    }
    for name, read in tensors.items():
        if (place := unfilled.pop(name.removeprefix("model."), None)) is None:
            if name.endswith("rotary_emb.inv_freq"):  # older checkpoints store this constant
                continue
            raise CheckpointError(f"tensor {name} has no place in the model that the config gives")
        path, parameter = place
        # Flax keeps matrices as [in, out], which is also much the faster on a CPU.
        transposed = path[-1] == "kernel"
        expected = parameter.shape[::-1] if transposed else parameter.shape
        if (tensor := read()).shape != expected:
            raise CheckpointError(f"tensor {name} must have shape {expected}; got {tensor.shape}")
        value = jnp.asarray(tensor)
        parameter.set_value((value.T if transposed else value).astype(parameter.dtype))
    if unfilled:
        raise CheckpointError(f"the checkpoint lacks tensor {min(unfilled)}")
