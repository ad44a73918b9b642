"""Turns `generate`'s arguments into checked requests, with sizes that similar calls share."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from jaxspec.core.indexing import PADDING
from jaxspec.core.sampling_params import Sampling
from jaxspec.decoding.lengths import is_auto, lengths_for, with_length
from jaxspec.decoding.limits import check_capacity, check_model, check_prompt, fitting_capacity
from jaxspec.engine.processors import alike, converted, is_list
from jaxspec.engine.request import Request, Settings
from jaxspec.ops.sampling.api import scalar_sampling
from jaxspec.protocols import Drafter, Model, Processor
from jaxspec.utils import checks
from jaxspec.utils.chunks import round_up

Prompt = Sequence[int] | np.ndarray | Array

_FEWEST_STOPS = 8


class Job(NamedTuple):
    """The requests of one call, with each prompt's samples in a row.

    Attributes:
        single: Whether there was one prompt, and not a list of them.
        capacity: Room for any of the texts.
        is_rounded: Whether that was left to us, and may as well be larger.
        lengths: The numbers of drafts to choose among, if any. `drafter` has the last of them.
        processor: As it was given: one for all the prompts, or a list with one for each.
    """

    target: Model
    drafter: Drafter | None
    requests: list[Request]
    single: bool
    capacity: int
    is_rounded: bool
    key_impl: Any
    lengths: tuple[int, ...] = ()
    processor: Any = None

    @property
    def models(self) -> list[Any]:
        return [self.target, getattr(self.drafter, "model", None)]

    def ready_processors(self, capacity: int) -> Processor | None:
        """Gives each request its own processor, or else returns the one that they share."""
        sizes = self.target.vocab_size, capacity, len(self.requests[0].settings.stop_tokens)
        if not is_list(self.processor):
            return None if self.processor is None else converted(self.processor, *sizes)
        each, n = alike(self.processor, *sizes), len(self.requests) // len(self.processor)
        for request in self.requests:
            request.settings = request.settings._replace(processor=each[request.index // n])
        return None


def make_job(
    key: PRNGKeyArray,
    target: Model,
    drafter: Drafter | None,
    prompts: Any,
    *,
    max_new_tokens: Any,
    sampling: Any,
    processor: Any = None,
    stop_tokens: Any = None,
    capacity: int | None = None,
    n: int = 1,
) -> Job:
    check_model("target", target)
    single, n = not _is_nested(prompts), checks.count("n", n, 1)
    named = {"prompt": prompts} if single else {f"prompts[{i}]": p for i, p in enumerate(prompts)}
    rows = [
        check_prompt(*item, target.vocab_size, target.max_length).astype(np.int32)
        for item in named.items()
    ]
    size, lengths = len(rows), [len(row) for row in rows]
    budgets = _each("max_new_tokens", max_new_tokens, size, np.ndim(max_new_tokens) > 0)
    budgets = [checks.count("max_new_tokens", np.asarray(budget)[()], 0) for budget in budgets]

    keys = _keys(key, size, single, n)
    job = Job(target, drafter, [], single, 0, capacity is None, jax.random.key_impl(keys))
    if is_auto(drafter):
        choices = lengths_for(target, drafter)
        job = job._replace(drafter=with_length(drafter, choices[-1]), lengths=choices)
    if capacity is None:
        capacity = round_prompt(max(lengths)) + round_budget(max(budgets))
        if any(getattr(model, "needs_exact_capacity", False) for model in job.models):
            job, capacity = job._replace(is_rounded=False), max(map(operator.add, lengths, budgets))
        capacity = fitting_capacity(target, capacity)
    capacity = check_capacity(target, capacity, max(lengths))

    words = np.asarray(jax.random.key_data(keys))
    shared = zip(
        _stop_rows(stop_tokens, target, size, single),
        _samplings(sampling, size),
        strict=True,
    )
    for number, (row, budget, own) in enumerate(zip(rows, budgets, shared, strict=True)):
        limits = min(budget, capacity), min(len(row) + budget, capacity)
        for index in range(number * n, (number + 1) * n):
            job.requests.append(Request(index, row, *limits, Settings(words[index], *own)))
    if is_list(processor):
        processor = _each("processor", processor, size, True)
    return job._replace(capacity=capacity, processor=processor)


def round_prompt(length: int) -> int:
    return max(round_up(length), 64)


def round_budget(budget: int) -> int:
    return max(round_up(budget), 128)


def _stop_rows(stop_tokens: Any, target: Model, size: int, single: bool) -> np.ndarray:
    if single and _is_nested(stop_tokens):
        raise ValueError(
            f"for one prompt, stop_tokens must be a flat list of ids; got {stop_tokens!r:.80}. "
            "To stop at several tokens in a row, use stop_sequences or stop_strings."
        )
    each = _each("stop_tokens", stop_tokens, size, _is_nested(stop_tokens))
    rows = [_stop_tokens(row, target) for row in each]
    return pad_rows(rows, max(round_up(max(map(len, rows))), _FEWEST_STOPS))


def _stop_tokens(tokens: Sequence[int] | None, target: Model) -> np.ndarray:
    if tokens is None:
        return np.asarray(target.stop_tokens, np.int32)
    if np.shape(tokens) == (0,):
        return np.zeros(0, np.int32)
    return checks.token_ids("stop_tokens", tokens, target.vocab_size)


def _keys(key: PRNGKeyArray, size: int, single: bool, n: int) -> PRNGKeyArray:
    if isinstance(key, list | tuple):
        key = jnp.stack([checks.key(each) for each in key])
    if (key := checks.key(key, None)).ndim:
        keys = checks.key(key, (size,))
    else:
        keys = key[None] if single else jax.random.split(key, size)
    return keys if n == 1 else jax.vmap(lambda key: jax.random.split(key, n))(keys).ravel()


def _samplings(sampling: Any, size: int) -> list[Sampling]:
    if isinstance(sampling, Sampling):
        return _unstack(jax.device_get(sampling.broadcast((size,))), size)
    each = _each("sampling", sampling, size, isinstance(sampling, Sequence))
    return jax.device_get([scalar_sampling("sampling", one) for one in each])


def _unstack[T](batch: T, size: int) -> list[T]:
    leaves, structure = jax.tree.flatten(batch)
    return [jax.tree.unflatten(structure, [leaf[row] for leaf in leaves]) for row in range(size)]


def _each(name: str, value: Any, size: int, per_prompt: bool) -> list[Any]:
    if not per_prompt:
        return [value] * size
    if len(value) != size:
        raise ValueError(f"{name} must have one entry for each of {size} prompts; got {len(value)}")
    return list(value)


def _is_nested(value: Any) -> bool:
    is_list = isinstance(value, Sequence) or np.ndim(value) > 0
    return is_list and len(value) > 0 and np.ndim(value[0]) > 0


def pad_rows(rows: Sequence[np.ndarray | list[int]], width: int) -> np.ndarray:
    padded = np.full((len(rows), width), PADDING, np.int32)
    for destination, row in zip(padded, rows, strict=True):
        destination[: len(row)] = row
    return padded
