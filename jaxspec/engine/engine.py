"""`Engine`: requests join and leave a running batch, which lasts for as long as it is wanted."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxspec.core.sampling_params import Sampling
from jaxspec.core.verify_methods import Method, Thresholds
from jaxspec.decoding.lengths import lengths_for, or_no_drafter, with_length
from jaxspec.decoding.limits import check_capacity, check_model, check_prompt
from jaxspec.decoding.state import Finish
from jaxspec.decoding.step import Logprobs
from jaxspec.dispatch import Implementation, resolve
from jaxspec.engine.batch import Batch, Totals
from jaxspec.engine.inputs import Prompt, make_requests
from jaxspec.engine.parts import time_parts
from jaxspec.engine.prompt_cache import PromptCache
from jaxspec.engine.request import Request
from jaxspec.engine.runner import NoRoom, Runner
from jaxspec.engine.stops import Stops
from jaxspec.engine.workspace import Workspace
from jaxspec.protocols import AcceptanceRule, Drafter, Model, Processor, traits
from jaxspec.utils import checks

# Seconds between looks for stops, for new requests, or only for Ctrl-C. Each costs some 4 ms.
_BRIEF_VISIT, _OPEN_VISIT, _LONG_VISIT = 0.1, 0.4, 1.0
# For so few requests, looking for stops takes less time than a needless visit would.
_FEW_REQUESTS = 4


class Engine:
    """Continuous batching with prefix caching, driven by the caller: `add`, then `step`.

    It samples from the weights as they were when it was made, or at the last `set_weights`. The
    arguments that are not listed here are as for `generate`.

    Args:
        capacity: The longest text. By default it grows with the requests, up to all that the target
            has, and each time the programs are compiled again.
        batch_size: The most sequences that run at once.
        cache_bytes: The most memory for caches. By default an engine takes what is free on an
            accelerator.
        processor: Applies to every request, before any of its own.
        prompt_cache: Lends the engine its texts, and takes the engine's at `close`.
        keep_drafter_states: Whether a finished request has its `drafter_state`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxspec import adapters
        >>> counter = adapters.recomputing(lambda x: 99 * jnp.eye(9)[x + 1], max_length=8)
        >>> engine = Engine(counter, None, batch_size=2)
        >>> request = engine.add(jax.random.key(0), [1], max_new_tokens=3)
        >>> while engine.busy:
        ...     _ = engine.step()
        >>> request.result().tokens
        [2, 3, 4]
    """

    def __init__(
        self,
        target: Model,
        drafter: Drafter | None = None,
        *,
        capacity: int | None = None,
        batch_size: int | None = None,
        cache_bytes: int | None = None,
        processor: Processor | None = None,
        method: Method | AcceptanceRule = "auto",
        lossy: Thresholds | None = None,
        logprobs: Logprobs = False,
        implementation: Implementation | None = None,
        mesh: Mesh | None = None,
        prompt_cache: PromptCache | None = None,
        keep_drafter_states: bool = False,
    ) -> None:
        check_model("target", target)
        checks.option("logprobs", logprobs, (False, True, "sampled"))
        self._target, self._lengths = target, tuple[int, ...]()
        if traits(target, drafter).is_auto:
            method, self._lengths = _for_any_length(method, lossy), lengths_for(target, drafter)
        options = {"method": method, "lossy": lossy, "logprobs": logprobs}
        options["implementation"] = resolve(implementation)
        self._runner = Runner(target, self._at_most_drafts(drafter), options, mesh)
        or_no_drafter(drafter)
        capacity = None if capacity is None else check_capacity(target, capacity, 1)
        self._workspace = Workspace(
            self._runner,
            vocab_size=target.vocab_size,
            limit=capacity or target.max_length or 2**30,
            capacity=capacity,
            batch_size=batch_size,
            cache_bytes=cache_bytes,
            processor=processor,
            prompt_cache=prompt_cache,
        )
        self._has_logprobs, self._keeps_states = bool(logprobs), keep_drafter_states
        self._unfinished: dict[Request, None] = {}
        self._updated: dict[Request, None] = {}  # since the last `step` returned
        self._arrived: list[Request] = []  # since the batch was last filled
        self._totals, self._num_added, self._is_last, self._has_stops = Totals(), 0, False, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished, or has ended and is yet to be given by `step`."""
        return bool(self._unfinished or self._updated)

    @property
    def seconds(self) -> float:
        """Spent decoding, without compilation and the prompts."""
        return self._totals.seconds

    @property
    def num_steps(self) -> int:
        """Of the whole batch."""
        return self._totals.num_steps

    @property
    def mean_batch_size(self) -> float:
        """How many sequences have run in a step."""
        return self._totals.num_slot_steps / max(self._totals.num_steps, 1)

    @property
    def speedup(self) -> float | None:
        """With `num_drafts="auto"`, its speed over that of its plain steps."""
        return self._totals.plain_seconds / self.seconds if self._totals.plain_seconds else None

    def add(self, key: PRNGKeyArray, prompt: Prompt, *, n: int = 1, **options: Any) -> Any:
        """Gives the prompt's `Request`, or a list of `n`. The options are those of `add_batch`.

        The text is the one that `generate` gives this prompt alone, with this key.
        """
        ids = check_prompt("prompt", prompt, self._target.vocab_size, self._target.max_length)
        requests = self.add_batch(key, ids, n=n, **options)
        return requests[0] if n == 1 else requests

    def add_batch(
        self,
        key: PRNGKeyArray,
        prompts: Prompt | Sequence[Prompt],
        *,
        max_new_tokens: int | Sequence[int] = 128,
        sampling: Sampling | Sequence[Sampling] = Sampling(),
        processor: Processor | Sequence[Processor | None] | None = None,
        stop_tokens: Sequence[int] | Sequence[Sequence[int]] | None = None,
        stop_sequences: Iterable[Sequence[int]] | None = None,
        stop_strings: str | Iterable[str] | None = None,
        tokenizer: Any = None,
        n: int = 1,
        last: bool = False,
    ) -> list[Request]:
        """Takes prompts as `generate` does, and gives their samples' requests in one list.

        A request's own `processor` may differ from those of the others in flight only in its
        values. `last` says that no more will come, so that the engine takes only the memory that
        these need, and does not pause when some of them end. After an error, none has been added.
        """
        requests, key_impl = make_requests(
            key,
            self._target,
            prompts,
            first_index=self._num_added,
            limit=self._workspace.limit,
            max_new_tokens=max_new_tokens,
            sampling=sampling,
            processor=processor,
            stop_tokens=stop_tokens,
            stops=Stops(stop_sequences, stop_strings, tokenizer, self._target.vocab_size),
            has_logprobs=self._has_logprobs,
            n=n,
        )
        if live := [request for request in requests if not request.done]:
            self._runner.use_keys(key_impl)
            self._workspace.fit(live, self._unfinished, last)
        self._unfinished |= dict.fromkeys(live)
        self._updated |= dict.fromkeys(request for request in requests if request.done)
        self._arrived += live
        self._has_stops |= bool(live and live[0].settings.stops)
        self._num_added, self._is_last = self._num_added + len(requests), last
        return requests

    def step(self, seconds: float | None = None) -> list[Request]:
        """One visit to the device. Gives the requests that gained tokens or ended.

        It first reads the prompts that there is room for. The visit ends after about `seconds` at
        most, or when a sixteenth of the sequences have ended. On a GPU the next one has begun by
        the time that this returns. After an exception, Ctrl-C included, the next call goes on from
        the output so far.
        """
        if seconds is None:
            seconds = _LONG_VISIT if self._is_last else _OPEN_VISIT
        seconds = min(seconds, _BRIEF_VISIT) if self._has_stops else seconds
        with self._recovering():
            if self._batch is None or self._batch.flight is None:
                self._launch(seconds)
            self._collect()
            if is_few := len(self._updated) <= _FEW_REQUESTS:
                self._look_for_stops()
            if self._runner.overlaps and not self._awaits_caller():
                self._launch(seconds)
            if not is_few:
                self._look_for_stops()
        updated, self._updated = list(self._updated), {}
        return updated

    def abort(self, request: Request, keep: int | None = None) -> None:
        """Ends a request as `CANCELLED`, with its output or with the first `keep` tokens of it."""
        if keep is not None and checks.count("keep", keep, 0) < len(request.output):
            request.end_at(keep, Finish.CANCELLED)
        elif not request.done:
            request.finish = Finish.CANCELLED
        self._unfinished.pop(request, None)

    def set_weights(self, target: Model, drafter: Drafter | None = None) -> None:
        """Goes on with other arrays of the same shapes, and compiles nothing.

        Cached prefixes are forgotten, and unfinished texts are read again. Without a `drafter`,
        the present one stays, with the new arrays in place of any that it shared with the target.
        """
        drafter = self._runner.rebound(target) if drafter is None else self._at_most_drafts(drafter)
        self._runner.set_weights(target, drafter)
        self._workspace.close(forget=True)
        self._target = target
        for request in self._unfinished:
            request.drafter_state = None

    def time_parts(self) -> tuple[float, float, float]:
        """Seconds for drafting, the target and verification, each alone, in the next step."""
        with self._recovering():
            self._collect()
            if (batch := self._filled()) is None:
                raise ValueError("there is no unfinished request to time a step of")
            return time_parts(batch)

    def close(self) -> None:
        """Frees the device's memory. Unfinished requests stay, and `step` would go on with them."""
        try:
            if not self._unfinished:
                self._collect()
            self._look_for_stops()
        finally:
            self._workspace.release()

    @property
    def _batch(self) -> Batch | None:
        return self._workspace.batch

    def _launch(self, seconds: float) -> None:
        while True:
            try:
                if batch := self._filled():
                    batch.launch(seconds)
                return
            except NoRoom as error:
                self._workspace.shrink(*error.args)

    def _filled(self) -> Batch | None:
        """The batch, if anything runs in it once every request that can has been admitted."""
        workspace, batch = self._workspace, self._batch
        if all(request.done for request in self._unfinished):
            return None
        requests = filter(lambda request: not request.done, self._unfinished)
        if batch is not None:
            batch.retire()
            if not workspace.is_stale and batch.is_outgrown():
                workspace.enlarge(list(self._unfinished))
            if workspace.is_stale:
                batch.retire(every=True)
                workspace.close()
        if (batch := self._batch) is None:
            batch = workspace.open(list(requests), self._is_last, self._lengths, self._totals)
            batch.keeps_states = self._keeps_states
        else:
            batch.add(self._arrived)
        self._arrived = []
        batch.fill()
        if not batch.seats:
            workspace.check_progress()
        return batch

    def _collect(self) -> None:
        if self._batch is not None:
            if self._batch.flight is not None:
                self._batch.collect(self._updated)
            self._batch.retire()

    def _look_for_stops(self) -> None:
        for request in self._updated:
            request.look_for_stops()
            if request.done:
                self._unfinished.pop(request, None)

    def _awaits_caller(self) -> bool:
        """Whether slots are idle that the successors of requests that have ended could fill."""
        if self._is_last or self._batch is None or any(s.waiting for s in self._batch.schedulers):
            return False
        return not self._arrived and any(request.done for request in self._updated)

    def _at_most_drafts(self, drafter: Drafter | None) -> Drafter | None:
        return with_length(drafter, self._lengths[-1]) if self._lengths else drafter

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """The requests are the truth, from which a batch that was interrupted is built again."""
        try:
            yield
        except BaseException:
            self._workspace.close()
            raise


def _for_any_length(method: Any, lossy: Thresholds | None) -> Method:
    """Only exact target-only verification gives the same text whatever is drafted."""
    if method not in ("auto", "target_only") or lossy is not None:
        got = f"method={method!r}" if lossy is None else f"lossy={lossy}"
        raise ValueError(f'num_drafts="auto" needs exact "target_only" verification; got {got}')
    return "target_only"
