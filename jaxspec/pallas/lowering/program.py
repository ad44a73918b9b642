"""A Pallas call as a Triton program: its source, and that source compiled."""

import dataclasses
import functools
import hashlib
import itertools
import keyword
import linecache
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxspec.pallas.lowering.blocks import block_of, revisiting_axes
from jaxspec.pallas.lowering.emitter import Access, Emitter
from jaxspec.pallas.lowering.syntax import LoweringError, Value, triton_dtype
from jaxspec.utils.devices import warp_size

_DEFAULT_SIZES = {"num_warps": "4", "num_stages": "1"}


class BatchAxis(NamedTuple):
    """One level of `vmap`: its size, and which inputs it maps. It maps every output."""

    size: int
    mapped: tuple[bool, ...]


@dataclasses.dataclass(frozen=True)
class Program:
    """One launch of a `@triton.jit` function, whose arguments are inputs and then outputs.

    `aliases` pairs an input with the output that overwrites it, which is not an argument.
    """

    name: str
    source: str
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    aliases: tuple[tuple[int, int], ...]
    grid_size: int
    num_warps: int
    num_stages: int

    @classmethod
    def from_call(cls, call: JaxprEqn, batch: Sequence[BatchAxis] = ()) -> "Program":
        """Lowers a `pallas_call`, folding its grid and the `batch` axes into one grid axis."""
        jaxpr, layout = call.params["jaxpr"], call.params["grid_mapping"]
        if (
            layout.num_scratch_operands
            or layout.num_index_operands
            or layout.num_dynamic_grid_bounds
        ):
            raise LoweringError(
                "scratch_shapes, scalar prefetch and traced grids are not supported; accumulate in "
                "an output or a loop's carry, and pass scalars as inputs"
            )
        name = _identifier(call.params["name"] or jaxpr.debug_info.func_name)
        sizes = _DEFAULT_SIZES | dict(call.params["metadata"] or {})
        aliases, num_inputs = tuple(call.params["input_output_aliases"]), len(call.invars)
        pointers = _pointer_names(call)
        ids = _program_ids(layout)

        emitter = Emitter(int(sizes["num_stages"]))
        refs = []
        for pointer, var, mapping in zip(
            pointers, jaxpr.invars, layout.block_mappings, strict=True
        ):
            block = block_of(emitter, mapping, ids, writable=pointer in pointers[num_inputs:])
            refs.append(Value(pointer, var.aval.shape, var.aval.dtype, block=block))
        emitter.inline(jaxpr, refs)

        serial = _serial_axes(layout, refs, emitter.accesses)
        axes = {f"batch_{level}": axis.size for level, axis in enumerate(batch)}
        axes |= {ids[n].text: size for n, size in enumerate(layout.grid) if n not in serial}
        lines, grid_size = [], 1
        for variable, size in reversed(axes.items()):
            # Without its size, the source is the same for any batch, and is compiled once.
            wrap = "" if variable == "batch_0" else f" % {size}"
            lines.append(f"{variable} = tl.program_id(0) // {grid_size}{wrap}")
            grid_size *= size

        arrays = []
        for number, ref in enumerate(refs):
            shape = ref.block.array_shape
            for level, axis in reversed(list(enumerate(batch))):
                if number >= num_inputs or axis.mapped[number]:
                    if ref.text not in pointers[:number]:
                        lines.append(f"{ref} += batch_{level}.to(tl.int64) * {math.prod(shape)}")
                    shape = (axis.size, *shape)
            arrays.append(jax.ShapeDtypeStruct(shape, ref.dtype))

        lines += _in_turn({ids[n].text: layout.grid[n] for n in sorted(serial)}, emitter.lines)
        parameters = _indent(f"{pointer}," for pointer in dict.fromkeys(pointers))
        source = ["@triton.jit", f"def {name}(", *parameters, "):", *_indent(lines or ["pass"])]
        return cls(
            name=name,
            source="\n".join(source) + "\n",
            inputs=tuple(arrays[:num_inputs]),
            outputs=tuple(arrays[num_inputs:]),
            aliases=aliases,
            grid_size=grid_size,
            num_warps=int(sizes["num_warps"]),
            num_stages=int(sizes["num_stages"]),
        )

    @property
    def new_outputs(self) -> list[jax.ShapeDtypeStruct]:
        """The outputs that need buffers of their own."""
        aliased = {out for _, out in self.aliases}
        return [array for number, array in enumerate(self.outputs) if number not in aliased]

    def results[T](self, inputs: Sequence[T], new_outputs: Sequence[T]) -> list[T]:
        """Finds each output among the arguments, after a launch."""
        written, new = {out: inputs[source] for source, out in self.aliases}, iter(new_outputs)
        return [written[n] if n in written else next(new) for n in range(len(self.outputs))]

    @property
    def options(self) -> dict[str, int]:
        """For Triton's compiler, whose default for fusion differs between releases."""
        return {
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "enable_fp_fusion": True,
        }

    @property
    def function(self) -> Any:
        """The source as a Triton function. Imports Triton."""
        return _define(self.name, self.source)

    def compile(self, architecture: str) -> Any:
        """Builds the program for a GPU such as `sm_90` or `gfx942`, which need not be present."""
        import triton
        import triton.language as tl
        from triton.backends.compiler import GPUTarget

        if architecture.startswith("sm_"):
            target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
        else:
            target = GPUTarget("hip", architecture, warp_size(architecture))
        dtypes = [triton_dtype(array.dtype) for array in (*self.inputs, *self.new_outputs)]
        pointers = [f"*{getattr(tl, dtype.removeprefix('tl.')).mangle()}" for dtype in dtypes]
        source = triton.compiler.ASTSource(
            self.function,
            signature=dict(zip(self.function.arg_names, pointers, strict=True)),
            # jax-triton tells the compiler the same of every buffer.
            attrs={(number,): [["tt.divisibility", 16]] for number in range(len(pointers))},
        )
        return triton.compile(source, target=target, options=self.options)


