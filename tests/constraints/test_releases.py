"""The same random programs on each release, taken from git history, and on today's code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]

# Each act whose result was corrected, and words that the page on upgrading must have for it.
SINCE_0_2 = {
    "function's view": "torch.diagonal(",
    "held handle": "fused step",
    "updated state dict": "state.update(",
    "interpolated state dict": "interpolat",
}
CORRECTED = {
    "5e1cd82": SINCE_0_2
    | {"edit under no_grad": "no_grad", "edit of detach": ".detach()", "init": "nn.init", "index": "m.weight[0] ="},
    "e247ead": SINCE_0_2
    | {"arithmetic": "v += ", "relu in place": "inplace=True", "saturated assignment": "saturated"},
}


def results_under(folder):
    command = [sys.executable, Path(__file__).with_name("programs.py")]
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def first_difference(old, new):
    for (name, before), (_, after) in zip(old, new, strict=True):
        if before != pytest.approx(after, abs=1e-4):
            return name
    return None


@pytest.mark.parametrize("release", CORRECTED)
def test_every_difference_is_listed_for_those_who_upgrade(release, tmp_path):
    archive = subprocess.run(["git", "archive", release, "tensorkit"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    differences = list(map(first_difference, results_under(tmp_path), results_under(ROOT)))
    assert set(differences) == {None, *CORRECTED[release]}
    page = (ROOT / "nbs/upgrading.ipynb").read_text()
    assert [words for words in CORRECTED[release].values() if words not in page] == []
