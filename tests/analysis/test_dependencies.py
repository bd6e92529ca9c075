"""Sources, reasons for a missing gradient, marks and pictures."""

import copy
import inspect
import itertools
import re
import shutil
import sys
import threading
from collections import namedtuple
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import torch.distributions as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from tensorkit import Interval, cached, constrain, dependencies, get_provenance, mark, track_provenance


class Through(nn.Module):
    """Has the parameters `p` and `q` and the buffer `store`, and computes what it is told to."""

    def __init__(self, function):
        super().__init__()
        self.p, self.q = nn.Parameter(torch.rand(3) + 1), nn.Parameter(torch.rand(3))
        self.register_buffer("store", torch.zeros(3))
        self.function = function

    def forward(self, x):
        return self.function(self, x)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, passes):
        ctx.passes = passes
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient if ctx.passes else None, None


def under(mode, function):
    with mode():
        return function()


def analyse(function):
    return dependencies(Through(function), torch.rand(3))


CUTS = [
    ("detach", lambda m, x: m.q * m.p.detach()),
    ("data", lambda m, x: m.q * m.p.data),
    ("detach", lambda m, x: m.q * (m.p * 2).detach_()),
    ("argmax", lambda m, x: m.q[(m.p * x).argmax()]),
    ("topk", lambda m, x: m.q[m.p.topk(2).indices]),
    ("gt", lambda m, x: torch.where(m.p > x, m.q, 0)),
    ("long", lambda m, x: m.q * m.p.long()),
    ("item", lambda m, x: m.q * m.p.sum().item()),
    ("argmin", lambda m, x: m.q[m.p.argmin().item()]),
    ("tensor", lambda m, x: m.q * torch.tensor([m.p[0], m.p[1], 1.0])),
    ("sample", lambda m, x: m.q * mark("z", dist.Normal(m.p, 1.0).sample())),
    ("argmax", lambda m, x: (m.p.detach(), m.q[m.p.argmax()])[1]),
    ("detach", lambda m, x: m.q * Round.apply(m.p, True).detach()),
    ("detach", lambda m, x: m.q * m.store.copy_(m.p.detach())),
]


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(("op", "function"), CUTS)
def test_a_cut_names_its_op_and_line(op, function):
    line = function.__code__.co_firstlineno
    assert analyse(function).unused == {"p": f"gradient cut by {op} at test_dependencies.py:{line}"}


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("never used", lambda m, x: m.q * x),
        ("never used", lambda m, x: m.q.to(m.p).view(m.p.shape) + torch.zeros_like(m.p) + m.p.element_size()),
        ("result discarded", lambda m, x: (m.p * x, m.q)[1]),
        ("result discarded", lambda m, x: (m.store.copy_(m.p.detach()), m.q)[1]),
        ("gradient cut by no_grad", lambda m, x: m.q * under(torch.no_grad, lambda: m.p * x)),
        ("gradient cut by no_grad", lambda m, x: m.q * under(torch.no_grad, lambda: m.p[:1])),
        ("gradient cut by no_grad", lambda m, x: (under(torch.no_grad, lambda: x.__setitem__(0, m.p[0])), m.q * x)),
        ("gradient cut by inference_mode", lambda m, x: m.q + under(torch.inference_mode, lambda: m.p * x)),
        ("gradient cut by autograd.Function", lambda m, x: m.q * Round.apply(m.p, False)),
        (None, lambda m, x: m.q * Round.apply(m.p, True)),
        (None, lambda m, x: m.q * m.p.round()),
        (None, lambda m, x: (m.q, m.p)),
        (None, lambda m, x: m.q * m.p.detach() + m.p),
        (None, lambda m, x: m.q * mark("z", dist.Normal(m.p, 1.0).rsample())),
        (None, lambda m, x: checkpoint(lambda q: q * m.p, m.q, use_reentrant=True)),
        (None, lambda m, x: checkpoint(lambda q: q * m.p, m.q, use_reentrant=False)),
    ],
)
def test_unused_is_what_a_backward_pass_leaves_out(reason, function):
    model = Through(function)
    unused = dependencies(model, torch.rand(3)).unused
    assert {name: text.partition(" at ")[0] for name, text in unused.items()} == ({"p": reason} if reason else {})

    result = model(torch.rand(3))
    sum(out.sum() for out in (result if isinstance(result, tuple) else [result]) if out is not None).backward()
    assert {name for name, parameter in model.named_parameters() if parameter.grad is None} == set(unused)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    model = Through(lambda m, x: m.q * x)
    with mode():
        assert dependencies(model, torch.rand(3)).unused == {"p": "never used"}


