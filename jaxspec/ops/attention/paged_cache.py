"""What the engine needs of a cache in order to keep it in pages that all sequences share."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from jaxspec.core.sharing import Sharing

PAGE_SIZE = 64


def count_pages(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


class PagedCache:
    """A dataclass whose other fields are pools: arrays with a page for every 64 tokens.

    A page may depend on no token after its last, since texts that start alike share it.

    Attributes:
        table: The sequence's pages in pools that are shared. None if it has them all, in order.
        capacity: The most tokens that the sequence holds.
    """

    table: Int[Array, " N"] | None
    capacity: int

    @property
    def pools(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("table", "capacity", "sharing")}

    def with_pools(self, pools: dict[str, Any], table: Int[Array, " N"] | None) -> Self:
        return dataclasses.replace(self, **pools, table=table)  # type: ignore[type-var]

    def with_sharing(self, sharing: Sharing | None) -> Self:
        """A cache whose attention can read common keys once keeps this for it."""
        return self

    @property
    def page_table(self) -> Int[Array, " N"]:
        if self.table is not None:
            return self.table
        return jnp.arange(len(jax.tree.leaves(self.pools)[0]), dtype=jnp.int32)


def is_paged(node: Any) -> bool:
    return isinstance(node, PagedCache)
