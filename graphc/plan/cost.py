"""How much arithmetic a graph does, and how much memory its steps touch."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from graphc.graph.shapes import Shapes
from graphc.graph.sizes import Size, product
from graphc.graph.types import itemsize
from graphc.graph.variable import Apply, Variable
from graphc.ops.attention import AttentionGrad, AttentionOp
from graphc.ops.conv import Conv, ConvGradInput, ConvGradWeights
from graphc.ops.matmul import MatMul
from graphc.ops.pool import PoolOp
from graphc.ops.scan import Scan
from graphc.plan.groups import Group
from graphc.plan.lowering import PointwiseLowering, lowering_of
from graphc.plan.schedule import Schedule, StepKey


def flops(nodes: Iterable[Apply], shapes: Shapes) -> int:
    """Two for each multiply-add of a product or convolution. By custom, nothing else is counted."""
    return sum(int(_flops(node, shapes)) for node in nodes)


def _flops(node: Apply, shapes: Shapes) -> Size:
    out, inputs = shapes.of[node.out], [shapes.of[x] for x in node.inputs]
    match node.op:
        case MatMul():
            return 2 * product(out) * inputs[0][-1]
        case AttentionOp():
            (*rows, width), (*_, keys, _), (*_, mixed) = inputs[:3]
            return (4 if isinstance(node.op, AttentionGrad) else 2) * product(rows) * keys * (width + mixed)
        case Conv():
            return 2 * product(out) * product(inputs[1][1:])
        case ConvGradInput():
            return 2 * product(inputs[1]) * product(inputs[0][1:])
        case ConvGradWeights():
            return 2 * product(inputs[1]) * product(out[1:])
        case Scan(analysis=body):
            sizes = [shapes.sizes.get(x) for x in node.inputs]
            return shapes.sizes[node.inputs[0]] * flops(body.nodes, node.op.body_shapes(body, inputs, sizes))
    return 0


class Work(NamedTuple):
    flops: int = 0
    bytes: int = 0  # of the tensors read and written, each once


def work(
    nodes: Iterable[Apply], tensors: Iterable[Variable], shapes: Shapes, halves: Container[Variable] = ()
) -> Work:
    """An op that is no product counts once for each element of its largest tensor."""

    def elements(x: Variable) -> int:
        return int(product(shapes.of[x]))

    def count(node: Apply) -> int:
        if node.op.is_view or node.op.selects:
            return 0
        return int(_flops(node, shapes)) or max(map(elements, (node.out, *node.op.reads(node))))

    return Work(
        sum(map(count, nodes)), sum(elements(x) * (2 if x in halves else itemsize(x.dtype)) for x in tensors)
    )


def work_by_step(
    schedule: Schedule, shapes: Shapes, loop: Apply | None = None, times: int = 1
) -> Iterator[tuple[StepKey, Work]]:
    """A loop's work is that of the steps in its body, over all its turns."""
    for group in schedule.groups:
        if isinstance((head := group.head).op, Scan):
            body = schedule.body(head)
            yield (loop, group), Work()
            yield from work_by_step(
                body, body.shapes(head, shapes), head, times * int(shapes.sizes[head.inputs[0]])
            )
        else:
            once = work(group.nodes, (*group.reads, *group.writes), shapes, schedule.halves)
            yield (loop, group), Work(times * once.flops, times * once.bytes)


def costliest(group: Group) -> Apply:
    """The node that a step's time is put down to."""
    if len(group.nodes) == 1 or not isinstance(lowering_of(group.head.op), PointwiseLowering):
        return group.head

    def weight(node: Apply) -> tuple[bool, ...]:
        lowering = lowering_of(node.op)
        return (
            isinstance(node.op, PoolOp),
            not (isinstance(lowering, PointwiseLowering) and lowering.cheap(node)),
            node is group.head,
        )

    return max(group.nodes, key=weight)