def test_a_frozen_parameter_is_a_source_and_not_unused():
    d = dependencies(Through(lambda m, x: m.q * x).requires_grad_(False), torch.rand(3))
    assert (d.sources, d.unused) == ({"output": {"q", "x"}}, {})


def test_a_tensor_computed_before_the_call_leads_back_to_its_parameter():
    model = Through(lambda m, x: m.doubled * m.q)
    model.doubled = 2 * model.p
    d = dependencies(model, torch.rand(3))
    assert (d.sources, d.unused) == ({"output": {"p", "q"}}, {})


def test_a_parameter_that_is_held_elsewhere_is_still_followed():
    model = Through(lambda m, x: {"score": m.prior.log_prob(x), "pick": x[captured.argmax()]})
    model.prior, captured = dist.Normal(model.p, torch.ones(2, 3)), model.q
    d = dependencies(model, torch.rand(3))
    assert d.sources == {"score": {"x", "p"}, "pick": {"x", "q"}}
    assert d.unused["q"].startswith("gradient cut by argmax") and not get_provenance([model, model.prior.loc])


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_compressed_sparse_buffer():
    model = Through(lambda m, x: m.edges @ x)
    model.register_buffer("edges", torch.eye(3).to_sparse_csr())
    assert dependencies(model, torch.rand(3)).sources == {"output": {"x", "edges"}}


def test_sources_go_through_buffer_writes_and_their_views():
    def function(m, x):
        before = m.store + 0
        m.store[x.argmax()] = m.p[0]
        return {"before": before, "after": m.window + 0}

    model = Through(function)
    model.register_buffer("window", model.store[:2])
    assert dependencies(model, torch.rand(3)).sources == {"before": {"store"}, "after": {"window", "x", "p"}}


def test_batchnorm_reads_its_statistics_only_when_evaluating():
    norm, x = nn.BatchNorm1d(2), torch.randn(4, 2)
    assert dependencies(norm, x).sources["output"] == {"input", "weight", "bias"}
    assert dependencies(norm.eval(), x).sources["output"] == {"input", "weight", "bias", "running_mean", "running_var"}


def test_a_tied_parameter_has_its_first_name():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    assert dependencies(model, torch.tensor([1])).sources == {"output": {"input", "0.weight"}}


def test_names_of_inputs_and_outputs():
    Pair = namedtuple("Pair", "left right")
    x = torch.ones(2)

    def fn(a, batch, *rest, **options):
        return Pair(a + batch["ids"][0], [rest[0] * 1, options["fn"] * 1, None])

    assert dependencies(fn, x, {"ids": [x], "n": 3}, x, fn=x).sources == {
        "left": {"a", "batch.ids.0"},
        "right.0": {"rest.0"},
        "right.1": {"fn"},
    }
    assert dependencies(lambda x, y: (x, y), x, x).sources == {"output.0": {"x"}, "output.1": {"y"}}
    assert dependencies(torch.add, x, other=x).sources == {"output": {"args.0", "other"}}


def test_modules_behind_methods_partials_and_arguments():
    model, x = nn.Linear(2, 2), torch.ones(2)
    for d in (dependencies(model.forward, x), dependencies(partial(model.forward), x)):
        assert d.sources == {"output": {"input", "weight", "bias"}}
    assert dependencies(lambda net, x: net(x), model, x).sources == {"output": {"x", "net.weight", "net.bias"}}


def test_a_distribution_is_an_output():
    d = analyse(lambda m, x: dist.Independent(dist.Normal(m.q * x, m.p), 1))
    assert (d.sources, d.unused) == ({"output": {"x", "p", "q"}}, {})


@pytest.mark.parametrize(
    "call",
    [
        lambda x: dependencies(lambda net, **rest: x, nn.Linear(1, 1), **{"net.bias": x}),
        lambda x: dependencies(lambda x: {"a.b": x, "a": {"b": x}}, x),
        lambda x: dependencies(lambda x: [mark("z", x), mark("z", x)], x),
        lambda x: dependencies(lambda x: {"z": 2 * mark("z", x)}, x),
        lambda x: dependencies(Through(lambda m, x: mark("p", x)), x),
    ],
)
def test_colliding_names(call):
    with pytest.raises(ValueError, match="two things are called"):
        call(torch.ones(1))


