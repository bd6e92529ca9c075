"""The pretend GPU as a whole: its scopes, threads, races and debug mode, and our three parts on it."""

import copy
import gc
import io
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import tensorkit
from tensorkit import Interval, SyncError, constrain, find_syncs, forbid_syncs, pretend_gpu, tensor, tracking
from tensorkit.base.patches import live_targets
from tensorkit.base.torch_internals import OperatorMode, function_modes, operator_modes

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no CUDA")


def line():
    return f"test_one_device.py:{sys._getframe(1).f_lineno}"


@pytest.fixture
def gpu():
    with pretend_gpu():
        yield


def test_the_error_names_the_line_of_each_operand():
    before = torch.ones(2)
    with pretend_gpu():
        x, moved = torch.ones(2).cuda(), line()
        h, made = torch.arange(2), line()
        back, downloaded = x.cpu(), line()
        for other, words in [(h * 2, f"made at {made}"), (back, f"moved at {downloaded}"), (before, "made outside")]:
            with pytest.raises(RuntimeError, match=f"self is on cuda:0, .* moved at {moved}\n.* on cpu, .*{words}"):
                x.exp() + other


def test_a_refused_call_changes_nothing(gpu):
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x += torch.ones(2)
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("outer", [pretend_gpu, lambda: find_syncs(pretend_gpu=True), find_syncs])
@pytest.mark.parametrize("believes", [True, False])
def test_scopes_that_nest_or_follow_agree(outer, believes):
    with outer():
        x = torch.ones(()).cuda() * 2
        with pytest.raises(SyncError, match="item"), forbid_syncs(pretend_gpu=believes):
            x.item()
    with pytest.raises(SyncError, match="item"), forbid_syncs(torch.ones(2), pretend_gpu=believes):
        (x + 1).item()
    with pretend_gpu():
        assert x.is_cuda
    assert x.is_cpu and x.numpy() == 2


def test_without_the_keyword_the_finder_refuses_nothing():
    with find_syncs():
        assert (torch.ones(2).cuda() + torch.ones(2)).numpy().tolist() == [2, 2]
        torch.ones(2).to("cuda:3")


def test_no_patch_is_left_even_by_a_thread_that_lives_on():
    before, finish, answers = set(live_targets()), threading.Event(), []

    def work():
        answers.append(torch.ones(2).cuda().is_cuda)
        started.set()
        finish.wait(20)
        answers.append((torch.cuda.is_available(), torch.ones(2).device.type))

    with pytest.raises(KeyError), pretend_gpu():
        started, thread = threading.Event(), threading.Thread(target=work)
        thread.start()
        started.wait(20)
        raise KeyError
    assert set(live_targets()) == before and function_modes() == operator_modes() == []
    assert torch.version.cuda is None or torch.backends.cuda.is_built()
    finish.set()
    thread.join()
    assert answers == [True, (False, "cpu")]


def test_a_pool_that_was_first_used_in_the_block_is_plain_afterwards():
    with ThreadPoolExecutor(1) as pool:
        with pretend_gpu():
            assert pool.submit(torch.ones(2).cuda).result().is_cuda
        assert pool.submit(function_modes).result() == []


def test_a_graph_that_outlives_the_block_still_runs():
    h = torch.ones(2, requires_grad=True)
    with pretend_gpu():
        loss = (h.cuda().cpu() * 3).sum()
    loss.backward()
    assert h.grad.tolist() == [3, 3]


DOWNLOADS = ["x.to('cpu', non_blocking=True)", "torch.ones(2).pin_memory().copy_(x, non_blocking=True)"]
READS = ["y.sum()", "y[0].item()", "y.tolist()", "y.numpy()", "print(y)", "y + 1", "torch.save(y, io.BytesIO())"]
WAITS = [
    "torch.cuda.synchronize()",
    "torch.accelerator.synchronize()",
    "torch.cuda.current_stream().synchronize()",
    "torch.cuda.current_stream().record_event().synchronize()",
    "x[0].item()",
    "x.cpu()",
]


