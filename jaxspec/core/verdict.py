"""What every verifier returns."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Int

from jaxspec.core.indexing import PADDING
from jaxspec.utils import checks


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

    @classmethod
    def from_decisions(
        cls,
        draft_tokens: Int[ArrayLike, " K"],
        accepted: Bool[ArrayLike, " K"],
        replacements: Int[ArrayLike, " K+1"],
    ) -> "Verdict":
        """For a chain: keeps the drafts up to the first refusal, and then takes that row's token.

        Args:
            draft_tokens: -1 ends the chain.
            accepted: Whether each draft would pass, were it reached.
            replacements: For each row of the target, the token to end with; -1 if it is a bad row.

        Examples:
            >>> Verdict.from_decisions([7, 8], [True, False], [1, 2, 3]).tokens
            Array([ 7,  2, -1], dtype=int32)
        """
        drafts = checks.integers("draft_tokens", draft_tokens, ("K",))
        replacements = checks.integers("replacements", replacements, (len(drafts) + 1,))
        passes = jnp.asarray(accepted)
        if (passes.shape, passes.dtype) != (drafts.shape, bool):
            raise ValueError(f"accepted must be {len(drafts)} booleans; got {jax.typeof(passes)}")
        count = jnp.argmin(jnp.append(passes & (drafts >= 0), False)).astype(jnp.int32)
        rows, last = jnp.arange(len(replacements), dtype=jnp.int32), replacements[count]
        tokens = jnp.where(rows < count, jnp.pad(drafts, (0, 1)), PADDING).at[count].set(last)
        status = jnp.where(last < 0, Status.BAD_TARGET_ROW.value, 0).astype(jnp.int32)
        return cls(tokens, count, jnp.where(rows <= count, rows, PADDING), status)
