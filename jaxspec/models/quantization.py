"""Quantises a model's weights, a tensor at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxspec.core import int4
from jaxspec.core.quantized import Matrix, dequantized, is_e4m3, is_quantized
from jaxspec.fp8 import formats
from jaxspec.models import sharding
from jaxspec.models.experts import RoutedExperts
from jaxspec.models.layers import Linear
from jaxspec.models.weights import is_usually_quantized, named_variables
from jaxspec.ops.rounding import to_fp8, to_int4
from jaxspec.utils import checks

WeightFormat = Literal["fp8", "int4"]

_GROUP_SIZE = 64


def quantize[T: nnx.Module](
    model: T, format: WeightFormat, *, activations: bool = False, group_size: int = _GROUP_SIZE
) -> T:
    """A copy of a model or a head with its matrices rounded to nearest. See docs/models.md.

    `models.load(quantize=...)` does the same without ever holding the wide model.

    Args:
        model: It is not changed, and shares with the copy whatever stays as it was.
        format: "fp8", in the device's format with a scale for each output channel; or "int4",
            with a scale and a zero point for each group of inputs.
        activations: With "fp8", round each token's activations too, and multiply in FP8.
        group_size: With "int4", a multiple of 32. Smaller groups are more accurate, and take
            more memory.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be a built-in model or head; got a {type(model).__name__}")
    checks.option("format", format, get_args(WeightFormat))
    return Narrowing(format, activations, group_size).copy(model, sharding.num_shards_of(model))


@dataclasses.dataclass(frozen=True)
class Narrowing:
    """The options of `quantize`, and `load`'s `fp8`. With no format, nothing more is rounded."""

    format: WeightFormat | None
    activations: bool
    group_size: int = _GROUP_SIZE
    fp8: bool | DTypeLike = True

    def __post_init__(self) -> None:
        checks.option("quantize", self.format, (None, *get_args(WeightFormat)))
        checks.option("activations", self.activations, (False, True))
        if self.activations and self.format == "int4":
            raise ValueError('activations=True needs FP8 weights; got "int4"')
        if checks.count("group_size", self.group_size, 1) % int4.RUN:
            raise ValueError(f"group_size must be a multiple of {int4.RUN}; got {self.group_size}")

    def copy[T: nnx.Module](self, model: T, num_shards: int) -> T:
        model = nnx.clone(model)
        narrow = self.of(model, num_shards)
        for variable in sharding.variables_of(model):
            narrow(variable)
        weights = jax.tree.leaves(model, is_leaf=is_quantized)
        if self.activations and not any(map(is_e4m3, weights)):
            raise ValueError(
                'activations=True needs FP8 weights, from the checkpoint or from quantize="fp8"; '
                "this model has none"
            )
        return model

    def describe[T: nnx.Module](self, shapes: T, num_shards: int) -> T:
        """`copy`, for a module of shapes."""
        if self.format is None and not self.activations:
            return shapes
        return jax.eval_shape(lambda model: self.copy(model, num_shards), shapes)

    def of(self, model: nnx.Module, num_shards: int) -> Callable[[Any], None]:
        """A function that changes one of the model's variables in place, if it is one to change."""
        axes = sharding.split(model, num_shards)
        chosen = _matrices_of(model, with_output_layer=num_shards == 1)

        def narrow(variable: Any) -> None:
            value = before = variable.get_value()
            axis = axes.get(id(variable))
            if id(variable) in chosen:
                value = self._rounded(value, value.shape[-1] // (num_shards if axis == 1 else 1))
            if value is not before:
                if axis is not None:
                    value = value.cut_every(value.shape[axis] // num_shards, axis)
                value = _placed_like(jax.tree.leaves(before)[0], value)
            if self.activations and is_e4m3(value):
                value = dataclasses.replace(value, activations=True)
            variable.set_value(value)

        return narrow

    def _rounded(self, weight: Any, num_inputs: int) -> Any:
        """What is already as narrow stays. `num_inputs` are on each device."""
        if self.format == "fp8" and not is_quantized(weight):
            return to_fp8(weight, formats.chosen(self.fp8))
        is_wider = is_e4m3(weight) or not is_quantized(weight)
        if self.format == "int4" and is_wider and num_inputs % int4.RUN == 0:
            return to_int4(jax.jit(dequantized)(weight), math.gcd(self.group_size, num_inputs))
        return weight


def _matrices_of(model: nnx.Module, with_output_layer: bool) -> set[int]:
    """The `id`s of their variables. Those of a user's own modules, such as LoRA's, are left out.

    An output layer that is split among devices has no kernel, and would be widened at every step.
    """
    ours: list[Any] = []
    for _, node in nnx.iter_graph(model):
        if type(node) is Linear:
            ours.append(node.weight)
        elif type(node) is RoutedExperts:
            ours += [node.gate_up_proj, node.down_proj]
    return set(map(id, ours)) & {
        id(variable)
        for name, variable in named_variables(model).items()
        if is_usually_quantized(name) or (with_output_layer and name.startswith("lm_head."))
    }


def _placed_like(array: Any, matrix: Matrix) -> Matrix:
    """Waits for it, so that the wide tensors of a load do not pile up."""
    if checks.is_traced(array):
        return matrix
    is_spread = len(array.sharding.device_set) > 1
    return jax.block_until_ready(jax.device_put(matrix, array.sharding) if is_spread else matrix)
