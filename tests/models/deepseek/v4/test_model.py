import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jaxspec import (
    ModelDrafter,
    NGramDrafter,
    Sampling,
    TopKTree,
    decode_step,
    generate,
    init,
    models,
)
from jaxspec.testing import assert_obeys_protocol
from tests import checkpoints
from tests.checkpoints import FIXTURES, copy_of, edit_tensors

KEY, GREEDY, FOLDER = jax.random.key(0), Sampling(0.0), FIXTURES / "deepseek_v4"
RECORDED = np.load(FOLDER / "expected.npz")
TOKENS = RECORDED["tokens"]
each_format = pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e4m3fnuz])

forward = jax.jit(lambda model: model(TOKENS))


@pytest.fixture(scope="module")
def model():
    return models.load(FOLDER, fp8=False)


@pytest.fixture
def with_mtp(tmp_path):
    return checkpoints.with_mtp("deepseek_v4", tmp_path / "model")


def test_logits_equal_transformers_in_one_pass(model):
    np.testing.assert_allclose(forward(model), RECORDED["logits"], atol=2e-3)


def test_sequences_under_vmap_keep_their_own_keys(model):
    layer, x = model.layers[1].self_attn, jax.random.normal(KEY, (2, 60, 16))
    together, apart = jax.jit(lambda: (jax.vmap(layer)(x), jax.lax.map(layer, x)))()
    np.testing.assert_allclose(together, apart, atol=1e-4)


def test_logits_equal_transformers_token_by_token(model):
    def step(cache, start):
        return model.extend(cache, jnp.asarray(TOKENS)[start, None], start)[::-1]

    _, logits = jax.jit(lambda: jax.lax.scan(step, model.init_cache(300), jnp.arange(300)))()
    np.testing.assert_allclose(logits[:, 0], RECORDED["logits"], atol=2e-3)


