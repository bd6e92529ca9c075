"""How the site shows a function or a class. `settings.ini` names this renderer.

nbdev's own drops the `*` before keyword-only parameters, prints classes as `def` and links to a hosting account.
An internal name has its source on the page already, and gets nothing. A public one is a section of its own, since
those are what the search finds.
"""

import inspect
import re
import textwrap
from typing import Any

import tensorkit


def _constructor(symbol: Any) -> Any:
    "The function whose parameters a caller of `symbol` passes."
    if inspect.isclass(symbol):
        return symbol.__new__ if "__new__" in vars(symbol) else symbol.__init__
    return inspect.unwrap(symbol)


def _signature(symbol: Any, name: str) -> str:
    signature = inspect.signature(_constructor(symbol))
    parameters = [p for p in signature.parameters.values() if p.name not in ("self", "cls")]
    returns = signature.empty if inspect.isclass(symbol) else signature.return_annotation
    text = _tidy(str(signature.replace(parameters=parameters, return_annotation=returns)))
    if len(name + text) > 80:
        starts = "|".join([r"/(?=[,)])", r"\*(?=,)", *(rf"\**{parameter.name}\b" for parameter in parameters)])
        text = re.sub(rf"(^\(|,) ?({starts})", r"\1\n    \2", text)
        text = re.sub(r"\)( -> .*)?$", r",\n)\1", text)
    return f"{'class ' if inspect.isclass(symbol) else ''}{name}{text}"


def _tidy(text: str) -> str:
    text = re.sub(r"<(?:function|built-in \w+) (\w+)[^>]*>", r"\1", text)
    text = re.sub(r"'([A-Z]\w+)'", r"\1", text)  # a class that is named before it is defined
    return re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Z])|ForwardRef|~", "", text)  # torch.Tensor reads as Tensor


def _comments(function: Any) -> list[tuple[str, str]]:
    "Each parameter that has a comment at the end of its line. fastcore's `docments` skips positional-only ones."
    header = re.split(r"\) -> .*:(?:  # .*)?\n", inspect.getsource(function))[0]
    return re.findall(r"^ +\**(\w+): .*,  # (.*)$", header, re.MULTILINE)


def _returned(function: Any) -> list[str]:
    "The comment on the return annotation, as a paragraph."
    found = re.search(r"\) -> .*:(?:  # (.*))?\n", inspect.getsource(function))
    return [f"**Returns:** {found[1]}."] if found and found[1] else []


def split_docstring(symbol: Any) -> tuple[str, str]:
    "The prose of a docstring, and the code of its example."
    prose, _, example = (inspect.getdoc(symbol) or "").partition("\nExample:\n")
    return prose.strip(), textwrap.dedent(example)


def _documented_methods(symbol: Any) -> list[Any]:
    "The public methods of a class that have comments on their parameters."
    members = vars(symbol).items() if inspect.isclass(symbol) else ()
    return [member for name, member in members if name[0] != "_" and inspect.isfunction(member) and _comments(member)]


class Renderer:
    "The Markdown that `show_doc` puts on a page."

    def __init__(self, symbol: Any, name: str | None = None, title_level: int = 3) -> None:
        self.symbol = symbol
        self.name = name or getattr(symbol, "__qualname__", "")  # a decorator may give an object with no name

    def __repr__(self) -> str:
        return f"show_doc({self.name})"

    def _repr_markdown_(self) -> str:
        anchor = f"{{#{self.name.lower()}}}"
        if self.name.split(".")[0] not in tensorkit.__all__:
            return ""
        level = 3 if "." in self.name else 2
        parts = [f"{'#' * level} {self.name} {anchor}"]
        function, (prose, example) = _constructor(self.symbol), split_docstring(self.symbol)
        if inspect.isfunction(function):
            parts.append(f"```{{.python .signature}}\n{_signature(self.symbol, self.name)}\n```")
        parts.append(prose)
        comments = _comments(function) if inspect.isfunction(function) else []
        rows = [f"| `{name}` | {comment} |" for name, comment in comments]
        if rows:
            parts.append("\n".join(["| Parameter | Meaning |", "|--|------|", *rows]))
        parts += _returned(function) if inspect.isfunction(function) else []
        parts += [f"```python\n{example}\n```"] if example else []
        parts += [Renderer(method)._repr_markdown_() for method in _documented_methods(self.symbol)]
        return "\n\n".join(parts)
