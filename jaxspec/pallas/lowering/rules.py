"""The table of rules: each turns one primitive or intrinsic into one Triton expression.

A rule takes its operands as values and the primitive's parameters as keywords.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxspec.pallas.lowering import memory
from jaxspec.pallas.lowering.syntax import LoweringError, Value, constant, operands, triton_dtype

Rule = Callable[..., str]

_FLOAT32, _BFLOAT16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)
# Matrix instructions sum at least this many terms.
_SHORTEST_DOT = 16
# Gathering one element from a much longer tile takes minutes to compile.
_LONGEST_GATHER = 128


def _operator(symbol: str) -> Rule:
    return lambda x, y, **_: f" {symbol} ".join(operands(x, y))


def _call(function: str) -> Rule:
    return lambda *args, **_: f"{function}({', '.join(map(str, args))})"


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _divide(x: Value, y: Value) -> str:
    # Triton's `//` truncates, as `lax.div` does.
    return _operator("/" if _is_float(x) else "//")(x, y)


def _not_equal(x: Value, y: Value) -> str:
    # Negating `==` gives NaN != NaN on every backend.
    return f"~({_operator('==')(x, y)})" if _is_float(x) else _operator("!=")(x, y)


def _shift(symbol: str, kind: str) -> Rule:
    """Triton takes the kind of shift from the operand's sign, JAX from the primitive.

    Triton leaves a shift by the type's width or more undefined, where JAX shifts every bit out.
    """

    def rule(x: Value, y: Value) -> str:
        width, dtype = 8 * x.dtype.itemsize, np.dtype(f"{kind}{x.dtype.itemsize}")
        left, right = (_bitcast(value, new_dtype=dtype) for value in (x, y))
        fits = f"{_bitcast(y, new_dtype=np.dtype(f'u{x.dtype.itemsize}'))} < {width}"
        if y.bare is not None and 0 <= int(y.bare) < width:
            shifted = f"{left} {symbol} {y.bare}"
        elif kind == "i":
            shifted = f"{left} {symbol} tl.where({fits}, {right}, {width - 1})"
        else:
            shifted = f"tl.where({fits}, {left} {symbol} {right}, 0)"
        return _bitcast(Value(f"({shifted})", x.shape, dtype), new_dtype=x.dtype)

    return rule


def _convert(x: Value, *, new_dtype: np.dtype, **_: Any) -> str:
    return x.text if new_dtype == x.dtype else f"{x}.to({triton_dtype(new_dtype)})"


def _bitcast(x: Value, *, new_dtype: np.dtype) -> str:
    return x.text if new_dtype == x.dtype else f"{x}.to({triton_dtype(new_dtype)}, bitcast=True)"


def _select(which: Value, *cases: Value) -> str:
    if which.dtype != bool:
        raise LoweringError("only a boolean selector is supported")
    return f"tl.where({which}, {cases[1]}, {cases[0]})"


def _broadcast(
    x: Value, *, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...], **_: Any
) -> str:
    text = x.text
    if 0 < len(x.shape) < len(shape):
        axes = (":" if axis in broadcast_dimensions else "None" for axis in range(len(shape)))
        text += f"[{', '.join(axes)}]"
    if x.shape and math.prod(x.shape) == math.prod(shape):
        return text
    return f"tl.broadcast_to({text}, {shape})"


def _iota(*, dtype: np.dtype, shape: tuple[int, ...], dimension: int, **_: Any) -> str:
    count = Value(f"tl.arange(0, {shape[dimension]})", (shape[dimension],), np.dtype(np.int32))
    count = count._replace(text=_convert(count, new_dtype=dtype))
    return _broadcast(count, shape=shape, broadcast_dimensions=(dimension,))


def _reduction(template: str) -> Rule:
    def rule(x: Value, *, axes: tuple[int, ...], **_: Any) -> str:
        text = x.text
        if len(axes) == len(x.shape) > 1:  # one exchange between warps, and not one for each axis
            text, axes = f"tl.reshape({x}, ({math.prod(x.shape)},))", (0,)
        # Leading axes go first, since they tend to lie within a thread.
        for done, axis in enumerate(sorted(axes)):
            text = template.format(x=text, axis=axis - done, dtype=triton_dtype(x.dtype))
        return text

    return rule


def rounded(products: Value) -> Value:
    """Keeps a multiplication from being fused into the sum that follows it.

    Each thread would add its own unrounded term to the others' rounded ones. They would then
    disagree on the sum, and could take different branches.
    """
    zero = "tl.program_id(1)"  # grids have one axis, and the compiler would drop a literal
    return products._replace(text=f"({products} + {zero})") if _is_float(products) else products


def _argmax(x: Value, *, axes: tuple[int], index_dtype: np.dtype) -> str:
    places = _iota(dtype=index_dtype, shape=x.shape, dimension=axes[0])
    return f"argmax({x}, {places}, {axes[0]})"


def _reshape(x: Value, *, new_sizes: tuple[int, ...], dimensions: Any, **_: Any) -> str:
    if dimensions is not None:
        raise LoweringError("a reshape may not transpose")
    if not x.shape:
        return f"tl.broadcast_to({x}, {new_sizes})"
    if not new_sizes:
        return f"tl.sum(tl.reshape({x}, (1,)), 0).to({triton_dtype(x.dtype)})"
    return f"tl.reshape({x}, {new_sizes})"


def _window(x: Value, starts: Sequence[Any], sizes: Sequence[int], strides: Sequence[int]) -> str:
    """Triton cannot slice a tile, so this gathers; or, for one element, selects and sums."""
    text, shape = x.text, x.shape
    for axis, (start, size, stride) in enumerate(zip(starts, sizes, strides, strict=True)):
        before, shape = shape, (*shape[:axis], size, *shape[axis + 1 :])
        if shape == before:
            continue
        places = _iota(
            dtype=np.dtype(np.int32), shape=shape if size > 1 else before, dimension=axis
        )
        if size > 1:
            text = f"tl.gather({text}, {start} + {stride} * {places}, {axis})"
        else:
            text = f"tl.sum(tl.where({places} == {start}, {text}, 0), {axis}, keep_dims=True)"
            text += f".to({triton_dtype(x.dtype)})"
    return text


def _slice(x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> str:
    strides = strides or [1] * len(x.shape)
    sizes = [len(range(*span)) for span in zip(start_indices, limit_indices, strides, strict=True)]
    return _window(x, start_indices, sizes, strides)


def _split(x: Value, *, sizes: Sequence[int], axis: int) -> str:
    if len(sizes) != 2:
        raise LoweringError("a value can be split only into two halves")
    halves = *x.shape[:axis], 2, int(sizes[0]), *x.shape[axis + 1 :]
    order = *range(axis), *range(axis + 1, len(halves)), axis
    return f"tl.split(tl.permute(tl.reshape({x}, {halves}), {order}))"


def _dynamic_slice(x: Value, *starts: Value, slice_sizes: tuple[int, ...]) -> str:
    clamped = [
        f"tl.minimum(tl.maximum({start}, 0), {whole - size})"
        for start, whole, size in zip(starts, x.shape, slice_sizes, strict=True)
    ]
    return _window(x, clamped, slice_sizes, [1] * len(x.shape))


def _dot(
    x: Value, y: Value, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> str:
    (x_axes, y_axes), batch_axes = dimension_numbers
    first = int(batch_axes == ((0,), (0,)))  # of the matrices' own axes
    has_matrices = len(x.shape) == len(y.shape) == first + 2 and len(batch_axes[0]) == first
    dtype = np.dtype(preferred_element_type or x.dtype)
    are_floats = _is_float(x) and _is_float(y) and dtype.itemsize <= 4
    if not (has_matrices and len(x_axes) == 1 and are_floats):
        raise LoweringError(
            "only a product of two float matrices or stacks of them, up to float32, is supported"
        )
    is_short = x.shape[x_axes[0]] < _SHORTEST_DOT
    common = _FLOAT32 if is_short or x.dtype != y.dtype else x.dtype
    left, right = (_convert(value, new_dtype=common) for value in (x, y))
    swapped = (*range(first), first + 1, first)
    left = left if x_axes[0] == first + 1 else f"tl.permute({left}, {swapped})"
    right = right if y_axes[0] == first else f"tl.permute({right}, {swapped})"
    # By default Triton keeps ten bits of a float32 mantissa.
    precision = ', input_precision="ieee"' if common == jnp.float32 else ""
    product = f"tl.dot({left}, {right}{precision})"
    if is_short:
        terms = f"tl.expand_dims({left}, -1) * tl.expand_dims({right}, {first})"
        product = f"tl.sum({rounded(Value(terms, (), _FLOAT32))}, {first + 1})"
    return _convert(Value(product, (), _FLOAT32), new_dtype=dtype)


def _cumsum(x: Value, *, axis: int, reverse: bool) -> str:
    return f"tl.cumsum({x}, {axis}, reverse={reverse}).to({triton_dtype(x.dtype)})"


def _e2m1_value(bits: Value) -> str:
    return f"{_bitcast(bits, new_dtype=_BFLOAT16)} * {constant(2.0**126, _BFLOAT16)}"


def _paired_fma(x: Value, y: Value, z: Value) -> str:
    text = f"fma.rn.{'bf16' if x.dtype == _BFLOAT16 else 'f16'}x2 $0, $1, $2, $3;"
    arguments = f'"{text}", "=r,r,r,r", [{x}, {y}, {z}], {triton_dtype(x.dtype)}'
    return f"tl.inline_asm_elementwise({arguments}, True, 2)"


def _pick(x: Value, places: Value) -> str:
    found = f"pick({x}, {places})"
    if places.shape:
        return found
    if x.shape[0] > _LONGEST_GATHER:
        found = f"tl.where(tl.arange(0, {x.shape[0]}) == {places}, {x}, 0)"
    return f"tl.sum({found}, 0).to({triton_dtype(x.dtype)})"


PRIMITIVES: dict[str, Rule] = {
    "add": _operator("+"),
    "sub": _operator("-"),
    "mul": _operator("*"),
    "div": _divide,
    "rem": _operator("%"),
    "neg": lambda x: f"-{x}",
    "abs": _call("tl.abs"),
    "sign": lambda x: f"tl.where({x} > 0, 1, tl.where({x} < 0, -1, {x}))",
    "clamp": lambda low, x, high: f"minimum(maximum({x}, {low}), {high})",
    "max": _call("maximum"),
    "min": _call("minimum"),
    "floor": _call("tl.floor"),
    "ceil": _call("tl.ceil"),
    "sqrt": _call("tl.sqrt"),
    "rsqrt": _call("tl.rsqrt"),
    "erf": _call("tl.erf"),
    "exp": _call("tl.exp"),
    "exp2": _call("tl.exp2"),
    "sin": _call("tl.sin"),
    "cos": _call("tl.cos"),
    "log2": _call("tl.log2"),
    "log": _call("tl.log"),
    "log1p": _call("log1p"),
    "is_finite": lambda x: f'tl.abs({x}) < float("inf")',
    "eq": _operator("=="),
    "ne": _not_equal,
    "lt": _operator("<"),
    "le": _operator("<="),
    "gt": _operator(">"),
    "ge": _operator(">="),
    "and": _operator("&"),
    "or": _operator("|"),
    "xor": _operator("^"),
    "not": lambda x: f"~{x}",
    "shift_left": _shift("<<", "u"),
    "shift_right_logical": _shift(">>", "u"),
    "shift_right_arithmetic": _shift(">>", "i"),
    "select_n": _select,
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "dynamic_slice": _dynamic_slice,
    "transpose": lambda x, *, permutation: f"tl.permute({x}, {permutation})",
    "dot_general": _dot,
    "reduce_sum": _reduction("tl.sum({x}, {axis}).to({dtype})"),
    "reduce_max": _reduction("tl.reduce({x}, {axis}, maximum)"),
    "reduce_min": _reduction("tl.reduce({x}, {axis}, minimum)"),
    "reduce_prod": _reduction("tl.reduce({x}, {axis}, multiply)"),
    "reduce_or": _reduction("tl.reduce({x}, {axis}, bitwise_or)"),
    "reduce_and": _reduction("tl.reduce({x}, {axis}, bitwise_and)"),
    "argmax": _argmax,
    "cumsum": _cumsum,
    "threefry2x32": _call("threefry2x32"),
    "program_id": lambda *, axis: f"program_{axis}",
    # Inside `shard_map`, `jax.numpy` reshards its constants, which moves nothing.
    **dict.fromkeys(["stop_gradient", "copy", "multiple_of", "reshard"], lambda x, **_: x.text),
}

# For 16-bit floats, Triton refuses these or gives float32. They are widened, and rounded once.
IN_FLOAT32 = {
    *("div", "rem", "clamp", "max", "min", "floor", "ceil", "round", "sqrt", "rsqrt", "pow"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "erf", "logistic"),
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "argmax", "cumsum"),
}

INTRINSICS: dict[str, Rule] = {
    "exact_divide": _call("tl.div_rn"),
    "e2m1_value": _e2m1_value,
    "add_product": lambda total, x, y: f"tl.dot({x}, {y}, {total})",
    "paired_fma": _paired_fma,
    "pick": _pick,
    "count_bins": lambda places, bins: f"tl.histogram({bins}, {places.shape[0]})",
    "masked_prefetch": memory.masked_prefetch,
    "barrier": lambda _: "tl.debug_barrier()",
    "masked_load": memory.masked_load,
    "masked_store": memory.masked_store,
    "masked_add": memory.masked_add,
}
