"""`extra_ops`, selections and the smaller functions of `graphc.tensor`, against NumPy."""

import math

import numpy as np
import pytest
import scipy.special

import graphc
import graphc.tensor as T
from graphc.tensor import extra_ops as E
from tests.support import Batch, assert_matches


def expect_all(batch, outputs, values, label):
    for output, value in zip(outputs, values, strict=True):
        batch.expect(output, value, label)


def test_results_whose_size_depends_on_the_data(device, rng):
    batch, a, counts = Batch(), rng.normal(size=(4, 3)), np.int8([100, 0, 100, 3])
    labels = rng.integers(0, 3, (9, 2))
    x, n, y = batch.input(a), batch.input(counts), batch.input(labels)
    batch.expect(x.repeat(n, 0), a.repeat(counts, 0))
    batch.expect(T.grad(x.repeat(n, 0).sum(), x), np.ones(3) * counts[:, None])
    batch.expect(x.compress(n, 0), a.compress(counts, 0))
    batch.expect(E.bincount(n), np.bincount(counts))
    batch.expect(E.bincount(n, x[:, 0], 120), np.bincount(counts, a[:, 0], 120))
    batch.expect(E.bincount(n[:0], minlength=2), [0, 0])
    expect_all(batch, E.Unique(True, True, True)(y), np.unique(labels.ravel(), True, True, True), "unique")
    expect_all(batch, E.Unique(True, False, True, 0)(y), np.unique(labels, True, False, True, 0), "rows")
    batch.expect(E.Unique()(n[:0]), counts[:0])
    batch.expect(T.tile(x, n[3:], ndim=3), np.tile(a, (1, 1, 3)))
    batch.run(device)


def test_positions_and_diagonals(device, rng):
    batch, a, flat = Batch(), rng.normal(size=(5, 3)), np.array([[0, 7], [23, 12]])
    x, i = batch.input(a), batch.input(flat)
    batch.expect(E.to_one_hot(i[0] - 1, 8, "int8"), np.eye(8)[flat[0] - 1])
    batch.expect(E.diff(x, 2, 0), np.diff(a, 2, 0))
    batch.expect(T.AllocDiag(1)(T.ExtractDiag(-2)(x)), np.diag(np.diag(a, -2), 1))
    batch.expect(E.diff(x > 0), np.diff(a > 0))
    for k in (-3, 0, 1, 4):
        batch.expect(E.fill_diagonal_offset(x, 9, k), np.where(np.eye(5, 3, k), 9, a))
    for shape in [(5, 3), (2, 2, 2)]:
        np.fill_diagonal(filled := np.ones(shape), a[0, 0])
        batch.expect(E.fill_diagonal(T.ones(shape), x[0, 0]), filled)
    for points in (-1, 0, 1, 2, 7):
        batch.expect(E.bartlett(points), np.bartlett(points))
    for order in "CF":
        expect_all(
            batch, E.unravel_index(i, (2, 3, 4), order), np.unravel_index(flat, (2, 3, 4), order), order
        )
        for mode, dims in [("raise", (8, 24)), ("wrap", (3, 5)), ("clip", (3, 5))]:
            expected = np.ravel_multi_index(tuple(flat), dims, mode, order)
            batch.expect(E.ravel_multi_index((i[0], i[1]), dims, mode, order), expected, (mode, order))
    expect_all(batch, T.mgrid[1 : x.shape[0], 0:1:0.25], np.mgrid[1:5, 0:1:0.25], "mgrid")
    expect_all(batch, T.ogrid[:3, 4:0:-2], np.ogrid[:3, 4:0:-2], "ogrid")
    batch.run(device)


def test_selections(device, rng):
    batch, a, which = Batch(), rng.normal(size=(3, 5)), rng.integers(-2, 5, (2, 5))
    orders = np.argsort(rng.normal(size=(3, 5)))
    x, i, p = batch.input(a), batch.input(which), batch.input(orders)
    batch.expect(T.choose(i % 3, x), np.choose(which % 3, a))
    batch.expect(i.choose(x[:, 0], mode="wrap"), which.choose(a[:, 0], mode="wrap"))
    batch.expect(T.choose(i, [x[0], 7, x[1:]], mode="clip"), np.choose(which, [a[0], 7, a[1:]], mode="clip"))
    expect_all(batch, T.topk_and_argtopk(x, 2), [-np.sort(-a)[:, :2], np.argsort(-a)[:, :2]], "largest")
    batch.expect(T.topk(x, -2, 0), np.sort(a, 0)[:2])
    batch.expect(T.argtopk(i.astype("uint8"), 1, None, idx_dtype="int16"), [which.astype("uint8").argmax()])
    batch.expect(T.permute_row_elements(x, p), np.take_along_axis(a, orders, 1))
    batch.expect(T.permute_row_elements(x[0], p), a[0][orders])
    batch.expect(T.permute_row_elements(x[:, p[0]], p[0], inverse=True), a)
    batch.expect(T.permute_row_elements(p, T.inverse_permutation(p)), [range(5)] * 3)
    batch.run(device)


