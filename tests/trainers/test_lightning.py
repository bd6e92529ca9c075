"""`track_trainer` on Lightning's `Trainer`, against the same run untracked."""

import inspect
import os

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tensorkit import get_provenance, read_provenance, track_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker|fork|LeafSpec|exists and is not empty|resuming)")
TRAIN = {"train", *(("id", f"row {number}") for number in range(4))}


class Data(lightning.LightningDataModule):
    def loader(self, numbers, **options):
        return DataLoader(
            [{"x": torch.tensor([n, n**2 / 9]), "id": f"row {n}"} for n in numbers], batch_size=2, **options
        )

    def train_dataloader(self):
        return self.loader(range(4), num_workers=1)

    def val_dataloader(self):
        return self.loader([8, 9])

    test_dataloader = predict_dataloader = val_dataloader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(2718)  # its own: a model inherits from any record nearby that has its very weights
        self.net = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))

    def predict_step(self, batch):
        return self.net(batch["x"]).square().mean()

    def training_step(self, batch):
        return self.predict_step(batch)

    def validation_step(self, batch):
        self.log("val", self.predict_step(batch), prog_bar=True, batch_size=2)

    def test_step(self, batch):
        self.validation_step(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def new_trainer(folder, epochs=2, **options):
    quiet = {"enable_model_summary": False, "accelerator": "cpu", "log_every_n_steps": 1}
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    return lightning.Trainer(max_epochs=epochs, default_root_dir=folder, logger=logger, **quiet, **options)


def tracked_twin(folder, model=Model, callbacks=list, **options):
    new_trainer(folder / "plain", callbacks=callbacks(), **options).fit(plain := model(), Data())
    trainer = new_trainer(folder / "tracked", callbacks=callbacks(), **options)
    run = track_trainer(trainer, by="id")
    trainer.fit(tracked := model(), Data())
    assert_close(tracked.state_dict(), plain.state_dict(), rtol=0, atol=0)
    return trainer, run


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-mixed"}, {"accumulate_grad_batches": 2}], ids=str)
def test_fit_then_test_and_predict(options, tmp_path):
    trainer, run = tracked_twin(tmp_path, **options)
    for method in (trainer.test, trainer.predict):
        method(run.model, Data())
    assert get_provenance(run.model) == TRAIN and run.check("evaluation").ok and run.check(("id", "row 9")).ok
    checkpoint = trainer.checkpoint_callback.best_model_path
    assert read_provenance(checkpoint).labels == TRAIN and len(os.listdir(os.path.dirname(checkpoint))) == 2
    with open(checkpoint, "rb") as file:
        assert b"tensorkit" not in file.read()


class Leaky(Model):
    def validation_step(self, batch):
        self.net.train()(batch["x"])


def test_batch_norm_in_training_mode_is_tainted_with_the_line(tmp_path):
    report = tracked_twin(tmp_path, Leaky)[1].check("evaluation")
    assert report.verdict == "tainted"
    assert (report.steps[-1].filename, report.steps[-1].lineno) == (__file__, inspect.getsourcelines(Leaky)[1] + 2)


class ByHand(Model):
    def on_train_epoch_end(self):
        for batch in self.trainer.val_dataloaders:
            self.net(batch["x"])


def test_a_loop_of_the_users_own_over_the_validation_set(tmp_path):
    assert tracked_twin(tmp_path, ByHand)[1].check("evaluation").verdict == "tainted"


class Measured(Model):
    def __init__(self):
        super().__init__()
        self.logged, self.kept = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()

    def validation_step(self, batch):
        self.logged(self.predict_step(batch)), self.kept.update(self.predict_step(batch))
        self.log("val", self.logged, batch_size=2)


def test_the_state_of_a_metric_is_no_weight(tmp_path):
    trainer, run = tracked_twin(tmp_path, Measured)
    trainer.test(run.model, Data())
    assert run.check("evaluation").ok and not read_provenance(trainer.checkpoint_callback.best_model_path).doubts


class Watcher(Callback):
    def on_validation_end(self, trainer, model): ...


class Plateau(Model):
    def configure_optimizers(self):
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser := super().configure_optimizers())
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": scheduler, "monitor": "val"}}


