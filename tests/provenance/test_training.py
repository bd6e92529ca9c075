"""Labels through backward passes, optimisers and modules."""

import contextlib
import copy
import gc
import inspect
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tensorkit import clear_provenance, detach_provenance, get_provenance, track_provenance, tracking

scopes = pytest.mark.parametrize("scope", [contextlib.nullcontext, tracking], ids=["always-on", "scope"])
OPTIMISERS = [
    pytest.param(lambda params, cls=cls, flags=flags: cls(params, lr=0.05, **flags), id=f"{cls.__name__}-{flags}")
    for cls in (torch.optim.SGD, torch.optim.Adam)
    for flags in ({}, {"foreach": True}, {"fused": True})
]


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Linear(4, 1))


def fit(make_optimiser, x, y, steps=4):
    model = network()
    optimiser = make_optimiser(model.parameters())
    for _ in range(steps):
        optimiser.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimiser.step()
    return model


@scopes
@pytest.mark.parametrize("make_optimiser", OPTIMISERS)
def test_training_is_bit_identical_and_labelled(make_optimiser, scope):
    x, y = torch.randn(8, 3), torch.randn(8, 1)
    with scope():
        model = fit(make_optimiser, *track_provenance((x, y), "train"))
        predictions = model.eval()(track_provenance(torch.randn(2, 3), "test"))
    assert_close(model.state_dict(), fit(make_optimiser, x, y).state_dict(), rtol=0, atol=0)
    for tensor in (*model.parameters(), model[1].running_mean, model[1].running_var):
        assert get_provenance(tensor) == {"train"}
    assert all(isinstance(p, nn.Parameter) and p.is_leaf for p in model.parameters())
    assert get_provenance(predictions) == {"train", "test"} and not get_provenance((x, y))


@pytest.mark.parametrize("make_optimiser", OPTIMISERS)
def test_why_points_at_the_pooled_statistics(make_optimiser):
    train, test = track_provenance(torch.randn(8, 3), "train"), track_provenance(torch.randn(4, 3), "test")
    with tracking(on_escape="raise", history=True) as t:
        mean, line = torch.cat([train, test]).mean(0), inspect.currentframe().f_lineno
        model = fit(make_optimiser, train - mean, torch.randn(8, 1))
    assert get_provenance(model) == {"train", "test"}
    for target in (model, *model.parameters()):
        first = t.why(target, "test")[0]
        assert (first.op, first.filename, first.lineno) == ("cat", __file__, line)
    assert "backward" in [step.op for step in t.why(model[0].weight, "test")]
    assert t.why(model, "other") == []


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "Adagrad", "NAdam", "LBFGS", "Rprop", "Adafactor"])
def test_other_optimisers(name):
    def train(x):
        model = network()
        optimiser = getattr(torch.optim, name)(model.parameters())

        def closure():
            optimiser.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            return loss

        optimiser.step(closure)
        optimiser.step(closure)
        return list(model.parameters())

    x = torch.randn(8, 3)
    parameters = train(track_provenance(x, "train"))
    assert_close(parameters, train(x))
    assert all(get_provenance(p) == {"train"} for p in parameters)


@pytest.mark.parametrize("make_optimiser", OPTIMISERS)
def test_one_optimiser_does_not_mix_two_models(make_optimiser):
    models = {"a": nn.Linear(2, 1), "b": nn.Linear(2, 1)}
    optimiser = make_optimiser([p for model in models.values() for p in model.parameters()])
    for _ in range(2):
        for label, model in models.items():
            model(track_provenance(torch.ones(2), label)).sum().backward()
        optimiser.step()
    assert [get_provenance(model) for model in models.values()] == [{"a"}, {"b"}]


@scopes
def test_silent_writes(scope):
    x, ids = track_provenance((torch.randn(4, 2, 3), torch.tensor([[0, 1]])), "x")
    with scope():
        for module, data in [
            (nn.InstanceNorm1d(2, track_running_stats=True), x),
            (nn.Embedding(3, 2, max_norm=0.1), ids),
            (nn.EmbeddingBag(3, 2, max_norm=0.1), ids),
        ]:
            module(data)
            assert get_provenance(module) == {"x"}
        for module, data in [(nn.BatchNorm1d(2).eval(), x), (nn.Embedding(3, 2), ids), (nn.LayerNorm(3), x)]:
            module(data)
            assert not get_provenance(module)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@scopes
@pytest.mark.parametrize(("function", "slope"), [(Cube, 12.0), (Reverse, -1.0)])
def test_custom_functions(function, slope, scope):
    x = torch.tensor(2.0, requires_grad=True)
    with scope():
        y = function.apply(track_provenance(x, "x"))
        y.backward()
    assert x.grad == slope and get_provenance(y) == get_provenance(x.grad) == {"x"}


@scopes
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("labelled", ["input", "target"])
def test_checkpointing(labelled, reentrant, scope):
    data = {"input": torch.randn(4, 3, requires_grad=True), "target": torch.randn(4, 1)}
    model, plain = network(), network()
    F.mse_loss(plain(data["input"]), data["target"]).backward()
    data[labelled] = track_provenance(data[labelled], labelled)
    with scope():
        F.mse_loss(checkpoint(model, data["input"], use_reentrant=reentrant), data["target"]).backward()
    for parameter, reference in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(parameter.grad, reference.grad)
        assert get_provenance(parameter.grad) == {labelled} and not get_provenance(parameter)
    assert labelled == "input" or not get_provenance(data["input"])


