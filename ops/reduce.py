"""Reductions over axes, and their running forms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from graphc.graph.errors import ShapeError
from graphc.graph.op import Gradients, Known, Op
from graphc.graph.sizes import Shape
from graphc.graph.types import FLOATS, Array, TensorType, upcast
from graphc.graph.variable import Apply, Variable
from graphc.ops.constants import constant
from graphc.ops.elemwise import cast
from graphc.ops.scalar import eq, exp, isnan, mul, switch
from graphc.ops.shape import (
    Join,
    alloc,
    dimshuffle,
    filled_like,
    rebroadcast,
    reshape,
    restore_axes,
    size_of,
    sizes_of,
)


class _OverAxes(Op):
    axes: tuple[int, ...]  # ascending; they leave the output
    allows_empty: ClassVar[bool] = False

    def result_dtype(self, dtype: str) -> str:
        return dtype

    def infer(self, x: TensorType) -> TensorType:
        flags = [flag for axis, flag in enumerate(x.broadcastable) if axis not in self.axes]
        return TensorType(self.result_dtype(x.dtype), flags)

    def shape(self, x: Known) -> Shape:
        for axis in () if self.allows_empty or not x.runs else self.axes:
            if x.shape[axis] == 0:
                raise ShapeError(f"axis {axis} of {x} is empty, so it has no extreme value")
        return tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes)


class Reduce(_OverAxes):
    """Folds the axes with the elementwise function named `combine`."""

    combine: ClassVar[str]
    ufunc: ClassVar[np.ufunc]

    def accumulator(self, dtype: str) -> str:
        return dtype

    def reference(self, x: Array) -> Any:
        return self.ufunc.reduce(x, self.axes, self.accumulator(x.dtype.name))


class _Widening(Reduce):
    """Accumulates in 64 bits whatever the input's width, as Theano does."""

    dtype: str
    allows_empty = True

    def result_dtype(self, dtype: str) -> str:
        return self.dtype

    def accumulator(self, dtype: str) -> str:
        return widest(self.dtype if self.dtype in FLOATS else dtype)


def widest(dtype: str) -> str:
    return "float64" if dtype in FLOATS else "uint64" if dtype.startswith("uint") else "int64"


class Sum(_Widening):
    combine, ufunc = "add", np.add

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [alloc(restore_axes(g, self.axes), sizes_of(node.inputs[0]))]


def count_over(x: Variable, axes: Sequence[int], dtype: str) -> Variable:
    """How many elements each result of a reduction is taken over."""
    sizes = [size_of(x, axis) for axis in axes] or [constant(1, dtype="int64")]
    return cast(reduce(mul, sizes), dtype)


class Mean(Reduce):
    """In float64. Rounded once from there, the mean of a float32 constant is that constant."""

    combine, ufunc, allows_empty = "add", np.add, True

    def result_dtype(self, dtype: str) -> str:
        return "float64"

    def accumulator(self, dtype: str) -> str:
        return "float64"

    def reference(self, x: Array) -> Any:
        return super().reference(x) / math.prod(x.shape[axis] for axis in self.axes)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        (x,) = node.inputs
        g = cast(g, x.dtype) if x.dtype == "float32" else g  # the backward pass stays narrow
        return [alloc(restore_axes(g / count_over(x, self.axes, g.dtype), self.axes), sizes_of(x))]


class Prod(_Widening):
    combine, ufunc = "mul", np.multiply

    def grad(self, node: Apply, g: Variable) -> Gradients:
        """The factors before each one, times those after it. With no division, a zero is no special case."""
        (x,) = node.inputs
        order = [*(axis for axis in range(x.ndim) if axis not in self.axes), *self.axes]
        moved, last = dimshuffle(cast(x, "float64"), order), node.out.ndim
        sizes = sizes_of(moved)
        count = reduce(mul, sizes[last:] or [constant(1, dtype="int64")])
        lines = reshape(moved, [*sizes[:last], count])
        after = _flipped(_product_before(_flipped(lines, last), last), last)
        is_zero = eq(lines, 0)
        others = _product_before(lines, last) * after
        others = reshape(_zero_at_overflow(others, is_zero.sum(last, keepdims=True) > is_zero), sizes)
        others = dimshuffle(others, [order.index(axis) for axis in range(x.ndim)])
        return [cast(restore_axes(g, self.axes) * others, upcast(g.dtype, x.dtype))]


class _Extreme(Reduce):
    def grad(self, node: Apply, g: Variable) -> Gradients:
        """Every tied element gets the whole gradient."""
        return [switch(eq(restore_axes(node.out, self.axes), node.inputs[0]), restore_axes(g, self.axes), 0)]


