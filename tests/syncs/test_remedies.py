"""A sync inside a library names the library's own setting, and that setting removes it."""

import json

import pytest
import torch
from torch_geometric import nn as geometric
from torch_geometric import utils
from torchmetrics import MeanMetric
from torchmetrics.classification import BinaryAccuracy

from tensorkit import allow_syncs, find_syncs
from tensorkit.syncs.remedies import LIBRARY_SETTINGS


def findings(call):
    """The findings for a call on four nodes, the graph of each, and some edges."""
    with find_syncs(pretend_gpu=True) as found:
        with allow_syncs():
            data = [
                each.cuda() for each in (torch.rand(4, 2), torch.tensor([0, 0, 1, 1]), torch.tensor([[0, 1], [1, 3]]))
            ]
        call(*data)
    return [sync for sync in found if sync.filename != __file__]


SIZES = {
    "pool": ("size", lambda x, batch, edges, **size: geometric.global_mean_pool(x, batch, **size)),
    "scatter": ("dim_size", lambda x, batch, edges, **size: utils.scatter(x, batch, **size)),
    "aggregation": ("dim_size", lambda x, batch, edges, **size: geometric.SumAggregation()(x, batch, **size)),
    "norm": ("batch_size", lambda x, batch, edges, **size: geometric.LayerNorm(2, affine=False)(x, batch, **size)),
    "degree": ("num_nodes", lambda x, batch, edges, **size: utils.degree(edges[0], **size)),
    "loops": ("num_nodes", lambda x, batch, edges, **size: utils.add_self_loops(edges, **size)),
    "one_hot": ("num_classes", lambda x, batch, edges, **size: utils.one_hot(batch, **size)),
    "mask": ("size", lambda x, batch, edges, **size: utils.mask.index_to_mask(batch, **size)),
}


@pytest.mark.parametrize(("name", "call"), SIZES.values(), ids=SIZES)
def test_pytorch_geometric_is_told_the_size(name, call):
    before, after = findings(call), findings(lambda *data: call(*data, **{name: 4}))
    assert f"inside torch_geometric: pass {name}=; or" in before[0].remedy and before[0].via[0] == __file__
    assert after == before[1:]


def test_no_size_is_advised_for_a_layer_that_takes_none():
    found = findings(lambda x, batch, edges: geometric.TopKPooling(2).cuda()(x, edges, batch=batch))
    assert found and all("torch_geometric: to accept it" in sync.remedy for sync in found)


def test_the_advice_to_allow_a_function_works():
    x, batch = torch.ones(4, 2), torch.tensor([0, 0, 1, 1])
    with find_syncs(x, batch) as found:
        geometric.global_mean_pool(x, batch)
    with find_syncs(x, batch, **eval(f"dict({found[0].remedy.rpartition('pass ')[2]})")) as found:
        geometric.global_mean_pool(x, batch)
    assert not found


METRICS = {
    "validate_args=False": lambda x, batch, _, **options: BinaryAccuracy(**options).cuda().update(batch, batch),
    'nan_strategy="disable"': lambda x, batch, _, **options: MeanMetric(**options).cuda().update(x, x),
}


@pytest.mark.parametrize("setting", METRICS)
def test_a_metric_is_told_not_to_check(setting):
    before = findings(METRICS[setting])
    after = findings(lambda *data: METRICS[setting](*data, **eval(f"dict({setting})")))
    advised = [sync for sync in before if setting in sync.remedy]
    assert advised and after == [sync for sync in before if sync not in advised]


# transformers and Accelerate remember whether there is a GPU, so each run has a process of its own.
REPORT = """
import json, torch
from tensorkit import find_syncs

def report(run, *arguments, **options):
    with find_syncs(pretend_gpu=True) as found:
        run(*arguments, **options)
    print("found", json.dumps([(sync.remedy, sync.count, sync.via and sync.via[0]) for sync in found]))
"""
TRAINER = """
def train(**options):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=8, bos_token_id=0, eos_token_id=0))
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 24
    arguments = TrainingArguments("out", max_steps=3, save_strategy="no", report_to=[], disable_tqdm=True, **options)
    Trainer(model, arguments, train_dataset=rows).train()

report(train)
report(train, logging_nan_inf_filter=False)
report(train, accelerator_config={"non_blocking": True})
"""
ACCELERATE = """
def loop(is_followed):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(non_blocking=is_followed))
    list(accelerator.prepare(torch.utils.data.DataLoader(torch.ones(3, 2), pin_memory=is_followed)))

report(loop, False)
report(loop, True)
"""


def reports(printed):
    return [json.loads(line[6:]) for line in printed.splitlines() if line.startswith("found ")]


def check_followed(before, after, setting):
    """The rows that name `setting` ran in each step, came from the user's script, and are the only ones to go."""
    advised = [row for row in before if setting in row[0]]
    assert advised and all(count >= 3 and via.endswith("script.py") for _, count, via in advised)
    assert after == [row for row in before if row not in advised]


def test_the_trainers_settings(run_python):
    usual, unfiltered, non_blocking = reports(run_python(REPORT + TRAINER))
    check_followed(usual, unfiltered, "logging_nan_inf_filter=False")
    check_followed(usual, non_blocking, 'accelerator_config={"non_blocking": True}')


def test_accelerates_setting(run_python):
    check_followed(*reports(run_python(REPORT + ACCELERATE)), "DataLoaderConfiguration(non_blocking=True)")


def test_each_setting_of_a_library_is_followed_above():
    followed = [*METRICS, "logging_nan_inf_filter=False", "accelerator_config=", "DataLoaderConfiguration("]
    assert all(any(setting in row.remedy for setting in followed) for row in LIBRARY_SETTINGS)
