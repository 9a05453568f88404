"""Reductions and softmax, at sizes on both sides of where kernels change their ways."""

import itertools

import numpy as np
import pytest
import scipy.special

import graphc
import graphc.tensor as T
from tests.support import Batch, assert_matches


@pytest.mark.sanitize
def test_every_choice_of_axes(device, rng):
    batch, values = Batch(), rng.normal(size=(3, 5, 2, 19))
    x = batch.input(values)
    for axes in itertools.chain.from_iterable(itertools.combinations(range(4), n) for n in range(5)):
        batch.expect(x.sum(axes), values.sum(axes), axes)
        batch.expect((x.T * 2).max(axes), (values.T * 2).max(axes), axes)
    for axis in (None, 0, 1, 3):
        for name in ("prod", "min", "argmax", "argmin", "var"):
            batch.expect(getattr(x, name)(axis), getattr(values, name)(axis), (name, axis))
        batch.expect((x > -2).all(axis), (values > -2).all(axis))
        batch.expect((x > 2).any(axis), (values > 2).any(axis))
        batch.expect(T.logsumexp(x * 500, axis), scipy.special.logsumexp(values * 500, axis))
    batch.run(device)


@pytest.mark.parametrize("shape", [(3, 15), (33, 17), (65, 1025), (2, 70001), (9001, 67)])
def test_short_long_and_split_sums(device, rng, shape):
    batch, values = Batch(), rng.normal(size=shape).astype("float32")
    x, small = batch.input(values), (values * 40).clip(-127, 127).astype("int8")
    n = batch.input(small)
    for axis in (None, 0, 1):
        batch.expect(x.sum(axis), values.sum(axis, "float64"), axis)
        batch.expect(x.max(axis), values.max(axis), axis)
        batch.expect(n.sum(axis), small.sum(axis), axis)
        batch.expect(n.min(axis), small.min(axis), axis)
    batch.run(device)


def test_nan_wins_and_the_first_tie_is_chosen(device):
    batch = Batch()
    values = np.array([[1, 3, 3, 2] * 10, [0, np.nan, 5, np.nan] * 10, [-np.inf] * 40])
    x = batch.input(values)
    for name, axis in itertools.product(("max", "min", "argmax", "argmin"), (None, 0, 1)):
        batch.expect(getattr(x, name)(axis), getattr(values, name)(axis), (name, axis))
    batch.expect(batch.input(np.array([5, -128, 7], "int8")).argmin(), 1)
    batch.run(device)


@pytest.mark.sanitize
def test_softmax_and_its_logarithm_at_huge_logits(device, rng):
    batch = Batch()
    for columns in (1, 15, 16, 33, 1025):
        logits = rng.normal(scale=1e3, size=(5, columns)).astype("float32")
        x, exact = batch.input(logits), scipy.special.log_softmax(logits.astype("float64"), 1)
        batch.expect(T.nnet.softmax(x), np.exp(exact), columns)
        batch.expect(T.log(T.nnet.softmax(x)), exact, columns)
        batch.expect(T.nnet.softmax(x.T, axis=0), np.exp(exact).T, columns)
        batch.expect(
            T.grad(T.log(T.nnet.softmax(x))[:, 0].sum(), x), (np.arange(columns) == 0) - np.exp(exact)
        )
    batch.run(device)


CROSS_ENTROPIES = {
    "labels": lambda p, y, onehot: T.nnet.categorical_crossentropy(p, y),
    "distributions": lambda p, y, onehot: T.nnet.categorical_crossentropy(p, onehot),
    "log then index": lambda p, y, onehot: -T.log(p)[T.arange(y.shape[0]), y],
    "index then log": lambda p, y, onehot: -T.log(p[T.arange(p.shape[0]), y]),
}


