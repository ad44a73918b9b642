"""The device's side of the engine: its weights, pools, slots and lanes, and its programs' calls."""

import functools
import threading
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jaxspec.dispatch import prefer
from jaxspec.engine import programs
from jaxspec.engine.compilation import Compiler, interned, jax_settings, kinds_of
from jaxspec.engine.footprint import Footprint, footprint
from jaxspec.engine.programs import Plan, Pools, Program, Shared, Visit
from jaxspec.ops.attention.paged_cache import count_pages
from jaxspec.protocols import Processor, traits
from jaxspec.utils import devices, meshes
from jaxspec.utils.closures import convert


class NoRoom(MemoryError):
    """A program needs this many more bytes than the pools have left free."""


class Runner:
    """Every array has a leading axis over the groups of devices, or over their slots or pages.

    Attributes:
        leaves: The arrays that the caches depend on, as they were given.
        kinds: Of the weights, which keep them for as long as the runner lasts.
        overlaps: Whether the host works while the device decodes.
        checks_room: Whether a program that does not fit raises `NoRoom`, before it runs.
    """

    weights: list[Array]

    def __init__(
        self, target: Any, drafter: Any, options: dict[str, Any], mesh: Mesh | None
    ) -> None:
        leaves, structure = _flattened(target, drafter)
        mesh = mesh or meshes.of_weights(leaves)
        mesh = None if mesh is None else meshes.automatic(mesh)
        self.traits, self._method = traits(target, drafter), options["method"]
        if callable(self._method):  # an argument of the programs, and no part of their plan
            options = options | {"method": "auto"}
        self.plan = Plan(structure, mesh, tuple(options.items()), is_concurrent=False)
        self._place_weights(target, drafter, leaves)
        self.kinds = interned(kinds_of(self.weights, mesh))
        sharding: Any = (self.weights or [jax.device_put(0)])[0].sharding
        self.device = min(sharding.addressable_devices, key=lambda each: each.id)
        self.is_cpu = self.device.platform == "cpu"
        # A CPU's cores are the host's. On a mesh, every launch must come from one thread.
        self.overlaps, self.checks_room = not self.is_cpu and mesh is None, False
        # Overlapping launches have been tried only on a single NVIDIA GPU.
        is_nvidia = (devices.architecture_of(self.device) or "").startswith("sm_")
        is_concurrent = self.traits.has_parallel_branches and is_nvidia and mesh is None
        self.plan = self.plan._replace(is_concurrent=is_concurrent)
        self.num_groups = 1 if mesh is None else mesh.shape[meshes.BATCH]
        self.compiler, self._worker = Compiler(self.device), ThreadPoolExecutor(1)
        self._visit: Future[Any] | None = None
        self.pools: Pools = []
        self.close()

    def set_weights(self, target: Any, drafter: Any) -> None:
        leaves, structure = _flattened(target, drafter)
        if structure != self.plan.structure:
            raise ValueError("set_weights needs models of the same classes, configs and layers")
        for old, new in zip(self.weights, map(jax.typeof, leaves), strict=True):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise ValueError(
                    f"set_weights needs arrays like the old ones; got {new.str_short()} in the "
                    f"place of {jax.typeof(old).str_short()}"
                )
        self.close()
        places = [weight.sharding if weight.committed else None for weight in self.weights]
        self._place_weights(target, drafter, leaves)
        self.weights = jax.device_put(self.weights, places)

    def rebound(self, target: Any) -> Any:
        """The drafter, with this target's arrays in place of those that it has of the old one."""
        new = dict(zip(map(id, self.leaves), jax.tree.leaves(target), strict=False))
        return jax.tree.map(lambda leaf: new.get(id(leaf), leaf), self.drafter)

    def use_keys(self, impl: Any) -> None:
        if self.plan.key_impl not in (None, impl):
            raise ValueError(f"every key must be of the kind {self.plan.key_impl}; got {impl}")
        self.plan = self.plan._replace(key_impl=impl)

    def remember(self, texts: Sequence[tuple[np.ndarray, list[int]]]) -> None:
        """Gives finished prompts and outputs to a drafter that wants them."""
        if texts and self.traits.remembers:
            for text in texts:
                self.drafter.remember(*text)
            self.weights[len(self.leaves) :] = self._on_devices(jax.tree.leaves(self.drafter))

    def footprint(self, capacity: int) -> Footprint:
        plan = self.plan._replace(capacity=capacity, is_packed=False)
        return footprint(plan, self.kinds, jax_settings())

    def open(self, capacity: int, processor: Processor | None) -> None:
        """Readies the programs for a capacity, and for a processor that all sequences share."""
        self.close()
        self.shapes = self.footprint(capacity)
        self.plan = self.plan._replace(capacity=capacity, is_packed=self.shapes.is_packed)
        self.table_width = count_pages(capacity + self.shapes.lookahead)
        self._processor = self._on_devices(processor)

    def close(self) -> None:
        """Frees the slots and the lanes, and the pools too unless they are whole."""
        if self._visit is not None:
            wait([self._visit])
        # Ctrl-C or an error may have come while the pools were changing hands.
        if any(pool.is_deleted() for pool in jax.tree.leaves(self.pools)):
            self.pools = []
        self.slots: Any = None
        self.lanes: Any = None
        self._rule, self._visit = None, None
        self._programs: dict[Hashable, Any] = {}

    def convert_rule(self) -> None:
        """Takes the user's rule as it is now, so that no value that it reads can be stale."""
        if not callable(self._method):
            return
        tables = np.zeros((len(self.slots.length), self.table_width), np.int32)
        arguments = self._shared(programs.describe_judging), self.pools, self.slots, tables
        batch = programs.describe_judging.jitted(self.plan).eval_shape(*arguments)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)
        key = jax.eval_shape(lambda: jax.random.key(0, impl=self.plan.key_impl))
        with prefer(dict(self.plan.options).get("implementation")):
            self._rule = self._on_devices(convert(self._method, key, *shapes)[0])

    @property
    def can_cascade(self) -> bool:
        """Only the kernels read shared pages once."""
        chosen = dict(self.plan.options)["implementation"]
        return self.shapes.has_keys and (chosen != "xla" if chosen else not self.is_cpu)

    @property
    def num_pages(self) -> int:
        return programs.count_pages_in(self.pools) // self.num_groups

    def devices_per_page(self, pages: Pools) -> int:
        each = jax.tree.leaves(pages)
        is_split = each and all(map(self._splits_heads, each))
        return self.plan.mesh.shape[meshes.MODEL] if self.plan.mesh and is_split else 1

    def grow(self, num_pages: int) -> None:
        """One layer at a time, so that the old pools and the new are not both held whole."""
        pages, structure = jax.tree.flatten(self.shapes.pages)
        places = {page: self._place(page) for page in set(pages)}
        kinds = [((self.num_groups * num_pages, *x.shape), x.dtype, places[x]) for x in pages]

        def enlarged(old: Array, shape: tuple[int, ...], _: Any, place: Any) -> Array:
            parts = old.reshape(self.num_groups, -1, *shape[1:])
            added = (0, 0), (0, num_pages - parts.shape[1]), *[(0, 0)] * len(shape[1:])
            return jax.device_put(jnp.pad(parts, added).reshape(shape), place)

        old, self.pools = jax.tree.leaves(self.pools), []
        new = [enlarged(old.pop(0), *kind) for kind in kinds] if old else _zeros(*kinds)()
        self.pools = jax.tree.unflatten(structure, new)

    def call(self, program: Program, *arguments: Any, num_drafts: int | None = None) -> Any:
        return self._compiled(program, arguments, num_drafts)(self._shared(program), *arguments)

    def prepare(self, calls: Sequence[tuple[Program, tuple[Any, ...], int | None]]) -> None:
        """Compiles, side by side, programs that will be called with such arguments."""
        new = {key: each for each in calls if (key := self._key(*each)) not in self._programs}

        def trace(program: Program, arguments: tuple[Any, ...], count: int | None) -> Any:
            jitted = program.jitted(self.plan._replace(num_drafts=count))
            return jitted.trace(self._shared(program), *arguments)

        tracers = {(self.plan, self.kinds, key): functools.partial(trace, *new[key]) for key in new}
        self._programs.update(zip(new, self.compiler.start(tracers), strict=True))

    def advance(self, visit: Visit, num_drafts: int | None) -> Future[Any]:
        """Starts `programs.advance`. The result is its report in NumPy, and the time of its end.

        XLA keeps the calling thread until a loop has ended, so another thread makes the call.
        """
        program = self._compiled(programs.advance, (self.pools, self.slots, visit), num_drafts)
        shared, has_begun, x64 = (
            self._shared(programs.advance),
            threading.Event(),
            jax.enable_x64.value,
        )

        def run() -> tuple[Any, float]:
            has_begun.set()
            with jax.enable_x64(x64):
                self.pools, self.slots, report = program(shared, self.pools, self.slots, visit)
                return meshes.to_host(report), time.perf_counter()

        if self.overlaps:
            self._visit = self._worker.submit(run)
            has_begun.wait()  # or the call would wait for Python's lock
            return self._visit
        (ended := Future[Any]()).set_result(run())
        return ended

    def _compiled(self, program: Program, arguments: tuple[Any, ...], count: int | None) -> Any:
        key = self._key(program, arguments, count)
        if key not in self._programs:
            self.prepare([(program, arguments, count)])
        if isinstance(found := self._programs[key], Future):
            found = self.compiler.finish(found)
            if self.checks_room and (sizes := found.memory_analysis()):
                needed = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
                needed -= sizes.alias_size_in_bytes
                free = meshes.least(devices.free_bytes(self.device) or 0, self.plan.mesh)
                if needed > free:
                    raise NoRoom(needed - free)
            self._programs[key] = found
        return found

    def _key(self, program: Program, arguments: tuple[Any, ...], count: int | None) -> Any:
        leaves, structure = jax.tree.flatten((self._shared(program)[1:], arguments))
        return program, count, structure, kinds_of(leaves, self.plan.mesh)

    def _shared(self, program: Program) -> Shared:
        if not program.decodes:
            return Shared(self.weights)
        return Shared(self.weights, self._processor, self._rule)

    def _place_weights(self, target: Any, drafter: Any, leaves: list[Any]) -> None:
        self.weights, self.drafter = self._on_devices(leaves), drafter
        self.leaves = jax.tree.leaves(target) if self.traits.remembers else leaves

    def _on_devices(self, tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        if self.plan.mesh is not None:
            return jax.tree.unflatten(structure, meshes.place(leaves, self.plan.mesh))
        placed = [x if isinstance(x, Array) else jax.device_put(x) for x in leaves]
        return jax.tree.unflatten(structure, placed)

    def _place(self, page: jax.ShapeDtypeStruct) -> Any:
        """Where a pool lies: where the programs will leave it, or they would compile twice."""
        if (mesh := self.plan.mesh) is None:
            is_committed = any(weight.committed for weight in self.weights)
            return jax.device_put(0, self.device).sharding if is_committed else None
        heads = meshes.MODEL if self._splits_heads(page) else None
        return NamedSharding(mesh, P(meshes.BATCH, None, heads) if heads else P(meshes.BATCH))

    def _splits_heads(self, page: jax.ShapeDtypeStruct) -> bool:
        """A page of latents has no axis for heads, and every device holds all of it."""
        mesh = self.plan.mesh
        return mesh is not None and page.ndim == 3 and not page.shape[1] % mesh.shape[meshes.MODEL]


def _flattened(target: Any, drafter: Any) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten((target, drafter))
    if opaque := [leaf for leaf in leaves if not isinstance(leaf, ArrayLike)]:
        raise TypeError(
            f"the target and the drafter must be pytrees of arrays; got a {type(opaque[0])}"
        )
    return leaves, interned(structure)


@functools.lru_cache(64)
def _zeros(*kinds: tuple[tuple[int, ...], Any, Any]) -> Any:
    """One program for all the pools, which would take longer to launch than to fill."""
    places = [place for _, _, place in kinds]
    return jax.jit(lambda: [jnp.zeros(*kind[:2]) for kind in kinds], out_shardings=places)
