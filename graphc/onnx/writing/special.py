"""Error, gamma and Bessel functions, as series. They are computed in float64, and rounded at the end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cache, partial, reduce

import numpy as np
from numpy.polynomial import chebyshev

from graphc.onnx.writing.builder import Value
from graphc.onnx.writing.elementwise import FORMULAS, Formula, exp, log, signed, sqrt
from graphc.ops import special_values

_ROOT_PI = math.sqrt(math.pi)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_SHIFT = 12  # how far a recurrence moves an argument, for an asymptotic series to hold
_FAR = 25  # from here on, Bessel functions follow theirs
_HUGE_SHAPE = 1e6  # of an incomplete gamma function
_MIDDLE = 3.75  # of erfcx's range, once that is mapped to [-1, 1]


def _polynomial(x: Value, coefficients: Iterable[float]) -> Value:
    """The constant term is first."""
    *rest, last = map(float, coefficients)
    return reduce(lambda total, c: total * x + c, rest[::-1], x.like(last))


def _total(terms: Iterable[Value]) -> Value:
    return reduce(Value.__add__, terms)


@cache
def _erfcx_coefficients() -> list[float]:
    def smooth(t: float) -> float:
        x = _MIDDLE * (1 + t) / (1 - t)
        return (1 + 2 * x) * special_values.erfcx(x)

    return list(chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(smooth), 22)))


def _erfcx_above_zero(x: Value) -> Value:
    return _polynomial(1 - 2 * _MIDDLE / (x + _MIDDLE), _erfcx_coefficients()) / 2 / (x + 0.5)


def _erfcx(x: Value) -> Value:
    tail = _erfcx_above_zero(abs(x))
    return (x < 0).where(2 * exp(x * x) - tail, tail)


def _erfc(x: Value) -> Value:
    tail = _erfcx_above_zero(abs(x)) * exp(-(x * x))
    return (x < 0).where(2 - tail, tail)


def _erf(x: Value) -> Value:
    taylor = ((-1) ** n * 2 / (_ROOT_PI * math.factorial(n) * (2 * n + 1)) for n in range(13))
    return (abs(x) < 0.5).where(x * _polynomial(x * x, taylor), 1 - _erfc(x))


def _by_newton(y: Value) -> Value:
    """erfc's inverse. Its log is concave, so the method converges from any start."""
    target = log(y.at_most(2 - y))
    z = sqrt(-target)
    for _ in range(6):
        scaled = _erfcx_above_zero(z)
        z += (log(scaled) - z * z - target) * scaled * (_ROOT_PI / 2)
    return signed(target.op("IsInf").where(math.inf, y.equals(1).where(0, z)), 1 - y)


def _erfinv(x: Value) -> Value:
    z = signed(_by_newton(1 - abs(x)), x)
    # `1 - x` dropped the low bits of a small x. One more step brings them back.
    near = (abs(x) < 1e-8).where(x * (_ROOT_PI / 2), z - (_erf(z) - x) * exp(z * z) * (_ROOT_PI / 2))
    return (abs(x) < 0.5).where(near, z)


def _erfcinv(y: Value) -> Value:
    return (abs(1 - y) < 0.5).where(_erfinv(1 - y), _by_newton(y))


def _sin_pi(x: Value) -> Value:
    """Up to its sign."""
    return ((x - x.op("Round")) * math.pi).op("Sin")


def _gammaln(x: Value) -> Value:
    a = (x < 0).where(1 - x, x)
    is_near = a < _SHIFT
    z = is_near.where(a + _SHIFT, a)
    series = _polynomial(1 / (z * z), (b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1))) / z
    steps = is_near.where(log(reduce(Value.__mul__, (a + n for n in range(_SHIFT)))), 0)
    plain = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - steps
    plain = (a.equals(1) | a.equals(2)).where(0, plain)
    return x.op("IsInf").where(
        math.inf, (x < 0).where(math.log(math.pi) - log(abs(_sin_pi(x))) - plain, plain)
    )


def _gamma(x: Value) -> Value:
    whole = x.op("Floor")
    below = x.equals(whole).where(math.nan, 1 + 2 * whole.op("Mod", 2, fmod=1))  # the sign
    return x.equals(0).where(1 / x, exp(_gammaln(x)) * (x < 0).where(below, 1))


def _psi(x: Value) -> Value:
    a = (x < 0).where(1 - x, x)
    z = a + _SHIFT
    series = _polynomial(1 / (z * z), [0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))])
    plain = log(z) - 0.5 / z - series - _total(1 / (a + n) for n in range(_SHIFT))
    cotangent = ((x - x.op("Round")) * math.pi).op("Cos") / _sin_pi(x)
    return (x < 0).where(x.equals(x.op("Round")).where(math.nan, plain - math.pi * cotangent), plain)


