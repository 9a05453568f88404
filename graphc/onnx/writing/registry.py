"""The converters: one for each class of op, and some for idioms, which span several nodes."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from graphc.graph.op import Op
from graphc.graph.patterns import Node
from graphc.graph.variable import Apply, Variable
from graphc.onnx.writing.builder import Builder, Value

_Op = TypeVar("_Op", bound=Op)


class Unwritable(Exception):
    """A converter raises it with the reason, and with a name for the op if its own would mean little."""

    def __init__(self, reason: str, subject: str = "") -> None:
        self.reason, self.subject = reason, subject

    def about(self, node: Apply) -> str:
        return f"{self.subject or node.op.name}: {self.reason}"


@dataclass(frozen=True)
class Site(Generic[_Op]):
    """The node that is being converted."""

    op: _Op
    node: Apply
    builder: Builder
    shape: tuple[Any, ...]  # of the first output, as far as it is known
    values: Mapping[Variable, Value]  # of all that comes before it
    used: Container[Variable]
    convert: Callable[[Sequence[Variable], Mapping[Variable, Any]], list[Value]]  # an inner graph
    prepare: Callable[[Sequence[Variable]], list[Variable]]

    @property
    def dtype(self) -> str:
        return self.node.out.dtype


Converter: TypeAlias = Callable[..., Any]  # (site, *inputs) -> a value, or a list of them
CONVERTERS: dict[type[Op], Converter] = {}
IDIOMS: list[tuple[Node, Callable[..., Value | None]]] = []


def converts(*classes: type[Op]) -> Callable[[Converter], Converter]:
    """It also serves their subclasses."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(classes, converter))
        return converter

    return register


def idiom(pattern: Node) -> Callable[[Converter], Converter]:
    """The function gets the site and the pattern's bindings. It returns None to decline."""

    def register(converter: Converter) -> Converter:
        IDIOMS.append((pattern, converter))
        return converter

    return register


def converter_for(op: Op) -> Converter:
    for kind in type(op).__mro__:
        if kind in CONVERTERS:
            return CONVERTERS[kind]
    raise Unwritable("ONNX has no such operator")
