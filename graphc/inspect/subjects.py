"""What the views share: the things that they accept, and shapes for a graph that has had no call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, TypeAlias

from graphc.compile.fgraph import FunctionGraph
from graphc.compile.function import Function
from graphc.graph.errors import GraphError, GraphTypeError
from graphc.graph.shapes import ShapeAnalysis, Shapes
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import Size, is_concrete, symbol
from graphc.graph.traversal import leaves, toposort
from graphc.graph.variable import Apply, Constant, Variable
from graphc.ops.notes import without_notes
from graphc.reports.description import Description

Results: TypeAlias = Sequence[tuple[str, Variable]]  # each with the name of its role
_LONGEST = 8  # operations in the formula for a size


def results_of(obj: Any, caller: str) -> Results:
    """Of a variable, a node, an fgraph, or a list of those."""
    outputs: list[Variable] = []
    for item in obj if isinstance(obj, list | tuple) else [obj]:
        if not isinstance(item, Variable | Apply | FunctionGraph):
            raise GraphTypeError(f"{caller} needs variables or a function, got {item!r}")
        outputs += [item] if isinstance(item, Variable) else item.outputs
    roles = [x.name or f"out{i}" for i, x in enumerate(outputs)]
    return list(zip(roles, without_notes(outputs), strict=True))


def described(f: Any, arguments: Sequence[Any] | None, target: str | None, caller: str) -> Description:
    """For a call with these values or shapes, or else for the latest one."""
    if not isinstance(f, Function):
        raise GraphTypeError(f"{caller} needs a function, got {f!r}")
    return f.maker.latest(target) if arguments is None else f.maker.describe(arguments, {}, target)


def symbolic_shapes(outputs: Sequence[Variable], name: Callable[[Variable], str]) -> Shapes:
    """In terms of the inputs' sizes. They end at a shape error."""
    inputs = [leaf for leaf in leaves(outputs) if not isinstance(leaf, Constant)]
    on_host = [node for node in toposort(outputs) if node.op.on_host]  # only running them gives their shapes
    roots = [*(x for node in on_host for x in node.inputs), *outputs]
    analysis = ShapeAnalysis([*inputs, *(x for node in on_host for x in node.outputs)], roots)

    def free_size(x: Variable, axis: int | None) -> Size:
        if axis is None:
            return symbol(name(x.owner.inputs[0] if x.owner else x))
        if isinstance(x, SharedVariable):
            return x.storage.shape[axis]
        return 1 if x.broadcastable[axis] else symbol(f"{name(x)}[{axis}]")

    shapes, short = Shapes(), dict[Size, Size]()

    def shortened(size: Any) -> Any:
        """Through a deep network a formula would grow without end, so a long one gets a name."""
        if not is_concrete(size) and size not in short:
            short[size] = size if size.count_ops() <= _LONGEST else symbol(f"n{next(numbers)}")
        return short.get(size, size)

    numbers = count(1)
    with suppress(GraphError):
        analysis.infer([free_size(x, axis) for x, axis in analysis.free_axes()], shapes, shortened)
    return shapes


def can_infer(node: Apply, shapes: Shapes) -> bool:
    """Whether all is known that its shape rule looks at."""
    return all(x in shapes.of for x in node.inputs) and all(x in shapes.sizes for x in node.op.sized_by(node))


def kind_of(leaf: Variable) -> str:
    return "shared" if isinstance(leaf, SharedVariable) else "input"


def typed(x: Variable, shapes: Shapes) -> str:
    return f"{x.dtype}({', '.join(map(str, shapes.of[x]))})" if x in shapes.of else str(x.type)
