"""A project's life with `--baseline`: only a new sync fails, on any machine."""

import json
import shutil

import pytest

from tensorkit.cli.main import main

slow = pytest.mark.slow
LOOP = """\
import os, torch
from accelerate.utils import send_to_device

def train():
    model = torch.nn.Linear(2, 1).cuda()
    optimiser = torch.optim.SGD(model.parameters())
    os.makedirs("outputs", exist_ok=True)
    os.chdir("outputs")
    while True:
        loss = model(torch.ones(2, device="cuda"))
        loss.backward()
        optimiser.step()
        print(loss.item())
"""
OWN_LOOP = LOOP.replace("from accelerate.utils import send_to_device", "")
SCRIPT = "from pkg.loop import train\ntrain()"
CHECK = ("syncs", "--json", "--baseline", "syncs.json")
UPDATE = (*CHECK, "--update-baseline")
ENTRY = {"path": "pkg/loop.py", "function": "train", "line": "print(loss.item())", "op": "item"}


@pytest.fixture
def project(command):
    (command.folder / "pkg").mkdir()
    (command.folder / "train.py").write_text(SCRIPT)
    command.loop, command.baseline = command.folder / "pkg/loop.py", command.folder / "syncs.json"
    command.loop.write_text(OWN_LOOP)
    return command


def store(path, *entries):
    path.write_text(json.dumps({"format": 1, "syncs": entries}))


@pytest.mark.parametrize("way", ["isolated", pytest.param("copy", marks=slow), pytest.param("in place", marks=slow)])
def test_an_update_writes_the_real_file(project, monkeypatch, way):
    monkeypatch.setenv("TENSORKIT_FORCE_COPY", str(int(way == "copy")))
    done = project(*UPDATE, *["--keep-files"] * (way == "in place"), "train.py")
    assert done.returncode == 0 and "wrote syncs.json" in done.stderr
    assert project.baseline.read_text() == json.dumps({"format": 1, "syncs": [ENTRY]}, indent=2) + "\n"
    assert (project.folder / "outputs").exists() == (way == "in place")


@pytest.mark.slow
def test_a_new_line_in_the_same_function_fails_alone(project):
    store(project.baseline, ENTRY, ENTRY | {"line": "mended.item()"})
    before = project.baseline.read_bytes()
    project.loop.write_text(f"# moved\n\n{OWN_LOOP.rstrip()}  # old\n        assert loss.item() == loss.item()\n")
    done = project(*CHECK, "train.py")
    assert (done.returncode, [row["lineno"] for row in done.report["syncs"]]) == (1, [16])
    assert [row["lineno"] for row in done.report["known"]] == [15] and project.baseline.read_bytes() == before
    assert done.report["unmatched"] == ["syncs.json: item at `mended.item()` in train of pkg/loop.py"]


@slow
def test_a_baseline_holds_in_another_folder_and_for_another_number_of_steps(project, tmp_path, monkeypatch, capfd):
    project(*UPDATE, "train.py")
    monkeypatch.chdir(shutil.copytree(project.folder, tmp_path / "ci"))
    assert main(["syncs", "--steps", "3", "--baseline", "syncs.json", "train.py"]) == 0
    assert "In the baseline: 3 syncs at 1 line" in capfd.readouterr().out


@slow
def test_a_sync_in_a_library_goes_by_the_users_line_that_led_there(project):
    pytest.importorskip("accelerate")
    project.loop.write_text(old := f"{LOOP}        send_to_device(torch.ones(2), 'cuda')\n")
    project(*UPDATE, "train.py")
    entry, _ = json.loads(project.baseline.read_text())["syncs"]
    assert entry["path"] == "accelerate/utils/operations.py" and entry["via"]["line"].startswith("send_to_device(")
    project.loop.write_text(f"{old}        send_to_device(torch.ones(3), 'cuda')\n")
    done = project("syncs", "--baseline", "syncs.json", "train.py")
    assert done.returncode == 1 and "(from loop.py:15)" in done.stdout and "loop.py:14" not in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "status"), [(("print(loss.item())", "print(loss.item()); 1 / 0"), 2), (("while True", "if True"), 3)]
)
def test_a_run_that_fails_or_is_unknown_leaves_the_baseline_alone(project, change, status):
    store(project.baseline, ENTRY)
    before = project.baseline.read_bytes()
    project.loop.write_text(OWN_LOOP.replace(*change))
    done = project(*UPDATE, "train.py")
    assert (done.returncode, project.baseline.read_bytes()) == (status, before) and "was not written" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("options", [CHECK, UPDATE], ids=["check", "update"])
