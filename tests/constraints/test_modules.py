"""`constrain` on ordinary modules, their checkpoints, and the rest of torch."""

import contextlib
import copy
import math
import pickle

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
    bounds_report,
    cached,
    constrain,
    forbid_syncs,
    get_provenance,
    track_provenance,
    tracking,
    unconstrain,
)

ALL = [
    lambda: Interval(0, 1),
    lambda: GreaterThan(0.1),
    lambda: LessThan(1),
    Positive,
    lambda: Bounds([0, -math.inf], [1, math.inf]),
    lambda: constraints.simplex,
]


class Scale(nn.Module):
    def __init__(self, value=(0.245, 0.755)):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(value))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return (x * self.rate).sum() + self.bias


def scale(constraint=None, value=(0.245, 0.755)):
    return Scale(value) if constraint is None else constrain(Scale(value), "rate", constraint)


def test_an_optimiser_works_across_constraining_and_assignment():
    model = nn.Sequential(Scale())
    optimiser = torch.optim.SGD(model.parameters(), lr=1.0)
    constrain(model, "0.rate", Interval(0, 1))
    model[0].rate = 0.5
    model[0].rate += 0.0
    model(torch.ones(2)).backward()
    optimiser.step()
    assert_close(model[0].rate, torch.full((2,), -0.25).sigmoid())
    assert [name for name, _ in model.named_parameters()] == ["0.raw_rate", "0.bias"]
    assert isinstance(model[0], Scale) and "Interval(0, 1)" in repr(model)


def test_freezing_and_editing_in_place():
    model = scale(Interval(0, 1, initial_value=0.5))
    model.raw_rate.requires_grad_(False)
    nn.init.constant_(model.rate, 0.25)
    assert not model.rate.requires_grad and model.rate.tolist() == pytest.approx([0.25, 0.25])


def test_tied_parameters_and_two_constraints_on_one_module():
    model = nn.Sequential(Scale(), Scale())
    model[1].rate = model[0].rate
    constrain(constrain(model, "0.rate", Positive()), "0.bias", Interval(-1, 1))
    model[1].rate = 3.0
    assert model[0].rate.tolist() == [3, 3] and [row.name for row in bounds_report(model)] == ["0.rate", "0.bias"]
    clone = pickle.loads(pickle.dumps(model))
    assert clone[0].raw_rate is clone[1].raw_rate
    unconstrain(model, "1.rate")
    assert model[0].rate is model[1].rate and type(model[1]) is Scale and "raw_bias" in model[0].state_dict()


@pytest.mark.parametrize(
    ("name", "constraint", "error", "text"),
    [
        ("rates", Positive(), ValueError, "did you mean 'rate'"),
        ("kernel.rate", Positive(), AttributeError, "no parameter 'kernel.rate'"),
        ("bias", Positive(), ValueError, "already constrained"),
        ("raw_bias", Positive(), ValueError, "already constrained"),
        ("rate", Interval([0, 0, 0], 1), ValueError, "cannot broadcast the bounds"),
        ("rate", Interval([[0], [0]], 1), ValueError, "cannot broadcast the bounds"),
        ("rate", Interval(0, 0.5), ValueError, r"'rate' is 0.755 at \[1\], outside the bounds \(0, 0.5\)"),
        ("rate", (0, 1), TypeError, "expected a tensorkit"),
        ("rate", constraints.boolean, ValueError, "no smooth map"),
        ("rate", constraints.positive_definite, ValueError, "dimensions"),
    ],
)
def test_a_mistake_leaves_the_module_unchanged(name, constraint, error, text):
    model = constrain(Scale(), "bias", Interval(-1, 1))
    before, cls = copy.deepcopy(model.state_dict()), type(model)
    with pytest.raises(error, match=text):
        constrain(model, name, constraint)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model) is cls


def test_what_cannot_be_constrained():
    sequential, taken = nn.Sequential(), Scale()
    sequential.rate, taken.raw_rate = nn.Parameter(torch.ones(1)), 1
    parametrized = nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))
    for module, name, text in [
        (sequential, "rate", "cannot hold"),
        (taken, "rate", "is taken"),
        (nn.LazyLinear(1), "weight", "initialised"),
        (parametrized, "bias", "parametrize"),
    ]:
        with pytest.raises(ValueError, match=text):
            constrain(module, name, Interval(-9, 9))
    with pytest.raises(ValueError, match="not a constrained parameter"):
        unconstrain(Scale(), "rate")


