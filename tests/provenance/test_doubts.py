"""What counts against "clean", what does not, and how a doubt is stored."""

import contextlib
import copy
import gc
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils import data

from tensorkit import Interval, clear_provenance, constrain, load_provenance, read_provenance, save_provenance, tracking
from tensorkit import get_provenance as labels
from tensorkit import track_provenance as track

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|deprecated|prototype|quant)")


def ones(label):
    return track(torch.ones(4, 2), label)


def fit(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def verdicts(scope, x, label):
    return [scope.check(x, label, chosen=chosen).verdict for chosen in (True, False)]


SIZES = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
LANGUAGE_MODELS = {
    "GPT-2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    ),
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
    "BERT": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
}


@pytest.mark.parametrize("start", ["new", "from a file", "from a file, and not trained"])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_train_then_evaluate_is_clean(name, start, tmp_path):
    model = LANGUAGE_MODELS[name]()
    if start != "new":
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path)
    optimiser = torch.optim.AdamW(model.parameters())

    def loss(label):
        ids = torch.randint(20, (2, 5))
        return model(**track({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}, label)).loss

    with tracking() as t:
        for _ in range(0 if "not trained" in start else 2):
            loss("train").backward()
            optimiser.step()
        model.eval()
        print(loss("test").item())
        model.cpu()
    assert verdicts(t, model, "test") == verdicts(t, [model, optimiser], "test") == ["unknown", "clean"]


def test_what_was_made_before_the_escape_and_what_after():
    table = torch.ones(3, 2)
    with tracking() as t:
        early = [ones("train") * 2, torch.zeros(2), table.add(1), table]
        score = int(ones("test").mean())
        late = [ones("train") * score, torch.full((2,), score), torch.Tensor([score]), table[score], early[0][score]]
        late += [nn.Linear(score, 1), copy.deepcopy(early[0])]
    assert [verdicts(t, each, "test")[1] for each in early + late] == ["clean"] * 4 + ["unknown"] * 7


def test_each_label_has_its_own_time():
    model = nn.Linear(2, 1)
    with tracking() as t:
        for label in ({*range(100)}, {*range(101)}):
            model(ones(label)).tolist()
            if 100 not in label:
                fit(model, ones("train"))
    assert [t.check(model, label, chosen=False).verdict for label in (99, 100)] == ["unknown", "clean"]


@pytest.mark.parametrize("number", [float, int])
def test_a_score_that_is_kept_as_a_number_counts(number):
    model = nn.Linear(2, 1)
    with tracking() as t:
        model.temperature = number(model(ones("test")).mean())
    assert verdicts(t, model, "test") == ["unknown"] * 2


def test_hints():
    model = nn.Linear(2, 1)
    with tracking() as t:
        model(ones("number")).mean().item(), model(ones("array")).tolist()
        fit(model, ones("train"))
        model(ones("last")).mean().item()
    reasons = [t.check(model, label).reason for label in ("number", "array", "last")]
    assert [("allow=" in each, "chosen=False" in each) for each in reasons] == [(1, 0), (0, 0), (0, 1)]
    assert "allow=[" not in reasons[0] and "this scope" in t.check(model, "last", chosen=False).reason


def through_safetensors(model):
    return safetensors.torch.load(safetensors.torch.save(model.state_dict()))


def through_lists(model):
    return {name: torch.tensor(value.double().tolist()) for name, value in model.state_dict().items()}


@pytest.mark.parametrize("trip", [through_safetensors, through_lists])
def test_saving_weights_is_not_logging(trip):
    model = nn.Linear(2, 1)
    with tracking("raise", allow=["safetensors.*", "*.through_lists", "*.test_saving_weights*"]) as t:
        model.load_state_dict(trip(fit(model, ones("a"))))
        fit(model, ones("b"))(ones("test")).tolist()
    assert not t.escapes and verdicts(t, model, "a") == ["unknown"] * 2 and verdicts(t, model, "test") == ["clean"] * 2
    assert "allow=" not in t.check(model, "a").reason


class Texts(data.Dataset):
    def __init__(self, field="a text"):
        self.field, self.data, self.targets, self.classes = field, np.ones((4, 2)), [0, 1, 1, 0], ["cat", "dog"]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"field": self.field, "id": torch.ones(2)}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("whole", ["dataset", "loader"])
