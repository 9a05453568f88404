"""`graphc.prefetch`: what it yields on every device, and how its thread ends."""

import itertools
import threading
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import prefetching
from tests.support import run_python

PATIENCE = 60  # seconds, after which a thread is taken to hang
Pair = namedtuple("Pair", "images labels")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def place(request):
    """Not named `device`, whose cases are sampled: these compile next to nothing."""
    return request.param


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "graphc-prefetch"]


def counting():
    return (np.full(4, n, "float32") for n in itertools.count())


def test_a_loop_trains_as_it_does_without_prefetch(device, rng):
    images, labels = rng.normal(size=(23, 5)).astype("float32"), rng.integers(3, size=23)
    batches = [(images[n : n + 4], labels[n : n + 4]) for n in range(0, 23, 4)]  # the last is short

    def losses(device, epochs):
        graphc.nn.manual_seed(0)
        model, x, y = graphc.nn.Linear(5, 3), T.fmatrix(), T.lvector()
        loss = graphc.nn.CrossEntropyLoss()(model(x), y)
        updates = graphc.optim.SGD(model.parameters(), 0.1).updates(loss)
        train = graphc.function([x, y], loss, updates=updates, device=device, dynamic_axes={x: 0})
        return [train(x, y) * len(y) for epoch in epochs for x, y in epoch]

    got = losses(device, (graphc.prefetch(batches, device) for _ in range(3)))
    np.testing.assert_allclose(got, losses("numpy", [batches] * 3), rtol=1e-5)


def test_a_batch_keeps_its_form_and_what_is_no_tensor_passes_through(place):
    x, names, thing = np.arange(6).reshape(2, 3), np.array(["a", "bc"]), object()
    batch = {"pair": Pair(x, [x + 1, 2.5]), "others": ("text", None, np.float32(3), thing), 7: names}
    (got,) = graphc.prefetch([batch], place)
    assert list(got) == list(batch) and (type(got["pair"]), type(got["pair"].labels)) == (Pair, list)
    assert type(got["others"]) is tuple and all(map(lambda a, b: a is b, got["others"], batch["others"]))
    assert got[7].tolist() == ["a", "bc"] and not np.shares_memory(got[7], names)
    first, (second, number) = got["pair"]
    assert np.array_equal(first, x) and np.array_equal(second, x + 1) and number == 2.5
    assert (first.shape, first.ndim, first.size, len(first), first.dtype) == ((2, 3), 2, 6, 2, "int64")
    assert hasattr(first, "__cuda_array_interface__") == (place == "cuda")
    assert list(graphc.prefetch([], place)) == [] and list(graphc.prefetch([(), 1], place)) == [(), 1]


def test_arrays_of_any_layout_and_dtype_arrive(place, rng, tmp_path):
    x = rng.normal(0, 50, (5, 4, 3))
    np.save(tmp_path / "x.npy", x)
    layouts = [x.T, x[::-2, :, 1], np.broadcast_to(x[0, 0], (7, 3)), x[:0], x[0, 0, 0, ...], x.astype(">f4")]
    dtypes = [
        x > 0,
        x.astype("int8")[0, 0],
        x.astype("float16"),
        x.astype(ml_dtypes.bfloat16).T,
        x.astype("int64"),
    ]
    batch = [*layouts, *dtypes, np.load(tmp_path / "x.npy", "r")[1:3]]
    (got,) = graphc.prefetch([batch], place)
    for moved, given in zip(got, batch, strict=True):
        assert hasattr(moved, "__cuda_array_interface__") == (place == "cuda")
        np.testing.assert_array_equal(np.asarray(moved), np.array(given, given.dtype.name), strict=True)


def test_another_library_s_arrays_on_the_host_are_taken(place):
    class Foreign:
        def __init__(self, x):
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    (got,) = graphc.prefetch([Foreign(np.arange(3))], place)
    assert np.asarray(got).tolist() == [0, 1, 2]


def test_a_function_widens_a_dtype_and_refuses_to_narrow_one(place):
    x = T.fmatrix("x")
    f, pixels = graphc.function([x], x / 2, device=place), np.arange(250, 256, dtype="uint8").reshape(2, 3)
    narrow, wide = graphc.prefetch([pixels, pixels.astype("float64")], place)
    assert f(narrow).tolist() == (pixels / 2).tolist()
    with pytest.raises(graphc.GraphTypeError, match="expected float32, got float64"):
        f(wide)
    with pytest.raises(graphc.GraphTypeError, match="got a masked one"):
        f(*graphc.prefetch([np.ma.array(pixels, mask=pixels > 252)], place))


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_kept_batches_stay_as_they_were_though_the_source_reuses_its_buffer(place, depth):
    def batches():
        buffer = np.empty(4, "float32")
        for n in range(14):
            buffer[:] = n
            yield buffer, buffer[:2]

    kept = [batch[n % 2] for n, batch in enumerate(graphc.prefetch(batches(), place, depth))]
    list(graphc.prefetch(itertools.repeat((np.zeros(4, "float32"),) * 2, 6), place))
    assert [np.asarray(x).tolist() for x in kept] == [[n] * (2 if n % 2 else 4) for n in range(14)]


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_it_reads_as_far_ahead_as_it_is_asked_to(place, depth):
    drawn, far_enough = [], threading.Event()

    def batches():
        for x in counting():
            drawn.append(threading.current_thread())
            if len(drawn) == 1 + depth:
                far_enough.set()
            yield x

    ahead = graphc.prefetch(batches(), place, depth)
    assert np.asarray(next(ahead))[0] == 0 and far_enough.wait(PATIENCE)
    ahead.close()
    assert len(drawn) == 1 + depth and threading.current_thread() not in drawn and not readers()


