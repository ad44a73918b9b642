"""What a sequence's caches are like, found by tracing the models."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from jaxspec.engine import programs
from jaxspec.engine.compilation import Kinds
from jaxspec.engine.programs import Plan, Pools, Shared
from jaxspec.ops.attention.kv_cache import KVCache
from jaxspec.ops.attention.paged_cache import is_paged
from jaxspec.protocols import HeadState, traits
from jaxspec.utils import meshes
from jaxspec.utils.devices import bytes_of


class Footprint(NamedTuple):
    """At some capacity.

    Attributes:
        pages: The shapes of one page of each pool.
        own: The shapes and types of what a slot has to itself.
        lookahead: How far past its text a step may write.
        is_paged: Whether reading a text needs nothing but its pages, so that it can be many rows.
        has_keys: Whether any pages hold keys and values.
        is_packed: Whether it is paged and they all do, so that a row can be one token.
    """

    pages: Pools
    own: list[Any]
    slot_bytes: int
    lookahead: int
    is_target_paged: bool
    is_paged: bool
    has_keys: bool
    is_packed: bool


@functools.lru_cache(64)
def footprint(plan: Plan, kinds: Kinds, jax_settings: Hashable) -> Footprint:
    weights: Any = [
        jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak, sharding=sharding)
        for shape, dtype, is_weak, sharding in kinds
    ]
    target, drafter = jax.tree.unflatten(plan.structure, weights)
    pools, caches, drafts = programs.describe.jitted(plan).eval_shape(Shared(weights))
    cache, state = caches
    paged = [x for x in jax.tree.leaves(caches, is_leaf=is_paged) if is_paged(x)]
    is_target_paged = any(map(is_paged, jax.tree.leaves(cache, is_leaf=is_paged)))
    carried = jax.tree.leaves((cache, state.cache if isinstance(state, HeadState) else state))
    only_pages = is_target_paged and not carried and traits(target, drafter).max_rollback is None
    return Footprint(
        pages=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), pools),
        own=[(x.shape, x.dtype) for x in jax.tree.leaves(caches)],
        slot_bytes=bytes_of(caches) // (plan.mesh.shape[meshes.BATCH] if plan.mesh else 1),
        lookahead=drafter.lookahead if drafts is None else drafts.shape[1],
        is_target_paged=is_target_paged,
        is_paged=only_pages,
        has_keys=any(isinstance(each, KVCache) for each in paged),
        is_packed=only_pages and all(isinstance(each, KVCache) for each in paged),
    )
