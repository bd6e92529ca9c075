"""How the site shows a function or a class. `settings.ini` names this renderer.

nbdev's own drops the `*` before keyword-only parameters, prints classes as `def` and links to a hosting account.
An internal name has its source on the page already, so it gets only an anchor for links to land on.
"""

import inspect
import re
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
    return re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Z])|ForwardRef|~", "", text)  # torch.Tensor reads as Tensor


def _comments(function: Any) -> list[tuple[str, str]]:
    "Each parameter that has a comment at the end of its line. fastcore's `docments` skips positional-only ones."
    header = re.split(r"\) -> .*:\n", inspect.getsource(function))[0]
    return re.findall(r"^ +\**(\w+): .*,  # (.*)$", header, re.MULTILINE)


def _documented_methods(symbol: Any) -> list[Any]:
    "The public methods of a class that have comments on their parameters."
    members = vars(symbol).items() if inspect.isclass(symbol) else ()
    return [member for name, member in members if name[0] != "_" and inspect.isfunction(member) and _comments(member)]


class Renderer:
    "The Markdown that `show_doc` puts on a page."

    def __init__(self, symbol: Any, name: str | None = None, title_level: int = 3) -> None:
        self.symbol = symbol
        self.name = name or symbol.__qualname__
        self.title_level = title_level

    def __repr__(self) -> str:
        return f"show_doc({self.name})"

    def _repr_markdown_(self) -> str:
        anchor = f"{{#{self.name.lower()}}}"
        if self.name.split(".")[0] not in tensorkit.__all__:
            return f"[]{anchor}"
        parts = [f"{'#' * self.title_level} {self.name} {anchor}"]
        function = _constructor(self.symbol)
        if inspect.isfunction(function):
            parts.append(f"```python\n{_signature(self.symbol, self.name)}\n```")
        parts.append(inspect.getdoc(self.symbol) or "")
        comments = _comments(function) if inspect.isfunction(function) else []
        rows = [f"| `{name}` | {comment} |" for name, comment in comments]
        if rows:
            parts.append("\n".join(["| Parameter | Meaning |", "|--|------|", *rows]))
        for method in _documented_methods(self.symbol):
            parts.append(Renderer(method, title_level=self.title_level + 1)._repr_markdown_())
        return "\n\n".join(parts)
