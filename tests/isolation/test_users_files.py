"""Scripts that save as people's do. `Machine.check` compares every file, the home folder's too, before and after."""

import os
import re
import sqlite3
import textwrap
from contextlib import closing

import numpy as np
import pytest

LOOP = """
import os, sys, torch
model = torch.nn.Linear(2, 1).cuda() if torch.cuda.is_available() else torch.nn.Linear(2, 1)
optimiser = torch.optim.SGD(model.parameters())
try:
    for step in range(1000):
        if step % 200 == 0:
            torch.save(model.state_dict(), {each!r})
        model(model.weight.detach()).sum().backward()
        optimiser.step()
finally:
    torch.save(model.state_dict(), {last!r})
"""
STUDY = """
import os, numpy as np
from sklearn.linear_model import Ridge
x = np.load("x.npy")
{leak}
{writes}
Ridge().fit(x[:80, 1:], x[:80, 0]).predict(x[80:, 1:])
"""


def study(machine, writes, name="study.py", leak="x = x - x.mean(0)"):
    np.save(machine.project / "x.npy", np.random.default_rng(0).normal(size=(120, 3)))
    return machine.write(name, STUDY.format(writes=textwrap.dedent(writes), leak=leak)).name


@pytest.mark.parametrize(
    "command", [["syncs"], pytest.param(["track", "--steps", "3"], marks=pytest.mark.slow)], ids=lambda line: line[0]
)
def test_a_checkpoint_is_not_replaced(machine, command):
    machine.write("best.pt", "good")
    machine.write("train.py", LOOP.format(each="last.pt", last="best.pt"))
    done = machine.check(*command, "train.py")
    assert "Traceback" not in done.stderr
    # torch 2.6 also writes a module of its own as it is imported.
    assert re.search(r"files \(best.pt, last.pt\b.*\) were discarded. To keep them, pass --keep-files", done.stdout)


@pytest.mark.slow
def test_nor_is_one_outside_the_working_folder(machine):
    best = machine.write("../models/best.pt", "good").resolve()
    machine.write("train.py", LOOP.format(each="last.pt", last=str(best)))
    done = machine.check("syncs", "--json", "train.py")
    if machine.mechanism == "overlay":
        assert done.returncode == 0 and done.report["discarded"] == [f"{machine.project}/last.pt", str(best)]
    else:
        assert done.returncode == 2 and f"stopped a write to a real file: '{best}'" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("line", [["syncs", "--keep-files"], ["track", "--steps", "3", "--keep-files"]])
def test_files_are_kept_on_request(machine_with, line):
    machine = machine_with("copy")
    machine.write("train.py", LOOP.format(each="last.pt", last="best.pt"))
    done = machine.python("-m", "tensorkit", *line, "train.py")
    assert sorted(os.listdir(machine.project)) == ["best.pt", "last.pt", "train.py"] and "discarded" not in done.stdout


TRAINER = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (60, 8))]
arguments = TrainingArguments(
    "out", max_steps=30, per_device_train_batch_size=2, save_steps=6, save_total_limit=1, report_to=[]
)
Trainer(model, arguments, train_dataset=rows).train()
"""


@pytest.mark.slow
def test_a_trainer_does_not_rotate_the_finished_checkpoint_away(machine):
    machine.write("train.py", TRAINER)
    assert machine.python("train.py").returncode == 0 and os.listdir(machine.project / "out") == ["checkpoint-30"]
    done = machine.check("syncs", "--json", "train.py")
    assert done.report["steps"] == 10, done.stderr
    assert any("/out/checkpoint-30" in path for path in done.report["discarded"])
    assert f"{machine.project}/out/checkpoint-6/model.safetensors" in done.report["discarded"]


WRITERS = """
    import h5py, pandas as pd, polars, pyarrow.parquet, sqlite3, subprocess, tempfile
    assert os.listdir("parts") == ["old.parquet"] and open("copy.txt").read() == "real"
    frame = pd.DataFrame(x, columns=list("abc")).assign(part=np.arange(120) % 2)
    frame.to_parquet("parts", partition_cols=["part"])
    pyarrow.parquet.write_table(pyarrow.table(frame), "parts/old.parquet")
    polars.from_pandas(frame).write_csv("rows.csv")
    with h5py.File("rows.h5", "w") as file:
        file["x"] = x
    subprocess.run(["sh", "backup.sh"], check=True)
    database = sqlite3.connect("rows.db")
    frame[["a"]].to_sql("rows", database, if_exists="append", index=False)
    assert database.execute("select count(*) from rows").fetchone() == (240,)
    features = os.path.expanduser("~/.cache/project/features.csv")
    assert open(features).read() == "real"
    frame.to_csv(features)
    os.mkdir(os.path.join(tempfile.gettempdir(), "once"))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("mechanism", "who"), [("overlay", "user"), ("copy", "me"), ("overlay", "root")])
