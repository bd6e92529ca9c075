"""A notebook tests its own copy of the code that it exports. Here its examples run against the package's copy."""

import importlib
import json
import re
from pathlib import Path

import matplotlib
import pytest

NOTEBOOKS = Path(__file__).parent.parent / "nbs"


def code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(NOTEBOOKS.glob("*/*.ipynb")) if path.parent.name != "tutorials"],
    ids=lambda path: f"{path.parent.name}.{path.stem}",
)
def test_examples_hold_for_the_exported_module(path):
    matplotlib.use("agg")
    module = importlib.import_module(f"tensorkit.{path.parent.name}.{path.stem}")
    namespace = {**vars(module), "__name__": "__main__"}
    examples = [cell for cell in code_cells(path) if not re.match(r"#\| (export|default_exp|cuda|slow)", cell)]
    assert examples
    for number, cell in enumerate(examples):
        exec(compile(cell, f"<ipython-input-{number}>", "exec"), namespace)
