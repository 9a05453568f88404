"""A sample of the random graphs, proof that they can fail, and the right values for what they have found."""

import re
import subprocess
import sys

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.backends import spelling
from graphc.backends.codegen import Generator
from graphc.graph.types import INTEGERS
from graphc.toolchain.c_compiler import find_compiler
from graphc.toolchain.host import host
from tests import support
from tests.fuzz import poison, sanitisers
from tests.fuzz.arrays import HOLDERS
from tests.fuzz.batch import Batch


def test_random_graphs_agree_with_numpy(device):
    batch = Batch(
        range(*{"numpy": (100, 130), "cpu": (0, 16), "cuda": (24, 34), "opencl": (40, 50)}[device]), device
    )
    assert batch.check(resized=device != "cuda") == []
    assert batch.counts["errors"] > 0 or device == "cuda"


@graphc.rule(lambda x: x / x)
def cancels(x):
    """Right for all but zeros, infinities and NaNs."""
    return T.ones_like(x)


@graphc.rule(lambda x: T.tanh(x))
def slightly_off(x):
    return 1 - np.float32(2.0001) / (T.exp(2 * x) + 1) if x.dtype.startswith("float") else None


@graphc.rule(lambda a, b: a - b)
def forgets_the_sign(a, b):
    return a + b


@pytest.mark.parametrize(
    "rule",
    [pytest.param(rule, marks=pytest.mark.sweep) for rule in (cancels, slightly_off)] + [forgets_the_sign],
    ids=lambda rule: rule.name,
)
def test_a_planted_wrong_rule_is_caught(rule):
    mode = graphc.Mode(rules=[rule])
    assert any(Batch([seed], "numpy", mode).check(resized=False) for seed in range(1000))


@pytest.mark.sweep
def test_a_planted_wrong_kernel_is_caught(monkeypatch):
    monkeypatch.setitem(spelling._INLINE, "maximum", "{0} > {1} ? {0} : {1}")  # it loses a NaN
    assert any(Batch(range(n, n + 20), "cpu").check(resized=False) for n in range(0, 400, 20))


def plant(monkeypatch, template, pattern, replacement):
    """Changes the first match in each kernel whose template's name begins so."""
    named = Generator._named

    def changed(generator, name, text):
        text = re.sub(pattern, replacement, text, count=1) if name.startswith(template) else text
        return named(generator, name, text)

    monkeypatch.setattr(Generator, "_named", changed)


@pytest.mark.parametrize("where", ["result", "state", "arena"])
def test_poison_shows_a_dropped_write_of_zeros(native, monkeypatch, where):
    running = "block_scan" if native == "cuda" else "running"
    plant(monkeypatch, "map" if where != "arena" else running, r"\) \{\n", ") { return;\n")
    x, w = T.dvector("x"), graphc.shared(np.zeros(3))
    y = T.cumsum(x).sum() if where == "arena" else x * 2
    f = graphc.function([x], y, updates={w: x * 3} if where == "state" else None, device=native)
    for byte in (poison.NAN, poison.HUGE):
        with poison.poisoned(byte):
            got = f(np.zeros(50))
        got = w.get_value() if where == "state" else got
        assert (np.isnan(got) if byte == poison.NAN else got > 1e280).all()


def test_poison_shows_a_product_that_leaves_its_scratch_unwritten(monkeypatch):
    plant(monkeypatch, "contraction", r"tile_\w+\(row.*", "")
    x, zeros = T.fmatrix("x"), np.zeros((400, 400), "float32")
    f = graphc.function([x], x.dot(x), device="cpu")
    f(zeros)  # which starts the workers
    with poison.poisoned(poison.NAN):
        assert np.isnan(f(zeros)).all()


def test_a_planted_partial_write_is_caught(monkeypatch):
    plant(monkeypatch, "rows", "flat < last", "flat < last - 1")
    assert any(Batch([seed], "cpu").check(resized=False) for seed in range(17, 40))


@pytest.mark.sweep
def test_the_fuzzer_says_which_compiler_and_vectors_it_used():
    if "avx2" not in host().identity:
        pytest.skip("it chooses among x86's vector sets")
    options = "--graphs", 4, "--batch", 2, "--jobs", 2, "--cc", find_compiler()[0], "--vectors", "sse2"
    printed = support.run_python("-m", "tests.fuzz", *options).stdout
    assert ", SSE2, 128-bit tiles" in printed and "4 graphs" in printed


@pytest.mark.sweep
def test_random_graphs_are_clean_under_the_sanitisers():
    assert "20 graphs" in support.run_python("-m", "tests.fuzz", "--graphs", 20, "--sanitise").stdout


OVERRUN = """
import dataclasses, numpy as np, graphc, graphc.tensor as T
from graphc.plan import steps
from tests.fuzz import sanitisers
sanitisers.fence_intermediates()
flatten, steps.flatten = steps.flatten, lambda *args: flatten(*args) + PLANTED * (len(args[0]) == 1)
x = T.dmatrix()
print(graphc.function([x], T.cumsum(x.sum(0)).sum(), device="cpu")(np.ones((3, 5))))
"""


@pytest.mark.parametrize("planted", [pytest.param(0, marks=pytest.mark.sweep), 1])
def test_the_sanitisers_see_an_overrun_between_intermediates(planted):
    command = [sys.executable, "-c", OVERRUN.replace("PLANTED", str(planted))]
    done = subprocess.run(
        command, env=sanitisers.environment(), cwd=support.ROOT, capture_output=True, text=True
    )
    assert "use-after-poison" in done.stderr if planted else done.stdout == "45.0\n"


def test_a_float_out_of_range_becomes_the_same_integer_everywhere(device):
    low32, low64, nan, inf = -(2**31), -(2**63), np.nan, np.inf
    given = [nan, inf, -inf, -1.5, 300.7, 2.0**31, -(2.0**33), 2.0**63, 1.5 * 2.0**63, 2.0**70]
    through_32 = [low32, low32, low32, -1, 300, *[low32] * 5]
    through_64 = [low64, low64, low64, -1, 300, 2**31, -(2**33), low64, low64, low64]
    expected = dict.fromkeys(INTEGERS, through_32) | dict.fromkeys(["int64", "uint32"], through_64)
    expected["uint64"] = [low64, 0, low64, -1, 300, 2**31, -(2**33), low64, low64 // 2, 0]
    batch = support.Batch()
    for source in ("float32", "float64"):
        for x in (batch.input(np.array(given, source)), T.constant(np.array(given, source))):
            for dtype, numbers in expected.items():
                batch.expect(x.astype(dtype), np.array(numbers).astype(dtype), (source, dtype))
    batch.run(device)


@pytest.mark.parametrize("write", [T.set_subtensor, T.inc_subtensor])
def test_writing_one_element_checks_its_index(device, write):
    x, i = T.dvector("x"), T.lscalar("i")
    with pytest.raises(graphc.IndexRangeError, match="index 3 is out of range"):
        graphc.function([x], write(x[3], 1), device=device)(np.zeros(3))
    with pytest.raises(graphc.IndexRangeError, match="is empty"):
        graphc.function([x, i], write(x[i], 1), device=device)(np.zeros(0), 0)


def test_arithmetic_on_sizes_overflows_as_int64_does(device):
    n, expected = (x := T.dvector("x")).shape[0], np.array([3, 5])
    for _ in range(40):
        n, expected = T.maximum(n * n + 1, -n) // 3, np.maximum(expected * expected + 1, -expected) // 3
    f = graphc.function([x], n, device=device)
    assert [f(np.zeros(3)), f(np.zeros(5))] == list(expected)


def test_the_last_of_repeated_indices_wins_however_they_lie_in_memory(device):
    i, y = T.lmatrix("i"), T.dmatrix("y")
    f = graphc.function([i, y], T.set_subtensor(T.zeros([2])[i], y), device=device)
    for name, hold in HOLDERS.items():
        assert f(hold(np.array([[0, 1], [1, 0]])), hold(np.array([[1.0, 2], [3, 4]]))).tolist() == [4, 3], (
            name
        )


def test_means_and_counts_do_not_overflow_their_inputs_dtype(device):
    batch = support.Batch()
    times = batch.input(np.full(6, 17 * 10**17))
    batch.expect(times.mean(), 1.7e18), batch.expect(times.std(), 0.0)
    batch.expect(T.bincount(batch.input(np.zeros(300, "uint8"))), [300])
    batch.run(device)


def test_one_row_of_logits_may_meet_several_labels(device):
    batch, logits = support.Batch(), np.array([[1.0, 2, 3]])
    x, labels = batch.input(logits), batch.input([2, 0, 2])
    expected = (logits - np.log(np.exp(logits).sum()))[0, [2, 0, 2]]
    batch.expect(T.log(T.nnet.softmax(x))[T.arange(x.shape[0]), labels], expected)
    batch.run(device)


def test_empty_terms_and_rows_in_steps_that_are_joined(native):
    x, v = T.dmatrix("x"), T.dvector("v")
    spread = T.alloc(v[None], 0, v.shape[0]).reshape((0,))
    outputs = [spread, (spread + spread).reshape((0, v.shape[0])).sum(0), x - x.sum(1)[:, None]]
    f = graphc.function([x, v], outputs, device=native)
    with poison.poisoned(poison.NAN):
        _, total, shares = f(np.zeros((3, 0)), [1, 2])
    assert total.tolist() == [0, 0] and shares.shape == (3, 0)


@pytest.mark.sweep
@pytest.mark.parametrize("first", [2100, 3100, 3840, 4020, 4300])
def test_batches_with_empty_joint_steps_and_groups_whose_channels_vary(first):
    assert not Batch(range(first, first + 20), "cpu").check(resized=True)