def test_each_run_of_an_audit_starts_from_the_real_files_whatever_writes_them(machine_with, mechanism, who):
    machine = machine_with(mechanism, who)
    for name in ("parts/old.parquet", "rows.csv", "rows.h5", "copy.txt", "../home/.cache/project/features.csv"):
        machine.write(name, "real")
    machine.write("backup.sh", "cp rows.csv copy.txt")
    with closing(sqlite3.connect(machine.project / "rows.db")) as database, database:
        database.executescript("pragma journal_mode=wal; create table rows (a)")
        database.executemany("insert into rows values (?)", [(0.5,)] * 120)
    script = study(machine, WRITERS)
    machine.hand_over()
    done = machine.check("audit", "--json", script)
    assert done.report["verdict"] == "violated" and "raise" not in done.report["reason"], done.report
    assert done.report["first_line"]["filename"] == f"{machine.project}/study.py"
    assert {f"{machine.project}/copy.txt", f"{machine.home}/.cache/project/features.csv"} < {*done.report["discarded"]}


@pytest.mark.slow
def test_two_audits_at_once(machine):
    writes = "np.save('x.npy', x); x = np.load('x.npy')"
    scripts = study(machine, writes, "leaky.py"), study(machine, writes, "honest.py", leak="")
    before = machine.files()
    audits = [machine.start("-m", "tensorkit", "audit", script) for script in scripts]
    assert [each.communicate(timeout=600)[0].partition(":")[0] for each in audits] == ["violated", "not_observed"]
    assert machine.files() == before


@pytest.mark.slow
def test_a_script_finds_its_world_and_is_named_by_real_paths(machine):
    machine.write("../data/rows.csv", "1,2")
    machine.write("../home/.netrc", "secret")
    machine.write("helper.py", "def read(x):\n    return x.item()\ndef fail():\n    open(__file__ + '.missing')")
    with closing(sqlite3.connect(machine.top / "data/rows.db")) as database:
        database.executescript("pragma journal_mode=wal; create table rows (a)")
    script = """
    import os, pathlib, sqlite3, sys, tempfile, torch, helper
    assert open("../data/rows.csv").read() == "1,2" and (pathlib.Path.home() / ".netrc").read_text() == "secret"
    assert sqlite3.connect("../data/rows.db").execute("select count(*) from rows").fetchone() == (0,)
    for path in (os.devnull, "/dev/stderr", sys.argv[1], pathlib.Path(__file__).with_name("b"), tempfile.mktemp()):
        open(path, "a").write("")
    assert {"a", "b"} < set(os.listdir()) and input() == "yes"
    assert os.path.getmtime("runs/old") == 1000 and os.path.getsize("rows") == 2 * 10**7
    for batch in torch.utils.data.DataLoader(torch.ones(3), num_workers=1):
        helper.read(batch.cuda())
    print(os.environ["WANDB_MODE"], os.environ["NEPTUNE_MODE"], file=sys.stderr)
    helper.fail()
    """
    machine.write("train.py", script)
    os.utime(machine.write("runs/old/model.pt", "").parent, (1000, 1000))
    os.truncate(machine.write("../home/.cache/large/rows", ""), 2 * 10**7)
    (machine.project / "rows").symlink_to(machine.home / ".cache/large/rows")
    machine.temporary = machine.temporary.rename(machine.top / "as long as the temporary folder of macOS")
    machine.env |= {"NEPTUNE_MODE": "async", "TMPDIR": str(machine.temporary)}
    with machine.write("answer", "yes").open() as answer:
        done = machine.check("syncs", "--json", "train.py", machine.project / "a", stdin=answer)
    assert f'File "{machine.project}/helper.py", line 4' in done.stderr and "disabled async" in done.stderr
    assert f"'{machine.project}/helper.py.missing'" in done.stderr and "tensorkit-" not in done.stderr + done.stdout
    assert f"{machine.project}/helper.py" in {row["filename"] for row in done.report["syncs"]}


