"""What the site's own code puts on a page."""

import inspect
import json
import re
from pathlib import Path

import pytest
from execnb.nbio import dict2nb
from site_cells import ForReaders
from site_renderer import Renderer, split_docstring

import tensorkit
from tensorkit.base.reports import Table

NOTEBOOKS = Path(__file__).parent.parent / "nbs"


def test_a_public_function_shows_its_true_signature_and_its_comments():
    page = Renderer(tensorkit.probe)._repr_markdown_()
    assert page.startswith("## probe {#probe}\n")
    assert re.search(r"x: Tensor,\n +/,\n +\*,\n +dim: int,", page) and "| `fn` | A module or any callable |" in page
    assert "| `dim` | The axis of `x` that holds the positions |" in page


def test_a_class_shows_as_a_class_and_an_internal_name_not_at_all():
    assert "class Interval(\n    lower_bound: Any," in Renderer(tensorkit.Interval)._repr_markdown_()
    assert Renderer(Table)._repr_markdown_() == ""


def test_a_class_shows_the_methods_that_have_parameter_comments():
    page = Renderer(tensorkit.tracking)._repr_markdown_()
    assert "### tracking.why {#tracking.why}" in page and "| `label` | One of its labels, or" in page


def test_the_sidebar_lists_every_page_once():
    listed = re.findall(r"- (\S+\.ipynb)", (NOTEBOOKS / "sidebar.yml").read_text())
    pages = [path.relative_to(NOTEBOOKS).as_posix() for path in NOTEBOOKS.rglob("*.ipynb")]
    assert sorted(listed) == sorted(page for page in pages if ".ipynb_checkpoints" not in page)


@pytest.mark.parametrize("name", tensorkit.__all__)
def test_a_reference_explains_every_argument_and_what_comes_back(name):
    symbol = getattr(tensorkit, name)
    page, is_error = Renderer(symbol)._repr_markdown_(), name.endswith("Error")
    for parameter in () if is_error else inspect.signature(symbol).parameters:
        assert f"| `{parameter}` | " in page
    assert inspect.isclass(symbol) or "**Returns:**" in page


@pytest.mark.parametrize("name", tensorkit.__all__)
def test_each_public_example_runs_alone(name, tmp_path, monkeypatch):
    example = split_docstring(getattr(tensorkit, name))[1]
    assert re.search(rf"from tensorkit import .*\b{name}\b", example)
    monkeypatch.chdir(tmp_path)
    exec(example, {"__name__": "__main__"})


def cells_of(page):
    cells = json.loads((NOTEBOOKS / page).read_text(encoding="utf-8"))["cells"]
    return [(cell["cell_type"], "".join(cell["source"])) for cell in cells]


REFERENCE = sorted({getattr(tensorkit, name).__module__ for name in tensorkit.__all__ if name != "EscapeError"})


@pytest.mark.slow
@pytest.mark.parametrize("module", REFERENCE)
def test_the_code_that_a_reference_page_shows_runs_without_what_it_hides(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for kind, source in cells_of("/".join(module.split(".")[1:]) + ".ipynb"):
        if kind == "code" and not re.match(r"#\| (export|hide|default_exp)", source):
            exec(source, namespace)


def test_the_api_index_has_a_line_for_each_public_name():
    text = "\n".join(source for _, source in cells_of("api.ipynb"))
    assert sorted(re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE)) == sorted(tensorkit.__all__)


def as_on_the_site(*cells):
    code = [{"cell_type": "code", "metadata": {}, "source": source, "outputs": outputs} for source, outputs in cells]
    notebook = dict2nb({"cells": code, "metadata": {}})
    ForReaders(notebook).end()
    return [cell.source for cell in notebook.cells]


def test_a_command_and_a_file_are_shown_as_a_reader_would_type_them():
    written = [{"output_type": "stream", "name": "stdout", "text": ["Writing train.py"]}]
    file, command, output = as_on_the_site(("%%writefile train.py\nx = 1", written), ("!tensorkit syncs train.py", []))
    assert file == '```{.python filename="train.py"}\nx = 1\n```'
    assert command.splitlines()[1:] == ["tensorkit syncs train.py", "```"] and output.startswith("#| echo: false")


def test_a_line_of_a_cell_is_explained_once_under_the_first_output_that_names_one():
    found = [{"output_type": "stream", "name": "stdout", "text": ["item at cell:2"]}]
    cells = as_on_the_site(("a", []), ("b", found), ("c", found))
    assert ["`cell:N`" in source for source in cells] == [False, False, True, False]


def test_no_stored_output_has_a_stray_warning_or_a_progress_line():
    stray = re.compile(r":\d+: \w*Warning: |\r")
    faulty = [
        page.relative_to(NOTEBOOKS).as_posix()
        for page in NOTEBOOKS.rglob("*.ipynb")
        for cell in json.loads(page.read_text(encoding="utf-8"))["cells"]
        for output in cell.get("outputs", ())
        if output.get("name") == "stderr" and stray.search("".join(output["text"]))
    ]
    assert faulty == []
