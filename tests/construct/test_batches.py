"""Batches as people have them: kept fields, sides, multiples, workers, and the memory that padding takes."""

import collections
import dataclasses
import io
import random
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

from tensorkit import collate, get_provenance, tensor, track_provenance, tracking

pytestmark = pytest.mark.filterwarnings("error:different numbers")


@pytest.mark.parametrize("seed", range(30))
def test_the_peers_agree_under_the_new_keywords(seed):
    rng = random.Random(seed)
    side, multiple, count = rng.choice(["left", "right"]), rng.choice([None, 1, 4, 8]), rng.choice([1, 2, 5, 70])
    form = rng.choice([list, np.array, torch.tensor])
    rows = [[rng.randrange(1, 99) for _ in range(rng.randint(1, rng.choice([1, 9])))] for _ in range(count)]
    mels = [torch.randn(len(row), 3) for row in rows]
    samples = [
        {"input_ids": form(row), "mel": mel, "y": (len(row), torch.ones(2)), "extra": rng.choice([None, {"a": [1]}, 3])}
        for row, mel in zip(rows, mels, strict=True)
    ]
    batch = collate(
        samples,
        pad={"input_ids": 0, "mel": -1.0},
        pad_side={"input_ids": side},
        pad_multiple=multiple and {"input_ids": multiple},
        keep="extra",
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0}, "pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", padding_side=side)
    padder = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=multiple)
    assert_close(batch["input_ids"], padder([{"input_ids": row} for row in rows])["input_ids"])
    assert_close(batch["mel"], pad_sequence(mels, batch_first=True, padding_value=-1.0))
    assert_close(list(batch["y"]), default_collate([sample["y"] for sample in samples]))
    assert all(kept is sample["extra"] for kept, sample in zip(batch["extra"], samples, strict=True))


@pytest.mark.filterwarnings("ignore:every sample of")
@pytest.mark.parametrize("seed", range(40))
def test_blocks_on_any_axes_keep_values_graphs_and_labels(seed):
    rng = random.Random(seed)
    side, multiple, axes = rng.choice(["left", "right"]), rng.choice([1, 4]), rng.randint(1, 3)
    highest = [rng.choice([1, 5]) for _ in range(axes)]
    blocks = [torch.randn([rng.randint(1, high) for high in highest], requires_grad=True) for _ in range(3)]
    by_axis = list(zip(*(block.shape for block in blocks), strict=True))
    ragged = {axis for axis, sizes in enumerate(by_axis) if len(set(sizes)) > 1} or {0}
    sizes = [max(each) + (-max(each) % multiple) * (axis in ragged) for axis, each in enumerate(by_axis)]

    def padded(block):
        gaps = [size - own for size, own in zip(sizes, block.shape, strict=True)][::-1]
        return F.pad(block, [n for gap in gaps for n in ((gap, 0) if side == "left" else (0, gap))], value=7)

    expected, floats = torch.stack(list(map(padded, blocks))), rng.choice([None, torch.float64])
    batched = partial(collate, pad=7, pad_side=side, pad_multiple=multiple, floats=floats)
    assert_close(batched([block.detach().numpy() for block in blocks]).float(), expected)
    with tracking() if seed % 2 else torch.enable_grad():
        for given in (blocks, [block.detach() for block in blocks]):
            result = batched([track_provenance(block, index) if index else block for index, block in enumerate(given)])
            assert get_provenance(result) == {1, 2}
            assert_close(result.float(), expected)
    weights = torch.randn(expected.shape)
    assert_close(*(torch.autograd.grad((each * weights).sum(), blocks) for each in (batched(blocks), expected)))


def test_padding_under_vmap_and_of_an_empty_labelled_tensor():
    def padded(x):
        return tensor([x.view(1, 2), x.view(2, 1)], pad=0)

    assert_close(torch.vmap(padded)(torch.ones(3, 2))[0], padded(torch.ones(2)))
    for shape in ((2,), (2, 4)):
        assert get_provenance(tensor([track_provenance(torch.tensor([]), "a"), torch.ones(shape)], pad=0)) == {"a"}


