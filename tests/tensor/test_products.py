"""Matrix products, at sizes below, at and past the edges of the tiles."""

import numpy as np
import pytest

import graphc.tensor as T
from tests.support import Batch

SIZES = [
    (1, 1, 1),
    (5, 15, 15),
    (6, 16, 16),
    (13, 17, 17),
    (64, 255, 33),
    (97, 257, 64),
    (129, 3, 65),
    (193, 40, 130),
]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_plain_and_transposed_operands(device, rng, dtype):
    batch = Batch()
    for m, k, n in SIZES:
        a, b = (rng.normal(size=shape).astype(dtype) / k**0.25 for shape in [(m, k), (k, n)])
        exact = a.astype("float64") @ b
        batch.expect(T.dot(batch.input(a), batch.input(b)), exact, (m, k, n))
        batch.expect(T.dot(batch.input(a.T.copy()).T, batch.input(b.T.copy()).T).T, exact.T, (m, k, n))
    batch.run(device)


def test_a_long_sum_is_split_and_put_together(device, rng):
    batch, a, b = Batch(), rng.normal(size=(5, 9001)), rng.normal(size=(9001, 7))
    batch.expect(T.tanh(T.dot(batch.input(a), batch.input(b)) / 100), np.tanh(a @ b / 100))
    batch.run(device)


def test_integer_products_wrap(device, rng):
    batch = Batch()
    for dtype in ("bool", "int8", "uint16", "int32", "int64"):
        a, b = (rng.integers(-(2**62), 2**62, shape).astype(dtype) for shape in [(7, 19), (19, 21)])
        a = a & (rng.random(a.shape) < 0.1) if dtype == "bool" else a
        batch.expect(T.dot(batch.input(a), batch.input(b)), a @ b, dtype)
    batch.run(device)


def test_every_rank_and_fused_operands(device, rng):
    batch = Batch()
    a, b, m, v = (
        rng.normal(size=(3, 4, 5)),
        rng.normal(size=(3, 5, 6)),
        rng.normal(size=(5, 6)),
        rng.normal(size=5),
    )
    x, y, w, u = map(batch.input, (a, b, m, v))
    batch.expect(x @ y, a @ b)
    batch.expect(w.T @ y, m.T @ b)
    batch.expect(T.nnet.relu(x @ w + w[0]), np.maximum(a @ m + m[0], 0))
    batch.expect(T.dot(x, y), np.dot(a, b))
    batch.expect(T.dot(u, w) + T.dot(w.T, u), 2 * v @ m)
    batch.expect(T.dot(u[:, None], u[None, :]), np.outer(v, v))
    batch.expect(T.tensordot(x, y, [[2, 0], [1, 0]]), np.tensordot(a, b, [[2, 0], [1, 0]]))
    batch.expect(T.dot(x[1, ::-1] * 2 + 1, abs(w)[:, ::2]), (a[1, ::-1] * 2 + 1) @ abs(m)[:, ::2])
    batch.expect(T.dot(x.reshape((6, 10))[:, :5], T.ones((5, 3))), a.reshape(6, 10)[:, :5] @ np.ones((5, 3)))
    batch.run(device)


def test_contracted_axes_must_agree_one_by_one():
    a, b = T.dtensor3s("a", "b")
    with pytest.raises(ValueError, match="cannot fill"):
        T.tensordot(a, b).eval({a: np.ones((1, 2, 3)), b: np.ones((3, 2, 1))})
