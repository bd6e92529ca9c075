"""Both methods inside the code that real networks meet: loaders, adapters, sharding and edits in place."""

import copy
import math
import pickle
from contextlib import nullcontext
from functools import partial

import gpytorch
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.func import functional_call
from torch.nn.utils import prune
from torch.testing import assert_close

from tensorkit import (
    Bounds,
    GreaterThan,
    Interval,
    Positive,
    bounds_report,
    cached,
    constrain,
    forbid_syncs,
    get_provenance,
    track_provenance,
    unconstrain,
)

methods = pytest.mark.parametrize("method", ["transform", "project"])


def line(constraint=None, value=0.5, dtype=torch.float32, **options):
    model = nn.Linear(2, 1, dtype=dtype)
    nn.init.constant_(model.weight, value)
    return model if constraint is None else constrain(model, "weight", constraint, **options)


def filled(value):
    return torch.full((1, 2), value)


def step(model, gradient, optimiser=torch.optim.SGD):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, gradient)
    optimiser(model.parameters(), lr=1.0).step()


@pytest.mark.parametrize("assign", [False, True])
def test_bounds_that_were_made_on_meta_come_from_the_checkpoint(assign):
    with torch.device("meta"):
        model = line(GreaterThan(torch.full((2,), 0.3)))
    if not assign:
        with pytest.raises(ValueError, match="no values yet"):
            model.to_empty(device="cpu")(torch.ones(2))
    model.load_state_dict(line(GreaterThan(torch.full((2,), 0.3))).state_dict(), assign=assign)
    assert_close((model.raw_weight_constraint.lower_bound, model.weight), (torch.full((2,), 0.3), filled(0.5)))


def lent(model, weight):
    return functional_call(nn.Sequential(model), {"0.weight": weight}, torch.ones(2)).sum()


@pytest.mark.parametrize("scope", [nullcontext, cached, torch.no_grad])
def test_a_lent_value_acts_as_in_a_plain_module_and_is_given_back(scope):
    model, plain, weights = line(Interval(0, 1)), line(), torch.rand(3, 1, 2)
    plain.bias, raw = model.bias, model.raw_weight.clone()
    for run in (lambda f: f(weights[0]), lambda f: torch.func.grad(f)(weights[0]), lambda f: torch.vmap(f)(weights)):
        with scope():
            assert_close(run(partial(lent, model)), run(partial(lent, plain)), rtol=0, atol=0)
            assert_close(model.weight, filled(0.5))
    assert torch.equal(model.raw_weight, raw) and "tensorkit_loans" not in vars(model)


def test_loans_nest_and_end_after_an_error():
    model, outer = line(Interval(0, 1)), nn.Identity()
    outer.inner = model
    outer.forward = lambda x: (lent(model, x) - model.bias, model.weight.clone())
    for name, given, value in (("weight", 0.75, 0.75), ("raw_weight", 0.0, 0.5)):
        inner, after = functional_call(outer, {f"inner.{name}": filled(given)}, filled(0.25))
        assert_close((inner, after), (torch.tensor([0.5]), filled(value)))
    with pytest.raises(ValueError, match="the value for 'weight'"):
        functional_call(outer, {"inner.weight": filled(0.75)}, filled(2.0))
    assert_close(model.weight, filled(0.5))


def test_tying_is_refused_and_copying_is_not():
    model, other = line(Interval(0, 1)), line(Interval(0, 1), 0.25)
    for source in (other, line(value=0.25)):
        with pytest.raises(ValueError, match="raw_weight"):
            model.weight = source.weight
    state = other.state_dict() | {"weight": filled(0.9)}
    for given in (state, dict(reversed(state.items()))):
        assert_close(functional_call(model, given, torch.ones(2)), other(torch.ones(2)))
    assert_close(model.weight, filled(0.5))
    for value in (other.weight.detach(), nn.Parameter(filled(0.75))):
        model.weight = value
        assert_close(model.weight, value)


