"""Repeating, rotating and splitting tensors along their axes."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

from graphc.graph.errors import ShapeError
from graphc.graph.patterns import uniform_value
from graphc.graph.variable import Variable
from graphc.ops import shape as ops
from graphc.ops.constants import constant
from graphc.ops.scalar import add
from graphc.tensor.arguments import along, checked, index_along, integers, one_axis, shape_argument
from graphc.tensor.creation import arange, ones
from graphc.tensor.ordering import searchsorted
from graphc.tensor.variables import as_tensor_variable


def _part(x: Variable, axis: int, start: Any, stop: Any) -> Variable:
    return index_along(x, axis, slice(start, stop))


def _times(a: Variable, b: Variable) -> Variable:
    """A product of sizes, which is plainly 1 if both are, so that its axis still broadcasts."""
    return a if uniform_value(a) == uniform_value(b) == 1 else a * b


def tile(x: Any, reps: Any, ndim: int | None = None) -> Variable:
    """As NumPy's. If `reps` is a vector of unknown length, `ndim` must give the rank of the result."""
    variable = as_tensor_variable(x)
    if ndim is not None and isinstance(reps, Variable) and reps.ndim == 1:
        reps = ops.Join(0)(ones([ndim - ops.size_of(reps, 0)], reps.dtype), reps)
    counts = shape_argument(reps, ndim if isinstance(reps, Variable) and reps.ndim else None)
    if ndim is not None and ndim < max(variable.ndim, len(counts)):
        raise ShapeError(
            f"tile: ndim is {ndim}, which is less than the rank of `{variable}` or of the counts"
        )
    variable = ops.pad_left(variable, max(variable.ndim, len(counts), ndim or 0))
    counts = [as_tensor_variable(1)] * (variable.ndim - len(counts)) + counts
    pairs = list(zip(counts, ops.sizes_of(variable), strict=True))
    spread = ops.restore_axes(variable, range(0, 2 * variable.ndim, 2))
    return ops.reshape(
        ops.alloc(spread, [s for pair in pairs for s in pair]), [_times(*pair) for pair in pairs]
    )


def repeat(x: Any, repeats: Any, axis: int | None = None) -> Variable:
    """Each element `repeats` times in a row. That is one count, or a vector with a count for each."""
    (variable, axis), count = along(x, axis), integers(repeats, "repeat: the counts")
    sizes = ops.sizes_of(variable)
    before, own, after = sizes[:axis], sizes[axis], sizes[axis + 1 :]
    if count.ndim > 1:
        raise ShapeError(f"repeat needs one count or a vector of them, got {count.ndim} dimensions")
    if not all(count.broadcastable):
        counts = ops.alloc(checked(count, count >= 0, "repeat was given a negative count"), [own])
        ends = counts.astype("int64").cumsum()
        return variable.take(searchsorted(ends, arange(counts.sum().astype("int64")), "right"), axis)
    count = count.squeeze()
    spread = ops.alloc(ops.restore_axes(variable, [axis + 1]), [*before, own, count, *after])
    return ops.reshape(spread, [*before, _times(own, count), *after])


def roll(x: Any, shift: Any, axis: int | None = None) -> Variable:
    variable = as_tensor_variable(x)
    if axis is None:
        return ops.reshape(roll(variable.flatten(), shift, 0), ops.sizes_of(variable))
    axis = one_axis(axis, variable.ndim)
    size = ops.size_of(variable, axis)
    cut = size - shift % size
    return ops.Join(axis)(_part(variable, axis, cut, None), _part(variable, axis, None, cut))


def split(x: Any, splits_size: Any, n_splits: int, axis: int = 0) -> list[Variable]:
    """`n_splits` consecutive parts, whose lengths must add up to that of the axis."""
    variable, lengths = as_tensor_variable(x), shape_argument(splits_size, n_splits)
    axis, sizes = one_axis(axis, variable.ndim), ops.sizes_of(variable)
    edges = list(accumulate(lengths, add, initial=as_tensor_variable(constant(0, dtype="int64"))))

    def of_length(part: Variable, length: Variable) -> Variable:
        """`alloc` refuses a length that is negative, or that the part does not have."""
        return ops.alloc(
            ops.rebroadcast(part, [False] * part.ndim), [*sizes[:axis], length, *sizes[axis + 1 :]]
        )

    whole = of_length(variable, edges[-1])
    return [of_length(_part(whole, axis, *ends), n) for ends, n in zip(pairwise(edges), lengths, strict=True)]
