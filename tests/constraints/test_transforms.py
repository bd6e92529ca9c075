"""Properties of the five classes, in every float dtype."""

import copy
import io
import math
import pickle
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tensorkit import Bounds, GreaterThan, Interval, LessThan, Positive
from tensorkit.constraints import bounds

INF, NAN = math.inf, math.nan
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
dtypes = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def half_tanh(raw):
    return (raw.tanh() + 1) / 2


def inverse_half_tanh(share):
    return (2 * share - 1).atanh()


KINDS = {
    "Interval": Interval,
    "custom link": lambda low, high, **kw: Interval(low, high, half_tanh, inverse_half_tanh, **kw),
    "GreaterThan": lambda low, high, **kw: GreaterThan(low, **kw),
    "LessThan": lambda low, high, **kw: LessThan(high, **kw),
    "Positive": lambda low, high, **kw: Positive(**kw),
    "Bounds": lambda low, high, **kw: Bounds([low, low, -INF, -INF], [high, INF, high, INF], **kw),
}
kinds = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def random_bounds(count):
    rng = random.Random(0)
    for _ in range(count):
        low = rng.uniform(-5, 5) * 10 ** rng.randint(-3, 2)
        yield low, low + (abs(low) + 0.01) * rng.uniform(0.2, 20)


@kinds
@dtypes
def test_results_stay_inside_with_finite_gradients(make, dtype):
    biggest = torch.finfo(dtype).max
    extremes = torch.tensor([-INF, -biggest, -1e4, -100, -20, 0, 20, 100, 1e4, biggest, INF], dtype=dtype)
    for low, high in random_bounds(25):
        # The constraint in the same dtype as the raw tensor, and left in its own.
        for constraint in (make(low, high).to(dtype), make(low, high)):
            raw = torch.cat([extremes, 8 * torch.randn(200).to(dtype)])[:, None].repeat(1, 4).requires_grad_()
            value = constraint.transform(raw)
            lower, upper = (bound.double() for bound in constraint)
            assert value.dtype == dtype and ((lower <= value.double()) & (value.double() <= upper)).all()
            assert not isinstance(constraint, Positive) or (value > 0).all()
            value.backward(torch.ones_like(value))
            assert raw.grad.isfinite().all()


@kinds
@dtypes
def test_round_trips(make, dtype):
    eps = torch.finfo(dtype).eps
    for low, high in random_bounds(25):
        constraint = make(low, high).to(dtype)
        value = constraint.transform(2 * torch.randn(50, 4).to(dtype))
        again = constraint.transform(constraint.inverse_transform(value))
        assert_close(again, value, rtol=8 * eps, atol=4 * eps * (abs(low) + abs(high)))


@kinds
def test_derivatives(make):
    constraint = make(-0.3, 2.1).double()
    raw = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    value = constraint.transform(raw)
    assert torch.autograd.gradcheck(constraint.transform, raw)
    assert torch.autograd.gradcheck(constraint.inverse_transform, value.detach().requires_grad_())
    assert torch.autograd.gradcheck(constraint.log_abs_det_jacobian, raw)
    transform = constraint.as_transform()
    assert_close(transform.inv(transform(raw)), raw)
    assert transform.sign == 1 and transform.codomain.check(value).all()


@kinds
@dtypes
def test_the_jacobian_agrees_with_autograd(make, dtype):
    constraint, raw = make(-0.5, 2.0), (torch.rand(20, 4) * 2 - 1).to(dtype)
    exact = raw.double().requires_grad_()
    (slope,) = torch.autograd.grad(constraint.transform(exact).sum(), exact)
    found = constraint.to(dtype).log_abs_det_jacobian(raw)
    assert_close(found, slope.log().to(dtype), rtol=0, atol=16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["Interval", "GreaterThan", "LessThan", "Positive", "custom link"])
@dtypes
def test_a_start_on_a_bound_can_be_left(name, dtype):
    constraint = KINDS[name](-1.0, 0.0).to(dtype)
    for bound, sign in zip(constraint, (-1, 1), strict=True):
        if bound.isfinite():
            assert (
                constraint.inverse_transform(bound) == sign * INF and constraint.inverse_transform(bound + sign).isnan()
            )
            raw = constraint.right_inverse(bound).requires_grad_()
            value = constraint(raw)
            value.backward()
            if name != "custom link" or dtype.itemsize > 2:  # this link itself rounds to 0 in half precision
                assert 0 < sign * (bound - value) <= max(2e-6, torch.finfo(dtype).eps) and raw.grad > 0


