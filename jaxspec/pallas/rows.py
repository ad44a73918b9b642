"""Rows of logits, with the tables that the kernels keep about them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jaxspec.pallas.lowering import iota, load
from jaxspec.rules.distribution import Sampling
from jaxspec.rules.noise import BLOCK

Tables = dict[str, Any]  # shapes, arrays or refs
BLOCK_TABLES, FILTER_TABLES = ("peaks", "masses"), ("cuts", "totals")


class Rows(NamedTuple):
    """Rows of logits that share one `Sampling`, and what the survey has found in them."""

    logits: Float[Array, "rows vocab"]
    sampling: Sampling
    peaks: Float[Array, "rows blocks"] | None = None  # each block's largest logit
    masses: Float[Array, "rows blocks"] | None = None  # unfiltered, relative to the block's peak
    cuts: Float[Array, " rows"] | None = None  # None when no filter can be on
    totals: Float[Array, " rows"] | None = None  # from the cut up, relative to the row's peak
    samples: Any = None  # a token from each row

    @property
    def num_blocks(self) -> int:
        return pl.cdiv(self.logits.shape[1], BLOCK)

    def tables(self, names: Sequence[str], depth: int | None = None) -> Tables:
        """The shapes of the named tables, for the first `depth` rows."""
        rows = min(depth or len(self.logits), len(self.logits))
        return {
            name: jax.ShapeDtypeStruct(
                (rows, self.num_blocks) if name in BLOCK_TABLES else (rows,),
                jnp.int32 if name == "samples" else jnp.float32,
            )
            for name in names
        }

    def load_logits(self, row: Int[Array, "..."], ids: Int[Array, "..."]) -> Float[Array, "..."]:
        return load(self.logits, row, ids, fill=-math.inf).astype(jnp.float32)

    def load_cut(self, row: Int[Array, "..."]) -> Float[Array, "..."] | None:
        return None if self.cuts is None else load(self.cuts, row)

    def tile_blocks(self, tile_size: int) -> Int[Array, " blocks"]:
        """The blocks of the first tile, which is no larger than a row needs."""
        return iota(min(tile_size // BLOCK, self.num_blocks))


def block_ids(blocks: Int[Array, "*n"]) -> Int[Array, "*n block"]:
    """The token ids in a block, or in each of several."""
    return along_row(blocks) * BLOCK + iota(BLOCK)


def along_row(values: Array) -> Array:
    """Lines up one value per row with a tile of those rows."""
    return values[..., None] if values.ndim else values
