"""Provenance files: round trips, other weights, and files as they really arrive."""

import copy
import json
import os

import pytest
import torch
from torch import nn

from tensorkit import clear_provenance, get_provenance, load_provenance, save_provenance, track_provenance, tracking


def by_name(model):
    return {name: get_provenance(tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers())}


@pytest.fixture
def model():
    model = track_provenance(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)), "bäse")
    model[2].weight = model[0].weight
    track_provenance(model[1], {7, "7", ("fold", (1, "<b>")), *range(100, 200)})
    return model


@pytest.fixture
def blank(model):
    return clear_provenance(copy.deepcopy(model))


@pytest.fixture
def file(model, tmp_path):
    with tracking(on_escape="raise"):
        return save_provenance(model, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_that_was_saved_again_loads_the_same(encoding, model, blank, file):
    text = json.dumps(json.loads(file.read_bytes()), indent=2, ensure_ascii=False)
    file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_provenance(blank, str(file.parent)) is blank and by_name(blank) == by_name(model)


def test_loading_adds_and_each_set_is_stored_once(model, blank, file):
    load_provenance(track_provenance(blank, "own"), file)
    assert get_provenance(blank) == get_provenance(model) | {"own"} and file.read_text().count("<b>") == 1


CHANGES = {
    "a value": lambda model: model[2].bias.data.add_(1e-6),
    "a missing name": lambda model: model.pop(1),
    "an extra name": lambda model: model.append(nn.Linear(1, 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_weights(change, model, blank, file):
    CHANGES[change](blank)
    with pytest.raises(ValueError, match="describes other weights"):
        load_provenance(blank, file)
    assert not get_provenance(blank)
    assert get_provenance(load_provenance(blank, file, strict=False)) == get_provenance(model)
    assert (7 in get_provenance(blank[0].bias)) == (change == "a missing name")


def test_a_buffer_that_checkpoints_leave_out_may_differ(model, blank, tmp_path):
    model.register_buffer("scratch", torch.zeros(1), persistent=False)
    blank.register_buffer("scratch", torch.ones(1), persistent=False)
    assert get_provenance(load_provenance(blank, save_provenance(model, tmp_path))) == get_provenance(model)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_any_kind_of_buffer(dtype, shape, tmp_path):
    saved, loaded = nn.Module(), nn.Module()
    for module in (saved, loaded):
        module.register_buffer("values", torch.ones(shape).to(dtype))
    file = save_provenance(track_provenance(saved, "a"), tmp_path / "labels.json")
    assert get_provenance(load_provenance(loaded, file)) == {"a"}


DAMAGE = {
    "empty": lambda contents: b"",
    "cut short": lambda contents: contents[:-20],
    "binary": lambda contents: b"\x80\x02\xff" + contents,
    "a list": lambda contents: b"[]",
    "newer": lambda contents: contents.replace(b'"format": 3', b'"format": 4'),
    "no columns": lambda contents: contents.replace(b'"columns"', b'"other"'),
    "no size": lambda contents: contents.replace(b'"files": {}', b'"files": {"a.pt": {"hash": ""}}'),
    "no doubts": lambda contents: contents.replace(b'"doubts": []', b'"doubts": null'),
    "too large": lambda contents: contents + b" " * 2**26,
    "too deep": lambda contents: b"[" * 10**6,
    "a deep label": lambda contents: contents.replace(b'"7"', b"[" * 17 + b"]" * 17),
    "a float label": lambda contents: contents.replace(b'"7"', b"0.5"),
    "no such set": lambda contents: contents.replace(b'"labels": 1', b'"labels": -1'),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_changes_nothing(damage, strict, blank, file):
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    with pytest.raises(ValueError, match=r"cannot load .*provenance\.json"):
        load_provenance(blank, file, strict)
    assert not get_provenance(blank)


def test_a_failed_save_leaves_the_old_file(model, file, monkeypatch):
    def disk_full(_):
        raise OSError("disk full")

    before = file.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="disk full"):
        save_provenance(track_provenance(model, "more"), file)
    with pytest.raises(TypeError, match=r"not the float 0\.5"):
        save_provenance(track_provenance(model, 0.5), file)
    assert file.read_bytes() == before and os.listdir(file.parent) == [file.name]


def test_the_weights_are_not_overwritten(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "model.pt")
    with pytest.raises(FileExistsError, match="not a provenance file"):
        save_provenance(model, tmp_path / "model.pt")
    assert save_provenance(model, tmp_path / "labels") == save_provenance(model, tmp_path / "labels")
