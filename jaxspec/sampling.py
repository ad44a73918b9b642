"""Sampling one token from a row of logits."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, PRNGKeyArray, UInt32

from jaxspec import checks
from jaxspec.implementation import Implementation, run
from jaxspec.pallas.rows import Rows
from jaxspec.pallas.sample import sample_rows
from jaxspec.rules.chain import PADDING
from jaxspec.rules.distribution import Sampling, scale_of, weigh
from jaxspec.rules.filters import Ladder, find_cut
from jaxspec.rules.noise import BLOCK, Noise, Stream, key_words, race


def sample(
    key: PRNGKeyArray,
    logits: Float[ArrayLike, " vocab"],
    sampling: Sampling = Sampling(),
    *,
    position: Int[ArrayLike, ""] = 0,
    implementation: Implementation | None = None,
) -> Int[Array, ""]:
    """Draws a token from `probabilities(logits, sampling)`.

    Args:
        key: A JAX random key.
        logits: Raw logits in float32, bfloat16 or float16.
        sampling: Temperature and filters.
        position: Each position has its own noise, so one key can serve a whole text.
        implementation: "triton", "interpret", "xla", or None for the fastest that works.

    Returns:
        The token, or -1 if the row holds NaN, +inf or no finite logit.

    Examples:
        >>> int(sample(jax.random.key(0), jnp.array([0.0, 2.0, 1.0]), Sampling(top_k=1)))
        1
    """
    logits = checks.floats("logits", logits, ("vocab",))
    return _sample(
        key_words(checks.key(key)),
        checks.integers("position", position, ()),
        Rows(logits[None], scalar_sampling("sampling", sampling)),
        filtered=may_filter(logits, sampling),
        implementation=implementation,
    )


def probabilities(
    logits: Float[ArrayLike, " vocab"], sampling: Sampling = Sampling()
) -> Float[Array, " vocab"]:
    """The distribution that `sample` and `verify` draw from; all NaN if there is none.

    Examples:
        >>> probabilities(jnp.array([2.0, 1.0, 2.0]), Sampling(top_k=1))
        Array([0.5, 0. , 0.5], dtype=float32)
    """
    logits = checks.floats("logits", logits, ("vocab",))
    return row_probs(logits, scalar_sampling("sampling", sampling))


@jax.jit
def row_probs(logits: Float[Array, " vocab"], sampling: Sampling) -> Float[Array, " vocab"]:
    wide = logits.astype(jnp.float32)
    peak, scale = jnp.max(wide), scale_of(sampling.temperature)

    def total_from(cut: Array, term: Callable[[Array], Array]) -> Array:
        return jnp.sum(jnp.where(wide >= cut, term(wide), 0))

    ladder = Ladder(logits.dtype, peak, peak - 8)
    cut, total = find_cut(sampling, ladder, jnp.sum(weigh(wide, peak, scale)), total_from)
    weights = weigh(wide, peak, scale, cut)
    one_hot = jnp.arange(len(wide)) == jnp.argmax(wide)
    probs = jnp.where(sampling.temperature == 0, one_hot, jnp.minimum(weights / total, 1))
    return jnp.where(total > 0, probs, jnp.nan)


def all_probs(rows: Rows) -> Float[Array, "rows vocab"]:
    return jax.vmap(row_probs, (0, None))(rows.logits, rows.sampling)


def draw(
    weights: Float[Array, " vocab"], noise: Noise, stream: Stream, rival: ArrayLike = 0
) -> Int[Array, ""]:
    """Races the blocks of tokens, then those of the winner; -1 if none beats the `rival` score."""
    blocks = jnp.pad(weights, (0, -len(weights) % BLOCK)).reshape(-1, BLOCK)
    scores = blocks.sum(axis=1) / noise.block_clocks(stream, jnp.arange(len(blocks)))
    block = jnp.argmax(scores).astype(jnp.int32)
    lanes = jnp.arange(min(BLOCK, len(weights)))
    lane = race(blocks[block, : len(lanes)], noise.token_clocks(stream, lanes))
    return jnp.where(scores[block] > rival, block * BLOCK + lane, PADDING)


def draw_rows(rows: Rows, noise: Noise) -> Int[Array, " rows"]:
    depths = jnp.arange(len(rows.logits), dtype=jnp.int32)
    return jax.vmap(lambda probs, depth: draw(probs, noise.ahead(depth), Stream.SAMPLE))(
        all_probs(rows), depths
    )


def scalar_sampling(name: str, sampling: Sampling) -> Sampling:
    if not isinstance(sampling, Sampling):
        raise TypeError(f"{name} must be a jaxspec.Sampling; got {sampling!r}")
    return sampling.broadcast()


def may_filter(logits: Array, *samplings: Sampling) -> bool:
    """False when the caller's trace fixes every filter as off, which saves a launch.

    An eager call keeps the launch, so that turning a filter on does not recompile.
    """
    fields = [field for s in samplings for field in ((s.top_k, 0), (s.top_p, 1), (s.min_p, 0))]
    off = all(isinstance(value, int | float) and value == default for value, default in fields)
    return not (off and checks.is_traced(logits))


@functools.partial(jax.jit, static_argnames=("filtered", "implementation"))
def _sample(
    key: UInt32[Array, "2"],
    position: Int[Array, ""],
    row: Rows,
    *,
    filtered: bool,
    implementation: Implementation | None,
) -> Int[Array, ""]:
    return run(
        implementation,
        lambda: draw_rows(row, Noise.of(key, position)),
        lambda backend: sample_rows(key, position, row, filtered=filtered, backend=backend).samples,
    )[0]
