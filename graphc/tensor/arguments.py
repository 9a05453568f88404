"""Checks on the arguments that many functions share."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import partial
from inspect import Signature, signature
from typing import Any

import numpy as np

from graphc.graph.errors import AxisError, DomainError, GraphError, GraphTypeError, ShapeError
from graphc.graph.types import INTEGERS
from graphc.graph.variable import Constant, Variable
from graphc.ops.checks import Check
from graphc.ops.constants import constant
from graphc.ops.scalar import clip
from graphc.ops.shape import entries, reshape
from graphc.tensor.variables import as_tensor_variable


def fixed_int(value: Any, what: str) -> int:
    """An integer that must be known when the graph is built."""
    try:
        return operator.index(value.data if isinstance(value, Constant) else value)
    except TypeError:
        raise GraphTypeError(f"{what} must be a fixed integer, got {value!r}") from None


def fixed_ints(values: Any, count: int, what: str, least: int) -> tuple[int, ...]:
    values = values.data if isinstance(values, Constant) else values
    if (
        isinstance(values, Variable)
        or not isinstance(values, Iterable)
        or len(values := tuple(values)) != count
    ):
        raise ValueError(f"{what} must be {count} fixed integers, got {values!r}")
    result = tuple(fixed_int(value, what) for value in values)
    if min(result) < least:
        raise ValueError(f"{what} must be at least {least}, got {result}")
    return result


def per_axis(value: Any, rank: int, what: str, least: int = 1) -> tuple[int, ...]:
    """One number for all the spatial axes, or one for each."""
    return fixed_ints(value if isinstance(value, list | tuple) else [value] * rank, rank, what, least)


def one_axis(axis: Any, ndim: int) -> int:
    index = fixed_int(axis, "an axis")
    if not -ndim <= index < ndim:
        raise AxisError(f"axis {index} is out of range for {ndim} dimensions")
    return index % ndim


def along(value: Any, axis: Any) -> tuple[Variable, int]:
    """A tensor and one of its axes. With None for the axis, the tensor is flattened."""
    x = as_tensor_variable(value)
    return (x.flatten(), 0) if axis is None else (x, one_axis(axis, x.ndim))


def index_along(x: Variable, axis: int, key: Any) -> Variable:
    """`x` with one axis indexed by `key`, and the others whole."""
    return x[(*[slice(None)] * axis, key)]


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """None, one axis or several, as ascending non-negative axes."""
    if axis is None:
        return tuple(range(ndim))
    several = isinstance(axis, list | tuple | range) or (isinstance(axis, np.ndarray) and axis.ndim)
    axes = sorted(one_axis(a, ndim) for a in (axis if several else [axis]))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"the axes {axis} name one axis twice")
    return tuple(axes)


def integer_scalar(value: Any, what: str) -> Variable:
    scalar = as_tensor_variable(value)
    if scalar.ndim or scalar.dtype not in INTEGERS:
        raise GraphTypeError(f"{what} must be an integer scalar, got {scalar} of type {scalar.type}")
    return scalar


def shape_argument(shape: Any, ndim: int | None = None) -> list[Variable]:
    """A shape given as a sequence, a vector or one integer, as a scalar per axis."""
    if isinstance(shape, list | tuple):
        sizes = list(shape)
    elif not (vector := as_tensor_variable(shape)).ndim:
        sizes = [vector]
    elif (known := entries(vector)) is not None:
        sizes = known
    elif ndim is None:
        raise ShapeError(f"the length of the shape `{vector}` is not known; pass ndim")
    else:
        vector = reshape(vector, [constant(ndim)])  # so that a wrong length is an error
        sizes = [vector[axis] for axis in range(ndim)]
    if ndim is not None and len(sizes) != ndim:
        raise ShapeError(f"the shape has {len(sizes)} entries, but ndim is {ndim}")
    return [integer_scalar(size, "each size in a shape") for size in sizes]


def of_rank(value: Any, ndim: int, what: str, error: type[Exception] = GraphTypeError) -> Variable:
    variable = as_tensor_variable(value)
    if variable.ndim != ndim:
        raise error(f"{what} must have {ndim} dimensions, but `{variable}` has {variable.ndim}")
    return variable


def integers(value: Any, what: str) -> Variable:
    variable = as_tensor_variable(value)
    if variable.dtype not in INTEGERS:
        raise GraphTypeError(f"{what} must be integers, but `{variable}` is {variable.dtype}")
    return variable


def checked(x: Variable, holds: Variable, message: str, error: type[GraphError] = DomainError) -> Variable:
    """`x`, in a call that fails unless all of `holds` is true."""
    return Check(message, error)(x, holds.all() if holds.ndim else holds)


def in_range(value: Any, size: Any, mode: str, what: str) -> Variable:
    """Indices below `size` and not negative. `mode` says what becomes of the others."""
    index = integers(value, f"{what}: the indices").astype("int64")
    if mode == "raise":
        return checked(
            index, (index >= 0) & (index < size), f"{what} was given an index that is out of range"
        )
    if mode not in ("wrap", "clip"):
        raise ValueError(f"{what}: mode must be raise, wrap or clip, got {mode!r}")
    return index % size if mode == "wrap" else clip(index, 0, size - 1)


def op_class(function: Callable[..., Any], *settings: str) -> Callable[..., Callable[..., Any]]:
    """Theano's other spelling, `Op(settings)(inputs)`, for a function that has those keywords."""

    def make(*values: Any, **named: Any) -> Callable[..., Any]:
        if len(values) > len(settings) or not set(named) <= set(settings[len(values) :]):
            raise TypeError(f"the settings of {function.__name__} are ({', '.join(settings)})")
        return partial(function, **dict(zip(settings, values, strict=False)), **named)

    parameters = signature(function).parameters
    vars(make)["__signature__"] = Signature([parameters[name] for name in settings])
    make.__doc__ = f"`{function.__name__}` in two calls: first these settings, then the tensors."
    return make
