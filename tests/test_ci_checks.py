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
    for name in ("settings.ini", "tensorkit/__init__.py", "tensorkit/py.typed", "nbs/base/tables.ipynb"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    assert run(Path(sys.executable).with_name("nbdev_export"), cwd=tmp_path)[0] == 0
    return tmp_path


def test_stale_and_orphan_modules_are_found(project):
    check = (sys.executable, ROOT / ".ci/check_fresh.py")
    assert run(*check, cwd=project) == (0, "")
    (project / "tensorkit/base/left_behind.py").write_text("x = 1\n")
    (project / "tensorkit/base/tables.py").write_text("edited = True\n")
    code, output = run(*check, cwd=project)
    assert code == 1 and "left_behind.py: no notebook" in output and "tables.py: run nbdev_export" in output


def test_a_failing_cell_fails_nbdev_test(project):
    path = project / "nbs/base/tables.ipynb"
    notebook = json.loads(path.read_text(encoding="utf-8"))
    notebook["cells"][-1]["source"] = ["assert 1 == 2, 'planted'"]
    path.write_text(json.dumps(notebook))
    code, output = run(Path(sys.executable).with_name("nbdev_test"), cwd=project)
    assert code == 1 and "planted" in output


def test_broken_links_are_found(tmp_path):
    (tmp_path / "a.html").write_text('<a id="top" href="b.html"></a><a href="#top"></a><a href="a.html#x"></a>')
    code, output = run(sys.executable, ROOT / ".ci/check_links.py", tmp_path, cwd=tmp_path)
    assert code == 1
    assert output.splitlines() == ["a.html: broken link to a.html#x", "a.html: broken link to b.html"]
