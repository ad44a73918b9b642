"""The device's side of `generate`: its pools and slots, and the calls of its programs."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jaxspec.core.indexing import PADDING
from jaxspec.decoding.processing import has_state
from jaxspec.decoding.state import Finish, State
from jaxspec.dispatch import prefer
from jaxspec.engine import programs
from jaxspec.engine.compilation import Compiler
from jaxspec.engine.inputs import Job, pad_rows
from jaxspec.engine.programs import Caches, Plan, Pools, Shared
from jaxspec.engine.request import Request
from jaxspec.engine.scheduler import Admission
from jaxspec.ops.attention.paged_cache import count_pages, is_paged
from jaxspec.utils import devices, meshes
from jaxspec.utils.closures import Converted, convert
from jaxspec.utils.devices import bytes_of

_CATCH_UP_CHUNK = 16
_FOR_PROMPTS = programs.begin, programs.prefill, programs.restore, programs.copy_page


class Runner:
    """Every array has a leading axis over the groups of devices, or over their slots or pages.

    Attributes:
        leaves: The arrays that the caches depend on, as they were given.
        num_drafts: For the next steps, if the job has lengths to choose among.
        page_shapes: Of one page of each pool.
        slot_bytes: Of the caches that a slot has to itself.
        lookahead: How far past its text a step may write.
    """

    def __init__(self, job: Job, options: dict[str, Any], mesh: Mesh | None) -> None:
        # Flattening a large model takes milliseconds, so it is done once.
        self.leaves, structure = jax.tree.flatten((job.target, job.drafter))
        if opaque := [leaf for leaf in self.leaves if not isinstance(leaf, ArrayLike)]:
            raise TypeError(
                f"the target and the drafter must be pytrees of arrays; got a {type(opaque[0])}"
            )
        mesh = mesh or meshes.of_weights(self.leaves)
        mesh = None if mesh is None else meshes.automatic(mesh)
        self.weights = _placed(self.leaves, mesh)
        self.num_drafts: int | None = None
        if hasattr(job.drafter, "remember"):
            self.leaves = jax.tree.leaves(job.target)
        self._method: Any = options.get("method")
        self._rule: Converted | None = None
        if callable(self._method):  # an argument of the programs, and no part of their plan
            options = options | {"method": "auto"}
        settings = tuple(options.items()), self._overlaps_launches(job.target, mesh)
        self.plan = Plan(structure, job.capacity, job.key_impl, mesh, *settings)
        self.job, self.is_incremental = job, programs.is_incremental(job.drafter)
        self.num_groups = 1 if mesh is None else mesh.shape[meshes.BATCH]
        self.pools: Pools = []
        self.slots: Any = None
        self._has_started_steps = False
        self.compiler = Compiler(has_kernels=self.device.platform == "gpu")
        self.set_capacity(job.capacity)

    def set_capacity(self, capacity: int) -> None:
        """Before any program has run."""
        self.plan = self.plan._replace(capacity=capacity)
        self.processor = self._on_devices(self.job.ready_processors(capacity))
        rows = self._rows(self.job.requests[:1] * self.num_groups)._replace(processor=None)
        pools, caches, drafts = programs.describe(self.plan).eval_shape(Shared(self.weights), rows)
        self.page_shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), pools)
        self.slot_bytes = bytes_of(caches) // self.num_groups
        self.slot_shapes = [(x.shape, x.dtype) for x in jax.tree.leaves(caches)]
        self.is_target_paged = any(map(is_paged, jax.tree.leaves(caches[0], is_leaf=is_paged)))
        drafter: Any = self.job.drafter
        self.lookahead = drafter.lookahead if drafts is None else drafts.size // self.num_groups

    @property
    def device(self) -> Any:
        """The first of this process's that hold the weights."""
        sharding: Any = (self.weights or [jax.device_put(0)])[0].sharding
        return min(sharding.addressable_devices, key=lambda each: each.id)

    @property
    def devices_per_page(self) -> int:
        pages = jax.tree.leaves(self.page_shapes)
        is_split = pages and all(self._splits_heads(page) for page in pages)
        return self.plan.mesh.shape[meshes.MODEL] if self.plan.mesh and is_split else 1

    @property
    def num_pages(self) -> int:
        return programs.count_pages_in(self.pools) // self.num_groups

    @property
    def table_width(self) -> int:
        return count_pages(self.plan.capacity + self.lookahead)

    def call(self, program: Any, *arguments: Any, variant: int = 0) -> Any:
        """Runs a program. `variant` tells apart its shapes for the same slots and pools."""
        return self.compiler.call(*self._variant(program, variant), *arguments)

    def open_slots(self, request: Request, num_slots: int) -> None:
        """Vacant slots are stepped too, so they start as copies of a real request."""
        requests, count = [request] * self.num_groups, self.num_groups * num_slots
        rows = self._whole_rows(requests, self._begin(requests))
        self.slots = self.call(programs.gather, rows, np.zeros(count, np.int32))
        if callable(self._method):
            self._rule = self._on_devices(self._converted_rule())

    def grow(self, num_pages: int) -> None:
        """One layer at a time, so that the old pools and the new are not both held whole."""

        def enlarged(shape: jax.ShapeDtypeStruct, old: Array | None = None) -> Array:
            whole, sharding = (self.num_groups * num_pages, *shape.shape), self._place(shape)
            if old is None:
                return jnp.zeros(whole, shape.dtype, device=sharding)
            parts = old.reshape(self.num_groups, -1, *shape.shape)
            added = (0, 0), (0, num_pages - parts.shape[1]), *[(0, 0)] * shape.ndim
            parts = jnp.pad(parts, added)
            return jax.device_put(parts.reshape(whole), sharding)

        old, self.pools = self.pools, []
        for shapes in self.page_shapes:
            self.pools.append(jax.tree.map(enlarged, shapes, *([old.pop(0)] if old else [])))

    def prefill(
        self, admissions: Sequence[Admission | None], tables: np.ndarray, widths: Sequence[int]
    ) -> Caches:
        """Reads each group's admitted text, in chunks of the `widths`, and gives its caches."""
        requests = _fill_gaps(admissions)
        texts = [request.text for request in requests]
        cache, state = self._begin(requests)
        for group, each in enumerate(admissions):
            if each is not None and each.start:
                cache = self._restore(cache, each.caches[0], group, 0)
                if self.is_incremental:
                    state = self._restore(state, each.caches[1], group, 1)
        pairs = np.array([(each and each.copy) or (0, 0) for each in admissions], np.int32)
        if self.pools and pairs.any():
            self.pools = self.call(programs.copy_page, self.pools, pairs)

        lanes, previous = (cache, state), None
        starts = np.array([each.start if each else 0 for each in admissions], np.int32)
        ends = np.array([each.request.length - 1 if each else 0 for each in admissions], np.int32)
        while (left := int(np.max(ends - starts))) > 0:
            width = _chunk_width(left, widths)
            counts = np.minimum(ends - starts, width)
            chunks = [text[at : at + width + 1] for text, at in zip(texts, starts, strict=True)]
            chunk = np.maximum(pad_rows(chunks, width + 1), 0), starts, counts
            arguments = self.pools, lanes, tables, *chunk
            self.compiler.start(*self._variant(programs.prefill, width), *arguments)
            self._start_steps()
            self.pools, lanes, done = self.call(programs.prefill, *arguments, variant=width)
            # One chunk runs while the next is launched. With more, Ctrl-C would go unheard.
            jax.block_until_ready(previous)
            previous, starts = done, starts + counts
        jax.block_until_ready(previous)
        return lanes

    def seat(self, admissions: Sequence[Admission | None], lanes: Caches) -> None:
        cache, state = lanes
        for group, each in enumerate(admissions):
            if each is not None and each.request.drafter is not None:
                state = self._restore(jax.tree.map(jnp.copy, state), each.request.drafter, group, 1)
                each.request.drafter = None
        rows = self._whole_rows(_fill_gaps(admissions), (cache, state))
        places = np.array([each.slot if each else PADDING for each in admissions], np.int32)
        self.slots = self.call(programs.seat, self.slots, rows, places)

    def advance(self, tables: np.ndarray, last_lengths: np.ndarray, until: np.ndarray) -> Any:
        """As `programs.advance`, whose last result it gives in NumPy."""
        self.pools, self.slots, report = self.call(
            programs.advance, self.pools, self.slots, tables, last_lengths, until
        )
        return meshes.to_host(report)

    def catch_up(self, requests: Sequence[Request | None], tables: np.ndarray) -> None:
        """Has the drafter of each slot read the tokens that came while it rested."""
        texts = [np.zeros(1, np.int32) if r is None else r.text for r in requests]
        ends = np.array([len(text) - 1 for text in texts], np.int32)
        # Even before it rested, it lacked the last two tokens.
        firsts = [r.length - r.num_unread - 2 if r and r.num_unread else 2**30 for r in requests]
        starts = np.clip(np.array(firsts, np.int32), 0, ends)
        while (counts := np.minimum(ends - starts, _CATCH_UP_CHUNK)).any():
            rows = [text[at:][:_CATCH_UP_CHUNK] for text, at in zip(texts, starts, strict=True)]
            chunks = np.maximum(pad_rows(rows, _CATCH_UP_CHUNK), 0), starts, counts
            self.pools, self.slots = self.call(
                programs.catch_up, self.pools, self.slots, tables, *chunks
            )
            jax.block_until_ready(self.slots.length)
            starts = starts + counts
        for request in filter(None, requests):
            request.num_unread = 0

    def remember(self, requests: Sequence[Request]) -> None:
        """Gives finished texts to a drafter that wants them."""
        drafter: Any = self.job.drafter
        if requests and hasattr(drafter, "remember"):
            for request in requests:
                drafter.remember(request.prompt, request.output)
            self.weights[len(self.leaves) :] = _placed(jax.tree.leaves(drafter), self.plan.mesh)

    def caches_of(self, slot: int) -> Caches:
        """That slot's own caches, from every group."""
        caches = self.slots.cache, self.slots.drafter
        if not jax.tree.leaves(caches):
            return caches
        places = np.full(self.num_groups, slot, np.int32)
        return self.call(programs.gather, caches, places, variant=1)

    def narrow(self, sources: list[int]) -> None:
        self.slots = self.call(programs.gather, self.slots, np.array(sources, np.int32), variant=2)

    def _overlaps_launches(self, target: Any, mesh: Mesh | None) -> bool:
        """It has been tried only on a single NVIDIA GPU."""
        is_nvidia = (devices.architecture_of(self.device) or "").startswith("sm_")
        return getattr(target, "has_parallel_branches", False) and is_nvidia and mesh is None

    def _start_steps(self) -> None:
        """The steps are traced and compiled while the first prompt's program compiles and runs."""
        if not self._has_started_steps:
            self._has_started_steps, count = True, len(self.slots.length)
            shapes = (count, self.table_width), (count,), (self.num_groups, 2)
            controls = [np.zeros(shape, np.int32) for shape in shapes]
            arguments = self.pools, self.slots, *controls
            self.compiler.start(*self._variant(programs.advance), *arguments)

    def _converted_rule(self) -> Converted:
        """The user's rule as it is now, so that none of the values that it reads can be stale."""
        _, describe, shared = self._variant(programs.describe_judging)
        tables = np.zeros((len(self.slots.length), self.table_width), np.int32)
        batch = describe.eval_shape(shared, self.pools, self.slots, tables)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)
        key = jax.eval_shape(lambda: jax.random.key(0, impl=self.plan.key_impl))
        with prefer(dict(self.plan.options).get("implementation")):
            return convert(self._method, key, *shapes)[0]

    def _on_devices(self, tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, _placed(leaves, self.plan.mesh))

    def _variant(self, program: Any, variant: int = 0) -> tuple[Hashable, Any, Any]:
        """A key for the compiler, the jitted function, and its first argument."""
        width = 0 if self.slots is None else len(self.slots.length)
        count = self.num_drafts if program is programs.advance else None
        key = program, variant, width, self.num_pages, count
        # Reading a prompt needs no processor or rule, and so is compiled once for all of them.
        shared = Shared(self.weights)
        if program not in _FOR_PROMPTS:
            shared = Shared(self.weights, self.processor, self._rule)
        return key, program(self.plan._replace(num_drafts=count)), shared

    def _begin(self, requests: Sequence[Request]) -> Caches:
        rows = self._rows(requests)
        return self.call(programs.begin, rows.tokens, rows.length)

    def _restore(self, lanes: Any, saved: Any, group: int, variant: int) -> Any:
        if not jax.tree.leaves(lanes):
            return lanes
        chosen = np.arange(self.num_groups) == group
        # A hollow cache notes its capacity, which may have been another when it was saved.
        saved = jax.tree.unflatten(jax.tree.structure(lanes), jax.tree.leaves(saved))
        return self.call(programs.restore, lanes, saved, chosen, variant=variant)

    def _whole_rows(self, requests: Sequence[Request], caches: Caches) -> State:
        rows = self._rows(requests)
        if has_state(self.processor) or has_state(rows.processor):
            rows = rows._replace(processor_state=self.call(programs.replay, rows))
        return rows._replace(cache=caches[0], drafter=caches[1])

    def _rows(self, requests: Sequence[Request]) -> Any:
        """The requests as a batched `State` without caches, whose keys are raw."""
        settings = jax.tree.map(lambda *rows: np.stack(rows), *(r.settings for r in requests))
        counts = [
            (r.length, len(r.prompt), r.budget - len(r.output), Finish.RUNNING) for r in requests
        ]
        columns: Any = np.array(counts, np.int32).T
        length, prompt_length, budget, finish = columns
        tokens: Any = pad_rows([request.text for request in requests], self.plan.capacity)
        return State(
            tokens=tokens,
            length=length,
            prompt_length=prompt_length,
            budget=budget,
            finish=finish,
            cache=None,
            drafter=None,
            **settings._asdict(),
        )

    def _place(self, page: jax.ShapeDtypeStruct) -> Any:
        """Where a pool lies: where the programs will leave it, or they would compile twice."""
        if (mesh := self.plan.mesh) is None:
            return self.device if any(w.committed for w in self.weights) else None
        heads = meshes.MODEL if self._splits_heads(page) else None
        return NamedSharding(mesh, P(meshes.BATCH, None, heads) if heads else P(meshes.BATCH))

    def _splits_heads(self, page: jax.ShapeDtypeStruct) -> bool:
        """A page of latents has no axis for heads, and every device holds all of it."""
        mesh = self.plan.mesh
        return mesh is not None and page.ndim == 3 and not page.shape[1] % mesh.shape[meshes.MODEL]


def _placed(leaves: list[Any], mesh: Mesh | None) -> list[Array]:
    return jax.device_put(leaves) if mesh is None else meshes.place(leaves, mesh)


def _fill_gaps(admissions: Sequence[Admission | None]) -> list[Request]:
    """A group that admits nothing goes through the motions with another's request."""
    some = next(each for each in admissions if each is not None)
    return [(each or some).request for each in admissions]


def _chunk_width(count: int, widths: Sequence[int]) -> int:
    """The widest chunk that pads no more than the narrowest would."""
    padded = count + -count % min(widths)
    return max(width for width in widths if width <= padded)
