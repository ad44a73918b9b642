"""Which rows of a `vmap` attend to the same keys, so that attention reads those once."""

from typing import Any, NamedTuple

from jaxtyping import Int


class Runs(NamedTuple):
    """Prompts that are packed end to end: run i is `counts[i]` tokens from `firsts[i]`."""

    firsts: Int[Any, " runs"]
    counts: Int[Any, " runs"]


class Spans(NamedTuple):
    """Whole pages that several sequences have in common.

    Span i is the positions from `lows[i]` to `highs[i]` of `counts[i]` sequences, which `order`
    lists from `firsts[i]`. It is the part `parts[i]` of each one's prefix.
    """

    order: Int[Any, " sequences"]
    firsts: Int[Any, " spans"]
    counts: Int[Any, " spans"]
    lows: Int[Any, " spans"]
    highs: Int[Any, " spans"]
    parts: Int[Any, " spans"]


class Cascade(NamedTuple):
    """A sequence's shared prefix, for cascade attention (Juravsky et al., "Hydragen", 2024).

    Attributes:
        spans: Of the whole batch, and so not mapped.
        ends: Where each part of the prefix ends; then zeros.
    """

    spans: Spans
    ends: Int[Any, "*sequences parts"]


CASCADE_AXES = Cascade._make((None, 0))  # for `vmap`
Sharing = Runs | Cascade
