"""Every op's gradient against finite differences, on every back end; and what `grad` promises."""

import importlib
import inspect
import pkgutil

import numpy as np
import pytest
import scipy.special

import graphc
import graphc.ops
import graphc.tensor as T
from graphc.graph.op import Op
from graphc.graph.traversal import toposort
from graphc.ops.elemwise import SCALAR_OPS, Elemwise
from graphc.ops.scalar import logaddexp
from graphc.ops.softmax import DenseCrossEntropy, SoftmaxCrossEntropy
from graphc.tensor import nlinalg, slinalg
from graphc.tensor.signal.pool import pool_2d
from tests.fuzz.oracle import as_written
from tests.support import Batch, assert_matches

SMOOTH = (
    "neg abs_ sqr inv sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh "
    "tanh arcsinh arctanh erf erfc copy"
)
ACTIVATIONS = "sigmoid softplus relu elu selu softsign hard_sigmoid softmax logsoftmax"
LABELS, MATRIX, IMAGES = np.array([2, 0, 2]), (3, 4), (2, 2, 5, 4)
SQUARE = (3, 3)


def regular(x):
    return x + np.diag([2.0, 4, 6])


def slope(y, x):
    return T.grad(T.sin(y).sum(), x)


def conv(x, w):
    return T.nnet.conv2d(x, w, border_mode=(1, 0), subsample=(2, 1), filter_dilation=(1, 2))


def normalised(x, gamma, beta):
    y, mean, inverse = T.nnet.bn.batch_normalization_train(x, gamma, beta, "spatial")
    return y + (mean * inverse).sum()


