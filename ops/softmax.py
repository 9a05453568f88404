"""Softmax, its logarithm, and cross-entropy fused with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphc.graph.errors import IndexRangeError, LabelError, ShapeError
from graphc.graph.op import Gradients, Known, Op
from graphc.graph.sizes import Shape, differ, less
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.constants import constant
from graphc.ops.elemwise import broadcast_shape
from graphc.ops.indexing import Range, SetSlice, outside
from graphc.ops.scalar import eq, exp, isinf, switch
from graphc.ops.shape import Arange, alloc, require_float, restore_axes, size_of


def _total(x: Array, axis: int) -> Array:
    return np.asarray(x.sum(axis, "float64", keepdims=True), x.dtype)


def log_softmax(x: Array, axis: int = -1) -> Array:
    """The maximum is subtracted first, so exp cannot overflow."""
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    result: Array = shifted - np.log(_total(np.exp(shifted), axis))
    return result


def unless_excluded(log_p: Variable, targets: Variable) -> Variable:
    """A class with no chance and a target of 0 adds nothing to a cross-entropy, though its log is -inf."""
    return switch(eq(targets, 0) & isinf(log_p), 0, log_p)


class _AlongAxis(Op):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require_float(self, x)
        return x


class Softmax(_AlongAxis):
    def reference(self, x: Array) -> Any:
        scaled = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        return scaled / _total(scaled, self.axis)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [_through_softmax(node.out, g, self.axis)]


class LogSoftmax(_AlongAxis):
    def reference(self, x: Array) -> Array:
        return log_softmax(x, self.axis)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [g - exp(node.out) * g.sum(self.axis, keepdims=True)]


def _through_softmax(p: Variable, g: Variable, axis: int) -> Variable:
    return p * (g - (g * p).sum(axis, keepdims=True))


class _ByLabel(Op):
    """An op of a matrix and one label per row.

    With `as_index` it stands for `x[arange(n), labels]`, so a negative label counts from the end and
    there may be fewer labels than rows.
    """

    as_index: bool = False

    def rows(self, x: Known, labels: Known) -> Shape:
        mismatch = f"{x} has {x.shape[0]} rows, but {labels} has {labels.shape[0]} labels"
        if self.as_index and less(x.shape[0], labels.shape[0]):
            raise IndexRangeError(mismatch)
        if not self.as_index and differ(x.shape[0], labels.shape[0]):
            raise ShapeError(mismatch)
        if x.shape[1] == 0 and differ(labels.shape[0], 0):
            raise LabelError(f"{x} has no columns, so no label is in range")
        return labels.shape

    def check(self, x: Known, labels: Known) -> None:
        classes = int(x.shape[1])
        for label, (row,) in outside(labels.value, -classes if self.as_index else 0, classes):
            error = IndexRangeError if self.as_index else LabelError
            raise error(f"label {label}, at [{row}] in {labels}, is out of range for {classes} classes")

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]


class Pick(_ByLabel):
    """Each row's entry at its label."""

    selects = True

    def infer(self, x: TensorType, labels: TensorType) -> TensorType:
        return x.clone(broadcastable=labels.broadcastable)

    def shape(self, x: Known, labels: Known) -> Shape:
        return self.rows(x, labels)

    def reference(self, x: Array, labels: Array) -> Any:
        return x[np.arange(len(labels)), labels]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        x, labels = node.inputs
        classes = Arange("int64")(constant(0), size_of(x, 1), constant(1))
        return [switch(eq(classes, labels.dimshuffle(0, "x")), g.dimshuffle(0, "x"), 0)]


class SoftmaxCrossEntropy(_ByLabel):
    """(logits, labels) -> (-log softmax at each label, the gradient of their sum)."""

    gradient: bool = True

    def infer(self, x: TensorType, labels: TensorType) -> list[TensorType]:
        return [x.clone(broadcastable=labels.broadcastable), x][: 1 + self.gradient]

    def shape(self, x: Known, labels: Known) -> list[Shape]:
        return [self.rows(x, labels), x.shape][: 1 + self.gradient]

    def reference(self, x: Array, labels: Array) -> list[Array]:
        picked = np.arange(len(labels)), labels
        log_p = log_softmax(x[: len(labels)])
        if not self.gradient:
            return [-log_p[picked]]
        slope = np.zeros_like(x)
        slope[: len(labels)] = np.exp(log_p)
        slope[picked] -= 1
        return [-log_p[picked], slope]

    def first_output_only(self) -> Op:
        return replace(self, gradient=False)

    def grad(self, node: Apply, g: Variable | None, g_slope: Variable | None) -> Gradients:
        x, labels = node.inputs
        terms = []
        if g is not None:
            terms.append(node.outputs[1] * self._per_row(g, x))
        if g_slope is not None:
            used = self._per_row(alloc(constant(1), [size_of(labels, 0)]), x)
            terms.append(_through_softmax(Softmax(1)(x), g_slope, 1) * used)
        return [sum(terms[1:], terms[0])]

    def _per_row(self, values: Variable, x: Variable) -> Variable:
        """A column with one value per row of `x`: zero for rows that have no label."""
        if self.as_index:
            zeros = alloc(constant(0, dtype=values.dtype), [size_of(x, 0)])
            values = SetSlice((Range(stop="?"),), add=False)(zeros, values, size_of(values, 0))
        return values.dimshuffle(0, "x")


class DenseCrossEntropy(Op):
    """(logits, target distributions) -> (-sum(targets * log softmax) over the last axis, its gradient)."""

    gradient: bool = True

    def infer(self, x: TensorType, targets: TensorType) -> list[TensorType]:
        return [x.clone(broadcastable=x.broadcastable[:-1]), x][: 1 + self.gradient]

    def shape(self, x: Known, targets: Known) -> list[Shape]:
        shape = broadcast_shape(x, targets)
        return [shape[:-1], shape][: 1 + self.gradient]

    def reference(self, x: Array, targets: Array) -> list[Array]:
        log_p = log_softmax(x)
        costs = -(targets * np.where((targets == 0) & np.isinf(log_p), 0, log_p)).sum(-1)
        return [costs, np.exp(log_p) * targets.sum(-1, keepdims=True) - targets] if self.gradient else [costs]

    def first_output_only(self) -> Op:
        return replace(self, gradient=False)

    def grad(self, node: Apply, g: Variable | None, g_slope: Variable | None) -> Gradients:
        x, targets = node.inputs
        last = x.ndim - 1
        terms = []
        if g is not None:
            g = restore_axes(g, [last])
            terms.append((node.outputs[1] * g, -g * unless_excluded(LogSoftmax(last)(x), targets)))
        if g_slope is not None:
            p = Softmax(last)(x)
            by_x = _through_softmax(p, g_slope, last) * targets.sum(last, keepdims=True)
            terms.append((by_x, (g_slope * p).sum(last, keepdims=True) - g_slope))
        return [sum(column[1:], column[0]) for column in zip(*terms, strict=True)]
