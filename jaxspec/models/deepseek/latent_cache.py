"""The latents that sparse attention reads, stored as DeepSeek stores them, and their index keys."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxspec.core.indexing import take
from jaxspec.core.paging import Pages
from jaxspec.core.rows import Rows
from jaxspec.ops.attention.paged_cache import PAGE_SIZE, PagedCache
from jaxspec.ops.sparse.attention_pools import attend_to_pools
from jaxspec.ops.sparse.index_cache import IndexCache
from jaxspec.ops.sparse.row_write import write_rows

# Split-KV sizes its splits for one sequence, which is too fine for a batch of decoding steps. These
# take a few splits, of a size within bounds.
_FEW_TOKENS, _SPLITS, _SPLIT_SIZES = 16, 5, (128, 320)


def attend(q: Float[Array, "T H D"], pools: list[Rows], lists: list[Array], **options: Any) -> Any:
    """`attend_to_pools`, with the same rounding in a speculative step as in a plain one."""
    size = int(np.clip(sum(each.shape[1] for each in lists) // _SPLITS, *_SPLIT_SIZES))
    split_size = size if len(q) <= _FEW_TOKENS else None
    return attend_to_pools(q, pools, lists, split_size=split_size, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LatentCache(PagedCache):
    """A row for each token, or for each run of them, in the page of the run's last token.

    Attributes:
        rows: Each array is [pages, rows in a page, channels].
        index_keys: In the same slots, if the layer has an indexer.
    """

    rows: Rows
    index_keys: IndexCache | None
    table: Int[Array, " N"] | None
    capacity: int = dataclasses.field(metadata={"static": True})

    @property
    def pool(self) -> Rows:
        """The rows, by slot."""
        return jax.tree.map(lambda array: lax.collapse(array, 0, 2), self.rows)

    @property
    def pages(self) -> Pages:
        return Pages(self.page_table, *self.rows.codes.shape[:2])

    def slots_of(self, positions: Int[Array, "*n"]) -> Int[Array, "*n"]:
        """Of the rows that end with these tokens; -1 for -1."""
        return self.pages.slots_of(take, positions // (PAGE_SIZE // self.pages.size))

    def write(self, positions: Int[Array, " n"], values: Float[Array, "n D"]) -> Self:
        slots = self.slots_of(positions)
        pool = write_rows(self.pool, slots, values, shared=self.table is not None)
        rows = jax.tree.map(lambda new, old: new.reshape(old.shape), pool, self.rows)
        return dataclasses.replace(self, rows=rows)
