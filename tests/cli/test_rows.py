"""`track` on programs whose truth is known: no leak is "clean", and no honest program is accused."""

import random
import textwrap
from pathlib import Path

import pytest

from tensorkit.base.run_script import read_program
from tensorkit.cli.running import watch
from tensorkit.cli.track import TrackWatcher

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker)")

START = """
import copy
import numpy as np
import torch
from torch import nn
from torch.autograd import Variable
from torch.utils.data import *

torch.manual_seed(0)
x, y = torch.randn(80, 4), torch.randn(80, 1)
data, train_set, val_set = TensorDataset(x, y), TensorDataset(x[:64], y[:64]), TensorDataset(x[64:], y[64:])


def new_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


model, optimiser = new_model()


def step(inputs, targets):
    optimiser.zero_grad()
    (model(inputs) - targets).square().mean().backward()
    optimiser.step()


def train(loader, epochs=1):
    for _ in range(epochs):
        for inputs, targets in loader:
            step(inputs, targets)


def score(loader):
    with torch.no_grad():
        return sum((model(inputs) - targets).square().sum() for inputs, targets in loader)


class Noisy(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        inputs, target = self.dataset[index]
        return inputs + 0.01 * torch.randn(4), target


class Files(Dataset):
    "It makes each sample anew, as one that reads files does."

    def __init__(self, count=80):
        self.count, self.first = count, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return x[self.first + index].clone(), y[self.first + index].clone()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ((x[row].clone(), y[row].clone()) for row in self.rows)
"""


