"""Models whose tokens attend to earlier ones, with a cache or without."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxspec.adapters.binding import bind, trace
from jaxspec.adapters.early_exit import exit_early
from jaxspec.adapters.hidden_states import Tapping, sizes_of, split_results
from jaxspec.adapters.windows import Reading, Window, read_around_overflows
from jaxspec.protocols import Branches
from jaxspec.utils import checks

_STATIC = {"static": True}


def recomputing(
    forward: Callable[..., Any],
    *weights: Any,
    batched: bool = False,
    trees: bool = False,
    max_length: int | None = None,
    stop_tokens: Sequence[int] = (),
) -> Any:
    """For a causal model that has no cache for several tokens. Each step rereads the whole text.

    Args:
        forward: From the weights and `tokens[T]` to `logits[T, vocab]`, and perhaps the hidden
            states, as for `cached`.
        *weights: Pytrees of arrays.
        batched: Whether `forward` takes and gives a leading batch axis.
        trees: Whether it also takes `positions[T]` and `mask[T, T]`, and so can read trees.
        max_length: The most tokens that the model holds. If it is not given, the model is shown
            no position beyond the prompt and the budget.
        stop_tokens: The tokens that end a text.

    Examples:
        >>> bigram = recomputing(lambda table, tokens: table[tokens], jnp.eye(3))
        >>> bigram.extend(bigram.init_cache(4), jnp.array([2]), 0)[0]
        Array([[0., 0., 1.]], dtype=float32)
    """
    read = Partial(_reread_batched if batched else _reread, bind(forward, weights))
    return _adapt(read, None, trees, max_length, stop_tokens)


def cached(
    forward: Callable[..., tuple[Any, ...]],
    init_cache: Callable[..., Any],
    *weights: Any,
    trees: bool = False,
    max_length: int | None = None,
    stop_tokens: Sequence[int] = (),
) -> Any:
    """For a model whose cache is addressed by position.

    It need not mind padding or the end of the cache: in their place it rereads earlier tokens.

    Args:
        forward: From the weights, a cache, `tokens[T]` and their first position to
            `logits[T, vocab]` and the cache. A token must attend to no later position. For heads,
            it also gives a list of hidden states, each `[T, hidden]`: the input of every layer,
            and last that of the output layer.
        init_cache: From the weights and a number of positions to an empty cache.
        *weights: Pytrees of arrays.
        trees: Whether `forward` also takes `positions[T]` and `mask[T, capacity]`, and so can read
            trees. It still caches the tokens in a row, from their first position.
        max_length: The most tokens that the model holds. If it is not given, the model is shown
            no position beyond the prompt and the budget.
        stop_tokens: The tokens that end a text.
    """
    read = Partial(_read_cached, bind(forward, weights))
    return _adapt(read, bind(init_cache, weights), trees, max_length, stop_tokens)


Cache = tuple[Int[Array, " capacity"], Any]  # the text, and the model's own cache if it has one


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Adapter(Tapping):
    read: Callable[..., Reading]
    make_cache: Callable[[int], Any] | None
    max_length: int | None = dataclasses.field(metadata=_STATIC)
    stop_tokens: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    vocab_size: int = dataclasses.field(metadata=_STATIC)
    hidden_sizes: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    max_rollback = None

    @property
    def has_unknown_limit(self) -> bool:
        return self.max_length is None

    @property
    def needs_exact_capacity(self) -> bool:
        """A model that rereads its text is shown every position of the capacity."""
        return self.has_unknown_limit and self.make_cache is None

    def init_cache(self, capacity: int) -> Cache:
        own = None if self.make_cache is None else self.make_cache(capacity)
        return jnp.zeros(capacity, jnp.int32), own

    def first_layers(self, count: int, read_out: Callable[..., Array], *weights: Any) -> Any:
        """The model without its later layers, for a `ModelDrafter`.

        Args:
            count: How many layers are kept. The others cost nothing, if each has its own arrays.
            read_out: The final norm and output layer, from `weights` and `[T, hidden]` to logits.
            *weights: Pytrees of arrays.
        """
        self.check_taps([checks.count("count", count, 1)])
        read = Partial(_exit_after(count), self.read, bind(read_out, weights))
        trees = isinstance(self, _TreeAdapter)
        return _adapt(read, self.make_cache, trees, self.max_length, self.stop_tokens)

    def extend_tapped(
        self,
        cache: Cache,
        tokens: Int[Array, " T"],
        start: Int[ArrayLike, ""],
        *,
        taps: tuple[int, ...],
        num_valid: Int[ArrayLike, ""] | None = None,
        last_only: bool = False,
        branches: Branches | None = None,
    ) -> tuple[Float[Array, "rows vocab"], list[Array], Cache]:
        self.check_taps(taps)
        (text, own), places = cache, jnp.asarray(start + jnp.arange(len(tokens)), jnp.int32)
        count = jnp.clip(len(tokens) if num_valid is None else num_valid, 0, len(tokens))
        end = jnp.minimum(start + count, len(text)).astype(jnp.int32)
        tokens = jnp.asarray(tokens, jnp.int32).clip(0, self.vocab_size - 1)
        text = text.at[jnp.where(places < end, places, len(text))].set(tokens, mode="drop")

        # The entries end with the last valid token, so none has a position that the text lacks.
        window, width = Window(places[0], end, len(text), branches), min(len(tokens), len(text))
        entries = jnp.maximum(end - width, 0) + jnp.arange(width, dtype=jnp.int32)

        def read(own: Any, is_hidden: Array) -> Reading:
            # What is hidden or past the end is shown as a token that is known to do no harm.
            shown = jnp.where(jnp.arange(len(text)) < end, text, text[0])
            shown = shown.at[entries].set(jnp.where(is_hidden, text[0], shown[entries]))
            reading = self._read(own, shown, entries, window)
            return reading._replace(hidden=[reading.hidden[tap] for tap in taps])

        rows = jnp.clip(places - entries[0], 0, width - 1)
        if last_only or len(tokens) == 1:
            logits, own, hidden = read(own, entries >= end)
            logits = logits[jnp.maximum(end - 1 - entries[0], 0)][None]
        else:
            logits, own, hidden = read_around_overflows(read, own, window, entries)
            logits = logits[rows]
        return logits, [x[rows] for x in hidden], (text, own)

    def _read(self, own: Any, text: Array, entries: Array, window: Window) -> Reading:
        if self.make_cache is not None:
            return self.read(own, text[entries], entries[0], *self._layout(window, entries))
        whole = self.read(None, text, *self._layout(window, jnp.arange(len(text), dtype=jnp.int32)))
        return jax.tree.map(lambda x: x[entries], whole)

    def _layout(self, window: Window, entries: Array) -> tuple[Array, ...]:
        """What the function takes besides the tokens."""
        if window.branches is not None:
            raise ValueError("to read a tree, the adapter needs trees=True")
        return ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _TreeAdapter(_Adapter):
    def compact(self, cache: Cache, start: Int[Array, ""], path: Int[Array, " N"]) -> Cache:
        """An array's axis of positions is the one that grows with the capacity."""
        capacity = len(cache[0])
        places = jnp.where(path >= 0, start + jnp.arange(len(path)), capacity)

        def move(array: Array, small: Any, large: Any) -> Array:
            axes = [i for i in range(array.ndim) if small.shape[i] != large.shape[i]]
            if not axes:
                return array
            if len(axes) > 1 or large.shape[axes[0]] != 2:
                raise ValueError(
                    "for trees, an array in the cache must have one axis with an entry for each "
                    f"position; for 2 positions, got shape {list(large.shape)}"
                )
            before = (slice(None),) * axes[0]
            moved = array.at[*before, start + path].get(mode="clip")
            return array.at[*before, places].set(moved, mode="drop")

        return jax.tree.map(
            move, cache, *(jax.eval_shape(lambda n=n: self.init_cache(n)) for n in (1, 2))
        )

    def _layout(self, window: Window, entries: Array) -> tuple[Array, ...]:
        return window.layout(entries)


