"""Run by `test_sharding.py`, in a process that has four CPU devices."""

import functools
import math
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.eight_devices import exchanged
from jaxspec import (
    ModelDrafter,
    PromptCache,
    Sampling,
    Tree,
    generate,
    models,
    processors,
    top_k_indices,
    verify,
)
from jaxspec.engine import programs
from jaxspec.engine.runner import Runner
from tests import checkpoints
from tests.checkpoints import FIXTURES
from tests.decoding.test_own_rules import leviathan
from tests.engine.on_two_hosts import episodes
from tests.toy import Trigram

KEY, VOCAB = jax.random.key(0), 2800


@pytest.mark.parametrize(
    ("method", "implementation", "axis_type", "reduced"),
    [
        ("target_only", "interpret", AxisType.Explicit, False),
        ("block", "interpret", AxisType.Auto, False),
        ("token", "xla", AxisType.Auto, True),
        ("traversal", "interpret", AxisType.Auto, False),
    ],
)
def test_verify_exchanges_only_statistics(method, implementation, axis_type, reduced):
    random, tree = np.random.default_rng(0), Tree.from_parents([-1, 0, 0, 1], True)
    tree, rows = (tree, [0, 0, 1]) if method == "traversal" else (None, [0, 1, 2])
    target = random.normal(0, 4, (24, 4, VOCAB)).astype("f4")
    target[0, 0, 5], target[1, :, 700:] = np.nan, -np.inf
    draft = (target + random.normal(0, 0.5, target.shape).astype("f4"))[:, : 3 + bool(tree)]
    ids = np.arange(0, VOCAB, 2) if reduced else None
    draft = draft[..., ::2] if reduced else draft
    ranked = np.argsort(-draft, axis=2)[:, rows, [0, bool(tree), 0]] * (1 + reduced)
    sampling = Sampling(np.resize([1, 0.7, 0], 24), np.resize([0, 20], 24), 0.98).broadcast((24,))

    def one(key, tokens, sampling, *logits):
        options = {"tree": tree, "method": method, "implementation": implementation}
        return verify(key, tokens, *logits, sampling=sampling, draft_vocab=ids, **options)

    run, shared = jax.jit(jax.vmap(one)), (jax.random.split(KEY, 24), ranked, sampling)
    split = NamedSharding(jax.make_mesh((4,), ("model",), (axis_type,)), P(None, None, "model"))
    logits = jax.device_put(target, split), draft if reduced else jax.device_put(draft, split)
    compiled = run.lower(*shared, *logits).compile()
    verdicts = jax.device_get(compiled(*shared, *logits))
    implementation = "xla"
    chex.assert_trees_all_equal(verdicts, jax.jit(jax.vmap(one))(*shared, target, draft))
    assert len(set(verdicts.num_accepted)) > 2
    kinds, sizes = zip(*exchanged(compiled), strict=True)
    assert (set(kinds), max(sizes) <= 24 * 4 * math.ceil(VOCAB / 512)) == ({"all-reduce"}, True)


@pytest.mark.parametrize("axes", [{"batch": 4}, {"model": 2, "batch": 2}])
def test_generate_gathers_neither_logits_nor_caches(axes):
    target, small = (models.load(FIXTURES / name) for name in ("qwen2", "smollm2"))
    mesh, prompts = jax.make_mesh((*axes.values(),), (*axes,)), [[1, 3], [4], [9, 8, 7], [6]]
    options = {"max_new_tokens": 12, "capacity": 20, "sampling": Sampling(2.0), "stop_tokens": []}
    expected = generate(KEY, target, ModelDrafter(small, 2), prompts, **options)
    if "model" in axes:
        target, small = (models.shard(model, mesh) for model in (target, small))

    compile_for, compiled = Runner._compiled, {}

    def spy(runner, program, *arguments):
        compiled[program] = compile_for(runner, program, *arguments)
        return compiled[program]

    options |= {"mesh": mesh, "implementation": "interpret"}
    with mock.patch.object(Runner, "_compiled", spy):
        assert generate(KEY, target, ModelDrafter(small, 2), prompts, **options) == expected
    assert {kind for kind, _ in exchanged(compiled[programs.read])} <= {"all-reduce"}
    found = exchanged(compiled[programs.advance])
    assert {kind for kind, _ in found} == ({"all-reduce"} if "model" in axes else set())
    # The largest is a residual stream: two sequences of three tokens, 16 wide.
    assert all(size <= 2 * 3 * 16 for _, size in found)


def test_a_closure_with_a_state_and_a_rule_on_a_mesh():
    target, bias = models.load(FIXTURES / "qwen2"), np.float32(9)
    processor = processors.stateful(
        lambda _: 0, jnp.add, lambda x, text: x + bias * jax.nn.one_hot(text.state % 7, len(x))
    )
    options = {"max_new_tokens": 8, "stop_tokens": [], "processor": processor, "method": leviathan}
    arguments = ModelDrafter(Trigram.random(0, 9), 2), [[1, 3], [4]]
    mesh = jax.make_mesh((2, 2), ("batch", "model"))
    split = generate(KEY, models.shard(target, mesh), *arguments, mesh=mesh, **options)
    assert split == generate(KEY, target, *arguments, **options)


