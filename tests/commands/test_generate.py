import json
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import Sampling
from jaxspec.__main__ import main
from jaxspec.protocols import Context
from tests.checkpoints import LETTERS, add_tokenizer, copy_of, edit_json, edit_tensors


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, family, letters in (
        ("target", "llama2", LETTERS),
        ("small", "qwen3", LETTERS),
        ("foreign", "qwen3", LETTERS[::-1]),
    ):
        folder = add_tokenizer(copy_of(family, tmp_path / name), letters)
        edit_json(folder / "generation_config.json", eos_token_id=[])

    def run(*arguments):
        code = main(["generate", "--target", "target", "--max-new-tokens", "12", *arguments])
        return code, *capsys.readouterr()

    return run


@pytest.mark.slow
def test_every_drafter_gives_the_same_greedy_text(command):
    reports = [json.loads(command("abc", "--draft", d, "--json")[1]) for d in ("none", "small")]
    assert reports[0]["tokens"] == reports[1]["tokens"]
    assert (len(reports[0]["tokens"]), reports[0]["mean_accepted_length"]) == (12, 1)
    assert reports[0]["tokens_per_second"] > 0
    code, text, summary = command("abc", "--devices", "1")
    assert (code, text) == (0, reports[0]["text"] + "\n")
    assert "12 tokens, accepted length" in summary
    assert "times plain decoding" in summary


@pytest.mark.slow
def test_a_trained_head_is_recognised_and_never_overwritten(command, capsys, tmp_path):
    (tmp_path / "prompts").write_text("abc\n\ncafé\n", "utf-8")
    train = (
        "train eagle3 --target target --out heads --prompts prompts --texts 3 --length 12 --steps 2"
    )
    assert main(train.split()) == 0
    assert "use --draft heads/eagle3" in capsys.readouterr().out
    drafted = command("abc", "--draft", "heads/eagle3", "--tree", "2", "2", "4", "--json")
    assert json.loads(drafted[1])["num_drafted"] > 0
    assert json.loads(drafted[1])["text"] + "\n" == command("abc")[1]
    assert main(train.split()) == 1
    assert "config.json exists; choose another folder" in capsys.readouterr().err


def test_raw_text_is_announced_unless_asked_for(command, tmp_path):
    def errors(*arguments):
        return command("abc", "--max-new-tokens", "0", *arguments)[2]

    assert "target has no chat template, so it gets raw text" in errors()
    assert "template" not in errors("--raw")
    (tmp_path / "target/chat_template.jinja").write_text("{{ messages[0].content }}:")
    assert "template" not in errors()


@pytest.mark.slow
def test_text_that_streaming_holds_back_is_printed_at_the_end(command, tmp_path):
    add_tokenizer(tmp_path / "target", ["a", *(f"<0x{byte:02X}>" for byte in range(65, 111))])
    text = json.loads(command("a", "--json")[1])["text"]
    assert text.endswith(">")
    assert command("a")[1] == text + "\n"


@pytest.mark.parametrize("prompt", ["", "café"])
def test_empty_and_accented_prompts(command, prompt):
    code, report, _ = command(prompt, "--json")
    assert (code, len(json.loads(report)["tokens"])) == (0, 12)


def test_the_seed_decides_the_sample(command):
    texts = [command("abc", "--temperature", "2", "--seed", seed)[1] for seed in "112"]
    assert texts[0] == texts[1] != texts[2]


def test_the_checkpoints_sampling_is_followed_and_announced(command, tmp_path, monkeypatch):
    def chosen(*arguments):
        spy = mock.Mock(side_effect=KeyboardInterrupt)
        monkeypatch.setattr("jaxspec.commands.generate.generate", spy)
        notes = command("abc", "--raw", *arguments)[2]
        return spy.call_args.kwargs["sampling"], spy.call_args.kwargs["processor"], notes

    assert chosen() == (Sampling(0.0), None, "")
    path, following = tmp_path / "target/generation_config.json", "following generation_config.json"
    edit_json(path, do_sample=True, temperature=0.6, top_k=20, top_p=0.95)
    note = f"jaxspec: {following}: --temperature 0.6 --top-k 20 --top-p 0.95\n"
    assert chosen() == (Sampling(0.6, 20, 0.95), None, note)
    note = f"jaxspec: {following}: --top-p 0.95\n"
    assert chosen("--temperature", "1", "--top-k", "0") == (Sampling(1, 0, 0.95), None, note)
    assert chosen("--temperature", "0") == (Sampling(0, 20, 0.95), None, "")

    edit_json(path, repetition_penalty=2.0, typical_p=0.5, num_beams=1)
    _, processor, notes = chosen()
    prompt_alone = Context(jnp.array([1, -1]), 1, prompt_length=1)
    assert processor(jnp.ones(3), prompt_alone).tolist() == [1, 0.5, 1]
    assert "--repetition-penalty 2.0\njaxspec: not applied" in notes
    assert notes.endswith("generation_config.json: typical_p\n")
    assert chosen("--repetition-penalty", "1")[1] is None


