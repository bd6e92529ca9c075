"""The finder on an accelerator, held against that device's own count."""

import contextlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import scripts
import torch
from torch import nn

from tensorkit import SyncError, find_syncs, forbid_syncs
from tensorkit.syncs import modes

pytestmark = pytest.mark.accelerator


@pytest.fixture
def debug_mode(device, own_count, monkeypatch):
    """Has the finder listen to this device as it does to CUDA."""
    module = torch.get_device_module(device)
    for name in ("is_initialized", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, getattr(module, name))
    return module


@pytest.fixture
def unknown_sync(device):
    """An operator with no rule, which reads a value inside its kernel."""
    library = torch.library.Library("unknown", "DEF")
    library.define("peek(Tensor x) -> Tensor")
    library.impl("peek", lambda x: x * bool(x.any()), torch._C._dispatch_key_for_device(device))
    library.impl("peek", torch.library.fallthrough_kernel, "Autograd")
    yield torch.ops.unknown.peek
    library._destroy()


@pytest.mark.parametrize("listening", [False, True])
def test_the_usual_script_gives_the_report_of_the_pretend_device(device, own_count, listening, request, loaders_pin):
    count = own_count(lambda: scripts.usual(device))
    if listening:
        request.getfixturevalue("debug_mode")
    with find_syncs(strict=True) as found:
        scripts.usual(device)
    assert {(sync.lineno, sync.op, sync.count) for sync in found} == scripts.expected(scripts.usual, strict=True)
    assert count == sum(times for _, _, times in scripts.expected(scripts.usual))


def test_the_portable_script_too_but_for_a_move_that_nothing_confirms(device, own_count):
    setting = scripts.portable_setting(device)
    with find_syncs() as found:
        scripts.portable(*setting)
    assert {(sync.lineno, sync.op, sync.count) for sync in found[1:]} == scripts.expected(scripts.portable)
    assert own_count(lambda: scripts.portable(*setting)) == sum(sync.count for sync in found)


@pytest.mark.parametrize("declare", [False, True])
def test_a_tensors_real_device_decides(device, declare):
    x, host, cpu = torch.ones(2, device=device), torch.ones(()), torch.device("cpu")
    with find_syncs(*[x, host] * declare) as found:
        host.item(), (host * 2).to(cpu).tolist(), torch.zeros(2).sum().item()
        x.to(cpu).sum().item()
    assert [(sync.op, sync.count) for sync in found] == [("to", 1)]


def test_a_test_that_declares_cpu_tensors_works_beside_an_accelerator(device):
    model = nn.Linear(2, 1)
    with pytest.raises(SyncError, match="item"), forbid_syncs(model):
        model(torch.ones(2)).item()


def test_a_backward_pass_on_the_devices_thread(device):
    weight = torch.ones(2, requires_grad=True)
    there = weight.to(device)
    there.register_hook(lambda gradient: gradient.tolist() and None)
    with find_syncs() as found:
        there.sum().backward(retain_graph=True)
    assert [(sync.op, sync.filename) for sync in found] == [
        ("tolist", __file__),
        ("to_copy in ToCopyBackward0", __file__),
    ]
    with pytest.raises(SyncError, match="tolist"), forbid_syncs():
        there.sum().backward()


def test_the_debug_mode_adds_what_no_rule_knows(device, debug_mode, unknown_sync):
    x = torch.ones(2, device=device)
    with find_syncs() as found:
        unknown_sync(x)
        x[0].item()
    assert [(sync.op, sync.count, "debug mode" in sync.remedy) for sync in found] == [
        ("peek", 1, True),
        ("item", 1, False),
    ]


def test_a_line_that_has_warned_before_is_still_heard(device, debug_mode, unknown_sync):
    x = torch.ones(2, device=device)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        debug_mode.set_sync_debug_mode(1)
        unknown_sync(x), unknown_sync(x)
        debug_mode.set_sync_debug_mode(0)
        assert sum("called a synchronizing" in str(each.message) for each in shown) == 1
        with find_syncs() as found:
            unknown_sync(x)
    assert [sync.op for sync in found] == ["peek"]


def test_a_rule_in_a_backward_pass_does_not_hide_the_debug_modes_findings(device, debug_mode, unknown_sync):
    x = torch.ones(2, device=device, requires_grad=True)
    loss = (x[x > 0] * x.cpu().to(device)).sum()
    x.register_hook(unknown_sync)
    with find_syncs() as found:
        loss.backward()
    counts = {sync.op.split()[0]: sync.count for sync in found}
    assert counts == {"index_put": 1, "peek": 1, "to_copy": 2, "backward": 1}  # torch warns of the copies at the end


@pytest.mark.parametrize("has_rule", [False, True])
def test_a_warning_that_comes_when_the_backward_pass_returns(device, debug_mode, has_rule, monkeypatch):
    if not has_rule:
        monkeypatch.setattr(modes, "rules_for", lambda name: [])
    x = torch.ones(3, device=device, requires_grad=True)
    loss = x.cumprod(0).sum() + x[x > 0].sum()  # the first formula runs unheard, in C++
    with find_syncs() as found:
        loss.backward()
    assert {sync.op.split()[0] for sync in found} == {"index_put", "CumprodBackward0" if has_rule else "backward"}


def test_a_macs_gpu_takes_over_once_it_is_used(device, monkeypatch):
    x = torch.ones(2, device=device)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)  # it would ask the real MPS
    with find_syncs() as found:
        torch.ones(()).item()
        assert len(found) == 1
        x.sum().cpu().item()
    assert [sync.op for sync in found] == ["cpu"]


def test_two_threads_leave_the_debug_mode_and_the_warnings_as_they_were(device, debug_mode, unknown_sync):
    x, both_inside = torch.ones(2, device=device), threading.Barrier(2, timeout=20)

    def meet(x):
        if torch.overrides.has_torch_function((x,)):
            return torch.overrides.handle_torch_function(meet, (x,), x)
        return both_inside.wait()

    def work(syncs):
        with find_syncs() as found:
            for _ in range(20):
                meet(x)
                unknown_sync(x) if syncs else x.add(1)
        return [(sync.op, sync.count) for sync in found]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        filters = warnings.filters.copy()
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(work, [True, False])) == [[("peek", 20)], []]
        assert debug_mode.get_sync_debug_mode() == 0 and warnings.filters == filters
        for _ in range(3):
            with find_syncs():
                x.add(1)
                warnings.warn("once only", stacklevel=1)
    assert [str(warning.message) for warning in caught] == ["once only"]


@pytest.mark.parametrize("inference", [False, True])
def test_a_devices_own_kernel_is_not_replaced_by_torchs_definition(device, inference):
    x, library = torch.ones(1, 2, device=device), torch.library.Library("aten", "IMPL")
    library.impl("linear", lambda x, weight, bias=None: x * 7, torch._C._dispatch_key_for_device(device))
    try:
        with torch.inference_mode() if inference else contextlib.nullcontext():
            outside = nn.functional.linear(x, x)
            with find_syncs():
                inside = nn.functional.linear(x, x)
    finally:
        library._destroy()
    assert inside.tolist() == outside.tolist() and (not inference or inside.tolist() == [[7, 7]])
