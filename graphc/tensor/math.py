"""Elementwise functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from graphc.graph.types import FLOATS, HALVES, INTEGERS, dtype_name, upcast
from graphc.graph.variable import Variable
from graphc.ops import elemwise, scalar
from graphc.ops.constants import constant, like
from graphc.ops.half import rounded
from graphc.settings import config
from graphc.tensor.variables import as_tensor_variable

_COMPARISONS = (scalar.lt, scalar.le, scalar.gt, scalar.ge, scalar.eq, scalar.neq)


def _operands(inputs: Sequence[Any]) -> list[Variable]:
    """With `literals=weak`, a Python number takes the other operands' dtype, if that is of its kind."""
    variables = list(map(as_tensor_variable, inputs))
    if config.literals != "weak":
        return variables
    is_number = [type(x) in (int, float) for x in inputs]
    if not (others := [x.dtype for x, number in zip(variables, is_number, strict=True) if not number]):
        return variables
    dtype = upcast(*others)

    def fits(x: Any) -> bool:
        if dtype in INTEGERS:
            return isinstance(x, int) and np.iinfo(dtype).min <= x <= np.iinfo(dtype).max
        return dtype in FLOATS

    rows = zip(inputs, variables, is_number, strict=True)
    return [constant(x, dtype=dtype) if number and fits(x) else variable for x, variable, number in rows]


def _applied(function: Callable[..., Variable], inputs: Sequence[Any]) -> Variable:
    """A Python number never widens a half. It is rounded to one only to be compared with it."""
    numbers = [type(x) in (int, float) for x in inputs]
    halves = any(numbers) and any(isinstance(x, Variable) and x.dtype in HALVES for x in inputs)
    tensors = [
        as_tensor_variable(x) for x, number in zip(inputs, numbers, strict=True) if halves and not number
    ]
    if not halves or (dtype := upcast(*(x.dtype for x in tensors))) not in HALVES:
        return function(*_operands(inputs))
    own = dtype if function in _COMPARISONS else "float32"
    with np.errstate(over="ignore"):
        operands = [
            constant(x, dtype=own) if number else x for x, number in zip(inputs, numbers, strict=True)
        ]
    return rounded(function(*map(as_tensor_variable, operands)), dtype)


def _chained(function: Callable[..., Variable], inputs: Sequence[Any]) -> Variable:
    return _applied(lambda *operands: reduce(function, operands), inputs)


def lift(
    function: Callable[..., Variable], doc: str | None = None, module: str = "graphc.tensor"
) -> Callable[..., Variable]:
    """`function` on anything that `as_tensor_variable` accepts. `module` must export it, for `pickle`."""

    def lifted(*inputs: Any) -> Variable:
        if function is scalar.switch and inputs:  # a condition has no say in the dtype
            return _applied(partial(function, as_tensor_variable(inputs[0])), inputs[1:])
        return _applied(function, inputs)

    if isinstance(function, elemwise.Elemwise):
        name, arity = function.name, function.arity
    else:
        name, arity = function.__name__, function.__code__.co_argcount
    lifted.__name__ = lifted.__qualname__ = f"{name}_" if name in ("abs", "and", "or") else name
    lifted.__module__, lifted.__doc__ = module, doc
    parameters = [Parameter(letter, Parameter.POSITIONAL_ONLY) for letter in "xyz"[:arity]]
    vars(lifted)["__signature__"] = Signature(parameters)
    return lifted


