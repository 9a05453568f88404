"""Gradients where a slope is infinite, a factor is zero, or an argument is extreme."""

import itertools
import math

import numpy as np
import pytest
import scipy.special

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.ifelse import ifelse
from graphc.rewrite import DIFFERENTIATE, STABILISE
from graphc.tensor.signal.pool import pool_2d
from tests.fuzz.oracle import as_written
from tests.support import Batch, assert_matches
from tests.torch_oracle import torch

# Each is max(x, 0), for x up to 200.
CLAMPS = {
    "maximum": lambda x: T.maximum(x, 0),
    "maximum, turned": lambda x: T.maximum(0, x),
    "minimum": lambda x: -T.minimum(-x, 0),
    "clip": lambda x: T.clip(x, 0, 200),
    "relu": T.nnet.relu,
    "ReLU": nn.ReLU(),
    "Hardtanh": nn.Hardtanh(0, 200),
    "switch": lambda x: T.switch(x > 0, x, 0),
    "a product": lambda x: x * (x > 0),
    "a product with a cast": lambda x: T.cast(x > 0, x.dtype) * x,
    "abs": lambda x: 0.5 * (x + abs(x)),
    "abs, in halves": lambda x: 0.5 * x + 0.5 * abs(x),
    "abs, from below": lambda x: (abs(y := -x) - y) / 2,
    "abs of an equal node": lambda x: ((x + 0) + abs(x + 0)) / 2,
    "the excess": lambda x: x - T.minimum(x, 0),
    "the excess over a range": lambda x: x - T.clip(x, -9, 0),
    "a complement": lambda x: x * (1 - (x <= 0)),
    "signs": lambda x: x * (T.sgn(x) + 1) / 2,
    "a leak of zero": nn.LeakyReLU(0.0),
    "max": lambda x: T.stack([x, T.zeros_like(x)]).max(0),
    "pooling": lambda x: pool_2d(T.stack([x, T.zeros_like(x)]), (2, 1), True)[0],
    "a write": lambda x: T.set_subtensor(x[0], 0),
}


def test_a_clamp_stops_an_infinite_gradient_that_reaches_it(device):
    batch = Batch()
    x = batch.input(np.float32([-1, 4, 100]))
    for name, clamp in CLAMPS.items():
        batch.expect(T.grad(T.sqrt(clamp(x)).sum(), x), [0, 0.25, 0.05], name)
    batch.run(device)


def test_a_clamp_keeps_out_an_infinite_slope_behind_it(device):
    batch = Batch()
    x = batch.input([0.0, 4, 100])
    for name in CLAMPS.keys() - {"pooling"}:
        batch.expect(T.grad(CLAMPS[name](T.sqrt(x) - 1).sum(), x), [0, 0.25, 0.05], name)
    batch.run(device)


def test_what_is_not_selected_adds_nothing_to_a_gradient(device):
    batch = Batch()
    x, m = batch.input([0.0, -4, 1, 4]), batch.input([[0.0, 0], [3, 4]])
    y, norm, chain = T.log(x), T.sqrt(T.sqr(m).sum(1, keepdims=True)), T.log(x)
    for bound in range(-12, 0):
        chain = T.switch(x > -bound / 24, chain, 0)
    for name, cost in {
        "two switches": T.switch(x > 2, y, 0) + T.switch((x > 0) & (x < 2), y, 0),
        "both sides": T.switch(x > 0, T.switch(x > 2, y, y + 1), 0),
        "many switches": chain,
        "views": T.switch(x.reshape((2, 2)).T > 0, y.reshape((2, 2)).T, 0),
        "a join": T.switch(T.concatenate([x, x]) > 0, T.concatenate([y, y]), 0) / 2,
        "a slice": y[2:],
        "indices": y[[3, 2]],
        "a mask": y[x > 0],
        "both sides of a branch": T.switch(x > 0, ifelse(x[2] > 0, y, 2 * y), 0),
        "a loop": T.switch(x[0] > 0, graphc.map(T.log, x)[0].sum(), 0) + y[2:].sum(),
        "the steps of a loop": T.switch(x > 0, graphc.map(T.log, x)[0], 0),
        "a condition in a loop": graphc.map(lambda x, y: T.switch(x > 0, y, 0), [x, y])[0],
        "a recomputed result": T.switch(x > 0, graphc.recompute(T.log)(x), 0),
        "a recomputed condition": graphc.recompute(lambda y: T.switch(x > 0, y, 0))(y),
        "a clipped gradient": T.switch(x > 0, graphc.gradient.grad_clip(y, -9, 9), 0),
        "a scaled gradient": T.switch(x > 0, graphc.gradient.grad_scale(y, 2), 0) / 2,
        "a broadcast": T.switch(T.outer(x, [1, 1]) > 0, y.dimshuffle(0, "x") * [0.5, 0.5], 0),
        "a sum": T.switch(x > 0, T.log(T.outer(x, [1, 1])).sum(1) / 2, 0),
    }.items():
        batch.expect(T.grad(cost.sum(), x), [0, 0, 1, 0.25], name)
    for unit in (T.switch(norm > 0, m / norm, 0), T.switch(T.neq(m, 0), m / norm, 0)):
        batch.expect(T.grad(unit[:, 0].sum(), m), [[0, 0], [16 / 125, -12 / 125]])
    batch.expect(T.grad(T.log(m)[1, 0], m), [[0, 0], [1 / 3, 0]])
    batch.expect(
        T.grad(T.nnet.categorical_crossentropy(m[::-1].T, [0, 0]).sum(), m), [[0, 0], [-1 / 3, -0.25]]
    )
    batch.run(device)


