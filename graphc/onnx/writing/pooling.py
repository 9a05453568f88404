"""Pooling and its transposes: by ONNX's own ops where runtimes have them, and else by a table of cells."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.graph.types import FLOATS
from graphc.onnx.writing.builder import Value
from graphc.onnx.writing.indexing import product, sliced
from graphc.onnx.writing.ordering import as_signed, from_signed
from graphc.onnx.writing.registry import Site, converts
from graphc.ops.pool import MaxPool, MaxPoolGrad, MaxPoolSelect, SumPool, SumPoolGrad, Windows
from graphc.ops.switches import AtSwitches, Switches, Unpool
from graphc.ops.windows import WindowCells


def _count(length: Value, size: Any, stride: Any, pad: Any, after: Any, ignore_border: bool) -> Value:
    """As `window_count`. No dividend is negative, so truncation rounds down."""
    room: Value = length + pad + after - size
    if ignore_border:
        count: Value = (room + stride).at_least(0) / stride
    else:
        count = ((length + pad + stride - 1) / stride).at_most((room.at_least(0) + stride - 1) / stride + 1)
    return count * length.at_most(1)


def _counts(windows: Windows, image: Sequence[Value]) -> list[Value]:
    axes = zip(image, windows.axes(), windows.after, strict=True)
    return [_count(length, *axis, after, windows.ignore_border) for length, axis, after in axes]


@converts(WindowCells)
def _window_cells(site: Site[WindowCells], x: Value, *settings: Value) -> Value:
    length, (size, step, pad) = x.length(site.op.axis), (setting.cast("int64") for setting in settings)
    if site.op.border == "centred":
        count = (length + step - 1) / step
    else:
        count = _count(length, size, step, pad, pad, site.op.border != "keep")
    return site.builder.count_to(count).unsqueeze(1) * step + (site.builder.count_to(size) - pad)


class _Cells:
    """For each window, its cells as places in the flattened image: (*windows, cells of one).

    A cell in the padding has the place of the nearest in the image, which is in the same window.
    """

    def __init__(self, windows: Windows, leading: Sequence[Value], image: Sequence[Value]) -> None:
        builder, rank = image[0].builder, windows.rank
        self._leading, self._image = list(leading), [size.cast("int64") for size in image]
        self._counts, self._size = _counts(windows, self._image), math.prod(windows.size)
        self.last = len(leading) + rank  # the axis of a window's cells
        self.places = builder.constant(0)
        self.in_image = self.in_padding = builder.constant(True, "bool")
        taps = np.indices(windows.size).reshape(rank, -1)
        for axis, ((_, stride, pad), length) in enumerate(zip(windows.axes(), self._image, strict=True)):
            starts = builder.count_to(self._counts[axis]) * stride
            cells = starts.unsqueeze(*range(1, rank - axis + 1)) + builder.constant(taps[axis] - pad)
            self.places = self.places * length + cells.at_least(0).at_most(length - 1)
            self.in_image &= (cells >= 0) & (cells < length)
            self.in_padding &= cells < length + windows.after[axis]

    @classmethod
    def over(cls, windows: Windows, x: Value, image: Sequence[Value] = ()) -> _Cells:
        lengths = x.lengths()
        return cls(windows, lengths[: -windows.rank], image or lengths[-windows.rank :])

    def gather(self, x: Value) -> Value:
        flat = x.reshape([*self._leading, product(self._image)])
        return flat.op("Gather", self.places, axis=len(self._leading))

    def total(self, terms: Value) -> Value:
        running = self.in_image.where(terms, 0).op("CumSum", self.last)  # which keeps integers exact
        return running.op("Gather", -1, axis=self.last)

    def spread(self, terms: Value) -> Value:
        """The transpose of `gather`."""
        shape = [*self._leading, product(self._counts) * self._size]
        flat = self.in_image.where(terms, 0).reshape(shape)
        places = self.places.reshape(shape[-1:]).op("Expand", shape)
        zeros = terms.like(0).op("Expand", [*self._leading, product(self._image)])
        summed = zeros.op("ScatterElements", places, flat, axis=-1, reduction="add")
        return summed.reshape([*self._leading, *self._image])

    def averaged(self, sums: Value, mode: str) -> Value:
        if mode == "sum":
            return sums
        counted = self.in_padding if mode == "average_inc_pad" else self.in_image
        return sums / counted.cast("float32").reduce("ReduceSum", [-1]).cast(sums.dtype)

    def is_at(self, switches: Value) -> Value:
        return switches.unsqueeze(-1).equals(switches.like(np.arange(self._size)))


def _suits_native(site: Site[Any]) -> bool:
    """ONNX counts one window in a map that has room for none."""
    return site.op.windows.rank <= 3 and 0 not in site.shape


def _native(name: str, x: Value, windows: Windows, **attributes: Any) -> Value:
    """Runtimes disagree on `ceil_mode`, so windows that hang over the far edge get more padding instead."""
    rank, lengths, after, overshoots = windows.rank, x.lengths(), list(windows.after), False
    for axis, (size, stride, pad) in enumerate(() if windows.ignore_border else windows.axes()):
        # A map that is smaller than the window still has one. That takes the most padding, and a cut.
        is_wide = size - 1 - pad - after[axis] >= stride
        after[axis] = size - 1 if is_wide else min(after[axis] + stride - 1, size - 1)
        overshoots |= is_wide
    leading, image = lengths[:-rank], lengths[-rank:]
    if len(leading) != 2:
        x = x.reshape([product([x.builder.constant(1), *leading]), 1, *image])
    y = x.op(
        name, kernel_shape=windows.size, strides=windows.stride, pads=(*windows.pad, *after), **attributes
    )
    if overshoots:
        y = sliced(y, {axis: slice(count) for axis, count in enumerate(_counts(windows, image), 2)})
    return y if len(leading) == 2 else y.reshape([*leading, *_counts(windows, image)])


@converts(MaxPool)
def _max_pool(site: Site[MaxPool], x: Value) -> Value:
    windows = site.op.windows
    if x.dtype in FLOATS and _suits_native(site):
        return _native("MaxPool", x, windows)
    cells = _Cells.over(windows, x)
    return from_signed(as_signed(cells.gather(x)).reduce("ReduceMax", [cells.last]), x.dtype)


@converts(SumPool)
def _sum_pool(site: Site[SumPool], x: Value) -> Value:
    windows, mode = site.op.windows, site.op.mode
    counts_padding = mode == "average_inc_pad" and any(windows.pad + windows.after)
    # Past the far edge, `_native` adds padding that must not count.
    if x.dtype == "float32" and _suits_native(site) and (windows.ignore_border or not counts_padding):
        y = _native("AveragePool", x, windows, count_include_pad=int(counts_padding or mode == "sum"))
        return y * math.prod(windows.size) if mode == "sum" else y
    cells = _Cells.over(windows, x)
    return cells.averaged(cells.total(cells.gather(x)), mode)


@converts(SumPoolGrad)
def _spread(site: Site[SumPoolGrad], g: Value, *image: Value) -> Value:
    windows = site.op.windows
    tiles = windows.size == windows.stride and not any(windows.pad + windows.after)
    axes = zip(image, g.dims[-windows.rank :], windows.size, strict=True)
    if g.dtype == "float32" and tiles and all(length.size == count * size for length, count, size in axes):
        scales = g.like((1,) * (g.ndim - windows.rank) + windows.size)
        y = g.op("Resize", None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        return y if site.op.mode == "sum" else y / math.prod(windows.size)
    cells = _Cells.over(windows, g, image)
    return cells.spread(cells.averaged(g, site.op.mode).unsqueeze(-1))


@converts(MaxPoolGrad)
def _to_maxima(site: Site[MaxPoolGrad], x: Value, y: Value, g: Value) -> Value:
    cells = _Cells.over(site.op.windows, x)
    return cells.spread(cells.gather(x).equals(y.unsqueeze(-1)).where(g.unsqueeze(-1), 0))


@converts(MaxPoolSelect)
def _at_maxima(site: Site[MaxPoolSelect], x: Value, y: Value, z: Value) -> Value:
    cells = _Cells.over(site.op.windows, x)
    return cells.total(cells.gather(x).equals(y.unsqueeze(-1)).where(cells.gather(z), 0))


@converts(Switches)
def _switches(site: Site[Switches], x: Value, y: Value) -> Value:
    cells = _Cells.over(site.op.windows, x)
    wins = cells.gather(x).equals(y.unsqueeze(-1)) & cells.in_image
    return wins.op("ArgMax", axis=cells.last, keepdims=0).cast(site.dtype)


@converts(Unpool)
def _unpool(site: Site[Unpool], g: Value, switches: Value, *image: Value) -> Value:
    cells = _Cells.over(site.op.windows, g, image)
    return cells.spread(cells.is_at(switches).where(g.unsqueeze(-1), 0))


@converts(AtSwitches)
def _at_switches(site: Site[AtSwitches], x: Value, switches: Value) -> Value:
    cells = _Cells.over(site.op.windows, x)
    return cells.total(cells.is_at(switches).where(cells.gather(x), 0))
