"""The ways in which tensorkit can be beside some work, and the comparison of each with plain torch."""

from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tensorkit import find_syncs, get_provenance, track_provenance, tracking


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def unlabelled(tensor):
    return tensor


def labelled(tensor):
    return track_provenance(tensor, "data")


WAYS = {"labels": (labelled, nullcontext), "a scope": (labelled, tracking), "the finder": (unlabelled, find_syncs)}


def outcome(work, label, scope=nullcontext):
    torch.default_generator.manual_seed(0)
    with scope():
        return tensors_of(work(label))


def is_same(first, second):
    try:
        assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


def changed(tensor):
    """Other values that are as valid."""
    if tensor.layout is not torch.strided or not tensor.numel():
        return tensor
    return tensor * 0.75 if tensor.is_floating_point() else tensor.flatten().roll(1).reshape(tensor.shape)


def agrees_with_plain_torch(work):
    """`work(label)` must give the same bits in each way, and all that depends on its data must have the label.

    It is False if plain torch cannot do the work, or does not repeat itself.
    """
    try:
        expected = outcome(work, unlabelled)
    except Exception:
        return False
    if not is_same(outcome(work, unlabelled), expected):
        return False
    try:
        others = outcome(work, changed)
    except Exception:  # those values are not valid after all
        others = expected
    moved = [at for at, pair in enumerate(zip(expected, others, strict=False)) if not is_same(*pair)]
    for name, (label, scope) in WAYS.items():
        got = outcome(work, label, scope)
        assert_close(got, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text, way=name: f"{way}: {text}")
        if label is labelled:
            assert not [at for at in moved if "data" not in get_provenance(got[at])], f"{name}: a label is lost"
    return True


def check_all(works):
    if not [work for work in works if agrees_with_plain_torch(work)]:
        pytest.skip("plain torch cannot run it here, or does not repeat itself")
