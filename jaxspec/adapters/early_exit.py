"""An adapted model's first layers. They are cut out of its trace, so its code need not change."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from jaxspec.adapters.windows import Reading


def exit_early(
    count: int,
    read: Callable[..., Reading],
    read_out: Callable[[Array], Array],
    cache: Any,
    *rest: Any,
) -> Reading:
    """XLA drops the later layers, once neither the logits nor the cache depend on them."""
    arrays, structure = jax.tree.flatten(cache)
    traced = jax.make_jaxpr(lambda cache: read(cache, *rest).hidden[count])(cache)
    is_read = dce_jaxpr(traced.jaxpr, [True])[1]
    _, written, hidden = read(cache, *rest)
    kept = zip(jax.tree.leaves(written), arrays, is_read, strict=True)
    cache = jax.tree.unflatten(structure, [new if early else old for new, old, early in kept])
    return Reading(read_out(hidden[count]), cache, hidden[: count + 1])
