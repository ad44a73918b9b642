"""A verification step of DeepSeek-V4 over a long context, on Triton and on XLA."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from benchmarks.case import BenchmarkCase, Call, Entry, agreement
from benchmarks.synthetic import normal, random_weights
from jaxspec import models
from jaxspec.core.extent import Extent

BATCH, TOKENS = 16, 4
# V4-Flash's attention, in one layer of each kind, with few experts and a small vocabulary.
CONFIG = models.DeepseekV4Config((0, 4, 128), (0,), vocab_size=32_000, num_experts=16)


def random_cache(shapes: Any, starts: Array) -> Any:
    def draw(leaf: Any) -> Any:
        if isinstance(leaf, Extent):
            return Extent(jnp.zeros_like(starts), jnp.copy(starts))
        spread, mean = (1.0, 0.0) if leaf.dtype.itemsize == 1 else (0.1, 1.0)
        return normal(0, leaf.shape, leaf.dtype, spread, mean)

    return jax.tree.map(draw, shapes, is_leaf=lambda node: isinstance(node, Extent))


def stepper(module: Any, inputs: Array, context: int) -> tuple[Call, Any]:
    """Repeats one step on a donated cache. Also gives the compiler's account of its memory."""
    weights, structure = jax.tree.flatten(module)
    empty = jax.vmap(lambda: module.init_cache(context), axis_size=BATCH)
    starts = context - TOKENS - jnp.arange(BATCH)
    cache = random_cache(jax.eval_shape(empty), starts)

    def step(cache: Any, weights: list[Array], *arguments: Array) -> Any:
        return jax.vmap(structure.unflatten(weights).extend)(cache, *arguments)

    compiled = jax.jit(step, donate_argnums=0).lower(cache, weights, inputs, starts).compile()

    def call(_: int) -> Array:
        nonlocal cache
        out, cache = compiled(cache, weights, inputs, starts)
        return out

    return call, compiled.memory_analysis()


def build_case(build: Callable[..., Any], inputs: Array, context: int) -> BenchmarkCase:
    calls, figures = {}, {}
    shapes = {
        name: nnx.eval_shape(
            lambda how=how: build(dtype=jnp.bfloat16, implementation=how, rngs=nnx.Rngs(0))
        )
        for name, how in (("jaxspec", "triton"), ("xla", "xla"))
    }
    weights = random_weights(shapes["xla"], CONFIG.num_experts)
    for name, shape in shapes.items():
        calls[name], memory = stepper(jax.tree.structure(shape).unflatten(weights), inputs, context)
        figures[f"{name}_scratch_bytes"] = memory.temp_size_in_bytes
    figures["cache_bytes"] = memory.alias_size_in_bytes
    # Rounding changes a few selections and routes.
    return BenchmarkCase(calls, lambda: agreement(calls, 0.02)() | figures, 0, wall=True)


def attention_block(ratio: int) -> BenchmarkCase:
    x = normal(0, (BATCH, TOKENS, CONFIG.hidden_size), jnp.bfloat16)
    return build_case(functools.partial(models.DeepseekAttention, CONFIG, ratio), x, 2**17)


def whole_step(context: int) -> BenchmarkCase:
    tokens = jnp.arange(BATCH * TOKENS).reshape(BATCH, TOKENS)
    return build_case(functools.partial(models.DeepseekV4, CONFIG), tokens, context)


def entries() -> Iterator[Entry]:
    for context in 2**13, 2**17, 2**20:
        yield Entry("V4, three layers", f"{context} tokens", functools.partial(whole_step, context))
    for ratio in 4, 128, 0:
        yield Entry(
            "V4, attention block", f"ratio {ratio}", functools.partial(attention_block, ratio)
        )
