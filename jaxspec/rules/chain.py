"""Where a chain of drafts stops, and why. Row `i` of each array judges draft `i`.

The arrays may be longer than the chain: every row from the last on has the token -1.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxspec.rules.noise import LARGEST_COIN

PADDING = -1


class Status(enum.IntFlag):
    """The bits of `Verdict.status`. A bad draft costs speed; a bad target row ends the text."""

    CLEAN = 0
    BAD_DRAFT_PROBABILITY = 1
    BAD_DRAFT_TOKEN = 2
    BAD_TARGET_ROW = 4


class Verdict(NamedTuple):
    """The result of verifying K drafts.

    Attributes:
        tokens: The accepted drafts, then one token from the target, then -1. That one token
            is missing if `status` has `BAD_TARGET_ROW`.
        num_accepted: How many drafts were accepted.
        path: The target rows that were used, from 0, then -1.
        status: `Status` bits; 0 is clean.
    """

    tokens: Int[Array, "*batch K+1"]
    num_accepted: Int[Array, "*batch"]
    path: Int[Array, "*batch K+1"]
    status: Int[Array, "*batch"]


class Stop(NamedTuple):
    """The first row that accepts no draft. `rejected` means a sound draft lost its test."""

    row: Int[Array, ""]
    status: Int[Array, ""]
    rejected: Bool[Array, ""]

    def verdict(self, drafts: Int[Array, " rows"], last_token: Int[Array, ""]) -> Verdict:
        rows = lax.iota(jnp.int32, len(drafts))
        emits = (rows == self.row) & (self.status != Status.BAD_TARGET_ROW.value)
        tokens = jnp.where(rows < self.row, drafts, jnp.where(emits, last_token, PADDING))
        return Verdict(tokens, self.row, jnp.where(rows <= self.row, rows, PADDING), self.status)


def stop_by_ratio(
    drafts: Int[Array, " rows"],
    known: Bool[Array, " rows"],
    usable: Bool[Array, " rows"],
    target_probs: Float[Array, " rows"],
    draft_probs: Float[Array, " rows"],
    coins: Float[Array, " rows"],
) -> Stop:
    """Accepts each draft with probability min(1, target / draft), up to the first failure.

    Args:
        drafts: The draft tokens.
        known: Whether the draft is in either vocabulary.
        usable: Whether the target row is a distribution.
        target_probs: The target's probability of the draft.
        draft_probs: The drafter's probability of the draft.
        coins: Uniform on [0, 1).
    """
    plausible = (draft_probs > 0) & (draft_probs <= 1)
    passed = jnp.clip(coins, 0, LARGEST_COIN) * draft_probs < target_probs
    flaws = jnp.where(plausible, 0, jnp.int32(Status.BAD_DRAFT_PROBABILITY.value))
    return _first_stop(drafts, known, usable, passed, flaws)


def stop_by_match(
    drafts: Int[Array, " rows"], known: Bool[Array, " rows"], samples: Int[Array, " rows"]
) -> Stop:
    """Accepts drafts while they equal the target's own samples, which are -1 for a bad row."""
    return _first_stop(drafts, known, samples != PADDING, drafts == samples, jnp.int32(0))


def at_row(values: Array, row: Int[Array, ""]) -> Array:
    """`values[row]`, in a form that a kernel can apply to a tile."""
    here = lax.iota(jnp.int32, len(values)) == row
    return jnp.sum(jnp.where(here, values, 0), dtype=values.dtype)


def residual(target_probs: Array, draft_probs: Array) -> Array:
    """The mass that the target has beyond the draft's. A corrupt draft entry counts as 0."""
    draft_probs = jnp.where((draft_probs >= 0) & (draft_probs <= 1), draft_probs, 0)
    return jnp.maximum(target_probs - draft_probs, 0)


def first_past(weights: Float[Array, " n"], threshold: Float[Array, ""]) -> Int[Array, ""]:
    """The first positive weight whose running sum exceeds `threshold`, or else the last one."""
    places = lax.iota(jnp.int32, len(weights))
    last = jnp.max(jnp.where(weights > 0, places, 0))
    return jnp.min(jnp.where((weights > 0) & (jnp.cumsum(weights) > threshold), places, last))


def _first_stop(drafts: Array, known: Array, usable: Array, passed: Array, flaws: Array) -> Stop:
    proposed = drafts != PADDING
    flaws = jnp.where(proposed, jnp.where(known, flaws, Status.BAD_DRAFT_TOKEN.value), 0)
    status = jnp.where(usable, flaws, Status.BAD_TARGET_ROW.value)
    tested = proposed & (status == 0)
    # One reduction finds the row and carries its outcome in the low bits.
    outcomes = lax.iota(jnp.int32, len(drafts)) << 4 | status << 1 | tested.astype(jnp.int32)
    first = jnp.min(jnp.where(tested & passed, 2**31 - 1, outcomes))
    return Stop(first >> 4, first >> 1 & 7, first & 1 == 1)