def test_every_way_to_a_gradient():
    weight, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    x, seen = track_provenance(torch.ones(2), "x"), []
    with tracking() as t:
        hidden = weight * 2
        hidden.retain_grad()
        hidden.register_hook(seen.append)
        hidden.register_hook(lambda gradient: seen.append(gradient.sum().item()))
        loss = (hidden * x).square().sum() + unused.sum()
        loss.backward(inputs=[weight, hidden], retain_graph=True)
        (first,) = torch.autograd.grad(loss, weight, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), weight)
        (scaled,) = torch.autograd.grad(unused * 2, unused, grad_outputs=x)
    assert list(map(get_provenance, (weight.grad, hidden.grad, seen[0], first, second, scaled))) == [{"x"}] * 6
    assert unused.grad is None and second.tolist() == [8.0, 8.0]
    assert [escape.op for escape in t.escapes] == ["item"]


@scopes
def test_a_gradient_penalty(scope):
    weight, x = nn.Parameter(torch.ones(2)), track_provenance(torch.ones(2), "x")
    with scope():
        (slope,) = torch.autograd.grad((weight * weight * x).sum(), weight, create_graph=True)
        slope.square().sum().backward()
    assert get_provenance(slope) == get_provenance(weight.grad) == {"x"} and weight.grad.tolist() == [8, 8]


def test_packed_sequences_with_plain_lengths_are_no_escape():
    x = track_provenance(torch.rand(2, 2, 3), "x")
    with tracking(on_escape="raise"):
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, 1])
        output, lengths = nn.utils.rnn.pad_packed_sequence(nn.LSTM(3, 2)(packed)[0])
    assert get_provenance(output) == {"x"} and not get_provenance((packed.batch_sizes, lengths))


def test_a_hand_written_update_through_data():
    model = nn.Linear(2, 1)
    with tracking():
        model(track_provenance(torch.ones(2), "train")).sum().backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    assert get_provenance(model(torch.ones(2))) == {"train"}


def test_a_trained_model_behaves_like_any_other():
    model = fit(
        lambda params: torch.optim.SGD(params, lr=0.1), *track_provenance((torch.randn(8, 3), torch.randn(8, 1)), 1)
    )
    fresh = network()
    fresh.load_state_dict(model.state_dict())
    for other in (fresh, copy.deepcopy(model).double(), nn.Parameter(model[0].weight)):
        assert get_provenance(other) == {1}
    assert repr(model[0].bias).startswith("Parameter containing:\ntensor(")

    clear_provenance(model)
    assert {type(p) for p in model.parameters()} == {nn.Parameter} and not vars(model[0].weight)
    with tracking():
        assert not get_provenance([model(torch.ones(2, 3)), model.state_dict(), model[0].weight.grad])
    model(track_provenance(torch.ones(2, 3), 2))
    assert get_provenance(model) == {2} and get_provenance(fresh) == {1}


def test_a_detached_loss_labels_nothing():
    weight = torch.ones(2, requires_grad=True)
    with tracking():
        loss = (weight * track_provenance(torch.tensor([2.0, 3.0]), "x")).sum()
        loss += track_provenance(torch.tensor(1.0), "y")
        detach_provenance(loss).backward()
    assert weight.grad.tolist() == [2.0, 3.0] and not get_provenance(weight.grad)


@pytest.mark.parametrize(
    "scope", [contextlib.nullcontext, lambda: tracking(history=True)], ids=["always-on", "history"]
)
@pytest.mark.slow
def test_memory_stays_flat_over_ten_thousand_steps(scope):
    weight, x = nn.Parameter(torch.ones(2)), torch.ones(2)
    optimiser = torch.optim.SGD([weight], lr=1e-3, momentum=0.9)

    def train(steps):
        for _ in range(steps):
            optimiser.zero_grad()
            loss = weight.dot(track_provenance(x, "train")).square()
            loss.backward()
            optimiser.step()
            loss.item()
        gc.collect()
        return sys.getallocatedblocks()  # a leak of one object a step would add 9,000

    with scope():
        blocks = train(1000)
        growth = train(9000) - blocks
    assert growth < 900 and get_provenance(weight) == {"train"}


@pytest.mark.parametrize(
    "scope", [contextlib.nullcontext, lambda: tracking(history=True)], ids=["always-on", "history"]
)
def test_tensors_are_freed_without_the_cycle_collector(scope):
    gc.disable()
    try:
        with scope():
            data, buffer = torch.ones(2, requires_grad=True), torch.zeros(2)
            x = track_provenance(data, "x")
            buffer[0] = x.sum()
            result = buffer * x
            result.retain_grad()
            result.sum().backward()
            references = [weakref.ref(t) for t in (data, data.grad, buffer, x, result, buffer.untyped_storage())]
            del data, buffer, x, result
            assert [reference() for reference in references] == [None] * 6
    finally:
        gc.enable()


@pytest.mark.parametrize("wrap", [torch.autograd.Variable, torch.Tensor, torch.FloatTensor])
@pytest.mark.parametrize("make", [lambda x: x, lambda x: x * 2, lambda x: x[1:]])
def test_a_plain_tensor_on_labelled_memory_has_its_labels(wrap, make):
    data, model = torch.ones(6, 2), nn.Linear(2, 1)
    test, optimiser = track_provenance(data[3:], "test"), torch.optim.SGD(model.parameters())
    with tracking() as scope:
        test.sum()
        for batch, verdict in [(data[:3], "clean"), (make(test), "tainted")]:
            model(wrap(batch)).sum().backward()
            optimiser.step()
            assert scope.check(model, "test").verdict == verdict
