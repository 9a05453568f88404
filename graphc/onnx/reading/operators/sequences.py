"""Sequences and optionals inside a model, whose lengths are known when the graph is built."""

from __future__ import annotations

from typing import Any

import graphc.tensor as T
from graphc.graph.variable import Variable
from graphc.onnx.reading.context import Context, Value, converts
from graphc.onnx.reading.facts import fixed_size
from graphc.onnx.reading.operators.shapes import pieces
from graphc.ops.constants import constant

_Tensors = list[Variable]


@converts("SequenceEmpty")
def empty(c: Context, *, dtype: int = 0) -> _Tensors:
    return []


@converts("SequenceConstruct")
def listed(c: Context, *tensors: Variable) -> _Tensors:
    return list(tensors)


@converts("SequenceLength")
def length(c: Context, tensors: _Tensors) -> Variable:
    return fixed_size(len(tensors))


@converts("SequenceAt")
def item(c: Context, tensors: _Tensors, position: Variable) -> Variable:
    return tensors[int(c.number(position, "the position"))]


@converts("SequenceInsert")
def inserted(c: Context, tensors: _Tensors, x: Variable, position: Variable | None = None) -> _Tensors:
    place = len(tensors) if position is None else c.number(position, "the position")
    return [*tensors[:place], x, *tensors[place:]]


@converts("SequenceErase")
def erased(c: Context, tensors: _Tensors, position: Variable | None = None) -> _Tensors:
    rest = list(tensors)
    del rest[-1 if position is None else c.number(position, "the position")]
    return rest


@converts("ConcatFromSequence")
def joined(c: Context, tensors: _Tensors, *, axis: int, new_axis: int) -> Variable:
    return T.stack(tensors, axis) if new_axis else T.concatenate(tensors, axis)


@converts("SplitToSequence")
def split(c: Context, x: Variable, split: Variable | None = None, *, axis: int, keepdims: int) -> _Tensors:
    if split is not None and split.ndim:
        return pieces(c, x, axis, c.entries(split))
    size = c.length(x, axis, "the number of pieces")
    each = 1 if split is None else c.number(split, "the length of a piece")
    parts = pieces(c, x, axis, [fixed_size(min(each, size - start)) for start in range(0, size, each)])
    return [T.squeeze(part, axis) for part in parts] if split is None and not keepdims else parts


@converts("Optional", "OptionalGetElement")
def content(c: Context, x: Value = None, *, type: Any = None) -> Value:
    return x


@converts("OptionalHasElement")
def is_full(c: Context, x: Value = None) -> Variable:
    return constant(x is not None, dtype="bool")
