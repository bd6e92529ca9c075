"""A name that torch has dropped breaks the features that need it, with one error, and no other feature."""

import ast
import importlib
import pkgutil
from pathlib import Path

import pytest
import torch

import tensorkit
from tensorkit.base import features, torch_internals

USES = """
    import tensorkit as tk
    from tensorkit.base.patches import live_targets

    def cached():
        with tk.cached():
            tk.constrain(torch.nn.Linear(1, 1), "bias", tk.Interval(-9, 9)).bias

    def tracking():
        with tk.tracking():
            pass

    def syncs():
        with tk.find_syncs():
            torch.ones(1).item()

    uses = dict(
        tensor=lambda: tk.tensor([[1, 2]]),
        constrain=lambda: tk.constrain(torch.nn.Linear(1, 1), "bias", tk.Interval(-9, 9))(torch.ones(1)),
        cached=cached,
        labels=lambda: tk.track_provenance(torch.ones(1), "a") + 1,
        tracking=tracking,
        syncs=syncs,
    )
    for name, use in uses.items():
        before = live_targets()
        try:
            use()
        except RuntimeError as error:
            assert torch.__version__ in str(error) and live_targets() == before, error
            print(name, end=" ")
"""


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("torch._C._is_any_autocast_enabled", "cached"),
        ("torch._C._storage_Use_Count", "labels tracking"),
        pytest.param("torch._functorch.vmap._remove_batch_dim", "tracking", marks=pytest.mark.slow),
        pytest.param("torch._C._dispatch_keyset_full_after", "syncs", marks=pytest.mark.slow),
    ],
)
def test_only_the_features_that_need_a_name_fail_without_it(run_python, name, broken):
    assert run_python(f"\n    import torch, torch._dynamo\n    del {name}\n{USES}") == broken


def test_a_changed_compiler_still_compiles_what_has_no_label(run_python):
    code = """
    import torch, torch._dynamo, tensorkit as tk
    from tensorkit.base import torch_internals
    torch_internals.HAS_MODES += "_renamed"
    labelled = tk.track_provenance(torch.ones(1), "a")
    double = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)
    print(double(torch.ones(1)).item())
    try:
        double(labelled)
    except RuntimeError as error:
        print(error)
    """
    printed = run_python(code)
    assert printed.startswith("2.0") and "torch.compile on labelled tensors needs" in printed
    assert torch.__version__ in printed


def test_this_torch_has_all_that_each_feature_needs():
    for module in pkgutil.walk_packages(tensorkit.__path__, "tensorkit."):
        importlib.import_module(module.name)
    known = [each for each in vars(features).values() if isinstance(each, features.Feature)]
    assert [each.name for each in known if not each.needs] == []
    assert [name for each in known for name in each.needs if not features.exists(name)] == []


def test_no_private_name_of_torch_is_reached_by_an_attribute():
    nodes = ast.walk(ast.parse(Path(torch_internals.__file__).read_text(encoding="utf-8")))
    chains = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    assert [each for each in chains if each.startswith("torch._") and not each.startswith("torch.__")] == []
