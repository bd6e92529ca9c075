"""Ways in which a value or a bound could change with no word."""

import pytest
import torch
from torch import nn
from torch.distributions import constraints
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from tensorkit import Bounds, GreaterThan, Interval, Positive, SyncError, bounds_report, cached, constrain, forbid_syncs


def holding(value, constraint=None, dtype=torch.float32):
    module = nn.Module()
    module.p = nn.Parameter(torch.tensor(value, dtype=dtype))
    return module if constraint is None else constrain(module, "p", constraint)


def joined(upper):
    return constraints.cat([constraints.interval(0.0, upper), constraints.positive], 0, [1, 1])


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (lambda: Positive(torch.square, torch.sqrt), lambda: Positive(lambda x: 10**x, torch.log10)),
        (lambda: joined(0.25), lambda: joined(1.0)),
    ],
)
def test_a_map_of_the_same_name_is_not_taken_for_the_same_map(saved, other):
    checkpoint = holding([0.245, 4.0], saved()).state_dict()
    same, different = holding([0.1, 0.1], saved()), holding([0.1, 0.1], other())
    same.load_state_dict(checkpoint)
    with pytest.raises(ValueError, match="was saved under"):
        different.load_state_dict(checkpoint)
    assert_close((same.p, different.p), (torch.tensor([0.245, 4.0]), torch.tensor([0.1, 0.1])))


def test_a_checkpoint_is_not_broadcast():
    with pytest.raises(ValueError, match=r"its shape is \(1,\)"):
        holding([1.0, 1.0], Interval([0, 0], [2, 2])).load_state_dict(holding([0.3]).state_dict())


def test_a_failed_augmented_assignment_changes_nothing():
    unit = Interval(0, 1)
    with pytest.raises(ValueError, match=r"are reversed$"):
        unit.lower_bound += 5
    assert unit.transform(torch.tensor(0.0)) == 0.5


@pytest.mark.parametrize("constraint", [Interval(-1e6, 3e6), GreaterThan(-1e6)], ids=repr)
def test_bounds_too_wide_for_the_value_warn(constraint):
    with pytest.warns(UserWarning, match="is 0.01, and will read back as 0: the bounds are too wide"):
        holding(0.01, constraint)


def test_a_shared_constraint_is_not_converted_under_its_first_user():
    shared = Interval(0.1, 0.7)
    precise = holding(0.3, shared, torch.float64)
    holding(0.3, shared, torch.bfloat16)
    assert precise.p.item() == pytest.approx(0.3, abs=1e-15)


def test_a_simplex_with_a_zero_or_in_half_precision():
    assert_close(holding([0, 0.5, 0.5], constraints.simplex).p, torch.tensor([0, 0.5, 0.5]))
    half = holding([0.1, 0.2, 0.7], constraints.simplex, torch.bfloat16)
    half.p = half.p
    assert_close(half.p, torch.tensor([0.1, 0.2, 0.7]).bfloat16())


@pytest.mark.parametrize("build", [Positive, lambda: Bounds([0, -torch.inf], [torch.inf, 1])])
def test_averaging_the_buffers_keeps_an_open_end_open(build):
    model = holding([0.3, 0.3], build())
    averaged = AveragedModel(model, use_buffers=True)
    for use in (lambda: model.load_state_dict(averaged.module.state_dict()), averaged.float):
        for _ in range(2):
            averaged.update_parameters(model)
        assert averaged.module.raw_p_constraint.check(averaged.module.p)
        use()
        assert_close((model.p, averaged.module.p), (torch.full((2,), 0.3),) * 2)


def test_detaching_a_cached_value_in_place_does_not_reach_the_next_reader():
    model = holding(0.3, Positive())
    with cached():
        model.p.detach_()
        assert model.p.requires_grad


def test_cached_decorates_with_or_without_a_call():
    model = holding(0.3, Positive())
    for decorate in (cached, cached()):
        read_twice = decorate(lambda: model.p is model.p)
        assert read_twice() and read_twice() and model.p is not model.p


def test_a_value_far_above_a_small_floor_is_not_at_it():
    for value, side in ((0.01, None), (0.0005, "lower")):
        model = holding(value, GreaterThan(1e-4))
        model.p.backward()
        assert bounds_report(model)[0].at_bound == side


def test_a_report_needs_a_module():
    with pytest.raises(TypeError, match="needs a module, not int"):
        bounds_report(5)


@pytest.mark.parametrize("shape", [(1000, 64), (2**15 + 1,), (3, 2**14)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_large_tensor_gets_the_values_of_its_parts(shape, dtype):
    interval, raw = Interval(-0.3, 0.1).to(dtype), (20 * torch.randn(shape, dtype=dtype)).requires_grad_()
    whole = interval.transform(raw)
    parts = torch.cat([interval.transform(part) for part in raw.flatten().split(4096)]).view(shape)
    assert (whole.min(), whole.max()) == tuple(interval)
    assert_close((whole, *torch.autograd.grad(whole.sum(), raw)), (parts, *torch.autograd.grad(parts.sum(), raw)))


def test_bounds_on_meta_wait_for_their_values():
    with torch.device("meta"):
        interval = Interval(torch.empty(2), torch.empty(2))
    assert repr(interval) == "Interval(..., ...)"
    interval.to_empty(device="cpu").load_state_dict(Interval([0, 1], [2, 3]).state_dict())
    assert interval.transform(torch.zeros(2)).tolist() == [1, 2]


def test_bounds_cannot_become_integers():
    interval = Interval(0.25, 0.75).type(torch.int64)
    with pytest.raises(ValueError, match=r"bounds cannot be of torch\.int64"):
        interval.transform(torch.zeros(()))
    assert interval.type(torch.float32).transform(torch.zeros(())) == 0.5


def test_a_sparse_embedding_is_refused():
    with pytest.raises(ValueError, match="use sparse=False"):
        constrain(nn.Embedding(2, 2, sparse=True), "weight", Interval(-9, 9))


def test_a_report_says_when_it_lacks_the_gradient_to_judge():
    model = holding(0.99, Interval(0, 1))
    assert "no gradient to tell" in str(bounds_report(model))
    model.p.backward()
    assert "no gradient" not in str(bounds_report(model))


def test_a_report_is_a_sync():
    model = holding(0.5, Interval(0, 1))
    with pytest.raises(SyncError, match="cpu at test_edges"), forbid_syncs(model):
        bounds_report(model)