@pytest.mark.parametrize("depth", [2, 4])
@pytest.mark.parametrize("kind", [OSError, SystemExit])
def test_an_exception_from_the_source_comes_after_the_batches_before_it(place, depth, kind):
    def unreadable():
        yield from itertools.islice(counting(), 3)
        raise kind("no such image")

    seen, ahead = [], graphc.prefetch(unreadable(), place, depth)
    with pytest.raises(kind, match="no such image") as caught:
        seen.extend(np.asarray(x)[0] for x in ahead)
    assert seen == [0, 1, 2] and caught.traceback[-1].name == "unreadable"
    assert list(ahead) == [] and not readers()


@pytest.mark.parametrize("depth", [2, 4])
def test_leaving_the_loop_ends_the_thread_and_lets_go_of_the_source(place, depth):
    closed = []

    def batches():
        try:
            yield from counting()
        finally:
            closed.append(True)

    for _ in graphc.prefetch(batches(), place, depth):
        break
    with pytest.raises(KeyboardInterrupt):
        for _ in graphc.prefetch(batches(), place, depth):
            raise KeyboardInterrupt
    graphc.prefetch(batches(), place, depth)  # never started
    assert closed == [True, True] and not readers()


def test_leaving_the_loop_does_not_wait_for_a_source_that_blocks(place, monkeypatch):
    monkeypatch.setattr(prefetching, "_STOP_SECONDS", 0)
    blocked, freed = threading.Event(), threading.Event()

    def batches():
        yield np.zeros(4, "float32")
        blocked.set(), freed.wait(PATIENCE)
        yield np.full(4, -1, "float32")

    for _ in graphc.prefetch(batches(), place):
        assert blocked.wait(PATIENCE)
        break
    (late,) = readers()
    for n, x in enumerate(itertools.islice(graphc.prefetch(counting(), place), 8)):
        freed.set(), late.join(PATIENCE)  # its batch must land in none of this loop's
        assert np.asarray(x)[0] == n and not late.is_alive()
    for thread in readers():
        thread.join(PATIENCE)


def test_bad_arguments_are_refused_at_once():
    for depth in (0, -1, 1.5, True, None):
        with pytest.raises(ValueError, match="depth must be a whole number"):
            graphc.prefetch([], depth=depth)
    with pytest.raises(TypeError, match="not iterable"):
        graphc.prefetch(counting)
    with pytest.raises(ValueError, match="device"):
        graphc.prefetch([], "tpu")


_ENDINGS = """
import itertools, os, signal, sys, threading, warnings
import numpy as np, graphc
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

def endless():
    return graphc.prefetch(itertools.repeat(np.ones(2**20, "float32")))

def stuck():
    yield 0
    waiting.wait()
    while not interrupted.wait(0.05):  # a signal that comes just as a wait begins does not end it
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

def interrupt(*_):
    if not interrupted.is_set():
        interrupted.set()
        raise KeyboardInterrupt

waiting, interrupted = threading.Event(), threading.Event()
signal.signal(signal.SIGINT, interrupt)
try:
    for _ in graphc.prefetch(stuck()):
        waiting.set()
except KeyboardInterrupt:
    print("interrupted", threading.active_count(), flush=True)

next(unfinished := endless())
if not os.fork():
    try:
        next(unfinished)
    except RuntimeError as error:
        print(error)
    sys.exit()
print(os.wait()[1], int(np.asarray(next(unfinished)).sum()))

def train():
    for _ in endless():
        training.set()

training = threading.Event()
threading.Thread(target=train, daemon=True).start()
training.wait()
"""


def test_ctrl_c_a_fork_and_exit_in_the_middle_of_a_loop_are_clean(place):
    done = run_python("-c", _ENDINGS, flags=f"device={place}")
    child = "prefetch cannot go on in a forked child, which lacks its thread"
    assert (done.stdout.splitlines(), done.stderr) == (["interrupted 1", child, "0 1048576"], "")
