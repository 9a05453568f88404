"""Layers that read earlier layers."""

from __future__ import annotations

from collections.abc import Sequence

import graphc.tensor as T
from graphc import nn
from graphc.darknet.activations import activation_of, shares
from graphc.darknet.cfg import Section
from graphc.darknet.layer import Block, Layer, Shape, earlier_layers
from graphc.darknet.weighted import Convolutional
from graphc.graph.errors import ShapeError
from graphc.graph.variable import Variable
from graphc.nn.arguments import filled, per_channel
from graphc.ops.constants import like
from graphc.ops.shape import size_of, sizes_of
from graphc.tensor.arguments import checked

_UNEVEN = "the heights must have the same ratio as the widths"


class Join(Layer):
    def link(self, earlier: Sequence[Layer]) -> None:
        for index in self.sources(self.section):
            if isinstance(source := earlier[index], Convolutional):
                source.bin_output = False  # a join needs more than the signs


class Route(Join):
    """With `groups`, it takes from each layer only one of that many equal runs of channels."""

    groups, group_id = 1, 0

    def __init__(self, section: Section, *inputs: Shape) -> None:
        super().__init__(section)
        self.groups = section.integer("groups", 1)
        self.group_id = section.integer("group_id", 0, 0, self.groups - 1)
        self._channels = [x.channels for x in inputs]

    @classmethod
    def sources(cls, section: Section) -> tuple[int, ...]:
        return earlier_layers(section, "layers")

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        if any(other[1:] != x[1:] for other in others):
            parts = dict(zip(self.sources(self.section), (x, *others), strict=True))
            sizes = ", ".join(f"layer {index} gives {shape}" for index, shape in parts.items())
            raise ShapeError(f"it cannot join maps of different sizes: {sizes}")
        if uneven := [part for part in (x, *others) if part.channels % self.groups]:
            raise ShapeError(
                f"the channels of its input of {uneven[0]} do not divide into {self.groups} groups"
            )
        return x._replace(channels=sum(part.channels for part in (x, *others)) // self.groups)

    def forward(self, *parts: Variable) -> Variable:
        if self.groups > 1:
            runs = (channels // self.groups for channels in self._channels)
            parts = tuple(
                x[:, n * self.group_id : n * (self.group_id + 1)] for x, n in zip(parts, runs, strict=True)
            )
        return T.concatenate(parts, 1) if len(parts) > 1 else parts[0]


class Sum(Join):
    """A shortcut. Its `forward` is told whether the maps line up, which may depend on the input's size."""

    def lined_up(self, *inputs: Shape) -> bool:
        raise NotImplementedError


class Shortcut(Sum):
    """`alpha * a + beta * b`, in the shape of a.

    If the shapes differ, the larger map is taken at a stride. Cells of a with no partner stay as they are.
    """

    def __init__(self, section: Section, *inputs: Shape) -> None:
        super().__init__(section)
        self.alpha, self.beta = section.number("alpha", 1.0), section.number("beta", 1.0)
        self.activation = activation_of(section, "linear")

    @classmethod
    def sources(cls, section: Section) -> tuple[int, ...]:
        return (section.index - 1, *earlier_layers(section, "from", 1))

    def lined_up(self, *inputs: Shape) -> bool:
        return len(set(inputs)) == 1

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        (b,) = others
        h, w = min(x.height, b.height), min(x.width, b.width)
        if any(shape.height // h != shape.width // w for shape in (x, b)):
            raise ShapeError(f"it cannot add {b} to {x}: {_UNEVEN}")
        return x

    def forward(self, a: Variable, b: Variable, same_shape: bool = True) -> Variable:
        a, b = (T.unbroadcast(x, 1, 2, 3) for x in (a, b))
        y: Variable = self.activation(self._sum(a, b) if same_shape else self._where_they_meet(a, b))
        return y

    def _sum(self, a: Variable, b: Variable) -> Variable:
        return like(self.alpha, a) * a + like(self.beta, b) * b

    def _where_they_meet(self, a: Variable, b: Variable) -> Variable:
        (_, ca, ha, wa), (_, cb, hb, wb) = sizes_of(a), sizes_of(b)
        c, h, w = T.minimum(ca, cb), T.minimum(ha, hb), T.minimum(wa, wb)
        a = checked(a, T.eq(ha // h, wa // w) & T.eq(hb // h, wb // w), _UNEVEN, ShapeError)
        part, other = (x[:, :c, : h * s : s, : w * s : s] for x, s in ((a, wa // w), (b, wb // w)))
        return T.set_subtensor(part, self._sum(part, other))


class ForkShortcut(Sum):
    """A sum of any number of layers, in the shape of the first, with a weight for each layer or channel.

    The others are cut off or filled with zeros as they lie in memory, so the fork takes no map at a stride.
    """

    def __init__(self, section: Section, *inputs: Shape) -> None:
        super().__init__(section)
        self._channels = [x.channels for x in inputs]
        widths = {"none": 0, "per_feature": 1, "per_layer": 1, "per_channel": inputs[0].channels}
        self._width = widths[section.word("weights_type", "none", widths)]
        older = "weights_normalizion"  # as the fork once spelt it
        key = older if older in section.options else "weights_normalization"
        self.normalization = section.word(key, "none", ("none", "relu", "avg_relu", "softmax"))
        self.activation = activation_of(section, "linear")

    @classmethod
    def sources(cls, section: Section) -> tuple[int, ...]:
        return (section.index - 1, *earlier_layers(section, "from"))

    def lined_up(self, *inputs: Shape) -> bool:
        return len({x[1:] for x in inputs}) == 1

    def blocks(self, transposed: bool = False) -> list[Block]:
        return [Block("weight", (len(self._channels), self._width))] if self._width else []

    def allocate(self) -> None:
        if self._width:
            self.weight = filled((len(self._channels), self._width), 1, "float32")

    def _weights(self) -> Variable:
        w = self.weight
        if self.normalization == "none":
            return w
        if self.normalization == "softmax":
            return shares(T.exp(w - w.max(0, keepdims=True)), 0)
        return shares(T.maximum(w, like(0 if self.training else 1e-3, w)), 0)  # as the fork folds them

    def _fitted(self, x: Variable, channels: int, first: Variable, same_shape: bool) -> Variable:
        if not same_shape:
            flat, size = T.flatten(x, 2), size_of(T.flatten(first, 2), 1)
            zeros = T.zeros((size_of(x, 0), T.maximum(size - size_of(flat, 1), 0)), x.dtype)
            return T.reshape(T.concatenate([flat, zeros], 1)[:, :size], sizes_of(first))
        if (missing := self._channels[0] - channels) > 0:
            return nn.functional.pad(x, [0, 0, 0, 0, 0, missing])
        return x[:, : self._channels[0]] if missing else x

    def forward(self, first: Variable, *others: Variable, same_shape: bool = True) -> Variable:
        fitted = (
            self._fitted(x, n, first, same_shape) for x, n in zip(others, self._channels[1:], strict=True)
        )
        terms = [T.unbroadcast(x, 1, 2, 3) for x in (first, *fitted)]
        if self._width:
            w = self._weights()
            terms = [x * (per_channel(w[i], 4) if self._width > 1 else w[i, 0]) for i, x in enumerate(terms)]
        y: Variable = self.activation(sum(terms[1:], terms[0]))
        return y


class Sam(Join):
    """Multiplies the layer in `from` by the one before this."""

    shared_axes: tuple[int, ...] = ()  # along which a factor serves the whole map

    def __init__(self, section: Section, *inputs: Shape) -> None:
        super().__init__(section)
        self.activation = activation_of(section, "linear")

    @classmethod
    def sources(cls, section: Section) -> tuple[int, ...]:
        return (section.index - 1, *earlier_layers(section, "from", 1))

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        (scaled,) = others
        if x != (needed := Shape(*(1 if i in self.shared_axes else n for i, n in enumerate(scaled, 1)))):
            raise ShapeError(f"to scale {scaled} it needs an input of {needed}, but gets {x}")
        return scaled

    def forward(self, factors: Variable, x: Variable) -> Variable:
        factors = T.addbroadcast(T.unbroadcast(factors, 1, 2, 3), *self.shared_axes)
        y: Variable = self.activation(factors * T.unbroadcast(x, 1, 2, 3))
        return y


class ScaleChannels(Sam):
    """With a factor for each channel or, under `scale_wh`, for each position."""

    def __init__(self, section: Section, *inputs: Shape) -> None:
        super().__init__(section)
        self.shared_axes = (1,) if section.flag("scale_wh") else (2, 3)
