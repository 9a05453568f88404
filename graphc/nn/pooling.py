"""Pooling layers, and enlarging."""

from __future__ import annotations

from typing import Any, ClassVar

import graphc.tensor as T
from graphc.graph.variable import Variable
from graphc.nn.arguments import maps, one_of, paddings
from graphc.nn.module import Module
from graphc.nn.resampling import MODES, interpolate
from graphc.ops.pool import SumPool, Windows
from graphc.ops.switches import FirstMaxPool
from graphc.tensor.arguments import per_axis
from graphc.tensor.math import as_float


class _Pool(Module):
    """`stride` defaults to `kernel_size`. With `ceil_mode`, a window may hang over the far edge."""

    rank: ClassVar[int]

    def __init__(
        self, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False
    ) -> None:
        size = per_axis(kernel_size, self.rank, "kernel_size")
        before, after = zip(*paddings(padding, self.rank), strict=True)
        if any(max(pads) >= width for width, *pads in zip(size, before, after, strict=True)):
            raise ValueError(f"the padding {padding} must be smaller than the window {kernel_size}")
        step = size if stride is None else per_axis(stride, self.rank, "stride")
        self.windows = Windows(
            size, step, before, not ceil_mode, None if after == before else after, must_fit=True
        )

    def settings(self) -> str:
        return str(self.windows).replace("ignore_border=False", "ceil_mode=True")


class _MaxPool(_Pool):
    """Of equal maxima, the first in row-major order gets the gradient."""

    def __init__(
        self, kernel_size: Any, stride: Any = None, padding: Any = 0, *, ceil_mode: bool = False
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)

    def forward(self, x: Any) -> Variable:
        return FirstMaxPool(self.windows)(maps(self, x, self.rank))


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: Any) -> Variable:
        mode = "average_inc_pad" if self.count_include_pad else "average_exc_pad"
        return SumPool(self.windows, mode)(as_float(maps(self, x, self.rank)))


class MaxPool1d(_MaxPool):
    """As `MaxPool2d`, on (batch, channels, length)."""

    rank = 1


class MaxPool2d(_MaxPool):
    """`stride` defaults to `kernel_size`. Of equal maxima, the first gets the gradient."""

    rank = 2


class MaxPool3d(_MaxPool):
    """As `MaxPool2d`, on (batch, channels, depth, height, width)."""

    rank = 3


class AvgPool1d(_AvgPool):
    """As `AvgPool2d`, on (batch, channels, length)."""

    rank = 1


class AvgPool2d(_AvgPool):
    """`stride` defaults to `kernel_size`. Padding counts as zeros, unless `count_include_pad` is false."""

    rank = 2


class AvgPool3d(_AvgPool):
    """As `AvgPool2d`, on (batch, channels, depth, height, width)."""

    rank = 3


class GlobalAvgPool(Module):
    """The mean of each feature map, whatever its size: (batch, channels), or with `keepdim` the same rank."""

    def __init__(self, keepdim: bool = False) -> None:
        self.keepdim = keepdim

    def forward(self, x: Variable) -> Variable:
        return T.mean(x, range(2, x.ndim), keepdims=self.keepdim)


class Upsample(Module):
    """`functional.interpolate` as a module. Unlike PyTorch's, its first argument is `scale_factor`."""

    # For a pickle from before there were these settings.
    mode, size = "nearest", None
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def __init__(
        self,
        scale_factor: Any = None,
        *,
        size: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError("Upsample needs either size or scale_factor")
        self.scale_factor, self.size, self.mode = scale_factor, size, one_of(mode, "mode", *MODES)
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Variable) -> Variable:
        return interpolate(
            x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )
