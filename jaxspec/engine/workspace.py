"""Sizes an engine's batch, and rebuilds it when it is outgrown, with the prefixes that survive."""

from collections.abc import Iterable, Sequence

from jaxspec.engine import sizing
from jaxspec.engine.batch import Batch, Totals
from jaxspec.engine.prefixes import Prefix
from jaxspec.engine.processors import OwnProcessors, converted
from jaxspec.engine.prompt_cache import PromptCache
from jaxspec.engine.request import Request
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import Scheduler
from jaxspec.protocols import Processor
from jaxspec.utils import checks
from jaxspec.utils.chunks import round_up
from jaxspec.utils.devices import bytes_of

_FEWEST_STOPS = 8


class Workspace:
    """The arguments are as for an `Engine`. No text is longer than `limit`.

    Attributes:
        batch: None until there is work, and after anything that its sizes or state do not survive.
        is_stale: Whether the batch must be rebuilt before it takes the latest requests.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        vocab_size: int,
        limit: int,
        capacity: int | None,
        batch_size: int | None,
        cache_bytes: int | None,
        processor: Processor | None,
        prompt_cache: PromptCache | None,
    ) -> None:
        if not isinstance(prompt_cache, PromptCache | None):
            raise TypeError(f"prompt_cache must be a jaxspec.PromptCache; got {prompt_cache!r}")
        self.runner, self.limit, self.is_fixed = runner, limit, capacity is not None
        self.processor, self.prompt_cache, self.num_slots = processor, prompt_cache, None
        if batch_size is not None:
            self.num_slots = max(checks.count("batch_size", batch_size, 1) // runner.num_groups, 1)
        self.total = None if cache_bytes is None else checks.count("cache_bytes", cache_bytes, 1)
        self.is_measured = cache_bytes is None
        self.own = OwnProcessors(vocab_size, capacity or 0, _FEWEST_STOPS)
        self.batch: Batch | None = None
        self.is_stale, self._has_opened = False, False
        self._kept: list[list[Prefix]] = []

    def fit(self, new: Sequence[Request], old: Iterable[Request], is_last: bool) -> None:
        """Chooses sizes that hold the new requests too, or raises and changes nothing."""
        vocab_size, capacity, num_stops = self.own.sizes
        longest = max(new, key=lambda request: request.max_length)
        if not self.is_fixed:
            wanted = sizing.capacity_for(new, self.runner, self.limit, is_last)
            if wanted > capacity and (longest.max_length > capacity or not capacity):
                capacity = self._roomier(wanted, capacity, longest)
        self._check_fits(longest, capacity)
        num_stops = max(num_stops, round_up(max(len(r.settings.stop_tokens) for r in new)))
        if (sizes := (vocab_size, capacity, num_stops)) == self.own.sizes:
            self.is_stale |= self.own.add(new)
        else:
            (own := OwnProcessors(*sizes)).add([*old, *new])
            self.own, self.is_stale = own, True
        if self.batch is not None and self.batch.is_last and not is_last:
            self.is_stale = True  # it was sized for its first requests alone

    def open(
        self, requests: Sequence[Request], is_last: bool, lengths: tuple[int, ...], totals: Totals
    ) -> Batch:
        """A batch for all the unfinished requests."""
        runner, cache, capacity = self.runner, self.prompt_cache, self.own.sizes[1]
        own_before = runner.shapes.own if self._has_opened else None
        processor = None if self.processor is None else converted(self.processor, *self.own.sizes)
        runner.open(capacity, processor)
        memory, longest = self._memory(capacity), max(requests, key=lambda r: r.max_length)
        most = sizing.most_slots(runner, runner.shapes, is_last)
        wanted = min(-(-len(requests) // runner.num_groups), most) if is_last else most
        num_slots = self.num_slots or memory.num_slots(wanted, longest)
        rules = sizing.rules(runner, memory, num_slots, None if cache is None else cache.max_texts)
        if not self._has_opened and cache is not None:
            self._kept = cache.lend(runner)
        elif own_before != runner.shapes.own:
            self._kept = []
            for request in requests:
                request.drafter_state = None
        if runner.num_pages > rules.max_pages:
            runner.pools = []
        if not self._kept or (runner.shapes.pages and not runner.pools):
            self._kept = [[]] * runner.num_groups

        schedulers = [Scheduler(rules, kept) for kept in self._kept]
        keeps_texts = cache is not None or not is_last
        for scheduler in schedulers:
            scheduler.keeps_texts = keeps_texts
        if is_last or (runner.is_cpu and self.is_measured):
            num_held = max(num_slots, len(requests) // runner.num_groups * keeps_texts)
            pages = memory.first_pages(requests, num_held, capacity)
            pages = pages if is_last else max(pages, memory.small_pool)
        else:
            pages = rules.max_pages
        runner.checks_room = self.is_measured and not runner.is_cpu
        batch = Batch(runner, schedulers, self.own, pages, lengths, totals)
        batch.is_last, batch.used = is_last, {num_slots} if self.num_slots else set()
        batch.add(requests)
        self.batch, self.is_stale, self._has_opened = batch, False, True
        return batch

    def close(self, forget: bool = False) -> None:
        """Drops the batch, in any state. A prefix is kept only once it is sure to be cached."""
        if self.batch is not None:
            self._kept = [list(each.pages.prefixes) for each in self.batch.schedulers]
        if forget:
            self._kept = []
        self.batch = None
        self.runner.close()

    def release(self) -> None:
        """Frees the device's memory, or leaves it to the `PromptCache`."""
        self.close()
        is_whole = self._has_opened and (self.runner.pools or not self.runner.shapes.pages)
        if self.prompt_cache is not None and is_whole:
            self.prompt_cache.keep(self.runner, self._kept)
        self.runner.pools, self._kept, self._has_opened = [], [], False

    def enlarge(self, requests: Sequence[Request]) -> None:
        """For texts that have filled the capacity."""
        vocab_size, capacity, num_stops = self.own.sizes
        longest = max(request.max_length for request in requests)
        own = OwnProcessors(vocab_size, min(4 * capacity, round_up(longest), self.limit), num_stops)
        own.add(requests)
        self.own, self.is_stale = own, True

    def shrink(self, shortfall: int) -> None:
        """Leaves a program that many more bytes on each device, and a margin."""
        assert self.batch is not None
        memory, runner = self._memory(self.runner.plan.capacity), self.runner
        held = runner.num_pages * memory.page + 2 * self.batch.rules.num_slots * memory.slot
        shortfall *= runner.devices_per_page(runner.shapes.pages)
        self.total = int(0.9 * (min(held, memory.total) - shortfall))
        self.close(forget=True)
        runner.pools = []

    def check_progress(self) -> None:
        """Raises if a request waits although nothing runs."""
        assert self.batch is not None
        memory = self._memory(self.runner.plan.capacity)
        for request in (each.waiting[0] for each in self.batch.schedulers if each.waiting):
            memory.check_fits(request, self.batch.rules.num_slots)

    def _roomier(self, wanted: int, present: int, longest: Request) -> int:
        """A change of capacity compiles everything again, and may lose the prefixes."""
        runner, cache = self.runner, self.prompt_cache
        if runner.traits.needs_exact_capacity:
            return wanted
        if cache is not None and not present and not runner.footprint(wanted).is_target_paged:
            kept = cache.capacity(runner)
            return kept if kept >= longest.max_length else min(2 * wanted, self.limit)
        return min(max(wanted, 2 * present * self._has_opened), self.limit)

    def _check_fits(self, request: Request, capacity: int) -> None:
        num_slots = self.num_slots or 1
        if self.batch is not None and capacity == self.own.sizes[1]:
            num_slots = self.batch.rules.num_slots
        if request.max_length > capacity and not self.runner.footprint(capacity).is_paged:
            capacity = request.max_length
        self._memory(capacity).check_fits(request, num_slots)

    def _memory(self, capacity: int) -> sizing.Memory:
        shapes, cache = self.runner.footprint(capacity), self.prompt_cache
        if self.total is None:
            held = 0 if cache is None else bytes_of(cache.pools) // self.runner.num_groups
            self.total = sizing.free_memory(self.runner, shapes, held)
        return sizing.Memory.of(self.total, shapes)
