"""Every operator in torch's OpInfo database, in every form, with plain torch as the oracle.

Values must equal plain torch's, and an input must label each tensor that moves when that input is changed.
"""

import contextlib
import functools
import itertools
import warnings

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_unflatten

from tensorkit import get_provenance, track_provenance, tracking

# Importing torch's test helpers would otherwise forbid setting backend flags for the rest of the run.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db

UNINITIALISED = "returns uninitialised memory, so values cannot be compared"
EXCEPTIONS = {
    **dict.fromkeys(["empty", "empty_like", "empty_strided", "empty_permuted"], UNINITIALISED),
    **dict.fromkeys(["new_empty", "new_empty_strided"], UNINITIALISED),
    **{op.name: "runs only on CUDA" for op in op_db if op.name.startswith("jiterator")},
}


def tensors_of(tree):
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def copy_of(tensor):
    """An independent copy with the same strides and offset, which some operators depend on."""
    if tensor.layout is not torch.strided:
        return tensor.clone()
    return tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def changed(tensor):
    if tensor.layout is not torch.strided:
        return tensor * 0.5
    if tensor.dtype == torch.bool:
        return ~tensor
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor * 0.5 + 0.125
    return tensor.flatten().roll(1).reshape(tensor.shape) if tensor.numel() > 1 else tensor // 2


def same(first, second):
    try:
        assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


class Call:
    """One form of one operator on one sample. It can be run with any of its tensors replaced."""

    def __init__(self, func, sample, out=None):
        kwargs = sample.kwargs if out is None else {**sample.kwargs, "out": out}
        self.func = func
        self.leaves, self.spec = tree_flatten(((sample.input, *sample.args), kwargs))
        self.slots = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
        self.destinations = self.slots[len(self.slots) - len(tensors_of(out)) :]

    def run(self, prepare=lambda slot, tensor: tensor):
        """The result, and the arguments as they are afterwards."""
        leaves = list(self.leaves)
        for slot in self.slots:
            leaves[slot] = prepare(slot, copy_of(leaves[slot]))
        args, kwargs = tree_unflatten(leaves, self.spec)
        torch.default_generator.manual_seed(0)
        result = self.func(*args, **kwargs)
        return tree_flatten(result)[0], {slot: leaves[slot] for slot in self.slots}

    def effects(self, source, baseline):
        """Which results and which other arguments move with `source`."""
        try:
            results, arguments = self.run(lambda slot, tensor: changed(tensor) if slot == source else tensor)
        except Exception:  # the changed input is not valid for this operator
            return [], []
        moved = [i for i, pair in enumerate(zip(results, baseline[0], strict=False)) if not same(*pair)]
        written = [slot for slot in self.slots if slot != source and not same(arguments[slot], baseline[1][slot])]
        return moved, written


def forms(op, sample):
    yield "function", Call(op.op, sample)
    if op.method_variant is not None and isinstance(sample.input, torch.Tensor):
        yield "method", Call(op.method_variant, sample)
    if op.inplace_variant is not None and not sample.broadcasts_input:
        yield "in-place", Call(op.inplace_variant, sample)
    if op.supports_out:
        leaves = Call(op.op, sample).run()[0]
        if leaves and all(isinstance(leaf, torch.Tensor) for leaf in leaves):
            out = [torch.zeros_like(leaf) for leaf in leaves]
            yield "out", Call(op.op, sample, out=out[0] if len(out) == 1 else tuple(out))


def check(call, baseline, effects, tracked, scope):
    with tracking() if scope else contextlib.nullcontext() as log:
        results, arguments = call.run(lambda slot, t: track_provenance(t, slot) if slot in tracked else t)
    assert same(results, baseline[0]) and same(arguments, baseline[1]), "values differ"
    escaped = set().union(*(escape.labels for escape in log.escapes)) if scope else set()
    for source in tracked:
        moved, written = effects[source]
        for index in moved:
            result = results[index]
            if isinstance(result, torch.Tensor):
                assert source in get_provenance(result), f"result {index} lost input {source}"
            else:
                assert not scope or source in escaped, f"input {source} left through a Python value unrecorded"
        for slot in written:
            assert source in get_provenance(arguments[slot]), f"argument {slot} lost input {source}"


def samples_of(op, count):
    dtypes = op.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float32, torch.int64, torch.complex64, torch.bool) if d in dtypes), None)
    if dtype is None:
        pytest.skip("not implemented on the CPU")
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype, set_seed=False), 40))
    samples = [sample for sample in samples if all(t.numel() < 20_000 for t in tensors_of(sample.input))]
    # LAPACK's gelsy, behind linalg.lstsq, gives different last digits from one plain run to the next.
    samples = [sample for sample in samples if sample.kwargs.get("driver") != "gelsy"]
    return samples[:: max(1, -(-len(samples) // count))]


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("op", op_db, ids=lambda op: op.full_name)
def test_operator(op, count):
    if op.full_name in EXCEPTIONS:
        pytest.skip(EXCEPTIONS[op.full_name])
    warnings.simplefilter("ignore")
    checked = 0
    for form, call in itertools.chain.from_iterable(map(functools.partial(forms, op), samples_of(op, count))):
        try:
            baseline = call.run()
        except (RuntimeError, TypeError):
            assert form != "function"  # plain torch does not take this sample in this form
            continue
        sources = [slot for slot in call.slots if slot not in call.destinations]
        effects = {slot: call.effects(slot, baseline) if slot in sources else ([], []) for slot in call.slots}
        # Everything tracked, and then each input alone, which leaves the destinations plain.
        choices = {tuple(call.slots), *((slot,) for slot in sources[:6])}
        for tracked, scope in itertools.product(choices, (False, True)):
            try:
                check(call, baseline, effects, tracked, scope)
            except AssertionError as error:
                pytest.fail(f"{form} form, {tracked=}, {scope=}: {error}", pytrace=False)
            checked += 1
    assert checked
