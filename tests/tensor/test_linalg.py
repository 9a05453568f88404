"""Linear algebra against SciPy. Its gradients are in test_gradients.py."""

import itertools

import numpy as np
import pytest
import scipy.linalg

import graphc
import graphc.tensor as T
from graphc.tensor import nlinalg, slinalg
from tests.support import Batch
from tests.torch_oracle import torch


def test_solvers_and_factorisations(device, rng):
    dtype = "float64" if device == "numpy" else "float32"  # LAPACK is the same whatever the device
    # `a` is not symmetric, so that reading the wrong triangle shows.
    a, b, tall = (rng.uniform(-1, 1, shape).astype(dtype) for shape in [(4, 4), (4, 2), (5, 3)])
    a += 4 * np.eye(4, dtype=dtype)
    batch = Batch()
    x, y, z = batch.input(a), batch.input(b), batch.input(tall)
    (u, s, vt), (q, r), (w, v) = nlinalg.svd(z, 0), nlinalg.qr(z), nlinalg.eigh(x, "U")
    values, vectors = nlinalg.eig(T.triu(x))
    for output, expected in [
        (nlinalg.MatrixInverse()(x), scipy.linalg.inv(a)),
        (nlinalg.det(x), scipy.linalg.det(a)),
        (nlinalg.pinv(z), scipy.linalg.pinv(tall)),
        (slinalg.solve(x, y), scipy.linalg.solve(a, b)),
        (slinalg.solve_lower_triangular(x, y[:, 0]), scipy.linalg.solve_triangular(a, b[:, 0], lower=True)),
        (slinalg.Solve(A_structure="upper_triangular")(x, y), scipy.linalg.solve_triangular(a, b)),
        (slinalg.cholesky(x), scipy.linalg.cholesky(a, lower=True)),
        (slinalg.Cholesky(lower=False)(x), scipy.linalg.cholesky(a)),
        (slinalg.Cholesky(on_error="nan")(-x), np.full((4, 4), np.nan)),
        (slinalg.eigvalsh(x * x, x, False), scipy.linalg.eigvalsh(a * a, a, lower=False)),
        (slinalg.expm(x / 4), scipy.linalg.expm(a / 4)),
        (w, scipy.linalg.eigvalsh(a, lower=False)),
        (T.triu((v * w) @ v.T), np.triu(a)),
        (T.triu(x) @ vectors - vectors * values, np.zeros((4, 4))),
        ((u * s) @ vt, tall),
        (nlinalg.svd(z, compute_uv=False), scipy.linalg.svdvals(tall)),
        (nlinalg.svd(z)[0] @ nlinalg.svd(z)[0].T, np.eye(5)),
        (q @ T.triu(r), tall),
        (nlinalg.qr(z, "r").T @ r, tall.T @ tall),
        (nlinalg.lstsq()(z[:4], y, -1)[0], scipy.linalg.lstsq(tall[:4], b)[0]),
        (nlinalg.tensorinv(x.reshape((4, 2, 2)), 1), np.linalg.tensorinv(a.reshape(4, 2, 2), 1)),
        (
            nlinalg.tensorsolve(x.T.reshape((2, 2, 4)), y[:, 0], (0, 1)),
            np.linalg.tensorsolve(a.T.reshape(2, 2, 4), b[:, 0], (0, 1)),
        ),
    ]:
        assert output.dtype == dtype
        batch.expect(output, expected)
    batch.run(device)


def test_what_is_composed_from_native_ops(rng):
    batch, a, b = Batch(), rng.normal(size=(3, 3)), rng.normal(size=(2, 3, 4))
    x, y = batch.input(a), batch.input(b)
    for n in (-2, 0, 1, 6, 7):
        batch.expect(nlinalg.matrix_power(x, n), np.linalg.matrix_power(a, n), n)
    for order in (None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf):
        batch.expect(nlinalg.norm(y[0], order), np.linalg.norm(b[0], order), order)
    for order in (0, 1, 3, -1.5, "inf", "-inf"):
        batch.expect(nlinalg.norm(x[0], order), np.linalg.norm(a[0], float(order)), order)
    batch.expect(slinalg.kron(x, y), np.kron(a, b))
    batch.expect(slinalg.kron(y[0], x[0]), np.kron(b[0], a[0]))
    batch.expect(nlinalg.matrix_dot(x, x, y[0]), a @ a @ b[0])
    batch.expect(nlinalg.diag(nlinalg.diag(x)) + nlinalg.trace(x), np.diag(np.diag(a)) + np.trace(a))
    batch.run("numpy")


