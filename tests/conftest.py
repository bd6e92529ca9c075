import os
import subprocess
import sys
import textwrap

import pytest
import torch


@pytest.fixture(autouse=True)
def _usual_state():
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # any `torch.compile` turns it off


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


@pytest.fixture
def run_two_ranks(tmp_path):
    """Run a script as two gloo ranks over loopback, with `rank` defined. Return what each printed."""

    def run(code):
        script = tmp_path / "ranks.py"
        store = (tmp_path / "store").as_uri()
        script.write_text(
            "import sys, torch\n"
            "rank = int(sys.argv[1])\n"
            f"torch.distributed.init_process_group('gloo', {store!r}, rank=rank, world_size=2)\n"
            f"{textwrap.dedent(code)}\n"
            "torch.distributed.barrier()\n"
            "torch.distributed.destroy_process_group()\n"
        )
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        options = {"env": env, "stdout": subprocess.PIPE, "text": True}
        ranks = [subprocess.Popen([sys.executable, script, str(rank)], **options) for rank in range(2)]
        try:
            printed = [rank.communicate(timeout=120)[0].strip() for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        assert [rank.returncode for rank in ranks] == [0, 0]
        return printed

    return run
