"""Kernels that run as one launch: a step of a recurrence, and a sum down columns with that of its parts."""

import math
import re

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from tests import gpusim
from tests.gpu_support import normal, variables
from tests.support import assert_matches

pytestmark = pytest.mark.cuda


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("layer", "batch", "units", "dtype"),
    [
        (nn.LSTM, 3, 33, "float32"),
        (nn.GRU, 2, 32, "float64"),
        (nn.LSTM, 1, 31, "float32"),
        (nn.GRU, 5, 70, "float32"),
    ],
)
def test_recurrent_layers_below_at_and_past_a_slice(rng, layer, batch, units, dtype):
    model, x = layer(5, units, dtype=dtype), T.TensorType(dtype, [False] * 3)()
    y = model(x)[0]
    outputs = [y, *graphc.grad(T.sin(y).sum(), [x, *model.parameters()])]
    f, oracle = (graphc.function([x], outputs, device=device) for device in ("cuda", "numpy"))
    for rows in (batch, batch + 2, batch + 3):  # which then varies
        value = rng.normal(size=(4, rows, 5)).astype(dtype)
        for got, expected in zip(f(value), oracle(value), strict=True):
            assert_matches(got, expected)
        assert len(re.findall(r"phases_\d+\(", f.latest_plan().source)) == 2


def test_a_recurrence_has_the_same_bits_when_the_weights_sizes_vary(rng):
    x, h, w = inputs = variables(values := [v / 4 for v in normal(rng, (3, 5, 40), (5, 40), (40, 40))])
    y, _ = graphc.scan(lambda row, state: T.tanh(row + state.dot(w)), x, h)
    fixed = graphc.function(inputs, y, device="cuda")
    varying = graphc.function(inputs, y, device="cuda", dynamic_axes={x: [1, 2], h: [0, 1], w: [0, 1]})
    np.testing.assert_array_equal(varying(*values), fixed(*values))
    values = [v / 4 for v in normal(rng, (2, 3, 67), (3, 67), (67, 67))]
    assert_matches(varying(*values), graphc.function(inputs, y, device="numpy")(*values))
    assert "phases_" in varying.latest_plan().source


def test_a_map_that_needs_other_rows_or_columns_keeps_its_own_launch(rng):
    """Each would read what another block stores. On the simulator, it would see poison."""
    x, h, w = inputs = variables(values := [v / 4 for v in normal(rng, (3, 70, 70), (70, 70), (70, 70))])

    def shifted(y):
        return T.set_subtensor(T.zeros_like(y)[:-1], y[1:])

    steps = [
        lambda y: y.dot(w) * y.dot(w)[::-1],
        lambda y: y.dot(w) * y.dot(w)[:, ::-1],
        lambda y: y.dot(w) * y.dot(w).T,
        lambda y: y.dot(w) * shifted(y.dot(w)),
        lambda y: y.dot(w) * y.dot(w)[:, -1:].sum(1, keepdims=True),
        lambda y: T.exp(y).T.dot(w) + T.exp(y)[::-1],
        lambda y: y.dot(T.exp(y) / 70) + T.exp(y),
        lambda y: T.tanh(y.dot(w)).dot(w) + shifted(T.tanh(y.dot(w))),
    ]
    outputs = [graphc.scan(lambda row, y, step=step: T.tanh(step(y) + row), x, h)[0] for step in steps]
    f = graphc.function(inputs, outputs, device="cuda")
    for case, (got, expected) in enumerate(
        zip(f(*values), graphc.function(inputs, outputs)(*values), strict=True)
    ):
        assert_matches(got, expected, case)


@pytest.mark.sanitize
def test_column_sums_are_as_exact_as_float64_at_every_edge(rng):
    shapes = [(15, 31), (16, 32), (17, 36), (511, 4), (513, 33), (5000, 8), (700, 3, 12)]
    values = [(x + 1000 * np.sign(x)).astype("float32") for x in normal(rng, *shapes)]
    inputs = variables(values)
    f = graphc.function(inputs, [x.sum(0, dtype="float64") for x in inputs], device="cuda")
    for _ in range(2):  # the count of parts that have arrived is back at zero
        for got, x in zip(f(*values), values, strict=True):
            np.testing.assert_allclose(
                got, np.apply_along_axis(math.fsum, 0, x), rtol=0, atol=1e-13 * abs(x).sum(0).max()
            )
    assert f.latest_plan().launches == len(shapes)


def test_column_sums_keep_float64s_range_and_what_is_not_finite(rng):
    (x,) = normal(rng, (600, 8))
    x[:, 0], x[7, 1], x[500, 2], x[3, 3], x[599, 3] = 3e38, np.inf, np.nan, np.inf, -np.inf
    a, w = T.fmatrices("aw")
    f = graphc.function(
        [a, w],
        [a.mean(0), a[:, :1].dot(w).mean(0), a[:, :6].dot(w.repeat(6, 0) * 0 + 1).mean(0)],
        device="cuda",
    )
    got = f(x, np.ones((1, 8), "float32"))
    with np.errstate(invalid="ignore"):
        assert_matches(got[0], x.mean(0, "float64").astype("float32"))
    assert_matches(got[1], np.full(8, 3e38, "float32"))
    assert np.isnan(got[2]).all()


def test_the_bits_of_a_column_sum_do_not_follow_its_loads_width(rng):
    x, (value,) = T.fmatrix(), normal(rng, (3000, 40))
    fixed, varying = (
        graphc.function([x], x.sum(0, dtype="float64"), device="cuda", dynamic_axes=axes)
        for axes in ({}, {x: (0, 1)})
    )
    np.testing.assert_array_equal(fixed(value), varying(value))
    assert ["Four at once" in f.latest_plan().source for f in (fixed, varying)] == [True, False]


@pytest.mark.simulated
def test_column_sums_load_vectors_and_leave_float64_out_of_their_inner_loop(rng):
    x = T.fmatrix()
    f = graphc.function([x], x.sum(0), device="cuda")
    with gpusim.profile() as kernels:
        f(*normal(rng, (4096, 64)))
    ((_, k),) = kernels.items()
    assert k.load_bytes_used >= 0.95 * k.load_bytes_fetched
    inner = re.search(r"for \(idx r = first.*?\n      }", f.latest_plan().source, re.S)[0]
    assert "Four<f32>" in inner and "f64" not in inner


def test_the_phases_of_a_strided_gradient_share_out_their_blocks_at_each_size(rng):
    x, w = T.ftensor4(), graphc.shared(normal(rng, (8, 8, 3, 2))[0] / 8)
    g = graphc.grad(T.sqr(T.nnet.conv2d(x, w, subsample=(2, 1))).sum(), x)
    f, oracle = (graphc.function([x], g, device=d, dynamic_axes={x: (2, 3)}) for d in ("cuda", "numpy"))
    for width in (72, 4, 300):
        (images,) = normal(rng, (1, 8, 3, width))
        assert_matches(f(images), oracle(images))
        assert "horizontal_" in f.latest_plan().source
