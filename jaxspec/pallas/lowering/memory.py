"""Turns an index into a ref into Triton's pointers and masks."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxspec.pallas.lowering.syntax import LoweringError, Value, constant, triton_dtype

_INT32_LIMIT = 2**31


def masked_load(ref: Value, mask: Value, fill: Value, *indices: Value) -> str:
    if fill.dtype != ref.dtype:
        ref = ref._replace(text=f"{ref}.to(tl.pointer_type({triton_dtype(fill.dtype)}))")
    pointer, inside = _address(ref, mask, indices)
    return f"tl.load({pointer}, mask={inside}, other={fill})"


def masked_store(ref: Value, mask: Value, value: Value, *indices: Value) -> str:
    pointer, inside = _address(_writable(ref), mask, indices)
    return f"tl.store({pointer}, {value}, mask={inside})"


def masked_add(ref: Value, mask: Value, value: Value, *indices: Value) -> str:
    pointer, inside = _address(_writable(ref), mask, indices)
    return f'tl.atomic_add({pointer}, {value}, mask={inside}, sem="relaxed")'


def masked_prefetch(ref: Value, mask: Value, *indices: Value) -> str:
    pointer, inside = _address(ref, mask, indices)
    return f"prefetch(tl.where({inside}, {pointer}, {ref}))"


def padding(ref: Value) -> Value:
    """What a block holds past the end of its array: the same poison as in the interpreter."""
    if not ref.block.overhangs or ref.dtype == bool:
        return constant(0, ref.dtype)
    is_float = jnp.issubdtype(ref.dtype, jnp.floating)
    return constant(math.nan if is_float else jnp.iinfo(ref.dtype).min, ref.dtype)


def resolve(tree: Any, shape: tuple[int, ...], *leaves: Array) -> list[Array]:
    """For `ref.at[a][b]`, which elements are in range, and their index on each axis of the ref."""
    indexers = jax.tree.unflatten(tree, leaves)
    if not all(hasattr(indexer, "indices") for indexer in indexers):
        raise LoweringError("a ref may be indexed, but not reshaped, transposed or bitcast")
    result = indexers[-1].get_indexer_shape() if indexers else shape
    if any(not isinstance(size, int) or size & (size - 1) for size in result):
        raise LoweringError(f"Triton needs fixed sizes that are powers of two: {result}")
    places = [_along(axis, result) for axis in range(len(result))]
    mask = jnp.ones(result, bool)
    for indexer in reversed(indexers):
        if indexer.int_indexer_shape and indexer is not indexers[-1]:
            raise LoweringError("`ref.at[...]` takes slices and scalars, not arrays")
        places = _in_parent(indexer, places)
        for place, size in zip(places, indexer.shape, strict=True):
            mask &= (place >= 0) & (place < size)
    return [mask, *places]


def _writable(ref: Value) -> Value:
    if not ref.block.writable:
        raise LoweringError("a kernel may write to an input only if it is in input_output_aliases")
    return ref


def _along(axis: int, shape: tuple[int, ...]) -> Array:
    sizes = [size if other == axis else 1 for other, size in enumerate(shape)]
    return lax.broadcasted_iota(jnp.int32, sizes, axis)


def _in_parent(indexer: Any, places: list[Array]) -> list[Array]:
    """Maps places in the result of one indexing to places in what it indexed, by NumPy's rules."""
    integers = [n for n, index in enumerate(indexer.indices) if not isinstance(index, pl.Slice)]
    first = integers[0] if integers and integers[-1] - integers[0] < len(integers) else 0
    last = first + len(indexer.int_indexer_shape)
    sliced = iter(places[:first] + places[last:])
    found = []
    for index, size in zip(indexer.indices, indexer.shape, strict=True):
        if isinstance(index, pl.Slice):
            found.append(jnp.int32(index.start) + next(sliced) * index.stride)
            continue
        place = jnp.int32(index)
        if place.ndim:
            place = lax.expand_dims(place, [*range(first), *range(last, len(places))])
        found.append(jnp.where(place < 0, place + size, place))
    return found


def _address(ref: Value, mask: Value, indices: Sequence[Value]) -> tuple[str, str]:
    """Pointers to `indices` of the ref's block, and the mask without what overhangs the array."""
    shape, within = ref.block.array_shape, iter(indices)
    # JAX narrows int64 to int32 inside a kernel, so offsets are widened here.
    wide = math.prod(shape) * ref.dtype.itemsize >= _INT32_LIMIT
    terms, conditions = [ref.text], [mask.text]
    for axis, (start, squeezed) in enumerate(
        zip(ref.block.starts, ref.block.squeezed, strict=True)
    ):
        place = str(start) if squeezed else next(within).text
        if start is not None:
            place = place if squeezed else f"({start} + {place})"
            conditions.append(f"({place} >= 0) & ({place} < {shape[axis]})")
        stride = math.prod(shape[axis + 1 :])
        term = f"{place}.to(tl.int64)" if wide else place
        terms.append(term if stride == 1 else f"{term} * {stride}")
    pointer = " + ".join(terms)
    if np.broadcast_shapes(*(index.shape for index in indices)) != mask.shape:
        pointer = f"tl.broadcast_to({pointer}, {mask.shape})"
    return pointer, " & ".join(conditions)
