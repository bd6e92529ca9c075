"""What the command promises whatever it checks: the script's view, errors, output and exit status."""

import json
import textwrap

import pytest
import torch

from tensorkit import save_provenance, track_provenance
from tensorkit.cli.main import main

LOOP = """
import torch
from torch.utils.data import DataLoader
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(2, 1).to(device)
optimiser = torch.optim.SGD(model.parameters())
def train(loader, model=model, optimiser=optimiser):
    for x in loader:
        loss = model(x.to(device, non_blocking=True)).sum()
        loss.backward()
        optimiser.step()
    return loss
train_set, test_set = torch.ones(4, 2), torch.ones(3, 2)
"""


@pytest.mark.parametrize("name", ["syncs", "track", "audit", "seen"])
def test_each_help_has_an_example(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"example:\n  tensorkit {name} " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "required"),
        (["synks", "train.py"], "invalid choice"),
        (["syncs"], "required"),
        (["syncs", "--steps", "-1", "train.py"], "number of steps"),
        (["syncs", "--step", "1", "train.py"], "--step"),
        (["syncs", "--allow", "log", __file__], "--allow 'log' can match no"),
        (["track", "missing\x1b[2J.py"], r"missing\x1b[2J.py: No such file"),
        (["track", __file__, "--held-out", "test"], "goes before the script"),
        (["audit", "."], "directory"),
        (["seen", "no such runs"], "no such runs"),
    ],
)
def test_a_mistake_gets_one_line(args, cause, capsys):
    try:
        status = main(args)
    except SystemExit as leaving:
        status = leaving.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 2 and cause in line


@pytest.mark.slow
def test_a_script_sees_what_it_would_under_python(command):
    (command.folder / "helper.py").write_text("SIZE = 3")
    script = """
    import os, sys, torch, helper
    class Rows(torch.utils.data.Dataset):
        def __len__(self): return helper.SIZE
        def __getitem__(self, index): return torch.ones(2)
    if __name__ == "__main__":
        loader = torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn")
        print(sys.argv, len(list(loader)), os.path.basename(sys.path[0]), flush=True)
        os.system("echo from a child")
    """
    done = command("track", "--json", "train.py", "--json", "--", "a b", script=script)
    assert "['train.py', '--json', '--', 'a b'] 3 my project\nfrom a child" in done.stderr
    assert done.report["loaders"][0]["batches"] == 3


@pytest.mark.slow
def test_a_failure_keeps_its_traceback_and_what_was_found(command):
    done = command("syncs", "train.py", script=LOOP + "for _ in range(2): train(train_set).item()\n1 / 0")
    assert done.returncode == 2 and "train.py:14  item  2" in done.stdout
    assert done.stderr.count("File ") == 1 and "ZeroDivisionError" in done.stderr


@pytest.mark.slow
def test_a_loop_without_syncs_passes_and_is_stopped(command):
    script = LOOP + "while True:\n    try: train(train_set)\n    except Exception: pass"
    done = command("syncs", "--json", "--steps", "6", "train.py", script=script)
    assert (done.returncode, done.report["steps"], done.report["syncs"]) == (0, 6, [])
    assert [row["lineno"] for row in done.report["once"]] == [5]


