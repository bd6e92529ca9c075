"""What the site's own code puts on a page."""

import re
from pathlib import Path

from site_renderer import Renderer

import tensorkit
from tensorkit.base.display import Table

NOTEBOOKS = Path(__file__).parent.parent / "nbs"


def test_a_public_function_shows_its_true_signature_and_its_comments():
    page = Renderer(tensorkit.probe)._repr_markdown_()
    assert page.startswith("### probe {#probe}\n")
    assert re.search(r"x: Tensor,\n +/,\n +\*,\n +dim: int,", page) and "| `fn` | A module or any callable |" in page
    assert "| `dim` | The axis of `x` that holds the positions |" in page


def test_a_class_shows_as_a_class_and_an_internal_name_as_an_anchor():
    assert "class Interval(\n    lower_bound: Any," in Renderer(tensorkit.Interval)._repr_markdown_()
    assert "```" not in Renderer(tensorkit.SyncError)._repr_markdown_()
    assert Renderer(Table)._repr_markdown_() == "[]{#table}"


def test_a_class_shows_the_methods_that_have_parameter_comments():
    page = Renderer(tensorkit.tracking)._repr_markdown_()
    assert "#### tracking.why {#tracking.why}" in page and "| `label` | One of its labels |" in page


def test_the_sidebar_lists_every_page_once():
    listed = re.findall(r"- (\S+\.ipynb)", (NOTEBOOKS / "sidebar.yml").read_text())
    pages = [path.relative_to(NOTEBOOKS).as_posix() for path in NOTEBOOKS.rglob("*.ipynb")]
    assert sorted(listed) == sorted(page for page in pages if ".ipynb_checkpoints" not in page)