def races(*steps):
    with pretend_gpu(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec("\n".join(steps), {"torch": torch, "io": io, "x": torch.ones(2).cuda()})
    return sum("race" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("download", DOWNLOADS)
@pytest.mark.parametrize("read", READS)
def test_a_download_that_is_read_at_once_is_a_race(download, read):
    assert races(f"y = {download}", read) == 1


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_ends_the_race_only_if_it_comes_after(wait):
    assert races(f"y = {DOWNLOADS[0]}", wait, "y.sum()") == 0
    assert races(wait, f"y = {DOWNLOADS[0]}", "y.sum()") == 1


@pytest.mark.parametrize(
    "steps",
    [
        "x.cpu().sum()",
        "torch.ones(2).copy_(x, non_blocking=True).sum()",  # CUDA waits for a copy into unpinned memory
        f"y = {DOWNLOADS[0]}; y.shape, y[:1], torch.empty_like(y), y.cuda(non_blocking=True).sum()",
        "torch.ones(2).to('cuda', non_blocking=True).sum()",
    ],
)
def test_what_is_no_race(steps):
    assert races(steps) == 0


def test_the_debug_mode_warns_once_of_each_sync_and_raises_before_it():
    with pretend_gpu(), pretend_gpu():
        x = torch.ones(2, device="cuda")
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="called a synchronizing CUDA operation") as caught:
            x.sum(), x[x > 0], torch.ones(2).cuda(), torch.ones(()).item()
        assert [warning.filename for warning in caught] == [__file__] * 2
        torch.cuda.set_sync_debug_mode(2)
        with pytest.raises(RuntimeError, match="called a synchronizing"):
            x.copy_(torch.zeros(2))
        with pytest.raises(RuntimeError, match="invalid value"):
            torch.cuda.set_sync_debug_mode("loud")
    with pretend_gpu():
        assert torch.cuda.get_sync_debug_mode() == 0 and x.tolist() == [1, 1]


@pytest.mark.parametrize(
    "code",
    [
        "torch.cuda.CUDAGraph()",
        "torch.cuda.make_graphed_callables(nn.ReLU(), (x,))",
        "torch.export.export(nn.ReLU(), (x,))",
        "torch.cudnn_grid_sampler(x, x)",
        "from torch.utils.cpp_extension import CUDAExtension; CUDAExtension('ours', ['ours.cu'])",
    ],
)
def test_what_it_cannot_run_raises_one_error(code, gpu):
    with pytest.raises(NotImplementedError, match="needs a real GPU"):
        exec(code, {"torch": torch, "nn": nn, "x": torch.ones(1, 1, 2, 2, device="cuda")})


def test_a_tensor_stays_on_the_gpu_after_it_has_been_saved_and_is_freed_in_the_end(gpu):
    torch.save(x := torch.ones(2).cuda(), io.BytesIO())
    gc.collect()
    assert x.is_cuda
    memory = weakref.ref(x.untyped_storage())
    del x
    assert memory() is None


def test_a_saved_tensor_needs_map_location_outside():
    with pretend_gpu():
        torch.save(torch.ones(2).cuda(), file := io.BytesIO())
    with pytest.raises(RuntimeError, match="map_location"):
        torch.load(io.BytesIO(file.getvalue()))
    assert torch.load(io.BytesIO(file.getvalue()), "cpu").tolist() == [1, 1]


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}], ids=str)
@pytest.mark.filterwarnings("ignore")
def test_ddp_on_one_rank_runs_with_no_sync(backend, options, gpu, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # torch replaces it
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
    try:
        layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).cuda()
        model, x = nn.parallel.DistributedDataParallel(layers, device_ids=[0], **options), torch.randn(4, 2).cuda()
        optimiser = torch.optim.AdamW(model.parameters())
        with forbid_syncs():
            for _ in range(3):
                model(x).square().sum().backward()
                optimiser.step()
        with find_syncs(strict=True) as found:
            dist.barrier()
        dist.all_reduce(x)
        dist.all_gather_object([None], len(found))
        assert len(found) == (backend == "nccl")
        if backend == "nccl" and torch.__version__ >= "2.13":  # older torch tells no mode of a collective
            with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
                dist.all_reduce(torch.ones(2))
        assert dist.get_backend() == backend and all(each.grad.is_cuda for each in model.parameters())
    finally:
        dist.destroy_process_group()


def test_the_constructor(gpu):
    x = torch.arange(3.0).cuda()
    for data in (x, [x, x], [x[0], 1.0]):
        assert tensor(data).is_cuda and tensor(data, dtype=torch.uint8).is_cuda and tensor(data, device="cpu").is_cpu
    weights = tensor(np.ones(3), device="cuda", requires_grad=True)
    assert weights.is_cuda and weights.is_leaf and tensor(np.ones(3), pin_memory=True).is_pinned()
    assert tensorkit.collate([{"a": np.ones(2)}] * 2, device="cuda")["a"].is_cuda


def test_labels(gpu):
    model = nn.Linear(3, 3).cuda()
    with tracking():
        x = tensorkit.track_provenance(torch.ones(3), "a")
        with pytest.raises(RuntimeError, match="same device"):
            model(x)
        with torch.autocast("cuda"):
            model(x.pin_memory().cuda()).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    assert tensorkit.get_provenance(model.weight.cpu()) == {"a"} and model.weight.grad.is_cuda
    assert "device='cuda:0'" in repr(model.weight) and "cuda" not in repr(x)


@pytest.mark.parametrize("method", ["transform", "project"])
@pytest.mark.parametrize("is_moved_first", [True, False])
def test_constraints(method, is_moved_first, gpu):
    model, x = nn.Linear(3, 3, device="cuda" if is_moved_first else "cpu"), torch.ones(3).cuda()
    optimiser = torch.optim.SGD(constrain(model, "weight", Interval(-1, 1), method=method).cuda().parameters(), 100)
    with forbid_syncs(strict=True):
        model(x).sum().backward()
        optimiser.step()
    model.load_state_dict({name: value.cpu() for name, value in model.state_dict().items()})
    assert copy.deepcopy(model)(x).is_cuda and model.weight.is_cuda and model.weight.max() < -0.9


def test_a_constraint_that_was_never_moved_uploads_its_bounds_once(gpu):
    constraint, raw = Interval(torch.zeros(2), torch.ones(2)), torch.zeros(2, device="cuda", requires_grad=True)
    with torch.inference_mode():
        constraint.transform(raw)
    with forbid_syncs(strict=True):
        constraint.transform(raw).sum().backward()
    constraint.upper_bound.data[0] = 3
    assert constraint.transform(raw).tolist() == [1.5, 0.5]


def test_another_librarys_operator_mode_still_hears_every_operator(gpu):
    heard = []

    class Listening(OperatorMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            heard.append(func.__name__)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2, 2, device="cuda")
    with Listening():
        assert (x.t() @ x).is_cuda
    assert heard == ["t.default", "mm.default"]
