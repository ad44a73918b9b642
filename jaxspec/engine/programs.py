"""The engine's compiled programs.

A slot is one sequence's `State` in a batch of them. Its `PagedCache`s are hollow: their pages lie
in pools that all slots share, and a program attaches the pools and a page table to each. While a
prompt is read, the caches that are not in pages lie in a lane, so that prefill is compiled once
for any number of slots. Each group of devices along a mesh's "batch" axis has its own of all these.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Int

from jaxspec.core.indexing import PADDING, take
from jaxspec.core.sampling_params import Sampling
from jaxspec.core.sharing import CASCADE_AXES, Cascade, Runs, Sharing
from jaxspec.decoding.lengths import Resting, or_no_drafter, with_length
from jaxspec.decoding.prefill import read_chunk
from jaxspec.decoding.processing import state_after
from jaxspec.decoding.state import Finish, Info, State
from jaxspec.decoding.step import decode_step, processed, propose, read_draft
from jaxspec.dispatch import prefer
from jaxspec.engine.packing import Chunk
from jaxspec.ops.attention.paged_cache import PagedCache, is_paged
from jaxspec.processors import chain
from jaxspec.protocols import AcceptanceRule, Processor, traits
from jaxspec.utils import meshes

# The most steps in one run of the device's loop.
MOST_STEPS = 128

# On a GPU, XLA would join the weights of q, k and v anew in every call, to multiply them by a
# kernel that is slower than cuBLAS and takes seconds to tune.
COMPILER_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0, "xla_gpu_enable_triton_gemm": False}
# Tuning cuBLAS finds nothing faster than its own choices, and needs memory that the pools have.
COMPILER_OPTIONS["xla_gpu_autotune_level"] = 0
# Independent launches overlap, which is a gain only where many are too small to fill the GPU.
CONCURRENT_OPTIONS = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}

Pools = list[dict[str, Any]]
Caches = tuple[Any, Any]  # the target's cache, and the drafter's state


class Shared(NamedTuple):
    """What every group of devices has. `rule` is the user's, in place of the plan's method."""

    weights: list[Array]
    processor: Processor | None = None
    rule: AcceptanceRule | None = None


class Plan(NamedTuple):
    """Everything, apart from shapes, that the programs are compiled for."""

    structure: Any  # of (target, drafter)
    mesh: Mesh | None
    options: tuple[tuple[str, Any], ...]  # for `decode_step`
    is_concurrent: bool
    capacity: int = 1
    key_impl: Any = None
    is_packed: bool = False  # as in `Footprint`
    num_drafts: int | None = None  # in place of the drafter's own


class Program(NamedTuple):
    jitted: Callable[[Plan], Any]
    decodes: bool


def count_pages_in(pools: Pools) -> int:
    return len(jax.tree.leaves(pools[0])[0]) if pools else 0


def program(*donated: int, decodes: bool = False) -> Callable[[Callable[..., Any]], Program]:
    """Compiles `function(models, *arguments)`, which takes one group's part of each argument.

    The compiled function first takes a `Shared`. Only one that `decodes` is given the processor
    and the rule, so that the others are compiled once for all of those.
    """

    def decorate(function: Callable[..., Any]) -> Program:
        @functools.lru_cache(64)
        def for_plan(plan: Plan) -> Any:
            def on_group(shared: Shared, *arguments: Any) -> Any:
                target, drafter = jax.tree.unflatten(plan.structure, shared.weights)
                if (count := plan.num_drafts) is not None:
                    drafter = with_length(drafter, count) if count else Resting(drafter)
                options = dict(plan.options, **({"method": shared.rule} if shared.rule else {}))
                models = Models(target, or_no_drafter(drafter), shared.processor, plan, options)
                with prefer(options.get("implementation")):
                    return function(models, *arguments)

            def run(shared: Shared, *arguments: Any) -> Any:
                return meshes.over_batch(on_group, plan.mesh, shared)(*arguments)

            run.__name__ = function.__name__
            options = COMPILER_OPTIONS | (CONCURRENT_OPTIONS if plan.is_concurrent else {})
            return jax.jit(run, donate_argnums=donated, compiler_options=options)

        return Program(for_plan, decodes)

    return decorate


class Models(NamedTuple):
    target: Any
    drafter: Any
    processor: Processor | None
    plan: Plan
    options: dict[str, Any]  # for `decode_step`

    @property
    def is_incremental(self) -> bool:
        return traits(self.target, self.drafter).is_incremental

    def processor_of(self, slot: State) -> Processor | None:
        """The engine's, and then the request's own."""
        both = [each for each in (self.processor, slot.processor) if each is not None]
        return chain(*both) if len(both) == 2 else next(iter(both), None)

    def empty_caches(self, tokens: Int[Array, " capacity"], length: Int[Array, ""]) -> Caches:
        """The caches that can be paged have a table, of no pages. Another drafter's are its own."""

        def paged(cache: Any) -> Any:
            table = jnp.zeros(0, jnp.int32)
            return _map_paged(lambda each: each.with_pools({}, table), cache)

        capacity = self.plan.capacity
        if self.is_incremental:
            state = paged(self.drafter.init_cache(capacity))
        else:
            state = self.drafter.init(jnp.maximum(tokens, 0), length, capacity)
        return paged(self.target.init_cache(capacity)), state

    def over_slots(
        self,
        function: Callable[..., Any],
        pools: Pools,
        slots: State,
        tables: Array,
        *rest: Any,
        cascade: Cascade | None = None,
    ) -> tuple[Pools, State, Any]:
        """Maps a function from a whole `State`, and perhaps more, to a `State` and a result."""

        def one(slot: State, table: Array, shared: Cascade | None, *rest: Any) -> Any:
            key = jax.random.wrap_key_data(slot.key, impl=self.plan.key_impl)
            state = attach(slot, pools, table, shared)
            state = state._replace(key=key, processor=self.processor_of(slot))
            state, result = function(state, *rest)
            return *detach(state._replace(key=slot.key, processor=slot.processor)), result

        axes = 0, 0, cascade and CASCADE_AXES, *[0] * len(rest)
        return jax.vmap(one, axes, out_axes=(None, 0, 0))(slots, tables, cascade, *rest)


