"""Writes to a few elements of a large tensor, which are made in place."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.runtime.cpu import executable
from graphc.runtime.cuda.gpu import Gpu
from tests import gpusim
from tests.support import assert_matches


def place_of(variable):
    (array,) = (
        x
        for place, x in variable.storage.copies.items()
        if place != "host" or len(variable.storage.copies) == 1
    )
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return array.address if hasattr(array, "address") else array.buffer.int_ptr


def two_tables(device):
    a, b, steps = graphc.shared(np.zeros((50, 3))), graphc.shared(np.ones((40, 3))), graphc.shared(0)
    i, j = T.lvector(), T.lvector()
    updates = {a: T.inc_subtensor(a[i], a[0] + 1), b: T.set_subtensor(b[j], b[j] * 2), steps: steps + 1}
    return graphc.function([i, j], a[i].sum(), updates=updates, device=device), a, b, steps


def test_rows_are_updated_where_they_lie_and_a_failed_call_changes_none(native):
    (f, *state), (oracle, *exact) = two_tables(native), two_tables("numpy")
    calls, places = [([0, 3, 3], [5, 6]), ([0, 1], [5]), ([2, 0, 7], [39, -1])], set()
    for arguments in calls * 2:
        assert f(*arguments) == oracle(*arguments)
        places.add(tuple(map(place_of, state[:2])))
        for bad in ([0, 50], [1]), ([0], [1, 40]):
            with pytest.raises(graphc.IndexRangeError):
                f(*bad)
    assert len(places) == 1
    for got, wanted in zip(state, exact, strict=True):
        np.testing.assert_array_equal(got.get_value(), wanted.get_value())


def test_a_value_that_the_user_holds_is_not_edited(native):
    f, a, _, _ = two_tables(native)
    f([1], [1])
    held = a.get_value(borrow=True)
    f([1], [1])
    assert held[1, 0] == 1 and a.get_value()[1, 0] == 2


@pytest.mark.cuda
def test_an_interrupt_after_the_edits_leaves_all_the_updates(monkeypatch):
    (f, a, _, steps), wait = two_tables("cuda"), Gpu.wait
    f([1], [1])

    def interrupted(gpu):
        monkeypatch.setattr(Gpu, "wait", wait)
        wait(gpu)
        raise KeyboardInterrupt

    for arguments, count in ((([1], [1]), 2), (([1], [99]), 2), (([1], [1]), 3)):
        monkeypatch.setattr(Gpu, "wait", interrupted)
        with pytest.raises(KeyboardInterrupt):
            f(*arguments)
        assert a.get_value()[1, 0] == steps.get_value() == count


@pytest.mark.parametrize("by_slice", [False, True])
def test_a_cache_is_written_in_place_before_it_is_read(native, by_slice, rng):
    caches, x, t = [graphc.shared(np.zeros((20, 4))) for _ in range(2)], T.dvector(), T.lscalar()
    h, updates = x, {}
    for cache in caches:
        updates[cache] = new = (
            T.set_subtensor(cache[t : t + 1], h[None]) if by_slice else T.set_subtensor(cache[t], h)
        )
        h = T.tanh(new[: t + 1].sum(0))
    f, exact, places = graphc.function([x, t], h, updates=updates, device=native), np.zeros((2, 20, 4)), set()
    for step, row in enumerate(rng.normal(size=(5, 4))):
        got = f(row, step)
        for layer in exact:
            layer[step] = row
            row = np.tanh(layer.sum(0))
        assert_matches(got, row)
        places.add(tuple(map(place_of, caches)))
    assert len(places) == 1


def test_a_slice_may_be_moved_within_its_own_tensor(native):
    x = graphc.shared(np.arange(5000.0))
    shifted = T.inc_subtensor(T.set_subtensor(x[1:], x[:-1])[:2], x[-2:])
    graphc.function([], updates={x: shifted}, device=native)()
    assert x.get_value().tolist() == [4998, 4999, *range(1, 4999)]


def test_reads_and_writes_in_a_loop(native, rng):
    table, i = T.dmatrix(), T.lmatrix()

    def step(rows, h, memory):
        h = T.tanh(table[rows[0]] + h + memory[rows[1]])
        return h, T.set_subtensor(memory[rows[0]], h)

    (states, memories), _ = graphc.scan(step, i, [table[0], T.cos(table)])
    cost = T.sin(states).sum() + T.sqr(memories[-1]).sum()
    f, oracle = (
        graphc.function([table, i], [cost, graphc.grad(cost, table)], device=d) for d in (native, "numpy")
    )
    values = rng.normal(size=(30, 4)), rng.integers(6, size=(9, 2))
    for got, exact in zip(f(*values), oracle(*values), strict=True):
        assert_matches(got, exact)
    direction = rng.normal(size=(30, 4))
    ahead, behind = (f(values[0] + sign * 1e-6 * direction, values[1])[0] for sign in (1, -1))
    assert (f(*values)[1] * direction).sum() == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


@pytest.mark.simulated
def test_a_loops_traffic_does_not_grow_with_its_steps_times_its_tables():
    table, i = T.fmatrix(), T.lvector()

    def step(row, h, memory):
        h = T.tanh(table[row] + h + memory[row - 1])
        return h, T.set_subtensor(memory[row], h)

    (states, memories), _ = graphc.scan(step, i, [table[0], T.cos(table)])
    f = graphc.function([table, i], graphc.grad(states.sum() + memories[-1].sum(), table), device="cuda")

    def stored_bytes(steps):
        with gpusim.profile() as kernels:
            f(values, np.arange(steps))
        return sum(kernel.store_bytes_used for kernel in kernels.values())

    values = np.ones((4096, 8), "float32")
    assert 0 < stored_bytes(12) - stored_bytes(2) < values.nbytes


def test_a_strided_table_is_read_where_it_lies(rng, monkeypatch):
    x, i = T.fmatrix(), T.lvector()
    f, whole = (
        graphc.function([x, i], [x[i], x[i, i % 7]], device="cpu"),
        rng.standard_normal((4000, 128), "float32"),
    )
    monkeypatch.setattr(executable, "dense", None)
    for table in (whole[:, :64], whole[::-1, ::2], np.asfortranarray(whole[:, 64:]), whole[:, 64:].copy()):
        rows, elements = f(table, wanted := np.array([3, -1, 2000]))
        np.testing.assert_array_equal(rows, table[wanted])
        np.testing.assert_array_equal(elements, table[wanted, wanted % 7])


def test_a_gradient_through_only_the_last_row_of_a_stack(rng):
    def gradients(last):
        x, h = T.dmatrix(), T.dvector()
        (a, b), _ = graphc.scan(lambda row, a, b: (T.tanh(row + a * b), b * T.cos(a)), x, [h, h + 1])
        cost = T.sqr(last(a)).sum() + last(b).prod()
        first = graphc.grad(cost, [x, h])
        return graphc.function([x, h], [*first, graphc.grad(first[0].max(), h)], device="numpy")

    values = rng.normal(size=(4, 3)), rng.normal(size=3)
    by_index, by_slice = gradients(lambda x: x[-1]), gradients(lambda x: x[::-1][:1].sum(0))
    for got, exact in zip(by_index(*values), by_slice(*values), strict=True):
        assert_matches(got, exact)
