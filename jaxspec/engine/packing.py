"""Chunked prefill: packs pieces of several prompts into the rows of one forward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxspec.core.indexing import PADDING
from jaxspec.engine.prefixes import Text

# Any pass costs as much as this many more tokens would, since it reads the weights.
_COST_OF_A_PASS = 128


class Shape(NamedTuple):
    """Of a pass, and so of a program. Rows of one token leave no padding between prompts."""

    rows: int
    width: int


class Piece(NamedTuple):
    """Tokens of a text that are yet to be read, for the caches of a lane."""

    lane: int
    text: Text
    start: int
    end: int


class Chunk(NamedTuple):
    """One pass. A lane has `counts` rows from `firsts`; other rows have no valid token."""

    tokens: Int[Any, "rows width+1"]  # and the token after them, for a head
    starts: Int[Any, " rows"]
    num_valid: Int[Any, " rows"]
    lanes: Int[Any, " rows"]
    firsts: Int[Any, " lanes"]
    counts: Int[Any, " lanes"]


def share_out(shape: Shape, lengths: Sequence[int], splits: bool) -> list[int]:
    """How many of each piece's tokens fit. Unless it `splits`, a piece has one row."""
    rows, counts = shape.rows, []
    for length in lengths:
        counts.append(min(length, shape.width * (rows if splits else min(rows, 1))))
        rows -= -(-counts[-1] // shape.width)
    return counts


def best_shape(shapes: Sequence[Shape], groups: Sequence[Sequence[int]], splits: bool) -> Shape:
    """The one that reads the most of each group's lengths for its cost; of equals, the first."""

    def merit(shape: Shape) -> float:
        count = sum(sum(share_out(shape, lengths, splits)) for lengths in groups)
        return count / (shape.rows * shape.width + _COST_OF_A_PASS)

    return max(shapes, key=merit)


def pack(shape: Shape, pieces: Sequence[Piece], num_lanes: int) -> Chunk:
    """For pieces that fit."""
    rows, width = shape
    tokens, (starts, num_valid) = np.zeros((rows, width + 1), "i4"), np.zeros((2, rows), "i4")
    lanes, (firsts, counts) = np.full(rows, PADDING, "i4"), np.zeros((2, num_lanes), "i4")
    first = 0
    for lane, text, start, end in pieces:
        own = np.arange(start, end, width)
        firsts[lane], counts[lane] = first, len(own)
        places, first = slice(first, first + len(own)), first + len(own)
        tokens[places] = text.take(own[:, None] + np.arange(width + 1), mode="clip")
        starts[places], num_valid[places], lanes[places] = own, np.minimum(end - own, width), lane
    return Chunk(tokens, starts, num_valid, lanes, firsts, counts)


def pad_rows(rows: Sequence[np.ndarray | list[int]], width: int) -> np.ndarray:
    padded = np.full((len(rows), width), PADDING, np.int32)
    for destination, row in zip(padded, rows, strict=True):
        destination[: len(row)] = row
    return padded
