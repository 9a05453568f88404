"""Where a graph goes from a narrower float to float64, so that what follows runs at half the speed."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.graph.origin import Origin
from graphc.graph.traversal import toposort
from graphc.graph.types import FLOATS
from graphc.graph.variable import Apply, Variable
from graphc.ops.conv import ConvOp
from graphc.ops.matmul import MatMul
from graphc.ops.reduce import Reduce
from graphc.ops.scan import Scan


def promotions(outputs: Sequence[Variable]) -> set[Origin]:
    """Not those that the same line and layer narrow again before any product, as a norm does."""
    found: set[Origin] = set()
    escaping = set(outputs)
    for node in reversed(toposort(outputs)):
        if isinstance(node.op, Scan):
            found |= promotions(node.op.results)
        is_costly = isinstance(node.op, MatMul | ConvOp)
        goes_on = any((is_costly or x in escaping) and x.dtype == "float64" for x in node.outputs)
        escaping.update(x for x in node.op.reads(node) if goes_on or (x.owner and _are_apart(x.owner, node)))
        if goes_on and not node.origin.gradient and _widens(node):
            found.add(node.origin)
    return found


def _are_apart(one: Apply, other: Apply) -> bool:
    return (one.origin.frames, one.origin.path) != (other.origin.frames, other.origin.path)


def _widens(node: Apply) -> bool:
    narrow = (x for x in node.op.reads(node) if x.dtype in FLOATS and x.dtype != "float64")
    return not isinstance(node.op, Reduce | Scan) and any(not all(x.broadcastable) for x in narrow)
