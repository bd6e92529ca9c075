"""The rules that keep the package in shape."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import tensorkit

PACKAGE = Path(tensorkit.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in PACKAGE.glob("*/[!_]*.py")
}


def imported_by(module):
    part = module.split(".")[0]
    imports = [node for node in ast.walk(ast.parse(MODULES[module])) if isinstance(node, ast.ImportFrom)]
    found = set()
    for node in (node for node in imports if node.level):
        source = f"{part}.{node.module}" if node.level == 1 else node.module
        found |= {source} if "." in source else {f"{source}.{alias.name}" for alias in node.names}
    return found


@pytest.mark.parametrize("module", MODULES)
def test_parts_do_not_import_each_other(module):
    part = module.split(".")[0]
    allowed = {part, "base", "provenance"} if part == "analysis" else {part, "base"}
    assert {name.split(".")[0] for name in imported_by(module)} <= allowed


def test_imports_have_no_cycle():
    order = graphlib.TopologicalSorter({module: imported_by(module) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


@pytest.mark.parametrize("module", sorted(set(MODULES) - {"base.private"}))
def test_private_torch_apis_are_named_in_one_module(module):
    private = r"(?<!\")\btorch(\.\w+)*\._[a-zA-Z]|\._(version|base|buffers|parameters|modules|values)\b"
    assert not re.search(private, MODULES[module])


def test_no_module_shares_a_public_name():
    assert not {name for module in MODULES for name in module.split(".")} & set(tensorkit.__all__)


def test_importing_patches_nothing_and_needs_no_optional_library(run_python):
    printed = run_python("""
        import sys
        import torch
        from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

        owners = [torch, torch.Tensor, torch.nn.Module, torch.autograd, torch._functorch.vmap]
        before = [dict(vars(owner)) for owner in owners]
        import tensorkit

        changed = [k for owner, old in zip(owners, before) for k in old if vars(owner)[k] is not old[k]]
        optional = "pandas polars pyarrow scipy PIL pyro gpytorch matplotlib nbdev fastcore torch._dynamo"
        print(changed, list(hooks), [name for name in optional.split() if name in sys.modules])
    """)
    assert printed == "[] [] []"
