"""How the site shows a notebook's cells. `settings.ini` names these steps, which nbdev runs after its own."""

import re

from execnb.nbio import NbCell, mk_cell
from nbdev.process import Processor
from nbdev.processors import clean_magics

LINE_NOTE = """::: {.line-note}
`cell:N` is line N of the notebook cell that holds that code. In a script, it would be the file's name and line.
:::"""


def shown_as_text(cell: NbCell) -> str:
    "All that a cell's outputs say."
    return "".join("".join(each.get("text") or each.get("data", {}).get("text/plain", "")) for each in cell.outputs)


def for_pasting(cell: NbCell) -> list[NbCell]:
    "A cell of `!` lines is shown as commands for a shell, and one with `%%writefile` as the file, under its name."
    lines = cell.source.splitlines()
    options, code = [line for line in lines if line.startswith("#|")], [line for line in lines if line[:2] != "#|"]
    if "#| echo: false" in options or not code:
        return [cell]
    if code[0].startswith("%%writefile"):
        name, text = code[0].split()[-1], "\n".join(code[1:])
        language = "python" if name.endswith(".py") else name.rpartition(".")[2]
        return [mk_cell(f'```{{.{language} filename="{name}"}}\n{text}\n```', "markdown")]
    if {line[0] for line in "\n".join(code).replace("\\\n", "").splitlines() if line} - {"#"} == {"!"}:
        commands = "\n".join(line.removeprefix("!") for line in code)
        cell.source = "\n".join(["#| echo: false", *options, *code])
        return [mk_cell(f'```{{.sh code-line-numbers="false"}}\n{commands}\n```', "markdown"), cell]
    clean_magics(cell)
    return [cell]


def draw_diagrams(cell: NbCell) -> None:
    "JupyterLab draws a block of Mermaid in an output. Quarto does so only if the language is in braces."
    for data in (each["data"] for each in cell.outputs if "text/markdown" in each.get("data", {})):
        data["text/markdown"] = ["".join(data["text/markdown"]).replace("```mermaid", "```{mermaid}")]


class ForReaders(Processor):
    "Code that can be pasted, diagrams that are drawn, and a note under the first output that names a cell's line."

    def end(self) -> None:
        cells, is_explained = [], False
        for cell in self.nb.cells:
            if cell.cell_type != "code":
                cells.append(cell)
                continue
            draw_diagrams(cell)
            cells += for_pasting(cell)
            if not is_explained and re.search(r"\bcell:\d", shown_as_text(cell)):
                cells.append(mk_cell(LINE_NOTE, "markdown"))
                is_explained = True
        self.nb.cells = cells