def test_a_mark_may_be_returned_under_its_own_name():
    assert dependencies(lambda x: {"z": mark("z", x + 1)}, torch.ones(1)).sources == {"z": {"x"}}


def test_the_users_own_labels_stay_out_of_the_report():
    model, x = nn.Linear(2, 2), track_provenance(torch.ones(2), "bias")
    with torch.no_grad():
        model.weight += track_provenance(torch.ones(2), "train")
    other = track_provenance(torch.ones(2), "other")
    d = dependencies(lambda net, x: (net(x), x * other * other.sum().item()), model, x)
    assert d.sources == {"output.0": {"x", "net.weight", "net.bias"}, "output.1": {"x"}} and not d.escapes
    assert (get_provenance(model), get_provenance(x)) == ({"train"}, {"bias"})


def test_a_constrained_model_inside_a_cache():
    model = constrain(Through(lambda m, x: m.q * x), "q", Interval(0, 1))
    with cached():
        value = model.q
        d = dependencies(model, torch.ones(3))
        assert torch.equal(model.q, value) and not get_provenance(model.q)
    assert {"x", "raw_q"} <= d.sources["output"] and set(d.unused) == {"p"} and not d.escapes


def test_an_argument_that_cannot_be_labelled_is_an_escape():
    d = dependencies(lambda array, box, n: torch.tensor(array) + box.x, np.ones(2), SimpleNamespace(x=torch.ones(2)), 3)
    assert [(e.op, e.labels) for e in d.escapes] == [
        ("ndarray argument", {"array"}),
        ("SimpleNamespace argument", {"box"}),
    ]
    assert "may be incomplete" in repr(d)


def test_marks_give_the_graph_through_a_buffer():
    def chain(start):
        states = torch.zeros(2)
        states[0] = mark("a", dist.Normal(start, 1.0).sample())
        b = mark("b", dist.Normal(states[0], 1.0).sample())
        return mark("c", b + 1) * 2

    assert dependencies(chain, torch.tensor(0.0)).sources == {"a": {"start"}, "b": {"a"}, "c": {"b"}, "output": {"c"}}


@pytest.mark.parametrize(
    "build",
    [
        lambda p: dist.MultivariateNormal(p, torch.diag(p)),
        lambda p: dist.MultivariateNormal(p, scale_tril=torch.diag(p)),
        lambda p: dist.LowRankMultivariateNormal(p, p[:, None], p),
        lambda p: dist.Dirichlet(p),
        lambda p: dist.Beta(p, p),
        lambda p: dist.Uniform(-p, p),
        lambda p: dist.Binomial(5, p),
        lambda p: dist.Geometric(p),
        lambda p: dist.Multinomial(5, p),
        lambda p: dist.OneHotCategorical(p),
        lambda p: dist.LogNormal(p, p),
        lambda p: dist.HalfCauchy(p),
        lambda p: dist.StudentT(p),
        lambda p: dist.Poisson(p),
        lambda p: dist.MixtureSameFamily(dist.Categorical(p), dist.Normal(p, p)),
    ],
    ids=lambda build: re.findall(r"dist\.(\w+)", inspect.getsource(build))[0],
)
def test_argument_checks_are_no_escapes(build):
    d = dependencies(lambda p: build(p).log_prob(mark("z", build(p).sample())), torch.tensor([0.3, 0.7]))
    assert (d.sources, d.escapes) == ({"z": {"p"}, "output": {"p", "z"}}, [])