def attach[T](hollow: T, pools: Pools, table: Int[Array, " N"], sharing: Sharing | None) -> T:
    each = iter(pools)

    def fill(cache: PagedCache) -> PagedCache:
        if jax.tree.leaves(cache):
            return cache
        return cache.with_pools(next(each), table).with_sharing(sharing)

    return _map_paged(fill, hollow)


def detach[T](whole: T) -> tuple[Pools, T]:
    pools = []

    def hollow_out(cache: PagedCache) -> PagedCache:
        if cache.table is None:
            return cache
        pools.append(cache.pools)
        return cache.with_pools(dict.fromkeys(cache.pools), None).with_sharing(None)

    hollow = _map_paged(hollow_out, whole)
    return pools, hollow


@program()
def describe(models: Models) -> tuple[Pools, Caches, Array | None]:
    """Only ever traced: the shapes of the pools, of a slot's own caches and of a draft."""
    text = jnp.zeros(models.plan.capacity, jnp.int32), jnp.int32(1)
    pools, caches = detach(models.empty_caches(*text))
    drafts = None
    if not models.is_incremental:
        key = jax.random.key(0, impl=models.plan.key_impl)
        sampling = jax.tree.map(jnp.asarray, Sampling().broadcast())
        drafts = models.drafter.propose(key, caches[1], *text, sampling, None)[0].tokens
        drafts = jnp.asarray(drafts)
    return jax.tree.map(lambda x: jnp.asarray(x)[None], (pools, caches, drafts))


@program(decodes=True)
def describe_judging(models: Models, pools: Pools, slots: State, tables: Array) -> Any:
    """Only ever traced: the shapes of what an acceptance rule takes after its key."""

    def one(state: State) -> tuple[State, Any]:
        state, draft = propose(models.target, models.drafter, state, "auto", None)
        state, logits, _ = read_draft(models.target, models.drafter, state, draft)
        return state, (draft, processed(models.target, state, draft, logits), state.sampling)

    return models.over_slots(one, pools, slots, tables)[2]


@program()
def begin(models: Models, tokens: Int[Array, "1 capacity"], lengths: Int[Array, " 1"]) -> Caches:
    caches = detach(models.empty_caches(tokens[0], lengths[0]))[1]
    return jax.tree.map(lambda x: jnp.asarray(x)[None], caches)


@program(decodes=True)
def complete(models: Models, rows: State, lanes: Caches, places: Int[Array, " n"]) -> State:
    """Gives rows their lanes' caches, and their processors' states after any earlier output."""
    states = jax.vmap(lambda row: state_after(models.processor_of(row), row.context))(rows)
    cache, drafter = _rows_of(lanes, places)
    return rows._replace(cache=cache, drafter=drafter, processor_state=states)


@program()
def gather[T](_: Models, batch: T, places: Int[Array, " n"]) -> T:
    return _rows_of(batch, places)


@program(1)
def scatter[T](_: Models, batch: T, rows: T, places: Int[Array, " n"]) -> T:
    return _with_rows(batch, rows, places)


@program(1)
def copy_pages(_: Models, pools: Pools, sources: Int[Array, " n"], places: Array) -> Pools:
    return _with_rows(pools, _rows_of(pools, sources), places)


@program(1, 2)
def read(
    models: Models, pools: Pools, lanes: Caches, tables: Int[Array, "lanes N"], chunk: Chunk
) -> tuple[Pools, Caches, Array]:
    """Has the target and the drafter read a chunk. The last result is there to wait on."""
    return _read(models, pools, lanes, tables, chunk, with_target=True)


