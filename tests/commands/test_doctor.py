import jax
import pytest

from jaxspec import default_implementation, fp8
from jaxspec.__main__ import main


def test_it_shows_the_device_and_each_operation(capsys):
    assert main(["doctor"]) == 0
    shown = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert jax.devices()[0].device_kind in shown["device"]
    assert shown["FP8"].startswith(f"{fp8.resolve().dtype}, up to")
    assert {shown[name] for name in ("sample", "verify", "verify_probs")} == {
        default_implementation()
    }


def test_a_kernel_that_does_not_compile_fails_the_command(capsys, monkeypatch):
    pytest.importorskip("triton")

    def compile_all_but_one(program, architecture):
        if (program.name, architecture) == ("match_drafts", "gfx942"):
            raise RuntimeError("out of registers")

    monkeypatch.setattr("jaxspec.pallas.lowering.Program.compile", compile_all_but_one)
    assert main(["doctor", "--compile", "gfx942", "sm_90"]) == 1
    assert (
        "FAILED match_drafts of verify (target_only): out of registers" in capsys.readouterr().out
    )
