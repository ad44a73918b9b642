"""Turns arguments, each for all prompts or with one value for each, into checked requests."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from jaxspec.core.sampling_params import Sampling
from jaxspec.decoding.limits import check_prompt
from jaxspec.engine.request import Request, Settings
from jaxspec.engine.stops import Stops
from jaxspec.ops.sampling.api import scalar_sampling
from jaxspec.protocols import Model
from jaxspec.utils import checks

Prompt = Sequence[int] | np.ndarray | Array

_STACKED_KEYS = 32


def is_batch(prompts: Any) -> bool:
    """Whether it is a list of prompts, which may be empty, and not one prompt."""
    return _is_nested(prompts) or (not isinstance(prompts, str) and np.shape(prompts)[:1] == (0,))


def is_list(processor: Any) -> bool:
    return isinstance(processor, Sequence) and not callable(processor)


def make_requests(
    key: PRNGKeyArray,
    target: Model,
    prompts: Any,
    *,
    first_index: int,
    limit: int,
    max_new_tokens: Any,
    sampling: Any,
    processor: Any,
    stop_tokens: Any,
    stops: Stops,
    has_logprobs: bool,
    n: int,
) -> tuple[list[Request], Any]:
    """Each prompt's samples in a row, and the keys' kind. No text will pass `limit` tokens."""
    single, n = not is_batch(prompts), checks.count("n", n, 1)
    named = {"prompt": prompts} if single else {f"prompts[{i}]": p for i, p in enumerate(prompts)}
    rows = [
        check_prompt(*item, target.vocab_size, target.max_length).astype(np.int32)
        for item in named.items()
    ]
    if not (size := len(rows)):
        return [], None
    if (longest := max(map(len, rows))) > limit:
        raise ValueError(f"prompt must have from 1 to {limit} tokens; got {longest}")
    budgets = _each("max_new_tokens", max_new_tokens, size, np.ndim(max_new_tokens) > 0)
    budgets = [checks.count("max_new_tokens", np.asarray(budget)[()], 0) for budget in budgets]
    words, impl = _keys(key, size, single, n)
    own = zip(
        _stop_rows(stop_tokens, target, size, single),
        _samplings(sampling, size),
        _each("processor", processor, size, is_list(processor)),
        strict=True,
    )
    requests: list[Request] = []
    for row, budget, shared in zip(rows, budgets, own, strict=True):
        limits = min(budget, limit), min(len(row) + budget, limit)
        for _ in range(n):
            settings = Settings(words[len(requests)], *shared, stops, has_logprobs)
            requests.append(Request(first_index + len(requests), row, *limits, settings))
    return requests, impl


def _stop_rows(stop_tokens: Any, target: Model, size: int, single: bool) -> list[np.ndarray]:
    if not _is_nested(stop_tokens):
        return [_stop_tokens(stop_tokens, target)] * size
    if single:
        raise ValueError(
            f"for one prompt, stop_tokens must be a flat list of ids; got {stop_tokens!r:.80}. "
            "To stop at several tokens in a row, use stop_sequences or stop_strings."
        )
    return [_stop_tokens(row, target) for row in _each("stop_tokens", stop_tokens, size, True)]


def _stop_tokens(tokens: Sequence[int] | None, target: Model) -> np.ndarray:
    if tokens is None:
        return np.asarray(target.stop_tokens, np.int32)
    if np.shape(tokens) == (0,):
        return np.zeros(0, np.int32)
    return checks.token_ids("stop_tokens", tokens, target.vocab_size)


def _keys(key: Any, size: int, single: bool, n: int) -> tuple[np.ndarray, Any]:
    if isinstance(key, list | tuple):
        # One stack of thousands of keys would take quadratic time to compile.
        keys, some = [checks.key(each) for each in key], _STACKED_KEYS
        padded = keys + keys[:1] * (-len(keys) % some)
        parts = [_words(padded[at : at + some]) for at in range(0, len(keys), some)]
        words: Any = np.concatenate(jax.device_get(parts))[: len(keys)]
        key = jax.random.wrap_key_data(words, impl=jax.random.key_impl(keys[0]))
    if (key := checks.key(key, None)).ndim:
        key = checks.key(key, (size,))
    elif not single:
        key = jax.random.split(key, size)
    if n > 1:
        key = jax.vmap(lambda key: jax.random.split(key, n))(key.ravel())
    return np.asarray(jax.random.key_data(key)).reshape(size * n, -1), jax.random.key_impl(key)


@jax.jit
def _words(keys: list[PRNGKeyArray]) -> Array:
    return jax.random.key_data(jnp.stack(keys))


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
