"""Both questions leave the model, the inputs and the random state as they were, also when the model raises."""

import contextlib
import random
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tensorkit import dependencies, get_provenance, mark, probe


class Untidy(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(4, 4, max_norm=0.1), nn.BatchNorm1d(4)
        self.rnn = nn.GRU(4, 4)
        self.register_buffer("average", torch.zeros(4))
        self.generator = torch.Generator().manual_seed(1)
        self.calls, self.log, self.seen, self.state, self.fails = 0, [], set(), (torch.zeros(1), "a"), False

    def forward(self, x, extra):
        self.calls += 1
        self.log.append(x)
        self.seen.add(self.calls)
        self.state[0].add_(1)
        self.average.data.add_(x.detach().mean(0))
        self.average = self.average + 1
        self.register_buffer("new", x.detach())
        self.norm.train()
        extra["scale"].mul_(2)
        noise = torch.rand(1) + torch.rand(1, generator=self.generator) + random.random() + np.random.rand()
        hidden = self.rnn(self.norm(x.relu_() + self.table(torch.arange(4)).sum(0)))[0]
        if self.fails:
            raise KeyError("from the model")
        hidden = checkpoint(torch.sin, hidden, use_reentrant=torch.is_grad_enabled())
        return hidden * noise * extra.pop("scale") + self.average + self.state[0] + self.calls


def snapshot(model, x, extra):
    tensors = [*model.parameters(), *model.buffers(), model.state[0], x, *extra.values()]
    return {
        "tensors": [(id(t), type(t), t._version, t.requires_grad, t.tolist(), vars(t).copy()) for t in tensors],
        "gradients": [p.grad is not None and (id(p.grad), p.grad.tolist()) for p in model.parameters()],
        "labels": get_provenance(tensors),
        "attributes": [{name: id(value) for name, value in vars(part).items()} for part in model.modules()],
        "containers": (list(model.log), set(model.seen), list(extra)),
        "random": (torch.get_rng_state().tolist(), model.generator.get_state().tolist(), random.getstate()),
        "numpy": repr(np.random.get_state()),
        "hooks": (len(nn.modules.module._global_forward_hooks), len(nn.modules.module._global_forward_pre_hooks)),
        "modes": (torch.is_grad_enabled(), torch.overrides._get_current_function_mode_stack()),
    }


def probed(fn, x, extra, **options):
    assert probe(fn, x, dim=0, expect="causal", args=(extra,), **options).verdict == "violated"


QUESTIONS = {
    "dependencies": dependencies,
    "dependencies of a closure": lambda model, x, extra: dependencies(lambda x, extra: model(x, extra), x, extra),
    "probe": probed,
    "probe of a closure": lambda model, x, extra: probed(lambda x, extra: model(x, extra), x, extra),
    "probe of a method in a closure": lambda model, x, extra: probed(lambda x, e: model.forward(x, e), x, extra),
    "probe of a hidden module": lambda model, x, extra: probed(lambda x, e, m=(model,): m[0](x, e), x, extra),
    "randomised probe": lambda model, x, extra: probed(model, x, extra, randomize=True),
}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("question", QUESTIONS)
def test_nothing_changes(question, fails):
    model, x, extra = Untidy().eval(), torch.randn(5, 4), {"scale": torch.ones(1)}
    model.norm.weight.grad, model.fails = torch.ones(4), fails
    before = snapshot(model, x, extra)
    with pytest.raises(KeyError, match="from the model") if fails else contextlib.nullcontext():
        QUESTIONS[question](model, x, extra)
    assert snapshot(model, x, extra) == before
    assert mark("z", x) is x


def test_a_backward_pass_that_was_pending_still_runs():
    norm, x = nn.BatchNorm1d(2), torch.randn(4, 2)
    loss = norm(x).sum()
    dependencies(norm, x)
    probe(norm, x, dim=0, expect="independent")
    loss.backward()
    assert norm.bias.grad.tolist() == [4, 4]


def test_a_leaf_in_a_closure_keeps_its_gradient():
    weight, inner = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    weight.grad = torch.zeros(2)
    dependencies(lambda x: checkpoint(lambda h: h * inner, x * weight, use_reentrant=True), torch.ones(2))
    assert weight.grad.tolist() == [0, 0] and inner.grad is None


def test_a_lost_parameter_gets_no_gradient_and_the_constructors_are_put_back():
    model, lost = nn.Linear(2, 2), nn.Parameter(torch.ones(2))
    model.gain, before = lost.double(), (dict(vars(nn.Module)), dict(vars(nn.Parameter)))
    dependencies(lambda net, x: (net(x) * net.gain).sum().backward() or net(x), model, torch.ones(2))
    assert lost.grad is None and (vars(nn.Module), vars(nn.Parameter)) == before
    assert not nn.Parameter(torch.ones(1), requires_grad=False).requires_grad


def test_a_compiled_model_is_analysed_and_stays_compiled():
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    model, x = torch.compile(nn.Sequential(nn.BatchNorm1d(2)), backend=backend, fullgraph=True), torch.randn(4, 2)
    model(x)
    assert probe(model, x, dim=0, expect="independent").first_module == "_orig_mod.0"
    assert "input" in dependencies(model, x).sources["output"]
    model(x)
    assert len(runs) == 2


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_model_can_be_probed():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))
    assert probe(model, torch.randn(4, 2), dim=0, expect="independent").verdict == "violated"
    assert model.state_dict()["0.running_mean"].tolist() == [0, 0]


