"""The indexer's kernels and sparse attention, beside DeepGEMM and SGLang."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

import jaxspec
from benchmarks.contest import Call, Contest, Entry, installed
from benchmarks.synthetic import normal

HEADS, WIDTH, PAGE, K = 64, 128, 64, 512
FP8 = jaxspec.fp8.resolve().dtype
DECODE_SHAPES = (1, 1, 2**15), (8, 2, 2**15), (64, 1, 2**15), (64, 2, 2**15), (16, 2, 2**18)


def to_torch(array: Any) -> torch.Tensor:
    if isinstance(array, Array) and array.dtype == jnp.float8_e4m3fn:
        return torch.from_dlpack(array.view(jnp.uint8)).view(torch.float8_e4m3fn)
    return torch.from_dlpack(array)


def our_calls(operation: Callable[..., Any], *arguments: Any, axes: Any = None) -> dict[str, Call]:
    def call(implementation: str) -> Call:
        function = functools.partial(operation, implementation=implementation)
        function = jax.jit(function if axes is None else jax.vmap(function, axes))
        return lambda _: function(*arguments)

    return {"jaxspec": call("triton"), "xla": call("xla")}


def agreement(
    calls: dict[str, Call], tolerance: float, view: Callable[[Any], torch.Tensor] = to_torch
) -> Callable[[], dict[str, float]]:
    """Compares our result with each other one, by DeepGEMM's measure."""

    def check() -> dict[str, float]:
        ours, errors = view(calls["jaxspec"](0)).float().ravel(), {}
        for name in calls.keys() - {"jaxspec"}:
            theirs = view(calls[name](0)).float().ravel()
            error = float(((ours - theirs) ** 2).sum() / (ours**2 + theirs**2).sum())
            if not error <= tolerance:
                raise AssertionError(f"{name} differs by {error}, and may by {tolerance}")
            errors[f"error_from_{name}"] = error
        return errors

    return check


def paged_inputs(batch: int, queries: int, keys: int, ragged: bool = False) -> tuple[Any, ...]:
    pages, random = batch * keys // PAGE, np.random.default_rng(0)
    cache = jaxspec.IndexCache(normal(0, (pages, PAGE, WIDTH), FP8), abs(normal(1, (pages, PAGE))))
    q, weights = normal(2, (batch, queries, HEADS, WIDTH), FP8), normal(3, (batch, queries, HEADS))
    lengths = random.integers(1, keys, (batch, 1)) if ragged else np.full((batch, 1), keys)
    table = jnp.asarray(random.permutation(pages).reshape(batch, -1))
    return q, weights, cache, table, jnp.asarray(lengths.repeat(queries, 1))


def deep_gemm_scores(
    q: Array, weights: Array, cache: jaxspec.IndexCache, table: Array, lengths: Array
) -> Callable[[int], list[torch.Tensor]]:
    """On Hopper, DeepGEMM takes at most two queries a call."""
    import deep_gemm

    packed, seen = to_torch(cache.to_packed()), to_torch(lengths[:, :2])
    plan = deep_gemm.get_paged_mqa_logits_metadata(seen, PAGE, deep_gemm.get_num_sms())
    rest = seen, to_torch(table), plan, table.shape[1] * PAGE, False
    parts = [
        (to_torch(q[:, i : i + 2]), packed, to_torch(weights[:, i : i + 2].reshape(-1, HEADS)))
        for i in range(0, q.shape[1], 2)
    ]
    return lambda _: [deep_gemm.fp8_paged_mqa_logits(*part, *rest) for part in parts]


def sglang_top_k(lengths: Array, k: int, table: Array | None = None) -> Callable[[Any], Any]:
    from sglang.kernels.ops.attention.dsv4 import topk

    seen, pages = to_torch(lengths), None if table is None else to_torch(table)
    out = torch.empty(len(lengths), k, dtype=torch.int32, device="cuda")
    plan = topk.plan_topk_v2(seen)

    def select(scores: torch.Tensor) -> torch.Tensor:
        topk.topk_transform_paged_v2(scores, seen, pages, out, PAGE, plan, deterministic=True)
        return out

    return select


def index_scores(batch: int, queries: int, keys: int, ragged: bool = False) -> Contest:
    inputs = paged_inputs(batch, queries, keys, ragged)
    calls = our_calls(jaxspec.index_scores, *inputs, axes=(0, 0, None, 0, 0))
    if installed("deep_gemm"):
        calls["peer"] = deep_gemm_scores(*inputs)
    exists = to_torch(jnp.arange(keys) < inputs[-1][..., None])

    def view(scores: Any) -> torch.Tensor:
        if isinstance(scores, list):
            scores = torch.cat([part.reshape(batch, -1, keys) for part in scores], 1)
        return to_torch(scores)[exists]

    pairs = int(inputs[-1].sum())
    num_bytes = pairs // queries * (WIDTH + 4) + 4 * pairs
    return Contest(calls, agreement(calls, 5e-6, view), num_bytes, pairs * HEADS * WIDTH)


