"""Every kind of source, crossed with every keyword."""

import array
import collections
import ctypes
import enum
import itertools
import tempfile
from decimal import Decimal
from fractions import Fraction
from unittest import mock

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from fastcore.foundation import L
from PIL import Image
from torch import float32, float64, int64, uint8
from torch.testing import assert_close

from tensorkit import get_provenance, tensor, track_provenance, tracking

pytestmark = pytest.mark.filterwarnings("error")  # an ordinary input raises no warning
ROW, GRID = [1, 2, 3], [[1, 2], [3, 4]]
Level = enum.IntEnum("Level", "LOW MID HIGH")


class HasArray:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


class HasDLPack:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


class HasOldDLPack(HasDLPack):
    """The first version of the protocol, which cannot say whether its memory is writable."""

    def __dlpack__(self, **options):
        return self.values.__dlpack__()


class Subclass(torch.Tensor):
    pass


def read_only(values):
    values.flags.writeable = False
    return values


def memory_map(mode):
    with tempfile.NamedTemporaryFile() as file:
        np.array(ROW, "f4").tofile(file.name)
        return np.memmap(file.name, "f4", mode)


def unaligned():
    values = np.frombuffer(bytearray(25), "f8", offset=1)
    values[:] = ROW
    return values


# name: (make the data, its values, its dtype)
SHARED = {
    "array": (lambda: np.array(GRID, "f8"), GRID, float64),
    "uint16": (lambda: np.array(ROW, "u2"), ROW, torch.uint16),
    "ulonglong": (lambda: np.array(ROW, np.ulonglong), ROW, torch.uint64),
    "strided": (lambda: np.array([[1, 3], [0, 0], [2, 4]], "i4")[::2].T, GRID, torch.int32),
    "0-d": (lambda: np.array(2.0), 2, float64),
    "empty array": (lambda: np.empty((0,), "f4"), [], float32),
    "bfloat16": (lambda: np.array(ROW, ml_dtypes.bfloat16), ROW, torch.bfloat16),
    "complex": (lambda: np.array(ROW, "c8"), ROW, torch.complex64),
    "nothing masked": (lambda: np.ma.array(ROW, mask=False), ROW, int64),
    "writable map": (lambda: memory_map("r+"), ROW, float32),
    "bytearray": (lambda: bytearray(ROW), ROW, uint8),
    "array.array": (lambda: array.array("d", ROW), ROW, float64),
    "ctypes": (lambda: (ctypes.c_float * 3)(*ROW), ROW, float32),
    "__array__": (lambda: HasArray(np.array(ROW)), ROW, int64),
    "DLPack": (lambda: HasDLPack(np.array(ROW)), ROW, int64),
    "tensor": (lambda: torch.tensor(GRID, dtype=float32), GRID, float32),
    "subclass": (lambda: torch.tensor(ROW).as_subclass(Subclass), ROW, int64),
    "tracked": (lambda: track_provenance(torch.tensor(ROW, dtype=float64), "a"), ROW, float64),
}
COPIED = {
    "int": (lambda: 2, 2, int64),
    "float": (lambda: 2.0, 2, float32),
    "bool": (lambda: True, 1, torch.bool),
    "complex number": (lambda: 2 + 0j, 2, torch.complex64),
    "Decimal": (lambda: Decimal(2), 2, float32),
    "Fractions": (lambda: [Fraction(n) for n in ROW], ROW, float32),
    "IntEnum": (lambda: list(Level), ROW, int64),
    "empty list": (lambda: [], [], float32),
    "empty rows": (lambda: [[], ()], [[], []], float32),
    "nested": (lambda: [(1, 2.0), [3, 4]], GRID, float32),
    "range": (lambda: range(1, 4), ROW, int64),
    "deque": (lambda: collections.deque(ROW), ROW, int64),
    "dict keys": (lambda: dict.fromkeys(ROW).keys(), ROW, int64),
    "dict items": (lambda: dict(GRID).items(), GRID, int64),
    "generator": (lambda: (iter(row) for row in GRID), GRID, int64),
    "L": (lambda: L(1.0, 2.0, 3.0), ROW, float32),
    "arrays": (lambda: [np.array(row, "f4") for row in GRID], GRID, float32),
    "array and list": (lambda: [np.array([1, 2], "f8"), [3, 4]], GRID, float64),
    "tensors": (lambda: [torch.tensor(row) for row in GRID], GRID, int64),
    "tensors and numbers": (lambda: [[torch.tensor(1.0), 2], torch.tensor([3, 4])], GRID, float32),
    "list of Series": (lambda: [pd.Series(row) for row in GRID], GRID, int64),
    "NumPy scalar": (lambda: np.float16(2), 2, torch.float16),
    "NumPy scalars": (lambda: list(np.array(ROW, "i2")), ROW, torch.int16),
    "flipped": (lambda: np.array([3.0, 2, 1])[::-1], ROW, float64),
    "flipped axis of 1": (lambda: np.array([ROW])[::-1], [ROW], int64),
    "big-endian": (lambda: np.array(ROW, ">f4"), ROW, float32),
    "read-only": (lambda: read_only(np.array(ROW)), ROW, int64),
    "broadcast": (lambda: np.broadcast_arrays(np.array(ROW), np.zeros((2, 1)))[0], [ROW, ROW], int64),
    "read-only map": (lambda: memory_map("r"), ROW, float32),
    "unaligned": (unaligned, ROW, float64),
    "record field": (lambda: np.array([(n, 0) for n in ROW], "f8,i4")["f0"], ROW, float64),
    "objects": (lambda: np.array(GRID, object), GRID, int64),
    "bytes": (lambda: bytes(ROW), ROW, uint8),
    "flipped DLPack": (lambda: HasDLPack(np.array([3, 2, 1])[::-1]), ROW, int64),
    "read-only DLPack": (lambda: HasDLPack(read_only(np.array(ROW))), ROW, int64),
    "bfloat16 DLPack": (lambda: HasOldDLPack(torch.tensor(ROW).bfloat16()), ROW, torch.bfloat16),
    "image": (lambda: Image.fromarray(np.array(GRID, "u1")), GRID, uint8),
    "Series": (lambda: pd.Series(ROW, index=["c", "a", "b"]), ROW, int64),
    "Index": (lambda: pd.RangeIndex(1, 4), ROW, int64),
    "nullable": (lambda: pd.array(ROW, "UInt8"), ROW, uint8),
    "Arrow-backed": (lambda: pd.Series(ROW, dtype="float32[pyarrow]"), ROW, float32),
    "categories": (lambda: pd.Series(pd.Categorical(ROW, categories=[3, 9, 1, 2])), ROW, int64),
    "sparse Series": (lambda: pd.Series(pd.arrays.SparseArray(ROW)), ROW, int64),
    "embeddings": (lambda: pd.Series([np.array(row, "f4") for row in GRID], index=[5, 4]), GRID, float32),
    "mixed frame": (lambda: pd.DataFrame({"a": [True, True], "b": np.array([2, 4], "f4")}), [[1, 2], [1, 4]], float32),
    "repeated names": (lambda: pd.DataFrame(GRID, columns=["a", "a"], index=[7, 7]), GRID, int64),
    "object column": (lambda: pd.DataFrame({"a": [Decimal(1), 3], "b": [2, 4]}), GRID, float64),
    "no columns": (lambda: pd.DataFrame(index=[0, 1]), [[], []], float32),
    "polars Series": (lambda: pl.Series([0, *ROW])[1:], ROW, int64),
    "polars frame": (lambda: pl.DataFrame({"a": [1, 3], "b": [2.0, 4.0]}), GRID, float64),
    "polars lists": (lambda: pl.Series([[9], *GRID])[1:], GRID, int64),
    "polars arrays": (lambda: pl.Series(np.array([GRID, GRID], "f4")), [GRID, GRID], float32),
    "Arrow chunks": (lambda: pa.chunked_array([[0, 1], [2, 3]])[1:], ROW, int64),
    "Arrow lists": (lambda: pa.array([[9], *GRID])[1:], GRID, int64),
    "Arrow fixed lists": (lambda: pa.array([[0, 0], *GRID], pa.list_(pa.float32(), 2))[1:], GRID, float32),
    "Arrow tensors": (lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([GRID])), [GRID], int64),
    "Arrow dictionary": (lambda: pa.array(ROW).dictionary_encode(), ROW, int64),
    "Arrow table": (lambda: pa.table([[1, 3], [2, 4]], names=["a", "a"]), GRID, int64),
    "csr": (lambda: scipy.sparse.csr_matrix(np.array(GRID, "f4")), GRID, float32),
    "coo with repeats": (lambda: scipy.sparse.coo_array(([1, 2], ([0, 0], [1, 1]))), [[0, 3]], int64),
}
if np.lib.NumpyVersion(np.__version__) < "2.2.0":  # its DLPack has no read-only flag, so it never shares
    COPIED["DLPack"] = SHARED.pop("DLPack")
    del COPIED["read-only DLPack"]
