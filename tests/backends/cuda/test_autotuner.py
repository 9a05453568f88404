"""The tuner, with a scripted clock and with routines of our own in the libraries' place."""

from ctypes import byref, c_int, c_void_p
from unittest.mock import MagicMock

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.backends.cuda import autotuner, measurement
from graphc.backends.cuda.libraries import Libraries
from graphc.backends.devices import choose
from graphc.backends.gpu import autotuner as contest
from graphc.graph.types import numpy_dtype
from graphc.runtime.cuda import driver
from tests.backends.cuda.gpu_routines import FAULTS, Routine, offer
from tests.gpu_support import (
    assert_exact_sums,
    in_effect,
    methods,
    need,
    need_warpgroups,
    normal,
    rounded,
    three_passes,
    variables,
)
from tests.support import assert_matches

pytestmark = pytest.mark.cuda


class Tuning:
    """Each candidate is run, and then given the next of `times`. Later ones are quicker by default."""

    def __init__(self):
        self.faults, self.times, self.timed, self.offers_unfused = [], [], 0, True

    def seconds(self, gpu, launch):
        launch()
        self.timed += 1
        return self.times.pop(0) if self.times else 1 / self.timed

    def routines(self, problem):
        return [Routine(problem, fault) for fault in self.faults if problem.bias or self.offers_unfused]


@pytest.fixture
def tuning(monkeypatch, request):
    tuning = Tuning()
    monkeypatch.setattr(graphc.config, "tune", "on")
    monkeypatch.setattr(graphc.config, "tune_seconds", 1000)
    monkeypatch.setattr(contest, "_LEAST_WORK", 0)
    monkeypatch.setattr(autotuner, "_TILES", 0)
    monkeypatch.setattr(autotuner, "_WARPGROUP_TILES", 0)
    monkeypatch.setattr(choose("cuda").device.autotuner, "_barred", set())
    monkeypatch.setattr(measurement, "seconds", tuning.seconds)
    offer(monkeypatch, lambda problem: tuning.routines(problem))
    monkeypatch.setattr(Libraries, "versions", lambda self: request.node.name)  # so each test starts afresh
    return tuning


def layer(values, precision="float32"):
    x, w, b = inputs = variables(values)
    return graphc.function(inputs, x.dot(w) + b, device="cuda", precision=precision)


def expected_of(values, precision="float32"):
    return rounded(values[0], precision) @ rounded(values[1], precision) + values[2]


def test_the_quickest_wins_and_is_remembered(rng, tuning, monkeypatch):
    monkeypatch.setattr(autotuner, "_TILES", 2)
    values, tuning.times = normal(rng, (60, 40), (40, 100), (100,)), [3, 2, 1]
    f = layer(values, "tf32")
    (by_rule,) = methods(f.plan(*values))
    assert tuning.timed == 0 and "tuned" not in by_rule
    assert_exact_sums(f(*values), expected_of(values, "tf32"))
    (winner,) = methods(f.latest_plan())
    assert (
        winner.endswith("stages (tuned)")
        and not winner.startswith(by_rule)
        and f", by {winner}" in str(f.latest_plan())
    )

    again = layer(values, "tf32")
    np.testing.assert_array_equal(again(*values), f(*values))
    assert tuning.timed == 3 and methods(again.latest_plan()) == [winner]
    assert "tuned" not in str(again.plan((61, 40), (40, 100), (100,)))
    assert ("tuned" in str(layer(values).plan(*values))) == (in_effect("tf32") == "float32")
    monkeypatch.setattr(graphc.config, "tune", "off")
    assert methods(again.latest_plan()) == [winner] and methods(again.copy().plan(*values)) == [by_rule]


def test_one_that_fails_or_disagrees_is_dropped_however_quick(rng, tuning):
    values, tuning.faults = normal(rng, (12, 40), (40, 20), (20,)), FAULTS
    tuning.offers_unfused = False
    f = layer(values)
    with pytest.warns(UserWarning, match="tuner drops") as caught:
        assert_exact_sums(f(*values), expected_of(values))
    assert sorted(str(w.message).split(" for ")[0] for w in caught) == [
        f"graphc's tuner drops one that {fault} with its bias" for fault in sorted(FAULTS[1:])
    ]
    (step,) = f.latest_plan().steps
    assert (step.method, step.source) == ("one that works with its bias (tuned)", "")
    for _ in range(3):
        assert_exact_sums(f(*(values := normal(rng, (12, 40), (40, 20), (20,)))), expected_of(values))


