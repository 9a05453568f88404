"""Arguments as they come."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.graph.types import INTEGERS
from tests.fuzz.arrays import HOLDERS
from tests.support import Batch, assert_matches


def test_every_way_to_hold_the_same_numbers_gives_the_same_bits(device, rng, tmp_path):
    x, y, i, s, w = T.dmatrix(), T.dmatrix(), T.ivector(), T.dscalar(), graphc.shared(np.zeros((6, 6)))
    f = graphc.function([x, y, i, s], [x, x.dot(y)[i] * s + w], updates={w: w + x}, device=device)
    a, index = np.tile(rng.normal(size=6), (6, 1)), np.array([5, 0, -1, 2, 2, 1], "int32")

    def mapped(value):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", value)
        return np.load(path, mmap_mode="r")

    holders = HOLDERS | {
        "a memory map": mapped,
        "lists and Python's numbers": lambda v: v.tolist(),
        "tuples and NumPy's scalars": lambda v: tuple(v) if v.ndim else v[()],
        "broadcast": lambda v: np.broadcast_to(v[0], v.shape) if v.ndim == 2 else v,
        "a buffer": memoryview,
    }
    results = {}
    for name, hold in holders.items():
        given = [matrix := hold(a), matrix, hold(index), hold(np.array(0.1))]
        w.set_value(matrix, borrow=True)
        results[name] = [*f(*given), w.get_value()]
        for held, value in zip(given, (a, a, index, 0.1), strict=True):
            np.testing.assert_array_equal(held, value, name)
            assert not any(np.shares_memory(result, held) for result in results[name])
    for got, expected in zip(results["plain"], [a, (a @ a)[index] * 0.1 + a, 2 * a], strict=True):
        assert_matches(got, expected)
    for name, got in results.items():
        assert [r.tobytes() for r in got] == [r.tobytes() for r in results["plain"]], name


def test_pythons_numbers_arrive_exactly():
    for kind, given in [("uint64", [2**63 + 1, 1]), ("int64", [2**53 + 1, 1.0]), ("float64", [10**20, 1])]:
        x = T.vector(dtype=kind)
        assert graphc.function([x], x)(given).tolist() == given


def test_a_later_call_changes_no_earlier_result_nor_a_view_of_one(device):
    w = graphc.shared(np.zeros(50_000))  # large enough that the memory of results is used again
    f = graphc.function([], [w, w + 1], updates={w: w + 1}, device=device)
    kept = [[result[::7] for result in f()] for _ in range(6)]
    assert [[set(view) for view in pair] for pair in kept] == [[{n}, {n + 1}] for n in range(6)]


def test_integer_division_never_traps(device):
    batch = Batch()
    for dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pairs = [(7, 0), (0, 0), (low, 0), (high, 0), (low, -1 if low else 1)]
        a, b = (batch.input(np.array(side, dtype)) for side in zip(*pairs, strict=True))
        batch.expect(a // b, np.array([0, 0, 0, 0, low], dtype))
        for zeros in (
            a % b,
            a // np.array(0, dtype),
            a % np.array(0, dtype),
            a * (a.shape[0] // (a.shape[0] - 5)).astype(dtype),
        ):
            batch.expect(zeros, np.zeros(5, dtype))
    batch.run(device)


def test_a_scan_of_no_steps_is_empty(device):
    x, first, n = T.dmatrix(), T.dvector(), T.iscalar()
    over, _ = graphc.scan(lambda row, h: T.tanh(row + h), x, first)
    counted, _ = graphc.scan(lambda h: (2 * h, graphc.until(h.sum() > 9)), outputs_info=first, n_steps=n)
    f = graphc.function([x, first, n], [over, counted, *T.grad(over.sum(), [x, first])], device=device)
    results = f(np.zeros((0, 3)), np.ones(3), 0)
    assert [r.shape for r in results] == [(0, 3), (0, 3), (0, 3), (3,)] and not results[-1].any()


ROWS, COLUMNS = 2**16 + 3, 2**15  # just past 2^31 elements


def mostly_zero():
    """Pages that are never written take no memory."""
    x = np.zeros((ROWS, COLUMNS), "int8")
    x[-1, -3:], x[0, 0] = [1, 5, 2], 3
    return x


@pytest.mark.parametrize("native", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.sweep])])
def test_the_far_end_of_a_tensor_past_2_to_the_31_is_reached(native):
    x, i = T.bmatrix(), T.lvector()
    outputs = [x[-1, -4:] + 1, x.flatten()[i], x[::-1, -2].cumsum()[-1], x[-2:].dot(x[-1]), x.size]
    got = graphc.function([x, i], outputs, device=native)(mostly_zero(), [ROWS * COLUMNS - 2, 0])
    assert [r.tolist() for r in got] == [[1, 2, 6, 3], [5, 3], 5, [0, 30], ROWS * COLUMNS]


@pytest.mark.sweep
def test_every_kind_of_kernel_crosses_a_whole_tensor_past_2_to_the_31():
    x, size = T.bmatrix(), ROWS * COLUMNS

    def run(*outputs):
        return graphc.function([x], list(outputs), device="cpu")(mostly_zero())

    total, where, rows, columns, product = run(x.sum(), x.argmax(), x.sum(1), x.max(0), x.dot(x[-2:].T))
    assert (total, where, rows[-1], columns[-2], product[-1, 1]) == (11, size - 2, 8, 5, 30)
    for output, end in [
        (x + 1, [2, 6, 3]),
        (x.flatten().cumsum(), [4, 9, 11]),
        (T.concatenate([x[1:], x[-1:]]), [1, 5, 2]),
        (T.inc_subtensor(x[[ROWS - 1, -1]], 1), [3, 7, 4]),
        (x.T, [0, 0, 2]),
    ]:
        (got,) = run(output)
        assert got.size == size and got.reshape(-1)[-3:].tolist() == end
        del got
