"""Run notebooks, and fail unless each one runs every function that it exports, on its own copy.

An example that imports the package's copy would go on passing after the notebook's code was broken.
"""

import ast
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from execnb.nbio import read_nb
from run_notebook import CellError, directives_of, run_cells

NOTEBOOKS = Path("nbs").resolve()

IN_A_FORK = "its example runs it in a fork"

# Only for code that needs a GPU, another process or another torch version.
EXCUSED = {
    "leaks/script_hooks": {"run_job": "ends its process", "run_job.finish": "ends its process"},
    "cli/running": {"_leave": "ends its process"},
    "base/isolation": {"launch": "runs in another process"},
    "base/processes": dict.fromkeys(
        ["adopt_orphans", "end_children", "fork_under_guard", "fork_under_guard.send", "fork_under_guard.look"],
        IN_A_FORK,
    ),
    "base/overlay": dict.fromkeys(
        [
            *("_mount", "_leave_real_mounts", "_lay_over", "_show_read_only", "_switch_to_view", "Overlay.enter"),
            *(
                f"View.{name}"
                for name in ("__init__", "at", "share", "cover", "entries", "cover_file", "cover_shared_memory")
            ),
        ],
        IN_A_FORK,
    ),
    "base/file_hooks": dict.fromkeys(
        ["hook_overlay", "hook_copy", "hook_copy.with_real_path", "hook_copy.with_guards"], "cannot be undone"
    ),
    "gpu/kernels": {"_autocast_kernels": "a process can do it only once"},
    "pytest_gpu": dict.fromkeys(
        [
            *("_open", "_skip_if_beyond_us", "pytest_load_initial_conftests", "pytest_configure"),
            *("pytest_report_header", "pytest_runtest_makereport", "pytest_make_collect_report"),
            "pytest_terminal_summary",
        ],
        "runs in pytest's process",
    ),
    "gpu/refusals": {"_check_collective": "needs a process group"},
    "syncs/modes": {"_listening": "needs a GPU"},
    "gpu/fake_cuda": {"_barrier": "needs a process group"},
    "leaks/server": {"serve": "runs in another process"},
    "constraints/base": {"BoundedConstraint.transform_shards": "needs the other ranks of a job"},
    "constraints/bounds": {"replicated_like": "needs the other ranks of a job"},
    "base/torch_internals": {
        "_with_compiler_off": "needs torch 2.6",
        "_with_compiler_off.run": "needs torch 2.6",
        "pass_spare_key": "a process can do it only once",
        "rename_backend": "needs a process group",
        "default_store": "needs the other ranks of a job",
    },
}


def has_code(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """False for a stub: only a docstring, `...` or `raise NotImplementedError`."""
    lines = function.body[1:] if ast.get_docstring(function) else function.body
    return [ast.unparse(line) for line in lines] not in ([], ["..."], ["raise NotImplementedError"])


class Tripwires(ast.NodeTransformer):
    """Makes each function in an exported cell note that it has run."""

    def __init__(self) -> None:
        self.is_exported = False
        self.names: list[str] = []  # a property and its setter have one name, so functions go by number
        self.ran: dict[int, bool] = {}
        self.path: list[str] = []

    def visit(self, node: ast.AST) -> ast.AST:
        if not self.is_exported:
            return node
        if not isinstance(node, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
            return self.generic_visit(node)
        self.path.append(node.name)
        if not isinstance(node, ast.ClassDef) and has_code(node):
            (wire,) = ast.parse(f"__ran__[{len(self.names)}] = True").body
            for part in ast.walk(wire):
                ast.copy_location(part, node.body[0])
            node.body.insert(ast.get_docstring(node) is not None, wire)
            self.names.append(".".join(self.path))
        self.generic_visit(node)
        self.path.pop()
        return node


def problems_in(path: Path) -> list[str]:
    page = path.relative_to(NOTEBOOKS).with_suffix("").as_posix()
    wires, main = Tripwires(), sys.modules["__main__"]

    def prepare(shell, cell) -> None:
        wires.is_exported = any(name.startswith("export") for name in directives_of(cell))
        shell.ast_transformers, shell.user_ns["__ran__"] = [wires], wires.ran

    try:
        list(run_cells(path, read_nb(path), prepare=prepare))
    except CellError as error:
        return [str(error)]
    finally:
        sys.modules["__main__"] = main  # the shell replaces it, and the pool finds this function there
    excused = EXCUSED.get(page, {})
    idle = [name for number, name in enumerate(wires.names) if number not in wires.ran and name not in excused]
    problems = [f"{page}: no example runs this notebook's own {name}" for name in idle]
    return problems + [f"{page}: {name} is excused, and does not exist" for name in excused.keys() - wires.names]


def find(name: str) -> Path:
    """The notebook for `base/frames` or `nbs/base/frames.ipynb`."""
    for path in (Path(name).resolve(), NOTEBOOKS / name):
        if path.is_relative_to(NOTEBOOKS) and (file := path.parent / f"{path.stem}.ipynb").is_file():
            return file
    sys.exit(f"there is no notebook {name!r}; name one like base/frames or nbs/base/frames.ipynb")


def exports(path: Path) -> bool:
    return any("default_exp" in directives_of(cell) for cell in read_nb(path).cells)


if __name__ == "__main__":
    every = (path for path in sorted(NOTEBOOKS.rglob("*.ipynb")) if ".ipynb_checkpoints" not in path.parts)
    paths = list(map(find, sys.argv[1:])) or list(filter(exports, every))
    with ProcessPoolExecutor(2) as pool:
        found = [problem for problems in pool.map(problems_in, paths) for problem in problems]
    if found:
        sys.exit("\n".join(found))
    print(f"{len(paths)} notebook(s) passed")
