"""The elementwise functions: one row each, with its dtype rule, NumPy form and slopes.

In the slopes, `g` is the output's gradient and `y` is the output.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphc.graph.errors import GraphTypeError
from graphc.graph.patterns import uniform_value
from graphc.graph.types import FLOATS, HALVES, Array, upcast
from graphc.graph.variable import Variable
from graphc.ops.constants import like
from graphc.ops.elemwise import Cast, Elemwise
from graphc.ops.shape import DimShuffle
from graphc.settings import config

_Typed = tuple[tuple[str, ...], str]


def _common(*dtypes: str) -> _Typed:
    return (upcast(*dtypes),) * len(dtypes), upcast(*dtypes)


def _numeric(*dtypes: str) -> _Typed:
    if upcast(*dtypes) == "bool":
        raise GraphTypeError("is not defined for bool")
    return _common(*dtypes)


def _integral(*dtypes: str) -> _Typed:
    if upcast(*dtypes) in FLOATS:
        raise GraphTypeError("needs integers or bool")
    return _common(*dtypes)


def floating(*dtypes: str) -> _Typed:
    if (common := upcast(*dtypes)) in HALVES:
        return (common,) * len(dtypes), common
    return _common(*(upcast(dtype, "float32") for dtype in dtypes))


def _quotient(*dtypes: str) -> _Typed:
    if upcast(*dtypes) not in FLOATS:
        raise GraphTypeError("needs a float argument")
    return _common(*dtypes)


def _test(*dtypes: str) -> _Typed:
    return _common(*dtypes)[0], "bool"


def _choice(condition: str, *dtypes: str) -> _Typed:
    working, result = _common(*dtypes)
    return ("bool", *working), result


def unary(name: str, numpy: Callable[..., Any], slope: Callable[..., Variable] | None) -> Elemwise:
    return Elemwise(name, 1, floating, numpy, (lambda g, y, x: [slope(g, y, x)]) if slope else None)


def _power(x: Array, p: Array) -> Any:
    if x.dtype.kind != "i":
        return np.power(x, p)
    # NumPy refuses negative integer powers. C, and so Theano, truncates them: only 1 and -1 survive.
    return np.where(p < 0, np.where(abs(x) == 1, np.power(x, p & 1), 0), np.power(x, np.maximum(p, 0)))


def _sigmoid(x: Array) -> Any:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _power_slopes(g: Variable, y: Variable, x: Variable, p: Variable) -> list[Variable]:
    lower = x ** (p - 1)
    # x ** 0 is constant, though x ** -1 may be infinite. Where it is not, the slope's own slope needs it.
    if not uniform_value(p.owner.inputs[0] if p.owner and isinstance(p.owner.op, Cast) else p):
        lower = switch(eq(p, 0) & (isinf(lower) | isnan(lower)), 0, lower)
    return [g * p * lower, g * switch(eq(x, 0), 0, log(x) * y)]


def _conditions_in(x: Variable, depth: int = 5) -> int | None:
    """How many conditions and signs `x` is made of, with finite numbers; None if it has anything else."""
    node = x.owner
    if (number := uniform_value(x)) is not None:
        return 0 if math.isfinite(number) else None
    if x.dtype == "bool" or (node and node.op == sgn):
        return 1
    if not (node and depth):
        return None
    if node.op == switch and all(map(uniform_value, node.inputs[1:])):
        return 0  # it is never zero, as in a leaky ReLU
    is_scaled = node.op == divide and uniform_value(node.inputs[1])
    if not (is_scaled or isinstance(node.op, Cast | DimShuffle) or node.op in (add, sub, mul, switch)):
        return None
    counts = [_conditions_in(y, depth - 1) for y in node.inputs]
    return None if None in counts else sum(filter(None, counts))


def _product_slopes(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    """A factor that is made of conditions selects, as in `x * (x > 0)`."""
    return [switch(neq(x, 0), g * x, 0) if _conditions_in(x) else g * x for x in (b, a)]


# A clamp's gradient selects, and does not multiply by zero, since `g` may be infinite there.
def _first_wins(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    first = eq(y, a)
    return [switch(first, g, 0), switch(first, 0, g)]


def _clip_slopes(g: Variable, y: Variable, x: Variable, low: Variable, high: Variable) -> list[Variable]:
    return [switch(taken, g, 0) for taken in ((x >= low) & (x <= high), x < low, x > high)]


def _log_add_slopes(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    gap = switch(isinf(a) & eq(a, b), 0, a - b)
    return [g * sigmoid(gap), g * sigmoid(-gap)]


add = Elemwise("add", 2, _common, np.add, lambda g, y, a, b: [g, g], commutative=True)
sub = Elemwise("sub", 2, _numeric, np.subtract, lambda g, y, a, b: [g, -g])
mul = Elemwise("mul", 2, _common, np.multiply, _product_slopes, commutative=True)
divide = Elemwise("true_div", 2, _quotient, np.divide, lambda g, y, a, b: [g / b, -(g * y) / b])
int_div = Elemwise("int_div", 2, _numeric, np.floor_divide, None)
mod = Elemwise("mod", 2, _numeric, np.mod, lambda g, y, a, b: [g, -g * (a // b)])
power = Elemwise("pow", 2, _numeric, _power, _power_slopes)
neg = Elemwise("neg", 1, _numeric, np.negative, lambda g, y, x: [-g])
abs_ = Elemwise("abs", 1, _common, np.abs, lambda g, y, x: [g * sgn(x)])
sgn: Elemwise = Elemwise("sgn", 1, _numeric, np.sign, None)
sqr = Elemwise("sqr", 1, _common, lambda x: x * x, lambda g, y, x: [g * (2 * x)])
maximum = Elemwise("maximum", 2, _common, np.maximum, _first_wins)
minimum = Elemwise("minimum", 2, _common, np.minimum, _first_wins)
clip = Elemwise("clip", 3, _common, lambda x, a, b: np.where(x < a, a, np.where(x > b, b, x)), _clip_slopes)
switch: Elemwise = Elemwise(
    "switch", 3, _choice, np.where, lambda g, y, c, a, b: [None, switch(c, g, 0), switch(c, 0, g)]
)

lt = Elemwise("lt", 2, _test, np.less, None)
le = Elemwise("le", 2, _test, np.less_equal, None)
gt = Elemwise("gt", 2, _test, np.greater, None)
ge = Elemwise("ge", 2, _test, np.greater_equal, None)
eq = Elemwise("eq", 2, _test, np.equal, None, commutative=True)
neq = Elemwise("neq", 2, _test, np.not_equal, None, commutative=True)
isnan = Elemwise("isnan", 1, _test, np.isnan, None)
isinf = Elemwise("isinf", 1, _test, np.isinf, None)
and_ = Elemwise("and", 2, _integral, np.bitwise_and, None, commutative=True)
or_ = Elemwise("or", 2, _integral, np.bitwise_or, None, commutative=True)
xor = Elemwise("xor", 2, _integral, np.bitwise_xor, None, commutative=True)
invert = Elemwise("invert", 1, _integral, np.invert, None)

floor = unary("floor", np.floor, None)
ceil = unary("ceil", np.ceil, None)
trunc = unary("trunc", np.trunc, None)
round_half_to_even = unary("round_half_to_even", np.rint, None)
round_half_away_from_zero = unary("round_half_away_from_zero", _round_away, None)

inv = unary("inv", np.reciprocal, lambda g, y, x: -g * sqr(y))
sqrt = unary("sqrt", np.sqrt, lambda g, y, x: g / (2 * y))
exp = unary("exp", np.exp, lambda g, y, x: g * y)
exp2 = unary("exp2", np.exp2, lambda g, y, x: g * y * like(math.log(2), y))
expm1 = unary("expm1", np.expm1, lambda g, y, x: g * exp(x))
log = unary("log", np.log, lambda g, y, x: g / x)
log2 = unary("log2", np.log2, lambda g, y, x: g / (x * like(math.log(2), y)))
log10 = unary("log10", np.log10, lambda g, y, x: g / (x * like(math.log(10), y)))
log1p = unary("log1p", np.log1p, lambda g, y, x: g / (1 + x))
sin = unary("sin", np.sin, lambda g, y, x: g * cos(x))
cos: Elemwise = unary("cos", np.cos, lambda g, y, x: -g * sin(x))
tan = unary("tan", np.tan, lambda g, y, x: g * (1 + sqr(y)))
arcsin = unary("arcsin", np.arcsin, lambda g, y, x: g / sqrt(1 - sqr(x)))
arccos = unary("arccos", np.arccos, lambda g, y, x: -g / sqrt(1 - sqr(x)))
arctan = unary("arctan", np.arctan, lambda g, y, x: g / (1 + sqr(x)))
sinh = unary("sinh", np.sinh, lambda g, y, x: g * cosh(x))
cosh: Elemwise = unary("cosh", np.cosh, lambda g, y, x: g * sinh(x))
tanh = unary("tanh", np.tanh, lambda g, y, x: g * (1 - sqr(y)))
arcsinh = unary("arcsinh", np.arcsinh, lambda g, y, x: g / sqrt(sqr(x) + 1))
arccosh = unary("arccosh", np.arccosh, lambda g, y, x: g / sqrt(sqr(x) - 1))
arctanh = unary("arctanh", np.arctanh, lambda g, y, x: g / (1 - sqr(x)))
arctan2 = Elemwise(
    "arctan2", 2, floating, np.arctan2, lambda g, y, a, b: [g * t / (sqr(a) + sqr(b)) for t in (b, -a)]
)

# `1 - y` would lose the tail.
sigmoid: Elemwise = unary("sigmoid", _sigmoid, lambda g, y, x: g * y * sigmoid(-x))
softplus = unary("softplus", lambda x: np.logaddexp(0, x), lambda g, y, x: g * sigmoid(x))

logaddexp = Elemwise("logaddexp", 2, floating, np.logaddexp, _log_add_slopes)

# Torch's ReLU. Its slope at zero is 0, so the output alone gives it.
rectify = unary("rectify", lambda x: np.maximum(x, 0), lambda g, y, x: rectify_grad(g, y))
rectify_grad: Elemwise = Elemwise(
    "rectify_grad",
    2,
    _common,
    lambda g, y: np.where(y > 0, g, 0),
    lambda g, _, __, y: [rectify_grad(g, y), None],
)

# relu's slope is 0, 1/2 or 1 as x is below, at or above zero. The backward pass therefore needs more
# than the output, but only one byte more: `relu_mask` is twice the slope.
relu = unary("relu", lambda x: np.maximum(x, 0), lambda g, y, x: relu_grad(g, relu_mask(x)))
relu_mask: Elemwise = Elemwise(
    "relu_mask", 1, lambda x: ((x,), "int8"), lambda x: (x > 0).astype("int8") + (x >= 0), None
)
relu_grad: Elemwise = Elemwise(
    "relu_grad",
    2,
    lambda g, mask: ((g, g), g),
    lambda g, mask: np.where(mask > 0, g * (mask / 2), 0),
    lambda g, y, _, mask: [relu_grad(g, mask), None],
)


def true_div(a: Variable, b: Variable) -> Variable:
    """Division. Two integers give `config.floatX`, as it stands when the node is built."""
    if upcast(a.dtype, b.dtype) not in FLOATS:
        a = a.astype(config.floatX)
        b = b.astype(config.floatX)
    return divide(a, b)
