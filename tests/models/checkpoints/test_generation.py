import dataclasses
import hashlib

import pytest

from jaxspec import Sampling, models
from tests.checkpoints import add_tokenizer, copy_of, edit_json

# Of each fixture's config, as format version 1 of training checkpoints digests it.
DIGESTS = {
    "llama2": "95ca009fa7376e05",
    "qwen3_5": "07b6c729ad3795d8",
    "deepseek_v32": "293a151da8821011",
    "deepseek_v4": "479ae1ccea3def77",
}


def config_with(folder, name="llama2", **generation):
    edit_json(copy_of(name, folder) / "generation_config.json", **generation)
    return models.load_config(folder)


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, None),
        ({"do_sample": True}, Sampling()),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, Sampling(0.6, 20)),
        ({"top_p": 0.95, "top_k": -1, "min_p": 0.1}, Sampling(1.0, 0, 0.95, 0.1)),
        ({"do_sample": False, "temperature": 1.0, "top_k": 50}, Sampling(0.0)),
    ],
)
def test_sampling_is_what_the_generation_config_asks_for(tmp_path, generation, expected):
    assert config_with(tmp_path / "model", **generation).sampling == expected


@pytest.mark.parametrize(
    "generation", [{"temperature": "0.6"}, {"top_p": 95}, {"top_k": 0.5}, {"do_sample": "no"}]
)
def test_a_bad_sampling_value_is_named_with_its_file(tmp_path, generation):
    message = f"in generation_config.json, .*{next(iter(generation))} must be"
    with pytest.raises(models.CheckpointError, match=message):
        config_with(tmp_path / "model", **generation)


@pytest.mark.parametrize(
    ("settings", "older", "expected"),
    [
        ({"eos_token": "<s>"}, {}, (2, 5, 0)),  # its id is in tokenizer.json alone
        ({"eos_token": {"content": "<s>"}}, {}, (2, 5, 0)),
        ({"eos_token": "a"}, {"eos_token": {"content": "<s>"}}, (2, 5, 0)),
        ({"eos_token": "E", "added_tokens_decoder": {"9": {"content": "E"}}}, {}, (2, 5, 9)),
        ({"eos_token": "E", "added_tokens_decoder": {"5": {"content": "E"}}}, {}, (2, 5)),
        ({"eos_token": "E", "added_tokens_decoder": {"48": {"content": "E"}}}, {}, (2, 5)),
        ({}, {}, (2, 5)),
    ],
)
def test_the_tokenizers_end_token_stops_a_text_too(tmp_path, settings, older, expected):
    folder = add_tokenizer(copy_of("llama2", tmp_path / "model"), **settings)
    edit_json(folder / "special_tokens_map.json", **older)
    assert models.load_config(folder).stop_tokens == expected


@pytest.mark.parametrize("name", DIGESTS)
def test_a_config_prints_as_older_training_checkpoints_recorded_it(tmp_path, name):
    plain = config_with(folder := tmp_path / "model", name)
    edit_json(add_tokenizer(folder, eos_token="<s>") / "generation_config.json", temperature=0.6)
    config = models.load_config(folder)
    assert (config.sampling, config.stop_tokens[-1]) == (Sampling(0.6), 0)
    assert len({config, dataclasses.replace(config), plain}) == 2
    assert hashlib.sha256(repr(config).encode()).hexdigest()[:16] == DIGESTS[name]
    if isinstance(config, models.LlamaConfig):
        assert len({repr(x.for_head(num_layers=1, qk_norm=False)) for x in (config, plain)}) == 1