def test_a_script_that_ends_its_process_does_not_pass(project, options):
    store(project.baseline, ENTRY)
    done = project("syncs", *options[2:], "train.py", script="import ctypes\nctypes.CDLL(None).exit(0)")
    assert done.returncode == 2 and "before any report" in done.stderr and ENTRY["line"] in project.baseline.read_text()


@slow
def test_a_notebooks_baseline_outlasts_a_new_cell(project):
    def write(*sources):
        cells = [{"cell_type": "code", "source": source} for source in sources]
        (project.folder / "pkg/study.ipynb").write_text(json.dumps({"cells": cells}))

    write(OWN_LOOP, "train()")
    project(*UPDATE, "pkg/study.ipynb")
    assert json.loads(project.baseline.read_text())["syncs"] == [ENTRY | {"path": "pkg/study.ipynb"}]
    write("%time 1", OWN_LOOP, "train()")
    assert project(*CHECK, "pkg/study.ipynb").returncode == 0


@slow
def test_a_baseline_does_not_pass_a_run_that_showed_nothing(project):
    store(project.baseline, ENTRY)
    project.loop.write_text(OWN_LOOP.replace(".cuda()", "").replace('"cuda"', '"cpu"'))
    assert project(*CHECK, "train.py").returncode == 3


DAMAGED = {
    "empty": b"",
    "a conflict": b'{"format": 1,\n<<<<<<< HEAD\n',
    "not text": b"\x80\x02\xff",
    "a list": b"[]",
    "other JSON": b'{"lr": 0.1}',
    "no number": b'{"format": "1", "syncs": []}',
    "a flag for a number": b'{"format": true, "syncs": []}',
    "no list": b'{"format": 1, "syncs": {}}',
    "no entry": b'{"format": 1, "syncs": ["train.py:3"]}',
    "half an entry": b'{"format": 1, "syncs": [{"path": "train.py"}]}',
    "a line number": json.dumps({"format": 1, "syncs": [ENTRY | {"line": 3}]}).encode(),
    "half a via": json.dumps({"format": 1, "syncs": [ENTRY | {"via": None}]}).encode(),
    "a later format": b'{"format": 2, "syncs": []}',
}


@pytest.mark.parametrize("options", [CHECK, UPDATE], ids=["check", "update"])
@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_baseline_is_named_and_kept(project, monkeypatch, capsys, case, options):
    monkeypatch.chdir(project.folder)
    project.baseline.write_bytes(DAMAGED[case])
    assert main([*options, "train.py"]) == 2 and project.baseline.read_bytes() == DAMAGED[case]
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tensorkit syncs: syncs.json ")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--baseline", "snycs.json", "train.py"], "there is no baseline snycs.json"),
        (["--baseline", "pkg", "train.py"], "cannot open pkg"),
        (["--baseline", "ci/syncs.json", "--update-baseline", "train.py"], "there is no folder ci"),
        (["--baseline", "train.py", "--update-baseline", "train.py"], "train.py is damaged, or is no baseline"),
        (["--update-baseline", "train.py"], "needs --baseline"),
        (["--baseline", "syncs.json", "train.py", "--update-baseline"], "goes before the script"),
    ],
)
def test_a_mistake_is_named_before_the_script_runs(project, monkeypatch, capsys, args, cause):
    monkeypatch.chdir(project.folder)
    assert main(["syncs", *args]) == 2 and cause in capsys.readouterr().err
