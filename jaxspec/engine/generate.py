"""`generate`: any number of prompts through an `Engine`, to their ends."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from jaxspec.core.sampling_params import Sampling
from jaxspec.core.verify_methods import Method, Thresholds
from jaxspec.decoding.state import Finish
from jaxspec.decoding.step import Logprobs
from jaxspec.dispatch import Implementation
from jaxspec.engine.engine import Engine
from jaxspec.engine.inputs import Prompt, is_batch, is_list
from jaxspec.engine.prompt_cache import PromptCache
from jaxspec.engine.request import Request
from jaxspec.protocols import AcceptanceRule, Drafter, Model, Processor

_STREAMING_VISIT = 0.2  # seconds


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
            many as there are sequences or as fit in memory, up to 512.
        prompt_cache: Keeps texts for later calls. Within a call, common prefixes are read once
            anyway.
        capacity: Room for a prompt and its output; by default enough, or all the target has.
        cache_bytes: The most memory for caches; by default most of what is free.
        method: As in `decode_step`. With `num_drafts="auto"` it is "target_only", so that timing
            cannot change the text.
        lossy: As in `verify`.
        logprobs: As in `decode_step`.
        implementation: As in `decode_step`.
        mesh: Devices to use. Its axis "batch" splits the prompts, and "model" the vocabulary
            and any weights that are sharded along it; see `models.shard`.
        stream: Called for each step with a sequence's index, `prompt * n + sample`, and its
            new tokens. If it returns `Finish.CANCELLED`, that sequence ends.
        progress: Show a progress bar.

    Returns:
        A `Generation` for one prompt, or a list of them for a list of prompts. With `n` above
        1, a list of `n` stands for each.

    Raises:
        ValueError: At once, if a prompt and its budget could not fit in memory even alone.
        BaseException: Whatever ends the decoding, Ctrl-C included, has the results so far in its
            `generations`. The `finish` of the unfinished ones is `RUNNING`.

    Warns:
        RuntimeWarning: If a sequence ends because the target's logits were not finite.
    """
    own, shared = (processor, None) if is_list(processor) else (None, processor)
    engine = Engine(
        target,
        drafter,
        capacity=capacity,
        batch_size=batch_size,
        cache_bytes=cache_bytes,
        processor=cast(Processor | None, shared),
        method=method,
        lossy=lossy,
        logprobs=logprobs,
        implementation=implementation,
        mesh=mesh,
        prompt_cache=prompt_cache,
    )
    requests = engine.add_batch(
        key,
        prompts,
        max_new_tokens=max_new_tokens,
        sampling=sampling,
        processor=own,
        stop_tokens=stop_tokens,
        stop_sequences=stop_sequences,
        stop_strings=stop_strings,
        tokenizer=tokenizer,
        n=n,
        last=True,
    )

    def results() -> Any:
        whole_call: dict[str, Any] = {"seconds": engine.seconds, "speedup": engine.speedup}
        each: list[Any] = [dataclasses.replace(r.result(), **whole_call) for r in requests]
        if n > 1:
            each = [each[first : first + n] for first in range(0, len(each), n)]
        return each if is_batch(prompts) else each[0]

    total = sum(request.room for request in requests)
    try:
        with engine, tqdm(total=total, unit="token", disable=not progress) as bar:
            while engine.busy:
                updated = engine.step(None if stream is None else _STREAMING_VISIT)
                if stream is not None:
                    _stream(engine, updated, stream)
                bar.update(sum((r.room if r.done else len(r.output)) - r.num_seen for r in updated))
    except BaseException as error:
        error.generations = results()  # type: ignore[attr-defined]
        raise

    if failed := [r.index for r in requests if r.finish == Finish.BAD_TARGET_ROW]:
        warnings.warn(
            f"sequences {failed} ended early: the target's logits held NaN, +inf or nothing finite",
            RuntimeWarning,
            stacklevel=2,
        )
    return results()


def _stream(engine: Engine, updated: list[Request], stream: Callable[..., Any]) -> None:
    """Goes through a visit's steps in their order. A cancelled sequence loses the later ones."""
    steps = []
    for request in filter(lambda request: request.new_tokens, updated):
        ends = request.num_seen + np.cumsum([0, *request.visits[-1].num_emitted])
        pairs = enumerate(itertools.pairwise(ends.tolist()))
        steps += [(number, request.index, *pair, request) for number, pair in pairs]
    for _, index, start, end, request in sorted(steps):
        if (new := request.output[start:end]) and stream(index, new) is Finish.CANCELLED:
            engine.abort(request, keep=end)
