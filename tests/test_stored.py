"""Stored data keeps opening. The files in `stored/` were each written once, and are never written again."""

import io
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributions import constraints
from torch.testing import assert_close

from tensorkit import (
    Bounds,
    GreaterThan,
    Interval,
    LessThan,
    Positive,
    constrain,
    get_provenance,
    load_provenance,
    read_provenance,
    tracking,
    unconstrain,
)
from tensorkit.cli.baseline import read_baseline
from tensorkit.provenance.file_format import stamp_of
from tensorkit.syncs.scopes import Sync

STORED = Path(__file__).parent / "stored"
LABELS = {"train", 7, ("fold", 3)}
VALUES = {"0.weight": [[0.25, 0.5]], "0.bias": [2.0], "1.weight": [4.0, 9.0], "1.bias": [0.25, 0.75]}


def unpickle(name):
    return pickle.loads((STORED / name).read_bytes())


def new_model(upper=0.7):
    """The model in the files, with other values."""
    model = nn.Sequential(nn.Linear(2, 1), nn.LayerNorm(2))
    nn.init.constant_(model[1].bias, 0.5)
    constrain(model, "0.weight", Interval(0.1, upper, initial_value=0.2))
    constrain(model, "0.bias", Positive(torch.exp, initial_value=1))
    constrain(model, "1.weight", Positive(torch.square, torch.sqrt))
    return constrain(model, "1.bias", constraints.simplex)


def assert_has_the_stored_values(model):
    for name in VALUES:
        unconstrain(model, name)
    assert_close(dict(model.state_dict()), {name: torch.tensor(value) for name, value in VALUES.items()})


@pytest.mark.parametrize("load", [lambda: unpickle("tracked_v1.pkl"), lambda: torch.load(STORED / "tracked_v1.pt")])
def test_tracked_tensors(load):
    loaded = load()
    assert loaded["tensor"].tolist() == [[1, 2], [3, 4]] and get_provenance(loaded["tensor"] + 1) == LABELS
    assert isinstance(loaded["parameter"], nn.Parameter) and loaded["parameter"].requires_grad
    assert loaded["parameter"].tolist() == [0.5] and get_provenance(loaded["parameter"]) == set(range(100))


def test_a_constraints_state_dict():
    interval = Interval(0, 1)
    interval.load_state_dict(torch.load(STORED / "constraint_state_v1.pt"))
    assert [bound.item() for bound in interval] == [0.25, 0.75]


def test_pickled_constraints():
    loaded = unpickle("constraints_v1.pkl")
    assert list(map(type, loaded)) == [Interval, GreaterThan, LessThan, Positive, Bounds]
    values = [constraint.double().transform(torch.zeros((), dtype=torch.float64)).tolist() for constraint in loaded]
    assert values[:4] == pytest.approx([0.4, 1 + math.log(2), 2 - math.log(2), 1], rel=1e-15)
    assert values[4] == [0.5, 0]
    assert loaded[0].transform(loaded[0].initial_value).item() == pytest.approx(0.2)


@pytest.mark.parametrize("upper", [0.7, 2.0])
def test_a_constrained_modules_state_dict(upper):
    model = new_model(upper)
    model.load_state_dict(torch.load(STORED / "module_state_v1.pt"))
    assert_has_the_stored_values(model)


def test_a_pickled_constrained_module():
    model = unpickle("module_v1.pkl")
    with pytest.raises(ValueError, match=r"outside the bounds \(0.1, 0.7\)"):
        model[0].weight = 0.8
    assert_has_the_stored_values(model)


def test_a_provenance_file():
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[0.25, 0.5]]), "bias": torch.tensor([2.0])})
    load_provenance(model, STORED / "provenance_v1.json")
    assert get_provenance(model.weight) == LABELS and get_provenance(model.bias) == {"train"}


def test_a_provenance_file_with_doubts():
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[0.25, 0.5]]), "bias": torch.tensor([2.0])})
    record = read_provenance(STORED / "provenance_v2.json")
    assert record.tensors == {"weight": LABELS, "bias": {"train"}} and record.doubts == {"test", ("id", 5)}
    assert get_provenance(load_provenance(model, STORED / "provenance_v2.json")) == LABELS
    assert "in doubt" in tracking().check(model, ("id", 5)).reason
    assert read_provenance(STORED / "provenance_v1.json").doubts == set()


