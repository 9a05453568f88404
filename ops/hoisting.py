"""What a step computes from invariants alone runs before its loop. It must not fail if there is no step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field

import numpy as np

from graphc.graph.op import Gradients, Known, Op
from graphc.graph.patterns import uniform_value
from graphc.graph.sizes import Shape, less, settled
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.checks import Check
from graphc.ops.elemwise import cast
from graphc.ops.indexing import Gather, Range, Slice
from graphc.ops.reduce import Argmax, Max, Min
from graphc.ops.shape import as_size, rebroadcast, sizes_of


class Spare(Op):
    """(x, a loop's steps) -> x. If there are none and an axis is shorter than `least`, zeros that are not."""

    least: tuple[int, ...] = field(repr=False)
    is_view = True

    def infer(self, x: TensorType, steps: TensorType) -> TensorType:
        return x

    def shape(self, x: Known, steps: Known) -> Shape:
        if settled(steps.number) != 0:
            return x.shape
        return tuple(n if less(size, n) else size for size, n in zip(x.shape, self.least, strict=True))

    def reference(self, x: Array, steps: Array) -> Array:
        shape = x.shape if steps else tuple(map(max, x.shape, self.least))
        return x if shape == x.shape else np.zeros(shape, x.dtype)

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[1:]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [Slice((Range(stop="?"),) * g.ndim)(g, *sizes_of(node.inputs[0]))]


def idle_without_steps(node: Apply, steps: Variable) -> Sequence[Variable]:
    """The node's outputs. With no steps, its indices are all in range and its assertion holds."""
    op, (x, *others) = node.op, node.inputs
    if uniform_value(steps):
        return node.outputs
    if isinstance(op, Check):
        return node.with_inputs([x, others[0] | (steps < 1)]).outputs
    if isinstance(op, Slice):
        least = [max(part + 1, -part) if isinstance(part, int) else 0 for part in op.key]
    elif isinstance(op, Gather):
        least = [int(axis < len(others)) for axis in range(x.ndim)]
        others = [rebroadcast(index * (steps > 0), index.broadcastable) for index in others]
    elif isinstance(op, Max | Min | Argmax):
        least = [int(axis in op.axes) for axis in range(x.ndim)]
    else:
        return node.outputs
    if any(least := [0 if flag else n for n, flag in zip(least, x.broadcastable, strict=True)]):
        x = Spare(tuple(least))(x, as_size(cast(steps, "int64")))
    return node.with_inputs([x, *others]).outputs
