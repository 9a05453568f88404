"""Pinning on several threads, and prefetch's uploads: their overlap, their order and their memory."""

import itertools
import threading
from collections import defaultdict
from queue import SimpleQueue

import ml_dtypes
import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.runtime.cuda import driver, executable, pinning, replay, uploads
from graphc.runtime.cuda.array import CudaArray
from tests import gpusim
from tests.backends.cuda.driver_support import ONES, counter, meddle, the_gpu

PATIENCE = 60  # seconds, after which a thread is taken to hang
NOT_READY = 600


def numbered(count):
    return [n * ONES for n in range(count)]


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (executable, pinning):
        monkeypatch.setattr(module, "PIECE", 64)
    monkeypatch.setattr(pinning, "thread_count", lambda: 3)


@pytest.fixture
def new_uploader(monkeypatch):
    """No earlier test's memory serves this one."""
    monkeypatch.setattr(uploads, "_idle", defaultdict(list))


# Pinning


def test_any_layout_is_pinned_in_row_major_order_and_each_byte_is_sent_once(small_pieces, rng):
    x = rng.normal(size=(3, 50, 7)).astype("float32")
    half = x.astype(ml_dtypes.bfloat16)
    for given in (x, x.T, x[::-1, ::2], x[1, :, 2], np.broadcast_to(x[0, 0], (40, 7)), half, half.T, x > 0):
        pinned, arrived = np.zeros(given.nbytes + 8, "uint8"), np.zeros(given.nbytes + 8, "int64")

        def send(start, stop, pinned=pinned, arrived=arrived):
            assert stop - start <= 64 and threading.current_thread() is threading.main_thread()
            arrived[start:stop] += pinned[start:stop]

        pinning.pin(given, pinned, 3, send)
        assert arrived.tolist() == pinned.tolist() == [0] * 3 + list(given.tobytes()) + [0] * 5


def copy_in_step(monkeypatch, threads, then=lambda: None):
    """Each thread's first piece waits until that many threads have one. Returns the pieces' threads."""
    barrier, copy, copiers = threading.Barrier(threads, timeout=PATIENCE), np.copyto, []

    def copyto(*arguments):
        if threading.current_thread() not in copiers:
            barrier.wait()
        then()
        copy(*arguments)
        copiers.append(threading.current_thread())

    monkeypatch.setattr(np, "copyto", copyto)
    return copiers


@pytest.mark.cuda
def test_a_call_pins_a_large_argument_on_several_threads(small_pieces, monkeypatch):
    x, small, values = T.fvector("x"), T.fvector("small"), np.arange(301, dtype="float32")
    f = graphc.function([small, x], [x, small], device="cuda")
    f(ONES, 0 * values)
    copiers = copy_in_step(monkeypatch, 3)
    assert [result.tolist() for result in f(2 * ONES, values)] == [values.tolist(), [2] * 4]
    assert len(set(copiers)) == 3


def test_no_helper_writes_to_pinned_memory_after_ctrl_c(small_pieces, monkeypatch):
    waited, wait = threading.Event(), pinning._Share.wait

    def interrupt_or_lag():
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        waited.wait(PATIENCE)

    monkeypatch.setattr(pinning._Share, "wait", lambda share: (waited.set(), wait(share)))
    copiers, pinned = copy_in_step(monkeypatch, 3, interrupt_or_lag), np.zeros(6400, "uint8")
    with pytest.raises(KeyboardInterrupt):
        pinning.pin(np.ones(6400, "uint8"), pinned, 0, print)
    assert len(copiers) == 2 and pinned.sum() == 2 * 64


# Overlap and order


