"""Ops that pass their input through, and check or show something on the way."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphc.graph.errors import CheckError, GraphError, LabelError
from graphc.graph.op import Gradients, Known, Op
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.indexing import outside


class _PassThrough(Op):
    takes_half = True

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x

    def reference(self, x: Array, *others: Array) -> Array:
        return x

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [g]

    def __str__(self) -> str:
        return self.name


class Check(_PassThrough):
    """(x, a bool scalar) -> x, if the scalar is true."""

    message: str
    error: type[GraphError] = CheckError

    def check(self, x: Known, holds: Known) -> None:
        if not holds.value:
            raise self.error(self.message.removesuffix("."))

    @property
    def name(self) -> str:
        return "Assert"


class Lengths(_PassThrough):
    """(a length per example, the most that one may be) -> the lengths."""

    what: str

    def check(self, lengths: Known, most: Known) -> None:
        for length, (example,) in outside(lengths.value, 0, most.number + 1):
            raise LabelError(
                f"example {example} has {self.what} {length}, but there is room for {most.number}"
            )


class Show(_PassThrough):
    """Hands its input to a Python function."""

    show: Callable[[Array], None]
    on_host = True

    def reference(self, x: Array, *others: Array) -> Array:
        self.show(x)
        return x

    @property
    def name(self) -> str:
        return "Print"


class Fetch(_PassThrough):
    """Brings a scalar that kernels computed to the host, because a shape depends on it."""

    on_host = True
