"""Elementwise kernels against NumPy and SciPy, on ordinary and on awkward values."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.special

import graphc
import graphc.tensor as T
from graphc.graph.types import DTYPES, INTEGERS
from tests.support import Batch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

AWKWARD = [0.0, -0.0, 1e-30, -1e-30, 0.3, -0.7, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 7.25, 30, -90, 1e4]
AWKWARD += [np.inf, -np.inf, np.nan]
LIKE_NUMPY = (
    "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh "
    "arccosh arctanh floor ceil trunc isnan isinf square deg2rad rad2deg round"
)
UNARY = {
    **{getattr(T, name): getattr(np, name) for name in LIKE_NUMPY.split()},
    T.abs_: np.abs,
    T.neg: np.negative,
    T.sgn: np.sign,
    T.inv: np.reciprocal,
    T.erf: scipy.special.erf,
    T.erfc: scipy.special.erfc,
    T.nnet.sigmoid: scipy.special.expit,
    T.nnet.softplus: lambda x: -scipy.special.log_expit(-x),
    T.nnet.relu: lambda x: np.where(x < 0, 0, x),
}
BINARY = {
    T.add: np.add,
    T.sub: np.subtract,
    T.mul: np.multiply,
    T.int_div: np.floor_divide,
    T.mod: np.mod,
    T.maximum: np.maximum,
    T.minimum: np.minimum,
    T.lt: np.less,
    T.le: np.less_equal,
    T.gt: np.greater,
    T.ge: np.greater_equal,
    T.eq: np.equal,
    T.neq: np.not_equal,
}


def pairs(batch, values):
    a, b = values[:, None], values[None, :]
    return a, b, batch.input(a, (False, True)), batch.input(b, (True, False))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_functions(device, dtype):
    batch, values = Batch(), np.array(AWKWARD, dtype)
    x = batch.input(values)
    for ours, theirs in UNARY.items():
        batch.expect(ours(x), theirs(values), theirs)
    a, b, u, v = pairs(batch, values)
    for ours, theirs in {**BINARY, T.true_div: np.divide, T.pow: np.power, T.arctan2: np.arctan2}.items():
        batch.expect(ours(u, v), theirs(a, b), theirs)
    batch.expect(T.switch(u, v, 3), np.where(a, b, 3))
    batch.run(device)


def test_integer_arithmetic_wraps_and_never_traps(device):
    batch = Batch()
    for dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = np.array([0, 1, 2, 7, 100, high, high - 1, low] + ([-1, -2, -7] if low else []), dtype)
        a, b, u, v = pairs(batch, values)
        for ours, theirs in {
            **BINARY,
            T.and_: np.bitwise_and,
            T.or_: np.bitwise_or,
            T.xor: np.bitwise_xor,
        }.items():
            batch.expect(ours(u, v), theirs(a, b), (dtype, theirs))
        for ours, expected in [
            (-u, -a),
            (abs(u), abs(a)),
            (~u, ~a),
            (T.sgn(u), np.sign(a)),
            (u ** a.dtype.type(5), a**5),
        ]:
            batch.expect(ours, expected, (dtype, ours))
    batch.expect(batch.input([1, -1, -1, 2, 0]) ** batch.input([-3, -3, -2, -1, 0]), [1, -1, 1, 0, 1])
    batch.run(device)


def test_casts_between_every_pair_of_dtypes(device):
    batch = Batch()
    for source in DTYPES:
        values = np.array([0, 1, 2.7, 100, 127.9]).astype(source)
        x = batch.input(values)
        for target in DTYPES:
            batch.expect(x.astype(target), values.astype(target), (source, target))
    batch.expect(batch.input([-1.5, 300.0]).astype("uint8"), [255, 44])
    batch.run(device)


def test_constants_keep_their_exact_values(device):
    batch = Batch()
    extremes = [
        np.int64(-(2**63)),
        np.uint64(2**64 - 1),
        np.int32(-(2**31)),
        np.float32(1e-45),
        np.float64(-np.inf),
    ]
    for value in [*extremes, np.float32(0.1), np.float64(1 / 3), np.float32(-3e38), np.True_]:
        batch.expect(T.eq(batch.input([value, value * 0]), value), [True, False], value)
    batch.run(device)


def test_inputs_in_any_memory_layout(device, rng):
    x = T.dmatrix()
    f, base = graphc.function([x], x * 2, device=device), rng.normal(size=(3, 4))
    unaligned = np.zeros(base.nbytes + 1, "uint8")[1:].view("float64").reshape(3, 4)
    unaligned[...] = base
    gapped, backwards = np.repeat(base, 2, 1)[:, ::2], base[::-1].copy()[::-1]
    for value in [np.asfortranarray(base), gapped, backwards, base.astype(">f8"), unaligned, base.tolist()]:
        np.testing.assert_array_equal(f(value), base * 2)


def test_elementwise_functions_pickle_and_show_their_names():
    """A model often keeps its activation as an attribute."""
    exported = [getattr(module, name) for module in (T, T.nnet) for name in module.__all__]
    lifted = [f for f in exported if inspect.isfunction(f) and f.__code__ is T.tanh.__code__]
    assert {T.abs_, T.true_div, T.psi, T.nnet.sigmoid} <= set(lifted)
    assert pickle.loads(pickle.dumps(lifted)) == lifted
    assert (T.arctan2.__name__, str(inspect.signature(T.arctan2))) == ("arctan2", "(x, y, /)")