@pytest.mark.parametrize("shapes", [[(900, 80), (300, 80)] * 8, [(3, 200, 90), (3, 90, 200)] * 4])
@pytest.mark.parametrize("nest", [list, lambda blocks: [blocks[:3], blocks[3:]]])
def test_padding_takes_only_the_results_memory(shapes, nest):
    blocks = [torch.ones(shape, dtype=torch.uint8) for shape in shapes]
    for given in (nest(blocks), nest([block.numpy() for block in blocks])):
        with torch.profiler.profile(profile_memory=True) as profile:
            tracemalloc.start()
            result = tensor(given, pad=0)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
        assert result.nbytes <= peak + allocated < 1.2 * result.nbytes


def shared_fields(samples):
    batch = collate(samples, pad=0)
    return batch, [key for key, value in batch.items() if value.is_shared()]


def test_a_worker_builds_in_shared_memory():
    samples = [
        {
            "a": torch.ones(n),
            "b": torch.ones(n, 3 - n),
            "c": np.ones((n, 9)),
            "d": np.ones(2000),
            "e": torch.ones(2),
            "f": n,
        }
        for n in (1, 2)
    ]
    batch, shared = next(iter(DataLoader(samples, 2, num_workers=1, collate_fn=shared_fields)))
    assert shared == list("abcdef") and shared_fields(samples)[1] == []
    assert_close(batch, collate(samples, pad=0))


@dataclasses.dataclass
class Record:
    x: object
    path: Path


def test_keep_and_paths_in_each_structure():
    samples = [Record(collections.OrderedDict(n=n, boxes=np.ones((n, 4))), Path(f"{n}.png")) for n in (1, 2)]
    for keep in ("boxes", ["x.boxes"]):
        batch = collate(samples, keep=keep)
        assert batch.x["boxes"][1] is samples[1].x["boxes"] and batch.path == [Path("1.png"), Path("2.png")]
        assert type(batch.x) is collections.OrderedDict and batch.x["n"].tolist() == [1, 2]
    assert collate([(1, (2, 3)), (4, (5,))], keep=1)[1] == [(2, 3), (5,)]
    assert collate({"a": [[1], None], "b": {"c": [1, 2]}}, keep=["a", "b"]) == {"a": [[1], None], "b": {"c": [1, 2]}}


def test_a_block_column_is_rounded_up_too():
    for column in (torch.ones(2, 3), np.ones((2, 3)), [[1] * 3] * 2):
        batch = collate({"ids": column, "y": np.ones(2)}, pad=0, pad_multiple=4, pad_side="left")
        assert batch["ids"].tolist() == [[0, 1, 1, 1]] * 2 and batch["y"].shape == (2,)


def test_rounding_up_what_may_be_channels_warns():
    batched = partial(collate, pad=0, pad_multiple=8)
    with pytest.warns(
        UserWarning, match=r"field 'image' has the shape \(3, 5, 6\), so pad_multiple made it \(8, 5, 6\)"
    ):
        batched([{"image": torch.ones(3, 5, 6)}])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert batched([torch.ones(3, 5, 6), torch.ones(3, 4, 4)]).shape == (2, 3, 8, 8)
        assert batched([torch.ones(5, 6)]).shape == (1, 8, 6)


def test_a_position_means_the_top_level():
    (ids, mask), labels = collate([(([1] * n, [1] * n), [1] * n) for n in (1, 2)], pad={0: 0, 1: -100})
    assert [ids[0, 1], mask[0, 1], labels[0, 1]] == [0, 0, -100]


def test_rows_with_text_are_fields():
    names, classes, weights = collate([["a.png", 1, 0.5], ["b.png", 0, 1.5]])
    assert (names, classes.tolist(), weights.tolist()) == (["a.png", "b.png"], [1, 0], [0.5, 1.5])


@pytest.mark.parametrize("empty", [torch.tensor([]), np.array([]), []])
@pytest.mark.parametrize("full", [torch.tensor([1, 2]), np.array([1, 2]), [1, 2]])
def test_an_empty_item_has_no_say_in_the_dtype(empty, full):
    assert_close(tensor([empty, full], pad=0), torch.tensor([[0, 0], [1, 2]]))
    assert tensor([torch.empty(0, dtype=torch.int8)] * 2, pad=0).dtype is torch.int8


