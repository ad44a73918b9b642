"""Drafts by looking the text's ending up: in the text itself, and in finished ones.

The second is the idea of SuffixDecoding (Oliaro et al., 2024). A hash table of fixed size takes the
place of its suffix tree, so that the search runs on the device.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, PRNGKeyArray

from jaxspec.core.indexing import PADDING, take
from jaxspec.core.sampling_params import Sampling
from jaxspec.decoding.lengths import check_num_drafts
from jaxspec.dispatch import Implementation
from jaxspec.protocols import Draft
from jaxspec.utils import checks

_STATIC = {"static": True}
_LONGEST_MATCH = 32
# A place is filed under the tokens before it, once for each of these lengths. The longest reaches
# past the end of a chat template, into the prompt itself.
_HASHED = 1, 2, 4, 16
_TEXTS_PER_BUCKET = 8
_MULTIPLIERS = np.cumprod(np.full(_HASHED[-1], 0x9E3779B1, np.uint32), dtype=np.uint32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NGramDrafter:
    """Finds the text's ending earlier in the text, and drafts what followed it there.

    The longest match wins, then the latest. With no match there are no drafts.

    Attributes:
        num_drafts: Tokens to draft each step, or "auto".
        min_ngram: The shortest ending that counts as a match.
        max_ngram: The longest ending that is compared.

    Examples:
        >>> text = jnp.array([7, 8, 9, 5, 7, 8, -1, -1])
        >>> draft, _ = NGramDrafter(3).propose(None, (), text, 6, Sampling())
        >>> draft.tokens
        Array([9, 5, 7], dtype=int32)
    """

    num_drafts: Any = dataclasses.field(default=4, metadata=_STATIC)
    _: dataclasses.KW_ONLY
    min_ngram: int = dataclasses.field(default=1, metadata=_STATIC)
    max_ngram: int = dataclasses.field(default=4, metadata=_STATIC)

    def __post_init__(self) -> None:
        check_num_drafts(self.num_drafts)
        checks.count("max_ngram", self.max_ngram, checks.count("min_ngram", self.min_ngram, 1))

    def init(self, prompt: Int[Array, " P"], length: Int[Array, ""], capacity: int) -> tuple[()]:
        return ()

    def propose(
        self,
        key: PRNGKeyArray,
        state: tuple[()],
        tokens: Int[Array, " capacity"],
        length: Int[Array, ""],
        sampling: Sampling,
        implementation: Implementation | None = None,
    ) -> tuple[Draft, tuple[()]]:
        matched, following = look_back(tokens, length, self.max_ngram, self.num_drafts)
        return Draft(jnp.where(matched >= self.min_ngram, following, PADDING)), state


def look_back(
    tokens: Int[Array, " capacity"], length: Int[Array, ""], longest: int, count: int
) -> tuple[Int[Array, ""], Int[Array, " count"]]:
    """The length of the text's longest ending that came earlier, and what last followed it."""
    ends, back = jnp.arange(len(tokens))[None], 1 + jnp.arange(longest)[:, None]
    agrees = (tokens[ends - back] == tokens[length - back]) & (ends >= back) & (ends < length)
    matched = jnp.min(jnp.where(agrees, longest, back - 1), axis=0)
    end = jnp.max(jnp.where(matched == jnp.max(matched), ends[0], 0))
    # Where the earlier text runs into the present, it is taken to repeat.
    return jnp.max(matched), tokens[end + jnp.arange(count) % jnp.maximum(length - end, 1)]


