"""torch's OpInfo samples: all on the GPU they run, and with one operand left on the host they are refused."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tensorkit import pretend_gpu

# Importing torch's test helpers would otherwise forbid setting backend flags for the rest of the run.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no CUDA"),
]
OPS = [op for op in op_db if "jiterator" not in op.name and op.supported_dtypes("cpu") & op.supported_dtypes("cuda")]
OPS = [op for op in OPS if op.formatted_name != "as_strided_partial_views"]  # a copy lacks the rest of the memory
QUICK = {"add", "addmm", "cat", "where", "gather", "clamp", "cov", "nn.functional.embedding_bag", "linalg.solve"}
# These read only the shape of an operand, make a view of each, or copy one across by themselves.
EXEMPT = {
    *("broadcast_tensors", "expand_as", "reshape_as", "view_as", "resize_as_", "atleast_1d", "atleast_2d"),
    *("atleast_3d", "diagonal_scatter", "as_strided_scatter", "select_scatter", "slice_scatter"),
    *("nn.functional.ctc_loss", "narrow"),
}
TAKE_HOST_INDICES = {"index_put", "__getitem__", "_unsafe_masked_index", "_unsafe_masked_index_put_accumulate"}


def samples_of(op):
    """Some of its samples, flattened, with each tensor on the GPU. Those that the CPU refuses are left out."""
    dtypes = op.supported_dtypes("cpu") & op.supported_dtypes("cuda")
    dtype = torch.float32 if torch.float32 in dtypes else max(dtypes, key=str)
    has_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=has_grad), 8):
        leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        try:
            run(op, leaves, spec)
        except RuntimeError:
            continue
        yield leaves, spec


def run(op, leaves, spec):
    first, args, kwargs = tree_unflatten(leaves, spec)
    results = [each for each in tree_flatten(op(first, *args, **kwargs))[0] if isinstance(each, torch.Tensor)]
    outputs = [each for each in results if each.requires_grad and each.layout is torch.strided]
    inputs = [each for each in leaves if isinstance(each, torch.Tensor) and each.requires_grad]
    if not (outputs and inputs):
        return results
    gradients = torch.autograd.grad(outputs, inputs, list(map(torch.ones_like, outputs)), allow_unused=True)
    return results + [each for each in gradients if each is not None]


def moved(op, position, leaf):
    if isinstance(leaf, torch.Tensor) and not (op.name == "tensor_split" and position):
        return leaf.detach().cuda().requires_grad_(leaf.requires_grad)
    return "cuda" if isinstance(leaf, (str, torch.device)) and str(leaf) == "cpu" else leaf


@pytest.mark.parametrize(
    "op", [pytest.param(op, id=op.formatted_name, marks=() if op.name in QUICK else pytest.mark.slow) for op in OPS]
)
def test_operator(op):
    samples = list(samples_of(op))
    if not samples:
        pytest.skip("no sample runs on the CPU")
    with pretend_gpu():
        for host, spec in samples:
            leaves = [moved(op, position, leaf) for position, leaf in enumerate(host)]
            tensors = [position for position, leaf in enumerate(leaves) if getattr(leaf, "is_cuda", False)]
            results = run(op, leaves, spec)
            is_factory = op.is_factory_function and "cuda" not in [leaf for leaf in leaves if isinstance(leaf, str)]
            assert is_factory or not tensors or all(each.is_cuda for each in results)
            if op.name in EXEMPT or len(tensors) < 2 or not all(host[position].numel() for position in tensors):
                continue
            for position in tensors:
                is_index = op.name in TAKE_HOST_INDICES and not host[position].is_floating_point()
                if host[position].dim() and not is_index:
                    with pytest.raises(RuntimeError, match="same device"):
                        run(op, [*leaves[:position], host[position], *leaves[position + 1 :]], spec)
