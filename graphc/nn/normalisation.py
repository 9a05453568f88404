"""Normalising layers, and dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

import graphc.tensor as T
from graphc.graph.errors import GraphTypeError
from graphc.graph.shared import SharedVariable, shared
from graphc.graph.types import FLOATS, numpy_dtype, upcast
from graphc.graph.variable import Variable
from graphc.nn.arguments import (
    along_channels,
    count,
    filled,
    per_channel,
    several,
    share,
    size_argument,
    spatial,
)
from graphc.nn.init import next_seed
from graphc.nn.module import Module, Parameter, current_streams
from graphc.ops.constants import like
from graphc.ops.half import in_float32, rounded, widened
from graphc.ops.normalisation import BatchNorm, centre
from graphc.ops.notes import previous, updating
from graphc.ops.pool import SumPool, Windows
from graphc.ops.reduce import count_over
from graphc.ops.shape import pad_left, restore_axes, sizes_of
from graphc.tensor.arguments import axes_of, of_rank
from graphc.tensor.math import as_float
from graphc.tensor.random import MRG_RandomStreams
from graphc.tensor.random.base import drawn_once


def _common_dtype(*values: Any) -> str:
    return upcast(*(T.as_tensor_variable(x).dtype for x in values if x is not None))


def _working(input: Any, *others: Any) -> tuple[Variable, str]:
    """The input in the dtype to compute in, and the dtype of the result."""
    x = T.as_tensor_variable(input)
    x = x if x.dtype in FLOATS else T.cast(x, "float64")
    return widened(x), _common_dtype(x, *others)


def _with_channels(input: Any, least: int, user: str) -> Variable:
    if (x := T.as_tensor_variable(input)).ndim < least:
        raise GraphTypeError(f"{user} needs {least} or more dimensions, but `{x}` has {x.ndim}")
    return x


def _channelwise(values: Any, x: Variable, otherwise: float = 0) -> Variable:
    if values is None:
        return pad_left(like(otherwise, x), x.ndim)
    return per_channel(T.cast(of_rank(values, 1, "a norm's value for each channel"), x.dtype), x.ndim)


def _standardised(
    x: Variable, axes: tuple[int, ...], eps: float, weight: Any = None, bias: Any = None
) -> tuple[Variable, Variable, Variable]:
    """`x` with no mean and a variance of 1 over `axes`; and its mean and its sum of squared deviations."""
    centred = centre(x, axes)
    squares = centred.squares(axes)
    inverse = restore_axes(T.inv(T.sqrt(squares / count_over(x, axes, x.dtype) + like(eps, x))), axes)
    gamma, beta = _channelwise(weight, x, 1), _channelwise(bias, x)
    return BatchNorm(axes)(centred.shifted, gamma, beta, centred.residual, inverse), centred.mean, squares


def _affine(y: Variable, weight: Any, bias: Any) -> Variable:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _affine_by_channel(y: Variable, *weight_and_bias: Any) -> Variable:
    vectors = (None if v is None else of_rank(v, 1, "a norm's weight or bias") for v in weight_and_bias)
    return _affine(y, *(v and per_channel(v, y.ndim) for v in vectors))


def _tracking(y: Variable, state: Any, latest: Variable, momentum: float, is_sound: Variable) -> Variable:
    """`y`, in a function that also moves a running statistic toward `latest`."""
    if state is None:
        return y
    if not isinstance(state, SharedVariable):
        raise GraphTypeError(f"a running statistic must be a shared variable, got {state!r}")
    running = previous(state)
    moved = running + like(momentum, running) * (T.cast(latest, running.dtype) - running)
    return updating(y, running, T.switch(is_sound, moved, running))


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Variable:
    """In training, a function that computes it also moves the running statistics, unless they are None."""
    x, given = _with_channels(input, 2, "batch_norm"), (running_mean, running_var, weight, bias)
    dtype = _common_dtype(x, *given)
    dtype = dtype if dtype in FLOATS else "float64"
    x = widened(T.cast(x, dtype))
    if not training:
        if running_mean is None or running_var is None:
            raise ValueError("outside training, a norm needs running_mean and running_var")
        mean, variance = _channelwise(running_mean, x), _channelwise(running_var, x)
        factor = _channelwise(weight, x, 1) / T.sqrt(variance + like(eps, x))
        return rounded((x - mean) * factor + _channelwise(bias, x), dtype)
    axes = (0, *range(2, x.ndim))
    (y, mean, squares), n = _standardised(x, axes, eps, weight, bias), count_over(x, axes, x.dtype)
    # One value has no variance, and none has no mean. Such a batch must not spoil what was learnt.
    for state, latest in ((running_mean, mean.flatten()), (running_var, squares / (n - 1))):
        y = _tracking(y, state, latest, momentum, n > 1)
    return rounded(y, dtype)


def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Variable:
    """Normalises each map of each example. Running statistics, if given, move as in `batch_norm`."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    x, dtype = _working(_with_channels(input, 3, "instance_norm"), weight, bias)
    axes = tuple(range(2, x.ndim))
    (y, mean, squares), n = _standardised(x, axes, eps), count_over(x, axes, x.dtype)
    for state, latest in ((running_mean, mean.flatten(2)), (running_var, squares / (n - 1))):
        y = _tracking(y, state, latest.mean(0), momentum, (n > 1) & (x.shape[0] > 0))
    return rounded(_affine_by_channel(y, weight, bias), dtype)


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Variable:
    """Normalises each of `num_groups` runs of channels in each example."""
    x, dtype = _working(_with_channels(input, 2, "group_norm"), weight, bias)
    (batch, channels, *image), groups = sizes_of(x), count(num_groups, "num_groups")
    grouped = x.reshape((batch, groups, channels // groups, *image))
    y = _standardised(grouped, tuple(range(2, grouped.ndim)), eps)[0]
    return rounded(_affine_by_channel(y.reshape(sizes_of(x)), weight, bias), dtype)


def _shape(normalized_shape: Any) -> tuple[int, ...]:
    sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    return tuple(count(size, "normalized_shape") for size in sizes)


def _last_axes(x: Variable, normalized_shape: Any, weight: Any) -> tuple[tuple[int, ...], Variable]:
    """The axes, and the weight. If there is none, ones stand in for it, and so check the input's shape."""
    sizes = [size_argument(n, "normalized_shape") for n in several(normalized_shape) or [normalized_shape]]
    factors = T.ones(sizes, x.dtype) if weight is None else of_rank(weight, len(sizes), "a norm's weight")
    return axes_of(range(-len(sizes), 0), x.ndim), factors


def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Variable:
    """Normalises each example over its last axes, which have the shape `normalized_shape`."""
    x, dtype = _working(input, weight, bias)
    axes, factors = _last_axes(x, normalized_shape, weight)
    return rounded(_affine(_standardised(x, axes, eps)[0], factors, bias), dtype)


def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Variable:
    """Divides by the root mean square of the last axes. `eps` defaults to that of the working dtype."""
    x, dtype = _working(input, weight)
    axes, factors = _last_axes(x, normalized_shape, weight)
    tiny = like(float(np.finfo(x.dtype).eps) if eps is None else eps, x)
    return rounded(x * T.inv(T.sqrt(T.sqr(x).mean(axes, keepdims=True) + tiny)) * factors, dtype)


def _weight_and_bias(
    shape: Sequence[int], affine: bool, bias: bool, dtype: Any
) -> tuple[Parameter | None, Parameter | None]:
    return filled(shape, 1, dtype) if affine else None, filled(shape, 0, dtype) if affine and bias else None


def _running(channels: int, dtype: Any) -> tuple[SharedVariable, SharedVariable]:
    zeros = np.zeros(channels, numpy_dtype(dtype))
    return shared(zeros, allow_downcast=True), shared(np.ones_like(zeros), allow_downcast=True)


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
        self.weight, self.bias = _weight_and_bias([num_features], affine, True, dtype)
        self.running_mean, self.running_var = _running(num_features, dtype)

    def forward(self, x: Variable) -> Variable:
        if x.ndim not in self.ranks:
            ranks = " or ".join(map(str, self.ranks))
            raise GraphTypeError(f"{type(self).__name__} needs {ranks} dimensions, but `{x}` has {x.ndim}")
        state = self.running_mean, self.running_var, self.weight, self.bias
        return batch_norm(x, *state, self.training, self.momentum, self.eps)


class BatchNorm1d(BatchNormNd):
    """As `BatchNorm2d`, on (batch, channels) or (batch, channels, length)."""

    ranks = (2, 3)


class BatchNorm2d(BatchNormNd):
    """Normalises each channel. In training, a function that computes it also moves its running averages."""

    ranks = (4,)


class BatchNorm3d(BatchNormNd):
    """As `BatchNorm2d`, on (batch, channels, depth, height, width)."""

    ranks = (5,)


class _InstanceNorm(Module):
    rank: ClassVar[int]
    running_mean: SharedVariable | None
    running_var: SharedVariable | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: Any = "float32",
    ) -> None:
        self.num_features = count(num_features, "num_features")
        self.eps, self.momentum = share(eps, "eps"), share(momentum, "momentum")
        self.weight, self.bias = _weight_and_bias([num_features], affine, bias, dtype)
        running = _running(num_features, dtype) if track_running_stats else (None, None)
        self.running_mean, self.running_var = running

    def forward(self, x: Any) -> Variable:
        maps = spatial(x, self.rank, type(self).__name__)
        state = self.running_mean, self.running_var, self.weight, self.bias
        by_input = self.training or self.running_mean is None
        y = instance_norm(pad_left(maps, self.rank + 2), *state, by_input, self.momentum, self.eps)
        return y if y.ndim == maps.ndim else y[0]


class InstanceNorm1d(_InstanceNorm):
    """As `InstanceNorm2d`, on (batch, channels, length)."""

    rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalises each map of each example. In `eval()` it uses running statistics, if it tracks them."""

    rank = 2


class InstanceNorm3d(_InstanceNorm):
    """As `InstanceNorm2d`, on (batch, channels, depth, height, width)."""

    rank = 3


class GroupNorm(Module):
    """Normalises each of `num_groups` runs of channels in each example."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: Any = "float32",
    ) -> None:
        self.num_groups, self.num_channels = (
            count(num_groups, "num_groups"),
            count(num_channels, "num_channels"),
        )
        if num_channels % num_groups:
            raise ValueError(f"{num_channels} channels do not divide into {num_groups} groups")
        self.eps = share(eps, "eps")
        self.weight, self.bias = _weight_and_bias([num_channels], affine, bias, dtype)

    def forward(self, x: Any) -> Variable:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(Module):
    """Normalises each example over its last axes, which have the shape `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = "float32",
    ) -> None:
        self.normalized_shape, self.eps = _shape(normalized_shape), eps
        self.weight, self.bias = _weight_and_bias(self.normalized_shape, elementwise_affine, bias, dtype)

    def forward(self, x: Variable) -> Variable:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Divides each example by the root mean square of its last axes, of the shape `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: Any = "float32",
    ) -> None:
        self.normalized_shape, self.eps = _shape(normalized_shape), eps if eps is None else share(eps, "eps")
        self.weight = filled(self.normalized_shape, 1, dtype) if elementwise_affine else None

    def forward(self, x: Any) -> Variable:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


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


def dropped(input: Any, p: float, streams: MRG_RandomStreams, whole_maps: bool = False) -> Variable:
    x = as_float(input)
    shape = [*sizes_of(x)[:2], *[1] * (x.ndim - 2)] if whole_maps else sizes_of(x)
    keep = drawn_once(streams.uniform(shape, dtype="float32")) >= np.float32(p)
    return x * (keep * like(1 / (1 - p) if p < 1 else 0, x))


def _dropout(input: Any, p: float, training: bool, whole_maps: bool) -> Variable:
    is_active = share(p, "the chance of dropping") and training
    return dropped(input, p, current_streams(), whole_maps) if is_active else T.as_tensor_variable(input)


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Variable:
    """Inside a module's `forward`, its draws are part of that module's `random_state`."""
    return _dropout(input, p, training, False)


def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Variable:
    """Drops whole feature maps."""
    return _dropout(input, p, training, True)


class Dropout(Module):
    """In training, zeroes each element with chance `p`, and scales the others to keep the mean."""

    _whole_maps = False

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self._streams = share(p, "the chance of dropping"), MRG_RandomStreams(next_seed())

    def forward(self, x: Variable) -> Variable:
        return dropped(x, self.p, self._streams, self._whole_maps) if self.training and self.p else x


class Dropout2d(Dropout):
    """Drops whole feature maps."""

    _whole_maps = True
