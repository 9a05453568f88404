"""profile=True. Times are only checked to be there and to add up."""

import json
import time

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests.models import reader, reader_batch
from tests.support import assert_matches, line_of, run_python


def test_each_step_has_its_time_work_and_line(device):
    def build():
        a, b = T.fmatrices("a", "b")
        product = a.dot(b)
        return graphc.function([a, b], T.nnet.softmax(product), device=device, profile=True, name="f")

    f = build()
    assert "it has not been called" in str(f.profile) and f.profile.steps == []
    for _ in range(3):
        f(np.ones((8, 16), "float32"), np.ones((16, 4), "float32"))
    product, softmax = f.profile.steps
    assert (product.flops, product.bytes) == (2 * 8 * 16 * 4, 4 * (8 * 16 + 16 * 4 + 8 * 4))
    assert product.built_at.endswith(line_of(build, "a.dot")) and softmax.bytes == 2 * 4 * 8 * 4
    assert product.seconds > 0 < softmax.seconds and product.share + softmax.share == pytest.approx(1)
    assert list(f.profile.stages) == ["rewrite", "plan", "compile"][: 2 + (device != "numpy")]
    assert f"Profile of function `f` on {f.device}" in str(f.profile) and "median of 3 calls" in str(
        f.profile
    )
    f.profile.reset()
    assert f.profile.lines == {} and f.copy(profile=False).profile is None


def test_a_profiled_step_trains_as_a_plain_one_does(native, rng):
    f, oracle = reader(native)[0].copy(profile=True), reader("numpy")[0]
    for _ in range(4):
        batch = reader_batch(rng)
        for got, expected in zip(f(*batch), oracle(*batch), strict=True):
            assert_matches(got, expected)
    assert len(f.profile.steps) == len(f.latest_plan().steps) and "nanoseconds" not in f.latest_plan().source


def test_loops_branches_and_python_are_timed_inside_and_the_trace_nests(native, tmp_path):
    @graphc.as_op([T.dmatrix], [T.dmatrix])
    def nap(x):
        time.sleep(0.01)
        return x

    x = T.dmatrix("x")
    h = graphc.scan(lambda h: T.tanh(h.dot(x)), outputs_info=x, n_steps=5)[0][-1]
    f = graphc.function([x], graphc.ifelse.ifelse(h.sum() > 0, nap(h), T.exp(h)), device=native, profile=True)
    for _ in range(2):
        f(np.eye(3))
    steps = {step.title.split()[0].strip(","): step for step in f.profile.steps}
    assert steps["Scan"].seconds > steps["MatMul"].seconds > 0 and steps["MatMul"].flops == 5 * (54 + 9 + 9)
    assert steps["IfElse"].seconds > steps["nap"].seconds >= 0.01 and steps["exp"].seconds == 0
    assert sum(f.profile.lines.values()) == pytest.approx(
        sum(s.seconds for s in f.profile.steps if "." not in s.number)
    )

    f.profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["cat"] for event in events} == {"rewrite", "plan", "compile", "call", "step"}
    assert all(event["ph"] == "X" and event["ts"] >= 0 and event["dur"] > 0 for event in events)
    inner, outer = ([e for e in events if e["name"].startswith(name)] for name in ("nap", "IfElse"))
    assert len(inner) == 2
    for a, b in zip(inner, outer, strict=True):
        assert b["ts"] <= a["ts"] and a["ts"] + a["dur"] <= b["ts"] + b["dur"]


def test_a_helpers_line_is_told_apart_by_its_callers():
    def layer(x):
        return x.dot(x)

    def build():
        x = T.dmatrix("x")
        first = layer(x)
        return graphc.function([x], layer(first), profile=True)

    (f := build())(np.eye(2))
    own = f"tests/reports/{line_of(layer, 'dot')}, from tests/reports/"
    assert set(f.profile.lines) == {own + line_of(build, "first ="), own + line_of(build, "layer(first)")}


def test_one_flag_profiles_a_whole_program():
    script = "import graphc.tensor as T\nx = T.dscalar()\nT.exp(x).eval({x: 1})"
    assert "exp on NumPy    [<string>:3]" in run_python("-c", script, flags="device=numpy,profile=on").stderr
