"""The indexer of DeepSeek-V4, DeepSeek-V3.2 and GLM-5, as a layer for your own attention.

It is the lightning indexer of DeepSeek Sparse Attention (DeepSeek-AI, 2025, "DeepSeek-V3.2").
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from jaxspec.core.extent import Extent, Span
from jaxspec.core.indexing import PADDING, take
from jaxspec.core.rope_hadamard import Convention, IndexRope
from jaxspec.dispatch import Implementation
from jaxspec.models.deepseek.compressor import SHORT_RUN, Compressor
from jaxspec.models.layers import Linear, apply, dtype_of
from jaxspec.models.rope import Rope
from jaxspec.ops.attention.paged_cache import PAGE_SIZE, count_pages
from jaxspec.ops.sparse.index_cache import IndexCache
from jaxspec.ops.sparse.index_scores import weighted_matches
from jaxspec.ops.sparse.index_write import prepare_index_queries, rotate, write_index_keys
from jaxspec.ops.sparse.top_k import index_top_k
from jaxspec.utils import checks
from jaxspec.utils.chunks import chunk_size, map_recomputing


@dataclasses.dataclass(frozen=True)
class IndexerConfig:
    """An indexer's shapes and options.

    Attributes:
        variant: "v4", whose keys each stand for four tokens, "v3.2" or "glm".
        hidden_size: The width of the layer's normalised input.
        latent_size: The width of the attention's normalised query latent.
        top_k: How many keys each token selects.
        rope: The model's rotary parameters; for V4, those of its compressed layers.
        fp8: Quantise queries and keys to the device's format.
        power_of_two: Round their scales up to powers of two.
    """

    variant: Convention
    hidden_size: int
    latent_size: int
    top_k: int
    rope: Rope
    num_heads: int = 64
    head_dim: int = 128
    rope_dim: int = 64
    fp8: bool = True
    power_of_two: bool = False
    norm_epsilon: float = 1e-6

    def __post_init__(self) -> None:
        checks.option("variant", self.variant, get_args(Convention))

    @property
    def tokens_per_key(self) -> int:
        return SHORT_RUN if self.variant == "v4" else 1


class IndexerCache(NamedTuple):
    keys: IndexCache
    ring: Float[Array, "R 2 2*D"] | None  # V4's compressor state
    extent: Extent


class Indexer(nnx.Module):
    """Selects, for each token of one sequence, the earlier keys that it should attend to."""

    def __init__(
        self, config: IndexerConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.q_proj = Linear(
            config.latent_size, config.num_heads * config.head_dim, False, dtype, rngs
        )
        self.weights_proj = Linear(config.hidden_size, config.num_heads, False, dtype, rngs)
        if config.variant == "v4":
            self.compressor = Compressor(
                config.hidden_size, config.head_dim, SHORT_RUN, config.norm_epsilon, dtype, rngs
            )
        else:
            self.k_proj = Linear(config.hidden_size, config.head_dim, False, dtype, rngs)
            self.k_norm = nnx.LayerNorm(
                config.head_dim,
                epsilon=config.norm_epsilon,
                param_dtype=dtype,
                use_fast_variance=False,
                rngs=rngs,
            )

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        latent: Float[Array, "T latent"],
        *,
        implementation: Implementation | None = None,
    ) -> Int[Array, "T k"]:
        """The keys that each token of a whole sequence selects, ascending, then -1."""
        cache = self.init_cache(len(x), max_rollback=0)
        return self.extend(cache, x, latent, 0, implementation=implementation)[0]

    def scores(
        self,
        x: Float[Array, "T hidden"],
        latent: Float[Array, "T latent"],
        indices: Int[ArrayLike, "T k"] | None = None,
    ) -> Float[Array, "T keys"]:
        """A whole sequence's scores for training: of every key, or of those in `indices`.

        They are not quantised, and are -inf for keys that are missing or in the future.
        """
        return self._map_scores(lambda scores, _: scores, x, latent, indices, None)

    def loss(
        self,
        x: Float[Array, "T hidden"],
        latent: Float[Array, "T latent"],
        probs: Float[ArrayLike, "T keys"],
        indices: Int[ArrayLike, "T k"] | None = None,
    ) -> Float[Array, ""]:
        """DeepSeek's loss: the mean over tokens of KL(probs || softmax(scores)).

        Its gradient reaches the indexer's weights and nothing else.

        Args:
            x: As for `scores`, like `latent`.
            latent: The attention's normalised query latent.
            probs: The attention's, summed over its heads, for each key that `scores` gives. They
                are normalised over the keys that a token sees; with none, it adds zero.
            indices: The selected keys, in the sparse stage. None for the dense warm-up.
        """

        def divergence(scores: Array, probs: Array) -> Array:
            seen = scores != -jnp.inf
            probs = jnp.where(seen, probs.astype(jnp.float32), 0)
            probs /= jnp.where(probs.any(), probs.sum(), 1)
            logs = jax.nn.log_softmax(jnp.where(seen, scores, jnp.finfo(jnp.float32).min / 2))
            return jnp.sum(jax.scipy.special.xlogy(probs, probs) - probs * logs)

        shape = len(x), len(x) // self.config.tokens_per_key
        if indices is not None:
            shape = len(x), checks.integers("indices", indices, (len(x), "k")).shape[1]
        x, latent, probs = lax.stop_gradient((x, latent, checks.operand("probs", probs, shape)))
        return self._map_scores(divergence, x, latent, indices, probs).mean()

    def init_cache(
        self, capacity: int, *, max_rollback: int = 16, dtype: DTypeLike | None = None
    ) -> IndexerCache:
        """Room for `capacity` tokens, rounded up to whole pages.

        V4 can take back only its last `max_rollback` tokens. `dtype` overrides the device's FP8
        format.
        """
        config = self.config
        num_keys = checks.count("capacity", capacity, 1) // config.tokens_per_key
        keys = self.empty_keys(max(count_pages(num_keys), 1), PAGE_SIZE, dtype)
        max_rollback = checks.count("max_rollback", max_rollback, 0)
        ring = self.compressor.init_ring(max_rollback) if config.variant == "v4" else None
        return IndexerCache(keys, ring, Extent.empty())

    def empty_keys(self, num_pages: int, page_size: int, dtype: DTypeLike | None) -> IndexCache:
        return IndexCache.empty(
            num_pages,
            page_size,
            self.config.head_dim,
            dtype=dtype if self.config.fp8 else dtype_of(self),
            hadamard=self.config.fp8,  # it only spreads the rounding error
        )

    def extend(
        self,
        cache: IndexerCache,
        x: Float[Array, "T hidden"],
        latent: Float[Array, "T latent"],
        start: Int[ArrayLike, ""],
        *,
        num_valid: Int[ArrayLike, ""] | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[Int[Array, "T k"], IndexerCache]:
        """Selects for tokens at positions from `start`, under the rules of `Model.extend`.

        A token past the capacity selects nothing: its row is -1. So do all tokens if `start` is
        negative, leaves a gap, or rolls back too far.

        Raises:
            ValueError: If tracing can tell that `start` is wrong, or that the tokens cannot fit.
        """
        capacity = (cache.keys.scales.size + 1) * self.config.tokens_per_key - 1
        max_rollback = None if cache.ring is None else self.compressor.max_rollback(cache.ring)
        span, extent = cache.extent.extend(
            start, len(x), num_valid, capacity=capacity, max_rollback=max_rollback
        )
        _check_fits(start, len(x), num_valid, capacity)
        # The pages are in order, so a key's slot is its number.
        chosen, keys, ring = self.select(
            cache.keys, None, cache.ring, x, latent, span, implementation
        )
        return chosen, IndexerCache(keys, ring, extent)

    def select(
        self,
        stored: IndexCache,
        table: Int[Array, " N"] | None,
        ring: Array | None,
        x: Float[Array, "T hidden"],
        latent: Float[Array, "T latent"],
        span: Span,
        implementation: Implementation | None = None,
    ) -> tuple[Int[Array, "T k"], IndexCache, Array | None]:
        """Writes the tokens' keys, and gives the slots that each selects.

        With a page `table`, the keys are a pool that the sequences of a `vmap` share.
        """
        config, (q, weights), (start, end, refused) = self.config, self._queries(x, latent), span
        keys, numbers, ring = self._keys(ring, x, start, end)
        # Selections are integers. Gradients belong to `scores`.
        q, weights, keys = lax.stop_gradient((q, weights, keys))

        positions = start + jnp.arange(len(x))
        options: dict[str, Any] = {
            "power_of_two": config.power_of_two,
            "implementation": implementation,
        }
        shared, table = table is not None, jnp.arange(len(stored.codes)) if table is None else table
        places = config.tokens_per_key * numbers, stored.slots(table, numbers)
        stored = write_index_keys(stored, keys, *places, self._rope, shared=shared, **options)
        q, weights = prepare_index_queries(stored, q, weights, positions, self._rope, **options)
        lengths = jnp.where(refused, 0, jnp.minimum(positions + 1, end)) // config.tokens_per_key
        chosen = index_top_k(
            q, weights, stored, table, lengths, config.top_k, implementation=implementation
        )
        return chosen, stored, ring

    @property
    def _rope(self) -> IndexRope:
        frequencies = self.config.rope.frequencies(self.config.rope_dim)
        return IndexRope(jnp.asarray(frequencies), self.config.variant)

    def _map_scores(
        self,
        function: Callable[[Array, Any], Array],
        x: Array,
        latent: Array,
        indices: Any,
        rows: Any,
    ) -> Array:
        """Applies a function to each token's scores and its row. Few tokens' are held at once."""
        q, weights = self._queries(x, latent)
        positions, per_key = jnp.arange(len(x)), self.config.tokens_per_key
        ring = self.compressor.init_ring(0) if self.config.variant == "v4" else None
        keys, _, _ = self._keys(ring, x, jnp.int32(0), jnp.int32(len(x)))
        keys, every = (
            rotate(keys, per_key * jnp.arange(len(keys)), self._rope),
            jnp.arange(len(x) // per_key),
        )
        if indices is not None:
            indices = checks.integers("indices", indices, (len(x), "k"))

        def one(token: Any) -> Array:
            q, weights, position, listed, row = token
            numbers = every if listed is None else listed
            seen = (numbers >= 0) & (numbers < (position + 1) // per_key)
            own = (
                keys[: len(every)]
                if listed is None
                else take(keys, jnp.where(seen, listed, PADDING))
            )
            scores = weighted_matches(rotate(q[None], position[None], self._rope)[0], weights, own)
            return function(jnp.where(seen, scores, -jnp.inf), row)

        held = len(every) * q.shape[1] if indices is None else indices.shape[1] * max(q.shape[1:])
        return map_recomputing(one, (q, weights, positions, indices, rows), chunk_size(held))

    def _queries(
        self, x: Array, latent: Array
    ) -> tuple[Float[Array, "T H D"], Float[Array, "T H"]]:
        config = self.config
        x = checks.operand("x", x, ("T", config.hidden_size))
        latent = checks.operand("latent", latent, (len(x), config.latent_size))
        weights = (
            self.weights_proj(x).astype(jnp.float32) * (config.num_heads * config.head_dim) ** -0.5
        )
        return apply(self.q_proj, latent).reshape(len(x), config.num_heads, -1), weights

    def _keys(
        self, ring: Array | None, x: Array, start: Array, end: Array
    ) -> tuple[Float[Array, "n D"], Int[Array, " n"], Array | None]:
        if ring is not None:
            return self.compressor(ring, x, start, end)
        positions = start + jnp.arange(len(x))
        keys = self.k_norm(apply(self.k_proj, x))
        return keys, jnp.where(positions < end, positions, -1), None


def _check_fits(start: Any, num_tokens: int, num_valid: Any, capacity: int) -> None:
    """A speculative step may run over the end, but it starts inside and is no longer than all."""
    if checks.is_traced(num_valid):
        return
    count = num_tokens if num_valid is None else min(int(num_valid), num_tokens)
    if count > capacity:
        raise ValueError(f"x must have at most the cache's {capacity} tokens; got {count}")
    if count > 0 and not checks.is_traced(start) and np.asarray(start) >= capacity:
        raise ValueError(f"start must be below the cache's capacity, {capacity}; got {start}")
