import re

import pytest

import jaxspec
from tests.support import ROOT, examples


@pytest.mark.parametrize(
    "name",
    [
        "attention.md",
        pytest.param("decoding.md", marks=pytest.mark.slow),
        "fp8.md",
        "indexer.md",
        "kernels.md",
        "models.md",
        pytest.param("own-model.md", marks=pytest.mark.slow),
        pytest.param("processors.md", marks=pytest.mark.slow),
        pytest.param("sparse-training.md", marks=pytest.mark.slow),
        "verification.md",
    ],
)
def test_examples_pass_their_own_assertions(name):
    source = examples(ROOT / "docs" / name)
    assert "assert" in source
    exec(compile(source, name, "exec"), {})


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    modules = jaxspec, jaxspec.fp8, jaxspec.models, jaxspec.training, jaxspec.diagnostics
    modules += jaxspec.adapters, jaxspec.processors
    names = [name for module in modules for name in module.__all__]
    assert [name for name in names if not re.search(rf"`(jaxspec\.)?{name}\b", page)] == []