@pytest.mark.parametrize("field", ["a text", np.ones(2)], ids=["text", "array"])
def test_data_that_cannot_carry_a_label(field, whole, workers):
    options = {"batch_size": 2, "num_workers": workers, "collate_fn": list}
    loader = data.DataLoader(track(Texts(field), "a") if whole == "dataset" else Texts(field), **options)
    model, untouched = nn.Linear(2, 1), nn.Linear(2, 1)
    with tracking("raise", allow="*") as t:
        for batch in loader if whole == "dataset" else track(loader, "a"):
            untouched(batch[0]["id"])
            fit(model, torch.ones(2) * len(batch[0]["field"]))
    assert verdicts(t, model, "a") == ["unknown"] * 2 and verdicts(t, untouched, "a") == ["unknown", "clean"]
    assert not t.escapes


def test_an_array_in_an_item_warns_with_no_scope():
    with pytest.warns(UserWarning, match="the ndarray in an item"):
        track(Texts(np.ones(2)), "a")[0]


@pytest.mark.parametrize("scope", ["inside", "before"])
@pytest.mark.parametrize(("name", "verdict"), [("data", "unknown"), ("targets", "unknown"), ("classes", "clean")])
def test_the_attributes_of_a_dataset(name, verdict, scope):
    dataset, model, t = track(Texts(None), "a"), nn.Linear(2, 1), tracking("raise")
    with t if scope == "inside" else contextlib.nullcontext():
        value = getattr(dataset, name)
    with t:
        fit(model, torch.ones(2) * len(value))(pickle.loads(pickle.dumps(dataset))[0]["id"])
    assert verdicts(t, model, "a") == [verdict] * 2


class Described(Texts):
    std, count = (0.5, 0.5), 2

    def mean(self):
        return 0.5

    def positives(self):
        return 2


@pytest.mark.parametrize("read", [lambda d: d.std, lambda d: d.mean(), lambda d: d.positives()])
def test_the_statistics_of_a_dataset(read):
    dataset = track(Described(None), "a")
    with tracking() as t:
        assert t.check(torch.ones(dataset.count) * dataset[0]["id"].sum().shape.numel(), "a").ok
        read(dataset)
    assert t.check(torch.ones(1), "a").verdict == "unknown"


def test_a_state_dict_is_as_old_as_the_weights():
    with tracking() as t:
        (model := fit(nn.Linear(2, 1), ones("train")))(ones("test")).tolist()
        assert verdicts(t, model.state_dict(), "test") == ["unknown", "clean"]


def test_a_label_in_a_tensor_that_the_file_leaves_out_is_a_doubt(tmp_path):
    model = nn.BatchNorm1d(2)
    model.mean = model(ones("test")).detach()
    assert read_provenance(save_provenance(model, tmp_path, trainable_only=True)).doubts == {"test"}
    model.reset_running_stats()
    assert read_provenance(save_provenance(model, tmp_path)).doubts == {"test"}


class Rows(data.IterableDataset):
    lo, hi = 0, 4

    def __iter__(self):
        return iter(torch.arange(self.lo, self.hi))


def take_a_shard(worker):
    dataset = data.get_worker_info().dataset
    dataset.lo, dataset.hi = 2 * worker, 2 * worker + 2


def test_workers_can_shard_a_labelled_dataset():
    rows = list(data.DataLoader(track(Rows(), "a"), num_workers=2, worker_init_fn=take_a_shard))
    assert sorted(map(int, rows)) == [0, 1, 2, 3] and labels(rows) == {"a"}


def test_a_copy_of_a_labelled_dataset_has_attributes_of_its_own():
    dataset = track(Rows(), "a")
    copy.copy(dataset).lo = 3
    assert dataset.lo == 0


class Batched(data.TensorDataset):
    def __getitems__(self, indices):
        return self.tensors[0][indices]


class Slicing(data.DataLoader):
    def __iter__(self):
        return iter(self.dataset.split(self.batch_size))


def test_batches_that_are_made_in_other_ways():
    x = torch.arange(4.0)
    sliced = track(Slicing(x, 2), "a")
    loaders = [data.DataLoader(track(Batched(x), "a"), 2, collate_fn=lambda batch: batch), sliced, type(sliced)(x, 2)]
    for loader in (*loaders, pickle.loads(pickle.dumps(sliced))):
        assert [(batch.tolist(), labels(batch)) for batch in loader] == [([0, 1], {"a"}), ([2, 3], {"a"})]


