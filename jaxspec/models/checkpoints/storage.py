"""How checkpoints store a weight: perhaps as codes beside their scales, or an expert at a time."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxspec.core.quantized import E2M1, INT4, MXFP4_BLOCK, Quantized, is_quantized, scales_shape
from jaxspec.models.checkpoints.checkpoint import (
    QUANTIZER_FILES,
    Checkpoint,
    CheckpointError,
    Tensors,
)
from jaxspec.models.checkpoints.compressed_tensors import Schemes
from jaxspec.models.checkpoints.config_keys import (
    SIZE,
    Json,
    check_options,
    list_of,
    one_of,
    read,
    section,
)

_FIXED = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    # ModelOpt's, which may stand beside quant_method="fp8".
    "quant_algo": None,
    "moe_quant_algo": None,
    "kv_cache_quant_algo": None,
}
_DEFAULT_BLOCK = 128, 128
_FOREIGN_KEYS = "quantization", "compression_config"  # MLX's, and older compressed-tensors'
_SUPPORTED = (
    "of the quantised formats, block-scaled FP8, MXFP4, and compressed-tensors' FP8 and W4A16 "
    "are supported"
)
# What each stack is made of, under DeepSeek-V4's names and under transformers'.
_STACKS = {
    "gate_up_proj": (("w1", "w3"), ("gate_proj", "up_proj")),
    "down_proj": (("w2",), ("down_proj",)),
}


class Quantization(NamedTuple):
    """What a config says of its weights. The tensors themselves have the last word."""

    is_fp8: bool
    block: tuple[int, int]
    has_fp4_experts: bool
    schemes: Schemes | None = None  # compressed-tensors', in place of the rest

    @classmethod
    def from_json(cls, config: Json) -> "Quantization":
        given = section(config, "quantization_config")
        try:
            if given.get("quant_method") == "compressed-tensors":
                return cls(False, _DEFAULT_BLOCK, False, Schemes.from_json(given))
            check_options(given, _FIXED)
        except CheckpointError as error:
            raise CheckpointError(f"in quantization_config={given!r:.80}, {error}") from None
        block = read(given, "weight_block_size", list_of(SIZE), None) or _DEFAULT_BLOCK
        if len(block) != 2:
            raise CheckpointError(f"weight_block_size must have two sizes; got {block}")
        experts = read(config | given, "expert_dtype", one_of("fp8", "fp4"), None)
        return cls(bool(given), (block[0], block[1]), bool(given) and experts == "fp4")

    @property
    def labels(self) -> list[str]:
        schemes = self.schemes.by_target.values() if self.schemes else ()
        own = {"int4" if scheme.format == INT4 else "FP8" for scheme in schemes}
        return ["FP8"] * self.is_fp8 + ["FP4 experts"] * self.has_fp4_experts + sorted(own)


def check_quantization(checkpoint: Checkpoint) -> None:
    """Refuses, from the config files alone, weights in a format that would not load."""
    config = checkpoint.config
    foreign: Json = {name: checkpoint.read_json(name) for name in QUANTIZER_FILES}
    foreign |= {f"config.json's {key}": config.get(key) for key in _FOREIGN_KEYS}
    if Quantization.from_json(config).is_fp8:
        given = config["quantization_config"]
        # transformers' FP8 has a default block. vLLM's, known by its `ignored_layers`, has none.
        has_default = "quant_method" in given and "ignored_layers" not in given
        if not given.get("weight_block_size", has_default):
            foreign["quantization_config has no weight_block_size, and"] = given
    for place, settings in foreign.items():
        if settings:
            raise CheckpointError(f"{place} announces {json.dumps(settings):.200}; {_SUPPORTED}")


class Stack:
    """A layer's experts as one array, of which slicing reads only what it selects."""

    def __init__(self, parts: Tensors, count: int) -> None:
        self._parts, self._each = list(parts.items()), len(parts) // count
        first = self._parts[0][1]()
        self._like, self.dtype = (first.shape, first.dtype), first.dtype
        self.shape = count, self._each * len(first), *first.shape[1:]

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        experts = range(self.shape[0])[index[0]]
        parts = self._parts[experts.start * self._each : experts.stop * self._each]
        stack = np.empty((len(parts), *self._like[0]), self.dtype)
        for place, (name, get) in zip(stack, parts, strict=True):
            if ((part := get()).shape, part.dtype) != self._like:
                raise _unlike(name, self._like, (part.shape, part.dtype))
            place[...] = part
        return stack.reshape(-1, *self.shape[1:])[:, *index[1:]]


