"""Products of tensors, all reduced to one matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.graph.errors import GraphTypeError, ShapeError
from graphc.graph.types import upcast
from graphc.graph.variable import Variable
from graphc.ops import matmul as ops
from graphc.ops.shape import alloc, dimshuffle, pad_left, reshape, restore_axes, size_of, sizes_of
from graphc.tensor.arguments import fixed_int, one_axis
from graphc.tensor.math import cast, mul
from graphc.tensor.variables import as_tensor_variable


def _as_matrices(x: Variable, batch: int, rows: Sequence[int], columns: Sequence[int]) -> Variable:
    """`x` with each group of axes run together into one."""
    if len(rows) <= 1 and len(columns) <= 1:
        return dimshuffle(x, [*range(batch), *(group[0] if group else "x" for group in (rows, columns))])
    merged = [
        mul(*(size_of(x, a) for a in group)) if group else as_tensor_variable(1) for group in (rows, columns)
    ]
    return reshape(dimshuffle(x, [*range(batch), *rows, *columns]), [*sizes_of(x)[:batch], *merged])


def _plain(axes: Any) -> Any:
    if isinstance(axes, np.ndarray):
        return axes.tolist()
    return list(axes) if isinstance(axes, range) else axes


def contract(a: Variable, b: Variable, axes: Any, batch: int) -> Variable:
    dtype = upcast(a.dtype, b.dtype)
    a, b = cast(a, dtype), cast(b, dtype)  # before any view, so that a gradient keeps this precision
    if isinstance(axes := _plain(axes), list | tuple):
        if len(axes) != 2:
            raise ShapeError(f"axes must be a count, or one list of axes per tensor; got {axes}")
        lists = [side if isinstance(side, list | tuple) else [side] for side in map(_plain, axes)]
    else:
        count = fixed_int(axes, "axes")
        lists = [list(range(-count, 0)), list(range(batch, batch + count))]
    over_a, over_b = (
        [one_axis(axis, x.ndim) for axis in side] for x, side in zip((a, b), lists, strict=True)
    )
    if len(over_a) != len(over_b) or min(over_a + over_b, default=batch) < batch:
        raise ShapeError(f"cannot contract axes {over_a} of `{a}` with axes {over_b} of `{b}`")
    free_a = [axis for axis in range(batch, a.ndim) if axis not in over_a]
    free_b = [axis for axis in range(batch, b.ndim) if axis not in over_b]
    if len(over_b) > 1:  # running axes together would hide that 2 x 3 is not 3 x 2
        partner = dict(zip(over_b, over_a, strict=True))
        b = alloc(b, [size_of(a, partner[k]) if k in partner else size_of(b, k) for k in range(b.ndim)])
    product = ops.matmul(_as_matrices(a, batch, free_a, over_a), _as_matrices(b, batch, over_b, free_b))
    if len(free_a) <= 1 and len(free_b) <= 1:
        return dimshuffle(product, [*range(batch), *[batch] * len(free_a), *[batch + 1] * len(free_b)])
    return reshape(
        product, [size_of(a, k) for k in (*range(batch), *free_a)] + [size_of(b, k) for k in free_b]
    )


def dot(a: Any, b: Any) -> Variable:
    """As NumPy's: sums over the last axis of `a` and the last but one of `b`."""
    x, y = as_tensor_variable(a), as_tensor_variable(b)
    return contract(x, y, [-1, max(y.ndim - 2, 0)], 0) if x.ndim and y.ndim else x * y


def matmul(a: Any, b: Any) -> Variable:
    """`a @ b`. A stack of matrices is repeated along the batch axes that it lacks, or that are flagged."""
    x, y = as_tensor_variable(a), as_tensor_variable(b)
    if x.ndim and y.ndim and (y.ndim <= 2 or x.ndim == 1):
        return dot(x, y)
    if x.ndim == 2 and y.ndim:
        return dot(y.swapaxes(-1, -2), x.T).swapaxes(-1, -2)
    if not (x.ndim and y.ndim):
        raise GraphTypeError(f"cannot multiply tensors of {x.ndim} and {y.ndim} dimensions with @")
    x, y = pad_left(x, max(x.ndim, y.ndim)), pad_left(y, max(x.ndim, y.ndim))
    return ops.matmul(_stacked_like(x, y), _stacked_like(y, x))


def _stacked_like(x: Variable, other: Variable) -> Variable:
    repeated = [axis for axis in range(x.ndim - 2) if x.broadcastable[axis] > other.broadcastable[axis]]
    if not repeated:
        return x
    return alloc(x, [size_of(other if axis in repeated else x, axis) for axis in range(x.ndim)])


def tensordot(a: Any, b: Any, axes: Any = 2) -> Variable:
    return contract(as_tensor_variable(a), as_tensor_variable(b), axes, 0)


def batched_tensordot(x: Any, y: Any, axes: Any = 2) -> Variable:
    """`tensordot` of each pair along the first axis. Lists in `axes` count that axis too."""
    return contract(as_tensor_variable(x), as_tensor_variable(y), axes, 1)


def batched_dot(a: Any, b: Any) -> Variable:
    """`dot` of each pair along the first axis."""
    x, y = as_tensor_variable(a), as_tensor_variable(b)
    return contract(x, y, [-1, max(y.ndim - 2, 1)] if min(x.ndim, y.ndim) > 1 else 0, 1)


def outer(x: Any, y: Any) -> Variable:
    return restore_axes(as_tensor_variable(x).flatten(), [1]) * as_tensor_variable(y).flatten()
