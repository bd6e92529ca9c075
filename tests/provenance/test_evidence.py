"""Verdicts, and the ways in which a label could vanish or spread with no cause."""

import contextlib
import dataclasses
import gc
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils import data

from tensorkit import EscapeError, clear_provenance, detach_provenance, tracking
from tensorkit import get_provenance as labels
from tensorkit import track_provenance as track

scopes = pytest.mark.parametrize("scope", [contextlib.nullcontext, tracking], ids=["always-on", "scope"])
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|deprecated|prototype)")


def ones(label):
    return track(torch.ones(2), label)


def escaped(scope):
    return set().union(*(escape.labels for escape in scope.escapes))


@contextlib.contextmanager
def measuring():
    """Gives a function that says how many bytes have been kept."""
    tracemalloc.start()
    try:
        yield lambda: (gc.collect(), tracemalloc.get_traced_memory()[0])[1]
    finally:
        tracemalloc.stop()


def test_only_a_label_that_was_read_and_kept_in_is_clean():
    test, unused, weight = ones("test"), ones("unused"), torch.ones(2)
    with tracking() as t:
        ones("logged").tolist(), weight * test, unused.shape, torch.zeros_like(unused), track(unused, "more")
        weight.add_(ones("train"))
    asked = ["train", "test", "logged", "unused", "more", "tset"]
    assert [t.check(weight, label).verdict for label in asked] == ["tainted", "clean"] + ["unknown"] * 4
    assert [t.check(weight, {"test", other}).verdict for other in ("train", "tset")] == ["tainted", "unknown"]
    assert [e.op for e in t.check(weight, "logged").escapes] == ["tolist"] and not t.check(weight, "test").escapes


@pytest.mark.parametrize("x", [np.ones(2), [], nn.ReLU(), [torch.ones(1), object()]])
def test_what_cannot_be_seen_is_never_clean(x):
    with tracking() as t:
        ones("test") + 1
    with pytest.raises(TypeError, match="cannot see into"):
        t.check(x, "test")


@pytest.mark.slow
def test_escapes_take_memory_by_place():
    def kept(steps):
        with measuring() as memory, tracking() as t:
            total = torch.zeros(2)
            for step in range(steps):
                total += ones(step)
                total.sum().item()
            size = memory()
        assert [(e.labels, e.count) for e in t.escapes] == [(frozenset(range(steps)), steps)]
        return size

    assert kept(3000) < 3000 * 600


def test_a_place_warns_of_new_labels_but_not_for_ever():
    with pytest.warns(UserWarning) as caught, tracking("warn"):
        for label in (0, 0, *range(1, 50)):
            ones(label).tolist()
    assert len(caught) == 10 and "{1}" in str(caught[1].message)


def test_equal_labels_keep_their_types():
    sets = [set(np.arange(100)), set(range(100)), set(map(float, range(100)))]
    sets += [{("fold", number) for number in each} for each in sets]
    tensors = [ones(each) for each in sets]
    assert [sorted(map(repr, labels(x * 2))) for x in tensors] == [sorted(map(repr, each)) for each in sets]
    assert tracking().check(tensors[0], 5).verdict == "tainted"


@pytest.mark.parametrize("at_once", [100, 50_000])
def test_dropped_labels_cost_nothing(at_once):
    lasting = ones({f"kept {number}" for number in range(128)})
    with measuring() as memory:
        for start in range(0, 50_000, at_once):
            lasting + ones(set(range(start, start + at_once)))
        assert memory() < (500_000 if torch.__version__ < "2.14" else 600_000)
    assert len(labels(lasting)) == 128


@scopes
@pytest.mark.parametrize("foreach", [False, True])
def test_zeroed_gradients_forget(foreach, scope):
    model = nn.Linear(2, 1)
    optimiser = torch.optim.SGD(model.parameters(), foreach=foreach)
    with scope():
        model(ones("test")).backward()
        optimiser.zero_grad(set_to_none=False)
        model(ones("train")).backward()
        optimiser.step()
    assert labels(model) == {"train"}


OVERWRITES = {
    "fill_": lambda x, new: x.fill_(new[0]),
    "copy_": lambda x, new: x.T.copy_(new),
    "assignment": lambda x, new: x.__setitem__(slice(None), new),
    "through data": lambda x, new: x.data.copy_(new),
    "init": lambda x, new: nn.init.normal_(x).add_(new),
}


