"""Models whose tokens attend to earlier ones, with a cache or without."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.adapters.binding import bind
from jaxspec.protocols import Model
from jaxspec.utils import checks
from jaxspec.utils.vmap import batch_max

_STATIC = {"static": True}


def recomputing(
    forward: Callable[..., Array],
    *weights: Any,
    batched: bool = False,
    max_length: int | None = None,
    stop_tokens: Sequence[int] = (),
) -> Model:
    """For a causal model that has no cache for several tokens. Each step rereads the whole text.

    Args:
        forward: From the weights and `tokens[T]` to `logits[T, vocab]`.
        *weights: Pytrees of arrays.
        batched: Whether `forward` takes and gives a leading batch axis.
        max_length: The most tokens that the model holds. If it is not given, the model is shown
            no position beyond the prompt and the budget.
        stop_tokens: The tokens that end a text.

    Examples:
        >>> bigram = recomputing(lambda table, tokens: table[tokens], jnp.eye(3))
        >>> bigram.extend(bigram.init_cache(4), jnp.array([2]), 0)[0]
        Array([[0., 0., 1.]], dtype=float32)
    """
    read = Partial(_reread_batched if batched else _reread, bind(forward, weights))
    return _adapt(read, None, max_length, stop_tokens)


def cached(
    forward: Callable[..., tuple[Array, Any]],
    init_cache: Callable[..., Any],
    *weights: Any,
    max_length: int | None = None,
    stop_tokens: Sequence[int] = (),
) -> Model:
    """For a model whose cache is addressed by position.

    It need not mind padding or the end of the cache: in their place it rereads earlier tokens.

    Args:
        forward: From the weights, a cache, `tokens[T]` and their first position to
            `logits[T, vocab]` and the cache. A token must attend to no later position.
        init_cache: From the weights and a number of positions to an empty cache.
        *weights: Pytrees of arrays.
        max_length: The most tokens that the model holds. If it is not given, the model is shown
            no position beyond the prompt and the budget.
        stop_tokens: The tokens that end a text.
    """
    return _adapt(bind(forward, weights), bind(init_cache, weights), max_length, stop_tokens)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Adapter:
    """Its cache is the text, and the model's own cache if it has one."""

    read: Callable[..., tuple[Array, Any]]
    make_cache: Callable[[int], Any] | None
    max_length: int | None = dataclasses.field(metadata=_STATIC)
    stop_tokens: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    vocab_size: int = dataclasses.field(metadata=_STATIC)
    max_rollback = None

    @property
    def has_unknown_limit(self) -> bool:
        return self.max_length is None

    @property
    def needs_exact_capacity(self) -> bool:
        """A model that rereads its text is shown every position of the capacity."""
        return self.has_unknown_limit and self.make_cache is None

    def init_cache(self, capacity: int) -> tuple[Int[Array, " capacity"], Any]:
        own = None if self.make_cache is None else self.make_cache(capacity)
        return jnp.zeros(capacity, jnp.int32), own

    def extend(
        self,
        cache: tuple[Int[Array, " capacity"], Any],
        tokens: Int[Array, " T"],
        start: Int[ArrayLike, ""],
        *,
        num_valid: Int[ArrayLike, ""] | None = None,
        last_only: bool = False,
    ) -> tuple[Float[Array, "rows vocab"], Any]:
        (text, own), places = cache, jnp.asarray(start + jnp.arange(len(tokens)), jnp.int32)
        count = jnp.clip(len(tokens) if num_valid is None else num_valid, 0, len(tokens))
        end = jnp.minimum(start + count, len(text)).astype(jnp.int32)
        tokens = jnp.asarray(tokens, jnp.int32).clip(0, self.vocab_size - 1)
        text = text.at[jnp.where(places < end, places, len(text))].set(tokens, mode="drop")

        # The window ends with the last valid token, so it reaches no position that the text lacks.
        width = min(len(tokens), len(text))
        first = jnp.maximum(end - width, 0)

        def read(own: Any, end: Array) -> tuple[Array, Any]:
            # What must be read beyond the end is a token that is known to do no harm.
            shown = jnp.where(jnp.arange(len(text)) < end, text, text[0])
            if self.make_cache is None:
                return self.read(shown, first + jnp.arange(width))
            return self.read(own, shown[first + jnp.arange(width)], first)

        if last_only or len(tokens) == 1:
            logits, own = read(own, end)
            return logits[jnp.maximum(end - 1 - first, 0)][None], (text, own)
        logits, own, sound = _read_sound_prefix(read, own, first, places[0] + 1, end)
        rows = logits[jnp.clip(places - first, 0, width - 1)]
        return jnp.where(((places >= sound) & (places < end))[:, None], jnp.nan, rows), (text, own)


def _read_sound_prefix(
    read: Callable[[Any, Array], tuple[Array, Any]],
    own: Any,
    first: Array,
    least: Array,
    end: Array,
) -> tuple[Float[Array, "T vocab"], Any, Int[Array, ""]]:
    """Reads up to `end` or, while the logits hold NaN or +inf, up to a token sooner.

    Most attention multiplies a later token's value by zero, so a draft that overflows would
    spoil the rows before it, and the cache. Usually there is one reading.
    """

    def read_sooner(carry: Any) -> Any:
        _, own, end, spoilt = carry
        end -= spoilt
        logits, own = read(own, end)
        is_bad = ~jnp.all(logits < jnp.inf, axis=1) & (first + jnp.arange(len(logits)) < end)
        return logits, own, end, (jnp.any(is_bad) & (end > least)).astype(jnp.int32)

    logits = jax.eval_shape(read, own, end)[0]
    start = jnp.zeros(logits.shape, logits.dtype), own, end + 1, jnp.int32(1)
    return lax.while_loop(lambda carry: batch_max(carry[3]) > 0, read_sooner, start)[:3]


def _adapt(read: Any, make_cache: Any, max_length: int | None, stops: Sequence[int]) -> Model:
    def trial(read: Any, make_cache: Any) -> Array:
        tokens = jnp.zeros(2, jnp.int32)
        text = jnp.zeros(4, jnp.int32)
        arguments = (text, tokens) if make_cache is None else (make_cache(4), tokens, tokens[0])
        return checks.floats("the model's logits for 2 tokens", read(*arguments)[0], (2, "vocab"))

    if max_length is not None:
        checks.count("max_length", max_length, 1)
    vocab_size = jax.eval_shape(trial, read, make_cache).shape[1]
    return _Adapter(read, make_cache, max_length, tuple(stops), vocab_size)


def _reread(forward: Any, text: Array, places: Array) -> tuple[Array, None]:
    return checks.floats("the model's logits", forward(text), (len(text), "vocab"))[places], None


def _reread_batched(forward: Any, *arguments: Array) -> tuple[Array, None]:
    return _reread(lambda text: forward(text[None])[0], *arguments)
