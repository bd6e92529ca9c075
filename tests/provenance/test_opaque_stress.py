"""`opaque` where a version counter says nothing, and under nesting, threads and Ctrl-C."""

import contextlib
import io
import itertools
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.testing import assert_close
from torch.utils.data import Dataset, TensorDataset

import tensorkit
from tensorkit import get_provenance as labels
from tensorkit import opaque, tracking
from tensorkit import track_provenance as track
from tensorkit.base.patches import live_targets
from tensorkit.base.torch_internals import function_modes, operator_modes

PACKAGE = os.path.dirname(tensorkit.__file__)
# No code can guard the first instruction of a clean-up, and Python swallows an error in the last two.
UNGUARDED = ("__exit__", "set_function_modes", "<genexpr>", "forget")
UNGUARDED += ("run",) * (torch.__version__ < "2.7")  # there it stands around `__exit__`


def batch(label):
    return track(torch.randn(4, 2), label)


def new_model():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))


def test_a_fused_step_on_every_second_call():
    model, calls = nn.Linear(2, 1), itertools.count()

    @opaque
    def step(model, optimiser, x):
        model(x).sum().backward()
        if next(calls) % 2:
            optimiser.step()

    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    for label in ("a", "b", "c", "test"):
        step(model, optimiser, batch(label))
    assert labels(model.weight) == labels(model.bias) == {"a", "b", "c", "test"}


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: torch.compile(model, backend="eager")])
@pytest.mark.parametrize("order", list(itertools.permutations([True, False, False]))[::2], ids=str)
def test_only_the_calls_that_train_label_a_model(order, wrap):
    @opaque
    def run(model, x, is_training):
        result = model.train(is_training)(x)
        model.eval()
        return result

    model = wrap(nn.BatchNorm1d(2))
    for number, is_training in enumerate(order):
        run(model, batch(number), is_training)
    assert labels(model) == labels(model.running_mean) == {order.index(True)}


@pytest.mark.parametrize("write", [lambda t, x: t.data.add_(x[0]), lambda t, x: t.numpy().fill(x[0, 0].item())])
def test_a_quiet_write_to_an_argument_in_a_later_call(write):
    fast, total = opaque(lambda target, x, writes: write(target, x) if writes else None), torch.zeros(2)
    for label, writes in [("a", False), ("b", True), ("c", False)]:
        fast(total, batch(label), writes)
    assert labels(total) == {"b"}


def test_an_argument_that_is_kept_has_its_labels():
    seen = []
    fast = opaque(lambda x: seen.append(x))
    fast(batch("a")), fast(batch("b"))
    assert list(map(labels, seen)) == [{"a"}, {"b"}]


def test_an_argument_keeps_what_is_done_to_it():
    def saliency(x):
        return x.requires_grad_().square().sum()

    fast, flip = opaque(saliency), opaque(lambda x, flips: x.t_() if flips else None)
    for flips in (False, True, True):
        x, y = batch("a"), batch("b")
        fast(x).backward(), flip(y, flips)
        assert torch.equal(x.grad, 2 * x) and y.shape == ((2, 4) if flips else (4, 2)) and labels(y) == {"b"}


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Listed(Dataset):
    def __init__(self, x):
        self.rows, self.size = x.long().tolist(), torch.tensor(len(x))


PARTS = {
    "a dataset": lambda x: TensorDataset(x * 2),
    "a dataset of lists": Listed,
    "slots with a tensor": lambda x: Slotted(x * 2),
    "slots with a float": lambda x: Slotted(x.sum().item()),
    "slots with an int": lambda x: Slotted(int(x.sum())),
    "an estimator": lambda x: StandardScaler().fit(x.numpy()),
}


@pytest.mark.parametrize("name", PARTS)
def test_each_part_of_a_result_has_the_label_or_escapes(name):
    fast = opaque(lambda x: (x + 1, PARTS[name](x)))
    for label in "ab":
        with tracking() as t:
            _, part = fast(batch(label))
        if name in ("a dataset", "slots with a tensor"):
            assert labels(part) == {label} and not t.escapes
        else:
            assert [escape.labels for escape in t.escapes] == [{label}]