SOURCES = SHARED | COPIED
KEYWORDS = {
    "dtype": [None, float64, torch.bfloat16, torch.int16],
    "device": [None, "cpu", "meta"],
    "requires_grad": [None, False, True],
    "pin_memory": [False, True],
    "copy": [None, False, True],
}


def expected_error(name, dtype, device, requires_grad, pin_memory, copy):
    own = SOURCES[name][2]
    needs_copy = name in COPIED or dtype not in (None, own) or device == "meta" or pin_memory
    errors = [ValueError] if (pin_memory and device == "meta") or (copy is False and needs_copy) else []
    if requires_grad and not ((dtype or own).is_floating_point or (dtype or own).is_complex):
        errors.append(RuntimeError)
    return tuple(errors), needs_copy or copy


@pytest.mark.parametrize("name", SOURCES)
def test_every_keyword(name):
    make, values, own = SOURCES[name]
    for combination in itertools.product(*KEYWORDS.values()):
        keywords = dict(zip(KEYWORDS, combination, strict=True))
        errors, copies = expected_error(name, **keywords)
        data = make()
        with mock.patch.object(torch.Tensor, "pin_memory", lambda t: pins.append(t.clone()) or pins[-1]):  # noqa: B023
            pins = []
            if errors:
                with pytest.raises(errors, match=r"copy=False|pin_memory|requires_grad"):
                    tensor(data, **keywords)
                continue
            result = tensor(data, **keywords)
        expected = torch.tensor(values).to(keywords["device"] or "cpu", keywords["dtype"] or own)
        assert (result.shape, result.dtype, result.device) == (expected.shape, expected.dtype, expected.device)
        assert result.is_leaf and result.requires_grad == bool(keywords["requires_grad"])
        assert result.is_sparse == scipy.sparse.issparse(data) and not getattr(data, "requires_grad", False)
        assert [pin is result for pin in pins] == [True] * keywords["pin_memory"]
        assert not isinstance(data, torch.Tensor) or type(result) is type(data)
        if not result.is_meta:
            assert result.detach().to_dense().tolist() == values, keywords
        if name in SHARED and result.numel() and not result.is_meta:
            assert (result.data_ptr() == tensor(data, copy=False).data_ptr()) != bool(copies), keywords


