import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import models
from jaxspec.models.checkpoints.checkpoint import Checkpoint
from tests.checkpoints import FIXTURES, copy_of, edit_json, edit_tensors, ill_typed


def assert_same_logits(folder, name, tolerance=2e-5, **options):
    recorded = np.load(FIXTURES / name / "expected.npz")
    logits = jax.jit(lambda model: model(recorded["tokens"]))(models.load(folder, **options))
    np.testing.assert_allclose(logits.astype(jnp.float32), recorded["logits"], atol=tolerance)
    return logits


def test_qwen3_with_experts_equals_transformers():
    assert_same_logits(FIXTURES / "qwen3_moe", "qwen3_moe")


def test_the_older_rope_keys(tmp_path):
    scaling = json.loads((FIXTURES / "llama3/config.json").read_text())["rope_parameters"]
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    options = {"rope_parameters": None, "rope_scaling": scaling, "rope_theta": theta}
    assert_same_logits(copy_of("llama3", tmp_path / "a b", **options), "llama3")


@pytest.mark.parametrize("stored", [jnp.bfloat16, jnp.float16])
def test_narrow_types(tmp_path, stored):
    folder = copy_of("qwen2", tmp_path / "model")
    edit_tensors(folder, lambda tensors: {k: v.astype(stored) for k, v in tensors.items()})
    assert assert_same_logits(folder, "qwen2", 0.25, dtype=stored).dtype == stored
    default = jnp.float32 if jax.default_backend() == "cpu" else stored
    assert models.load(folder).norm.scale.dtype == default