def prefill_scores(queries: int, keys: int) -> Contest:
    q, weights, cache, *_ = paged_inputs(1, queries, keys)
    q, weights, ends = q[0], weights[0], jnp.arange(keys - queries, keys) + 1
    calls = our_calls(jaxspec.index_scores, q, weights, cache, jnp.arange(keys // PAGE), ends)
    del calls["xla"]  # its products would take 17 GB
    if installed("deep_gemm"):
        import deep_gemm

        flat = to_torch(cache.codes).view(-1, WIDTH), to_torch(cache.scales).ravel()
        arguments = to_torch(q), flat, to_torch(weights), to_torch(0 * ends), to_torch(ends)
        calls["peer"] = lambda _: deep_gemm.fp8_mqa_logits(*arguments, False)
    check = agreement(calls, 5e-6, lambda scores: to_torch(scores)[:, : keys - queries])
    return Contest(calls, check, 4 * queries * keys, int(ends.sum()) * HEADS * WIDTH)


def top_k_indices(rows: int, keys: int, k: int, clustered: bool = False) -> Contest:
    scores, lengths = normal(0, (rows, keys)), jnp.full(rows, keys)
    if clustered:  # nearly equal, and best towards the end
        scores = 100 + (scores + jnp.linspace(0, 30, keys)) / 1000
    calls = our_calls(functools.partial(jaxspec.top_k_indices, k=k), scores, lengths)
    if installed("sglang"):
        select, theirs = sglang_top_k(lengths, k), to_torch(scores)
        calls["peer"] = lambda _: select(theirs)

    def view(indices: Any) -> torch.Tensor:
        return to_torch(scores).gather(1, to_torch(indices).long()).sort().values

    return Contest(calls, agreement(calls, 0, view), scores.nbytes + 4 * rows * k)


def index_top_k(batch: int, queries: int, keys: int) -> Contest:
    *_, cache, table, lengths = inputs = paged_inputs(batch, queries, keys)
    operation = functools.partial(jaxspec.index_top_k, k=K)
    calls = our_calls(operation, *inputs, axes=(0, 0, None, 0, 0))
    if installed("deep_gemm", "sglang"):
        score = deep_gemm_scores(*inputs)
        select = sglang_top_k(lengths.ravel(), K, table.repeat(queries, axis=0))
        calls["peer"] = lambda number: select(score(number)[0])

    def view(slots: Any) -> torch.Tensor:
        chosen = torch.zeros(batch * queries, cache.scales.size, dtype=torch.bool, device="cuda")
        return chosen.scatter_(1, to_torch(slots).long().view(-1, K), True).view(torch.uint8)

    # The measure is then the share of choices that differ, as near-ties make a few do.
    flops = batch * queries * keys * HEADS * WIDTH
    return Contest(calls, agreement(calls, 0.01, view), batch * keys * (WIDTH + 4), flops)


def sparse_attention(tokens: int, heads: int, keys: int, quantized: bool) -> Contest:
    pool, scale = normal(0, (2**21, 512), jnp.bfloat16), 512**-0.5
    q, sink = normal(1, (tokens, heads, 512), jnp.bfloat16), jnp.zeros(heads)
    indices = jnp.asarray(np.random.default_rng(0).integers(len(pool), size=(tokens, keys)))
    rows, scales = jaxspec.fp8.quantize(pool, group_size=64) if quantized else (pool, None)

    def attend(*arrays: Array, **options: Any) -> Array:
        *arrays, sink, scales = arrays
        options |= {"scale": scale, "sink": sink, "pool_scales": scales}
        return jaxspec.sparse_attention(*arrays, **options)

    calls = our_calls(attend, q, rows, indices, sink, scales)
    if installed("sglang"):
        from sglang.kernels.ops.attention.dsv4.unified_kv_kernels import paged_decode

        theirs = [*map(to_torch, (q, pool, indices.ravel(), keys * jnp.arange(tokens + 1), sink))]
        calls["peer"] = lambda _: paged_decode.sparse_attn_v4_paged_decode(*theirs, scale, None)
    num_bytes = 2 * q.nbytes + indices.size * (544 if quantized else 1024)
    check = agreement(calls, 2e-3 if quantized else 1e-4)
    return Contest(calls, check, num_bytes, 4 * q.size * keys)


def entries() -> Iterator[Entry]:
    def entry(name: str, build: Callable[..., Contest], *shape: int, **options: bool) -> Entry:
        odd = [option for option in ("ragged", "clustered") if option in options]
        label = ", ".join(["x".join(map(str, shape)), *odd])
        return Entry(name, label, functools.partial(build, *shape, **options), headline=not odd)

    for shape in DECODE_SHAPES:
        yield entry("index_scores", index_scores, *shape)
    yield entry("index_scores", prefill_scores, 2048, 2**15)
    yield entry("index_scores", index_scores, 64, 2, 2**15, ragged=True)
    for batch, keys in (8, 2**15), (64, 2**15), (16, 2**18):
        yield entry("index_scores, four queries", index_scores, batch, 4, keys)
    for shape in (
        (1, 2**15, K),
        (64, 2**13, K),
        (64, 2**15, K),
        (64, 2**15, 2048),
        (32, 2**18, 1024),
    ):
        yield entry("top_k_indices", top_k_indices, *shape)
    yield entry("top_k_indices", top_k_indices, 64, 2**15, K, clustered=True)
    for shape in DECODE_SHAPES:
        yield entry("index_top_k", index_top_k, *shape)
    for name, quantized in ("bfloat16", False), ("FP8", True):
        for shape in (4, 64, 640), (64, 64, 640), (256, 64, 640), (128, 128, 1152):
            operation = f"sparse_attention, {name} pool"
            yield entry(operation, sparse_attention, *shape, quantized=quantized)
