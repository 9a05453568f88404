"""Python and NumPy values as constants, with Theano's choice of dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.graph.comparison import warn_if_compared
from graphc.graph.errors import GraphTypeError
from graphc.graph.types import dtype_name, kind_of
from graphc.graph.variable import Constant, Variable
from graphc.settings import config


class Seed(Constant):
    """The 1 that a gradient starts from. A loss scale takes its place."""


def _dtype_for(value: Any) -> str | None:
    """A Python number takes the narrowest dtype that holds it, so that it seldom widens a result."""
    if isinstance(value, np.generic):
        return None
    if isinstance(value, int):
        for dtype in ("int8", "int16", "int32", "int64", "uint64"):
            if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                return dtype
        raise GraphTypeError(f"the integer {value} does not fit in 64 bits")
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return "float32" if config.floatX == "float32" or float(np.float32(value)) == value else "float64"
    return None


def constant(x: Any, name: str | None = None, ndim: int | None = None, dtype: Any = None) -> Constant:
    """A constant. `ndim` adds leading axes of length 1."""
    if isinstance(x, bool):
        warn_if_compared(x)
    data = np.array(x, dtype_name(dtype) if dtype else _dtype_for(x), ndmin=ndim or 0)
    if kind_of(data) not in "biuf":
        raise GraphTypeError(f"cannot make a tensor from {x!r}")
    if ndim is not None and data.ndim > ndim:
        raise GraphTypeError(f"a value of shape {data.shape} does not fit in {ndim} dimensions")
    return Constant(data, name)


def as_variable(x: Any) -> Variable:
    return x if isinstance(x, Variable) else constant(x)


def like(value: float, model: Variable) -> Constant:
    """A scalar of `model`'s dtype, for formulas that must keep their precision."""
    return constant(value, dtype=model.dtype)
