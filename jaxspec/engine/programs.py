"""The compiled programs behind `generate`.

A slot is one sequence's `State` in a batch of them. Its `PagedCache`s are hollow: their pages lie
in pools that all slots share, and a program attaches the pools and a page table to each. A prompt
is read outside the slots, in a lane, so that prefill is compiled once for any batch size. There
is a lane for each group of devices along a mesh's "batch" axis.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Bool, Int

from jaxspec.decoding.lengths import Resting, or_no_drafter, with_length
from jaxspec.decoding.prefill import read_chunk
from jaxspec.decoding.processing import state_after
from jaxspec.decoding.state import Finish, Info, State
from jaxspec.decoding.step import decode_step, processed, propose, read_draft
from jaxspec.dispatch import prefer
from jaxspec.ops.attention.paged_cache import PagedCache, is_paged
from jaxspec.protocols import AcceptanceRule, Processor
from jaxspec.utils import meshes

# The most steps in one run of the device's loop.
MOST_STEPS = 64

# On a GPU, XLA would join the weights of q, k and v anew in every call, to multiply them by a
# kernel that is slower than cuBLAS and takes seconds to tune.
COMPILER_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0, "xla_gpu_enable_triton_gemm": False}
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
    capacity: int
    key_impl: Any
    mesh: Mesh | None
    options: tuple[tuple[str, Any], ...]  # for `decode_step`
    is_concurrent: bool
    num_drafts: int | None = None  # in place of the drafter's own


def is_incremental(drafter: Any) -> bool:
    return hasattr(drafter, "prefill")


def count_pages_in(pools: Pools) -> int:
    return len(jax.tree.leaves(pools[0])[0]) if pools else 0


def program(*donated: int) -> Callable[[Callable[..., Any]], Any]:
    """Compiles `function(models, *arguments)`, which takes one group's part of each argument.

    The compiled function first takes a `Shared`.
    """

    def decorate(function: Callable[..., Any]) -> Any:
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

        return for_plan

    return decorate


class Models(NamedTuple):
    target: Any
    drafter: Any
    processor: Processor | None
    plan: Plan
    options: dict[str, Any]  # for `decode_step`

    def processor_of(self, slot: State) -> Processor | None:
        return slot.processor if self.processor is None else self.processor

    def empty_caches(self, tokens: Int[Array, " capacity"], length: Int[Array, ""]) -> Caches:
        """The caches that can be paged have a table, of no pages. Another drafter's are its own."""

        def paged(cache: Any) -> Any:
            table = jnp.zeros(0, jnp.int32)
            return _map_paged(lambda each: each.with_pools({}, table), cache)

        capacity = self.plan.capacity
        if is_incremental(self.drafter):
            state = paged(self.drafter.init_cache(capacity))
        else:
            state = self.drafter.init(jnp.maximum(tokens, 0), length, capacity)
        return paged(self.target.init_cache(capacity)), state

    def over_slots(
        self, function: Callable[..., Any], pools: Pools, slots: State, tables: Array, *rest: Any
    ) -> tuple[Pools, State, Any]:
        """Maps a function from a whole `State`, and perhaps more, to a `State` and a result."""

        def one(slot: State, table: Array, *rest: Any) -> Any:
            key = jax.random.wrap_key_data(slot.key, impl=self.plan.key_impl)
            state = attach(slot, pools, table)._replace(key=key, processor=self.processor_of(slot))
            state, result = function(state, *rest)
            return *detach(state._replace(key=slot.key, processor=slot.processor)), result

        return jax.vmap(one, out_axes=(None, 0, 0))(slots, tables, *rest)


def attach[T](hollow: T, pools: Pools, table: Int[Array, " N"]) -> T:
    each = iter(pools)
    return _map_paged(
        lambda cache: cache if jax.tree.leaves(cache) else cache.with_pools(next(each), table),
        hollow,
    )


def detach[T](whole: T) -> tuple[Pools, T]:
    pools = []

    def hollow_out(cache: PagedCache) -> PagedCache:
        if cache.table is None:
            return cache
        pools.append(cache.pools)
        return cache.with_pools(dict.fromkeys(cache.pools), None)

    hollow = _map_paged(hollow_out, whole)
    return pools, hollow


@program()
def describe(models: Models, slots: State) -> tuple[Pools, Caches, Array | None]:
    """Only ever traced: the shapes of the pools, of a slot's own caches and of a draft."""
    row = jax.tree.map(lambda x: x[0], slots)
    pools, caches = detach(models.empty_caches(row.tokens, row.length))
    drafts = None
    if not is_incremental(models.drafter):
        key = jax.random.wrap_key_data(row.key, impl=models.plan.key_impl)
        text = row.tokens, row.length, row.sampling
        drafts = jnp.asarray(models.drafter.propose(key, caches[1], *text, None)[0].tokens)
    return jax.tree.map(lambda x: jnp.asarray(x)[None], (pools, caches, drafts))