def test_a_load_that_fails_on_shape_changes_nothing():
    model = line(Interval(100.3, 110), 105)
    before, state = model.weight.detach().clone(), copy.deepcopy(model).bfloat16().state_dict()
    with pytest.raises(RuntimeError, match="shape"):
        model.load_state_dict(state | {"raw_weight": torch.zeros(3, 3).bfloat16()}, assign=True)
    assert torch.equal(model.weight, before)


@methods
def test_a_partial_load_says_so(method):
    model = nn.Sequential(*(line(Interval(0, 1), method=method) for _ in range(3)))
    with pytest.raises(RuntimeError, match=r"'1\.weight'.*partial"):
        model.load_state_dict(nn.Sequential(line(), line(value=2), line()).state_dict())


def test_modules_that_were_given_one_constraint_stay_apart(tmp_path):
    shared = Interval(0.1, 0.7)
    first, second = line(shared), line(shared)
    safetensors.torch.save_file(nn.Sequential(first, second).state_dict(), tmp_path / "both")
    before, twin = second.weight.detach().clone(), copy.deepcopy(second)
    first.bfloat16()
    line(twin.raw_weight_constraint, dtype=torch.float64)
    assert torch.equal(second.weight, before) and twin.raw_weight_constraint.lower_bound.dtype is torch.float32


LINKS = [Positive, lambda: Positive(torch.exp), lambda: Interval(0, 4), lambda: Interval(0, 4, transform=None)]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("saved", LINKS)
@pytest.mark.parametrize("own", LINKS)
def test_tensors_alone_carry_the_value(saved, own, tmp_path):
    from torch.distributed import checkpoint

    state, first, second, stock = line(saved(), 2).state_dict(), line(own()), line(own()), line()
    with pytest.warns(UserWarning, match="disagree"):
        first.load_state_dict(safetensors.torch.load(safetensors.torch.save(state | {"weight": filled(3.0)})))
    checkpoint.save(state, checkpoint_id=tmp_path)
    checkpoint.load(target := second.state_dict(), checkpoint_id=tmp_path)
    second.load_state_dict(target)
    stock.load_state_dict(state, strict=False)
    assert_close([first.weight, second.weight, stock.weight], [filled(2.0)] * 3)
    assert repr(second) == repr(line(own()))


def test_unconstraining_through_a_submodule_releases_a_tie_outside_it():
    model = nn.Sequential(line(), line())
    model[1].weight = model[0].weight
    unconstrain(constrain(model, "0.weight", Positive())[0], "weight")
    assert model[1].weight is model[0].weight
    assert_close(model[1].weight, filled(0.5))


def test_small_values():
    with pytest.warns(UserWarning, match="too wide"):
        line(Interval(-1e4, 2e4), 4e-4)
    assert [bounds_report(line(c, 1e-9))[0].at_bound for c in (Positive(), GreaterThan(1e-12))] == [None, None]


EDITS = {
    "init": lambda m: nn.init.constant_(m.weight, 0.25),
    "item": lambda m: m.weight.__setitem__(0, 0.25),
    "data": lambda m: setattr(m.weight, "data", m.weight.data.sub_(0.25)),
    "new data": lambda m: setattr(m.weight, "data", filled(0.25)),
    "view": lambda m: m.weight.data[0].view(2).mul_(0.5),
    "function of a view": lambda m: torch.transpose(m.weight.detach(), 0, 1).fill_(0.25),
    "data of a function's view": lambda m: torch.narrow(m.weight, 1, 0, 2).data.fill_(0.25),
    "view among several": lambda m: torch.unbind(m.weight)[0].data.fill_(0.25),
    "einsum": lambda m: torch.einsum("ij->ji", m.weight).data.fill_(0.25),
    "no-op cast": lambda m: m.weight.float().contiguous().data.fill_(0.25),
    "function under no_grad": torch.no_grad()(lambda m: torch.clamp_(m.weight, max=0.25)),
    "out": lambda m: torch.mul(filled(0.5), 0.5, out=m.weight.data),
    "foreach": lambda m: torch._foreach_mul_([m.weight.data], 0.5),
}


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_written_back_or_raises(edit, labelled):
    model, narrow = (track_provenance(line(Interval(low, 1)), "a" if labelled else set()) for low in (0, 0.4))
    EDITS[edit](model)
    with pytest.raises(ValueError, match="outside the bounds"):
        EDITS[edit](narrow)
        narrow(torch.ones(2))
    assert_close((model.weight, narrow.weight), (filled(0.25), filled(0.5)))


