"""A constraint keeps a value about as well as its dtype does, or says that it cannot."""

import copy
import math
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tensorkit import Bounds, GreaterThan, Interval, LessThan, Positive, constrain

HALVES = [torch.float16, torch.bfloat16]
pytestmark = pytest.mark.filterwarnings("error")


def holder(values):
    module = nn.Module()
    module.w = nn.Parameter(values.clone())
    return module


def random_case(seed):
    """A constraint, float64 values inside it, and whether its bounds are centred on 0."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    width = 10 ** rng.uniform(-6, 6)
    middle = rng.choice([0, 0, 0.1, 0.5, -0.5, 3]) * width
    lower, upper = middle - width / 2, middle + width / 2
    kind = rng.choice([Interval, Interval, Bounds, GreaterThan, LessThan, Positive])
    lower, upper = (0, width) if kind is Positive else (lower, upper)
    arguments = {GreaterThan: [lower], LessThan: [upper], Positive: []}.get(kind, [lower, upper])
    is_centred = middle == 0 and kind in (Interval, Bounds)
    share = rng.choice([0.9, 0.1, 0.001]) if is_centred else 0.9
    values = (lower + upper) / 2 + share * width * (torch.rand(50, generator=generator, dtype=torch.float64) - 0.5)
    return kind(*arguments), values, is_centred


@pytest.mark.parametrize("is_cast_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALVES], ids=str)
def test_the_round_trip_of_every_constraint(dtype, is_cast_first):
    refused = []
    for seed in range(150):
        constraint, values, is_centred = random_case(seed)
        if values.to(dtype).isinf().any():  # plain torch cannot hold these either
            continue
        try:
            module = constrain(holder(values.to(dtype) if is_cast_first else values), "w", constraint).to(dtype)
            read_back = module.w.detach()
        except ValueError as error:
            assert "wider dtype" in str(error), seed
            refused.append(seed)
            assert not (is_centred and dtype is torch.bfloat16), seed
            continue
        limits = torch.finfo(dtype)
        assert read_back.dtype is dtype and constraint.check(read_back)
        # The logarithm of a value of 1e-6 is -14. It is rounded, and so is the formula.
        epsilons = 3 if is_centred else 5 if dtype in HALVES else 16
        assert (read_back - values).abs().max() <= limits.eps * (epsilons * values.abs().max() + 4 * limits.tiny), seed
    assert len(refused) <= {torch.float16: 60, torch.bfloat16: 30}.get(dtype, 0)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_cast_is_about_as_close_as_plain_torchs(dtype):
    layer = nn.Linear(256, 256)
    weight = layer.weight.detach().clone()
    constrain(layer, "weight", Interval(-5, 5)).to(dtype)
    assert layer.raw_weight.dtype is dtype
    assert (layer.weight - weight).norm() < 2 * (weight.to(dtype) - weight).norm()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("make", [lambda: Interval(-1, 100), lambda: GreaterThan(-5), lambda: LessThan(5)])
def test_what_half_precision_cannot_hold_is_refused(make, dtype):
    layer = constrain(nn.Linear(256, 8), "weight", make())
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=r"'weight' is .* will read back as .*method=\"project\""):
        layer.to(dtype)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)

    half = nn.Linear(256, 8).to(dtype)
    with pytest.raises(ValueError, match='method="project"'):
        constrain(half, "weight", make())
    assert type(half) is nn.Linear


def test_a_load_that_loses_the_values_says_so():
    saved = constrain(holder(torch.tensor([0.04])), "w", Interval(-1, 100))
    half = constrain(holder(torch.tensor([50.0])), "w", Interval(-1, 100)).bfloat16()
    with pytest.warns(UserWarning, match="will read back as"):
        half.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("bounds", [(-1, 1), (-5, 5), (-1, 1.0625), (-0.25, 0.3125)])
def test_an_untouched_state_dict_loads_in_silence_and_an_edit_is_seen(bounds, dtype):
    def layer():
        return constrain(nn.Linear(64, 8), "weight", Interval(*bounds)).to(dtype)

    for seed in range(10):
        torch.manual_seed(seed)
        saved, other = layer(), layer()
        other.load_state_dict(copy.deepcopy(saved.state_dict()))
        assert torch.equal(other.raw_weight, saved.raw_weight)

    state = copy.deepcopy(saved.state_dict())
    state["weight"][0, 0] = 0.15
    saved.load_state_dict(state)
    assert saved.weight[0, 0].item() == pytest.approx(0.15, abs=0.002)
    with pytest.warns(UserWarning, match="disagree"):
        layer().load_state_dict(state)


def test_the_centred_formula_reaches_its_bounds_and_has_the_right_slope():
    interval = Interval(-0.7, 0.7)
    assert torch.equal(interval.transform(torch.tensor([-math.inf, 0, math.inf])), torch.tensor([-0.7, 0, 0.7]))
    raw = torch.linspace(-6, 6, 13, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(interval.double().transform(raw).sum(), raw)
    assert_close(slope.log(), interval.log_abs_det_jacobian(raw))
    interval.upper_bound.fill_(2)
    assert_close(interval.transform(raw), -0.7 + 2.7 * raw.sigmoid())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_state_dict_that_was_shrunk_to_half_precision_gives_its_values(dtype):
    saved, other = (constrain(nn.Linear(64, 64), "weight", Interval(-1, 100)) for _ in range(2))
    other.load_state_dict({key: value.to(dtype) for key, value in saved.state_dict().items()})
    assert_close(other.weight, saved.weight, rtol=2**-8, atol=1e-6)


def test_an_older_float32_file_with_very_wide_bounds_gives_its_values():
    layer = constrain(nn.Linear(32, 32), "weight", Interval(-1e6, 1e6))
    state = copy.deepcopy(layer.state_dict())
    state["weight"] = torch.lerp(torch.tensor(-1e6), torch.tensor(1e6), state["raw_weight"].sigmoid())  # as in 0.3
    other = constrain(nn.Linear(32, 32), "weight", Interval(-1e6, 1e6))
    other.load_state_dict(state)
    assert_close(other.weight, state["weight"])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("bounds", [(-1, 0), (0, 1), (-300, 0), (-0.37, 0), (0, 7.3)])
def test_zeros_on_a_bound_are_not_refused(bounds, dtype):
    cast_first = constrain(holder(torch.zeros(3, dtype=dtype)), "w", Interval(*bounds))
    cast_last = constrain(holder(torch.zeros(3)), "w", Interval(*bounds)).to(dtype)
    assert max(cast_first.w.abs().max(), cast_last.w.abs().max()) < 2e-6 * (bounds[1] - bounds[0])