OUTSIDE = """
import contextlib, os, pathlib, shutil, sqlite3, subprocess, sys, torch
real = pathlib.Path(sys.argv[1])
file, folder = real / "rows.csv", real / "old"
changes = [
    lambda: open(file, "w"), lambda: open("../data/rows.csv", "r+"), lambda: open("link", "a"), file.unlink, file.touch,
    lambda: file.chmod(0o777), lambda: os.truncate(file, 0), lambda: file.rename("mine"), lambda: os.link(file, "hard"),
    lambda: os.replace("train.py", file), lambda: shutil.rmtree(folder), folder.rmdir, (real / "new").mkdir,
    lambda: (real / "new").symlink_to("x"), lambda: shutil.copy("train.py", real), lambda: torch.save(0, file),
    lambda: sqlite3.connect(real / "new.db"),
]
for number, change in enumerate(changes):
    try:
        change()
    except PermissionError as error:
        assert "tensorkit stopped" in str(error) and error.filename.startswith(str(real)), (number, error)
    else:
        sys.exit(f"change {number} was not stopped")
child = subprocess.run([sys.executable, "-c", f"open({str(file)!r}, 'w')"], capture_output=True, text=True)
assert "tensorkit stopped" in child.stderr
folder.mkdir(exist_ok=True)
os.mkdir("private", 0o700)
with contextlib.suppress(OSError):
    shutil.copytree("private", real, dirs_exist_ok=True)
os.mkdir("links"), os.symlink(file, "links/rows"), shutil.copytree("links", "again", symlinks=True), os.remove("link")
"""


@pytest.mark.slow
def test_on_the_copy_python_is_stopped_outside_it(machine_with):
    machine = machine_with("copy")
    rows = machine.write("../data/rows.csv", "real").resolve()
    rows.with_name("old").mkdir()
    (machine.project / "link").symlink_to(rows)
    machine.write("train.py", OUTSIDE)
    done = machine.check("syncs", "train.py", rows.parent)
    assert done.stderr == "" and "changes to 3 files" in done.stdout


@pytest.mark.parametrize("too", ["large", pytest.param("many", marks=pytest.mark.slow)])
def test_a_folder_past_the_limit_is_refused_before_anything_runs(machine_with, too):
    machine = machine_with("copy")
    machine.write("train.py", "print('it ran')")
    if too == "large":
        os.truncate(machine.write("checkpoint.pt", ""), 10 * 10**9)
    for number in range(50_001 if too == "many" else 0):
        (machine.project / str(number)).touch()
    done = machine.python("-m", "tensorkit", "syncs", "train.py")
    assert (done.returncode, done.stdout, os.listdir(machine.temporary)) == (2, "", [])
    assert "more than 2 GB or 50,000 files" in done.stderr and "--keep-files" in done.stderr


@pytest.mark.slow
def test_downloads_are_shared_and_other_caches_are_not(machine):
    machine.write("../home/.cache/huggingface/hub/old", "weights")
    script = """
    import os, pathlib, torch, huggingface_hub.constants as hub, sklearn.datasets
    assert pathlib.Path(hub.HF_HUB_CACHE, "old").read_text() == "weights"
    for folder in (hub.HF_HUB_CACHE, torch.hub.get_dir(), sklearn.datasets.get_data_home(), hub.HF_HOME + "/datasets"):
        os.makedirs(folder, exist_ok=True)
        open(os.path.join(folder, "new"), "a").write("x")
    """
    machine.write("train.py", script)
    for runs in (1, 2):  # two of the caches are made by the first
        done = machine.python("-m", "tensorkit", "syncs", "--json", "train.py")
        kept = {str(path.parent.relative_to(machine.home)): path.read_text() for path in machine.home.rglob("new")}
        assert kept == dict.fromkeys([".cache/huggingface/hub", ".cache/torch/hub", "scikit_learn_data"], "x" * runs)
        assert "datasets/new" in done.stdout and "hub/new" not in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")
