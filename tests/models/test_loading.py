import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import models
from tests.checkpoints import FIXTURES, copy_of, edit_json, edit_tensors


def assert_same_logits(folder, name, tolerance=2e-5, **options):
    recorded = np.load(FIXTURES / name / "expected.npz")
    logits = jax.jit(lambda model: model(recorded["tokens"]))(models.load(folder, **options))
    np.testing.assert_allclose(logits.astype(jnp.float32), recorded["logits"], atol=tolerance)
    return logits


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
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config=.*awq"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 0.7}}, "mscale=0.7"),
        ({"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ({"hidden_size": None}, "config.json lacks 'hidden_size'"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"num_hidden_layers": 1}, "tensor model.layers.1.* has no place"),
        ({"num_hidden_layers": 3}, "lacks tensor layers.2"),
        ({"intermediate_size": 32}, r"down_proj.weight must have shape \(16, 32\); got \(16, 24\)"),
    ],
)
def test_what_is_unsupported_or_inconsistent_is_named(tmp_path, config, message):
    with pytest.raises(models.CheckpointError, match=message):
        models.load(copy_of("qwen2", tmp_path / "model", **config))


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
        models.CheckpointError, match=r"lm_head\.weight has the unsupported type I8"
    ):
        models.load(folder)
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": np.zeros((48, 16), "i4")})
    with pytest.raises(models.CheckpointError, match="has the unsupported type int32"):
        models.load(folder)
