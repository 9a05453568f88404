"""Sums, means, extremes and norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphc.graph.dtypes import DTYPE_TABLE
from graphc.graph.op import Op
from graphc.graph.types import FLOATS, dtype_name
from graphc.graph.variable import Variable
from graphc.ops.constants import like
from graphc.ops.elemwise import cast
from graphc.ops.half import in_float32, rounded
from graphc.ops.normalisation import centre
from graphc.ops.reduce import All, Any_, Argmax, LogSumExp, Max, Mean, Min, Prod, Sum, count_over, widest
from graphc.ops.scalar import eq, sqr, sqrt, switch
from graphc.ops.shape import pad_left, restore_axes, size_of
from graphc.tensor.arguments import axes_of
from graphc.tensor.math import as_float, mul
from graphc.tensor.shaping import concatenate, shape_entries
from graphc.tensor.variables import as_tensor_variable


def _reduce(make: Callable[[tuple[int, ...]], Op], x: Any, axis: Any, keepdims: bool) -> Variable:
    variable = as_tensor_variable(x)
    axes = axes_of(axis, variable.ndim)
    result = make(axes)(variable)
    return restore_axes(result, axes) if keepdims else result


def _total(op: type[Sum | Prod], x: Variable, dtype: Any, axis: Any, keepdims: bool) -> Variable:
    result = _total_dtype(x, dtype)
    return rounded(_reduce(lambda axes: op(axes, DTYPE_TABLE[result].compute), x, axis, keepdims), result)


def _total_dtype(x: Variable, dtype: Any) -> str:
    if dtype:
        return dtype_name(dtype)
    return x.dtype if x.dtype in FLOATS else widest(x.dtype)


def sum(
    input: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False, acc_dtype: Any = None
) -> Variable:
    """Integers sum to 64 bits. Every sum accumulates in 64 bits, which satisfies any `acc_dtype`."""
    return _total(Sum, as_tensor_variable(input), dtype, axis, keepdims)


def prod(
    input: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    acc_dtype: Any = None,
    no_zeros_in_input: bool = False,
) -> Variable:
    """Integers multiply in 64 bits. `acc_dtype` and `no_zeros_in_input` have no effect."""
    x = as_tensor_variable(input)
    if (sizes := shape_entries(x)) and axes_of(axis, 1) and not (dtype or keepdims):
        return mul(*sizes)  # stays arithmetic on sizes, which needs no kernel
    return _total(Prod, x, dtype, axis, keepdims)


def mean(
    input: Any,
    axis: Any = None,
    dtype: Any = None,
    op: bool = False,
    keepdims: bool = False,
    acc_dtype: Any = None,
) -> Variable:
    """Integers give float64. `op` and `acc_dtype` have no effect."""
    x = as_tensor_variable(input)
    result = dtype_name(dtype) if dtype else _mean_dtype(x)
    if result in FLOATS:
        axes, terms = axes_of(axis, x.ndim), cast(x, result) if result == "float64" else x
        means = cast(Mean(axes)(terms), result)
        return restore_axes(means, axes) if keepdims else means
    return cast(sum(x, axis, result, keepdims) / count_over(x, axes_of(axis, x.ndim), "float64"), result)


def _mean_dtype(x: Variable) -> str:
    return x.dtype if x.dtype in FLOATS else "float64"


def _deviations(x: Variable, axes: tuple[int, ...]) -> Variable:
    """`x` less its mean over `axes`, without the error of rounding that mean."""
    _, shifted, residual = centre(cast(x, _mean_dtype(x)), axes)
    return shifted + -residual


@in_float32
def var(
    input: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False, corrected: bool = False
) -> Variable:
    """The variance. It is always `corrected` for the rounding of the mean, so that of a constant is zero."""
    x = as_tensor_variable(input)
    axes = axes_of(axis, x.ndim)
    total = sum(sqr(_deviations(x, axes)), axes, keepdims=keepdims)
    return total / cast(count_over(x, axes, "int64") - ddof, total.dtype)


@in_float32
def std(
    input: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False, corrected: bool = False
) -> Variable:
    """The standard deviation. Where it is zero, so is its gradient."""
    return root_of_sum(var(input, axis, ddof, keepdims), sqrt)


def root_of_sum(powers: Variable, root: Callable[[Variable], Variable]) -> Variable:
    """`root(powers)`. Where all the terms are zero the slopes are inf and 0; take zero, as PyTorch does.

    The power that stands in there has no second derivative, so that comes out as NaN and not as a wrong 0.
    """
    is_zero = eq(powers, 0)
    return switch(is_zero, powers**1.5, root(switch(is_zero, 1, powers)))


@in_float32
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Variable:
    """As NumPy's: each row, or else each column, of `m` and `y` is a variable."""
    parts = [as_tensor_variable(part) for part in (m, y) if part is not None]
    x = concatenate([pad_left(part if rowvar else part.T, 2) for part in parts])
    centred = _deviations(x, (1,))
    freedom = size_of(x, 1) - (int(not bias) if ddof is None else ddof)
    return (centred.dot(centred.T) / cast(freedom, dtype_name("floatX"))).squeeze()


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _reduce(Max, x, axis, keepdims)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _reduce(Min, x, axis, keepdims)


def argmax(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _reduce(Argmax, x, axis, keepdims)


def argmin(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    variable = as_tensor_variable(x)
    # ~ reverses the order of integers without the overflow that negation has at the lowest one.
    return argmax(-variable if variable.dtype in FLOATS else ~variable, axis, keepdims)


def max_and_argmax(a: Any, axis: Any = None, keepdims: bool = False) -> list[Variable]:
    return [max(a, axis, keepdims), argmax(a, axis, keepdims)]


def ptp(a: Any, axis: Any = None) -> Variable:
    """The largest element less the smallest."""
    return max(a, axis) - min(a, axis)


def all(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _reduce(All, cast(as_tensor_variable(x), "bool"), axis, keepdims)


def any(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _reduce(Any_, cast(as_tensor_variable(x), "bool"), axis, keepdims)


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    return _reduce(LogSumExp, as_float(x), axis, keepdims)


@in_float32
def norm(x: Any, L: float, axis: Any = None, keepdims: bool = False) -> Variable:
    """The L-norm of the elements along `axis`."""
    if L == 0:
        raise NotImplementedError("norm: L must not be 0")
    size = as_float(x) if L == 2 else abs(as_float(x))  # the square has no kink
    if math.isinf(L):
        return (max if L > 0 else min)(size, axis, keepdims)
    powers, exponent = sum(size ** like(L, size), axis, keepdims=keepdims), like(1 / L, size)
    return root_of_sum(powers, lambda total: total**exponent) if L > 1 else powers**exponent
