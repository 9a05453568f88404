"""Threads, forks and signals. What concerns only CUDA is in test_gpu_processes.py."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests.support import assert_matches, run_python


def test_threads_make_the_first_calls_with_different_shapes_and_some_fail(device):
    x, i, count = T.dvector("x"), T.lscalar("i"), graphc.shared(0)
    f = graphc.function([x, i], T.cumsum(x)[i], updates={count: count + 1}, device=device)
    g = f.copy(delete_updates=True)

    def call(n):
        for function in (f, g):
            if n % 5:
                assert_matches(function(np.full(n % 7 + 1, n), -1), n * (n % 7 + 1.0))
            else:
                with pytest.raises(IndexError, match="index 9 "):
                    function(np.ones(n % 7 + 1), 9)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call, range(100)))
    assert count.get_value() == 80


def test_a_call_sees_one_moments_state_and_an_inputs_own_update_is_never_lost():
    state, n = [graphc.shared(0) for _ in range(20)], T.lscalar("n")
    step = graphc.function(
        [graphc.In(n, value=0, update=n + 1)], n, updates={x: x + 1 for x in state}, device="cpu"
    )
    count = graphc.function([graphc.In(n, value=0, update=n + 1)], n, device="cpu")
    spread, interval = graphc.function([], T.ptp(T.stack(state)), device="cpu"), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(lambda f: int(f()), [step, count, spread] * 1500))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(results[::3]) == sorted(results[1::3]) == list(range(1500)) and not any(results[2::3])


def test_import_and_a_call_on_the_cpu_touch_no_cuda():
    script = """
import sys
opened, events = [], ("ctypes.dlopen", "subprocess.Popen")
sys.addaudithook(lambda event, args: event in events and opened.append(str(args[0])))
import graphc, graphc.darknet, graphc.compat
x = graphc.tensor.dscalar()
graphc.function([x], -x, device="auto")
graphc.function([x], -x, device="cpu")(1)
names = " ".join([*opened, *sys.modules])
print([word for word in ("libcu", "nvcc", "pycuda") if word in names], any(opened))
"""
    assert run_python("-c", script).stdout == "[] True\n"


THREADS = """
import os, sys, numpy as np, graphc
x = graphc.tensor.dvector()
f = graphc.function([x], graphc.tensor.exp(x), device="cpu")
def workers():
    before = len(os.listdir("/proc/self/task"))
    assert f(np.zeros(10**6)).sum() == 10**6
    print(len(os.listdir("/proc/self/task")) - before, flush=True)
workers()
for limit in (lambda: None, lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])):
    if not os.fork():
        limit(), workers(), os._exit(0)
    os.wait()
"""


@pytest.mark.parametrize("limit", ["", "1", "999,2"])
def test_threads_follow_the_affinity_and_omp_num_threads_in_a_forked_child_too(limit):
    workers = 0 if limit == "1" else min(len(os.sched_getaffinity(0)), 256) - 1
    printed = run_python("-c", THREADS, environment={"OMP_NUM_THREADS": limit}).stdout
    assert printed.split() == [str(workers), str(workers), "0"]


def test_a_fork_while_another_thread_compiles_leaves_the_child_a_working_function(tmp_path):
    script = """
import os, signal, sys, threading, graphc
x = graphc.tensor.dscalar()
f, compiling = graphc.function([x], x + 1, device="cpu"), threading.Event()
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and compiling.set())
threading.Thread(target=f, args=[1]).start()
compiling.wait()
if not os.fork():
    signal.alarm(60)
    os._exit(int(f(2)))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python("-c", script, flags=f"cache_dir={tmp_path}").stdout == "3\n"


ENDLESS = """
import signal, sys, numpy as np, graphc, graphc.tensor as T
n, w, count = T.lscalar(), graphc.shared(np.ones(3)), graphc.shared(0)
def inner(h):
    return graphc.scan(lambda h: T.cos(h), outputs_info=h, n_steps=n)[0][-1]
h = graphc.scan(inner, outputs_info=w, n_steps=2)[0][-1]
f = graphc.function([n], updates={w: w + h, count: count + 1}, device=sys.argv[1])
f(1), f(2)
before, signals = w.get_value(), []
def handler(*_):
    signals.append(count.get_value())
    if len(signals) == 3:  # one that returns must let the loop go on
        raise KeyboardInterrupt
    signal.setitimer(signal.ITIMER_REAL, 0.15)
signal.signal(signal.SIGALRM, handler)
signal.setitimer(signal.ITIMER_REAL, 0.15)
try:
    f(10**15)
except KeyboardInterrupt:
    print(*signals, np.array_equal(w.get_value(), before))
f(1)
print(count.get_value())
"""


def test_ctrl_c_ends_an_endless_scan_and_changes_nothing(device):
    assert run_python("-c", ENDLESS, device).stdout == "2 2 2 True\n3\n"


def test_an_exception_at_any_line_of_a_call_leaves_every_update_or_none():
    """Ctrl-C can come between any two bytecodes. Here it comes at each line in turn."""
    script = """
import itertools, sys, numpy as np, graphc
a, b = graphc.shared(np.zeros(5)), graphc.shared(np.zeros(5))
f = graphc.function([], updates={a: a + 1, b: b[::-1] + 1}, device="cpu")  # only the first is in place
f()
for last in itertools.count():
    lines = itertools.count()
    def trace(frame, event, _):
        assert a.storage.host()[0] == b.storage.host()[0]  # as a handler that saves a checkpoint would see
        if event == "line" and next(lines) == last:
            raise KeyboardInterrupt
        return trace
    try:
        sys.settrace(trace)
        f()
        break
    except KeyboardInterrupt:
        assert a.get_value()[0] == b.get_value()[0], last
    f()
    assert a.get_value()[0] == b.get_value()[0], last
sys.settrace(None)
print(last)
"""
    assert int(run_python("-c", script).stdout) > 50


class Refuses(graphc.Op):
    itypes = otypes = (T.dvector,)

    def perform(self, node, inputs, outputs):
        inputs[0][...] = 99
        if len(inputs[0]) > 2:
            raise RuntimeError("too long")
        outputs[0][0] = np.zeros(len(inputs[0]))


def test_no_kind_of_failure_changes_the_state_or_spoils_the_function(device):
    x, i, n, w = T.dvector("x"), T.lscalar("i"), T.lscalar("n"), graphc.shared(np.zeros(2))
    new = T.Assert("negative")(w + x + Refuses()(x).sum(), x.min() >= 0)
    f = graphc.function([x, i, n], T.ones([n]) * new[i], updates={w: new}, device=device)
    failures = {
        TypeError: ("text", 0, 1),
        ValueError: ([1], 0, 1),
        RuntimeError: ([1, 1, 1], 0, 1),
        AssertionError: ([1, -1], 0, 1),
        IndexError: ([1, 1], 2, 1),
        MemoryError: ([1, 1], 0, 10**15),
    }
    for calls, (error, arguments) in enumerate(failures.items()):
        with pytest.raises(error):
            f(*arguments)
        assert w.get_value().tolist() == [calls] * 2
        assert f([1, 1], 0, 1).tolist() == [calls + 1]
