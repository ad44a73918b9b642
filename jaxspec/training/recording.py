"""Records a corpus a slice at a time, so that an interrupted run keeps the finished slices."""

import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jaxtyping import PRNGKeyArray

from jaxspec.decoding.limits import check_prompt
from jaxspec.engine.inputs import Prompt
from jaxspec.models.language_model import LanguageModel
from jaxspec.training.checkpoints import Checkpoints, digest
from jaxspec.training.corpus import Corpus, record, state_shapes
from jaxspec.utils import checks

SLICE_SIZE = 64


def record_in_slices(
    key: PRNGKeyArray,
    target: LanguageModel,
    prompts: Sequence[Prompt],
    taps: Iterable[int],
    *,
    length: int,
    checkpoint: str | Path | None = None,
    progress: bool = False,
) -> Corpus:
    """`record`, which saves each slice in the folder `checkpoint` and reads those found there."""
    length, taps = checks.count("length", length, 4), tuple(sorted({*taps, -1}))
    count = checks.count("the number of prompts", len(prompts), 1)
    rows = [
        check_prompt(f"prompts[{i}]", prompt, target.vocab_size, None).astype(np.int32)
        for i, prompt in enumerate(prompts)
    ]
    if (longest := max(map(len, rows))) >= length:
        raise ValueError(f"length must exceed the longest prompt's {longest}; got {length}")
    corpus, saved = _allocate(target, count, length, taps), None
    if checkpoint is not None:
        settings = {
            "seed": digest(jax.random.key_data(key)),
            "target": digest((repr(target.config), target)),
            "prompts": digest(rows),
            "taps": list(taps),
            "length": length,
            "slice size": SLICE_SIZE,
        }
        saved = Checkpoints(checkpoint, settings)

    for number, first in enumerate(range(0, count, SLICE_SIZE)):
        texts = slice(first, min(first + SLICE_SIZE, count))
        views = jax.tree.map(lambda array, texts=texts: array[texts], corpus)
        if saved and number in saved.numbers:
            part = saved.restore(number, views)
        else:
            if progress:
                print(f"texts {first + 1} to {texts.stop} of {count}", file=sys.stderr)
            own_key = jax.random.fold_in(key, number)
            part = record(own_key, target, rows[texts], taps, length=length, progress=progress)
            if saved:
                saved.save(number, part)
        jax.tree.map(np.copyto, views, part)
    return corpus


def _allocate(target: LanguageModel, count: int, length: int, taps: tuple[int, ...]) -> Corpus:
    """An unfilled corpus. One too large for the host is an error now, and not hours later."""
    shapes = dict(zip(taps, state_shapes(target, taps), strict=True))
    needed = 2 * count * (length - 1) * sum(map(math.prod, shapes.values()))
    if needed > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"the states of {count} texts of {length} tokens take {needed / 1e9:.1f} GB, and this "
            f"host has {memory / 1e9:.1f} GB; use fewer texts"
        )
    states = {tap: np.empty((count, length - 1, *x), jnp.bfloat16) for tap, x in shapes.items()}
    return Corpus(np.empty((count, length), np.int32), states, np.empty((count, length - 1), bool))
