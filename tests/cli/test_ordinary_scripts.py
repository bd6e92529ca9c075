"""Three scripts as people write them, unchanged, with each report checked line by line."""

import pickletools
import re
import zipfile
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"
PLAIN, HUGGING_FACE, LIGHTNING = (SCRIPTS / f"{name}.py" for name in ("plain", "hugging_face", "with_lightning"))
slow = pytest.mark.slow


def marked(script, mark):
    """The line and the op of each comment such as `# syncs: item`."""
    lines = enumerate(script.read_text().splitlines(), 1)
    return {(number, found[1]) for number, line in lines if (found := re.search(rf"# {mark}:? ?(\w*)$", line))}


def own(rows, script):
    return {(row["lineno"], row["op"]) for row in rows if row["filename"] == str(script)}


def reached(done):
    return {(row["model"], row["loader"], row["part"]) for row in done.report["reached"]}


@pytest.mark.slow
@pytest.mark.parametrize("script", [PLAIN, HUGGING_FACE, LIGHTNING], ids=lambda path: path.stem)
def test_syncs_names_the_marked_lines_and_no_others(command, script):
    done = command("syncs", "--json", script)
    assert done.returncode == 1, done.stderr
    assert own(done.report["syncs"], script) == marked(script, "syncs")
    assert own(done.report["once"], script) == marked(script, "once")
    for row in (row for row in done.report["syncs"] if row["filename"] != str(script)):
        assert row["via"][0] == str(script) and "--allow" in row["remedy"]
        assert "has_len_all_ranks" not in row["remedy"]  # Lightning's set-up


@slow
@pytest.mark.parametrize(
    "args",
    [["val_loader", PLAIN], ["get_eval_dataloader", HUGGING_FACE], ["val_dataloader", LIGHTNING]],
    ids=lambda args: args[1].stem,
)
def test_an_honest_script_is_clean_on_the_pretend_gpu_too(command, args):
    done = command("track", "--json", "--pretend-gpu", "--held-out", *args)
    assert (done.returncode, len(reached(done)), list(command.folder.iterdir())) == (0, 1, []), done.report["reason"]


@pytest.mark.slow
def test_an_honest_loop_is_clean_and_its_checkpoint_needs_no_tensorkit(command):
    done = command("track", "--json", "--held-out", "val_loader", PLAIN)
    assert (done.returncode, reached(done)) == (0, {("model", "train_loader", "parameters")})
    with zipfile.ZipFile(command.folder / "last.pt") as archive:
        words = [str(argument) for _, argument, _ in pickletools.genops(archive.read("last/data.pkl"))]
    assert "head.weight" in words and not any("tensorkit" in word for word in words)


@pytest.mark.slow
def test_a_forgotten_eval_is_named_at_its_line(command):
    done = command("track", "--held-out", "val_set", PLAIN, "--forget", "--epochs", "2", "--workers", "1")
    ((line, _),) = marked(PLAIN, "unevaluated")
    assert done.returncode == 1
    assert f"tainted: val_loader reached model through plain.py:{line}, which runs it in training mode" in done.stdout


@slow
def test_a_score_that_is_read_between_epochs_is_a_doubt_until_it_is_allowed(command):
    done = command("track", "--held-out", "val_loader", PLAIN, "--epochs", "2")
    assert done.returncode == 3 and "in __main__.evaluate" in done.stdout and "--allow" in done.stdout
    allowed = command("track", "--held-out", "val_loader", "--allow", "*.evaluate", PLAIN, "--epochs", "2")
    assert allowed.returncode == 0


@pytest.mark.parametrize(
    ("args", "status", "word"),
    [
        (["get_eval_dataloader", HUGGING_FACE], 0, "reached no model"),
        (["val_dataloader", LIGHTNING], 0, "reached no model"),
        pytest.param(["eval_rows", HUGGING_FACE, "--best"], 3, "load_best_model_at_end", marks=slow),
        pytest.param(["val_dataloader", LIGHTNING, "--early"], 3, "EarlyStopping", marks=slow),
    ],
)
@pytest.mark.slow
def test_a_trainer_is_clean_unless_its_scores_steer_it(command, args, status, word):
    done = command("track", "--json", "--held-out", *args)
    names = ("model", "get_train_dataloader") if args[1] == HUGGING_FACE else ("Classifier", "train_dataloader")
    assert (done.returncode, reached(done)) == (status, {(*names, "parameters")})
    assert word in done.report["reason"]