@pytest.mark.parametrize("bias", [False, True])
def test_a_relu_stays_outside_the_librarys_call_and_keeps_nan(rng, tuning, bias):
    tuning.faults, (images, filters) = [""], ((2, 4, 5, 6), (8, 4, 3, 3))
    values = normal(rng, (12, 40), (40, 20), (20,), images, filters, (8,))
    x, w, b, images, filters, c = inputs = variables(values)
    outputs = [x.dot(w), T.nnet.conv2d(images, filters)]
    outputs = [outputs[0] + b, outputs[1] + c[:, None, None]] if bias else outputs
    f, oracle = (
        graphc.function(inputs, list(map(T.nnet.relu, outputs)), device=device, on_unused_input="ignore")
        for device in ("cuda", "numpy")
    )
    values[0][3, 3] = values[3][1, 2, 0, 4] = np.nan
    for got, expected in zip(f(*values), oracle(*values), strict=True):
        assert np.isnan(expected).any() and (expected == 0).any()
        assert_matches(got, expected)
    assert methods(f.latest_plan()) == ["one that works (tuned)"] * 2


def test_a_library_that_loses_an_operands_nan_is_dropped_for_good_and_warns_once(rng, tuning, recwarn):
    tuning.faults, (x, w) = ["loses NaN"], T.fmatrices("x", "w")
    for rows in (12, 16):
        f, (a, b) = graphc.function([x, w], x.dot(w), device="cuda"), normal(rng, (rows, 40), (40, 20))
        a[3, 3] = np.nan
        assert_matches(f(a, b), a @ b)
        assert methods(f.latest_plan()) == ["the plain template (tuned)"]
    assert sum("tuner drops" in str(w.message) for w in recwarn) == 1


def test_a_library_that_loses_nan_is_dropped_from_each_pass_of_a_convolution(rng, tuning, monkeypatch):
    """A tile is next in speed, and must not be taken to disagree where the window meets the padding."""
    monkeypatch.setattr(autotuner, "_TILES", 1)
    monkeypatch.setattr(choose("cuda").device.autotuner, "_barred", MagicMock())  # which never holds anything
    tuning.faults = ["loses NaN"]
    inputs, outputs, values, _ = three_passes(rng, (2, 12, 7, 8), (10, 12, 3, 3), stride=2, padding=1)
    f = graphc.function(inputs, outputs, device="cuda")
    with pytest.warns(UserWarning, match="drops one that loses NaN") as caught:
        f(*values)
    assert len(caught) == 3
    assert [method.endswith("stages (tuned)") for method in methods(f.latest_plan())] == [True] * 3


def test_a_library_serves_sizes_that_vary_and_generated_code_those_that_it_refuses(rng, tuning):
    tuning.faults, (x, w, b) = [""], (*T.fmatrices("x", "w"), T.fvector("b"))
    tuning.routines = lambda problem: [Routine(problem, "")] * (problem.rows != 7 and problem.bias)
    f = graphc.function([x, w, b], x.dot(w) + b, device="cuda", dynamic_axes={x: (0, 1), w: 0})
    for rows, depth in (12, 40), (5, 40), (7, 40), (33, 9), (7, 12), (0, 40), (6, 0), (12, 40):
        for _ in range(3):  # launched, recorded and replayed
            values = normal(rng, (rows, depth), (depth, 20), (20,))
            np.testing.assert_allclose(f(*values), expected_of(values), atol=2e-5)
        is_served = rows != 7 and rows * depth > 0
        assert ("one that works with its bias" in str(f.latest_plan())) == is_served
    assert tuning.timed == 2


def test_a_library_plans_for_a_new_size_before_the_call_is_recorded(rng, tuning):
    recording, gpu, (x, w) = [], choose("cuda").device.gpu, T.fmatrices("x", "w")

    def routines(problem):
        driver.call("cuStreamIsCapturing", c_void_p(gpu.recorder.handle), byref(status := c_int()))
        recording.append(status.value)
        return [Routine(problem, "")]

    tuning.routines = routines
    f = graphc.function([x, w], x.dot(w), device="cuda", dynamic_axes={x: 0})
    for rows in 12, 5:
        f(*normal(rng, (rows, 8), (8, 8)))
        asked = len(recording)
        for _ in range(3):
            assert_matches(f(*(values := normal(rng, (rows, 8), (8, 8)))), values[0] @ values[1])
        assert len(recording) == asked
    assert recording and not any(recording)