def programs_in(jaxpr: Jaxpr, batch_size: int | None = None) -> Iterator[Program]:
    """Lowers every kernel that a traced function launches, optionally as if under `vmap`."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            mapped = (True,) * len(equation.invars)
            yield Program.from_call(equation, [BatchAxis(batch_size, mapped)] if batch_size else [])
        for inner in jaxprs_in_params(equation.params):
            yield from programs_in(inner, batch_size)


def _identifier(text: str) -> str:
    word = re.sub(r"\W+", "_", text).strip("_")
    return word if word.isidentifier() and not keyword.iskeyword(word) else f"_{word}"


def _pointer_names(call: JaxprEqn) -> list[str]:
    """One for each ref, after the kernel's arguments. An aliased output has its input's."""
    labels = [_identifier(label) for label in call.params["jaxpr"].debug_info.arg_names]
    names = [f"{label}{n if labels.count(label) > 1 else ''}_ptr" for n, label in enumerate(labels)]
    for source, output in call.params["input_output_aliases"]:
        names[len(call.invars) + output] = names[source]
    return names


def _program_ids(layout: Any) -> list[Value]:
    """`pl.program_id` does not count the axes that Pallas's own `vmap` rule adds to a grid."""
    own = itertools.count()
    names = [
        f"mapped_{axis}" if axis in layout.vmapped_dims else f"program_{next(own)}"
        for axis in range(len(layout.grid))
    ]
    return [Value(name, (), np.dtype(np.int32)) for name in names]


def _serial_axes(layout: Any, refs: Sequence[Value], accesses: Sequence[Access]) -> set[int]:
    """The grid axes whose programs would race on an output, as when they accumulate in it."""
    serial: set[int] = set()
    mappings = dict(zip(refs, layout.block_mappings, strict=True))
    for pointer in {access.ref.text for access in accesses if not access.scatters}:
        used = {access.ref for access in accesses if access.ref.text == pointer}
        serial |= revisiting_axes([mappings[ref] for ref in used], layout.grid)
    return serial


def _in_turn(axes: dict[str, int], body: list[str]) -> list[str]:
    """Runs the programs along these axes as loops within one program, in the grid's order."""
    body = [*body, "tl.debug_barrier()"] if axes else body
    for variable, size in reversed(axes.items()):
        counter = f"{variable} = tl.full((), _{variable}, tl.int32)"
        body = [f"for _{variable} in tl.range({size}, num_stages=1):", *_indent([counter, *body])]
    return body


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


@functools.cache
def _define(name: str, source: str) -> Any:
    from jaxspec.pallas.lowering import device_functions

    # `triton.jit` reads its function's text back through `inspect`.
    filename = f"<jaxspec {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    defined: dict[str, Any] = {}  # apart, so that the kernel's name hides no device function
    exec(compile(source, filename, "exec"), dict(vars(device_functions)), defined)
    return defined[name]
