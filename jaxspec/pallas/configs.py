"""Launch sizes. Those that depend on the batch change no sequence's rounding."""

import math
from typing import NamedTuple

from jax import Array
from jax.experimental import pallas as pl

from jaxspec.core.rows import Rows
from jaxspec.utils.devices import is_before_ampere, shared_memory_limit


class Size(NamedTuple):
    """How many entries of a row a program holds at once, and the warps that share them."""

    tile: int
    num_warps: int


SOFTMAX_STATS = Size(tile=4096, num_warps=4)
FILTER = Size(tile=32768, num_warps=16)
SHORTLIST_LANES = 4096
COUNTED_VALUES = 1024
DRAW_WARPS = 4
RATIO_WARPS = 8
GUMBEL_BLOCKS, GUMBEL_STRIPE = 8, 256
PATH = Size(tile=32768, num_warps=16)
WALK = Size(tile=8192, num_warps=16)
QUANTIZE = Size(tile=2048, num_warps=4)
ROTATE = Size(tile=1024, num_warps=4)

# From this many logits in a batch, skipping rows saves more than the extra launches cost.
TWO_STAGES_FROM = 2**25
# Many of a second stage's programs have nothing to read, so each takes several tiles.
LATER_TILES = 2


def stats_stripe(vocab_size: int) -> int:
    """Rows that are out of alignment load a logit at a time, so a warp spans fewer."""
    return 32 if vocab_size % 8 else 128


