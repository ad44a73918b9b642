"""Models with a recurrent state, which is rolled back to a snapshot."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.adapters.binding import bind, trace
from jaxspec.adapters.hidden_states import Tapping, sizes_of, split_results
from jaxspec.core.extent import Extent
from jaxspec.utils import checks

_STATIC = {"static": True}


def recurrent(
    step: Callable[..., tuple[Any, ...]],
    init_state: Callable[..., Any],
    *weights: Any,
    max_rollback: int = 16,
    max_length: int | None = None,
    stop_tokens: Sequence[int] = (),
) -> Any:
    """For a model that reads one token at a time into a state, such as an RNN or Mamba.

    Args:
        step: From the weights, a state and one token to `logits[vocab]` and the next state,
            and perhaps the hidden states, as for `cached`.
        init_state: From the weights to the state before any token, a pytree of arrays.
        *weights: Pytrees of arrays.
        max_rollback: The most drafts in a step. A sequence keeps that many states, and one more.
        max_length: The most tokens that the model holds, if there is a limit.
        stop_tokens: The tokens that end a text.

    Examples:
        >>> counter = recurrent(lambda n, token: (jnp.eye(9)[n + token], n + token), lambda: 0)
        >>> counter.extend(counter.init_cache(4), jnp.array([2, 3]), 0)[0].argmax(axis=1)
        Array([2, 5], dtype=int32)
    """

    sizes: dict[str, Any] = {}

    def trial(step: Any, init_state: Any) -> None:
        before = jax.tree.map(jnp.asarray, init_state())
        logits, after, hidden = split_results(step(before, jnp.int32(0)), 2)
        if (got := _types(after)) != (expected := _types(before)):
            raise ValueError(f"step must give a state like init_state's, {expected}; got {got}")
        logits = checks.floats("the model's logits for one token", logits, ("vocab",))
        sizes.update(vocab_size=len(logits), hidden_sizes=sizes_of(hidden))

    functions = bind(step, weights), bind(init_state, weights)
    trace(trial, *functions)
    return _Recurrent(
        *functions,
        checks.count("max_rollback", max_rollback, 0),
        None if max_length is None else checks.count("max_length", max_length, 1),
        tuple(stop_tokens),
        **sizes,
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Recurrent(Tapping):
    """Its cache is a ring of the states after each of the latest tokens."""

    step: Callable[[Any, Array], tuple[Any, ...]]
    init_state: Callable[[], Any]
    max_rollback: int = dataclasses.field(metadata=_STATIC)
    max_length: int | None = dataclasses.field(metadata=_STATIC)
    stop_tokens: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    vocab_size: int = dataclasses.field(metadata=_STATIC)
    hidden_sizes: tuple[int, ...] = dataclasses.field(metadata=_STATIC)

    def init_cache(self, capacity: int) -> tuple[Any, Extent]:
        ring = jax.tree.map(lambda x: lax.broadcast(x, (self.max_rollback + 1,)), self.init_state())
        return ring, Extent.empty()

    def extend_tapped(
        self,
        cache: tuple[Any, Extent],
        tokens: Int[Array, " T"],
        start: Int[ArrayLike, ""],
        *,
        taps: tuple[int, ...],
        num_valid: Int[ArrayLike, ""] | None = None,
        last_only: bool = False,
    ) -> tuple[Float[Array, "rows vocab"], list[Array], Any]:
        self.check_taps(taps)
        (ring, extent), size = cache, self.max_rollback + 1
        span, extent = extent.extend(
            start, len(tokens), num_valid, capacity=self.max_length, max_rollback=self.max_rollback
        )

        def read(carry: Any, token: tuple[Array, Array, Array]) -> Any:
            (state, ring, last), (token_id, position, refused) = carry, token
            logits, state, hidden = split_results(self.step(state, token_id), 2)
            logits, is_valid = jnp.where(refused, jnp.nan, logits), position < span.end
            place = jnp.where(is_valid, position % size, size)
            ring = jax.tree.map(lambda old, new: old.at[place].set(new, mode="drop"), ring, state)
            last = jnp.where(is_valid | refused, logits, last)
            return (state, ring, last), (None if last_only else logits, [hidden[i] for i in taps])

        def before_start(initial: ArrayLike, states: Array) -> Array:
            return jnp.where(span.start == 0, initial, states[(span.start - 1) % size])

        state = jax.tree.map(before_start, self.init_state(), ring)
        ids = jnp.asarray(tokens, jnp.int32).clip(0, self.vocab_size - 1)
        last = jnp.zeros_like(jax.eval_shape(self.step, state, ids[0])[0])
        inputs = ids, span.start + jnp.arange(len(ids)), span.refused
        (_, ring, last), (logits, hidden) = lax.scan(read, (state, ring, last), inputs)
        return last[None] if last_only else logits, hidden, (ring, extent)


def _types(state: Any) -> Any:
    return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", state)