@scopes
@pytest.mark.parametrize("name", OVERWRITES)
def test_overwriting_all_of_a_storage_replaces_the_labels_of_its_views(name, scope):
    x = track(torch.ones(2, 2), "old") * 2
    copy, row, chosen = x.clone(), x[0], x[track(torch.tensor(1), "index")]
    with scope():
        OVERWRITES[name](x, ones("new"))
    assert labels(x) == labels(row) == {"new"} and labels(chosen) == {"new", "index"} and labels(copy) == {"old"}


@pytest.mark.parametrize(
    "write", [lambda x: x[0].zero_(), lambda x: x.as_strided((2, 2), (1, 1)).zero_(), lambda x: x.copy_(x.flip(0))]
)
def test_old_values_that_survive_keep_their_label(write):
    x = track(torch.ones(2, 2), "old") * 2
    write(x)
    assert labels(x) == {"old"}


@pytest.mark.parametrize("write", [lambda h: h.data.zero_(), lambda h: setattr(h, "data", torch.zeros(2))])
def test_an_overwritten_activation_still_labels_its_gradients(write):
    weight = torch.ones(2, requires_grad=True)
    hidden = weight * ones("test")
    write(hidden)
    hidden.sum().backward()
    assert labels(weight.grad) == {"test"}


def test_overwritten_weights_are_saved_plain(tmp_path):
    model = track(nn.Linear(2, 1), "base")
    model.load_state_dict(nn.Linear(2, 1).state_dict())
    torch.save(model.weight, tmp_path / "weight.pt")
    assert not labels(model) and b"tensorkit" not in (tmp_path / "weight.pt").read_bytes().replace(b"tensorkit_w", b"")
    assert type(detach_provenance(model.weight)) is torch.Tensor


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, hook):
        ctx.hook = hook
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        changed = ctx.hook(gradient)
        return gradient if changed is None else changed, None


def hooked_step(where, hook, scope):
    """The gradient of the first of two layers, with `hook` somewhere between it and the loss."""
    first, second = nn.Linear(2, 2), nn.Linear(2, 1)

    def on_tuple(gradients):
        changed = hook(gradients[0])
        return None if changed is None else (changed, *gradients[1:])

    if where == "leaf":
        first.bias.register_hook(hook)
    elif where == "module":
        second.register_full_backward_hook(lambda module, inputs, outputs: on_tuple(inputs))
    with scope():
        hidden = first(ones("train"))
        if where == "intermediate":
            hidden.register_hook(hook)
        elif where == "node":
            hidden.grad_fn.register_prehook(on_tuple)
        second(Custom.apply(hidden, hook) if where == "function" else hidden).backward()
    return first.bias.grad


PLACES = ["leaf", "intermediate", "module", "function"]


@scopes
@pytest.mark.parametrize("where", PLACES)
def test_a_hook_that_only_reads_brings_nothing_in(where, scope):
    test, log = ones("test"), []
    assert labels(hooked_step(where, lambda gradient: log.append(gradient @ test), scope)) == {"train"}
    assert labels(log) == {"train", "test"}


