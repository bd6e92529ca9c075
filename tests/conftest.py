import os
import shutil
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
from device import host_device


def pytest_addoption(parser):
    parser.addoption("--second-device", action="store_true", help="build tests/device, and use it as the accelerator")


def pytest_configure(config):
    if not config.getoption("--second-device"):
        return
    if host_device.compiler():
        host_device.install(config.cache.mkdir("second_device"))
    elif os.environ.get("CI"):
        raise pytest.UsageError("CI must test the second device, and there is no C++ compiler to build it")


@pytest.fixture
def device(request):
    """The accelerator's name, for a test that is marked `accelerator`."""
    if request.config.getoption("--second-device"):
        if not host_device.compiler():
            pytest.skip("there is no C++ compiler to build the second device")
        return host_device.NAME
    if not torch.accelerator.is_available():
        pytest.skip("there is no accelerator; pass --second-device to build one")
    return torch.accelerator.current_accelerator().type


@pytest.fixture
def loaders_pin(device):
    if device != "cuda" and torch.__version__ < "2.8":
        pytest.skip("this torch's DataLoader pins only for CUDA")


@pytest.fixture
def own_count(device):
    """Runs a function, and returns how many syncs the device itself has warned of."""
    module = torch.get_device_module(device)
    if not hasattr(module, "set_sync_debug_mode"):
        pytest.skip(f"{device} cannot report its syncs")

    def count(function):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module.set_sync_debug_mode(1)
            try:
                function()
            finally:
                module.set_sync_debug_mode(0)
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    return count


@pytest.fixture(autouse=True)
def _usual_state():
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # any `torch.compile` turns it off


@pytest.fixture(params=["meta", pytest.param("accelerator", marks=pytest.mark.accelerator)])
def other_device(request):
    return "meta" if request.param == "meta" else request.getfixturevalue("device")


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


@pytest.fixture(scope="session")
def wheel_site(tmp_path_factory):
    """A folder into which the package has been installed alone, from a wheel that was built from the sdist."""
    root, source, site = (
        Path(__file__).parent.parent,
        tmp_path_factory.mktemp("source"),
        tmp_path_factory.mktemp("site"),
    )
    shutil.copytree(root / "tensorkit", source / "tensorkit")
    for name in ("settings.ini", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(root / name, source)
    # With neither --sdist nor --wheel, `build` makes the wheel from the sdist.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--target", site, *source.glob("dist/*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    return site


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
