"""Convolution and its two gradients, over any number of spatial axes.

Images are (batch, channels, *space) and filters are (out channels, in channels / groups, *space).
The three ops are the three ways to contract one trilinear form, so each one's gradients are the other two.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphc.graph.errors import ShapeError
from graphc.graph.op import Gradients, Known, Op
from graphc.graph.sizes import Shape, Size, concrete, differ, is_concrete, less
from graphc.graph.types import Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.ops.elemwise import cast
from graphc.ops.shape import require_float, sizes_of


@dataclass(frozen=True)
class Geometry:
    """How a filter moves over an image."""

    stride: tuple[int, ...]
    padding: Literal["half", "full"] | tuple[tuple[int, int], ...]  # zeros before and after, per axis
    dilation: tuple[int, ...]
    groups: int = 1
    flip: bool = True  # a true convolution; without it, a cross-correlation

    def spans(self, kernel: Shape) -> Shape:
        return tuple((size - 1) * gap + 1 for size, gap in zip(kernel, self.dilation, strict=True))

    def pads(self, kernel: Shape) -> Sequence[tuple[Size, Size]]:
        if isinstance(self.padding, str):
            return [
                (span // 2,) * 2 if self.padding == "half" else (span - 1,) * 2 for span in self.spans(kernel)
            ]
        return self.padding

    def output(self, image: Shape, kernel: Shape) -> Shape:
        axes = zip(image, self.pads(kernel), self.spans(kernel), self.stride, strict=True)
        return tuple((size + low + high - span) // stride + 1 for size, (low, high), span, stride in axes)

    def taps(self, image: Shape, kernel: Shape) -> Iterator[tuple[Any, Any]]:
        """Each filter position, and the cells of the padded image that it meets, as NumPy indices."""
        output = concrete(self.output(image, kernel))
        for tap in np.ndindex(*concrete(kernel)):
            axes = zip(tap, self.dilation, self.stride, output, strict=True)
            cells = tuple(slice(t * gap, t * gap + count * stride, stride) for t, gap, stride, count in axes)
            yield (..., *(-1 - t if self.flip else t for t in tap)), (..., *cells)

    def padded(self, x: Array, kernel: Shape) -> Array:
        return np.pad(x, [(0, 0), (0, 0), *map(concrete, self.pads(kernel))])

    def __str__(self) -> str:
        shown = [f"stride={self.stride}"] if set(self.stride) != {1} else []
        if isinstance(self.padding, str) or any(map(any, self.padding)):
            shown.append(f"padding={self.padding}")
        shown += [f"dilation={self.dilation}"] if set(self.dilation) != {1} else []
        shown += [f"groups={self.groups}"] if self.groups > 1 else []
        return ", ".join(shown + ([] if self.flip else ["flip=False"]))


class ConvOp(Op):
    geometry: Geometry

    def _type(self, a: TensorType, b: TensorType, leading: tuple[bool, bool]) -> TensorType:
        require_float(self, a, b)
        return a.clone(broadcastable=leading + (False,) * (a.ndim - 2))

    def reads(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[:2]

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        return node.inputs[2:]

    def _maps(self, images: object, x: Shape, filters: object, w: Shape) -> Shape:
        """The shape of the feature maps. `images` and `filters` are what to call the two in an error."""
        groups, kernel = self.geometry.groups, w[2:]
        if differ(x[1], w[1] * groups):
            raise ShapeError(
                f"{images} has {x[1]} channels, but {filters} expect {w[1] * groups}",
                "filters are (out channels, in channels, rows, columns); "
                + (
                    f"axis 1 counts one of {groups} groups."
                    if groups > 1
                    else "axis 1 of both inputs must agree."
                ),
            )
        if is_concrete(w[0]) and differ(w[0] % groups, 0):
            raise ShapeError(f"{filters} are {w[0]} in number, and do not divide into {groups} groups")
        if any(less(size, 1) for size in kernel):
            raise ShapeError(f"{filters} are empty: they have size {kernel}")
        if any(less(size, 0) for size in x):
            raise ShapeError(f"{images} has a negative size, {x[2:]}")
        output = self.geometry.output(x[2:], kernel)
        if any(less(size, 1) for size in output):
            raise ShapeError(
                f"{filters} span {self.geometry.spans(kernel)}, and do not fit in {images}, of size {x[2:]}",
                "pad the images with border_mode, or pool less before this layer.",
            )
        return (x[0], w[0], *output)

    def _check_maps(self, g: Known, images: object, x: Shape, filters: object, w: Shape) -> None:
        expected = self._maps(images, x, filters, w)
        if any(map(differ, g.shape, expected)):
            raise ShapeError(
                f"{g} has shape {g.shape}, but convolving {images}, of shape {x}, "
                f"with {filters}, of shape {w}, gives {expected}",
                "the sizes asked for must be ones from which the forward convolution gives these maps.",
            )

    def _by_group(self, x: Array, axis: int) -> Array:
        groups = self.geometry.groups
        return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])

    @property
    def name(self) -> str:
        return type(self).__name__.replace("Conv", f"Conv{len(self.geometry.stride)}d")

    def __str__(self) -> str:
        return f"{self.name}{{{self.geometry}}}".removesuffix("{}")


class Conv(ConvOp):
    """(images, filters) -> feature maps."""

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        return self._type(x, w, (x.broadcastable[0], w.broadcastable[0]))

    def shape(self, x: Known, w: Known) -> Shape:
        return self._maps(x, x.shape, f"the filters {w}", w.shape)

    def reference(self, x: Array, w: Array) -> Array:
        image, kernel = x.shape[2:], w.shape[2:]
        padded, filters = self._by_group(self.geometry.padded(x, kernel), 1), self._by_group(w, 0)
        y = np.zeros((len(x), len(w), *concrete(self.geometry.output(image, kernel))), "float64")
        for tap, cells in self.geometry.taps(image, kernel):
            y += _contract("ngc...,goc->ngo...", padded[cells], filters[tap]).reshape(y.shape)
        return y

    def grad(self, node: Apply, g: Variable) -> Gradients:
        x, w = node.inputs
        g = cast(g, x.dtype)
        return [
            ConvGradInput(self.geometry)(w, g, *sizes_of(x)[2:]),
            ConvGradWeights(self.geometry)(x, g, *sizes_of(w)[2:]),
        ]


class ConvGradInput(ConvOp):
    """(filters, gradient of the feature maps, *image size) -> gradient of the images."""

    @property
    def forward_name(self) -> str:
        return f"ConvTranspose{len(self.geometry.stride)}d"

    def infer(self, w: TensorType, g: TensorType, *image: TensorType) -> TensorType:
        return self._type(w, g, (g.broadcastable[0], w.broadcastable[1] and self.geometry.groups == 1))

    def shape(self, w: Known, g: Known, *image: Known) -> Shape:
        x = (g.shape[0], w.shape[1] * self.geometry.groups, *(size.number for size in image))
        self._check_maps(g, "the image asked for", x, f"the filters {w}", w.shape)
        return x

    def reference(self, w: Array, g: Array, *sizes: Array) -> Array:
        image, kernel = tuple(map(int, sizes)), w.shape[2:]
        padded = self.geometry.padded(np.zeros((len(g), w.shape[1] * self.geometry.groups, *image)), kernel)
        for tap, cells in self.geometry.taps(image, kernel):
            term = _contract("ngo...,goc->ngc...", self._by_group(g, 1), self._by_group(w, 0)[tap])
            padded[cells] += term.reshape(padded.shape[:2] + g.shape[2:])
        inner: list[Any] = [
            slice(low, low + size) for (low, _), size in zip(self.geometry.pads(kernel), image, strict=True)
        ]
        return padded[:, :, *inner]

    def grad(self, node: Apply, gg: Variable) -> Gradients:
        w, g = node.inputs[:2]
        gg = cast(gg, w.dtype)
        return [ConvGradWeights(self.geometry)(gg, g, *sizes_of(w)[2:]), Conv(self.geometry)(gg, w)]


class ConvGradWeights(ConvOp):
    """(images, gradient of the feature maps, *filter size) -> gradient of the filters."""

    def infer(self, x: TensorType, g: TensorType, *kernel: TensorType) -> TensorType:
        return self._type(x, g, (g.broadcastable[1], x.broadcastable[1]))

    def shape(self, x: Known, g: Known, *kernel: Known) -> Shape:
        w = (g.shape[1], x.shape[1] // self.geometry.groups, *(size.number for size in kernel))
        self._check_maps(g, x, x.shape, "the filters asked for", w)
        return w

    def reference(self, x: Array, g: Array, *sizes: Array) -> Array:
        kernel = tuple(map(int, sizes))
        padded, space = self._by_group(self.geometry.padded(x, kernel), 1), "xyz"[: len(kernel)]
        w = np.zeros((g.shape[1], padded.shape[2], *kernel))
        for tap, cells in self.geometry.taps(x.shape[2:], kernel):
            term = _contract(f"ngo{space},ngc{space}->goc", self._by_group(g, 1), padded[cells])
            w[tap] = term.reshape(w.shape[:2])
        return w

    def grad(self, node: Apply, gg: Variable) -> Gradients:
        x, g = node.inputs[:2]
        gg = cast(gg, x.dtype)
        return [ConvGradInput(self.geometry)(gg, g, *sizes_of(x)[2:]), Conv(self.geometry)(x, gg)]


def _contract(subscripts: str, a: Array, b: Array) -> Array:
    result: Array = np.einsum(subscripts, a, b, optimize=True)
    return result