@program()
def describe_judging(models: Models, pools: Pools, slots: State, tables: Array) -> Any:
    """Only ever traced: the shapes of what an acceptance rule takes after its key."""

    def one(state: State) -> tuple[State, Any]:
        state, draft = propose(models.target, models.drafter, state, "auto", None)
        state, logits, _ = read_draft(models.target, models.drafter, state, draft)
        return state, (draft, processed(models.target, state, draft, logits), state.sampling)

    return models.over_slots(one, pools, slots, tables)[2]


@program()
def begin(models: Models, tokens: Int[Array, "lanes capacity"], lengths: Array) -> Caches:
    return jax.vmap(lambda *text: detach(models.empty_caches(*text))[1])(tokens, lengths)


@program()
def replay(models: Models, lanes: State) -> Any:
    """The processor's state after each text, which has output if it was set aside."""
    return jax.vmap(lambda lane: state_after(models.processor_of(lane), lane.context))(lanes)


@program(1)
def restore(_: Models, lanes: Any, saved: Any, chosen: Bool[Array, " 1"]) -> Any:
    return jax.tree.map(lambda new, old: jnp.where(chosen[0], old, new), lanes, saved)


@program(1)
def copy_page(_: Models, pools: Pools, pairs: Int[Array, "1 2"]) -> Pools:
    return jax.tree.map(lambda pool: pool.at[pairs[0, 1]].set(pool[pairs[0, 0]]), pools)


@program(1, 2)
def prefill(
    models: Models, pools: Pools, lanes: Caches, tables: Array, tokens: Array, *span: Array
) -> tuple[Pools, Caches, Array]:
    """Reads a chunk; `span` is its start and `num_valid`. The last result is there to wait on."""

    def one(hollow: Caches, table: Array, tokens: Array, *span: Array) -> tuple[Pools, Caches]:
        caches = attach(hollow, pools, table)
        cache, state = read_chunk(models.target, models.drafter, caches, tokens, *span)
        if is_incremental(models.drafter):
            state = models.drafter.prefill(state, tokens[:-1], *span)
        return detach((cache, state))

    pools, caches = one(*jax.tree.map(lambda x: x[0], (lanes, tables, tokens, *span)))
    return pools, jax.tree.map(lambda x: x[None], caches), span[0] + span[1]


@program(1, 2)
def catch_up(
    models: Models, pools: Pools, slots: State, tables: Array, *chunks: Array
) -> tuple[Pools, State]:
    """Shows each slot's drafter some tokens; `chunks` are those, their starts and `num_valid`."""

    def one(state: State, *chunk: Array) -> tuple[State, None]:
        return state._replace(drafter=models.drafter.prefill(state.drafter, *chunk)), None

    return models.over_slots(one, pools, slots, tables, *chunks)[:2]


@program(1)
def seat(_: Models, slots: State, lanes: State, places: Int[Array, " 1"]) -> State:
    """A place of -1 seats nothing."""
    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    return jax.tree.map(lambda old, new: old.at[places].set(new, **options), slots, lanes)


@program()
def gather[T](_: Models, rows: T, places: Int[Array, " n"]) -> T:
    return jax.tree.map(lambda x: x.at[places].get(mode="clip"), rows)


@program(1, 2)
def advance(
    models: Models,
    pools: Pools,
    slots: State,
    tables: Int[Array, "slots N"],
    last_lengths: Int[Array, " slots"],
    until: Int[Array, "1 2"],
) -> tuple[Pools, State, tuple[Info, Array, Array]]:
    """Steps until a slot passes its last length, which is 0 if it is vacant, or `until` says.

    That is a number of steps, and a number of slots that are still running.

    Returns:
        The pools and the slots; then each slot's steps, how many it took, and its `Finish`.
    """
    (num_steps, fewest), vacant = until[0], last_lengths == 0
    slots = slots._replace(
        finish=jnp.where(vacant, Finish.CANCELLED.value, slots.finish),
        length=jnp.where(vacant, 1, slots.length),
    )
    one = functools.partial(decode_step, models.target, models.drafter, **models.options)
    step = jax.jit(lambda pools, slots: models.over_slots(one, pools, slots, tables))

    def goes_on(carry: Any) -> Array:
        number, _, slots, _, _ = carry
        running = slots.finish == Finish.RUNNING.value
        have_room = jnp.all(~running | (slots.length <= last_lengths))
        return (number < num_steps) & (jnp.sum(running) > fewest) & have_room

    def take_step(carry: Any) -> Any:
        number, pools, slots, steps, counts = carry
        counts += slots.finish == Finish.RUNNING.value
        pools, slots, info = step(pools, slots)
        steps = jax.tree.map(lambda old, new: old.at[:, number].set(new), steps, info)
        return number + 1, pools, slots, steps, counts

    steps = jax.tree.map(
        lambda x: jnp.zeros((len(vacant), MOST_STEPS, *x.shape[1:]), x.dtype),
        step.eval_shape(pools, slots)[2],
    )
    start = jnp.int32(0), pools, slots, steps, jnp.zeros_like(last_lengths)
    _, pools, slots, steps, counts = lax.while_loop(goes_on, take_step, start)
    return pools, slots, (steps, counts, slots.finish)


def _map_paged[T](function: Callable[[PagedCache], Any], tree: T) -> T:
    return jax.tree.map(lambda x: function(x) if is_paged(x) else x, tree, is_leaf=is_paged)
