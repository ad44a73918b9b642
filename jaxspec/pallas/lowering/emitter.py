"""Walks a kernel's jaxpr and writes its Triton statements."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Literal, Var

from jaxspec.core import intrinsics
from jaxspec.pallas.lowering import memory
from jaxspec.pallas.lowering.composites import COMPOSITES
from jaxspec.pallas.lowering.rules import IN_FLOAT32, INTRINSICS, PRIMITIVES, Rule, rounded
from jaxspec.pallas.lowering.syntax import LoweringError, Value, constant, triton_dtype

source_info_util.register_exclusion(intrinsics.__file__)

# Primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_HALVES = jnp.dtype(jnp.float16), jnp.dtype(jnp.bfloat16)
# Primitives whose last instruction is a multiplication, and those that may compile to nothing.
_MULTIPLIES = {"mul", "div"}
_MOVES = {"broadcast_in_dim", "convert_element_type", "neg", "reshape", "select_n", "transpose"}


class Access(NamedTuple):
    """A read or write of an output by `ref[...]`. A scatter writes at computed indices."""

    ref: Value
    scatters: bool


class Emitter:
    """Collects a function's body, each run of lines headed by the Pallas line that made it."""

    def __init__(self, num_stages: int) -> None:
        # Asked of each loop, Triton fetches all its loads ahead, and not just matrix operands.
        self._stages = f", num_stages={num_stages}" if num_stages > 1 else ""
        self.lines: list[str] = []
        self.accesses: list[Access] = []
        self._used: set[Var] = set()
        self._products: set[str] = set()
        self._depth = self._loops = 0
        self._names = (f"v{number}" for number in itertools.count())
        self._origin = ""

    def write(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def inline(self, jaxpr: Jaxpr, arguments: Sequence[Value], caller: str = "") -> list[Value]:
        """Emits a jaxpr in place and returns its results."""
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        atoms = itertools.chain(jaxpr.outvars, *(equation.invars for equation in jaxpr.eqns))
        self._used.update(atom for atom in atoms if isinstance(atom, Var))
        read = functools.partial(_read, values)
        for equation in jaxpr.eqns:
            origin = caller or source_info_util.summarize(equation.source_info)
            results = self._equation(equation, [read(atom) for atom in equation.invars], origin)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def call(
        self, function: Callable[..., Any], *arguments: Value, caller: str = ""
    ) -> list[Value]:
        """Emits a JAX function of the arguments."""
        types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in arguments]
        return self.inline(jax.make_jaxpr(function)(*types).jaxpr, arguments, caller)

    def _equation(self, equation: JaxprEqn, arguments: list[Value], origin: str) -> list[Value]:
        name = equation.primitive.name
        if name in _CALLS and not _intrinsic(equation):
            # JAX caches these traces, so their own source lines are another caller's.
            return self.inline(equation.params[_CALLS[name]], arguments, origin)
        self._note(origin)
        if name == "cond":
            return self._cond(equation, arguments)
        if name == "scan":
            return self._scan(equation, arguments, origin)
        if name == "while":
            return self._while(equation, arguments)
        try:
            return self._operation(equation, arguments, origin)
        except LoweringError as error:
            raise LoweringError(f"cannot lower `{name}` at {origin}: {error}") from None

    def _operation(self, equation: JaxprEqn, arguments: list[Value], origin: str) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if rule := _intrinsic(equation):
            return self._apply(rule, equation.outvars, arguments, {})
        if name in ("get", "swap", "addupdate"):
            return self._access(equation, arguments, origin)
        if name in IN_FLOAT32 and arguments[0].dtype in _HALVES:
            return self.call(functools.partial(_in_float32, equation), *arguments, caller=origin)
        if name in COMPOSITES:
            composite = functools.partial(COMPOSITES[name], **params)
            return self.call(composite, *arguments, caller=origin)
        if name not in PRIMITIVES:
            raise LoweringError("it has no Triton rule")
        has_product = any(value.text in self._products for value in arguments)
        if name == "reduce_sum" and has_product:
            arguments = [rounded(arguments[0])]
        results = self._apply(PRIMITIVES[name], equation.outvars, arguments, params)
        if name in _MULTIPLIES or (name in _MOVES and has_product):
            self._products.update(result.text for result in results)
        return results

    def _access(self, equation: JaxprEqn, arguments: list[Value], origin: str) -> list[Value]:
        """`ref[index]`, `ref[index] = value` or both."""
        name, (ref, *leaves) = equation.primitive.name, arguments
        value = None if name == "get" else leaves.pop(0)
        resolve = functools.partial(memory.resolve, equation.params["tree"], ref.shape)
        mask, *indices = self.call(resolve, *leaves, caller=origin)
        old = Value(next(self._names), mask.shape, ref.dtype)
        if name != "swap" or equation.outvars[0] in self._used:
            self._order(Access(ref, scatters=False))
            self.write(f"{old} = {memory.masked_load(ref, mask, memory.padding(ref), *indices)}")
        if value is not None:
            if name == "addupdate":
                (value,) = self.call(lax.add, old, value, caller=origin)
            self._order(Access(ref, scatters=any(leaf.bare is None for leaf in leaves)))
            self.write(memory.masked_store(ref, mask, value, *indices))
        return [old] * len(equation.outvars)

    def _order(self, access: Access) -> None:
        """Another thread of the program may have made the last access to the same element."""
        if access.ref.block.writable:
            if self._loops or any(access.ref.text == other.ref.text for other in self.accesses):
                self.write("tl.debug_barrier()")
            self.accesses.append(access)

    def _apply(
        self, rule: Rule, outputs: Sequence[Var], arguments: list[Value], params: dict[str, Any]
    ) -> list[Value]:
        results = self._declare(outputs)
        for result in results:
            if any(size & (size - 1) for size in result.shape):
                raise LoweringError(f"Triton needs sizes that are powers of two: {result.shape}")
        expression = rule(*arguments, **params)
        if arguments and len(results) == 1 and expression == arguments[0].text:
            return arguments[:1]
        is_statement = all(isinstance(output, DropVar) for output in outputs)
        self.write(expression if is_statement else f"{_commas(results)} = {expression}")
        return results

    def _cond(self, equation: JaxprEqn, arguments: list[Value]) -> list[Value]:
        index, *arguments = arguments
        results = self._declare(equation.outvars)
        branches = equation.params["branches"]
        for number in reversed(range(len(branches))):
            if number == 0 and not (results or branches[0].eqns):
                break
            keyword = "if" if number == len(branches) - 1 else "elif"
            with self._block(f"{keyword} {index} == {number}:" if number else "else:"):
                self._assign(results, self.inline(branches[number], arguments))
        return results

    def _scan(self, equation: JaxprEqn, arguments: list[Value], origin: str) -> list[Value]:
        body = equation.params["jaxpr"]
        inner = body.invars + body.outvars
        outer: list[Any] = [*equation.invars, *equation.outvars]
        if any(a.aval.shape != b.aval.shape for a, b in zip(inner, outer, strict=True)):
            raise LoweringError(f"cannot lower `scan` at {origin}: use `fori_loop`")
        carry = self._declare(equation.outvars)
        fixed = len(arguments) - len(carry)
        self._assign(carry, _distinct(arguments[fixed:]))
        turns = f"tl.range({equation.params['length']}{self._stages})"
        with self._block(f"for _{next(self._names)} in {turns}:"):
            self._assign(carry, self.inline(body, arguments[:fixed] + carry))
        return carry

    def _while(self, equation: JaxprEqn, arguments: list[Value]) -> list[Value]:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        if (stop := _stop_of_counted_loop(equation)) is not None:
            bound = [*arguments[:first], *arguments[second:]]
            names = dict(zip(params["cond_jaxpr"].invars, bound, strict=True))
            return self._for(
                equation, arguments[first:second], arguments[second:], _read(names, stop)
            )
        carry = self._declare(equation.outvars)
        running = self._declare(params["cond_jaxpr"].outvars)

        def advance(values: Sequence[Value]) -> None:
            self._assign(carry, values)
            self._assign(running, self.inline(params["cond_jaxpr"], arguments[:first] + carry))

        advance(_distinct(arguments[second:]))
        with self._block(f"while {running[0]}:"):
            advance(self.inline(params["body_jaxpr"], arguments[first:second] + carry))
        return carry

    def _for(
        self, equation: JaxprEqn, fixed: list[Value], initial: list[Value], stop: Value
    ) -> list[Value]:
        """Triton pipelines only `for` loops, and only loads that follow the induction variable."""
        start, *initial = initial
        counter, *carry = self._declare(equation.outvars)
        self._assign(carry, _distinct(initial))
        with self._block(f"for _{counter} in tl.range({start}, {stop}{self._stages}):"):
            index = counter._replace(text=f"tl.full((), _{counter}, {triton_dtype(counter.dtype)})")
            self._assign([counter], [index])
            _, *results = self.inline(equation.params["body_jaxpr"], [*fixed, counter, *carry])
            self._assign(carry, results)
        return [counter._replace(text=f"maximum({start}, {stop})"), *carry]

    def _declare(self, variables: Sequence[Any]) -> list[Value]:
        return [Value(next(self._names), v.aval.shape, v.aval.dtype) for v in variables]

    def _assign(self, targets: Sequence[Value], values: Sequence[Value]) -> None:
        if targets:
            self.write(f"{_commas(targets)} = {_commas(values)}")

    def _note(self, origin: str) -> None:
        location, _, _ = origin.partition(" (")
        line = PurePath(location.rpartition(":")[0]).name
        if line and line != self._origin:
            self._origin = line
            self.write(f"# {line}")

    @contextlib.contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self.write(header)
        is_loop = header.startswith(("for", "while"))
        self._depth += 1
        self._loops += is_loop
        start = len(self.lines)
        yield
        if len(self.lines) == start:
            self.write("pass")
        self._depth -= 1
        self._loops -= is_loop


