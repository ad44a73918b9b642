"""Times the indexer's kernels and sparse attention beside DeepGEMM and SGLang."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxspec
from benchmarks.timing import geometric_mean, kernel_times

# A group of shapes, one shape, our call and the peer's. Their results have been compared.
Contest = tuple[str, str, Callable[[], Any], Callable[[], Any]]

to_torch = torch.from_dlpack


def normal(seed: int, *shape: int, dtype: Any = jnp.float32) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16).astype(dtype)


def fp8_to_torch(codes: jax.Array) -> torch.Tensor:
    return to_torch(codes.view(jnp.uint8)).view(torch.float8_e4m3fn)


def check_close(ours: jax.Array, theirs: torch.Tensor, tolerance: float) -> None:
    """By DeepGEMM's measure."""
    a, b = to_torch(ours).double().ravel(), theirs.double().ravel()
    if not (error := float(((a - b) ** 2).sum() / (a**2 + b**2).sum())) < tolerance:
        raise AssertionError(f"the results differ by {error}, and may by {tolerance}")


def score_contest(batch: int, queries: int, keys: int) -> Contest:
    import deep_gemm

    pages, fp8 = batch * keys // 64, jnp.float8_e4m3fn
    cache = jaxspec.IndexCache(normal(0, pages, 64, 128, dtype=fp8), abs(normal(1, pages, 64)))
    q, weights = normal(2, batch, queries, 64, 128, dtype=fp8), normal(3, batch, queries, 64)
    table = jnp.asarray(np.random.default_rng(0).permutation(pages).reshape(batch, -1))
    lengths = jnp.full((batch, queries), keys)
    score = functools.partial(jaxspec.index_scores, implementation="triton")
    batched = jax.jit(jax.vmap(score, (0, 0, None, 0, 0)))
    ours = functools.partial(batched, q, weights, cache, table, lengths)

    # On Hopper, DeepGEMM takes at most two queries a call.
    packed, seen = to_torch(cache.to_packed()), to_torch(lengths[:, :2])
    plan = deep_gemm.get_paged_mqa_logits_metadata(seen, 64, deep_gemm.get_num_sms())
    rest = seen, to_torch(table), plan, keys, False
    calls = [
        (fp8_to_torch(q[:, i : i + 2]), packed, to_torch(weights[:, i : i + 2].reshape(-1, 64)))
        for i in range(0, queries, 2)
    ]

    def theirs() -> list[torch.Tensor]:
        return [deep_gemm.fp8_paged_mqa_logits(*call, *rest) for call in calls]

    check_close(ours(), torch.cat([part.reshape(batch, -1, keys) for part in theirs()], 1), 5e-6)
    group = "index_scores, four queries" if queries == 4 else "index_scores"
    return group, f"{batch}x{queries}x{keys}", ours, theirs


