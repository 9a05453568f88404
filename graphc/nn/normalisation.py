"""Normalising layers, and dropout."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

import graphc.tensor as T
from graphc.graph.errors import GraphTypeError
from graphc.graph.shared import shared
from graphc.graph.types import FLOATS, numpy_dtype, upcast
from graphc.graph.variable import Variable
from graphc.nn.arguments import along_channels, count, filled, per_channel, share
from graphc.nn.init import next_seed
from graphc.nn.module import Module
from graphc.ops.constants import like
from graphc.ops.half import in_float32, rounded, widened
from graphc.ops.normalisation import BatchNorm, Centred, centre
from graphc.ops.notes import previous, updating
from graphc.ops.pool import SumPool, Windows
from graphc.ops.reduce import count_over
from graphc.ops.shape import pad_left, restore_axes, sizes_of
from graphc.tensor.arguments import axes_of
from graphc.tensor.math import as_float
from graphc.tensor.random import MRG_RandomStreams
from graphc.tensor.random.base import drawn_once


def batch_moments(x: Variable) -> tuple[tuple[int, ...], Variable, Centred, Variable]:
    """All axes but the channels'; and over those the count, x centred, and the sum of squared deviations."""
    axes = (0, *range(2, x.ndim))
    centred = centre(x, axes)
    return axes, count_over(x, axes, x.dtype), centred, centred.squares(axes)


class BatchNormNd(Module):
    """Normalises each channel, which is axis 1.

    In training it uses the batch's statistics, and any function that computes its output also moves the
    running ones toward them by `momentum`. Otherwise it uses the running ones, and becomes part of the
    kernel before it.
    """

    ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        *,
        dtype: Any = "float32",
    ) -> None:
        self.num_features = count(num_features, "num_features")
        self.eps, self.momentum = share(eps, "eps"), share(momentum, "momentum")
        self.weight = filled([num_features], 1, dtype) if affine else None
        self.bias = filled([num_features], 0, dtype) if affine else None
        self.running_mean = shared(np.zeros(num_features, numpy_dtype(dtype)), allow_downcast=True)
        self.running_var = shared(np.ones(num_features, dtype), allow_downcast=True)

    def forward(self, x: Variable) -> Variable:
        if x.ndim not in self.ranks:
            ranks = " or ".join(map(str, self.ranks))
            raise GraphTypeError(f"{type(self).__name__} needs {ranks} dimensions, but `{x}` has {x.ndim}")
        dtype = upcast(x.dtype, self.running_mean.dtype)
        x = widened(T.cast(x, dtype))
        given = self.weight or T.ones_like(self.running_var), self.bias or T.zeros_like(self.running_var)
        weight, bias, mean, variance = (
            per_channel(T.cast(v, x.dtype), x.ndim) for v in (*given, self.running_mean, self.running_var)
        )
        if self.training:
            return rounded(self._by_batch(x, weight, bias), dtype)
        return rounded((x - mean) * (weight / T.sqrt(variance + like(self.eps, x))) + bias, dtype)

    def _by_batch(self, x: Variable, weight: Variable, bias: Variable) -> Variable:
        axes, n, (mean, shifted, residual), squares = batch_moments(x)
        inverse = restore_axes(T.inv(T.sqrt(squares / n + like(self.eps, x))), axes)
        y = BatchNorm(axes)(shifted, weight, bias, residual, inverse)
        # One value has no variance, and none has no mean. Such a batch must not spoil what was learnt.
        for state, latest in ((self.running_mean, mean.flatten()), (self.running_var, squares / (n - 1))):
            running = previous(state)
            moved = running + like(self.momentum, running) * (T.cast(latest, running.dtype) - running)
            y = updating(y, running, T.switch(n > 1, moved, running))
        return y


class BatchNorm1d(BatchNormNd):
    """As `BatchNorm2d`, on (batch, channels) or (batch, channels, length)."""

    ranks = (2, 3)


class BatchNorm2d(BatchNormNd):
    """Normalises each channel. In training, a function that computes it also moves its running averages."""

    ranks = (4,)


class BatchNorm3d(BatchNormNd):
    """As `BatchNorm2d`, on (batch, channels, depth, height, width)."""

    ranks = (5,)


class LayerNorm(Module):
    """Normalises each example over its last axes, which have the shape `normalized_shape`."""

    def __init__(self, normalized_shape: Any, eps: float = 1e-5, *, dtype: Any = "float32") -> None:
        sizes = normalized_shape if isinstance(normalized_shape, list | tuple) else [normalized_shape]
        self.normalized_shape, self.eps = tuple(count(size, "normalized_shape") for size in sizes), eps
        self.weight, self.bias = filled(sizes, 1, dtype), filled(sizes, 0, dtype)

    def forward(self, x: Variable) -> Variable:
        axes = axes_of(range(-len(self.normalized_shape), 0), x.ndim)
        dtype, x = (
            upcast(x.dtype, self.weight.dtype),
            widened(x) if x.dtype in FLOATS else T.cast(x, "float64"),
        )
        centred, n = centre(x, axes), count_over(x, axes, x.dtype)
        inverse = restore_axes(T.inv(T.sqrt(centred.squares(axes) / n + like(self.eps, x))), axes)
        one, zero = (pad_left(like(value, x), x.ndim) for value in (1, 0))
        normal = BatchNorm(axes)(centred.shifted, one, zero, centred.residual, inverse)
        return rounded(normal * self.weight + self.bias, dtype)


class LocalResponseNorm(Module):
    """`x / (k + alpha / size * sum of squares) ** beta`, over `size` channels from `size // 2` below each."""

    rank: ClassVar[int] = 1  # of a window

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size, self.alpha, self.beta, self.k = count(size, "size"), alpha, beta, k

    @property
    def windows(self) -> Windows:
        size, rank = self.size, self.rank
        return Windows((size,) * rank, (1,) * rank, (size // 2,) * rank, True, ((size - 1) // 2,) * rank)

    def sums_of_squares(self, x: Variable) -> Variable:
        """Over the window around each cell."""
        return along_channels(self, SumPool(self.windows, "sum"), T.sqr(x))

    @in_float32
    def forward(self, x: Variable) -> Variable:
        x = as_float(x)
        sums = T.patternbroadcast(self.sums_of_squares(x), x.broadcastable)
        base = like(self.k, x) + like(self.alpha / self.size**self.rank, x) * sums
        return x * T.exp(like(-self.beta, x) * T.log(base))  # pow does not vectorise


class Dropout(Module):
    """In training, zeroes each element with chance `p`, and scales the others to keep the mean."""

    def __init__(self, p: float = 0.5) -> None:
        self.p, self._streams = share(p, "the chance of dropping"), MRG_RandomStreams(next_seed())

    def _mask_shape(self, x: Variable) -> list[Any]:
        return sizes_of(x)

    def forward(self, x: Variable) -> Variable:
        if not self.training or self.p == 0:
            return x
        x = as_float(x)
        keep = drawn_once(self._streams.uniform(self._mask_shape(x), dtype="float32")) >= np.float32(self.p)
        return x * (keep * like(1 / (1 - self.p) if self.p < 1 else 0, x))


class Dropout2d(Dropout):
    """Drops whole feature maps."""

    def _mask_shape(self, x: Variable) -> list[Any]:
        return [*sizes_of(x)[:2], *[1] * (x.ndim - 2)]
