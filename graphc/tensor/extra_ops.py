"""Theano's `extra_ops`, composed from native ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.graph.errors import CheckError, GraphTypeError
from graphc.graph.types import FLOATS, dtype_name, itemsize, upcast
from graphc.graph.variable import Variable
from graphc.ops.constants import constant
from graphc.ops.distinct import RowRanks
from graphc.ops.elemwise import cast
from graphc.ops.scalar import eq, maximum, neq, switch
from graphc.ops.shape import alloc, rebroadcast, size_of, sizes_of
from graphc.tensor.arguments import (
    along,
    checked,
    fixed_int,
    in_range,
    index_along,
    integer_scalar,
    integers,
    of_rank,
    op_class,
    shape_argument,
)
from graphc.tensor.creation import arange, ones, zeros, zeros_like
from graphc.tensor.diagonals import eye
from graphc.tensor.indexing import inc_subtensor, set_subtensor, take
from graphc.tensor.math import copy, mul
from graphc.tensor.ordering import argsort, flatnonzero, searchsorted
from graphc.tensor.pieces import repeat
from graphc.tensor.running import cumprod, cumsum
from graphc.tensor.shaping import concatenate, shape_padright, squeeze
from graphc.tensor.variables import as_tensor_variable

__all__ = [
    "DiffOp", "RepeatOp", "Unique", "bartlett", "bincount", "compress", "cpu_contiguous", "cumprod", "cumsum",
    "diff", "fill_diagonal", "fill_diagonal_offset", "ravel_multi_index", "repeat", "searchsorted", "squeeze",
    "to_one_hot", "unique", "unravel_index",
]  # fmt: skip

cpu_contiguous = copy  # every result is contiguous already


def to_one_hot(y: Any, nb_class: Any, dtype: Any = None) -> Variable:
    """A row of `nb_class` for each label, with a one at the label."""
    count = integer_scalar(nb_class, "to_one_hot: nb_class")
    classes = arange(count)
    labels = classes[integers(y, "to_one_hot: y")]  # which refuses a label that is out of range
    marks = cast(eq(shape_padright(labels), classes), dtype_name(dtype or "floatX"))
    return alloc(marks, [*sizes_of(labels), count])


def diff(x: Any, n: int = 1, axis: int = -1) -> Variable:
    """Differences of neighbours, taken `n` times."""
    result, axis = along(x, axis)
    if fixed_int(n, "diff: n") < 0:
        raise ValueError(f"diff: n must not be negative, got {n}")
    for _ in range(n):
        later, earlier = index_along(result, axis, slice(1, None)), index_along(result, axis, slice(-1))
        result = neq(later, earlier) if result.dtype == "bool" else later - earlier
    return result


def bincount(x: Any, weights: Any = None, minlength: Any = None, assert_nonneg: bool = False) -> Variable:
    """How often each value occurs, in `x`'s dtype or at least int32; or its weights' sum, in theirs."""
    values = integers(of_rank(x, 1, "bincount: x"), "bincount: x")
    if assert_nonneg:
        values = checked(values, values >= 0, "bincount was given a negative value", CheckError)
    least = integer_scalar(0 if minlength is None else minlength, "bincount: minlength")
    # As a column, since a size that comes from integer vectors alone would be worked out on NumPy.
    length = concatenate([cast(values, "int64")[:, None] + 1, cast(least, "int64")[None, None]]).max()
    one = constant(1, dtype=values.dtype if itemsize(values.dtype) >= 4 else "int32")
    terms = one if weights is None else as_tensor_variable(weights)
    wide = "float64" if terms.dtype in FLOATS else terms.dtype  # as NumPy adds them
    return cast(inc_subtensor(zeros([length], wide)[values], cast(terms, wide)), terms.dtype)


def compress(condition: Any, x: Any, axis: int | None = None) -> Variable:
    """The slices along `axis` at which the vector `condition` is true."""
    return take(x, flatnonzero(condition), axis)


def unique(
    x: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    """As NumPy's, but no two NaNs are equal. With an axis, the slices are ranked on the host."""
    values, along_axis = along(x, axis)
    keys = values if values.ndim == 1 else RowRanks(along_axis)(values)
    order, length = argsort(keys), size_of(keys, 0)
    ascending = keys[order]
    is_first = set_subtensor(ones([length], "bool")[1:], neq(ascending[1:], ascending[:-1]))
    starts = flatnonzero(is_first)
    results = [take(values, order[starts], along_axis)]
    if return_index:
        results.append(order[starts])
    if return_inverse:
        results.append(set_subtensor(zeros_like(order)[order], cumsum(cast(is_first, "int64")) - 1))
    if return_counts:
        results.append(diff(concatenate([starts, length[None]])))
    return results if len(results) > 1 else results[0]


