"""Sampling one token from a row of logits."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int, PRNGKeyArray, UInt32

from jaxspec.core.logit_stats import Rows
from jaxspec.core.rng import Noise, Stream, key_words
from jaxspec.core.sampling_params import Sampling
from jaxspec.dispatch import Implementation, run
from jaxspec.ops.sampling import vocab_parallel
from jaxspec.ops.sampling.xla import draw, row_probs
from jaxspec.pallas.sampling.sample import sample_rows
from jaxspec.utils import checks


def sample(
    key: PRNGKeyArray,
    logits: Float[ArrayLike, " vocab"],
    sampling: Sampling = Sampling(),
    *,
    position: Int[ArrayLike, ""] = 0,
    implementation: Implementation | None = None,
) -> Int[Array, ""]:
    """Draws a token from `probabilities(logits, sampling)`, by Gumbel-max.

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
        # Tokens have no gradient, and kernels no rule for one.
        lax.stop_gradient(Rows(logits[None], scalar_sampling("sampling", sampling))),
        filtered=may_filter(logits, sampling),
        implementation=implementation,
    )


def probabilities(
    logits: Float[ArrayLike, " vocab"], sampling: Sampling = Sampling()
) -> Float[Array, " vocab"]:
    """The distribution that `sample` and `verify` draw from; all NaN if there is none.

    Its gradient, in the logits and the temperature, is that of the softmax over the kept tokens.

    Examples:
        >>> probabilities(jnp.array([2.0, 1.0, 2.0]), Sampling(top_k=1))
        Array([0.5, 0. , 0.5], dtype=float32)
    """
    logits = checks.floats("logits", logits, ("vocab",))
    return _probabilities(logits, scalar_sampling("sampling", sampling))


@jax.custom_jvp
def _probabilities(logits: Array, sampling: Sampling) -> Array:
    return row_probs(logits, sampling)


@_probabilities.defjvp
def _(arguments: tuple[Array, Sampling], tangents: tuple[Array, Sampling]) -> tuple[Array, Array]:
    """Which tokens are kept is a step function, so the search for the cut is left out."""
    probs, (logits, sampling) = _probabilities(*arguments), arguments
    is_greedy, wide = sampling.temperature == 0, logits.astype(jnp.float32)
    # Selecting, before and after, keeps out the NaN of a logit of -inf or of log(0).
    moves, temperature = (probs != 0) & ~is_greedy, jnp.where(is_greedy, 1, sampling.temperature)
    scaled = jnp.where(moves, wide - jnp.max(wide), 0) / temperature
    change = tangents[0].astype(jnp.float32) - scaled * tangents[1].temperature
    change = jnp.where(moves, change, 0) / temperature
    return probs, jnp.where(moves, probs * (change - jnp.sum(probs * change)), 0)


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
    noise = Noise.of(key, position)
    if vocab_parallel.is_split(row.logits):
        return vocab_parallel.sample(noise, row, implementation)
    return run(
        implementation,
        lambda: draw(row_probs(row.logits[0], row.sampling), noise, Stream.SAMPLE)[None],
        lambda backend: sample_rows(key, position, row, filtered=filtered, backend=backend).samples,
    )[0]