@pytest.mark.parametrize("kind", ["paged", "in slots"])
def test_any_number_of_prompts_and_their_cache_on_a_mesh(kind):
    target = models.load(FIXTURES / "qwen2") if kind == "paged" else Trigram.random(0, 9)
    prompts = [[1, 3] * 40, [4], [8, 7] * 9]
    options = {"max_new_tokens": [5, 9, 2], "n": 3, "stop_tokens": [], "batch_size": 4}
    expected = generate(KEY, target, None, prompts, **options)
    options |= {"mesh": jax.make_mesh((2,), ("batch",)), "prompt_cache": PromptCache()}
    for first_cached in 0, 78:
        results = generate(KEY, target, None, prompts, **options)
        assert (results, results[0][0].num_cached) == (expected, first_cached)


@pytest.mark.parametrize(
    ("name", "axes"),
    [("glm_moe_dsa", {"model": 4}), ("deepseek_v4", {"batch": 2, "model": 2})],
)
def test_a_model_loaded_in_parts_generates_as_on_one_device(tmp_path, name, axes):
    folder = checkpoints.with_wide_experts(checkpoints.with_mtp(name, tmp_path / "model"))
    checkpoints.quantize(folder, (8, 16))  # blocks that lie across devices

    def run(mesh, implementation):
        target = models.load(folder, fp8=False, mesh=mesh)
        drafter = models.load_drafter(folder, target, num_drafts=2)
        options = {"max_new_tokens": 20, "stop_tokens": [], "implementation": implementation}
        return target, generate(KEY, target, drafter, [[1, 3, 5] * 23, [4]], **options)

    split, results = run(jax.make_mesh((*axes.values(),), (*axes,)), "xla")
    assert results == run(None, "xla")[1]
    experts = split.layers[1].mlp.experts.down_proj.codes
    assert len(experts.addressable_shards[0].data) * axes["model"] == len(experts)


def test_requests_come_and_go_on_a_mesh():
    mesh = jax.make_mesh((2, 2), ("batch", "model"))
    assert episodes(FIXTURES / "qwen2", mesh) == episodes(FIXTURES / "qwen2", None)


def test_the_kernels_run_on_each_devices_heads_and_experts(tmp_path):
    checkpoints.quantize(folder := checkpoints.copy_of("qwen3_moe", tmp_path / "model"), (16, 16))
    whole, tokens = models.load(folder, implementation="interpret"), np.arange(9)
    split = models.shard(whole, mesh := jax.make_mesh((4,), ("model",)))
    chex.assert_trees_all_equal(split, models.load(folder, mesh=mesh, implementation="interpret"))
    forward = jax.jit(lambda model: model(tokens))
    assert str(forward.trace(split).jaxpr).count("pallas_call") >= 3
    np.testing.assert_allclose(forward(split), forward(whole), atol=1e-4)


def test_a_split_layer_has_the_gradient_of_a_whole_one():
    whole = models.load(FIXTURES / "llama2_linear_biased")
    split = models.shard(whole, jax.make_mesh((2,), ("model",)))
    gradient = jax.jit(jax.grad(lambda model: jnp.sum(jnp.sin(model([1, 2, 3])))))
    both = (jax.tree.leaves(gradient(model)) for model in (split, whole))
    chex.assert_trees_all_close(*both, rtol=1e-3, atol=1e-4)


def test_a_users_layer_in_a_split_model_is_left_to_the_compiler():
    whole = models.load(FIXTURES / "qwen2")
    split = models.shard(whole, jax.make_mesh((2,), ("model",)))
    for model in whole, split:
        mlp = model.layers[0].mlp
        mlp.down_proj = nnx.LoRA(24, 2, 16, base_module=mlp.down_proj, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(
        *(jax.jit(lambda m: m([1, 2]))(m) for m in (split, whole)), atol=1e-5
    )


def test_a_kernel_never_silently_gathers_its_operands(monkeypatch):
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,))
    scores = jax.device_put(np.eye(4, dtype="f4"), NamedSharding(mesh, P("batch")))

    def select(implementation, scores):
        return top_k_indices(scores, jnp.full(len(scores), 4), 1, implementation=implementation)

    kernel = functools.partial(select, "interpret")
    with pytest.raises(
        ValueError, match=r"would gather .*\['batch'\]; call it inside jax.shard_map"
    ):
        kernel(scores)
    mapped = jax.shard_map(
        kernel, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"), check_vma=False
    )
    assert mapped(scores).ravel().tolist() == [0, 1, 2, 3]
    monkeypatch.setattr("jaxspec.dispatch.default_implementation", lambda: "triton")
    with pytest.warns(RuntimeWarning, match="using XLA.*would gather"):
        assert select(None, scores).ravel().tolist() == [0, 1, 2, 3]


def test_meshes_that_do_not_fit_are_named():
    target = models.load(FIXTURES / "qwen2")
    with pytest.raises(ValueError, match="4 devices cannot share the model's num_kv_heads, 2"):
        models.shard(target, jax.make_mesh((4,), ("model",)))
    with pytest.raises(ValueError, match='mesh must be a Mesh with axes "batch", "model" or both'):
        generate(KEY, target, None, [1], mesh=jax.make_mesh((4,), ("x",)))
