"""Fixed transformations of (batch, channels, height, width) images: size, sharpness and colour."""

from __future__ import annotations

from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.graph.variable import Variable
from graphc.nn.arguments import count, maps, per_channel, positive
from graphc.nn.module import Module
from graphc.nn.resampling import linear_samples, sample_places
from graphc.ops.constants import like
from graphc.ops.conv import Conv, Geometry
from graphc.ops.shape import ScaledSize, size_of
from graphc.tensor.arguments import per_axis
from graphc.tensor.math import as_float

_YUV = [[0.2126, 0.7152, 0.0722], [-0.09991, -0.33609, 0.436], [0.615, -0.55861, -0.05639]]
_XYZ = [[0.49, 0.31, 0.2], [0.17697, 0.8124, 0.01063], [0, 0.01, 0.99]]
_LAB = [[0, 116, 0], [500, -500, 0], [0, 200, -200]]
_KNEE = 6 / 29  # where the cube root of L*a*b* gives way to its tangent


class Resize(Module):
    """Bilinear interpolation, at places that a subclass chooses."""

    def places(self, length: Variable, axis: int) -> Variable:
        """Where each new cell of spatial axis 0 or 1 lies among the `length` old ones, in float64."""
        raise NotImplementedError

    def forward(self, x: Any) -> Variable:
        y = as_float(maps(self, x, 2))
        for axis in (2, 3):
            y = linear_samples(y, axis, self.places(size_of(y, axis), axis - 2))
        return y


class ResizeBilinear(Resize):
    """To `size`, or to `scale_factor` times the input's size, rounded down.

    The outer edges of the two images coincide; with `align_corners`, the centres of their corner cells do.
    As in PyTorch, an axis whose length stays the same is copied.
    """

    def __init__(
        self, size: Any = None, scale_factor: float | None = None, align_corners: bool = False
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError("ResizeBilinear needs either size or scale_factor")
        self.size = () if size is None else per_axis(size, 2, "size")
        self.scale_factor = None if scale_factor is None else positive(scale_factor, "scale_factor")
        self.align_corners = align_corners

    def places(self, length: Variable, axis: int) -> Variable:
        factor = self.scale_factor
        new = ScaledSize(float(factor))(length) if factor else T.constant(self.size[axis])
        return sample_places(length, new, factor, self.align_corners)


class Subsample(Module):
    """Keeps every `stride`th row and column. The grid is centred; an odd cell left over comes before it."""

    def __init__(self, stride: Any) -> None:
        self.stride = per_axis(stride, 2, "stride")

    def forward(self, x: Any) -> Variable:
        images, grid = maps(self, x, 2), []
        for axis, step in enumerate(self.stride, 2):
            length = size_of(images, axis)
            grid.append(slice((length - (length - 1) // step * step) // 2, None, step))
        return images[:, :, *grid]


def _filtered(x: Variable, filters: Any, groups: int = 1) -> Variable:
    """The correlation with fixed filters of odd size, centred on each cell."""
    geometry = Geometry((1, 1), "half", (1, 1), groups, flip=False)
    return Conv(geometry)(x, T.constant(filters, name="fixed weights", dtype=x.dtype))


def _mixed(x: Variable, matrix: Any) -> Variable:
    return _filtered(x, np.reshape(matrix, (3, 3, 1, 1)))


class GaussianBlur(Module):
    """Blurs each of `channels` maps. The weights add up to 1, and cells outside the image count as zeros."""

    def __init__(self, channels: int, kernel_size: int, sigma: float) -> None:
        self.channels, self.kernel_size = count(channels, "channels"), count(kernel_size, "kernel_size")
        self.sigma = positive(sigma, "sigma")
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {kernel_size}")

    def forward(self, x: Any) -> Variable:
        bell = np.exp(-(((np.arange(self.kernel_size) - self.kernel_size // 2) / self.sigma) ** 2) / 2)
        row = np.tile(bell / bell.sum(), (self.channels, 1, 1, 1))
        across = _filtered(as_float(maps(self, x, 2)), row, self.channels)
        return _filtered(across, row.swapaxes(2, 3), self.channels)


class RGBToYUV(Module):
    """With the coefficients of BT.709."""

    def forward(self, x: Any) -> Variable:
        return _mixed(as_float(maps(self, x, 2)), _YUV)


class RGBToLab(Module):
    """CIE L*a*b* of linear CIE RGB between 0 and 1. L* runs from 0 to 100, or with `center` from -50."""

    def __init__(self, center: bool = False) -> None:
        self.center = center

    def forward(self, x: Any) -> Variable:
        xyz = _mixed(as_float(maps(self, x, 2)), _XYZ)
        root, tangent = T.exp(T.log(xyz) / 3), xyz * like(_KNEE**-2 / 3, xyz) + like(4 / 29, xyz)
        offset = T.constant([-66 if self.center else -16, 0, 0], dtype=xyz.dtype)
        return _mixed(T.switch(xyz > like(_KNEE**3, xyz), root, tangent), _LAB) + per_channel(offset, 4)