@pytest.mark.parametrize("spelling", CROSS_ENTROPIES)
def test_cross_entropy_and_its_gradient_are_one_finite_kernel(device, rng, spelling):
    x, y, onehot = T.fmatrix("x"), T.ivector("y"), T.fmatrix("onehot")
    costs = CROSS_ENTROPIES[spelling](T.nnet.softmax(x), y, onehot)
    f = graphc.function(
        [x, y, onehot], [costs, T.grad(costs.mean(), x)], device=device, on_unused_input="ignore"
    )
    logits, labels = (
        rng.normal(scale=300, size=(37, 10)).astype("float32"),
        rng.integers(10, size=37, dtype="int32"),
    )
    targets = np.eye(10, dtype="float32")[labels]
    exact = scipy.special.log_softmax(logits.astype("float64"), 1)
    got = f(logits, labels, targets)
    assert_matches(got[0], -exact[np.arange(37), labels])
    assert_matches(got[1], (np.exp(exact) - targets) / 37)
    if device != "numpy":
        assert [step.kernels for step in f.plan(logits, labels, targets).steps] == [1]


def test_indexed_log_softmax_keeps_numpys_indexing_rules(device, rng):
    x, y = T.dmatrix("x"), T.lvector("y")
    picked = T.log(T.nnet.softmax(x))[T.arange(y.shape[0]), y]
    f, logits = (
        graphc.function([x, y], [picked, T.grad(picked.sum(), x)], device=device),
        rng.normal(size=(4, 3)),
    )
    exact = scipy.special.log_softmax(logits, 1)
    values, gradient = f(logits, [-1, 0])
    assert_matches(values, [exact[0, 2], exact[1, 0]])
    assert_matches(gradient, np.vstack([np.eye(3)[[2, 0]] - np.exp(exact[:2]), np.zeros((2, 3))]))
    with pytest.raises(IndexError, match="4 rows"):
        f(logits, [0] * 5)


@pytest.mark.parametrize(
    ("counted", "rows", "labels"),
    [
        ("by the softmax", 3, [2]),
        ("by a constant", 2, [2]),
        ("by a constant", 1, [2, 1, 0]),
        ("by an input", 3, [2]),
        ("by an input", 1, [2, 1, 0]),
    ],
)
def test_the_indices_into_a_log_softmax_broadcast(device, rng, counted, rows, labels):
    x, y, n = T.dmatrix("x"), T.lvector("y"), T.lscalar("n")
    p = T.nnet.softmax(x)
    count = {"by the softmax": p.shape[0], "by a constant": rows, "by an input": n}[counted]
    picked = T.log(p)[T.arange(count), y]
    f = graphc.function([x, y, n], [picked, T.grad(picked.sum(), x)], on_unused_input="ignore", device=device)
    logits, times_picked = rng.normal(scale=1e3, size=(3, 4)), np.zeros((3, 4))
    np.add.at(times_picked, (np.arange(rows), labels), 1)
    exact = scipy.special.log_softmax(logits, 1)
    values, gradient = f(logits, labels, rows)
    assert_matches(values, exact[np.arange(rows), labels])
    assert_matches(gradient, times_picked - np.exp(exact) * times_picked.sum(1, keepdims=True))


def test_bits_do_not_depend_on_earlier_shapes(native, rng):
    x, y, n = T.dmatrix(), T.dmatrix(), T.lscalar()
    sums = [x.sum(0), x.T.dot(x), x[:, :n].sum(), (x * y[: x.shape[0], : x.shape[1]]).sum(), x[:n].dot(x.T)]
    used = graphc.function([x, y, n], sums, device=native)
    for rows, columns, more in [(50, 7, 0), (40, 9, 3)]:
        used(rng.normal(size=(rows, columns)), rng.normal(size=(rows + more, columns + more)), 3 + more)
    for shape in [(300, 1), (37, 37)]:
        values = *rng.normal(size=(2, *shape)), shape[1]
        fresh = graphc.function([x, y, n], sums, device=native)
        assert [a.tobytes() for a in used(*values)] == [a.tobytes() for a in fresh(*values)]


def test_logsumexp_down_columns_counts_its_small_terms(device):
    batch, data = Batch(), np.full((5000, 2), -17, "float32")
    data[0] = 0
    batch.expect(T.logsumexp(batch.input(data), 0), scipy.special.logsumexp(data.astype("float64"), 0))
    batch.run(device)