def test_mark_does_nothing_elsewhere():
    x, seen = torch.ones(1), []

    def fn(y):
        thread = threading.Thread(target=lambda: seen.append(mark("other thread", x)))
        thread.start()
        thread.join()
        seen.append(dependencies(lambda v: mark("inner", v), y).sources)
        return mark("outer", y)

    assert dependencies(fn, x).sources == {"outer": {"y"}, "output": {"outer"}}
    assert seen[0] is x and seen[1] == {"inner": {"v"}, "output": {"inner"}}
    assert mark("z", x) is x and mark("n", 3) == 3


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "needs a module or a function", lambda x: dependencies(x)),
        (TypeError, "missing a required argument", lambda x: dependencies(nn.ReLU())),
        (TypeError, "returned no tensor", lambda x: dependencies(lambda x: "text", x)),
        (TypeError, "must be a string", lambda x: dependencies(lambda x: mark(x, "z"), x)),
        (TypeError, "needs a tensor, not int", lambda x: dependencies(lambda x: mark("z", 1), x)),
        (TypeError, "TorchScript", lambda x: dependencies(torch.jit.script(nn.Linear(1, 1)), x)),
        (ValueError, "lazy parameters", lambda x: dependencies(nn.LazyLinear(1), x)),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call(torch.ones(1))


def test_a_transformer_is_drawn_by_layer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3)
    model.layers[1].spare = nn.Linear(1, 1)
    d = dependencies(model, torch.randn(2, 4, 8))
    boxes = re.findall(r'label="(.*?)"', d.to_dot())
    assert len(d.sources["output"]) == 37 and len(boxes) == 10
    assert {"layers.0.*", "layers.1.self_attn.*", "layers.1.spare.*\\nnever used"} <= set(boxes)


AWKWARD = ['say "hi"', "a]-->b[c", "<b>&amp;</b>", "back\\", "\\N", "`**x**`", "__init__", "#35;", "end", "θ"]


def awkward_report():
    return dependencies(lambda x: dict.fromkeys(AWKWARD, x), torch.ones(1))


def test_names_stay_text_in_mermaid():
    texts = re.findall(r'^  n\d+\["([\w .#;]*)"\]:::output$', awkward_report().to_mermaid(), re.MULTILINE)
    assert [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), text) for text in texts] == AWKWARD


def test_names_stay_text_in_dot():
    labels = re.findall(r'^  n\d+ \[label="((?:[^"\\]|\\["\\])*)", fillcolor', awkward_report().to_dot(), re.MULTILINE)
    assert [re.sub(r"\\(.)", r"\1", label).replace("&amp;", "&") for label in labels] == ["x", *AWKWARD]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_the_names_as_they_are():
    svg = ElementTree.fromstring(awkward_report()._repr_mimebundle_()["image/svg+xml"])
    assert {text.text for text in svg.findall(".//{*}text")} == {"x", *AWKWARD}


def test_without_graphviz_a_notebook_gets_mermaid(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert awkward_report()._repr_mimebundle_()["text/markdown"].startswith("```mermaid\nflowchart LR\n")


def test_modules_nested_200_deep():
    model = nn.Linear(2, 2)
    for _ in range(200):
        model = nn.Sequential(model)
    report = dependencies(model, torch.ones(2))
    assert "0." * 200 + "weight" in report.sources["output"] and "input" in str(report)


def test_the_work_is_linear_in_layers_that_each_have_an_escape_and_a_cut():
    def calls(count):
        layers = [
            Through(lambda m, x: x * m.p if (x * m.q.detach()).sum().isfinite() or True else x) for _ in range(count)
        ]
        made = itertools.count()
        sys.setprofile(lambda *_: next(made))
        try:
            assert len(dependencies(nn.Sequential(*layers), torch.ones(3)).unused) == count
        finally:
            sys.setprofile(None)
        return next(made)

    calls(1)
    assert calls(400) < 4.4 * calls(100)


class Wired(nn.Module):
    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.wiring(self, x)


def renormalised(m, x):
    chosen = m.gate(x).softmax(-1).topk(1).values
    return chosen / chosen.sum(-1, keepdim=True) * m.body(x)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("wiring", "is_zero"),
    [
        (lambda m, x: m.gate(x).topk(1).values.softmax(-1) * m.body(x), True),
        (renormalised, True),
        (lambda m, x: m.gate(x).round() + m.body(x), True),
        (lambda m, x: checkpoint(lambda h: m.gate(h).sign() * h, m.body(x), use_reentrant=True), True),
        (lambda m, x: m.gate(x).topk(2).values.softmax(-1)[:, :1] * m.body(x), False),
        (lambda m, x: (m.gate(x) + m.body(x)).softmax(-1), False),
        (lambda m, x: 1e-12 * m.gate(x) + m.body(x), False),
        (lambda m, x: nn.functional.batch_norm(m.gate(x), None, None, training=True) + m.body(x), False),
    ],
)
def test_a_gradient_that_is_always_zero(wiring, is_zero, seed):
    torch.manual_seed(seed)
    model = Wired(wiring, gate=nn.Linear(4, 4), body=nn.Linear(4, 4))
    d = dependencies(model, torch.randn(16, 4))
    assert set(d.zero_gradient) == ({"gate.weight", "gate.bias"} if is_zero else set()) and not d.unused
    assert ("always zero" in str(d)) == is_zero and all(p.grad is None for p in model.parameters())


