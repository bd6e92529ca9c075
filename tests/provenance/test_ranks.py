"""Verdicts and files in a distributed job."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from tensorkit.provenance.verdict import _meet


def meet(stores, values):
    with ThreadPoolExecutor(len(stores)) as pool:
        return list(pool.map(lambda n: _meet(stores[n], "check", n, len(stores), values[n], 60), range(len(stores))))


def test_many_labels_fit_through_a_tcp_store():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    stores = [dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False) for rank in range(2)]
    values = [
        {f"{hash((rank, n)):x}/{hash((n, rank, 1)):x}/{hash((n, 2, rank)):x}" for n in range(300_000)}
        for rank in range(2)
    ]
    assert meet(stores, values) == [dict(enumerate(values))] * 2


def test_a_dead_attempt_is_not_heard():
    store = dist.HashStore()
    meet([store] * 3, ["dead"] * 3)
    _meet(store, "check", 1, 3, "dead", 0.01)
    assert _meet(store, "check", 0, 3, "alone", 0.05) == {0: "alone"}
    for attempt in range(20):
        assert meet([store] * 3, [attempt] * 3) == [dict.fromkeys(range(3), attempt)] * 3


@pytest.mark.slow
def test_the_first_rank_writes_the_file(run_two_ranks, tmp_path):
    printed = run_two_ranks(f"""
        import warnings
        from tensorkit import load_provenance, read_provenance, save_provenance, track_provenance, tracking

        net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model, folder = torch.nn.parallel.DistributedDataParallel(net), {str(tmp_path)!r}
        with tracking() as t:
            for _ in range(8):
                model(track_provenance(torch.randn(4, 2) + rank, rank)).sum().backward()
                record = read_provenance(save_provenance(net, folder, timeout=100))
                if rank == 0:
                    load_provenance(net, folder)
            net.eval()(track_provenance(torch.ones(2, 2), "test")).sum().item()
            print(sorted(record.labels), t.check(net, "test", chosen=False, timeout=100).verdict)
            if rank == 1:
                track_provenance(torch.ones(()), "far").item()
            print(t.check(net, "far", chosen=False, timeout=100).verdict)
            print(sorted(read_provenance(save_provenance(net, folder, timeout=100)).doubts))
        try:
            save_provenance(net, folder + "/ranks.py", timeout=100)
        except FileExistsError:
            print("refused")
        if rank == 0:
            with warnings.catch_warnings(record=True):
                file = save_provenance(net, folder, timeout=0.1)
            assert read_provenance(file).doubts == {{("tensorkit: any label",), "test"}}
    """)
    assert printed == ["[0, 1] clean\nunknown\n['far', 'test']\nrefused"] * 2


@pytest.mark.slow
def test_the_first_fsdp_is_refused_until_its_parameters_are_whole(run_two_ranks, tmp_path):
    printed = run_two_ranks(f"""
        from torch.distributed.fsdp import FullyShardedDataParallel
        from tensorkit import read_provenance, save_provenance, track_provenance, tracking

        model = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cpu"))
        for each in (model, model.module):
            try:
                save_provenance(each, {str(tmp_path)!r})
            except ValueError as error:
                print("fully_shard" in str(error))
        with tracking():
            model(track_provenance(torch.ones(2), rank)).sum().backward()
            torch.optim.SGD(model.parameters()).step()
        with FullyShardedDataParallel.summon_full_params(model):
            print(read_provenance(save_provenance(model, {str(tmp_path)!r})).tensors)
    """)
    assert printed == [f"True\nTrue\n{dict.fromkeys(['weight', 'bias'], frozenset({0, 1}))}"] * 2
