"""Whole calls on a GPU: graph replay, transfers, results that stay, and running out of memory."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.runtime.cuda import executable, pinning
from tests import gpusim
from tests.gpu_support import normal
from tests.models import reader, reader_batch
from tests.support import assert_matches


def counted(call, *arguments):
    before = gpusim.counters()
    result = call(*arguments)
    return result, gpusim.counters() - before


@pytest.mark.cuda
@pytest.mark.sanitize
def test_replayed_steps_train_as_numpy_does_and_a_failed_one_changes_nothing(rng):
    (f, parameters), (oracle, _) = reader("cuda"), reader("numpy")
    for step in range(7):
        images, labels = reader_batch(rng)
        if step == 4:
            before = [p.get_value() for p in parameters]
            with pytest.raises(graphc.LabelError):
                f(images, labels + 9)
            assert all(np.array_equal(p.get_value(), x) for p, x in zip(parameters, before, strict=True))
        for got, expected in zip(f(images, labels), oracle(images, labels), strict=True):
            assert_matches(got, expected, step)


@pytest.mark.simulated
def test_a_repeated_step_is_one_graph_launch_one_wait_and_no_allocation(rng):
    (f, parameters), batch = reader("cuda"), reader_batch(rng)
    first = counted(f, *batch)[1]
    assert first.launches == first.kernels > 5
    for _ in range(2):
        f(*batch)
    for _ in range(4):
        step = counted(f, *batch)[1]
        assert (step.launches, step.graph_launches, step.kernels) == (1, 1, first.kernels)
        assert (step.host_waits, step.allocations, step.frees) == (1, 0, 0)
        assert 0 <= step.bytes_to_device - sum(x.nbytes for x in batch) < 512  # the parameters stay
    assert all(list(p.storage.copies) == ["cuda:0"] for p in parameters)


def test_a_change_to_a_borrowed_value_is_seen(device):
    given, whole = np.zeros(4, "float32"), np.zeros((4, 2), "float32")
    held, viewed, asked = (
        graphc.shared(x, borrow=True) for x in (given, whole[:, 0], np.zeros(4, "float32"))
    )
    f = graphc.function([], T.stack([held, viewed, asked]).sum(1), device=device)
    assert f().tolist() == [0, 0, 0]
    own = asked.get_value(borrow=True)[1:]
    for step in (1, 2):
        given[0] = whole[0, 0] = own[0] = step
        assert f().tolist() == [step] * 3
    own[0] = 7
    del own
    assert f().tolist() == [2, 2, 7]
    asked.get_value(borrow=True)[1] = 8
    assert f().tolist() == [2, 2, 8]


@pytest.mark.simulated
def test_weights_and_unchanged_borrowed_data_are_uploaded_once():
    data, model = np.ones((512, 16), "float32"), graphc.nn.Linear(16, 64)
    held, dropped = graphc.shared(data, borrow=True), graphc.shared(data + 1, borrow=True)
    f = graphc.function([], model(held[:2] + dropped[:2]), device="cuda")
    assert not any(p.storage.lent for p in model.parameters())
    assert counted(f)[1].bytes_to_device > 2 * data.nbytes
    for _ in range(3):
        assert len(held.get_value(borrow=True)) == len(dropped.get_value(borrow=True))
        assert counted(f)[1].bytes_to_device == 0
    data[0, 0] = 5
    assert [counted(f)[1].bytes_to_device for _ in range(2)] == [data.nbytes, 0]


@pytest.mark.simulated
def test_a_loop_is_part_of_the_graph_unless_it_can_stop_early():
    x = T.fvector("x")
    for until, launches in ((False, 1), (True, 0)):

        def step(h, until=until):
            return (2 * h, graphc.until(h.sum() > 9)) if until else 2 * h

        f = graphc.function([x], graphc.scan(step, outputs_info=x, n_steps=6)[0][-1], device="cuda")
        for start, doublings in ((1, 4), (4, 2), (2, 3)):
            result, counts = counted(f, np.full(2, start, "float32"))
            assert list(result) == [start * 2 ** (doublings if until else 6)] * 2
        assert counts.graph_launches == launches


@pytest.mark.simulated
def test_all_small_updates_are_one_launch(rng):
    values = normal(rng, *[(n, 3) for n in range(1, 30)])
    parameters, rate = [graphc.shared(value) for value in values], T.fscalar("rate")
    f = graphc.function([rate], updates=[(p, p - rate * T.sin(p)) for p in parameters], device="cuda")
    assert counted(f, 0.5)[1].kernels == 1
    for p, value in zip(parameters, values, strict=True):
        assert_matches(p.get_value(), value - 0.5 * np.sin(value))


@pytest.mark.cuda
def test_functions_and_threads_share_the_workspace_while_it_grows():
    x = T.fvector("x")
    f = graphc.function([x], (x - x.mean()) * 2, device="cuda")

    def work(size):
        values = np.arange(size, dtype="float32")
        return np.allclose(f(values), 2 * values - (size - 1))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, [5, 5, 5, 3000, 5, 5, 3000, 3000, 90_000, 5, 3000, 90_000] * 2))


@pytest.mark.cuda
def test_arguments_go_in_pieces_or_past_pinned_memory_if_they_are_large(rng, monkeypatch):
    for module in (executable, pinning):
        monkeypatch.setattr(module, "PIECE", 1000)
    monkeypatch.setattr(executable, "MOST_PINNED", 20_000)
    a, b, c = T.fmatrix("a"), T.fmatrix("b"), T.bscalar("c")
    f = graphc.function([a, c, b], [a + c, b - c, c], device="cuda")
    for _ in range(3):
        small, large = normal(rng, (41, 37), (90, 80))
        for got, expected in zip(f(small.T, 3, large[::-1]), [small.T + 3, large[::-1] - 3, 3], strict=True):
            assert_matches(got, expected)


def test_results_can_stay_on_the_device_and_be_arguments(device):
    x, calls = T.fmatrix("x"), T.iscalar("calls")
    inputs = [x, graphc.In(calls, value=0, update=calls + np.int32(1))]
    f = graphc.function(inputs, 2 * x, device=device, keep_on_device=True)
    results = [np.ones((2, 3), "float32")]
    for _ in range(12):
        results.append(f(results[-1]))
    assert [np.asarray(result).sum() for result in results] == [6 * 2**n for n in range(13)]
    assert hasattr(results[1], "__cuda_array_interface__") == (device == "cuda") and f["calls"] == 12
    assert pickle.loads(pickle.dumps(results[1])).tolist() == [[2] * 3] * 2
    assert float(graphc.function([x], x.sum(), device=device, keep_on_device=True)(results[1])) == 12
    d, v = T.dmatrix("d"), T.fvector("v")
    assert graphc.function([x, d], x.sum() + d.sum(), device="cpu")(results[1], results[2]) == 36
    with pytest.raises(TypeError, match="expected 1 dimensions, got 2"):
        graphc.function([v], v, device=device)(results[1])


@pytest.mark.simulated
def test_results_that_stay_cross_no_bus():
    x = T.fvector("x")
    f = graphc.function([x], x + 1, device="cuda", keep_on_device=True)
    result, counts = counted(f, f(np.zeros(1000, "float32")))
    assert (counts.bytes_to_device, counts.bytes_to_host) == (0, 0) and np.asarray(result).sum() == 2000


@pytest.mark.cuda
def test_running_out_of_memory_names_the_largest_buffers_and_the_process_goes_on(driver):
    x, total = T.fvector("x"), graphc.shared(np.float32(0), "total")
    table = T.nnet.softmax(T.outer(x, x))
    f = graphc.function([x], updates={total: total + table.dot(table).sum()}, device="cuda")
    f(np.ones(4, "float32"))
    with pytest.raises(MemoryError) as caught:
        f(np.ones(side := int((0.7 * driver.mem_get_info()[1] / 4) ** 0.5), "float32"))  # one table would fit
    report = str(caught.value)
    assert caught.type is graphc.OutOfMemoryError and report.startswith("cuda:0 is out of memory")
    assert (
        f"{4 * side**2 / 2**30:.2f} GiB  float32({side}, {side})" in report and "test_gpu_calls.py" in report
    )
    f(np.ones(4, "float32"))
    assert_matches(total.get_value(), 8)


@pytest.mark.simulated
def test_idle_memory_is_given_up_for_a_call_that_needs_it():
    n = T.lscalar("n")
    scratch, kept = (
        graphc.function([n], T.ones([n], "int8"), device="cuda", keep_on_device=k) for k in (0, 1)
    )
    scratch(2**21), kept(5)
    with gpusim.memory_limit(2**19):
        assert np.asarray(kept(2**21)).sum() == 2**21
