"""Code that was written for a GPU, on a machine with none."""

import copy
import logging
import threading
import warnings

import numpy as np
import pytest
import scripts
import torch
from torch import nn
from torch.utils.data import DataLoader

import tensorkit
from tensorkit import SyncError, allow_syncs, find_syncs, forbid_syncs, get_provenance, track_provenance, tracking

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")


def rows(found):
    return {(sync.lineno, sync.op, sync.count) for sync in found}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("gpu", ["cuda", "cuda:0", torch.device("cuda"), 0], ids=repr)
def test_a_usual_script_runs_and_its_report_is_right_line_by_line(gpu, strict):
    with find_syncs(strict=strict) as found:
        assert scripts.usual(gpu) > 0
    assert rows(found) == scripts.expected(scripts.usual, strict)


@pytest.mark.parametrize("declare", [True, False])
@pytest.mark.parametrize("device", ["cpu", torch.device("cpu")], ids=repr)
def test_a_portable_script_shows_its_uploads(device, declare):
    model, *rest = scripts.portable_setting(device)
    with find_syncs(*[model] * declare) as found:
        scripts.portable(model, *rest)
    assert rows(found) == scripts.expected(scripts.portable)


WAYS = [
    "x.cuda()",
    "x.cuda(0)",
    "x.cuda(device='cuda:0', memory_format=torch.contiguous_format)",
    "x.to('cuda', torch.float64)",
    "x.type(torch.cuda.FloatTensor)",
    "x.type(dtype='torch.cuda.HalfTensor')",
    "torch.as_tensor(array, device='cuda')",
    "torch.asarray(x, device=torch.device(0))",
    "x.new_tensor([1.0, 1.0], device='cuda')",
    "tensorkit.tensor(array, device='cuda')",
    "tensorkit.collate([1.0, 1.0], device='cuda')",
]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_the_device_is_one_upload_and_a_copy(way):
    x, array = torch.ones(2), np.ones(2)
    with find_syncs() as found:
        moved = eval(way, {"torch": torch, "tensorkit": tensorkit, "x": x, "array": array})
        assert [sync.count for sync in found] == [1]
        assert moved.add_(1).cuda().tolist() == [2, 2] and x.tolist() == array.tolist() == [1, 1]
    assert [sync.op for sync in found][1:] == ["tolist"]


@pytest.mark.parametrize("how", ["with", "set"])
def test_cuda_as_the_default_device(how, monkeypatch):
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", threading.local())  # torch 2.6 cannot unset it cleanly
    with find_syncs() as found:
        if how == "with":
            with torch.device("cuda"):
                layer = nn.Linear(2, 2)
        else:
            torch.set_default_device("cuda")
            try:
                layer = nn.Linear(2, 2)
            finally:
                torch.set_default_device(None)
                vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # torch 2.6 cannot read its own None
        torch.ones(()).item()
        layer.bias.tolist()
    assert [sync.op for sync in found] == ["tolist"]


def test_pinning():
    with forbid_syncs(strict=True):
        for pinned in (
            torch.ones(2).pin_memory(),
            torch.ones(2, pin_memory=True),
            tensorkit.tensor(1, 2, pin_memory=True),
        ):
            assert pinned.is_pinned() and pinned.pin_memory() is pinned and not (pinned + 1).is_pinned()
            pinned.copy_(pinned[:1].cuda(non_blocking=True), non_blocking=True)
        with pytest.raises(SyncError, match="copy into a pinned tensor"):
            torch.ones(2).copy_(torch.ones(2, device="cuda"), non_blocking=True)


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")  # outside the scope
@pytest.mark.parametrize("persistent", [False, True])
def test_a_pinned_loader_with_workers(persistent):
    loader = DataLoader(torch.ones(4, 2), 2, pin_memory=True, num_workers=1, persistent_workers=persistent)
    with forbid_syncs(strict=True):
        for _ in range(2):
            assert len([batch.cuda(non_blocking=True) for batch in loader]) == 2
    assert loader.pin_memory and len(list(loader)) == 2


def test_nothing_is_pretended_afterwards():
    before = dict(vars(torch.cuda)), dict(vars(type(iter(DataLoader([1]))).__base__))
    with find_syncs():
        torch.cuda.synchronize()
    assert before == (vars(torch.cuda), vars(type(iter(DataLoader([1]))).__base__))
    with pytest.raises((AssertionError, RuntimeError)):
        torch.ones(1).cuda()


def test_labels_and_gradients_pass_through_the_pretend_device():
    weight, x = torch.ones(2, requires_grad=True), track_provenance(torch.ones(2), "x")
    with tracking(on_escape="raise"), find_syncs():
        (weight.cuda() * x.pin_memory().cuda()).sum().backward()
    assert weight.grad.tolist() == [1, 1] and get_provenance(weight.grad) == {"x"}


def test_an_upload_raises_where_it_is_confirmed_unless_it_was_allowed():
    total, device = torch.zeros(2), "cpu"
    with forbid_syncs(total):
        with allow_syncs():
            known = torch.ones(2).to(device)
        total += known
        batch = torch.ones(2).to(device)
        with pytest.raises(SyncError, match=r"to at test_pretend\.py:\d+ .* give that call device="):
            total += batch
    assert total.tolist() == [1, 1]


def test_a_model_that_is_moved_in_the_scope_joins_what_it_meets():
    x, device = torch.ones(2), torch.device("cpu")
    with find_syncs(x) as found:
        model = nn.Linear(2, 2).to(device)
        model(x)
        copy.deepcopy(model).to("cpu").weight.tolist()
    assert [(sync.op, sync.count) for sync in found] == [("to", 2), ("to", 2)]


def test_a_line_in_a_library_shows_the_users_line_and_a_remedy_that_works():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2]])

    def generate():
        return model.generate(prompt, max_new_tokens=2, min_new_tokens=2, pad_token_id=0)

    with find_syncs(model, prompt) as found:
        generate()
    assert {sync.via for sync in found} == {(__file__, generate.__code__.co_firstlineno + 1)}
    assert "(from test_pretend.py:" in str(found)
    with forbid_syncs(model, prompt, allow=[sync.remedy.split("'")[1] for sync in found]):
        generate()


def test_a_tensor_that_logging_prints_is_traced_to_the_user(caplog):
    x = torch.ones(2)
    with caplog.at_level(logging.INFO), warnings.catch_warnings(), find_syncs(x) as found:
        scripts.log.info("%s", x)
    assert found[0].via[0] == __file__ and "print after the loop" in found[0].remedy


def test_a_snapshot_on_the_host_is_a_copy():
    with find_syncs():
        model = nn.Linear(1, 1).cuda()
        best = {name: value.cpu() for name, value in model.state_dict().items()}
        nn.init.constant_(model.bias, 7)
        assert best["bias"] != 7


def test_syncs_before_an_upload_is_confirmed_are_kept():
    model, device = nn.Linear(2, 1), "cpu"
    with find_syncs(model) as found:
        x = torch.ones(3, 2).to(device, non_blocking=True)
        unused = torch.ones(2).to(device)
        x = x[x[:, 0] > 0]
        assert not x.isnan().any() and unused.all() and x.cpu().all()
        model(x)
    assert [sync.op for sync in found] == ["getitem", "bool", "cpu"]


def test_padding_tensors_that_are_on_the_device_does_not_wait():
    x = torch.ones(3)
    with forbid_syncs(x):
        tensorkit.tensor([x, x[:1]], pad=0), tensorkit.tensor([x[0], 1.0])
