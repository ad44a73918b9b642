import json

import pytest

from jaxspec import models
from jaxspec.__main__ import main
from jaxspec.training import distillation, recording
from tests.checkpoints import add_tokenizer, copy_of
from tests.support import python


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return add_tokenizer(copy_of("llama2", tmp_path_factory.mktemp("train") / "target"))


@pytest.fixture
def train(target, tmp_path):
    def run(*options, lines=("ab", "cd", "ef"), out="heads"):
        (prompts := tmp_path / "prompts.txt").write_text("\n".join(lines), "utf-8")
        paths = "--target", target, "--prompts", prompts, "--out", tmp_path / out
        return main(["train", *map(str, (*options, *paths))])

    return run


@pytest.fixture
def recorded(target, monkeypatch):
    """The prompts that the command would have the target continue."""
    texts, tokenizer = [], models.load_tokenizer(target)

    def stop(key, target, prompts, *_, **options):
        texts[:] = [tokenizer.decode(prompt[1:]) for prompt in prompts]
        raise KeyboardInterrupt

    monkeypatch.setattr(recording, "record_in_slices", stop)
    return texts


def test_every_prompt_is_used_unless_fewer_are_asked_for(train, recorded, capsys):
    lines = ["".join("abcdefghij"[int(digit)] for digit in f"{i:03}") for i in range(500)]

    def used(*options, lines=lines):
        assert train("mtp", *options, lines=lines) == 130
        return sorted(recorded)

    assert used() == lines
    assert "500 texts from 500 of the 500 prompts" in capsys.readouterr().out
    sample = used("--texts", 50)
    assert "50 texts from 50 of the 500 prompts" in capsys.readouterr().out
    assert (len(set(sample)), sample[-1] > lines[250]) == (50, True)
    assert used("--texts", 50) == sample != used("--texts", 50, "--seed", 1)
    assert used(lines=lines[:2]) == sorted(lines[:2] * 224)


def test_prompts_are_read_from_json_and_csv(train, recorded):
    def used(lines, *options):
        assert train("mtp", "--texts", 2, *options, lines=lines) == 130
        return sorted(recorded)

    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant")]
    array = json.dumps([{"turns": ["ab", "cd"]}, {"messages": chat}], indent=1)
    assert used([array]) == ["ab", "su"]
    assert used(["id,text", "1,ab", "2,cd"], "--field", "text") == ["ab", "cd"]


def test_mistakes_are_found_before_the_long_part(train, recorded, tmp_path, capsys):
    def error(*options, **files):
        assert train(*options, **files) == 1
        return capsys.readouterr().err

    assert (
        "KIND must be one of 'eagle3', 'dflash', 'dflash2', 'dspark', 'mtp'; got 'medusa'"
        in error("medusa")
    )
    assert "--texts must be an integer, 1 or more; got 0" in error("mtp", "--texts", 0)
    too_long = f"7 tokens of the prompt 'abcdef' in {tmp_path / 'prompts.txt'}, line 2"
    assert too_long in error("mtp", "--length", 6, lines=["a", "abcdef"])
    assert "prompts.txt" in error("mtp", out="prompts.txt/heads")
    (tmp_path / "heads/mtp").mkdir(parents=True)
    (tmp_path / "heads/mtp/config.json").touch()
    assert "choose another folder" in error("mtp")
    assert recorded == []


@pytest.mark.slow
def test_the_same_command_resumes_after_ctrl_c(train, tmp_path, monkeypatch, capsys):
    def interrupt(module, name, at):
        function, calls = getattr(module, name), []

        def interrupted(*arguments, **options):
            calls.append(None)
            if len(calls) in at:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        monkeypatch.setattr(module, name, interrupted)
        return calls

    def files(out):
        paths = [path for path in (tmp_path / out).rglob("*") if path.is_file()]
        return {path.relative_to(tmp_path / out): path.read_bytes() for path in paths}

    monkeypatch.setattr(recording, "SLICE_SIZE", 2)
    command = "eagle3", "mtp", "--texts", 6, "--length", 8, "--steps", 4
    assert train(*command, out="whole") == 0
    # In the corpus, in the first head, and in the second.
    slices, updates = (
        interrupt(recording, "record", [2]),
        interrupt(distillation, "_update", [3, 8]),
    )
    assert [train(*command) for _ in range(3)] == [130] * 3
    assert "the same command resumes" in capsys.readouterr().err
    for option, name in ("--seed", "seed"), ("--length", "length"), ("--steps", "steps"):
        assert train(*command, option, 9) == 1
        assert f"other settings ({name}" in capsys.readouterr().err
    assert train(*command, lines=["ab", "cd", "eg"]) == 1
    assert "other settings (prompts)" in capsys.readouterr().err

    assert train(*command) == 0
    assert (len(slices), len(updates)) == (3 + 1, 2 * 4 + 2)
    assert files("heads") == files("whole")
    assert len(files("heads")) == 4


def test_the_command_line_is_built_without_flax():
    script = "import sys; sys.modules['flax'] = None; from jaxspec.__main__ import main; main()"
    result = python("-c", script, "train", "--help")
    assert (result.returncode, "of training (300)" in result.stdout) == (0, True), result.stderr
