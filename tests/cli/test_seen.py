"""`tensorkit seen` rules a label out only where a record could have held it, and is of the weights beside it."""

import json
import os
import pickle
import shutil
import tracemalloc

import pytest
import safetensors.torch
import torch
from torch import nn

from tensorkit import load_provenance, read_provenance, save_provenance, track_provenance, tracking
from tensorkit.cli.seen import seen

SAVERS = {"model.pt": torch.save, "model.safetensors": safetensors.torch.save_file}


def publish(folder, name="model.pt", labels=frozenset({"train", ("id", 7)}), is_record_first=False, size=2):
    folder.mkdir(exist_ok=True)
    model = nn.Sequential(nn.Linear(size, size), nn.Linear(size, 1), nn.Linear(size, size + 7))
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    steps = [lambda: SAVERS[name](weights, folder / name), lambda: save_provenance(model, folder)]
    track_provenance(model, labels)
    for step in steps[:: -1 if is_record_first else 1]:
        step()
    return model, weights


def as_format(number, file):
    document = json.loads(file.read_bytes())
    newer = ["unreached", "columns", "files", *(["doubts", "partial"] if number == 1 else [])]
    file.write_text(json.dumps({key: document[key] for key in document if key not in newer} | {"format": number}))


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize(
    ("text", "verdict", "words"),
    [
        ("id=7", "tainted", ""),
        ("id=8", "clean", ""),
        ("('id', 8)", "clean", ""),
        ("ID=7", "unknown", "Did you mean id=7?"),
        ("id='7'", "unknown", "Did you mean id=7?"),
        ('id="7"', "unknown", "Did you mean id=7?"),
        ("'id=7'", "unknown", "Did you mean id=7?"),
        ("id= 7", "unknown", "Did you mean id=7?"),
        ("id =7", "unknown", "Did you mean id=7?"),
        ("id=007", "tainted", ""),
        ("id=7.0", "unknown", "Did you mean id=7?"),
        ("('id', '7')", "unknown", "Did you mean id=7?"),
        ("id=", "unknown", "Did you mean id=VALUE?"),
        ("id", "unknown", "Did you mean id=VALUE?"),
        ("trian", "unknown", "Did you mean train?"),
        ("owner=bo", "unknown", "by='owner'"),
        ("7", "unknown", "no label 7"),
    ],
)
def test_a_label_that_a_record_could_not_have_held(text, verdict, words, number, tmp_path):
    publish(tmp_path)
    if number < 3:
        as_format(number, tmp_path / "provenance.json")
    report = seen(tmp_path, text)
    assert report.verdict == verdict and words in report.reason


def test_every_record_must_know_the_column(tmp_path):
    publish(tmp_path / "a"), publish(tmp_path / "b", labels="train")
    assert [row.path for row in seen(tmp_path, "id=8").records] == [str(tmp_path / "b" / "provenance.json")]


def test_a_scope_knows_the_labels_that_it_has_read(tmp_path):
    model, _ = publish(tmp_path, labels="train")
    assert seen(tmp_path, "test").verdict == "unknown"
    with tracking():
        model[0](track_provenance(torch.ones(2), {"test", ("id", 9)}))
        save_provenance(model, tmp_path)
    assert [seen(tmp_path, text).verdict for text in ("test", "id=9", "id=8")] == ["clean", "clean", "unknown"]


def test_a_column_that_a_loaded_record_lacked(tmp_path):
    model, _ = publish(tmp_path, labels="train")
    save_provenance(track_provenance(load_provenance(model, tmp_path), ("id", 7)), tmp_path)
    assert [seen(tmp_path, text).verdict for text in ("id=7", "id=8")] == ["tainted", "unknown"]


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("kind", ["weights first", "record first", "format 2"])
def test_weights_that_are_copied_replaced_or_added(name, kind, tmp_path):
    _, weights = publish(tmp_path / "run", name, is_record_first=kind == "record first", size=1000)
    if kind == "format 2":
        as_format(2, tmp_path / "run" / "provenance.json")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copyfile)
    os.utime(copy / name, (0, 0))
    for other in ("optimizer.pt", "rng_state_0.pth", "training_args.bin"):
        (copy / other).write_text("no weights")
    places = [copy, copy / name, copy / "provenance.json"]
    assert {seen(place, "id=8").verdict for place in places} == {"clean"}

    weights["1.bias"] += 1
    SAVERS[name](weights, copy / name)
    assert {seen(place, "id=8").verdict for place in places} == {"unknown"} and "replaced" in seen(copy, "id=8").reason
    SAVERS[name](weights, tmp_path / "run" / f"new {name}")
    assert [row.path for row in seen(tmp_path / "run", "id=8").records] == [str(tmp_path / "run" / f"new {name}")]


def test_a_record_that_is_named_after_a_file_covers_that_alone(tmp_path):
    (tmp_path / "runs").mkdir()
    for name in ("a.ckpt", "b.ckpt"):
        (tmp_path / name).write_text(name)
    file = save_provenance(track_provenance(nn.Linear(1, 1), ("id", 7)), tmp_path / "a.ckpt.provenance.json")
    (tmp_path / "runs" / "last.ckpt").symlink_to(tmp_path / "a.ckpt")
    assert list(read_provenance(file).files) == ["a.ckpt"]
    assert [row.path for row in seen(tmp_path, "id=8").records] == [str(tmp_path / "b.ckpt")]
    assert [seen(tmp_path / "runs", text).verdict for text in ("id=7", "id=8")] == ["tainted", "clean"]


@pytest.mark.slow
@pytest.mark.parametrize("text", ["id=7", None])
def test_one_record_is_held_at_a_time(text, tmp_path):
    def peak():
        tracemalloc.start()
        rows = seen(tmp_path, text).to_dict()["records"]
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert {(row["labels"][0], row["label_count"]) for row in rows} == {("train", 20_001)}
        return size

    publish(tmp_path / "0", labels={"train", *(("id", number) for number in range(20_000))})
    alone = peak()
    for number in range(1, 10):
        shutil.copytree(tmp_path / "0", tmp_path / str(number))
    assert peak() < 1.2 * alone


@pytest.mark.parametrize("name", ["best", "checkpoint.tar", "model.pkl", "epoch=3.weights"])
@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda model, file: torch.save(model, file, _use_new_zipfile_serialization=False),
        lambda model, file: file.write_bytes(pickle.dumps(model)),
        lambda model, file: safetensors.torch.save_model(model, file),
    ],
)
def test_weights_with_no_record_are_noticed_under_any_name(save, name, tmp_path):
    publish(tmp_path)
    (tmp_path / name).write_bytes(pickle.dumps({"accuracy": 0.5, "optim": "adamw_torch"}))
    (tmp_path / "log.txt").write_text("torch 2.13, data.pkl")
    assert seen(tmp_path, "id=8").verdict == "clean"
    save(nn.Linear(3, 1), tmp_path / name)
    report = seen(tmp_path, "id=8")
    assert report.verdict == "unknown" and name in report.reason
