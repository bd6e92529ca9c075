import json
import os
import subprocess
import sys
import tempfile
import textwrap
from functools import cache
from pathlib import Path

import pytest

from tensorkit.base.scratch import remove_tree

AS_USER = [sys.executable, str(Path(__file__).with_name("as_user.py"))]
USER = 4321
# Asks the system itself, so that a fault in our overlay fails the tests and does not skip them.
OVERLAY = 'cd "$(mktemp -d)"; mkdir a b c; mount -t overlay -o userxattr,lowerdir=a,upperdir=b,workdir=c x a'


@cache
def allows_overlay(is_user):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        line = ["/usr/bin/env", f"TMPDIR={folder}", "unshare", "--map-root-user", "--mount", "sh", "-c", OVERLAY]
        return not subprocess.run([*AS_USER, folder, *line] if is_user else line, capture_output=True).returncode


class Machine:
    """A project, a home folder and a temporary one under `top`, and a way to run the command among them."""

    def __init__(self, top, mechanism, becomes_user):
        self.top, self.mechanism, self.becomes_user = top, mechanism, becomes_user
        self.project, self.home, self.temporary = top / "my, project", top / "home", top / "tmp"
        for folder in (self.project, self.home, self.temporary):
            folder.mkdir()
        kept = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_", "TORCH", "WANDB"))
        }
        self.env = kept | {"HOME": str(self.home), "TMPDIR": str(self.temporary), "HF_HUB_OFFLINE": "1"}
        self.env["TENSORKIT_FORCE_COPY"] = str(int(mechanism == "copy"))
        self.prefix = [*AS_USER, str(top)] if becomes_user else []

    def write(self, name, text):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def hand_over(self):
        """Make all of it the ordinary user's."""
        for path in [self.top, *self.top.rglob("*")] if self.becomes_user else ():
            os.lchown(path, USER, USER)

    def start(self, *args, **options):
        line = [*self.prefix, sys.executable, *map(str, args)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(line, **{"cwd": self.project, "env": self.env, **pipes, **options})

    def python(self, *args, **options):
        with self.start(*args, **options) as process:
            printed = process.communicate(timeout=600)
        return subprocess.CompletedProcess(args, process.returncode, *printed)

    def check(self, *args, **options):
        """Run the command, and see that it has changed no file and left none."""
        before = self.files()
        done = self.python("-m", "tensorkit", *args, **options)
        assert self.files() == before, done.stderr
        if "--json" in args:
            assert done.stdout, done.stderr
            done.report = json.loads(done.stdout)
        return done

    def files(self):
        found = {}
        for path in self.top.rglob("*"):
            about = path.lstat()
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[str(path.relative_to(self.top))] = (
                about.st_mode,
                content,
                path != self.temporary and about.st_mtime_ns,
            )
        return found


@pytest.fixture
def machine_with():
    """Not under `tmp_path`, which another user cannot enter, and which is too long for the path of a socket."""
    top = Path(tempfile.mkdtemp(prefix="tk")).resolve()
    top.chmod(0o755)

    def make(mechanism, who="me"):
        if who == "root" and os.getuid():
            pytest.skip("the tests are not run as root")
        becomes_user = who == "user" and not os.getuid()
        if (
            becomes_user
            and (done := subprocess.run([*AS_USER, top, sys.executable, "-V"], capture_output=True)).returncode
        ):
            pytest.skip(done.stderr.decode())
        if mechanism == "overlay" and not allows_overlay(becomes_user):
            pytest.skip("this machine allows no overlay")
        return Machine(top, mechanism, becomes_user)

    yield make
    remove_tree(top)


@pytest.fixture(params=["overlay", "copy"])
def machine(request, machine_with):
    return machine_with(request.param)