def leibniz(x):
    """The determinant as a polynomial, which has every derivative at every rank."""
    total = (x**3).sum() * 0
    for order in itertools.permutations(range(len(x))):
        term = (-1) ** sum(a > b for a, b in itertools.combinations(order, 2))
        for row, column in enumerate(order):
            term = term * x[row, column]
        total = total + term
    return total


def test_the_determinant_has_two_derivatives_at_any_rank(device, rng):
    batch = Batch()
    for n, rank in [(0, 0), (1, 0), (2, 1), (2, 0), (4, 4), (4, 3), (4, 2), (4, 1)]:
        data = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, n))
        x, tensor = batch.input(data), torch.tensor(data, requires_grad=True)
        cost, expected_cost = nlinalg.det(x), leibniz(tensor)
        for order in range(3 if rank == 4 else 2):
            slope, mix = T.grad(cost, x), rng.normal(size=(n, n))
            (expected,) = torch.autograd.grad(expected_cost, tensor, create_graph=True)
            batch.expect(slope, expected.detach(), (n, rank, order))
            cost, expected_cost = (
                (g * g * m + g).sum() for g, m in [(slope, mix), (expected, torch.tensor(mix))]
            )
    batch.run(device)


@pytest.mark.parametrize(
    ("matrix", "cofactors"),
    [
        (np.float32([[1, 3], [2, 6]]), [[6, -2], [-3, 1]]),
        (np.array([[1e-20, 3], [2, 7e20]]), [[7e20, -2], [-3, 1e-20]]),
        (np.array([[1e-200, 2e-200], [3e-200, 4e-200]]), [[4e-200, -3e-200], [-2e-200, 1e-200]]),
        (np.array([[np.nan, 1], [1, np.nan]]), np.full((2, 2), np.nan)),
    ],
)
def test_the_determinants_gradient_at_any_scale(matrix, cofactors):
    x = T.matrix(dtype=matrix.dtype)
    got = T.grad(nlinalg.det(x), x).eval({x: matrix})
    assert got.dtype == matrix.dtype
    np.testing.assert_allclose(got, cofactors, rtol=1e-6)


def test_a_norm_of_zeros_has_pytorchs_gradient(device):
    batch, data = Batch(), np.array([[0.0, 0], [3, -4]])
    x, tensor = batch.input(data), torch.tensor(data, requires_grad=True)
    for ours, theirs in [
        (nlinalg.norm(x[:1]), tensor[:1].norm()),
        (x.norm(2, 1).sum(), tensor.norm(2, 1).sum()),
        (x.norm(3, 1).sum(), tensor.norm(3, 1).sum()),
    ]:
        batch.expect(T.grad(ours, x), torch.autograd.grad(theirs, tensor)[0])
    batch.run(device)


def test_a_large_triangular_system(rng):
    batch, a, b = Batch(), rng.normal(size=(151, 151)) + 30 * np.eye(151), rng.normal(size=(151, 2))
    x, y = batch.input(a), batch.input(b)
    batch.expect(slinalg.solve_lower_triangular(x, y), scipy.linalg.solve_triangular(a, b, lower=True))
    batch.expect(slinalg.solve_upper_triangular(x, y[:, 0]), scipy.linalg.solve_triangular(a, b[:, 0]))
    batch.run("numpy")


@pytest.mark.parametrize(
    "function", [nlinalg.matrix_inverse, slinalg.cholesky, lambda x: slinalg.solve(x, x)]
)
def test_a_failure_is_numpys_error_with_the_users_line(device, function):
    x = T.dmatrix("x")
    with pytest.raises(np.linalg.LinAlgError, match=r"(?s)(Singular|positive definite).*test_linalg\.py"):
        graphc.function([x], function(x), device=device)(np.ones((2, 2)))


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda x: nlinalg.det(x[0]), TypeError),
        (lambda x: nlinalg.qr(x, "thin"), ValueError),
        (lambda x: nlinalg.norm(x, 3), ValueError),
        (lambda x: slinalg.solve(x, x[0, 0]), TypeError),
        (lambda x: slinalg.Solve("round")(x, x), ValueError),
        (lambda x: T.grad(nlinalg.svd(x)[0].sum(), x), NotImplementedError),
        (lambda x: T.grad(nlinalg.qr(x)[0].sum(), x), NotImplementedError),
    ],
)
def test_bad_arguments(build, error):
    with pytest.raises(error):
        build(T.dmatrix("x"))
