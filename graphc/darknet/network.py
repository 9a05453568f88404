"""The layers of a cfg as one module, with inference, detection and saving."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.compile.function import Function, function
from graphc.darknet import weights
from graphc.darknet.boxes import Detections, select
from graphc.darknet.cfg import Section
from graphc.darknet.heads import Anchored, Head
from graphc.darknet.joins import Sum
from graphc.darknet.layer import Layer, Shape
from graphc.darknet.plain import Cost
from graphc.darknet.recurrent import Stepped
from graphc.graph.errors import GraphTypeError, IndexRangeError, ShapeError
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Variable
from graphc.nn.containers import Container
from graphc.ops.shape import sizes_of
from graphc.settings import config
from graphc.tensor.gradient import disconnected_grad
from graphc.tensor.math import as_float

Size = tuple[int, int]  # height and width


def _stops_gradient(section: Section) -> bool:
    """In the fork, a value above 1 does so only for that many iterations, which is a schedule."""
    return section.flag("stopbackward") and not (section.fork and section.differs("stopbackward", 1))


class Network(Container):
    """What `load` returns. `network[i]` is layer i, and `options` holds the text of those in [net].

    Its input is (batch, channels, height, width), or (batch, inputs) if the cfg gives no image size. With a
    recurrent layer, the input and the outputs have an axis of steps in front.
    """

    def __init__(self, net: Section, input_shape: Shape, layers: Sequence[Layer]) -> None:
        super().__init__(*layers)
        self.input_shape, self.header = input_shape, weights.FORK_HEADER if net.fork else weights.Header()
        self.options = {key: option.text for key, option in net.options.items()}
        heads = [i for i, layer in enumerate(layers) if isinstance(layer, Anchored)]
        last = max((i for i, layer in enumerate(layers) if not isinstance(layer, Cost)), default=0)
        self.outputs = tuple(heads or [last])
        self._file = net.file
        self._frozen = max((i for i, x in enumerate(layers) if _stops_gradient(x.section)), default=-1)
        self._leading = ["steps", "batch"] if any(isinstance(x, Stepped) for x in layers) else ["batch"]
        self._flat = not net.integer("height", 0, 0)
        self._functions: dict[tuple[str, tuple[bool, ...]], Function] = {}

    def _put(self, name: str, module: Any) -> None:
        if hasattr(self, "outputs"):
            raise GraphTypeError(
                f"the layers of {self._file} are fixed by the cfg; wrap it in a module of yours"
            )
        super()._put(name, module)

    def _with(self, modules: Any) -> Container:
        raise GraphTypeError("a slice would lose the routes between layers; call network(x, layers=[...])")

    @property
    def layers(self) -> list[Layer]:
        """One for each section of the cfg after [net]."""
        return [layer for layer in self if isinstance(layer, Layer)]

    @property
    def dialect(self) -> str:
        """Whose Darknet it follows: "pjreddie" or "alexeyab"."""
        return "alexeyab" if self.layers[0].section.fork else "pjreddie"

    @property
    def detects(self) -> bool:
        """Whether `detect` applies."""
        return isinstance(self[self.outputs[0]], Head) and not self._flat

    def settings(self) -> str:
        return f"{self._file}, {self.input_shape}"

    def shapes(self, size: Size | None = None) -> list[Shape]:
        """Each layer's (channels, height, width), for an input of the cfg's height and width or of `size`."""
        image = Shape(self.input_shape.channels, *size) if size else self.input_shape
        if min(image) < 1:
            raise ShapeError(f"{self._file} cannot take an input of {image}")
        shapes = {-1: image}
        for index, layer in enumerate(self.layers):
            try:
                shapes[index] = layer.output(*(shapes[i] for i in layer.sources(layer.section)))
            except ShapeError as error:
                raise ShapeError(
                    f"{layer.section.place()}: {error}; the network's input is {image}"
                ) from None
        return list(shapes.values())[1:]

    def _same_shapes(self, size: Size | None) -> dict[int, bool]:
        """Whether each shortcut is a plain sum. Nothing else in the graph depends on the input's size."""
        shapes = self.shapes(size)
        return {
            index: layer.lined_up(*(shapes[i] for i in layer.sources(layer.section)))
            for index, layer in enumerate(self.layers)
            if isinstance(layer, Sum)
        }

    def _declared_shape(self) -> tuple[int | str, ...]:
        return *self._leading, *self.input_shape[: 1 if self._flat else 3]

    def _axes(self) -> list[str]:
        channels = self.input_shape.channels
        example = [f"{channels} inputs"] if self._flat else [f"{channels} channels", "height", "width"]
        return self._leading + example

    def forward(
        self, x: Any, layers: Sequence[int] | None = None, size: Size | None = None
    ) -> list[Variable]:
        """The maps that `layers` give; by default, those that `predict` flattens.

        The graph serves inputs of any size, unless a shortcut's two maps are equal only at the cfg's. For the
        others, it then needs their `size`.
        """
        x, lead, wanted = as_float(x), len(self._leading), self.outputs if layers is None else layers
        if x.ndim != len(axes := self._axes()):
            raise GraphTypeError(f"{self._file} takes ({', '.join(axes)}), but `{x}` has {x.ndim} dimensions")
        if bad := [index for index in wanted if not -len(self) <= index < len(self)]:
            raise IndexRangeError(f"{self._file} has {len(self)} layers, so there is no layer {bad[0]}")
        leading, same_shapes = sizes_of(x)[:lead], self._same_shapes(size)
        rows = T.reshape(x, [T.mul(*leading), *sizes_of(x)[lead:]]) if lead > 1 else x
        values = {-1: T.shape_padright(rows, 2) if self._flat else rows}
        for index, layer in enumerate(self.layers):
            options: dict[str, Any] = {"same_shape": same_shapes[index]} if index in same_shapes else {}
            options |= {"steps": leading[0]} if isinstance(layer, Stepped) else {}
            y = layer(*(values[i] for i in layer.sources(layer.section)), **options)
            values[index] = disconnected_grad(y) if index <= self._frozen else y
        results = [values[index % len(self)] for index in wanted]
        return [T.reshape(y, [*leading, *sizes_of(y)[1:]]) for y in results] if lead > 1 else results

    def function(self, device: str | None = None, size: Size | None = None) -> Function:
        """The function that `predict` calls. It is for inference, whatever mode the network is in."""
        key = (device or config.device, tuple(self._same_shapes(size).values()))
        if key not in self._functions:
            x = TensorType("float32", (False,) * len(self._axes()))("x")
            modes = {module: module.training for module in self.named_modules().values()}
            try:
                outputs = self.eval()(x, size=size)
            finally:
                for module, mode in modes.items():
                    module.training = mode
            self._functions[key] = function([x], outputs, device=key[0])
        return self._functions[key]

    def _run(self, x: Any, device: str | None) -> list[Array]:
        array, axes = np.asarray(x), self._axes()
        if array.dtype.kind not in "biuf":
            raise GraphTypeError(f"{self._file} takes an array of real numbers, got one of {array.dtype}")
        if array.ndim != len(axes) or array.shape[len(self._leading)] != self.input_shape.channels:
            raise ShapeError(f"{self._file} takes ({', '.join(axes)}), got an array of shape {array.shape}")
        size = None if self._flat else (array.shape[-2], array.shape[-1])
        outputs: list[Array] = self.function(device, size)(array.astype("float32", copy=False))
        return outputs

    def predict(self, x: Any, device: str | None = None) -> list[Array]:
        """The output of each yolo or region layer, or else of the last that is not a cost: (batch, size)."""
        return [y.reshape(*y.shape[:-3], Shape(*y.shape[-3:]).size) for y in self._run(x, device)]

    def detect(
        self, x: Any, threshold: float = 0.5, overlap: float = 0.45, device: str | None = None
    ) -> list[Detections]:
        """For each image, the boxes that score above `threshold`, after non-maximum suppression by class.

        Of sequences, the images of the first step come first. The last head's `nms_kind` counts.
        """
        heads = [self[index] for index in self.outputs]
        if not self.detects:
            raise GraphTypeError(f"{self._file} does not take images to a yolo, region or detection layer")
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold must lie between 0 and 1, got {threshold}")
        outputs = [y.reshape(-1, *y.shape[-3:]) for y in self._run(x, device)]
        image, beta = Shape(*np.shape(x)[-3:]), heads[-1].beta_nms
        found = (
            [h.decode(y, image) for h, y in zip(heads, ys, strict=True)] for ys in zip(*outputs, strict=True)
        )
        return [
            select(candidates, image.height, image.width, threshold, overlap, beta) for candidates in found
        ]

    def save_weights(self, path: str | os.PathLike[str], complete: bool = False) -> None:
        """Write what the cfg reads. With `complete`, also what `dontload` and `dontloadscales` leave out."""
        weights.write(path, self.header, self.layers, complete)
