"""The rules that keep the package in shape."""

import ast
import graphlib
import importlib
import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

import tensorkit
from tensorkit.base.patches import PATCHES
from tensorkit.trainers.hugging_face import PRIVATE

PACKAGE = Path(tensorkit.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in PACKAGE.glob("*/**/[!_]*.py")
}


def imported_by(module):
    imports = [node for node in ast.walk(ast.parse(MODULES[module])) if isinstance(node, ast.ImportFrom)]
    found = set()
    for node in imports:
        source = ".".join([*module.split(".")[: -node.level], node.module or ""]) if node.level else node.module
        if node.level or source.startswith("tensorkit."):
            source = source.removeprefix("tensorkit.").strip(".")
            found |= {source} if source in MODULES else {f"{source}.{alias.name}" for alias in node.names}
    return found


@pytest.mark.parametrize("module", MODULES)
def test_parts_do_not_import_each_other(module):
    part = module.split(".")[0]
    others = {"analysis": "provenance", "trainers": "provenance", "cli": "analysis provenance syncs trainers"}
    allowed = {part, "base", *others.get(part, "").split()}
    assert {name.split(".")[0] for name in imported_by(module)} <= allowed


def test_imports_have_no_cycle():
    order = graphlib.TopologicalSorter({module: imported_by(module) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def test_each_stage_of_the_constructor_imports_only_earlier_ones():
    stages = [
        "dtypes allocation errors request",
        "columns sources",
        "scalars shapes plans traversal",
        "merging casts blocks padding filling fast_lists",
        "placement",
        "stages constructor fields batcher batching",
    ]
    order = [f"construct.{name}" for stage in stages for name in stage.split()]
    assert set(order) == {module for module in MODULES if module.startswith("construct.")}
    for position, module in enumerate(order):
        assert imported_by(module).isdisjoint(order[position:]), module


def test_each_layer_of_provenance_imports_only_earlier_ones():
    layers = ["state", "following", "one_op", "reading"]

    def height(module):
        _, *folder, _ = module.split(".")
        return layers.index(folder[0]) if folder else len(layers)

    for module in (name for name in MODULES if name.startswith("provenance.")):
        below = [name for name in imported_by(module) if name.startswith("provenance.")]
        assert all(height(name) <= height(module) for name in below), module


def test_only_state_and_the_fast_path_know_how_a_label_is_carried():
    def knows(module):
        # A constrained module and its values change class for reasons of their own.
        words = "_tag|_origin|plain_class" + ("" if module.startswith("constraints.") else "|__class__")
        return re.search(rf"""[."']({words})\b""", MODULES[module])

    outside = {module for module in filter(knows, MODULES) if not module.startswith("provenance.state.")}
    assert outside == {"provenance.following.fast_path"}


def test_no_two_classes_share_a_name():
    names = Counter(name for source in MODULES.values() for name in re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("sign", "home"),
    [
        (r"^    lineno: int", "base.frames"),
        (r"new_class\(|\btype\([^()]+, \(", "base.subclasses"),
        (r"def walk\(", "base.walking"),
    ],
)
def test_there_is_one_of_each(sign, home):
    assert [module for module, source in MODULES.items() if re.search(sign, source, re.MULTILINE)] == [home]


def table_under(*headings):
    """The rows of the contributing page's table with these headings."""
    cells = json.loads((PACKAGE.parent / "nbs" / "contributing.ipynb").read_text(encoding="utf-8"))["cells"]
    text = "\n\n".join("".join(cell["source"]) for cell in cells)
    lines = text.split(f"| {' | '.join(headings)} |\n")[1].split("\n\n")[0].splitlines()[1:]
    return [line.strip("| ").split(" | ") for line in lines]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def module_in(cell):
    return quoted(cell)[0].replace("/", ".")


def test_the_contributing_page_lists_each_module_in_its_folder():
    listed = [f"{module_in(row[0])}.{name}" for row in table_under("Folder", "Its pages") for name in quoted(row[1])]
    assert sorted(listed) == sorted(MODULES)


def test_the_contributing_page_lists_each_patch():
    homes = {
        id(value): module
        for module in MODULES
        for name, value in vars(importlib.import_module(f"tensorkit.{module}")).items()
        if f"\n{name} = Patch(" in MODULES[module]
    }
    rows = table_under("Where", "What is replaced", "How long")
    listed = {(module_in(where), when): set(quoted(what)) for where, what, when in rows}
    assert sorted(listed) == sorted((homes[id(patch)], patch.when) for patch in PATCHES)
    for patch in (patch for patch in PATCHES if patch.makers):  # one is empty except on the oldest torch
        assert listed[homes[id(patch)], patch.when] == {target.rpartition(".")[2] for target in patch.makers}


def test_the_contributing_page_lists_each_module_with_other_lasting_state():
    signs = (
        r"^@Switch|^\w+(: .*)? = (threading\.|_Noted\(|Weak|Clock\(|ContextVar\()|^PATCHES|^tracked_classes|^_holders"
        r"|addaudithook\(|register_at_fork\(|add_safe_globals\(|register_(optimizer|module)_\w+_hook\("
    )
    stateful = {module for module, source in MODULES.items() if re.search(signs, source, re.MULTILINE)}
    assert {module_in(row[0]) for row in table_under("Where", "What", "How long")} == stateful


def defined_names(tree):
    """The functions, classes, variables and attributes of `self` that a module makes."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Name):
            yield node.id
        elif isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node).startswith("self."):
            yield getattr(node, "attr", "")


OUTSIDE = {module: source for module, source in MODULES.items() if module != "base.torch_internals"}
OURS = {name for source in OUTSIDE.values() for name in defined_names(ast.parse(source))}
PYTHONS = {"_fields", "_make", "_replace", "_getframe", "_exit"}
OPERATORS = " ".join(schema.name for schema in torch._C._jit_get_all_schemas())


def private_names(source):
    """The private names of others that `source` reaches: as an attribute, by an import, or in a string."""
    tree, names = ast.parse(source), set()
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    lookups = {part for node in calls(tree, "getattr", "hasattr", "setattr") for part in node.args}
    suffixes = {node.args[0] for node in calls(tree, "endswith", "removesuffix")}
    suffixes |= {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values[1:]}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            names.update(re.findall(r"\w+", ast.unparse(node)))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in prose | suffixes:
            words = re.findall(r"\w+", node.value)
            # Tables of rules list operators by name. They are matched, and never called.
            names.update(word for word in words if node in lookups or f"::{word}" not in OPERATORS)
    return {name for name in names if re.match("_[a-zA-Z]", name)} - OURS - PYTHONS


def calls(tree, *names):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(names)]


@pytest.mark.parametrize("module", OUTSIDE)
def test_private_torch_apis_are_named_in_one_module(module):
    assert private_names(MODULES[module]) == (set(PRIVATE) if module == "trainers.hugging_face" else set())


@pytest.mark.parametrize(
    "source",
    [
        "x._version",
        "torch._C.Generator",
        "from torch._ops import OpOverload",
        "getattr(x, '_foo')",
        "hasattr(x, '_values')",
        "vars(module)['_buffers']",
        "name == '_parse_to'",
        "import_module('torch._dynamo.config')",
    ],
)
def test_each_way_to_a_private_name_is_seen(source):
    assert len(private_names(source)) == 1


def test_no_module_shares_a_public_name():
    assert not {name for module in MODULES for name in module.split(".")} & set(tensorkit.__all__)


# Every attribute of torch's modules and of their classes is compared, so this does not rely on the registry.
CHANGES = """
    import sys
    import torch
    import torch.masked
    from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    classes = [value for module in modules for value in vars(module).values() if issubclass(type(value), type)]
    before = [(owner, dict(vars(owner))) for owner in modules + classes]

    def changed():
        return {
            (id(owner), name)
            for owner, old in before
            for name, value in vars(owner).items()
            if (value is not old[name] if name in old else isinstance(owner, type) and not name.startswith("__"))
        }

    import tensorkit
    from tensorkit.base.patches import live_targets, locate
"""


def test_importing_patches_nothing_and_needs_no_optional_library(run_python):
    ending = """
    optional = "pandas polars pyarrow scipy PIL pyro gpytorch matplotlib nbdev fastcore torch._dynamo"
    optional += " transformers lightning"
    patched = [name for _, name in changed() if "safe_globals" not in name]  # `torch.load` is told of tracked tensors
    print(patched, live_targets(), list(hooks), [name for name in optional.split() if name in sys.modules])
    """
    assert run_python(CHANGES + ending) == "[] [] [] []"


def test_that_comparison_sees_every_live_patch(run_python):
    ending = """
    with tensorkit.tracking(), tensorkit.find_syncs():
        live, seen = live_targets(), changed()
    known = [target for target in live if any(locate(target)[0] is owner for owner, _ in before)]
    print(len(known) > 20, [target for target in known if (id(locate(target)[0]), locate(target)[1]) not in seen])
    print([target for target in live if target not in known and not target.startswith(("torch._dynamo", "concurrent"))])
    """
    assert run_python(CHANGES + ending).splitlines() == ["True []", "[]"]
