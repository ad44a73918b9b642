"""The weights with which each block reads and writes DeepSeek-V4's residual streams."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from jaxspec.models.deepseek.v4.config import DeepseekV4Config
from jaxspec.models.layers import is_rms_norm
from jaxspec.ops import streams


class Merge(nnx.Module):
    """Sums the streams, with gates that they decide."""

    def __init__(self, config: DeepseekV4Config, rngs: nnx.Rngs, *more_gates: int) -> None:
        self.config, self.sizes = config, (config.num_streams, *more_gates)
        width = config.num_streams * config.hidden_size
        self.fn = nnx.Param(rngs.params.normal((sum(self.sizes), width)) / width**0.5)
        self.base = nnx.Param(jnp.zeros(sum(self.sizes), jnp.float32))
        self.scale = nnx.Param(jnp.full(len(self.sizes), 0.1, jnp.float32))

    def __call__(self, x: Float[Array, "T N hidden"]) -> Float[Array, "T hidden"]:
        return streams.merge(x, *self._arguments)[0]

    @property
    def _arguments(self) -> tuple[streams.Weights, streams.Options]:
        config, weights = (
            self.config,
            streams.Weights(self.fn[...], self.scale[...], self.base[...]),
        )
        options = config.norm_epsilon, config.stream_epsilon, config.sinkhorn_steps
        return weights, streams.Options(*options)


class HyperConnection(Merge):
    def __init__(self, config: DeepseekV4Config, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs, config.num_streams, config.num_streams**2)

    def around[T](
        self, norm: Any, block: Callable[[Array], tuple[Array, T]], x: Float[Array, "T N hidden"]
    ) -> tuple[Float[Array, "T N hidden"], T]:
        """Runs `block` on the merged streams' `norm`, and adds its output to a mixture of them."""
        if not is_rms_norm(norm):
            raise TypeError(
                "DeepSeek-V4's input_layernorm and post_attention_layernorm are fused with its "
                f"hyper-connections, so each must be an nnx.RMSNorm; got a {type(norm).__name__}"
            )
        weights, options = self._arguments
        merged, gains, mixture = streams.connect(x, weights, norm.scale[...], options)
        output, extra = block(merged)
        mixed = jnp.sum(mixture[..., None] * x[:, :, None], axis=1)
        return (mixed + gains[..., None] * output[:, None]).astype(x.dtype), extra