sub, mod, pow = lift(scalar.sub), lift(scalar.mod), lift(scalar.power)
true_div = lift(scalar.true_div, "`x / y`. Two integers give `config.floatX`.")
int_div = lift(scalar.int_div, "`x // y`, which rounds down.")
neg, abs_, sqr, sqrt = lift(scalar.neg), lift(scalar.abs_), lift(scalar.sqr), lift(scalar.sqrt)
sgn, inv = lift(scalar.sgn, "-1, 0 or 1."), lift(scalar.inv, "`1 / x` for each element.")
exp, exp2, expm1 = lift(scalar.exp), lift(scalar.exp2), lift(scalar.expm1)
log, log2, log10, log1p = lift(scalar.log), lift(scalar.log2), lift(scalar.log10), lift(scalar.log1p)
sin, cos, tan, arctan2 = lift(scalar.sin), lift(scalar.cos), lift(scalar.tan), lift(scalar.arctan2)
arcsin, arccos, arctan = lift(scalar.arcsin), lift(scalar.arccos), lift(scalar.arctan)
sinh, cosh, tanh = lift(scalar.sinh), lift(scalar.cosh), lift(scalar.tanh)
arcsinh, arccosh, arctanh = lift(scalar.arcsinh), lift(scalar.arccosh), lift(scalar.arctanh)
floor, ceil, trunc = lift(scalar.floor), lift(scalar.ceil), lift(scalar.trunc)
maximum = lift(scalar.maximum, "Where the two are equal, `x` gets the gradient.")
minimum = lift(scalar.minimum, "Where the two are equal, `x` gets the gradient.")
clip = lift(scalar.clip, "`x`, kept between `y` and `z`. At either bound, `x` still gets the gradient.")
switch = lift(scalar.switch, "`y` where `x` is true, and `z` elsewhere. Unlike `ifelse`, it computes both.")
lt, le, gt, ge = lift(scalar.lt), lift(scalar.le), lift(scalar.gt), lift(scalar.ge)
eq = lift(scalar.eq, "`x == y`, as a tensor at once.")
neq = lift(scalar.neq, "`x != y`, as a tensor at once.")
isnan, isinf = lift(scalar.isnan), lift(scalar.isinf)
and_, or_, xor, invert = lift(scalar.and_), lift(scalar.or_), lift(scalar.xor), lift(scalar.invert)

square, power, floor_div, where = sqr, pow, int_div, switch
bitwise_and, bitwise_or, bitwise_xor, bitwise_not = and_, or_, xor, invert


def add(*terms: Any) -> Variable:
    """The sum of any number of tensors, which broadcast."""
    return _chained(scalar.add, terms)


def mul(*factors: Any) -> Variable:
    """The product of any number of tensors, which broadcast."""
    return _chained(scalar.mul, factors)


def cast(x: Any, dtype: Any) -> Variable:
    return elemwise.cast(as_tensor_variable(x), dtype_name(dtype))


def copy(x: Any, name: str | None = None) -> Variable:
    """The same value as a new variable."""
    result = elemwise.Identity()(as_tensor_variable(x))
    result.name = name
    return result


def round(a: Any, mode: str | None = None) -> Variable:
    """`mode` is "half_to_even", which is the default, or "half_away_from_zero". The dtype stays."""
    mode = mode or "half_to_even"
    if mode not in ("half_to_even", "half_away_from_zero"):
        raise ValueError(f"round: mode must be half_to_even or half_away_from_zero, got {mode!r}")
    variable = as_tensor_variable(a)
    return elemwise.scalar_op(f"round_{mode}")(variable) if variable.dtype in FLOATS else variable


def iround(a: Any, mode: str | None = None) -> Variable:
    """`round`, as int64."""
    return cast(round(a, mode), "int64")


def round_half_to_even(a: Any) -> Variable:
    return round(a, "half_to_even")


def round_half_away_from_zero(a: Any) -> Variable:
    return round(a, "half_away_from_zero")


def divmod(x: Any, y: Any) -> tuple[Variable, Variable]:
    return int_div(x, y), mod(x, y)


def ceil_intdiv(a: Any, b: Any) -> Variable:
    """The quotient of integers, rounded up."""
    return int_div(a, b) + neq(mod(a, b), 0)


def smallest(*args: Any) -> Variable:
    """`minimum` of any number of tensors."""
    return _chained(minimum, args)


def largest(*args: Any) -> Variable:
    """`maximum` of any number of tensors."""
    return _chained(maximum, args)


def as_float(x: Any) -> Variable:
    """`x` in the narrowest float dtype that holds its own."""
    variable = as_tensor_variable(x)
    return variable if variable.dtype in FLOATS else cast(variable, upcast(variable.dtype, "float32"))


def deg2rad(x: Any) -> Variable:
    angle = as_float(x)
    return angle * like(math.pi / 180, angle)


def rad2deg(x: Any) -> Variable:
    angle = as_float(x)
    return angle * like(180 / math.pi, angle)


def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Variable:
    x, y = cast(a, "float64"), cast(b, "float64")
    close = eq(x, y) | ((abs(x - y) <= atol + rtol * abs(y)) & ~isinf(y))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Variable:
    return isclose(a, b, rtol, atol, equal_nan).all()


tensor_copy = copy
