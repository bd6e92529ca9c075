"""However a command ends, nothing real has changed, nothing runs on, and no scratch space is left."""

import os
import signal
import socket
import subprocess
import time

import pytest

SCRIPT = """
import os, socket, subprocess, sys, time
open("rows.csv", "w").write("changed")
helpers = [subprocess.Popen(["sleep", "600"], start_new_session=apart) for apart in (False, sys.platform == "linux")]
with socket.socket(socket.AF_UNIX) as test:
    test.connect(sys.argv[1])
    test.sendall(" ".join(map(str, [os.getpid(), os.getppid(), *(each.pid for each in helpers)])).encode())
time.sleep(600)
"""


def is_running(pid):
    done = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return done.stdout.strip()[:1] not in ("", "Z")


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def start(machine):
    """Starts a command, and once its script has written gives it with the script's processes."""
    machine.write("rows.csv", "real"), machine.write("train.py", SCRIPT)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{machine.top}/socket"), listener.listen(), listener.settimeout(300)

        def run(command):
            line = ["-m", "tensorkit", command, "train.py", machine.top / "socket"]
            process = machine.start(*line, start_new_session=True, preexec_fn=hear_ctrl_c)
            with listener.accept()[0] as connection:
                return process, list(map(int, connection.recv(100).split()))

        yield run


def hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a job in the background ignores it


ENDINGS = [(command, name) for command in ("audit", "syncs") for name in ("SIGKILL", "SIGTERM", "SIGINT")]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "name"), ENDINGS)
def test_a_signal_ends_everything(machine, start, command, name):
    before = machine.files()
    process, pids = start(command)
    os.killpg(process.pid, getattr(signal, name))
    report, _ = process.communicate(timeout=60)
    wait_until(lambda: not any(map(is_running, pids)) and not os.listdir(machine.temporary))
    assert machine.files() == before
    if name == "SIGINT":
        assert process.returncode == 130 and report.startswith("unknown" if command == "syncs" else "")


@pytest.mark.slow
def test_the_next_run_removes_what_a_killed_guardian_has_left(machine, start):
    process, (script, guardian, *helpers) = start("syncs")
    for pid in (guardian, process.pid):
        os.kill(pid, signal.SIGSTOP)
    for pid in (guardian, process.pid, script, *helpers):
        os.kill(pid, signal.SIGKILL)
    process.communicate(timeout=60)
    assert len(os.listdir(machine.temporary)) == 1 and (machine.project / "rows.csv").read_text() == "real"
    machine.python("-m", "tensorkit", "syncs", machine.write("empty.py", ""))
    assert os.listdir(machine.temporary) == []
