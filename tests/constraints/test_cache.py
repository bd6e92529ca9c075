"""A cached run must equal an uncached one, whatever happens inside the scope."""

import contextlib
import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tensorkit import Interval, cached, constrain, unconstrain

X = torch.linspace(0, 1, 4, dtype=torch.float64)


class Decay(nn.Module):
    def __init__(self, rate=0.3):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(rate, dtype=torch.float64))

    def forward(self, x):
        for _ in range(3):
            x = x - self.rate * x
        return x.square().sum()


def decay(rate=0.3):
    return constrain(Decay(rate), "rate", Interval(0, 1))


def accumulation(model):
    for _ in range(3):
        model(X).backward()


def fused_steps(model):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1, fused=True)
    for _ in range(3):
        optimiser.zero_grad()
        model(X).backward()
        model(X)  # refills the cache between the backward pass and the step
        optimiser.step()


def lbfgs(model):
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        loss = (model(X) - 0.5).square()
        loss.backward()
        return loss

    optimiser.step(closure)


def checkpointing(model):
    for reentrant in (True, False):
        (model(X) + checkpoint(model, X.clone().requires_grad_(), use_reentrant=reentrant) + model(X)).backward()


def grad_modes(model):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not model.rate.requires_grad
            model.rate.fill_(0.25)
            assert model.rate.item() == pytest.approx(0.25)
        model(X).backward()


def threads(model):
    model(X)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: model.rate).result() is not model.rate
        pool.submit(setattr, model, "rate", 0.6).result()


def deep_copies(model):
    model(X)
    for rate in (0.1, 0.2, 0.4):
        twin = copy.deepcopy(model)
        twin.rate = rate
        (twin(X) * model(X)).backward()
        assert twin.raw_rate.grad is not None


def edits(model):
    changes = [
        lambda: model.raw_rate_constraint.upper_bound.fill_(0.9),
        lambda: setattr(model.raw_rate_constraint, "lower_bound", 0.1),
        lambda: model.load_state_dict(decay(0.5).state_dict()),
        lambda: setattr(model.raw_rate, "data", torch.tensor(1.0).double()),
        lambda: nn.init.constant_(model.rate, 0.4),
        lambda: model.float().double(),
        lambda: model.requires_grad_(False),
        lambda: model.requires_grad_(True),
        lambda: constrain(unconstrain(model, "rate"), "rate", Interval(0, 2)),
    ]
    seen = []
    for change in changes:
        model(X)
        change()
        seen.append((model.rate.item(), model.rate.requires_grad))
    return seen


@pytest.mark.parametrize(
    "scenario", [accumulation, fused_steps, lbfgs, checkpointing, grad_modes, threads, deep_copies, edits]
)
def test_cached_and_uncached_agree(scenario):
    outcomes = []
    for scope in (contextlib.nullcontext, cached):
        model = decay()
        with scope():
            seen = scenario(model)
            model(X).backward()
            outcomes.append((seen, model.rate, model.raw_rate.grad))
    assert_close(*outcomes, rtol=1e-12, atol=1e-12)


def test_a_value_is_computed_once_per_scope():
    model = decay()

    @cached()
    def read_twice():
        first = model.rate
        with cached():
            assert model.rate is first
        assert model.rate is first
        return first

    assert read_twice() is not read_twice()
    with pytest.raises(KeyError), cached():
        raise KeyError
    assert model.rate is not model.rate


def test_a_scope_keeps_no_dead_module_alive():
    with cached():
        for rate in (0.1, 0.2, 0.3):
            model = decay(rate)
            assert model.rate.item() == pytest.approx(rate)
            raw = weakref.ref(model.raw_rate)
            del model
            assert raw() is None
