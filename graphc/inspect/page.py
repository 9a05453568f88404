"""The page: a function as written beside the function as run, in one file that needs nothing else."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from graphc.compile.function import Function, function
from graphc.graph.report import counted
from graphc.graph.shared import SharedVariable
from graphc.graph.traversal import leaves
from graphc.graph.variable import Constant
from graphc.inspect.contents import Contents
from graphc.inspect.subjects import described, results_of
from graphc.reports.description import Description
from graphc.reports.times import Times

_TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Page:
    """A notebook shows it inline."""

    text: str = field(repr=False)
    path: Path | None

    def _repr_html_(self) -> str:
        style = "width:100%;height:760px;border:1px solid #ccc"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.text)}"></iframe>'


def html(
    f: Any,
    path: str | os.PathLike[str] | None = None,
    arguments: Sequence[Any] | None = None,
    target: str | None = None,
) -> Page:
    """The page for a function, or for variables; it is also written to `path`.

    Shapes, kernels and memory are those of the latest call, or of `arguments` and `target` as in `f.plan`.
    Times are those of the calls so far, if the function is profiled.
    """
    import jinja2

    if not isinstance(f, Function):
        outputs = [x for _, x in results_of(f, "html")]
        inputs = [x for x in leaves(outputs) if not isinstance(x, Constant | SharedVariable)]
        f = function(inputs, outputs, no_default_updates=True, profile=False)
    description = described(f, arguments, target, "html")
    times, notices = _times(f, description, arguments is None)
    summary = str(description.plan).partition("\n")[0]
    if arguments is None and not f.maker.was_called and f.maker.inputs:
        summary = f"Plan for {description.plan.target}: {counted(len(description.plan.steps), 'step')}"
        notices = [_what_to_pass(f)]
        if target:
            warnings.warn(notices[0], stacklevel=2)
    if description.plan.note:
        summary += f" ({description.plan.note})"
    contents = Contents(list(zip(f.maker.roles, f.maker.definition.results, strict=True)), description, times)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_TEMPLATES), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    text = environment.get_template("page.html").render(
        title=f.name or "graphc", summary=summary, notices=notices, data=contents.data()
    )
    if path is not None:
        Path(path).write_text(text, encoding="utf-8", errors="xmlcharrefreplace")
    return Page(text, None if path is None else Path(path))


def _what_to_pass(f: Function) -> str:
    wanted = ", ".join(f"<{spec.variable}, of rank {spec.variable.ndim}>" for spec in f.maker.inputs)
    return (
        "The function has not been called, so the page has no sizes, kernels or memory. "
        f"Call it first, or pass values or shapes: arguments=[{wanted}]."
    )


def _times(f: Function, description: Description, is_latest: bool) -> tuple[Times | None, list[str]]:
    """With what the reader has to know of them."""
    if not f.profile:
        return None, []
    if not f.profile.calls:
        return None, ["There are no times yet: they come from calls, and `arguments` makes none."]
    if description.plan.target != f.device:
        return None, [
            f"There are no times: the calls ran on {f.device}, and not on {description.plan.target}."
        ]
    shown, timed = (
        ", ".join(each.plan.inputs).replace("*", "")
        for each in (description, description if is_latest else f.maker.latest("numpy"))
    )
    notices = [f"The times are those of the calls so far, on {timed}; all else is for {shown}."]
    return f.profile.times_of(description), notices * (shown != timed)