@pytest.mark.parametrize("name", SOURCES)
def test_inside_a_list_and_on_the_default_device(name):
    make, values, _ = SOURCES[name]
    assert tensor(make(), make()).tolist() == [values, values]
    data = make()
    stays = isinstance(data, torch.Tensor) or name.startswith("tensors")
    with torch.device("meta"):
        assert tensor(data).is_meta != stays


@pytest.mark.parametrize("name", sorted(set(COPIED) - {"generator"}))
def test_writing_to_a_copy_leaves_the_input_alone(name):
    make, values, _ = COPIED[name]
    data = make()
    tensor(data).zero_()
    assert tensor(data).to_dense().tolist() == values


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "YCbCr", "LA", "I", "F", "I;16", "I;16B"])
def test_images(mode):
    image = Image.new(mode, (3, 2), 1)
    result = tensor(image)
    assert result.tolist() == np.asarray(image).tolist()
    assert result.double().sum() == np.asarray(image).sum()


def test_gradients_reach_the_input():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with torch.no_grad():
        copied = tensor(x, dtype=float64, requires_grad=True, copy=True)
    mixed = tensor([x, [x[0] * 3, 0.0], np.ones(2)])
    (copied.sum() + mixed.sum() + tensor(pd.Series([x, x])).sum()).backward()
    assert x.grad.tolist() == [7.0, 4.0]
    assert tensor(x) is x and not tensor([x, x], requires_grad=False).requires_grad and x.requires_grad


def test_what_an_optimiser_could_not_update_is_copied():
    with torch.inference_mode():
        frozen = torch.ones(2)
    for data in (frozen, torch.ones(1).expand(2)):
        weight = tensor(data, requires_grad=True)
        weight.sum().backward()
        torch.optim.SGD([weight], lr=1.0).step()
        assert weight.tolist() == [0.0, 0.0] and data.tolist() == [1.0, 1.0]


def test_labels_are_kept_and_the_checks_are_no_escape():
    a, b = track_provenance(torch.ones(2), "a"), track_provenance(torch.tensor(2), "b")
    assert get_provenance(tensor([a, [b, 0.5]])) == {"a", "b"}
    with tracking(on_escape="raise"):
        assert get_provenance(tensor(a, dtype=int64, copy=True)) == {"a"}
        assert get_provenance(tensor([a, [b, 0]], dtype=torch.int8)) == {"a", "b"}


def test_a_tensor_on_another_device_is_cast_unchecked(other_device):
    x = torch.ones(2, device=other_device)
    assert tensor(x, dtype=int64).device == tensor([x, [1, 2]]).device == x.device
    with pytest.raises(ValueError, match="pass a device"):
        tensor([x, torch.ones(2)])
    assert tensor([x, torch.ones(2)], device=other_device).shape == (2, 2)


def test_the_default_dtype_is_followed():
    torch.set_default_dtype(float64)
    try:
        results = [tensor(0.1), tensor([0.1] * 50)[0], tensor([0.1, None])[0], tensor([0.1j]).imag[0]]
    finally:
        torch.set_default_dtype(float32)
    assert_close(results, [torch.tensor(0.1, dtype=float64)] * 4, rtol=0, atol=0)
