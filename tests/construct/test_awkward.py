"""Sources whose conversion goes wrong in a way of their own."""

import math
from unittest import mock

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

from tensorkit import tensor


def test_the_real_part_is_a_copy():
    x = torch.tensor([1 + 0j, 2 + 0j])
    tensor(x, dtype=torch.float32, copy=True).zero_()
    assert x.tolist() == [1, 2]


def test_sparse_duplicates_are_summed_before_they_are_checked():
    counts = sp.coo_array((np.ones(300, "u1"), ([0] * 300, [1] * 300)))
    assert tensor(counts, dtype=torch.float32).to_dense().tolist() == [[0, 300]]
    with pytest.raises(ValueError, match=r"overflows uint8 \(300 at \[0\]\[1\]\)"):
        tensor(counts)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_sparse_wide_unsigned(dtype):
    result = tensor(sp.csc_array(np.array([[0, 1], [2, 0]], dtype)))
    assert result.dtype is getattr(torch, dtype)
    assert (result.indices().tolist(), result.values().tolist()) == ([[0, 1], [1, 0]], [1, 2])


def test_a_jagged_tensor_is_cast_and_checked():
    jagged = torch.nested.nested_tensor([torch.ones(1), torch.full((2,), 0.5)], layout=torch.jagged)
    assert tensor(jagged, dtype=torch.float64).dtype is torch.float64
    with pytest.raises(ValueError, match="a fraction"):
        tensor(jagged, dtype=torch.int64)


def test_run_end_encoding_keeps_the_dtype():
    stamps = [1700000001.0, 1700000002.0, 1700000002.0]
    assert tensor(pc.run_end_encode(pa.array(stamps))[1:]).tolist() == stamps[1:]


def test_null_rows_keep_a_fixed_shape():
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 2])
    column = pa.ExtensionArray.from_storage(kind, pa.array([[1, 2, 3, 4], None], kind.storage_type))
    assert_close(tensor(column), torch.tensor([[[1, 2], [3, 4]], [[math.nan] * 2] * 2]).double(), equal_nan=True)
    for empty in (
        pa.array([None, None], pa.list_(pa.float32(), 3)),
        pl.Series([None, None], dtype=pl.Array(pl.Float32, 3)),
    ):
        assert_close(tensor(empty), torch.full((2, 3), math.nan), equal_nan=True)


def test_a_permuted_arrow_tensor_is_laid_out_as_the_format_says():
    # Logical axis i is stored axis permutation[i].
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=[2, 0, 1])
    column = pa.ExtensionArray.from_storage(kind, pa.array([range(24)], kind.storage_type))
    assert_close(tensor(column)[0], torch.arange(24).reshape(2, 3, 4).permute(2, 0, 1))


def test_arrow_scalars():
    assert_close(tensor(list(pa.array([1.5, None]))), torch.tensor([1.5, math.nan]).double(), equal_nan=True)
    with pytest.raises(TypeError, match="holds text"):
        tensor(list(pa.array(["12", "34"])))


def test_an_error_inside_an_item_says_which_item():
    with pytest.raises(ValueError, match=r"in the range at \[1\]: .* \(299 at \[0\]\)"):
        tensor([range(2), range(299, 301)], dtype=torch.uint8)


def test_a_class_is_no_data():
    with pytest.raises(TypeError, match="not a number"):
        tensor(np.ndarray)


def test_an_inference_tensor_is_copied_so_that_it_can_be_trained():
    with torch.inference_mode():
        frozen = torch.ones(2)
    weight = tensor(frozen, requires_grad=True)
    weight.square().sum().backward()
    assert weight.grad.tolist() == [2, 2]
    with pytest.raises(ValueError, match="an inference tensor cannot require grad"):
        tensor(frozen, requires_grad=True, copy=False)


def test_an_accelerators_array_comes_through_dlpack_unless_it_is_flipped():
    class OnDevice:
        """Says that it is on a ROCm device, and hands over CPU memory."""

        strides = (4,)

        def __dlpack_device__(self):
            return 10, 0

    flipped = OnDevice()
    flipped.strides = (-4,)
    with mock.patch("tensorkit.construct.readers.from_dlpack", return_value=torch.ones(2)):
        assert_close(tensor(OnDevice(), dtype=torch.float64), torch.ones(2).double())
        with pytest.raises(ValueError, match="negative stride"):
            tensor(flipped)
