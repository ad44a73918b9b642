"""Launch sizes. None depends on the batch, so neither does a sequence's rounding."""

from typing import NamedTuple


class Size(NamedTuple):
    """How many entries of a row a program holds at once, and the warps that share them."""

    tile: int
    num_warps: int


CUTS = Size(tile=16384, num_warps=16)
SURVEY = Size(tile=8192, num_warps=4)
DRAW_WARPS = 4
TOKEN = Size(tile=4096, num_warps=8)
PROBS = Size(tile=4096, num_warps=4)
QUANTIZE = Size(tile=2048, num_warps=4)
