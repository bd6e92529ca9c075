"""The project's own checks must be able to fail."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture
def project(tmp_path):
    """A project of one notebook, freshly exported."""
    for name in ("settings.ini", "tensorkit/__init__.py", "tensorkit/py.typed", "nbs/base/optional.ipynb"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    path = tmp_path / "nbs/base/optional.ipynb"
    notebook = json.loads(path.read_text(encoding="utf-8"))
    start = next(at for at, cell in enumerate(notebook["cells"]) if "default_exp" in "".join(cell["source"]))
    del notebook["cells"][3:start]  # the opening example needs the rest of the package
    notebook["cells"][2]["source"] = [line for line in notebook["cells"][2]["source"] if "tensorkit" not in line]
    path.write_text(json.dumps(notebook))
    for command in ("nbdev_clean", "nbdev_export"):
        assert run(Path(sys.executable).with_name(command), cwd=tmp_path)[0] == 0
    return tmp_path


def test_stale_and_orphan_modules_are_found(project):
    check = (sys.executable, ROOT / ".ci/check_fresh.py")
    assert run(*check, cwd=project) == (0, "")
    (project / "tensorkit/base/left_behind.py").write_text("x = 1\n")
    (project / "tensorkit/base/optional.py").write_text("edited = True\n")
    code, output = run(*check, cwd=project)
    assert code == 1 and "left_behind.py: no notebook" in output and "optional.py: run nbdev_export" in output


def add_cells(project, *sources):
    path = project / "nbs/base/optional.ipynb"
    notebook = json.loads(path.read_text(encoding="utf-8"))
    notebook["cells"] += [notebook["cells"][-1] | {"source": [text], "id": str(n)} for n, text in enumerate(sources)]
    path.write_text(json.dumps(notebook))


def own_copy(project, *names):
    return run(sys.executable, ROOT / ".ci/own_copy.py", *names, cwd=project)


def test_a_failing_cell_fails_both_notebook_checks(project):
    add_cells(project, "assert 1 == 2, 'planted'")
    for code, output in (run(Path(sys.executable).with_name("nbdev_test"), cwd=project), own_copy(project)):
        assert code == 1 and "planted" in output


def test_a_function_that_only_the_package_runs_is_found(project):
    assert own_copy(project, "nbs/base/optional.ipynb")[0] == 0
    exported = "#| export\ndef dedent(text):\n    return text\nclass Box:\n    def open(self):\n        yield 1"
    add_cells(project, exported, "from textwrap import dedent", "dedent('x'), Box().open()")
    code, output = own_copy(project, "base/optional")
    assert code == 1 and [line.split()[-1] for line in output.splitlines()] == ["dedent", "Box.open"]


@pytest.mark.parametrize("name", ["base/optionals", "base", "", "settings.ini"])
def test_a_wrong_notebook_path_fails(project, name):
    code, output = own_copy(project, name)
    assert code == 1 and "there is no notebook" in output


def test_broken_links_are_found(tmp_path):
    (tmp_path / "a.html").write_text('<a id="top" href="b.html"></a><a href="#top"></a><a href="a.html#x"></a>')
    code, output = run(sys.executable, ROOT / ".ci/check_links.py", tmp_path, cwd=tmp_path)
    assert code == 1
    assert output.splitlines() == ["a.html: broken link to a.html#x", "a.html: broken link to b.html"]
