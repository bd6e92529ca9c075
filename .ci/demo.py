"""Run the tour and print what its cells show. This needs only what tensorkit itself needs."""

import ast
import json
import linecache
from pathlib import Path

TOUR = Path(__file__).parents[1] / "nbs" / "tutorials" / "tour.ipynb"


def run_cell(source: str, name: str, variables: dict) -> None:
    """Run a cell as a notebook does: the value of its last expression is shown."""
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # for reports that quote a line
    *statements, last = ast.parse(source).body
    exec(compile(ast.Module(statements, []), name, "exec"), variables)
    if not isinstance(last, ast.Expr):
        exec(compile(ast.Module([last], []), name, "exec"), variables)
    elif (value := eval(compile(ast.Expression(last.value), name, "eval"), variables)) is not None:
        print(repr(value))


if __name__ == "__main__":
    variables = {"__name__": "__main__"}
    for number, cell in enumerate(json.loads(TOUR.read_text(encoding="utf-8"))["cells"]):
        if cell["cell_type"] == "code":
            run_cell("".join(cell["source"]), f"<ipython-input-{number}>", variables)
