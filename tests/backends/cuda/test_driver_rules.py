"""What the CUDA driver demands of a call: its limits, recording, and memory."""

import gc
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.backends.cuda.tiles import tiles
from graphc.backends.gpu import lattice
from graphc.runtime.cuda import driver, memory
from tests import gpusim
from tests.backends.cuda.driver_support import ONES, Probe, counter, meddle, the_gpu
from tests.support import assert_matches


def source_for(inputs, outputs, *shapes):
    return graphc.function(inputs, outputs).plan(*shapes, target="sm_90").source


# Limits


def test_indices_are_wide_for_a_huge_tensor_and_for_a_template_with_as_many_items():
    x = T.fvector("x")
    for y, length in ((2 * x, 2**32), (x.sum(), 2**32), (Probe(2**31 + 5)(x), 4)):
        assert "typedef i64 idx;" in source_for([x], y, (length,))
    assert "typedef i32 idx;" in source_for([x], Probe(2**20)(x), (4,))


@pytest.mark.cuda
def test_more_blocks_than_a_grid_holds_is_a_clear_error():
    x = T.fvector("x")
    f = graphc.function([x], Probe(2**41)(x), device="cuda")
    for _ in range(5):
        with pytest.raises(graphc.DeviceError, match=r"8,589,934,592 blocks.*2,147,483,647 at most"):
            f(ONES)


@pytest.mark.parametrize(
    "build",
    [T.concatenate, sum, lambda xs: [2 * x for x in xs], lambda xs: T.stack(xs).max(0)],
    ids=["concatenate", "sum", "small maps", "stack"],
)
def test_six_hundred_tensors_stay_within_the_parameters_that_every_driver_takes(build):
    xs = [T.fvector() for _ in range(600)]
    source = source_for(xs, build(xs), *[(5,)] * len(xs))
    lists = re.findall(r"__global__ void __launch_bounds__\(.*?\) \w+\((.*?)\)", source)
    assert 0 < max(8 * len(parameters.split(",")) for parameters in lists) <= 4096


def test_every_tile_fits_the_smallest_gpu_that_has_its_precision():
    for precision, kilobytes in (("float32", 48), ("tf32", 99), ("bfloat16", 99)):
        assert max(tile.shared_bytes for tile in tiles(precision)) <= kilobytes * 1024


