"""compressed-tensors' FP8 and W4A16 weights, which llm-compressor writes and vLLM reads."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import UInt32

from jaxspec.core import int4
from jaxspec.core.quantized import INT4, Quantized, scales_shape
from jaxspec.fp8.formats import FN
from jaxspec.models.checkpoints.checkpoint import CheckpointError, Tensors
from jaxspec.models.checkpoints.config_keys import (
    FLAG,
    OBJECT,
    SIZE,
    TEXT,
    Json,
    Kind,
    check_options,
    list_of,
    one_of,
    read,
    section,
)
from jaxspec.utils import checks

_UNSUPPORTED = "kv_cache_scheme", "transform_config", "moe_sparsity_config"
_GROUP_SIZE = Kind(f"a multiple of {int4.RUN}", lambda x: SIZE.accepts(x) and x % int4.RUN == 0)
_BLOCK = Kind("two sizes", lambda x: list_of(SIZE).accepts(x) and len(x) == 2)
_NO_OFFSET = 8  # the code of 0, since 4-bit integers are stored without a sign


class Scheme(NamedTuple):
    """How one of a config's groups stores its weights. A block of None is a whole row."""

    format: np.dtype
    block: tuple[int, int] | None
    has_one_scale: bool
    is_symmetric: bool

    @classmethod
    def from_json(cls, group: Json, layout: Any) -> "Scheme":
        check_options(group, {"output_activations": None})
        weights, layout = read(group, "weights", OBJECT), {"format": group.get("format") or layout}
        is_fp8 = read(weights, "type", one_of("float", "int")) == "float"
        layouts = ("float-quantized", "naive-quantized") if is_fp8 else ("pack-quantized",)
        read(layout, "format", one_of(*layouts))
        read(weights, "num_bits", one_of(8 if is_fp8 else 4))
        check_options(weights, {"dynamic": False} | ({"symmetric": True} if is_fp8 else {}))
        # "group" lets any columns share a scale, by `weight_g_idx`. These leave them in order.
        read(weights, "actorder", one_of(False, "weight", "static"), None)
        inputs = section(group, "input_activations")
        if inputs and not (is_fp8 and (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)):
            raise CheckpointError(f"input_activations must be null, or FP8 as well; got {inputs}")

        strategies = ("tensor", "channel", "block") if is_fp8 else ("channel", "group")
        strategy, block = read(weights, "strategy", one_of(*strategies)), None
        if strategy == "block":
            block = tuple(read(weights, "block_structure", _BLOCK))
        elif strategy == "group":
            block = 1, read(weights, "group_size", _GROUP_SIZE)
        is_symmetric = read(weights, "symmetric", FLAG, True)
        return cls(FN if is_fp8 else INT4, block, strategy == "tensor", is_symmetric)

    def block_of(self, name: str, num_inputs: int) -> tuple[int, int]:
        if self.format == INT4 and num_inputs % int4.RUN:
            raise CheckpointError(
                f"the 4-bit weight {name} must have a multiple of {int4.RUN} inputs; "
                f"got {num_inputs}"
            )
        return self.block or (1, num_inputs)


class Schemes(NamedTuple):
    """A `quantization_config`. A target is a layer's name, "re:" and a pattern, or a class."""

    by_target: dict[str, Scheme]
    ignored: Sequence[str]

    @classmethod
    def from_json(cls, given: Json) -> "Schemes":
        check_options({key: given.get(key) or None for key in given}, dict.fromkeys(_UNSUPPORTED))
        if (sparsity := section(given, "sparsity_config")).get("format", "dense") != "dense":
            raise CheckpointError(f"sparsity_config={sparsity!r:.80} is not supported")
        groups = read(given, "config_groups", OBJECT)
        by_target: dict[str, Scheme] = {}
        for name in groups:
            scheme = Scheme.from_json(read(groups, name, OBJECT), given.get("format"))
            by_target |= dict.fromkeys(read(groups[name], "targets", _TARGETS), scheme)
        # The library's order of precedence.
        order = sorted(by_target, key=lambda name: (name == "Linear", "re:" in name, name))
        ignored = read(given, "ignore", _TARGETS, None) or ()
        return cls({target: by_target[target] for target in order}, ignored)

    def announced(self, variable: str) -> Scheme | None:
        """For a weight under our name. A stack of experts goes by its first."""
        layer = re.sub(r"experts\.(gate|down)(_up)?_proj$", r"experts.0.\1_proj", variable)
        prefixes = "", "model.", "model.language_model."
        names = [prefix + layer.removesuffix(".weight") for prefix in prefixes]
        return None if _first_match(self.ignored, names) else self._scheme_of(names)

    def join(self, tensors: Tensors) -> Tensors:
        """Puts a `Quantized` in the place of each weight's several tensors. It reads nothing."""
        joined = dict(tensors)
        for name in (name for name in tensors if name.endswith(".weight_scale")):
            layer = name.removesuffix(".weight_scale")
            if (scheme := self._scheme_of([layer])) is None:
                raise CheckpointError(f"tensor {name} is in none of the config_groups")
            labels = ["weight"] if scheme.format == FN else ["weight_packed", "weight_shape"]
            labels += ["weight_scale"] + ["weight_zero_point"] * (not scheme.is_symmetric)
            if missing := [label for label in labels if f"{layer}.{label}" not in tensors]:
                raise CheckpointError(f"the checkpoint lacks tensor {layer}.{missing[0]}")
            parts = {label: joined.pop(f"{layer}.{label}") for label in labels}
            # Activations stay wide, or are scaled token by token.
            joined.pop(f"{layer}.input_scale", None)
            read_weight = _read_fp8 if scheme.format == FN else _read_int4
            joined[f"{layer}.weight"] = functools.partial(read_weight, layer, scheme, parts)
        return joined

    def _scheme_of(self, names: list[str]) -> Scheme | None:
        return self.by_target.get(_first_match(list(self.by_target), names))