@pytest.mark.parametrize("value", [2.0, math.nan, torch.ones(3) / 2, None])
def test_a_bad_assignment_changes_nothing(value):
    model = scale(Interval(0, 1))
    with pytest.raises((ValueError, TypeError), match="'rate'"):
        model.rate = value
    assert_close(model.rate, Scale().rate)


@pytest.mark.parametrize("support", [constraints.positive_definite, constraints.corr_cholesky])
def test_matrix_constraints(support):
    model = scale(support, value=[[1.0, 0.0], [0.0, 1.0]])
    assert_close(model.rate, torch.eye(2))
    model(torch.rand(2, 2)).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    value = model.rate
    assert support.check(value) and not torch.equal(value, torch.eye(2)) and bounds_report(model)[0].lower is None
    assert_close(unconstrain(pickle.loads(pickle.dumps(model)), "rate").rate, value)


def test_recurrent_layers_and_parameter_lists():
    rnn, x = nn.GRU(2, 2), torch.rand(3, 2)
    expected = rnn(x)[0]
    constrain(rnn, "weight_hh_l0", Interval(-1, 1))
    for _ in range(2):
        rnn(x)[0].sum().backward()
    assert_close(copy.deepcopy(rnn)(x)[0], expected)
    assert rnn.raw_weight_hh_l0.grad.abs().sum() > 0
    values = constrain(nn.ParameterList([torch.ones(1)]), "0", Positive())
    values[0] = torch.tensor([2.0])
    assert_close(list(values), [torch.tensor([2.0])])


SAVED_UNDER = {
    "plain": lambda: None,
    "narrow": lambda: Interval(0.2, 0.8),
    "wide": lambda: Interval(0, 1),
    "per element": lambda: Bounds([0, -math.inf], [math.inf, 1]),
    "above": lambda: GreaterThan(0.1),
    "below": lambda: LessThan(2),
    "positive": Positive,
    "exp": lambda: Positive(torch.exp),
    "exp below": lambda: LessThan(2, torch.exp),
    "not enforced": lambda: Interval(0, 1, transform=None),
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("target", [*list(SAVED_UNDER)[1:], "simplex"])
def test_loading_keeps_the_value(target, assign):
    for name, source in SAVED_UNDER.items():
        state = scale(source()).state_dict()
        keys = list(state)
        model = scale(constraints.simplex if target == "simplex" else SAVED_UNDER[target](), value=(0.5, 0.5))
        before = repr(model)
        model.load_state_dict(state, assign=assign)
        assert_close(model.rate, Scale().rate, msg=name)
        assert repr(model) == before and list(state) == keys
        assert name != target or torch.equal(model.raw_rate, state["raw_rate"])


def test_loading_without_metadata_or_bounds():
    state = dict(scale(Interval(0.2, 0.8)).state_dict())
    for constraint in (Interval(0, 1), Positive(torch.exp)):
        model = scale(constraint, value=(0.5, 0.5))
        model.load_state_dict(state)
        assert_close(model.rate, Scale().rate)
    model.load_state_dict({"raw_rate": torch.zeros(2), "bias": torch.zeros(())})
    assert model.load_state_dict({}, strict=False).missing_keys == ["raw_rate", "bias"]
    assert model.rate.tolist() == [1, 1]


@pytest.mark.parametrize("source", [None, Interval(0, 1), constraints.simplex, Positive(torch.square, torch.sqrt)])
def test_a_checkpoint_that_does_not_fit_loads_nothing(source):
    model = scale(Interval(0, 0.5), value=(0.1, 0.2))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="cannot load 'rate'"):
        model.load_state_dict(scale(source).state_dict())
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_meta_initialisation(assign):
    with torch.device("meta"):
        model = scale(Interval(0.1, 0.9))
    (model if assign else model.to_empty(device="cpu")).load_state_dict(
        scale(Interval(0, 1)).state_dict(), assign=assign
    )
    assert_close(model.rate, Scale().rate)
    assert model.double().raw_rate_constraint.lower_bound.item() == 0.1


