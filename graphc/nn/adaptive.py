"""Pooling to a given size, from maps of any size."""

from __future__ import annotations

from typing import Any, ClassVar

import graphc.tensor as T
from graphc.graph.patterns import uniform_value
from graphc.graph.variable import Variable
from graphc.nn.arguments import each_axis, size_argument, spatial
from graphc.nn.module import Module
from graphc.ops.half import in_float32
from graphc.ops.shape import alloc, reshape, restore_axes, size_of, sizes_of
from graphc.tensor.math import as_float


def _wanted_sizes(output_size: Any, rank: int) -> dict[int, Variable]:
    """By axis, the last first. An axis whose size is None is left as it is."""
    by_axis = enumerate(reversed(each_axis(output_size, rank, "output_size")), 1)
    return {-back: size_argument(size, "output_size") for back, size in by_axis if size is not None}


def _windows(length: Variable, count: Variable) -> tuple[Variable, Variable]:
    """A row of cells for each window, and how many of them it has. A short row repeats its last."""
    number = T.arange(count)[:, None]
    start, stop = number * length // count, ((number + 1) * length + count - 1) // count
    widest = length // count + T.minimum(length % count, 2)
    return T.minimum(start + T.arange(widest), stop - 1), stop - start


@in_float32
def adaptive_average(input: Any, output_size: Any, rank: int) -> Variable:
    y = as_float(spatial(input, rank, "adaptive pooling"))
    sizes = {axis % y.ndim: size for axis, size in _wanted_sizes(output_size, rank).items()}
    if whole := [axis for axis, size in sizes.items() if uniform_value(size) == 1]:
        y = y.mean(whole, keepdims=True)
    for axis in (axis for axis in sizes if axis not in whole):
        cells, widths = _windows(size_of(y, axis), sizes[axis])
        later = y.ndim - 1 - axis
        counts = T.shape_padright(T.arange(size_of(cells, 1)) < widths, later)
        total = T.switch(counts, y.take(cells, axis), 0).sum(axis + 1)
        y = total / T.shape_padright(T.cast(widths[:, 0], y.dtype), later)
    return y


def adaptive_maximum(input: Any, output_size: Any, rank: int, return_indices: bool) -> Any:
    """The first maximum along each axis, from the last axis back, is the first in row-major order."""
    x = as_float(spatial(input, rank, "adaptive pooling"))
    image = sizes_of(x)[-rank:]
    results = [x, alloc(reshape(T.arange(T.mul(*image)), image), sizes_of(x))][: 1 + bool(return_indices)]
    for back, size in _wanted_sizes(output_size, rank).items():
        axis = back % x.ndim
        if uniform_value(size) == 1:
            windows = [restore_axes(y, [axis]) for y in results]
        else:
            cells, _ = _windows(size_of(x, axis), size)
            windows = [y.take(cells, axis) for y in results]
        places = T.shape_padright(T.arange(size_of(windows[0], axis + 1)), x.ndim - 1 - axis)
        is_first = T.eq(places, windows[0].argmax(axis + 1, keepdims=True))
        results = [T.switch(is_first, y, 0).sum(axis + 1) for y in windows]
    return tuple(results) if return_indices else results[0]


class _AdaptiveAvgPool(Module):
    rank: ClassVar[int]

    def __init__(self, output_size: Any) -> None:
        _wanted_sizes(output_size, self.rank)
        self.output_size = output_size

    def forward(self, x: Any) -> Variable:
        return adaptive_average(x, self.output_size, self.rank)


class _AdaptiveMaxPool(Module):
    rank: ClassVar[int]

    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        _wanted_sizes(output_size, self.rank)
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, x: Any) -> Any:
        return adaptive_maximum(x, self.output_size, self.rank, self.return_indices)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """As `AdaptiveAvgPool2d`, on (batch, channels, length)."""

    rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages windows that cover the maps evenly. A size of None leaves its axis as it is."""

    rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """As `AdaptiveAvgPool2d`, on (batch, channels, depth, height, width)."""

    rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """As `AdaptiveMaxPool2d`, on (batch, channels, length)."""

    rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Of the windows of `AdaptiveAvgPool2d`. Of equal maxima, the first gets the gradient."""

    rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """As `AdaptiveMaxPool2d`, on (batch, channels, depth, height, width)."""

    rank = 3
