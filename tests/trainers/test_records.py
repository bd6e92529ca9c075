"""A tracked trainer's records: what they cover, where they go, and the runs that start from them."""

import copy
import gc
import io
import pickle
import shutil
import weakref
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import fsspec
import peft
import pytest
import test_hugging_face as hf
import test_lightning as pl
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

from tensorkit import get_provenance, read_provenance, save_provenance, track_provenance, track_trainer, tracking
from tensorkit.cli.seen import seen
from tensorkit.trainers import records

pytestmark = [hf.pytestmark, pl.pytestmark]
GPT2 = transformers.GPT2LMHeadModel


@pytest.fixture(autouse=True)
def new_process(tmp_path, monkeypatch):
    """Work in an empty folder. Calling the result forgets the records that were written."""
    monkeypatch.chdir(tmp_path)
    records._written.clear()
    return records._written.clear


def trained(folder, numbers=range(8), by="id", model=hf.new_model, **settings):
    trainer = hf.new_trainer(folder, model=model, **settings)
    trainer.train_dataset = hf.rows(numbers)
    run = track_trainer(trainer, by=by)
    trainer.train()
    trainer.save_model(f"{folder}/final")
    return trainer, run


def verdicts(folder, *texts):
    return [seen(Path(folder), text).verdict for text in texts]


@pytest.mark.parametrize("model", [hf.new_model, hf.with_lora])
def test_what_a_record_rules_out(model):
    trained("run", model=model)
    assert verdicts("run", "id=7", "id=100", "id=55", "evaluation") == ["tainted", "clean", "clean", "clean"]
    assert verdicts("run", "ID=7", "id='7'", "trian") == ["unknown"] * 3
    hf.new_trainer("run", model=model, learning_rate=0.5).train()
    assert verdicts("run", "id=55") == ["unknown"] and verdicts("run/final", "id=55") == ["clean"]


def test_ids_that_were_not_recorded():
    trained("run", by=None)
    assert verdicts("run", "id=7") == ["unknown"] and "by='id'" in seen(Path("run"), "id=7").reason


def test_weights_that_were_in_the_folder_before():
    Path("run/final").mkdir(parents=True)
    torch.save(hf.new_model().state_dict(), "run/final/pytorch_model.bin")
    trained("run")
    assert [row.path for row in seen(Path("run"), "id=55").records] == ["run/final/pytorch_model.bin"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["resumed", "loaded", "kept", "copied"])
@pytest.mark.parametrize(("first", "second"), [(None, "id"), ("id", None), ("id", "id")])
def test_a_column_is_known_only_if_every_stage_had_it(first, second, how):
    model = trained("first", by=first)[0].model
    starts = {"loaded": lambda: GPT2.from_pretrained("first/final"), "kept": lambda: model}
    starts |= {"copied": lambda: copy.deepcopy(model), "resumed": hf.new_model}
    run = track_trainer(trainer := hf.new_trainer("second", model=starts[how]), by=second)
    trainer.train(resume_from_checkpoint="first/checkpoint-2" if how == "resumed" else None)
    expected = "clean" if first and second else "unknown"
    assert verdicts("second", "id=55", "evaluation") == [expected, "clean"]
    assert run.check(("id", 100)).verdict == expected and run.check("evaluation").ok


def lora_on(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], task_type="CAUSAL_LM"))


STARTS = {
    "from_pretrained": (hf.new_model, GPT2.from_pretrained),
    "a new adapter": (hf.new_model, lambda path: lora_on(GPT2.from_pretrained(path))),
    "an old adapter": (
        hf.with_lora,
        lambda path: peft.PeftModel.from_pretrained(hf.new_model(), path, is_trainable=True),
    ),
}


