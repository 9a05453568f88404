"""Layers that change the size of the maps, and have no weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import graphc.tensor as T
from graphc import nn
from graphc.darknet.cfg import Section
from graphc.darknet.layer import WIDEST, Layer, Shape, Stride, slid, strides
from graphc.graph.errors import ShapeError
from graphc.graph.variable import Variable
from graphc.nn.init import next_seed
from graphc.ops.constants import like
from graphc.ops.shape import size_of, sizes_of
from graphc.tensor.random import MRG_RandomStreams
from graphc.tensor.random.base import drawn_once


class Blur(nn.Module):
    """The fork's antialiasing. The layer before it has a stride of 1, and this takes the stride instead."""

    def __init__(self, channels: int, stride: Stride, taps: tuple[int, ...]) -> None:
        self.channels, self.stride, self.taps, self.padding = channels, stride, taps, (len(taps) - 1) // 2

    def output(self, x: Shape) -> Shape:
        return slid(x, x.channels, len(self.taps), self.stride, 2 * self.padding)

    def forward(self, x: Variable) -> Variable:
        window = np.outer(self.taps, self.taps) / sum(self.taps) ** 2
        filters = T.as_tensor_variable(np.tile(window.astype("float32"), (self.channels, 1, 1, 1)))
        return nn.functional.conv2d(x, filters, None, self.stride, self.padding, 1, self.channels)


def stride_and_blur(section: Section, channels: int) -> tuple[Stride, Blur | None]:
    if kind := section.integer("antialiasing", 0, 0):
        return 1, Blur(channels, strides(section), (1, 1) if kind == 2 else (1, 2, 1))
    return strides(section), None