def test_weights_that_start_at_zero_are_no_dead_gate():
    layers = {"down": nn.Linear(4, 4), "up": nn.Linear(4, 4, bias=False), "gate": nn.Parameter(torch.zeros(1))}
    nn.init.zeros_(layers["up"].weight)
    model = Wired(lambda m, x: x + m.gate.tanh() * m.up(m.down(x)), **layers)
    assert dependencies(model, torch.randn(3, 4)).zero_gradient == {} and not model.up.weight.any()


def test_layers_in_plain_containers_are_named():
    inner = Wired(lambda m, x: m.heads["a"](x), heads={"a": nn.Linear(4, 4)})
    model = Wired(lambda m, x: m.layers[0](m.own(x)), own=nn.Linear(4, 4), layers=[inner, nn.Linear(1, 1, bias=False)])
    model.again = [model.own, model]
    d = dependencies(model, torch.randn(4))
    assert d.unregistered == ["layers.0.heads.a.weight", "layers.0.heads.a.bias", "layers.1.weight"]
    assert "layers.0.heads.a.bias" in d.sources["output"] and d.unused == {"layers.1.weight": "never used"}
    assert "ModuleList" in str(d)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_is_named():
    model = Wired(
        lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=True)), body=nn.Linear(4, 4), head=nn.Linear(4, 1)
    )
    unused = dependencies(model, torch.randn(4)).unused
    assert set(unused) == {"body.weight", "body.bias"} and "reentrant checkpointing" in unused["body.bias"]


def lost():
    return nn.Parameter(torch.rand(4))


def strays(model, x=None):
    x = torch.randn(3, 4) if x is None else x
    return [name.partition(" at ")[0] for name in dependencies(model, x).unregistered]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Parameter(torch.rand(4, dtype=torch.float64)).to(torch.float32),
        lambda: lost() * 2,
        lambda: lost().view(1, 4),
        lambda: lost().to("cpu", copy=True),
        lambda: nn.Linear(4, 1).weight[0],
        lambda: torch.rand(4, requires_grad=True),
        lambda: torch.rand(4, requires_grad=True).double(),
    ],
)
def test_a_plain_tensor_that_is_used_as_a_weight(make):
    assert strays(Wired(lambda m, x: x * m.gain, gain=make(), spare=make())) == ["gain"]
    assert strays(Wired(lambda m, x: m.x, x=make())) == ["x"]
    assert strays(Wired(lambda m, x: x * m.a[0] + m.b["c"][0], a=[make()], b={"c": (make(),)})) == ["a.0", "b.c.0"]
    assert strays(nn.Sequential(nn.Linear(4, 4), Wired(lambda m, x: x * m.gain, gain=make()))) == ["1.gain"]
    assert strays(Through(lambda m, x: x).requires_grad_(False), make()) == []

    model = Wired(lambda m, x: checkpoint(lambda h: h * m.gain, m.own(x), use_reentrant=True), own=nn.Linear(4, 4))
    model.register_buffer("gain", make())
    assert strays(model) == ["gain"]


def test_only_the_lost_weight_is_named_and_not_what_was_computed_from_it():
    def wiring(m, x):
        m.gain = m.gain.to(x.dtype)
        m.state = m.own(x * m.gain + m.state)
        m.log.append(m.state)
        return m.state

    model = Wired(wiring, own=nn.Linear(4, 4), gain=lost().double(), state=torch.zeros(4, requires_grad=True), log=[])
    assert strays(model) == ["gain"]
    model(torch.randn(3, 4))
    assert strays(model) == ["gain"]


def kept(module, name, value):
    setattr(module, name, value)
    return value


def once(module, make):
    return module.late if hasattr(module, "late") else kept(module, "late", make())


