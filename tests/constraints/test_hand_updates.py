"""Projection holds with no optimiser, and refuses one that it cannot serve."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tensorkit import Bounds, Interval, constrain, forbid_syncs, get_provenance, track_provenance, tracking, unconstrain

X = torch.ones(1, 1)


class Scaled(nn.Module):
    """It uses a parameter of a submodule that it never calls."""

    def __init__(self):
        super().__init__()
        self.scales = nn.ParameterList([torch.full((1,), 0.5)])

    def forward(self, x):
        return x * self.scales[0]


def projected(kind=Scaled, constraint=None):
    model = Scaled() if kind is Scaled else nn.Sequential(nn.Linear(1, 1, bias=False))
    name, parameter = next(model.named_parameters())
    nn.init.constant_(parameter, 0.5)
    return constrain(model, name, constraint or Interval(0, 1), method="project")


def only_parameter(model):
    return next(model.parameters())


def by_data(parameter):
    parameter.data.add_(parameter.grad, alpha=-5)


@torch.no_grad()
def without_grad(parameter):
    parameter -= 5 * parameter.grad


def by_new_data(parameter):
    parameter.data = parameter.data - 5 * parameter.grad


@pytest.mark.parametrize("constraint", [Interval(0, 1), Bounds([0.0], [1.0])])
@pytest.mark.parametrize("update", [by_data, without_grad, by_new_data])
@pytest.mark.parametrize("kind", [Scaled, nn.Sequential])
def test_the_next_call_uses_a_value_in_bounds_with_no_sync(kind, update, constraint):
    model = projected(kind, constraint)
    with forbid_syncs(model, X):
        (model(X) + model(X)).square().sum().backward()  # the second call leaves the first one's graph whole
        update(only_parameter(model))
        result = model(X)
    assert result == 0 and only_parameter(model) == 0


@pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.to("meta").to_empty(device="cpu"),
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model: model.compile(backend="aot_eager") or model,
    ],
)
@pytest.mark.parametrize("kind", [Scaled, nn.Sequential])
def test_it_holds_in_each_form_of_the_model(kind, copied):
    model = copied(projected(kind))
    for _ in range(2):
        only_parameter(model).data.fill_(100)
        total = model(X) + model(X)
        assert total == 2
        total.square().backward()


def test_what_is_saved_after_an_update_by_hand_loads():
    model, other = projected(), projected()
    only_parameter(model).data.fill_(100)
    other.load_state_dict(model.state_dict())
    assert only_parameter(other) == 1


@pytest.mark.parametrize("wrap", [torch.clone, nn.Parameter])
def test_a_lent_tensor_is_left_alone(wrap):
    lent = wrap(torch.tensor([7.0]))
    assert torch.func.functional_call(projected(), {"scales.0": lent}, X) == 7 and lent == 7


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_tracing_and_transforms_still_work():
    model = projected(nn.Sequential)
    exported = torch.export.export(model, (X,), strict=False).module()
    for other in (torch.jit.script(model), torch.jit.trace(model, X), torch.fx.symbolic_trace(model), exported):
        assert other(X) == 0.5
    assert torch.func.grad(lambda x: model(x).sum())(X) == 0.5
    only_parameter(model).data.fill_(100)
    with torch.inference_mode():
        assert model(X) == 1


def test_the_clamp_keeps_a_parameters_labels():
    model = track_provenance(projected(), "train")
    only_parameter(model).data.fill_(100).add_(track_provenance(torch.ones(1), "test"))
    with tracking() as scope:
        result = model(X)
    assert result == 1 and "test" in get_provenance(only_parameter(model)) and not scope.escapes


def test_unconstrain_leaves_nothing_behind():
    model = unconstrain(projected(), "scales.0")
    only_parameter(model).data.fill_(100)
    assert model(X) == 100 and b"tensorkit" not in pickle.dumps(model)


def fit_by_lbfgs(model):
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        first, second = model.weight[0]
        loss = (first - 3) ** 2 + (second - first) ** 2
        loss.backward()
        return loss

    optimiser.step(closure)


def test_lbfgs_is_refused_before_it_moves_anything_and_the_remedy_works():
    model = constrain(nn.Linear(2, 1, bias=False), "weight", Bounds(-9, [1, 9], initial_value=0), method="project")
    with pytest.raises(ValueError, match='method="transform"'):
        fit_by_lbfgs(model)
    assert model.weight.tolist() == [[0, 0]]

    fit_by_lbfgs(nn.Linear(2, 1))  # one that holds no projected parameter runs
    fit_by_lbfgs(constrain(unconstrain(model, "weight"), "weight", Bounds(-9, [1, 9])))
    assert model.weight[0].tolist() == pytest.approx([1, 1], abs=0.01)