def test_rows_that_are_not_selected_stay_out_of_a_layers_gradients(device, rng):
    batch, values = Batch(), [rng.normal(size=shape) for shape in [(2, 3, 4), (4, 5), (5, 3)]]
    used = np.array([[1, 1, 0], [1, 0, 0]], bool)
    theirs = [torch.tensor(value, requires_grad=True) for value in values]
    ((theirs[0] @ theirs[1]).relu() @ theirs[2]).softmax(-1)[..., 0][torch.tensor(used)].sum().backward()
    values[0][~used] = np.nan
    x, w, v = map(batch.input, values)
    p = T.nnet.softmax(nn.ReLU()(x.dot(w)).dot(v), -1)
    cost = T.switch(batch.input(used).dimshuffle(0, 1, "x"), p, 0)[..., 0].sum()
    for ours, expected in zip(T.grad(cost, [x, w, v]), theirs, strict=True):
        batch.expect(ours, expected.grad.numpy())
    rows, slope = batch.input([[1.0, 2], [np.nan, np.nan]]), batch.input([1.0, 1])
    batch.expect(T.grad(T.switch(batch.input([1, 0]), rows.dot(slope) ** 2, 0).sum(), slope), [6, 12])
    batch.expect(T.grad(T.switch(batch.input(False), T.tanh(x.dot(w)).sum(), 0), w), np.zeros((4, 5)))
    batch.run(device)


def test_a_zero_from_arithmetic_does_not_hide_an_infinite_slope():
    x = T.dvector("x")
    for y in (T.sqrt(x) ** 2, T.maximum(T.sqrt(x) ** 2, -1), T.sqrt(x)[:1] ** 2):
        assert np.isnan(T.grad(y.sum(), x).eval({x: [0.0]})).all()  # it is 1, so 0 would be wrong
    assert np.isnan(T.hessian(x.norm(2) ** 2, x).eval({x: [0.0]})).all()  # and this is 2


def derivative_of_products(point, lengths, wrt):
    """Of the sum of the products of the first n factors, for each n in `lengths`."""
    if len(set(wrt)) < len(wrt):
        return 0
    return sum(math.prod(point[i] for i in range(n) if i not in wrt) for n in lengths if max(wrt) < n)


@pytest.mark.parametrize("name", ["prod", "cumprod"])
def test_derivatives_of_products_with_zero_factors(device, name):
    x, directions = T.dvector("x"), T.dvectors(2)
    slopes = [T.grad(getattr(T, name)(x).sum(), x)]
    for direction in directions:
        slopes.append(T.grad(slopes[-1].dot(direction), x))
    f = graphc.function([x, *directions], slopes, device=device)
    lengths = [4] if name == "prod" else [1, 2, 3, 4]
    for point in ([0, 2, 3, 5], [2, 0, 0, 5], [0, 2, 0, 0], [0, 0, 0, 0]):
        for wrt in itertools.product(range(4), repeat=2):
            for order, got in enumerate(f(point, *np.eye(4)[list(wrt)])):
                assert_matches(
                    got, [derivative_of_products(point, lengths, (*wrt[:order], i)) for i in range(4)]
                )


