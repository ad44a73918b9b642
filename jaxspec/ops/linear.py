"""Products with a model's weights, whose speed in decoding is the rate at which they are read."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxspec.core.quantized import Matrix, Quantized, activation_format, dequantized, stacked
from jaxspec.dispatch import Implementation, resolve, run, suits_fusion, with_gradient_of
from jaxspec.fp8.formats import needs_widening
from jaxspec.ops.rounding import rows_for
from jaxspec.pallas import linear as kernels
from jaxspec.pallas.lowering import Backend
from jaxspec.utils import devices
from jaxspec.utils.vmap import over_rows

Weights = Sequence[Matrix]

# Smaller weights stay in the processor's cache.
_STREAMED_FROM = 2**16
_WIDENED_ROWS = 128
# For so few float32 rows and weights, as a router's, one reduction beats cuBLAS's two launches.
_REDUCED_ROWS, _REDUCED_WEIGHTS = 8, 2**21


def precision_for(dtype: DTypeLike) -> lax.Precision | None:
    # By default a GPU multiplies float32 with ten bits of mantissa.
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def project(
    x: Float[Array, "*rows inputs"],
    weights: Weights,
    *,
    residual: Float[Array, "*rows outputs"] | None = None,
    gated: bool = False,
    implementation: Implementation | None = None,
) -> list[Float[Array, "*rows _"]]:
    """`x @ weight.T` for each weight. Under `vmap`, all the sequences share one read of them.

    Args:
        x: The rows.
        weights: As in checkpoints, [outputs, inputs]. They may be `Quantized`.
        residual: Added to the result, if there is just one.
        gated: From two weights, give the one result silu(first) * second: SwiGLU (Shazeer, 2020).
        implementation: "triton", "interpret", "xla", or None for the fastest that works.
    """
    if len({str(activation_format(weight)) for weight in weights}) > 1:  # they share no rows
        each = [project(x, [weight], implementation=implementation)[0] for weight in weights]
        return _combine(each, gated, residual)
    if max(math.prod(weight.shape) for weight in weights) < _STREAMED_FROM:
        return _in_xla(_products, gated, weights, (x, residual))
    rows = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (x, residual))
    architecture = devices.architecture_of(devices.default_device())
    results = _project(list(weights), rows, gated, architecture, resolve(implementation))
    return [result.reshape(*x.shape[:-1], -1) for result in results]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _project(
    weights: Weights,
    rows: tuple[Array, Array | None],
    gated: bool,
    architecture: str | None,
    implementation: Implementation | None,
) -> list[Array]:
    def multiply(weights: Weights, rows: Any) -> list[Array]:
        products = _products_on_cpu if jax.default_backend() == "cpu" else _products_on_gpu
        xla, (x, residual) = functools.partial(_in_xla, products, gated, weights, rows), rows
        fits = 0 < len(x) <= kernels.most_rows(architecture, weights, gated)
        if not (fits and suits_fusion(rows, weights)):
            return xla()
        widen = any(isinstance(w, Quantized) and needs_widening(w.format) for w in weights)
        options: dict[str, Any] = {"gated": gated, "widen": widen, "architecture": architecture}

        def with_kernels(backend: Backend) -> list[Array]:
            taken = rows_for(weights[0], x, backend)
            return kernels.multiply(taken, weights, residual, backend=backend, **options)

        return run(implementation, xla, with_kernels)

    plain = functools.partial(_in_xla, _products, gated)
    return with_gradient_of(plain, functools.partial(over_rows, multiply))(weights, rows)


def _in_xla(
    products: Callable[[Array, Weights], list[Array]], gated: bool, weights: Weights, rows: Any
) -> list[Array]:
    x, residual = rows
    return _combine(products(dequantized(rows_for(weights[0], x)), weights), gated, residual)


def _combine(results: list[Array], gated: bool, residual: Array | None) -> list[Array]:
    if gated:
        results = [jax.nn.silu(results[0]) * results[1]]
    return results if residual is None else [residual + results[0]]


def _products(x: Array, weights: Weights) -> list[Array]:
    return [_matmul(x, dequantized(weight).T) for weight in weights]


def _products_on_gpu(x: Float[Array, "rows inputs"], weights: Weights) -> list[Array]:
    is_small = max(math.prod(weight.shape) for weight in weights) <= _REDUCED_WEIGHTS
    if not (is_small and len(x) <= _REDUCED_ROWS and x.dtype == jnp.float32):
        if any(isinstance(weight, Quantized) for weight in weights):
            # Or XLA would begin by widening many layers' weights, and run out of memory.
            x, weights = lax.optimization_barrier((x, weights))
        return _products(x, weights)
    return [jnp.sum(x[:, None] * dequantized(weight)[None], axis=2) for weight in weights]


def _products_on_cpu(x: Float[Array, "rows inputs"], weights: Weights) -> list[Array]:
    """XLA's product streams its left operand, repacks its right one, and prefers eight columns."""
    padding = -len(x) % 8 if 4 < len(x) < 16 else 0
    # The barriers stop XLA from swapping the operands back.
    columns = lax.optimization_barrier(jnp.pad(x, ((0, padding), (0, 0))).T)

    def product(weight: Matrix) -> Array:
        if not isinstance(weight, Quantized):
            return _matmul(weight, columns)
        # A few rows at a time, or XLA would begin by widening every weight of the model.
        tiles = stacked(weight, weight.shape[0] // math.gcd(weight.shape[0], _WIDENED_ROWS))
        return lax.collapse(lax.map(lambda tile: _matmul(tile.dequantize(), columns), tiles), 0, 2)

    return [lax.optimization_barrier(each).T[: len(x)] for each in map(product, weights)]


def _matmul(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision=precision_for(jnp.result_type(x, y)))
