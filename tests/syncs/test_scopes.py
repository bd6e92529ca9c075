import contextlib
import gc
import inspect
import sys
import threading
import tracemalloc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tensorkit
from tensorkit import SyncError, allow_syncs, find_syncs, forbid_syncs, get_provenance, track_provenance, tracking


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))


def train(model, optimiser, x, steps=2):
    for _ in range(steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "NAdam", "Adamax"])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("everything", [False, True])
def test_a_plain_step_is_clean_and_unchanged(kind, foreach, everything):
    x, states = torch.randn(8, 4), []
    for watched in (False, True):
        model = mlp()
        optimiser = getattr(torch.optim, kind)(model.parameters(), foreach=foreach)
        for _ in range(2):  # the second scope meets state that it did not see being made
            with forbid_syncs(*() if everything else (model, x, optimiser)) if watched else contextlib.nullcontext():
                train(model, optimiser, x)
        states.append(model.state_dict())
    assert_close(*states, rtol=0, atol=0)


def test_only_what_derives_from_the_declared_tensors_counts():
    x, other, buffer = torch.ones(3), torch.ones(3), torch.zeros(3)
    earlier_view = x[1]
    with find_syncs(x) as found:
        other.sum().item(), buffer[0].item()
        buffer[0] = x[0]
        line = next_line()
        earlier_view.item(), (other * x).sum().item(), buffer[1].item()
        host = x.cpu()
        host[0].item(), (host * 2).tolist(), print(host)
        x.tolist()
    assert [(s.op, s.lineno - line, s.count) for s in found] == [("item", 0, 3), ("cpu", 1, 1), ("tolist", 3, 1)]


def test_the_constructors_copy_to_the_device_is_found_once():
    x = torch.ones(1)
    with find_syncs(x) as found:
        x.copy_(tensorkit.tensor([1.0], device=x.device))
    assert [(s.op, s.count) for s in found] == [("to", 1)]


def test_existing_gradients_are_on_the_gpu():
    model = nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    with pytest.raises(SyncError, match="item"), forbid_syncs(model):
        model.bias.grad.item()


class Peeking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        gradient.tolist()
        return gradient * 2


