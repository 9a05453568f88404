"""Layers that change the size of the maps, and have no weights."""

from __future__ import annotations

import graphc.tensor as T
from graphc import nn
from graphc.darknet.cfg import Section
from graphc.darknet.layer import WIDEST, Layer, Shape, slid
from graphc.graph.errors import ShapeError
from graphc.graph.variable import Variable
from graphc.nn.init import next_seed
from graphc.ops.constants import like
from graphc.ops.shape import size_of, sizes_of
from graphc.tensor.random import MRG_RandomStreams
from graphc.tensor.random.base import drawn_once


class Maxpool(Layer):
    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.stride = section.integer("stride", 1, most=WIDEST)
        self.size = section.integer("size", self.stride, most=WIDEST)
        # This is the total of both sides. Any more would leave a window with no cell of the image.
        self.padding = section.integer("padding", self.size - 1, 0, 2 * (self.size - 1))
        sides = (self.padding // 2, self.padding - self.padding // 2)
        self.pool = nn.MaxPool2d(self.size, self.stride, [sides, sides])

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        return slid(x, x.channels, self.size, self.stride, self.padding)

    def forward(self, x: Variable) -> Variable:
        y: Variable = self.pool(x)
        return y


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
        if self.reverse:
            return Shape(x.channels // s**2, x.height * s, x.width * s)
        if x.height % s or x.width % s:
            raise ShapeError(f"the height and width of its input of {x} must be multiples of {s}")
        return Shape(x.channels * s**2, x.height // s, x.width // s)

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
