"""Assertions for your own tests, in the manner of chex. Each says what is wrong."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxspec.core.indexing import PADDING
from jaxspec.core.sampling_params import Sampling
from jaxspec.decoding.limits import check_model, check_prompt
from jaxspec.decoding.processing import as_pytree, process, state_after
from jaxspec.engine.generate import generate
from jaxspec.engine.inputs import Prompt
from jaxspec.ops.sampling.api import probabilities
from jaxspec.protocols import Context, Drafter, Model, Processor
from jaxspec.utils import checks

_SIZE, _PIECE, _LONGEST = 16, 4, 2048
_FALSE_ALARM = 1e-6


def assert_obeys_protocol(model: Model, *, atol: float = 1e-3) -> None:
    """Checks `extend` in pieces, after a rollback, with padding and at the end of the cache.

    A model that holds up to 2,048 tokens is also read up to its last position.

    Args:
        model: Must hold 16 tokens.
        atol: How far logits may differ by rounding; about 0.2 for bfloat16.
    """
    check_model("model", model)
    if opaque := [x for x in jax.tree.leaves(model) if not isinstance(x, jax.typing.ArrayLike)]:
        raise AssertionError(f"the model is not a pytree of arrays; it holds a {type(opaque[0])}")
    random = np.random.default_rng(0)
    text = jnp.asarray(random.integers(model.vocab_size, size=_SIZE), jnp.int32)
    other, empty = (text + 1) % model.vocab_size, model.init_cache(_SIZE)

    def extend(cache: Any, tokens: Array, start: int, valid: int = _PIECE, **options: bool) -> Any:
        return _extend(model, cache, tokens, jnp.int32(start), jnp.int32(valid), **options)

    def expect(logits: Array, rows: slice, fault: str) -> None:
        if logits.shape != expected[rows].shape:
            raise AssertionError(f"{fault}: got shape {logits.shape}, not {expected[rows].shape}")
        if not (error := float(jnp.max(abs(logits - expected[rows])))) <= atol:
            raise AssertionError(f"{fault}: logits are off by {error:.3g}, and atol is {atol}")

    expected = extend(empty, text, 0, _SIZE)[0].astype(jnp.float32)
    if expected.shape != (shape := (_SIZE, model.vocab_size)):
        raise AssertionError(f"logits must have shape {shape}; got {expected.shape}")
    changed, _ = extend(empty, jnp.append(text[:8], other[8:]), 0, _SIZE)
    expect(changed[:8], slice(8), "the model is not causal, or its logits are not finite")
    logits, cache = extend(extend(empty, text[:4], 0)[1], text[4:8], 4)
    expect(logits, slice(4, 8), "reading in pieces differs from reading at once")
    last, _ = extend(cache, text[8:12], 8, 3, last_only=True)
    expect(last, slice(10, 11), "last_only does not give the last valid token's row")

    kept = _PIECE - min(3, _PIECE if model.max_rollback is None else model.max_rollback)
    mixed = jnp.append(text[8 : 8 + kept], other[8 + kept : 12])
    for valid, fault in (
        (_PIECE, "a rollback leaves rejected tokens visible"),
        (kept, "padding is visible"),
    ):
        logits, later = extend(
            extend(cache, mixed, 8, valid)[1], text[8 + kept : 12 + kept], 8 + kept
        )
        expect(logits, slice(8 + kept, 12 + kept), fault)
    _, nearly_full = extend(later, jnp.append(text[12:14], other[:2]), 12, 2)
    logits, _ = extend(nearly_full, jnp.append(text[14:], other[:2]), 14)
    expect(logits[:2], slice(14, 16), "a write past the capacity lands on committed entries")

    if (size := model.max_length) is not None and size <= _LONGEST:
        text = jnp.resize(text, (size,))
        expected, cache = extend(model.init_cache(size), text, 0, size)
        logits, _ = extend(cache, jnp.append(text[-1], other[:3]), size - 1)
        expect(logits[:1], slice(size - 1, size), "drafts past max_length spoil the last position")


def assert_matches_distribution(
    target: Model,
    drafter: Drafter | None,
    prompt: Prompt,
    *,
    sampling: Sampling = Sampling(),
    processor: Processor | None = None,
    num_tokens: int = 4,
    num_samples: int = 2000,
    **options: Any,
) -> None:
    """Checks that each generated token has the target's distribution, given the text before it.

    A token's place in that distribution, likeliest first or by id, must be uniform. A right
    drafter fails once in a million; 2,000 samples find a shift of about 7% of the mass.

    Args:
        target: Its logits over each whole text are the reference.
        drafter: Is verified as `generate` would.
        prompt: Token ids.
        sampling: Temperature and filters.
        processor: Changes the reference too.
        num_tokens: Generated in each sample.
        num_samples: Their logits must fit in memory together.
        **options: For `generate`, such as `method`.
    """
    count = checks.count("num_samples", num_samples, 1)
    options |= {"sampling": sampling, "processor": processor}
    texts = _texts(target, drafter, prompt, count, num_tokens, **options)
    rows = _processed(processor, _all_at_once(target, texts)[:, -num_tokens - 1 : -1], texts)
    probs = np.asarray(_probabilities(rows, sampling), np.float64)
    tokens = texts[:, -num_tokens:, None]
    own, ids = np.take_along_axis(probs, tokens, axis=2), np.arange(target.vocab_size)
    jitter = np.random.default_rng(0).random(own.shape[:2])
    # The Dvoretzky-Kiefer-Wolfowitz bound, over both orders and every position.
    limit = math.sqrt(math.log(4 * num_tokens / _FALSE_ALARM) / (2 * count))
    likelier = (probs > own) | ((probs == own) & (ids < tokens))
    for before, sides in (likelier, ("likely", "unlikely")), (ids < tokens, ("low-id", "high-id")):
        places = np.sort(np.sum(probs * before, axis=2) + jitter * own[..., 0], axis=0)
        for position, gaps in enumerate((np.arange(count) + 0.5) / count - places.T):
            if abs(gap := gaps[np.argmax(abs(gaps))]) > limit + 0.5 / count:
                raise AssertionError(
                    f"new token {position} does not have the target's distribution: "
                    f"{sides[int(gap < 0)]} tokens get {abs(gap):.0%} too much of the mass, and "
                    f"chance explains {limit:.0%}. Were the drafts drawn as Draft.logits and "
                    "Draft.sampling say, and is the verifier exact?"
                )


def assert_greedy_matches_plain(
    target: Model,
    drafter: Drafter | None,
    prompt: Prompt,
    *,
    num_tokens: int = 32,
    atol: float = 1e-3,
    **options: Any,
) -> list[int]:
    """Checks that every greedy token is the one that plain decoding would put after that text.

    Returns:
        The places of near-ties, where another token won by at most `atol`, as rounding allows.
    """
    (text,) = _texts(target, drafter, prompt, 1, num_tokens, sampling=Sampling(0.0), **options)
    logits = _one_by_one(target, text)[None, -num_tokens - 1 : -1]
    rows = np.asarray(_processed(options.get("processor"), logits, text[None])[0], np.float32)
    tokens, best = text[-num_tokens:], rows.argmax(axis=1)
    gaps = rows.max(axis=1) - rows[np.arange(num_tokens), tokens]
    for place in np.flatnonzero(~(gaps <= atol)):
        raise AssertionError(
            f"new token {place} is {tokens[place]}, and plain decoding prefers {best[place]} by "
            f"{gaps[place]:.3g}, which is no near-tie (atol is {atol}). Check the target's "
            "rollback with assert_obeys_protocol."
        )
    return np.flatnonzero(tokens != best).tolist()


def _texts(
    target: Model, drafter: Drafter | None, prompt: Prompt, count: int, size: int, **options: Any
) -> np.ndarray:
    check_model("target", target)
    ids = check_prompt("prompt", prompt, target.vocab_size, target.max_length)
    capacity = len(ids) + checks.count("num_tokens", size, 1)
    options |= {"max_new_tokens": size, "capacity": capacity, "stop_tokens": []}
    results = generate(jax.random.key(0), target, drafter, ids, n=count, **options)
    results = results if count > 1 else [results]
    for result in results:
        if len(result.tokens) < size:
            raise AssertionError(f"a sequence ended early: {result.finish.name}")
    return np.array([[*ids, *result.tokens] for result in results], np.int32)


@jax.jit(static_argnames="last_only")
def _extend(
    model: Model, cache: Any, tokens: Array, start: Array, valid: Array, last_only: bool = False
) -> Any:
    return model.extend(cache, tokens, start, num_valid=valid, last_only=last_only)


def _processed(
    processor: Processor | None, logits: Float[Array, "texts size vocab"], texts: np.ndarray
) -> Float[Array, "texts size vocab"]:
    """The logits are for each text's last tokens. Each state is made afresh from the prompt."""
    if processor is None:
        return logits
    processor, places = as_pytree(processor), jnp.arange(texts.shape[1], dtype=jnp.int32)
    lengths = places[-logits.shape[1] :]

    def one(processor: Processor, row: Array, text: Array, length: Array) -> Array:
        tokens = jnp.where(places < length, text, PADDING)
        context = Context(tokens, length, lengths[0], jnp.full(1, PADDING))
        return process(processor, row, context._replace(state=state_after(processor, context)))

    along = jax.vmap(jax.vmap(one, (None, 0, None, 0)), (None, 0, 0, None))
    return jax.jit(along)(processor, logits.astype(jnp.float32), texts, lengths)


_probabilities = jax.jit(jax.vmap(jax.vmap(probabilities, (0, None)), (0, None)))


@jax.jit
def _all_at_once(model: Model, texts: Array) -> Float[Array, "texts T vocab"]:
    return jax.vmap(lambda text: model.extend(model.init_cache(len(text)), text, 0)[0])(texts)


@jax.jit
def _one_by_one(model: Model, text: Array) -> Float[Array, "T vocab"]:
    def step(cache: Any, start: Array) -> tuple[Any, Array]:
        logits, cache = model.extend(cache, text[start][None], start)
        return cache, logits[0]

    return jax.lax.scan(step, model.init_cache(len(text)), jnp.arange(len(text)))[1]