@pytest.mark.parametrize("where", ["a closure", "an argument"])
@pytest.mark.parametrize(
    "keep",
    [lambda s, x: s[0].fit(x.numpy()), lambda s, x: s[1].__iadd__(x.numpy()), lambda s, x: s.append(int(x.sum()))],
)
def test_values_that_are_kept_outside_torch_escape(keep, where):
    state = [StandardScaler(), torch.zeros(4, 2).numpy()]
    closure, function = (lambda x, _: (keep(state, x), x * 2)[1]), (lambda x, given: (keep(given, x), x * 2)[1])
    fast = opaque(closure if where == "a closure" else function)
    with tracking() as t:
        for label in "ab":
            fast(batch(label), None if where == "a closure" else state)
    assert [t.check(torch.ones(1), label).verdict for label in "ab"] == ["unknown"] * 2


@pytest.mark.parametrize("is_warm", [False, True])
def test_an_inner_declaration_is_honoured(is_warm):
    total = torch.zeros(2)
    inner = opaque(lambda x: total.data.add_(x.sum(0)), writes=total)
    outer = opaque(lambda x: inner(torch.from_numpy(x.numpy() * 2)) * 1)
    if is_warm:
        inner(batch("a"))
    for label in "abc":
        outer(batch(label))
        assert label in labels(total * 1)


def test_threads_share_one_model():
    model = track(nn.Sequential(*(nn.Linear(2, 2) for _ in range(8))), "base")
    fast = opaque(model)

    def work(number):
        function = fast if number else model  # one thread makes ordinary calls meanwhile
        return all(labels(function(batch(number))) == {"base", number} for _ in range(100))

    with switching_often(), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    assert [labels(parameter * 1) for parameter in model.parameters()] == [{"base"}] * 16


@contextlib.contextmanager
def switching_often():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def test_saving_inside_a_step():
    model, files = nn.Linear(2, 1), []
    optimiser = torch.optim.Adam(model.parameters())

    def step(x):
        model(x).sum().backward()
        optimiser.step()
        files.append(io.BytesIO())
        torch.save([model.weight, optimiser.state_dict()], files[-1])

    fast = opaque(step, writes=[model, optimiser])
    fast(batch("a")), fast(batch("b"))
    weight, state = torch.load(io.BytesIO(files[-1].getvalue()))
    assert labels(weight) == labels(state) == {"a", "b"}


@contextlib.contextmanager
def counting_calls(interrupt_at=None):
    """Counts the calls of tensorkit's functions. Ctrl-C arrives at the start of one, as it really can."""
    count = [0]

    def profile(frame, event, argument):
        # Before 3.11, an error in this hook as a generator resumes skips its `finally`, which a real Ctrl-C does not.
        is_resumed = sys.version_info < (3, 11) and frame.f_lasti >= 0
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE) and not is_resumed:
            count[0] += 1
            if count[0] == interrupt_at and frame.f_code.co_name not in UNGUARDED:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield count
    finally:
        sys.setprofile(None)


class Logger:
    def __init__(self):
        self.log = []

    @opaque
    def step(self, x):
        self.log.append({"loss": x.sum(), "step": len(self.log)})


@pytest.mark.slow
def test_a_growing_log_is_not_walked_again():
    logger, counts = Logger(), []
    for step in range(2001):
        with counting_calls() as count:
            logger.step(batch("a" if step % 2 else "b"))
        counts.append(count[0])
    assert counts[2000] <= counts[300] and labels(logger.log[-1]) == {"b"}


def test_an_old_entry_that_is_replaced_gets_its_label():
    def store(buffer, x, place):
        buffer[place : place + 1] = [x * 2]

    fast, buffer = opaque(store), []
    for place in range(300):
        fast(buffer, batch("a"), place)
    fast(buffer, batch("b"), 0)
    assert "b" in labels(buffer[0])


@pytest.mark.slow
@pytest.mark.parametrize("scope", [contextlib.nullcontext, tracking])
def test_ctrl_c_at_every_call_loses_nothing(scope):
    def attempt(moment):
        model, ran = track(nn.Linear(2, 1), "base"), []
        optimiser = torch.optim.SGD(model.parameters(), momentum=0.5)

        def step(x):
            optimiser.zero_grad()
            model(x).sum().backward()
            ran.append(True)
            optimiser.step()

        fast, x = opaque(step, writes=[model, optimiser]), batch("b")
        fast(batch("a"))
        with scope() as t:
            with contextlib.suppress(KeyboardInterrupt), counting_calls(moment) as count:
                fast(x)
            torch.set_grad_enabled(True)  # torch's own `finally` was the call that has been interrupted
            x.tolist()
        expected = {"base", "a", "b"} if len(ran) == 2 else {"base", "a"}
        assert all(labels(each * 1) >= expected for each in (model.weight, model.bias)), moment
        assert len(ran) == 1 or labels(model.weight.grad) >= expected, moment
        assert labels(opaque(torch.sin)(x)) == {"b"} and (t is None or t.escapes), moment
        return count[0]

    for moment in range(1, attempt(None) + 1, 3):
        attempt(moment)
        assert not function_modes(), moment


