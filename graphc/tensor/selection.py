"""Picking elements: by a choice of tensor, by rank, or by a permutation."""

from __future__ import annotations

from typing import Any

from graphc.graph.errors import GraphTypeError
from graphc.graph.types import dtype_name
from graphc.graph.variable import Variable
from graphc.ops.elemwise import cast
from graphc.ops.half import widened
from graphc.ops.ordering import ordinal
from graphc.ops.scalar import eq, switch
from graphc.ops.shape import alloc, dimshuffle, pad_left, size_of, sizes_of
from graphc.tensor.arguments import along, checked, in_range, index_along, integer_scalar, integers
from graphc.tensor.ordering import argsort, take_along_axis
from graphc.tensor.variables import as_tensor_variable


def choose(a: Any, choices: Any, out: None = None, mode: str = "raise") -> Variable:
    """Each element from the one of `choices` that `a` names there. All of them broadcast."""
    if out is not None:
        raise GraphTypeError("choose cannot write to `out`")
    which = as_tensor_variable(a)
    which = cast(which, "int8") if which.dtype == "bool" else which
    if isinstance(choices, list | tuple):
        which, result = in_range(which, len(choices), mode, "choose"), as_tensor_variable(choices[0])
        for number, choice in enumerate(choices):
            result = switch(eq(which, number), as_tensor_variable(choice), result)
        return result
    stack, _ = along(choices, 0)
    ndim = max(which.ndim, stack.ndim - 1)
    stack = dimshuffle(stack, [0, *"x" * (ndim + 1 - stack.ndim), *range(1, stack.ndim)])
    picked = take_along_axis(stack, pad_left(in_range(which, size_of(stack, 0), mode, "choose"), ndim + 1), 0)
    return picked[0]


def topk_and_argtopk(
    x: Any, kth: Any, axis: int | None = -1, sorted: bool = True, idx_dtype: str = "int64"
) -> list[Variable]:
    """The `kth` largest elements and their positions, or the `-kth` smallest. The most extreme is first.

    NaN counts as larger than any number, as in `sort`.
    """
    (values, axis), k = along(x, axis), cast(integer_scalar(kth, "topk: kth"), "int64")
    ascending = ordinal(widened(values))
    keys = checked(switch(k > 0, ~ascending, ascending), ~eq(k, 0), "topk: kth must not be 0")
    order = index_along(argsort(keys, axis), axis, slice(abs(k)))
    return [take_along_axis(values, order, axis), integers(cast(order, dtype_name(idx_dtype)), "idx_dtype")]


def topk(x: Any, kth: Any, axis: int | None = -1, sorted: bool = True, idx_dtype: str = "int64") -> Variable:
    """The `kth` largest elements, or the `-kth` smallest, without their positions."""
    return topk_and_argtopk(x, kth, axis, sorted, idx_dtype)[0]


def argtopk(
    x: Any, kth: Any, axis: int | None = -1, sorted: bool = True, idx_dtype: str = "int64"
) -> Variable:
    """The positions of what `topk` gives."""
    return topk_and_argtopk(x, kth, axis, sorted, idx_dtype)[1]


def permute_row_elements(x: Any, y: Any, inverse: bool = False) -> Variable:
    """Each row of `x` in the order that `y` gives, or with `inverse` put back from it. Rows broadcast."""
    (values, _), (order, last) = along(x, -1), along(integers(y, "a permutation"), -1)
    order = alloc(order, [*sizes_of(order)[:last], size_of(values, values.ndim - 1)])
    ndim = max(values.ndim, order.ndim)
    order = inverse_permutation(order) if inverse else order
    return take_along_axis(pad_left(values, ndim), pad_left(order, ndim), ndim - 1)


def inverse_permutation(perm: Any) -> Variable:
    """For each row, the permutation that undoes it."""
    order, last = along(integers(perm, "a permutation"), -1)
    return cast(argsort(order, last), order.dtype)
