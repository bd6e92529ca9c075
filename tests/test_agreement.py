"""The parts share one walker, one patch and one report, so they must agree."""

import json
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import tensorkit
from tensorkit import audit, clear_provenance, find_syncs, get_provenance, opaque, probe, track_provenance, tracking
from tensorkit.base.patches import live_targets


@dataclass(slots=True)
class Slotted:
    value: object


HOLDERS = {
    "an attribute": lambda x: x,
    "a dict": lambda x: {"mean": x},
    "a list in a tuple": lambda x: ([x],),
    "a deque": lambda x: deque([x]),
    "an object": lambda x: SimpleNamespace(inner=SimpleNamespace(mean=x)),
    "slots": Slotted,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_every_reader_sees_into_the_same_places(hold):
    model = nn.Sequential(nn.Linear(2, 1))
    with tracking() as scope:
        model[0].stats = hold(track_provenance(torch.ones(2), "a") * 2)
    assert get_provenance(model) == {"a"} and scope.check(model, "a").verdict == "tainted"
    assert get_provenance(opaque(lambda m: torch.ones(1))(model)) == {"a"}
    clear_provenance(model)
    assert get_provenance(model) == set() and scope.check(model, "a").verdict == "clean"


def test_an_optimiser_is_cleared():
    model = nn.Linear(2, 1)
    optimiser = torch.optim.Adam(model.parameters())
    model(track_provenance(torch.ones(2), "a")).backward()
    optimiser.step()
    assert get_provenance(optimiser) == {"a"}
    assert clear_provenance(optimiser) is optimiser and not get_provenance(optimiser)
    assert {type(value) for state in optimiser.state.values() for value in state.values()} == {torch.Tensor}


def reports(leaks):
    x = torch.randn(8, 3)
    looked = probe(lambda x: (x.flip(0) if leaks else x).cumsum(0), x, dim=0, expect="causal")
    return looked, audit(lambda rows: (rows if leaks else rows[:6]).mean(0), x, [6, 7])


@pytest.mark.parametrize("leaks", [True, False])
def test_asserting_a_report_fails_on_a_leak(leaks):
    for report in reports(leaks):
        assert bool(report) is report.ok is (not leaks)


def test_every_report_is_plain_json():
    with tracking(history=True) as scope:
        y = track_provenance(torch.ones(()), ("row", 1)) * 2
        y.item()
    for report in (*reports(True), *reports(False), scope.check(y, ("row", 1)), scope.check(torch.ones(1), "b")):
        data = report.to_dict()
        assert json.loads(json.dumps(data, allow_nan=False)) == data
        assert (data["verdict"], data["reason"], data["ok"]) == (report.verdict, report.reason, report.ok)


def test_why_takes_a_set_as_check_does():
    with tracking(history=True) as scope:
        y = track_provenance(torch.ones(2), "a").sin()
    assert [step.op for step in scope.why(y, {"a", "b"})] == [step.op for step in scope.why(y, "a")] == ["sin"]


def test_the_repr_of_an_audit_runs_nothing():
    fit = mock.Mock(side_effect=lambda rows: rows.mean(0))
    report = audit(lambda rows: fit(rows), torch.randn(8, 3), [6, 7])
    calls = fit.call_count
    assert repr(report).startswith("violated") and fit.call_count == calls


def test_scopes_and_opaque_functions_say_what_they_are():
    def step(): ...

    for thing in (tracking(), find_syncs(), tensorkit.forbid_syncs(), tensorkit.allow_syncs(), opaque(step)):
        assert "0x" not in repr(thing)
    assert repr(tracking(history=True)).startswith("tracking(") and repr(opaque(step)).endswith(".step)")


def test_escapes_and_steps_print_as_tables():
    with tracking(history=True) as scope:
        y = track_provenance(torch.ones(()), "<b>") * 2
        y.item()
    assert repr(scope.escapes).split()[:4] == ["where", "op", "count", "labels"]
    assert repr(scope.why(y, "<b>")).split()[:2] == ["where", "op"]
    assert "&lt;b&gt;" in scope.escapes._repr_html_()


def test_a_mock_that_outlives_a_scope_leaves_nothing_of_ours_active():
    original, before = torch.cuda.synchronize, live_targets()
    patcher = mock.patch("torch.cuda.synchronize")
    with find_syncs():
        theirs = patcher.start()
    assert torch.cuda.synchronize is theirs
    patcher.stop()
    assert live_targets() == before
    if not torch.cuda.is_available():
        with pytest.raises((AssertionError, RuntimeError)):  # torch's own answer
            torch.cuda.synchronize()
    assert torch.cuda.synchronize is original
