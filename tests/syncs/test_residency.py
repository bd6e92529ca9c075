"""Which tensors count as being on the GPU."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tensorkit import find_syncs, forbid_syncs


@pytest.mark.parametrize("declare", [True, False])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_the_lengths_of_a_packed_sequence_are_on_the_host(kind, declare):
    rnn, x = kind(4, 4), torch.randn(3, 4, 4)
    with forbid_syncs(*([rnn, x] if declare else [])):
        packed = rnn(pack_padded_sequence(x, [4, 3, 2], batch_first=True))[0]
        padded, lengths = pad_packed_sequence(packed)
        padded.sum().backward()
        assert lengths.tolist() == [4, 3, 2] and int(packed.batch_sizes[0]) == 3


def test_a_moved_leaf_stays_a_leaf():
    x = torch.ones(3)
    with find_syncs(x):
        weight = torch.ones(3, requires_grad=True).to(x.device)
        weight.sum().backward()
        x.cpu().detach_()
    assert weight.grad.tolist() == [1, 1, 1]


def test_a_module_takes_its_parameters_along():
    model = nn.Linear(3, 3)
    with find_syncs(model) as found:
        moved, on_host = nn.Linear(3, 3).to(model.weight.device), copy.deepcopy(model).cpu()
        found.clear()
        float(on_host.weight.detach().sum())
        moved.weight.sum().item()
    assert [sync.op for sync in found] == ["item"]


def test_tensors_inside_an_optimiser_or_an_object_are_declared_with_it():
    weight, x = nn.Parameter(torch.ones(2)), torch.ones(2)
    optimiser = torch.optim.Adam([weight])
    weight.sum().backward()
    optimiser.step()
    with find_syncs(optimiser, SimpleNamespace(x=x)) as found:
        int(optimiser.state[weight]["step"])
        optimiser.state[weight]["exp_avg"].norm().item()
        x.tolist()
    assert [sync.op for sync in found] == ["item", "tolist"]


def test_compiled_code_is_heard_and_stays_compiled():
    runs, x = [], torch.ones(2)

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    compiled = torch.compile(lambda x: x.sin() + 1, backend=backend, fullgraph=True)
    with find_syncs(x) as found:
        compiled(x).tolist()
    compiled(x)
    assert len(found) == len(runs) == 1


def test_a_dataloader_draws_its_seeds_on_the_host():
    loader = torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2, shuffle=True)
    with forbid_syncs():
        assert len(list(loader)) == 2


def test_a_sync_inside_an_optimiser_says_so():
    weight = nn.Parameter(torch.ones(2))
    with find_syncs(weight) as found:
        torch.optim.LBFGS([weight]).step(lambda: (loss := weight.square().sum()).backward() or loss.detach())
    assert found and all("inside torch's optimiser" in sync.remedy for sync in found)
