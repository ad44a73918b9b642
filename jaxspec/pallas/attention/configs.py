"""Launch sizes for paged attention, measured on an H100."""

from typing import NamedTuple

from jax.experimental import pallas as pl

from jaxspec.utils.devices import shared_memory_limit

# A call with few programs splits its keys, to have about this many.
PROGRAMS = 256
SHORTEST_SPLIT, MOST_SPLITS = 64, 32
# The queries in a block of cascade attention.
SHARING_ROWS = 64


class Tiles(NamedTuple):
    """A program multiplies `rows` queries by `keys` keys at a time."""

    rows: int
    keys: int
    num_warps: int
    num_stages: int


def tiles(architecture: str | None, num_rows: int, width: int, itemsize: int) -> Tiles:
    """The best tiles for `num_rows` queries that fit the chip's shared memory."""
    rows, row_bytes = 16 if num_rows <= 16 else 64, pl.next_power_of_2(width) * itemsize
    choices = [Tiles(min(rows, 32), 16, 4, 1)]
    if itemsize == 2:  # float32 has no matrix instructions at full precision
        choices = [Tiles(rows, 64, 4, 5), Tiles(rows, 32, 4, 3), *choices]
        choices = [Tiles(256, 64, 8, 5)] * (num_rows >= 4096) + choices
    for choice in choices:
        # Every other stage looks a page up.
        needed = row_bytes * (choice.rows + choice.keys * (choice.num_stages + 1))
        if needed + 2 * choice.rows * choice.keys <= shared_memory_limit(architecture):
            return choice
    return Tiles(16, 16, 4, 1)


def num_splits(num_programs: int, capacity: int) -> int:
    if 2 * num_programs >= PROGRAMS:
        return 1
    return max(min(PROGRAMS // num_programs, capacity // SHORTEST_SPLIT, MOST_SPLITS), 1)