def test_labels_follow_an_edit_and_a_stale_value_is_refused():
    model = line(Interval(0, 1))
    model.weight.data += track_provenance(filled(0.25), "adapter")
    assert get_provenance(model.raw_weight) == get_provenance(pickle.loads(pickle.dumps(model.weight))) == {"adapter"}
    old = model.weight.detach()
    step(model, 1.0)
    with pytest.raises(ValueError, match="before the parameter last changed"):
        old.mul_(0.5)


@methods
def test_globs_constrain_all_or_none(method):
    model = nn.Sequential(line(), line(value=2), line())
    for names in ("*.weight", ["0.weight", "*.gate"]):
        with pytest.raises(ValueError, match=r"outside the bounds|no parameter"):
            constrain(model, names, Interval(0, 1), method=method)
        assert not bounds_report(model)
    constrain(model, ["[02].weight", "0.weight"], Interval(0, 1), method=method)
    assert [row.name for row in bounds_report(model)] == ["0.weight", "2.weight"]
    assert b"tensorkit" not in pickle.dumps(unconstrain(model, "*"))


@methods
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_equal_ends_fix_an_element(method, dtype):
    model = line(Bounds([0.3, -math.inf], [0.3, 1]), 0.3, method=method).to(dtype)
    model(torch.ones(2, dtype=dtype)).backward()
    torch.optim.AdamW(model.parameters(), lr=0.1).step()
    assert model.weight[0, 0] == torch.tensor(0.3, dtype=dtype) > model.weight[0, 1]
    assert bounds_report(model)[0].at_bound is None


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_projection_leaves_an_ordinary_model_and_does_not_sync():
    model = line(Interval(torch.zeros(2), 1), method="project")
    assert type(model) is nn.Linear and list(model.state_dict()) == ["weight", "bias"]
    torch.jit.script(model)
    with forbid_syncs(model):
        step(model, -1.0)
    assert model.weight.tolist() == [[1, 1]] and bounds_report(model)[0].at_bound == "upper"


def test_bounds_without_a_transform_are_projected():
    model = line(Interval(0, 1, transform=None))
    for each in (model, pickle.loads(pickle.dumps(model))):
        step(each, 1.0)
        assert each.raw_weight.tolist() == each.weight.tolist() == [[0, 0]]
    with pytest.raises(ValueError, match="outside"):
        model.load_state_dict(model.state_dict() | {"raw_weight": filled(2.0)})


def test_a_report_reads_gpytorchs_own_constraints():
    kernel = gpytorch.kernels.RBFKernel(lengthscale_constraint=gpytorch.constraints.Interval(0.1, 2.0))
    kernel.raw_lengthscale.data.fill_(30)
    assert [(row.name, row.at_bound) for row in bounds_report(kernel)] == [("lengthscale", "upper")]


def toy_config():
    return transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8
    )


@methods
def test_a_merged_adapter_is_kept(method):
    model = constrain(nn.Sequential(line()), "0.weight", Interval(-2, 2), method=method)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=1, lora_alpha=1, target_modules=["0"], init_lora_weights=False)
    )
    expected = adapted(torch.ones(2))
    assert_close(adapted.merge_and_unload()(torch.ones(2)), expected)


def test_bert_still_returns_hidden_states():
    model = transformers.BertModel(toy_config())
    model.gate = nn.Parameter(torch.ones(()))
    constrain(model, ["gate", "*.LayerNorm.weight"], Positive())
    assert len(model(torch.ones(1, 3).long(), output_hidden_states=True).hidden_states) == 3


