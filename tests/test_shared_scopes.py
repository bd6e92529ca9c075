"""What `tracking`, `find_syncs` and `forbid_syncs` share: closing in any order, and `allow=`."""

import asyncio
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from tensorkit import EscapeError, SyncError, allow_syncs, find_syncs, forbid_syncs, track_provenance, tracking
from tensorkit.base.torch_internals import function_modes, operator_modes

recorders = pytest.mark.parametrize("scope", [tracking, find_syncs])
raisers = pytest.mark.parametrize(
    ("scope", "error"), [(lambda **kw: tracking("raise", **kw), EscapeError), (forbid_syncs, SyncError)]
)
FOREIGN = {
    "device": lambda: torch.device("cpu"),
    "function mode": BaseTorchFunctionMode,
    "operator mode": lambda: FlopCounterMode(display=False),
}


def process_state():
    stance = sys.modules["torch._dynamo.eval_frame"]._stance.stance
    return function_modes(), operator_modes(), torch._functorch.vmap._remove_batch_dim, torch.autograd.backward, stance


@pytest.fixture(autouse=True)
def _nothing_is_left_behind():
    torch.compiler.reset()
    before = process_state()
    yield
    assert process_state() == before


@pytest.fixture
def x():
    return track_provenance(torch.ones(()), "a")


def count(report):
    return sum(finding.count for finding in getattr(report, "escapes", report))


def paused_in(block):
    """A generator that has entered `block`, and what entering gave."""

    def generator():
        with block as entered:
            yield entered

    running = generator()
    return running, next(running)


@raisers
@pytest.mark.parametrize("other", [tracking, find_syncs])
def test_a_scope_outlives_an_earlier_one(scope, error, other, x):
    earlier, _ = paused_in(other())
    with scope():
        list(earlier)
        with pytest.raises(error):
            x.item()


@pytest.mark.parametrize("foreign", FOREIGN)
def test_every_order_of_opening_and_closing(foreign, x):
    blocks = [tracking, find_syncs, find_syncs, FOREIGN[foreign]]
    for opening, closing in itertools.product(itertools.permutations(range(4)), repeat=2):
        opened = {number: paused_in(blocks[number]()) for number in opening}
        for number in closing:
            x.item()
            list(opened[number][0])
        assert [count(opened[n][1]) for n in range(3)] == [closing.index(n) + 1 for n in range(3)]
        assert not function_modes() and not operator_modes()


@recorders
def test_closing_leaves_a_device_block_in_force(scope):
    earlier, _ = paused_in(scope())
    with torch.device("meta"):
        list(earlier)
        assert torch.ones(1).is_meta
    assert torch.ones(1).is_cpu


@recorders
def test_the_default_device_can_change_inside_a_scope(scope, x, monkeypatch):
    # In torch 2.6, `get_default_device` raises for good once the default has been set to None.
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", threading.local())
    torch.set_default_device("cpu")
    with scope() as report:
        torch.set_default_device(None)
        x.item()
    assert count(report) == 1


@raisers
def test_asyncio_tasks(scope, error, x):
    async def task(turns):
        with scope():
            for _ in range(turns):
                await asyncio.sleep(0)
            with pytest.raises(error):
                x.item()

    async def both():
        await asyncio.gather(task(1), task(3))

    asyncio.run(both())


@raisers
def test_closing_in_another_thread_raises_and_ends_the_scope(scope, error, x):
    moved, _ = paused_in(scope())
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="out of order"):
        pool.submit(list, moved).result()
    assert x.to(x.device).item() == 1
    with pytest.raises(error), scope():
        x.item()


@recorders
def test_a_scope_inside_a_backward_pass(scope, x):
    weight, reports = torch.ones((), requires_grad=True), []

    def hook(gradient):
        with scope() as inner:
            x.item()
        reports.append(inner)
        x.item()

    weight.register_hook(hook)
    with scope() as outer:
        (weight * x).backward()
    assert (count(outer), count(reports[0])) == (2, 1)


def test_one_tracking_object_in_several_threads(x):
    shared = tracking()

    def work(_):
        with shared:
            x.item()

    with shared, ThreadPoolExecutor(1) as pool:
        list(pool.map(work, range(3)))
    assert count(shared) == 3


@recorders
def test_a_scope_inside_a_compiled_function(scope, x):
    def function(x):
        with scope() as report:
            (x + 1).item()
        return report

    assert count(torch.compile(function, backend="eager")(x)) == 1


def test_an_allowance_that_ends_out_of_order(x):
    with find_syncs() as found:
        allowance, _ = paused_in(allow_syncs())
        x.item()
        with find_syncs() as later:
            list(allowance)
            x.item()
    assert (count(found), count(later)) == (1, 1)


def test_an_allowance_does_not_silence_another_task(x):
    async def allowing():
        with allow_syncs():
            await asyncio.sleep(0)
            x.item()

    async def both():
        task = asyncio.create_task(allowing())
        await asyncio.sleep(0)
        x.tolist()
        await task

    with find_syncs() as found:
        asyncio.run(both())
    assert [sync.op for sync in found] == ["tolist"]


def test_scopes_and_allowances_inside_a_callback_of_a_watched_call():
    weight, reports = torch.ones((), requires_grad=True), []

    def pack(saved):
        with allow_syncs():
            saved.item()
        with find_syncs() as inner:
            saved.tolist(), saved.item()
        reports.append(inner)
        return saved

    with find_syncs() as outer, torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        weight.sin()
    assert [sync.op for sync in outer] == [sync.op for sync in reports[0]] == ["tolist", "item"]


def log_metrics(x):
    return x.item(), {name: x.item() for name in "ab"}, sum(x.item() for _ in "ab"), (lambda: x.item())()


@raisers
@pytest.mark.parametrize("allow", [["*.log_metrics"], "*.log_*", {"other.*", f"{__name__}.log_metrics"}])
def test_what_is_allowed_is_not_raised(scope, error, allow, x):
    with scope(allow=allow):
        log_metrics(x)
        with pytest.raises(error):
            x.item()


@recorders
def test_an_allowance_belongs_to_one_scope(scope, x):
    with scope() as outer, scope(allow=["*.log_metrics"]) as inner:
        log_metrics(x)
    assert (count(outer), count(inner)) == (6, 0)


def test_a_sync_in_a_backward_pass_is_allowed_by_the_function_that_started_it():
    def differentiate(loss):
        loss.backward()

    weight = torch.ones(2, requires_grad=True)
    with find_syncs(allow="*.differentiate") as lenient, find_syncs() as strict:
        differentiate(weight.prod())
    assert (count(lenient), count(strict)) == (0, 1)


@recorders
@pytest.mark.parametrize(("allow", "error"), [(None, TypeError), ([print], TypeError), ("transformers", ValueError)])
def test_a_bad_allowance(scope, allow, error):
    with pytest.raises(error, match="allow"), scope(allow=allow):
        pass
