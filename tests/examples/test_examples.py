import runpy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"

# Runs after the notebook's last cell. A widget swallows errors, so the function is called as well.
CHECKS = """
assert np.allclose(p @ transition, p)
assert validation.compare_to_exact(right, exact).verdict == "pass"
assert validation.compare_to_exact(wrong, exact).verdict == "fail"
assert validation.convergence(wrong).verdict == "pass"
assert validation.convergence(stuck).verdict == "fail"

shown = []
display = shown.append
for target in targets:
    for proposal in proposals:
        explore(target, proposal, 2.0)
explorer.children[2].value = 0.25
assert len(shown) == len(targets) * len(proposals) + 1
assert "size 0.25" in shown[-1].axes[0].get_title()
"""


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_script_ends_in_a_passed_check(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(script), run_name="__main__")["check"].verdict == "pass"


def test_notebook_shows_what_its_text_says(tmp_path):
    notebook = nbformat.read(EXAMPLES / "metropolis_hastings.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    client = NotebookClient(notebook, timeout=180, resources={"metadata": {"path": tmp_path}})
    # Standing in for a browser, nbclient sends the kernel widget messages that race with the cells.
    client.widget_registry.clear()
    client.execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 5