LINEAR = ["Linear.weight", "Linear.bias"]


@pytest.mark.parametrize(
    ("names", "wiring"),
    [
        (LINEAR, lambda m, x: nn.Linear(4, 4)(x)),
        (LINEAR, lambda m, x: nn.Linear(4, 4).to(torch.float64)(x.double())),
        (LINEAR, lambda m, x: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), m.own)(mark("h", x))),
        (LINEAR, lambda m, x: copy.deepcopy(m.own)(x)),
        (LINEAR, lambda m, x: kept(m, "head", nn.Linear(4, 4))(x)),
        (LINEAR, lambda m, x: once(m, lambda: [nn.Linear(4, 4)])[0](x)),
        (["Linear.weight"], lambda m, x: x @ nn.Linear(4, 4).weight),
        (["Parameter"], lambda m, x: x * nn.Parameter(torch.ones(4))),
        (["Parameter"], lambda m, x: x * nn.Parameter(m.own.bias * 2)),
        (["Parameter"], lambda m, x: x * kept(m, "gain", nn.Parameter(torch.ones(4)))),
        (["Parameter"], lambda m, x: x * once(m, lambda: nn.Parameter(torch.ones(4)) * 2)),
    ],
)
def test_a_weight_that_is_made_in_forward(names, wiring):
    model = Wired(wiring, own=nn.Linear(4, 4))
    d = dependencies(model, torch.randn(3, 4))
    assert d.unregistered == [f"{name} at test_dependencies.py:{wiring.__code__.co_firstlineno}" for name in names]
    assert names[0] in str(d) and "not in parameters()" in d.to_dot()
    assert list(model.state_dict()) == ["own.weight", "own.bias"] and not hasattr(model, "late")


def refined(m, x, step):
    latent = nn.Parameter(torch.zeros(4))
    step(latent, (latent - x).square().sum())
    return m.own(latent)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: once(m, lambda: nn.Linear(4, 4))(x),
        lambda m, x: once(m, lambda: nn.Sequential(copy.deepcopy(m.own)))(x),
        lambda m, x: x * once(m, lost),
        lambda m, x: x @ once(m, lambda: m.own.weight.T * 2),
        lambda m, x: x + once(m, lambda: m.own(x)),
        lambda m, x: x * once(m, lambda: torch.ones(4)),
        lambda m, x: x * once(m, lambda: lost().double()).detach(),
        lambda m, x: x * nn.Parameter(torch.ones(4), requires_grad=False),
        lambda m, x: nn.Linear(4, 4).requires_grad_(False)(x),
        lambda m, x: nn.MSELoss()(nn.Sequential(m.own, nn.ReLU(), nn.Dropout())(x), x),
        lambda m, x: m.own(x + torch.zeros(4, requires_grad=True)),
        lambda m, x: m.own(kept(m, "seen", x.detach().requires_grad_())),
        lambda m, x: m.own(kept(m, "seen", x + 0 * getattr(m, "seen", x))),
        lambda m, x: refined(m, x, lambda p, loss: torch.autograd.grad(loss, p)),
        lambda m, x: refined(m, x, lambda p, loss: (loss.backward(), torch.optim.SGD([p]).step())),
        lambda m, x: torch.func.functional_call(m.own, {"bias": 2 * m.own.bias}, x),
    ],
)
def test_an_honest_forward_has_no_unregistered_weight(wiring, has_run):
    model = Wired(wiring, own=nn.Linear(4, 4))
    if has_run:
        model(torch.randn(3, 4, requires_grad=True))
    assert strays(model, torch.randn(3, 4, requires_grad=True)) == []


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.orthogonal(nn.Linear(4, 4)),
        lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
        lambda: nn.LazyLinear(4),
        lambda: nn.LSTM(4, 4),
        lambda: constrain(nn.Linear(4, 4), "weight", Interval(-1, 1)),
        lambda: constrain(nn.Linear(4, 4), "weight", Interval(-1, 1), method="project"),
    ],
)
def test_honest_layers_have_no_unregistered_weight(make):
    model = make()
    model(torch.randn(3, 4))
    assert strays(model) == []