@pytest.mark.parametrize("start", STARTS)
def test_stage_2_starts_from_the_record_of_stage_1(start, new_process):
    trained("stage1", model=STARTS[start][0])
    shutil.move("stage1/final", "moved"), shutil.rmtree("stage1"), new_process()
    _, run = trained("stage2", range(20, 28), model=lambda: STARTS[start][1]("moved"))
    assert [run.check(("id", number)).verdict for number in (7, 27, 100)] == ["tainted", "tainted", "clean"]
    assert verdicts("stage2", "id=7", "id=55") == ["tainted", "clean"]


def test_a_model_that_is_made_by_model_init():
    trained("stage1")
    trainer = hf.new_trainer("stage2")
    trainer.model_init, trainer.train_dataset = lambda: GPT2.from_pretrained("stage1/final"), hf.rows(range(20, 28))
    run = track_trainer(trainer, by="id")
    trainer.train()
    assert run.check(("id", 7)).verdict == "tainted" and verdicts("stage2", "id=55") == ["clean"]


def test_a_record_that_does_not_fit_and_none_at_all():
    trained("stage1")
    hf.new_model().save_pretrained("stage1/final")
    with pytest.warns(UserWarning, match="no provenance record that fits"):
        _, run = trained("stage2", range(20, 28), model=lambda: GPT2.from_pretrained("stage1/final"))
    assert run.check("evaluation").verdict == "unknown" and verdicts("stage2", "id=7") == ["unknown"]

    Path("stage1/final/provenance.json").unlink()
    _, run = trained("fresh", range(20, 28), model=lambda: GPT2.from_pretrained("stage1/final"))
    assert run.check("evaluation").ok and verdicts("fresh", "id=7") == ["clean"]


def fitted(folder, model, train="train", **options):
    run = track_trainer(trainer := pl.new_trainer(folder, **options), train=train, by="id")
    trainer.fit(model, pl.Data())
    return trainer, run


def test_zeros_and_ones_are_no_sign_of_a_neighbours_weights():
    Path("neighbour").mkdir()
    with tracking():
        save_provenance(track_provenance(torch.nn.BatchNorm1d(2), "theirs"), "neighbour")
    run = track_trainer(trainer := pl.new_trainer("mine"), by="id")
    trainer.fit(pl.Model(), pl.Data())
    assert get_provenance(run.model) == pl.TRAIN


def test_load_from_checkpoint(new_process):
    path = fitted("stage1", pl.Model(), "first")[0].checkpoint_callback.best_model_path
    new_process()
    _, run = fitted("stage2", pl.Model.load_from_checkpoint(path))
    assert get_provenance(run.model) == {"first", *pl.TRAIN} and verdicts("stage2", "id=row 55") == ["clean"]
    assert get_provenance(fitted("fresh", pl.Model())[1].model) == pl.TRAIN


def test_torch_save_opens_without_tensorkit(run_python):
    model = trained("run")[0].model
    gc.collect()  # the trainer has gone
    Path("own").mkdir()
    torch.save(model.state_dict(), "own/state.pt"), torch.save(model, "own/whole.pt")
    with open("own/copy.pt", "wb") as file:
        torch.save({"model": copy.deepcopy(model.state_dict()), "epoch": 1}, file)
    code = """
        import sys, torch
        sys.modules["tensorkit"] = None
        print(type(torch.load("own/state.pt")["lm_head.weight"]).__name__, torch.load("own/copy.pt")["epoch"])
    """
    assert run_python(code) == "Tensor 1" and b"tensorkit" not in Path("own/whole.pt").read_bytes()
    assert verdicts("own", "id=7", "id=55", "evaluation") == ["tainted", "clean", "clean"]

    held = weakref.ref(model)
    del model
    gc.collect()
    assert held() is None


