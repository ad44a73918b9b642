"""`generate`: any number of prompts, through a batch of slots that are refilled as they finish."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from jaxspec.core.sampling_params import Sampling
from jaxspec.core.verify_methods import Method, Thresholds
from jaxspec.decoding.state import Finish
from jaxspec.decoding.step import Logprobs
from jaxspec.dispatch import Implementation
from jaxspec.engine.engine import SECONDS_PER_VISIT, Loop
from jaxspec.engine.inputs import Prompt, make_job
from jaxspec.engine.prompt_cache import PromptCache
from jaxspec.engine.request import Request
from jaxspec.engine.stops import Stops
from jaxspec.protocols import AcceptanceRule, Drafter, Model, Processor

# A sequence runs on past a stop sequence until the host next looks in.
_SECONDS_PER_VISIT_WITH_STOPS = 0.05


def generate(
    key: PRNGKeyArray,
    target: Model,
    drafter: Drafter | None,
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
    batch_size: int | None = None,
    prompt_cache: PromptCache | None = None,
    capacity: int | None = None,
    cache_bytes: int | None = None,
    method: Method | AcceptanceRule = "auto",
    lossy: Thresholds | None = None,
    logprobs: Logprobs = False,
    implementation: Implementation | None = None,
    mesh: Mesh | None = None,
    stream: Callable[[int, list[int]], Any] | None = None,
    progress: bool = False,
) -> Any:
    """Generates tokens with the target's distribution, whatever the drafter proposes.

    `key`, `max_new_tokens`, `sampling`, `processor` and `stop_tokens` each take one value for
    all prompts or one for each. Sizes are rounded up, so that similar calls share their code.

    Args:
        key: A JAX random key, which a list of prompts splits. Give one key for each prompt to
            make a sequence independent of its place in the list.
        target: The model whose distribution the output has.
        drafter: Proposes tokens; None is plain decoding.
        prompts: One list of token ids, or any number of such lists, of any lengths.
        max_new_tokens: The length budget.
        sampling: Temperature and filters.
        processor: Changes the target's logits first; see `jaxspec.processors`.
        stop_tokens: Tokens that end a sequence; the target's own by default.
        stop_sequences: Lists of ids. An output ends as soon as it ends with one.
        stop_strings: An output ends with the token that completes one of these.
        tokenizer: Decodes the output, for `stop_strings`.
        n: Samples of each prompt, which split its key and share its prefill.
        batch_size: The number of slots, and so the most sequences in flight. By default, as
            many as there are sequences or as fit in memory, up to 256.
        prompt_cache: Keeps texts, so that a prompt which starts like one reads only the rest.
        capacity: Room for a prompt and its output; by default enough, or all the target has.
        cache_bytes: The most memory for caches; by default 80% of what is free.
        method: As in `decode_step`. With `num_drafts="auto"` it is "target_only", so that timing
            cannot change the text.
        lossy: As in `verify`.
        logprobs: As in `decode_step`.
        implementation: As in `decode_step`.
        mesh: Devices to use. Its axis "batch" splits the prompts, and "model" the vocabulary
            and any weights that are sharded along it; see `models.shard`.
        stream: Called after each step with a sequence's index, `prompt * n + sample`, and its
            new tokens. If it returns `Finish.CANCELLED`, that sequence ends.
        progress: Show a progress bar.

    Returns:
        A `Generation` for one prompt, or a list of them for a list of prompts. With `n` above
        1, a list of `n` stands for each.

    Raises:
        ValueError: At once, if a prompt and its budget could not fit in memory even alone.

    Warns:
        RuntimeWarning: If a sequence ends because the target's logits were not finite.
    """
    job = make_job(
        key,
        target,
        drafter,
        prompts,
        max_new_tokens=max_new_tokens,
        sampling=sampling,
        processor=processor,
        stop_tokens=stop_tokens,
        capacity=capacity,
        n=n,
    )
    stops = Stops(stop_sequences, stop_strings, tokenizer, target.vocab_size)
    loop = Loop(
        job,
        {"method": method, "lossy": lossy, "logprobs": logprobs, "implementation": implementation},
        batch_size=batch_size,
        cache_bytes=cache_bytes,
        prompt_cache=prompt_cache,
        mesh=mesh,
    )

    def on_steps(request: Request, num_seen: int) -> None:
        if (end := stops.find(request.output, num_seen)) is not None:
            request.stop_at(end)
        if stream is not None and (new := request.output[num_seen:]):
            answer = stream(request.index, new)
            if answer is Finish.CANCELLED and request.finish == Finish.RUNNING:
                request.finish = Finish.CANCELLED
        is_running = request.finish == Finish.RUNNING
        bar.update((len(request.output) if is_running else request.room) - num_seen)

    seconds = _SECONDS_PER_VISIT_WITH_STOPS if stops else SECONDS_PER_VISIT
    with tqdm(total=sum(r.room for r in job.requests), unit="token", disable=not progress) as bar:
        loop.run(on_steps, seconds if stream is None else 0)

    if failed := [r.index for r in job.requests if r.finish == Finish.BAD_TARGET_ROW]:
        warnings.warn(
            f"sequences {failed} ended early: the target's logits held NaN, +inf or nothing finite",
            RuntimeWarning,
            stacklevel=2,
        )
    results: list[Any] = [
        each.result(loop.seconds, loop.speedup, bool(logprobs)) for each in job.requests
    ]
    if n > 1:
        results = [results[first : first + n] for first in range(0, len(results), n)]
    return results[0] if job.single else results
