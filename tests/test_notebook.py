import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def test_the_notebook_runs_and_shows_what_it_says(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples/experiments.ipynb", 4)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert float(re.search(r"Agreement: (\S+)", printed)[1]) > 0.85
    assert re.search(r"Most needed: (\d+); uploaded: \1\b", printed)