class Store(NamedTuple):
    """Finished texts, in NumPy arrays that `remember` changes in place.

    Attributes:
        tokens: A ring of the texts, with -1 between them.
        places: In the ring, by bucket. Entries may be stale, so a match is always checked.
        counts: Where the next text goes, and how many have gone before.
    """

    tokens: Int[np.ndarray, " size"]
    places: Int[np.ndarray, "buckets texts"]
    counts: Int[np.ndarray, "2"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SuffixDrafter:
    """Finds the text's ending in itself and in finished texts, which vote on what follows.

    `generate` adds each text as it finishes, so use one drafter for many calls. What it holds
    changes the speed, and never the output.

    Attributes:
        num_drafts: Tokens to draft each step, or "auto".
        max_tokens: The size of the store, whose oldest texts go first. A token takes 20 bytes.

    Examples:
        >>> drafter = SuffixDrafter(3, max_tokens=64)
        >>> drafter.remember([1, 2], [3, 4, 5])
        >>> drafter.propose(None, (), jnp.array([9, 2, 3, -1]), 3, Sampling())[0].tokens
        Array([ 4,  5, -1], dtype=int32)
    """

    num_drafts: Any = dataclasses.field(default=8, metadata=_STATIC)
    _: dataclasses.KW_ONLY
    max_tokens: int = dataclasses.field(default=2**19, metadata=_STATIC)
    store: Any = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_num_drafts(self.num_drafts)
        size = checks.count("max_tokens", self.max_tokens, 2)
        if self.store is None:
            shape = size // 2, _TEXTS_PER_BUCKET
            tokens, places = (np.full(each, PADDING, np.int32) for each in (size, shape))
            object.__setattr__(self, "store", Store(tokens, places, np.zeros(2, np.int32)))

    def remember(self, prompt: Any, output: Any) -> None:
        """Adds a finished text, of which only the output will be drafted."""
        (tokens, places, counts), context = self.store, prompt[-_LONGEST_MATCH:]
        text = np.concatenate([context, output, [PADDING]]).astype(np.int32)[-len(tokens) :]
        ring = (counts[0] + np.arange(len(text))) % len(tokens)
        tokens[ring] = text
        starts = np.arange(max(len(text) - 1 - len(output), 0), len(text) - 1)
        behind = starts[:, None] - 1 - np.arange(_HASHED[-1])
        buckets = _buckets(np.where(behind >= 0, text.take(behind, mode="clip"), PADDING), places)
        places[buckets, counts[1] % _TEXTS_PER_BUCKET] = ring[starts, None]
        counts[:] = (ring[-1] + 1) % len(tokens), (counts[1] + 1) % _TEXTS_PER_BUCKET

    def init(self, prompt: Int[Array, " P"], length: Int[Array, ""], capacity: int) -> tuple[()]:
        return ()

    def propose(
        self,
        key: PRNGKeyArray,
        state: tuple[()],
        tokens: Int[Array, " capacity"],
        length: Int[Array, ""],
        sampling: Sampling,
        implementation: Implementation | None = None,
    ) -> tuple[Draft, tuple[()]]:
        ring, table = jnp.asarray(self.store.tokens), jnp.asarray(self.store.places)
        back, ahead = 1 + jnp.arange(_LONGEST_MATCH), jnp.arange(self.num_drafts)
        ending = take(tokens, length - back, fill=PADDING)
        places = table[_buckets(ending[None, : _HASHED[-1]], table)].reshape(-1, 1)
        agrees = (ring[(places - back[None]) % len(ring)] == ending[None]) & (ending[None] >= 0)
        is_repeat = jnp.tril(places == places.T, -1).any(axis=1, keepdims=True)
        matched = jnp.where(agrees & (places >= 0) & ~is_repeat, _LONGEST_MATCH, back[None] - 1)

        own_match, own_chain = look_back(tokens, length, _LONGEST_MATCH, self.num_drafts)
        chains = jnp.vstack([own_chain, ring[(places + ahead[None]) % len(ring)]])
        return Draft(_vote(chains, jnp.append(own_match, matched.min(axis=1)))), state


def _buckets(endings: Any, table: Any) -> Any:
    """For endings whose last token comes first, in NumPy or in JAX."""
    sums = ((endings + 2).astype("u4") * _MULTIPLIERS[None]).cumsum(axis=1, dtype="u4")
    hashes = sums[:, np.array(_HASHED) - 1]
    return ((hashes ^ hashes >> 15) % np.uint32(len(table))).astype("i4")


def _vote(chains: Int[Array, "n K"], matched: Int[Array, " n"]) -> Int[Array, " K"]:
    """A longer match has more votes. A chain that loses a vote takes no part in later ones."""

    def choose(votes: Array, tokens: Array) -> tuple[Array, Array]:
        votes = jnp.where(tokens >= 0, votes, 0)
        totals = jnp.sum(jnp.where(tokens[:, None] == tokens[None], votes[None], 0), axis=1)
        winner = jnp.where(totals.max() > 0, tokens[jnp.argmax(totals)], PADDING)
        return jnp.where(tokens == winner, votes, 0), winner

    return lax.scan(choose, matched**2, chains.T)[1]
