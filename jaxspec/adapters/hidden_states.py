"""What draft heads need of an adapted model: its hidden states, and its two ends."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from jaxspec.ops.embeddings import Embeddings
from jaxspec.utils import checks


class Tapping:
    """An adapter's `extend`, from its `extend_tapped`.

    Attributes:
        hidden_sizes: The width of each hidden state that the function gives, if it gives any.
    """

    hidden_sizes: tuple[int, ...]
    extend_tapped: Any

    def extend(
        self, cache: Any, tokens: Int[Array, " T"], start: Int[ArrayLike, ""], **options: Any
    ) -> tuple[Float[Array, "rows vocab"], Any]:
        logits, _, cache = self.extend_tapped(cache, tokens, start, taps=(), **options)
        return logits, cache

    def check_taps(self, taps: Sequence[int]) -> None:
        if taps and not self.hidden_sizes:
            raise ValueError(
                "the adapted model gives no hidden states; have its function return a list of "
                "them as its last result"
            )
        if wrong := [tap for tap in taps if not -1 <= tap < len(self.hidden_sizes)]:
            raise ValueError(
                f"taps must be from -1 to {len(self.hidden_sizes) - 1}; got {wrong[0]}"
            )


def split_results(results: Any, count: int) -> tuple[Any, ...]:
    """A function's `count` results, then its hidden states, which it need not give."""
    results = tuple(results) if isinstance(results, tuple | list) else (results,)
    if len(results) not in (count, count + 1):
        raise ValueError(
            f"the model's function must give {count} results, or those and a list of hidden "
            f"states; got {len(results)}"
        )
    return *results[:count], list(results[count]) if len(results) > count else []


def sizes_of(hidden: list[Any], *rows: int) -> tuple[int, ...]:
    return tuple(checks.floats("a hidden state", x, (*rows, "hidden")).shape[-1] for x in hidden)


def with_embeddings(
    model: Any,
    embedding: Float[ArrayLike, "vocab hidden"],
    output_weight: Float[ArrayLike, "vocab hidden"] | None = None,
    output_bias: Float[ArrayLike, " vocab"] | None = None,
) -> Any:
    """The same model, for which heads can be trained and loaded. They borrow these arrays.

    Args:
        model: From an adapter whose function gives hidden states.
        embedding: A row for each token.
        output_weight: A row for each logit, by which the last hidden state is multiplied. By
            default it is the embedding.
        output_bias: If the output layer adds one.
    """
    model = model.model if isinstance(model, _WithEmbeddings) else model
    if not isinstance(model, Tapping):
        raise TypeError(f"model must come from an adapter; got a {type(model).__name__}")
    model.check_taps([-1])
    if len(set(model.hidden_sizes)) > 1:
        raise ValueError(f"heads need hidden states of one width; got {model.hidden_sizes}")
    shape = model.vocab_size, model.hidden_sizes[0]  # type: ignore[attr-defined]
    embedding = checks.floats("embedding", embedding, shape)
    if output_weight is not None:
        output_weight = checks.floats("output_weight", output_weight, shape)
    if output_bias is not None:
        output_bias = checks.floats("output_bias", output_bias, shape[:1])
    return _WithEmbeddings(model, Embeddings(embedding, output_weight), output_bias)


class Sizes(NamedTuple):
    """As much of a config as a head needs."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    max_length: int | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _WithEmbeddings:
    model: Any
    embeddings: Embeddings
    output_bias: Float[Array, " vocab"] | None

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("__"):  # as when it is copied
            raise AttributeError(name)
        return getattr(self.model, name)

    @property
    def config(self) -> Sizes:
        depth = len(self.model.hidden_sizes) - 1
        return Sizes(*self.embeddings.embedding.shape, depth, self.model.max_length)  # type: ignore[call-arg]

    @property
    def dtype(self) -> DTypeLike:
        return self.embeddings.embedding.dtype

    def extend_tapped(self, *arguments: Any, **options: Any) -> tuple[Array, list[Array], Any]:
        """A head computes in the embedding's dtype."""
        logits, hidden, cache = self.model.extend_tapped(*arguments, **options)
        return logits, [jnp.asarray(x, self.dtype) for x in hidden], cache
