"""What the names of labels, columns and fields mean for the values."""

import io
import math
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from torch.testing import assert_close

from tensorkit import collate, tensor

pytestmark = pytest.mark.filterwarnings("error")
either = pytest.mark.parametrize("convert", [tensor, collate])
Pair = namedtuple("Pair", "x y")
DAYS = pd.date_range("2024-01-01", periods=4)


@either
@pytest.mark.parametrize(
    "labels",
    [
        pd.Index(["a", "b", "c"]),
        pd.Index(["a", 0, None], object),
        pd.CategoricalIndex(["a", "b", "c"]),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
        pd.interval_range(0, 3),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_series_are_aligned(convert, labels):
    first = pd.Series([1, 2, 3], labels)
    other = (first * 10).iloc[[1, 2, 0]]
    assert convert([first, other, first]).tolist() == [[1, 2, 3], [10, 20, 30], [1, 2, 3]]
    assert other.tolist() == [20, 30, 10]


def test_series_are_aligned_wherever_they_lie():
    ab, ba, cd = pd.Series({"a": 1, "b": 2}), pd.Series({"b": 3, "a": 4}), pd.Series({"c": 5, "d": 6})
    right = [[1, 2], [4, 3]]
    batch = collate([{"in": Pair(ab, cd)}, {"in": Pair(ba, cd)}])["in"]
    assert batch.x.tolist() == right and batch.y.tolist() == [[5, 6]] * 2
    assert collate({"x": [ab, ba]})["x"].tolist() == tensor(iter([ab, ba])).tolist() == right
    assert tensor([[ab], [ba, ab]], pad=0).tolist() == [[[1, 2], [0, 0]], [[4, 3], [1, 2]]]
    assert tensor([np.zeros(2), ab, ba])[1:].tolist() == right
    assert [column.tolist() for column in collate({"x": ab, "y": ba, "z": cd}).values()] == [*right, [5, 6]]


@either
@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(4),
        pd.Index([2, 0, 3, 1]),
        pd.Index([2, 0, 3, 1], object),
        pd.Index([0, 0, 1, 1]),
        pd.Index([0.0, 0.5, 1.0, 1.5]),
        DAYS,
        DAYS.tz_localize("UTC"),
        DAYS.to_period(),
        DAYS - DAYS[0],
        pd.Index(DAYS.date),
        pd.Index(pd.array(DAYS.date, "date32[pyarrow]")),
        pd.MultiIndex.from_product([["Paris", "Rome"], DAYS[:2]]),
        pd.CategoricalIndex([5, 6, 7, 8]),
    ],
    ids=lambda index: str(index.dtype),
)
def test_slices_of_a_column_stack_by_position(convert, index):
    column = pd.Series([1, 2, 3, 4], index)
    assert convert([column.iloc[:2], column.iloc[2:]]).tolist() == [[1, 2], [3, 4]]
    assert convert([column.iloc[:1], column.iloc[1:]], pad=0).tolist() == [[1, 0, 0], [2, 3, 4]]


@either
@pytest.mark.parametrize("index", [pd.RangeIndex(4), DAYS])
def test_shuffled_rows_stay_shuffled(convert, index):
    column = pd.Series([1, 2, 3, 4], index)
    assert convert([column, column.iloc[::-1]]).tolist() == [[1, 2, 3, 4], [4, 3, 2, 1]]


@either
@pytest.mark.parametrize("pad", [None, 0])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["age", "hieght"], "has a label 'hieght' that the first lacks; is it 'height', misspelt"),
        (["age"], "lacks the label 'height'"),
        ([0, 1], "lacks the label 'age'"),
        (["height", "age", "age"], "labels that repeat"),
    ],
)
def test_other_names_are_refused(convert, pad, labels, message):
    with pytest.raises(ValueError, match=rf"(sample 1|\[1\]) of .*{message}"):
        convert([pd.Series(1, ["age", "height"]), pd.Series(1, labels)], pad=pad)


@either
def test_repeated_labels_in_one_order_stack(convert):
    row = pd.Series([1, 2, 3], list("aab"))
    assert convert([row, row + 1]).tolist() == [[1, 2, 3], [2, 3, 4]]
    with pytest.raises(ValueError, match="labels that repeat"):
        convert([row, row.iloc[::-1]])