def test_a_tensor_that_something_else_trains_is_not_unregistered():
    encoder = nn.Linear(4, 4)
    assert strays(Wired(lambda m, x: x @ m.tied, tied=encoder.weight.T)) == []

    model = Wired(lambda m, x: x * m.gain, gain=torch.ones(4, requires_grad=True))
    optimiser = torch.optim.SGD([model.gain])
    assert strays(model) == [] and not optimiser.state

    outside, holder = lost(), SimpleNamespace(net=Wired(lambda m, x: once(m, lambda: nn.Linear(4, 4))(x)))
    assert strays(lambda x: holder.net(x) * outside) == []


def test_points_that_the_model_differentiates_by_are_no_weight():
    def residual(m, x):
        return x + torch.autograd.grad(m.own(m.points).tanh().sum(), m.points, create_graph=True)[0] * m.points

    assert strays(Wired(residual, own=nn.Linear(4, 4), points=torch.rand(4, requires_grad=True).clone())) == []


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama"])
def test_a_tiny_hugging_face_model_has_no_finding(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, vocab_size=20, **sizes))
    d = dependencies(model.eval(), torch.randint(1, 20, (2, 5)))
    assert (d.unregistered, d.zero_gradient) == ([], {})


def hooked(tensor):
    tensor.register_hook(torch.zeros_like)
    return tensor


@pytest.mark.parametrize(
    ("is_zero", "wiring"),
    [
        (False, lambda m, x: F.linear(x, m.w).relu_()),
        (False, lambda m, x: F.linear(x * (torch.arange(64) == 1), m.w)),
        (False, lambda m, x: (x @ m.w)[..., 1]),
        (False, lambda m, x: F.linear(F.embedding(torch.tensor([1, 2]), m.w), m.w)),
        (False, lambda m, x: F.linear(0 * x, m.w) + m.w[1, 1]),
        (False, lambda m, x: torch.matmul(x[0].to_sparse(), m.w)),
        (True, lambda m, x: F.linear(0 * x, m.w)),
        (True, lambda m, x: F.linear(x, m.w) - F.linear(x, m.w)),
        (True, lambda m, x: F.linear(x, m.w) - x @ m.w.T),
        (True, lambda m, x: F.linear(x, m.w) / F.linear(x, m.w)),
        (True, lambda m, x: torch.addmm(x[0] @ m.w, x[0], m.w, alpha=-1)),
        (True, lambda m, x: F.embedding(torch.tensor([63]), m.w, padding_idx=-1)),
        (True, lambda m, x: hooked(F.linear(x.requires_grad_(), m.w))),
    ],
)
def test_a_few_columns_of_a_gradient_hide_no_zero_and_make_none(is_zero, wiring):
    torch.manual_seed(0)
    model = Wired(wiring, w=nn.Parameter(torch.randn(64, 64)))
    assert set(dependencies(model, torch.randn(2, 3, 64)).zero_gradient) == ({"w"} if is_zero else set())


def test_the_whole_gradient_of_a_healthy_matrix_is_never_computed():
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100))
    model[1].weight = model[0].weight
    with torch.profiler.profile(record_shapes=True) as profile:
        assert not dependencies(model, torch.tensor([[1, 2, 3]])).zero_gradient
    products = [event.input_shapes[:2] for event in profile.events() if event.name == "aten::mm"]
    assert [[100, 3], [3, 16]] in products and [[100, 3], [3, 64]] not in products


class Spare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)

    def forward(self, x):
        return self.used(x)


def test_a_model_that_is_no_argument_still_shows_its_unused_parameters():
    model, other, hidden = Spare(), Spare(), SimpleNamespace(model=Spare())
    for fn, unused in [
        (lambda x: model(x), ["Spare.spare.weight"]),
        (lambda x: model.used(x), ["Spare.spare.weight"]),
        (lambda x: x @ model.used.weight, ["Spare.spare.weight"]),
        (lambda x: hidden.model(x), ["Spare.spare.weight"]),
        (lambda x: model(x).detach(), ["Spare.used.weight", "Spare.spare.weight"]),
        (lambda x: other(model(x)), ["Spare.spare.weight", "Spare2.spare.weight"]),
        (lambda x: model.spare(model(x)) if x.dim() else other(x), []),
    ]:
        report = dependencies(fn, torch.ones(2))
        assert list(report.unused) == unused and report.sources == {"output": {"x"}}
        assert bool(unused) == ("no gradient" in str(report)) == ("not reached" in report.to_dot())
