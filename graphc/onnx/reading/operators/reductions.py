"""Ops along axes: sums, extremes, running totals and softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.graph.sizes import less
from graphc.graph.types import FLOATS
from graphc.graph.variable import Variable
from graphc.onnx.reading.context import Context, Setting, converts
from graphc.onnx.reading.operators.indexing import positions
from graphc.onnx.reading.operators.shapes import flatten
from graphc.ops import scalar
from graphc.ops.elemwise import Cast
from graphc.ops.half import widened
from graphc.ops.markers import DisconnectedGrad
from graphc.ops.reduce import Sum
from graphc.ops.shape import DimShuffle, reshape
from graphc.tensor.arguments import axes_of, index_along, one_axis

_REDUCTIONS: dict[str, Callable[..., Variable]] = {
    "ReduceSum": T.sum,
    "ReduceProd": T.prod,
    "ReduceMean": T.mean,
    "ReduceMax": T.max,
    "ReduceMin": T.min,
    "ReduceLogSumExp": T.logsumexp,
    "ReduceL1": lambda x, **along: T.sum(abs(x), **along),
    "ReduceL2": lambda x, **along: T.norm(x, 2, **along),
    "ReduceSumSquare": lambda x, **along: T.sum(T.sqr(x), **along),
    "ReduceLogSum": lambda x, **along: T.log(T.sum(x, **along)),
}


def _extreme(dtype: str, highest: bool) -> Any:
    if dtype in FLOATS:
        return np.inf if highest else -np.inf
    return highest if dtype == "bool" else np.iinfo(dtype).max if highest else np.iinfo(dtype).min


@converts(*_REDUCTIONS)
def reduced(
    c: Context, x: Variable, axes: Setting = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Variable:
    over = axes_of(c.axes(axes) or ([] if noop_with_empty_axes else None), x.ndim)
    x, name = widened(x), c.node.op_type
    if name in ("ReduceMax", "ReduceMin", "ReduceLogSumExp"):  # graphc's own refuse an empty axis
        widths = [(0, int(axis in over and not less(0, size))) for axis, size in enumerate(c.facts.shape(x))]
        if any(map(any, widths)):
            x = T.pad(x, widths, constant_values=_extreme(x.dtype, name == "ReduceMin"))
    return _REDUCTIONS[name](x, axis=list(over), keepdims=bool(keepdims))


@converts("ArgMax", "ArgMin")
def extreme_position(
    c: Context, x: Variable, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Variable:
    find, axis = T.argmax if c.node.op_type == "ArgMax" else T.argmin, one_axis(axis, x.ndim)
    if not select_last_index:
        return find(x, axis, bool(keepdims))
    return c.sizes(x)[axis] - 1 - find(index_along(x, axis, slice(None, None, -1)), axis, bool(keepdims))


@converts("CumSum", "CumProd")
def running(c: Context, x: Variable, axis: Variable, *, exclusive: int, reverse: int) -> Variable:
    along, is_sum = one_axis(c.number(axis, "the axis"), x.ndim), c.node.op_type == "CumSum"
    order = slice(None, None, -1 if reverse else None)
    y = (T.cumsum if is_sum else T.cumprod)(index_along(x, along, order), along)
    if exclusive:
        widths = [(int(own == along), 0) for own in range(x.ndim)]
        y = index_along(T.pad(y, widths, constant_values=int(not is_sum)), along, slice(-1))
    return index_along(y, along, order)


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(c: Context, x: Variable, *, axis: int) -> Variable:
    """Before opset 13, it is over all the axes from `axis` on."""
    axis = one_axis(axis, x.ndim)
    if c.version < 13 and axis != x.ndim - 1:
        return reshape(softmax(c, flatten(c, x, axis=axis), axis=1), c.sizes(x))
    if c.node.op_type == "Hardmax":
        return T.eq(T.argmax(x, axis, True), positions(c, x, axis))
    return T.nnet.softmax(x, axis) if c.node.op_type == "Softmax" else _log_softmax(widened(x), axis)


def _log_softmax(x: Variable, axis: int) -> Variable:
    """ONNX asks for the digits of a log-probability near 0, which a sum that includes the 1 would lose."""
    shifted = x + -DisconnectedGrad()(T.max(x, axis, True))
    is_top = T.eq(shifted, 0)
    others = T.sum(T.switch(is_top, T.expm1(shifted), T.exp(shifted)), axis, keepdims=True)
    return shifted - T.log1p(others + (T.sum(T.cast(is_top, x.dtype), axis, keepdims=True) - 1))


def _uncast(x: Variable) -> Variable:
    while x.owner and isinstance(x.owner.op, Cast) and x.owner.inputs[0].dtype in FLOATS:
        x = x.owner.inputs[0]
    return x


@converts("Sub")
def subtract(c: Context, a: Variable, b: Variable) -> Variable:
    """`a - log(sum(exp(a)))` is how a log-softmax is written out, and loses the same digits."""
    chain, x = list[object](), _uncast(b)
    while x.owner and len(chain) < 4:
        chain.append(x.owner.op)
        x = _uncast(x.owner.inputs[0])
    match chain:
        case [scalar.log, DimShuffle(order=order), Sum(axes=(axis,)), scalar.exp] if x is _uncast(a):
            if order == (*range(axis), "x", *range(axis, a.ndim - 1)):
                return _log_softmax(widened(a), axis)
    return T.sub(*c.aligned(a, b))


@converts("GlobalAveragePool", "GlobalMaxPool")
def pooled_whole(c: Context, x: Variable) -> Variable:
    return (T.max if c.node.op_type == "GlobalMaxPool" else T.mean)(x, range(2, x.ndim), keepdims=True)


@converts("GlobalLpPool")
def norm_of_maps(c: Context, x: Variable, *, p: int) -> Variable:
    return T.norm(x, p, range(2, x.ndim), True)


@converts("LpNormalization")
def unit_length(c: Context, x: Variable, *, axis: int, p: int) -> Variable:
    length = T.norm(widened(x), p, axis, True)
    return x / T.switch(T.eq(length, 0), 1, length)
