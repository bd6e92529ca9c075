"""Run a notebook and print what its cells print. With --save, also store the new outputs in it."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from execnb.nbio import NbCell, read_nb, write_nb
from execnb.shell import CaptureShell
from nbdev.clean import clean_nb
from nbdev.config import get_config
from nbdev.process import extract_directives, mk_cell


def text_of(output: dict) -> str:
    if "text" in output:
        return "".join(output["text"])
    return "".join(output.get("data", {}).get("text/plain", [])) + "\n"


class CellError(Exception):
    """A cell raised."""


def directives_of(cell: NbCell) -> set[str]:
    return set(extract_directives(mk_cell(cell.source)) or ()) if cell.cell_type == "code" else set()


def run_cells(
    path: Path, notebook: dict, flags: Sequence[str] = (), prepare: Callable | None = None
) -> Iterator[NbCell]:
    """Run each code cell that needs no other test flag, and yield it. `prepare` gets the shell and the cell first."""
    skipped = set(get_config().tst_flags.split()) - set(flags)
    shell = CaptureShell(path)
    os.chdir(path.parent)
    for cell in notebook["cells"]:
        if cell.cell_type != "code" or skipped & directives_of(cell):
            continue
        if prepare:
            prepare(shell, cell)
        cell.outputs = []
        shell.cell(cell)
        if shell.exc:
            raise CellError(f"{path.name} failed in this cell:\n{cell.source}\n\n{shell.prettytb(path)}")
        yield cell


def run(path: Path, flags: list[str], save: bool) -> None:
    notebook = read_nb(path)
    for cell in run_cells(path, notebook, flags):
        print(*map(text_of, cell.outputs), sep="", end="", flush=True)
    if save:
        for cell in notebook["cells"]:
            if "#| output: false" in cell.source:  # such as a library's warnings, which name this machine's paths
                cell.outputs = []
            elif cell.cell_type == "code":  # a progress line rewrites itself, which only a terminal can show
                cell.outputs = [
                    each for each in cell.outputs if each.get("name") != "stderr" or "\r" not in text_of(each)
                ]
        clean_nb(notebook)
        write_nb(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    parser.add_argument("--flags", nargs="*", default=[], help="also run the cells with these test flags")
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    try:
        run(options.notebook.resolve(), options.flags, options.save)
    except CellError as error:
        sys.exit(str(error))
