"""Programs that ask whether there is a GPU, and all that they then do with it."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tensorkit import SyncError, find_syncs, forbid_syncs

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no CUDA")
either_way = pytest.mark.parametrize("pretend_gpu", [False, True])


def ops(found):
    return [sync.op for sync in found]


def test_a_tensor_says_where_it_would_be():
    declared = torch.ones(2)
    with find_syncs(declared, pretend_gpu=True):
        host = torch.ones(2)
        gpu = host.to("cuda" if torch.cuda.is_available() else "cpu")
        for x in (gpu, declared, gpu[:1] * 2, copy.deepcopy(gpu), torch.zeros_like(gpu), gpu.new(3)):
            assert (str(x.device), x.is_cuda, x.is_cpu, x.get_device()) == ("cuda:0", True, False, 0)
        for x in (host, gpu.cpu(), copy.deepcopy(host), torch.zeros_like(gpu, device="cpu")):
            assert (str(x.device), x.is_cuda, x.is_cpu, x.type()) == ("cpu", False, True, "torch.FloatTensor")
        assert gpu.type() == "torch.cuda.FloatTensor" and not gpu.to("meta").is_cuda
    assert not torch.cuda.is_available() and not torch.accelerator.is_available() and gpu.is_cpu


def test_nothing_is_guessed():
    before, cpu = torch.ones(2), torch.device("cpu")
    with find_syncs(pretend_gpu=True) as found:
        int(before.sum()), int(torch.ones(2).to(cpu).sum())
        gpu = torch.ones(2, device="cuda")
        copy.deepcopy(gpu)
        gpu.to(cpu).sum().item()
        gpu[torch.tensor([0])]
    assert ops(found) == ["to", "getitem"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}, {"capturable": True}], ids=str)
def test_mixed_precision_syncs_only_where_the_scaler_must_decide(options):
    with find_syncs(pretend_gpu=True) as found:
        with torch.device("cuda"):
            model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()), torch.randn(4, 2)
        optimiser, scaler = torch.optim.AdamW(model.parameters(), **options), torch.amp.GradScaler()
        before = model[0].weight.clone()
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16):
                loss = checkpoint(model, x, use_reentrant=False).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimiser)
            scaler.update()
    in_steps = [sync for sync in found if sync.op != "tensor"]  # making a BatchNorm uploads its counter
    assert [(sync.count, "fused=True" in sync.remedy) for sync in in_steps] == [(2, True)] * ("fused" not in options)
    assert scaler.is_enabled() and not torch.equal(before, model[0].weight)


def test_data_parallel_and_an_rnn():
    with find_syncs(pretend_gpu=True) as found:
        model = nn.DataParallel(nn.LSTM(2, 3))
        output, _ = model(torch.ones(4, 1, 2))
        output.sum().backward()
        assert output.is_cuda and model.module.weight_ih_l0.grad.is_cuda
    assert ops(found) == ["to"]


CALLS = [
    "print(torch.cuda.memory_summary(), torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved(0))",
    "free, total = torch.cuda.mem_get_info()\n"
    "assert 0 < free <= total == torch.cuda.get_device_properties(0).total_memory",
    "with torch.cuda.device(0): torch.cuda.empty_cache()",
    "with torch.cuda.stream(s := torch.cuda.Stream()): x.record_stream(s); torch.cuda.current_stream().wait_stream(s)",
    "a, b = torch.cuda.Event(True), torch.cuda.Event(True)\n"
    "a.record(); b.record(); b.synchronize(); a.elapsed_time(b) + 1",
    "torch.cuda.default_stream().synchronize(); torch.cuda.current_stream().record_event().wait()",
    "g = torch.Generator(device='cuda').manual_seed(1); torch.randn(2, generator=g, device='cuda'); g.get_state()",
    "assert isinstance(torch.default_generator, torch.Generator) and torch.Generator().device.type == 'cpu'",
    "torch.cuda.manual_seed_all(0); torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())",
    "with torch.random.fork_rng(), torch.cuda.nvtx.range('step'): torch.cuda.FloatTensor(2, 3).zero_()",
]


@either_way
@pytest.mark.parametrize("call", CALLS)
def test_calls_of_torch_cuda_run(call, pretend_gpu):
    with forbid_syncs(pretend_gpu=pretend_gpu):
        exec(call, {"torch": torch, "x": torch.ones(2, device="cuda")})


@either_way
@pytest.mark.parametrize("where", ["cuda", torch.device("cuda:0"), {"cpu": "cuda:0"}], ids=str)
def test_a_checkpoint_is_loaded_onto_the_device_and_saved_from_it(where, pretend_gpu, tmp_path):
    torch.save({"w": torch.arange(3.0)}, tmp_path / "a.pt")
    with find_syncs(pretend_gpu=pretend_gpu) as found:
        state = torch.load(tmp_path / "a.pt", map_location=where)
        assert state["w"].tolist() == [0, 1, 2]
        torch.save(state, tmp_path / "b.pt")
        torch.save(torch.ones(2), io.BytesIO())
    assert ops(found) == ["load", "tolist", "save"]
    assert torch.load(tmp_path / "b.pt", "cpu" if pretend_gpu else None)["w"].tolist() == [0, 1, 2]


@either_way
def test_a_lazy_module(pretend_gpu):
    with find_syncs(pretend_gpu=pretend_gpu) as found:
        model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()).cuda()
        model(torch.ones(3, 4, device="cuda"))
        found.clear()
        model[0].weight.tolist()
        model[1].running_mean.tolist()
        nn.LazyLinear(2).cuda().cpu()
    assert ops(found)[:2] == ["tolist", "tolist"]


@either_way
@pytest.mark.slow
def test_from_pretrained(pretend_gpu, run_python):
    printed = run_python(f"""
        import torch, transformers, tensorkit
        config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)
        transformers.GPT2LMHeadModel(config).save_pretrained("saved")
        with tensorkit.find_syncs(pretend_gpu={pretend_gpu}) as found:
            model = transformers.AutoModelForCausalLM.from_pretrained("saved", device_map="cuda")
            model.lm_head.weight.tolist()
        print(found[-1].op)
    """)
    assert printed == "tolist"


def test_a_job_in_a_pool_uses_the_device_and_is_not_reported():
    with forbid_syncs(pretend_gpu=True), ThreadPoolExecutor(1) as pool:
        x = pool.submit(torch.ones(2).cuda).result()
        assert pool.submit(x.tolist).result() == [1, 1]
        with pytest.raises(SyncError, match="tolist"):
            x.tolist()


@either_way
@pytest.mark.parametrize(
    ("way", "op"),
    [
        ("gpu.new([1, 2])", "new"),
        ("gpu.data.new((1, 2))", "new"),
        ("torch.cuda.FloatTensor([1, 2])", "new"),
        ("torch.ones(2).type(gpu.type())", "type"),
        ("gpu.new(2).zero_()", None),
        ("gpu.new(gpu.size()).zero_()", None),
    ],
)
def test_older_ways_to_the_device(way, op, pretend_gpu):
    gpu = torch.ones(2)
    with find_syncs(gpu, pretend_gpu=pretend_gpu) as found:
        eval(way, {"torch": torch, "gpu": gpu}).sum().item()
    assert ops(found) == [op, "item"][op is None :]


@pytest.mark.parametrize(("cut", "is_found"), [("[:, ::2]", True), ("[:, :2]", True), ("[1:]", False), (".T", False)])
def test_pinned_memory_with_gaps_is_gathered_first(cut, is_found):
    with find_syncs(strict=True) as found:
        eval(f"pinned{cut}", {"pinned": torch.ones(4, 4).pin_memory()}).to("cuda", non_blocking=True)
    assert ops(found) == ["to"] * is_found


@pytest.mark.parametrize(
    ("formula", "op"),
    [
        ("(x * 1).masked_scatter(mask, x)", "masked_scatter_backward in MaskedScatterBackward0"),
        ("(x * 1).masked_fill(mask, x[0])", "MaskedFillBackward1"),
        ("(x * 1).masked_fill(mask, x[0].detach())", None),
    ],
)
def test_backward_formulas_that_select_by_a_mask(formula, op):
    x, mask = torch.ones(2, requires_grad=True), torch.tensor([True, False])
    loss = eval(formula).sum()
    with find_syncs(x, mask, loss) as found:
        loss.backward()
    assert ops(found) == [op] * bool(op)


@either_way
def test_a_mac_gets_the_pretend_device_too(pretend_gpu, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("mps"))
    with find_syncs(pretend_gpu=pretend_gpu) as found:
        torch.cuda.synchronize()
        torch.ones(()).to("cuda" if torch.cuda.is_available() else "cpu").item()
    assert ops(found)[-1] == "item"
