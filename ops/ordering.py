"""Sorting and searching. NaN counts as larger than any number, as in NumPy."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from graphc.graph.op import Known, Op
from graphc.graph.sizes import Shape
from graphc.graph.types import Array, TensorType


class Argsort(Op):
    """The positions that put an axis in ascending order. Equal elements keep their order."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return x.clone("int64")

    def reference(self, x: Array) -> Any:
        return np.argsort(x, self.axis, "stable")


class SearchSorted(Op):
    """(ascending vector, values of its dtype) -> where each value would go, on one side of its equals."""

    side: Literal["left", "right"]

    def infer(self, x: TensorType, values: TensorType) -> TensorType:
        return values.clone("int64")

    def shape(self, x: Known, values: Known) -> Shape:
        return values.shape

    def reference(self, x: Array, values: Array) -> Any:
        return np.searchsorted(x, values, self.side)
