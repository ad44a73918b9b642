"""Launch sizes. None depends on the batch, so neither does a sequence's rounding."""

from typing import NamedTuple


class Size(NamedTuple):
    """How many entries of a row a program holds at once, and the warps that share them."""

    tile: int
    num_warps: int


FILTER = Size(tile=32768, num_warps=16)
SURVEY = Size(tile=8192, num_warps=4)
DRAW_WARPS = 4
RATIO_WARPS = 8
RACE_BLOCKS = 8
PATH = Size(tile=32768, num_warps=16)
WALK = Size(tile=8192, num_warps=16)
QUANTIZE = Size(tile=2048, num_warps=4)
ROTATE = Size(tile=1024, num_warps=4)
TOP_K = Size(tile=8192, num_warps=16)


class MatrixSize(NamedTuple):
    """For kernels that multiply a tile of keys by queries which stay in shared memory."""

    keys: int
    query_bytes: int
    num_warps: int
    num_stages: int


# Looking up a page or a row takes up stages of its own: five keep two tiles in flight.
SCORES = MatrixSize(keys=64, query_bytes=32768, num_warps=4, num_stages=5)
SCORE_TILES_PER_PROGRAM = 4

# Attention cuts a short call into about this many programs.
ATTENTION_PROGRAMS = 128
MERGED_HEADS = 2


def attention(architecture: str | None) -> MatrixSize:
    if architecture in ("sm_90", "sm_100"):
        return MatrixSize(keys=32, query_bytes=65536, num_warps=8, num_stages=5)
    return MatrixSize(keys=16, query_bytes=16384, num_warps=4, num_stages=2)  # fits in 64 KB
