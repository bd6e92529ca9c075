"""`-m`, for each command that runs a program, and `track --pretend-gpu`."""

import subprocess
import sys
import textwrap

import pytest

from tensorkit.cli.main import main

slow = pytest.mark.slow
TRAIN = """\
import torch
from torch.utils.data import DataLoader
from . import SIZE
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(SIZE, 1).to(device)
optimiser = torch.optim.SGD(model.parameters())
train_loader, val_loader = DataLoader(torch.randn(4, SIZE)), DataLoader(torch.randn(3, SIZE))
for x in [*train_loader, *val_loader]:
    model(x.to(device)).sum().backward()
    optimiser.step()
"""


@pytest.fixture
def package(command):
    def write(name, source):
        path = command.folder / "pkg" / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text(textwrap.dedent(source))

    write("__init__.py", "SIZE = 2")
    return write


@pytest.mark.parametrize("name", ["pkg.jobs.show", pytest.param("pkg.jobs", marks=slow)])
@pytest.mark.parametrize("options", [[], pytest.param(["--steps", "5"], marks=slow)], ids=["in place", "isolated"])
def test_a_module_sees_what_it_would_under_python(command, package, name, options):
    source = """
    import os, sys
    from .. import SIZE
    print(__name__, __package__, __spec__.name, sys.argv[1:], sys.argv[0] == __file__, os.path.relpath(__file__))
    print(os.path.samefile(sys.path[0], "."), __spec__.name in sys.modules)
    """
    package("jobs/show.py", source)  # in a namespace package
    package("jobs/__main__.py", source)
    line = ["-m", name, "--lr", "0.1", "-m", "x"]
    plain = subprocess.run([sys.executable, *line], cwd=command.folder, capture_output=True, text=True, check=True)
    assert command("track", *options, *line).stdout.startswith(plain.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("copies", ["0", "1"])
def test_syncs_names_the_real_file_of_a_module(command, package, monkeypatch, copies):
    monkeypatch.setenv("TENSORKIT_FORCE_COPY", copies)
    package("train.py", TRAIN)
    done = command("syncs", "--json", "-m", "pkg.train")
    found = [(row["filename"], row["lineno"]) for row in done.report["syncs"]]
    assert (done.returncode, found) == (1, [(str(command.folder / "pkg/train.py"), 9)])


@slow
def test_a_modules_workers_can_be_spawned(command, package):
    source = """
    import torch
    from . import SIZE
    class Rows(torch.utils.data.Dataset):
        def __len__(self): return SIZE
        def __getitem__(self, index): return torch.ones(2)
    if __name__ == "__main__":
        list(torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn"))
    """
    package("train.py", source)
    assert command("track", "--json", "-m", "pkg.train").report["loaders"][0]["batches"] == 2


@slow
@pytest.mark.parametrize("copies", ["0", "1"])
def test_audit_gives_the_line_of_a_leak_in_a_module(command, package, monkeypatch, copies):
    monkeypatch.setenv("TENSORKIT_FORCE_COPY", copies)
    source = """\
    from sklearn import datasets, linear_model, model_selection
    from . import SIZE
    X, y = datasets.load_diabetes(return_X_y=True)
    X = X - X.mean(0)
    a, b, c, d = model_selection.train_test_split(X, y, random_state=SIZE)
    print(linear_model.Ridge().fit(a, c).score(b, d))
    """
    package("study.py", source)
    done = command("audit", "--json", "-m", "pkg.study")
    assert (done.returncode, done.report["first_line"]["lineno"]) == (1, 4)


@slow
@pytest.mark.parametrize("file", ["__init__.py", "train.py"])
def test_an_error_in_a_module_or_its_package_has_its_line(command, package, file):
    package("train.py", "")
    package(file, "\n1 / 0")
    done = command("syncs", "-m", "pkg.train")
    assert done.returncode == 2 and done.stderr.count("File ") == 1 and f'{file}", line 2' in done.stderr


@pytest.mark.parametrize("name", ["syncs", "track", "audit"])
@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ("pkg.trian", "no module named 'pkg.trian'"),
        ("pkg", "no module named 'pkg.__main__'"),
        ("pkg/train.py", "and not a file"),
        (".train", "no module named"),
        ("sys", "no Python source"),
    ],
)
def test_a_module_that_cannot_run_is_named(command, package, monkeypatch, capsys, name, module, cause):
    monkeypatch.chdir(command.folder)
    assert main([name, "-m", module]) == 2 and cause in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("keeps", [False, True])
def test_track_follows_a_script_that_needs_a_gpu(command, package, keeps):
    package("train.py", TRAIN.replace(".to(device)", ".cuda()") + "torch.save(model.state_dict(), 'last.pt')")
    options = ["--pretend-gpu", "--held-out", "val_loader", *["--keep-files"] * keeps]
    done = command("track", "--json", *options, "-m", "pkg.train")
    assert (done.returncode, done.report["steps"]) == (1, 7) and "val_loader reached model" in done.report["reason"]
    assert (command.folder / "last.pt").exists() == keeps == (not done.report["discarded"])


@pytest.mark.parametrize(
    ("options", "ending", "status", "verdict"),
    [
        (["track", "--held-out", "val_loader"], 0, 1, "tainted"),
        pytest.param(["syncs", "--keep-files"], 0, 1, "found", marks=slow),
        pytest.param(["syncs"], 0, 1, "found", marks=slow),
        pytest.param(["track"], 5, 2, "unknown", marks=slow),
    ],
)
def test_a_script_that_ends_its_process_gets_its_report(command, options, ending, status, verdict):
    script = TRAIN.replace("from . import SIZE", "import os; SIZE = 2").replace(
        "(4, SIZE))", "(4, SIZE), num_workers=1)"
    )
    done = command(*options, "--json", "train.py", script=f"{script}os._exit(status={ending})")
    assert (done.returncode, done.report["verdict"]) == (status, verdict)
