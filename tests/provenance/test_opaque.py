"""`opaque` and the optimisers' one op, with full tracking as the oracle."""

import contextlib
import copy
import ctypes
import decimal
import importlib
import inspect
import pickle
import random
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tensorkit import find_syncs, opaque, tracking
from tensorkit import get_provenance as labels
from tensorkit import track_provenance as track

scopes = pytest.mark.parametrize("scope", [contextlib.nullcontext, tracking], ids=["always-on", "scope"])
ELEMENT_WISE = ["SGD", "Adam", "AdamW", "Adamax", "Adadelta", "Adagrad", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


def ones(label):
    return track(torch.ones(2), label)


class Mixing(torch.optim.AdamW):
    """Pulls every parameter towards the mean of all, after torch's own step."""

    def step(self, closure=None):
        loss, parameters = super().step(closure), self.param_groups[0]["params"]
        with torch.no_grad():
            mean = torch.cat([p.flatten() for p in parameters]).mean()
            for parameter in parameters:
                parameter.lerp_(mean, 0.01)
        return loss


def some_optimiser(choose, parameters):
    name = choose([*ELEMENT_WISE, "LBFGS", "LBFGS", "Mixing", "Mixing"])
    if name in ("LBFGS", "Mixing"):
        return torch.optim.LBFGS(parameters, lr=0.01, max_iter=2) if name == "LBFGS" else Mixing(parameters)
    options = choose([{}, {"foreach": True}, {"fused": True} if name in ELEMENT_WISE[:3] else {"maximize": True}])
    options |= {"SGD": {"momentum": 0.5, "nesterov": True}, "Adam": {"amsgrad": True}}.get(name, {})
    return getattr(torch.optim, name)(parameters, lr=0.01, **options)


def run_program(seed, wrapped="nothing"):
    """Train two heads on labelled batches, in a random order of actions. Return every tensor that lasts."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    heads = nn.ModuleList(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)) for _ in range(2))
    for head in heads:  # L-BFGS and fused SGD cannot start without gradients
        head(torch.randn(4, 2)).sum().backward()
    track(heads[0][0], "base")
    average, optimiser = copy.deepcopy(heads), some_optimiser(choose, heads.parameters())
    models = [opaque(head) if wrapped == "models" else head for head in heads]

    def accumulate(x, head):
        loss = models[head](x).square().mean()
        loss.backward()
        return loss.detach()

    def step(x, head):
        loss = optimiser.step(lambda: accumulate(x, head))
        optimiser.zero_grad(set_to_none=False)
        return loss

    def update_average(x, head):
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(heads.parameters()), 0.1)
        return x.mul_(average[head][2].bias.detach())

    def evaluate(x, head):
        heads.eval()
        result = models[head](x).detach()
        heads.train()
        return result

    actions = [accumulate, step, step, update_average, evaluate]
    if wrapped == "functions":
        writes = [heads, [heads, optimiser], [heads, optimiser], average, ()]
        actions = [opaque(action, reads=heads, writes=each) for action, each in zip(actions, writes, strict=True)]
    batches = [track(torch.randn(4, 2), number) for number in range(10)]
    results = [choose(actions)(x, choose([0, 1])) for x in batches]
    state = [value for p in heads.parameters() for value in optimiser.state[p].values() if torch.is_tensor(value)]
    gradients = [p.grad for p in heads.parameters()]
    return [*results, *batches, *heads.state_dict().values(), *average.parameters(), *gradients], state


@contextlib.contextmanager
def op_by_op():
    """Full tracking: a scope, with torch's own optimiser functions back in place."""
    with tracking(), pytest.MonkeyPatch.context() as patch:
        for name in map(str.lower, ELEMENT_WISE):
            module = importlib.import_module(f"torch.optim.{name}")
            stand_in = getattr(module, name)
            assert hasattr(stand_in, "__wrapped__")
            patch.setattr(module, name, stand_in.__wrapped__)
        yield


@pytest.mark.slow
@scopes
@pytest.mark.parametrize("wrapped", ["nothing", "models", "functions"])
def test_random_programs_lose_no_label(wrapped, scope):
    for seed in range(40):
        with op_by_op():
            expected, expected_state = run_program(seed)
        with scope():
            tensors, state = run_program(seed, wrapped)
        assert_close(tensors + state, expected + expected_state, rtol=0, atol=0, equal_nan=True)
        pairs = [
            *zip(tensors, expected, strict=True),
            *(p for p in zip(state, expected_state, strict=True) if p[0].dim()),
        ]
        assert [number for number, (got, wanted) in enumerate(pairs) if not labels(wanted) <= labels(got)] == [], seed


@pytest.mark.parametrize("name", ELEMENT_WISE)
def test_a_step_is_one_op_with_a_labelled_rate_and_a_scheduler(name):
    model = nn.Linear(2, 1)
    optimiser = getattr(torch.optim, name)(model.parameters(), lr=track(torch.tensor(0.1), "tuned"))
    torch.optim.lr_scheduler.StepLR(optimiser, 1)
    with tracking(history=True) as t:
        model(ones("train")).backward()
        optimiser.step()
    assert labels(model.bias) == {"train", "tuned"} and labels(model.bias.grad) == {"train"}
    assert [step.op for step in t.why(model.bias, "train")][:2] == ["linear", "backward"]
    assert len(t.why(model.bias, "train")) == 3


def test_labelled_parameters_keep_the_foreach_default(monkeypatch):
    module = importlib.import_module("torch.optim.optimizer")
    monkeypatch.setattr(module, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    model = track(nn.Linear(2, 1), "base")
    model(torch.ones(2)).backward()
    with torch.profiler.profile() as profile:
        torch.optim.AdamW(model.parameters()).step()
    assert "aten::_foreach_addcdiv_" in {event.name for event in profile.events()}


def test_other_scopes_still_hear_inside():
    fast = opaque(lambda x: x * x.sum().item())
    with tracking("raise"), find_syncs() as found:
        fast(ones("a")), fast(ones("a"))
    assert [(sync.op, sync.count) for sync in found] == [("item", 2)]


@scopes
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_twelve_labels_give_no_more_graphs_than_one_does(backend, scope):
    torch.compiler.reset()
    graphs, model = [], nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    fast, optimiser = (
        opaque(torch.compile(model, backend=counting, fullgraph=True)),
        torch.optim.AdamW(model.parameters()),
    )
    with scope():
        for label in range(12):
            optimiser.zero_grad()
            fast(track(torch.randn(4, 2), label)).square().mean().backward()
            optimiser.step()
    assert len(graphs) == (2 if torch.__version__ >= "2.7" else 1)
    assert [labels(tensor) for tensor in model.state_dict().values()] == [set(range(12))] * 9


def test_an_opaque_model_inside_an_opaque_step():
    model = nn.Sequential(nn.BatchNorm1d(2))
    inner, optimiser = opaque(model), torch.optim.SGD(model.parameters())

    def step(x):
        inner(x).sum().backward()
        optimiser.step()

    fast = opaque(step, writes=[model, optimiser])
    for label in range(3):
        fast(track(torch.randn(4, 2), label))
    assert labels(model[0].weight) == labels(model[0].running_mean) == {0, 1, 2}


UNDECLARED = {
    "a buffer": lambda s, x: s.total.add_(x).sum(),
    "through data": lambda s, x: s.total.data.add_(x).sum(),
    "a list": lambda s, x: s.log.append(x * 2),
    "an attribute": lambda s, x: setattr(s.other, "cache", x * 2),
    "a gradient": lambda s, x: (s.other(x).backward(), s.log.append(s.other.weight.grad))[0],
    "other memory": lambda s, x: setattr(s.total, "data", x * 2),
    "a number": lambda s, x: s.total.fill_(x.sum().item()).sum(),
    "a branch": lambda s, x: s.total.add_(1).sum() if x.sum() > 0 else None,
    "a rate": lambda s, x: (
        s.other(torch.ones(2)).backward(),
        torch.optim.SGD(s.other.parameters(), x[0].item()).step(),
    )[0],
    "through NumPy": lambda s, x: s.total.copy_(torch.from_numpy(x.numpy())).sum(),
    "by NumPy": lambda s, x: s.total.numpy().fill(x.sum().item()),
    "an array's memory": lambda s, x: setattr(s.total, "data", torch.from_numpy(x.numpy() * 2)),
    "a tensor from NumPy": lambda s, x: s.log.append(torch.from_numpy(x.numpy() * 2)),
}


@scopes
@pytest.mark.parametrize("name", UNDECLARED)
def test_an_undeclared_write_in_any_call_gets_its_labels(name, scope):
    state = types.SimpleNamespace(total=torch.zeros(2), log=[], other=nn.Linear(2, 1))
    wrapped = opaque(lambda x, writes: UNDECLARED[name](state, x) if writes else None)
    with scope() as t:
        for label in "abcd":
            wrapped(ones(label), writes=label == "c")
    assert labels(vars(state)) == {"c"} and not (t and t.escapes)


def test_an_average_that_the_third_call_copies_is_tainted():
    model, average, calls = nn.Linear(2, 1), nn.Linear(2, 1), []

    def step(x):
        model(x).backward()
        torch.optim.SGD(model.parameters()).step()
        calls.append(None)
        if len(calls) == 3:
            average.load_state_dict(model.state_dict())

    wrapped = opaque(step, writes=[model])
    with tracking() as t:
        for label in ("train", "test", "train"):
            wrapped(ones(label))
    assert t.check(average, "test").verdict == "tainted"


def test_what_is_declared_answers_for_a_write_that_torch_never_sees():
    source, target = ones("source"), torch.zeros(2)
    opaque(lambda: ctypes.memmove(target.data_ptr(), source.data_ptr(), 8) and None, reads=source, writes=target)()
    assert target.tolist() == [1, 1] and labels(target) == {"source"}


class Scores:
    best, right = 0.0, 0


BEST = 0.0


def keep_in_a_global(value):
    global BEST
    BEST += value


KEEPS = {
    "a global": lambda s, value: keep_in_a_global(value),
    "a class": lambda s, value: setattr(Scores, "best", Scores.best + value),
    "a count": lambda s, value: setattr(s.scores, "right", int(value)),
    "a flag": lambda s, value: s.table.update(improved=value > 1),
    "a key": lambda s, value: s.table.setdefault(value),
    "text": lambda s, value: s.lines.append(f"{value}"),
    "a frame": lambda s, value: s.frame.iloc.__setitem__((0, 0), value),
    "an inner call": lambda s, value: opaque(lambda x: s.lines.append(x.item()))(torch.tensor(value)),
}


@pytest.mark.parametrize("name", KEEPS)
def test_a_value_that_any_call_keeps_is_an_escape(name):
    state = types.SimpleNamespace(scores=Scores(), table={"step": 0}, lines=[], frame=pd.DataFrame({"score": [0.0]}))

    @opaque
    def score(x, keeps):
        value = x.sum().item()
        return KEEPS[name](state, value) and None if keeps else None

    with tracking() as t:
        for label in "abc":
            score(ones(label), keeps=label == "b")
    assert [t.check(torch.ones(1), label).verdict for label in "abc"] == ["clean", "unknown", "clean"]


class Log:
    lines = []  # noqa: RUF012

    def __init__(self, value=None):
        if value is not None:
            keep_in_a_global(value)


class ScoreLog(Log):
    def write(self, value):
        self.lines.append(value)


def keep_in_a_default(value, *, log=[]):  # noqa: B006
    log.append(value)


CHOICES = {
    "an order": lambda s, value: s.order.sort(key=lambda item: -value * item),
    "a removal": lambda s, value: s.order.pop(int(value)),
    "a dropped sample": lambda s, value: s.samples.pop(int(value)),
    "the best model": lambda s, value: setattr(s, "best", s.models[value > 1]),
    "the best tensor": lambda s, value: setattr(s, "best", s.samples[int(value)]),
    "a table of flags": lambda s, value: s.flags.update(stop=value > 1),
    "a decimal": lambda s, value: setattr(s, "best", decimal.Decimal(value)),
    "a base class": lambda s, value: ScoreLog().write(value),
    "a constructor": lambda s, value: Log(value),
    "a keyword's default": lambda s, value: keep_in_a_default(value),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_choice_or_a_value_kept_out_of_the_way_is_an_escape(name):
    state = types.SimpleNamespace(order=[0, 1, 2], models=[nn.ReLU(), nn.ReLU()], best=None, flags={"stop": False})
    state.samples, choose = list(torch.eye(3)), CHOICES[name]
    with tracking() as t:
        opaque(lambda x: (choose(state, x.sum().item()), None)[1])(ones("test"))
    assert [escape.labels for escape in t.escapes] == [{"test"}]


BESIDE = {
    "text": str,
    "bytes": lambda value: str(value).encode(),
    "a key": lambda value: {int(value): torch.ones(1)},
    "a module's setting": lambda value: nn.Dropout(1 / value),
}


@pytest.mark.parametrize("name", BESIDE)
def test_a_new_value_beside_a_returned_tensor_is_an_escape(name):
    make = BESIDE[name]
    with tracking() as t:
        opaque(lambda x, file: (torch.tensor(x.tolist()), file))(ones("train"), "cat.png")
        opaque(lambda x: (x * 2, make(x.sum().item())))(ones("test"))
    assert [escape.labels for escape in t.escapes] == [{"test"}]


def test_an_exception_after_a_value_has_left_is_an_escape():
    def stop_early(x):
        if x.sum() > 1:
            raise TimeoutError

    with tracking() as t, pytest.raises(TimeoutError):
        opaque(stop_early)(ones("test"))
    assert [escape.labels for escape in t.escapes] == [{"test"}]


def test_a_number_that_another_thread_writes_has_its_label():
    total = torch.zeros(2)
    with ThreadPoolExecutor(1) as pool:
        opaque(lambda x: pool.submit(total.add_, x.sum().item()).result())(ones("test"))
    assert labels(total) == {"test"}


def test_scoring_after_a_step_does_not_label_the_optimiser():
    model = nn.Linear(2, 1)
    optimiser = torch.optim.Adam(model.parameters())
    model(ones("train")).backward(), optimiser.step()

    def epoch():
        loss = model(ones("train"))
        loss.item(), loss.backward(), optimiser.step()
        model(ones("test")).item()

    opaque(epoch)()
    assert labels(optimiser) == labels(model) == {"train"}


def test_the_functional_form_of_an_optimiser_takes_a_tuple_of_gradients():
    weight = torch.ones(2, requires_grad=True)
    gradients = torch.autograd.grad((weight * ones("a")).sum(), [weight])
    options = {"weight_decay": 0, "momentum": 0, "lr": 0.5, "dampening": 0, "nesterov": False, "maximize": False}
    with torch.no_grad():
        importlib.import_module("torch.optim.sgd").sgd([weight], gradients, [None], **options)
    assert weight.tolist() == [0.5, 0.5] and labels(weight) == {"a"}


@scopes
@pytest.mark.parametrize("use", [lambda s: s, lambda s: s.item(), lambda s: s.tolist(), lambda s: torch.tensor([s])])
def test_an_undeclared_read_passes_its_labels_on(use, scope):
    scale, total = track(torch.tensor(2.0), "scale"), torch.zeros(2)
    fast = opaque(lambda x: total.copy_(x * use(scale)).clone(), writes=total)
    with scope():
        for label in "ab":
            assert labels(fast(ones(label))) >= {label, "scale"}
    assert labels(total) >= {"b", "scale"} and labels(scale) == {"scale"}


def test_one_that_only_a_later_call_reads():
    extras = [1.0, track(torch.tensor(2.0), "late")]
    fast = opaque(lambda x, number: x * float(extras[number]))
    assert [labels(fast(ones("a"), number)) for number in (0, 1, 0)] == [{"a"}, {"a", "late"}, {"a"}]


def test_labels_are_written_when_it_raises():
    total = torch.zeros(2)

    def add(x, target, fails):
        total.add_(x), target.add_(x)
        if fails:
            raise KeyError

    fast, x, target = opaque(add, writes=[total]), ones("b"), torch.zeros(2)
    fast(ones("a"), torch.zeros(2), False)
    with tracking() as t:
        with pytest.raises(KeyError):
            fast(x, target, True)
        x.tolist()
    assert labels(x * 2) == {"b"} and [e.op for e in t.escapes] == ["tolist"]
    assert labels(total * 2) == {"a", "b"} and labels(target * 2) == {"b"}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_only_the_arguments_that_change_are_labelled(mode):
    fast = opaque(lambda source, target, other: (target.data.add_(source), other)[1])
    with mode():
        for label in "ab":
            target, other = torch.zeros(2), torch.zeros(2)
            assert labels(fast(ones(label), target, other)) == labels(target) == {label} and not labels(other)


def test_a_verdict_through_an_opaque_function():
    model, test = track(nn.Linear(2, 1), "base"), ones("test")
    fast, score = opaque(model), opaque(lambda x: model(x).item(), reads=model)
    with tracking(history=True) as t:
        for _ in range(2):
            result, line = fast(test), inspect.currentframe().f_lineno
        assert t.check(model, "test").verdict == "clean"
        score(test)
    assert [(step.op, step.lineno) for step in t.why(result, "test")] == [("linear", line)]
    assert [e.op for e in t.check(model, "test").escapes] == ["opaque"]


def test_a_module_stays_a_module():
    model = nn.BatchNorm1d(2)
    fast = opaque(model)
    outer = nn.Sequential(fast)
    outer.load_state_dict(nn.Sequential(nn.BatchNorm1d(2)).state_dict())
    outer.double().eval()
    assert isinstance(fast, nn.BatchNorm1d) and model.running_mean.dtype is torch.float64 and not model.training
    for each in (fast, opaque(fast), pickle.loads(pickle.dumps(outer))):
        assert labels(each(track(torch.ones(3, 2).double(), "test"))) == {"test"} and not labels(each)


@pytest.mark.parametrize("options", [{"fn": 3}, {"fn": print, "writes": "model"}, {"fn": print, "reads": iter([])}])
def test_bad_arguments(options):
    with pytest.raises(TypeError, match=r"opaque needs|takes tensors"):
        opaque(**options)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["DataCollatorWithPadding", "DataCollatorForLanguageModeling"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_hugging_face_collators(kind, workers):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<mask>": 1, "a": 2}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", mask_token="<mask>")
    collator = pickle.loads(pickle.dumps(opaque(getattr(transformers, kind)(tokenizer))))
    samples = [{"input_ids": track(torch.full((number + 1,), 2), number)} for number in range(6)]
    with tracking("raise"):
        batches = list(DataLoader(samples, 2, collate_fn=collator, num_workers=workers))
    assert [labels(batch["input_ids"]) for batch in batches] == [{0, 1}, {2, 3}, {4, 5}]


def test_old_gradients_are_freed_inside_the_call():
    model, old = nn.Linear(2, 1), []

    def step(x):
        model.zero_grad()
        assert not any(reference() is not None for reference in old)
        model(x).backward()

    fast = opaque(step, writes=model)
    for label in "abc":
        fast(ones(label))
        old.append(weakref.ref(model.weight.grad))
    assert "c" in labels(model.weight.grad)


def test_methods_slices_and_compiling_from_outside():
    class Doubler(nn.Module):
        @opaque
        def forward(self, x):
            return 2 * x

    model = opaque(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    for function in (Doubler(), model[:1], torch.compile(lambda x: model(x), backend="eager")):
        assert [labels(function(ones(label))) for label in "abc"] == [{"a"}, {"b"}, {"c"}]


def test_a_float_in_a_returned_object_is_an_escape():
    with tracking() as t:
        opaque(lambda x: types.SimpleNamespace(loss=x.mean(), score=x.mean().item()))(ones("test"))
    assert [escape.op for escape in t.escapes] == ["opaque"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_opaque_collator_in_a_worker_that_starts_inside_an_opaque_call():
    loader = DataLoader([ones("sample")], collate_fn=opaque(torch.stack), num_workers=1, multiprocessing_context="fork")
    assert labels(opaque(lambda: sum(loader))()) == {"sample"}