@pytest.mark.slow
def test_one_rank_can_ask_about_a_distributed_model_and_training_goes_on(run_two_ranks):
    printed = run_two_ranks("""
        from tensorkit import dependencies

        net = torch.nn.BatchNorm1d(2)
        net.spare = torch.nn.Parameter(torch.ones(1))
        model = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
        for step in range(3):
            if rank == 0 and step == 1:
                d = dependencies(model, torch.randn(4, 2))
                print(d.unused, "input" in d.sources["output"])
            model(torch.randn(4, 2)).sum().backward()
        print(net.bias.grad.tolist())
    """)
    assert printed == ["{'module.spare': 'never used'} True\n[12.0, 12.0]", "[12.0, 12.0]"]


def test_two_threads_leave_one_model_as_it_was():
    class Slow(nn.Linear):
        def forward(self, x):
            time.sleep(0.02)
            return super().forward(x)

    model = Slow(2, 2)
    weight = model.weight
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda _: dependencies(model, torch.ones(2)), range(6)))
    assert model.weight is weight and not get_provenance(model)
    assert all(report.sources["output"] == {"x", "weight", "bias"} for report in reports)


@pytest.mark.parametrize("question", ["dependencies", "probe"])
@pytest.mark.parametrize("order", ["zero_grad first", "step first", "module's zero_grad"])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_training_step_is_refused_before_anything_changes(question, order, hidden):
    model = nn.Linear(2, 2)
    holder = types.SimpleNamespace(model=model, optimiser=torch.optim.Adam(model.parameters()))
    model(torch.ones(2)).sum().backward()
    before = [(p.tolist(), p.grad.tolist(), type(p), type(p.grad)) for p in model.parameters()]

    def step(x, *_):
        {"zero_grad first": holder.optimiser.zero_grad, "module's zero_grad": holder.model.zero_grad}.get(order, int)()
        (output := holder.model(x)).sum().backward()
        holder.optimiser.step()
        return output

    args = () if hidden else (model,)
    with pytest.raises(RuntimeError, match="holds the real weights"):
        if question == "probe":
            probe(step, torch.ones(3, 2), dim=0, expect="independent", args=args)
        dependencies(step, torch.ones(3, 2), *args)
    assert [(p.tolist(), p.grad.tolist(), type(p), type(p.grad)) for p in model.parameters()] == before
    assert not holder.optimiser.state and not get_provenance([model, model.weight.grad])


def test_a_bare_parameter_keeps_its_gradient_and_an_inner_optimiser_works():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = gradient = torch.zeros(2)

    def adapt(x):
        latent = torch.zeros(2, requires_grad=True)
        optimiser = torch.optim.SGD([latent], lr=0.1)
        (latent * weight - x).square().sum().backward()
        optimiser.step()
        return latent

    assert dependencies(adapt, torch.ones(2)).sources["output"] == {"x"}
    assert weight.grad is gradient and gradient.tolist() == [0, 0] and not get_provenance([weight, gradient])
