"""How many slots, pages and rows an engine takes. Sizes are rounded, to share programs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

from jaxspec.decoding.prefill import CHUNK
from jaxspec.engine.footprint import Footprint
from jaxspec.engine.packing import Shape
from jaxspec.engine.prefixes import common_length
from jaxspec.engine.request import Request
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import Rules
from jaxspec.ops.attention.paged_cache import PAGE_SIZE, count_pages
from jaxspec.utils import devices, meshes
from jaxspec.utils.chunks import round_up
from jaxspec.utils.devices import bytes_of

# Left free on an accelerator, for activations and the allocator's gaps. `NoRoom` corrects it.
_SCRATCH_BYTES, _SHARE_OF_FREE = 2**30, 0.95
_SHARE_OF_HOST = 0.8
# Pools start with room for this much of each budget, and grow if more is used.
_FIRST_OUTPUT = 1024
_SMALL_POOL_BYTES = 2**28
# So does the capacity, which costs little if the target's cache is paged.
_FIRST_CAPACITY, _FIRST_PAGED_CAPACITY = 4096, 32_768
# On an H100, a step's products cost about the same for any number of rows between two of these.
_WIDTHS = 1, 4, 32, 128, 192, 256


def capacity_for(requests: Sequence[Request], runner: Runner, limit: int, is_last: bool) -> int:
    """Room for the texts so far, and for the budgets unless they are huge."""
    if runner.traits.needs_exact_capacity:
        return max(request.max_length for request in requests)
    text = _round_prompt(max(request.length for request in requests))
    output = _round_budget(max(request.budget for request in requests))
    capacity = min(text + min(output, _FIRST_CAPACITY), limit)
    if runner.footprint(capacity).is_target_paged:
        capacity = max(text + min(output, _FIRST_PAGED_CAPACITY), 0 if is_last else _FIRST_CAPACITY)
    return min(capacity, limit)


def free_memory(runner: Runner, shapes: Footprint, held: int) -> int:
    """For each group's caches, counting the `held` bytes of pools that they may take over."""
    if (free := devices.free_bytes(runner.device)) is None:
        free, share = psutil.virtual_memory().available, _SHARE_OF_HOST
    else:
        free, share = max(free - _SCRATCH_BYTES, free // 2), _SHARE_OF_FREE
    free = meshes.least(free, runner.plan.mesh) * runner.devices_per_page(shapes.pages)
    return max(_coarse(int(share * (free + held)), math.floor, 4 if runner.is_cpu else 6), held)


class Memory(NamedTuple):
    """A group of devices' bytes: in all, for a page of every pool, and for a slot's caches."""

    total: int
    page: int
    slot: int
    lookahead: int
    has_snapshots: bool = False

    @classmethod
    def of(cls, total: int, shapes: Footprint) -> "Memory":
        sizes = bytes_of(shapes.pages), shapes.slot_bytes, shapes.lookahead
        return cls(total, *sizes, has_snapshots=not shapes.is_paged)

    def num_slots(self, wanted: int, longest: Request) -> int:
        """A power of two. A step may copy the slots' own caches, so they take half at most."""
        spare = self.total - self.page * self._pages(longest.max_length - 1)
        fitting = max(spare // max(2 * self.slot, 1), 1)
        return min(round_up(wanted), round_up(fitting + 1) // 2)

    def snapshot_bytes(self, num_slots: int) -> int:
        """A quarter of what the slots leave, or less if that gives one snapshot for each page."""
        share = min(self.slot / max(self.slot + self.page, 1), 0.25) * self.has_snapshots
        return int(max(self.total - num_slots * self.slot, 0) * share)

    def max_pages(self, num_slots: int) -> int:
        spare = self.total - num_slots * self.slot - self.snapshot_bytes(num_slots)
        return spare // self.page if self.page else 2**31 * (spare >= 0)

    def check_fits(self, request: Request, num_slots: int) -> None:
        if (count := self._pages(request.max_length - 1)) > self.max_pages(num_slots):
            needed = num_slots * self.slot + self.snapshot_bytes(num_slots) + count * self.page
            raise ValueError(
                f"sequence {request.index} can never fit: its {len(request.prompt):,} tokens of "
                f"prompt and {request.room:,} of output need "
                f"{needed:,} bytes of cache in a batch of {num_slots}, and there are "
                f"{self.total:,}. Lower max_new_tokens, capacity or batch_size."
            )

    def first_pages(self, requests: Sequence[Request], num_held: int, capacity: int) -> int:
        """Room for the longest `num_held` requests, and once for what neighbours share."""
        whole = self._pages(capacity) * num_held
        if capacity <= _FIRST_OUTPUT and whole * self.page <= _SMALL_POOL_BYTES:
            return whole  # so that prompts of any length share their programs

        def wanted(request: Request, shared: int) -> int:
            output = min(_round_budget(request.budget), _FIRST_OUTPUT)
            prompt = _round_prompt(len(request.prompt) - shared // PAGE_SIZE * PAGE_SIZE)
            return self._pages(min(prompt + output, capacity))

        prompts = [request.prompt for request in requests]
        shared = [0, *map(common_length, prompts, prompts[1:])]
        counts = sorted(map(wanted, requests, shared), reverse=True)[:num_held]
        if counts[0] * num_held * self.page <= _SMALL_POOL_BYTES:
            return counts[0] * num_held
        return _coarse(sum(counts) + counts[-1] * (num_held - len(counts)), math.ceil)

    @property
    def small_pool(self) -> int:
        return _SMALL_POOL_BYTES // max(self.page, 1)

    def _pages(self, length: int) -> int:
        return count_pages(length + self.lookahead)


def most_slots(runner: Runner, shapes: Footprint, is_last: bool) -> int:
    """By default. Idle slots cost memory if their caches are not paged."""
    if not is_last and (runner.is_cpu or not shapes.is_paged):
        return 64
    return 256 if runner.is_cpu or shapes.lookahead else 512


def rules(runner: Runner, memory: Memory, num_slots: int, max_texts: int | None) -> Rules:
    has, shapes = runner.traits, runner.shapes
    max_prefixes = max_texts or 2**31
    if has.taps is not None and not has.is_incremental:  # it must see every position
        max_prefixes = 0
    if memory.has_snapshots:
        room = memory.snapshot_bytes(num_slots) if memory.slot else memory.total // 4
        max_prefixes = min(max_prefixes, max(room // (memory.slot + 4 * runner.plan.capacity), 1))
    num_lanes = (16 if runner.is_cpu else 128) if shapes.is_paged else (4 if runner.is_cpu else 8)
    return Rules(
        num_slots=num_slots,
        num_lanes=min(num_lanes, num_slots),
        max_pages=memory.max_pages(num_slots),
        lookahead=shapes.lookahead,
        max_rollback=has.max_rollback,
        max_prefixes=max_prefixes,
        has_snapshots=memory.has_snapshots,
        capacity=runner.plan.capacity,
        rereads=shapes.is_paged and bool(shapes.own),
    )


def widths(runner: Runner, num_slots: int) -> list[int]:
    """The numbers of rows that a step may have. Each is a compilation."""
    ladder = [2**i for i in range(num_slots.bit_length())] if runner.is_cpu else _WIDTHS
    return [*(width for width in ladder if width < num_slots), num_slots]


def chunk_shapes(runner: Runner, num_lanes: int, shortest: int) -> list[Shape]:
    """The passes in which prompts may be read. Each is a compilation.

    A CPU gains little from larger ones. `shortest` is the least `max_length` among the requests.
    """
    shapes, capacity = runner.shapes, round_up(runner.plan.capacity)
    if shapes.is_packed:
        return [Shape(rows, 1) for rows in ((64,) if runner.is_cpu else (256, 1024, 4096, 8192))]
    # Attention that is not paged may hold a score for every query and position.
    widest = 2048 if shapes.is_target_paged else CHUNK
    choices = [(1, 256), (1, widest), (8, 256), (32, 64)]
    choices = [(1, 64), (4, 16)] if runner.is_cpu else choices
    if runner.traits.has_unknown_limit:
        capacity = min(capacity, round_up(shortest + 1) // 2)
    choices = [(rows, width) for rows, width in choices if rows == 1 or num_lanes > 1]
    most_rows = 2**31 if shapes.is_paged else num_lanes
    return [*dict.fromkeys(Shape(min(n, most_rows), min(w, capacity)) for n, w in choices)]


def _round_prompt(length: int) -> int:
    return max(round_up(length), 64)


def _round_budget(budget: int) -> int:
    return max(round_up(budget), 128)


def _coarse(count: int, rounding: Callable[[float], int], bits: int = 4) -> int:
    """Keeps the leading bits."""
    step = 1 << max(count.bit_length() - bits, 0)
    return rounding(count / step) * step
