"""No edit is lost, and nothing that is not an edit changes the model."""

import contextlib
import copy
import gc
import io
import math
import pickle
import random
import warnings

import gpytorch
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tensorkit import Interval, Positive, bounds_report, cached, constrain, track_provenance, unconstrain

no_warning = pytest.mark.filterwarnings("error::UserWarning")
methods = pytest.mark.parametrize("method", ["transform", "project"])


def line(constraint=None, value=0.5, **options):
    model = nn.Linear(2, 2)
    nn.init.constant_(model.bias, value)
    return model if constraint is None else constrain(model, "bias", constraint, **options)


def assert_bias(model, *expected):
    assert_close(model.bias.detach(), torch.tensor(expected).expand(2).float(), atol=1e-4, rtol=0)


def add(value):
    value += 0.1
    return value


ARITHMETIC = {
    "+=": add,
    "of a view": lambda v: add(v[:]),
    "of a function's view": lambda v: add(torch.flatten(v)),
    "method": lambda v: v.mul_(-1).abs_().add_(0.1),
    "ReLU": lambda v: nn.ReLU(inplace=True)(v) + 0.1,
    "threshold": lambda v: F.threshold(v, 1, 0.6, inplace=True),
    "function": lambda v: torch.clamp_(v, min=0.6),
    "operator": lambda v: torch.ops.aten.add_.Tensor(v, 0.1),
    "labelled operand": lambda v: v.add_(track_provenance(torch.tensor(0.1), "a")),
}


@pytest.mark.parametrize("labels", [set(), {"a"}])
@pytest.mark.parametrize("scope", [torch.enable_grad, cached])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_in_grad_mode_changes_only_its_tensor(name, scope, labels):
    model = track_provenance(line(Interval(0, 9)), labels)
    with pytest.warns(UserWarning, match="no_grad") as caught, scope():
        for _ in range(3):
            result = ARITHMETIC[name](model.bias)
            assert_close(result, torch.full((2,), 0.6))
    assert [warning.filename for warning in caught] == [__file__]
    assert_bias(model, 0.5)
    result.sum().backward()
    assert model.raw_bias.grad is not None


@pytest.mark.filterwarnings("ignore:this changes a copy")
@pytest.mark.parametrize("reentrant", [False, True])
def test_arithmetic_under_checkpointing(reentrant):
    model, x = line(Interval(0, 9)), torch.ones(2, requires_grad=True)
    checkpoint(lambda x: add(model.bias) * x, x, use_reentrant=reentrant).sum().backward()
    assert_bias(model, 0.5)
    assert_close(x.grad, torch.full((2,), 0.6))


@no_warning
def test_assignments_write_back_in_grad_mode_with_no_warning():
    model = line(Interval(0, 9))
    model.bias += 1
    model.bias[0] += 1
    model.bias[1:] *= 2
    assert_bias(model, 2.5, 3)
    model.requires_grad_(False).bias.mul_(2)  # a frozen Parameter allows this too
    assert_bias(model, 5, 6)


@pytest.mark.parametrize("way", ["fused", "usual", "by hand"])
def test_a_held_handle_never_undoes_a_step(way):
    model = line(Interval(0, 9))
    handle = model.bias.data
    handle[1] = 0.5
    model(torch.ones(2)).sum().backward()
    if way == "by hand":
        model.raw_bias.data -= 0.1
    else:
        torch.optim.Adam(model.parameters(), lr=0.1, fused=way == "fused").step()
    stepped = model.bias.detach().clone()
    for edit in (lambda: handle.__setitem__(0, 0), lambda: torch.add(handle, 1, out=handle)):
        with pytest.raises(ValueError, match="before the parameter last changed"):
            edit()
    assert torch.equal(model.bias, stepped) and stepped[1] < 0.49


@pytest.mark.parametrize(("raw", "bound"), [(-200, 0.0), (200, 9.0)])
@pytest.mark.parametrize("way", ["assign", "init", "index"])
def test_setting_a_saturated_value_frees_it(raw, bound, way):
    model = line(Interval(0, 9))
    model.raw_bias.data.fill_(raw)
    if way == "assign":
        model.bias = bound
    elif way == "init":
        nn.init.constant_(model.bias, bound)
    else:
        model.bias.data[0] = bound
    model.bias.sum().backward()
    assert 0 < model.bias[0] < 9 and model.raw_bias.grad[0] > 0
    assert (model.raw_bias[1] == raw) == (way == "index")


