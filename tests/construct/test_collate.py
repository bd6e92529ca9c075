"""`collate` against its peers, and inside the tools that call it."""

import collections
import dataclasses
import pickle
import types
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

from tensorkit import collate, get_provenance, tensor, track_provenance, tracking

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    ids: list
    name: str


def random_maker(rng, depth=0):
    """A function that makes samples of one random structure."""
    shape, dtype = rng.integers(0, 4, rng.integers(0, 3)), rng.choice(["f4", "f8", "i8", "u1", "?"])
    fields = [
        lambda: int(rng.integers(-(2**40), 2**40)),
        lambda: bool(rng.integers(2)),
        lambda: str(rng.integers(9)),
        lambda: np.dtype(dtype).type(rng.integers(9)),
        lambda: np.array(rng.integers(9, size=shape), dtype),
        lambda: torch.from_numpy(np.array(rng.integers(9, size=shape), dtype)),
    ]
    if depth == 3 or rng.random() < 0.4:
        return fields[rng.integers(len(fields))]
    first, second = random_maker(rng, depth + 1), random_maker(rng, depth + 1)
    structures = [
        lambda: {"a": first(), "b": second()},
        lambda: collections.OrderedDict(z=first(), a=second()),
        lambda: (first(), second()),
        lambda: Pair(first(), second()),
    ]
    return structures[rng.integers(len(structures))]


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(theirs, dict):
        assert type(ours) is type(theirs) and list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, str):
        assert ours == theirs
    else:
        assert isinstance(ours, Pair) == isinstance(theirs, Pair)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)


def test_it_agrees_with_default_collate():
    rng = np.random.default_rng(0)
    for _ in range(400):
        make = random_maker(rng)
        samples = [make() for _ in range(rng.integers(1, 6))]
        if torch.__version__ >= "2.7" or "np.True_" not in repr(samples).replace("False_", "True_"):  # 2.6's raises
            assert_same(collate(samples), default_collate(samples))


@pytest.mark.parametrize("side", ["left", "right"])
def test_it_agrees_with_hugging_faces_collator(side):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "pad": 1}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", padding_side=side)
    rng = np.random.default_rng(0)
    for _ in range(50):
        lengths = rng.integers(1, 300, rng.integers(1, 40)).tolist()
        samples = [{"input_ids": rng.integers(99, size=n).tolist(), "attention_mask": [1] * n, "y": n} for n in lengths]
        ours = partial(collate, pad={"input_ids": 1, "attention_mask": 0}, pad_side=side)
        theirs = dict(transformers.DataCollatorWithPadding(tokenizer)(samples))
        assert_close(ours(samples), theirs)
        assert_close(dict(ours([transformers.BatchEncoding(sample) for sample in samples])), theirs)
        assert_close(dict(ours(transformers.BatchEncoding(pd.DataFrame(samples).to_dict("list")))), theirs)


def test_structures_keep_their_class_and_the_samples_are_untouched():
    samples = [types.MappingProxyType({"record": Record([n] * n, "a"), "size": torch.Size([n, 2])}) for n in (1, 2)]
    batch = collate(samples, pad={"record.ids": 0})
    assert type(batch) is types.MappingProxyType and type(batch["record"]) is Record
    assert (batch["record"].ids.tolist(), batch["record"].name) == ([[1, 0], [2, 2]], ["a", "a"])
    assert batch["size"][0].tolist() == [1, 2] and samples[0]["record"] == Record([1], "a")


def test_lists():
    samples = [{"numbers": [n, 2], "words": ["a"] * n, "pair": [np.ones(3), n], "dicts": [{"n": n}]} for n in (0, 1)]
    batch = collate(samples)
    assert batch["numbers"].tolist() == [[0, 2], [1, 2]] and batch["words"] == [[], ["a"]]
    assert batch["pair"][0].shape == (2, 3) and batch["dicts"][0]["n"].tolist() == [0, 1]


def test_floats_casts_the_floating_fields_from_their_full_digits():
    sample = {"python": 0.1, "large": 1e300, "array": np.ones(1, "f4"), "tensor": torch.ones(1), "int": 1, "z": 1j}
    batch = collate([sample] * 2, floats=torch.float64)
    assert [part.dtype for part in batch.values()] == [torch.float64] * 4 + [torch.int64, torch.complex64]
    assert batch["python"][0].item() == 0.1 and collate([0.1]).dtype is torch.float32


def test_a_mapping_of_columns():
    frame = pd.DataFrame({"x": [0.5, 1.5], "name": ["a", "b"], "ids": [[1], [2, 3]]}, index=[7, 3])
    batch = collate({**frame, "inner": {"y": (1, 2)}, "block": torch.ones(2, 3), "rows": [{"n": 1}] * 2}, pad=0)
    assert batch["x"].dtype is torch.float64 and batch["name"] == ["a", "b"] and batch["ids"].shape == (2, 2)
    assert batch["inner"]["y"].tolist() == [1, 2] and batch["rows"]["n"].tolist() == [1, 1]


LOOP = {}
LOOP["again"] = LOOP


