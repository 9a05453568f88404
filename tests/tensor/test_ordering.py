"""Sorting, searching, running totals and masks, against NumPy."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.tensor.ordering import searchsorted
from tests.support import Batch, assert_matches, compiled_modules


def test_sorting_is_stable_and_puts_nan_last(device, rng):
    batch = Batch()
    awkward = rng.choice([np.nan, np.inf, -np.inf, 0.0, 1.5, -2], (3, 17)).astype("float32")
    for value in (awkward, rng.integers(0, 9, (2, 33, 1), "uint8"), rng.random(64) > 0.5, np.zeros((0, 3))):
        x = batch.input(value)
        for axis in (None, *range(value.ndim)):
            batch.expect(T.argsort(x, axis), np.argsort(value, axis, "stable"), (value.dtype, axis))
        batch.expect(x.sort(), np.sort(value), value.dtype)
    for side in ("left", "right"):
        for vector in (np.sort(awkward[0]), awkward[0, :0]):
            batch.expect(
                searchsorted(batch.input(vector), batch.input(awkward), side),
                np.searchsorted(vector, awkward, side),
            )
    batch.run(device)


def test_one_compiled_sort_serves_every_length(native, rng, cache_dir):
    x = T.dvector("x")
    f = graphc.function([x], [x.argsort(), x.cumsum()], device=native)
    for length in (2, 1, 3, 31, 32, 33, 1500):
        order, sums = f(value := rng.normal(size=length))
        assert_matches(order, value.argsort())
        assert_matches(sums, value.cumsum())
    assert compiled_modules(cache_dir) <= 3  # the runtime may be the third


def test_running_totals(device, rng):
    batch = Batch()
    for value in (
        rng.uniform(0.9, 1.1, (3, 17, 2)).astype("float32"),
        rng.uniform(0.99, 1.01, (2, 1301)),
        rng.integers(-99, 99, (5, 3), "int8"),
        np.ones((0, 2)),
    ):
        x = batch.input(value)
        for axis in (None, *range(value.ndim)):
            batch.expect(x.cumsum(axis), value.cumsum(axis, value.dtype), ("sum", value.shape, axis))
            batch.expect(x.cumprod(axis), value.cumprod(axis, value.dtype), ("product", value.shape, axis))
    zeros = batch.input([2.0, 0, 3, 0, 5])
    batch.expect(T.grad(zeros.cumprod().sum(), zeros), [1, 8, 0, 0, 0], "gradient at zeros")
    batch.run(device)


def test_masks_and_nonzero(device, rng):
    batch, value = Batch(), rng.normal(size=(3, 4, 5))
    x = batch.input(value)
    keys = [
        lambda x: x > 0,
        lambda x: x > 9,
        lambda x: (slice(None), x[0] > 0),
        lambda x: (..., x[0, 0] > 0),
        lambda x: (x[:, :, 0] > 0, None, 2),
        lambda x: ([True, False, True], slice(1, None), [4, 0]),
    ]
    for number, key in enumerate(keys):
        batch.expect(x[key(x)], value[key(value)], number)
        for new in (lambda part: 7, lambda part: part * 2):
            changed = value.copy()
            changed[key(value)] += new(value[key(value)])
            batch.expect(T.inc_subtensor(x[key(x)], new(x[key(x)])), changed, number)
    batch.expect(T.nonzero(x > 0, return_matrix=True), np.nonzero(value > 0))
    batch.expect(T.grad(x[x > 0].sum(), x), value > 0)
    batch.run(device)


def test_a_mask_of_the_wrong_shape_is_an_index_error(device):
    x, mask = T.dmatrix("x"), T.vector("mask", "bool")
    for output in (x[:, mask], T.set_subtensor(x.T[mask], 0)):
        with pytest.raises(
            IndexError, match=r"the mask has shape \(2,\), but covers axes of .* shape \(3,\)"
        ):
            graphc.function([x, mask], output, device=device)(np.ones((2, 3)), [True, False])


def test_indices_of_length_one_broadcast_whatever_their_type(device):
    x, i, j = T.dmatrix("x"), T.lmatrix("i"), T.lmatrix("j")
    f = graphc.function([x, i, j], [x[i, j], T.grad(x[i, j].sum(), x)], device=device)
    value = np.arange(12.0).reshape(3, 4)
    for rows, columns in [([[0], [2]], [[1, 3, 3]]), ([[1, 1]], [[2]]), ([[0, 1]], [[2, 3]])]:
        counts = np.zeros_like(value)
        np.add.at(counts, (rows, columns), 1)
        for pair in zip(f(value, rows, columns), [value[rows, columns], counts], strict=True):
            assert_matches(*pair)
    with pytest.raises(IndexError, match="do not broadcast"):
        f(value, [[0, 1]], [[0, 1, 2]])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8"])
def test_long_lines_with_ties_and_close_values(native, dtype, rng):
    """Only their lowest bits tell some of the values apart."""
    x, length = T.matrix(dtype=dtype), 3001
    f = graphc.function([x], [T.argsort(x), T.argsort(x)[:, :7], T.topk(x, 40)], device=native)
    whole = rng.integers(-50, 50, (3, length))
    for values in (
        whole,
        whole + rng.integers(3, size=whole.shape) * 2.0**-40,
        np.sort(whole)[:, ::-1] * 2**33,
    ):
        values = values.astype("int64").astype(dtype) if dtype == "uint8" else values.astype(dtype)
        order, first, top = f(values)
        np.testing.assert_array_equal(order, exact := np.argsort(values, kind="stable"))
        np.testing.assert_array_equal(first, exact[:, :7])
        np.testing.assert_array_equal(np.sort(top), np.sort(values)[:, -40:])


def test_topk_sorts_only_what_it_gives():
    x = T.fmatrix()
    ops = {
        op
        for step in graphc.function([x], T.topk(x, 5)).plan((4, 999), target="cpu").steps
        for op in step.ops
    }
    assert "PartialArgsort" in ops and "Argsort" not in ops


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_topk_takes_nan_for_the_largest(device, dtype):
    x, largest = T.vector("x", dtype), np.finfo(dtype).max
    values = np.array([largest, np.inf, -0.0, -np.nan, 0, -np.inf, np.nan, -1, 1e-40], dtype)
    most, least = graphc.function([x], [T.argtopk(x, 7), T.argtopk(x, -8)], device=device)(values)
    assert (most.tolist(), least.tolist()) == ([3, 6, 1, 0, 8, 2, 4], [5, 7, 2, 4, 8, 0, 1, 3])
