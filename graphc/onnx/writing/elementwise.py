"""The elementwise functions. Where ONNX has none, the formula keeps the precision that graphc's own has."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from graphc.graph.types import FLOATS
from graphc.onnx.writing.builder import Value
from graphc.onnx.writing.registry import Site, Unwritable, converts
from graphc.ops.elemwise import Cast, Elemwise, scalar_op

Formula = Callable[..., Value]
FORMULAS: dict[str, Formula] = {}  # by the name of the function; the arguments have its working dtypes


@converts(Elemwise)
def _elementwise(site: Site[Elemwise], *inputs: Value) -> Value:
    if site.op.function in ("threefry", "count_quantile"):
        raise Unwritable("a model has no random state; turn dropout and noise off", "A random draw")
    return applied(site.op.function, *inputs)


def applied(function: str, *inputs: Value) -> Value:
    working, _ = scalar_op(function).signature(*(x.dtype for x in inputs))
    return FORMULAS[function](*map(Value.cast, inputs, working))


@converts(Cast)
def _cast(site: Site[Cast], x: Value) -> Value:
    return x.cast(site.dtype)


def _native(name: str) -> Formula:
    return lambda x, *others: x.op(name, *others)


def _by_kind(for_bool: Formula, otherwise: Formula) -> Formula:
    return lambda *inputs: (for_bool if inputs[-1].dtype == "bool" else otherwise)(*inputs)


def _in_single(name: str, for_double: Formula) -> Formula:
    """For an op that runtimes have only in float32."""
    return lambda x: x.op(name) if x.dtype == "float32" else for_double(x)


def _is(test: str, x: Value) -> Value:
    return x.op(test) if x.dtype in FLOATS else ~x.equals(x)


def exp(x: Value) -> Value:
    return x.op("Exp")


def log(x: Value) -> Value:
    return x.op("Log")


def sqrt(x: Value) -> Value:
    return x.op("Sqrt")


def signed(magnitude: Value, model: Value) -> Value:
    return (model < 0).where(-magnitude, magnitude)


def _subtract(a: Value, b: Value) -> Value:
    # Runtimes fold an addition into the convolution before it, as for batch norm, but no subtraction.
    return a + -b if b.is_fixed and not a.is_fixed and a.dtype in FLOATS else a - b


def _safe_divisor(b: Value) -> tuple[Value, Value]:
    """1 in place of 0 and -1, at which a processor may trap; and where that is."""
    is_odd = b.equals(0) if b.dtype.startswith("u") else b.equals(0) | b.equals(-1)
    return b if is_odd.number is False else is_odd.where(1, b), is_odd


def _float_remainder(a: Value, b: Value) -> tuple[Value, Value]:
    """C's remainder, and where its sign is not the divisor's."""
    rest = a.op("Mod", b, fmod=1)
    return rest, ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def _mod(a: Value, b: Value) -> Value:
    if a.dtype not in FLOATS:
        return a.op("Mod", _safe_divisor(b)[0])
    rest, is_opposed = _float_remainder(a, b)
    return is_opposed.where(rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    if a.dtype in FLOATS:
        rest, is_opposed = _float_remainder(a, b)
        return b.equals(0).where(a / b, ((a - rest) / b).op("Round") - is_opposed.cast(a.dtype))
    divisor, is_odd = _safe_divisor(b)
    quotient = a / divisor
    if not a.dtype.startswith("u"):
        rest = a - quotient * divisor
        quotient -= (~rest.equals(0) & ((rest < 0) ^ (divisor < 0))).cast(a.dtype)
    return quotient if is_odd.number is False else is_odd.where(a * b, quotient)


def _power(x: Value, p: Value) -> Value:
    if x.dtype in FLOATS:
        return x * x if p.number == 2 else x.op("Pow", p)
    # By squaring, since a runtime's own goes through float64.
    if p.number is not None and p.number > 0:
        result = x
        for digit in f"{p.number:b}"[1:]:
            result = result * result * x if digit == "1" else result * result
        return result
    result, square = x.like(1), x
    for place in range(int(np.iinfo((p.widens or p).dtype.replace("bool", "int8")).max).bit_length()):
        result = p.op("BitwiseAnd", 1 << place).equals(0).where(result, result * square)
        square *= square
    return ((p < 0) & ~abs(x).equals(1)).where(0, result)


def _clip(x: Value, low: Value, high: Value) -> Value:
    if x.dtype == "float32" and None not in (low.number, high.number) and low.number <= high.number:
        return x.op("Clip", low.number, high.number)
    return (x < low).where(low, (x > high).where(high, x))


def _trunc(x: Value) -> Value:
    return (x < 0).where(x.op("Ceil"), x.op("Floor"))


def _round_away(x: Value) -> Value:
    whole = _trunc(x)
    return (abs(x - whole) >= 0.5).where(whole + x.op("Sign"), whole)


def log1p(x: Value) -> Value:
    """The quotient makes up for the rounding of `1 + x`."""
    u = 1 + x
    return (u.equals(1) | x.equals(math.inf)).where(x, log(u) * (x / (u - 1)))


def expm1(x: Value) -> Value:
    half = (x / 2).op("Tanh")
    return (abs(x) < 1e-8).where(x + x * x / 2, (abs(x) < 0.5).where(2 * half / (1 - half), exp(x) - 1))


def _sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return (x < 0).where(small, 1) / (1 + small)


def _log_add(a: Value, b: Value) -> Value:
    return a.at_least(b) + log1p(exp(-abs(a.equals(b).where(0, a - b))))


def _arctan(x: Value) -> Value:
    """float32's result, and the angle that is left, which is small enough to equal its tangent."""
    x = x.at_least(-1e30).at_most(1e30)
    rough = x.cast("float32").op("Atan").cast("float64")
    sin, cos = rough.op("Sin"), rough.op("Cos")
    return rough + (x * cos - sin) / (cos + x * sin)