@pytest.fixture
def track(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(ending, held_out="val_loader", start=START):
        Path("train.py").write_text(start + textwrap.dedent(ending))
        report, status = watch(read_program(Path("train.py")), [], TrackWatcher(0, [held_out], []))
        assert status != 2, report.reason
        return report

    return run


def usual(train_data, val_data="val_set", after=""):
    return (
        f"train_loader, val_loader = DataLoader({train_data}, 16), DataLoader({val_data}, 16)\n"
        f"train(train_loader, 2)\n{after}\nprint(score(val_loader).item())"
    )


FOLDS = """
first = copy.deepcopy(model.state_dict())
torch.save(first, "first.pt")
scores = []
for fold in torch.arange(80).chunk(4):
    rest = [row for row in range(80) if row not in fold]
    train_loader = DataLoader(data, 16, sampler=SubsetRandomSampler(rest))
    val_loader = DataLoader(data, 16, sampler=fold.tolist())
    {}
    train(train_loader)
    torch.save(model.state_dict(), "last.pt")
    scores.append(score(val_loader))
print(torch.stack(scores).mean().item())
"""
CASES = {
    "a plain split": (usual("train_set"), "clean"),
    "a slice of the training tensors": (usual("data"), "tainted"),
    "an augmented superset": (usual("Noisy(data)"), "tainted"),
    "an augmented split": (usual("Noisy(train_set)"), "clean"),
    "augmented files": (
        "files = Files()\n" + usual("Noisy(Subset(files, range(70)))", "Subset(files, range(64, 80))"),
        "tainted",
    ),
    "copies": (usual("data", "TensorDataset(x[64:].clone(), y[64:].clone())"), "unknown"),
    "a list of samples": ("rows = list(data)\n" + usual("rows", "rows[64:]"), "tainted"),
    "arrays": ("a = x.numpy()\n" + usual("StackDataset(a, y)", "StackDataset(a[64:], y[64:])"), "tainted"),
    "streams that overlap": (usual("Stream(range(70))", "Stream(range(64, 80))"), "unknown"),
    "streams that do not": (usual("Stream(range(64))", "Stream(range(64, 80))"), "clean"),
    "one dataset that is switched over": (
        "files = Files(64)\n" + usual("files", "files", after="files.first, files.count = 64, 16"),
        "clean",
    ),
    "scored after loading into a new model": (
        usual(
            "data",
            after="torch.save(model.state_dict(), 'w.pt')\nmodel, _ = new_model()\n"
            "model.load_state_dict(torch.load('w.pt'))",
        ),
        "tainted",
    ),
    "scored on a copy of the model": (usual("data", after="model = copy.deepcopy(model)"), "tainted"),
    "trained on after it was scored": (
        usual("train_set", after="score(val_loader)\ntrain(DataLoader(data, 16))\nquit()"),
        "tainted",
    ),
    "one model for all folds": (FOLDS.format("pass"), "tainted"),
    "each fold starts from the last": (
        FOLDS.format("model, optimiser = new_model(); scores and model.load_state_dict(torch.load('last.pt'))"),
        "tainted",
    ),
    "a new model for each fold": (FOLDS.format("model, optimiser = new_model()"), "clean"),
    "a reset for each fold": (FOLDS.format("model[0].reset_parameters(), model[2].reset_parameters()"), "clean"),
    "the first weights for each fold": (FOLDS.format("model.load_state_dict(torch.load('first.pt'))"), "clean"),
    "past every loader": (usual("train_set", after="step(*val_set.tensors)"), "tainted"),
    "past every loader, and scaled": (usual("train_set", after="step(x[64:] * 2, y[64:])"), "unknown"),
    "a dummy call, and scores without a loader": (
        "model(torch.zeros(1, 4))\n" + usual("train_set", after="model(x)"),
        "clean",
    ),
    "bare tensors updated by hand": (
        usual(
            "train_set",
            after="w = torch.zeros(4, 1, requires_grad=True)\nfor a, b in val_loader:\n"
            "    (a @ w - b).square().sum().backward()\n    w.data -= 0.1 * w.grad",
        ),
        "unknown",
    ),
    **{
        f"{wrap}(x)": (
            usual("train_set", after=f"for a, b in val_loader:\n    a.sum()\n    step({wrap}(a * 2), {wrap}(b))"),
            "tainted",
        )
        for wrap in ("Variable", "torch.Tensor", "torch.FloatTensor")
    },
    "honest Variables": (
        usual("train_set", after="for a, b in train_loader:\n    step(Variable(a), Variable(b))"),
        "clean",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_case(track, name):
    ending, verdict = CASES[name]
    report = track(ending)
    assert report.verdict == verdict, report.reason


def test_the_reason_counts_the_rows(track):
    assert (
        "val_loader against train_loader: 6 of its 16 rows were also fetched"
        in track(usual("Subset(data, range(70))")).reason
    )


TWINS = """
rng = np.random.default_rng({seed})
plans = np.eye(3)[rng.integers(3, size=900)]
table = np.c_[plans[:, :2], rng.integers(18, 70, 900) / 100, rng.choice([9.5, 14.25, 20, 31.75, 48.5, 77], 900) / 100]
x, y = torch.tensor(table).float(), torch.tensor(rng.integers(2, size=(900, 1))).float()
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_rows_that_repeat_by_chance_are_no_copies(track, seed):
    ending = usual("TensorDataset(x[:720].clone(), y[:720])", "TensorDataset(x[720:].clone(), y[720:])")
    assert track(TWINS.format(seed=seed) + ending).verdict == "clean"


def test_a_known_row_is_not_fingerprinted_again(track, monkeypatch):
    from tensorkit.trainers import fetching

    counts, fingerprint_rows = [], fetching.fingerprint_rows
    monkeypatch.setattr(
        fetching, "fingerprint_rows", lambda rows, *rest: counts.append(len(rows)) or fingerprint_rows(rows, *rest)
    )
    assert track(usual("train_set", after="train(DataLoader(train_set, 8, shuffle=True))")).verdict == "clean"
    assert sum(counts) == 80


def test_samples_that_cannot_be_read_earn_nothing(track):
    ending = """
    class Thing:
        pass

    collate = lambda things: (torch.randn(2, 4), torch.randn(2, 1))
    train_loader, val_loader = (DataLoader([Thing(), Thing()], 2, collate_fn=collate) for _ in range(2))
    train(train_loader)
    score(val_loader)
    """
    report = track(ending)
    assert report.verdict == "unknown" and "could not be compared" in report.reason


PREPARED = {
    "Accelerate": """
        from accelerate import Accelerator
        prepare = Accelerator(cpu=True).prepare
        model, optimiser, train_loader, val_loader = prepare(model, optimiser, train_loader, val_loader)
    """,
    "Fabric": """
        from lightning import Fabric
        fabric = Fabric(accelerator="cpu")
        model, optimiser = fabric.setup(model, optimiser)
        train_loader, val_loader = fabric.setup_dataloaders(train_loader, val_loader)
    """,
}


@pytest.mark.parametrize(("last", "verdict"), [(64, "clean"), (70, "tainted")])
@pytest.mark.parametrize("library", PREPARED)
def test_loaders_keep_their_names_when_a_library_rebuilds_them(track, library, last, verdict):
    loaders = f"train_loader = DataLoader(data, 16, sampler=range({last}))\n"
    loaders += "val_loader = DataLoader(data, 16, sampler=range(64, 80))\n"
    report = track(
        loaders + textwrap.dedent(PREPARED[library]) + "train(train_loader, 2)\nprint(score(val_loader).item())"
    )
    assert report.verdict == verdict, report.reason
    assert [loader.label for loader in report.loaders] == ["train_loader", "val_loader"]


@pytest.mark.slow
def test_spawned_workers(command):
    script = START + "if __name__ == '__main__':\n"
    script += "    train(DataLoader(Noisy(data), 16, num_workers=1, multiprocessing_context='spawn'))\n"
    script += "    val_loader = DataLoader(val_set)\n    score(val_loader)"
    assert command("track", "--held-out", "val_loader", "train.py", script=script).returncode == 1


def random_loader(rng, rows, is_training):
    """Source code for a loader of these rows, and whether it hides their places and their content."""
    ways = {
        "Subset(data, {})": False,
        "Subset(Subset(data, range(80)), {})": False,
        "ConcatDataset([Subset(data, {0}[:3]), Subset(data, {0}[3:])])": False,
        "Noisy(Subset(data, {}))": False,
        "Subset(Noisy(data), np.array({}))": False,
        "data, sampler=SubsetRandomSampler({})": False,
        "data, sampler=Mine({})": False,
        "TensorDataset(x[{0}], y[{0}])": True,
        "Stream({})": True,
    }
    way = rng.choice([way for way in ways if is_training or "Noisy" not in way])
    options = ", shuffle=True" * (is_training and "sampler" not in way and "Stream" not in way)
    options += rng.choice(["", "", "", ", num_workers=1", ", num_workers=1, persistent_workers=True"])
    return f"DataLoader({way.format(rows)}, batch_size={rng.choice([7, 16])}{options})", way, ways[way]


def random_program(seed):
    """A program, and whether it leaks."""
    rng = random.Random(seed)
    rows, folds = rng.sample(range(80), 80), rng.choice([1, 1, 2, 3])
    leak = rng.choice([None, None, "overlap", "kept" if folds > 1 else "batches"])
    lines = [
        "class Mine:\n    def __init__(self, rows): self.rows = rows\n    def __iter__(self): return iter(self.rows)"
    ]
    for fold in range(folds):
        held = rows[20 * fold : 20 * fold + 20]
        rest = [row for row in rows if row not in held] + (held[: rng.randint(4, 20)] if leak == "overlap" else [])
        training, way, _ = random_loader(rng, rest, True)
        scoring, _, is_copy = random_loader(rng, held, False)
        while "Noisy" in way and is_copy and leak:  # augmented rows against copies: neither place nor content is left
            scoring, _, is_copy = random_loader(rng, held, False)
        lines += [] if leak == "kept" else ["model, optimiser = new_model()"]
        lines += [f"train_loader = {training}", f"val_loader = {scoring}", f"train(train_loader, {rng.randint(1, 2)})"]
        if rng.random() < 0.3:  # a resume
            lines += ["torch.save(model.state_dict(), 'w.pt')", "model, optimiser = new_model()"]
            lines += ["model.load_state_dict(torch.load('w.pt'))", "train(train_loader)"]
        lines += ["train(val_loader)"] * (leak == "batches") + ["result = score(val_loader)"]
    return "\n".join([*lines, "print(result.item())"]), leak is not None


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(25), range(25, 325)], ids=["few", "many"])
def test_random_programs(track, seeds):
    honest = []
    for seed in seeds:
        program, leaks = random_program(seed)
        report = track(program)
        assert report.verdict != ("clean" if leaks else "tainted"), (seed, report.reason)
        honest += [] if leaks else [report.verdict]
    assert len(honest) > len(seeds) / 4 and honest.count("clean") >= 0.9 * len(honest)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("last", "name", "verdict"), [(64, "row", "clean"), (70, "row", "unknown"), (64, "row % 4", "clean")]
)
def test_two_datasets_that_augment_the_same_files(track, last, name, verdict, workers):
    ending = f"""
    class Folder(Files):
        def __getitem__(self, row):
            return torch.from_numpy(np.load(f"{{{name}}}.npy")) + torch.randn(4), y[row]

    for row in range(80):
        np.save(f"{{row}}.npy", x[row].numpy())
    train_loader = DataLoader(Subset(Folder(), range({last})), 16, num_workers={workers})
    val_loader = DataLoader(Subset(Folder(), range(64, 80)), 16)
    train(train_loader)
    score(val_loader)
    """
    assert track(ending).verdict == verdict


def test_a_printed_score_stays_one_line(track, capsys):
    track(usual("train_set", after="print(score(val_loader))"))
    assert len(capsys.readouterr().out.splitlines()[0]) < 120


def test_bare_weights_alone_are_named(track):
    ending = """
    w, val_loader = torch.zeros(4, 1, requires_grad=True), DataLoader(val_set, 8)
    for a, b in val_loader:
        (a @ w - b).sum().backward()
        w.data -= w.grad
    """
    assert track(ending).reason == "w seems to be a weight, and val_loader reached it"


def test_rows_whose_places_cannot_be_found_earn_nothing(track):
    ending = """
    def grow(worker):
        get_worker_info().dataset.indices = list(range(80))

    train(DataLoader(Subset(Noisy(data), [0]), 16, sampler=range(80), num_workers=1, worker_init_fn=grow))
    val_loader = DataLoader(Subset(Noisy(TensorDataset(x + 1, y)), range(64, 80)), 16)
    score(val_loader)
    """
    report = track(ending)
    assert report.verdict == "unknown" and "no place in the data" in report.reason
