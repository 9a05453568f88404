"""Four mistakes in one small model, each traced to its line in one step."""

import inspect

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests.support import line_of


def model(device, channels=3, width=4, **options):
    rng = np.random.default_rng(0)
    shapes = {"w1": (width, channels, 3, 3), "w2": (width, width, 1, 1), "wide": (width, width, 7, 7)}
    w1, w2, wide = weights = [
        graphc.shared(rng.normal(0, 0.1, s).astype("float32"), n) for n, s in shapes.items()
    ]
    images, floor = T.ftensor4("images"), T.fscalar("floor")
    h = T.nnet.relu(T.nnet.conv2d(images, w1) + 1)  # first
    h = T.nnet.conv2d(h, wide, border_mode="half")  # wide
    h = T.tanh(T.nnet.conv2d(h, w2))
    h = T.log(h * 2 + floor)  # log
    h = T.sqrt(T.exp(h) + 1)  # root
    loss = T.nnet.sigmoid(h).mean()
    updates = [(w, w - np.float32(0.1) * graphc.grad(loss, w)) for w in weights]
    return graphc.function([images, floor], loss, updates=updates, device=device, **options), weights


def images(size=8):
    return np.random.default_rng(1).normal(size=(2, 3, size, size)).astype("float32")


def test_a_wrong_filter_shape(native):
    with pytest.raises(
        graphc.ShapeError, match="`images` has 3 channels, but the filters `w1` expect 5"
    ) as caught:
        model(native, channels=5)[0](images(), 3)
    assert f"{line_of(model, '# first')}, in model" in str(caught.value)


def test_a_nan_from_a_log_deep_in_a_fused_kernel(native):
    f, weights = model(native)
    assert any({"Conv2d", "tanh", "log", "sqrt"} <= set(step.ops) for step in f.plan(images(), 0).steps)
    guarded = f.copy(mode="nan_guard")
    assert np.isfinite(guarded(images(), 3))
    before = [w.get_value() for w in weights]
    with pytest.raises(graphc.NanError, match=r"^log: made NaN at \[\d, \d, \d, \d\], from -\d") as caught:
        guarded(images(), 0)
    report = str(caught.value)
    assert f"{line_of(model, '# log')}, in model:  h = T.log(h * 2 + floor)" in report
    assert "shape (2, 4, 6, 6)  strides (576, 4, 96, 16)" in report and "fused with Conv2d" in report
    assert all(np.array_equal(w.get_value(), old) for w, old in zip(weights, before, strict=True))


def test_a_wrong_rewrite_rule(native):
    @graphc.rule(lambda a, b: T.sqrt(a + b))
    def root_of_sum(a, b):
        return T.sqrt(a) + T.sqrt(b)

    assert np.isfinite(model(native, mode=graphc.Mode(debug=True))[0](images(), 3))
    with pytest.raises(
        graphc.RewriteError, match=r"^the rewrite rule root_of_sum changed 2\.\d+ to \d\.\d+ at"
    ) as caught:
        model(native, mode=graphc.Mode(debug=True, rules=[root_of_sum]))[0](images(), 3)
    assert f"{line_of(model, '# root')}, in model" in str(caught.value)
    assert f"test_tracing.py:{inspect.currentframe().f_code.co_firstlineno + 1}, in the user stage" in str(
        caught.value
    )


def test_a_slow_layer(native):
    """It has over forty times the arithmetic of any other. The simulator's clock counts instructions."""
    f = model(native, width=96 if native == "cpu" else 32, profile=True)[0]
    for _ in range(9 if native == "cpu" else 1):
        f(images(18 if native == "cpu" else 8), 3)
    assert next(iter(f.profile.lines)).endswith(line_of(model, "# wide"))
    assert (
        'T.nnet.conv2d(h, wide, border_mode="half")'
        in str(f.profile).split("its gradient\n")[1].splitlines()[0]
    )