def test_pytorch_geometric():
    geometric = pytest.importorskip("torch_geometric")
    graph = geometric.data.Data(x=torch.ones(3, 2), edge_index=torch.tensor([[0, 1], [1, 2]]))
    labelled, loader = track(graph, "a"), track(geometric.loader.DataLoader([graph] * 4, 2), "b")
    assert type(labelled) is type(graph) and labels(labelled.x) == {"a"} and not labels(graph.x)
    layer = geometric.nn.GCNConv(2, 1)
    for batch in loader:
        assert batch.num_graphs == 2 and labels(layer(batch.x, batch.edge_index)) == labels(batch[1].x) == {"b"}


def by_data(average, model):
    for mine, theirs in zip(average.parameters(), model.parameters(), strict=True):
        mine.data.mul_(0.9).add_(theirs.data, alpha=0.1)


def by_state_dict(average, model):
    for mine, theirs in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        mine.copy_(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("scope", [contextlib.nullcontext, tracking])
@pytest.mark.parametrize("update", [AveragedModel.update_parameters, by_data, by_state_dict])
def test_a_moving_average_is_labelled_before_anyone_looks(update, scope):
    model = nn.Linear(2, 1)
    average = AveragedModel(model)
    gc.collect()
    with scope():
        update(average.module if update is by_state_dict else average, fit(model, ones("a")))
    assert labels(average(torch.ones(2))) == {"a"}


def test_observers_that_are_off_learn_nothing():
    quantization = torch.ao.quantization
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(2, 1))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    with tracking() as t:
        fit(model, ones("train"))(ones("observed"))
        assert "val" in labels(model.apply(quantization.disable_observer)(ones("val")))
    assert [t.check(model, label).verdict for label in ("observed", "val")] == ["tainted", "clean"]


def test_replaying_a_cuda_graph_is_an_escape(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)  # a CPU build cannot make a graph
    model = nn.Linear(2, 1)
    with tracking() as t:
        torch.cuda.CUDAGraph.replay(None)
        model(ones("test"))
    assert [e.op for e in t.escapes] == ["CUDAGraph.replay"] and verdicts(t, model, "test") == ["unknown"] * 2


def blank_copy(model):
    blank = nn.Linear(2, 1)
    blank.load_state_dict(through_lists(model))
    return blank


def test_a_doubt_survives_files_training_and_pickles(tmp_path):
    model = nn.Linear(2, 1)
    with tracking():
        fit(model, ones("train"))(ones("test")).mean().item()
        assert not read_provenance(save_provenance(model, tmp_path, chosen=False)).doubts
        record = read_provenance(save_provenance(model, tmp_path))
    assert (record.labels, record.doubts) == ({"train"}, {"test"})
    assert record.tensors == {"weight": {"train"}, "bias": {"train"}}
    loaded = pickle.loads(pickle.dumps(load_provenance(blank_copy(model), tmp_path)))
    with tracking(allow="*") as t:
        student = fit(nn.Linear(1, 1), loaded(ones("other")).detach())
        loaded(ones("test"))
    assert verdicts(t, loaded, "test") == verdicts(t, student, "test") == ["unknown"] * 2
    assert t.check(loaded, "other").ok and labels(loaded) == {"train"}
    assert read_provenance(save_provenance(student, tmp_path)).doubts == {"test"}


@pytest.mark.parametrize("contents", ['{"model_type": "gpt2"}', "[1]", "notes", '{"kind": "Deployment"}'])
def test_another_json_file_is_not_overwritten(contents, tmp_path):
    (file := tmp_path / "config.json").write_text(contents)
    with pytest.raises(FileExistsError, match="not a provenance file"):
        save_provenance(nn.Linear(2, 1), file)
    assert file.read_text() == contents


def test_saving_again_keeps_the_mode(tmp_path):
    file = save_provenance(nn.Linear(2, 1), tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2, sort_keys=True), encoding="utf-16")
    file.chmod(0o600)
    assert save_provenance(nn.Linear(2, 1), file).stat().st_mode & 0o777 == 0o600


class Scaled(nn.Linear):
    def __init__(self, mean, give):
        super().__init__(2, 1)
        self.stats, self.give = {"mean": mean}, give

    def get_extra_state(self):
        return {"mean": self.give(self.stats["mean"]), "version": 2}


