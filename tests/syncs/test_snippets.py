"""Snippets that do and do not sync. The labels are model-labelled, from torch's documentation and sources.

The test marked `accelerator` holds the same labels against a device's own count.
"""

import contextlib
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal

import tensorkit
from tensorkit import find_syncs, track_provenance, tracking

SYNCING = [
    "s.item()",
    "bool(s)",
    "float(s)",
    "int(n)",
    "x.tolist()",
    "x.cpu()",
    "x.cpu().numpy()",
    "x.to('cpu')",
    "x.to(device=torch.device('cpu'), dtype=torch.float64)",
    "repr(x)",
    "f'{s:.2f}'",
    "x[:n]",
    "x[n]",
    "list(range(n))",
    "torch.zeros(n)",
    "x.view(n, -1)",
    "max(s, s + 1)",
    "1.0 in x",
    "torch.tensor([s, s])",
    "x.nonzero()",
    "torch.where(mask)",
    "torch.argwhere(x)",
    "x[mask]",
    "x.masked_select(mask)",
    "x[mask] = s",
    "x[mask] += 1",
    "x.masked_fill(mask, s)",
    "x.index_fill(0, index, s)",
    "index.unique()",
    "torch.unique_consecutive(index)",
    "index.bincount(minlength=10)",
    "x.repeat_interleave(index)",
    "F.one_hot(index)",
    "x.histc(3)",
    "a.to_sparse()",
    "torch.equal(x, x + 1)",
    "torch.allclose(x, x)",
    "torch.linalg.cholesky(a)",
    "torch.linalg.cholesky_ex(a, check_errors=True)",
    "torch.linalg.inv(a)",
    "torch.linalg.solve(a, x)",
    "torch.linalg.eigh(a)",
    "torch.linalg.svdvals(a)",
    "torch.linalg.pinv(a)",
    "Normal(x, s)",
    "Normal(x, s, validate_args=False).sample()",
    "torch.tensor([1.0, 2.0], device=x.device)",
    "x.new_tensor([1.0])",
    "torch.ones(4, device='cpu').to(x.device)",
    "torch.ones(4, device='cpu').type_as(x)",
    "x.copy_(torch.ones(4, device='cpu'))",
    "torch.empty(4, device='cpu').copy_(x)",
    "x[[0, 2]]",
    "torch.zeros(2, device=x.device).sum().item()",
    "'cuda' and x.to('cpu')",
    "x.type(torch.BoolTensor)",
    "x.type('torch.FloatTensor')",
    "x[0] = 1.0",
    "a[0, 1] = 2",
    "x[index] = 1.0",
    "x[:2] = torch.ones(2, device='cpu')",
    "torch.ones(4, device='cpu')[:] = x",
    "torch.cov(a)",
    "torch.corrcoef(a)",
    "torch.linalg.matrix_exp(a)",
    "torch.linspace(0, s, 3, device=x.device)",
    "torch.logspace(s, s, 3, device=x.device)",
    "F.ctc_loss(a[:, None], index[None, 1:2], n[None], n[None] - 1)",
    "torch.isin(index, index.repeat(9))",
    "torch.searchsorted(x, x, sorter=x.argsort())",
    "torch.segment_reduce(x, 'sum', lengths=n.repeat(2))",
    "torch.sparse_coo_tensor(index[None], x, check_invariants=False)",
    "x + torch.ones(4).to(device)",
    "x + torch.tensor([1.0], device=device)",
    "x[torch.arange(2, device='cpu').to(device)]",
]
KNOWN_MISSES = [
    "x.to(cpu_from_elsewhere)",
    "x[torch.tensor([0, 2])]",
]
SYNC_FREE = [
    "(x @ a).relu().sum()",
    "x.shape, len(x), x.numel(), x.dtype, x.device",
    "list(x)",
    "x[1], x[:2], x[index], x[None]",
    "x[index] = s",
    "x[mask] = 1.0",
    "x[:2] = 0.0",
    "x.masked_fill(mask, 0.0)",
    "torch.where(mask, x, s)",
    "mask.any(), x.max(), x.argmax(), x.sort(), x.topk(2)",
    "x.clamp(max=s)",
    "F.one_hot(index, 4)",
    "F.one_hot(index, num_classes=4)",
    "F.cross_entropy(a, index)",
    "F.embedding(index, a)",
    "x.repeat_interleave(2)",
    "x.repeat_interleave(index, output_size=6)",
    "torch.linalg.cholesky_ex(a)",
    "torch.linalg.solve_triangular(a, a, upper=True)",
    "torch.isclose(x, x).all()",
    "torch.stack([s, s])",
    "Normal(x, s, validate_args=False).rsample()",
    "x.to(torch.float64), x.to(x.device), x.to(a), x.type_as(a)",
    "x.to(device)",
    "x.copy_(a[0])",
    "copy.deepcopy(x)",
    "torch.zeros(3, device=x.device), torch.full_like(x, 2.0), x.new_ones(2)",
    "torch.ones(4, device='cpu').to(x.device, non_blocking=True)",
    "torch.tensor(0.0, device='cpu').add_(1).item()",
    "x * torch.tensor(2.0, device='cpu')",
    "torch.tensor([], device=x.device), x[:0].cpu(), x[:0].tolist()",
    "x.type(torch.float64), x.type(), x.to('meta')",
    "x[0].fill_(1.0), x.index_fill_(0, index, 1.0)",
    "torch.lerp(s, s, torch.linspace(0, 1, 3, device=x.device))",
    "x.quantile(0.5), x.nanquantile(s), x.median(), x.nanmedian(), x.nanmedian(0)",
    "torch.isin(index, index), (index[..., None] == index.repeat(9)).any(-1)",
    "tensorkit.tensor(x, dtype=torch.float16)",
    "tensorkit.tensor([[s, s], [s, s]])",
    "tensorkit.tensor(iter(range(10_000))), tensorkit.tensor(np.ones(3), dtype=torch.bfloat16)",
]
HOST_MASK = "x[torch.ones(4, dtype=torch.bool, device='cpu')]"
(SYNCING if torch.__version__ < "2.8" else SYNC_FREE).append(HOST_MASK)