@program(1, 2)
def catch_up(
    models: Models, pools: Pools, slots: Caches, tables: Int[Array, "slots N"], chunk: Chunk
) -> tuple[Pools, Caches, Array]:
    """`read`, for a drafter alone that has rested."""
    return _read(models, pools, slots, tables, chunk, with_target=False)


def _read(
    models: Models, pools: Pools, lanes: Caches, tables: Array, chunk: Chunk, with_target: bool
) -> tuple[Pools, Caches, Array]:
    """Each layer writes every row's keys before any row attends, so a prompt can be many rows."""
    runs = Runs(chunk.firsts, chunk.counts) if models.plan.is_packed else None

    def one(hollow: Caches, lane: Array, tokens: Array, *span: Array) -> tuple[Pools, Caches]:
        cache, state = attach(hollow, pools, take(tables, lane, fill=PADDING), runs)
        if with_target:
            cache, state = read_chunk(models.target, models.drafter, (cache, state), tokens, *span)
        if models.is_incremental:
            state = models.drafter.prefill(state, tokens[:-1], *span)
        return detach((cache, state))

    rows = _rows_of(lanes, chunk.lanes), chunk.lanes, chunk.tokens, chunk.starts, chunk.num_valid
    pools, caches = jax.vmap(one, out_axes=(None, 0))(*rows)
    is_last = jnp.arange(len(chunk.lanes)) + 1 == take(chunk.firsts + chunk.counts, chunk.lanes)
    lanes = _with_rows(lanes, caches, jnp.where(is_last, chunk.lanes, PADDING))
    return pools, lanes, chunk.starts[:1] + 1


class Visit(NamedTuple):
    """What the device's loop is to do. A row of it is a slot, or else vacant.

    Attributes:
        places: Each row's slot, or -1. None if every slot is a row, in its order.
        last_lengths: The loop ends before a row steps from a longer text. 0 if it is vacant.
        until: It also ends after this many steps, or when no more than this many rows run.
    """

    places: Int[Any, " rows"] | None
    tables: Int[Any, "rows N"]
    last_lengths: Int[Any, " rows"]
    until: Int[Any, "1 2"]
    cascade: Cascade | None


@program(1, 2, decodes=True)
def advance(
    models: Models, pools: Pools, slots: State, visit: Visit
) -> tuple[Pools, State, tuple[Info, Array, Array]]:
    """Gives the pools and the slots; then each row's steps, how many it took, and its `Finish`."""
    (num_steps, fewest), vacant = visit.until[0], visit.last_lengths == 0
    rows = slots if visit.places is None else _rows_of(slots, visit.places)
    rows = rows._replace(
        finish=jnp.where(vacant, Finish.CANCELLED.value, rows.finish),
        length=jnp.where(vacant, 1, rows.length),
    )
    one = functools.partial(decode_step, models.target, models.drafter, **models.options)
    step = jax.jit(lambda *both: models.over_slots(one, *both, visit.tables, cascade=visit.cascade))

    def goes_on(carry: Any) -> Array:
        number, _, rows, _, _ = carry
        running = rows.finish == Finish.RUNNING.value
        have_room = jnp.all(~running | (rows.length <= visit.last_lengths))
        return (number < num_steps) & (jnp.sum(running) > fewest) & have_room

    def take_step(carry: Any) -> Any:
        number, pools, rows, steps, counts = carry
        counts += rows.finish == Finish.RUNNING.value
        pools, rows, info = step(pools, rows)
        steps = jax.tree.map(lambda old, new: old.at[:, number].set(new), steps, info)
        return number + 1, pools, rows, steps, counts

    steps = jax.tree.map(
        lambda x: jnp.zeros((len(vacant), MOST_STEPS, *x.shape[1:]), x.dtype),
        step.eval_shape(pools, rows)[2],
    )
    start = jnp.int32(0), pools, rows, steps, jnp.zeros_like(visit.last_lengths)
    _, pools, rows, steps, counts = lax.while_loop(goes_on, take_step, start)
    slots = rows if visit.places is None else _with_rows(slots, rows, visit.places)
    return pools, slots, (steps, counts, rows.finish)


def _rows_of[T](batch: T, places: Int[Array, " n"]) -> T:
    return jax.tree.map(lambda x: x.at[places].get(mode="clip", wrap_negative_indices=False), batch)


def _with_rows[T](batch: T, rows: T, places: Int[Array, " n"]) -> T:
    """A place of -1 takes nothing."""
    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    return jax.tree.map(lambda old, new: old.at[places].set(new, **options), batch, rows)


def _map_paged[T](function: Callable[[Any], Any], tree: T) -> T:
    return jax.tree.map(lambda x: function(x) if is_paged(x) else x, tree, is_leaf=is_paged)
