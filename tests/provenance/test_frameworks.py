"""The three verdicts inside the tools that people train with. The Trainer and LoRA are in their tutorial."""

import accelerate
import datasets
import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tensorkit import get_provenance, track_provenance, tracking

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def loader(label, **options):
    return track_provenance(DataLoader(TensorDataset(torch.randn(8, 2)), batch_size=4, **options), label)


class Regression(lightning.LightningModule):
    def __init__(self, sources):
        super().__init__()
        self.line, self.sources = nn.Linear(2, 1), sources

    def train_dataloader(self):
        return [loader(label, num_workers=1) for label in self.sources]

    def training_step(self, batches):
        loss = sum(self.line(x).square().mean() for (x,) in batches)
        self.log("loss", loss)
        return loss

    def predict_step(self, batch):
        return self.line(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize(("sources", "verdict"), [(["train", "test"], "tainted"), (["train"], "clean")])
def test_lightning_with_workers(sources, verdict):
    model, trainer = Regression(sources), lightning.Trainer(max_epochs=2, accelerator="cpu", **QUIET)
    with tracking(history=True) as t:
        trainer.fit(model)
        predictions = trainer.predict(model, loader("test", num_workers=1))  # it rebuilds this loader
    assert get_provenance(predictions) == {"train", "test"}
    assert [t.check(model, label).verdict for label in ("train", "test", "tset")] == ["tainted", verdict, "unknown"]


def test_a_loader_that_is_made_in_a_hook_and_rebuilt_by_lightning():
    model = Regression([])
    model.predict_dataloader = lambda: loader("test")
    assert get_provenance(lightning.Trainer(accelerator="cpu", **QUIET).predict(model)) == {"test"}


def test_accelerate_before_or_after():
    accelerator, plain = accelerate.Accelerator(cpu=True), DataLoader(TensorDataset(torch.ones(4)))
    prepared = accelerator.prepare(plain)
    for labelled in (accelerator.prepare(track_provenance(plain, "a")), track_provenance(prepared, "a")):
        assert get_provenance(labelled) == get_provenance(list(labelled)) == {"a"}
    assert not get_provenance(list(prepared))


def test_the_datasets_library():
    table = datasets.Dataset.from_dict({"ids": [[1, 2], [3, 4]]})
    with pytest.raises(TypeError, match="label its DataLoader"):
        track_provenance(table, "a")[0]
    labelled = track_provenance(table.with_format("torch"), "a")
    assert get_provenance(labelled.train_test_split(0.5)["test"][0]) == get_provenance(next(labelled.iter(2))) == {"a"}
    for dataset in (table.with_format("torch"), table.to_iterable_dataset().with_format("torch")):
        shuffled = track_provenance(dataset, "a").shuffle(seed=0)
        assert [get_provenance(batch) for batch in DataLoader(shuffled, 2)] == [{"a"}]


WRAP = {
    "DDP": "from torch.nn.parallel import DistributedDataParallel as wrap",
    "FSDP2": """from torch.distributed.fsdp import fully_shard
        wrap = lambda model: fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))""",
}


@pytest.mark.parametrize("kind", WRAP)
@pytest.mark.slow
def test_two_ranks_give_one_verdict(kind, run_two_ranks, tmp_path):
    if kind == "FSDP2" and torch.__version__ < "2.8":
        pytest.skip("this torch cannot shard over gloo")
    printed = run_two_ranks(f"""
        {WRAP[kind]}
        from tensorkit import get_provenance, load_provenance, save_provenance, track_provenance, tracking

        train, test = (track_provenance(torch.randn(4, 2), label) for label in ("train", "test"))
        for planted in (False, True):
            net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
            track_provenance(net[0], "base")
            with tracking(history=True) as t:
                model = wrap(net)
                optimiser = torch.optim.AdamW(model.parameters())
                for _ in range(2):
                    optimiser.zero_grad()
                    model(torch.cat([train, test]) if planted and rank == 1 else train).sum().backward()
                    optimiser.step()
                with torch.no_grad():
                    model(test)
            print(*(t.check(model, label, timeout=100).verdict for label in ("base", "train", "test", "tset")))
        print(t.check(model, "test", timeout=100).steps[0].op)

        if hasattr(net, "reshard"):
            net.reshard()
        file = save_provenance(net, {str(tmp_path)!r}, timeout=100)
        whole = {{name: getattr(p, "full_tensor", p.detach)() for name, p in net.named_parameters()}}
        published = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
        published.load_state_dict({{name: torch.tensor(p.tolist()) for name, p in whole.items()}})
        print(sorted(get_provenance(load_provenance(published, file))))
    """)
    verdicts = "tainted tainted clean unknown\ntainted tainted tainted unknown"
    assert printed == [f"{verdicts}\ncat\n['base', 'test', 'train']"] * 2


@pytest.mark.slow
def test_dtensors_and_a_rank_that_asks_alone(run_two_ranks):
    printed = run_two_ranks("""
        from torch.distributed.tensor import DTensor
        from tensorkit import detach_provenance, get_provenance, track_provenance, tracking

        mesh, x = torch.distributed.init_device_mesh("cpu", (2,)), track_provenance(torch.ones(2), "a")
        plain = DTensor.from_local(torch.ones(2, requires_grad=True), mesh)
        with tracking() as t:
            doubled = DTensor.from_local(x, mesh) * 2
            results = [doubled, doubled.full_tensor(), (plain + doubled).to_local(), track_provenance(plain, "a") + 1]
        assert [get_provenance(result) for result in results] == [{"a"}] * 4
        assert not get_provenance([plain, detach_provenance(doubled)])
        if rank == 0:
            print("did not answer" in str(t.check(plain, "a", timeout=0.1)))
        torch.distributed.barrier()
        print(t.check(plain, "a", timeout=100).verdict)
    """)
    assert printed == ["True\nclean", "clean"]
