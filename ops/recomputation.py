"""The two marks that `recompute` leaves in a graph."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.graph.op import Gradients, Known, Op
from graphc.graph.sizes import Shape
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable


class Recomputed(Op):
    """(*results, *arguments) -> results, whose gradient computes them again from the arguments."""

    results: int
    takes_half = True

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return list(inputs[: self.results])

    def shape(self, *inputs: Known) -> list[Shape]:
        return [x.shape for x in inputs[: self.results]]

    def reference(self, *inputs: Array) -> list[Array]:
        return list(inputs[: self.results])

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[: self.results]

    def grad(self, node: Apply, *grads: Variable | None) -> Gradients:
        return grads


class Again(Op):
    """(x, after) -> x. What is computed from it is not merged with what is from x, and waits for `after`."""

    is_view = True

    def infer(self, x: TensorType, after: TensorType) -> TensorType:
        return x

    def reference(self, x: Array, after: Array) -> Array:
        return x

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [g]
