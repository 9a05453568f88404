"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

import graphc.tensor as T
from graphc.graph.patterns import uniform_value
from graphc.graph.types import FLOATS
from graphc.graph.variable import Variable
from graphc.nn.arguments import per_channel
from graphc.onnx.errors import FormatError, UnsupportedError
from graphc.onnx.reading.context import Context, converts
from graphc.onnx.reading.facts import fixed_size
from graphc.onnx.reading.operators.shapes import product
from graphc.ops.constants import like
from graphc.ops.conv import Conv, ConvGradInput, Geometry
from graphc.ops.half import widened
from graphc.ops.pool import SumPool, Windows
from graphc.ops.shape import alloc, reshape, restore_axes
from graphc.ops.switches import FirstMaxPool

_Ints = Sequence[int] | None


class _Sliding(NamedTuple):
    """Where the windows lie. Padding is a variable, since "SAME" with a stride follows the image's size."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: list[tuple[Variable, Variable]]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True)]

    def fixed_pads(self) -> tuple[tuple[int, int], ...] | None:
        values = [uniform_value(width) for pair in self.pads for width in pair]
        widths = [int(value) for value in values if value is not None and value >= 0]
        return tuple(zip(widths[::2], widths[1::2], strict=True)) if len(widths) == len(values) else None


def _halves(c: Context, total: Variable, auto_pad: str) -> tuple[Variable, Variable]:
    less, more = c.facts.settled(total // 2), c.facts.settled(total - total // 2)
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _sliding(
    c: Context,
    image: Sequence[Variable],
    kernel: Sequence[int],
    strides: _Ints,
    dilations: _Ints,
    pads: _Ints,
    auto_pad: str = "",
) -> _Sliding:
    rank = len(image)
    widths = c.entries(pads or [0] * 2 * rank)
    if (
        len(kernel) != rank
        or len(widths) != 2 * rank
        or min([*kernel, *(strides or ()), *(dilations or ())]) < 1
    ):
        raise FormatError(f"its kernel, strides, dilations and pads do not suit {rank} spatial axes")
    pairs = list(zip(widths, widths[rank:], strict=False))
    found = _Sliding(tuple(kernel), tuple(strides or [1] * rank), tuple(dilations or [1] * rank), pairs)
    if not auto_pad.startswith("SAME"):
        return found
    axes = zip(image, found.strides, found.spans, strict=True)
    totals = [T.maximum((size - 1) // step * step + span - size, 0) for size, step, span in axes]
    return found._replace(pads=[_halves(c, total, auto_pad) for total in totals])


def _kernel(c: Context, w: Variable, declared: _Ints) -> Sequence[int]:
    return declared or [c.length(w, axis, "the kernel's size") for axis in range(2, w.ndim)]


@converts("Conv")
def convolve(
    c: Context,
    x: Variable,
    w: Variable,
    bias: Variable | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: _Ints = None,
    strides: _Ints = None,
    dilations: _Ints = None,
    pads: _Ints = None,
) -> Variable:
    at = _sliding(c, c.sizes(x)[2:], _kernel(c, w, kernel_shape), strides, dilations, pads, auto_pad)
    if (widths := at.fixed_pads()) is None:
        x, widths = T.pad(x, [(0, 0), (0, 0), *at.pads]), ((0, 0),) * len(at.kernel)
    y = Conv(Geometry(at.strides, widths, at.dilations, group, flip=False))(x, w)
    return y + per_channel(bias, y.ndim) if bias else y


@converts("ConvTranspose")
def convolve_transposed(
    c: Context,
    x: Variable,
    w: Variable,
    bias: Variable | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: _Ints = None,
    strides: _Ints = None,
    dilations: _Ints = None,
    pads: _Ints = None,
    output_padding: _Ints = None,
    output_shape: _Ints = None,
) -> Variable:
    maps, rank = c.sizes(x)[2:], x.ndim - 2
    at, extras = (
        _sliding(c, maps, _kernel(c, w, kernel_shape), strides, dilations, pads),
        output_padding or [0] * rank,
    )
    reached = [(size - 1) * step + span for size, step, span in zip(maps, at.strides, at.spans, strict=True)]
    whole = list(map(T.add, reached, extras))
    if output_shape or auto_pad.startswith("SAME"):
        wanted = c.entries(output_shape[-rank:]) if output_shape else list(map(T.mul, maps, at.strides))
        starts = [_halves(c, T.maximum(a - b, 0), auto_pad)[0] for a, b in zip(whole, wanted, strict=True)]
        at = at._replace(
            pads=[(s, c.facts.settled(a - b - s)) for s, a, b in zip(starts, whole, wanted, strict=True)]
        )
    sizes = [size - before - after for size, (before, after) in zip(whole, at.pads, strict=True)]
    geometry = partial(Geometry, at.strides, dilation=at.dilations, groups=group, flip=False)
    if (widths := at.fixed_pads()) and all(
        extra < step for extra, step in zip(extras, at.strides, strict=True)
    ):
        y = ConvGradInput(geometry(widths))(w, x, *sizes)
    else:
        ends = [before + size for (before, _), size in zip(at.pads, sizes, strict=True)]
        beyond = [
            (0, c.facts.settled(T.maximum(end - size, 0))) for end, size in zip(ends, reached, strict=True)
        ]
        y = T.pad(ConvGradInput(geometry(((0, 0),) * rank))(w, x, *reached), [(0, 0), (0, 0), *beyond])
        y = y[(..., *(slice(before, end) for (before, _), end in zip(at.pads, ends, strict=True)))]
    return y + per_channel(bias, y.ndim) if bias else y


def _windows(at: _Sliding, ceil_mode: int) -> Windows | None:
    """For graphc's own pooling, if that can do it."""
    widths = at.fixed_pads()
    if (
        not widths
        or set(at.dilations) != {1}
        or any(max(pair) >= k for pair, k in zip(widths, at.kernel, strict=True))
    ):
        return None
    before, after = zip(*widths, strict=True)
    return Windows(at.kernel, at.strides, before, not ceil_mode, None if after == before else after)


