"""Centring a tensor, and the two ops of batch normalisation.

Composed from subtractions and sums, batch norm would store the centred input and take four sums going back.
With the two ops it stores only its output, and takes two sums each way.

Both are given statistics of their input, and count as functions of that input alone: their gradients
already allow for how the statistics move with it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphc.graph.op import Gradients, Known, Op
from graphc.graph.sizes import Shape
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import Pointwise, cast
from graphc.ops.markers import DisconnectedGrad
from graphc.ops.reduce import Mean, Sum, count_over
from graphc.ops.scalar import sqr
from graphc.ops.shape import require_float, restore_axes, sum_to


class Centred(NamedTuple):
    """The deviations from the mean are `shifted - residual`. The statistics keep their axes."""

    mean: Variable
    shifted: Variable  # the tensor less its rounded mean
    residual: Variable  # the mean of that: what the rounding lost

    def squares(self, axes: tuple[int, ...]) -> Variable:
        """The sum of the squared deviations, without its axes."""
        return Comoment(axes)(self.shifted, self.shifted, self.residual, self.residual)


def centre(x: Variable, axes: tuple[int, ...]) -> Centred:
    """A float tensor's deviations: zero for a constant, and accurate however large the mean is."""
    wide = Mean(axes)(x)
    mean = cast(wide, x.dtype)
    shift = DisconnectedGrad()(mean)  # the deviations are the same for any shift
    shifted = x + -restore_axes(shift, axes)  # as a subtraction, a rule would correct it once more
    # With no wider dtype to hold the rest of the mean, it takes a second pass.
    residual = Mean(axes)(shifted) if x.dtype == "float64" else cast(wide - cast(shift, "float64"), x.dtype)
    return Centred(restore_axes(mean, axes), shifted, restore_axes(residual, axes))


class Comoment(Op):
    """(a, b, a's mean, b's mean) -> the sum over `axes` of the products of their deviations.

    a and b have one shape. The means are over `axes`, and keep them.
    """

    axes: tuple[int, ...]

    def infer(self, a: TensorType, *others: TensorType) -> TensorType:
        require_float(self, a, *others)
        return Sum(self.axes, a.dtype).infer(a)

    def shape(self, a: Known, *others: Known) -> Shape:
        return Sum(self.axes, a.variable.dtype).shape(a)

    def reference(self, a: Array, b: Array, mean_a: Array, mean_b: Array) -> Any:
        return ((a - mean_a) * (b - mean_b)).sum(self.axes, "float64")

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:2]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        a, b, mean_a, mean_b = node.inputs
        g = restore_axes(g, self.axes)
        return [g * (b - mean_b), g * (a - mean_a)]


class Moment(Op):
    """(a, b, b's centre) -> the sum over `axes` of a * (b - centre), in float64. Only rewrites make it."""

    axes: tuple[int, ...]

    def infer(self, a: TensorType, *others: TensorType) -> TensorType:
        return Sum(self.axes, "float64").infer(a)

    def shape(self, a: Known, *others: Known) -> Shape:
        return Sum(self.axes, "float64").shape(a)

    def reference(self, a: Array, b: Array, centre: Array) -> Any:
        return (a.astype("float64") * (b.astype("float64") - centre)).sum(self.axes)


class BatchNorm(Pointwise):
    """(x, gamma, beta, mean, inverse) -> (x - mean) * (inverse * gamma) + beta.

    `inverse` is 1 / sqrt(x's variance + a constant). All but x have length 1 along `axes`.
    """

    axes: tuple[int, ...]

    def signature(self, *dtypes: str) -> tuple[tuple[str, ...], str]:
        return dtypes, dtypes[0]

    def reference(self, x: Array, gamma: Array, beta: Array, mean: Array, inverse: Array) -> Any:
        return (x - mean) * (inverse * gamma) + beta

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:3]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        x, gamma, beta, mean, inverse = node.inputs
        g, count = cast(g, x.dtype), count_over(x, self.axes, x.dtype)
        total = g.sum(self.axes, keepdims=True)
        mean_g = total / count
        moment = restore_axes(Comoment(self.axes)(g, x, mean_g, mean), self.axes)
        by_x = (g - mean_g - (x - mean) * (sqr(inverse) * moment / count)) * (inverse * gamma)
        return [sum_to(by_x, x), sum_to(moment * inverse, gamma), sum_to(total, beta)]