@scopes
@pytest.mark.parametrize("where", [*PLACES, "node"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_changes_a_gradient_labels_it(in_place, where, scope):
    def hook(gradient):
        changed = gradient.mul_(ones("test")) if in_place else gradient * ones("test")
        return None if in_place else changed

    assert labels(hooked_step(where, hook, scope)) == {"train", "test"}


@pytest.mark.parametrize("where", [*PLACES, "node"])
def test_a_gradient_that_a_hook_keeps_is_labelled(where):
    kept = []
    hooked_step(where, kept.append, tracking)
    assert labels(kept) == {"train"}


@scopes
def test_a_hook_that_takes_the_gradient_away(scope):
    model, taken, test = nn.Linear(2, 1), [], ones("test")

    def take(parameter):
        test.sum()
        taken.append(parameter.grad)
        parameter.grad = None

    model.weight.register_post_accumulate_grad_hook(take)
    with scope():
        model(ones("a")).backward()
    assert labels(taken) == labels(model.bias.grad) == {"a"} and len(model.weight._post_accumulate_grad_hooks) == 1


def test_an_unpack_hook_can_bring_a_label_in():
    weight, test = torch.ones(2, requires_grad=True), ones("test")
    with tracking(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x * test):
        weight.sin().sum().backward()
    assert labels(weight.grad) == {"test"}


def set_part(name, x):
    z = torch.zeros(2, dtype=torch.complex64)
    setattr(z, name, x)
    assert getattr(z, name).tolist() == [1, 1]
    return z


def quantised(dtype, x):
    model = nn.Sequential(nn.Linear(2, 1))
    with torch.no_grad():
        model[0].weight.add_(x)
    return torch.ao.quantization.quantize_dynamic(model, dtype=dtype)(torch.ones(1, 2))


def from_an_edge(x):
    weight = torch.ones(2, requires_grad=True)
    return torch.autograd.grad([get_gradient_edge((weight * x).sum())], [weight], [torch.ones(())])


def double(x: torch.Tensor):
    return 2 * x


@torch.library.custom_op("tensorkit_test::count", mutates_args=[])
def count(x: torch.Tensor) -> int:
    return int(x.sum())


UNREPORTED = {
    "real": lambda x: set_part("real", x),
    "imag": lambda x: set_part("imag", x),
    "float16 weights": lambda x: quantised(torch.float16, x),
    "int8 weights": lambda x: quantised(torch.qint8, x),
    "gradient edge": from_an_edge,
    "scripted function": lambda x: torch.jit.script(double)(x),
    "scripted module": lambda x: torch.jit.script(nn.Linear(2, 1))(x),
    "custom operator": lambda x: torch.tensor(count(x)),
    "vjp": lambda x: torch.func.vjp(torch.sin, torch.ones(2))[1](x),
    "jacobian": lambda x: torch.autograd.functional.jacobian(lambda v: v * x, torch.ones(2), vectorize=True),
    "hvp": lambda x: torch.autograd.functional.hvp(lambda v: v.sin().sum(), torch.ones(2), x)[1],
}


@pytest.mark.parametrize("name", UNREPORTED)
def test_the_label_or_an_escape(name):
    with tracking() as t:
        result = UNREPORTED[name](ones("a"))
    assert "a" in labels(result) | escaped(t)


def test_the_copies_behind_data_parallel_are_escapes(monkeypatch):
    """A CPU build lacks the C++ function, so a silent split takes its place."""

    def split(tensor, *_):
        with torch._C.DisableTorchFunction():
            return tensor.clone().chunk(2)

    monkeypatch.setattr(torch._C, "_scatter", split, raising=False)
    with tracking() as t:
        parts = nn.parallel.comm.scatter(ones("a"), [0, 1])
    assert [labels(part) for part in parts] == [{"a"}] * 2 and [e.op for e in t.escapes] == ["parallel.scatter"]


@pytest.mark.accelerator
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="DataParallel needs two CUDA devices")
def test_data_parallel():
    with tracking() as t:
        result = nn.DataParallel(nn.Linear(2, 1).cuda())(track(torch.ones(4, 2), "a"))
    assert labels(result) == escaped(t) == {"a"}


def test_jagged_tensors():
    def jagged():
        return torch.nested.nested_tensor([torch.ones(1), torch.ones(1)], layout=torch.jagged)

    written, read = jagged(), jagged()
    with tracking():
        written.values().add_(ones("a"))
        results = [written, written * 2, written.unbind()[0], read * ones("a")[0], track(read, "a").values()]
    assert [labels(result) for result in results] == [{"a"}] * 5 and not labels(read)
    assert not labels(detach_provenance(written)) and not labels(clear_provenance(written))


@scopes
@pytest.mark.parametrize("labelled", ["values", "mask"])
def test_masked_tensors(labelled, scope):
    parts = {"values": torch.tensor([1.0, 2.0]), "mask": torch.tensor([True, False])}
    parts[labelled] = track(parts[labelled], "a")
    with scope():
        masked = torch.masked.masked_tensor(*parts.values())
        assert labels(masked) == {"a"}
        total = (masked * 3).sum().to_tensor(0)
    assert total == 3 and labels(total) == {"a"}


def test_a_module_is_labelled_in_place_or_not_at_all():
    model = nn.BatchNorm1d(2)
    weight = model.weight
    with pytest.raises(TypeError):
        track([model, np.ones(1)], "base")
    with pytest.raises(ValueError, match="lazy"):
        track(nn.Sequential(model, nn.LazyLinear(1)), "base")
    assert not labels(model)
    assert track(model, "base") is model and model.weight is weight and weight.is_leaf
    assert [labels(tensor) for tensor in model.state_dict().values()] == [{"base"}] * 5


@dataclasses.dataclass
class Rows(data.Dataset):
    rows: torch.Tensor

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index], "name": "row"}


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(Rows(torch.ones(4)))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}])
@pytest.mark.parametrize("whole", ["dataset", "loader"])
@pytest.mark.parametrize("dataset", [Rows(torch.ones(4)), Stream()], ids=["map", "iterable"])
def test_batches_are_labelled_and_the_original_is_not(dataset, whole, workers):
    many, plain = set(range(100)), data.DataLoader(dataset, 2, **workers)
    loader = track(plain, many) if whole == "loader" else data.DataLoader(track(dataset, many), 2, **workers)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "get_provenance")
        assert [labels(batch) for batch in loader] == [labels(loader)] * 2 == [many] * 2
    assert not labels(list(plain))
    with pytest.raises(TypeError, match="cannot be detached"):
        detach_provenance(loader)


