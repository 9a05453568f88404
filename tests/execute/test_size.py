"""Long graphs, long runs, and tensors that cannot fit."""

import copy
import cProfile
import gc
import pickle
import pstats
import re
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.runtime import host_memory
from tests.support import assert_matches, compiled_modules, line_of, run_python

# Each keeps h as it is, for positive inputs and k past their length.
LINKS = {
    "arithmetic": lambda h, x, k: (h + x) - x,
    "switches": lambda h, x, k: T.switch(h > 0, h, x),
    "views": lambda h, x, k: h[::-1].reshape(h.shape)[::-1],
    "joins": lambda h, x, k: T.concatenate([h[:1], h[1:]]),
    "sizes from data": lambda h, x, k: h[:k],
}


def whole_life(link, length):
    h, x, k = [*[T.dvector("x")] * 2, T.lscalar("k")]
    for _ in range(length):
        h = link(h, x, k)
    outputs = [h, T.grad(h.sum(), x)]
    f = graphc.function([x, k], outputs, device="cpu", on_unused_input="ignore")
    texts = graphc.debugprint(outputs, file="str"), str(f.plan(np.ones(3), 9))
    return f, pickle.loads(pickle.dumps(outputs)), copy.deepcopy(h), texts


@pytest.mark.parametrize(
    "name", [name if name.endswith("data") else pytest.param(name, marks=pytest.mark.sweep) for name in LINKS]
)
def test_work_is_linear_in_the_length_of_a_chain(name):
    def calls(length):
        with cProfile.Profile() as profile:
            whole_life(LINKS[name], length)
        return pstats.Stats(profile).total_calls

    calls(2)  # imports
    assert calls(320) < 4.6 * calls(80)


@pytest.mark.parametrize("nodes", [1_500, pytest.param(50_000, marks=pytest.mark.sweep)])
def test_a_long_chain_needs_no_deep_recursion(nodes):
    assert sys.getrecursionlimit() == 1000
    f, _, _, (listing, _) = whole_life(LINKS["arithmetic"], nodes // 2)
    assert listing.count("\n") > nodes
    for value, gradient in (f([1, 2, 3], 0), pickle.loads(pickle.dumps(f))([1, 2, 3], 0)):
        assert (value.tolist(), gradient.tolist()) == ([1, 2, 3], [1, 1, 1])


def held():
    """Python's blocks, resident KiB, and mappings."""
    gc.collect()
    resident = re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return np.array(
        [sys.getallocatedblocks(), int(resident), Path("/proc/self/maps").read_text().count("\n")]
    )


def assert_flat(work, warm_up, count):
    for n in range(warm_up):
        work(n)
    before = held()
    for n in range(warm_up, warm_up + count):
        work(n)
    assert (held() - before < [2000, 8000, 20]).all(), held() - before


def training_step(device, rate=0.1):
    x, i, w = T.dmatrix("x"), T.lvector("i"), graphc.shared(np.zeros((500, 3)))
    cost = T.tanh(x.dot(w))[i].sum()
    return graphc.function([x, i], cost, updates={w: w - rate * T.grad(cost, w)}, device=device)


@pytest.mark.parametrize(
    ("native", "calls"),
    [("cpu", 100_000), pytest.param("cuda", 5_000, marks=[pytest.mark.cuda, pytest.mark.sweep])],
)
def test_memory_is_flat_over_many_calls_of_which_some_fail(native, calls):
    f, x = training_step(native), np.ones((1, 500))

    def call(n):
        f(x, np.zeros(1, "int64"))
        if n % 100 == 0:
            with pytest.raises(IndexError):
                f(x, [1])

    assert_flat(call, 500, calls)


@pytest.mark.sweep
def test_memory_is_flat_over_many_shapes():
    f, x = training_step("cpu"), np.ones((400, 500))
    assert_flat(lambda n: f(x[: 300 + n % 97], [0] * (300 + n % 89)), 140, 3000)


@pytest.mark.parametrize("functions", [12, pytest.param(300, marks=pytest.mark.sweep)])
def test_memory_is_flat_over_functions_made_and_dropped(functions):
    x = T.dvector("x")  # it outlives them all

    def make(n):
        w = graphc.shared(np.ones(200))
        assert graphc.function([x], x + n, updates={w: w * 2}, device="cpu")([1]) == n + 1

    assert_flat(make, 2, functions)


def test_the_arrays_of_dropped_functions_do_not_wait_for_pythons_next_collection():
    alive, thresholds = weakref.WeakSet(), gc.get_threshold()
    gc.set_threshold(10**9)
    try:
        for _ in range(8):
            alive.add(w := graphc.shared(np.zeros(5_000_000), borrow=True))
            graphc.function([], w.sum())
            assert len(alive) <= 3
    finally:
        gc.set_threshold(*thresholds)


@pytest.mark.parametrize("side", [10**6, 10**10])
def test_a_tensor_that_cannot_fit_is_named_before_anything_is_compiled(device, cache_dir, side):
    n, count = T.lscalar("n"), graphc.shared(0)
    table = T.exp(T.ones((n, n)))
    f = graphc.function([n], table, updates={count: count + 1}, device=device)
    with pytest.raises(
        graphc.OutOfMemoryError, match=rf"(?s)float64\({side}, {side}\).*Apply node"
    ) as caught:
        f(side)
    assert line_of(test_a_tensor_that_cannot_fit_is_named_before_anything_is_compiled, "table =") in str(
        caught.value
    )
    assert not compiled_modules(cache_dir)
    assert_matches(f(2), np.full((2, 2), np.e))
    assert count.get_value() == 1


def test_tensors_that_fit_only_one_by_one_are_refused_too():
    """The system would grant each, and then kill the process."""
    n = T.lscalar("n")
    f = graphc.function([n], [T.ones([n], "int8") * k for k in range(3)], device="cpu")
    with pytest.raises(graphc.OutOfMemoryError, match=r"(?s)cpu is out of memory.*test_size\.py"):
        f(host_memory.total() // 2)


UNDER_A_LIMIT = """
import resource, sys, graphc, graphc.tensor as T
n = T.lscalar()
f = graphc.function([n], T.cumsum(T.ones([n]))[::-1].max(), device=sys.argv[1])
f(1), f(2)
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**29, resource.RLIM_INFINITY))
try:
    f(2**27)
except graphc.OutOfMemoryError as error:
    print(f(5), "Cumsum" in str(error))
"""


@pytest.mark.parametrize("where", ["numpy", "cpu"])
def test_an_allocation_that_the_system_refuses_names_the_node(where):
    assert run_python("-c", UNDER_A_LIMIT, where).stdout == "5.0 True\n"


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, folder, limit, used):
    files = {
        "self/cgroup": line,
        f"{folder}/{limit}": 10**9,
        f"{folder}/memory.stat": f"file 7\n{used} {10**8}",
    }
    for name, text in (files | {"meminfo": "MemAvailable:  8000000 kB\nSwapFree: 0 kB"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    vars_ = {"_PROC": tmp_path, "_CGROUPS": tmp_path, "_limits": host_memory._limits.__wrapped__}
    for name, value in vars_.items():
        monkeypatch.setattr(host_memory, name, value)
    assert (host_memory.free(), host_memory.total.__wrapped__()) == (9 * 10**8, 10**9)
