"""Where sliding windows lie, for windows whose size may be known only at the call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from graphc.graph.errors import GraphTypeError, ShapeError
from graphc.graph.op import Known, Op
from graphc.graph.sizes import Shape, Size, ceil_div, differ, less
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.pool import window_count

# At the far edge: windows must end there exactly; those that hang over are dropped; they are kept; or
# there is a window centred on every `step`th cell.
Border: TypeAlias = Literal["exact", "drop", "keep", "centred"]


class WindowCells(Op):
    """(x, size, step, pad) -> the (windows, size) positions along one axis of x. Some may lie outside it."""

    axis: int
    border: Border

    def infer(self, x: TensorType, *settings: TensorType) -> TensorType:
        return TensorType("int64", (False, False))

    def _count(self, length: Size, size: Size, step: Size, pad: Size) -> Size:
        if self.border == "centred":
            return ceil_div(length, step)
        return window_count(length, size, step, pad, self.border != "keep")

    def shape(self, x: Known, *settings: Known) -> Shape:
        length, (size, step, pad) = x.shape[self.axis], (setting.number for setting in settings)
        if less(size, 1) or less(step, 1):
            raise ShapeError(f"a window's size and step must be at least 1, but are {size} and {step}")
        if less(pad, 0) or less(size - 1, pad) or (self.border == "keep" and less(0, pad)):
            raise ShapeError(
                f"windows of size {size} cannot have a padding of {pad}",
                "padding must be smaller than the window, and needs ignore_border=True.",
            )
        count = self._count(length, size, step, pad)
        # Theano's images2neibs raises TypeError for these two.
        if self.border == "centred" and differ(size, 2 * pad + 1):
            raise GraphTypeError(f"a patch of size {size} has no centre; its size must be odd")
        left_over = self.border == "exact" and differ((count - 1) * step + size, length + 2 * pad)
        if left_over or (self.border in ("exact", "centred") and less(length, size)):
            raise GraphTypeError(
                f"patches of size {size} at a step of {step} do not fit axis {self.axis} of {x}, "
                f"of length {length}",
                "mode='ignore_borders' drops what is left over.",
            )
        return count, size

    def reference(self, x: Array, *settings: Array) -> Any:
        size, step, pad = map(int, settings)
        count = int(self._count(x.shape[self.axis], size, step, pad))
        return np.arange(count)[:, None] * step + np.arange(size) - pad

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[2:]

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[1:]