def _arctan2(y: Value, x: Value) -> Value:
    def is_negative(v: Value) -> Value:
        return (v < 0) | (1 / v < 0)  # also of -0.0

    a, b = abs(y), abs(x)
    angle = FORMULAS["arctan"](a.equals(b).where((a > 0).cast(a.dtype), a / b))
    angle = is_negative(x).where(math.pi - angle, angle)
    return is_negative(y).where(-angle, angle)


def _sinh(x: Value) -> Value:
    return x.op("Tanh") * _cosh(x)


def _cosh(x: Value) -> Value:
    root = exp(abs(x) / 2)
    return root / 2 * root + 0.5 / root / root


def _arcsinh(x: Value) -> Value:
    a = abs(x)
    return signed((a > 1e9).where(log(a) + math.log(2), log1p(a + a * a / (1 + sqrt(1 + a * a)))), x)


def _arccosh(x: Value) -> Value:
    return (x > 1e9).where(log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


FORMULAS |= {
    "add": _by_kind(_native("Or"), _native("Add")),
    "sub": _subtract,
    "mul": _by_kind(_native("And"), _native("Mul")),
    "true_div": _native("Div"),
    "int_div": floor_divide,
    "mod": _mod,
    "pow": _power,
    "neg": _native("Neg"),
    "abs": _by_kind(lambda x: x, _native("Abs")),
    "sgn": _native("Sign"),
    "sqr": _by_kind(lambda x: x, lambda x: x * x),
    "maximum": _native("Max"),
    "minimum": _native("Min"),
    "clip": _clip,
    "switch": _native("Where"),
    "lt": _native("Less"),
    "le": _native("LessOrEqual"),
    "gt": _native("Greater"),
    "ge": _native("GreaterOrEqual"),
    "eq": _native("Equal"),
    "neq": lambda a, b: ~a.equals(b),
    "isnan": partial(_is, "IsNaN"),
    "isinf": partial(_is, "IsInf"),
    "and": _by_kind(_native("And"), _native("BitwiseAnd")),
    "or": _by_kind(_native("Or"), _native("BitwiseOr")),
    "xor": _by_kind(_native("Xor"), _native("BitwiseXor")),
    "invert": _by_kind(_native("Not"), _native("BitwiseNot")),
    "floor": _native("Floor"),
    "ceil": _native("Ceil"),
    "trunc": _trunc,
    "round_half_to_even": _native("Round"),
    "round_half_away_from_zero": _round_away,
    "inv": _native("Reciprocal"),
    "sqrt": sqrt,
    "exp": exp,
    "exp2": lambda x: x.like(2).op("Pow", x),
    "expm1": expm1,
    "log": log,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "log1p": log1p,
    "sin": _native("Sin"),
    "cos": _native("Cos"),
    "tan": _in_single("Tan", lambda x: x.op("Sin") / x.op("Cos")),
    "arcsin": _in_single("Asin", lambda x: _arctan(x / sqrt((1 - x) * (1 + x)))),
    "arccos": _in_single("Acos", lambda x: 2 * _arctan(sqrt((1 - x) / (1 + x)))),
    "arctan": _in_single("Atan", _arctan),
    "arctan2": _arctan2,
    "sinh": _in_single("Sinh", _sinh),
    "cosh": _in_single("Cosh", _cosh),
    "tanh": _native("Tanh"),
    "arcsinh": _in_single("Asinh", _arcsinh),
    "arccosh": _in_single("Acosh", _arccosh),
    "arctanh": _in_single("Atanh", lambda x: (log1p(x) - log1p(-x)) / 2),
    "sigmoid": _in_single("Sigmoid", _sigmoid),
    "softplus": _in_single("Softplus", lambda x: x.op("Relu") + log1p(exp(-abs(x)))),
    "logaddexp": _log_add,
    "relu": _native("Relu"),
    "rectify": _native("Relu"),
    "rectify_grad": lambda g, y: (y > 0).where(g, 0),
    "relu_mask": lambda x: (x > 0).cast("int8") + (x >= 0).cast("int8"),
    "relu_grad": lambda g, mask: (mask > 0).where(g * (mask / 2), 0),
}
