"""`torch.compile` with no wrapper, against the same compiled code on plain tensors."""

import contextlib
import copy

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tensorkit import get_provenance as labels
from tensorkit import opaque, tracking
from tensorkit import track_provenance as track

scopes = pytest.mark.parametrize("scope", [contextlib.nullcontext, tracking], ids=["always-on", "scope"])
backends = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def _new_compiler():
    torch.compiler.reset()


class Counting:
    def __init__(self, backend):
        self.backend, self.count = torch._dynamo.lookup_backend(backend), 0

    def __call__(self, graph, inputs):
        self.count += 1
        return self.backend(graph, inputs)


def gpt2():
    if torch.__version__ < "2.7":
        pytest.skip("this torch cannot compile today's transformers, even on plain tensors")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the graph
    return model, lambda: torch.randint(20, (2, 5)), lambda f, x: f(x, labels=x).loss


def squared(forward, x):
    return forward(x).square().mean()


def mlp():
    return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), lambda: torch.randn(4, 2), squared


def transformer():
    return nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), lambda: torch.randn(2, 3, 8), squared


def train(build, form, backend, scope, label):
    """Five steps and an evaluation. Returns the model, the losses, and the number of graphs after each step."""
    torch.compiler.reset()
    torch.manual_seed(0)
    (model, batch, loss_of), compiler = build(), Counting(backend)
    optimiser, forward = torch.optim.AdamW(model.parameters()), model

    def score(x):
        return loss_of(forward, x)

    def step(x):
        optimiser.zero_grad()
        loss = score(x)
        loss.backward()
        optimiser.step()
        return loss.detach()

    if form == "module":
        forward = torch.compile(model, backend=compiler, fullgraph=True)
    elif form == "in place":
        model.compile(backend=compiler)
    elif form == "function":
        score = torch.compile(score, backend=compiler, fullgraph=True)
    else:
        step = torch.compile(step, backend=compiler)
    losses, counts = [], []
    with scope():
        for number in range(5):
            losses.append(step(label(batch(), number)))
            counts.append(compiler.count)
        model.eval()
        with torch.no_grad():
            losses.append(score(label(batch(), "test")))
    return model, losses, counts


@pytest.mark.slow
@backends
@pytest.mark.parametrize("form", ["module", "in place", "function", "step"])
@pytest.mark.parametrize("build", [mlp, transformer, gpt2])
def test_training_under_each_form(build, form, backend):
    plain, expected, plain_counts = train(build, form, backend, contextlib.nullcontext, lambda x, _: x)
    for scope in (contextlib.nullcontext, tracking):
        model, losses, counts = train(build, form, backend, scope, track)
        assert_close(losses[:5], expected[:5], rtol=0, atol=0)
        assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
        assert_close(losses[5], expected[5])
        assert counts[0] == plain_counts[0] and counts[2] == counts[4]
        assert all(labels(tensor) == {*range(5)} for tensor in model.parameters())
        assert labels(model) == {*range(5)} and labels(losses[5]) == {*range(5), "test"}
        assert build is not mlp or labels(model[1].running_mean) == {*range(5)}


def add_at(total, x):
    total[0] = x.sum()


WRITES = {
    "an operator": lambda total, x: total.__iadd__(x),
    "an index": add_at,
    "a view of data": lambda total, x: total.data[:1].add_(x[0]),
    "out": lambda total, x: torch.mul(x, 2, out=total),
    "foreach": lambda total, x: torch._foreach_lerp_([total], [x], 0.5),
    "batch norm": lambda total, x: nn.functional.batch_norm(x.expand(3, 2), total, torch.ones(2), training=True),
}


@scopes
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_just_the_inputs_that_are_written_get_labels(name, mode, scope):
    def function(total, x, other):
        WRITES[name](total, x * other)
        return nn.functional.pad(other, (1, 1))

    with scope(), mode():
        total, other = torch.zeros(2), torch.ones(2)
        torch.compile(function, backend="aot_eager")(total, track(torch.ones(2), "a"), other)
    assert labels(total) == {"a"} and not labels(other)


