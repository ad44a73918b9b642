"""A model whose exact distribution is a table, and drafters that misbehave on purpose."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec import Draft
from tests.support import expected_probs


def _static(default):
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trigram:
    """Reads the token before last from its cache, so a wrong rollback changes its output."""

    table: jax.Array  # [before last, last, next]
    max_length: int | None = _static(None)
    max_rollback: int | None = _static(None)
    stop_tokens: tuple = _static(())

    @classmethod
    def random(cls, seed, size=3, **options):
        return cls(np.random.default_rng(seed).normal(0, 1, (size,) * 3).astype("f4"), **options)

    @classmethod
    def counting(cls, size=10, **options):
        """Is certain that each token follows the one below it."""
        table = np.where(np.roll(np.eye(size), 1, axis=1), 0, -np.inf)
        return cls(np.tile(table, (size, 1, 1)).astype("f4"), **options)

    @property
    def vocab_size(self):
        return self.table.shape[-1]

    def init_cache(self, capacity):
        return jnp.zeros(capacity, jnp.int32)

    def extend(self, cache, tokens, start, *, num_valid=None, last_only=False, branches=None):
        num_valid = len(tokens) if num_valid is None else num_valid
        steps = jnp.arange(len(tokens))
        places = jnp.where(steps < num_valid, start + steps, len(cache))
        cache = cache.at[places].set(tokens, mode="drop")
        previous = start + steps - 1
        if branches is not None:  # a parent is the last entry that a node sees before its own
            nodes = start - branches.num_cached + jnp.arange(branches.mask.shape[1])
            seen = branches.mask & (nodes <= previous[:, None])
            previous = jnp.max(jnp.where(seen, nodes, nodes[0] - 1), axis=1)
        before = jnp.where(previous >= 0, cache[previous], 0)
        logits = jnp.asarray(self.table)[before, tokens]
        return (logits[num_valid - 1][None] if last_only else logits), cache

    def compact(self, cache, start, path):
        places = jnp.where(path >= 0, start + jnp.arange(len(path)), len(cache))
        return cache.at[places].set(cache[start + path], mode="drop")

    def text_probs(self, prompt, count, frequency=0, **settings):
        """The probability of each continuation, in the order of `itertools.product`."""
        probs = []
        for text in itertools.product(range(self.vocab_size), repeat=count):
            tokens, chance = [0, *prompt], 1
            for number, token in enumerate(text):
                penalty = frequency * np.bincount(
                    np.int32(text[:number]), minlength=self.vocab_size
                )
                chance *= expected_probs(self.table[*tokens[-2:]] - penalty, **settings)[token]
                tokens.append(token)
            probs.append(chance)
        return probs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fixed:
    """Always proposes the same tokens, claiming to have sampled them if it has logits."""

    tokens: jax.Array
    logits: jax.Array | None = None

    def init(self, prompt, length, capacity):
        return ()

    def propose(self, key, state, tokens, length, sampling, implementation):
        return Draft(self.tokens, self.logits, None if self.logits is None else sampling), state


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ragged:
    """Ends another drafter's chain at random, whatever its tokens are."""

    inner: object

    def init(self, *arguments):
        return self.inner.init(*arguments)

    def propose(self, key, *arguments):
        draft, state = self.inner.propose(key, *arguments)
        count = len(draft.tokens)
        kept = jnp.arange(count) < jax.random.randint(jax.random.fold_in(key, 1), (), 0, count + 1)
        return draft._replace(tokens=jnp.where(kept, draft.tokens, -1)), state