def prefill_contest(queries: int, keys: int) -> Contest:
    import deep_gemm

    codes, scales = normal(0, keys, 128, dtype=jnp.float8_e4m3fn), abs(normal(1, keys))
    cache = jaxspec.IndexCache(codes.reshape(-1, 64, 128), scales.reshape(-1, 64))
    q, weights = normal(2, queries, 64, 128, dtype=codes.dtype), normal(3, queries, 64)
    ends, table = jnp.arange(keys - queries, keys) + 1, jnp.arange(keys // 64)
    score = jax.jit(functools.partial(jaxspec.index_scores, implementation="triton"))
    ours = functools.partial(score, q, weights, cache, table, ends)
    arguments = fp8_to_torch(q), (fp8_to_torch(codes), to_torch(scales)), to_torch(weights)
    limits = to_torch(0 * ends), to_torch(ends)
    theirs = functools.partial(deep_gemm.fp8_mqa_logits, *arguments, *limits, False)
    check_close(ours()[:, : keys - queries], theirs()[:, : keys - queries], 5e-6)
    return "index_scores", f"prefill {queries}x{keys}", ours, theirs


def index_scores() -> Iterator[Contest]:
    for shape in (1, 1, 2**15), (8, 2, 2**15), (64, 1, 2**15), (64, 2, 2**15), (16, 2, 2**18):
        yield score_contest(*shape)
    yield prefill_contest(2048, 2**15)
    for shape in (8, 4, 2**15), (64, 4, 2**15), (16, 4, 2**18):
        yield score_contest(*shape)


def top_k_indices() -> Iterator[Contest]:
    from sglang.kernels.ops.attention.dsv4 import topk

    select = jax.jit(
        functools.partial(jaxspec.top_k_indices, implementation="triton"), static_argnums=2
    )
    shapes = (
        (1, 2**15, 512),
        (64, 2**13, 512),
        (64, 2**15, 512),
        (64, 2**15, 2048),
        (32, 2**18, 1024),
    )
    for rows, keys, k in shapes:
        scores, lengths = jax.random.normal(jax.random.key(0), (rows, keys)), jnp.full(rows, keys)
        ours = functools.partial(select, scores, lengths, k)
        out, seen = torch.empty(rows, k, dtype=torch.int32, device="cuda"), to_torch(lengths)
        arguments = to_torch(scores), seen, None, out, 64, topk.plan_topk_v2(seen)
        theirs = functools.partial(topk.topk_transform_paged_v2, *arguments, deterministic=True)
        theirs()
        chosen = jnp.sort(jnp.take_along_axis(scores, ours(), axis=1))
        check_close(chosen, to_torch(scores).gather(1, out.long()).sort().values, 1e-20)
        yield "top_k_indices", f"{rows}x{keys}, k={k}", ours, theirs


def sparse_attention() -> Iterator[Contest]:
    from sglang.kernels.ops.attention.dsv4.unified_kv_kernels import paged_decode

    pool, scale = normal(0, 2**21, 512, dtype=jnp.bfloat16), 512**-0.5
    pools = {
        "bfloat16": (pool, None, 1e-4),
        "FP8": (*jaxspec.fp8.quantize(pool, group_size=64), 2e-3),
    }
    attend = jax.jit(
        functools.partial(jaxspec.sparse_attention, scale=scale, implementation="triton")
    )
    for tokens, heads, keys in (4, 64, 640), (64, 64, 640), (256, 64, 640), (128, 128, 1152):
        q, sink = normal(1, tokens, heads, 512, dtype=jnp.bfloat16), jnp.zeros(heads)
        indices = jax.random.randint(jax.random.key(2), (tokens, keys), 0, len(pool))
        arrays = map(to_torch, (q, pool, indices.ravel(), keys * jnp.arange(tokens + 1), sink))
        theirs = functools.partial(paged_decode.sparse_attn_v4_paged_decode, *arrays, scale, None)
        for name, (rows, scales, tolerance) in pools.items():
            ours = functools.partial(attend, q, rows, indices, sink=sink, pool_scales=scales)
            check_close(ours(), theirs(), tolerance)
            yield f"sparse_attention, {name} pool", f"{tokens}x{heads}x{keys}", ours, theirs


def microseconds(call: Callable[[], Any]) -> float:
    return sum(kernel_times(lambda _: call()).values())


def main() -> None:
    operations = {f.__name__: f for f in (index_scores, top_k_indices, sparse_attention)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=operations, default=operations)
    print(f"{jax.devices()[0].device_kind}; GPU time per call in microseconds")
    for name in parser.parse_args().only:
        ratios: dict[str, list[float]] = {}
        for group, shape, *calls in operations[name]():
            ours, theirs = map(microseconds, calls)
            ratios.setdefault(group, []).append(theirs / ours)
            print(f"{group} {shape}: jaxspec {ours:.1f}  peer {theirs:.1f}", flush=True)
        for group, values in ratios.items():
            print(f"{group}: {geometric_mean(values):.2f}x the peer's speed")


if __name__ == "__main__":
    main()
