import pytest

from tests.support import ROOT

nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))


def figures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.hub
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_committed_with_its_figures(path, monkeypatch):
    if "getting_started" not in path.name:  # the others only compile
        monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    notebook = nbformat.read(path, as_version=4)
    committed = figures(notebook)
    assert figures(nbclient.execute(notebook)) == committed > 0