@pytest.mark.parametrize("place", ["file", "memory"])
def test_labels_that_torch_save_left_out_are_not_lost(place, new_process):
    trainer, run = trained("run")
    shutil.rmtree("run"), new_process()
    torch.save(trainer.model.state_dict(), file := "state.pt" if place == "file" else io.BytesIO())
    weights = torch.load(file if place == "file" else io.BytesIO(file.getvalue()))
    trainer.model.load_state_dict(weights)
    assert [run.check(label).verdict for label in ("train", ("id", 7))] == ["unknown"] * 2

    (model := hf.new_model()).load_state_dict(weights)
    assert trained("next", range(20, 28), model=lambda: model)[1].check(("id", 7)).verdict == "tainted"


def test_labels_of_the_users_own_stay_in_the_file():
    trainer, _ = trained("run", model=lambda: track_provenance(hf.new_model(), "base"))
    torch.save(trainer.model.state_dict(), "state.pt"), torch.save(track_provenance(torch.ones(2), "train"), "x.pt")
    assert get_provenance(torch.load("state.pt")) == {"base", *hf.TRAIN}
    assert get_provenance(torch.load("x.pt")) == {"train"} and not list(Path().glob("*.json"))


def test_a_tracked_lightning_trainer_can_be_pickled():
    run = track_trainer(trainer := pl.new_trainer("run"), by="id")
    assert b"tensorkit" not in pickle.dumps(trainer)
    trainer.fit(pl.Model(), pl.Data())
    again = pickle.loads(pickle.dumps(trainer))
    assert again.global_step == 4 and again.fit.__self__ is again
    assert get_provenance(again.lightning_module) == pl.TRAIN and run.check("evaluation").ok
    assert track_trainer(again).trainer is again


def test_a_checkpoint_at_a_url(tmp_path):
    url, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    trainer, _ = fitted("run", pl.Model(), "first", callbacks=[ModelCheckpoint(url, "{epoch}")])
    names = sorted(Path(each).name for each in memory.ls(url, detail=False))
    assert names == ["epoch=1.ckpt", "epoch=1.ckpt.provenance.json"]
    path = trainer.checkpoint_callback.best_model_path
    memory.get(f"{url}/", "fetched/", recursive=True)
    assert "first" in read_provenance(path).labels and verdicts("fetched", "id=row 55") == ["clean"]

    run = track_trainer(trainer := pl.new_trainer("resumed", epochs=3), by="id")
    trainer.fit(pl.Model(), pl.Data(), ckpt_path=path)
    assert get_provenance(run.model) == {"first", *pl.TRAIN} and run.check("evaluation").ok


@pytest.fixture
def uploads(monkeypatch):
    """The folders that would have been uploaded. Nothing leaves this process."""
    found = []

    def keep(folder):
        ignored = shutil.ignore_patterns("checkpoint-*")
        found.append(shutil.copytree(folder, Path(f".hub/{len(found)}"), ignore=ignored))
        (done := Future()).set_result(None)
        return done

    hub = SimpleNamespace(
        create_repo=lambda name, **_: SimpleNamespace(repo_id=name),
        upload_folder=lambda folder_path, **_: keep(folder_path),
        create_commit=lambda operations, **_: keep(Path(operations[0].path_or_fileobj).parent),
    )
    for module in (transformers.trainer, transformers.utils.hub):
        monkeypatch.setattr(module, "hf_api", lambda: hub)
    monkeypatch.setattr(transformers.Trainer, "create_model_card", lambda *_, **__: None)
    card = SimpleNamespace(save=lambda path: None)
    monkeypatch.setattr(transformers.utils.hub, "create_and_tag_model_card", lambda *_, **__: card)
    return found


@pytest.mark.parametrize("model", [hf.new_model, hf.with_lora])
def test_push_to_hub(model, uploads):
    trainer, _ = trained("run", model=model, push_to_hub=True, hub_model_id="me/toy")
    trainer.model.push_to_hub("me/toy")
    assert [len(read_provenance(folder).labels) for folder in uploads] == [5, 9, 9, 9]
    assert all(read_provenance(folder).files for folder in uploads) and verdicts(".hub", "id=55") == ["clean"]
