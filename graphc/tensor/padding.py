"""Padding tensors at the ends of their axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.graph.errors import ShapeError
from graphc.graph.patterns import uniform_value
from graphc.graph.variable import Constant, Variable
from graphc.ops.constants import constant
from graphc.ops.elemwise import cast
from graphc.ops.scalar import clip, maximum, minimum
from graphc.ops.shape import Join, alloc, rebroadcast, size_of, sizes_of
from graphc.tensor.arguments import index_along, integer_scalar, of_rank
from graphc.tensor.creation import arange
from graphc.tensor.variables import as_tensor_variable

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Variable:
    """As NumPy's, in the modes constant, edge, reflect, symmetric and wrap. Widths may be symbolic."""
    if mode not in _MODES:
        raise ValueError(f"pad: mode must be one of {', '.join(_MODES)}; got {mode!r}")
    y = as_tensor_variable(x)
    fillers = _pairs(constant_values, y.ndim, "constant_values")
    for axis, pair in enumerate(_pairs(pad_width, y.ndim, "pad_width")):
        before, after = widths = [_width(width) for width in pair]
        if any((uniform_value(width) or 0) < 0 for width in widths):
            raise ShapeError(f"pad: a width cannot be negative, got {pad_width}")
        if all(uniform_value(width) == 0 for width in widths):
            continue
        if mode == "constant":
            start, end = (_margin(y, axis, *side) for side in zip(widths, fillers[axis], strict=True))
            y = Join(axis)(*start, y, *end)
        else:
            size = size_of(y, axis)
            y = index_along(y, axis, _source(arange(-before, size + after), size, mode))
    return y


def _width(value: Any) -> Variable:
    width = integer_scalar(value, "pad: a width")
    return constant(width.data, dtype="int64") if isinstance(width, Constant) else cast(width, "int64")


def _pairs(given: Any, ndim: int, what: str) -> list[list[Any]]:
    try:
        pairs: list[list[Any]] = np.broadcast_to(np.array(given, object), (ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(
            f"pad: {what} must be one number, a (before, after) pair, or {ndim} pairs; got {given}"
        ) from None
    return pairs


def _margin(x: Variable, axis: int, width: Variable, value: Any) -> list[Variable]:
    if uniform_value(width) == 0:
        return []
    sizes = [width if own == axis else size for own, size in enumerate(sizes_of(x))]
    filler = of_rank(value if isinstance(value, Variable) else np.array(value), 0, "pad: a constant value")
    return [rebroadcast(alloc(cast(filler, x.dtype), sizes), [False] * x.ndim)]


def _source(position: Variable, size: Variable, mode: str) -> Variable:
    """The cell that each position, inside the axis or outside it, copies."""
    if mode == "edge":
        return clip(position, 0, size - 1)
    if mode == "wrap":
        return position % size
    period = 2 * size if mode == "symmetric" else maximum(2 * size - 2, 1)
    phase = position % period
    return minimum(phase, period - int(mode == "symmetric") - phase)
