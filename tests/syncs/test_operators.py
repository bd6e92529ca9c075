"""Over torch's OpInfo database, a scope changes no bit of any result or gradient."""

import contextlib
import itertools

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorkit import find_syncs

# Importing torch's test helpers would otherwise forbid setting backend flags for the rest of the run.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.filterwarnings("ignore")
# These return uninitialised memory, or differ from run to run by themselves.
OPS = [op for op in op_db if "empty" not in op.name and op.name != "linalg.lstsq" and "jiterator" not in op.name]
# Those that take another path under a dispatch mode, or call `conj` inside. The rest run under `make test-slow`.
TOUCHY = ("linalg.", "fft.hfft", "fft.ihfft", "norm", "prod", "cumprod", "masked_fill", "nn.functional.embedding")


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def outcome(op, sample, scope):
    torch.default_generator.manual_seed(0)
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    if kwargs.get("max_norm"):  # it rescales its weight in place
        args = tree_map_only(torch.Tensor, torch.clone, args)
    with scope():
        results = tensors_of(op.op(*args, **kwargs))
        outputs = [t for t in results if t.requires_grad and t.layout is torch.strided]
        inputs = [t for t in tensors_of((args, kwargs)) if t.requires_grad]
        if not (outputs and inputs):
            return results
        return results, torch.autograd.grad(outputs, inputs, list(map(torch.randn_like, outputs)), allow_unused=True)


def check(op, count):
    compared = 0
    dtypes = [d for d in (torch.float32, torch.complex64, torch.int64) if d in op.supported_dtypes("cpu")]
    for dtype, setting in itertools.product(dtypes[:2] or op.supported_dtypes("cpu"), ["grad", "plain", "inference"]):
        with_grad = setting == "grad" and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        with torch.inference_mode(setting == "inference"):
            with_grad &= dtype.is_floating_point or dtype.is_complex
            for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=with_grad), count):
                try:
                    expected = outcome(op, sample, contextlib.nullcontext)
                except RuntimeError:  # torch itself refuses this gradient
                    continue
                assert_close(outcome(op, sample, find_syncs), expected, rtol=0, atol=0, equal_nan=True)
                compared += 1
    if not compared:
        pytest.skip("no sample runs on the CPU")


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in OPS if op.name.startswith(TOUCHY)], ids=lambda op: op.formatted_name)
def test_touchy_operators(op):
    check(op, 4)


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.formatted_name)
def test_all_operators(op):
    check(op, 20)


def test_a_batch_of_one_is_broadcast_as_it_is_outside():
    one, many = torch.randn(1, 5, 5), torch.randn(5, 5, 5)
    with find_syncs():
        inside = one @ many, many @ one
    assert_close(inside, (one @ many, many @ one), rtol=0, atol=0)