def data(device="cpu"):
    tensors = {
        "x": torch.tensor([1.0, -2.0, 3.0, 4.0]),
        "s": torch.tensor(0.5),
        "n": torch.tensor(2),
        "mask": torch.tensor([True, False, True, True]),
        "index": torch.tensor([0, 1, 2, 3]),
        "a": torch.eye(4) + 0.1,
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def run(snippet, tensors, device="cpu"):
    names = {"torch": torch, "F": F, "Normal": Normal, "np": np, "copy": copy, "tensorkit": tensorkit}
    names |= {"device": device, "cpu_from_elsewhere": "cpu"}
    exec(compile(snippet, "snippet.py", "exec"), names | tensors)


def findings(snippet, setting):
    tensors = track_provenance(data(), "data") if "track" in setting else data()
    with contextlib.ExitStack() as stack:
        if setting == "inference":
            stack.enter_context(torch.inference_mode())
            tensors = data()
        if setting == "tracking outside":
            stack.enter_context(tracking())
        found = stack.enter_context(find_syncs() if setting == "everything" else find_syncs(tensors))
        if setting == "tracking inside":
            stack.enter_context(tracking())
        run(snippet, tensors)
    return found


SETTINGS = ["declared", "everything", "inference", "tracked", "tracking outside", "tracking inside"]


@pytest.mark.parametrize("snippet", SYNCING)
def test_a_sync_is_found_at_its_line(snippet):
    for setting in SETTINGS:
        found = findings(snippet, setting)
        assert {(sync.filename, sync.lineno) for sync in found} == {("snippet.py", 1)}, setting


@pytest.mark.parametrize("snippet", SYNC_FREE)
def test_there_is_no_false_alarm(snippet):
    for setting in SETTINGS:
        assert not findings(snippet, setting), setting


@pytest.mark.parametrize("snippet", KNOWN_MISSES)
def test_the_documented_misses_are_still_misses(snippet):
    assert not findings(snippet, "declared")


# The second device runs each kernel on the CPU, and so cannot see a sync inside one. It has no sparse tensors, and
# torch makes an assigned number on the host only for CUDA.
INSIDE_KERNELS = (
    "mask nonzero argwhere unique bincount repeat_interleave histc equal allclose linalg linspace logspace index_fill"
    " isin searchsorted segment_reduce ).sample cov corrcoef"
)
NOT_ON_SECOND = ("sparse", "] = 1.0", "] = 2", "] = 0.0", "one_hot(index, ", HOST_MASK)


@pytest.mark.accelerator
@pytest.mark.parametrize("snippet", SYNCING + KNOWN_MISSES + SYNC_FREE)
def test_the_labels_agree_with_the_devices_own_count(snippet, device, own_count):
    if device != "cuda" and any(word in snippet for word in NOT_ON_SECOND):
        pytest.skip("only CUDA does this as the label says")
    run(snippet, data(device), device)  # libraries may sync as they start up
    tensors, syncs = data(device), snippet not in SYNC_FREE
    count = own_count(lambda: run(snippet, tensors, device))
    is_visible = device == "cuda" or not any(word in snippet for word in INSIDE_KERNELS.split())
    assert (count > 0) == syncs or (syncs and not is_visible)
    tensors = data(device)
    with find_syncs() as found:
        run(snippet, tensors, device)
    assert bool(found) == syncs