def test_products_over_several_axes_and_at_the_ends_of_the_range(device, rng):
    batch, value = Batch(), rng.normal(size=(2, 3, 2))
    value[0, 1, 0] = value[1, 2, 0] = value[1, 2, 1] = 0
    x, theirs = batch.input(value), torch.tensor(value, requires_grad=True)
    theirs.prod(2).prod(0).sum().backward()
    batch.expect(T.grad(x.prod((0, 2)).sum(), x), theirs.grad.numpy())
    tiny = batch.input(np.float32([1e-30, 1e-30, 1e30]))
    batch.expect(T.grad(tiny.cumprod()[-1], tiny), [1, 1, 0])
    long = batch.input(np.r_[2, 0, np.full(400, 10.0)])
    batch.expect(T.grad(long.prod(), long), np.r_[0, np.inf, np.zeros(400)])
    batch.expect(T.grad(long.cumprod().sum(), long), np.r_[1, np.inf, np.zeros(400)])
    base, power = batch.input([2.0, 0]), batch.input([0.0, 0])
    batch.expect(T.grad(T.grad((base**power).sum(), base)[0], power), [0.5, 0])
    batch.run(device)


def test_stabilised_forms_keep_the_tails_of_their_gradients(device):
    batch, value = Batch(), np.array([-80, -20, 15, 17, 20, 80.0])
    x, up, down = batch.input(np.float32(value)), scipy.special.expit(value), scipy.special.expit(-value)
    for name, (y, expected) in {
        "written out": (1 / (1 + T.exp(-x)), up * down),
        "as a share": (T.exp(x) / (1 + T.exp(x)), up * down),
        "scaled": (3 / (1 + T.exp(x)), -3 * up * down),
        "sigmoid": (T.nnet.sigmoid(x), up * down),
        "softplus, twice": (T.grad(T.log(1 + T.exp(x)).sum(), x), up * down),
        "two exponentials, twice": (T.grad(T.log(T.exp(x) + T.exp(0 * x)).sum(), x), up * down),
    }.items():
        batch.expect(T.grad(y.sum(), x) / np.float32(expected), np.ones(6), name)
    large = batch.input(np.float32([[80, 80, 79], [1e8, 1e8, -np.inf]]))
    shares = scipy.special.softmax(np.float64(batch.values[-1]), 1)
    batch.expect(T.grad(T.log(T.exp(large).sum(1)).sum(), large), shares, tolerance=1e-6)
    a, b, c = (batch.input(np.float32([n])) for n in (-np.inf, -np.inf, 1))
    batch.expect(T.concatenate(T.grad(T.log(T.exp(a) + T.exp(b) + T.exp(c)).sum(), [a, b, c])), [0, 0, 1])
    batch.run(device)


def test_a_float64_constant_less_its_mean_is_zero(device):
    batch = Batch()
    x = batch.input(np.full((7, 3), 1e9 + 0.1))
    for mean in (x.mean(), x.mean(0), x.mean(1, keepdims=True)):
        batch.expect((x - mean) / (x.std() + 1e-8), np.zeros((7, 3)))
    square = batch.input([[1.0, 2], [5, np.inf]])
    batch.expect(square - square.mean(1), [[-0.5, -np.inf], [3.5, np.nan]])
    batch.expect(square - square.mean(0), [[-2, -np.inf], [2, np.nan]])
    batch.run(device)