@either
@pytest.mark.parametrize("first", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("other", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_columns_are_aligned(convert, first, other):
    table = first({"a": [1], "b": [2.5], "c": [3]})
    assert convert([table, other({"b": [5.5], "c": [6], "a": [4]})]).tolist() == [[[1, 2.5, 3]], [[4, 5.5, 6]]]
    with pytest.raises(ValueError, match="has a label 'd'"):
        convert([table, other({"a": [1], "b": [2], "d": [3]})])


@either
def test_the_rows_of_frames(convert):
    square = pd.DataFrame([[1, 2], [3, 4]], list("ab"), list("ab"))
    assert convert([square, square.iloc[::-1, ::-1]]).tolist() == [[[1, 2], [3, 4]]] * 2
    assert convert([square.iloc[:1], square.iloc[1:]]).tolist() == [[[1, 2]], [[3, 4]]]
    numbered = pd.DataFrame([[1, 2]])
    assert convert([numbered, numbered[[1, 0]]]).tolist() == [[[1, 2]]] * 2
    assert convert([numbered[[0]], numbered[[1]]]).tolist() == [[[1]], [[2]]]


@pytest.mark.parametrize("count", [1, 2048, 5000])
def test_named_tuples_are_aligned(count):
    same, swapped = [Pair(1, 2)] * count, [namedtuple("Pair", "y x")(2, 1)] * count
    for data in (same + swapped, [same, swapped]):
        assert tensor(data).view(-1, 2).unique(dim=0).tolist() == [[1, 2]]
    assert tensor([Pair(1, 2), namedtuple("Size", "w h")(3, 4)]).tolist() == [[1, 2], [3, 4]]


@dataclass
class Encoded:
    input_ids: object
    attention_mask: object


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["attention_mask", "decoder_attention_mask"])
def test_a_mask_is_padded_with_zero(make, side, name):
    samples = [{name: make([1] * n), "ids": make([7] * n), "y": 1, "text": "a"} for n in (2, 1)]
    with pytest.warns(UserWarning, match=rf"write pad=\{{'{name}': 0, 'ids': 2\}}$") as caught:
        batch = collate(samples, pad=2, pad_side=side)
    step = 1 if side == "right" else -1
    assert batch[name][1].tolist() == [1, 0][::step] and batch["ids"][1].tolist() == [7, 2][::step]
    assert [each.filename for each in caught] == [__file__]
    assert collate(samples, pad={name: 0, "ids": 2}, pad_side=side)[name].equal(batch[name])


@pytest.mark.parametrize("pad", [2, {"a": 2, "b": 2}])
def test_nested_masks_give_one_warning(pad):
    samples = [dict.fromkeys("ab", Encoded([7] * n, [True] * n)) for n in (2, 1)]
    with pytest.warns(UserWarning, match="'a.attention_mask' and 'b.attention_mask'") as caught:
        batch = collate(samples, pad=pad)
    assert len(caught) == 1 and batch["b"].attention_mask[1].tolist() == [True, False]


@pytest.mark.parametrize(
    ("names", "pad", "expected"),
    [
        (["ids", "attention_mask"], 0, 0),
        (["ids", "attention_mask"], {"ids": 2, "attention_mask": 3}, 3),
        (["image", "mask"], 255, 255),
        (["attention_mask"], 2, 2),
    ],
)
def test_other_pads_are_obeyed_in_silence(names, pad, expected):
    assert collate([dict.fromkeys(names, [1] * n) for n in (2, 1)], pad=pad)[names[-1]][1].tolist() == [1, expected]


readers = pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv, pyarrow.csv.read_csv])


@readers
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("text", "words", "gaps"),
    [
        ("a,b,c,\n1,2,3,\n4,5,6,\n", "in column '(Unnamed: 3)?', as", 2),
        ("a,b\n1,2\n,\n,\n", "in the last 2 rows, as", 4),
        ("a,b,,\n1,2,,\n,,,\n", "in column .* and in column .* and in the last row, as", 6),
    ],
)
def test_a_spreadsheets_commas(read, dtype, text, words, gaps):
    with pytest.warns(UserWarning, match=words) as caught:
        result = tensor(read(io.BytesIO(text.encode())), dtype=dtype)
    assert [each.filename for each in caught] == [__file__]
    assert result.isnan().sum() == gaps and result[0, :2].tolist() == [1, 2]


def test_a_trailing_comma_in_a_file_with_no_header():
    with pytest.warns(UserWarning, match="in column '2'"):
        tensor(pd.read_csv(io.StringIO("1,2,\n3,4,\n"), header=None))


@either
def test_many_sheets_give_one_warning(convert):
    with pytest.warns(UserWarning, match="Unnamed: 1") as caught:
        convert([pd.read_csv(io.StringIO("a,\n1,\n"))] * 3)
    assert len(caught) == 1 and tensor([1]).tolist() == [1]


@readers
@pytest.mark.parametrize("text", ["a,b\n1,\n2,\n", "a,b\n1,2\n,\n3,\n", ",a\n0,1\n,2\n", "a,b\n,\n"])
def test_ordinary_gaps_are_silent(read, text):
    expected = torch.tensor(pd.read_csv(io.StringIO(text)).to_numpy(float))
    assert_close(tensor(read(io.BytesIO(text.encode())), dtype=torch.float64), expected, equal_nan=True)


def test_a_real_last_row_may_be_empty():
    frame = pd.DataFrame({"a": [1, math.nan], "b": [2, math.nan]})
    for data in (frame[["a"]], frame.set_index(DAYS[:2]), frame.set_index(pd.Index([2020, 2021], name="year"))):
        assert tensor(data)[-1].isnan().all()
