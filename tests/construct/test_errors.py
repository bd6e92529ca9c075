"""What must be refused, what the error must say, and what must not be refused."""

import datetime
import math
import sys
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from torch import bfloat16, float16, float32, float64, int8, int64, uint8

from tensorkit import tensor

pytestmark = pytest.mark.filterwarnings("error")
NAN, BIG = math.nan, 2**53 + 1


def nested(depth):
    return 1 if depth == 0 else [nested(depth - 1)]


VALUE_ERRORS = [
    ([1e300], None, "overflows float32 (1e+300 at [0])"),
    (1e300, None, "overflows float32 (1e+300)"),
    ([NAN, 1e300], None, "at [1]"),
    ([65520.0], float16, "overflows float16"),
    ([math.inf], torch.float8_e4m3fn, "overflows float8_e4m3fn"),
    ([2**63], None, "overflows int64"),
    ([10**5000], float64, "an integer of 16610 bits"),
    ([Decimal("1e400")], float64, "overflows float64"),
    ([Decimal("1.0000000000000000001")], int64, "a fraction"),
    ([Fraction(1, 2)], int64, "a fraction"),
    ([0, 2], torch.bool, "compare it with 0"),
    ([1, 1j], float32, "an imaginary part"),
    ([1e300j], None, "overflows complex64"),
    ([2**24 + 1, 0.5], None, "cannot hold exactly (16777217 at [0])"),
    ([np.array([0, 2**24 + 1]), np.zeros(2, "f4")], None, "cannot hold exactly (16777217 at [0][1])"),
    ([torch.zeros(2), torch.tensor([0, 2**24 + 1])], None, "cannot hold exactly (16777217 at [1][1])"),
    ([1, None], None, "(None at [1]); pass a float dtype"),
    (range(250, 260), uint8, "(256 at [6])"),
    (np.array([[0, 0], [-1, 0]]), uint8, "(-1 at [1][0])"),
    (np.array([2.0**63]), int64, "overflows int64"),
    (np.array([2**63], "u8"), int64, "overflows int64"),
    (np.array([1, np.inf], "f2"), int64, "(inf at [1])"),
    (np.array([1e39]), bfloat16, "overflows bfloat16"),
    (np.array([1 + 1j]), float64, "an imaginary part"),
    (np.array(2.5), int64, "a fraction"),
    (np.ma.masked_equal([1, -999], -999), None, "missing value"),
    (torch.tensor([[1.0, NAN]]), int64, "(nan at [0][1])"),
    (torch.tensor([300.0], dtype=bfloat16), int8, "overflows int8"),
    (torch.tensor([1j]), float32, "an imaginary part"),
    (torch.tensor([[0, 0], [0, 2.5]]).to_sparse(), int64, "(2.5 at [1][1])"),
    (scipy.sparse.csr_array([[0, 0], [300, 0]]), uint8, "(300 at [1][0])"),
    (pd.DataFrame({"id": [1, BIG], "x": [0.5, 1]}), None, "column 'id' holds an integer that float64"),
    (pd.DataFrame({"n": pd.array([1, None], "Int64")}), None, "(None at row 1)"),
    (pd.Series([1, None], dtype="category"), None, "missing value"),
    (pl.DataFrame({"flag": [True, None]}), None, "column 'flag' holds a missing value"),
    (pa.array([[1, 2], [3, None]]), None, "(None at row 1, item [1])"),
    ([[], [1, 2]], None, "[0] has length 0, but [1] has length 2"),
    ([1, [2]], None, "[0] is a single value, but [1] has length 1"),
    ([[[1], [2]], [[3], 4]], None, "[0][0] has length 1, but [1][1] is a single value"),
    ([np.ones((2, 3)), np.ones((2, 4))], None, "[0][0] has length 3, but [1][0] has length 4"),
    ([iter([1]), iter([1, 2])], None, "[0] has length 1, but [1] has length 2"),
    (pa.array([[1], [2, 3]]), None, "row 0 has length 1, but row 1 has length 2"),
    (pl.Series("e", [[], [2]]), None, "column 'e' is ragged"),
    (pd.DataFrame({"a": [1], "e": [[1, 2]]}), None, "column 'a' has shape (1,), but column 'e' has shape (1, 2)"),
    (nested(65), None, "64 levels"),
]
TYPE_ERRORS = [
    ("12", "text ('12')"),
    (None, "NoneType"),
    (pd.NA, "NAType"),
    ({1: 2}, "dict"),
    ({1, 2}, "set"),
    ([[1, 2], [3, "4"]], "text ('4' at [1][1])"),
    ([1, object()], "object"),
    ([datetime.date(2020, 1, 2)], "a date or a time (2020-01-02 at [0])"),
    ([np.timedelta64(1, "s")], "a date or a time"),
    (np.array(["1.5"]), "text ('1.5' at [0])"),
    (np.array([], "M8[s]"), "a date or a time"),
    (np.zeros(1, "f4,f4"), "one field at a time"),
    (pd.DataFrame({"price": ["2,5"]}), "column 'price' holds text ('2,5' at row 0); convert it to numbers first"),
    (pd.DataFrame({"price": [2.5, "n/a"]}), "('n/a' at row 1)"),
    (pd.DataFrame({"day": pd.to_datetime(["2020-01-02"])}), "column 'day' holds a date"),
    (pd.DataFrame({"day": pd.to_datetime(["2020-01-02"], utc=True)}), "column 'day' holds a date"),
    (pd.Series(["a"], dtype="category", name="kind"), "column 'kind' holds text"),
    (pl.DataFrame({"s": [None, "a"]}), "column 's' holds text ('a' at row 1)"),
    (pa.table({"day": [datetime.date(2020, 1, 2)]}), "column 'day' holds a date"),
]
ACCEPTED = [
    ([65519.0, -math.inf, NAN], float16, [65504, -math.inf, NAN]),
    ([2**24 + 1], float32, [2**24]),
    ([2**24 + 2, 2**40, 0.5], None, [2**24 + 2, 2**40, 0.5]),
    ([BIG, 1.0], int64, [BIG, 1]),
    ([Decimal(BIG)], int64, [BIG]),
    ([2**64 - 1], torch.uint64, [2**64 - 1]),
    (range(2**62, 2**62 + 2), None, [2**62, 2**62 + 1]),
    (range(5, -5, -4), None, [5, 1, -3]),
    ([1.0, None, pd.NA, np.ma.masked, Decimal("sNaN")], None, [1, NAN, NAN, NAN, NAN]),
    ([1, None], bfloat16, [1, NAN]),
    (np.array([-(2.0**63)]), int64, [-(2**63)]),
    (np.ma.masked_greater([1, 1e300], 9), float16, [1, NAN]),
    (np.ma.array([1.0, "x"], object, mask=[0, 1]), None, [1, NAN]),
    ([np.ma.masked_equal([1.0, -999], -999)] * 2, None, [[1, NAN]] * 2),
    (np.ones(1, np.longdouble), float64, [1]),
    (pd.DataFrame({"id": pd.array([BIG], "Int64"), "flag": [True]}), None, [[BIG, 1]]),
    (pd.Series([True, None], dtype="boolean"), float32, [1, NAN]),
    (pd.Series([[1.0, 2.0], NAN]), None, [[1, 2], [NAN, NAN]]),
    (pl.Series([[1.0, None], None]), None, [[1, NAN], [NAN, NAN]]),
    (pl.Series([True, None]), float32, [1, NAN]),
    (pa.chunked_array([[None], [1.5]], pa.float32()), None, [NAN, 1.5]),
    (pa.array([None, [1.0, 2.0]], pa.list_(pa.float64(), 2)), None, [[NAN, NAN], [1, 2]]),
    (pa.table({"a": pa.nulls(1), "b": [1.0]}), None, [[NAN, 1]]),
    (DEEPEST := nested(64 if np.__version__ >= "2" else 32), None, DEEPEST),
]