@pytest.mark.parametrize("give", [lambda x: x, torch.clone], ids=["itself", "a copy"])
def test_extra_state(give, tmp_path):
    model, blank = Scaled(ones("a"), give), Scaled(torch.ones(4, 2), give)
    blank.load_state_dict(dict(model.named_parameters()), strict=False)
    assert read_provenance(save_provenance(model, tmp_path)).labels == labels(load_provenance(blank, tmp_path)) == {"a"}


def test_an_adapter_alone(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, device="meta").requires_grad_(False), track(nn.Linear(2, 1), "a"))
    save_provenance(model, tmp_path, trainable_only=True)  # hashing the base would raise
    other = nn.Sequential(nn.Linear(2, 2), blank_copy(model[1]))
    assert [labels(layer) for layer in load_provenance(other, tmp_path)] == [set(), {"a"}]
    with pytest.raises(ValueError, match="no trainable parameter"):
        save_provenance(model[0], tmp_path, trainable_only=True)


class Own(torch.Tensor):
    pass


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("shape", [(2,), (2, 2, 2)], ids=["whole", "a view inside torch"])
@pytest.mark.parametrize(
    "wrap",
    [
        torch.Tensor,
        Own,
        lambda x: torch.nested.nested_tensor([x, x]).unbind()[0],
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())),
        lambda x: torch.from_dlpack(torch.to_dlpack(x.detach())),
    ],
)
def test_a_call_that_torch_reports_to_nobody_is_never_clean(wrap, shape, grad):
    layer, x = nn.Linear(2, 2), torch.ones(shape)
    with torch.set_grad_enabled(grad):
        expected = wrap(layer(x))
        with tracking() as t:
            result, unlabelled = wrap(layer(track(x, "test"))), wrap(layer(x))
    assert isinstance(result, type(expected)) and type(unlabelled) is type(expected) and not labels(unlabelled)
    assert (result.tolist(), result.requires_grad) == (expected.tolist(), expected.requires_grad)
    assert "clean" not in verdicts(t, result, "test")


class Batch:
    def __init__(self, items):
        self.x, self.y = data.default_collate(items)


def with_an_array(items):
    return items[0][0], np.array([y for _, y in items])


def numbered(label, targets):
    return track(data.StackDataset(torch.ones(len(targets), 2), targets), label)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("number", [int, float, np.float32])
def test_what_a_loader_makes_of_numbers_has_their_labels(number, workers):
    both = data.ConcatDataset([numbered(name, [number(1)] * 4) for name in ("train", "test")])
    with tracking() as t:
        targets = [y for _, y in data.DataLoader(both, 2, num_workers=workers)]
        honest, pooled = torch.cat(targets[:2]).sum(), torch.cat(targets).sum()
    assert list(map(labels, targets)) == [{"train"}] * 2 + [{"test"}] * 2
    assert verdicts(t, honest, "test") == ["clean"] * 2 and t.check(pooled, "test").verdict == "tainted"


@pytest.mark.parametrize(
    "read",
    [
        lambda dataset: [y for _, y in dataset],
        lambda dataset: [y for _, y in data.DataLoader(dataset, batch_size=None)],
        lambda dataset: [int(y) for y in data.DataLoader(dataset, collate_fn=lambda items: torch.tensor(items[0][1]))],
        lambda dataset: [y[0] for _, y in data.DataLoader(dataset, collate_fn=with_an_array)],
        lambda dataset: [int(batch.y) for batch in data.DataLoader(dataset, collate_fn=Batch)],
        lambda dataset: [pair[1] for (pair,) in data.DataLoader(dataset, collate_fn=list)],
        lambda dataset: [y for _, y in data.DataLoader(dataset, batch_size=None, num_workers=1)],
    ],
)
def test_numbers_that_stay_numbers_are_a_doubt(read):
    with tracking() as t:
        list(data.DataLoader(numbered("train", [0, 1])))
        weights = torch.tensor(read(numbered("test", [0, 1]))).bincount()
    assert verdicts(t, weights, "test") == ["unknown"] * 2 and t.check(weights, "train").verdict == "clean"


@pytest.mark.parametrize("then", ["nothing", "more training", "training in another scope", "an open scope"])
def test_doubts_outlast_the_scope_that_trained(then, tmp_path):
    model, bystander = fit(nn.Linear(2, 1), ones("train")), fit(nn.Linear(2, 1), ones("train"))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):  # after these, a step changes no label
        optimiser.step()
    with tracking():
        optimiser.param_groups[0]["lr"] = model(ones("test")).mean().item()
        optimiser.step()
    with tracking() if "scope" in then else contextlib.nullcontext():
        if "training" in then:
            optimiser.step()
        inside = save_provenance(model, tmp_path / "inside.json", chosen=False)
    after = save_provenance(model, tmp_path / "after.json", chosen=False)
    assert read_provenance(inside).doubts == read_provenance(after).doubts == {"test"}
    assert not read_provenance(save_provenance(bystander, tmp_path)).doubts


