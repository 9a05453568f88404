"""Batch normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.graph.errors import ShapeError
from graphc.graph.types import upcast
from graphc.graph.variable import Variable
from graphc.ops.constants import like
from graphc.ops.elemwise import cast
from graphc.ops.normalisation import BatchNorm, centre
from graphc.ops.reduce import count_over
from graphc.ops.scalar import inv, sqrt
from graphc.ops.shape import dimshuffle, rebroadcast, restore_axes
from graphc.tensor.arguments import axes_of
from graphc.tensor.shaping import addbroadcast
from graphc.tensor.variables import as_tensor_variable

__all__ = ["batch_normalization", "batch_normalization_test", "batch_normalization_train"]

_LEAST_EPSILON = np.float32(1e-5)  # Theano's limit, which it took from cuDNN


def batch_normalization(
    inputs: Any, gamma: Any, beta: Any, mean: Any, std: Any, mode: str = "low_mem"
) -> Variable:
    """(inputs - mean) * gamma / std + beta. It fuses, so both modes are the same here."""
    if mode not in ("low_mem", "high_mem"):
        raise ValueError(f"batch_normalization: mode must be low_mem or high_mem, got {mode!r}")
    x, scale, bias, shift, spread = map(as_tensor_variable, (inputs, gamma, beta, mean, std))
    return (x - shift) * (scale / spread) + bias


def _prepare(inputs: Any, axes: Any, parameters: Sequence[Any]) -> tuple[tuple[int, ...], list[Variable]]:
    """The axes to normalise over; and the input and parameters, in one dtype and rank."""
    x, *given = map(as_tensor_variable, (inputs, *parameters))
    if isinstance(axes, str) and axes in ("per-activation", "spatial"):
        axes = (0, *range(2, x.ndim)) if axes == "spatial" else (0,)
    if not isinstance(axes, list | tuple | np.ndarray) or not len(axes):
        raise ValueError(f"axes must be per-activation, spatial, or a list of one or more; got {axes!r}")
    over = axes_of(axes, x.ndim)
    ranks = [parameter.ndim for parameter in given]
    if set(ranks) not in ({x.ndim}, {x.ndim - len(over)}):
        raise ShapeError(
            f"to normalise the axes {over} of `{x}`, the parameters and statistics must all have "
            f"{x.ndim - len(over)} dimensions or all {x.ndim}, but they have {ranks}"
        )
    spread = [addbroadcast(p, *over) if p.ndim == x.ndim else restore_axes(p, over) for p in given]
    dtype = upcast("float32", *(v.dtype for v in (x, *given)))
    return over, [cast(v, dtype) for v in (x, *spread)]


def _inverse_deviation(variance: Variable, epsilon: float) -> Variable:
    if np.float32(epsilon) < _LEAST_EPSILON:
        raise ValueError(f"epsilon must be at least 1e-5, got {epsilon}")
    return inv(sqrt(variance + like(epsilon, variance)))


def batch_normalization_train(
    inputs: Any,
    gamma: Any,
    beta: Any,
    axes: Any = "per-activation",
    epsilon: float = 1e-4,
    running_average_factor: Any = 0.1,
    running_mean: Any = None,
    running_var: Any = None,
) -> tuple[Variable, ...]:
    """Normalise by the batch's own statistics: (output, mean, 1 / standard deviation).

    `axes` is "per-activation" (axis 0), "spatial" (all but axis 1) or a list. Parameters and statistics
    either lack those axes or have length 1 along them. Given running averages, their new values follow in
    the result; that of the variance is unbiased.
    """
    if (running_mean is None) != (running_var is None):
        raise ValueError("give both running_mean and running_var, or neither")
    averages = [] if running_mean is None else [running_mean, running_var]
    over, (x, scale, bias, *running) = _prepare(inputs, axes, [gamma, beta, *averages])
    count, centred = count_over(x, over, x.dtype), centre(x, over)
    mean, squares = centred.mean, restore_axes(centred.squares(over), over)
    inverse = _inverse_deviation(squares / count, epsilon)
    statistics = [rebroadcast(statistic, scale.broadcastable) for statistic in (mean, inverse)]
    for old, new in zip(running, (mean, squares / (count - 1)), strict=False):
        factor = cast(as_tensor_variable(running_average_factor), x.dtype)
        statistics.append(rebroadcast(old * (1 - factor) + new * factor, old.broadcastable))
    if as_tensor_variable(gamma).ndim < x.ndim:
        statistics = [dimshuffle(s, [a for a in range(x.ndim) if a not in over]) for s in statistics]
    y = BatchNorm(over)(centred.shifted, scale, bias, centred.residual, inverse)
    return rebroadcast(y, x.broadcastable), *statistics


def batch_normalization_test(
    inputs: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    var: Any,
    axes: Any = "per-activation",
    epsilon: float = 1e-4,
) -> Variable:
    """Normalise by given statistics. The arguments are as for `batch_normalization_train`."""
    _, (x, scale, bias, shift, variance) = _prepare(inputs, axes, [gamma, beta, mean, var])
    y = (x - shift) * (scale * _inverse_deviation(variance, epsilon)) + bias
    return rebroadcast(y, x.broadcastable)
