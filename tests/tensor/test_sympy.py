import numpy as np
import pytest
import sympy as s
from sympy.abc import x, y

import graphc
import graphc.tensor as T
from tests.support import Batch, assert_matches

NAMES = """exp log sin cos tan sec csc cot sinh cosh tanh sech csch coth asin acos atan acot asinh atanh asech
acsch sqrt cbrt floor ceiling sign Abs erf erfc erfinv gamma loggamma digamma factorial sinc"""
EXPRESSIONS = [
    *(getattr(s, name)(x) for name in NAMES.split()),
    s.pi * x**2 / (3 * y) - s.Rational(1, 3) + 2**x + s.E,
    1 / (x * y) + x ** (-s.S.Half) + s.atan2(y, x) + s.Mod(y, x) + s.acosh(1 + x),
    s.Max(x, y, 0.5) - s.Min(x, y),
    s.Piecewise((x, (y > 1) & (x < 0.5)), (2, (y < 0) | ~(x > 0.2)), (x * y, True)),
    s.Heaviside(y) + s.besselj(1, y) + s.besseli(0, y),
    s.Derivative(s.sin(x * y) ** 2, x) + s.Integral(x * y, x),
]


def test_values_and_gradients_are_sympys(device):
    batch, points = Batch(), [(0.1, -1.5), (0.3, 2.0), (0.7, 0.25)]
    a, b = (batch.input(np.array(side)) for side in zip(*points, strict=True))

    def values(expression):
        return [float(expression.doit().subs({x: p, y: q})) for p, q in points]

    for expression in EXPRESSIONS:
        batch.expect(graphc.from_sympy(expression, [x, y])(a, b), values(expression), expression)
    smooth = s.exp(-(x**2)) * s.log(1 + y**2) / s.cosh(x * y)
    batch.expect(T.grad(graphc.from_sympy(smooth)(y=b, x=a).sum(), b), values(smooth.diff(y)))
    batch.run(device)


def test_it_keeps_float32_broadcasts_and_fuses():
    a, b = T.fmatrix("a"), T.ivector("b")
    result = graphc.from_sympy(s.tanh(0.1 * x + y / 3) * s.Symbol("z") + s.pi)(a, b, 0.7)
    f = graphc.function([a, b], result)
    assert result.dtype == "float32" and len(f.plan((2, 3), (3,), target="cpu").steps) == 1
    assert_matches(
        f(np.ones((2, 2), "float32"), [1, 2]), [np.tanh(0.1 + np.array([1, 2]) / 3) * 0.7 + np.pi] * 2
    )


def test_the_stability_rules_apply_and_a_case_left_open_is_nan():
    a = T.dvector("a")
    results = [graphc.from_sympy(e)(a) for e in (s.log(1 + s.exp(x)), s.Piecewise((x, x < 0)), x > 0)]
    softplus, partial, test = graphc.function([a], results)([1000, -1000])
    assert softplus.tolist() == [1000, 0] and test.tolist() == [True, False]
    assert_matches(partial, [np.nan, -1000])
    assert T.grad(graphc.from_sympy(1 / (1 + s.exp(-x)))(a).sum(), a).eval({a: [-1000, 0]}).tolist() == [
        0,
        0.25,
    ]


def test_a_constant_expression_takes_its_arguments_shape():
    a = T.dvector("a")
    assert graphc.from_sympy((3 * x).diff(x), [x])(a).eval({a: [1, 2]}).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([s.LambertW(x) + 1], r"no elementwise function for SymPy's LambertW, in `LambertW\(x\)`"),
        ([s.Function("exp")(x)], "no elementwise function"),
        ([x + s.I], "`I` is not a real number"),
        ([x + y, [x]], "also has `y`"),
        (["x + 1"], "needs a scalar SymPy expression"),
    ],
)
def test_what_cannot_be_converted_is_named(arguments, message):
    with pytest.raises(graphc.GraphTypeError, match=message):
        graphc.from_sympy(*arguments)