def gather(tensors: Tensors, quantization: Quantization) -> Tensors:
    """Joins codes with their scales, and stacks each layer's experts. It reads nothing."""
    tensors = quantization.schemes.join(tensors) if quantization.schemes else tensors
    gathered, block = dict(tensors), quantization.block
    counts: dict[str, int] = {}
    for name, get in tensors.items():
        weight = re.sub(r"\.scale$", ".weight", name).removesuffix("_scale_inv")
        if weight != name and weight in tensors:
            gathered[weight] = functools.partial(_quantized, weight, tensors[weight], get, block)
            del gathered[name]
        if expert := re.match(r"(.*\.experts)\.(\d+)\.", name):
            counts[expert[1]] = max(counts.get(expert[1], 0), int(expert[2]) + 1)
    for owner, count in counts.items():
        is_native = f"{owner}.{count - 1}.w1.weight" in tensors
        for stack, spellings in _STACKS.items():
            labels = spellings[0 if is_native else 1]
            names = [f"{owner}.{i}.{label}.weight" for i in range(count) for label in labels]
            if missing := [name for name in names if name not in gathered]:
                raise CheckpointError(f"the checkpoint lacks tensor {missing[0]}")
            parts = {name: gathered.pop(name) for name in names}
            gathered[f"{owner}.{stack}"] = functools.partial(_stack, parts, count)
    return gathered


def unstack_experts(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A tensor for each expert's matrix, under transformers' names."""
    separate = {}
    for name, tensor in tensors.items():
        owner, _, stack = name.rpartition(".")
        if not owner.endswith(".experts"):
            separate[name] = tensor
            continue
        labels = _STACKS[stack][1]
        for number, matrix in enumerate(tensor):
            for label, part in zip(labels, np.split(matrix, len(labels)), strict=True):
                separate[f"{owner}.{number}.{label}.weight"] = part
    return separate


def _quantized(
    name: str, get_codes: Callable[[], Any], get_scales: Callable[[], Any], block: tuple[int, int]
) -> Quantized:
    codes, scales = get_codes(), get_scales()
    has_exponents = scales.dtype.name in ("float8_e8m0fnu", "uint8")
    if codes.dtype.name in ("int8", "uint8") and has_exponents and not codes.shape[-1] % 4:
        codes, scales, fmt, block = codes.view(np.uint32), scales.view(np.uint8), E2M1, MXFP4_BLOCK
    elif codes.dtype.name == "float8_e4m3fn" and (has_exponents or "float" in scales.dtype.name):
        scales = (scales.view(jnp.float8_e8m0fnu) if has_exponents else scales).astype(np.float32)
        codes, fmt = codes.view(np.uint8), codes.dtype
    else:
        raise CheckpointError(
            f"tensor {name} has an unsupported format, {codes.dtype} with {scales.dtype} scales; "
            f"{_SUPPORTED}"
        )
    matrix = Quantized(codes, scales, fmt, block, np.dtype(np.float32))
    if codes.ndim < 2 or scales.shape != (expected := scales_shape(matrix.shape, block)):
        wanted = "a matrix to go with" if codes.ndim < 2 else f"shape {expected}"
        raise CheckpointError(f"the scales of {name} must have {wanted}; got {scales.shape}")
    return matrix


def _stack(parts: Tensors, count: int) -> Stack | Quantized:
    def get(name: str, field: str | None = None) -> Any:
        if is_quantized(part := parts[name]()) != is_quantized(first):
            raise _unlike(name, type(first).__name__, type(part).__name__)
        if field and (kind := _kind_of(part)) != _kind_of(first):
            raise _unlike(name, _kind_of(first), kind)
        # A block may not span a gate and the up projection that is stacked under it.
        return part if field is None else getattr(part.cut_every(part.shape[0], 0), field)

    def stack_of(field: str | None = None) -> Stack:
        return Stack({name: functools.partial(get, name, field) for name in parts}, count)

    if not is_quantized(first := next(iter(parts.values()))()):
        return stack_of()
    cut = first.cut_every(first.shape[0], 0)
    return dataclasses.replace(cut, codes=stack_of("codes"), scales=stack_of("scales"))


def _kind_of(matrix: Quantized) -> str:
    return f"{matrix.format} in blocks of {matrix.block}"


def _unlike(name: str, expected: Any, got: Any) -> CheckpointError:
    return CheckpointError(f"tensor {name} must be like the other experts', {expected}; got {got}")