def test_a_folder_of_symbolic_links_as_in_the_hubs_cache(tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    for path in (FIXTURES / "llama3").iterdir():
        (folder / path.name).symlink_to(path)
    (tmp_path / "link").symlink_to(folder)
    assert_same_logits(tmp_path / "link", "llama3")


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v4"])
def test_the_implementation_chooses_the_kernels(name):
    def has_kernels(implementation):
        model = models.load(FIXTURES / name, implementation=implementation)
        return "pallas_call" in str(jax.make_jaxpr(lambda model: model([1, 2, 3]))(model))

    assert (has_kernels("interpret"), has_kernels("xla")) == (True, False)
    with pytest.raises(ValueError, match=r"implementation must be one of .*; got 'cuda'"):
        models.load(FIXTURES / name, implementation="cuda")


def test_a_stored_head_is_used_although_the_config_ties_it(tmp_path):
    assert_same_logits(copy_of("qwen2", tmp_path / "model", tie_word_embeddings=True), "qwen2")


def test_stop_tokens_come_from_the_generation_config_first(tmp_path):
    folder = copy_of("qwen2", tmp_path / "model", eos_token_id=9)
    assert models.load_config(folder).stop_tokens == (2, 5)
    edit_json(folder / "generation_config.json", eos_token_id=None)
    assert models.load_config(folder).stop_tokens == (9,)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "ForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config=.*awq"),
        ({"attention_chunk_size": 8}, "attention_chunk_size=8"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config="),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config="),
        ({"logit_scale": 0.5}, "logit_scale=0.5"),
        ({"head_dim": 7}, "head_dim must be even"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 0.7}}, "mscale=0.7"),
        ({"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ({"hidden_size": None}, "config.json lacks 'hidden_size'"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"num_hidden_layers": 1}, "tensor model.layers.1.* has no place"),
        ({"num_hidden_layers": 3}, "layer_types must cover all 3 layers"),
        ({"num_hidden_layers": 3, "layer_types": None}, "lacks tensor layers.2"),
        ({"intermediate_size": 32}, r"down_proj.weight must have shape \(16, 32\); got \(16, 24\)"),
    ],
)
def test_what_is_unsupported_or_inconsistent_is_named(tmp_path, config, message):
    with pytest.raises(models.CheckpointError, match=message):
        models.load(copy_of("qwen2", tmp_path / "model", **config))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"topk_method": "greedy"}, "topk_method='greedy'"),
        ({"n_group": 2}, "n_group=2"),
        ({"compress_rate_csa": 8}, "compress_rate_csa=8"),
        ({"index_topk_freq": 4}, "index_topk_freq=4"),
        ({"is_causal": False}, "is_causal=False"),
        ({"quantization_config": {"expert_dtype": "int4"}}, "expert_dtype must be one of"),
        ({"quantization_config": {"weight_block_size": [128]}}, "weight_block_size must have two"),
        ({"mlp_layer_types": ["dense", "moe", "moe"]}, "mlp_layer_types .*dense"),
        ({"mlp_layer_types": ["moe"]}, "mlp_layer_types must cover all 3 layers"),
        ({"layer_types": None, "compress_ratios": [0, 4, 8]}, "compress_ratios must be"),
        ({"partial_rotary_factor": 0.25}, "main RoPE's partial_rotary_factor=0.5"),
        ({"rope_parameters": {"main": {}}}, "lacks 'compress'"),
    ],
)
def test_deepseek_v4_options_that_change_the_result_are_refused(tmp_path, config, message):
    with pytest.raises(models.CheckpointError, match=message):
        models.load_config(copy_of("deepseek_v4", tmp_path / "model", **config))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ({"rope_interleave": False}, "rope_interleave=False"),
        ({"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ({"num_experts": 4}, "num_experts=4"),
        ({"n_group": 5}, "n_group must divide the 12 experts"),
        ({"num_experts_per_tok": 7}, "num_experts_per_tok must be at most 6"),
        ({"index_topk_pattern": "SF"}, "the first layer an indexer"),
        ({"index_topk_pattern": "FX"}, "index_topk_pattern must be a string of"),
        ({"index_topk_pattern": "F"}, "index_topk_pattern must cover all 2 layers"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types must be"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1}}, "equal values of mscale"),
    ],
)
def test_deepseek_v32_options_that_change_the_result_are_refused(tmp_path, config, message):
    with pytest.raises(models.CheckpointError, match=message):
        models.load_config(copy_of("deepseek_v32", tmp_path / "model", **config))


@pytest.mark.parametrize(
    "config",
    [
        {"output_gate_type": "sigmoid"},
        {"linear_allow_neg_eigval": True},
        {"layer_scale": True},
        {"qkv_bias": True},
    ],
)
def test_qwen35_options_that_only_vllm_reads_are_refused(tmp_path, config):
    harmless = dict.fromkeys(config, False) | {"output_gate_type": "swish"}
    folder = copy_of("qwen3_5", tmp_path / "model", **harmless)
    assert models.load_config(folder) == models.load_config(FIXTURES / "qwen3_5")
    edit_json(folder / "config.json", **config)
    with pytest.raises(models.CheckpointError, match=next(iter(config))):
        models.load_config(folder)


def test_deepseek_v4_ropes_fall_back_on_the_top_level_theta(tmp_path):
    config = {"rope_parameters": {"main": {}, "compress": {"rope_theta": 9}}, "rope_theta": 7}
    loaded = models.load_config(copy_of("deepseek_v4", tmp_path / "model", **config))
    assert (loaded.window_rope.rope_theta, loaded.compressed_rope.rope_theta) == (7, 9)


def test_a_llamas_window_is_refused_unless_it_covers_every_position(tmp_path):
    assert (
        models.load_config(copy_of("llama2", tmp_path / "a", sliding_window=128)).max_length == 128
    )
    with pytest.raises(models.CheckpointError, match="sliding_window=127"):
        models.load_config(copy_of("llama2", tmp_path / "b", sliding_window=127))


@pytest.mark.parametrize("name", ["qwen3_sliding", "smollm3"])
def test_layers_have_transformers_defaults_where_the_config_lists_none(tmp_path, name):
    folder = copy_of(name, tmp_path / "model", layer_types=None, no_rope_layers=None)
    assert models.load_config(folder) == models.load_config(FIXTURES / name)


@pytest.mark.parametrize(
    "name",
    ["llama3", "smollm3", "qwen3_yarn", "qwen3_moe", "deepseek_v32", "glm_moe_dsa", "deepseek_v4"],
)
def test_every_ill_typed_value_is_named(name):
    checkpoint = Checkpoint(FIXTURES / name)
    checkpoint.config, checkpoint.generation_config = models.load_config(checkpoint).to_json(), {}
    for key, config in ill_typed(checkpoint.config):
        checkpoint.config = config
        with pytest.raises(models.CheckpointError, match=key):
            models.load_config(checkpoint)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v4"])
def test_null_is_refused_for_a_number_and_stands_for_an_absent_section(name):
    checkpoint = Checkpoint(FIXTURES / name)
    config, expected = checkpoint.config, models.load_config(checkpoint)
    for key in "hidden_size", "num_hidden_layers", "max_position_embeddings", "rms_norm_eps":
        checkpoint.config = config | {key: None}
        with pytest.raises(models.CheckpointError, match=f"{key} must be .*; got null"):
            models.load_config(checkpoint)
    checkpoint.config = config | {"rope_scaling": None, "quantization_config": None}
    assert models.load_config(checkpoint) == expected


def test_a_config_that_is_no_object_is_named(tmp_path):
    (tmp_path / "config.json").write_text("[]")
    with pytest.raises(models.CheckpointError, match=r"config\.json must hold a JSON object"):
        models.load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model-00002-of-00003.safetensors"])
def test_a_truncated_or_missing_file_is_named(tmp_path, name):
    path = copy_of("llama3", tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(models.CheckpointError, match=f"{name} is (not valid JSON|truncated)"):
        models.load(path.parent)
    path.unlink()
    with pytest.raises(models.CheckpointError, match=f"has no {name}"):
        models.load(path.parent)


def test_unsupported_types_are_named(tmp_path):
    folder = copy_of("qwen2", tmp_path / "model")
    with pytest.raises(ValueError, match=r"dtype must be one of .*; got 'int8'"):
        models.load(folder, dtype="int8")
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": np.zeros((48, 16), np.int8)})
    with pytest.raises(
        models.CheckpointError, match=r"lm_head\.weight has the unsupported type int8"
    ):
        models.load(folder)
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": np.zeros((48, 16), "i4")})
    with pytest.raises(models.CheckpointError, match="has the unsupported type int32"):
        models.load(folder)