# By family: name -> (function, the shapes of its arguments). Arguments lie in (0.1, 0.9).
CASES = {
    "elementwise": {
        **{name: (getattr(T, name), MATRIX) for name in SMOOTH.split()},
        **{n: (lambda x, n=n: getattr(T.nnet, n)(4 * x - 2), MATRIX) for n in ACTIVATIONS.split()},
        **{
            n: (getattr(T, n), MATRIX, (4,))
            for n in ["add", "sub", "mul", "true_div", "mod", "pow", "maximum", "minimum", "arctan2"]
        },
        "rectify": (lambda x: graphc.nn.ReLU()(x - 0.5), MATRIX),
        "rectify, twice": (lambda x: slope(graphc.nn.ReLU()(x - 0.5), x), MATRIX),
        "logaddexp": (logaddexp, MATRIX, (4,)),
        "arccosh": (lambda x: T.arccosh(x + 1), MATRIX),
        "clip": (lambda x, a, b: T.clip(x, a / 2, b / 2 + 0.5), MATRIX, MATRIX, ()),
        "switch": (lambda a, b: T.switch(a > b, a * b, b), MATRIX, (4,)),
        "steps": (lambda x: x * (T.floor(x * 5) + T.ceil(x) + T.round(x) + T.sgn(x) + x // 0.3), MATRIX),
        "relu's slope": (lambda x: slope(T.nnet.relu(x - 0.5, 0.25), x), MATRIX),
    },
    "special": {
        **{n: (getattr(T, n), (3,)) for n in ["erfinv", "erfcinv", "erfcx", "j0", "j1", "i0", "i1"]},
        **{
            n: (lambda x, n=n: getattr(T, n)(x - [0, 2]), (2,))
            for n in ["gamma", "gammaln", "psi", "tri_gamma"]
        },
        **{n: (getattr(T, n), (3,), (3,)) for n in ["gammainc", "gammaincc"]},
    },
    "linear algebra": {
        "inverse": (lambda x: nlinalg.matrix_inverse(regular(x)), SQUARE),
        "det, twice": (lambda x: slope(nlinalg.det(x), x), SQUARE),
        "det, three times": (lambda x: slope(slope(nlinalg.det(regular(x) / 3), x), x), SQUARE),
        "pinv": (lambda x: nlinalg.pinv(x + np.eye(3, 4)) + nlinalg.pinv(x.T + np.eye(4, 3)).T, MATRIX),
        "solve": (lambda a, b: slinalg.solve(regular(a), b), SQUARE, MATRIX),
        "triangular": (lambda a, b: slinalg.solve_lower_triangular(regular(a), b), SQUARE, (3,)),
        "cholesky": (lambda x: slinalg.Cholesky(lower=False)(regular(x)), SQUARE),
        "cholesky, twice": (lambda x: slope(slinalg.cholesky(regular(x)), x), SQUARE),
        "eigenvectors": (lambda x: nlinalg.eigh(regular(x), "U")[1] ** 2, SQUARE),
        "eigenvalues, twice": (lambda x: slope(nlinalg.eigh(regular(x))[0], x), SQUARE),
        "eigvalsh": (lambda a, b: slinalg.eigvalsh(a, regular(b)), SQUARE, SQUARE),
        "singular values": (lambda x: nlinalg.svd(x)[1] * nlinalg.norm(x, "nuc"), MATRIX),
        "expm": (slinalg.expm, SQUARE),
    },
    "shapes": {
        "dimshuffle": (lambda x: x.dimshuffle(1, "x", 0), MATRIX),
        "reshape": (lambda x: x.reshape((2, -1, 1)), MATRIX),
        "sum's gradient": (lambda x: slope(x.sum(0), x), MATRIX),
        "alloc": (lambda x: T.alloc(x, 2, 3, 4), (4,)),
        "alloc, twice": (lambda x: slope(T.alloc(x, 2, 3, 4), x), (1, 4)),
        "a loop's invariant": (lambda x: graphc.map(lambda row: row * x[0], x)[0], MATRIX),
        "rebroadcast": (lambda x, y: T.addbroadcast(x, 0) * y, (1, 4), MATRIX),
        "join": (lambda a, b: T.concatenate([a, b, a], 1), MATRIX, (3, 2)),
        "arange": (lambda a, b: T.arange(a, a + b * 3.5, b), (), ()),
        "slice": (lambda x: x[::-2, 1], MATRIX),
        "set slice": (lambda x, y: T.set_subtensor(x[1:, ::2], y), MATRIX, (2,)),
        "inc slice": (lambda x, y: T.inc_subtensor(x[1], y), MATRIX, (4,)),
        "gather": (lambda x: x[:, LABELS], MATRIX),
        "set rows": (lambda x, y: T.set_subtensor(x[LABELS[:2]], y), MATRIX, (2, 4)),
        "inc rows": (lambda x, y: T.inc_subtensor(x[LABELS], y), MATRIX, MATRIX),
        **{
            n: (lambda x, n=n: getattr(T, n)(x, (0, 2)), (2, 3, 2))
            for n in ["sum", "prod", "max", "min", "std", "logsumexp"]
        },
    },
    "ordering and passing": {
        "sort": (lambda x: T.sort(x, 0), MATRIX),
        "cumsum": (lambda x: x.cumsum(1), MATRIX),
        "cumprod": (lambda x: x.cumprod(0), MATRIX),
        "cumprod, twice": (lambda x: slope(x.cumprod(1), x), MATRIX),
        "assert": (lambda x: T.Assert()(x, x.min() > 0), MATRIX),
        "recomputed": (graphc.recompute(lambda x: T.sin(x) * x), MATRIX),
        "recomputed, twice": (lambda x: slope(graphc.recompute(lambda y: T.sin(y) * y)(x), x), MATRIX),
        "subgraph": (lambda x: graphc.OpFromGraph([x], [T.sin(x)])(x), MATRIX),
    },
    "networks": {
        "dot": (T.dot, MATRIX, (4, 2)),
        "batched dot": (T.batched_dot, (2, 3, 2), (2, 2, 2)),
        "conv": (conv, IMAGES, (3, 2, 3, 2)),
        "conv's input gradient": (lambda x, w: slope(conv(x, w), x), IMAGES, (3, 2, 3, 2)),
        "conv's weight gradient": (lambda x, w: slope(conv(x, w), w), IMAGES, (3, 2, 3, 2)),
    },
    "normalisation": {
        "batch": (normalised, (3, 2, 2), (2,), (2,)),
        "batch, twice": (lambda x, g, b: slope(normalised(x, g, b), x), (3, 2, 2), (2,), (2,)),
    },
    "pooling": {
        "max": (lambda x: pool_2d(x, (3, 2), True, (2, 1), (1, 1)), IMAGES),
        "first max, three times": (lambda x: slope(slope(graphc.nn.MaxPool2d(3, 2, 1)(x), x), x), IMAGES),
        "max, twice": (lambda x: slope(pool_2d(x, (3, 2), False, (2, 1)), x), IMAGES),
        "max, three times": (lambda x: slope(slope(pool_2d(x, (2, 2)), x), x), IMAGES),
        "average": (lambda x: pool_2d(x, (3, 2), True, (2, 1), (1, 1), "average_exc_pad"), IMAGES),
        "average, twice": (lambda x: slope(pool_2d(x, (2, 3), mode="average_inc_pad"), x), IMAGES),
    },
    "losses": {
        "picked": (lambda p: T.nnet.categorical_crossentropy(p, LABELS), MATRIX),
        "fused": (lambda x: T.nnet.categorical_crossentropy(T.nnet.softmax(x), LABELS), MATRIX),
        "fused, twice": (lambda x: slope(SoftmaxCrossEntropy(True)(x, T.constant(LABELS[:2])), x), MATRIX),
        "dense": (lambda x, t: T.nnet.categorical_crossentropy(T.nnet.softmax(x), t), MATRIX, MATRIX),
        "dense, twice": (lambda x, t: slope(DenseCrossEntropy()(x, t), x), MATRIX, MATRIX),
        "binary": (T.nnet.sigmoid_binary_crossentropy, MATRIX, MATRIX),
        "ctc": (lambda x: T.nnet.ctc_loss(x, [[1, 1], [2, -1]], [4, 3]), (4, 2, 3)),
    },
}


def finite_differences(inputs, output, values, weights, step=1e-6):
    """Of `sum(output * weights)`, on the graph as written."""
    slopes = [np.zeros_like(value) for value in values]
    for value, result in zip(values, slopes, strict=True):
        for cell in np.ndindex(value.shape):
            middle, sides = value[cell], []
            for shift in (step, -step):
                value[cell] = middle + shift
                sides.append(as_written(inputs, [output], values)[0].copy())
            value[cell] = middle
            result[cell] = ((sides[0] - sides[1]) * weights).sum() / (2 * step)
    return slopes


@pytest.mark.parametrize("family", CASES)
def test_gradients_match_finite_differences(device, rng, family):
    batch = Batch()
    for name, (function, *shapes) in CASES[family].items():
        values = [np.array(rng.uniform(0.1, 0.9, shape)) for shape in shapes]
        inputs = [batch.input(value) for value in values]
        output = function(*inputs)
        weights = rng.normal(size=as_written(inputs, [output], values)[0].shape)
        gradients = T.grad((output * batch.input(weights)).sum(), inputs)
        for gradient, expected in zip(
            gradients, finite_differences(inputs, output, values, weights), strict=True
        ):
            batch.expect(gradient, expected, name, tolerance=1e-6)
    batch.run(device)


def test_those_cases_reach_every_op_that_has_a_gradient():
    def rule(op):
        return op.function if isinstance(op, Elemwise) else type(op).grad

    modules = [
        importlib.import_module(f"graphc.ops.{m.name}") for m in pkgutil.iter_modules(graphc.ops.__path__)
    ]
    classes = [
        c for module in modules for c in vars(module).values() if inspect.isclass(c) and issubclass(c, Op)
    ]
    # Markers, casts and users' ops have no slope of their own to find; they have other tests.
    exact = {
        c.grad
        for c in classes
        if "markers" not in c.__module__
        and c.__name__ not in ("Op", "Elemwise", "Cast", "Performed", "Templated")
    }
    wanted = exact - {Op.grad} | {name for name, op in SCALAR_OPS.items() if op.slopes}
    outputs = [
        function(*(T.TensorType("float64", [False] * len(shape))() for shape in shapes))
        for family in CASES.values()
        for function, *shapes in family.values()
    ]
    assert wanted - {rule(node.op) for node in toposort(outputs)} == set()


def test_a_cast_between_floats_passes_the_gradient():
    x = T.dvector("x")
    assert_matches(T.grad((x.astype("float32") ** 2).sum(), x).eval({x: [1.5, -2]}), [3, -4])


def test_stabilising_does_not_reach_across_a_variable_that_was_asked_for():
    x = T.dmatrix("x")
    p = T.nnet.softmax(x)
    cost, values = T.log(p)[:, 0].sum(), {x: np.log([[0.25, 0.75]])}
    by_p, by_x = T.grad(cost, [p, x])
    assert_matches(by_p.eval(values), [[4, 0]])
    assert_matches(by_x.eval(values), [[0.75, -0.75]])
    assert_matches(T.grad(cost + x.sum(), x, consider_constant=[p]).eval(values), [[1, 1]])


def test_logarithms_stay_finite_through_reshapes_and_indexing(device):
    batch, value = Batch(), np.array([[900.0, -900], [-800, 800]])
    x, moves = batch.input(value), [lambda y: y.reshape((1, 4)), lambda y: y.T[::-1], lambda y: y[[1, 0, 1]]]
    top = value.max(1, keepdims=True)
    forms = {  # the argument of log; then the logarithm, and its slopes as a function of the output's
        "softmax": (T.nnet.softmax(x), value - top, lambda g: g - (value == top) * g.sum(1, keepdims=True)),
        "by hand": (
            T.exp(x) / T.exp(x).sum(1, keepdims=True),
            value - top,
            lambda g: g - (value == top) * g.sum(1, keepdims=True),
        ),
        "sigmoid": (T.nnet.sigmoid(x), np.minimum(value, 0), lambda g: g * (value < 0)),
        "1 - sigmoid": (1 - T.nnet.sigmoid(x), -np.maximum(value, 0), lambda g: -g * (value > 0)),
        "softplus": (1 + T.exp(x), np.maximum(value, 0), lambda g: g * (value > 0)),
        "sum of exp": (T.exp(x.dimshuffle(0, 1, "x")).sum(2), value, lambda g: g),
    }
    for name, (argument, logarithm, slopes) in forms.items():
        for move in moves:
            uses = np.bincount(move(np.arange(4).reshape(2, 2)).ravel()).reshape(2, 2)
            batch.expect(y := T.log(move(argument)), move(logarithm), name)
            batch.expect(T.grad(y.sum(), x), slopes(uses), name)
    batch.run(device)


def test_the_side_that_a_switch_does_not_take_adds_nothing_to_a_gradient(device):
    batch = Batch()
    x = batch.input([0.0, -4, 1000])
    root = T.sqrt(x)
    for y, expected in [
        (T.switch(x > 0, T.log(x), 0), [0, 0, 1e-3]),
        (T.switch(T.eq(x, 0), 0, 1 / x), [0, -1 / 16, -1e-6]),
        (T.switch(x > 0, root * root + root**4, x), [1, 1, 2001]),
        (T.switch(x < 1, T.switch(x < 0, T.log(-x), T.exp(x)), x), [1, -0.25, 1]),
        (x**0, [0, 0, 0]),
        (2 / (1 + T.exp(x)), [-0.5, -2 * np.exp(-4) / (1 + np.exp(-4)) ** 2, 0]),
    ]:
        batch.expect(T.grad(y.sum(), x), expected)
    batch.run(device)


def test_asking_for_an_intermediates_gradient_leaves_the_inputs_finite():
    x = T.dmatrix("x")
    p = T.nnet.softmax(x)
    assert_matches(T.grad(-T.log(p)[0, 1], [x, p])[0].eval({x: [[1000, 0]]}), [[1, -1]])


def test_a_gradient_is_built_on_the_users_own_variables():
    x = T.dmatrix("x")
    h = T.tanh(T.log(T.nnet.softmax(x)))
    gradient = T.grad((h**3).sum(), h)
    assert_matches(gradient.eval({h: [[2.0, 3.0]]}), [[12, 27]])
    assert_matches(T.grad(gradient.sum(), h).eval({h: [[2.0, 3.0]]}), [[12, 18]])


def test_a_known_gradient_replaces_the_derived_one_but_lop_adds_its_terms():
    x, v = T.dvectors("x", "v")
    z, values = x * 2, {x: [3], v: [5]}
    assert_matches(T.grad((z**2).sum(), x, known_grads={z: v}).eval(values), [10])
    assert_matches(T.Lop([z, z**2], x, [v, v]).eval(values), [10 + 5 * 24])


def test_rop_ignores_what_steers_a_gradient():
    x, v = T.dvectors("x", "v")
    products = graphc.scan(T.mul, graphc.gradient.grad_scale(x, 9), T.ones(()), truncate_gradient=1)[0]
    assert_matches(T.Rop(products, x, v).eval({x: [2, 3], v: [1, 10]}), [1, 23])


def test_a_gradient_has_the_dtype_of_the_step_before_it():
    a, n = T.fscalar("a"), T.lscalar("n")
    assert T.grad(a * 2 + n, a).dtype == "float32"


def test_logarithms_of_added_exponentials_and_of_erfc_stay_finite(device):
    batch = Batch()
    a, b = batch.input([900.0, -900, 5]), batch.input([900.0, -np.inf, -900])
    total = T.log(T.exp(a) + T.exp(b))
    batch.expect(total, [900 + np.log(2), -900, 5])
    batch.expect(T.grad(total.sum(), a), [0.5, 1, 1])
    batch.expect(T.log(T.erfc(a)), np.log(2) + scipy.special.log_ndtr(-np.sqrt(2) * batch.values[0]))
    batch.run(device)
