"""Which axis of a group's loop each axis of a variable runs along. It needs no shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import Pointwise
from graphc.ops.shape import Alloc, DimShuffle
from graphc.plan.groups import Group
from graphc.plan.lowering import Access, fold_of, lowering_of

# For each axis of a variable, an axis of the loop; or None if it has length 1. As a whole, None if unknown.
Along: TypeAlias = tuple[int | None, ...] | None


def looped(group: Group) -> Variable:
    """The variable over whose shape a group loops: its result, or what it reduces."""
    return group.head.inputs[0] if fold_of(group.head.op) else group.head.out


def own_axes(x: Variable, axes: Sequence[int | None] | None = None) -> tuple[int | None, ...]:
    given = range(x.ndim) if axes is None else axes
    return tuple(None if flag else axis for axis, flag in zip(given, x.broadcastable, strict=True))


def kept_axes(fold: Apply) -> list[int]:
    return [axis for axis in range(fold.inputs[0].ndim) if axis not in fold.op.axes]  # type: ignore[attr-defined]


def traced(group: Group) -> dict[Variable, set[Along]]:
    """For all that the group computes or reads: each way in which it does."""
    head, found = group.head, defaultdict[Variable, set[Along]](set)
    start = own_axes(head.out, kept_axes(head) if fold_of(head.op) else None)
    found[head.out].add(start)
    for node, place in group.members.items():
        along: Along = start
        for view in place.views:
            along = _shuffled(view, along)
        found[node.out].add(along)
    placed = set(found)
    for node in reversed(group.nodes):
        for position, x in enumerate(node.inputs):
            if x in node.op.reads(node) and x not in placed:
                found[x] |= {_input_along(node, position, along) for along in found[node.out]}
    return found


def _shuffled(view: Apply, along: Along) -> Along:
    if along is None or not isinstance(view.op, DimShuffle):
        return None
    return tuple(along[axis] if isinstance(axis, int) else None for axis in view.op.order)


def _input_along(node: Apply, position: int, along: Along) -> Along:
    op, x = node.op, node.inputs[position]
    if all(x.broadcastable) or fold_of(op):
        return own_axes(x)
    if along is None:
        return None
    if isinstance(op, DimShuffle):
        return own_axes(x, [along[op.order.index(a)] if a in op.order else None for a in range(x.ndim)])
    is_aligned = isinstance(op, Pointwise | Alloc) or lowering_of(op).access(node, position) is Access.SAME
    return own_axes(x, along) if is_aligned else None
