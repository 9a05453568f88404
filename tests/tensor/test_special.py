"""Special functions against SciPy, by relative error, over their whole domains."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import graphc
import graphc.tensor as T

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SCALES = np.concatenate([np.geomspace(1e-300, 1e300, 41), np.geomspace(1e-8, 1e4, 150), [26.5, 171.5, 713]])
EDGES = [0.0, -0.0, 1, -1, 2, -2, -7, 25, -25, np.inf, -np.inf, np.nan]
VALUES = np.concatenate([EDGES, SCALES, -SCALES, np.linspace(-30.01, 30.02, 300), 1 - SCALES, 2 - SCALES])


def bessel_i(scaled):
    """SciPy's own overflows early, and is NaN at infinity."""

    def reference(x):
        x = np.clip(x, -1e3, 1e3)
        return np.exp(abs(x) / 2) * scaled(x) * np.exp(abs(x) / 2)

    return reference


def tri_gamma(x):
    """SciPy takes a step per unit below zero, so far out there is only the reflection formula."""
    near = scipy.special.polygamma(1, np.where(x < -100, 1 - x, x))
    return np.where(x < -100, (np.pi / np.sin(np.pi * (x - np.rint(x)))) ** 2 - near, near)


# name -> (reference, the size below which an error counts as absolute, since the function has roots)
FUNCTIONS = {
    "erfinv": (scipy.special.erfinv, 0),
    "erfcinv": (scipy.special.erfcinv, 0),
    "erfcx": (scipy.special.erfcx, 0),
    "gamma": (scipy.special.gamma, 0),
    "gammaln": (lambda x: np.where(x == -np.inf, np.inf, scipy.special.gammaln(x)), 1),
    "psi": (scipy.special.psi, 1),
    "tri_gamma": (tri_gamma, 0),
    "j0": (lambda x: np.where(abs(x) > 1e15, 0, scipy.special.jv(0, x)), 1),
    "j1": (lambda x: np.where(abs(x) > 1e15, 0, scipy.special.jv(1, x)), 1),
    "i0": (bessel_i(scipy.special.i0e), 0),
    "i1": (bessel_i(scipy.special.i1e), 0),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-11)])
def test_functions_of_one_argument(device, dtype, tolerance):
    x, values = T.vector(dtype=dtype), VALUES.astype(dtype)
    results = graphc.function([x], [getattr(T, name)(x) for name in FUNCTIONS], device=device)(values)
    for got, (name, (reference, floor)) in zip(results, FUNCTIONS.items(), strict=True):
        expected = reference(values.astype("float64")).astype(dtype)
        assert got.dtype == dtype
        atol = floor * tolerance + np.finfo(dtype).tiny
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=atol, err_msg=name)


def test_incomplete_gamma_functions(device):
    k, x = T.dmatrices("kx")
    outputs = [T.gammainc(k, x), T.gammaincc(k, x), T.chi2sf(x, k), T.gammal(k, x), T.gammau(k, x)]
    f = graphc.function([k, x], outputs, device=device)
    steps = [-1, 0, 1e-3, 0.1, 0.5, 1, 1.01, 1.2, 2, 3.5, 10, 12, 50, 140, 990, 1e3, 1002, np.inf, np.nan]
    a, b = np.meshgrid(steps, steps)
    lower, upper, survival, whole_lower, whole_upper = f(a, b)
    np.testing.assert_allclose(lower, scipy.special.gammainc(a, b), rtol=1e-10, atol=1e-300)
    np.testing.assert_allclose(upper, scipy.special.gammaincc(a, b), rtol=1e-10, atol=1e-300)
    fair = (a > 0) & (a < 170)
    np.testing.assert_allclose(survival[fair], scipy.stats.chi2.sf(b, a)[fair], rtol=1e-10, atol=1e-300)
    for got, share in [(whole_lower, lower), (whole_upper, upper)]:
        np.testing.assert_allclose(got[fair], (share * scipy.special.gamma(a))[fair], rtol=1e-10)
    a, z = np.meshgrid([1e4, 9e5, 2e6, 1e12], [-3, -0.1, 0, 0.1, 3])
    b = a + z * np.sqrt(a)
    np.testing.assert_allclose(f(a, b)[0], scipy.special.gammainc(a, b), atol=1e-8, rtol=0)


def test_slopes_at_removable_singularities():
    x = T.dscalar()
    slopes = [T.grad(y, x) for y in (T.j1(x), T.i1(x), T.gammainc(1.0, x))]
    assert graphc.function([x], slopes)(0.0) == [0.5, 0.5, 1]