class _Pool(Layer):
    pool: nn.Module
    blur: Blur | None = None

    def __init__(self, section: Section, stride: Stride) -> None:
        super().__init__(section)
        self.stride = stride
        self.size = section.integer("size", section.integer("stride", 1, most=WIDEST), most=WIDEST)
        # This is the total of both sides. Any more would leave a window with no cell of the image.
        self.padding = section.integer("padding", self.size - 1, 0, 2 * (self.size - 1))

    def _sides(self) -> list[tuple[int, int]]:
        return [(self.padding // 2, self.padding - self.padding // 2)] * 2

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        y = slid(x, x.channels, self.size, self.stride, self.padding)
        return self.blur.output(y) if self.blur else y

    def forward(self, x: Variable) -> Variable:
        y: Variable = self.blur(self.pool(x)) if self.blur else self.pool(x)
        return y


class Maxpool(_Pool):
    """With `maxpool_depth`, each of `out_channels` is instead the maximum of channels that far apart."""

    depth = 0

    def __init__(self, section: Section, x: Shape) -> None:
        stride, self.blur = stride_and_blur(section, x.channels)
        super().__init__(section, stride)
        self.pool = nn.MaxPool2d(self.size, self.stride, self._sides())
        self.depth = section.integer("out_channels", 1) if section.flag("maxpool_depth") else 0
        if self.depth:
            section.refuse("antialiasing", 0, " with `maxpool_depth`")
        if section.fork:
            section.refuse("maxpool_zero_nonmax", 0)

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        if not self.depth:
            return super().output(x)
        if x.channels % self.depth:
            raise ShapeError(f"the channels of its input of {x} must be a multiple of {self.depth}")
        return x._replace(channels=self.depth)

    def forward(self, x: Variable) -> Variable:
        if not self.depth:
            return super().forward(x)
        n, c, h, w = sizes_of(x)
        return T.max(T.reshape(x, [n, c // self.depth, self.depth, h, w]), 1)


class LocalAvgpool(_Pool):
    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section, strides(section))
        self.pool = nn.AvgPool2d(self.size, self.stride, self._sides(), count_include_pad=False)


class Avgpool(Layer):
    def output(self, x: Shape, /, *others: Shape) -> Shape:
        return Shape(x.channels)

    def forward(self, x: Variable) -> Variable:
        return T.mean(x, (2, 3), keepdims=True)


class Upsample(Layer):
    """A negative stride sums blocks instead."""

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.stride, self.scale = section.integer("stride", 2, -WIDEST, WIDEST), section.number("scale", 1.0)
        if not self.stride:
            raise section.error("`stride` cannot be 0", "stride")
        self.resize = nn.Upsample(self.stride) if self.stride > 0 else nn.AvgPool2d(-self.stride)

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        if self.stride < 0:
            return slid(x, x.channels, -self.stride, -self.stride, 0)
        return Shape(x.channels, x.height * self.stride, x.width * self.stride)

    def forward(self, x: Variable) -> Variable:
        y: Variable = self.resize(x)
        return y * like(self.scale * (self.stride**2 if self.stride < 0 else 1), y)


class Reorg(Layer):
    """With `reverse`, depth to space. Without, the inverse shuffle of memory, which is not space to depth.

    `flatten` instead puts the channels last in memory, or first again; `extra` appends that many zeros.
    """

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.stride, self.extra = section.integer("stride", 1, most=WIDEST), section.integer("extra", 0, 0)
        self.reverse, self.flatten = section.flag("reverse"), section.flag("flatten")
        if self.flatten and self.extra:
            raise section.error("`flatten` and `extra` cannot be used together", "extra")

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        s = self.stride
        if self.extra:
            return Shape(x.size + self.extra)
        if x.channels % s**2 and (self.reverse or not self.flatten):
            raise ShapeError(f"the channels of its input of {x} must be a multiple of {s} x {s}")
        return _rescaled(x, s, self.reverse)

    def forward(self, x: Variable) -> Variable:
        (n, c, h, w), s = sizes_of(x), self.stride
        if self.extra:
            return T.shape_padright(T.concatenate([T.flatten(x, 2), T.zeros((n, self.extra), x.dtype)], 1), 2)
        if self.reverse:
            seen, order = ([h * w, c], [2, 1]) if self.flatten else ([s, s, c // s**2, h, w], [3, 4, 1, 5, 2])
            result = [c // s**2, h * s, w * s]
        else:
            seen, order = ([c, h * w], [2, 1]) if self.flatten else ([c // s**2, h, s, w, s], [3, 5, 1, 2, 4])
            result = [c * s**2, h // s, w // s]
        return _shuffled(x, seen, order, result)


class Reorg3d(Layer):
    """Space to depth. `reverse` is not its inverse: it shuffles memory as if of the output's shape."""

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.stride, self.reverse = section.integer("stride", 1, most=WIDEST), section.flag("reverse")

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        s = self.stride
        if self.reverse and x.channels % s**4:
            raise ShapeError(f"the channels of its input of {x} must be a multiple of {s**4}")
        return _rescaled(x, s, self.reverse)

    def forward(self, x: Variable) -> Variable:
        (_, c, h, w), s = sizes_of(x), self.stride
        if self.reverse:
            return _shuffled(x, [s, s, c // s**4, h * s, w * s], [3, 4, 1, 5, 2], [c // s**2, h * s, w * s])
        return _shuffled(x, [c, h // s, s, w // s, s], [3, 5, 1, 2, 4], [c * s**2, h // s, w // s])


def _rescaled(x: Shape, s: int, enlarge: bool) -> Shape:
    if enlarge:
        return Shape(x.channels // s**2, x.height * s, x.width * s)
    if x.height % s or x.width % s:
        raise ShapeError(f"the height and width of its input of {x} must be multiples of {s}")
    return Shape(x.channels * s**2, x.height // s, x.width // s)


def _shuffled(x: Variable, seen: Sequence[Any], order: Sequence[int], result: Sequence[Any]) -> Variable:
    """Each example is taken to have the shape `seen`, is transposed, and gets the shape `result`."""
    n = size_of(x, 0)
    return T.reshape(T.transpose(T.reshape(x, [n, *seen]), [0, *order]), [n, *result])


class Crop(Layer):
    """Takes the centre or, in training, one random place for the batch. Then it maps [0, 1] to [-1, 1].

    For an input of another size, both sides are scaled as the cfg scales the height.
    """

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.height = section.integer("crop_height", 1, most=x.height)
        self.width = section.integer("crop_width", 1, most=x.width)
        self.flip, self.noadjust = section.flag("flip"), section.flag("noadjust")
        neutral = {"angle": 0, "saturation": 1, "exposure": 1, "shift": 0}
        self._distortions = [key for key, value in neutral.items() if section.number(key, value) != value]
        self._input, self._streams = x, MRG_RandomStreams(next_seed())

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        if x == self._input:
            return Shape(x.channels, self.height, self.width)
        y = Shape(x.channels, *(n * self.height // self._input.height for n in x[1:]))
        if min(y) < 1:
            raise ShapeError(f"nothing is left of its input of {x}")
        return y

    def forward(self, x: Variable) -> Variable:
        h, w = size_of(x, 2), size_of(x, 3)
        rows, columns = (n * self.height // self._input.height for n in (h, w))
        columns = T.switch(T.eq(h, self._input.height) & T.eq(w, self._input.width), self.width, columns)
        if self.training:
            y = self._at_random(x, rows, columns)
        else:
            top, left = (h - rows) // 2, (w - columns) // 2
            y = x[:, :, top : top + rows, left : left + columns]
        return y if self.noadjust else 2 * y - 1

    def _at_random(self, x: Variable, rows: Variable, columns: Variable) -> Variable:
        for key in self._distortions:
            self.section.warn(f"`{key}` is not applied in training", self.section.options[key].line)
        draws = drawn_once(self._streams.uniform((3,), dtype="float64"))
        down, across = (
            T.arange(length) + T.cast(draws[i] * (size_of(x, 2 + i) - length + 1), "int64")
            for i, length in enumerate((rows, columns))
        )
        if self.flip:
            across = T.switch(draws[2] < 0.5, size_of(x, 3) - 1 - across, across)
        return x[:, :, T.shape_padright(down), across]
