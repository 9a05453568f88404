"""Sorting, searching, and finding the elements that are not zero."""

from __future__ import annotations

from typing import Any

from graphc.graph.errors import GraphTypeError
from graphc.graph.types import INTEGERS, upcast
from graphc.graph.variable import Variable
from graphc.ops.elemwise import cast
from graphc.ops.indexing import Gather
from graphc.ops.ordering import Argsort, Rises, SearchSorted
from graphc.ops.reduce import Cumulative
from graphc.ops.shape import rebroadcast, restore_axes, size_of
from graphc.tensor.arguments import along, integers, of_rank
from graphc.tensor.creation import arange
from graphc.tensor.variables import as_tensor_variable, stacked


def argsort(a: Any, axis: int | None = -1, kind: str = "quicksort", order: None = None) -> Variable:
    """The positions that sort `a`, with NaN last. The sort is stable, whatever `kind` asks for."""
    if order is not None:
        raise ValueError("tensors have no fields, so `order` must be None")
    x, axis = along(a, axis)
    return Argsort(axis)(x)


def sort(a: Any, axis: int | None = -1, kind: str = "quicksort", order: None = None) -> Variable:
    """Ascending, with NaN last. `kind` has no effect."""
    x, axis = along(a, axis)
    return take_along_axis(x, argsort(x, axis, kind, order), axis)


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Variable:
    """As NumPy's: each line of `arr` along `axis`, at the positions in the same line of `indices`."""
    x, axis = along(arr, axis)
    positions = integers(
        of_rank(indices, x.ndim, "take_along_axis: the indices"), "take_along_axis: the indices"
    )

    def every(own: int) -> Variable:
        steps = rebroadcast(arange(size_of(x, own)), x.broadcastable[own : own + 1])
        return restore_axes(steps, [other for other in range(x.ndim) if other != own])

    return Gather()(x, *(positions if own == axis else every(own) for own in range(x.ndim)))


def searchsorted(x: Any, v: Any, side: str = "left", sorter: Any = None) -> Variable:
    """Where each of `v` would go in the ascending vector `x`, or in `x[sorter]`."""
    vector, values = of_rank(x, 1, "searchsorted: x"), as_tensor_variable(v)
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be left or right, got {side!r}")
    if sorter is not None:
        if (order := of_rank(sorter, 1, "searchsorted: sorter")).dtype not in INTEGERS:
            raise GraphTypeError(f"searchsorted: sorter must be integers, got {order.dtype}")
        vector = vector[order]
    dtype = upcast(vector.dtype, values.dtype)
    return SearchSorted("left" if side == "left" else "right")(cast(vector, dtype), cast(values, dtype))


def flatnonzero(a: Any) -> Variable:
    """The row-major positions of the elements that are not zero."""
    x = as_tensor_variable(a)
    if not x.ndim:
        raise ValueError("nonzero needs a tensor with at least one axis")
    marks = cast(cast(x, "bool"), "int64").flatten()
    return Rises()(Cumulative("add", 0)(marks), marks.sum())


def nonzero(a: Any, return_matrix: bool = False) -> Any:
    """The positions of the elements that are not zero: a vector per axis, or those as a matrix's rows."""
    x, rest = as_tensor_variable(a), flatnonzero(a)
    positions = []
    for axis in range(x.ndim - 1, 0, -1):
        positions.append(rest % size_of(x, axis))
        rest = rest // size_of(x, axis)
    positions = [rest, *positions[::-1]]
    return rebroadcast(stacked(positions, 0), (False, False)) if return_matrix else tuple(positions)


def nonzero_values(a: Any) -> Variable:
    """The elements that are not zero, as a vector in row-major order."""
    x = as_tensor_variable(a)
    return x.flatten()[flatnonzero(x)]