def test_a_library_gets_a_convolution_with_uneven_padding_whose_sizes_vary(rng, tuning):
    tuning.faults, (x, w) = [""], (T.ftensor4("x"), T.ftensor4("w"))
    y = T.nnet.conv2d(x, w, border_mode=((0, 1), (2, 1)), subsample=(1, 2))
    outputs = [y, *graphc.grad((y**2).sum(), [x, w])]
    f = graphc.function([x, w], outputs, device="cuda", dynamic_axes={x: (0, 3)})
    oracle = graphc.function([x, w], outputs, device="numpy")
    for batch, width in (2, 6), (3, 9):
        values = normal(rng, (batch, 4, 3, width), (4, 4, 2, 3))
        for got, expected in zip(f(*values), oracle(*values), strict=True):
            assert_exact_sums(got, expected)
        assert methods(f.latest_plan()) == ["one that works (tuned)"] * 3
    assert tuning.timed == 6


@pytest.mark.parametrize("half", ["bfloat16", pytest.param("float16", marks=pytest.mark.sweep)])
def test_a_library_writes_halves_only_where_nothing_else_is_stored(rng, tuning, half):
    need("bfloat16")
    tuning.routines = lambda problem: [Routine(problem, "")] * (problem.dtype == half)
    values = [x.astype(numpy_dtype(half)) for x in normal(rng, (12, 40), (40, 16), (8, 40))]
    a, b, c = inputs = [T.TensorType(half, (False, False))() for _ in values]
    f = graphc.function(inputs, [a.dot(b), T.nnet.relu(c.dot(b))], device="cuda")
    a, b, c = (x.astype("float64") for x in values)
    for got, exact in zip(f(*values), [a @ b, np.maximum(c @ b, 0)], strict=True):
        np.testing.assert_array_equal(got, exact.astype("float32").astype(numpy_dtype(half)))
    plan = f.latest_plan()
    assert methods(plan) == ["one that works (tuned)"] * 2
    assert sorted(bool(step.source) for step in plan.steps) == [False, True]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_under_bfloat16_a_convolution_is_offered_from_halves_and_in_tf32(rng, tuning, dtype):
    need("bfloat16")
    tuning.routines = lambda p: [Routine(p, "")] * ((p.dtype, p.result_dtype) == (dtype, "float32"))
    inputs, outputs, values, oracle = three_passes(rng, (2, 4, 4, 5), (4, 4, 3, 3), padding=1)
    f = graphc.function(inputs[:2], outputs[0], device="cuda", precision="bfloat16")
    assert_exact_sums(f(*values[:2]), oracle(dtype)[0])
    assert methods(f.latest_plan()) == ["one that works" + " in TF32" * (dtype == "float32") + " (tuned)"]


@pytest.mark.sweep
def test_a_library_takes_all_three_passes_in_mixed_precision(rng, tuning):
    need("bfloat16")
    tuning.routines = lambda problem: [Routine(problem, "")] * (problem.dtype == "bfloat16")
    inputs, outputs, values, oracle = three_passes(rng, (2, 8, 4, 5), (8, 8, 3, 3), padding=1)
    f = graphc.function(inputs, outputs, device="cuda", precision="mixed_bfloat16")
    for got, expected in zip(f(*values), oracle("bfloat16"), strict=True):
        np.testing.assert_allclose(got, expected, rtol=2**-8, atol=1e-5)  # one rounding to bfloat16
    assert methods(f.latest_plan()) == ["one that works (tuned)"] * 3


def test_a_tile_that_does_not_compile_is_dropped(rng, tuning, monkeypatch):
    monkeypatch.setattr(autotuner, "_TILES", 1)
    monkeypatch.setattr(autotuner, "ranked", lambda *_: [autotuner.tiles("float32")[-1]._replace(stages=1)])
    f = layer(values := normal(rng, (12, 40), (40, 20), (20,)))
    with pytest.warns(UserWarning, match="drops 32x64x16 tiles in 1 stages(?s:.*)could not compile"):
        assert_exact_sums(f(*values), expected_of(values))
    assert methods(f.latest_plan()) == ["the plain template (tuned)"]


