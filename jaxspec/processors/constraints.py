"""Constrained decoding (Willard and Louf, 2023): an automaton masks the tokens on the device."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxspec.core.indexing import PADDING, take
from jaxspec.decoding.processing import Table
from jaxspec.processors import automata, schemas
from jaxspec.processors.automata import DEAD, START
from jaxspec.processors.biases import is_stop
from jaxspec.protocols import Context, Processor
from jaxspec.utils.chunks import round_up

# Tables are padded, so that most constraints share their compiled programs.
_SMALLEST_TABLE = 256


def regex(pattern: str, tokenizer: Any) -> Processor:
    """Allows only output that the pattern matches in full, and a stop token only after that.

    Each token is drawn from the target's distribution over the tokens that can still lead to a
    match. If the budget runs out first, the output is the start of a match.

    Args:
        pattern: In the syntax of Rust's `regex`: Python's, without look-around, back-references
            and word boundaries.
        tokenizer: From `models.load_tokenizer`.
    """
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a string; got {pattern!r:.80}")
    if not hasattr(tokenizer, "token_bytes"):
        raise TypeError(f"tokenizer must be from models.load_tokenizer; got a {type(tokenizer)}")
    (moves, accepts), symbols = automata.over_tokens(
        automata.over_bytes(pattern), tokenizer.token_bytes
    )
    if not accepts.any():
        raise ValueError(f"the tokenizer can spell no text that matches {pattern!r:.80}")
    accepts[DEAD] = True  # it follows the stop token
    end = tokenizer.backend.eos_token_id
    arrays = _table(moves), _table(accepts), symbols, np.int32(PADDING if end is None else end)
    return _Constraint(*jax.device_put(arrays))


def json_schema(schema: Mapping[str, Any] | str, tokenizer: Any) -> Processor:
    """`regex`, for JSON that is valid under a schema, given as a dictionary or as text.

    Properties come in the schema's order, with at most one space between any two symbols.

    Raises:
        ValueError: Naming any keyword that a finite automaton cannot enforce.
    """
    return regex(
        schemas.to_pattern(json.loads(schema) if isinstance(schema, str) else schema), tokenizer
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Constraint:
    moves: Table
    accepts: Table
    symbols: Int[Array, " tokens"]
    end_token: Any  # for a sequence that has no stop tokens

    def init(self, prompt: Context) -> Int[Array, ""]:
        return jnp.int32(START)

    def advance(self, state: Int[Array, ""], token: Int[Array, ""]) -> Int[Array, ""]:
        return self.moves.entries[state, take(self.symbols, token)]

    def __call__(self, logits: Float[Array, " vocab"], context: Context) -> Float[Array, " vocab"]:
        symbols = take(self.symbols, jnp.arange(len(logits)))
        goes_on = self.moves.entries[context.state][symbols] != DEAD
        stops = is_stop(context.stop_tokens, len(logits))
        stops = jnp.where(stops.any(), stops, is_stop(self.end_token, len(logits)))
        allowed = jnp.where(stops, self.accepts.entries[context.state], goes_on)
        return jnp.where(allowed, logits, -jnp.inf)


def _table(entries: np.ndarray) -> Table:
    added = [(0, max(round_up(size), _SMALLEST_TABLE) - size) for size in entries.shape]
    return Table(np.pad(entries, added))
