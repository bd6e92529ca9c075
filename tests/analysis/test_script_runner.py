"""Notebooks on IPython, scripts that raise late or leave threads, and the process that is forked."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tensorkit import audit_script
from tensorkit.base.run_script import read_program
from tensorkit.leaks import server

LOAD = """\
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
X, y = load_diabetes(return_X_y=True)
"""
LEAK = "X = StandardScaler().fit_transform(X)\n"
SCORE = "Ridge().fit(X[:300], y[:300]).score(X[300:], y[300:])\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def notebook(*cells, name="study.ipynb"):
    Path(name).write_text(json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]}))
    return name


def script(text):
    Path("script.py").write_text(text)
    return "script.py"


def command(*args, **variables):
    line = [sys.executable, "-c", "import sys; from tensorkit.cli.main import main; sys.exit(main())", *args]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | variables, timeout=120)


@pytest.mark.slow
def test_an_honest_notebook_that_needs_ipython():
    report = audit_script(
        notebook(
            "%matplotlib inline\n%load_ext autoreload\n%autoreload 2\n%config InlineBackend.figure_format = 'retina'",
            "!touch a\nfiles = !ls\n%pip install nothing\nassert files == [] and get_ipython().user_ns is globals()",
            "%%bash\ntouch b",
            "import asyncio, os\nawait asyncio.sleep(0)\nassert os.listdir() == ['study.ipynb']",
            "    6 * 7",
            "assert _ == 42 and __builtins__.len([]) == 0",
            "%%writefile helper.py\ndef double(x):\n    return 2 * x",
            "%%capture printed\nfrom helper import double\nprint('hello')",
            LOAD + "assert printed.stdout == 'hello\\n'\ndisplay(X)\ncalls = []\n%timeit -n 5 calls.append(1)",
            "def f(z):\n    w = %time double(z)\n    return w\nX = f(X)\nassert calls == [1]",
            "%%time\n" + SCORE,
        )
    )
    assert (report.verdict, report.error, report.discarded) == ("not_observed", None, [os.path.abspath("helper.py")])
    assert report.skipped == ["!touch a", "!ls", "%pip install nothing", "%%bash"] and "cell 11:2" in report.held_out[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "where"),
    [
        ("%run -i prep.py", "prep.py:2"),
        ("%run prep.ipynb", "prep.ipynb, cell 2:1"),
        ("pass\nX = %time StandardScaler().fit_transform(X)", "study.ipynb, cell 2:2"),
        ("\n\n!pip install \\\n  nothing\n%time " + LEAK, "study.ipynb, cell 2:5"),
        ("\n%%capture\n%%time\n\n" + LEAK, "study.ipynb, cell 2:5"),
    ],
)
def test_a_leak_inside_a_magic(cell, where):
    Path("prep.py").write_text("\n" + LEAK)
    notebook("pass", LEAK, name="prep.ipynb")
    report = audit_script(notebook(LOAD, cell, SCORE))
    assert (report.verdict, report.first_line.where) == ("violated", where)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("%no_such_magic", "no_such_magic. not found"),
        ("%run missing.py", "missing.py"),
        ("%run fails.py", r'fails.py", line 1.*ZeroDivisionError'),
        ("%%capture\n1 / 0", r'cell 2", line 2.*ZeroDivisionError'),
        ("\nx = = 1", r'cell 2", line 2.*SyntaxError'),
    ],
)
def test_a_cell_that_fails_before_any_score_is_an_error(cell, error):
    Path("fails.py").write_text("1 / 0")
    with pytest.raises(RuntimeError, match=f"(?s){error}") as caught:
        audit_script(notebook(LOAD, cell, SCORE))
    assert "interactiveshell" not in str(caught.value) and "notebook_shell" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(("middle", "status"), [(LEAK, 1), ("", 3)])
def test_an_error_after_the_score(middle, status):
    for path in (notebook(LOAD, middle, SCORE, "1 / 0"), script(LOAD + middle + SCORE + "1 / 0")):
        done = command("audit", path)
        assert done.returncode == status and "ZeroDivisionError" in done.stdout


def test_a_notebook_without_ipython(monkeypatch):
    monkeypatch.setitem(sys.modules, "IPython", None)
    with pytest.raises(ModuleNotFoundError, match="pip install ipython"):
        read_program(notebook("1"))


TRAIN = """\
import torch
model = torch.nn.Linear(1, 1)
optimiser = torch.optim.SGD(model.parameters())
def train():
    for batch in torch.utils.data.DataLoader(torch.ones(3, 1)):
        model(batch).sum().backward()
        optimiser.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("args", "extent"), [(["track"], "in 3 optimiser"), (["track", "--steps=2"], "the first 2")])
def test_track_runs_a_notebook_and_ipython_writes_nothing(args, extent, tmp_path):
    (home := tmp_path / "home").mkdir()
    done = command(*args, notebook(TRAIN, "!ls", "%%capture\n%time train()"), HOME=str(home), IPYTHONDIR=str(home))
    assert extent in done.stdout and done.stderr == "tensorkit: skipped !ls\n" and not list(home.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("start", ["threading.Thread(target=late).start()", "pool.submit(late); raise SystemExit"])
def test_the_report_waits_for_threads(start):
    late = "import concurrent.futures, threading, time\npool = concurrent.futures.ThreadPoolExecutor()\n"
    late += "def late():\n    time.sleep(1)\n    train()\n"
    assert "in 3 optimiser steps" in command("track", script(TRAIN + late + start)).stdout


@pytest.mark.slow
@pytest.mark.parametrize("starts_cuda", [False, True])
def test_no_run_is_a_fork_of_a_process_that_has_started_cuda(starts_cuda, tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "eager_library.py").write_text(
        "import os, torch\nprocess, asks_nvml = os.getpid(), torch.cuda._nvml_based_avail()\n"
        f"torch.cuda.is_initialized = lambda: {starts_cuda}"
    )
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    checks = f"""\
import os, eager_library
assert (eager_library.process == os.getpid()) == {starts_cuda or not server.FORKS} != eager_library.asks_nvml
assert "PYTORCH_NVML_BASED_CUDA_CHECK" not in os.environ
"""
    assert audit_script(script(checks)).reason.startswith("no data in sight")


@pytest.mark.slow
def test_progress_is_shown_during_the_first_run(capsys):
    audit_script(script("import time\ntime.sleep(4)\n" + LOAD + LEAK + SCORE))
    assert re.search(r"(?s)audit: 0 runs in \d+ s.*1 run in \d+ s, up to about \d+ s left", capsys.readouterr().err)
