"""The rules that keep the package in shape."""

import ast
import graphlib
import importlib
import json
import re
from collections import Counter, defaultdict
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


# Every folder may also import `base`.
IMPORTS = {
    "experiments": "provenance",
    "leaks": "experiments",
    "graph": "experiments provenance",
    "positions": "experiments provenance",
    "syncs": "gpu",
    "trainers": "provenance",
    "cli": "leaks provenance syncs trainers",
}


@pytest.mark.parametrize("module", MODULES)
def test_a_folder_imports_only_those_that_it_stands_on(module):
    folder, _ = module.split(".")  # there is no third level
    assert {name.split(".")[0] for name in imported_by(module)} <= {folder, "base", *IMPORTS.get(folder, "").split()}


def test_imports_have_no_cycle():
    order = graphlib.TopologicalSorter({module: imported_by(module) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


ORDERS = {
    "construct": "dtypes errors request sources shapes plan casts fill fast_lists placement stages constructor"
    " fields batcher batching",
    "provenance": "labels tags aliases last_write op_table propagate escapes backward mode loading optimisers compile"
    " stored subclass call_scope opaque_call datasets verdict file_format scope functions files pyro_patch",
}


@pytest.mark.parametrize("folder", ORDERS)
def test_each_page_imports_only_earlier_ones(folder):
    order = [f"{folder}.{name}" for name in ORDERS[folder].split()]
    assert set(order) == {module for module in MODULES if module.startswith(f"{folder}.")}
    for position, module in enumerate(order):
        assert imported_by(module).isdisjoint(order[position:]), module


def test_only_three_modules_know_how_a_label_is_carried():
    def knows(module):
        # A constrained module and its values change class for reasons of their own.
        words = "_tag|_origin|plain_class" + ("" if module.startswith("constraints.") else "|__class__")
        return re.search(rf"""[."']({words})\b""", MODULES[module])

    assert set(filter(knows, MODULES)) == {"provenance.tags", "provenance.aliases", "provenance.mode"}


def test_no_two_classes_share_a_name():
    names = Counter(name for source in MODULES.values() for name in re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_target_is_patched_in_two_places():
    for module in MODULES:
        importlib.import_module(f"tensorkit.{module}")
    targets = Counter(target for patch in PATCHES for target in patch.makers)
    assert len(targets) > 100 and [target for target, count in targets.items() if count > 1] == []


def written_twice(sources):
    """The groups of functions, of three statements or more, that differ only in the names of their variables."""
    homes = defaultdict(list)
    for module, source in sources.items():
        for function in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)):
            body = ast.Module(function.body[ast.get_docstring(function) is not None :], [])
            names = [node for node in ast.walk(body) if isinstance(node, ast.Name)]
            own = {argument.arg for argument in ast.walk(function.args) if isinstance(argument, ast.arg)}
            own |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
            numbers = {}
            for node in (node for node in names if node.id in own):
                node.id = str(numbers.setdefault(node.id, len(numbers)))
            if sum(isinstance(node, ast.stmt) for node in ast.walk(body)) >= 3:
                homes[ast.dump(body)].append(f"{module}.{function.name}")
    return [group for group in homes.values() if len(group) > 1]


def test_no_function_is_written_twice():
    assert written_twice(MODULES) == []
    original = "def total(items):\n    result = 0\n    for item in items:\n        result += item\n    return result"
    copy = original.replace("result", "so_far").replace("total", "add_up")
    assert written_twice({"a": original, "b": copy}) == [["a.total", "b.add_up"]]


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


def test_the_contributing_page_lists_each_module_with_other_lasting_state():
    signs = (
        r"^@Switch|^\w+(: .*)? = (threading\.|_Noted\(|Weak|Clock\(|ContextVar\()"
        r"|^PATCHES|^tracked_classes|^_holders|meta_path"
        r"|addaudithook\(|register_at_fork\(|add_safe_globals\(|register_(optimizer|module)_\w+_hook\("
        r"|library\.impl\("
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
PYTHONS = {"_fields", "_make", "_replace", "_getframe", "_current_frames", "_exit", "_shutdown"}
OF_OTHER_LIBRARIES = {"trainers.hugging_face": set(PRIVATE), "leaks.script_hooks": {"_backend"}}  # joblib's
OPERATORS = " ".join(schema.name for schema in torch._C._jit_get_all_schemas()) + " aten::_grouped_mm"  # from 2.8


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
    assert private_names(MODULES[module]) == OF_OTHER_LIBRARIES.get(module, set())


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

    MADE_BY_PYTHON = {"__annotations__", "__slotnames__", "__abstractmethods__", "__annotate_func__"}

    def changed():
        return {
            (id(owner), name)
            for owner, old in before
            for name, value in vars(owner).items()
            if (value is not old[name] if name in old else isinstance(owner, type) and name not in MADE_BY_PYTHON)
        }

    import tensorkit
    from tensorkit import *  # each name is imported when it is first used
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