@pytest.mark.parametrize("read", [lambda m: m.bias, lambda m: m.state_dict()["bias"], lambda m: copy.deepcopy(m).bias])
@pytest.mark.parametrize("edit", [lambda w: torch.clamp_(w, min=2.0), lambda w: torch.add(w, 1.5, out=w)])
def test_a_function_edits_through_a_handle_that_is_not_the_latest(edit, read):
    model = constrain(nn.Linear(1, 1), "bias", Interval(0, 9, initial_value=0.5))
    handle, later = model.bias.data, model.bias
    edit(handle)
    assert_close((read(model), later), (torch.tensor([2.0]), torch.tensor([0.5])))


@pytest.mark.parametrize("scope", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_kept", [False, True])
def test_weights_can_be_loaded_by_hand_through_a_state_dict(scope, is_kept):
    model = line(Interval(0, 9))
    with scope():
        state = model.state_dict()
        assert_bias(model, 0.5)
        state["bias"].copy_(torch.tensor(2.0))
        state["bias"][:].mul_(2)
    state = state if is_kept else None
    assert_bias(model, 4)
    model.state_dict()["bias"].fill_(10)
    with pytest.raises(ValueError, match="outside the bounds"):
        model(torch.ones(2))
    assert_bias(model, 4)


def test_a_moving_average_over_state_dicts_counts_once():
    average, model = line(Interval(0, 9)), line(Interval(0, 9), 4)
    expected = (average.raw_bias + model.raw_bias) / 2
    for key, entry in average.state_dict().items():
        if entry.is_floating_point():
            entry.lerp_(model.state_dict()[key], 0.5)
    assert_close(average.bias, Interval(0, 9).transform(expected))


@pytest.mark.parametrize("scope", [torch.enable_grad, torch.no_grad, cached])
@pytest.mark.parametrize("labels", [set(), {"a"}])
def test_the_plain_name_freezes_and_thaws(scope, labels):
    model = track_provenance(line(Interval(0, 9)), labels)
    with scope():
        model.bias.requires_grad = False
        assert not model.raw_bias.requires_grad and not model.bias.requires_grad
        model.bias.detach().requires_grad_()
        assert not model.raw_bias.requires_grad
        model.bias.requires_grad_()
    model.bias.sum().backward()
    assert model.raw_bias.grad.all()


def test_a_diagonal_can_be_filled():
    model = constrain(nn.Linear(2, 2), "weight", Interval(-2, 2))
    torch.diagonal(model.weight).data.fill_(1)
    assert_close(model.weight.diag(), torch.ones(2))


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model = line(Interval(0, 9))
        model.bias.add_(1)
        assert_bias(model, 1.5)


def test_other_subclasses_and_the_compiler_take_a_value_as_a_tensor():
    class Other(torch.Tensor):
        pass

    model, other = line(Interval(0, 9)), torch.ones(2).as_subclass(Other)
    assert type(model.bias + other) is type(other * model.bias) is Other and type(model.bias + 1) is torch.Tensor
    double = torch.compile(lambda v: v[:1] * 2, backend="aot_eager", fullgraph=torch.__version__ >= "2.7")
    assert_close(double(model.bias), torch.ones(1))


@methods
@pytest.mark.parametrize("other_method", ["transform", "project", None])
@pytest.mark.parametrize("form", ["all", "without the value"])
@no_warning
def test_an_updated_state_dict_loads_the_update(method, other_method, form):
    model = line(Interval(0, 9), method=method)
    other = line(Interval(1, 5), 2, method=other_method) if other_method else line(value=2)
    pretrained, state = other.state_dict(), model.state_dict()
    if form != "all" and other_method == "transform":
        del pretrained["bias"]  # as in format 1
    state.update(pretrained)
    model.load_state_dict(state)
    assert_bias(model, 2)


@methods
@no_warning
def test_the_stale_form_is_the_one_that_matches(method):
    model, twin, other = line(Interval(0, 9), method=method), line(Interval(0, 9)), line(Interval(0, 9), 2)
    model.load_state_dict(twin.state_dict() | {"bias": torch.full((2,), 0.5001)})
    assert model.bias[0] > 0.50005
    model.load_state_dict(other.state_dict() | {"bias": model.bias.detach().clone()})
    assert_bias(model, 2)
    with pytest.warns(UserWarning, match="'bias' and its raw form disagree"):
        model.load_state_dict(twin.state_dict() | {"bias": torch.ones(2)})
    assert_bias(model, 0.5)


def test_a_state_dict_that_shares_memory_behaves_as_torchs_does():
    model = line(Interval(0, 8))
    state = model.state_dict()
    state["raw_bias"].zero_()
    model.load_state_dict(state)
    assert_bias(model, 4)
    (state := model.state_dict())["bias"][0] = 1
    model.load_state_dict(state)
    assert_bias(model, 1, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("constraint", [lambda: Interval(-0.3, 9), Positive, lambda: Positive(torch.exp)])
@no_warning
def test_rounding_is_no_disagreement(dtype, constraint):
    saved, model = line(constraint()), line(constraint())
    for _ in range(20):
        saved.raw_bias.data.normal_(0, 3)
        for state in (saved.state_dict(), copy.deepcopy(saved).to(dtype).state_dict()):
            coarse = torch.float32 if dtype is torch.float64 else dtype
            model.load_state_dict({key: value.to(coarse) for key, value in state.items()})
            assert_close(model.bias, saved.bias, rtol=0.1, atol=0.1)


@pytest.mark.filterwarnings("ignore:.*disagree")
def test_interpolated_state_dicts_load():
    def kernel(value):
        made = gpytorch.kernels.RBFKernel(lengthscale_constraint=Positive())
        made.lengthscale = value
        return made

    for make, name in ((lambda value: line(Positive(), value), "bias"), (kernel, "lengthscale")):
        first, second, model = make(1.0).state_dict(), make(3.0).state_dict(), make(9.0)
        model.load_state_dict({key: first[key] + 0.5 * (second[key] - first[key]) for key in first})
        assert 1.8 < getattr(model, name).min() < 2.1


def test_data_parallels_replicas_train(monkeypatch):
    def broadcast(tensors, devices, detach=False):  # the only part that needs two GPUs
        return [[(tensor.detach() if detach else tensor).clone() for tensor in tensors] for _ in devices]

    scope = nn.parallel.replicate.__globals__
    monkeypatch.setitem(scope, "_broadcast_coalesced_reshape", broadcast)
    model, x = nn.Sequential(line(Interval(0, 9))), torch.ones(2)
    expected = torch.autograd.grad(2 * model(x).sum(), model[0].raw_bias)[0]
    sum(replica(x).sum() for replica in nn.parallel.replicate(model, [0, 1])).backward()
    assert_close(model[0].raw_bias.grad, expected)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch cannot shard over gloo")
@pytest.mark.slow
def test_both_fsdps(run_two_ranks):
    printed = run_two_ranks("""
        from torch.distributed.fsdp import FullyShardedDataParallel as First, fully_shard
        from tensorkit import Interval, constrain

        def layer(method):
            return constrain(torch.nn.Linear(2, 4), "bias", Interval(-1, 1, initial_value=0), method=method)

        def train(model, evaluate=False):
            optimiser = torch.optim.SGD(model.parameters(), lr=30)
            model(torch.ones(2)).sum().backward()
            if evaluate:
                torch.no_grad()(model)(torch.ones(2))
            optimiser.step()

        for method, original in [("transform", False), ("transform", True), ("project", True)]:
            model = First(layer(method), device_id=torch.device("cpu"), use_orig_params=original)
            train(model)
            with First.summon_full_params(model):
                print(model.module.bias.round().tolist())
        model = fully_shard(layer("project"), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        train(model, evaluate=True)
        print(model.state_dict()["bias"].full_tensor().tolist())
    """)
    assert printed == ["\n".join([str([-1.0] * 4)] * 4)] * 2


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return x * self.scale


@methods
@pytest.mark.parametrize(
    "convert", [torch.fx.symbolic_trace, lambda m: torch.export.export(m, (torch.ones(2),)).module()]
)
def test_bounds_hold_in_a_traced_module(method, convert):
    traced = convert(nn.Sequential(constrain(Scale(), "scale", Interval(-1, 1), method=method)))
    gc.collect()
    traced(torch.ones(2)).sum().backward()
    torch.optim.SGD(traced.parameters(), lr=100).step()
    assert traced(torch.ones(2)).tolist() == [-1, -1]


@pytest.mark.parametrize("flat", [False, True])
@no_warning
def test_master_copies_warn_and_a_second_model_does_not(flat):
    model, other = line(Interval(0, 1), method="project"), line()
    other(model(torch.ones(2))).sum().backward()
    torch.optim.SGD(other.parameters()).step()
    masters = [nn.Parameter(parameter.detach().clone()) for parameter in model.parameters()]
    optimiser = torch.optim.SGD([nn.utils.parameters_to_vector(masters).detach()] if flat else masters)
    with pytest.warns(UserWarning, match="copy of 'bias'") as caught:
        optimiser.step()
        optimiser.step()
    assert len(caught) == 1
    unconstrain(model, "bias")


def test_a_projected_parameter_saves_as_a_plain_one():
    model, file = line(Interval(0, 1), method="project"), io.BytesIO()
    torch.save(dict(model.named_parameters()), file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=True)["bias"], model.bias)


def test_a_report_says_outside():
    projected, broken = line(Interval(0, 9), method="project"), line(Interval(0, 9))
    projected.bias.data.fill_(100)
    broken.raw_bias.data[0] = math.nan
    kernel = gpytorch.kernels.RBFKernel(lengthscale_constraint=Interval(0.1, 2, transform=None))
    kernel.raw_lengthscale.data.fill_(0.09)
    simplex = line(torch.distributions.constraints.simplex)
    simplex.raw_bias.data.fill_(math.nan)
    rows = [bounds_report(model)[0] for model in (projected, broken, kernel, simplex)]
    assert [(row.at_bound, row.count) for row in rows] == [("outside", count) for count in (2, 1, 1, 2)]
    assert "outside (1 of 2)" in str(bounds_report(broken))


class Life:
    """A constrained model beside a plain one, to which the same is done."""

    def __init__(self, rng):
        self.lower, self.upper = rng.choice([(0.0, 1.0), (-1.0, 2.0), (0.25, 0.75)])
        self.rng, self.method, self.plain, self.handle = rng, rng.choice(["transform", "project"]), line(), None
        self.model = line(Interval(self.lower, self.upper), method=self.method)

    def step(self, other):
        gradient, bias = self.rng.uniform(-0.4, 0.4), self.plain.bias.data
        if self.method == "project":
            bias.sub_(gradient).clamp_(self.lower, self.upper)
        else:
            share = ((bias - self.lower) / (self.upper - self.lower)).logit(1e-6) - gradient
            bias.copy_(self.lower + share.sigmoid() * (self.upper - self.lower))
        for parameter in self.model.parameters():
            parameter.grad = torch.full_like(parameter, gradient)
        torch.optim.SGD(self.model.parameters(), lr=1.0, fused=self.rng.random() < 0.5).step()

    def both(self, act, on_model=None, is_checked=True):
        """Do `act` to both models. If that leaves the bounds, the constrained one must refuse."""
        act(trial := copy.deepcopy(self.plain))
        if min((trial.bias - end).abs().min() for end in (self.lower, self.upper)) < 1e-3:
            return  # rounding decides
        if ((trial.bias > self.lower) & (trial.bias < self.upper)).all():
            (on_model or act)(self.model)
            act(self.plain)
        elif is_checked:
            with pytest.raises(ValueError, match="outside the bounds"):
                (on_model or act)(self.model)
                self.model.bias  # noqa: B018

    def edit(self, other):
        x, index = self.rng.uniform(0, 1.2), self.rng.randrange(2)
        edits = [
            lambda m: nn.init.constant_(m.bias, x),
            lambda m: m.bias.data.mul_(x),
            lambda m: m.bias.detach().__setitem__(index, x),
            lambda m: torch.narrow(m.bias, 0, index, 1).data.fill_(x),
            lambda m: torch.mul(m.bias.data, x, out=m.bias.data),
            torch.no_grad()(lambda m: F.threshold(m.bias, 0.5, x, inplace=True)),
        ]
        self.both(self.rng.choice(edits), is_checked=self.method == "transform")

    def compute(self, other):
        if self.method == "transform":
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "this changes a copy")
                self.rng.choice(list(ARITHMETIC.values())[:-1])(self.model.bias)

    def hold(self, other):
        self.handle = self.model.bias.data

    def edit_through_the_handle(self, other):
        if self.handle is not None:
            x = self.rng.uniform(0.3, 0.7)
            try:
                self.handle[0] = x
            except ValueError as error:
                assert "before the parameter last changed" in str(error)
            else:
                self.plain.bias.data[0] = x

    def load(self, other):
        state = safetensors.torch.load(safetensors.torch.save(other.model.state_dict()))
        if self.rng.random() < 0.5:
            state = self.model.state_dict() | state
        assign, self.handle = self.rng.random() < 0.5, None
        self.both(
            lambda m: m.load_state_dict(other.plain.state_dict()), lambda m: m.load_state_dict(state, assign=assign)
        )

    def load_an_edit(self, other):
        value = torch.tensor([self.rng.uniform(0, 1.2), 0.5])
        self.both(lambda m: m.load_state_dict(m.state_dict() | {"bias": value}))

    def copy(self, other):
        self.model = self.rng.choice([copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])(self.model)
        self.model, self.handle = self.model.to(self.rng.choice([torch.float32, torch.float64])), None

    def switch(self, other):
        self.method, self.handle = self.rng.choice(["transform", "project"]), None
        constrain(unconstrain(self.model, "*"), "b*", Interval(self.lower, self.upper), method=self.method)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