@scopes
@pytest.mark.slow
def test_a_compiled_optimiser_and_a_checkpoint(scope):
    model, batch, _ = mlp()
    optimiser = torch.optim.Adam(model.parameters(), foreach=True)
    forward = torch.compile(lambda x: checkpoint(model[2], model[:2](x), use_reentrant=False), backend="aot_eager")
    step = torch.compile(optimiser.step, backend="aot_eager")
    with scope():
        for label in (frozenset(), frozenset(), "a", "b"):
            optimiser.zero_grad()
            forward(track(batch(), label)).sum().backward()
            step()
    averages = [state["exp_avg"] for state in optimiser.state.values()]
    assert all(labels(tensor) == {"a", "b"} for tensor in (*model.parameters(), *averages, model[1].running_var))


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("leak", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: (x * 2).numpy()])
def test_a_value_that_leaves_compiled_code_is_an_escape(leak, capture):
    options = {"capture_scalar_outputs": capture, "capture_dynamic_output_shape_ops": capture}
    with torch._dynamo.config.patch(options), tracking() as t:
        torch.compile(leak, backend="eager")(track(torch.ones(2), "a"))
    assert t.check(torch.ones(1), "a").escapes


def test_a_compiled_write_after_an_escape_counts():
    model = nn.Linear(2, 1)
    shift = torch.compile(lambda value: model.bias.data.add_(value), backend="eager")
    with tracking() as t:
        score = torch.compile(model, backend="eager")(track(torch.ones(2), "test")).item()
        assert t.check(model, "test", chosen=False).ok
        shift(score)
    assert t.check(model, "test", chosen=False).verdict == "unknown"


@pytest.mark.slow
@scopes
def test_an_opaque_compiled_model_that_returns_its_loss(scope):
    model, batch, loss_of = gpt2()
    fast = opaque(torch.compile(model, backend="aot_eager"))
    with scope():
        for label in range(3):
            loss_of(fast, track(batch(), label)).backward()
    assert labels([p.grad for p in model.parameters()]) == {0, 1, 2} and not labels(model)


@pytest.mark.parametrize("wrap", [lambda fn: fn, opaque])
def test_a_graph_that_returns_the_same_tensor_each_time(wrap):
    static = torch.zeros(2)

    def replaying(graph, inputs):  # as mode="reduce-overhead" does on a GPU
        return lambda *args: [static.copy_(graph(*args)[0])]

    compiled = wrap(torch.compile(lambda x: x * 2, backend=replaying))
    assert [labels(compiled(track(torch.ones(2), label))) for label in "abc"] == [{"a"}, {"b"}, {"c"}]


@scopes
def test_a_labelled_subclass_keeps_its_labels(scope):
    class Image(torch.Tensor):
        pass

    with scope():
        total, image = torch.zeros(2), track(torch.ones(2).as_subclass(Image), "a")
        result = torch.compile(lambda x: (add_at(total, x), x.sin())[1], backend="eager")(image)
    assert isinstance(result, Image) and labels(result) == labels(total) == {"a"}


@pytest.mark.slow
def test_a_model_that_was_compiled_before_any_label(run_python):
    printed = run_python("""
        import sys, torch, tensorkit

        model = torch.compile(torch.nn.BatchNorm1d(2), backend="aot_eager", fullgraph=True)
        model(torch.randn(4, 2))
        model(tensorkit.track_provenance(torch.randn(4, 2), "a"))
        print(set(tensorkit.get_provenance(model)))
    """)
    assert printed == "{'a'}"


def test_a_compiled_module_that_assigns_a_buffer_after_an_escape():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))

        def forward(self, x):
            self.mean = self.mean + x
            return self.mean * 2

    model = copy.deepcopy(Averaging())
    with tracking():
        track(torch.ones(()), "logged").item()
        torch.compile(model, backend="eager", fullgraph=True)(track(torch.ones(2), "a"))
    assert labels(model) == {"a"}


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import torch._dynamo"], ids=["inside", "before"])
def test_a_subclass_compiles_as_ever_wherever_the_compiler_was_imported(first, run_python):
    script = """
        import torch, tensorkit
        {first}

        class Own(torch.Tensor):
            def __new__(cls, data):
                return torch.Tensor.__new__(cls, data)

        def graphs():
            found = []
            torch.compiler.reset()
            double = torch.compile(lambda x: Own(x + x) + 1, backend=lambda graph, _: found.append(graph) or graph)
            assert double(torch.ones(1)).tolist() == [3]
            return len(found)

        with {block}:
            torch.optim.SGD([torch.ones(1)])
        print(graphs())
    """
    counts = [
        run_python(script.format(first=first, block=block)) for block in ("torch.no_grad()", "tensorkit.tracking()")
    ]
    assert counts[0] == counts[1]