def first_stage(num_logits: int, num_rows: int) -> int | None:
    """How many of a chain's rows are judged before the rest are read; None to read all at once."""
    return -(-num_rows // 3) if num_rows > 2 and num_logits >= TWO_STAGES_FROM else None


class MatrixSize(NamedTuple):
    """For kernels that multiply a tile of keys by queries which stay in shared memory."""

    keys: int
    query_bytes: int
    num_warps: int
    num_stages: int


SCORES = MatrixSize(keys=64, query_bytes=16384, num_warps=4, num_stages=3)
LARGE_SCORING = 2**16  # products, each of a tile of keys and a group of queries
SCORES_REREAD = 4096


class ScorePlan(NamedTuple):
    """A program's tiles of keys, and the groups of queries by which it multiplies each."""

    tiles: int
    products: int


def has_room_for_two_products(q: Array) -> bool:
    """With DeepSeek's FP8 queries, three such programs just fit in Hopper's registers."""
    return q.dtype.itemsize == 1 and q.shape[1:] == (64, 128)


def score_plan(batch: int, tiles: int, groups: int, together: int, may_pair: bool) -> ScorePlan:
    """More work for a program spreads the cost of its loads, and less fills the chip."""
    total = batch * tiles * groups
    is_large = total >= LARGE_SCORING
    most = 8 if together == 1 else 32 if is_large else 16
    own_tiles = _power_of_two_within(total // 512, 1, min(most, pl.next_power_of_2(tiles)))
    return ScorePlan(own_tiles, products=2 if is_large and may_pair and groups % 2 == 0 else 1)


MAXIMA = Size(tile=2048, num_warps=4)
TOP_K_TILE = 16384
TOP_K_PER_WARP = 1024
TOP_K_RADIX_BITS = 8
TOP_K_COLUMNS = 1024
UNGROUPED_UP_TO = 8192


def top_k_group(size: int, k: int) -> int:
    """Balances the number of groups against the scores in k of them. A tile holds whole groups."""
    if size <= max(UNGROUPED_UP_TO, 4 * k):
        return 1
    return min(2 ** round(math.log2(size / k) / 2), SCORES.keys)


def top_k_warps(size: int) -> int:
    return _power_of_two_within(size // TOP_K_PER_WARP, 8, 16)


# Attention cuts a short call into about this many programs.
ATTENTION_PROGRAMS = 128
SHORTEST_SPLIT = 64
MERGED_VALUES, MERGED_SPLITS = 4096, 16


def merge_tile(num_splits: int, num_heads: int, width: int) -> tuple[int, int, int]:
    """The splits, heads and channels that one warp merges at a time."""
    splits = min(pl.next_power_of_2(num_splits), MERGED_SPLITS)
    channels = min(pl.next_power_of_2(width), MERGED_VALUES // splits)
    return splits, _power_of_two_within(num_heads, 1, MERGED_VALUES // splits // channels), channels


class AttentionSize(NamedTuple):
    """How many keys, and how many heads' queries, a program holds in shared memory.

    Attributes:
        prefetches: Whether it asks for the next tile to be brought into the L2 cache.
        deinterleaves: Whether it reorders the channels, as `key_tiles.deinterleave` explains.
    """

    keys: int
    heads: int
    num_warps: int
    num_stages: int
    prefetches: bool
    deinterleaves: bool


# From Hopper's shared memory up, attention takes large tiles and pipelines their loads.
_AMPLE_SHARED_MEMORY = 227 * 1024


def attention(architecture: str | None, q: Array, value_dim: int, pool: Rows) -> AttentionSize:
    """Only rows of 512 FP8 codes are small enough to fetch two tiles ahead."""
    (_, num_heads, width), itemsize = q.shape, q.dtype.itemsize
    if pool.values is not None:  # a row of keys and one of values take as much as one wider row
        width = value_dim = 2 * pl.next_power_of_2(max(width, value_dim))
    groups = None if pool.scales is None else pool.scales.shape[1]
    small_rows = groups is not None and groups <= 8 and width == value_dim == 512
    small_rows &= pool.rotary is None
    # V4's rotary channels take the place of a group; others need a tile of their own.
    has_extra_tile = pool.rotary is not None and (groups, pool.rotary.shape[1]) != (7, 64)
    is_v32 = pool.rotary is not None and (groups, width, value_dim) == (4, 576, 512)
    is_v32 &= pool.codes.shape[1] == 512
    limit, values = shared_memory_limit(architecture), pl.next_power_of_2(value_dim)
    keys, query_bytes, num_warps, num_stages = 16, 16384, 4, 1
    if limit >= _AMPLE_SHARED_MEMORY:
        keys = _power_of_two_within(2**17 // (width * itemsize + 1), 16, 64)
        query_bytes, num_warps = 65536, 8
        if itemsize == 2:  # looking up the rows takes stages of its own
            fits_twice = is_v32 or (width <= 512 and not has_extra_tile)
            num_stages = 5 if small_rows else 2 if fits_twice else 1
    fitting = min(query_bytes // (values * itemsize), pl.next_power_of_2(num_heads))
    heads = _power_of_two_within(fitting, 16, 64)

    # Before Ampere, Triton uses no matrix instructions and holds every operand in float32.
    itemsize = 4 if is_before_ampere(architecture) else itemsize
    channels = values + (pl.next_power_of_2(width - value_dim) if width > value_dim else 0)
    while (heads + keys) * channels * itemsize >= limit and keys > 1:
        heads, keys = (heads // 2, keys) if heads >= keys else (heads, keys // 2)
    # With two stages, Triton asks for a tile only when it has all but finished the one before.
    prefetches = architecture == "sm_90" and num_stages <= 2
    if architecture == "sm_90" and num_stages > 1 and (small_rows or is_v32):
        # Padding costs less than the older matrix instructions that fewer heads would get.
        return AttentionSize(keys, 64, num_warps, num_stages, prefetches, deinterleaves=True)
    return AttentionSize(keys, heads, num_warps, num_stages, prefetches, deinterleaves=False)


def row_warps(width: int) -> int:
    """For a program that holds one whole row: 16 or 32 values a thread."""
    return _power_of_two_within(width // 512, 1, 16)


def grouped_rows(rows_per_group: int) -> int:
    return _power_of_two_within(rows_per_group, 16, 64)


def _power_of_two_within(value: int, least: int, most: int) -> int:
    return 1 << min(max(value, least), most).bit_length() - 1
