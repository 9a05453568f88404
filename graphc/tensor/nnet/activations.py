"""Activation functions."""

from __future__ import annotations

from typing import Any

from graphc.graph.errors import ShapeError
from graphc.graph.variable import Variable
from graphc.ops import scalar
from graphc.ops.constants import like
from graphc.ops.shape import pad_left
from graphc.ops.softmax import LogSoftmax, Softmax
from graphc.tensor.arguments import of_rank, one_axis
from graphc.tensor.math import as_float, lift, mul
from graphc.tensor.variables import as_tensor_variable

sigmoid = lift(scalar.sigmoid, module="graphc.tensor.nnet")
softplus = lift(scalar.softplus, "`log(1 + exp(x))`, without the overflow.", "graphc.tensor.nnet")

# Where the straight piece starts, its height and slope there, and the height of the flat piece.
_FAST_TANH = (1.7, 0.935409070603099, 0.0458812946797165, 0.99505475368673)


def relu(x: Any, alpha: Any = 0) -> Variable:
    """max(x, 0), or with slope `alpha` below zero. At exactly zero the slope is the mean of both sides'."""
    variable = as_tensor_variable(x)
    if isinstance(alpha, int | float) and alpha == 0:
        return scalar.relu(variable)
    return scalar.relu(variable) - mul(alpha, scalar.relu(-as_float(variable)))


def elu(x: Any, alpha: Any = 1) -> Variable:
    variable = as_tensor_variable(x)
    # The minimum keeps exp, and so the gradient of the branch not taken, finite.
    return scalar.switch(variable > 0, variable, alpha * scalar.expm1(scalar.minimum(variable, 0)))


def selu(x: Any) -> Variable:
    variable = as_float(x)
    return like(1.0507009873554805, variable) * elu(variable, like(1.6732632423543772, variable))


def softsign(x: Any) -> Variable:
    """`x / (1 + abs(x))`."""
    variable = as_float(x)
    return variable / (1 + abs(variable))


def hard_sigmoid(x: Any) -> Variable:
    """`0.2 * x + 0.5`, clipped to 0 and 1. PyTorch's has another slope."""
    variable = as_float(x)
    return scalar.clip(variable * like(0.2, variable) + 0.5, 0, 1)


def ultra_fast_sigmoid(x: Any) -> Variable:
    """Theano's approximation of the sigmoid in three pieces, which is within 0.03 of it."""
    variable = as_float(x)
    half = abs(variable) / 2
    knee, level, slope, top = (like(c, variable) for c in _FAST_TANH)
    middle = level + slope * (half - knee)
    tanh = scalar.switch(half >= 3, top, scalar.switch(half < knee, 1.5 * half / (1 + half), middle))
    return (scalar.switch(variable < 0, -tanh, tanh) + 1) / 2


def _rows(c: Any, axis: int | None) -> tuple[Variable, int]:
    x = as_float(c)
    if axis is not None:
        return x, one_axis(axis, x.ndim)
    if x.ndim not in (1, 2):
        raise ShapeError(
            f"softmax needs a vector or a matrix, or else an axis; `{x}` has {x.ndim} dimensions"
        )
    return pad_left(x, 2), 1


def softmax(c: Any, axis: int | None = None) -> Variable:
    """Probabilities along `axis`. Without one, along the rows of a matrix; a vector becomes one row."""
    x, along = _rows(c, axis)
    return Softmax(along)(x)


def logsoftmax(c: Any, axis: int | None = None) -> Variable:
    """The logarithm of `softmax`. It stays finite where a probability underflows."""
    x, along = _rows(c, axis)
    return LogSoftmax(along)(x)


def softmax_graph(c: Any) -> Variable:
    """Probabilities along the last axis, for any rank."""
    return softmax(c, -1)


def softmax_with_bias(x: Any, b: Any) -> Variable:
    """`softmax(x + b)`, for a matrix and a vector."""
    logits = of_rank(x, 2, "softmax_with_bias: x", ShapeError)
    return softmax(logits + of_rank(b, 1, "softmax_with_bias: b", ShapeError))
