"""Layers that keep the shape, and have no weights."""

from __future__ import annotations

from typing import ClassVar

import graphc.tensor as T
from graphc import nn
from graphc.darknet.activations import activation_of
from graphc.darknet.cfg import Section
from graphc.darknet.layer import Layer, Shape
from graphc.darknet.trees import Tree
from graphc.graph.errors import ShapeError
from graphc.graph.variable import Variable
from graphc.nn.init import next_seed
from graphc.ops.constants import like
from graphc.ops.shape import sizes_of
from graphc.tensor.random import MRG_RandomStreams
from graphc.tensor.random.base import drawn_once


class Activation(Layer):
    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.activation = activation_of(section, "linear")

    def forward(self, x: Variable) -> Variable:
        y: Variable = self.activation(x)
        return y


class Logistic(Layer):
    def forward(self, x: Variable) -> Variable:
        return T.nnet.sigmoid(x)


class DropBlock(nn.Module):
    """In training, zeroes squares that cover about the share `p` of the maps, and scales the rest up."""

    def __init__(self, p: float, size: int) -> None:
        self.p, self.size, self._streams = p, size, MRG_RandomStreams(next_seed())

    def forward(self, x: Variable) -> Variable:
        if not self.training:
            return x
        (n, c, h, w), more = sizes_of(x), self.size - 1
        draws = drawn_once(self._streams.uniform((n, c, h + more, w + more), dtype="float32"))
        corners = T.cast(draws < 1 - (1 - self.p) ** (1 / self.size**2), x.dtype)
        kept = 1 - nn.functional.max_pool2d(corners, self.size, 1)
        return x * kept / T.maximum(kept.mean(), like(1e-6, x))


class Dropout(Layer):
    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        p = section.number("probability", 0.2 if section.fork else 0.5, 0, 1)
        share = section.number("dropblock_size_rel", 0, 0)
        size = int(section.number("dropblock_size_abs", 0, 0) or share * x.width or 7)
        size = max(1, min(size, x.height, x.width))
        self.dropout = DropBlock(p, size) if section.flag("dropblock") else nn.Dropout(p)

    def forward(self, x: Variable) -> Variable:
        y: Variable = self.dropout(x)
        return y


class Softmax(Layer):
    """Over each of `groups` equal runs of the flattened example, or each group of siblings in `tree`."""

    training_options = ("noloss",)
    tree: Tree | None = None

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.groups = section.integer("groups", 1)
        self.temperature = section.number("temperature", 1.0, 1e-30)
        self.tree = Tree(section, x.size) if "tree" in section.options else None

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        if self.tree and x.size != len(self.tree.parents):
            raise ShapeError(f"its tree has {len(self.tree.parents)} classes, but it gets {x} = {x.size}")
        if x.size % self.groups:
            raise ShapeError(f"its input of {x} = {x.size} does not divide into {self.groups} groups")
        return x

    def forward(self, x: Variable) -> Variable:
        n, c, h, w = sizes_of(x)
        if self.tree:
            return T.reshape(self.tree.softmax(T.flatten(x, 2) / like(self.temperature, x)), [n, c, h, w])
        runs = T.reshape(x, [n * self.groups, c * h * w // self.groups])
        return T.reshape(T.nnet.softmax(runs / like(self.temperature, x)), [n, c, h, w])


class Empty(Layer):
    def forward(self, x: Variable) -> Variable:
        return x


class Cost(Empty):
    """Passes its input on. A loss is the caller's to write."""

    training_options: ClassVar[tuple[str, ...]] = ("type", "scale", "ratio", "noobj", "thresh")


class Contrastive(Cost):
    training_options = (
        "classes",
        "cls_normalizer",
        "contrastive_neg_max",
        "max_delta",
        "temperature",
        "yolo_layer",
    )
