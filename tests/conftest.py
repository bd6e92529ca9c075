import subprocess
import sys
import textwrap

import pytest
import torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def other_device(request):
    return request.param


@pytest.fixture
def run_python(tmp_path):
    """Run a script in a new process, and return what it printed."""

    def run(code, *options, env=None):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(code))
        command = [sys.executable, *options, script]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run
