"""Patterns that rewrite rules match against a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphc.graph.op import Op
from graphc.graph.variable import Apply, Constant, Variable

Bindings: TypeAlias = dict[str, Any]
Inspect: TypeAlias = Callable[[Variable], Apply | None]  # the node that a pattern may see behind a variable


@dataclass(frozen=True, init=False)
class Node:
    """Matches the first output of a node with the given op, or class of op.

    An input pattern is a `Node`, a name to bind the variable to, or a number that a constant must equal.
    With no input patterns, any inputs match. `bind` names the matched `Apply`.
    """

    op: Op | type[Op]
    inputs: tuple[Pattern, ...]
    bind: str | None

    def __init__(self, op: Op | type[Op], *inputs: Pattern, bind: str | None = None) -> None:
        vars(self).update(op=op, inputs=inputs, bind=bind)

    @property
    def op_class(self) -> type[Op]:
        return self.op if isinstance(self.op, type) else type(self.op)

    def matches(self, node: Apply, inspect: Inspect, bound: Bindings) -> Iterator[Bindings]:
        if not (isinstance(node.op, self.op) if isinstance(self.op, type) else node.op == self.op):
            return
        if self.bind:
            bound = {**bound, self.bind: node}
        if not self.inputs:
            yield bound
        elif len(self.inputs) == len(node.inputs):
            yield from _match_all(self.inputs, node.inputs, inspect, bound)
            if getattr(node.op, "commutative", False):
                yield from _match_all(self.inputs, node.inputs[::-1], inspect, bound)


class Search:
    """A pattern that looks behind a variable in a way of its own."""

    def matches(self, variable: Variable, inspect: Inspect, bound: Bindings) -> Iterator[Bindings]:
        raise NotImplementedError


@dataclass(frozen=True)
class Moved(Search):
    """Matches `source` behind any number of ops that only move its elements about.

    `bind` names a function that moves another tensor in the same way.
    """

    source: Node
    bind: str = "move"

    def matches(self, variable: Variable, inspect: Inspect, bound: Bindings) -> Iterator[Bindings]:
        path: list[Apply] = []
        while (node := inspect(variable)) and (node.op.is_view or node.op.selects or node.op.is_implicit):
            path += [] if node.op.is_implicit else [node]
            variable = node.inputs[0]

        def move(x: Variable) -> Variable:
            for step in reversed(path):
                x = step.op(x, *step.inputs[1:])
            return x

        return _match(self.source, variable, inspect, {**bound, self.bind: move})


Pattern: TypeAlias = Node | Search | str | float


def unrounded(inspect: Inspect) -> Inspect:
    """Also looks behind a result that was rounded to half precision only to be widened for the next op."""

    def behind(variable: Variable) -> Apply | None:
        outer = inspect(variable)
        inner = inspect(outer.inputs[0]) if outer and outer.op.is_implicit else None
        is_round_trip = (
            inner and inner.op.is_implicit and inner.inputs[0].dtype == variable.dtype == "float32"
        )
        return behind(inner.inputs[0]) if inner and is_round_trip and not inner.inputs[0].index else outer

    return behind


def uniform_value(variable: Variable, inspect: Inspect = lambda variable: variable.owner) -> Any:
    """The number that a one-element constant holds, seen through views that keep it one element."""
    while all(variable.broadcastable):
        if isinstance(variable, Constant):
            return variable.data.item()
        node = inspect(variable)
        if not (node and node.op.is_view):
            break
        variable = node.inputs[0]
    return None


def _match_all(
    patterns: Sequence[Pattern], variables: Sequence[Variable], inspect: Inspect, bound: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for extended in _match(patterns[0], variables[0], inspect, bound):
        yield from _match_all(patterns[1:], variables[1:], inspect, extended)


def _match(pattern: Pattern, variable: Variable, inspect: Inspect, bound: Bindings) -> Iterator[Bindings]:
    if isinstance(pattern, str):
        if bound.get(pattern, variable) is variable:
            yield {**bound, pattern: variable}
    elif isinstance(pattern, Search):
        yield from pattern.matches(variable, inspect, bound)
    elif isinstance(pattern, Node):
        node = inspect(variable)
        if node and variable.index == 0:
            yield from pattern.matches(node, inspect, bound)
    elif uniform_value(variable, inspect) == pattern:
        yield bound