def test_small_functions_and_methods(device, rng):
    batch, a, whole, chances = Batch(), rng.normal(size=(3, 5)), np.int32([-7, 6, 7]), np.array([0, 0.3, 1])
    x, i, p = batch.input(a), batch.input(whole), batch.input(chances)
    batch.expect(T.xlogx.xlogx(p), scipy.special.xlogy(chances, chances))
    batch.expect(T.xlogx.xlogy0(p, p * 2), scipy.special.xlogy(chances, chances * 2))
    batch.expect(T.grad(T.xlogx.xlogy0(p, x[:, 0] ** 2).sum(), p), np.log(a[:, 0] ** 2))
    expect_all(
        batch, [*divmod(i, 3), T.ceil_intdiv(i, 3)], [*divmod(whole, 3), np.ceil(whole / 3)], "division"
    )
    expect_all(batch, [T.smallest(*[x[k] for k in range(3)]), T.largest(x, 0)], [a.min(0), a.clip(0)], "ends")
    batch.expect(
        T.vertical_stack(x, T.horizontal_stack(x[:, 2:], x[:, :2])), np.vstack([a, np.roll(a, -2, 1)])
    )
    expect_all(batch, [T.cov(x), T.cov(x[0])], [np.cov(a), np.cov(a[0])], "cov")
    batch.expect(T.cov(x, x**2, rowvar=False, bias=True), np.cov(a, a**2, rowvar=False, bias=True))
    batch.expect(x.std(0, 1, corrected=True), a.std(0, ddof=1))
    batch.expect(T.specify_shape(x, (3, x.shape[1])).tanh().exp().log1p(), np.log1p(np.exp(np.tanh(a))))
    batch.expect(
        np.sqrt(a * x) + np.maximum(a, x * 2) - math.floor(x), abs(a) + np.maximum(a, a * 2) - a // 1
    )
    batch.expect((a / x < np.float32(2)) & (a < x + 1), np.ones((3, 5)))
    batch.run(device)


def test_values_that_are_out_of_range_fail_the_call(device):
    i = T.lvector("i")
    outputs = [E.to_one_hot(i[:1], 3), T.choose(i[1], [1, 2]), *E.unravel_index(i[2], (2, 2))]
    outputs += [T.repeat([1, 2], i[3:5]), E.bincount(i[5:], assert_nonneg=True), T.specify_shape(i, [6])]
    f, good = graphc.function([i], outputs, device=device), [2, 1, 3, 0, 2, 0]
    assert f(good)[4].tolist() == [2, 2]
    for place, value, error in [
        (0, 3, IndexError),
        (1, -1, ValueError),
        (2, 4, ValueError),
        (3, -1, ValueError),
        (5, -1, AssertionError),
        (6, 0, AssertionError),
    ]:
        with pytest.raises(error):
            f([*good[:place], value, *good[place + 1 :]])


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda x: T.repeat(x, x[0]), TypeError),
        (lambda x: T.repeat(x, T.imatrix()), ValueError),
        (lambda x: T.tile(x, T.ivector()), ValueError),
        (lambda x: T.tile(x, (2, 2), ndim=1), ValueError),
        (lambda x: E.bincount(T.imatrix()), TypeError),
        (lambda x: E.fill_diagonal(x[0], 1), TypeError),
        (lambda x: E.fill_diagonal(x, T.dscalar()), TypeError),
        (lambda x: E.bartlett(2.5), TypeError),
        (lambda x: E.unravel_index(1, T.ivector()), ValueError),
        (lambda x: E.Unique(sorted=True), TypeError),
        (lambda x: T.choose(x, [1, 2]), TypeError),
        (lambda x: T.get_vector_length(x[0]), ValueError),
        (lambda x: T.get_scalar_constant_value(x.shape[0]), T.NotScalarConstantError),
        (lambda x: T.get_scalar_constant_value(T.constant([1, 2])), T.NotScalarConstantError),
        (lambda x: np.add.reduce(x), TypeError),
    ],
)
def test_bad_arguments(build, error):
    with pytest.raises(error):
        build(T.fmatrix("x"))


def test_what_is_known_before_a_call():
    x = T.row("x")
    for tensor, value in [
        (T.ones_like(x).T * 3 + 1, 4),
        (x.shape[0], 1),
        (T.constant([5, 6])[1], 6),
        (2.5, 2.5),
    ]:
        assert_matches(T.get_scalar_constant_value(tensor), value)
    assert T.tile(x, (1, 2)).broadcastable == x.repeat(1, 0).broadcastable == (True, False)
    assert T.extract_constant(x) is x and T.get_vector_length(x.shape[::-1]) == 2
    assert isinstance((x * x).owner.op, T.Elemwise) and np.float32(1) not in [x]
