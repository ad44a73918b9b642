"""Initialisation of untrained heads."""

from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Float, Int, PRNGKeyArray

from jaxspec.models.heads.base import Head
from jaxspec.models.heads.loading import HEADS, head_class
from jaxspec.models.language_model import LanguageModel
from jaxspec.training.corpus import Corpus

KINDS = tuple(dict.fromkeys(head.kind for head in HEADS))

_TEXTS_MEASURED = 64
_SMALLEST_RMS = 1e-4  # so that a dead channel's weights fit in float16


def taps_for(kind: str, target: LanguageModel) -> tuple[int, ...]:
    """The target's states that `record` must keep for this kind of head."""
    return head_class(kind, target).taps_for(target)


def new_head(key: PRNGKeyArray, kind: str, target: LanguageModel, corpus: Corpus) -> Head:
    """A head with random weights, sized for the target and scaled for the corpus's states."""
    return make_head(key, kind, target, corpus, {})


def make_head(
    key: PRNGKeyArray, kind: str, target: LanguageModel, corpus: Corpus, changes: dict[str, Any]
) -> Head:
    """`new_head`, with changes to its config."""
    ids = by_frequency(corpus, target.vocab_size)
    head = head_class(kind, target).for_target(target, ids, rngs=nnx.Rngs(key), **changes)
    check_taps(corpus, head)
    if (projection := head.feature_projection) is not None:
        # The target's channels differ in size a thousandfold, so the weights standardise them.
        sizes = _channel_rms(corpus, head)
        weight = projection.weight[...]
        projection.weight[...] = (weight / sizes[None]).astype(weight.dtype)
    return head


def by_frequency(corpus: Corpus, vocab_size: int) -> Int[np.ndarray, " vocab"]:
    """Every id, commonest first. Ties go to the lower, which tokenizers give to common text."""
    return np.argsort(-np.bincount(corpus.tokens.ravel(), minlength=vocab_size), kind="stable")


def check_taps(corpus: Corpus, head: Head) -> None:
    if missing := set(head.taps) - corpus.states.keys():
        raise ValueError(f"the corpus lacks the head's taps {sorted(missing)}")


def _channel_rms(corpus: Corpus, head: Head) -> Float[np.ndarray, " inputs"]:
    generated = corpus.generated[:_TEXTS_MEASURED]
    features: Any = [corpus.states[tap][:_TEXTS_MEASURED][generated] for tap in head.taps]
    inputs = np.asarray(head.join(features), np.float32)
    return np.maximum(np.sqrt(np.mean(inputs**2, axis=0)), _SMALLEST_RMS)
