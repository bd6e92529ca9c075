"""Random programs of views and writes, with plain torch as the oracle."""

import contextlib
import random

import pytest
import torch

from tensorkit import get_provenance, track_provenance, tracking

SOURCES = ("a", "b", "index")
VIEWS = [
    lambda x, y, i: x.t(),
    lambda x, y, i: x[:, :],
    lambda x, y, i: x.detach(),
    lambda x, y, i: x.data,
    lambda x, y, i: x.unsqueeze(0)[0],
    lambda x, y, i: x.view_as(y),
    lambda x, y, i: x.contiguous(),
    lambda x, y, i: torch.as_tensor(x),
    lambda x, y, i: torch.broadcast_tensors(x, y)[0],
    lambda x, y, i: x.type_as(y),
    lambda x, y, i: torch.vmap(lambda row: row, in_dims=1)(x),
]
VALUES = [
    lambda x, y, i: x + y,
    lambda x, y, i: x.clone(),
    lambda x, y, i: torch.zeros_like(x),
    lambda x, y, i: x[i].repeat(3, 1),
    lambda x, y, i: torch.tensor([[x[0, 0], y[1, 1], 1.0]] * 3, dtype=x.dtype),
    lambda x, y, i: torch.full((3, 3), x[0, 1], dtype=x.dtype),
    lambda x, y, i: torch.asarray(x, copy=True),
    lambda x, y, i: torch.vmap(torch.mul, out_dims=1)(x, y),
    lambda x, y, i: torch.func.grad(lambda v: (v * y).sum())(x),
]
WRITES = [
    lambda x, y, i: x.add_(y.clone()),
    lambda x, y, i: x.mul_(0.5),
    lambda x, y, i: x[0].copy_(y[1].clone()),
    lambda x, y, i: x.__setitem__((1, 2), y[0, 0].clone()),
    lambda x, y, i: x.__setitem__(i, 7.0),
    lambda x, y, i: x[i].add_(1),
    lambda x, y, i: x.select(1, i).detach().neg_(),
    lambda x, y, i: x.diagonal().fill_(y.mean()),
    lambda x, y, i: torch.sub(y.clone(), 1, out=x),
    lambda x, y, i: torch._foreach_add_([x], [y.clone()]),
    lambda x, y, i: x.unbind()[2].lerp_(y[0].clone(), 0.5),
    lambda x, y, i: x.data.sub_(y.sum()),
    lambda x, y, i: setattr(x, "data", y.clone()),
    lambda x, y, i: x.t_(),
]


def inputs(changed=None):
    generator = torch.Generator().manual_seed(0)
    a, b, *buffers = (torch.rand(3, 3, generator=generator, dtype=torch.float64) for _ in range(5))
    sources = {"a": a + (changed == "a"), "b": b + (changed == "b"), "index": torch.tensor(int(changed == "index"))}
    return sources, buffers


def run(seed, sources, buffers, steps=14):
    choose = random.Random(seed).choice
    pool = [sources["a"], sources["b"], *buffers]
    for _ in range(steps):
        kind = choose([VIEWS, VALUES, WRITES, WRITES])
        result = choose(kind)(choose(pool), choose(pool), sources["index"])
        if kind is not WRITES:
            pool.append(result)
    return pool


def tracked(sources):
    return {name: track_provenance(value, name) for name, value in sources.items()}


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 400, 50)], ids=str)
def test_whatever_moves_with_a_source_carries_its_label(seeds):
    for seed in seeds:
        baseline = run(seed, *inputs())
        sources, buffers = inputs()
        with tracking(on_escape="raise"):
            pool = run(seed, tracked(sources), buffers)
        assert all(map(torch.equal, pool, baseline)), seed
        for name in SOURCES:
            for position, other in enumerate(run(seed, *inputs(name))):
                if not torch.equal(other, baseline[position]):
                    assert name in get_provenance(pool[position]), (seed, name, position)


@pytest.mark.parametrize("scope", [tracking, contextlib.nullcontext])
def test_tensors_that_share_no_flow_and_no_storage_stay_unlabelled(scope):
    """Two programs run side by side. The labelled one reads the other's tensors, and lends it shapes."""
    for seed in range(150):
        sources, buffers = inputs()
        with scope():
            clean = run(seed + 1, *inputs())
            labelled = run(seed, tracked(sources), buffers)
            for x, y in zip(labelled, clean, strict=False):
                x.add_(y)
                torch.broadcast_tensors(y, x)
                y[sources["index"]] + y[track_provenance(torch.tensor(1), "index")]
                y.add_(torch.zeros_like(x)).mul_(x.new_ones(3)).copy_(y.clone().expand_as(x).to(x))
        assert not get_provenance(clean), seed
        assert all(type(tensor) is torch.Tensor for tensor in clean)
