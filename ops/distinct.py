"""Comparing whole slices, which no native sort does."""

from __future__ import annotations

import numpy as np

from graphc.graph.op import Op
from graphc.graph.types import Array, TensorType


class RowRanks(Op):
    """For each slice along `axis`, how many different slices come before it in dictionary order."""

    axis: int
    on_host = True

    def infer(self, x: TensorType) -> TensorType:
        return TensorType("int64", [False])

    def reference(self, x: Array) -> Array:
        return np.unique(x, return_inverse=True, axis=self.axis)[1].ravel()