@pytest.mark.parametrize(("dtype", "fill"), [("float32", np.nan), ("float32", 0), ("int8", 0), ("bool", False)])
def test_a_sparse_series_keeps_its_dtype(dtype, fill):
    series = pd.Series(np.array([0, 1, 0], dtype)).astype(pd.SparseDtype(dtype, fill))
    assert_close(
        [tensor(series), tensor(series.to_frame())[:, 0]], [torch.tensor([0, 1, 0]).to(getattr(torch, dtype))] * 2
    )


TIMES, IDS = [1700000000.25, 1700000030.5], [123456789, 123456790]


@pytest.mark.parametrize(
    ("convert", "subject"),
    [
        (lambda: tensor(TIMES), "the data"),
        (lambda: tensor([TIMES[0], *range(9000), TIMES[1]]), "the data"),
        (lambda: tensor([[-TIMES[0]], [-TIMES[1], None]], pad=0), "the data"),
        (lambda: tensor(iter(TIMES)), "the data"),
        *[(partial(tensor, f(IDS), dtype=torch.float32), "the data") for f in (list, np.array, torch.tensor)],
        (lambda: tensor([2**70, 2**70 + 1], dtype=torch.float32), "the data"),
        (lambda: tensor(pd.Series(IDS, name="id"), dtype=torch.float32), "column 'id'"),
        (lambda: tensor(pd.DataFrame({"x": [0.5, 1], "t": TIMES}), dtype=torch.float32), "column 't'"),
        (lambda: tensor(pd.DataFrame({"x": 0.5, "id": pd.array(IDS * 5000)}), dtype=torch.float32), "column 'id'"),
        (lambda: collate([{"t": time} for time in TIMES]), "field 't'"),
        (lambda: collate([{"t": np.full(n + 1, TIMES[n])} for n in (0, 1)], pad=0, floats=torch.float32), "field 't'"),
    ],
)
def test_numbers_that_become_one_warn_once(convert, subject):
    with pytest.warns(UserWarning, match=f"different numbers in {subject} became") as caught:
        convert()
    assert len(caught) == 1


def test_numbers_that_stay_apart_do_not_warn_and_an_epoch_warns_once():
    for data in ([1e9, 1e9, 2e9 + 1], [0.1, 0.1 + 1e-12], [np.inf, np.inf, np.nan], [*TIMES, np.float64(0)]):
        tensor(data)
    tensor(pd.DataFrame([TIMES]), dtype=torch.float32)  # they are in different columns
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        list(DataLoader([TIMES[0] + n for n in range(8)], 2, collate_fn=collate))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "text", ["a;b\n1;2", "a\tb\n1.5\t2", "a;b\n1,5;2,5", "a;b\n1,5;2", "name;city\nAda;Rome", "a|b\n1|2"]
)
def test_the_wrong_separator_is_named(text):
    with pytest.raises((TypeError, ValueError), match="sep= in read_csv"):
        tensor(pd.read_csv(io.StringIO(text)))
    with pytest.raises(TypeError, match="thousands= in read_csv"):
        tensor(["1,234"])


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([(1, 2), (1,)], {"pad": 0}, r"2 items in sample 0, but 1 in sample 1.*list to pad it; keep=\['x'\]"),
        ([[{"a": 1}], [{"a": 1}] * 2], {}, r"records.*keep=\['x'\]"),
        ([torch.ones(3, 2), None], {"pad": 0}, r"None in sample 1, where others have a Tensor.*keep=\['x'\]"),
        ([None, np.ones((3, 2))], {}, r"None in sample 0.*keep=\['x'\]"),
        ([object(), object()], {}, r"not a number.*keep=\['x'\]"),
        ([["a", 1, 2], ["b", "c", 2]], {}, "holds text"),
        ([1, 2], {"keep": ["y"]}, "keep names 'y', which is no field"),
        ([1, 2], {"pad_side": {"xx": "left"}}, "pad_side names 'xx'.*is it 'x'"),
        ([1, 2], {"pad_side": {"x": "top"}}, "'left' or 'right'"),
        ([1, 2], {"pad_multiple": 8}, "pass pad= too"),
        ([1, 2], {"pad_multiple": 0, "pad": 0}, "at least 1"),
        ([1, 2], {"pad_multiple": 2.5, "pad": 0}, "whole number"),
    ],
)
def test_errors_give_the_cause(values, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        collate([{"x": value} for value in values], **options)
