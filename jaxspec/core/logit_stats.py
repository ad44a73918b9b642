"""Rows of logits and their softmax statistics.

Each block of `BLOCK` logits has a maximum and a sum of exponentials. These merge into the row's
log-sum-exp as in online softmax (Milakov and Gimelshein, "Online normalizer calculation for
softmax", 2018), so that any one probability follows without a pass over the row.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float, Int

from jaxspec.core.intrinsics import iota, load
from jaxspec.core.rng import BLOCK
from jaxspec.core.sampling_params import Sampling

Tables = dict[str, Any]  # shapes, arrays or refs
BLOCK_TABLES, FILTER_TABLES = ("block_max", "block_sumexp"), ("cuts", "totals")
WITHIN_BLOCK = 0, 2


class Rows(NamedTuple):
    """Rows of logits that share one `Sampling`, and the tables that kernels have filled in."""

    logits: Float[Array, "rows vocab"]
    sampling: Sampling
    block_max: Float[Array, "rows blocks"] | None = None  # each block's largest logit
    block_sumexp: Float[Array, "rows blocks"] | None = None  # of exp(logit - block_max), unfiltered
    cuts: Float[Array, " rows"] | None = None  # the lowest logit kept; None if no filter can be on
    totals: Float[Array, " rows"] | None = None  # of exp(logit - row_max), from the cut up
    samples: Any = None  # a token from each row

    @property
    def num_blocks(self) -> int:
        """Padded with empty blocks to a multiple of four, so that the tables load as vectors."""
        count = pl.cdiv(self.logits.shape[1], BLOCK)
        return count if count < 3 else count + -count % 4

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
    return along_row(blocks) * BLOCK + for_each(blocks, iota(BLOCK))


def striped_ids(blocks: Int[Array, " n"], width: int) -> Int[Array, "stripes*n width"]:
    """The blocks' ids, cut into stripes so narrow that each block stays within one warp."""
    stripes = iota(BLOCK // width)[:, None] + (blocks * (BLOCK // width))[None]
    return stripes.ravel()[:, None] * width + iota(width)[None]


def by_block(tile: Float[Array, "stripes*n width"]) -> Float[Array, "stripes n width"]:
    """Reshapes a tile read at `striped_ids`, so that the axes `WITHIN_BLOCK` span one block."""
    return tile.reshape(BLOCK // tile.shape[1], -1, tile.shape[1])


def along_row(values: Array) -> Array:
    """Lines up one value per row with a tile of those rows."""
    return values[..., None] if values.ndim else values


def for_each(rows: Array, columns: Array) -> Array:
    """Lines up columns that all of `rows` share with a tile of those rows."""
    return jnp.expand_dims(columns, range(rows.ndim))


def is_bad_row(logits: Float[Array, "rows vocab"]) -> Bool[Array, " rows"]:
    """Whether each row holds NaN, +inf or nothing finite."""
    return ~(jnp.all(logits < math.inf, axis=1) & jnp.any(logits > -math.inf, axis=1))