def test_a_provenance_file_that_says_what_it_covers():
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[0.25, 0.5]]), "bias": torch.tensor([2.0])})
    record = read_provenance(STORED / "provenance_v3.json")
    assert record.tensors == {"weight": LABELS, "bias": {"train"}} and "test" in record.doubts
    assert (record.unreached, record.columns) == ({"val"}, {"fold"})
    assert get_provenance(load_provenance(model, STORED / "provenance_v3.json")) == LABELS
    assert "lacks its column" in tracking().check(model, ("id", 5)).reason
    assert [read_provenance(STORED / f"provenance_v{number}.json").columns for number in (1, 2)] == [{"fold"}] * 2

    # The samples of a weight file are part of the format.
    header, data = b'{"a": {"data_offsets": [0, 70000]}, "b": {"data_offsets": [70000, 2510000]}}', bytes(range(251))
    files = {"model.bin": b"", "model.safetensors": len(header).to_bytes(8, "little") + header}
    assert record.files == {name: stamp_of(io.BytesIO(start + data * 10_000)) for name, start in files.items()}


def test_format_2():
    for upper in (0.7, 2.0):
        model = new_model(upper)
        model.load_state_dict(dict(torch.load(STORED / "module_state_v2.pt")))
        assert_has_the_stored_values(model)
    assert_has_the_stored_values(unpickle("module_v2.pkl"))


def test_a_pickled_projection():
    model = unpickle("projected_v1.pkl")
    model.bias.grad = torch.ones(1)
    torch.optim.SGD(model.parameters(), lr=9).step()
    assert model.bias.tolist() == [-1]
    with pytest.raises(ValueError, match="outside"):
        model.load_state_dict({"bias": torch.tensor([5.0])}, strict=False)


def test_format_3():
    assert_has_the_stored_values(unpickle("module_v3.pkl"))


@pytest.mark.parametrize("name", ["projected_v1.pkl", "projected_v2.pkl"])
def test_a_pickled_projection_clamps_before_each_call(name):
    model = unpickle(name)
    for _ in range(2):
        model.bias.data.fill_(-5)
        assert model(torch.zeros(model.in_features)).tolist() == [-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("into", ["pickle", "same", "float32", "wider", "project"])
def test_half_precision_files_keep_the_values_that_their_rounding_gave(into):
    state = torch.load(STORED / "half_state_v2.pt")
    if into == "pickle":
        model = pickle.loads(pickle.dumps(unpickle("half_module_v2.pkl")))
    else:
        model = nn.Linear(8, 4)
        bounds = Interval(-8, 8) if into == "wider" else Interval(-5, 5)
        constrain(model, "weight", bounds, method="project" if into == "project" else "transform")
        constrain(model, "bias", Interval(-1, 3, initial_value=1))
        model.to(torch.float32 if into == "float32" else torch.bfloat16).load_state_dict(state)
    assert not torch.allclose(5 * (state["raw_weight"].float() / 2).tanh(), state["weight"].float(), atol=0.01)
    assert_close(model.weight.float(), state["weight"].float(), rtol=2**-7, atol=0)
    assert_close(model.bias.float(), state["bias"].float(), rtol=0, atol=2**-8)


def test_a_baseline_accepts_the_lines_that_it_was_written_for(tmp_path, monkeypatch):
    """The library's line is given as it was then, since a later release may word it otherwise."""
    own, library = tmp_path / "pkg/loop.py", tmp_path / "site-packages/accelerate/utils/operations.py"
    sources = {
        own: 'class Trainer:\n  def fit(self, model):\n    loss = model(send_to_device(torch.ones(2), "cuda"))\n'
        + '    print("Δ", loss.item())\n' * 3,
        library: "def send_to_device():\n  return tensor.to(device, non_blocking=non_blocking)\n",
    }
    for path, source in sources.items():
        path.parent.mkdir(parents=True)
        path.write_text(source, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    rows = [Sync(str(library), 2, "to", "", via=(str(own), 3)), *(Sync(str(own), at, "item", "") for at in (4, 5, 6))]
    new, known, unmatched = read_baseline(str(STORED / "baseline_v1.json"), is_updated=False).match(rows)
    assert ([row.lineno for row in new], known, unmatched) == ([6], rows[:3], [])
