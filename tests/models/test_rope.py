import jax
import numpy as np
import pytest

from jaxspec.models import CheckpointError, Rope


def test_rotation_needs_no_rank_promotion():
    x, positions = np.ones((3, 2, 2), np.float32), np.arange(3)
    with jax.numpy_rank_promotion("raise"):
        rotated = Rope().rotate(x, positions), Rope().rotate_last_pairs(x, positions, 2)
    cos, sin = np.cos(positions), np.sin(positions)
    for each in rotated:
        np.testing.assert_allclose(each[:, 1], np.c_[cos - sin, sin + cos], atol=1e-6)


def test_an_original_length_at_the_top_level_wins_as_in_transformers():
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    config = {"rope_parameters": yarn, "original_max_position_embeddings": 32}
    assert Rope.from_config(config, 128).original_max_position_embeddings == 32


def test_scaling_added_beside_the_parameters_cannot_drop_their_theta():
    scaling = {"rope_type": "linear", "factor": 2}
    config = {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": scaling}
    with pytest.raises(CheckpointError, match="lose its rope_theta"):
        Rope.from_config(config, 128)
    assert Rope.from_config(config | {"rope_theta": 1e6}, 128) == Rope(1e6, "linear", 2, 128)


def test_attn_factor_multiplies_yarns_gain():
    def rope(**options):
        return Rope.from_config({"rope_scaling": {"type": "yarn", "factor": 4} | options}, 128)

    undoing = 0.8782488562869419  # DeepSeek-R1-0528-Qwen3-8B's, which is 1 / (1 + 0.1 ln 4)
    assert rope(attn_factor=undoing).gain == pytest.approx(1)
    assert rope(attn_factor=undoing, attention_factor=1).gain == 1
    assert rope(attn_factor=1, attention_factor=3).gain == 3
    doubled = rope(attn_factor=2)
    assert doubled.gain == pytest.approx(2 / undoing)
    assert Rope.from_config({"rope_parameters": doubled.to_json()}, 128) == doubled
    with pytest.raises(CheckpointError, match=r"attn_factor=2 .* attention_factor is 1"):
        rope(attn_factor=2, attention_factor=1)
