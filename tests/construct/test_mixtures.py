"""The quick ways through mixed data must agree with the general one, which an iterator always takes."""

import itertools
import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tensorkit import get_provenance, tensor, track_provenance, tracking

NUMBERS = [True, 3, 2049, 2**24 + 1, 2**60 + 1, 0.1, 1e300, math.nan, -math.inf, None, 1j, np.float16(2)]
DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.complex64]
TENSORS = [
    *(torch.ones((), dtype=dtype) for dtype in DTYPES),
    *(torch.tensor(number) for number in (2049, 2**24 + 1, 2**60 + 1)),
    *(torch.tensor(number, dtype=torch.float64) for number in (0.1, 1e300, math.nan)),
    torch.tensor(0.5, requires_grad=True),
]
ROWS = [torch.ones(2), torch.ones(1).double(), torch.ones(2).half(), torch.tensor([1, 2**24 + 1]), torch.tensor([1, 2])]


def outcome(data, dtype):
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "different numbers|ComplexHalf")
            return tensor(data, dtype=dtype)
    except ValueError as error:
        return str(error).partition("(")[0].partition(":")[0]


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.float16, torch.int64])
def test_any_two_kinds_by_turns(dtype):
    for pair in [*itertools.product(NUMBERS + TENSORS, repeat=2), *itertools.product(ROWS + TENSORS[:1], repeat=2)]:
        quick, general = outcome(list(pair * 2), dtype), outcome(iter(pair * 2), dtype)
        if isinstance(general, str):
            assert quick == general, pair
        else:
            assert_close(quick, general, rtol=0, atol=0, equal_nan=True, msg=str(pair))
            assert quick.requires_grad == general.requires_grad


@pytest.mark.parametrize("count", [1, 5000])
def test_a_mixture_keeps_its_graph(count):
    single, double = torch.tensor(2.0, requires_grad=True), torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    result = tensor([[0.1, single, double]] * count)
    assert result[-1].tolist() == [0.1, 2, 3]
    assert torch.autograd.grad(result.sum(), [single, double]) == (count, count)


def test_a_mixture_keeps_its_labels():
    with tracking(on_escape="raise"):
        result = tensor([1.0, track_provenance(torch.ones(()), "a"), torch.ones(()).double()])
    assert get_provenance(result) == {"a"}


def test_a_tracer_sees_the_tensors_of_a_mixture():
    traced = make_fx(lambda x: tensor([1.0, x, x.double()]))(torch.tensor(2.0))
    assert traced(torch.tensor(5.0)).tolist() == [1, 5, 5]


@pytest.mark.parametrize("wrap", [np.array, list])
def test_an_integer_among_float_arrays_is_still_checked(wrap):
    assert tensor([np.array([0.5]), wrap([3])] * 3).tolist() == [[0.5], [3]] * 3
    with pytest.raises(ValueError, match=r"cannot hold exactly \(9007199254740993 at \[1\]\[0\]\)"):
        tensor([np.array([0.5]), wrap([2**53 + 1])] * 3)


def test_objects_that_repeat():
    flags = pd.Series([True, False, None, True] * 1000)
    assert tensor(flags, dtype=torch.float32).nan_to_num(-1).tolist() == [1, 0, -1, 1] * 1000
    with pytest.raises(ValueError, match=r"a missing value.*None at row 2\)"):
        tensor(flags)
    with pytest.raises(ValueError, match=r"cannot hold exactly \(16777217 at row 1000\)"):
        tensor(pd.Series([0.5] * 1000 + [2**24 + 1], dtype=object))


@pytest.mark.parametrize("rows", [2, 1000])
def test_a_lone_nullable_column_with_a_late_gap(rows):
    frame = pd.DataFrame({"id": pd.array([1] * rows + [None], "Int64")})
    with pytest.raises(ValueError, match="a missing value"):
        tensor(frame)
