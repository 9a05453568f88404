"""Sorting and searching."""

from __future__ import annotations

import math

import numpy as np

from graphc.graph.types import FLOATS
from graphc.onnx.writing.builder import Value
from graphc.onnx.writing.elementwise import FORMULAS, log, signed
from graphc.onnx.writing.registry import Site, converts
from graphc.ops.distinct import RowRanks
from graphc.ops.ordering import Argsort, Rises, SearchSorted

_LOWEST = -(2**63)


def as_signed(x: Value) -> Value:
    """uint64, which few kernels compare, as int64 in the same order. Other dtypes stay."""
    return x.cast("int64").op("BitwiseXor", _LOWEST) if x.dtype == "uint64" else x


def from_signed(x: Value, dtype: str) -> Value:
    return x.op("BitwiseXor", _LOWEST).cast(dtype) if dtype == "uint64" else x


def _ordinal(x: Value) -> Value:
    """A float's bits are worked out from its value, since this opset cannot reinterpret them."""
    if x.dtype not in FLOATS:
        return x
    limits, integers = np.finfo(x.dtype), x.dtype.replace("float", "int")
    a = abs(x).cast("float64").at_most(float(limits.max))

    def power(exponent: Value) -> Value:
        return a.like(2).op("Pow", exponent)

    exponent = (log(a.at_least(float(limits.tiny))) / math.log(2)).op("Round").at_most(limits.maxexp - 1)
    exponent = (exponent - (a < power(exponent)).cast("float64")).at_least(limits.minexp)
    digits = (a / power(exponent) * 2.0**limits.nmant).cast(integers)
    bits = (exponent - limits.minexp).cast(integers) * 2**limits.nmant + digits + x.op("IsInf").cast(integers)
    return x.op("IsNaN").where(np.iinfo(integers).max, signed(bits, x))


FORMULAS["ordinal"] = _ordinal


@converts(Argsort)
def _argsort(site: Site[Argsort], x: Value) -> Value:
    """TopK keeps equal elements in order, but has no place for NaN."""
    builder, axis = site.builder, site.op.axis
    operands, _, working = builder.operands("TopK", [as_signed(_ordinal(x)), [x.length(axis)]])
    return builder.node("TopK", operands, [working, "int64"], axis=axis, largest=0)[1]


def _bisect(x: Value, values: Value, side: str) -> Value:
    builder, length = x.builder, x.length(0)
    values, x = _ordinal(values), _ordinal(x).op("Pad", [0, 1])  # so that a finished search can look too

    def halve(step: Value, low: Value, high: Value) -> tuple[list[Value], list[Value], None]:
        middle = (low + high) / 2
        found = x.op("Gather", middle)
        is_above = (found < values if side == "left" else found <= values) & (low < high)
        return [is_above.where(middle + 1, low), is_above.where(high, middle)], [], None

    steps = (log(length.cast("float32") + 1) / math.log(2)).cast("int64") + 2
    ends = [end.op("Expand", values.op("Shape")) for end in (builder.constant(0), length)]
    return builder.loop(steps, ends, halve)[0]


@converts(SearchSorted)
def _search_sorted(site: Site[SearchSorted], x: Value, values: Value) -> Value:
    return _bisect(x, values, site.op.side)


@converts(Rises)
def _rises(site: Site[Rises], counts: Value, total: Value) -> Value:
    return _bisect(counts.cast("int64"), site.builder.count_to(total.cast("int64")), "right")


@converts(RowRanks)
def _row_ranks(site: Site[RowRanks], x: Value) -> Value:
    operands, _, working = site.builder.operands("Unique", [as_signed(x)])
    return site.builder.node("Unique", operands, [working, "int64", "int64"], axis=site.op.axis)[2]