@pytest.mark.parametrize("make", [tracking, tensorkit.find_syncs])
def test_ctrl_c_while_a_scope_opens_or_closes_leaves_no_mode(make):
    def attempt(moment):
        scope = make()
        with torch.device("cpu"):
            with contextlib.suppress(KeyboardInterrupt), counting_calls(moment) as count, scope:
                pass
            assert len(function_modes()) == 1 and not operator_modes(), moment
        assert live_targets() == kept, moment
        return count[0]

    with make():
        pass
    kept = live_targets()
    for moment in range(1, attempt(None) + 1):
        attempt(moment)


def run_program(seed, wrap):
    """Steps on two models, called in several ways. With `wrap`, the functions are opaque, and may be interrupted."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    models, total = [new_model(), new_model()], torch.zeros(1)
    optimisers = [torch.optim.AdamW(model.parameters(), fused=choose([True, False])) for model in models]
    forwards = {model: torch.compile(model, backend="eager") if wrap and seed % 4 == 0 else model for model in models}
    maybe_opaque = opaque if wrap else lambda function, **_: function
    add = maybe_opaque(lambda loss: total.data.add_(loss.detach()), writes=total)
    inside = threading.local()

    def step(model, optimiser, x, action):
        loss = forwards[model](x).square().mean() if model.train(action != "evaluate") else None
        if action in ("accumulate", "step", "interrupt"):
            loss.backward()
        if action in ("step", "interrupt"):
            optimiser.step()
            optimiser.zero_grad()
        if action == "nest":
            add(loss)
        if action == "interrupt" and not getattr(inside, "is_worker", False):
            raise KeyboardInterrupt
        return loss.detach()

    def call(number, x, action):
        with contextlib.suppress(KeyboardInterrupt):
            return fast(models[number], optimisers[number], x, action)

    def in_a_thread(number, x, action):
        inside.is_worker = True
        return call(number, x, action)

    fast, results, actions = maybe_opaque(step), [], ["evaluate", "accumulate", "step", "interrupt"]
    batches = list(map(batch, range(16)))  # now, since compiling in a thread puts the random state back
    for label in range(0, 16, 2):
        if label and choose([True, False, False]):
            with ThreadPoolExecutor(2) as pool:
                jobs = [pool.submit(in_a_thread, n, batches[label + n], choose(actions)) for n in range(2)]
            results += [job.result() for job in jobs]
        else:
            results.append(call(choose([0, 1]), batches[label], choose([*actions, "nest"])))
    gradients = [parameter.grad for model in models for parameter in model.parameters()]
    state = [tensor for model in models for tensor in model.state_dict().values()]
    return [tensor for tensor in (*results, total, *state, *gradients) if tensor is not None]


@pytest.mark.slow
@pytest.mark.parametrize("scope", [contextlib.nullcontext, tracking])
def test_random_programs_with_arguments_graphs_nesting_threads_and_interrupts(scope):
    for seed in range(24):
        torch.compiler.reset()
        with tracking():
            expected = run_program(seed, wrap=False)
        with scope(), switching_often():
            tensors = run_program(seed, wrap=True)
        if seed % 4:  # while one thread compiles, torch's optimisers in all threads round in another way
            assert_close(tensors, expected, rtol=0, atol=0)
        lost = [
            n for n, (got, wanted) in enumerate(zip(tensors, expected, strict=True)) if labels(wanted) - labels(got)
        ]
        assert lost == [], seed


@pytest.mark.accelerator
def test_an_undeclared_read_in_a_backward_pass_on_a_device(device):
    weight, scales = torch.ones(2, device=device, requires_grad=True), [1.0]
    weight.register_hook(lambda gradient: gradient * scales[-1])
    fast = opaque(lambda x: (weight * x).sum().backward(), writes=weight)
    fast(track(torch.ones(2, device=device), "a"))
    scales.append(track(torch.ones(2, device=device), "late"))
    weight.grad = None
    fast(track(torch.ones(2, device=device), "a"))
    assert labels(weight.grad) == {"a", "late"}
