"""The training loop: a head learns the target's next-token distributions from a `Corpus`."""

import contextlib
import dataclasses
import functools
import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from jaxspec.engine.inputs import Prompt
from jaxspec.models.deepseek.v4.attention import DeepseekAttention
from jaxspec.models.deepseek.v32.attention import LatentAttention
from jaxspec.models.heads.base import Head
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.layers import Linear
from jaxspec.models.weights import dequantize
from jaxspec.training.checkpoints import Checkpoints, digest
from jaxspec.training.corpus import Corpus
from jaxspec.training.init_heads import by_frequency, check_taps, new_head, taps_for
from jaxspec.training.loss import DraftVocab, as_float32, distillation_loss, sample_rows
from jaxspec.training.migration import as_first_released, head_digest
from jaxspec.training.recording import record_in_slices
from jaxspec.utils import checks
from jaxspec.utils.training_defaults import LENGTH, STEPS

TRAINED = nnx.All(nnx.Param, *(nnx.Not(nnx.PathContains(x)) for x in ("embed_tokens", "lm_head")))
SECONDS_PER_CHECKPOINT = 120
_WARMUP_STEPS = 10


class _State(NamedTuple):
    step: int
    weights: Any
    moments: optax.OptState


def train_head(
    key: PRNGKeyArray,
    kind: str,
    target: LanguageModel,
    prompts: Sequence[Prompt],
    *,
    length: int = LENGTH,
    steps: int = STEPS,
    checkpoint: str | Path | None = None,
    progress: bool = False,
) -> Head:
    """`record`, `new_head` and `distil` in one, for one of `KINDS`.

    With a folder as `checkpoint`, the same call resumes an interrupted one.
    """

    def options(name: str) -> dict[str, Any]:
        folder = None if checkpoint is None else Path(checkpoint) / name
        return {"checkpoint": folder, "progress": progress}

    checks.count("steps", steps, 1)
    taps = taps_for(kind, target)
    corpus = record_in_slices(key, target, prompts, taps, length=length, **options("corpus"))
    head = new_head(key, kind, target, corpus)
    return distil(key, head, target, corpus, steps=steps, **options(kind))


def distil(
    key: PRNGKeyArray,
    head: Head,
    target: LanguageModel,
    corpus: Corpus,
    *,
    steps: int = STEPS,
    batch_size: int = 6,
    learning_rate: float = 0.02,
    checkpoint: str | Path | None = None,
    progress: bool = False,
) -> Head:
    """Trains a copy of a head in float32, with Muon (Jordan et al., 2024).

    Args:
        key: Chooses the batches.
        head: A new or a trained one. Its embedding, output layer and vocabulary are frozen.
        target: The model that the corpus came from.
        corpus: From `record`, with the head's taps.
        steps: How many updates.
        batch_size: Texts in each.
        learning_rate: The peak, after a linear warm-up and before a linear decay.
        checkpoint: A folder that the run is saved in, every two minutes and at Ctrl-C. The same
            call resumes from it, and gives the same head as if it had not been interrupted.
        progress: Show a progress bar.
    """
    steps, batch_size = checks.count("steps", steps, 1), checks.count("batch_size", batch_size, 1)
    if not 0 <= learning_rate < math.inf:
        raise ValueError(f"learning_rate must be finite, and 0 or more; got {learning_rate}")
    head.check_target(target)
    check_taps(corpus, head)
    head, seed, saved = dequantize(head), jax.random.key_data(key), None
    if checkpoint is not None:
        sizes = {"steps": steps, "batch_size": batch_size, "learning_rate": float(learning_rate)}
        head, saved = _open_run(checkpoint, key, head, target, corpus, sizes)
    graph, original, *fixed = nnx.split(_without_fp8(head), TRAINED, ...)
    vocab, units = DraftVocab.of(head, target), _units(head)
    ranks = np.argsort(by_frequency(corpus, target.vocab_size))
    commonest = np.argsort(ranks[np.asarray(vocab.ids)])
    rates = np.asarray(_schedule(learning_rate, steps)(jnp.arange(steps)))

    def advance(state: _State) -> tuple[_State, float]:
        step, weights, moments = state
        # Randomness follows from the step's number, so a resumed run sees the same batches.
        random = np.random.default_rng([step, *seed.tolist()])
        texts = random.integers(len(corpus.tokens), size=batch_size)
        batch = jax.tree.map(lambda array: array[texts], corpus)
        data = jax.random.fold_in(key, step), fixed, vocab, batch, sample_rows(random, commonest)
        weights, moments, loss = _update(graph, weights, moments, units, rates[step], *data)
        if not np.isfinite(loss):
            raise ValueError(f"the loss is {loss} at step {step}; lower learning_rate")
        return _State(step + 1, weights, moments), float(loss)

    weights = as_float32(original)
    state = _State(0, weights, _muon(0.0).init(weights))
    if saved and saved.numbers:
        state = saved.restore(max(saved.numbers), state)
    label = type(head).__name__
    with tqdm(desc=label, total=steps, initial=state.step, disable=not progress) as bar:
        state = _run(advance, state, steps, saved, bar)

    trained = nnx.clone(head)
    nnx.update(
        trained, jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), state.weights, original)
    )
    return trained


