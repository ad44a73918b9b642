"""How many slots and pages `generate` takes. Sizes are rounded, so that calls share programs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import psutil

from jaxspec.decoding.limits import has_unknown_limit
from jaxspec.decoding.prefill import CHUNK
from jaxspec.engine.inputs import Job, round_budget, round_prompt
from jaxspec.engine.prompt_cache import PromptCache
from jaxspec.engine.request import Request
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import Rules
from jaxspec.ops.attention.paged_cache import count_pages
from jaxspec.utils import checks, meshes
from jaxspec.utils.chunks import round_up
from jaxspec.utils.devices import bytes_of

_MOST_SLOTS = 256
# The rest is for activations.
_SHARE_OF_FREE = 0.8
# Pools start with room for this much of each budget, and grow if more is used.
_FIRST_OUTPUT = 1024
_SMALL_POOL_BYTES = 2**28
# A CPU gains little from wider chunks. An accelerator reads 256 tokens nearly as fast as one.
_CPU_CHUNK, _NARROWEST_CHUNK, _WIDEST_CHUNK = 64, 256, 2048


class Memory(NamedTuple):
    """A group of devices' bytes: in all, for a page of every pool, and for a slot's caches."""

    total: int
    page: int
    slot: int
    lookahead: int

    @classmethod
    def of(
        cls, engine: Runner, cache_bytes: int | None, prompt_cache: PromptCache | None
    ) -> "Memory":
        """By default, most of what is free, counting the pools that the cache holds already."""
        if cache_bytes is None:
            held = bytes_of([] if prompt_cache is None else prompt_cache.pools) // engine.num_groups
            free = meshes.least(_free_bytes(engine.device), engine.plan.mesh)
            free = free * engine.devices_per_page + held
            cache_bytes = max(_coarse(int(_SHARE_OF_FREE * free), math.floor), held)
        total = checks.count("cache_bytes", cache_bytes, 1)
        return cls(total, bytes_of(engine.page_shapes), engine.slot_bytes, engine.lookahead)

    def num_slots(self, requests: Sequence[Request], batch_size: int | None, engine: Runner) -> int:
        """By default a power of two: enough for all, or what fits halfway through their output."""
        if batch_size is not None:
            return max(checks.count("batch_size", batch_size, 1) // engine.num_groups, 1)
        pages = sum(count_pages(len(r.prompt)) for r in _distinct(requests))
        pages += sum(self._pages(min(r.room, _FIRST_OUTPUT) // 2) for r in requests)
        # Lanes and prefixes may take as much as the slots' own caches.
        each = 2 * self.slot + self.page * pages / len(requests)
        fitting = max(int(self.total / max(each, 1)), 1)
        return min(round_up(len(requests)), round_up(fitting + 1) // 2, _MOST_SLOTS)

    def max_pages(self, num_slots: int) -> int:
        return (self.total - num_slots * self.slot) // self.page if self.page else 2**31

    def check_fits(self, requests: Sequence[Request], num_slots: int) -> None:
        longest = max(requests, key=lambda request: request.max_length)
        needed = num_slots * self.slot + self.page * self._pages(longest.max_length - 1)
        if needed > self.total:
            raise ValueError(
                f"sequence {longest.index} can never fit: its {len(longest.prompt):,} tokens of "
                f"prompt and {longest.room:,} of output need "
                f"{needed:,} bytes of cache in a batch of {num_slots}, and there are "
                f"{self.total:,}. Lower max_new_tokens, capacity or batch_size."
            )

    def first_pages(self, queues: list[list[Request]], num_slots: int, capacity: int) -> int:
        """Room for the longest requests that could be in flight together in one group."""
        whole = self._pages(capacity) * num_slots
        if capacity <= _FIRST_OUTPUT and whole * self.page <= _SMALL_POOL_BYTES:
            return whole  # so that prompts of any length share their programs

        def wanted(request: Request, has_prompt: bool) -> int:
            prompt = round_prompt(len(request.prompt) if has_prompt else 1)
            output = min(round_budget(request.budget), _FIRST_OUTPUT)
            return self._pages(min(prompt + output, capacity))

        def for_queue(requests: list[Request]) -> int:
            firsts = set(_distinct(requests))
            counts = sorted((wanted(r, r in firsts) for r in requests), reverse=True)[:num_slots]
            if counts[0] * num_slots * self.page <= _SMALL_POOL_BYTES:
                return counts[0] * num_slots
            return _coarse(sum(counts) + counts[-1] * (num_slots - len(counts)), math.ceil)

        return max(map(for_queue, filter(None, queues)))

    def _pages(self, length: int) -> int:
        return count_pages(length + self.lookahead)


def rules(
    job: Job, engine: Runner, memory: Memory, num_slots: int, prompt_cache: PromptCache | None
) -> Rules:
    drafter: Any = job.drafter
    limits = [job.target.max_rollback, drafter.max_rollback if engine.is_incremental else None]
    max_prefixes = 1 if prompt_cache is None else prompt_cache.max_texts
    if hasattr(drafter, "taps") and not engine.is_incremental:  # it must see every position
        max_prefixes = 0
    if memory.slot:
        max_prefixes = min(max_prefixes, max(memory.total // memory.slot // 4, 1))
    return Rules(
        max_pages=memory.max_pages(num_slots),
        lookahead=engine.lookahead,
        max_rollback=min((limit for limit in limits if limit is not None), default=None),
        max_prefixes=max_prefixes,
        keeps_texts=prompt_cache is not None and max_prefixes > 0,
    )


def chunk_widths(job: Job, engine: Runner, requests: list[Request | None]) -> list[int]:
    """The sizes in which these requests' prompts may be read. Each is a compilation."""
    # Attention that is not paged may hold a score for every query and position.
    narrowest, widest = _NARROWEST_CHUNK, _WIDEST_CHUNK if engine.is_target_paged else CHUNK
    if engine.device.platform == "cpu":
        narrowest = widest = _CPU_CHUNK
    widest = min(widest, round_up(engine.plan.capacity))
    if any(map(has_unknown_limit, job.models)):
        shortest = min(request.max_length for request in requests if request is not None)
        widest = min(widest, round_up(shortest + 1) // 2)
    return [widest >> i for i in range(max(widest // narrowest, 1).bit_length())]


def _free_bytes(device: Any) -> int:
    stats = device.memory_stats() or {}
    if "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available


def _coarse(count: int, rounding: Callable[[float], int]) -> int:
    """Keeps the four leading bits."""
    step = 1 << max(count.bit_length() - 4, 0)
    return rounding(count / step) * step


def _distinct(requests: Sequence[Request]) -> list[Request]:
    """One of each prompt's samples."""
    return list({id(request.prompt): request for request in requests}.values())