def _zeta(s: Value, x: Value) -> Value:
    """By the Euler-Maclaurin formula."""
    z = x + _SHIFT
    terms, rising = [(x + n).op("Pow", -s) for n in range(_SHIFT)], s
    terms += [z.op("Pow", 1 - s) / (s - 1), z.op("Pow", -s) / 2]
    for n, b in enumerate(_BERNOULLI, 1):
        terms.append(b / math.factorial(2 * n) * rising * z.op("Pow", 1 - 2 * n - s))
        rising *= (s + (2 * n - 1)) * (s + 2 * n)
    return _total(terms)


def _gamma_tail(upper: bool, k: Value, x: Value) -> Value:
    """A power series below k + 1, and Legendre's continued fraction above. One loop sums both."""
    is_below, is_huge = x < k + 1, k > _HUGE_SHAPE
    largest = (k <= _HUGE_SHAPE).where(k, 0).reshape([-1]).op("Pad", [0, 1]).reduce("ReduceMax", [0])
    depth = (120 + 9 * sqrt(largest)).cast("int64")

    def step(t: Value, rest: Value) -> tuple[list[Value], list[Value], None]:
        n = (depth - t).cast("float64")
        return [is_below.where((1 + rest) * x / (k + n), n * (k - n) / (x - k + 2 * n + 1 + rest))], [], None

    (rest,) = k.builder.loop(depth, [k.like(0).op("Expand", is_below.op("Shape"))], step)
    part = is_below.where(1 + rest, k / (x - k + 1 + rest)) * exp(k * log(x) - x - _gammaln(k + 1))
    z = ((x / k).op("Pow", 1 / 3) - 1 + 1 / (9 * k)) * 3 * sqrt(k / 2)  # the cube root is normal by then
    result = is_huge.where(
        _erfc(z if upper else -z) / 2, (is_below if upper else ~is_below).where(1 - part, part)
    )
    is_limit = k.equals(0) | k.op("IsInf") | x.equals(0) | x.op("IsInf")
    result = is_limit.where(
        k.equals(x).where(k.like(math.nan), (x < k if upper else x > k).cast("float64")), result
    )
    return ((k >= 0) & (x >= 0)).where(result, math.nan)


def _hankel(order: int) -> list[float]:
    """The coefficients of the expansions in 1 / x."""
    return [1, *np.cumprod([(4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, 20)])]


def _bessel_i(order: int, x: Value) -> Value:
    a, root = abs(x), exp(abs(x) / 2)
    near = a.like(1)
    for k in range(45, 0, -1):  # by ratios: ONNX Runtime drops a term that is zero in float32
        near = 1 + near * (a * a) / (4 * k * (k + order))
    near *= a / 2 if order else 1
    far = _polynomial(-1 / a, _hankel(order)) * root / sqrt(a.at_most(1e4) * (2 * math.pi)) * root
    result = (a < _FAR).where(near, far)
    return signed(result, x) if order else result


def _bessel_j(order: int, x: Value) -> Value:
    """Nearby, Bessel's integral by the midpoint rule, which converges quickly on a periodic integrand."""
    a, sines = abs(x), np.sin((np.arange(24) + 0.5) * (math.pi / 48))
    phases = a.unsqueeze(-1) * a.like(sines)
    near = (phases.op("Sin") * a.like(sines) if order else phases.op("Cos")).op(
        "MatMul", a.like(sines**0 / 24)
    )
    p, q = (_polynomial(-1 / (a * a), _hankel(order)[first::2]) for first in (0, 1))
    sin, cos = a.op("Sin"), a.op("Cos")
    along, across = (sin - cos, -(sin + cos)) if order else (sin + cos, sin - cos)
    far = a.op("IsInf").where(0, (p * along - q / a * across) / (_ROOT_PI * sqrt(a)))
    result = (a < _FAR).where(near, far)
    return signed(result, x) if order else result


def _in_double(formula: Callable[..., Value]) -> Formula:
    return lambda *inputs: formula(*(x.cast("float64") for x in inputs)).cast(inputs[0].dtype)


FORMULAS |= {
    "erf": lambda x: x.op("Erf") if x.dtype == "float32" else _erf(x),
    "erfc": _in_double(_erfc),
    "erfcx": _in_double(_erfcx),
    "erfinv": _in_double(_erfinv),
    "erfcinv": _in_double(_erfcinv),
    "gamma": _in_double(_gamma),
    "gammaln": _in_double(_gammaln),
    "psi": _in_double(_psi),
    "gammainc": _in_double(partial(_gamma_tail, False)),
    "gammaincc": _in_double(partial(_gamma_tail, True)),
    "zeta": _in_double(_zeta),
    "i0": _in_double(partial(_bessel_i, 0)),
    "i1": _in_double(partial(_bessel_i, 1)),
    "j0": _in_double(partial(_bessel_j, 0)),
    "j1": _in_double(partial(_bessel_j, 1)),
}
