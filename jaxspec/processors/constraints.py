"""Constrained decoding (Willard and Louf, 2023): an automaton masks the tokens on the device."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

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
# How many arrays, objects and strings may be open at once.
_DEEPEST = 128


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
    return _constraint(automata.over_bytes(pattern), tokenizer, f"matches {pattern!r:.80}")


def json_schema(schema: Mapping[str, Any] | str, tokenizer: Any) -> Processor:
    """`regex`, for JSON that is valid under a schema, given as a dictionary or as text.

    Properties come in the schema's order, with at most one space between any two symbols.

    Raises:
        ValueError: If a keyword cannot be enforced, naming it, or if the schema is too large.
    """
    automaton = schemas.over_bytes(json.loads(schema) if isinstance(schema, str) else schema)
    return _constraint(automaton, tokenizer, "is valid under the schema")


def _constraint(automaton: automata.Automaton, tokenizer: Any, goal: str) -> Processor:
    if not hasattr(tokenizer, "token_bytes"):
        raise TypeError(f"tokenizer must be from models.load_tokenizer; got a {type(tokenizer)}")
    automaton, (classes, symbols) = automata.over_tokens(automaton, tokenizer.token_bytes)
    if not automaton.accepts.any():
        raise ValueError(f"the tokenizer can spell no text that {goal}")
    automaton.accepts[DEAD] = True  # it follows the stop token
    end = tokenizer.backend.eos_token_id
    tables = *map(_table, automaton), _table(symbols, num_padded=1)
    return _Constraint(
        *jax.device_put((*tables, classes, np.int32(PADDING if end is None else end)))
    )


class _Place(NamedTuple):
    state: Int[Array, ""]
    depth: Int[Array, ""]
    stack: Int[Array, " depth"]  # the top first


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Constraint:
    """An `Automaton` and its `Spellings`."""

    moves: Table
    accepts: Table
    opens: Table
    exits: Table
    symbols: Table
    classes: Int[Array, " tokens"]
    end_token: Any  # for a sequence that has no stop tokens

    def init(self, prompt: Context) -> _Place:
        return _Place(jnp.int32(START), jnp.int32(0), jnp.zeros(_DEEPEST, jnp.int32))

    def advance(self, state: _Place, token: Int[Array, ""]) -> _Place:
        return self._read(state, self.symbols.entries[take(self.classes, token)])

    def __call__(self, logits: Float[Array, " vocab"], context: Context) -> Float[Array, " vocab"]:
        symbols, place = self.symbols.entries, context.state
        # A token pops at most once for each of its symbols.
        top = place._replace(stack=place.stack[: symbols.shape[1]])
        is_open = jax.vmap(self._read, (None, 0))(top, symbols).state != DEAD
        goes_on = is_open[take(self.classes, jnp.arange(len(logits)))]
        stops = is_stop(context.stop_tokens, len(logits))
        stops = jnp.where(stops.any(), stops, is_stop(self.end_token, len(logits)))
        is_whole = self.accepts.entries[place.state]
        masked = jnp.where(jnp.where(stops, is_whole, goes_on), logits, -jnp.inf)
        # A match that cannot go on must end, even if `min_length` has banned that.
        is_stuck = is_whole & jnp.all(masked == -jnp.inf) & jnp.isfinite(logits).any()
        return jnp.where(is_stuck & stops, 0, masked)

    def _read(self, place: _Place, symbols: Int[Array, " length"]) -> _Place:
        moves, opens, exits = self.moves.entries, self.opens.entries, self.exits.entries

        def step(place: _Place, symbol: Int[Array, ""]) -> tuple[_Place, None]:
            state, depth, stack = place
            moved = moves[state, symbol]  # DEAD for padding, so that nothing is pushed or popped
            pushes, pops = opens[moved], exits[moved] > 0
            after = jnp.where(pops, moves[stack[0], exits[moved]], moved)
            depth = depth + pushes - pops
            stack = jnp.where(pushes, jnp.append(state, stack[:-1]), stack)
            stack = jnp.where(pops, jnp.roll(stack, -1), stack)
            after = jnp.where(depth > _DEEPEST, DEAD, jnp.where(symbol == 0, state, after))
            return _Place(after, depth, stack), None

        place = place._replace(state=jnp.where(symbols[0] == 0, DEAD, place.state))
        return jax.lax.scan(step, place, symbols)[0]


def _table(entries: np.ndarray, num_padded: int = 2) -> Table:
    added = [max(round_up(size), _SMALLEST_TABLE) - size for size in entries.shape]
    return Table(np.pad(entries, [(0, n * (axis < num_padded)) for axis, n in enumerate(added)]))
