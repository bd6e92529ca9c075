"""Every part on a device that has no float64, as MPS has none."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensorkit as tk

pytestmark = pytest.mark.accelerator


@pytest.fixture(autouse=True)
def _no_float64(device):
    if device == "mps":
        yield
        return
    if (switch := getattr(torch.get_device_module(device), "refuses_float64", None)) is None:
        pytest.skip(f"{device} has float64")
    switch.value = 1
    try:
        with pytest.raises(TypeError, match="float64"):
            torch.ones(1, device=device).double()
        yield
    finally:
        switch.value = 0


@pytest.mark.parametrize("data", [[0.5, 2], np.array([0.5, 2]), pd.Series([0.5, 2]), torch.tensor([0.5, 2]).double()])
def test_data_is_cast_before_it_goes_over(data, device):
    assert tk.tensor(data, dtype=torch.float32, device=device).tolist() == [0.5, 2]
    there = torch.tensor([0.5, 2], device=device)
    assert tk.tensor(there, dtype=torch.float64, device="cpu").tolist() == [0.5, 2]
    assert tk.tensor([there[0], 2.0]).tolist() == [0.5, 2]
    assert tk.collate([there, there[:1]], pad=0.25).tolist() == [[0.5, 2], [0.5, 0.25]]
    assert tk.collate([{"y": 0.5}, {"y": 2.0}], device=device)["y"].tolist() == [0.5, 2]


@pytest.mark.parametrize("method", ["transform", "project"])
@pytest.mark.parametrize("move_first", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_constraints(device, method, move_first, assign):
    def made(upper, method):
        model = nn.Linear(2, 1).to(device if move_first else "cpu")
        nn.init.constant_(model.weight, 0.5)
        return tk.constrain(model, "weight", tk.Bounds(np.zeros(2), [upper, np.inf]), method=method).to(device)

    model, other = made(1, method), made(2, "transform")
    other.weight = 0.25
    other.weight.data[0, 1] = 0.75
    model.load_state_dict(copy.deepcopy(other).state_dict(), assign=assign)
    model(torch.ones(2, device=device)).backward()
    torch.optim.SGD(model.parameters(), lr=0).step()
    assert tk.bounds_report(model)[0].at_bound is None
    assert_close(tk.unconstrain(model, "weight").weight.cpu(), torch.tensor([[0.25, 0.75]]))


def test_provenance_and_syncs(device, tmp_path):
    model, x = nn.Linear(2, 1).to(device), tk.track_provenance(torch.ones(2, device=device), "train")
    with tk.tracking() as scope, tk.forbid_syncs():
        model(x).backward()
        torch.optim.Adam(model.parameters()).step()
    tk.save_provenance(model, tmp_path)
    assert scope.check(model, "train").verdict == "tainted" and tk.read_provenance(tmp_path).labels == {"train"}


@pytest.mark.parametrize("expect", ["causal", "independent"])
def test_a_probe(device, expect):
    x, layer = torch.randn(2, 5, 3).to(device), nn.Linear(3, 3).to(device)
    assert tk.probe(layer, x, dim=1, expect=expect).verdict == "not_observed"
    assert tk.probe(lambda x: x - x.mean(1, keepdim=True), x, dim=1, expect=expect).verdict == "violated"


def test_dependencies_and_an_audit(device):
    layer = nn.Linear(3, 1).to(device)
    assert not tk.dependencies(layer, torch.ones(3, device=device)).unused
    data, held_out = torch.randn(20, 3).to(device), np.arange(20) >= 15
    assert tk.audit(lambda data: data.mean(0), data, held_out=held_out).verdict == "violated"
    assert tk.audit(lambda data: data[:15].mean(0), data, held_out=held_out).verdict == "not_observed"