class Gated:
    """Each batch but the first is drawn and uploaded during a call of `let_one_through`."""

    def __init__(self, monkeypatch, batches):
        self._batches, self._gate, self._arrived = batches, threading.Semaphore(0), SimpleQueue()
        self.left, self._is_gated, upload = len(batches) - 1, False, uploads.Uploader.upload

        def noted(*arguments):
            arrays = upload(*arguments)
            if self._is_gated:
                self._arrived.put(None)
            return arrays

        monkeypatch.setattr(uploads.Uploader, "upload", noted)

    def __iter__(self):
        yield self._batches[0]
        self._is_gated = True
        for batch in self._batches[1:]:
            assert self._gate.acquire(timeout=PATIENCE)
            yield batch

    def let_one_through(self):
        """The bytes that went to the GPU meanwhile."""
        if not self.left:
            return 0
        before, self.left = gpusim.counters(), self.left - 1
        self._gate.release()
        self._arrived.get(timeout=PATIENCE)
        return (gpusim.counters() - before).bytes_to_device


@pytest.mark.simulated
@pytest.mark.parametrize("keeps", [False, True])
def test_a_batch_arrives_while_the_step_before_is_queued_and_holds_the_gpu(monkeypatch, keeps):
    (f, total), gpu, seen, kept = counter(), the_gpu(), [], []
    for x in graphc.prefetch(numbered(4), "cuda"):
        f(x)
    source, wait = Gated(monkeypatch, numbered(9)), gpu.wait

    def upload_then_wait():
        seen.append((source.let_one_through(), driver.function("cuStreamQuery")(None)))
        wait()

    monkeypatch.setattr(gpu, "wait", upload_then_wait)
    for x in graphc.prefetch(source, "cuda"):
        f(x)
        kept += [x] * keeps
    assert seen == [(ONES.nbytes, NOT_READY)] * 8 + [(0, NOT_READY)]
    assert total.get_value()[0] == sum(range(4)) + sum(range(9))


@pytest.mark.simulated
def test_an_upload_spoils_no_recording(monkeypatch):
    (f, total), moved = counter(), []
    f(ONES), list(map(len, graphc.prefetch(numbered(4), "cuda")))
    source = Gated(monkeypatch, numbered(4))
    meddle(monkeypatch, lambda: moved.append(source.let_one_through()))
    before = gpusim.counters()
    for x in graphc.prefetch(source, "cuda"):
        f(x)
    assert moved == [ONES.nbytes] * 3 + [0] and (gpusim.counters() - before).graph_launches == 4
    assert total.get_value()[0] == 1 + sum(range(4))


@pytest.mark.cuda
def test_a_dropped_batch_is_overwritten_only_after_the_work_that_is_queued_on_it():
    gpu, copies = the_gpu(), []
    for x in graphc.prefetch(numbered(10), "cuda"):
        with gpu.current():
            copies.append(CudaArray(gpu, x.shape, x.dtype).fill_from(x))  # nothing waits for it
    assert [np.asarray(x)[0] for x in copies] == list(range(10))


@pytest.mark.cuda
def test_memory_from_the_pool_is_written_only_after_the_work_that_is_queued_on_it(new_uploader):
    gpu, addresses, values = the_gpu(), [], np.arange(777, dtype="float32")

    def batches():
        with gpu.current():
            dropped = CudaArray(gpu, values.shape, "float32")
            gpu.driver.memset_d8_async(dropped.address, 0xFF, dropped.nbytes)
            addresses.append(dropped.address)
        del dropped
        yield values

    (x,) = graphc.prefetch(batches(), "cuda")
    assert [x.address] == addresses and np.array_equal(x, values)


@pytest.mark.cuda
def test_a_batch_larger_than_pinned_memory_goes_in_rounds(new_uploader, small_pieces, monkeypatch, rng):
    monkeypatch.setattr(uploads, "MOST_PINNED", 500)
    x = rng.normal(size=(3, 50, 7)).astype("float32")
    batch = [x[0, 0] > 0, x, x.transpose(0, 2, 1), x.astype(ml_dtypes.bfloat16), x[0, 0]]
    uploader = uploads.Uploader.take(the_gpu())
    got = uploader.upload(uploader.next_slot(), batch)
    assert [np.asarray(y).tobytes() for y in got] == [y.tobytes() for y in batch]