def test_no_two_decimal_interval_overshoots():
    upper = torch.arange(2, 1001) / 100
    for lower in (0.01, -0.37):
        assert torch.equal(Interval(lower, upper).transform(torch.full((999,), 50.0)), upper)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: Interval(NAN, 1), ValueError, "contain NaN"),
        (lambda: Interval([0, 1], [1, 1]), ValueError, r"at \[1\] are empty"),
        (lambda: Interval(1, 1 + 1e-12), ValueError, "empty in float32"),
        (lambda: Interval(-3e38, 3e38), ValueError, "width that overflows"),
        (lambda: Interval([0, 0], [1, 1, 1]), ValueError, "do not broadcast"),
        (lambda: Interval("0", 1), TypeError, "real numbers"),
        (lambda: Interval(0, 1, 0.5), TypeError, "initial_value="),
        (lambda: Interval(0, 1, initial_value=2), ValueError, "initial_value is 2, outside"),
        (lambda: Interval([0, 0], 1, initial_value=[0.5] * 3), ValueError, "does not broadcast"),
        (lambda: GreaterThan(1e300), ValueError, "overflow float32"),
        (lambda: GreaterThan(-INF), ValueError, "finite lower bound"),
        (lambda: LessThan(INF), ValueError, "finite upper bound"),
        (lambda: Positive(initial_value=INF), ValueError, "outside"),
        (lambda: Positive(transform=torch.square), ValueError, "needs its inv_transform"),
        (lambda: Bounds(INF, INF), ValueError, "are empty"),
        (lambda: Interval(0, 1).intersect(GreaterThan(2)), ValueError, "reversed"),
        (lambda: Positive(torch.exp).intersect(Positive()), ValueError, "conflicting transforms"),
        (lambda: GreaterThan(0).load_state_dict(Interval(0, 1).state_dict()), ValueError, "no upper bound"),
        (lambda: Positive().load_state_dict(GreaterThan(1).state_dict()), RuntimeError, "Positive has the bounds"),
        (lambda: Interval(0, 1).load_state_dict(Interval([0, 0], 1).state_dict()), RuntimeError, "shape"),
        (lambda: Interval(0, 1e5).transform(torch.zeros(1).half()), ValueError, "float16"),
    ],
)
def test_errors(make, error, text):
    with pytest.raises(error, match=text):
        make()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (Interval(0, 2), Interval(1, 3), "Interval(1, 2)"),
        (Positive(), GreaterThan(-1), "Positive()"),
        (LessThan(1), LessThan(2), "LessThan(1)"),
        (Positive(torch.exp), GreaterThan(1, torch.exp), "GreaterThan(1, transform=exp)"),
        (Positive(None), LessThan(1, None), "Interval(0, 1, transform=None)"),
        (Bounds([0, -INF], INF), Bounds(-INF, [1, INF]), "Bounds([0, -inf], [1, inf])"),
    ],
)
def test_intersect(first, second, expected):
    assert repr(first.intersect(second)) == expected and first.intersect(second).lower_bound.dtype == torch.float32


def test_a_dtype_that_cannot_hold_the_bounds_raises_on_use_only():
    constraint = Interval(0.1, 1e5).half()
    with pytest.raises(ValueError, match="overflow float16"):
        constraint.transform(torch.zeros(1).half())
    assert constraint.double().transform(torch.tensor([-INF, INF]).double()).tolist() == [0.1, 1e5]


def test_bounds_are_copied_and_loaded():
    mine = torch.tensor([0.0, 1.0])
    constraint = Interval(mine, 5)
    mine += 1
    assert constraint.lower_bound.tolist() == [0, 1]
    for assign in (False, True):
        state = {"lower_bound": torch.tensor([2.0, 3.0])}
        constraint.load_state_dict(state, assign=assign)
        state["lower_bound"] += 1
        assert constraint.double().lower_bound.tolist() == [2, 3]
    with pytest.raises(RuntimeError, match="Unexpected key"):
        constraint.load_state_dict({"other": mine})


@kinds
def test_validation_runs_once_per_change_and_never_per_call(make):
    with mock.patch.object(bounds, "_validate", wraps=bounds._validate) as spy:
        constraint = make(0.0, 1.0)
        changes = [
            constraint.double,
            lambda: setattr(constraint, "upper_bound", constraint.upper_bound + 1),
            lambda: constraint.load_state_dict(constraint.state_dict()),
        ]
        for count, change in enumerate(changes, 2):
            change()
            for dtype in FLOATS:
                constraint.inverse_transform(constraint.transform(torch.zeros(4, dtype=dtype)))
            assert spy.call_count == count


@kinds
def test_copies_and_meta_initialisation(make):
    constraint, raw = make(0.1, 0.7, initial_value=0.5), torch.randn(4).double()
    with torch.device("meta"):
        deferred = make(0.1, 0.7, initial_value=0.5)
    assert deferred.lower_bound.is_meta
    file = io.BytesIO()
    torch.save(constraint, file)
    file.seek(0)
    copies = [pickle.loads(pickle.dumps(constraint)), torch.load(file, weights_only=False), copy.deepcopy(constraint)]
    for other in (*copies, deferred.to_empty(device="cpu")):
        assert torch.equal(other.double()(raw), constraint.double()(raw))
        assert other(other.initial_value).mean().item() == pytest.approx(0.5, abs=1e-12)


def test_in_parametrize():
    layer = nn.Linear(1, 1)
    layer.weight.data.fill_(0.25)
    nn.utils.parametrize.register_parametrization(layer, "weight", Interval(0, 0.25))
    assert layer.parametrizations.weight.original.isfinite() and layer.weight.item() == pytest.approx(0.25, abs=1e-6)
    with pytest.raises(ValueError, match="outside"):
        layer.weight = torch.ones(1, 1)


def test_bounds_that_are_not_enforced():
    constraint, raw = GreaterThan(1, transform=None, initial_value=1), torch.tensor(0.0)
    assert not constraint.enforced and constraint.initial_value == 1 and not constraint.check_raw(0.5)
    assert constraint.transform(raw) is constraint.inverse_transform(raw) is raw
    assert constraint.log_abs_det_jacobian(raw) == 0
