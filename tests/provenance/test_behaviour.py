"""Containers, aliases, escapes, scopes, other subclasses and the compiler."""

import collections
import contextlib
import dataclasses
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from tensorkit import (
    EscapeError,
    ProvenanceTensor,
    clear_provenance,
    detach_provenance,
    get_provenance,
    track_provenance,
    tracking,
)

scopes = pytest.mark.parametrize("scope", [contextlib.nullcontext, tracking], ids=["always-on", "scope"])


def labelled(label="a", values=(1.0, 2.0, 3.0)):
    return track_provenance(torch.tensor(values), label)


@dataclasses.dataclass(frozen=True)
class Box:
    item: object


Pair = collections.namedtuple("Pair", "left right")
CONTAINERS = [
    lambda t: [t, 1, "text", None],
    lambda t: Pair(t, {"deep": (t,)}),
    lambda t: {t},
    lambda t: collections.defaultdict(list, key=t),
    lambda t: types.MappingProxyType({"key": t}),
    lambda t: collections.deque([t]),
    lambda t: torch.return_types.max((t, t)),
    Box,
]


@pytest.mark.parametrize("wrap", CONTAINERS)
def test_containers_keep_their_type(wrap):
    original = wrap(torch.ones(2))
    tracked = track_provenance(original, ("one", "label"))
    detached = detach_provenance(tracked)
    assert type(tracked) is type(detached) is type(original)
    assert [get_provenance(x) for x in (original, tracked, detached)] == [set(), {("one", "label")}, set()]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: track_provenance({"x": np.ones(2)}, "a"), TypeError, "not ndarray"),
        (lambda: track_provenance(nn.ReLU(), "a"), ValueError, "no parameter or buffer"),
        (lambda: track_provenance([], ["a"]), TypeError, "hashable"),
        (lambda: detach_provenance(nn.Linear(1, 1)), TypeError, "clear_provenance"),
        (lambda: clear_provenance(np.ones(2)), TypeError, "not ndarray"),
        (lambda: tracking(on_escape="ignore"), ValueError, "'record', 'warn' or 'raise'"),
        (lambda: tracking().why(labelled(), "a"), RuntimeError, "history=True"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_printing():
    assert repr(labelled({"b", "a"})) == "tensor([1., 2., 3.], provenance={'a', 'b'})"
    assert f"{labelled().sum():.2f} {labelled()}" == "6.00 tensor([1., 2., 3.], provenance={'a'})"


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("edit", [lambda t: t.t_(), lambda t: t.unsqueeze_(0), lambda t: t.add_(labelled("b")[:2])])
def test_detach_gives_the_origin_until_an_edit(edit, requires_grad):
    origin = torch.arange(4.0).reshape(2, 2).requires_grad_(requires_grad) * 1
    tracked = track_provenance(track_provenance(origin, "a"), "c")
    assert detach_provenance(tracked) is origin
    edit(tracked)
    with tracking():
        detached = detach_provenance(tracked)
        assert not get_provenance(detached * 2)
    assert detached is not origin and torch.equal(detached, tracked) and detached.requires_grad == requires_grad


def test_splits_of_one_array_can_be_scaled_in_place():
    data = torch.ones(4)
    train, test = track_provenance(data[:2], "train"), track_provenance(data[2:], "test")
    mean = train.mean()
    train -= mean
    test -= mean
    assert get_provenance(train) == {"train"} and get_provenance(test) == {"train", "test"}


def test_a_write_reaches_bases_and_origins_with_no_scope():
    base = torch.zeros(2, 3)
    track_provenance(base[0], "view").add_(labelled("z"))
    assert get_provenance(base * 2) == {"z"}


def test_clearing_one_view_leaves_the_others():
    base = labelled("a").clone()
    early = base[:1]
    base.add_(labelled("b"))
    clear_provenance(base)
    assert (get_provenance(base), get_provenance(early)) == (set(), {"a", "b"})


@scopes
def test_an_operand_that_comes_back_is_not_labelled(scope):
    plain, x = torch.ones(3), labelled()
    with scope():
        assert x.contiguous() is x and x.to(torch.float32) is x and plain.type_as(x) is plain
        result = torch.sparse_coo_tensor([[0]], [1.0], (3,), check_invariants=True).add_(x.to_sparse())
        rescaled = F.dropout(plain, p=x[0] * 0, training=False)
    assert not get_provenance(plain) and torch.equal(rescaled, plain) and get_provenance(result) == {"a"}


@scopes
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse(layout, scope):
    plain = torch.eye(3).to_sparse(layout=layout)
    with scope():
        tracked = track_provenance(plain, "m")
        assert detach_provenance(tracked) is plain
        assert get_provenance(tracked @ torch.ones(3, 1)) == {"m"}
        tracked.values().mul_(labelled("z"))
    assert get_provenance(tracked.to_dense()) == {"m", "z"} and tracked.to_dense().trace() == 6


def test_many_labels():
    total = torch.zeros(())
    for label in range(300):
        total = total + track_provenance(torch.ones(()), label)
    buffer = torch.zeros(2)
    buffer[0] = total
    buffer[1] = labelled("last")[0]
    assert get_provenance(buffer) == {*range(300), "last"} and get_provenance(total) == set(range(300))


def test_multinomial_and_forward_mode():
    sample = torch.distributions.Multinomial(5, labelled("p")).sample()
    assert sample.sum() == 5 and get_provenance(sample) == {"p"}
    with forward_ad.dual_level():
        dual = track_provenance(forward_ad.make_dual(torch.tensor(3.0), torch.tensor(1.0)), "x")
        tangent = forward_ad.unpack_dual(dual * dual).tangent
    assert tangent == 6 and get_provenance(tangent) == {"x"}


ESCAPES = {
    "item": lambda x, n: n.item(),
    "bool": lambda x, n: bool(n),
    "index": lambda x, n: [1, 2, 3][n],
    "tolist": lambda x, n: x.tolist(),
    "numpy": lambda x, n: x.numpy(),
    "array": lambda x, n: np.asarray(x),
    "equal": lambda x, n: torch.equal(x, x),
    "contains": lambda x, n: 1 in x,
    "getitem": lambda x, n: torch.ones(3)[:n],
    "nonzero": lambda x, n: x.nonzero(),
    "where": lambda x, n: torch.where(x > 1),
    "unique": lambda x, n: x.unique(),
    "masked_select": lambda x, n: torch.ones(3).masked_select(x > 1),
    "bincount": lambda x, n: x.long().bincount(),
    "one_hot": lambda x, n: F.one_hot(n),
    "repeat_interleave": lambda x, n: torch.ones(3).repeat_interleave(x.long()),
    "zeros": lambda x, n: torch.zeros(2, n),
    "arange": lambda x, n: torch.arange(n),
    "topk": lambda x, n: torch.ones(3).topk(n),
    "pad": lambda x, n: F.pad(torch.ones(3), (0, n)),
    "interpolate": lambda x, n: F.interpolate(torch.ones(1, 1, 2), size=n),
    "untyped_storage": lambda x, n: x.untyped_storage(),
}


@pytest.mark.parametrize("op", ESCAPES)
def test_escapes(op):
    x, n = labelled(), labelled("a", 2)
    with tracking() as t:
        ESCAPES[op](detach_provenance(x), detach_provenance(n))
        ESCAPES[op](x, n)
    found = t.escapes[-1]
    assert (found.op, found.labels, found.count) == (op, {"a"}, 1)
    assert (found.filename, found.lineno) == (__file__, ESCAPES[op].__code__.co_firstlineno)


def test_what_is_no_escape():
    x, n = labelled(), labelled("n", 2)
    with tracking(on_escape="raise"):
        results = [x[torch.tensor([True, False, True])], x[n], x + n, F.one_hot(n, 5), x.repeat_interleave(2)]
        results += [torch.where(x > 1, x, 0), x.roll([n]), torch.full((2,), n)]
        assert (len(x), x.shape, x.dim()) == (3, (3,), 1) and "provenance" in repr(x)
    assert all(map(get_provenance, results))


def test_warn_once_and_raise_before_the_op():
    x = labelled()
    with pytest.warns(UserWarning, match="escaped through tolist") as caught, tracking(on_escape="warn"):
        for _ in range(3):
            x.tolist()
    assert [(w.filename) for w in caught] == [__file__]
    with pytest.raises(EscapeError), tracking(on_escape="raise"):
        x.apply_(lambda value: 0.0)
    assert x.tolist() == [1.0, 2.0, 3.0]


def test_scopes_nest_and_restore_after_an_exception():
    x, before = labelled(), torch._functorch.vmap._remove_batch_dim
    with tracking() as outer:
        with pytest.raises(KeyError), tracking(history=True) as inner:
            doubled = x * 2
            x.tolist()
            raise KeyError
        x.numpy()
    x.sum().item()
    assert [e.op for e in outer.escapes] == ["tolist", "numpy"] and [e.op for e in inner.escapes] == ["tolist"]
    assert [step.op for step in inner.why(doubled, "a")] == ["mul"]
    assert not torch.overrides._get_current_function_mode_stack()
    assert torch._functorch.vmap._remove_batch_dim is before


def test_threads_keep_their_scopes_apart_and_lose_no_write():
    shared, barrier = torch.zeros(4), threading.Barrier(4)

    def work(number):
        with tracking() as t:
            barrier.wait()
            for step in range(50):
                value = track_provenance(torch.ones(()), (number, step))
                shared[number] = value
            value.item()
        return t.escapes

    with tracking(on_escape="raise"), ThreadPoolExecutor(4) as pool:
        escapes = list(pool.map(work, range(4)))
    assert [[e.labels for e in found] for found in escapes] == [[{(number, 49)}] for number in range(4)]
    assert len(get_provenance(shared)) == 200


TRANSFORMS = {
    "vmap": lambda x: torch.vmap(lambda row: row[1:], out_dims=1)(x),
    "nested vmap": lambda x: torch.vmap(torch.vmap(torch.sin))(x),
    "closure": lambda x: torch.vmap(lambda row: row * x[0])(torch.ones(2, 3)),
    "grad": lambda x: torch.func.grad(lambda v: v.sin().sum())(x),
    "per-sample": lambda x: torch.vmap(torch.func.grad(lambda w, v: (w * v).sum()), (None, 0))(torch.ones(3), x),
    "jacrev": lambda x: torch.func.jacrev(torch.sin)(x),
    "jacfwd": lambda x: torch.func.jacfwd(torch.sin)(x),
    "jvp": lambda x: torch.func.jvp(torch.sin, (torch.ones(2, 3),), (x,))[1],
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "scalar": lambda x: torch.ones(2).add(1, alpha=x[0, 0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_only_a_scope_can_follow(name):
    plain = torch.rand(2, 3)
    x = track_provenance(plain, "x")
    assert_close(TRANSFORMS[name](x), TRANSFORMS[name](plain))
    with tracking():
        result = TRANSFORMS[name](x)
    assert_close(result, TRANSFORMS[name](plain))
    assert get_provenance(result) == {"x"} and not get_provenance(plain)


class Image(torch.Tensor):
    def describe(self):
        return "image"


@scopes
def test_other_subclasses_keep_their_behaviour(scope):
    image = torch.ones(3).as_subclass(Image)
    with scope():
        tracked = track_provenance(image, "i")
        results = [image + labelled(), labelled() + image, tracked * 2, labelled().as_subclass(Image)]
        assert not get_provenance(image) and type(detach_provenance(tracked * 2)) is Image
        image[0] = labelled("w")[0]
    assert [get_provenance(result) for result in results] == [{"a"}, {"a"}, {"i"}, {"a"}]
    assert all(isinstance(r, ProvenanceTensor) and r.describe() == "image" for r in (*results, image))
    assert type(clear_provenance(image)) is Image


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["import fastai.torch_core, tensorkit", "import tensorkit, fastai.torch_core"])
def test_fastai_before_or_after(imports, run_python):
    printed = run_python(f"""
        {imports}
        import torch
        from fastai.torch_core import TensorImage
        from tensorkit import get_provenance, track_provenance

        data = torch.ones(2, requires_grad=True)
        a, b = track_provenance(data, "a"), track_provenance(data, "b")
        image = TensorImage(torch.ones(2))
        tracked = track_provenance(image, "i")
        results = [data, a, b, a + b, image + a, image, tracked + b, tracked, TensorImage(b)]
        print(*("".join(sorted(get_provenance(r))) or "-" for r in results), isinstance(image + a, TensorImage))
    """)
    assert printed == "- a b ab a - bi i b True"


@torch.library.custom_op("tensorkit_test::accumulate", mutates_args=["total"])
def accumulate(x: torch.Tensor, total: torch.Tensor) -> None:
    total += x


def test_operators_declare_their_writes():
    totals = [torch.zeros(3) for _ in range(3)]
    accumulate(labelled(), totals[0])
    torch.ops.aten.add_(totals[1], labelled())
    torch.ops.aten.cumsum.out(labelled(), 0, out=totals[2])
    assert [get_provenance(total) for total in totals] == [{"a"}] * 3


@scopes
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compile(backend, scope):
    torch.compiler.reset()
    layer = nn.Linear(3, 3)

    def function(x, y):
        buffer = torch.zeros(3)
        buffer[0] = x.sum()
        return (layer(buffer).relu() * y + 1).sum()

    compiled = torch.compile(function, backend=backend)
    expected = function(torch.tensor([1.0, 2.0, 3.0]), torch.ones(3))
    for label in ("a", "b", None, "c"):
        x = labelled(label) if label else torch.tensor([1.0, 2.0, 3.0])
        with scope():
            result = compiled(x, torch.ones(3))
            layer.zero_grad()
            result.backward()
        assert_close(result, expected)
        assert get_provenance(result) == get_provenance(layer.weight.grad) == {label} - {None}
