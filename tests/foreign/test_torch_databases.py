"""The modules, optimisers and backward passes that torch tests itself with."""

import copy
import itertools
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only
from ways import check_all, tensors_of

# Importing torch's test helpers would otherwise forbid setting backend flags for the rest of the run.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.common_optimizers import optim_db

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def spread(samples, count=8):
    samples = list(itertools.islice(samples, 100))
    return samples[:: max(1, len(samples) // count)]


def fresh(tree, label):
    """Copies of the tensors in `tree`, as data that is labelled, and as leaves."""

    def one(tensor):
        return label(tensor.detach().clone()).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, one, tree)


def with_gradients(result, inputs):
    outputs = [each for each in tensors_of(result) if each.requires_grad and each.layout is torch.strided]
    leaves = [each for each in tensors_of(inputs) if each.requires_grad]
    if not (outputs and leaves):
        return result
    seeds = [torch.randn(each.shape, dtype=each.dtype) for each in outputs]
    return result, torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)


def run_module(info, sample, training, label):
    made = copy.deepcopy(sample.constructor_input)
    module = info.module_cls(*made.args, **made.kwargs).train(training)
    args, kwargs = fresh((sample.forward_input.args, sample.forward_input.kwargs), label)
    return with_gradients(module(*args, **kwargs), (args, kwargs, list(module.parameters()))), list(module.buffers())


@pytest.mark.parametrize("info", module_db, ids=lambda info: info.formatted_name)
def test_module(info):
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
    check_all(
        partial(run_module, info, sample, training)
        for training in (True, False)
        for sample in spread(info.module_inputs_func(info, training=training, **options))
        if sample.forward_input is not None
    )


def run_optimiser(info, options, label):
    weight, x = torch.nn.Parameter(torch.randn(3, 3)), label(torch.randn(2, 3))
    optimiser = info.optim_cls([weight], **copy.deepcopy(options))

    def closure():
        optimiser.zero_grad()
        rows = torch.nn.functional.embedding(torch.tensor([0, 2]), weight, sparse=info.only_supports_sparse_grads)
        loss = (rows - x).square().sum()
        loss.backward()
        return loss

    for _ in range(3):
        optimiser.step(closure)
    return weight, list(optimiser.state.values())


@pytest.mark.parametrize("info", optim_db, ids=lambda info: info.name)
def test_optimiser(info):
    kernels = [{}, *({name: True} for name in info.supported_impls if name in ("foreach", "fused"))]
    inputs = info.optim_inputs_func(device="cpu")
    check_all(partial(run_optimiser, info, each.kwargs | kernel) for each in inputs for kernel in kernels)


def run_operator(op, sample, label):
    args, kwargs = fresh(((sample.input, *sample.args), sample.kwargs), label)
    return with_gradients(op.op(*args, **kwargs), (args, kwargs))


# LAPACK's gelsy, behind `lstsq`, gives other last digits now and then.
DIFFERENTIABLE = [
    op
    for op in op_db
    if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu") and op.name != "linalg.lstsq"
]


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=lambda op: op.formatted_name)
def test_backward_pass(op):
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=True)
    check_all(partial(run_operator, op, sample) for sample in spread(samples, 4))
