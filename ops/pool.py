"""Pooling over the trailing axes, and its gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from graphc.graph.errors import ShapeError
from graphc.graph.op import Gradients, Known, Op
from graphc.graph.sizes import Shape, Size, ceil_div, concrete, differ, maximum, minimum
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import cast
from graphc.ops.shape import sizes_of

LARGEST_TILE = 16  # cells
MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")


def window_count(
    length: Size, size: Size, stride: Size, pad: Size, ignore_border: bool, after: Size | None = None
) -> Size:
    """How many windows lie along one axis."""
    if length == 0:
        return 0
    room = length + pad + (pad if after is None else after) - size
    if ignore_border:
        return maximum(0, (room + stride) // stride)
    return minimum(ceil_div(length + pad, stride), ceil_div(maximum(0, room), stride) + 1)


@dataclass(frozen=True)
class Windows:
    """Where the windows lie. Padding is narrower than a window, so each one holds a cell of the image."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    pad: tuple[int, ...]
    ignore_border: bool  # if not, windows that hang over the far edge count too
    uneven: tuple[int, ...] | None = None  # the padding after each axis, if it is not `pad`
    must_fit: bool = False  # an image with room for no window is an error

    @property
    def after(self) -> tuple[int, ...]:
        return self.uneven or self.pad

    @property
    def rank(self) -> int:
        return len(self.size)

    def axes(self) -> Iterator[tuple[int, int, int]]:
        return zip(self.size, self.stride, self.pad, strict=True)

    def output(self, image: Shape) -> Shape:
        axes = zip(image, self.axes(), self.after, strict=True)
        return tuple(window_count(length, *axis, self.ignore_border, after) for length, axis, after in axes)

    def taps(self, image: Shape) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """For each position in a window: the windows where it lies in the image, and its cells there."""
        output = concrete(self.output(image))
        for tap in np.ndindex(*self.size):
            windows, cells = [], []
            for t, stride, pad, count, length in zip(tap, self.stride, self.pad, output, image, strict=True):
                first = max(0, -((t - pad) // stride))
                stop = max(first, min(count, (int(length) - 1 + pad - t) // stride + 1))
                windows.append(slice(first, stop))
                cells.append(slice(first * stride + t - pad, stop * stride + t - pad, stride))
            yield (..., *windows), (..., *cells)

    def divisor(self, image: Shape, mode: str) -> Any:
        """What each window's sum is divided by."""
        if mode == "sum":
            return 1
        counts = []
        axes = zip(image, self.output(image), self.axes(), self.after, strict=True)
        for length, count, (size, stride, pad), after in axes:
            start = np.arange(int(count)) * stride - pad
            low, high = (pad, after) if mode == "average_inc_pad" else (0, 0)
            counts.append(np.minimum(start + size, int(length) + high) - np.maximum(start, -low))
        return reduce(np.multiply.outer, counts)

    def __str__(self) -> str:
        shown = ["x".join(map(str, self.size))]
        shown += [f"stride={self.stride}"] if self.stride != self.size else []
        shown += [f"pad={self.pad}"] if any(self.pad) else []
        shown += [f"pad after={self.uneven}"] if self.uneven else []
        return ", ".join(shown + ([] if self.ignore_border else ["ignore_border=False"]))


class PoolOp(Op):
    windows: Windows
    pools = False  # each result comes from the cells of one window of its first input

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x.clone(broadcastable=x.broadcastable[: -self.windows.rank] + (False,) * self.windows.rank)

    @property
    def tiles(self) -> bool:
        """Whether it pools small windows that lie edge to edge, as a convolution's epilogue can."""
        windows = self.windows
        is_plain = windows.size == windows.stride and not any(windows.pad + windows.after)
        return self.pools and is_plain and math.prod(windows.size) <= LARGEST_TILE

    def image(self, shape: Shape) -> Shape:
        return shape[-self.windows.rank :]

    def pooled(self, shape: Shape) -> Shape:
        output = self.windows.output(image := self.image(shape))
        if self.windows.must_fit and 0 in output:
            raise ShapeError(f"a window of size {self.windows.size} does not fit in maps of size {image}")
        return shape[: -self.windows.rank] + output

    def check_pooled(self, shape: Shape, *pooled: Known) -> None:
        for y in pooled:
            if any(map(differ, y.shape, self.pooled(shape))):
                raise ShapeError(
                    f"{y} has shape {y.shape}, but pooling the shape {shape} gives {self.pooled(shape)}"
                )

    def __str__(self) -> str:
        return f"{self.name}{{{self.windows}}}"


class MaxPool(PoolOp):
    """Padding never wins, and any NaN in a window does."""

    pools = True

    def shape(self, x: Known) -> Shape:
        return self.pooled(x.shape)

    def reference(self, x: Array) -> Array:
        lowest = -np.inf if x.dtype.kind == "f" else x.min(initial=0)
        y = np.full(concrete(self.pooled(x.shape)), lowest, x.dtype)
        for windows, cells in self.windows.taps(self.image(x.shape)):
            y[windows] = np.maximum(y[windows], x[cells])
        return y

    def grad(self, node: Apply, g: Variable) -> Gradients:
        return [MaxPoolGrad(self.windows)(node.inputs[0], node.out, cast(g, node.out.dtype))]


class MaxPoolGrad(PoolOp):
    """(x, its pooled maxima, their gradient) -> x's gradient. Every tied cell gets the whole of it."""

    forward_name = "MaxUnpool"

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        return x

    def shape(self, x: Known, y: Known, g: Known) -> Shape:
        self.check_pooled(x.shape, y, g)
        return x.shape

    def reference(self, x: Array, y: Array, g: Array) -> Array:
        gx = np.zeros_like(x)
        for windows, cells in self.windows.taps(self.image(x.shape)):
            gx[cells] += np.where(x[cells] == y[windows], g[windows], 0)
        return gx

    def grad(self, node: Apply, gg: Variable) -> Gradients:
        x, y, _ = node.inputs
        return [None, None, MaxPoolSelect(self.windows)(x, y, cast(gg, x.dtype))]


class MaxPoolSelect(PoolOp):
    """(x, its pooled maxima, z) -> each window's sum of z over its maxima: the transpose of MaxPoolGrad."""

    def shape(self, x: Known, y: Known, z: Known) -> Shape:
        self.check_pooled(x.shape, y)
        if any(map(differ, x.shape, z.shape)):
            raise ShapeError(f"{z} has shape {z.shape}, but {x} has shape {x.shape}")
        return y.shape

    def reference(self, x: Array, y: Array, z: Array) -> Array:
        total = np.zeros_like(y)
        for windows, cells in self.windows.taps(self.image(x.shape)):
            total[windows] += np.where(x[cells] == y[windows], z[cells], 0)
        return total

    def grad(self, node: Apply, g: Variable) -> Gradients:
        x, y, _ = node.inputs
        return [None, None, MaxPoolGrad(self.windows)(x, y, cast(g, x.dtype))]


class _LinearPoolOp(PoolOp):
    mode: str

    def __str__(self) -> str:
        return f"{self.name}{{{self.windows}, {self.mode}}}"


class SumPool(_LinearPoolOp):
    """Sums and averages."""

    pools = True

    def shape(self, x: Known) -> Shape:
        return self.pooled(x.shape)

    def reference(self, x: Array) -> Any:
        y = np.zeros(concrete(self.pooled(x.shape)), "float64" if x.dtype.kind == "f" else x.dtype)
        for windows, cells in self.windows.taps(self.image(x.shape)):
            y[windows] += x[cells]
        return y if self.mode == "sum" else y / self.windows.divisor(self.image(x.shape), self.mode)

    def grad(self, node: Apply, g: Variable) -> Gradients:
        image = sizes_of(node.inputs[0])[-self.windows.rank :]
        return [SumPoolGrad(self.windows, self.mode)(cast(g, node.out.dtype), *image)]


class SumPoolGrad(_LinearPoolOp):
    """(gradient of the windows, *image size) -> gradient of the image."""

    forward_name = "Upsample"

    def shape(self, g: Known, *image: Known) -> Shape:
        shape = (*g.shape[: -self.windows.rank], *(size.number for size in image))
        self.check_pooled(shape, g)
        return shape

    def reference(self, g: Array, *sizes: Array) -> Array:
        image = tuple(map(int, sizes))
        share = g / self.windows.divisor(image, self.mode)
        gx = np.zeros(g.shape[: -self.windows.rank] + image)
        for windows, cells in self.windows.taps(image):
            gx[cells] += share[windows]
        return gx

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:1]

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[1:]

    def grad(self, node: Apply, gg: Variable) -> Gradients:
        return [SumPool(self.windows, self.mode)(gg)]
