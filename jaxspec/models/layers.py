"""Layers that several models share.

A user may put any module in a `Linear`'s place, as for LoRA. So models apply their layers through
the functions here, which read a weight directly only if its layer is plain.
"""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxspec.models.sharding import Splittable
from jaxspec.ops.embeddings import Projection, as_affine
from jaxspec.ops.linear import project
from jaxspec.ops.norm import Turns, rms_norm, rotate_last_pairs, rotated_norm
from jaxspec.utils.meshes import MODEL


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _lecun_normal(key: Array, inputs: int, outputs: int, dtype: DTypeLike) -> Array:
    """Jitted, so that loading traces it once for each shape, and not for each layer."""
    return nnx.initializers.lecun_normal()(key, (inputs, outputs), dtype).T


class Linear(nnx.Module):
    """Its weight is [outputs, inputs], as in checkpoints, and may be `Quantized`."""

    sums_its_parts: ClassVar[bool] = True  # so it can run on one device's part of its weight

    def __init__(
        self, inputs: int, outputs: int, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.num_inputs = inputs
        self.weight = nnx.Param(_lecun_normal(rngs.params(), inputs, outputs, jnp.dtype(dtype)))
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    @property
    def is_partial(self) -> bool:
        """Whether this device has only some of the inputs."""
        return self.weight.shape[1] < self.num_inputs

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        (y,) = project(x, [self.weight.get_value()])
        y = lax.psum(y, MODEL) if self.is_partial else y
        return y if self.bias is None else y + lax.broadcast_to_rank(self.bias[...], y.ndim)


class MLP(Splittable):
    """SwiGLU, with its inputs clamped to any `limit`."""

    split_axes: ClassVar = {"gate_proj": 0, "up_proj": 0, "down_proj": 1}

    def __init__(
        self,
        hidden: int,
        inner: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        *,
        bias: bool = False,
        limit: float = math.inf,
    ) -> None:
        self.inner, self.limit = inner, limit
        self.gate_proj = Linear(hidden, inner, bias, dtype, rngs)
        self.up_proj = Linear(hidden, inner, bias, dtype, rngs)
        self.down_proj = Linear(inner, hidden, bias, dtype, rngs)

    @property
    def split_sizes(self) -> dict[str, int]:
        return {"intermediate_size": self.inner}

    def __call__(
        self, x: Float[Array, "T hidden"], residual: Float[Array, "T hidden"]
    ) -> Float[Array, "T hidden"]:
        layers = self.gate_proj, self.up_proj
        if self.limit == math.inf and _are_plain(*layers):
            (inner,) = project(x, [layer.weight.get_value() for layer in layers], gated=True)
        else:
            gate, up = apply_all(x, *layers)
            inner = swiglu(gate, up, self.limit)
        return add_projection(residual, self.down_proj, inner)


def swiglu(gate: Array, up: Array, limit: float) -> Array:
    if limit < math.inf:
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    return jax.nn.silu(gate) * up


def apply(layer: Any, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
    """Keeps the model's dtype, which a user's module with wider weights would promote."""
    return layer(x) if type(layer) is Linear else layer(x).astype(x.dtype)


def apply_all(x: Float[Array, "T inputs"], *layers: Linear) -> list[Float[Array, "T _"]]:
    """Applies several layers to one input, in one launch where there is a kernel."""
    if not _are_plain(*layers):
        return [apply(layer, x) for layer in layers]
    return project(x, [layer.weight.get_value() for layer in layers])


def add_projection(
    residual: Float[Array, "T outputs"], layer: Linear, x: Float[Array, "T inputs"]
) -> Float[Array, "T outputs"]:
    if not _are_plain(layer):
        return residual + apply(layer, x)
    return project(x, [layer.weight.get_value()], residual=residual)[0]


def apply_norm(
    layer: Any, x: Float[Array, "*rows hidden"], turns: Turns | None = None
) -> Float[Array, "*rows hidden"]:
    """An `nnx.RMSNorm` in one launch, with `rotate_last_pairs` if there are `turns`."""
    if not is_rms_norm(layer):
        y = apply(layer, x)
        return y if turns is None else rotate_last_pairs(y[:, None], turns)[:, 0]
    if turns is not None:
        return rotated_norm(x[:, None], layer.scale[...], layer.epsilon, turns)[:, 0]
    return rms_norm(lax.collapse(x, 0, -1), layer.scale[...], layer.epsilon).reshape(x.shape)


def projection_of(layer: Any) -> Projection:
    """A plain layer's weight, or else the layer."""
    return layer.weight.get_value() if _are_plain(layer) else layer


def affine_of(
    layer: Any, name: str, inputs: int, dtype: DTypeLike
) -> tuple[Float[Array, "outputs inputs"], Float[Array, " outputs"] | None]:
    """The weight and bias of a layer that is multiplied from both sides, and so is never called."""
    if not _are_plain(layer):
        x = jax.ShapeDtypeStruct((1, inputs), dtype)
        derivative = jax.make_jaxpr(lambda x, dx: jax.jvp(layer, (x,), (dx,))[1])(x, x)
        if dce_jaxpr(derivative.jaxpr, [True])[1][0]:  # it depends on x
            raise TypeError(
                f"{name} is absorbed into other products, so a module in its place must be "
                f"linear, as LoRA is; this {type(layer).__name__} is not"
            )
    return as_affine(projection_of(layer), inputs, dtype)


def dtype_of(module: nnx.Module) -> DTypeLike:
    """What a block computes in. A user's modules in it may have wider weights."""
    parts = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, Linear | nnx.Variable))
    weights = [part.weight for part in parts if isinstance(part, Linear)] or parts
    dtypes = (each.dtype for each in weights if jnp.issubdtype(each.dtype, jnp.floating))
    return min(dtypes, key=lambda dtype: jnp.dtype(dtype).itemsize)


def is_rms_norm(layer: Any) -> bool:
    return type(layer) is nnx.RMSNorm and layer.scale is not None


def table_of(layer: Any, name: str = "embed_tokens") -> Float[Array, "vocab width"]:
    if type(layer) is not nnx.Embed:
        raise TypeError(
            f"{name} must be an nnx.Embed, since its table is read directly; "
            f"got a {type(layer).__name__}"
        )
    return layer.embedding[...]


def _are_plain(*layers: Linear) -> bool:
    """Whether they are nothing but their weights. A user may have put an adapter in one's place."""
    return all(type(x) is Linear and x.bias is None and not x.is_partial for x in layers)


def norm(size: int, epsilon: float, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(size, epsilon=epsilon, param_dtype=dtype, rngs=rngs)


def unit_rms(x: Array, epsilon: float) -> Array:
    """RMSNorm with no gain, in float32."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + epsilon)
