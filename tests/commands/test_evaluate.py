import json

import numpy as np
import pytest

from jaxspec import diagnostics
from jaxspec.__main__ import main
from jaxspec.diagnostics import evaluation
from tests.checkpoints import add_tokenizer, copy_of

LINES = [
    {"question_id": 1, "category": "writing", "turns": ["abc", "d"]},
    {"category": "writing", "prompt": "café"},
    {"category": "math", "turns": ["a"], "reference": [2]},
]


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_tokenizer(copy_of("llama2", tmp_path / "target"))

    def run(text, *arguments):
        (tmp_path / "q.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
        common = [
            "eval",
            "q.jsonl",
            "--target",
            "target",
            "--max-new-tokens",
            "10",
            "--draft",
            "target",
        ]
        return main([*common, *arguments]), *capsys.readouterr()

    return run


@pytest.mark.slow
def test_each_category_is_scored_and_plotted(command, tmp_path):
    text = "\ufeff" + "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in LINES)
    (tmp_path / "target/generation_config.json").write_text('{"eos_token_id": []}')
    code, out, _ = command(text, "--json", "--plot", "plot.png")
    scores = json.loads(out)
    rows = [(s["category"], s["num_questions"], s["mean_accepted_length"]) for s in scores]
    assert (code, rows) == (0, [("writing", 2, 5), ("math", 1, 5), ("all", 3, 5)])
    assert [score["speedup_error"] is None for score in scores] == [False, True, False]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "target   writing   2          5.00 ± 0.00" in command(text)[1]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ('{"turns": ["a"]}\n\n{"turns": ', [], "q.jsonl, line 3: not valid JSON"),
        ('{"turns": "a"}', [], 'line 1: expected an object with "turns"'),
        ('{"turns": ["a"], "category": 3}', [], '"category" must be a string'),
        (b'{"turns": ["a"]}\n\xe9', [], "must be UTF-8 text; in line 2"),
        ("\n", [], "at least one prompt"),
        (json.dumps({"turns": ["a" * 60] * 2}), [], "question 1 is too long"),
        ('{"prompt": "a"}', ["--plot", "nowhere/a.png"], "--plot must be in a folder"),
        ('{"prompt": "a"}', ["--plot", "a.xyz"], "'xyz' is not supported"),
    ],
)
def test_a_mistake_is_named_before_any_weights_load(command, tmp_path, text, arguments, message):
    (tmp_path / "target/model.safetensors").unlink()
    code, _, error = command(text, *arguments)
    assert (code, message in error) == (1, True)


def test_other_files_have_one_prompt_a_line(tmp_path):
    (tmp_path / "prompts.txt").write_text("one\n\n {two} \n")
    questions = diagnostics.read_questions(tmp_path / "prompts.txt")
    assert [question.turns for question in questions] == [("one",), ("{two}",)]


def test_the_standard_error_is_the_spread_of_repeated_experiments():
    random = np.random.default_rng(0)
    steps = random.integers(10, 50, (400, 40))
    found = np.array([evaluation.ratio_of_sums([random.poisson(3 * n)], [n]) for n in steps])
    assert found[:, 1].mean() == pytest.approx(found[:, 0].std(), rel=0.1)
