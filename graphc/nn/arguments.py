"""What the layers' constructors and calls share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from graphc.graph.errors import GraphTypeError
from graphc.graph.types import FLOATS, dtype_name
from graphc.graph.variable import Variable
from graphc.nn import init
from graphc.nn.module import Module, Parameter
from graphc.ops.elemwise import cast
from graphc.ops.shape import restore_axes
from graphc.tensor.arguments import fixed_ints, integer_scalar, of_rank, per_axis
from graphc.tensor.variables import as_tensor_variable


def count(value: Any, what: str) -> int:
    return fixed_ints([value], 1, what, 1)[0]


def positive(value: float, what: str) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{what} must be a positive number, got {value}")
    return float(value)


def share(value: float, what: str) -> float:
    if not (isinstance(value, Real) and 0 <= value <= 1):
        raise ValueError(f"{what} must be a number from 0 to 1, got {value!r}")
    return value


def one_of(value: str, what: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(choices)}; got {value!r}")
    return value


def size_argument(value: Any, what: str) -> Variable:
    """A positive number, or a symbolic size."""
    size = value if isinstance(value, Variable) else np.int64(count(value, what))
    return cast(integer_scalar(size, what), "int64")


def several(value: Any) -> list[Any] | None:
    """The entries of a list, a tuple or a vector such as `x.shape[2:]`. None for a single value."""
    return list(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else None


def each_axis(value: Any, rank: int, what: str) -> list[Any]:
    if len(values := several(value) or [value] * rank) != rank:
        raise ValueError(f"{what} must be one number, or one for each of {rank} axes; got {value!r}")
    return values


def paddings(value: Any, rank: int) -> tuple[tuple[int, int], ...]:
    """One number, one for each axis, or a (before, after) pair for each."""
    axes = value if isinstance(value, list | tuple) else [value] * rank
    if len(axes) != rank:
        raise ValueError(f"padding must have an entry for each of {rank} axes, got {value!r}")
    return tuple((pair[0], pair[1]) for pair in (per_axis(axis, 2, "padding", 0) for axis in axes))


def filled(shape: Sequence[int], value: float, dtype: Any) -> Parameter:
    if dtype_name(dtype) not in FLOATS:
        raise GraphTypeError(f"parameters must be floats, not {dtype_name(dtype)}")
    return Parameter(np.broadcast_to(np.array(value, dtype_name(dtype)), shape))


def weights(shape: Sequence[int], fan_in: int, dtype: Any) -> Parameter:
    """Torch's default: uniform within 1 / sqrt(fan_in)."""
    return init.uniform(filled(shape, 0, dtype), -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in))


def input_of(module: Module, x: Any, ndim: int, layout: str) -> Variable:
    return of_rank(x, ndim, f"the input of {type(module).__name__}, which is {layout},")


def maps(module: Module, x: Any, rank: int) -> Variable:
    space = ["length"] if rank == 1 else ["depth", "height", "width"][-rank:]
    return input_of(module, x, rank + 2, f"(batch, channels, {', '.join(space)})")


def spatial(x: Any, rank: int, user: str) -> Variable:
    """Maps with `rank` spatial axes, with or without a batch."""
    if (y := as_tensor_variable(x)).ndim - rank not in (1, 2):
        raise GraphTypeError(f"{user} needs {rank + 1} or {rank + 2} dimensions, but `{y}` has {y.ndim}")
    return y


def along_channels(module: Module, function: Callable[[Variable], Variable], x: Any) -> Variable:
    """Apply to axis 1 a function that works on the last axis."""
    if (x := as_tensor_variable(x)).ndim < 2:
        raise GraphTypeError(f"{type(module).__name__} needs (batch, channels, ...), but `{x}` is {x.type}")
    return function(x.transpose(0, *range(2, x.ndim), 1)).transpose(0, -1, *range(1, x.ndim - 1))


def per_channel(values: Variable, ndim: int) -> Variable:
    """A vector, along axis 1 of `ndim`."""
    return restore_axes(values, [0, *range(2, ndim)])