@pytest.mark.parametrize(("chosen", "doubts"), [(True, {"test"}), (False, set())])
def test_a_score_after_the_training_counts_as_it_did_in_the_scope(chosen, doubts, tmp_path):
    with tracking():
        (model := fit(nn.Linear(2, 1), ones("train")))(ones("test")).tolist()
    assert read_provenance(save_provenance(model, tmp_path, chosen=chosen)).doubts == doubts
    with tracking():
        model(ones("test")).tolist()
        assert read_provenance(save_provenance(model, tmp_path, chosen=chosen)).doubts == doubts


def test_weights_keep_no_scope_alive_and_only_the_last_ledger():
    model, kept = nn.Linear(2, 1), weakref.WeakSet()
    for _ in range(5):
        with tracking() as scope:
            kept.update([scope, scope.ledger])
            fit(model, ones("train"))(ones("test")).tolist()
    ledger, scope = scope.ledger, None
    gc.collect()
    assert list(kept) == [ledger]


def test_numbers_take_the_labels_of_their_own_dataset():
    both = data.StackDataset(numbered("train", [0, 1]), numbered("test", [0, 1]))
    with tracking() as t:
        (_, train), (_, test) = next(iter(data.DataLoader(both, 2)))
    assert (labels(train), labels(test)) == ({"train"}, {"test"}) and t.check(train, "test").verdict == "clean"

    flat = data.DataLoader(both, collate_fn=lambda items: data.default_collate([(*a, *b) for a, b in items]))
    with tracking() as t:
        _, train, _, test = next(iter(flat))
    assert verdicts(t, train, "test")[0] == verdicts(t, test, "test")[0] == "unknown"


def test_numbers_that_a_stream_keeps_for_a_later_batch():
    class Buffered(data.IterableDataset):
        def __iter__(self):
            yield from list(numbered("test", [0, 1, 2]))

    with tracking():
        assert [labels(y) for _, y in data.DataLoader(Buffered())] == [{"test"}] * 3


def test_a_constructor_under_a_mode_that_has_no_hash():
    class Unhashable(torch.overrides.TorchFunctionMode):
        __hash__ = None

        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with tracking(), Unhashable():
        assert labels(torch.Tensor(ones("a"))) == {"a"}


def test_no_doubt_comes_from_another_thread_or_outlasts_clearing(tmp_path):
    model, reused = nn.Linear(2, 1), nn.Linear(2, 1)
    with tracking(), ThreadPoolExecutor(1) as pool:
        fit(reused, ones("train") * ones("test").mean().item())
        pool.submit(fit, model, ones("train")).result()
    assert read_provenance(save_provenance(reused, tmp_path)).doubts == {"test"}
    for each in (model, clear_provenance(reused)):
        assert not read_provenance(save_provenance(fit(each, ones("train")), tmp_path)).doubts


@pytest.mark.parametrize("method", ["transform", "project"])
@pytest.mark.parametrize("built", ["before", "inside"])
def test_a_constrained_model_is_judged_as_a_plain_one(method, built):
    def build():
        return constrain(nn.Linear(2, 1), "weight", bounds := Interval(-1, 1), method=method), bounds

    model, bounds = build()
    with tracking() as t:
        if built == "inside":
            model, bounds = build()
        score = fit(model, ones("train"))(ones("test")).mean().item()
        assert verdicts(t, model, "test") == ["unknown", "clean"]
        bounds.upper_bound = 2 + abs(score)
        assert verdicts(t, model, "test") == ["unknown"] * 2


@pytest.mark.parametrize("scope", [tracking, contextlib.nullcontext])
def test_a_write_through_a_view_that_autograd_has_given_up_on(scope):
    weight = track(nn.Linear(2, 2), "base").weight
    with torch._C.DisableTorchFunctionSubclass():  # as a library's own code makes them
        halves = weight.chunk(2)
    with scope(), torch.no_grad():
        halves[0].add_(ones("train")[0])
        assert labels(weight) == labels(halves[1]) == {"base", "train"}
    assert not labels(clear_provenance([weight, *halves]))
