"""Runs emitted programs in Triton's interpreter, in place of jax-triton.

Stricter than a GPU: outputs start poisoned, and an access outside every operand raises.
"""

import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl
from triton.language import semantic
from triton.runtime import interpreter

from jaxspec.pallas.lowering.syntax import triton_dtype

_NARROW = {"bf16": jnp.bfloat16, "fp8e4nv": jnp.float8_e4m3fn, "fp8e4b8": jnp.float8_e4m3fnuz}
# XLA's threads, which run the kernels, would flush a subnormal number as they widened it.
with np.errstate(invalid="ignore"):
    _BFLOAT16_VALUES = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float64)
_one_at_a_time = threading.Lock()
_buffers = []
_patch_language, _patched_modules = interpreter._patch_lang, set()


class _Buffer:
    def __init__(self, array):
        self.array = array
        self.dtype = getattr(tl, triton_dtype(array.dtype).removeprefix("tl."))

    def data_ptr(self):
        return self.array.ctypes.data


def run_program(program, inputs):
    def call(*arrays):
        outputs = [np.empty(out.shape, out.dtype) for out in program.new_outputs]
        for output in outputs:
            output.reshape(-1).view(np.uint8)[:] = 0x7F
        with _one_at_a_time, np.errstate(all="ignore"):
            _buffers[:] = [np.array(array, order="C") for array in arrays] + outputs
            program.function[(program.grid_size,)](*map(_Buffer, _buffers))
            return program.results(_buffers, outputs)

    return jax.pure_callback(call, list(program.outputs), *inputs)


def _in_bounds(access, mask_position, pointer_position=0):
    def checked(builder, *args):
        addresses = args[pointer_position].data[args[mask_position].data.astype(bool)]
        if addresses.size and not any(
            b.ctypes.data <= addresses.min() and addresses.max() < b.ctypes.data + b.nbytes
            for b in _buffers
        ):
            raise IndexError("a kernel reached outside its operands")
        return access(builder, *args)

    return checked


def _reduce_by_halves(reduction, inputs):
    """Applies a custom combiner to whole arrays; the interpreter's own goes element by element."""
    (tensor,), axis = inputs, reduction.axis
    data = tensor.handle.data
    while data.shape[axis] > 1:
        halves = [reduction.to_tensor(half, tensor.dtype) for half in np.split(data, 2, axis)]
        data = reduction.combine_fn.fn(*halves).handle.data
    return reduction.to_tensor(data if reduction.keep_dims else data.squeeze(axis), tensor.dtype)


def _splat(builder, block_type, scalar):
    """The interpreter's own gives a comparison's result the type of what was compared."""
    data = np.full(block_type.shape, scalar.data[0], scalar.data.dtype)
    return interpreter.TensorHandle(data, scalar.dtype.scalar)


def _as_numpy(handle):
    """The interpreter keeps narrow floats as integers, and rounds and multiplies them wrongly."""
    return handle.data.view(_NARROW.get(handle.dtype.scalar.name, handle.data.dtype))


def _cast(builder, source, target, *_rounding):
    stored = interpreter._get_np_dtype(target)
    data = _as_numpy(source).astype(_NARROW.get(target.scalar.name, stored))
    return interpreter.TensorHandle(data.view(stored), target.scalar)


def _dot(builder, x, y, total, *_precision):
    product = _as_numpy(x).astype(np.float32) @ _as_numpy(y).astype(np.float32)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def _arithmetic(operation):
    def apply(builder, x, y):
        if x.dtype.scalar.name != "bf16":
            return builder.binary_op(x, y, operation)
        result = operation(_BFLOAT16_VALUES[x.data], _BFLOAT16_VALUES[y.data])
        return interpreter.TensorHandle(result.astype(jnp.bfloat16).view(np.uint16), x.dtype.scalar)

    return apply


def _wrapping(shift):
    """LLVM leaves a shift by the whole width undefined; NumPy would hide that by giving 0."""

    def wrapped(builder, x, y):
        amounts = y.data & (8 * y.data.itemsize - 1)
        return shift(builder, x, interpreter.TensorHandle(amounts, y.dtype))

    return wrapped


def _assembly(builder, text, constraints, operands, results, is_pure, pack):
    """Two instructions are emitted. A prefetch does nothing here, but must stay in bounds."""
    if text.startswith("fma.rn"):
        x, y, z = (_as_numpy(each).astype(np.float64) for each in operands)
        data = (x * y + z).astype(jnp.bfloat16 if "bf16x2" in text else np.float16)
        total = interpreter.TensorHandle(data.view(operands[0].data.dtype), operands[0].dtype)
        return types.SimpleNamespace(get_result=lambda _: total)
    assert text.startswith("prefetch")
    (pointers,), zeros = operands, np.zeros(operands[0].data.shape, np.int32)
    _in_bounds(lambda *_: None, 1)(builder, pointers, interpreter.TensorHandle(zeros == 0, tl.int1))
    return types.SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(zeros, tl.int32))


def _patch_language_once(function):
    """Patching Triton anew at each call takes most of the interpreter's time."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_language(function)
    return interpreter._LangPatchScope()


interpreter._patch_lang = _patch_language_once
_builder = interpreter.InterpreterBuilder
_builder.create_masked_load = _in_bounds(_builder.create_masked_load, 1)
_builder.create_masked_store = _in_bounds(_builder.create_masked_store, 2)
_builder.create_atomic_rmw = _in_bounds(_builder.create_atomic_rmw, 3, 1)
_builder.cast_impl = _builder.create_fp_to_fp = _cast
for _name in "create_shl", "create_lshr", "create_ashr":
    setattr(_builder, _name, _wrapping(getattr(_builder, _name)))
_builder.create_dot = _dot
_builder.create_fmul, _builder.create_fadd = map(_arithmetic, (np.multiply, np.add))
_builder.create_splat, _builder.create_inline_asm = _splat, _assembly
# Integers wrap, as on a GPU.
semantic.TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None
interpreter.ReduceOps.generic_reduce = _reduce_by_halves
# These copy torch tensors to the host and back.
interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
interpreter.GridExecutor._restore_args_dev = lambda *_: None