@each_format
@pytest.mark.parametrize("ratio", [4, 128])
@pytest.mark.slow_repeats
def test_every_rollback_leaves_the_cache_of_plain_decoding(model, dtype, ratio):
    config = dataclasses.replace(model.config, fp8=dtype, max_rollback=8)
    layer = jax.jit(lambda: models.DeepseekAttention(config, ratio, rngs=nnx.Rngs(0)))()
    x = np.random.default_rng(0).normal(size=(330, 16)).astype("f4")
    # Each draft length with each accepted count, from every side of a page's and a run's end.
    rounds = np.array([(drafts, kept) for drafts in range(1, 9) for kept in range(drafts + 1)])
    plans = np.stack([np.r_[[(8, 8)] * 12, np.roll(rounds, shift, 0)] for shift in range(44)])

    def run(plan):
        def step(carry, counts):
            (cache, start), rows = carry, jnp.arange(9)
            tokens = jnp.where((rows <= counts[1])[:, None], jnp.asarray(x)[start + rows], 7)
            out, cache = layer.extend(cache, tokens, start, num_valid=counts[0] + 1)
            return (cache, start + counts[1] + 1), out[0]

        (cache, _), outputs = jax.lax.scan(step, (layer.init_cache(330), 0), plan)
        return cache, outputs

    end = int(np.sum(plans[0, :, 1] + 1))
    cache, outputs = jax.device_get(jax.jit(jax.vmap(run))(plans))
    plain, expected = jax.device_get(jax.jit(run)(np.zeros((end, 2), int)))
    starts = np.cumsum(plans[..., 1] + 1, axis=1) - plans[..., 1] - 1
    assert np.mean(np.abs(outputs - expected[starts]).max(axis=-1) < 1e-4) > 0.98

    def assert_same(codes, plain_codes):
        steps = np.abs(codes.view("u1").astype(int) - plain_codes.view("u1"))
        assert (codes.dtype, steps.max() <= 1, steps.mean() < 1e-3) == (dtype, True, True)

    def visible(cache):
        """Of each array, the window's rows and then the whole entries."""
        slots = np.arange(end // 4) if ratio == 4 else 1 + 2 * np.arange(end // 128)
        window = [x[..., np.arange(end - 16, end) % 24, :] for x in cache.window[:3]]
        rows = [x.reshape(*x.shape[:-3], -1, x.shape[-1]) for x in cache.entries.rows[:3]]
        return [
            np.concatenate([a, b[..., slots, :]], -2) for a, b in zip(window, rows, strict=True)
        ]

    (codes, scales, rotary), expected = visible(cache), visible(plain)
    assert_same(codes, expected[0])
    assert (scales == expected[1]).all()
    assert (np.frexp(scales)[0] == 0.5).all()  # powers of two
    assert (rotary.dtype, rotary.shape[-1], codes.shape[-1]) == (jnp.bfloat16, 8, 8)
    assert np.allclose(rotary.astype("f4"), expected[2].astype("f4"), rtol=2**-7, atol=1e-6)
    if ratio == 4:
        keys = [each.entries.index_keys.codes.reshape(-1, 96, 16) for each in (cache, plain)]
        assert_same(*(each[:, : end // 4] for each in keys))


@pytest.mark.parametrize("ratio", [0, 4, 128])
@pytest.mark.slow_repeats
def test_attention_outside_its_limits_gives_nan(model, ratio):
    config = dataclasses.replace(model.config, max_rollback=4)
    layer = jax.jit(lambda: models.DeepseekAttention(config, ratio, rngs=nnx.Rngs(0)))()
    x, extend = jax.random.normal(KEY, (132, 16)), jax.jit(models.DeepseekAttention.extend)
    expected, _ = extend(layer, layer.init_cache(132), x, 0)

    def step(cache, start):
        return extend(layer, cache, x[np.arange(start, start + 6)], start)

    cache = layer.init_cache(123)
    for start in range(0, 120, 6):
        _, cache = step(cache, start)
    for start in -1, 115, 121:
        assert np.isnan(step(cache, start)[0]).all()
    for start in 0, 116, 120:
        np.testing.assert_allclose(step(cache, start)[0], expected[start : start + 6], atol=1e-4)
    # With 4 more for drafts, position 127 is the first without room. A window alone needs none.
    over_the_end = expected[124:130].at[3:].add(jnp.nan if ratio else 0)
    np.testing.assert_allclose(step(step(cache, 120)[1], 124)[0], over_the_end, atol=1e-4)
    with pytest.raises(ValueError, match=r"at least 116, .* max_rollback=4; got 115"):
        layer.extend(cache, x[:1], 115)


@pytest.mark.slow
def test_the_model_obeys_the_protocol(model):
    assert_obeys_protocol(model)


@pytest.mark.slow
def test_drafts_past_a_full_cache_are_no_fault(model):
    @jax.jit
    def last_step(model):
        drafter = ModelDrafter(model, 8)
        state = init(KEY, model, drafter, TOKENS[:14], max_new_tokens=1)
        return decode_step(model, drafter, state)[1]

    info = last_step(model)
    assert (info.num_emitted, info.num_drafted, info.status) == (1, 8, 0)


@pytest.mark.parametrize("fp8", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.slow_repeats
def test_a_rejected_token_that_overflows_changes_nothing(with_mtp, fp8):
    model = models.load(with_mtp, fp8=fp8)
    head, odd, usual = models.load_head(with_mtp, model), np.array([1, 2]), 3
    table = model.embed_tokens.embedding
    table[...] = table[...].at[odd].set(jnp.array([[jnp.nan], [jnp.inf]]))
    text = jnp.maximum(TOKENS, usual)
    counts = np.resize([1, 2, 3, 1, 4], 70)  # past the end of a run of 128

    @jax.jit
    def run(model, head, rejected):
        def step(carry, count):
            (cache, head_cache, start), kept = carry, jnp.arange(5) < count
            tokens = jnp.where(kept, text[start + jnp.arange(5)], rejected)
            logits, (streams,), cache = model.extend_tapped(cache, tokens, start, taps=head.taps)
            embedded = model.embeddings.embed(tokens)
            states, head_cache = head.advance(head_cache, embedded, streams, start)
            return (cache, head_cache, start + count), jnp.hstack([logits, head.read_out(states)])

        return jax.lax.scan(step, (model.init_cache(160), head.init_cache(160)[0], 0), counts)[1]

    kept, expected = np.arange(5) < counts[:, None], run(model, head, np.int32(usual))
    chex.assert_tree_all_finite(expected)
    for token in np.int32(odd):
        rows = run(model, head, token)
        assert np.isnan(rows[~kept]).all()
        np.testing.assert_array_equal(rows[kept], expected[kept])


def test_no_rank_is_promoted(with_mtp):
    model = models.load(with_mtp)
    head = models.load_head(with_mtp, model)

    def run(model, head):
        state = init(KEY, model, head.drafter(model), TOKENS[:40], max_new_tokens=4)
        indexer, x = model.layers[1].self_attn.indexer, jnp.ones((8, 16))
        return state.tokens, indexer.scores(x, jnp.ones((8, model.config.latent_size)))

    with jax.numpy_rank_promotion("raise"):
        tokens, scores = jax.eval_shape(run, model, head)
    assert (tokens.shape, scores.shape) == ((44,), (8, 2))


@each_format
@pytest.mark.slow
def test_greedy_text_in_fp8_is_that_of_plain_decoding(with_mtp, dtype):
    model = models.load(with_mtp, fp8=dtype)
    drafter = (
        models.load_drafter(with_mtp, model) if dtype == jnp.float8_e4m3fn else NGramDrafter(8)
    )
    options = {"sampling": GREEDY, "stop_tokens": [], "max_new_tokens": 40, "capacity": 300}
    results = generate(KEY, model, drafter, [TOKENS[:110], TOKENS[:260]], **options)
    logits = jax.jit(lambda model, text: model(text))
    for result, length in zip(results, (110, 260), strict=True):
        text = np.r_[TOKENS[:length], result.tokens, TOKENS[length + 40 :]]
        rows = np.asarray(logits(model, text))[length - 1 : length + 39]
        assert rows.argmax(axis=1).tolist() == result.tokens
    assert 0 < sum(r.num_accepted for r in results) < sum(r.num_drafted for r in results)


@pytest.mark.parametrize("implementation", ["interpret", "triton"], indirect=True)
@pytest.mark.slow
def test_the_attention_block_on_the_kernels(model, implementation):
    def run(implementation):
        config, x = dataclasses.replace(model.config, fp8=True), jax.random.normal(KEY, (44, 16))
        layer = models.DeepseekAttention(config, 4, implementation=implementation, rngs=nnx.Rngs(0))
        cache = layer.init_cache(44)
        return layer.extend(cache, x, 0)[0]

    chex.assert_trees_all_close(
        *(jax.jit(run, static_argnums=0)(name) for name in (implementation, "xla")), atol=1e-4
    )


@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
@pytest.mark.slow
def test_bfloat16_layers_of_one_ratio_roll_back_on_the_fused_kernels(model, implementation):
    # Hashed experts, and every entry selected, so that rounding changes no choice.
    changes = {"ratios": (4, 4), "hash_layers": (0, 1), "index_top_k": 4, "max_rollback": 3}
    config = dataclasses.replace(model.config, **changes)

    def built(implementation):
        options = {"dtype": jnp.bfloat16, "implementation": implementation, "rngs": nnx.Rngs(0)}
        return models.DeepseekV4(config, **options)

    @jax.jit
    def run(fused):
        def step(cache, call):
            return fused.extend(cache, *call)[::-1]

        tokens = jnp.array([TOKENS[:4], [TOKENS[4], 1, 2, 3], TOKENS[5:9], TOKENS[5:9]])
        return jax.lax.scan(step, fused.init_cache(9), (tokens, jnp.array([0, 4, 5, 5])))[1]

    logits, expected = run(built(implementation)), jax.jit(lambda x: x(TOKENS[:9]))(built("xla"))
    np.testing.assert_allclose(logits[2].astype("f4"), expected[5:].astype("f4"), atol=0.1)
    assert np.isnan(logits[3]).all()  # one token too deep


@pytest.mark.slow
def test_the_indexers_target_counts_the_window_and_the_sink_in_each_heads_softmax(model):
    layer, x = nnx.clone(model.layers[1].self_attn), jax.random.normal(KEY, (50, 16))

    def by_formula(layer):
        latent, q, recent = jax.lax.stop_gradient(layer._project(x, jnp.arange(50)))
        entries = layer.extend(layer.init_cache(50), x, 0)[1].entries.pool.codes
        chosen, back = layer.indexer(x, latent), np.arange(50)[:, None] - np.arange(50)
        near = (
            jnp.exp(jnp.einsum("thd,sd->ths", q, recent) / 4) * ((back >= 0) & (back < 16))[:, None]
        )
        far = jnp.exp(jnp.einsum("thd,tkd->thk", q, entries[chosen]) / 4) * (chosen >= 0)[:, None]
        totals = near.sum(2) + far.sum(2) + jnp.exp(layer.sinks[...])
        return layer.indexer.loss(x, latent, (far / totals[..., None]).sum(1), chosen)

    ours = jax.jit(jax.value_and_grad(lambda layer: layer.indexer_loss(x)))(layer)
    chex.assert_trees_all_close(ours, jax.jit(jax.value_and_grad(by_formula))(layer), atol=1e-5)
    assert (ours[0] > 0.01, ours[1].q_b_proj.weight[...].any()) == (True, False)


def test_the_mtp_head_equals_its_pytorch_twin_and_survives_saving(model, with_mtp, tmp_path):
    head = models.load_head(with_mtp, model)

    @jax.jit
    def first_logits(model, drafter):
        state = init(KEY, model, drafter, TOKENS[:40], max_new_tokens=4)
        return drafter.propose(KEY, state.drafter, state.tokens, state.length, GREEDY)[0].logits[0]

    logits = first_logits(model, head.drafter(model, 1))
    np.testing.assert_allclose(logits, RECORDED["mtp_logits"], atol=2e-3)
    models.save_head(head, tmp_path / "head")
    saved = models.load_head(tmp_path / "head", model)
    chex.assert_trees_all_equal(jax.tree.leaves(saved), jax.tree.leaves(head))
    assert dataclasses.replace(saved.config, stop_tokens=(1,)) == head.config
    names = safetensors.numpy.load_file(tmp_path / "head/model.safetensors").keys()
    assert names > {"mtp.0.hc_head_fn", "mtp.0.ffn.experts.3.w2.weight", "mtp.0.attn.wq_a.weight"}


@pytest.mark.parametrize(
    ("model_type", "scale_type"), [("deepseek_v4", jnp.float8_e8m0fnu), ("deepseek_ref", "f4")]
)
def test_deepseeks_own_names_config_and_quantised_weights(model, tmp_path, model_type, scale_type):
    def theirs(name):
        name = name.removeprefix("model.").replace("embed_tokens", "embed")
        return name.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")

    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    config = dict.fromkeys(
        ["layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor"]
    )
    config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "qk_rope_head_dim": 8}
    config |= {"rope_scaling": yarn, "model_type": model_type, "expert_dtype": "fp4"}
    folder = checkpoints.with_wide_experts(copy_of("deepseek_v4", tmp_path / "fp8", **config))
    edit_tensors(folder, lambda own: {theirs(name): tensor for name, tensor in own.items()})
    plain = checkpoints.quantize(folder, (5, 12), "scale", scale_type)
    copy_of("deepseek_v4", tmp_path / "plain", moe_intermediate_size=32)
    edit_tensors(tmp_path / "plain", lambda _: plain)

    loaded, expected = (models.load(tmp_path / name, fp8=False) for name in ("fp8", "plain"))
    assert dataclasses.replace(loaded.config, expert_size=8) == model.config
    experts = loaded.layers[1].mlp.experts
    assert (experts.down_proj.codes.shape, experts.down_proj.codes.dtype) == ((4, 16, 4), "u4")
    widened = jax.jit(models.dequantize)(loaded)
    chex.assert_trees_all_equal(jax.tree.leaves(widened), jax.tree.leaves(expected))
    if model_type == "deepseek_v4":
        run = jax.jit(
            lambda model: model.layers[1](
                jnp.sin(jnp.arange(640.0)).reshape(20, 2, 16), model.init_cache(20)[1], None, 0, 20
            )[0]
        )
        np.testing.assert_allclose(run(loaded), run(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"expert_dtype": "nvfp4"}, 'expert_dtype must be .*; got "nvfp4"'),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method='awq'"),
        ({"scoring_func": "sigmoid"}, "scoring_func='sigmoid'"),
        ({"n_routed_experts": 5}, "must have shape"),
    ],
)
def test_what_is_unsupported_is_named(tmp_path, config, message):
    with pytest.raises(models.CheckpointError, match=message):
        models.load(copy_of("deepseek_v4", tmp_path / "model", **config))


def test_trees_and_drafts_longer_than_the_rings_are_refused(model):
    with pytest.raises(ValueError, match="a DeepseekV4, cannot read trees"):
        generate(KEY, model, ModelDrafter(model, tree=TopKTree()), [1])
    with pytest.raises(ValueError, match="must roll back 64 tokens"):
        generate(KEY, model, ModelDrafter(model, 64), [1])