@pytest.mark.parametrize("how", ["method", "function", "grad"])
@pytest.mark.parametrize("setting", ["plain", "tracked", "tracking outside", "tracking inside", "device mode"])
def test_python_code_in_a_backward_pass_is_heard(how, setting):
    weight = torch.ones(2, requires_grad=True)
    x = track_provenance(torch.ones(2), "x") if "track" in setting else torch.ones(2)
    outer = {"tracking outside": tracking(), "device mode": torch.device("cpu")}.get(setting, contextlib.nullcontext())
    with outer, find_syncs(weight) as found, tracking() if setting == "tracking inside" else contextlib.nullcontext():
        loss = Peeking.apply(weight * x).sum()
        if how == "grad":
            (weight.grad,) = torch.autograd.grad(loss, weight)
        else:
            (torch.Tensor.backward if how == "method" else torch.autograd.backward)(loss)
    assert [(s.op, s.lineno) for s in found] == [("tolist", Peeking.backward.__code__.co_firstlineno + 2)]
    assert get_provenance(weight.grad) == get_provenance(x) and weight.grad.tolist() == [2, 2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_sync_runs_twice(reentrant):
    x = torch.ones(2, requires_grad=True)
    with find_syncs(x) as found:
        checkpoint(lambda v: (v * v[0].item()).sin(), x, use_reentrant=reentrant).sum().backward()
    assert [(s.op, s.count) for s in found] == [("item", 2)]


@pytest.mark.parametrize("snippet", ["x[:n]", "torch.zeros(n)", "x.view(n, 2)", "range(n)", "x.add_(1, alpha=n)"])
def test_the_error_comes_through_torch_before_anything_changes(snippet):
    x, n = torch.zeros(4), torch.tensor(2)
    with pytest.raises(SyncError, match="wait for the GPU"), forbid_syncs(x, n):
        eval(snippet, {"torch": torch, "x": x, "n": n})
    assert x.tolist() == [0] * 4


def test_scopes_nest_and_allowances_end():
    x, y = torch.ones(()), torch.ones(())
    with find_syncs(x, y) as outer:
        with pytest.raises(KeyError), allow_syncs():
            x.item()
            with find_syncs(x) as inner:
                x.tolist(), y.tolist()
            raise KeyError
        with pytest.raises(SyncError), forbid_syncs(y):
            float(x)
            int(y)
        bool(y)
    assert [(s.op, s.count) for s in inner] == [("tolist", 1)]
    assert [s.op for s in outer] == ["float", "int", "bool"]
    with allow_syncs():
        assert not torch.overrides.has_torch_function((x,))


def test_another_thread_is_not_watched():
    x, values = torch.ones(()), []
    with forbid_syncs(x):
        thread = threading.Thread(target=lambda: values.append(x.item()))
        thread.start()
        thread.join()
    assert values == [1]


def test_remedies_fit_the_cause():
    x = torch.eye(2)
    with find_syncs(x) as found:
        torch.distributions.Normal(x, x + 1)
        torch.linalg.cholesky(x)
        x[x > 0]
    for sync, word in zip(found, ["validate_args=False", "cholesky_ex", "torch.where"], strict=True):
        assert word in sync.remedy and word in str(found) and f"test_scopes.py:{sync.lineno}" in str(found)


@pytest.mark.filterwarnings("ignore:.*(deprecated|not supported)")
def test_other_ways_to_run_a_function_still_work():
    def function(x: torch.Tensor):
        return x.sin().sum()

    x = torch.randn(2, 3)
    ways = [
        torch.vmap(function),
        torch.func.grad(function),
        torch.jit.script(function),
        torch.compile(function, backend="eager"),
        lambda v: torch.sparse.sum(torch.eye(2).to_sparse().to(v.dtype) * v[0, 0]),
    ]
    for way in ways:
        expected = way(x)
        with find_syncs(x) as found:
            way(x).sum().item()
            result = way(x)
        assert_close(result, expected, rtol=0, atol=0)
        assert [s.op for s in found] == ["item"]


@pytest.mark.slow
def test_memory_stays_flat():
    model, x = nn.Linear(4, 3), torch.randn(8, 4)
    optimiser = torch.optim.Adam(model.parameters())

    def loop(steps):
        for _ in range(steps):
            train(model, optimiser, x, 1)
            host = model(x).cpu()
        gc.collect()
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()  # it keeps attribute names
        return tracemalloc.get_traced_memory()[0], weakref.ref(host)

    with find_syncs(model, x) as found:
        loop(5)
        tracemalloc.start()
        try:
            before, _ = loop(20)
            after, last = loop(300)
        finally:
            tracemalloc.stop()
        assert after - before < 10_000 and last() is None
    assert [(s.op, s.count) for s in found] == [("cpu", 325)]


@pytest.mark.parametrize(
    "constraint",
    [
        tensorkit.Interval(0, 1),
        tensorkit.GreaterThan(0),
        tensorkit.LessThan(1),
        tensorkit.Positive(),
        tensorkit.Bounds([0, 0], [1, torch.inf]),
        torch.distributions.constraints.simplex,
    ],
    ids=repr,
)
@pytest.mark.parametrize("scope", [contextlib.nullcontext, tensorkit.cached])
def test_our_constraints_keep_their_promise(constraint, scope):
    model, x = nn.Linear(2, 1), torch.ones(2)
    nn.init.constant_(model.weight, 0.5)
    tensorkit.constrain(model, "weight", constraint)
    with forbid_syncs(model, x), scope():
        (model(x) + model(x)).backward()
        if isinstance(constraint, tensorkit.Interval):
            constraint.log_abs_det_jacobian(constraint.inverse_transform(constraint.transform(x.half())))
    with pytest.raises(SyncError), forbid_syncs(model):
        model.weight = model.weight  # the checked way in does read