def test_logits_that_are_not_finite_fail_the_command(command, tmp_path):
    spoilt = {"model.norm.weight": np.full(16, np.nan, np.float32)}
    edit_tensors(tmp_path / "target", lambda tensors: tensors | spoilt)
    with pytest.warns(RuntimeWarning, match="ended early"):
        code, report, _ = command("abc", "--json")
    assert (code, json.loads(report)["finish"]) == (1, "bad_target_row")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["abc", "--target", "./nowhere"], "'./nowhere' is neither a folder nor a model"),
        (["abc", "--draft", "./nowhere"], "'./nowhere' is neither a folder nor a model"),
        (["abc", "--draft", "foreign"], "the tokenizers differ"),
        (["a" * 200], "the prompt is too long: it has 201 tokens, and the target holds 128"),
        (["abc", "--temperature", "-1"], "temperature must be"),
        (["abc", "--max-new-tokens", "-1"], "--max-new-tokens must be"),
        (["abc", "--tree", "2", "2", "4"], "--tree needs a model or a head"),
        (["abc", "--devices", "99"], "--devices must be at most the"),
        (["abc", "--output", "out"], "--output needs --input"),
        (["abc", "--seed", "-1"], "--seed must be"),
        (["caf\udce9"], "is not valid Unicode"),
    ],
)
def test_a_mistake_gives_one_line(command, arguments, message):
    code, output, errors = command(*arguments)
    assert (code, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


class TestInput:
    @pytest.fixture(autouse=True)
    def prompts(self, tmp_path):
        (tmp_path / "in.txt").write_text("abc\nbca\n\nabc\n")

    def answer(self, command, *arguments):
        return command("--input", "in.txt", "--draft", "none", "--temperature", "2", *arguments)

    def test_a_run_goes_on_where_it_stopped_and_gives_the_same_texts(self, command, tmp_path):
        def texts(lines):
            return sorted((each["index"], each["text"]) for each in map(json.loads, lines))

        code, printed, progress = self.answer(command)
        expected = texts(lines := printed.splitlines(keepends=True))
        assert (code, [index for index, _ in expected], "3/3" in progress) == (0, [0, 1, 2], True)
        assert expected[0][1] != expected[2][1]
        (path := tmp_path / "out.jsonl").write_text(lines[1] + lines[0][:30])
        assert self.answer(command, "--output", "out.jsonl")[:2] == (0, "")
        assert texts(resumed := path.read_text().splitlines()) == expected
        assert resumed[0] == lines[1].strip()
        assert "has every answer" in self.answer(command, "--output", "out.jsonl")[2]
        code, _, errors = self.answer(command, "--output", "out.jsonl", "--seed", "1")
        assert (code, "line 1: this is no answer" in errors) == (1, True)
        assert path.read_text().splitlines() == resumed

    @pytest.mark.parametrize("contents", ["notes", "notes\n", "[1]\n", '{"index": 7}\n'])
    def test_another_file_is_left_alone(self, command, tmp_path, contents):
        (path := tmp_path / "out").write_text(contents)
        code, _, errors = self.answer(command, "--output", "out")
        assert (code, "choose another --output" in errors, path.read_text()) == (1, True, contents)

    def test_a_long_prompt_is_named_by_its_line(self, command, tmp_path):
        (tmp_path / "in.txt").write_text("abc\n" + "a" * 200)
        assert "the prompt on line 2 is too long" in self.answer(command)[2]
