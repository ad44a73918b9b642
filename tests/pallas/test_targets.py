"""Builds the kernels for GPUs that need not be present."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

import jaxspec.pallas
from jaxspec.catalogue import programs
from tests.support import python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def test_the_catalogue_reaches_every_kernel():
    sources = [path.read_text() for path in Path(jaxspec.pallas.__file__).parent.glob("*.py")]
    kernels = {name for text in sources for name in re.findall(r"(?:launch|run)\(\s*_(\w+),", text)}
    assert kernels - {"add_one"} == {program.name for _, program in programs()}


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942", "gfx950"])
def test_every_kernel_compiles(architecture):
    result = python("-m", "jaxspec", "doctor", "--compile", architecture, JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{len(programs())} of {len(programs())} kernels compiled" in result.stdout


@pytest.mark.skipif(not importlib.util.find_spec("jax_triton"), reason="needs jax-triton")
@pytest.mark.parametrize(("platform", "mark"), [("cuda", "sm_90"), ("rocm", "gfx942")])
def test_jax_triton_lowers_every_operation_under_jit_and_vmap(platform, mark):
    result = python("-m", "tests.pallas.lower_for_gpu", platform, mark, JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "launches": {
            "sample": [3],
            "verify": [3, 2, 3],
            "verify_probs": [2, 2],
            "fp8.quantize": [1, 1],
        },
        "binaries_name_the_chip": True,
    }
