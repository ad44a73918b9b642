"""DFlash 2: DFlash with convolutions within the block, and a selector that links its drafts."""

import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.models.checkpoints.checkpoint import CheckpointError
from jaxspec.models.checkpoints.config_keys import EPSILON, POSITIVE, SIZE, Json, Kind
from jaxspec.models.heads.blocks import Link
from jaxspec.models.heads.dflash import DFlash
from jaxspec.models.heads.dflash_config import DFlashConfig
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.layers import Linear, apply, apply_norm
from jaxspec.models.llama.config import LlamaConfig
from jaxspec.models.llama.layers import Layer, Layout
from jaxspec.ops.attention.kv_cache import KVCache

_NEW_RANK = 64


@dataclasses.dataclass(frozen=True)
class DFlash2Config(DFlashConfig):
    """Its own fields are named as in `config.json`."""

    architecture: ClassVar[str] = "DFlash2DraftModel"
    extra_keys: ClassVar[dict[str, Kind]] = {
        **dict.fromkeys(("conv_kernel_size", "conv_group_size"), SIZE),
        **dict.fromkeys(("selector_rank", "selector_top_k"), SIZE),
        **dict.fromkeys(("input_embedding_scale", "output_multiplier"), POSITIVE),
        "final_logit_softcapping": EPSILON,
    }

    conv_kernel_size: int = 2
    conv_group_size: int = 16
    selector_rank: int = 256
    selector_top_k: int = 16
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None

    def __post_init__(self) -> None:
        hidden, vocab = self.layers.hidden_size, self.layers.vocab_size
        if hidden % self.conv_group_size:
            raise CheckpointError(
                f"conv_group_size must divide {hidden}; got {self.conv_group_size}"
            )
        if self.selector_top_k > vocab:
            raise CheckpointError(
                f"selector_top_k must be at most {vocab}; got {self.selector_top_k}"
            )
        if self.draft_vocab_size not in (None, vocab):
            raise CheckpointError(f"draft_vocab_size must be {vocab}; got {self.draft_vocab_size}")


class Convolution(nnx.Module):
    """Filters a sublayer's input and its output, causally within each block.

    The input chooses a change to the kernels, for each group of channels. It starts as no filter.
    """

    def __init__(self, config: DFlash2Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        hidden, taps = config.layers.hidden_size, config.conv_kernel_size
        self.block_size, self.group_size = config.block_size, config.conv_group_size
        self.base_kernel = nnx.Param(jnp.zeros((2, taps, hidden), dtype).at[:, 0].set(1))
        outputs = 2 * taps * hidden // self.group_size
        self.kernel_projection = Linear(hidden, outputs, False, dtype, rngs)
        self.kernel_projection.weight[...] *= 0

    def around(self, sublayer: Any, x: Float[Array, "T hidden"]) -> tuple[Array, Any]:
        """`sublayer` gives its output, and something else."""
        base, size = self.base_kernel[...], self.block_size
        changes = apply(self.kernel_projection, x).reshape(
            -1, size, *base.shape[:2], x.shape[1] // self.group_size
        )
        kernels = base[None, None] + changes.repeat(self.group_size, axis=4)

        def filtered(x: Array, side: int) -> Array:
            blocks = x.reshape(-1, size, x.shape[1])
            delayed = [
                jnp.pad(blocks, ((0, 0), (i, 0), (0, 0)))[:, :size] for i in range(base.shape[1])
            ]
            return jnp.sum(kernels[:, :, side] * jnp.stack(delayed, axis=2), 2).reshape(x.shape)

        output, extra = sublayer(filtered(x, 0))
        return filtered(output, 1), extra


class FilteredLayer(Layer):
    def __init__(
        self, layers: LlamaConfig, config: DFlash2Config, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        super().__init__(layers, 0, dtype, rngs)
        self.attention_conv, self.mlp_conv = (Convolution(config, dtype, rngs) for _ in range(2))

    def __call__(
        self, x: Float[Array, "T hidden"], cache: KVCache, layout: Layout
    ) -> tuple[Float[Array, "T hidden"], KVCache]:
        zeros, normed = jnp.zeros_like(x), apply_norm(self.input_layernorm, x)
        y, cache = self.attention_conv.around(
            lambda x: self.self_attn(x, cache, layout, zeros), normed
        )
        normed = apply_norm(self.post_attention_layernorm, x := x + y)
        return x + self.mlp_conv.around(lambda x: (self.mlp(x, zeros), None), normed)[0], cache


class Selector(nnx.Module):
    """Scores a pair of neighbouring drafts by a low-rank product, which the slot's state weighs."""

    def __init__(self, config: DFlash2Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        shape = config.layers.vocab_size, config.selector_rank
        self.predecessor_codebook, self.successor_codebook = (
            nnx.Param(0.02 * rngs.params.normal(shape, dtype)) for _ in range(2)
        )
        self.hidden_projection = Linear(config.layers.hidden_size, shape[1], False, dtype, rngs)


class DFlash2(DFlash):
    kind = "dflash2"
    samples_by_default = True
    config_class: ClassVar[Any] = DFlash2Config
    architectures: ClassVar[tuple[str, ...]] = (DFlash2Config.architecture,)

    def __init__(self, config: Any, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        self.candidate_selector = Selector(config, dtype, rngs)

    @property
    def successors(self) -> Float[Array, "vocab rank"]:
        return self.candidate_selector.successor_codebook[...]

    @property
    def num_candidates(self) -> int:
        return self.config.selector_top_k

    def adjust(self, logits: Float[Array, "*rows vocab"]) -> Float[Array, "*rows vocab"]:
        logits, cap = logits * self.config.output_multiplier, self.config.final_logit_softcapping
        return cap * jnp.tanh(logits / cap) if cap else logits

    def link(self, state: Float[Array, " hidden"], previous: Int[Array, ""], memory: Any) -> Link:
        selector = self.candidate_selector
        weights = apply(selector.hidden_projection, state[None])[0]
        return Link(selector.predecessor_codebook[previous] * weights)

    @classmethod
    def _new_options(cls, target: LanguageModel) -> Json:
        return {
            "selector_rank": _NEW_RANK,
            "selector_top_k": min(DFlash2Config.selector_top_k, target.vocab_size),
            "conv_group_size": math.gcd(DFlash2Config.conv_group_size, target.config.hidden_size),
        }

    def _layer(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> Layer:
        return FilteredLayer(config, self.config, dtype, rngs)

    def _run_layers(self, cache: Any, x: Array, layout_of: Any) -> Any:
        return super()._run_layers(cache, x * self.config.input_embedding_scale, layout_of)