def _filled(a: Variable, where: Variable, val: Any) -> Variable:
    value = of_rank(val, 0, "the value for a diagonal")
    if upcast(a.dtype, value.dtype) != a.dtype:
        raise GraphTypeError(f"a {value.dtype} value does not fit on the diagonal of a {a.dtype} tensor")
    return rebroadcast(switch(where, value, a), a.broadcastable)


def fill_diagonal_offset(a: Any, val: Any, offset: Any) -> Variable:
    """A copy of the matrix `a` with the scalar `val` on diagonal `offset`."""
    x, k = of_rank(a, 2, "the matrix to fill"), integer_scalar(offset, "the offset of a diagonal")
    return _filled(x, eye(size_of(x, 0), size_of(x, 1), k, "bool"), val)


def fill_diagonal(a: Any, val: Any) -> Variable:
    """A copy of `a` with the scalar `val` wherever all indices are equal."""
    x = as_tensor_variable(a)
    if x.ndim < 2:
        raise GraphTypeError(f"fill_diagonal needs two or more dimensions, but `{x}` has {x.ndim}")
    first, *others = (shape_padright(arange(n), x.ndim - 1 - axis) for axis, n in enumerate(sizes_of(x)))
    return _filled(x, mul(*(eq(first, other) for other in others)), val)


def bartlett(M: Any) -> Variable:
    """The triangular window of `M` points, in float64."""
    count = integer_scalar(M, "bartlett: M")
    last = cast(count, "float64") - 1
    return 1 - abs(2 * arange(count) - last) / maximum(last, 1)


def _fastest_first(items: Sequence[Variable], order: str) -> list[Variable]:
    if order not in ("C", "F"):
        raise ValueError(f"order must be C or F, got {order!r}")
    return [cast(item, "int64") for item in (items[::-1] if order == "C" else items)]


def unravel_index(indices: Any, dims: Any, order: str = "C", ndim: int | None = None) -> tuple[Variable, ...]:
    """Flat positions as one index per axis of the shape `dims`."""
    sizes = _fastest_first(shape_argument(dims, ndim), order)
    rest, parts = in_range(indices, mul(*sizes), "raise", "unravel_index"), []
    for size in sizes:
        parts.append(rest % size)
        rest = rest // size
    return tuple(_fastest_first(parts, order))


def ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise", order: str = "C") -> Variable:
    """One index per axis of the shape `dims`, as flat positions."""
    if not isinstance(multi_index, list | tuple):
        raise GraphTypeError(f"ravel_multi_index needs a tuple of indices, got {multi_index!r}")
    sizes = shape_argument(dims, len(multi_index))
    indices = [in_range(i, n, mode, "ravel_multi_index") for i, n in zip(multi_index, sizes, strict=True)]
    flat: Variable = constant(0, dtype="int64")
    for index, size in zip(*(_fastest_first(items, order)[::-1] for items in (indices, sizes)), strict=True):
        flat = flat * size + index
    return flat


Unique = op_class(unique, "return_index", "return_inverse", "return_counts", "axis")
DiffOp, RepeatOp = op_class(diff, "n", "axis"), op_class(repeat, "axis")
