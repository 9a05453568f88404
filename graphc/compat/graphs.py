"""Theano's helpers for walking, comparing and printing graphs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from graphc.compile.definition import clone
from graphc.compile.fgraph import Fused
from graphc.graph.traversal import leaves, rebuild, toposort
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.shape import DimShuffle, Rebroadcast

_INFIX = {"add": "+", "sub": "-", "mul": "*", "true_div": "/", "int_div": "//", "mod": "%", "pow": "**"}


def ancestors(
    variable_list: Iterable[Variable], blockers: Iterable[Variable] | None = None
) -> list[Variable]:
    """The variables and all that they come from, in Theano's order: depth first, from the last one."""
    found: dict[Variable, None] = {}
    stack, stop = list(variable_list), set(blockers or ())
    while stack:
        if (variable := stack.pop()) not in found:
            found[variable] = None
            if variable.owner and variable not in stop:
                stack.extend(reversed(variable.owner.inputs))
    return list(found)


def inputs(variable_list: Iterable[Variable], blockers: Iterable[Variable] | None = None) -> list[Variable]:
    return [variable for variable in ancestors(variable_list, blockers) if not variable.owner]


def io_toposort(inputs: Iterable[Variable], outputs: Iterable[Variable]) -> list[Apply]:
    """In Theano's order, which takes a node's last input first. Frameworks list their weights by it."""
    return toposort(outputs, set(inputs), lambda node: reversed(node.inputs))


def equal_computations(
    xs: Sequence[Variable],
    ys: Sequence[Variable],
    in_xs: Sequence[Variable] | None = None,
    in_ys: Sequence[Variable] | None = None,
) -> bool:
    """Whether each of `xs` is built just as its partner in `ys` is, if `in_xs` stand for `in_ys`."""
    numbers: dict[Hashable, int] = {}  # one per distinct computation

    def numbered(outputs: Sequence[Variable], given: Sequence[Variable]) -> list[int]:
        keys: dict[Variable, Hashable] = {x: (position, x.type) for position, x in enumerate(given)}
        for x in leaves(outputs, keys):
            keys.setdefault(x, (x.type, x.data.shape, x.data.tobytes()) if isinstance(x, Constant) else x)
        of = {x: numbers.setdefault(key, len(numbers)) for x, key in keys.items()}
        for node in toposort(outputs, keys):
            for x in node.outputs:
                key = (node.op, tuple(of[i] for i in node.inputs), x.index)
                of.setdefault(x, numbers.setdefault(key, len(numbers)))
        return [of[x] for x in outputs]

    return numbered(xs, in_xs or ()) == numbered(ys, in_ys or ())


def is_same_graph(var1: Variable, var2: Variable, givens: Any = None) -> bool:
    return equal_computations(clone([var1], givens), clone([var2], givens))


def _unfused(node: Apply) -> Sequence[Variable]:
    return node.op.expanded(node.inputs) if isinstance(node.op, Fused) else node.outputs


def pp(variable: Variable) -> str:
    """The expression on one line."""
    (variable,) = rebuild([variable], _unfused)
    text: dict[Variable, str] = {leaf: repr(leaf) for leaf in leaves([variable])}
    for node in toposort([variable]):
        op, arguments = node.op, [text[x] for x in node.inputs]
        if op.name in _INFIX:
            call = f"({f' {_INFIX[op.name]} '.join(arguments)})"
        elif isinstance(op, DimShuffle | Rebroadcast) and node.inputs[0].ndim == 0:
            call = arguments[0]
        else:
            call = f"{op}({', '.join(arguments)})"
        text.update({x: f"{call}.{x.index}" if x.index else call for x in node.outputs})
    return text[variable]
