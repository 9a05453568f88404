"""Slices, gathers, writes and joins, against NumPy's own indexing."""

import itertools

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests.support import Batch, assert_matches

ROWS, PAIRS = np.array([3, 0, -1, 3]), np.array([[1, 0, 1, -2]]).T
KEYS = [
    np.s_[1],
    np.s_[-1, 2:, ::2],
    np.s_[::-1, 3:0:-2],
    np.s_[None, ..., 1, None],
    np.s_[5:2],
    np.s_[-99:99, -99::-1],
    np.s_[ROWS],
    np.s_[:, ROWS],
    np.s_[ROWS, :, ROWS],
    np.s_[1:, PAIRS, ROWS],
    np.s_[2, ::-1, ROWS],
    np.s_[ROWS, None, 1],
    np.s_[[], 1:],
]


@pytest.mark.sanitize
def test_reads_and_writes(device, rng):
    batch, values = Batch(), rng.normal(size=(4, 5, 6))
    x = batch.input(values)
    for key in KEYS:
        new = rng.normal(size=values[key].shape)
        y, replaced, added = batch.input(new), values.copy(), np.zeros(values.size)
        replaced[key] = new
        np.add.at(added, np.arange(values.size).reshape(values.shape)[key], new)
        batch.expect(x[key], values[key], key)
        batch.expect(T.set_subtensor(x[key], y), replaced, key)
        batch.expect(T.inc_subtensor(x[key], y), values + added.reshape(values.shape), key)
        batch.expect(T.grad((x[key] * y).sum(), x), added.reshape(values.shape), key)
    batch.run(device)


def test_symbolic_bounds_follow_pythons_rules(device):
    x, (start, stop, step) = T.dvector("x"), T.lscalars(3)
    part = x[start:stop:step]
    f = graphc.function([x, start, stop, step], [part, T.inc_subtensor(part, 100)], device=device)
    values = np.arange(7.0)
    for bounds in itertools.product([-9, -2, 0, 3, 9], [-9, -1, 2, 9], [-2, -1, 1, 3]):
        raised = values.copy()
        raised[slice(*bounds)] += 100
        got = f(values, *bounds)
        assert_matches(got[0], values[slice(*bounds)], bounds)
        assert_matches(got[1], raised, bounds)
    with pytest.raises(ValueError, match="step of a slice cannot be zero"):
        f(values, 0, 3, 0)


def test_many_repeated_indices_add_up_in_order(device, rng):
    batch, ids = Batch(), rng.integers(-7, 7, size=300)
    table, rows = rng.normal(size=(7, 70)).astype("float32"), rng.normal(size=(300, 70)).astype("float32")
    f = T.inc_subtensor(batch.input(table)[batch.input(ids)], batch.input(rows))
    expected = table.copy()
    np.add.at(expected, ids, rows)
    np.testing.assert_array_equal(graphc.function(batch.inputs, f, device=device)(*batch.values), expected)


def test_rearranging_and_joining(device, rng):
    batch, a = Batch(), rng.normal(size=(2, 3, 4))
    x = batch.input(a)
    batch.expect(
        x.transpose(2, 0, 1).reshape((3, -1)).T.flatten(), a.transpose(2, 0, 1).reshape(3, -1).T.ravel()
    )
    batch.expect(
        T.concatenate([x, x[:, :0], T.exp(x[:, 1:])], 1) + 1, np.concatenate([a, np.exp(a[:, 1:])], 1) + 1
    )
    batch.expect(
        T.stack([x[..., i % 4] * i for i in range(20)], 1),
        np.stack([a[..., i % 4] * i for i in range(20)], 1),
    )
    batch.expect(T.tile(x, (2, 1, 3)), np.tile(a, (2, 1, 3)))
    batch.expect(x.repeat(3, 1), a.repeat(3, 1))
    batch.expect(T.roll(x, -7, 2), np.roll(a, -7, 2))
    batch.expect(x.diagonal(-1, 2, 1), a.diagonal(-1, 2, 1))
    batch.expect(T.triu(x, 1), np.triu(a, 1))
    batch.expect(T.diag(x[0, 0], -2), np.diag(a[0, 0], -2))
    batch.expect(T.concatenate([x.shape[::-1], [x.size]]), [4, 3, 2, 24])
    batch.expect(T.arange(x.shape[2], -3, -2) * 2**40, np.arange(4, -3, -2) * 2**40)
    batch.run(device)


def test_an_unsigned_index_past_the_signed_range_does_not_wrap(device):
    x, i = T.dvector("x"), T.vector("i", "uint64")
    with pytest.raises(IndexError, match=str(2**64 - 1)):
        graphc.function([x, i], x[i], device=device)(np.ones(3), np.array([2**64 - 1], "uint64"))


def test_a_value_of_length_one_fills_a_part_whatever_its_type(device):
    x, y = T.dmatrix("x"), T.dmatrix("y")
    f = graphc.function([x, y], T.set_subtensor(graphc.clone(x[:2], {x: x * 1}), y), device=device)
    for rows in ([[1, 2], [3, 4]], [[1, 2]], [[1], [2]]):
        expected = np.zeros((3, 2))
        expected[:2] = rows
        assert_matches(f(np.zeros((3, 2)), rows), expected)


def test_very_many_float32_terms_at_one_index_all_count(device, rng):
    """Each term is too small to move a float32 sum that starts at 2^24."""
    batch, many = Batch(), 2**16 + 40
    places, terms = rng.integers(0, 3, many), rng.uniform(size=(many, 2)).astype("float32")
    terms[:3], places[:3] = 2**24, range(3)
    i, y, table = batch.input(places), batch.input(terms), batch.input(np.ones((4, 2), "float32"))
    sums = np.stack([np.bincount(places, column, 4) for column in terms.T], 1)
    few = np.bincount(places[:999], terms[:999, 0])
    for got, expected in [
        (T.inc_subtensor(table[i], y), sums + 1),
        (T.grad((table[i] * y).sum(), table), sums),
        (T.bincount(i[:999], y[:999, 0]), few),
    ]:
        assert got.dtype == "float32"
        batch.expect(got, expected, tolerance=2e-7)
    batch.run(device)