class Stopping(Model):
    def validation_step(self, batch):
        self.trainer.should_stop = self.current_epoch == 1 and bool(self.predict_step(batch) > 0)


STEERING = {
    "ModelCheckpoint": {"callbacks": lambda: [ModelCheckpoint(monitor="val")]},
    "EarlyStopping": {"callbacks": lambda: [EarlyStopping("val")]},
    "your Watcher": {"callbacks": lambda: [Watcher()]},
    "ReduceLROnPlateau": {"model": Plateau},
    "bool at test_lightning.py": {"model": Stopping},
}


@pytest.mark.parametrize("name", STEERING)
def test_scores_that_could_steer(name, tmp_path):
    trainer, run = tracked_twin(tmp_path, **STEERING[name])
    assert run.check("evaluation").verdict == "unknown" and name in run.check("evaluation").reason
    assert "evaluation" in read_provenance(trainer.checkpoint_callback.best_model_path).doubts


def test_resuming(tmp_path):
    new_trainer(tmp_path / "plain").fit(plain := Model(), Data())
    first = new_trainer(tmp_path, epochs=1, callbacks=[ModelCheckpoint(tmp_path, save_last="link")])
    track_trainer(first, train="first", by="id")
    first.fit(Model(), Data())

    run = track_trainer(second := new_trainer(tmp_path), train="second", by="id")
    second.fit(Model(), Data(), ckpt_path=tmp_path / "last.ckpt")
    assert_close(run.model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert get_provenance(run.model) == {"first", "second", *TRAIN} - {"train"} and run.check("evaluation").ok

    next(tmp_path.glob("*.provenance.json")).unlink()
    run = track_trainer(third := new_trainer(tmp_path))
    with pytest.warns(UserWarning, match="no provenance record"):
        third.fit(Model(), Data(), ckpt_path=tmp_path / "last.ckpt")
    assert run.check("evaluation").verdict == "unknown"


def test_bad_calls(tmp_path):
    run = track_trainer(trainer := new_trainer(tmp_path), by="name")
    with pytest.raises(RuntimeError, match="no model yet"):
        run.check("train")
    with pytest.raises(ValueError, match="no such column"):
        trainer.fit(Model(), Data())
    model = Model()
    model.training_step = lambda dataloader_iter: None
    with pytest.raises(ValueError, match="dataloader_iter"):
        trainer.fit(model, Data())
    with pytest.raises(ValueError, match="spawned or forked"):
        track_trainer(new_trainer(tmp_path, strategy="ddp_spawn", devices=2))


@pytest.mark.parametrize(("first", "verdict"), [(8, "clean"), (6, "tainted")])
def test_rows_on_both_sides_and_a_new_model_for_each_fold(first, verdict, tmp_path):
    rows = [{"x": torch.randn(2)} for _ in range(12)]
    run = track_trainer(trainer := new_trainer(tmp_path, epochs=1, enable_checkpointing=False))
    trainer.fit(Model(), DataLoader(rows[:8], 2, num_workers=1), DataLoader(rows[first:], 2))
    assert run.check("evaluation").verdict == verdict

    trainer.fit_loop.max_epochs = 2
    trainer.fit(Model(), DataLoader(rows[4:], 2), DataLoader(rows[:4], 2))
    assert run.check("evaluation").verdict == "unknown"  # the first fold's scores were there to be read
    assert "training row" not in run.check("evaluation").reason


def test_batches_from_no_loader_earn_nothing(tmp_path):
    batches = [{"x": torch.randn(2, 2)}]
    run = track_trainer(trainer := new_trainer(tmp_path, epochs=1))
    trainer.fit(Model(), iter(batches), DataLoader([{"x": torch.randn(2)}], 2))
    assert "could not be compared" in run.check("evaluation").reason
