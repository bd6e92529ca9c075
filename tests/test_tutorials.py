"""A reader has only the code that a page shows. It must run in a new process, and print what the page says."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
UNSEEN = re.compile(r"^#\| *(hide|echo: false|include: false|eval: false) *$", re.MULTILINE)
QUICK = {"tour", "causal", "physics"}  # the others start more processes, or import a large library
TUTORIALS = [
    pytest.param(page, id=page.stem, marks=() if page.stem in QUICK else pytest.mark.slow)
    for page in sorted(ROOT.glob("nbs/tutorials/*.ipynb"))
]


def words_in(cell):
    """The words that a cell printed or gave. Numbers are left out, since they differ between machines."""
    texts = [each.get("text") or each.get("data", {}).get("text/plain", "") for each in cell["outputs"]]
    return set(re.findall(r"[A-Za-z_]{3,}", " ".join(map("".join, texts))))


def check_pasted(page, folder):
    notebook = json.loads(page.read_text(encoding="utf-8"))
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    shown = [cell for cell in code if not UNSEEN.search("".join(cell["source"]))]
    pasted = folder / "pasted.ipynb"
    pasted.write_text(json.dumps({**notebook, "cells": shown}), encoding="utf-8")

    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, ROOT / ".ci/run_notebook.py", pasted, "--save", "--flags", "slow"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
    assert shown and done.returncode == 0, done.stderr

    # A command that fails raises nothing, so only its output tells. A report's rows may vary with the libraries.
    for stored, fresh in zip(shown, json.loads(pasted.read_text(encoding="utf-8"))["cells"], strict=True):
        missing = words_in(stored) - words_in(fresh)
        assert len(missing) <= len(words_in(stored)) / 3, f"{''.join(stored['source'])}\ndid not print {missing}"


@pytest.mark.parametrize("page", TUTORIALS)
def test_the_code_that_a_tutorial_shows_runs_alone(page, tmp_path):
    check_pasted(page, tmp_path)


@pytest.mark.parametrize(
    ("hidden", "shown", "error"),
    [("greeting = 'hello'", "print(greeting)", "NameError"), ("!echo hello > note", "!cat note", "did not print")],
    ids=["a variable", "a file"],
)
def test_a_page_that_needs_a_hidden_cell_is_caught(hidden, shown, error, tmp_path):
    cell = {"cell_type": "code", "metadata": {}, "execution_count": None, "outputs": []}
    printed = [{"output_type": "stream", "name": "stdout", "text": ["hello\n"]}]
    cells = [{**cell, "source": [f"#| hide\n{hidden}"]}, {**cell, "source": [shown], "outputs": printed}]
    page = tmp_path / "page.ipynb"
    page.write_text(json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))
    with pytest.raises(AssertionError, match=error):
        check_pasted(page, tmp_path)
