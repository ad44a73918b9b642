import importlib
import json
import pickle
import sys

import numpy as np
import pytest

from benchmarks import accuracy, jobs, peers, report, sanitize, training
from benchmarks.case import agreement
from jaxspec.pallas.lowering import Program, launch


@pytest.mark.parametrize("theirs", [[1, 2.1], [1, np.nan]])
def test_a_different_result_stops_the_benchmark(theirs):
    calls = {"jaxspec": lambda _: [1, 2], "xla": lambda _: [1, 2]}
    assert agreement(calls, 1e-6)() == {"error_from_xla": 0}
    with pytest.raises(AssertionError, match="peer differs"):
        agreement(calls | {"peer": lambda _: theirs}, 1e-6)()


def test_a_peer_that_cannot_run_is_named_and_left_out(capsys):
    def broken():
        return lambda number: 1 / number

    assert peers.entrant(broken) == {}
    assert "broken: ZeroDivisionError" in capsys.readouterr().err


def test_the_mean_counts_only_headline_shapes_and_needs_a_peer_at_each(tmp_path):
    cases = [(True, {"peer": 4}), (True, {"peer": 16}), (False, {"peer": 1}), (True, {"xla": 9})]
    common = {"operation": "add", "bandwidth": 0.5, "matrix": 0}
    results = [
        {**common, "shape": str(number), "headline": headline, "us": {"jaxspec": 2, **others}}
        for number, (headline, others) in enumerate(cases)
    ]
    assert report.mean_speedups(results) == {}
    report.save(results[:3], {"device": "none"}, tmp_path)
    assert json.loads((tmp_path / "kernels.json").read_text())["speedups"] == pytest.approx(
        {"add": 4}
    )
    assert "| add | 1 | 2.0 |  | 16.0 | 8.00 | 50% |  |" in (tmp_path / "kernels.md").read_text()


def test_an_engine_that_lingers_is_ended_and_one_that_fails_is_an_error():
    line = json.dumps({"job": "a", "seconds": 2})
    code = f"import signal; print('starting'); print({line!r}, flush=True); "
    figures = jobs.run([sys.executable, "-c", code + "signal.pause()"], ["a"])
    assert "| a | 2.00 | 3.00 | 1.50 |" in jobs.table(figures, {"a": {"seconds": 3}})
    with pytest.raises(RuntimeError, match="before it had timed every job"):
        jobs.run([sys.executable, "-c", code], ["a", "b"])


def test_the_sanitizer_records_a_programs_first_launch(tmp_path, monkeypatch):
    def add(x, y, out):
        out[...] = x[...] + y[...]

    def twice(x):
        return [launch(add, each, 0 * x, out=x, backend="triton") for each in (x, 2 * x)]

    monkeypatch.setattr("jaxspec.pallas.lowering.launcher.run_program", lambda _, xs: xs[:1])
    monkeypatch.setattr(Program, "compile", lambda *_: None)
    x = np.arange(4, dtype=np.float32)
    sanitize.record(lambda: twice(x), tmp_path)
    (path,) = tmp_path.iterdir()
    program, (first, zeros) = pickle.loads(path.read_bytes())
    assert (program.name, first.tobytes(), zeros) == ("add", x.tobytes(), x.nbytes)


@pytest.mark.parametrize(
    "name",
    [
        "__main__",
        "auto",
        "cascade",
        "copying",
        "eight_devices",
        "experts",
        "generate",
        "heads",
        "hybrid",
        "jobs",
        "jobs_jaxspec",
        "jobs_vllm",
        "llama",
        "recall",
        "sanitize",
        "scaling",
        "smollm",
        "suffixes",
        "training",
        "verifiers",
    ],
)
def test_each_command_imports(name):
    assert callable(importlib.import_module(f"benchmarks.{name}").main)


@pytest.mark.slow
def test_gradients_at_32k_tokens_need_under_16_gb_and_grow_linearly():
    half, whole = map(training.scratch_bytes, (2**14, 2**15))
    assert max(whole.values()) < 16e9
    assert [name for name in whole if whole[name] > 2.05 * half[name]] == []


def test_accuracy_is_the_divergence_from_the_first_format(monkeypatch):
    wide, narrow = np.log([0.5, 0.25, 0.25]), np.log([0.125, 0.5, 0.375])
    monkeypatch.setattr(accuracy, "FORMATS", {"wide": lambda _: wide, "narrow": lambda _: narrow})
    monkeypatch.setattr(accuracy, "log_probs", lambda row, texts: np.tile(row, (*texts.shape, 1)))
    first, second = accuracy.rows(None, np.array([[1, 0, 0]]), ["wide", "narrow"])
    assert first[1:] == pytest.approx((0, 1, 2))
    assert second[1:] == pytest.approx((np.log(4) / 2 - np.log(3) / 4, 0, 8))
