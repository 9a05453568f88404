"""Convolutional layers. As in Torch they correlate: filters are not flipped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from graphc.graph.errors import ShapeError
from graphc.graph.shared import SharedVariable
from graphc.graph.sizes import concrete
from graphc.graph.types import upcast
from graphc.graph.variable import Variable
from graphc.nn.arguments import count, maps, one_of, paddings, per_channel, weights
from graphc.nn.module import Module
from graphc.nn.padding import pad
from graphc.ops.conv import Conv, ConvGradInput, Geometry
from graphc.ops.elemwise import cast
from graphc.ops.shape import size_of, sizes_of
from graphc.tensor.arguments import of_rank, per_axis
from graphc.tensor.nnet.unshared import Unshared


def _same_padding(kernel: Sequence[Any], dilation: Any) -> list[tuple[Any, Any]]:
    gaps = per_axis(dilation, len(kernel), "dilation")
    totals = [(size - 1) * gap for size, gap in zip(kernel, gaps, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _geometry(kernel: Sequence[Any], stride: Any, padding: Any, dilation: Any, groups: int) -> Geometry:
    if padding == "same":
        padding = _same_padding(kernel, dilation)
    pads, gaps = (
        paddings(0 if padding == "valid" else padding, rank := len(kernel)),
        per_axis(dilation, rank, "dilation"),
    )
    return Geometry(per_axis(stride, rank, "stride"), pads, gaps, count(groups, "groups"), flip=False)


def _padded(x: Variable, pads: Sequence[Sequence[Any]], mode: str) -> Variable:
    return pad(x, [amount for pair in reversed(pads) for amount in pair], mode)


def _output_padding(value: Any, geometry: Geometry) -> tuple[int, ...]:
    extras = per_axis(value, len(geometry.stride), "output_padding", 0)
    if any(extra >= step for extra, step in zip(extras, geometry.stride, strict=True)):
        raise ValueError(f"output_padding {value} must be less than the stride {geometry.stride}")
    return extras


def _in_one_dtype(images: Variable, weight: Variable) -> tuple[Variable, Variable]:
    dtype = upcast(images.dtype, weight.dtype)
    return cast(images, dtype), cast(weight, dtype)


def _biased(y: Variable, bias: Any) -> Variable:
    return y if bias is None else y + per_channel(of_rank(bias, 1, "the bias"), y.ndim)


def _transposed(
    geometry: Geometry, images: Variable, weight: Variable, kernel: Any, extras: Sequence[int]
) -> Variable:
    spans, pads = geometry.spans(kernel), geometry.pads(kernel)
    sizes = [
        (size_of(images, 2 + axis) - 1) * geometry.stride[axis] + (spans[axis] - sum(pads[axis]) + extra)
        for axis, extra in enumerate(extras)
    ]
    return ConvGradInput(geometry)(weight, images, *sizes)


def _checked_operands(name: str, rank: int, input: Any, weight: Any) -> tuple[Variable, Variable]:
    images = of_rank(input, rank + 2, f"the input of {name}{rank}d")
    return _in_one_dtype(images, of_rank(weight, rank + 2, f"the weight of {name}{rank}d"))


def convolve(
    rank: int, input: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Variable:
    images, filters = _checked_operands("conv", rank, input, weight)
    kernel: Sequence[Any] = sizes_of(filters)[2:]
    if isinstance(weight, SharedVariable):
        kernel = weight.storage.shape[2:]
    elif padding == "same":  # a geometry's padding is fixed, and these filters' size is not
        images, padding = _padded(images, _same_padding(kernel, dilation), "constant"), 0
    return _biased(Conv(_geometry(kernel, stride, padding, dilation, groups))(images, filters), bias)


def convolve_transposed(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
) -> Variable:
    images, filters = _checked_operands("conv_transpose", rank, input, weight)
    kernel = sizes_of(filters)[2:]
    geometry = _geometry(kernel, stride, paddings(padding, rank), dilation, groups)
    return _biased(
        _transposed(geometry, images, filters, kernel, _output_padding(output_padding, geometry)), bias
    )


class Sliding(Module):
    rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: int,
    ) -> None:
        self.in_channels = count(in_channels, "in_channels")
        self.out_channels = count(out_channels, "out_channels")
        self.kernel_size = per_axis(kernel_size, self.rank, "kernel_size")
        self.groups = count(groups, "groups")
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"{in_channels} and {out_channels} channels do not divide into {groups} groups")
        self.geometry = _geometry(self.kernel_size, stride, padding, dilation, groups)

    def _operands(self, x: Any, weight: Variable) -> tuple[Variable, Variable]:
        return _in_one_dtype(maps(self, x, self.rank), weight)

    def settings(self) -> str:
        sizes = f"{self.in_channels} -> {self.out_channels}, {'x'.join(map(str, self.kernel_size))}"
        return f"{sizes}, {self.geometry}".removesuffix(", flip=False")


class _Conv(Sliding):
    """`weight` is (out_channels, in_channels / groups, *kernel_size).

    `padding` is "valid", "same", one number, one for each axis, or a (before, after) pair for each.
    """

    padding_mode = "zeros"  # also for a pickle from before there were others

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        self.padding_mode = one_of(padding_mode, "padding_mode", "zeros", "reflect", "replicate", "circular")
        one_filter = (in_channels // groups, *self.kernel_size)
        self.weight = weights((out_channels, *one_filter), math.prod(one_filter), dtype)
        self.bias = weights((out_channels,), math.prod(one_filter), dtype) if bias else None

    def forward(self, x: Any) -> Variable:
        (images, weight), geometry = self._operands(x, self.weight), self.geometry
        if self.padding_mode != "zeros":
            images = _padded(images, geometry.pads(self.kernel_size), self.padding_mode)
            geometry = replace(geometry, padding=paddings(0, self.rank))
        return _biased(Conv(geometry)(images, weight), self.bias)

    def settings(self) -> str:
        return super().settings() + f", padding_mode={self.padding_mode!r}" * (self.padding_mode != "zeros")


class _ConvTranspose(Sliding):
    """The transpose of a convolution. `weight` is (in_channels, out_channels / groups, *kernel_size).

    Several sizes give the same one under a stride; `output_padding` says how far above the least to go.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        *,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        self.output_padding = _output_padding(output_padding, self.geometry)
        one_filter = (out_channels // groups, *self.kernel_size)
        self.weight = weights((in_channels, *one_filter), math.prod(one_filter), dtype)
        self.bias = weights((out_channels,), math.prod(one_filter), dtype) if bias else None

    def forward(self, x: Any) -> Variable:
        y = _transposed(self.geometry, *self._operands(x, self.weight), self.kernel_size, self.output_padding)
        return _biased(y, self.bias)


class Conv1d(_Conv):
    """As `Conv2d`, on (batch, channels, length)."""

    rank = 1


class Conv2d(_Conv):
    """Filters are not flipped. `padding` may also be "same", or a (before, after) pair for each axis."""

    rank = 2


class Conv3d(_Conv):
    """As `Conv2d`, on (batch, channels, depth, height, width)."""

    rank = 3


class ConvTranspose1d(_ConvTranspose):
    """As `ConvTranspose2d`, on (batch, channels, length)."""

    rank = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`. `weight` is (in_channels, out_channels / groups, *kernel_size)."""

    rank = 2


class ConvTranspose3d(_ConvTranspose):
    """As `ConvTranspose2d`, on (batch, channels, depth, height, width)."""

    rank = 3


class LocallyConnected2d(Sliding):
    """A convolution with its own filters at each output position, for images of one size.

    `weight` is (out_channels, out height, out width, in_channels, *kernel_size), and `bias` has the first
    three of those axes.
    """

    rank = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_size: Any,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        bias: bool = True,
        *,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, 1, 1)
        output = concrete(self.geometry.output(per_axis(input_size, 2, "input_size"), self.kernel_size))
        if min(output) < 1:
            raise ShapeError(f"a kernel of size {kernel_size} does not fit in an input of size {input_size}")
        one_filter = (in_channels, *self.kernel_size)
        self.weight = weights((out_channels, *output, *one_filter), math.prod(one_filter), dtype)
        self.bias = weights((out_channels, *output), math.prod(one_filter), dtype) if bias else None

    def forward(self, x: Any) -> Variable:
        y = Unshared(self.geometry).forward(*self._operands(x, self.weight))
        return y + self.bias if self.bias else y