# Memory


@pytest.mark.simulated
@pytest.mark.parametrize("depth", [1, 2, 7])
def test_a_step_replays_its_graphs_and_allocates_nothing_epoch_after_epoch(new_uploader, monkeypatch, depth):
    (f, total), recorded, graph = counter(), [], replay.Graph
    f(0 * ONES), f(0 * ONES), f(0 * ONES)  # its state has found its two places
    monkeypatch.setattr(replay, "Graph", lambda *arguments: recorded.append(1) or graph(*arguments))

    def epochs(lengths):
        for length in lengths:
            for x in graphc.prefetch(numbered(length), "cuda", depth):
                yield f(x)

    steps = epochs([9, 9, 9, 9, 9, 10, 7, 11])
    list(itertools.islice(steps, 45))
    before = gpusim.counters()
    count, counts = len(list(steps)), gpusim.counters() - before
    assert count == counts.launches == counts.graph_launches == 28
    assert len(recorded) <= 4 * 2  # places for a batch, and for the state
    assert (counts.allocations, counts.frees, counts.bytes_on_device) == (0, 0, 0)
    assert counts.bytes_to_device == count * ONES.nbytes
    assert total.get_value()[0] == 5 * sum(range(9)) + sum(range(10)) + sum(range(7)) + sum(range(11))


@pytest.mark.simulated
def test_short_batches_take_no_new_memory_and_kept_labels_keep_no_images(new_uploader):
    pool, images, kept = the_gpu().pool, np.zeros(2**16, "float32"), []
    with the_gpu().current():
        pool.release()
    before = pool.held_bytes
    for _, labels in graphc.prefetch([(images[1000 * n :], n * ONES) for n in range(30)], "cuda"):
        kept.append(labels)
    assert 3 * images.nbytes < pool.held_bytes - before < 4 * images.nbytes + 1000
    assert [np.asarray(labels)[0] for labels in kept] == list(range(30))
    del _
    with the_gpu().current():
        pool.release()
    assert pool.held_bytes - before < 1000


@pytest.mark.cuda
def test_two_loops_at_once_have_memory_of_their_own_and_pass_device_arrays_on():
    first = graphc.prefetch(numbered(9), "cuda")
    second = graphc.prefetch(((x, -np.asarray(x)) for x in graphc.prefetch(numbered(9), "cuda")), "cuda")
    got = [[np.asarray(x)[0] for x in (a, b, c)] for a, (b, c) in zip(first, second, strict=True)]
    assert got == [[n, n, -n] for n in range(9)]


@pytest.mark.simulated
def test_a_batch_that_does_not_fit_is_reported_in_its_turn_and_the_process_goes_on():
    (f, total), huge = counter(), np.broadcast_to(np.float32(1), 2**22)
    with the_gpu().current():
        the_gpu().workspace.release(), the_gpu().pool.release()
    with gpusim.memory_limit(2**20):
        with pytest.raises(graphc.OutOfMemoryError, match=r"a prefetched batch needs 16\.00 MiB"):
            for x in graphc.prefetch([ONES, ONES, huge, ONES], "cuda"):
                f(x)
        for x in graphc.prefetch([ONES], "cuda"):
            f(x)
    assert total.get_value()[0] == 3


@pytest.mark.simulated
def test_a_narrower_dtype_crosses_the_bus_as_it_is_and_its_conversion_is_replayed_too():
    (f, total), pixels = counter(), np.full(4, 200, "uint8")
    for _ in range(2):
        before = gpusim.counters()
        for x in graphc.prefetch([pixels] * 12, "cuda"):
            f(x)
        counts = gpusim.counters() - before
    assert (counts.launches, counts.graph_launches, counts.allocations) == (24, 24, 0)
    assert counts.bytes_to_device == 12 * pixels.nbytes and total.get_value()[0] == 24 * 200
