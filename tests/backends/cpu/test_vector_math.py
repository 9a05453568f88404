"""The CPU's own elementary functions, against NumPy's long double and mpmath."""

import mpmath
import numpy as np
import pytest
import scipy.special

import graphc
import graphc.tensor as T

UNARY = ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"]
UNARY += [arc + name + h for arc in ("", "arc") for name in ("sin", "cos", "tan") for h in ("", "h")]
SPECIAL = [0, 0.5, 1, 2, 3, 0.3, 1.5, 1e-42, 1e-310, 2.0**24 + 2, 2.0**53, 1e30, np.inf, np.nan]
floats = pytest.mark.parametrize("dtype", ["float32", "float64"])


def special(dtype):
    return np.array([*SPECIAL, *np.negative(SPECIAL)], dtype)


def samples(dtype, rng):
    """Every scale, the ranges where results are neither tiny nor huge, and the ends of those."""
    bits = rng.integers(0, 2 ** (8 * np.dtype(dtype).itemsize), 200_000, f"u{np.dtype(dtype).itemsize}")
    moderate = [rng.uniform(-reach, reach, 50_000) for reach in (1, 4, 30, 110, 760, 2**20)]
    near_one = 1 + rng.choice([-1, 1], 20_000) * 2 ** rng.uniform(-53, 0, 20_000)
    quadrants = rng.integers(1, 600_000, 50_000) * np.longdouble(np.pi) / 2
    return np.concatenate([*moderate, near_one, quadrants, bits.view(dtype), special(dtype)], dtype=dtype)


def exactly(name, x):
    if name not in ("erf", "erfc"):
        return getattr(np, name)(x.astype("longdouble"))
    exact = getattr(scipy.special, name)(x.astype("float64")).astype("longdouble")
    if x.dtype == "float64":
        with mpmath.workdps(25):
            for n in np.flatnonzero((abs(x) > 1e-300) & (abs(x) < 28)):
                exact[n] = np.longdouble(str(getattr(mpmath, name)(x[n])))
    return exact


def assert_within_four_ulp(got, exact, *arguments):
    rounded = exact.astype(got.dtype)
    finite, zero = np.isfinite(rounded), exact == 0
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(exact[zero]))
    ulps = np.where(finite, abs(got - exact) / np.spacing(abs(rounded)), 0)
    assert ulps.max() <= 4, (ulps.max(), [x[ulps.argmax()] for x in arguments])


@floats
@pytest.mark.parametrize("name", UNARY)
@np.errstate(all="ignore")
def test_a_function_is_within_four_ulp(name, dtype, rng):
    values, x = samples(dtype, rng), T.vector(dtype=dtype)
    if name in ("erf", "erfc") and dtype == "float64":
        values = np.concatenate([values[::80], special(dtype)])
    got = graphc.function([x], getattr(T, name)(x), device="cpu")(values)
    assert_within_four_ulp(got, exactly(name, values), values)


@floats
@np.errstate(all="ignore")
def test_what_is_built_on_the_exponential_of_a_negative_number(dtype, rng):
    values, x = samples(dtype, rng), T.vector(dtype=dtype)
    sigmoid, softplus = graphc.function([x], [T.nnet.sigmoid(x), T.nnet.softplus(x)], device="cpu")(values)
    wide = values.astype("longdouble")
    assert_within_four_ulp(sigmoid, scipy.special.expit(wide), values)
    assert_within_four_ulp(softplus, np.logaddexp(0, wide), values)


@floats
@np.errstate(all="ignore")
def test_remainders_and_floored_quotients_are_numpys(dtype, rng):
    x, y = T.vector(dtype=dtype), T.vector(dtype=dtype)
    f = graphc.function([x, y], [x % y, x // y], device="cpu")
    divisors = rng.uniform(-3, 3, 50_000).astype(dtype)
    nearly_whole = np.nextafter(divisors * rng.integers(-999, 999, 50_000).astype(dtype), divisors)
    grid = [each.ravel() for each in np.meshgrid(special(dtype), special(dtype))]
    for a, b in ((nearly_whole, divisors), (every := samples(dtype, rng), rng.permutation(every)), grid):
        remainder, quotient = f(a, b)
        np.testing.assert_array_equal(remainder, a % b)
        np.testing.assert_array_equal(np.signbit(remainder[remainder == 0]), np.signbit(b[remainder == 0]))
        moderate = ~(abs(a / b) > 2**20)  # from there on, NumPy's own rounding differs
        np.testing.assert_array_equal(quotient[moderate], (a // b)[moderate])


@np.errstate(all="ignore")
def test_the_logarithm_of_gamma_in_float32(rng):
    values, x = abs(samples("float32", rng)), T.fvector()
    got = graphc.function([x], T.gammaln(x), device="cpu")(values)
    assert_within_four_ulp(got, scipy.special.gammaln(values.astype("float64")), values)


@floats
@pytest.mark.parametrize("name", ["power", "arctan2"])
@np.errstate(all="ignore")
def test_a_function_of_two_is_within_four_ulp(name, dtype, rng):
    first, x, y = samples(dtype, rng), T.vector(dtype=dtype), T.vector(dtype=dtype)
    reach = np.log(np.finfo(dtype).max) * rng.uniform(-1.2, 1.05, len(first)) / np.log(abs(first))
    grid = [each.ravel() for each in np.meshgrid(special(dtype), special(dtype))]
    a = np.concatenate([first, abs(first), first, grid[0]])
    b = np.concatenate([rng.permutation(first), reach, np.rint(reach), grid[1]], dtype=dtype)
    a, b = a + -0.0, b + -0.0  # libm's pow tells a signalling NaN from a quiet one
    got = graphc.function([x, y], getattr(T, name)(x, y), device="cpu")(a, b)
    assert_within_four_ulp(got, getattr(np, name)(a.astype("longdouble"), b.astype("longdouble")), a, b)


@floats
@np.errstate(all="ignore")
def test_the_powers_that_are_rewritten(dtype, rng):
    values, x, exponents = samples(dtype, rng), T.vector(dtype=dtype), np.array([-0.5, -2, 4], dtype)
    results = graphc.function([x], [x**p for p in exponents], device="cpu")(values)
    for got, p in zip(results, exponents, strict=True):
        assert_within_four_ulp(got, values.astype("longdouble") ** np.longdouble(p), values)


@floats
def test_what_is_exact_in_libm_is_exact(dtype):
    x, n = T.vector(dtype=dtype), np.arange(11, dtype=dtype)
    outputs = [T.log10(10**x), T.log2(T.exp2(-x)), 10**x, (-3) ** x, (x * x) ** np.array(1.5, dtype)]
    expected = [n, -n, *(np.array(a) ** np.array(b, int) for a, b in ((10, n), (-3, n), (n.astype(int), 3)))]
    for got, wanted in zip(graphc.function([x], outputs, device="cpu")(n), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@floats
def test_a_far_angle_changes_no_other_result_and_no_update_is_made_twice(dtype, rng):
    near = rng.uniform(-9, 9, 1000).astype(dtype)
    mixed = np.where(np.arange(1000) == 500, 1e30, near).astype(dtype)
    state, x = graphc.shared(mixed), T.vector(dtype=dtype)
    f = graphc.function([x], T.sin(x), device="cpu")
    graphc.function([], updates={state: T.sin(state)}, device="cpu")()
    np.testing.assert_array_equal(np.delete(f(mixed), 500), np.delete(f(near), 500))
    np.testing.assert_array_equal(state.get_value(), f(mixed))