@pytest.mark.parametrize(
    ("samples", "options", "error", "text"),
    [
        ([{"a": 1, "b": 2}, {"a": 1}], {}, ValueError, "sample 1 lacks the field 'b'"),
        ([{"a": 1}, {"a": 1, "b": 2}], {}, ValueError, "sample 1 has a field 'b'"),
        ([{"a": {"label": 1}}, {"a": {"lable": 1}}], {}, ValueError, "'a.lable' .* is it 'label'"),
        ([(1, 2), (1, 2, 3)], {}, ValueError, "2 items in sample 0, but 3 in sample 1"),
        ([{"a": 1}, None], {}, TypeError, "sample 1 has a NoneType"),
        ([{"a": 1}, {"a": {"b": 1}}], {}, TypeError, r"field 'a' holds a mapping .* at sample 1"),
        ([{"a": [1]}, {"a": [1, 2]}], {}, ValueError, "field 'a' is ragged: sample 0 has length 1, but sample 1"),
        ([{"a": [1]}, {"a": [1, 2]}], {"pad": {"b": 0, "a": 0}}, ValueError, "pad names 'b'"),
        ([{"a": [1]}, {"a": [1, 2]}], {"pad": 0.5}, ValueError, "the pad for field 'a' is a fraction"),
        ([{"a": [1]}, {"a": [1, None]}], {"pad": 0}, ValueError, r"field 'a' .*None at sample 1, item \[1\]"),
        ([{"a": 1}, {"a": "x"}], {}, TypeError, r"field 'a' holds text \('x' at sample 1\)"),
        ([{"a": [1, "x"]}, {"a": [1, 2]}], {}, TypeError, r"field 'a.*' holds text \('x' at sample 0"),
        ([{"a": 1.0}, {"a": 1e9}], {"floats": torch.float16}, ValueError, "field 'a' .*overflows.* at sample 1"),
        ([1.0], {"floats": torch.int64}, TypeError, "floats must be"),
        ([1.0], {"pad": {"a": "x"}}, TypeError, "pad must be a number"),
        ({"a": [1], "b": [1, 2]}, {}, ValueError, "'a' has 1, but 'b' has 2"),
        ({"a": 1}, {}, TypeError, "field 'a' must have one item for each sample"),
        ({"a": torch.ones(())}, {}, TypeError, "field 'a' must have one item for each sample"),
        (pd.DataFrame({"a": [1]}), {}, TypeError, "is a table"),
        ([], {}, ValueError, "no samples"),
        ([LOOP], {}, ValueError, "contain itself"),
    ],
)
def test_errors_name_the_sample_and_the_field(samples, options, error, text):
    with pytest.raises(error, match=text):
        collate(samples, **options)


def test_each_field_keeps_its_own_labels_and_graph():
    weight = torch.ones(2, requires_grad=True)
    samples = [{"x": track_provenance(torch.ones(n), f"row {n}"), "w": weight * n, "n": n} for n in (1, 2)]
    with tracking(on_escape="raise"):
        batch = collate(samples, pad=0, floats=torch.float64)
    assert [get_provenance(part) for part in batch.values()] == [{"row 1", "row 2"}, set(), set()]
    assert torch.autograd.grad(batch["w"].sum(), weight)[0].tolist() == [3, 3]


PADDED = partial(collate, pad={"input_ids": 0, "attention_mask": 0, "labels": -100})


def token_rows():
    ids = [track_provenance(torch.arange(1, n + 2), "train") for n in range(1, 9)]
    return [{"input_ids": row, "attention_mask": [1] * len(row), "labels": row} for row in ids]


def toy_gpt():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def test_it_feeds_the_trainer_with_workers(tmp_path):
    model, transformers = toy_gpt(), pytest.importorskip("transformers")
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "dataloader_num_workers": 2, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", report_to=[], **options)
    result = transformers.Trainer(model, arguments, pickle.loads(pickle.dumps(PADDED)), token_rows()).train()
    assert result.global_step == 2 and np.isfinite(result.training_loss) and get_provenance(model) == {"train"}


def test_it_feeds_lightning_with_workers():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.gpt = toy_gpt()

        def training_step(self, batch):
            assert batch["attention_mask"].equal((batch["labels"] != -100).long())
            return self.gpt(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer, module = lightning.Trainer(max_epochs=1, **options), Module()
    trainer.fit(module, DataLoader(token_rows(), 4, collate_fn=PADDED, num_workers=2))
    assert trainer.global_step == 2 and get_provenance(module) == {"train"}


def test_a_field_is_what_tensor_gives(other_device):
    rows = [np.ones(1, "f2"), [0.5, 2]]
    assert_close(collate(rows, pad=0, device=other_device), tensor(rows, pad=0, device=other_device))


def test_text_in_any_wrapping_stays_text():
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    words = [["x"], [], ["y", "z"]]
    for column in (pl.Series(words), pa.array(words), pd.Series(words), [np.array(row, str) for row in words]):
        assert collate({"words": column}) == {"words": words}
    assert collate({"name": pd.Series(["x", None])})["name"][0] == "x"


def test_a_list_of_features_and_labels_is_two_fields():
    features, labels = collate([[np.ones(3, "f4"), np.arange(n)] for n in (1, 2)], pad=0)
    assert features.shape == (2, 3) and labels.tolist() == [[0, 0], [0, 1]]


def test_an_image_with_no_boxes():
    assert collate([{"boxes": torch.tensor([])}, {"boxes": torch.ones(2, 4)}], pad=0)["boxes"].shape == (2, 2, 4)
