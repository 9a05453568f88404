"""Whole calls: changing shapes, state, threads and devices."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.settings import Config
from tests.models import reader, reader_batch
from tests.support import assert_matches, compiled_modules, run_python


@pytest.mark.sanitize
def test_training_follows_numpy(native, rng):
    (f, ours), (oracle, theirs) = reader(native), reader("numpy")
    for _ in range(3):
        batch = reader_batch(rng)
        for got, expected in zip(f(*batch), oracle(*batch), strict=True):
            assert_matches(got, expected)
    for p, q in zip(ours, theirs, strict=True):
        assert_matches(p.get_value(), q.get_value())


def test_sixty_widths_cost_two_modules(native, rng, request):
    reader(native)[0](*reader_batch(rng))  # so that the thread pool is not counted, whichever test runs first
    cache_dir, f, oracle = (
        request.getfixturevalue("cache_dir"),
        reader(native, False)[0],
        reader("numpy", False)[0],
    )
    for width in rng.permutation(np.arange(8, 68)):
        batch = reader_batch(rng, 2, width)
        for got, expected in zip(f(*batch), oracle(*batch), strict=True):
            assert_matches(got, expected, width, tolerance=1e-4)
    assert compiled_modules(cache_dir) == 2
    assert "*" in graphc.debugprint(f, file="str")


def test_a_size_gives_the_same_bits_compiled_in_or_not(native, rng):
    batch = reader_batch(rng, 5, 300)
    fixed, varying = reader(native, False)[0], reader(native, False)[0]
    varying(*reader_batch(rng))
    for a, b in zip(fixed(*batch), varying(*batch), strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_minibatch_index_costs_no_compilation(native, rng, cache_dir):
    data, x, index = rng.normal(size=(40, 3)), T.dmatrix("x"), T.lscalar("index")
    givens = {x: graphc.shared(data)[index * 4 : (index + 1) * 4]}
    f = graphc.function([index], x.dot(x.T), givens=givens, device=native)
    f(0)
    compiled = compiled_modules(cache_dir)
    for i in range(10):
        assert_matches(f(i), data[4 * i : 4 * i + 4] @ data[4 * i : 4 * i + 4].T)
    assert compiled_modules(cache_dir) == compiled


@pytest.mark.cuda
def test_one_shared_variable_serves_functions_on_every_device():
    total = graphc.shared(np.zeros(2))
    add = {
        d: graphc.function([], total, updates={total: total + 1}, device=d) for d in ("cuda", "cpu", "numpy")
    }
    assert [add[d]()[0] for d in ("cuda", "cpu", "cuda", "numpy", "cuda")] == [0, 1, 2, 3, 4]
    total.get_value(borrow=True)[0] = 50
    assert list(add["cuda"]()) == [50, 5]


def test_threads_take_turns_at_an_update(device):
    count, x = graphc.shared(np.zeros(30000)), T.dscalar("x")
    f = graphc.function([x], (count + x).max(), updates={count: count + 1}, device=device)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(f, [1.0] * 40)) == list(range(1, 41))


def test_threads_do_not_share_intermediates(rng):
    f, batches = reader("cpu", False)[0], [reader_batch(rng, 8, 200) for _ in range(4)]
    expected = [f(*batch)[1] for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        for i, got in enumerate(pool.map(lambda batch: f(*batch)[1], batches * 10)):
            np.testing.assert_array_equal(got, expected[i % 4])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_call_a_threaded_function():
    x = T.dvector("x")
    f, ones = graphc.function([x], T.exp(x - 1).sum(), device="cpu"), np.ones(200_000)
    assert f(ones) == len(ones)
    context = multiprocessing.get_context("fork")
    result = context.Value("d")
    child = context.Process(target=lambda: setattr(result, "value", f(ones)), daemon=True)
    child.start()
    child.join(60)
    assert result.value == len(ones)


SCRIPT = """
import graphc, graphc.tensor as T
x = T.dvector()
f = graphc.function([x], x * 2)
print(f([1, 2]), f.device, f.plan((2,)))
"""


def test_without_a_gpu_auto_says_why_and_cuda_says_what_is_missing():
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    printed = run_python("-c", SCRIPT, flags="device=auto", environment=hidden).stdout
    assert "[2. 4.] cpu" in printed and "CUDA is not available" in printed
    failed = run_python("-c", SCRIPT, flags="device=cuda", environment=hidden, check=False)
    assert "graphc.DeviceError: CUDA is not available" in failed.stderr and "GPU" in failed.stderr


@pytest.mark.cuda
def test_auto_takes_the_gpu():
    assert "[2. 4.] cuda:0" in run_python("-c", SCRIPT, flags="device=auto").stdout


def test_without_a_compiler_it_warns_and_runs_on_numpy(tmp_path):
    flags = f"device=cpu,cache_dir={tmp_path}"
    done = run_python("-c", SCRIPT, flags=flags, environment={"CC": "no-such-compiler"})
    assert "[2. 4.] numpy" in done.stdout and "mul on NumPy" in done.stdout
    assert done.stderr.count("no C compiler was found") == 1


def test_settings_are_read_and_checked():
    config = Config(" device=cuda:1, floatX=float32,,cache_dir=/a b")
    assert (config.device, config.floatX, config.cache_dir) == ("cuda:1", "float32", "/a b")
    for flags, message in [
        ("devise=cpu", "no setting 'devise'"),
        ("device=gpu", "must be auto"),
        ("tune", "name=value"),
        ("device=cuda:" + "9" * 5000, r"must be auto.{,150}$"),
        ("tune_seconds=\u0663", "must be a number"),
        ("cache_limit_mb=0", "must be a whole number"),
        ("cache_dir=a\0b", "must be a folder"),
        ("cache_dir=\ud800", "can spell"),
    ]:
        with pytest.raises(ValueError, match=f"GRAPHC_FLAGS: .*{message}"):
            Config(flags)
    with pytest.raises(ValueError, match="device must be"):
        graphc.function([], [], device="tpu")


def test_an_input_that_the_graph_mentions_may_be_given_or_left_out():
    x, y = T.dvectors("x", "y")
    for output in (
        T.grad((x**2).sum() + y.sum(), x),
        graphc.map(lambda v, unused: v * 2, x, y)[0],
        graphc.ifelse.ifelse(x[0], [x * 2, y], [x, y])[0],
    ):
        assert graphc.function([x, y], output)([3], [0]) == graphc.function([x], output)([3]) == 6


def test_numbers_and_earlier_keys_can_stand_in():
    a, b, count = T.dscalar("a"), T.dscalar("b"), graphc.shared(5)
    f = graphc.function([], b + count, givens=[(a, 2), (b, a + 1)], updates={count: 0})
    assert f.copy(delete_updates=True)() == f() == 8 and f() == 3


def test_a_defaults_value_can_be_read_and_set_by_name():
    a = T.dscalar("a")
    f = graphc.function([graphc.In(a, value=1, update=a + 1)], a)
    f["a"] = 7
    assert f() == 7 and f["a"] == 8
