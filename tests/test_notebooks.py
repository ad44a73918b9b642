import pytest

from tests.support import ROOT

nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))

# Smaller sizes for each notebook's parameters, and what must still hold at those.
RUNS = {
    "1_getting_started": ("NUM_QUESTIONS = 2", "result.mean_accepted_length > 2"),
    "2_your_own_model": ("NUM_PROMPTS, NUM_TOKENS = 2, 12", "near_ties == [] and mean > 1.5"),
    "3_verifiers_compared": ("", "abs(frequencies - p).max() < 0.015"),
    "4_fp8_indexer": ("NUM_TEXTS, STEPS = 8, 200", "mean < 0.6"),
    "5_training_a_head": (
        "NUM_TEXTS, LENGTH, STEPS = 32, 32, (30,)",
        "mean - 4 * error > np.mean(lengths[0])",
    ),
    "6_looping": (
        "NUM_PROMPTS, CAP = 1, 24",
        "answers['block, q zeroed'][0].status and accepted > 1.5",
    ),
}


def figures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.hub
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_committed_with_its_figures(path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # at these sizes they mostly compile
    notebook, (sizes, claim) = nbformat.read(path, as_version=4), RUNS[path.stem]
    committed = figures(notebook)
    (parameters,) = [
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])
    ]
    parameters.source += f"\n{sizes}"
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {claim}"))
    assert figures(nbclient.execute(notebook, cwd=path.parent)) == committed > 0
