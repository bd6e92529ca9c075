"""The pytest plugin, as a project uses it: in another process, from the installed wheel."""

import os
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no CUDA")

PROJECT = {
    "conftest.py": """
import pytest, torch

HAS_CUDA = torch.cuda.is_available()

def on_gpu(scope):
    return pytest.fixture(scope=scope, name=scope)(lambda: torch.ones(2, device="cuda"))

a, b, c, d, e = map(on_gpu, ["session", "package", "module", "class", "function"])
""",
    "test_model.py": """
import unittest
import pytest, torch
from conftest import HAS_CUDA

pytestmark = pytest.mark.skipif(not HAS_CUDA, reason="needs CUDA")
AT_IMPORT = torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu")

@pytest.mark.parametrize("scope", ["session", "package", "module", "class", "function"] * 2)
def test_fixture(scope, request):
    assert (request.getfixturevalue(scope) + AT_IMPORT).is_cuda

def test_the_wheel_is_used():
    import tensorkit
    assert "site" in tensorkit.__file__.split("/")[-3]

def test_bug():
    AT_IMPORT + torch.ones(2)

def test_graph():
    torch.cuda.CUDAGraph()

@pytest.mark.skip("for a reason of its own")
def test_skipped():
    pass

@unittest.skipUnless(torch.cuda.is_available(), "needs CUDA")
class TestOldStyle(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.model = torch.nn.Linear(2, 1).cuda()

    def test_model(self):
        self.assertTrue(self.model(AT_IMPORT).is_cuda)
        self.assertRaises(RuntimeError, self.model, torch.ones(2))

    def test_graph(self):
        torch.cuda.graph(torch.cuda.CUDAGraph())
""",
    "test_graphs.py": """
import torch

GRAPH = torch.cuda.CUDAGraph() if torch.cuda.is_available() else None
""",
}


@pytest.fixture
def run_pytest(wheel_site, tmp_path):
    for name, text in PROJECT.items():
        (tmp_path / name).write_text(text)

    def run(*options):
        env = {**os.environ, "PYTHONPATH": str(wheel_site)}
        command = [sys.executable, "-m", "pytest", "--tb=short", *options]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300).stdout

    return run


@pytest.mark.parametrize("options", [[], pytest.param(["-n", "2"], marks=pytest.mark.slow)], ids=["alone", "xdist"])
def test_a_projects_cuda_tests_run(options, run_pytest):
    printed = run_pytest("-p", "tensorkit.pytest_gpu", *options)
    assert "1 failed, 12 passed, 4 skipped" in printed, printed
    assert "the GPU is pretend" in printed.partition("\n\n")[0] and "3 skipped because only a real GPU" in printed
    assert "FAILED test_model.py::test_bug" in printed and "made at test_model.py:18" in printed


def test_it_is_off_unless_it_is_asked_for(run_pytest):
    printed = run_pytest()
    assert "16 skipped" in printed and "passed" not in printed and "pretend" not in printed


def test_a_conftest_can_name_it(run_pytest, tmp_path):
    (tmp_path / "conftest.py").write_text("pytest_plugins = ['tensorkit.pytest_gpu']\nHAS_CUDA = True")
    assert "1 passed" in run_pytest("-k", "OldStyle and not graph")
