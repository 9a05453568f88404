"""einsum, pad, take_along_axis and a broadcasting matmul, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc
import graphc.tensor as T
from graphc.gradient import verify_grad


def computed(build, *values, device=None):
    inputs = [T.tensor(v.dtype, [size == 1 for size in v.shape]) for v in values]
    return graphc.function(inputs, build(*inputs), device=device)(*values)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 5)]),
        ("...ij, ...jk", [(6, 1, 2, 3), (5, 3, 4)]),
        ("abcd,cbe->ea", [(2, 3, 4, 5), (4, 3, 6)]),
        ("iji->ji", [(3, 2, 3)]),
        ("ii", [(3, 3)]),
        ("i,j", [(3,), (2,)]),
        ("ij,ij->", [(3, 1), (3, 4)]),
        ("ba,->...ab", [(3, 2), ()]),
    ],
)
def test_einsum(rng, subscripts, shapes):
    values = [rng.normal(size=shape) for shape in shapes]
    assert_allclose(computed(lambda *x: T.einsum(subscripts, *x), *values), np.einsum(subscripts, *values))
    verify_grad(lambda *x: T.einsum(subscripts, *x), values, rng=np.random.RandomState(0))


@pytest.mark.parametrize("subscripts", ["ij,jk", "ijk", "ij->ii", "ij->k", "i1", "......"])
def test_einsum_refuses_bad_subscripts(subscripts):
    with pytest.raises(ValueError, match="einsum"):
        T.einsum(subscripts, T.matrix())


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(device, rng, mode):
    value, x, n = rng.normal(size=(1, 4, 3)), T.dtensor3(), T.lscalar()
    filler = {"constant_values": (0.1, 2)} if mode == "constant" else {}
    outputs = [T.pad(x, 1, mode), T.pad(x, [(2, 0), (0, 0), (n, 9)], mode, **filler)]
    got = graphc.function([x, n], outputs, device=device)(value, 7)
    assert_array_equal(got[0], np.pad(value, 1, mode))
    assert_array_equal(got[1], np.pad(value, [(2, 0), (0, 0), (7, 9)], mode, **filler))


@pytest.mark.parametrize("arguments", [[-1], [[1, 2, 3]], [1, "mean"]])
def test_pad_refuses_bad_arguments(arguments):
    with pytest.raises(ValueError, match="pad"):
        T.pad(T.matrix(), *arguments)


def test_take_along_axis(rng):
    values = rng.normal(size=(3, 4, 5)), rng.integers(-4, 4, (1, 6, 5))
    assert_array_equal(computed(lambda *x: T.take_along_axis(*x, 1), *values), np.take_along_axis(*values, 1))


@pytest.mark.parametrize(
    "shapes", [[(1, 2, 3), (4, 3, 5)], [(6, 1, 2, 3), (4, 3, 5)], [(4, 2, 3), (6, 1, 3, 5)]]
)
def test_matmul_broadcasts_missing_and_flagged_axes(device, rng, shapes):
    a, b = (rng.normal(size=shape) for shape in shapes)
    assert_allclose(computed(T.matmul, a, b, device=device), a @ b)


def test_a_part_of_length_1_of_a_split_broadcasts(rng):
    value = rng.normal(size=(4, 3))
    assert_allclose(computed(lambda x: T.mul(*T.split(x, [1, 3], 2)), value), value[:1] * value[1:])