def short(value):
    return type(value).__name__


@pytest.mark.parametrize(("data", "dtype", "text"), VALUE_ERRORS, ids=short)
def test_a_value_that_would_change(data, dtype, text):
    with pytest.raises(ValueError) as caught:
        tensor(data, dtype=dtype)
    assert text in str(caught.value)


@pytest.mark.parametrize(("data", "text"), TYPE_ERRORS, ids=short)
@pytest.mark.parametrize("dtype", [None, float32])
def test_no_numeric_meaning(data, text, dtype):
    with pytest.raises(TypeError) as caught:
        tensor(data, dtype=dtype)
    assert text in str(caught.value)


@pytest.mark.parametrize(("data", "dtype", "expected"), ACCEPTED, ids=short)
def test_close_to_an_error_but_fine(data, dtype, expected):
    np.testing.assert_equal(tensor(data, dtype=dtype).tolist(), expected)


@pytest.mark.parametrize(
    ("keywords", "error", "text"),
    [
        ({"dtype": np.float32}, TypeError, "must be a torch.dtype"),
        ({"dtype": torch.qint8}, TypeError, "cannot make a qint8"),
        ({"pad": "0"}, TypeError, "pad must be a number"),
        ({"pad_side": "both"}, ValueError, "pad_side must be"),
        ({"copy": "yes"}, TypeError, "copy must be"),
        ({"copy": False}, ValueError, "copy=False"),
        ({"device": "nowhere"}, RuntimeError, "nowhere"),
        ({"device": "meta", "pin_memory": True}, ValueError, "is for CPU tensors"),
        ({"dtype": int64, "requires_grad": True}, RuntimeError, "floating point"),
    ],
)
def test_a_bad_keyword_does_not_use_up_an_iterator(keywords, error, text):
    items = iter([1, 2])
    with pytest.raises(error, match=text):
        tensor(items, **keywords)
    assert list(items) == [1, 2]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
def test_pinning_with_no_accelerator():
    with pytest.raises(RuntimeError, match="needs an accelerator"):
        tensor([1.0], pin_memory=True)


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's address space limit")
@pytest.mark.slow
def test_the_limits_refuse_under_a_memory_cap(run_python):
    printed = run_python("""
        import itertools, resource
        import numpy as np, torch
        from tensorkit import tensor

        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30, in_use + 2**30))
        loop, late, doubled = [], [1.0] * 100_000, []
        loop += [loop, loop]
        late.append(late)
        for _ in range(60):
            doubled = [doubled, doubled]
        huge = [range(10**13), range(10**30), [range(10**13)], [[0.0] * 10**6] * 10**7, doubled]
        shared = [1.0, True, None, torch.ones(()), np.ones(1)]
        for _ in range(34):
            shared = [[x, x] for x in shared]
        huge += [*shared, [[None] * 10**5] * 10**5, torch.zeros(1).expand(10**6, 10**6), np.broadcast_to(0, (10**13,))]
        for data, pad in [(loop, 0), (late, None), (itertools.count(), None), *itertools.product(huge, [None, 0])]:
            try:
                tensor(data, dtype=torch.float64, pad=pad)
            except (ValueError, MemoryError) as error:
                print(type(error).__name__, error)
    """)
    lines = printed.splitlines()
    assert len(lines) == 3 + 2 * 13
    assert all(text in line for text, line in zip(["64 levels", "ragged", "100,000,000 items"], lines, strict=False))
    assert all(line.startswith("MemoryError this tensor needs") for line in lines[3:])