class Max(_Extreme):
    combine, ufunc = "maximum", np.maximum


class Min(_Extreme):
    combine, ufunc = "minimum", np.minimum


class All(Reduce):
    combine, ufunc, allows_empty = "and", np.logical_and, True


class Any_(Reduce):
    combine, ufunc, allows_empty = "or", np.logical_or, True

    @property
    def name(self) -> str:
        return "Any"


class Argmax(_OverAxes):
    """The row-major position, within the axes, of the first NaN or else the first largest element."""

    def result_dtype(self, dtype: str) -> str:
        return "int64"

    def reference(self, x: Array) -> Any:
        moved = np.moveaxis(x, self.axes, range(-len(self.axes), 0))
        kept = moved.shape[: x.ndim - len(self.axes)]
        return moved.reshape(*kept, int(np.prod(moved.shape[len(kept) :]))).argmax(-1)


class Cumulative(Op):
    """The running sum ("add") or product ("mul") along an axis, accumulated in 64 bits."""

    combine: str
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Any:
        ufunc = np.add if self.combine == "add" else np.multiply
        return ufunc.accumulate(x, self.axis, np.dtype(widest(x.dtype.name)))

    def grad(self, node: Apply, g: Variable) -> Gradients:
        (x,), axis = node.inputs, self.axis
        if self.combine == "add":
            return [_flipped(self(_flipped(g, axis)), axis)]
        wide = cast(x, "float64")
        before, after = _product_before(wide, axis), _from_the_end(wide, cast(g, "float64"), axis)
        return [cast(_zero_at_overflow(before * after, eq(before, 0)), g.dtype)]

    @property
    def name(self) -> str:
        return "Cumsum" if self.combine == "add" else "Cumprod"

    def __str__(self) -> str:
        return f"{self.name}{{axis={self.axis}}}"


class Recurrence(Op):
    """(a, b) -> y, with y[i] = a[i] * y[i - 1] + b[i] along an axis and y[0] = b[0], in float64.

    The gradient of a running product is one, and so is its own. A factor of 0 also cancels an overflow.
    """

    axis: int

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return a

    def reference(self, a: Array, b: Array) -> Array:
        result = b.copy()
        y, factors = np.moveaxis(result, self.axis, 0), np.moveaxis(a, self.axis, 0)
        for i in range(1, len(y)):
            y[i] += np.where(factors[i] == 0, 0, factors[i] * y[i - 1])
        return result

    def grad(self, node: Apply, g: Variable) -> Gradients:
        by_b = _from_the_end(node.inputs[0], g, self.axis)
        return [by_b * _shifted(node.out, self.axis, 0), by_b]


def _zero_at_overflow(product: Variable, has_zero: Variable) -> Variable:
    return switch(has_zero & isnan(product), 0, product)


def _along(x: Variable, axis: int, part: slice) -> Variable:
    return x[(*[slice(None)] * axis, part)]


def _flipped(x: Variable, axis: int) -> Variable:
    return _along(x, axis, slice(None, None, -1))


def _shifted(x: Variable, axis: int, first: int) -> Variable:
    """`x` one place later along an axis, after `first`."""
    parts = filled_like(_along(x, axis, slice(1)), first), _along(x, axis, slice(-1))
    return rebroadcast(reshape(Join(axis)(*parts), sizes_of(x)), x.broadcastable)


def _product_before(x: Variable, axis: int) -> Variable:
    return Cumulative("mul", axis)(_shifted(x, axis, 1))


def _from_the_end(a: Variable, b: Variable, axis: int) -> Variable:
    """y[i] = b[i] + a[i + 1] * y[i + 1]: the transpose of a `Recurrence`."""
    return _flipped(Recurrence(axis)(_shifted(_flipped(a, axis), axis, 0), _flipped(b, axis)), axis)


class LogSumExp(_OverAxes):
    """log(sum(exp(x))), with the maximum taken out first."""

    allows_empty = True

    def reference(self, x: Array) -> Any:
        top = x.max(self.axes, keepdims=True, initial=-np.inf)
        top = np.where(np.isinf(top), 0, top)
        return np.log(np.exp(x - top).sum(self.axes, "float64")) + top.squeeze(self.axes)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        """The output is rounded at the size of `x`, so the shares are made to add up to 1 again."""
        shares = exp(node.inputs[0] - restore_axes(node.out, self.axes))
        return [restore_axes(g / shares.sum(self.axes), self.axes) * shares]
