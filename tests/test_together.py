"""All the parts in one job, as a new user would put them together."""

import copy
import io

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.testing import assert_close

import tensorkit as tk


def new_model(upper):
    model = nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.Linear(2, 1))
    return tk.constrain(model, "1.weight", tk.Interval(0, upper, initial_value=0.5))


def train(model, data):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.3)
    for _ in range(60):
        optimiser.zero_grad()
        (model(data[:, :2]) - data[:, 2:]).square().mean().backward()
        optimiser.step()


def test_from_a_frame_to_a_reloaded_model():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"area": rng.normal(size=40), "rooms": pd.array(rng.integers(1, 5, 40), "Int8")})
    plain = tk.tensor(frame.assign(price=3 * frame.area + frame.rooms / 2), dtype=torch.float32)
    data, model = tk.track_provenance(plain, "train"), new_model(upper=1)
    twin = copy.deepcopy(model)

    train(twin, plain)
    with tk.tracking(on_escape="raise"), tk.cached(), tk.forbid_syncs(model, data):
        train(model, data)
    assert_close(tk.detach_provenance(model.state_dict()), twin.state_dict(), rtol=0, atol=0)
    assert tk.bounds_report(model)[0].at_bound == "upper"

    with tk.tracking(on_escape="raise"), tk.cached():
        d = tk.dependencies(model, data[:, :2])
        r = tk.probe(model, data[:4, :2], dim=0, expect="independent")
        printed = f"{model} {tk.bounds_report(model)} {d} {r}"
    assert {"input", "1.raw_weight"} <= d.sources["output"] and not d.unused and not d.escapes
    assert r.first_module == "0" and "Interval(0, 1)" in printed

    file, wider = io.BytesIO(), new_model(upper=5)
    torch.save(model.state_dict(), file)
    wider.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_close(wider[1].weight, model[1].weight)
    assert tk.get_provenance(wider[1].weight) == tk.get_provenance(model) == {"train"}


def test_an_escape_in_an_analysed_model_belongs_to_the_analysis():
    with tk.tracking(on_escape="raise"):
        d = tk.dependencies(lambda x: x * x.sum().item(), torch.ones(2))
    assert [escape.op for escape in d.escapes] == ["item"]
