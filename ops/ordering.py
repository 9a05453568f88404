"""Sorting and searching. NaN counts as larger than any number, as in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphc.graph.op import Known, Op
from graphc.graph.sizes import Shape
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import Elemwise
from graphc.ops.indexing import Key, Slice


def _ordinal(x: Array) -> Any:
    if x.dtype.kind != "f":
        return x
    greatest = np.iinfo(integers := f"i{x.itemsize}").max
    magnitude = np.asarray(x).view(integers) & greatest
    return np.where(np.isnan(x), greatest, np.where(x < 0, -magnitude, magnitude))


# Integers in the order of the floats. Their complements reverse it with NaN first, which negation cannot do.
ordinal = Elemwise("ordinal", 1, lambda dtype: ((dtype,), dtype.replace("float", "int")), _ordinal, None)


class Argsort(Op):
    """The positions that put an axis in ascending order. Equal elements keep their order."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x.clone("int64")

    def reference(self, x: Array) -> Any:
        return np.argsort(x, self.axis, "stable")


class PartialArgsort(Op):
    """(x, *bounds) -> `argsort(x)[key]`, for a key that only cuts the axis short."""

    axis: int
    key: Key

    def infer(self, x: TensorType, *bounds: TensorType) -> TensorType:
        return Slice(self.key).infer(x.clone("int64"))

    def shape(self, x: Known, *bounds: Known) -> Shape:
        return Slice(self.key).shape(x, *bounds)

    def reference(self, x: Array, *bounds: Array) -> Any:
        return Slice(self.key).reference(Argsort(self.axis).reference(x), *bounds)

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[1:]

    def __str__(self) -> str:
        return f"Argsort[{', '.join(map(str, self.key))}]"


class Rises(Op):
    """(the running count of marks in a vector, how many there are) -> the positions of the marks."""

    def infer(self, counts: TensorType, total: TensorType) -> TensorType:
        return TensorType("int64", [False])

    def shape(self, counts: Known, total: Known) -> Shape:
        return (total.number,)

    def reference(self, counts: Array, total: Array) -> Any:
        return np.searchsorted(counts, np.arange(int(total)), "right")

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[1:]


class SearchSorted(Op):
    """(ascending vector, values of its dtype) -> where each value would go, on one side of its equals."""

    side: Literal["left", "right"]

    def infer(self, x: TensorType, values: TensorType) -> TensorType:
        return values.clone("int64")

    def shape(self, x: Known, values: Known) -> Shape:
        return values.shape

    def reference(self, x: Array, values: Array) -> Any:
        return np.searchsorted(x, values, self.side)
