import re

import pytest

from tests.support import ROOT


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "name", ["decoding.md", "fp8.md", "indexer.md", "kernels.md", "verification.md"]
)
def test_examples_pass_their_own_assertions(name):
    source = examples(ROOT / "docs" / name)
    assert "assert" in source
    exec(compile(source, name, "exec"), {})
