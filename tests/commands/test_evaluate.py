import io
import json
from unittest import mock

import numpy as np
import pytest

from jaxspec import Sampling, diagnostics
from jaxspec.__main__ import main
from jaxspec.diagnostics import evaluation
from tests.checkpoints import LETTERS, add_tokenizer, copy_of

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


def test_a_turn_follows_the_files_answer_or_else_the_models(command, tmp_path, monkeypatch):
    prompts, samplings = [], []

    def generate(key, target, drafter, prompt, *, sampling, stream=None, **_):
        if drafter is None and stream is None:
            prompts.append("".join(LETTERS[token - 1] for token in prompt))
            samplings.append(sampling)
        return mock.Mock(tokens=[26], num_steps=1, seconds=1.0, prefill_seconds=0.0)

    monkeypatch.setattr(evaluation, "generate", generate)
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}"
    (tmp_path / "target/chat_template.jinja").write_text(template)
    (tmp_path / "target/generation_config.json").write_text('{"temperature": 0.6}')
    turns = [("human", "b"), ("gpt", "c"), ("human", "d"), ("human", "e"), ("gpt", "f")]
    entry = {"system": "a", "chat": [{"from": role, "value": text} for role, text in turns]}
    code, _, error = command(json.dumps(entry), "--field", "chat")
    assert prompts == ["s:a u:b ", "s:a u:b a:c u:d ", "s:a u:b a:c u:d a:z u:e "]
    assert (code, set(samplings), "--temperature 0.6" in error) == (0, {Sampling(0.6)}, True)


def test_names_are_plotted_as_plain_text():
    name = "price_$_to_$"
    figure = diagnostics.Evaluation([diagnostics.Score(name, name, 1, 2, None, 2, None)]).plot()
    figure.savefig(io.BytesIO(), format="svg")
    texts = *figure.axes[1].get_yticklabels(), *figure.legends[0].get_texts()
    assert [text.get_text() for text in texts] == [name, name]


def test_the_standard_error_is_the_spread_of_repeated_experiments():
    random = np.random.default_rng(0)
    steps = random.integers(10, 50, (400, 40))
    found = np.array([evaluation.ratio_of_sums([random.poisson(3 * n)], [n]) for n in steps])
    assert found[:, 1].mean() == pytest.approx(found[:, 0].std(), rel=0.1)
