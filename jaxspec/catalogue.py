"""Every operation at a realistic size, in the variants that between them use every kernel."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec import (
    IndexCache,
    IndexRope,
    Sampling,
    Thresholds,
    Tree,
    fp8,
    index_top_k,
    paged_attention,
    sample,
    sparse_attention,
    top_k_indices,
    verify,
    verify_probs,
    write_index_keys,
)
from jaxspec.core.delta_state import DeltaState, Positions, Tokens
from jaxspec.core.quantized import E2M1, INT4, MXFP4_BLOCK, Quantized
from jaxspec.core.rows import RowFormat
from jaxspec.core.sharing import CASCADE_AXES, Runs
from jaxspec.engine.cascades import cascade_for
from jaxspec.ops import streams
from jaxspec.ops.attention.kv_cache import KVCache
from jaxspec.ops.gated_delta import gated_delta
from jaxspec.ops.linear import project
from jaxspec.ops.norm import rms_norm, rotated_norm
from jaxspec.ops.routing import top_experts
from jaxspec.ops.sparse.attention_pools import attend_to_pools
from jaxspec.ops.sparse.grouped_matmul import grouped_matmul
from jaxspec.ops.sparse.pooling import pool_runs
from jaxspec.ops.sparse.row_write import write_rows
from jaxspec.pallas.lowering import Program, programs_in
from jaxspec.utils import devices
from jaxspec.utils.vmap import assume_batch

_VOCAB, _DRAFT_VOCAB, _DRAFTS, _BATCH = 151_936, 32_000, 4, 64

# Each takes a key and `implementation=`. Some make gigabytes of arrays if they are run.
Example = Callable[..., Any]


def _sample(key: Array, **options: Any) -> Any:
    logits = jnp.zeros(_VOCAB, jnp.float16)
    return sample(key, logits, Sampling(top_p=0.9), **options)


def _verify(draft_size: int | None, key: Array, **options: Any) -> Any:
    target = jnp.zeros((_DRAFTS + 1, _VOCAB), jnp.bfloat16)
    draft = jnp.zeros((_DRAFTS, draft_size), jnp.bfloat16) if draft_size else None
    if draft_size == _DRAFT_VOCAB:
        options |= {"draft_vocab": jnp.arange(_DRAFT_VOCAB)}
    return verify(key, jnp.arange(_DRAFTS), target, draft, **options)


def _verify_tree(sampled: bool, key: Array, **options: Any) -> Any:
    tree = Tree.from_parents((jnp.arange(16) - 1) // 2, sampled)
    logits = jnp.zeros((16, _VOCAB), jnp.bfloat16)
    return verify(key, jnp.arange(15), logits, logits if sampled else None, tree=tree, **options)


def _verify_probs(key: Array, **options: Any) -> Any:
    probs, coins = (
        jnp.zeros((_DRAFTS + 1, _VOCAB), jnp.float32),
        jax.random.uniform(key, (_DRAFTS + 1,)),
    )
    return verify_probs(jnp.arange(_DRAFTS), probs, probs[1:], coins=coins, final_coin=0, **options)


def _quantize(key: Array, **options: Any) -> Any:
    values = jax.random.normal(key, (64, 512), jnp.bfloat16)
    return fp8.quantize(values, group_size=64, power_of_two=True, **options)


def _write_index_keys(key: Array, **options: Any) -> Any:
    keys, places = jax.random.normal(key, (4, 128), jnp.bfloat16), jnp.arange(4)
    rope = IndexRope(jnp.ones(32), "v4")
    return write_index_keys(IndexCache.empty(8), keys, places, places, rope, **options)


def _top_k_indices(key: Array, **options: Any) -> Any:
    return top_k_indices(jax.random.normal(key, (4, 32768)), jnp.arange(4), 512, **options)


def _index_top_k(key: Array, **options: Any) -> Any:
    # Past 2 GiB, so that offsets are 64 bits wide.
    cache, weights = IndexCache.empty(300_000), jax.random.normal(key, (4, 64))
    q = jnp.zeros((4, 64, 128), cache.codes.dtype)
    return index_top_k(q, weights, cache, jnp.arange(512), jnp.arange(4), 512, **options)


def _sparse_attention(quantized: bool, key: Array, **options: Any) -> Any:
    q = jax.random.normal(key, (4, 64, 512 if quantized else 576), jnp.bfloat16)
    pool = jnp.zeros((4096, q.shape[2]), fp8.resolve().dtype if quantized else q.dtype)
    options["pool_scales"] = jnp.ones((4096, 8)) if quantized else None
    return sparse_attention(q, pool, jnp.zeros((4, 640), int), scale=1, value_dim=512, **options)


def _paged_attention(num_tokens: int, is_tree: bool, key: Array, **options: Any) -> Any:
    q = jax.random.normal(key, (num_tokens, 8, 128), jnp.bfloat16)
    pool = jnp.zeros((4096, 64, 1, 128), jnp.bfloat16)  # few enough heads for split-KV
    options["mask"] = jnp.tri(num_tokens, dtype=bool) if is_tree else None
    return paged_attention(q, pool, pool, jnp.arange(512), 1000, scale=1, **options)


def _sharing(is_packed: bool, key: Array, **options: Any) -> Any:
    size, pool = 1024 if is_packed else 32, jnp.zeros((4096, 64, 8, 128), jnp.bfloat16)

    def one(q: Array, start: Array, sharing: Any) -> Array:
        table = jnp.arange(64)
        return paged_attention(q, pool, pool, table, start, scale=1, sharing=sharing, **options)

    q, starts = jax.random.normal(key, (size, 1, 32, 128), pool.dtype), 1000 + jnp.arange(size)
    if is_packed:
        return jax.vmap(one, (0, 0, None))(q, starts, Runs(*jnp.array([[0, 700], [700, 300]])))
    cascade = cascade_for([[*range(12 if row % 2 else 8), 64 + row] for row in range(size)])
    return jax.vmap(one, (0, 0, CASCADE_AXES))(q, starts, cascade)


def _attention_gradient(key: Array, **options: Any) -> Any:
    def loss(q: Array, keys: Array) -> Array:
        indices = jnp.zeros((len(q), 2048), int)
        return sparse_attention(q, keys, indices, scale=1, values=keys, **options).sum()

    q = jax.random.normal(key, (256, 64, 128), jnp.bfloat16)
    return jax.grad(loss, (0, 1))(q, jnp.zeros((4096, 1, 128), q.dtype))


def _latent_attention(width: int, group: int, num_pools: int, key: Array, **options: Any) -> Any:
    q = jax.random.normal(key, (4, 64, width), jnp.bfloat16)
    pools = [RowFormat(width, 64, group, fp8.resolve().dtype).empty(4096)] * num_pools
    options |= {"scale": 1, "sink": None, "value_dim": 512, "split_size": 320}
    return attend_to_pools(q, pools, [jnp.zeros((4, 640), int)] * num_pools, **options)


def _quantized(*shape: int, is_fp4: bool = False) -> Quantized:
    fmt, block = (E2M1, MXFP4_BLOCK) if is_fp4 else (fp8.resolve().dtype, (128, 128))
    shapes = Quantized.of_shape(shape, fmt, block, jnp.bfloat16)
    return jax.tree.map(jnp.zeros_like, shapes)


def _project_fp8(num_rows: int, num_weights: int, key: Array, **options: Any) -> Any:
    x = jax.random.normal(key, (num_rows, 4096), jnp.bfloat16)
    return project(x, [_quantized(4096, 4096)] * num_weights, **options)


def _narrow(stored: str, *shape: int) -> Quantized:
    """As `models.quantize` makes them."""
    fmt, side = (INT4, 64) if stored == "int4" else (fp8.resolve().dtype, shape[-1])
    zeros = jax.tree.map(jnp.zeros_like, Quantized.of_shape(shape, fmt, (1, side), jnp.bfloat16))
    return dataclasses.replace(zeros, activations=stored == "FP8 activations")


def _project_narrow(stored: str, num_rows: int, key: Array, **options: Any) -> Any:
    x = jax.random.normal(key, (num_rows, 4096), jnp.bfloat16)
    return project(x, [_narrow(stored, 4096, 4096)], **options)


def _narrow_experts(stored: str, key: Array, **options: Any) -> Any:
    x = jax.random.normal(key, (256, 2048), jnp.bfloat16)
    return grouped_matmul(x, _narrow(stored, 128, 1536, 2048), jnp.arange(len(x)), **options)


def _project(sizes: tuple[int, ...], key: Array, **options: Any) -> Any:
    x = rms_norm(
        jax.random.normal(key, (32, 4096), jnp.bfloat16),
        jnp.ones(4096, jnp.bfloat16),
        1e-6,
        options["implementation"],
    )
    options["residual"] = x if sizes == (4096,) else None
    return project(x, [jnp.zeros((size, 4096), x.dtype) for size in sizes], **options)


def _append(is_fp8: bool, key: Array, **options: Any) -> Any:
    q, places = jax.random.normal(key, (5, 32, 128), jnp.bfloat16), jnp.arange(5)
    cache = KVCache.empty(4096, 8, 128, q.dtype, fp8.resolve().dtype if is_fp8 else None)
    cache, turns = dataclasses.replace(cache, table=places), (jnp.ones((5, 64)),) * 2
    cache, q = cache.append(places, q, q[:, :8], q[:, 8:16], turns, **options)
    if not is_fp8:
        return q
    return paged_attention(q[:1], cache.keys, cache.values, places, 200, scale=1, **options)


def _grouped_matmul(stored: str, num_rows: int, key: Array, **options: Any) -> Any:
    x, shape = jax.random.normal(key, (num_rows, 4096), jnp.bfloat16), (256, 4096, 4096)
    plain = stored == "bfloat16"
    matrices = jnp.zeros(shape, x.dtype) if plain else _quantized(*shape, is_fp4=stored == "FP4")
    return grouped_matmul(x, matrices, jnp.arange(len(x)), **options)


def _top_experts(key: Array, **options: Any) -> Any:
    logits = jax.random.normal(key, (4, 256))
    return top_experts(logits, logits[:1], "sqrtsoftplus", 6, **options)


def _connect_streams(key: Array, **options: Any) -> Any:
    x = jax.random.normal(key, (4, 4, 4096), jnp.bfloat16)
    weights = streams.Weights(jnp.zeros((24, 16384)), jnp.ones(3), jnp.zeros(24))
    return streams.connect(x, weights, x[0, 0], streams.Options(1e-6, 1e-6, 20), **options)


def _compress(key: Array, **options: Any) -> Any:
    x, ring = jax.random.normal(key, (4, 1024), jnp.bfloat16), jnp.zeros((70, 2, 1024))
    entries = pool_runs(ring, (x, x), ring[:4, 0], jnp.int32(0), 512, **options)
    turns = (jnp.ones((1, 32)),) * 2
    entries = rotated_norm(entries[:, None], entries[0], 1e-6, turns, **options)[:, 0]
    pool = RowFormat(512, 64, 64, fp8.resolve().dtype).empty(4096)
    return write_rows(pool, jnp.arange(1), entries, **options)


def _gated_delta(key: Array, **options: Any) -> Any:
    k, v = (jax.random.normal(key, (5, heads, 128)) for heads in (16, 48))
    tokens, positions = Tokens(k, k, v, v[..., 0], v[..., 0]), Positions(*jnp.arange(4))
    return gated_delta(DeltaState.empty(48, 128, 128, 16), tokens, positions, **options)


OPERATIONS: dict[str, dict[str, Example]] = {
    "sample": {"filtered": _sample},
    "verify": {
        "target_only": functools.partial(_verify, None),
        "token": functools.partial(_verify, _VOCAB, method="token"),
        "block, reduced vocabulary": functools.partial(_verify, _DRAFT_VOCAB),
        "tree, filtered": functools.partial(_verify_tree, False, sampling=Sampling(top_k=50)),
        "traversal": functools.partial(_verify_tree, True),
    },
    "verify_probs": {
        "lossy": functools.partial(_verify_probs, lossy=Thresholds(0.9, 0.9)),
        "token": functools.partial(_verify_probs, method="token"),
    },
    "fp8.quantize": {"groups": _quantize},
    "write_index_keys": {"V4": _write_index_keys},
    "top_k_indices": {"32K": _top_k_indices},
    "index_top_k": {"four queries": _index_top_k},
    "sparse_attention": {
        "bfloat16, V3.2": functools.partial(_sparse_attention, False),
        "FP8": functools.partial(_sparse_attention, True),
        "V3.2's cache": functools.partial(_latent_attention, 576, 128, 1),
        "V4's cache": functools.partial(_latent_attention, 512, 64, 2),
        "V4's window": functools.partial(_latent_attention, 512, 64, 1),
        "separate values, gradient": _attention_gradient,
    },
    "paged_attention": {
        "tree": functools.partial(_paged_attention, 8, True),
        "prefill": functools.partial(_paged_attention, 512, False),
        "packed prompts": functools.partial(_sharing, True),
        "cascade": functools.partial(_sharing, False),
    },
    "KV cache": {
        "append": functools.partial(_append, False),
        "FP8": functools.partial(_append, True),
    },
    "linear": {
        "q, k and v": functools.partial(_project, (4096, 1024, 1024)),
        "gated": functools.partial(_project, (14336, 14336), gated=True),
        "residual": functools.partial(_project, (4096,)),
        "FP8, gated": functools.partial(_project_fp8, 32, 2, gated=True),
        "FP8, many rows": functools.partial(_project_fp8, 256, 1),
        "FP8 by channel": functools.partial(_project_narrow, "FP8", 16),
        "FP8 activations": functools.partial(_project_narrow, "FP8 activations", 32),
        "FP8 activations, prefill": functools.partial(_project_narrow, "FP8 activations", 4096),
        "int4": functools.partial(_project_narrow, "int4", 1),
        "int4, many rows": functools.partial(_project_narrow, "int4", 256),
    },
    "hyper-connections": {"V4": _connect_streams},
    "compressor": {"V4": _compress},
    "gated delta rule": {"Qwen3.5": _gated_delta},
    "experts": {
        "bfloat16": functools.partial(_grouped_matmul, "bfloat16", 16384),
        "FP8": functools.partial(_grouped_matmul, "FP8", 16384),
        "FP4": functools.partial(_grouped_matmul, "FP4", 16384),
        "FP4, few rows": functools.partial(_grouped_matmul, "FP4", 24),
        "FP8 activations": functools.partial(_narrow_experts, "FP8 activations"),
        "int4": functools.partial(_narrow_experts, "int4"),
        "router": _top_experts,
    },
}


@functools.cache
def programs(architecture: str) -> list[tuple[str, Program]]:
    """The Triton program of each launch that the examples make on a chip, with its example."""
    found = []
    with devices.assume(architecture), assume_batch(_BATCH):
        for operation, examples in OPERATIONS.items():
            for variant, example in examples.items():
                trace = jax.make_jaxpr(functools.partial(example, implementation="interpret"))
                launches = programs_in(trace(jax.random.key(0)).jaxpr, _BATCH)
                found += [(f"{operation} ({variant})", program) for program in launches]
    return found