def _is_target(target: Any) -> bool:
    try:
        return TEXT.accepts(target) and bool(re.compile(target.partition("re:")[2]))
    except re.error:
        return False


_TARGETS = list_of(Kind("a name or a regular expression", _is_target))


def _first_match(targets: Sequence[str], names: list[str]) -> str:
    """The empty string if there is none."""
    for target in targets:
        is_pattern = target.startswith("re:")
        if target in ("Linear", *names) or (
            is_pattern and any(re.match(target[3:], x) for x in names)
        ):
            return target
    return ""


def _read_fp8(layer: str, scheme: Scheme, parts: Tensors) -> Quantized:
    codes = _checked(layer, parts, "weight", [FN.name])
    block = scheme.block_of(layer, codes.shape[1])
    shape = scales_shape(codes.shape, block)
    shapes = [(), (1,), (1, 1)] if scheme.has_one_scale else [shape]
    scales = _checked(layer, parts, "weight_scale", checks.FLOAT_NAMES, shapes)
    scales = np.broadcast_to(scales, shape).astype(np.float32)
    return Quantized(codes.view(np.uint8), scales, FN, block, np.dtype(np.float32))


def _read_int4(layer: str, scheme: Scheme, parts: Tensors) -> Quantized:
    outputs, inputs = map(int, _checked(layer, parts, "weight_shape", ["int64", "int32"], [(2,)]))
    block = scheme.block_of(layer, inputs)
    shape = scales_shape((outputs, inputs), block)
    words = _checked(layer, parts, "weight_packed", ["int32"], [(outputs, inputs // 8)])
    scales, zeros = _checked(layer, parts, "weight_scale", checks.FLOAT_NAMES, [shape]), None
    if not scheme.is_symmetric:
        packed = -(-outputs // 8), shape[1]
        zeros = _checked(layer, parts, "weight_zero_point", ["int32"], [packed]).view(np.uint32)
    codes, blocks = jax.device_get(_repack(words.view(np.uint32), scales, zeros))
    return Quantized(codes, blocks, INT4, block, np.dtype(np.float32))


@jax.jit
def _repack(
    words: UInt32[Array, "outputs n"], scales: Array, zeros: UInt32[Array, "m groups"] | None
) -> tuple[UInt32[Array, "outputs n"], UInt32[Array, "outputs groups"]]:
    """Codes are packed along a row, and zero points down a column."""
    points = jnp.uint8(_NO_OFFSET) if zeros is None else int4.nibbles(zeros.T).T[: len(words)]
    return int4.pack(int4.nibbles(words)), int4.join(scales, points)


def _checked(
    layer: str,
    parts: Tensors,
    label: str,
    dtypes: Sequence[str],
    shapes: list[tuple[int, ...]] | None = None,
) -> np.ndarray:
    """Without `shapes`, it must be a matrix."""
    tensor = parts[label]()
    fits = tensor.ndim == 2 if shapes is None else tensor.shape in shapes
    if tensor.dtype.name not in dtypes or not fits:
        wanted = "a matrix" if shapes is None else f"of shape {shapes[0]}"
        raise CheckpointError(
            f"tensor {layer}.{label} must be {' or '.join(dtypes)}, {wanted}; "
            f"got {tensor.dtype} {tensor.shape}"
        )
    return tensor