@no_warning
def test_random_lives(seed):
    rng = random.Random(seed)
    lives = [Life(rng) for _ in range(3)]
    acts = [
        "step",
        "step",
        "edit",
        "edit",
        "compute",
        "hold",
        "edit_through_the_handle",
        "load",
        "load_an_edit",
        "copy",
        "switch",
    ]
    for _ in range(80):
        life, other = rng.sample(lives, 2)
        getattr(life, rng.choice(acts))(other)
        for each in lives:
            assert_close(each.model.bias.float(), each.plain.bias, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize(
    "view", [lambda v: v.detach().numpy(), lambda v: np.asarray(v.data), lambda v: v.data[0].numpy()[:]]
)
def test_an_edit_through_numpy(view, is_cached):
    layer = constrain(nn.Linear(2, 1), "weight", Interval(0, 1, initial_value=0.5))
    with cached() if is_cached else contextlib.nullcontext():
        view(layer.weight)[...] = 0.25
        assert_close(layer.weight, torch.full((1, 2), 0.25))
        kept = view(layer.weight)
        for value in (0.5, 0.75):
            layer(torch.ones(2))
            kept[...] = value
            assert_close(layer.weight, torch.full((1, 2), value))
        kept[...] = 2
        with pytest.raises(ValueError, match="edit of 'weight' was refused"):
            layer(torch.ones(2))
        assert_close(layer.weight, torch.full((1, 2), 0.75))


def test_arrays_that_are_only_kept_change_nothing():
    layer, history = constrain(nn.Linear(2, 1), "weight", Interval(0, 1, initial_value=0.5)), []
    twin = copy.deepcopy(layer)
    for model in (layer, twin):
        for _ in range(3):
            history += [model.weight.detach().numpy()] if model is layer else []
            model(torch.ones(2)).backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert history[0].min() == 0.5 > history[1].max() > history[2].max()
    history.clear()
    assert torch.equal(layer.weight, twin.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_old_array_is_a_snapshot(dtype):
    layer = constrain(nn.Linear(2, 1).to(dtype), "weight", Interval(0, 1, initial_value=0.5))
    old = layer.weight.detach().view(torch.int16).numpy()
    layer.weight = 0.75
    old[...] = 0
    with pytest.warns(UserWarning, match="does not reach the model"):
        assert_close(layer.weight, torch.full((1, 2), 0.75, dtype=dtype))
    assert not old.any()
