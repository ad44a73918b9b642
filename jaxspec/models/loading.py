"""Builds a model from a checkpoint."""

import dataclasses
import functools
import re
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxspec.dispatch import Implementation
from jaxspec.fp8 import formats
from jaxspec.models import memory
from jaxspec.models.checkpoints.checkpoint import Checkpoint, Source, Tensors
from jaxspec.models.checkpoints.config_keys import model_type_of
from jaxspec.models.checkpoints.storage import Quantization, check_quantization
from jaxspec.models.checkpoints.tokenizer import end_token
from jaxspec.models.deepseek.v4.config import DeepseekV4Config
from jaxspec.models.deepseek.v4.model import DeepseekV4
from jaxspec.models.deepseek.v32.config import DeepseekV32Config
from jaxspec.models.deepseek.v32.model import DeepseekV32
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.llama.config import LlamaConfig
from jaxspec.models.llama.model import Llama
from jaxspec.models.quantization import Narrowing, WeightFormat
from jaxspec.models.qwen.config import Qwen35Config
from jaxspec.models.qwen.model import Qwen35
from jaxspec.models.weights import filled, shapes_of, split_off_mtp
from jaxspec.utils import checks, meshes


class Family(NamedTuple):
    config: Any  # a `ModelConfig` with `architectures` and `from_json`, and perhaps a field `fp8`
    model: Any  # a `LanguageModel`, built from (config, *, dtype, implementation, rngs)


FAMILIES = (
    Family(LlamaConfig, Llama),
    Family(Qwen35Config, Qwen35),
    Family(DeepseekV32Config, DeepseekV32),
    Family(DeepseekV4Config, DeepseekV4),
)


def load(
    source: Source | Checkpoint,
    *,
    dtype: DTypeLike | None = None,
    quantize: WeightFormat | None = None,
    activations: bool = False,
    kv_dtype: Literal["fp8"] | None = None,
    fp8: bool | DTypeLike = True,
    mesh: Mesh | None = None,
    revision: str | None = None,
    implementation: Implementation | None = None,
) -> LanguageModel:
    """Loads a checkpoint of any family in docs/models.md. Quantised weights stay so.

    Args:
        source: A folder in transformers' layout, or a Hugging Face Hub id.
        dtype: float32, bfloat16 or float16. By default float32 on a CPU, where the narrow
            types are slow, and elsewhere the checkpoint's own.
        quantize: "fp8" or "int4": does what `models.quantize` does, to each tensor as it is read.
        activations: As for `models.quantize`. It also serves a checkpoint's own FP8 weights.
        kv_dtype: "fp8" keeps the keys and values of dense attention in FP8.
        fp8: The format of FP8 weights and caches: the device's, or the one named. False leaves
            a model with an indexer its caches and its indexer unquantised.
        mesh: Splits the model along the axis "model", and copies it along "batch". Each device
            reads its own part. With several hosts, every process must make the same call.
        revision: A branch, tag or commit on the Hub.
        implementation: Chooses the model's kernels.

    Raises:
        CheckpointError: Naming the file, architecture, option or tensor that is at fault; or,
            before any weight is downloaded, if they cannot fit.
    """
    if dtype is not None:
        checks.option("dtype", jnp.dtype(dtype).name, checks.FLOAT_NAMES)
    formats.check_choice(fp8)
    checks.option("implementation", implementation, (None, *get_args(Implementation)))
    checks.option("kv_dtype", kv_dtype, (None, "fp8"))
    narrowing = Narrowing(quantize, activations, fp8=fp8)
    checkpoint = Checkpoint.of(source, revision)
    mesh = None if mesh is None else meshes.automatic(mesh)
    config = load_config(checkpoint)
    if kv_dtype is not None:
        if not isinstance(config, LlamaConfig):
            raise ValueError("kv_dtype is for dense attention; this model's caches follow fp8=")
        config = dataclasses.replace(config, kv_dtype=formats.chosen(fp8).name)
    if dtype is None and jax.default_backend() == "cpu":
        dtype = jnp.float32
    described = functools.cache(
        functools.partial(describe, checkpoint, fp8=fp8, implementation=implementation)
    )
    expected = stated_dtype(checkpoint) if dtype is None else jnp.dtype(dtype)
    num_shards = 1 if mesh is None else mesh.shape[meshes.MODEL]
    shapes = narrowing.describe(described(config, expected), num_shards)
    memory.check_fits(checkpoint.source, shapes, mesh)

    tensors, _ = split_off_mtp(checkpoint.tensors(), checkpoint.config)
    # As in transformers, an output layer that is stored is used even if the config ties it.
    if tensors.keys() & {"lm_head.weight", "lm_head.weight_packed", "head.weight"}:
        config = dataclasses.replace(config, tied_embeddings=False)
    model = described(config, _stored_dtype(tensors, expected) if dtype is None else expected)
    rename = functools.partial(model.name_of, config)
    then = narrowing.of(model, num_shards)
    return filled(model, tensors, rename, saved=checkpoint.config, fp8=fp8, mesh=mesh, then=then)


def load_config(source: Source | Checkpoint, *, revision: str | None = None) -> Any:
    """Reads and checks a checkpoint's configuration without fetching its weights."""
    checkpoint = Checkpoint.of(source, revision)
    family = _family_of(checkpoint)
    check_quantization(checkpoint)
    config = family.config.from_json(checkpoint.config, checkpoint.generation_config)
    return config.stopping_at(end_token(checkpoint))


def describe(
    checkpoint: Checkpoint,
    config: Any,
    dtype: DTypeLike,
    *,
    fp8: bool | DTypeLike = True,
    implementation: Implementation | None = None,
) -> LanguageModel:
    """The model that `load` would give, with shapes in place of arrays."""
    config = dataclasses.replace(config, fp8=fp8) if hasattr(config, "fp8") else config
    model = functools.partial(_family_of(checkpoint).model, config, dtype=dtype)
    shapes = shapes_of(lambda rngs: model(implementation=implementation, rngs=rngs))
    return memory.as_stored(shapes, Quantization.from_json(checkpoint.config), fp8)


def stated_dtype(checkpoint: Checkpoint) -> np.dtype:
    named = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return jnp.dtype(named if named in checks.FLOAT_NAMES else jnp.bfloat16)


def _family_of(checkpoint: Checkpoint) -> Family:
    families = {name: family for family in FAMILIES for name in family.config.architectures}
    supported = {name: family.config.architectures[name] for name, family in families.items()}
    return families[model_type_of(checkpoint.config, supported)]


def _stored_dtype(tensors: Tensors, otherwise: np.dtype) -> np.dtype:
    is_embedding = re.compile(r"\bembed(_tokens)?\.").search
    stored = next((get().dtype for name, get in tensors.items() if is_embedding(name)), otherwise)
    return stored if stored.name in checks.FLOAT_NAMES else otherwise
