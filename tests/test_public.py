"""Programs keep working: a later release may add to these signatures, and may change nothing in them."""

import inspect
import re

import pytest
import torch
from torch import nn

import tensorkit
from tensorkit import Interval, bounds_report, constrain, dependencies, find_syncs, probe, track_provenance, tracking
from tensorkit.cli.main import main

SIGNATURES = {
    "tensor": "(data, *rest, dtype=None, device=None, requires_grad=None, pin_memory=False, copy=None)",
    "ProvenanceTensor": "(data, provenance=frozenset())",
    "track_provenance": "(x, labels)",
    "get_provenance": "(x)",
    "detach_provenance": "(x)",
    "clear_provenance": "(module_or_tensor)",
    "gather_provenance": "(x, group=None)",
    "tracking": "(on_escape='record', history=False)",
    "tracking.why": "(self, x, label)",
    "patch_pyro": "()",
    "Interval": "(lower_bound, upper_bound, transform=sigmoid, inv_transform=None, initial_value=None)",
    "Interval.transform": "(self, tensor)",
    "Interval.inverse_transform": "(self, transformed_tensor)",
    "Interval.check": "(self, tensor)",
    "Interval.check_raw": "(self, tensor)",
    "Interval.intersect": "(self, other)",
    "Interval.log_abs_det_jacobian": "(self, raw)",
    "Interval.as_transform": "(self)",
    "GreaterThan": "(lower_bound, transform=softplus, inv_transform=None, initial_value=None)",
    "LessThan": "(upper_bound, transform=softplus, inv_transform=None, initial_value=None)",
    "Positive": "(transform=softplus, inv_transform=None, initial_value=None)",
    "Bounds": "(lower_bound, upper_bound, *, initial_value=None)",
    "constrain": "(module, name, constraint)",
    "unconstrain": "(module, name)",
    "cached": "(function=None, /)",
    "bounds_report": "(module, near=0.02)",
    "find_syncs": "(*on_gpu)",
    "forbid_syncs": "(*on_gpu)",
    "allow_syncs": "()",
    "dependencies": "(fn, /, *args, **kwargs)",
    "mark": "(name, value)",
    "probe": "(fn, x, /, *, dim, expect, out_dim=None, args=(), kwargs=None, select=None, randomize=False)",
}
# Those above are of 0.1.0. These are what 0.2.0 added, and are pinned in the same way.
EXTENDED = {
    "audit": "(fit, data, held_out, *, groups=None)",
    "probe": "(fn, x, /, *, dim, expect, out_dim=None, args=(), kwargs=None, select=None, randomize=False, mask=None)",
    "tensor": (
        "(data, *rest, dtype=None, device=None, requires_grad=None, pin_memory=False, copy=None,"
        " pad=None, pad_side='right')"
    ),
    "collate": "(samples, *, pad=None, pad_side='right', floats=None, device=None, pin_memory=False)",
    "tracking": "(on_escape='record', history=False, *, allow=())",
    "find_syncs": "(*on_gpu, allow=(), strict=False)",
    "forbid_syncs": "(*on_gpu, allow=(), strict=False)",
    "tracking.check": "(self, x, label, *, timeout=20.0)",
    "constrain": "(module, name, constraint, *, method='transform')",
    "opaque": "(fn, *, reads=(), writes=())",
    "save_provenance": "(model, path, *, timeout=20.0)",
    "load_provenance": "(model, path, strict=True)",
}
# And these are what 0.3.0 added.
ADDED_IN_0_3 = {
    "tracking.check": "(self, x, label, *, timeout=20.0, chosen=True)",
    "save_provenance": "(model, path, *, timeout=20.0, trainable_only=False, chosen=True)",
    "read_provenance": "(path)",
    "collate": (
        "(samples, *, pad=None, pad_side='right', floats=None, device=None, pin_memory=False,"
        " keep=(), pad_multiple=None)"
    ),
    "audit_script": "(path, *args)",
    "find_syncs": "(*on_gpu, allow=(), strict=False, pretend_gpu=False)",
    "forbid_syncs": "(*on_gpu, allow=(), strict=False, pretend_gpu=False)",
    "track_trainer": "(trainer, train='train', evaluation='evaluation', by=None)",
}
ADDED_IN_0_4 = {"pretend_gpu": "()"}
PINNED = SIGNATURES | EXTENDED | ADDED_IN_0_3 | ADDED_IN_0_4
ERRORS = {"EscapeError": RuntimeError, "SyncError": RuntimeError}