TRACKED = {
    "a name in a dict": ("loaders = {'test': DataLoader(test_set)}\ntrain(loaders['test'])", "test", 1),
    "a misspelt name": ("test_loader = DataLoader(test_set)\ntrain(test_loader)", "tset_loader", 3),
    "a second loader on the same data": (
        "train(DataLoader(test_set))\ntest_loader = DataLoader(test_set)\n[model(x) for x in test_loader]",
        "test_loader",
        1,
    ),
    "two samplers on one dataset": (
        "a, b = DataLoader(train_set, sampler=[0, 1]), DataLoader(train_set, sampler=[2])\n"
        "train(a)\n[model(x) for x in b]",
        "b",
        0,
    ),
    "one variable used twice": (
        "loader = DataLoader(train_set)\ntrain(loader)\nloader = DataLoader(test_set)\n[model(x) for x in loader]",
        "test_set",
        0,
    ),
    "weights that are saved and loaded again": (
        "held = DataLoader(test_set)\ntrain(held)\ntorch.save(model.state_dict(), 'w.pt')\n"
        "model.load_state_dict(torch.load('w.pt'))",
        "held",
        1,
    ),
    "features that are saved and trained on": (
        "held = DataLoader(test_set)\ntorch.save([x * 2 for x in held], 'x.pt')\ntrain(torch.load('x.pt'))",
        "held",
        3,
    ),
    "a local model with no optimiser": (
        "def fit(loader):\n    net = torch.nn.Linear(2, 1)\n    for x in loader:\n"
        "        net.weight.data -= x\nheld = DataLoader(test_set)\nfit(held)",
        "held",
        1,
    ),
    "joined to the training set": (
        "train(DataLoader(torch.utils.data.ConcatDataset([train_set, test_set])))\n"
        "held = DataLoader(test_set)\n[model(x) for x in held]",
        "held",
        1,
    ),
    "the whole of what was split": (
        "_, part = torch.utils.data.random_split(train_set, [0.5, 0.5])\ntrain(DataLoader(train_set))\n"
        "held = DataLoader(part)\n[model(x) for x in held]",
        "part",
        1,
    ),
    "two subsets of one dataset": (
        "a, b = map(DataLoader, torch.utils.data.random_split(train_set, [0.5, 0.5]))\ntrain(a)\n[model(x) for x in b]",
        "b",
        0,
    ),
    "a script that fails": (
        "train(DataLoader(train_set))\nheld = DataLoader(test_set)\n[model(x) for x in held]\nraise SystemExit(7)",
        "held",
        2,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", TRACKED)
def test_track_is_never_falsely_clean_and_accuses_no_honest_script(command, case):
    ending, name, status = TRACKED[case]
    done = command("track", "--json", "--held-out", name, "train.py", script=LOOP + ending)
    assert done.returncode == status and done.report["ok"] == (status == 0), done.report["reason"]


@pytest.mark.slow
def test_audit_gives_the_line_of_a_leak_in_a_notebook(command):
    code = """
    from sklearn import datasets, linear_model, model_selection
    X, y = datasets.load_diabetes(return_X_y=True)
    X = X - X.mean(0)
    a, b, c, d = model_selection.train_test_split(X, y, random_state=0)
    print(linear_model.Ridge().fit(a, c).score(b, d))
    """
    cells = [{"cell_type": "code", "source": textwrap.dedent(code).strip()}]
    (command.folder / "my analysis.ipynb").write_text(json.dumps({"cells": cells}))
    done = command("audit", "--json", "my analysis.ipynb")
    assert (done.returncode, done.report["first_line"]["lineno"]) == (1, 3)


@pytest.fixture
def seen(tmp_path, capfd):
    for name, labels in {"a": {"wiki", "x\n\x1b[2J", ("id", 1)}, "b/c": {("id", 7)}}.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "model.safetensors").touch()
        save_provenance(track_provenance(torch.nn.Linear(1, 1), labels), tmp_path / name)
    (tmp_path / "a/config.json").write_text("[1]")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    return lambda *label: (main(["seen", str(tmp_path), *label]), capfd.readouterr().out)


def test_seen_lists_each_record_once_as_text(seen):
    status, text = seen()
    assert status == 0 and text.count("provenance.json") == 2 and r"x\n\x1b[2J" in text and "\x1b" not in text


def test_seen_finds_a_pair_and_rules_out_what_is_absent(seen):
    status, text = seen("id=7")
    assert status == 1 and text.count("provenance.json") == 1 and "b/c" in text
    assert seen("id=70")[0] == 0 and seen("('id', 7)")[0] == 1


@pytest.mark.parametrize("file", ["a/provenance.json", "b/last.ckpt", "b/checkpoint.pth.tar"])
def test_a_damaged_or_missing_record_rules_nothing_out(seen, tmp_path, file):
    (tmp_path / file).write_text("")
    status, text = seen("id=70")
    assert status == 3 and file in text and seen("id=7")[0] == 1
