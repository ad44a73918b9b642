"""DeepSeek-V4's attention: a window of recent tokens, and compressed entries for the rest."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, Int

from jaxspec.core.extent import Extent, Span
from jaxspec.core.indexing import PADDING, take
from jaxspec.core.quantized import is_quantized, stacked
from jaxspec.core.rows import RowFormat, Rows
from jaxspec.dispatch import Implementation, prefer
from jaxspec.models.deepseek.compressor import Compressor
from jaxspec.models.deepseek.indexer import Indexer
from jaxspec.models.deepseek.latent_cache import LatentCache, attend
from jaxspec.models.deepseek.v4.config import DeepseekV4Config
from jaxspec.models.layers import (
    Linear,
    apply,
    apply_all,
    apply_norm,
    dtype_of,
    norm,
    projection_of,
)
from jaxspec.models.sharding import Splittable
from jaxspec.ops.attention.paged_cache import PAGE_SIZE, count_pages
from jaxspec.ops.linear import precision_for
from jaxspec.ops.norm import Turns, rotate_last_pairs, rotated_norm
from jaxspec.ops.sparse.attention import normalised
from jaxspec.ops.sparse.grouped_matmul import grouped_matmul
from jaxspec.ops.sparse.row_write import write_rows
from jaxspec.utils import checks

_CHANNELS_PER_SCALE = 64


class AttentionCache(NamedTuple):
    """Only the compressed `entries` grow with the text. The rest are rings, by position."""

    window: Rows
    extent: Extent
    entries: LatentCache | None = None
    ring: Array | None = None  # the compressor's
    index_ring: Array | None = None


class DeepseekAttention(Splittable):
    """One layer's attention, usable alone. `ratio` is 0, 4 or 128, as in the config's `ratios`."""

    split_axes: ClassVar = {"q_b_proj": 0, "sinks": 0, "o_a_proj": 0, "o_b_proj": 1}

    def __init__(
        self,
        config: DeepseekV4Config,
        ratio: int,
        *,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        checks.option("ratio", ratio, (0, 4, 128))
        self.config, self.ratio, self.implementation = config, ratio, implementation
        hidden, width, epsilon = config.hidden_size, config.head_dim, config.norm_epsilon
        all_heads, mixed = config.num_heads * width, config.output_groups * config.output_rank
        self.q_a_proj = Linear(hidden, config.latent_size, False, dtype, rngs)
        self.q_a_norm = norm(config.latent_size, epsilon, dtype, rngs)
        self.q_b_proj = Linear(config.latent_size, all_heads, False, dtype, rngs)
        self.kv_proj = Linear(hidden, width, False, dtype, rngs)
        self.kv_norm = norm(width, epsilon, dtype, rngs)
        self.sinks = nnx.Param(jnp.zeros(config.num_heads, jnp.float32))
        self.o_a_proj = Linear(all_heads // config.output_groups, mixed, False, dtype, rngs)
        self.o_b_proj = Linear(mixed, hidden, False, dtype, rngs)
        if ratio:
            self.compressor = Compressor(hidden, width, ratio, epsilon, dtype, rngs)
        if ratio == 4:
            self.indexer = Indexer(config.indexer, dtype=dtype, rngs=rngs)

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"output_groups": self.config.output_groups}

    def __call__(self, x: Float[Array, "T hidden"]) -> Float[Array, "T hidden"]:
        """Attends over a whole sequence. Differentiable where the config has `fp8=False`."""
        return self.extend(self.init_cache(len(x)), x, 0)[0]

    def indexer_loss(self, x: Float[Array, "T hidden"]) -> Float[Array, ""]:
        """`Indexer.loss` over the selected entries; a large `index_top_k` makes it the warm-up.

        Each head's softmax includes the window and the sink. The entries' shares are summed over
        the heads, and only then normalised.
        """
        checks.option("the ratio of a layer with an indexer", self.ratio, (4,))
        x = lax.stop_gradient(checks.operand("x", x, ("T", self.config.hidden_size)))
        positions, span = jnp.arange(len(x)), Span.of(len(x), len(x), 0, None)
        with prefer(self.implementation):
            latent, q, recent = lax.stop_gradient(self._project(x, positions))
            cache = self.init_cache(len(x))
            slots, cache = self._compress_and_select(cache, x, latent, span)
            tokens = write_rows(self.row_format.empty(len(x)), positions, recent)
            window = positions[:, None] - jnp.arange(self.config.window)[None]
            pools = [tokens, cache.entries.pool]  # type: ignore[union-attr]
            _, logs = attend(q, pools, [window, slots], return_logs=True, **self._options)
        return self.indexer.loss(x, latent, normalised(logs[:, self.config.window :]), slots)

    def init_cache(self, capacity: int) -> AttentionCache:
        config, rows = self.config, self.row_format
        cache = AttentionCache(rows.empty(self._ring_size), Extent.empty())
        if not self.ratio:
            return cache
        capacity += config.max_rollback  # so that drafts past the end still get true rows
        shape, keys = (max(count_pages(capacity), 1), max(PAGE_SIZE // self.ratio, 1)), None
        if self.ratio == 4:
            keys = self.indexer.empty_keys(*shape, config.fp8_dtype)
            cache = cache._replace(
                index_ring=self.indexer.compressor.init_ring(config.max_rollback)
            )
        return cache._replace(
            entries=LatentCache(rows.empty(*shape), keys, None, capacity),
            ring=self.compressor.init_ring(config.max_rollback),
        )

    def extend(
        self,
        cache: AttentionCache,
        x: Float[Array, "T hidden"],
        start: Int[ArrayLike, ""],
        *,
        num_valid: Int[ArrayLike, ""] | None = None,
    ) -> tuple[Float[Array, "T hidden"], AttentionCache]:
        """Attends for tokens at positions from `start`, under the rules of `Model.extend`.

        A token whose compressed entries do not fit in the cache gives NaN. So do all tokens if
        `start` is negative, leaves a gap, or rolls back more than the config's `max_rollback`.

        Raises:
            ValueError: If tracing can tell that `start` is wrong.
        """
        with prefer(self.implementation):
            return self._extend(cache, x, start, num_valid)

    def write_context(
        self, ring: Rows, x: Float[Array, "T hidden"], start: ArrayLike, num_valid: ArrayLike
    ) -> Rows:
        """Puts the rows of a DSpark head's context in a ring, by position."""
        positions, end, size = start + jnp.arange(len(x)), start + num_valid, len(ring.codes)
        slots = jnp.where((positions < end) & (positions >= end - size), positions % size, PADDING)
        with prefer(self.implementation):
            turns = self._turns(jnp.asarray(positions))
            rows = apply_norm(self.kv_norm, apply(self.kv_proj, x), turns)
            return write_rows(ring, slots, rows)

    def read_blocks(
        self, ring: Rows, x: Float[Array, "n*size hidden"], anchors: Int[Array, " n"]
    ) -> Float[Array, "n*size hidden"]:
        """Each slot of a DSpark block sees the whole block, and the window before its anchor."""
        size, numbers = len(x) // len(anchors), jnp.arange(len(x))
        (blocks, slots), window = jnp.divmod(numbers, size), jnp.arange(self.config.window)
        _, q, own = self._project(x, positions := anchors[blocks] + slots)
        seen = anchors[blocks, None] - 1 - window[None]
        lists = [jnp.where(seen >= 0, seen % len(ring.codes), PADDING)]
        lists.append(numbers.reshape(-1, size)[blocks])
        pools = [ring, write_rows(self.row_format.empty(len(x)), numbers, own)]
        return self._output(attend(q, pools, lists, **self._options), positions)

    def _extend(
        self, cache: AttentionCache, x: Array, start: ArrayLike, num_valid: ArrayLike | None
    ) -> tuple[Float[Array, "T hidden"], AttentionCache]:
        config, entries, capacity = self.config, cache.entries, None
        x = checks.operand("x", x, ("T", config.hidden_size))
        if entries is not None:
            capacity = (entries.capacity // self.ratio + 1) * self.ratio - 1
        span, extent = cache.extent.extend(
            start, len(x), num_valid, capacity=capacity, max_rollback=config.max_rollback
        )
        positions, slots = span.start + jnp.arange(len(x)), None
        latent, q, recent = self._project(x, positions)
        if entries is not None:
            slots, cache = self._compress_and_select(cache, x, latent, span)
        valid = jnp.where(positions < span.end, positions, PADDING)
        mixed, window = self._attend(cache, q, recent, valid, slots)
        out = jnp.where(span.refused[:, None], jnp.nan, self._output(mixed, positions))
        return out, cache._replace(window=window, extent=extent)

    def _project(self, x: Array, positions: Array) -> tuple[Array, Array, Array]:
        """The query latent, the queries, and the tokens' own rows."""
        latent, recent = apply_all(x, self.q_a_proj, self.kv_proj)
        latent = apply_norm(self.q_a_norm, latent)
        q = apply(self.q_b_proj, latent).reshape(len(x), -1, self.config.head_dim)
        q = rotated_norm(q, None, self.config.norm_epsilon, turns := self._turns(positions))
        return latent, q, apply_norm(self.kv_norm, recent, turns)

    def _output(self, mixed: Float[Array, "T H D"], positions: Array) -> Float[Array, "T hidden"]:
        # Rows are values as well as keys, so the output has their rotation to undo.
        mixed = rotate_last_pairs(mixed, self._turns(-positions))
        return apply(self.o_b_proj, self._mix_groups(mixed))

    def _compress_and_select(
        self, cache: AttentionCache, x: Array, latent: Array, span: Span
    ) -> tuple[Int[Array, "T n"], AttentionCache]:
        """Writes the entries that these tokens complete, and lists the slots that each reads."""
        ratio, entries, index_ring = self.ratio, cast(LatentCache, cache.entries), None
        rows, numbers, ring = self.compressor(cache.ring, x, span.start, span.end, self._turns)  # type: ignore[arg-type]
        entries = entries.write(ratio * (numbers + 1) - 1, rows)
        if entries.index_keys is None:
            lasts = ratio * jnp.arange(1, max(entries.capacity // ratio, 1) + 1) - 1
            is_seen = lasts[None] <= span.start + jnp.arange(len(x))[:, None]
            slots = jnp.where(is_seen, entries.slots_of(lasts)[None], PADDING)
        else:
            slots, keys, index_ring = self.indexer.select(
                entries.index_keys, entries.table, cache.index_ring, x, latent, span
            )
            entries = dataclasses.replace(entries, index_keys=keys)
        return slots, cache._replace(entries=entries, ring=ring, index_ring=index_ring)

    def _attend(
        self, cache: AttentionCache, q: Array, *rest: Array | None
    ) -> tuple[Float[Array, "T H D"], Rows]:
        """Writes and attends a piece at a time, since the ring holds only so many new tokens."""
        config, count, tokens = self.config, len(q), (q, *rest)

        def one_piece(window: Rows, piece: Any) -> tuple[Rows, Array]:
            q, recent, positions, slots = piece
            seen = positions[:, None] - jnp.arange(config.window)[None]
            lists = [jnp.where(seen >= 0, seen % self._ring_size, PADDING)]
            pools = [window := write_rows(window, lists[0][:, 0], recent)]
            if cache.entries is not None:
                pools, lists = [*pools, cache.entries.pool], [*lists, slots]
            return window, attend(q, pools, lists, **self._options)

        if count <= (size := config.max_rollback + 1):
            return one_piece(cache.window, tokens)[::-1]
        rows = jnp.arange(count + -count % size).reshape(-1, size)
        pieces = jax.tree.map(lambda x: take(x, rows, fill=PADDING), tokens)
        window, mixed = lax.scan(one_piece, cache.window, pieces)
        return lax.collapse(mixed, 0, 2)[:count], window

    def _mix_groups(self, heads: Float[Array, "T H D"]) -> Float[Array, "T mixed"]:
        """`o_a_proj` is block-diagonal: each group of heads has its own rows."""
        config, layer = self.config, projection_of(self.o_a_proj)
        count = heads.shape[1] * config.output_groups // config.num_heads  # on this device
        x = heads.reshape(len(heads), count, -1)
        if callable(layer):  # it gives every group's rows, for each group
            every = apply(layer, lax.collapse(x, 0, 2)).reshape(len(x), count, count, -1)
            y = every[:, np.arange(count), np.arange(count)]
        elif is_quantized(blocks := stacked(layer, count)):
            groups: Any = np.tile(np.arange(count, dtype=np.int32), len(x))  # so that XLA folds it
            y = grouped_matmul(lax.collapse(x, 0, 2), blocks, groups)
        else:
            y = jnp.einsum("tgi,gri->tgr", x, blocks, precision=precision_for(x.dtype))
        return y.reshape(len(x), -1)

    @property
    def _options(self) -> dict[str, Any]:
        width = self.config.head_dim
        return {"scale": width**-0.5, "sink": self.sinks[...], "value_dim": width}

    @property
    def row_format(self) -> RowFormat:
        config, fp8 = self.config, self.config.fp8_dtype
        dtype = dtype_of(self) if fp8 is None else fp8
        return RowFormat(config.head_dim, config.rope_dim, _CHANNELS_PER_SCALE, dtype)

    @property
    def _ring_size(self) -> int:
        return self.config.window + self.config.max_rollback

    def _turns(self, positions: Int[Array, " T"]) -> Turns:
        rope = self.config.compressed_rope if self.ratio else self.config.window_rope
        return rope.turns(positions, self.config.rope_dim)