@pytest.mark.parametrize("make", ALL)
@pytest.mark.parametrize("scope", [contextlib.nullcontext, cached])
def test_forward_and_backward_read_no_value(make, scope, other_device):
    model, x = scale(make()).to(other_device), torch.ones(2, device=other_device)
    with forbid_syncs(model, x), scope():
        (model(x) + model(x)).backward()
    assert model.raw_rate.grad.device == x.device


@pytest.mark.parametrize("make", ALL)
@pytest.mark.parametrize("scope", [contextlib.nullcontext, cached])
def test_compile_export_and_func(make, scope):
    torch.compiler.reset()
    model, x = scale(make()), torch.tensor([1.0, 2.0])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with scope():
        expected = model(x)
        assert_close(compiled(x), expected)
        for strict in (False, True):
            assert_close(torch.export.export(model, (x,), strict=strict).module()(x), expected)
        assert_close(torch.vmap(model)(x[None]), expected[None])

        def call(raw):
            return torch.func.functional_call(model, {"raw_rate": raw}, x)

        raws = torch.randn(3, 2)
        assert_close(torch.vmap(call)(raws), torch.stack([call(raw) for raw in raws]))
        assert_close(torch.func.grad(call)(model.raw_rate), torch.autograd.grad(compiled(x), model.raw_rate)[0])
        model.rate = torch.tensor([0.5, 0.5])
        assert_close(compiled(x), torch.tensor(1.5))


def test_a_scope_inside_a_compiled_function():
    model = scale(Positive())

    def twice(x):
        with cached():
            return model(x) + model(x)

    assert_close(torch.compile(twice, fullgraph=True, backend="eager")(torch.ones(2)), torch.tensor(2.0))


def test_functional_call_can_replace_the_bounds():
    replaced = {"raw_rate": torch.zeros(2), "raw_rate_constraint.upper_bound": torch.tensor(4.0)}
    assert torch.func.functional_call(scale(Interval(0, 1)), replaced, torch.ones(2)) == 4


@pytest.mark.slow
def test_two_ddp_ranks(run_two_ranks):
    printed = run_two_ranks("""
        import copy
        from tensorkit import Interval, cached, constrain

        torch.manual_seed(0)
        model = constrain(torch.nn.Linear(2, 1), "weight", Interval(-1, 1))
        alone, data = copy.deepcopy(model), torch.rand(2, 4, 2)
        for module, x in ((torch.nn.parallel.DistributedDataParallel(model), data[rank]), (alone, data)):
            optimiser = torch.optim.SGD(module.parameters(), lr=0.5)
            with cached():
                for _ in range(5):
                    optimiser.zero_grad()
                    (module(x) - 3).square().mean().backward()
                    optimiser.step()
        print(torch.allclose(model.weight, alone.weight, atol=1e-5), bool((model.weight.abs() < 1).all()))
    """)
    assert printed == ["True True"] * 2


def test_labels_reach_values_and_checks_are_no_escape():
    data = track_provenance(torch.tensor([0.2, 0.4]), "data")
    with tracking(on_escape="raise"):
        assigned, bounded = scale(Interval(0, 1)), scale(Interval(0, data.max() + 1))
        assigned.rate = data
        assert "0.2" in repr(bounds_report(assigned))
        assert get_provenance(assigned.rate) == get_provenance(bounded.double().rate) == {"data"}


def test_the_report():
    model = scale(Interval(0, 1), value=(1.0, 0.5))
    assert repr(bounds_report(model)).splitlines()[1].split() == [
        "rate",
        "[1,",
        "0.5]",
        "0",
        "1",
        "upper",
        "(1",
        "of",
        "2)",
    ]
    model.rate = torch.tensor([0.01, 0.5])
    for direction, expected in ((0, None), (-1, None), (1, "lower")):
        model.zero_grad()
        model(torch.full((2,), float(direction))).backward()
        assert bounds_report(model)[0].at_bound == expected
    assert bounds_report(model, near=0.001)[0].at_bound is None and "<td>lower" in bounds_report(model)._repr_html_()
    assert repr(bounds_report(Scale())) == "no constrained parameters"
