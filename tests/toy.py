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

    def extend(self, cache, tokens, start, *, num_valid=None, last_only=False):
        num_valid = len(tokens) if num_valid is None else num_valid
        steps = jnp.arange(len(tokens))
        places = jnp.where(steps < num_valid, start + steps, len(cache))
        cache = cache.at[places].set(tokens, mode="drop")
        before = jnp.where(start + steps > 0, cache[start + steps - 1], 0)
        logits = jnp.asarray(self.table)[before, tokens]
        return (logits[num_valid - 1][None] if last_only else logits), cache

    def text_probs(self, prompt, count, **settings):
        """The probability of each continuation, in the order of `itertools.product`."""
        probs = []
        for text in itertools.product(range(self.vocab_size), repeat=count):
            tokens = [0, *prompt, *text]
            steps = [tokens[i - 2 : i + 1] for i in range(len(prompt) + 1, len(tokens))]
            probs.append(
                np.prod([expected_probs(self.table[a, b], **settings)[c] for a, b, c in steps])
            )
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
