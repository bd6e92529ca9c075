"""The peers behave as `nbs/migrating.ipynb` says. When one of these fails, that page is out of date."""

import math

import gpytorch.constraints as theirs
import numpy as np
import pyro.ops.provenance as pyro
import pytest
import torch
from torch import nn


def test_fastai(run_python):
    # Importing fastai patches torch, so it gets a process of its own.
    printed = run_python("""
        import numpy as np, pandas as pd, torch
        from fastai.torch_core import tensor

        frozen = np.zeros(2, "float32")
        frozen.flags.writeable = False
        claims = [
            tensor(np.ones(2)).dtype is tensor(pd.DataFrame({"a": [1.0]})).dtype is torch.float32,
            tensor(np.ones(2, "uint16")).dtype is torch.float32,
            not tensor(np.ones(2), requires_grad=True).is_leaf,
            tensor(torch.ones(2), dtype=torch.int64).dtype is torch.float32,
            tensor(np.ma.masked_equal([1.0, -999.0], -999)).tolist() == [1, -999],
            tensor([1e300]).isinf().item() and tensor([2.7], dtype=torch.int64).item() == 2,
            tensor([[], [1, 2]]).shape == (2, 0),
            not tensor([torch.ones((), requires_grad=True)]).requires_grad,
            tensor(frozen).data_ptr() == frozen.ctypes.data,
            tensor(torch.ones(1), unknown=True).item() == 1,
        ]
        print([number for number, holds in enumerate(claims) if not holds])
    """)
    assert printed == "[]"


def test_pyro():
    z, buffer, target = pyro.ProvenanceTensor(torch.ones(2, 2), frozenset("z")), torch.zeros(2), torch.zeros(2, 2)
    model, array = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)), np.ones(2)
    buffer[0] = z.sum()
    torch.add(z, 1, out=target)
    target.add_(z)
    model(z).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert not pyro.get_provenance([buffer, target, model[1].weight, model[1].weight.grad, model[0].running_mean])
    assert pyro.get_provenance(torch.zeros_like(z)) == pyro.get_provenance(buffer.type_as(z)) == {"z"}
    assert pyro.track_provenance(array, frozenset("z")) is array
    model.register_buffer("z", z)
    assert not pyro.get_provenance(model)


def test_gpytorch():
    saturated = [theirs.Interval(-lower / 100, 0.1) for lower in range(100)]
    assert any(c.transform(torch.tensor(100.0)) > c.upper_bound for c in saturated)
    assert theirs.Positive().transform(torch.tensor(-1000.0)) == 0
    assert theirs.Interval(0.1, 0.7).double().upper_bound.item() != 0.7
    assert theirs.Interval(math.nan, 1.0).lower_bound.isnan()

    interval, above = theirs.Interval(0.0, 1.0), theirs.GreaterThan(0.0)
    above.load_state_dict(interval.state_dict())
    interval.load_state_dict({"lower_bound": torch.tensor(2.0)})
    assert (above.upper_bound, interval.lower_bound) == (1, 2)

    log_scale = theirs.Positive(transform=torch.exp)
    assert log_scale.transform(log_scale.inverse_transform(torch.tensor(2.0))).item() == pytest.approx(6.389, abs=1e-3)
    assert theirs.Interval(0.0, 1.0, initial_value=1.0).initial_value.isinf()
    assert theirs.Interval(0.0, 1.0, initial_value=2.0).initial_value.isnan()
    with pytest.raises(RuntimeError):
        theirs.Interval(0.0, 1.0).intersect(theirs.Interval(0.5, 2.0))
