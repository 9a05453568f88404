"""Max pooling in which one cell of each window wins, as in Torch. Its place is the window's *switch*."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.graph.op import Gradients, Known
from graphc.graph.sizes import Shape
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.pool import MaxPool, PoolOp
from graphc.ops.shape import sizes_of


class FirstMaxPool(MaxPool):
    """Only the first of equal maxima gets the gradient."""

    def grad(self, node: Apply, g: Variable) -> Gradients:
        x = node.inputs[0]
        return [
            Unpool(self.windows)(g, Switches(self.windows)(x, node.out), *sizes_of(x)[-self.windows.rank :])
        ]

    @property
    def name(self) -> str:
        return "MaxPool"


class Switches(PoolOp):
    """(x, its pooled maxima) -> the row-major place in each window of its first maximum, or first NaN."""

    pools = True

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return others[0].clone("int32")  # as wide as the values, so that loops over both vectorise well

    def shape(self, x: Known, y: Known) -> Shape:
        return y.shape

    def reference(self, x: Array, y: Array) -> Array:
        switches = np.zeros(y.shape, "int32")
        for place, (windows, cells) in reversed(list(enumerate(self.windows.taps(self.image(x.shape))))):
            switches[windows][(x[cells] == y[windows]) | np.isnan(x[cells])] = place
        return switches


class Unpool(PoolOp):
    """(a value per window, switches, *image size) -> an image with each value added at its switch."""

    def shape(self, g: Known, switches: Known, *image: Known) -> Shape:
        return (*g.shape[: -self.windows.rank], *(size.number for size in image))

    def reference(self, g: Array, switches: Array, *sizes: Array) -> Array:
        image = tuple(map(int, sizes))
        x = np.zeros(g.shape[: -self.windows.rank] + image, g.dtype)
        for place, (windows, cells) in enumerate(self.windows.taps(image)):
            x[cells] += np.where(self.is_at(switches[windows], place), g[windows], 0)
        return x

    def is_at(self, switches: Array, place: int) -> Any:
        return switches == place

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:2]

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[2:]

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [AtSwitches(self.windows)(g, node.inputs[1])]


class AtSwitches(PoolOp):
    """(x, switches) -> each window's cell at its switch: the transpose of `Unpool`."""

    def shape(self, x: Known, switches: Known) -> Shape:
        return switches.shape

    def reference(self, x: Array, switches: Array) -> Array:
        y = np.zeros(switches.shape, x.dtype)
        for place, (windows, cells) in enumerate(self.windows.taps(self.image(x.shape))):
            y[windows] += np.where(switches[windows] == place, x[cells], 0)
        return y

    def grad(self, node: Apply, g: Variable) -> Gradients:
        x, switches = node.inputs
        return [Unpool(self.windows)(g, switches, *sizes_of(x)[-self.windows.rank :])]


class Ties(PoolOp):
    """(x, its pooled maxima) -> for each window, a bit for each cell that holds its maximum."""

    pools = True

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return others[0].clone("int32")

    def shape(self, x: Known, y: Known) -> Shape:
        return y.shape

    def reference(self, x: Array, y: Array) -> Array:
        ties = np.zeros(y.shape, "int32")
        for place, (windows, cells) in enumerate(self.windows.taps(self.image(x.shape))):
            ties[windows] |= (x[cells] == y[windows]).astype("int32") << place
        return ties


class UnpoolTies(Unpool):
    """As `Unpool`, from `Ties`: each of a window's maxima gets the whole value."""

    def is_at(self, switches: Array, place: int) -> Any:
        return switches >> place & 1
