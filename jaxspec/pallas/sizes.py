"""Launch sizes. Those that depend on the batch change no sequence's rounding."""

import math
from typing import NamedTuple


class Size(NamedTuple):
    """How many entries of a row a program holds at once, and the warps that share them."""

    tile: int
    num_warps: int


SURVEY = Size(tile=4096, num_warps=4)
FILTER = Size(tile=32768, num_warps=16)
SHORTLIST_LANES = 4096
DRAW_WARPS = 4
RATIO_WARPS = 8
RACE_BLOCKS = 8
PATH = Size(tile=32768, num_warps=16)
WALK = Size(tile=8192, num_warps=16)
QUANTIZE = Size(tile=2048, num_warps=4)
ROTATE = Size(tile=1024, num_warps=4)

# From this many logits in a batch, skipping rows saves more than the extra launches cost.
TWO_STAGES_FROM = 2**25


def first_stage(num_logits: int, num_rows: int) -> int | None:
    """How many of a chain's rows are judged before the rest are read; None to read all at once."""
    return -(-num_rows // 3) if num_rows > 2 and num_logits >= TWO_STAGES_FROM else None


MAXIMA = Size(tile=4096, num_warps=4)
TOP_K_TILE = 16384
TOP_K_PER_WARP = 512
UNGROUPED_UP_TO = 8192
SCAN_RUN = 32


def top_k_group(size: int, k: int) -> int:
    """Balances the number of groups against the scores in k of them."""
    if size <= max(UNGROUPED_UP_TO, 4 * k):
        return 1
    return min(2 ** round(math.log2(size / k) / 2), 512)


def top_k_warps(size: int) -> int:
    return _power_of_two_within(size // TOP_K_PER_WARP, 4, 16)


class MatrixSize(NamedTuple):
    """For kernels that multiply a tile of keys by queries which stay in shared memory."""

    keys: int
    query_bytes: int
    num_warps: int
    num_stages: int


# Looking up a page or a row takes up stages of its own: five keep two tiles in flight.
SCORES = MatrixSize(keys=64, query_bytes=16384, num_warps=4, num_stages=5)


def score_tiles(total: int) -> int:
    """Tiles for a program: more spread the cost of loading its queries, fewer fill the chip."""
    return 32 if total >= 2**17 else _power_of_two_within(total // 512, 2, 8)


# Attention cuts a short call into about this many programs.
ATTENTION_PROGRAMS = 128
SHORTEST_SPLIT = 64
MERGED_HEADS = 2


def attention(architecture: str | None) -> MatrixSize:
    if architecture in ("sm_90", "sm_100"):
        return MatrixSize(keys=64, query_bytes=65536, num_warps=8, num_stages=2)
    return MatrixSize(keys=16, query_bytes=16384, num_warps=4, num_stages=2)  # fits in 64 KB


GROUPED_SIDE = 64


def grouped_rows(rows_per_group: int) -> int:
    return _power_of_two_within(rows_per_group, 16, 64)


def _power_of_two_within(value: int, least: int, most: int) -> int:
    return 1 << min(max(value, least), most).bit_length() - 1
