"""Products and reductions, their running forms, and the ops that normalise."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from graphc.graph.types import FLOATS
from graphc.onnx.writing.builder import Value
from graphc.onnx.writing.elementwise import exp, log
from graphc.onnx.writing.indexing import product
from graphc.onnx.writing.ordering import as_signed, from_signed
from graphc.onnx.writing.registry import Site, converts
from graphc.ops.matmul import MatMul
from graphc.ops.normalisation import BatchNorm, Comoment
from graphc.ops.reduce import (
    All,
    Any_,
    Argmax,
    Cumulative,
    LogSumExp,
    Max,
    Mean,
    Min,
    Prod,
    Recurrence,
    Sum,
    widest,
)
from graphc.ops.softmax import DenseCrossEntropy, LogSoftmax, Pick, Softmax, SoftmaxCrossEntropy


@converts(MatMul)
def _matmul(site: Site[MatMul], a: Value, b: Value) -> Value:
    return a.op("MatMul", b)


def _as_lines(x: Value, axes: Sequence[int], dtype: str) -> Value:
    """With `axes` as one, at the end."""
    others, lengths = [axis for axis in range(x.ndim) if axis not in axes], x.lengths()
    moved = x.cast(dtype).transpose([*others, *axes])
    count = product([x.builder.constant(1), *(lengths[axis] for axis in axes)])
    return moved if len(axes) == 1 else moved.reshape([*(lengths[axis] for axis in others), count])


@converts(Sum, Prod)
def _sum_or_product(site: Site[Sum], x: Value) -> Value:
    """A float32 sum stays in float32, as runtimes expect. A product could overflow on the way."""
    op, accumulator = site.op, site.op.accumulator(x.dtype)
    if isinstance(op, Sum) and x.dtype == site.dtype == "float32":
        accumulator = "float32"
    if accumulator in FLOATS or not op.axes:
        name = "ReduceSum" if isinstance(op, Sum) else "ReduceProd"
        return x.cast(accumulator).reduce(name, op.axes).cast(site.dtype)
    # ONNX Runtime reduces integers in float64, which neither holds nor wraps large ones.
    lines, last = _as_lines(x, op.axes, accumulator), site.node.out.ndim
    lines = lines.op("Pad", [0] * (2 * last + 1) + [1], int(isinstance(op, Prod)))  # none is empty now
    running = lines.op("CumSum", last) if isinstance(op, Sum) else _running(_times, last, last + 1, lines)
    return running.op("Gather", -1, axis=last).cast(site.dtype)


@converts(Mean)
def _mean(site: Site[Mean], x: Value) -> Value:
    return x.cast("float64").reduce("ReduceMean", site.op.axes)


@converts(Max, Min)
def _extreme(site: Site[Max], x: Value) -> Value:
    return from_signed(as_signed(x).reduce(f"Reduce{site.op.name}", site.op.axes), x.dtype)


@converts(All, Any_)
def _all_or_any(site: Site[Any], x: Value) -> Value:
    is_all = isinstance(site.op, All)
    count = (~x.cast("bool") if is_all else x).cast("bool").cast("float32").reduce("ReduceSum", site.op.axes)
    return (count.equals(0) if is_all else count > 0).cast(site.dtype)


@converts(Argmax)
def _argmax(site: Site[Argmax], x: Value) -> Value:
    axes = site.op.axes
    lines, axis = (x, axes[0]) if len(axes) == 1 else (_as_lines(x, axes, x.dtype), site.node.out.ndim)
    return as_signed(lines).op("ArgMax", axis=axis, keepdims=0)


@converts(LogSumExp)
def _log_sum_exp(site: Site[LogSumExp], x: Value) -> Value:
    axes = site.op.axes
    top = x.reduce("ReduceMax", axes, keep=True)
    top = top.op("IsInf").where(0, top)
    return log(exp(x - top).reduce("ReduceSum", axes)) + top.squeeze(*axes)


def _times(before: Value, x: Value) -> Value:
    return before * x


def _running(combine: Callable[..., Value], axis: int, ndim: int, *inputs: Value, first: int = 1) -> Value:
    """y[i] = combine(y[i - 1], *inputs at i) along an axis, from y[-1] = `first`."""
    order = [axis, *(other for other in range(ndim) if other != axis)]
    rows = [x.transpose(order) for x in inputs]
    shape = rows[0].op("Shape")

    def step(t: Value, before: Value) -> tuple[list[Value], list[Value], None]:
        result = combine(before, *(x.op("Gather", t) for x in rows))
        return [result], [result], None

    start = rows[0].like(first).op("Expand", shape.cut(0, 1, ndim))
    _, stack = shape.builder.loop(shape.op("Gather", 0), [replace(start, shape=(None,) * (ndim - 1))], step)
    return stack.reshape(shape).transpose([order.index(other) for other in range(ndim)])


@converts(Cumulative)
def _cumulative(site: Site[Cumulative], x: Value) -> Value:
    wide, axis = x.cast(widest(x.dtype)), site.op.axis
    result = wide.op("CumSum", axis) if site.op.combine == "add" else _running(_times, axis, x.ndim, wide)
    return result.cast(site.dtype)


@converts(Recurrence)
def _recurrence(site: Site[Recurrence], a: Value, b: Value) -> Value:
    def combine(before: Value, factor: Value, term: Value) -> Value:
        return (factor.equals(0) | before.equals(0)).where(0, factor * before) + term

    return _running(combine, site.op.axis, a.ndim, a, b, first=0)


@converts(Softmax, LogSoftmax)
def _softmax(site: Site[Softmax], x: Value) -> Value:
    return x.op(site.op.name, axis=site.op.axis)


def _picked(x: Value, labels: Value) -> Value:
    return x.op("GatherElements", labels.cast("int64").unsqueeze(1), axis=1).squeeze(1)


@converts(Pick)
def _pick(site: Site[Pick], x: Value, labels: Value) -> Value:
    return _picked(x.cut(0, 0, labels.length(0)), labels)


@converts(SoftmaxCrossEntropy)
def _cross_entropy(site: Site[SoftmaxCrossEntropy], x: Value, labels: Value) -> list[Value]:
    rows, classes, count = x.length(0), x.length(1), labels.length(0)
    log_p = x.cut(0, 0, count).op("LogSoftmax", axis=1)
    is_label = site.builder.count_to(classes).equals(labels.cast("int64").op("Mod", classes).unsqueeze(1))
    slope = (exp(log_p) - is_label.cast(x.dtype)).op("Pad", [0, 0, rows - count, 0])
    return [-_picked(log_p, labels), slope][: len(site.node.outputs)]


@converts(DenseCrossEntropy)
def _dense_cross_entropy(site: Site[DenseCrossEntropy], x: Value, targets: Value) -> list[Value]:
    last = [x.ndim - 1]
    log_p = x.op("LogSoftmax", axis=-1)
    terms = targets * (targets.equals(0) & log_p.equals(-math.inf)).where(0, log_p)
    slope = exp(log_p) * targets.reduce("ReduceSum", last, keep=True) - targets
    return [-terms.reduce("ReduceSum", last), slope][: len(site.node.outputs)]


@converts(Comoment)
def _comoment(site: Site[Comoment], a: Value, b: Value, mean_a: Value, mean_b: Value) -> Value:
    return ((a - mean_a) * (b - mean_b)).reduce("ReduceSum", site.op.axes)


@converts(BatchNorm)
def _batch_norm(
    site: Site[BatchNorm], x: Value, gamma: Value, beta: Value, centre: Value, inverse: Value
) -> Value:
    return (x - centre) * (inverse * gamma) + beta
