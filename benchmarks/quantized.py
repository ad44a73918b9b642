"""A few rows times a block-scaled FP8 weight, against XLA in bfloat16 and against DeepGEMM."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from benchmarks import peers
from benchmarks.case import BenchmarkCase, Entry, agreement
from benchmarks.synthetic import normal, random_codes
from jaxspec import fp8
from jaxspec.core.quantized import Quantized
from jaxspec.ops.linear import project

# GLM-5.2's `o_proj` and `gate_proj`, and V3.2's `gate_proj`. Each is larger than an H100's L2.
SHAPES = (6144, 16384), (12288, 6144), (18432, 7168)


def product(num_rows: int, outputs: int, inputs: int) -> BenchmarkCase:
    shapes = Quantized.of_shape((outputs, inputs), fp8.resolve().dtype, (128, 128), jnp.bfloat16)
    weight = random_codes(0, shapes)
    x, wide = normal(1, (num_rows, inputs), jnp.bfloat16), jax.jit(Quantized.dequantize)(weight)
    ours, xla = jax.jit(lambda x, w: project(x, [w])[0]), jax.jit(lambda x, w: x @ w.T)
    calls = {"jaxspec": lambda _: ours(x, weight), "xla": lambda _: xla(x, wide)}
    calls |= peers.entrant(peers.deep_gemm_product, x, weight)
    # DeepGEMM rounds the rows to FP8 too.
    return BenchmarkCase(calls, agreement(calls, 1e-3), weight.codes.nbytes)


def entries() -> Iterator[Entry]:
    for outputs, inputs in SHAPES:
        for num_rows in 1, 16:
            build = functools.partial(product, num_rows, outputs, inputs)
            yield Entry("FP8 product", f"{num_rows} x {inputs} to {outputs}", build)
