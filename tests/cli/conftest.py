import json
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def command(tmp_path):
    """Run `python -m tensorkit` in a folder with a space in its name. `script` is saved there as train.py."""
    folder = tmp_path / "my project"
    folder.mkdir()

    def run(*args, script=None):
        if script is not None:
            (folder / "train.py").write_text(textwrap.dedent(script))
        line = [sys.executable, "-m", "tensorkit", *map(str, args)]
        done = subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=600)
        if "--json" in args:
            assert done.stdout, done.stderr
            done.report = json.loads(done.stdout)
        return done

    run.folder = folder
    return run