def _intrinsic(equation: JaxprEqn) -> Rule | None:
    """Known by the file that defines it, so that a user's function may have the same name."""
    if equation.primitive.name != "jit":
        return None
    function = equation.params["jaxpr"].debug_info
    is_ours = function.func_filename == intrinsics.__file__
    return INTRINSICS.get(function.func_name) if is_ours else None


def _in_float32(equation: JaxprEqn, *operands: Array) -> Array:
    widened = [x.astype(jnp.float32) if x.dtype in _HALVES else x for x in operands]
    result = equation.primitive.bind(*widened, **equation.params)
    return result.astype(operands[0].dtype) if result.dtype == jnp.float32 else result


def _read(values: dict[Var, Value], atom: Any) -> Value:
    dtype = atom.aval.dtype
    return constant(atom.val, dtype) if isinstance(atom, Literal) else values[atom]


def _stop_of_counted_loop(loop: JaxprEqn) -> Var | Literal | None:
    """If a `while` counts its first carry up by one, as `fori_loop` does, the bound it tests."""
    cond, body = loop.params["cond_jaxpr"], loop.params["body_jaxpr"]
    tested = cond.invars[loop.params["cond_nconsts"] :]
    carried = body.invars[loop.params["body_nconsts"] :]
    if [test.primitive.name for test in cond.eqns] != ["lt"] or cond.outvars != cond.eqns[
        0
    ].outvars:
        return None
    counter, stop = cond.eqns[0].invars
    counts_by_one = any(
        step.primitive.name == "add"
        and step.outvars[0] is body.outvars[0]
        and step.invars[0] is carried[0]
        and isinstance(step.invars[1], Literal)
        and step.invars[1].val == 1
        for step in body.eqns
    )
    stop_moves = any(
        stop is var and before is not after
        for var, before, after in zip(tested, carried, body.outvars, strict=True)
    )
    is_counter = counter is tested[0] and counter.aval.dtype.kind == "i"
    return stop if is_counter and counts_by_one and not stop_moves else None


def _distinct(values: Sequence[Value]) -> list[Value]:
    """Triton takes a variable for a constant if one turn of a loop gives it its first value."""
    return [
        value if value.bare else value._replace(text=f"tl.where(True, {value}, {value})")
        for value in values
    ]


def _commas(values: Sequence[Value]) -> str:
    return ", ".join(map(str, values))