def _adapt(
    read: Any, make_cache: Any, trees: bool, max_length: int | None, stops: Sequence[int]
) -> _Adapter:
    sizes: dict[str, Any] = {}

    def trial(model: _Adapter) -> None:
        (text, own), entries = model.init_cache(4), jnp.arange(2, dtype=jnp.int32)
        logits, _, hidden = model._read(own, text, entries, Window(*entries, 4, None))  # type: ignore[call-arg]
        logits = checks.floats("the model's logits for 2 tokens", logits, (2, "vocab"))
        sizes.update(vocab_size=logits.shape[1], hidden_sizes=sizes_of(hidden, 2))

    if max_length is not None:
        checks.count("max_length", max_length, 1)
    model = (_TreeAdapter if trees else _Adapter)(read, make_cache, max_length, tuple(stops), 0, ())
    trace(trial, model)
    return dataclasses.replace(model, **sizes)


@functools.cache
def _exit_after(count: int) -> Callable[..., Reading]:
    """One function for each count, so that `jit` knows it again."""
    return lambda *arguments: exit_early(count, *arguments)


def _read_cached(forward: Any, *arguments: Any) -> Reading:
    return Reading(*split_results(forward(*arguments), 2))


def _reread(forward: Any, _: None, text: Array, *layout: Array) -> Reading:
    logits, hidden = split_results(forward(text, *layout), 1)
    sizes_of(hidden, len(text))
    return Reading(checks.floats("the model's logits", logits, (len(text), "vocab")), None, hidden)


def _reread_batched(forward: Any, *arguments: Any) -> Reading:
    def unbatched(*inputs: Array) -> Any:
        return jax.tree.map(lambda x: x[0], forward(*(x[None] for x in inputs)))

    return _reread(unbatched, *arguments)