def test_the_largest_products_come_first_and_the_rule_serves_when_time_is_up(rng, tuning, monkeypatch):
    monkeypatch.setattr(graphc.config, "tune_seconds", 2.5)
    monkeypatch.setattr(contest, "monotonic", iter([0, 1, 3]).__next__)
    a, b = inputs = variables(values := normal(rng, (8, 8), (24, 24)))
    f = graphc.function(inputs, [a.dot(a), b.dot(b)], device="cuda")
    assert_matches(f(*values)[1], values[1] @ values[1])
    assert methods(f.latest_plan()) == ["the plain template", "the plain template (tuned)"]
    assert_matches(f.copy()(*values)[0], values[0] @ values[0])
    assert tuning.timed == 1  # the budget is spent once, and not in each process
    monkeypatch.setattr(graphc.config, "tune_seconds", 5)
    monkeypatch.setattr(contest, "monotonic", lambda: 0)
    (f := f.copy())(*values)
    assert tuning.timed == 2 and methods(f.latest_plan()) == ["the plain template (tuned)"] * 2


def test_products_of_one_kind_share_a_contest(rng, tuning):
    a, b = inputs = variables(values := normal(rng, (24, 24), (28, 28)))
    f = graphc.function(inputs, [a.dot(a), b.dot(b), b.dot(b.T)], device="cuda")
    assert_matches(f(*values)[0], values[0] @ values[0])
    assert tuning.timed == 2 and methods(f.latest_plan()) == ["the plain template (tuned)"] * 3


@pytest.mark.parametrize("is_right", [True, False])
def test_wgmma_wins_only_after_its_result_is_checked(rng, tuning, monkeypatch, recwarn, is_right):
    need_warpgroups()
    monkeypatch.setattr(autotuner, "_WARPGROUP_TILES", 1)
    monkeypatch.setattr(autotuner, "_TILES", 1)
    if not is_right:  # as if the card read the instruction in another way
        gpu, compiled = choose("cuda").device.gpu, choose("cuda").device.gpu.compiled
        monkeypatch.setattr(
            gpu, "compiled", lambda source: compiled(source.replace(", 1, 1, 1, %", ", 1, -1, 1, %"))
        )
    f = layer(values := normal(rng, (70, 72), (72, 40), (40,)), "bfloat16")
    assert "wgmma" not in f.plan(*values).source + f.plan(*values, target="sm_90a").source
    assert_exact_sums(f(*values), expected_of(values, "bfloat16"))
    assert ("wgmma tiles" in methods(f.latest_plan())[0]) == is_right
    assert any("wgmma" in str(w.message) and "differs" in str(w.message) for w in recwarn) != is_right


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=pytest.mark.sweep)])
def test_a_library_gets_transposed_padded_and_batched_operands(rng, tuning, precision):
    tuning.faults = [""]
    a, b, c = inputs = variables(values := normal(rng, (14, 9), (14, 16), (3, 6, 8)))
    outputs = [T.tanh(a.T.dot(b)), T.batched_dot(c, c.dimshuffle(0, 2, 1))]
    f = graphc.function(inputs, outputs, device="cuda", precision=precision)
    a, b, c = (rounded(value, precision) for value in values)
    for got, expected in zip(f(*values), [np.tanh(a.T @ b), c @ c.transpose(0, 2, 1)], strict=True):
        assert_matches(got, expected)
    assert methods(f.latest_plan()) == ["one that works (tuned)"] * 2


def test_a_library_gets_all_three_passes_of_a_convolution(rng, tuning):
    tuning.faults = [""]
    settings = {"stride": 2, "padding": 1, "groups": 2, "flip": True}
    inputs, outputs, values, oracle = three_passes(rng, (2, 6, 7, 8), (10, 3, 3, 2), **settings)
    f = graphc.function(inputs, outputs, device="cuda")
    for got, expected in zip(f(*values), oracle("float32"), strict=True):
        assert_exact_sums(got, expected)
    assert methods(f.latest_plan()) == ["one that works (tuned)"] * 3


def test_on_this_devices_own_clock_and_libraries(rng, monkeypatch, recwarn, simulator):
    """The simulator has no clock, so there every candidate is dropped, and the rule serves."""
    monkeypatch.setattr(graphc.config, "tune", "on")
    monkeypatch.setattr(autotuner, "_TILES", 1)
    if simulator:  # the libraries are machine code
        monkeypatch.setattr(Libraries, "routines", lambda self, problem: [])
    f = layer(values := normal(rng, (128, 96), (96, 128), (128,)))
    assert_exact_sums(f(*values), expected_of(values))
    assert ("tuned" in str(f.latest_plan())) != simulator
    dropped = [str(w.message) for w in recwarn if "tuner drops" in str(w.message)]
    assert any("drops the plain" in text for text in dropped) if simulator else not dropped
