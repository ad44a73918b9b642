"""A mixture of experts, as in Qwen3-MoE, DeepSeek-V3 (2024) and its successors."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxspec.models.checkpoints.checkpoint import CheckpointError
from jaxspec.models.layers import MLP, swiglu
from jaxspec.models.sharding import Splittable
from jaxspec.models.weights import Buffer
from jaxspec.ops.linear import project
from jaxspec.ops.routing import SCORINGS, top_experts
from jaxspec.ops.sparse.grouped_matmul import grouped_matmul
from jaxspec.utils.meshes import MODEL


@dataclasses.dataclass(frozen=True)
class ExpertsConfig:
    """Shapes and routing.

    Attributes:
        size: An expert's inner width. `shared_size` is that of the one that takes every token.
        scoring: "softmax"; or "sigmoid" or "sqrtsoftplus", which choose with a learned bias.
        normalise: Make the chosen experts' shares sum to 1, before `scale` multiplies them.
        num_groups: Of consecutive experts. A token chooses among its `top_groups` best.
        limit: Clamps the inputs of SwiGLU.
    """

    count: int
    per_token: int
    size: int
    shared_size: int = 0
    scoring: str = "softmax"
    normalise: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    limit: float = math.inf

    def __post_init__(self) -> None:
        if self.count % self.num_groups or self.top_groups > self.num_groups:
            raise CheckpointError(
                f"n_group must divide the {self.count} experts and be at least topk_group, "
                f"{self.top_groups}; got {self.num_groups}"
            )
        if self.per_token > (most := self.count // self.num_groups * self.top_groups):
            raise CheckpointError(
                f"num_experts_per_tok must be at most {most}; got {self.per_token}"
            )


class Router(nnx.Module):
    """Chooses by score or, given `hashed_vocab`, by the token's id. Its arithmetic is float32."""

    def __init__(
        self, config: ExpertsConfig, hidden: int, hashed_vocab: int, rngs: nnx.Rngs
    ) -> None:
        self.config, self.is_hashed = config, bool(hashed_vocab)
        self.weight = nnx.Param(rngs.params.normal((config.count, hidden)) / hidden**0.5)
        if hashed_vocab:
            choices = jnp.arange(hashed_vocab * config.per_token, dtype=jnp.int32)
            self.tid2eid = Buffer(choices.reshape(hashed_vocab, -1) % config.count)
        elif config.scoring != "softmax":
            self.e_score_correction_bias = Buffer(jnp.zeros(config.count, jnp.float32))

    def __call__(
        self, x: Float[Array, "T hidden"], tokens: Int[Array, " T"] | None
    ) -> tuple[Int[Array, "T k"], Float[Array, "T k"]]:
        config, (logits,) = self.config, project(x.astype(jnp.float32), [self.weight[...]])
        if self.is_hashed:
            chosen = self.tid2eid[...].at[tokens].get(mode="clip")
            shares = jnp.take_along_axis(SCORINGS[config.scoring](logits), chosen, axis=1)
        else:
            bias = self._bias(logits)
            chosen, shares = top_experts(logits, bias, config.scoring, config.per_token)
        if config.normalise:
            shares /= shares.sum(1, keepdims=True) + 1e-20
        return chosen, config.scale * shares

    def _bias(self, logits: Float[Array, "T experts"]) -> Float[Array, "#T experts"]:
        """It is -inf outside the best groups. A group ranks by the sum of its best two."""
        config, bias = self.config, jnp.zeros((1, self.config.count), jnp.float32)
        if config.scoring != "softmax":
            bias = self.e_score_correction_bias[...][None]
        if config.top_groups == config.num_groups:
            return bias
        scores = SCORINGS[config.scoring](logits) + bias
        groups = scores.reshape(len(scores), config.num_groups, -1)
        best_two = lax.top_k(groups, min(2, groups.shape[2]))[0]
        kept = lax.top_k(best_two.sum(2), config.top_groups)[1]
        is_kept = jax.nn.one_hot(kept, config.num_groups, dtype=bool).any(1)
        return jnp.where(is_kept.repeat(groups.shape[2], axis=1), bias, -jnp.inf)


class RoutedExperts(Splittable):
    """Matrices are [expert, outputs, inputs], and may be `Quantized`."""

    split_axes: ClassVar = {"gate_up_proj": 0, "down_proj": 0}

    def __init__(
        self, config: ExpertsConfig, hidden: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.config, count, inner = config, config.count, config.size
        draw = nnx.initializers.lecun_normal(in_axis=2, out_axis=1, batch_axis=0)
        self.gate_up_proj = nnx.Param(draw(rngs.params(), (count, 2 * inner, hidden), dtype))
        self.down_proj = nnx.Param(draw(rngs.params(), (count, hidden, inner), dtype))

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"experts": self.config.count}

    def __call__(
        self, x: Float[Array, "T hidden"], chosen: Int[Array, "T k"], shares: Float[Array, "T k"]
    ) -> Float[Array, "T hidden"]:
        is_partial = (num_held := self.down_proj.shape[0]) < self.config.count
        owners = chosen.ravel() - (lax.axis_index(MODEL) * num_held if is_partial else 0)
        rows = x.repeat(chosen.shape[1], axis=0)
        gate, up = jnp.split(grouped_matmul(rows, self.gate_up_proj.get_value(), owners), 2, axis=1)
        rows = swiglu(gate, up, self.config.limit)
        rows = grouped_matmul(rows, self.down_proj.get_value(), owners)
        y = jnp.sum(shares[..., None] * rows.reshape(*chosen.shape, -1), axis=1).astype(x.dtype)
        return lax.psum(y, MODEL) if is_partial else y


class Experts(nnx.Module):
    """Stands in an `MLP`'s place. Attributes are named as in transformers."""

    def __init__(
        self,
        config: ExpertsConfig,
        hidden: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        *,
        hashed_vocab: int = 0,
    ) -> None:
        self.gate = Router(config, hidden, hashed_vocab, rngs)
        self.experts = RoutedExperts(config, hidden, dtype, rngs)
        if config.shared_size:
            self.shared_experts = MLP(hidden, config.shared_size, dtype, rngs, limit=config.limit)

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        residual: Float[Array, "T hidden"],
        tokens: Int[Array, " T"] | None = None,
    ) -> Float[Array, "T hidden"]:
        if self.gate.config.shared_size:  # first, so that it need not wait for the others
            residual = self.shared_experts(x, residual)
        return residual + self.experts(x, *self.gate(x, tokens))