def test_a_class_with_no_chance_and_no_target_costs_nothing(device):
    batch, logits = Batch(), np.array([[-np.inf, 0, 1]])
    z, t, p = batch.input(logits), batch.input([[0.0, 1, 0]]), scipy.special.softmax(logits, 1)
    for name, cost in {
        "categorical": T.nnet.categorical_crossentropy(T.nnet.softmax(z), t),
        "integer targets": T.nnet.categorical_crossentropy(T.nnet.softmax(z), T.cast(t, "int8")),
        "not fused": T.nnet.categorical_crossentropy(T.nnet.softmax(z) + 0, t),
        "by hand": -(t * T.log(T.nnet.softmax(z))).sum(1),
        "constant targets": -(np.array([0.0, 1, 0]) * T.log(T.nnet.softmax(z))).sum(),
        "by columns": -(t.T * T.nnet.logsoftmax(z).T).mean() * 3,
        "logsoftmax": -(T.nnet.logsoftmax(z) * t).sum(),
        "module": nn.CrossEntropyLoss()(z, t),
        "module on maps": nn.CrossEntropyLoss()(z.dimshuffle(0, 1, "x"), t.dimshuffle(0, 1, "x")),
    }.items():
        batch.expect(cost.sum(), -np.log(p[0, 1]), name)
        batch.expect(T.grad(cost.sum(), z), p - [0, 1, 0], name)
    entropy = -(T.nnet.softmax(z) * T.nnet.logsoftmax(z)).sum()
    batch.expect(T.grad(entropy, z), scipy.special.entr(p) - p * scipy.special.entr(p).sum())
    sure, targets = batch.input([-np.inf, np.inf]), batch.input([0.0, 1])
    cost = nn.BCEWithLogitsLoss()(sure, targets)
    batch.expect(cost, 0.0), batch.expect(T.grad(cost, sure), [0, 0])
    certain = T.copy(targets)
    cost = T.nnet.binary_crossentropy(certain, targets).sum()
    batch.expect(cost, 0.0), batch.expect(T.grad(cost, certain), [1, -1])
    batch.run(device)


def test_an_axis_that_turns_out_to_have_length_one_sums_its_gradient(device):
    batch = Batch()
    x, labels, row = batch.input(np.zeros((1, 2))), batch.input([0, 0, 1]), batch.input([[1.0, 2]])
    batch.expect(T.grad(T.log(T.nnet.softmax(x))[T.arange(x.shape[0]), labels].sum(), x), [[0.5, -0.5]])
    batch.expect(T.grad((T.alloc(row, 3, 2) * [[1], [2], [4]]).sum(), row), [[7, 7]])
    batch.expect(T.grad(T.inc_subtensor(T.ones((4, 2))[1:], row).sum(), row), [[3, 3]])
    batch.run(device)


@pytest.mark.parametrize("rule", DIFFERENTIATE.rules[len(STABILISE.rules) :], ids=lambda rule: rule.name)
def test_a_rule_for_gradients_keeps_the_value(rule, rng):
    x, values = T.dmatrix("x"), [rng.normal(size=(3, 3))]
    written = rule.example(x)
    fired, results = DIFFERENTIATE.fire(written.owner, lambda variable: variable.owner)
    assert fired is rule
    assert_matches(*as_written([x], [results[written.index], written], values))


@pytest.mark.parametrize("way", ["layer norm", "indices", "a loop"])
def test_rows_of_nan_that_are_left_out_add_nothing_to_a_weights_gradient(device, way, rng):
    x, real, w = T.dtensor3("x"), T.bmatrix("real"), graphc.shared(rng.normal(size=(3, 4)))
    if way == "layer norm":
        y = T.switch(real[..., None], nn.LayerNorm(4, dtype="float64")(x @ w), 0)
    elif way == "indices":
        y = (x @ w)[real.nonzero()]
    else:
        y, _ = graphc.scan(
            lambda a, own, h: T.switch(own[:, None], T.tanh(a + h), h),
            [x @ w, real],
            T.zeros((2, 4), "float64"),
        )
    f = graphc.function([x, real], [cost := T.sin(y).sum(), T.grad(cost, w)], device=device)
    values, marks = rng.normal(size=(5, 2, 3)), np.int8(np.arange(5)[:, None] < [3, 5])
    start, slopes = w.get_value(), []
    for step in np.eye(12).reshape(12, 3, 4) * 1e-6:
        costs = [w.set_value(start + sign * step) or f(values, marks)[0] for sign in (1, -1)]
        slopes.append((costs[0] - costs[1]) / 2e-6)
    w.set_value(start)
    values[3:, 0] = np.nan
    np.testing.assert_allclose(f(values, marks)[1].ravel(), slopes, atol=1e-7)


def test_a_mask_passes_through_unbroadcast():
    v, m = T.dvector(), T.dmatrix()
    picked = T.unbroadcast(v.dimshuffle("x", 0), 0).sum(axis=1)[0]
    gathered = T.unbroadcast(m.mean(0, keepdims=True), 0)[[0]].sum()
    assert T.grad(picked, v).eval({v: [1, 2]}).tolist() == [1, 1]
    assert T.grad(gathered, m).eval({m: np.ones((2, 2))}).tolist() == [[0.5, 0.5]] * 2
