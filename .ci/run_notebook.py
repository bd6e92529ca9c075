"""Run a notebook and print what its cells print. With --save, also store the new outputs in it."""

import argparse
import os
import sys
from pathlib import Path

from execnb.nbio import read_nb, write_nb
from execnb.shell import CaptureShell
from nbdev.clean import clean_nb
from nbdev.config import get_config
from nbdev.process import extract_directives, mk_cell


def text_of(output: dict) -> str:
    if "text" in output:
        return "".join(output["text"])
    return "".join(output.get("data", {}).get("text/plain", [])) + "\n"


def run(path: Path, flags: list[str], save: bool) -> None:
    skipped = set(get_config().tst_flags.split()) - set(flags)
    notebook = read_nb(path)
    shell = CaptureShell(path)
    os.chdir(path.parent)
    for cell in notebook.cells:
        if cell.cell_type != "code" or skipped & set(extract_directives(mk_cell(cell.source)) or ()):
            continue
        cell.outputs = []
        shell.cell(cell)
        if shell.exc:
            sys.exit(f"{path.name} failed in this cell:\n{cell.source}\n\n{shell.prettytb(path)}")
        print(*map(text_of, cell.outputs), sep="", end="", flush=True)
    if save:
        clean_nb(notebook)
        write_nb(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    parser.add_argument("--flags", nargs="*", default=[], help="also run the cells with these test flags")
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    run(options.notebook.resolve(), options.flags, options.save)