def _open_run(
    folder: str | Path,
    key: PRNGKeyArray,
    head: Head,
    target: LanguageModel,
    corpus: Corpus,
    sizes: dict[str, Any],
) -> tuple[Head, Checkpoints]:
    """The folder's checkpoints, and the head that they began from."""
    settings = {
        "seed": digest(jax.random.key_data(key)),
        "head": head_digest(head),
        "target": digest(target.embeddings),
        "corpus": digest(corpus),
    } | sizes
    try:
        return head, Checkpoints(folder, settings, keep=1)
    except ValueError:
        earlier = as_first_released(key, head, target, corpus)
        with contextlib.suppress(ValueError):
            return earlier, Checkpoints(folder, settings | {"head": head_digest(earlier)}, keep=1)
        raise


def _run(
    advance: Callable[[_State], tuple[_State, float]],
    state: _State,
    steps: int,
    saved: Checkpoints | None,
    bar: tqdm,
) -> _State:
    """Saves whenever the inner loop ends: when time is up, at the last step, or at Ctrl-C."""
    while (first := state.step) < steps:
        due = time.monotonic() + SECONDS_PER_CHECKPOINT
        try:
            for _ in range(first, steps):
                state, loss = advance(state)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()
                if time.monotonic() >= due:
                    break
        finally:
            if saved and state.step > first:
                saved.save(state.step, state)
    return state


def _schedule(peak: float, steps: int) -> optax.Schedule:
    """Warm-up, then constant for the rest of the first third, then linear decay to zero."""
    stable_until = steps // 3
    warmup = min(_WARMUP_STEPS - 1, stable_until)
    rise = optax.linear_schedule(peak / _WARMUP_STEPS, peak, max(warmup, 1))
    decay = optax.linear_schedule(peak, 0.0, steps - stable_until)
    return optax.join_schedules([rise, decay], [stable_until])


def _muon(rate: Array | float) -> optax.GradientTransformation:
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0)

    def axes_of(path: Any, weight: Array) -> Any:
        """The rest are left to Adam."""
        is_table = re.search("markov_w|codebook", jax.tree_util.keystr(path))
        return matrix if weight.ndim == 2 and not is_table else None

    axes = functools.partial(jax.tree.map_with_path, axes_of)
    return optax.contrib.muon(
        rate, weight_decay=0.1, ns_steps=4, muon_weight_dimension_numbers=axes
    )


def _units(head: Head) -> Any:
    """The optimiser sees each weight divided by its unit.

    The feature projection's columns differ in size as widely as the target's channels do. In
    their units they all look freshly initialised, so that one learning rate suits them.
    """
    units = jax.tree.map(lambda _: np.float32(1), head)
    if isinstance(projection := head.feature_projection, Linear):
        weight = np.asarray(projection.weight[...], np.float32)
        sizes = np.sqrt(np.mean(weight**2, axis=0, keepdims=True) * weight.shape[1])
        units.feature_projection.weight.set_value(np.where(sizes > 0, sizes, 1))
    return jax.tree.map_with_path(
        # DSpark's tables start from the target's, which full steps would wash out.
        lambda path, unit: np.float32(0.1) if "markov_w" in jax.tree_util.keystr(path) else unit,
        nnx.state(units, TRAINED),
    )


@functools.partial(jax.jit, static_argnums=0)
def _update(
    graph: Any,
    weights: Any,
    moments: Any,
    units: Any,
    rate: Array,
    key: Array,
    fixed: Any,
    *data: Any,
) -> Any:
    def loss_of(weights: Any) -> Array:
        return distillation_loss(key, nnx.merge(graph, weights, *fixed), *data)

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    updates, moments = _muon(rate).update(
        jax.tree.map(jnp.multiply, gradients, units),
        moments,
        jax.tree.map(jnp.divide, weights, units),
    )
    return optax.apply_updates(weights, jax.tree.map(jnp.multiply, updates, units)), moments, loss


def _without_fp8(head: Head) -> Head:
    """Rounding to FP8 has no gradient, so a head trains with caches that are not quantised."""
    head = nnx.clone(head)
    for _, module in nnx.iter_graph(head):
        if isinstance(module, DeepseekAttention | LatentAttention):
            module.config = dataclasses.replace(module.config, fp8=False)
    return head
