"""Keys or values in FP8, with a scale for each token and head."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxspec.core.e4m3 import decode


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Pages:
    """Stands for a pool of `dtype`. Scales are powers of two, so that type holds every value.

    Attributes:
        codes: Bytes, [pages, P, kv_heads, D].
        scales: [pages, 1, kv_heads, P]: a head's lie together, on the same axis as its codes.
        bound: The largest code that is written.
        is_native: Whether the chip converts the format itself.
    """

    codes: Any
    scales: Any
    format: np.dtype = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    bound: float = dataclasses.field(metadata={"static": True})
    is_native: bool = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def values_of(self, codes: Array, scales: Array) -> Float[Array, "..."]:
        values = (lax.bitcast_convert_type if self.is_native else decode)(codes, self.format)
        return (values.astype(jnp.float32) * scales).astype(self.dtype)


Pool = Float[Array, "pages P kv_heads D"] | Fp8Pages


def take_pages(pool: Pool, pages: Array) -> Float[Array, "n P kv_heads D"]:
    """Numbers out of range give some other page."""
    some = jax.tree.map(lambda x: x.at[pages].get(mode="clip"), pool)
    if not isinstance(some, Fp8Pages):
        return some
    return some.values_of(some.codes, some.scales.swapaxes(1, 3))


def finite_or_nan(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Quantising would clip an infinity, and so hide it."""
    return jnp.where(jnp.isfinite(x), x, jnp.nan)