@methods
@pytest.mark.parametrize("saved_under", [None, -1, -3])
def test_constraining_inside_from_pretrained(method, saved_under, tmp_path):
    class Bounded(transformers.BertModel):
        def __init__(self, config):
            super().__init__(config)
            constrain(self, "pooler.dense.weight", Interval(-1, 1), method=method)

    saved = transformers.BertModel(toy_config())
    if saved_under:
        constrain(saved, "pooler.dense.weight", Interval(saved_under, -saved_under))
    saved.save_pretrained(tmp_path)
    for cls in (transformers.BertModel, Bounded):
        loaded = cls.from_pretrained(tmp_path)
        assert_close(loaded.pooler.dense.weight, saved.pooler.dense.weight)
    step(loaded, 50.0)
    assert loaded.pooler.dense.weight.unique().tolist() == [-1]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch cannot shard over gloo")
@pytest.mark.slow
def test_fsdp(run_two_ranks):
    printed = run_two_ranks("""
        from torch.distributed.fsdp import fully_shard
        from tensorkit import Interval, bounds_report, constrain

        def refusal(action):
            try:
                action()
            except ValueError as error:
                return "before sharding" in str(error)

        mesh, bounds = torch.distributed.init_device_mesh("cpu", (2,)), Interval([-1.0, -2.0], 3)
        transformed = fully_shard(constrain(torch.nn.Linear(2, 4), "weight", bounds), mesh=mesh)
        projected = fully_shard(torch.nn.Linear(2, 4), mesh=mesh)
        mistakes = lambda: constrain(projected, "weight", bounds), lambda: setattr(transformed, "weight", 0.5)
        print(*map(refusal, mistakes))
        for model in (transformed, constrain(projected, "weight", bounds, method="project")):
            model(torch.ones(2)).sum().backward()
            torch.optim.SGD(model.parameters(), lr=100).step()
            model.load_state_dict(model.state_dict())
            print(model.state_dict()["weight"].full_tensor()[3].tolist(), bounds_report(model)[0].at_bound)
    """)
    assert printed == ["True True\n[-1.0, -2.0] lower\n[-1.0, -2.0] lower"] * 2


def test_edits_through_held_views_and_in_inference_mode():
    model = line(Interval(-1, 2))
    first, _ = model.weight.data.chunk(2, dim=1)
    model(torch.ones(2))
    first.fill_(0.25)
    model.weight.T.data[1] = 0.75
    assert_close(model.weight, torch.tensor([[0.25, 0.75]]))
    with torch.inference_mode():
        nn.init.eye_(model.weight)
    assert_close(model.weight, torch.eye(1, 2))


def test_a_backup_through_data_can_be_restored():
    model = line(Interval(0, 1))
    weight = model.weight
    backup, weight.data = weight.data, filled(0.25)
    weight.data.mul_(0.5)
    assert_close(model.weight, filled(0.125))
    weight.data = backup
    assert_close(model.weight, filled(0.5))


def test_a_projection_outlives_the_original_of_a_copy_and_warns_when_it_is_lost():
    model = copy.copy(line(Interval(0, 1), method="project"))
    step(model, 9.0)
    assert model.weight.tolist() == [[0, 0]]
    prune.identity(model, "weight")
    with pytest.warns(UserWarning, match="bounds no longer hold"):
        step(model, 9.0)


def test_a_value_that_sat_on_its_bound_in_half_precision_loads():
    model = line(Interval(0, 0.3), 0.3, method="project").bfloat16().float()
    model.load_state_dict(model.state_dict())
    assert torch.equal(model.weight, filled(0.3))


def test_constraining_through_a_submodule_takes_a_tie_outside_it_along():
    model = nn.Sequential(line(), line())
    model[1].weight = model[0].weight
    constrain(model[0], "weight", Positive())
    assert_close([model[0].weight, model[1].weight], [filled(0.5)] * 2)
    assert model[0].raw_weight is model[1].raw_weight and len(list(bounds_report(model))) == 1
    assert_close(unconstrain(model[1], "weight").weight, model[0].weight)


def test_a_parameter_that_nothing_else_holds_needs_no_search(monkeypatch):
    monkeypatch.delattr("gc.collect")
    optimiser = torch.optim.SGD((layer := line()).parameters())
    assert constrain(layer, "weight", Positive()).raw_weight is optimiser.param_groups[0]["params"][0]
    monkeypatch.delattr("gc.get_objects")
    assert_close(constrain(line(), "weight", Positive()).weight, filled(0.5))