class Named(str):
    __repr__ = str.__str__


def bare(parameter):
    is_function = inspect.isroutine(parameter.default)
    default = Named(parameter.default.__name__) if is_function else parameter.default
    return parameter.replace(annotation=parameter.empty, default=default)


def test_the_public_names():
    assert set(tensorkit.__all__) == {name.split(".")[0] for name in PINNED} | set(ERRORS)
    assert all(issubclass(getattr(tensorkit, name), base) for name, base in ERRORS.items())


def parameters_of(name):
    symbol = tensorkit
    for part in name.split("."):
        symbol = getattr(symbol, part)
    return list(map(bare, inspect.signature(symbol).parameters.values()))


@pytest.mark.parametrize("name", PINNED)
def test_signature(name):
    assert str(inspect.Signature(parameters_of(name))) == PINNED[name]


@pytest.mark.parametrize(("name", "released"), [*SIGNATURES.items(), *EXTENDED.items(), *ADDED_IN_0_3.items()])
def test_a_released_signature_has_gained_only_optional_keywords(name, released):
    def is_added(p):
        return p.kind is p.KEYWORD_ONLY and p.default is not p.empty and f"{p.name}=" not in released

    assert str(inspect.Signature([p for p in parameters_of(name) if not is_added(p)])) == released


def test_what_reports_offer():
    x, line = track_provenance(torch.ones(1), "x"), constrain(nn.Linear(1, 1), "bias", Interval(-1, 1))
    with tracking(history=True) as scope, find_syncs() as syncs:
        doubled = 2 * x
        doubled.item()
    offers = [
        (scope.escapes[0], "op labels filename lineno count"),
        (scope.why(doubled, "x")[0], "op filename lineno"),
        (scope.check(doubled, "x"), "verdict steps escapes"),
        (syncs[0], "op filename lineno count remedy"),
        (bounds_report(line)[0], "name value lower upper at_bound"),
        (Interval(0, 1), "lower_bound upper_bound enforced initial_value"),
        (dependencies(line, x), "sources unused escapes to_dot to_mermaid"),
        (probe(line, x, dim=0, expect="causal"), "verdict reason matrix witness first_module replay plot"),
        (syncs[0], "via"),
        (tensorkit.audit(torch.sum, torch.rand(9), [0]), "verdict reason columns first_line shared_rows shared_groups"),
    ]
    assert [name for report, names in offers for name in names.split() if not hasattr(report, name)] == []


def test_what_the_reports_of_0_3_offer(tmp_path):
    x, line = track_provenance(torch.ones(1), "x"), nn.Linear(1, 1)
    with tracking() as scope:
        check = scope.check(x, "x")
    tensorkit.save_provenance(line, tmp_path)
    reports = check, probe(line, x, dim=0, expect="causal"), tensorkit.audit(torch.sum, torch.rand(9), [0])
    offers = [
        *((report, "verdict reason ok to_dict") for report in reports),
        (tensorkit.read_provenance(tmp_path), "labels doubts tensors"),
        (dependencies(line, x), "zero_gradient"),
    ]
    assert [name for report, names in offers for name in names.split() if not hasattr(report, name)] == []


COMMAND_LINES = [
    "syncs --steps 3 --allow a.* --allow b.* --strict --json train.py --lr 0.1",
    "track --steps 3 --allow a.* --held-out val --held-out test --json train.py --lr 0.1",
    "audit --json analysis.ipynb --fast",
    "seen --json runs id=7",
    "seen runs",
    "syncs --baseline syncs.json --update-baseline --keep-files train.py",
    "track --pretend-gpu train.py",
]


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_a_released_command_line_gets_as_far_as_its_file(line, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(line.split()) == 2 and re.search("No such file|no folder", capfd.readouterr().err)
