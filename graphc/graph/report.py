"""The text of the apply-node report, and the wording that listings share with it."""

from __future__ import annotations

import linecache
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphc.graph.errors import GraphError
from graphc.graph.origin import Frame, Origin
from graphc.graph.scopes import FUNCTION
from graphc.graph.shared import SharedVariable
from graphc.graph.types import Array
from graphc.graph.variable import Apply, Constant, Variable

SMALL = 32  # inputs with at most this many elements have their values shown


@dataclass(frozen=True)
class InputFacts:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, as in NumPy
    values: Array | None


class Names:
    """A distinct name for each variable of a listing: its own if it has one, else t1, t2, ..."""

    def __init__(self, preferred: Mapping[Variable, str]) -> None:
        self._preferred = preferred
        self._given: dict[Variable, str] = {}
        self._counts: Counter[str] = Counter()

    def __call__(self, variable: Variable) -> str:
        if variable not in self._given:
            own = self._preferred.get(variable) or variable.name
            if not own and isinstance(variable, Constant):
                return repr(variable)
            stem = own or (
                "t" if variable.owner else "shared" if isinstance(variable, SharedVariable) else "input"
            )
            self._counts[stem] += 1
            count = self._counts[stem]
            self._given[variable] = f"{stem}{count}" if not own else stem if count == 1 else f"{stem}#{count}"
        return self._given[variable]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listing(names: Sequence[str]) -> str:
    return " and ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else "".join(names)


def place(frame: Frame) -> str:
    """`file:line`, relative to the working folder when the file is inside it."""
    return frame.file.removeprefix(os.path.join(os.getcwd(), "")) + (f":{frame.line}" if frame.line else "")


def source_line(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line).strip()


def built_at(origin: Origin) -> str:
    return "gradient of " * origin.gradient + place(origin.frames[0]) if origin.frames else ""


def origin_rows(origin: Origin) -> list[tuple[str, str]]:
    rows = []
    for depth, frame in enumerate(origin.frames):
        label = "Called from" if depth else "Gradient of" if origin.gradient else "Built at"
        source = source_line(frame)
        rows.append((label, f"{place(frame)}, in {frame.function}" + (f":  {source}" if source else "")))
    return rows


def table(headline: str, rows: Sequence[tuple[str, str]]) -> str:
    return "\n".join([headline, *(f"  {label + ':':<12} {text}" for label, text in rows)])


def node_report(error: GraphError, node: Apply, position: str, inputs: Sequence[InputFacts]) -> str:
    rows = [("Apply node", f"{node}, {position}")]
    width = max((len(repr(variable)) for variable in node.inputs), default=0)
    for index, (variable, facts) in enumerate(zip(node.inputs, inputs, strict=True)):
        text = f"{variable!r:<{width}}  {variable.dtype}  shape {facts.shape}  strides {facts.strides}"
        if facts.values is not None:
            text += "  values " + " ".join(np.array2string(facts.values, precision=4, separator=", ").split())
        rows.append((f"Input {index}", text))
    if inner := [scope for scope in node.origin.path[1:] if scope.kind != FUNCTION]:
        rows.append(("Module", f"{'.'.join(scope.name for scope in inner)} of {node.origin.path[0].name}"))
    rows += origin_rows(node.origin)
    if error.hint:
        rows.append(("Hint", error.hint))
    return "\n".join(filter(None, [table(f"{node.op_name}: {error.cause}.", rows), error.details]))