@pytest.mark.sweep
@pytest.mark.cuda
@pytest.mark.parametrize("past", [0, 1])
def test_ctc_labels_on_both_sides_of_48_kb_of_shared_memory(rng, past):
    length = (48 * 1024 // lattice.STATE_BYTES - 1) // 2 + past
    x, labels, frames = T.ftensor3("x"), T.imatrix("labels"), T.ivector("frames")
    cost = T.nnet.ctc_loss(x, labels, frames, 0).sum()
    padded = np.full((1, length), -1, "int32")
    padded[0, :3] = 1, 2, 1
    values = rng.normal(size=(9, 1, 3)).astype("float32"), padded, [9]
    got, expected = (
        graphc.function([x, labels, frames], [cost, graphc.grad(cost, x)], device=device)(*values)
        for device in ("cuda", "numpy")
    )
    for a, b in zip(got, expected, strict=True):
        assert_matches(a, b)


# Recording


def assert_replays(f):
    for _ in range(4):
        f(ONES)
    before = gpusim.counters()
    f(ONES)
    assert (gpusim.counters() - before).graph_launches == 1


@pytest.mark.simulated
def test_a_spoiled_recording_fails_no_call_and_is_tried_three_times(monkeypatch):
    (f, total), (g, other), attempts = counter(), counter(), []

    def wait_for_the_context():
        attempts.append(driver._library().cuCtxSynchronize())

    with monkeypatch.context() as patch:
        meddle(patch, wait_for_the_context)
        f(ONES), f(ONES)
        with pytest.warns(UserWarning, match="cannot record a CUDA graph") as caught:
            for _ in range(8):
                g(ONES)
    assert len(caught) == 1 and len(attempts) == 1 + 3 and all(attempts)
    assert_replays(f)
    assert (total.get_value()[0], other.get_value()[0]) == (7, 8)


@pytest.mark.simulated
@pytest.mark.parametrize("after", ["cuStreamBeginCapture_v2", "spoiling", "cuStreamEndCapture"])
def test_ctrl_c_in_a_recording_changes_nothing_and_leaves_the_stream_usable(monkeypatch, after):
    (f, total), call = counter(), driver.call

    def interrupted(function, *arguments):
        call(function, *arguments)
        if function == after:
            raise KeyboardInterrupt

    def spoil():
        driver._library().cuCtxSynchronize()
        raise KeyboardInterrupt

    f(ONES)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        meddle(patch, spoil) if after == "spoiling" else patch.setattr(driver, "call", interrupted)
        f(ONES)
    assert_replays(f)
    assert total.get_value()[0] == 6


@pytest.mark.cuda
def test_ctrl_c_just_after_the_context_is_pushed_leaves_none_pushed(monkeypatch):
    context = the_gpu()._context

    class Interrupted:
        pop = staticmethod(context.pop)

        def push(self):
            context.push()
            raise KeyboardInterrupt

    monkeypatch.setattr(the_gpu(), "_context", Interrupted())
    with pytest.raises(KeyboardInterrupt), the_gpu().current():
        pass
    if left := the_gpu().driver.Context.get_current():
        context.pop()  # or PyCUDA would abort the tests
    assert not left


@pytest.mark.cuda
def test_a_call_leaves_the_recording_of_another_library_valid():
    (f, total), device = counter(), the_gpu()
    f(ONES)
    with device.current():
        stream = device.driver.Stream(flags=1)
        driver.Graph(stream, lambda _: f(ONES)).close()
        del stream
    assert total.get_value()[0] == 2


@pytest.mark.simulated
def test_garbage_may_be_collected_during_a_recording(monkeypatch):
    (f, total), doomed = counter(), [counter()[0]]
    assert_replays(doomed[0])
    meddle(monkeypatch, lambda: (doomed.clear(), gc.collect(1)))
    assert_replays(f)
    assert not doomed and total.get_value()[0] == 5


# Memory


@pytest.mark.simulated
def test_modules_of_dropped_functions_are_unloaded_and_the_others_stay():
    x, (kept, total) = T.fvector("x"), counter()
    assert_replays(kept)
    gc.collect()
    before = gpusim.counters()
    for factor in (1234, 1235, 1236):
        assert graphc.function([x], x * np.float32(factor), device="cuda")(ONES)[0] == factor
        gc.collect()
    counts = gpusim.counters() - before
    assert counts.modules == 3 and counts.unloads >= 2
    assert_replays(kept)
    assert total.get_value()[0] == 10


@pytest.mark.simulated
def test_a_module_is_loaded_at_the_cost_of_idle_memory():
    image = b".version 7.0\n.target sm_75\n.address_size 64\n.global .b8 table[1000000];\n"
    with the_gpu().current():
        the_gpu().pool.take(2**21)
        with gpusim.memory_limit(0):
            module = the_gpu().module(image)
        driver.call(
            "cuModuleGetGlobal_v2", byref(c_uint64()), byref(size := c_size_t()), module._handle, b"table"
        )
        assert size.value == 1_000_000


@pytest.mark.simulated
def test_idle_memory_stays_in_proportion_over_thousands_of_sizes(monkeypatch):
    monkeypatch.setattr(memory, "_ALWAYS_KEPT", 0)
    device = the_gpu()
    with device.current():
        pool, (free, _) = memory.MemoryPool(device.driver, device.wait), device.driver.mem_get_info()
        for size in range(100, 500_000, 100):
            pool.take(size)
            assert free - device.driver.mem_get_info()[0] <= 4 * size
        before = gpusim.counters()
        for size in [300_000, 400_000] * 10:
            pool.take(size)
        assert (gpusim.counters() - before).allocations <= 3
        pool.release()
        assert device.driver.mem_get_info()[0] == free


@pytest.mark.simulated
def test_pinned_memory_that_a_traceback_held_is_not_freed_by_another_thread():
    device = the_gpu()
    with device.current():
        device.workspace.grow(0, 64)
        views = [device.workspace.pinned[:8]]
        device.workspace.release()
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(1) as pool:
        warnings.simplefilter("always")
        pool.submit(views.clear).result()
    assert not caught