def _cells(image: Sequence[Variable], at: _Sliding, ceil_mode: int = 0) -> list[Variable]:
    """Along each axis, the position of each window's cells, on axes (*windows, *cells)."""
    cells, rank = [], len(image)
    for axis, (size, (before, after)) in enumerate(zip(image, at.pads, strict=True)):
        step, room = at.strides[axis], size + before + after - at.spans[axis]
        count = (
            T.minimum((room + step - 1) // step, (size + before - 1) // step) + 1
            if ceil_mode
            else room // step + 1
        )
        places = T.arange(count)[:, None] * step + (T.arange(at.kernel[axis]) * at.dilations[axis] - before)
        cells.append(restore_axes(places, [own for own in range(2 * rank) if own % rank != axis]))
    return cells


def _between(cells: Sequence[Variable], lows: Sequence[Any], highs: Sequence[Variable]) -> Variable:
    tests: list[Variable] = [
        (at >= low) & (at < high) for at, low, high in zip(cells, lows, highs, strict=True)
    ]
    return reduce(T.and_, tests)


def _gathered(c: Context, x: Variable, cells: Sequence[Variable], outside: Any) -> Variable:
    image = c.sizes(x)[2:]
    values = x[(..., *(T.clip(at, 0, size - 1) for at, size in zip(cells, image, strict=True)))]
    return T.switch(_between(cells, [0] * len(image), image), values, like(outside, x))


def _flat(cells: Sequence[Variable], sizes: Sequence[Variable]) -> Variable:
    return reduce(
        lambda total, pair: total * pair[1] + pair[0], zip(cells, sizes, strict=True), fixed_size(0)
    )


def _plane_starts(c: Context, x: Variable) -> Variable:
    batch, channels, *image = c.sizes(x)
    return T.shape_padright(reshape(T.arange(batch * channels), [batch, channels]), len(image)) * product(
        c, image
    )


@converts("MaxPool")
def max_pool(
    c: Context,
    x: Variable,
    *,
    auto_pad: str,
    kernel_shape: list[int],
    strides: _Ints = None,
    dilations: _Ints = None,
    pads: _Ints = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Any:
    image = c.sizes(x)[2:]
    at = _sliding(c, image, kernel_shape, strides, dilations, pads, auto_pad)
    if (windows := _windows(at, ceil_mode)) and not c.wants(1):
        return FirstMaxPool(windows)(x)
    cells, over = _cells(image, at, ceil_mode), range(-len(image), 0)
    values = _gathered(c, x, cells, -np.inf if x.dtype in FLOATS else np.iinfo(x.dtype).min)
    order = slice(None, None, -1 if storage_order else 1)
    best = T.max(values, over, True)
    wins = (T.eq(values, best) | T.isnan(values)) & _between(cells, [0] * len(image), image)
    places = alloc(_flat(cells[order], image[order]), c.sizes(values)).flatten(x.ndim + 1)
    place = T.take_along_axis(places, T.argmax(wins, over)[..., None])[..., 0]
    return T.squeeze(best, over), place + _plane_starts(c, x)


@converts("AveragePool")
def average_pool(
    c: Context,
    x: Variable,
    *,
    auto_pad: str,
    kernel_shape: list[int],
    strides: _Ints = None,
    dilations: _Ints = None,
    pads: _Ints = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Variable:
    image = c.sizes(x)[2:]
    at = _sliding(c, image, kernel_shape, strides, dilations, pads, auto_pad)
    if windows := _windows(at, ceil_mode):
        return SumPool(windows, "average_inc_pad" if count_include_pad else "average_exc_pad")(x)
    cells, over = _cells(image, at, ceil_mode), range(-len(image), 0)
    if count_include_pad and ceil_mode and set(at.dilations) != {1} and set(at.strides) != {1}:
        raise UnsupportedError("runtimes disagree on count_include_pad with ceil_mode and dilations")
    margins: Any = at.pads if count_include_pad else [(0, 0)] * len(image)
    counted = _between(
        cells, [-low for low, _ in margins], list(map(T.add, image, [high for _, high in margins]))
    )
    total = T.sum(_gathered(c, widened(x), cells, 0), over)
    return total / T.cast(T.sum(counted, over), total.dtype)


@converts("LpPool")
def norm_pool(
    c: Context,
    x: Variable,
    *,
    auto_pad: str,
    kernel_shape: list[int],
    p: int,
    strides: _Ints = None,
    dilations: _Ints = None,
    pads: _Ints = None,
    ceil_mode: int = 0,
) -> Variable:
    image = c.sizes(x)[2:]
    cells = _cells(image, _sliding(c, image, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode)
    return T.norm(_gathered(c, x, cells, 0), p, range(-len(image), 0))


@converts("MaxUnpool")
def unpool(
    c: Context,
    x: Variable,
    places: Variable,
    output_shape: Variable | None = None,
    *,
    kernel_shape: list[int],
    strides: _Ints = None,
    pads: _Ints = None,
) -> Variable:
    batch, channels, *maps = c.sizes(x)
    at = _sliding(c, maps, kernel_shape, strides, None, pads)
    axes = zip(maps, at.strides, at.kernel, at.pads, strict=True)
    least = [
        batch,
        channels,
        *((size - 1) * step + k - before - after for size, step, k, (before, after) in axes),
    ]
    sizes = least if output_shape is None else c.entries(output_shape)
    zeros = T.zeros([product(c, sizes)], x.dtype)
    return reshape(T.set_subtensor(zeros[places.flatten()], x.flatten()), sizes)


@converts("Col2Im")
def fold(
    c: Context,
    columns: Variable,
    image_shape: Variable,
    block_shape: Variable,
    *,
    strides: _Ints = None,
    dilations: _Ints = None,
    pads: _Ints = None,
) -> Variable:
    image, kernel = c.entries(image_shape), c.fixed(block_shape, "block_shape").tolist()
    at, (batch, rows, blocks) = _sliding(c, image, kernel, strides, dilations, pads), c.sizes(columns)
    cells, area, channels = _cells(image, at), product(c, image), rows // math.prod(kernel)
    places = T.switch(
        _between(cells, [0] * len(image), image), _flat(cells, image), area
    )  # one cell more takes the padding
    values = (
        reshape(columns, [batch, channels, fixed_size(math.prod(kernel)), blocks]).swapaxes(2, 3).flatten(3)
    )
    sums = T.inc_subtensor(T.zeros([batch, channels, area + 1], columns.dtype)[..., places.flatten()], values)
    return reshape(sums[..., :-1], [batch, channels, *image])
