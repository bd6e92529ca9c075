"""Each rule has a source and a case, and following its remedy removes the sync."""

import ast
import linecache
import re

import pytest
import torch
import torch.nn.functional as F
from sync_cases import CASES, DATA, NO_SYNC
from torch.utils._pytree import tree_map_only

from tensorkit import allow_syncs, find_syncs
from tensorkit.syncs.remedies import CHECKPOINTS, TORCH_CALLS, TORCH_SETTINGS
from tensorkit.syncs.rules import RULES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.syncs[:60])


def prepared(code, setup):
    """Run the setup, and return a function that runs `code` and gives the value of its last expression."""
    if "_grouped_mm" in code and torch.__version__ < "2.9":
        pytest.skip("this torch has no grouped product in float32")
    names, body = {"__name__": "case"}, ast.parse(code).body
    exec(compile(DATA + setup, "case.py", "exec"), names)
    last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None, lineno=1, col_offset=0)

    def run():
        linecache.cache["case.py"] = 0, None, code.splitlines(True), "case.py"  # some advice reads the line
        exec(compile(ast.Module(body, []), "case.py", "exec"), names)
        return eval(compile(ast.Expression(last), "case.py", "eval"), names)

    return run


def outcome(code, setup=""):
    """The findings for `code`, and its value on the host."""
    torch.distributions.Distribution.set_default_validate_args(True)
    with find_syncs(pretend_gpu=True, strict=True) as found:
        with allow_syncs():
            run = prepared(code, setup)
        value = run()
        with allow_syncs():
            return found, tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), value)


def total(found):
    return sum(sync.count for sync in found)


@each_case
def test_the_remedy_is_given_and_removes_the_sync(case):
    (before, value), (after, new_value) = outcome(case.syncs, case.setup), outcome(case.follows, case.setup)
    assert before and all(sync.filename == "case.py" and case.remedy in sync.remedy for sync in before), before
    assert total(after) == case.left < total(before), after
    if value is not None and new_value is not None:
        torch.testing.assert_close(new_value, value, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("code", NO_SYNC)
def test_a_near_miss_is_not_reported(code):
    assert not outcome(code, NO_SYNC[code])[0]


def test_each_rule_and_each_advice_has_a_case():
    rows = RULES + TORCH_SETTINGS + TORCH_CALLS
    remedies = {row.remedy for row in rows}
    assert len(remedies) == len(rows), "a rule is known by its remedy, so no two may share one"
    missing = remedies - {sync.remedy for case in CASES for sync in outcome(case.syncs, case.setup)[0]}
    missing -= {"index with torch.triu_indices"} if torch.__version__ >= "2.14" else set()
    assert all("allow_syncs()" in remedy for remedy in missing), missing  # the next test follows those


@pytest.mark.parametrize("code", ["torch.save(x, io.BytesIO())", "nn.Linear(2, 2).cuda()"])
def test_a_sync_that_is_meant_can_be_allowed(code):
    (sync,) = outcome(code)[0]
    assert "under allow_syncs()" in sync.remedy and ("checkpoint" in sync.remedy) == (
        f"torch.serialization.{sync.op}" in CHECKPOINTS
    )
    assert not outcome(f"with allow_syncs(): {code}", "from tensorkit import allow_syncs")[0]


def test_each_rule_names_its_source():
    assert [rule.names for rule in RULES if not re.fullmatch(r"[\w/]+\.(cpp|cu|h|py)", rule.source)] == []


def exists(name):
    kind, _, rest = name.partition(".")
    if kind != "aten":
        return any(hasattr(home, name) for home in (torch, torch.Tensor, torch.cuda, F, torch._C._functions))
    operator, _, overload = rest.partition(".")
    return hasattr(torch.ops.aten, operator) and hasattr(getattr(torch.ops.aten, operator), overload or "op")


def test_each_name_in_a_rule_is_one_of_torchs():
    unknown = {name for rule in RULES for name in rule.names.split() if not exists(name)}
    lacked = {"aten._grouped_mm": torch.__version__ < "2.8", "aten.cholesky": torch.__version__ >= "2.14"}
    assert [name for name in unknown if not lacked.get(name)] == []


def test_a_step_count_on_the_gpu_costs_syncs_for_each_parameter():
    setup = next(case.setup for case in CASES if case.syncs == "on_gpu.step()")
    whole, half = "on_gpu.step()", "model[0].bias.grad = None; on_gpu.step()"
    assert total(outcome(whole, setup)[0]) == 2 * total(outcome(half, setup)[0]) > 0


@pytest.fixture
def cuda_count(device, own_count):
    """How often torch's debug mode warns of some code, on its second run: libraries may sync as they start up."""
    if device != "cuda":
        pytest.skip("these syncs are inside CUDA's kernels")

    def count(code, setup):
        if "bfloat16" in code and torch.cuda.get_device_capability() < (9, 0):
            pytest.skip("this GPU has no grouped kernel")
        torch.distributions.Distribution.set_default_validate_args(True)
        prepared(code, setup)()
        return own_count(prepared(code, setup))

    return count


def waits_for_the_queue(run):
    """Whether a kernel that was queued before `run`, and spins for about a second, has ended by its return."""
    torch.cuda._sleep(2 * 10**9)
    (ended := torch.cuda.Event()).record()
    run()
    return ended.query()


@pytest.mark.accelerator
@each_case
def test_cuda_agrees_with_the_case(case, cuda_count):
    before = cuda_count(case.syncs, case.setup)
    if not case.is_heard:
        assert before or waits_for_the_queue(prepared(case.syncs, case.setup))
    after = cuda_count(case.follows, case.setup)
    assert bool(after) == bool(case.left) and (after < before or not case.is_heard)


@pytest.mark.accelerator
@pytest.mark.parametrize("code", NO_SYNC)
def test_cuda_agrees_with_the_near_miss(code, cuda_count):
    assert cuda_count(code, NO_SYNC[code]) == 0