def test_a_labelled_loader_does_not_share_persistent_workers():
    plain = data.DataLoader([1, 2], num_workers=1, persistent_workers=True)
    list(plain)
    assert labels(list(track(plain, "a"))) == {"a"} and not labels(list(plain))


@pytest.mark.parametrize("x", [np.ones(2), pd.DataFrame({"a": [1]}), pd.Series([1]), bytearray(2)], ids=type)
def test_arrays_and_frames_are_no_datasets(x):
    with pytest.raises(TypeError, match="convert it to a tensor"):
        track(x, "a")
    with pytest.warns(UserWarning, match="cannot see into"):
        labels(x)


def test_a_range_is_no_dataset():
    with pytest.raises(TypeError, match="convert it to a tensor"):
        track(range(2), "a")


def test_what_get_provenance_reads():
    dataset, model = data.TensorDataset(ones("a")), nn.Linear(2, 1)
    optimiser = torch.optim.Adam(model.parameters())
    model(ones("a")).backward()
    optimiser.step()
    clear_provenance(model)
    holders = [optimiser, data.DataLoader(dataset), data.Subset(dataset, [0]), dataset + dataset]
    assert [labels(holder) for holder in holders] == [{"a"}] * 4
    with pytest.warns(UserWarning, match="cannot see into Stream"):
        labels(data.DataLoader(Stream()))


def through_numpy(samples):
    return torch.from_numpy(np.stack([sample[0].numpy() for sample in samples]))


def leaky_loader(**options):
    return data.DataLoader(data.TensorDataset(ones("test")), collate_fn=through_numpy, num_workers=1, **options)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_an_escape_in_a_worker_counts(context):
    with tracking() as t:
        total = sum(leaky_loader(multiprocessing_context=context))
        ones("test") + 1
    (escape,) = t.escapes
    assert (escape.op, escape.count, escape.lineno) == ("numpy", 2, through_numpy.__code__.co_firstlineno + 1)
    assert t.check(total, "test").verdict == "unknown"


def test_workers_follow_the_scope_that_is_open_now():
    loader = leaky_loader(persistent_workers=True)
    with tracking("raise", allow="*.through_numpy") as lenient:
        list(loader)
    assert not lenient.escapes and len(list(loader)) == 2
    with pytest.raises(EscapeError, match="numpy"), tracking("raise"):
        list(loader)


def test_workers_from_before_the_scope_are_not_trusted():
    loader = leaky_loader(persistent_workers=True)
    list(loader)
    with tracking() as t:
        list(loader)
    assert escaped(t) == {"test"}


def test_a_verdict_covers_a_plain_attribute():
    model = nn.Linear(2, 1)
    with tracking() as t:
        model.mean = ones("test").mean()
    assert t.check(model, "test").verdict == "tainted"