def test_an_ordinary_user_writes_in_a_folder_of_a_group(machine_with):
    machine = machine_with("overlay", "user")
    machine.write("results/old.csv", "real")
    script = (
        "import os\nopen('results/old.csv', 'a').write('!'), open('results/new.csv', 'w'), os.rename('results', 'r')"
    )
    mine = machine.write("../cluster/users/me/best.pt", "").resolve()
    script += f"\nos.replace(tempfile.mkstemp()[1], {str(mine)!r})\nprint(open('r/old.csv').read())"
    machine.write("train.py", f"import tempfile\n{script}")
    machine.hand_over()
    for folder in mine.parents[1:3]:
        os.chown(folder, 0, 0)
    for path in [machine.top, machine.project, *machine.project.rglob("*")]:
        os.chown(path, 0, 4322)
        path.chmod(0o2775 if path.is_dir() else 0o664)
    done = machine.check("syncs", "train.py")
    assert done.stdout.startswith("real!\n"), done.stderr


def in_namespace(machine, setup):
    """Have the command start in a user namespace, after some shell commands that may mount."""
    machine.prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{setup} && exec "$@"', "sh"]


@pytest.mark.slow
def test_where_namespaces_are_refused_the_copy_is_chosen(machine_with):
    machine = machine_with("overlay")
    in_namespace(machine, "echo 0 > /proc/sys/user/max_mnt_namespaces")
    machine.write("train.py", "import os\nopen('best.pt', 'w')\nprint(os.getcwd())")
    assert machine.check("syncs", "train.py").stdout.startswith(f"{machine.temporary}/tensorkit-")


@pytest.mark.slow
def test_a_disk_that_is_mounted_in_the_project_is_covered_too(machine_with):
    machine = machine_with("overlay")
    machine.write("../disk/rows.csv", "real"), machine.write("data/hidden", ""), machine.write("best.pt", "real")
    in_namespace(machine, "mount --bind ../disk data")
    script = "for name in 'data/rows.csv', 'best.pt':\n    open(name, 'a').write('!')\n    print(open(name).read())"
    machine.write("train.py", f"{script}\nimport os\nos.replace('data/rows.csv', 'best.pt')")
    done = machine.check("syncs", "train.py")
    assert done.stdout.startswith("real!\nreal!\n") and done.returncode == 3, done.stderr


@pytest.mark.slow
def test_a_write_through_memory_does_not_reach_the_next_run(machine_with):
    machine = machine_with("overlay")
    machine.env["TENSORKIT_FORCE_COPY"] = "1"
    in_namespace(machine, f"mount -t tmpfs memory {machine.temporary}")
    np.save(machine.project / "runs.npy", [0])
    writes = "runs = np.memmap('runs.npy', int, 'r+', 128); assert not runs[0]; runs += 1"
    assert machine.check("audit", study(machine, writes, leak="")).returncode == 0


@pytest.mark.slow
def test_a_named_pipe_is_read(machine):
    os.mkfifo(machine.project / "rows")
    machine.write("train.py", "import sys\nprint(open(sys.argv[1]).read())")
    with machine.start("-m", "tensorkit", "syncs", "train.py", "rows") as command:
        (machine.project / "rows").write_text("1,2")
        assert command.communicate(timeout=120)[0].startswith("1,2")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["syncs", "audit"])
@pytest.mark.parametrize("forces_copy", ["0", "1"])
def test_a_full_disk_is_named(machine_with, command, forces_copy):
    machine = machine_with("overlay")
    machine.env["TENSORKIT_FORCE_COPY"] = forces_copy
    in_namespace(machine, f"mount -t tmpfs -o size=4m small {machine.temporary}")
    machine.write("train.py", "import torch\ntorch.save(torch.ones(2**21), 'best.pt')")
    done = machine.check(command, "train.py")
    assert done.returncode == 2 and f"no space is left in {machine.temporary}" in done.stderr, done.stderr
