"""Rules that sort no more than is read."""

from __future__ import annotations

from graphc.graph.patterns import Node
from graphc.graph.variable import Apply, Variable
from graphc.ops.indexing import Range, Slice
from graphc.ops.ordering import Argsort, PartialArgsort
from graphc.rewrite.stages import SPECIALISE


@SPECIALISE.rule(Node(Slice), example=lambda x: Argsort(1)(x)[:, :2])
def sort_only_the_first(node: Apply) -> Variable | None:
    """Exact."""
    (order, *bounds), op = node.inputs, node.op
    if not (order.owner and isinstance(sort := order.owner.op, Argsort) and isinstance(op, Slice)):
        return None
    part = op.key[sort.axis]
    if not isinstance(part, Range) or part != Range(None, part.stop) or part == Range():
        return None
    others_whole = all(k == Range() for axis, k in enumerate(op.key) if axis != sort.axis)
    return PartialArgsort(sort.axis, op.key)(*order.owner.inputs, *bounds) if others_whole else None
