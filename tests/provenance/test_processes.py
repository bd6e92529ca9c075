"""Labels that are stored, or sent to another process."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tensorkit import detach_provenance, get_provenance, track_provenance, tracking


class Image(torch.Tensor):
    pass


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    with torch.serialization.safe_globals([Image]):
        return torch.load(file, weights_only=True)


def written(target):
    with torch.no_grad():
        target[0] = track_provenance(torch.tensor(5.0), {"a", 7, ("fold", 1)})
    return target


@pytest.mark.parametrize("scope", [contextlib.nullcontext, lambda: tracking(on_escape="raise")])
@pytest.mark.parametrize("trip", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
@pytest.mark.parametrize(
    "make",
    [
        lambda: written(torch.ones(2)),
        lambda: written(nn.Parameter(torch.ones(2))),
        lambda: written(torch.ones(2).as_subclass(Image)),
        lambda: track_provenance(torch.ones(2, requires_grad=True), set(range(100))),
        lambda: track_provenance(torch.eye(2).to_sparse(), "sparse"),
    ],
    ids=["written", "parameter", "subclass", "many labels", "sparse"],
)
def test_round_trips(make, trip, scope):
    original = make()
    if isinstance(original, Image) and trip is copy.deepcopy:
        with pytest.raises(RuntimeError, match="new_empty"):  # as for the plain subclass
            trip(original)
        return
    original.note = "kept"
    with scope():
        result = trip(original)
    assert get_provenance(result) == get_provenance(original) and torch.equal(result.to_dense(), original.to_dense())
    assert (type(result), result.requires_grad) == (type(original), original.requires_grad)
    assert isinstance(result, nn.Parameter) == isinstance(original, nn.Parameter)
    assert (trip is copy.deepcopy and isinstance(original, nn.Parameter)) or result.note == "kept"  # as in torch


def test_a_deep_copy_is_independent_and_refuses_a_graph():
    original = written(torch.ones(2))
    first, second = copy.deepcopy([original, original])
    first.add_(track_provenance(torch.ones(2), "later"))
    assert first is second and "later" not in get_provenance(original)
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(original * torch.ones(2, requires_grad=True))


def test_a_plain_alias_is_copied_and_printed_with_its_labels():
    base = torch.ones(2)
    first, second = base.detach(), base.detach()
    written(base)
    with tracking():
        assert get_provenance(copy.deepcopy(first)) == get_provenance(base) and repr(second) == repr(base)


def test_files_open_in_a_new_process(tmp_path, run_python):
    model = nn.BatchNorm1d(2)
    model(track_provenance(torch.rand(4, 2), set(range(100, 200))))
    torch.save(detach_provenance(model.state_dict()), tmp_path / "plain.pt")
    torch.save(model.state_dict(), tmp_path / "tracked.pt")
    printed = run_python("""
        import sys, torch

        torch.nn.BatchNorm1d(2).load_state_dict(torch.load("plain.pt", weights_only=True))
        assert "tensorkit" not in sys.modules
        import tensorkit

        other = tensorkit.track_provenance(torch.ones(1), set(range(100)))  # takes the same bits
        labels = tensorkit.get_provenance(torch.load("tracked.pt", weights_only=True))
        print(min(labels), max(labels), len(labels))
    """)
    assert printed == "100 199 100"


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_dataloader_workers(context):
    data = TensorDataset(track_provenance(torch.arange(4.0), "x"), track_provenance(torch.arange(4), "y"))
    with tracking(on_escape="raise"):
        batches = list(DataLoader(data, batch_size=2, num_workers=1, multiprocessing_context=context))
    assert [[get_provenance(part) for part in batch] for batch in batches] == [[{"x"}, {"y"}]] * 2
    assert batches[1][0].tolist() == [2.0, 3.0]


def test_two_ddp_ranks(run_two_ranks):
    printed = run_two_ranks("""
        from tensorkit import gather_provenance, get_provenance, track_provenance, tracking

        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        optimiser = torch.optim.SGD(parallel.parameters(), lr=0.1)
        shard = track_provenance(torch.rand(4, 2) + rank, f"shard{rank}")
        for _ in range(3):
            optimiser.zero_grad()
            parallel(shard)[0].sum().backward()
            optimiser.step()

        weights = [torch.zeros(2, 2), torch.zeros(2, 2)]
        with tracking() as t:
            torch.distributed.all_gather(weights, model[0].weight.detach())
            labels = gather_provenance(model)
        assert torch.equal(*weights) and get_provenance(model) == {f"shard{rank}"}
        print(sorted(labels), [escape.op for escape in t.escapes], get_provenance(weights) == get_provenance(model))
    """)
    is_reported = hasattr(torch.distributed.distributed_c10d, "has_torch_function")  # not in torch 2.6
    assert printed == ["['shard0', 'shard1'] " + ("['distributed.all_gather'] True" if is_reported else "[] False")] * 2
