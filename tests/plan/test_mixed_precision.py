"""Activations stored as halves, the weights' half copies, and float16's loss scale."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.tensor.signal.pool import pool_2d
from tests import gpusim
from tests.gpu_support import normal, rounded, variables

mixed = pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
F = torch.nn.functional


def error(got, expected):
    return np.linalg.norm(got - np.asarray(expected)) / np.linalg.norm(expected)


def block(x, w, v, gamma, u, lib):
    """A residual block and a classifier."""
    if lib is torch:
        y = F.batch_norm(F.conv2d(x, w, padding=1), None, None, gamma, training=True).tanh()
        y = F.avg_pool2d(torch.tanh(F.conv2d(y, v, padding=1)) + y, 2)
        return F.cross_entropy(y.flatten(1) @ u, torch.arange(4))
    norm = nn.BatchNorm2d(8)
    norm.weight = gamma
    y = T.tanh(norm(T.nnet.conv2d(x, w, border_mode=1, filter_flip=False)))
    y = nn.AvgPool2d(2)(T.tanh(T.nnet.conv2d(y, v, border_mode=1, filter_flip=False)) + y)
    return nn.CrossEntropyLoss()(y.flatten(2).dot(u), T.arange(4))


@mixed
def test_activations_are_halves_and_gradients_match_float64(native, precision, rng):
    values = [x / 4 for x in normal(rng, (4, 3, 8, 8), (8, 3, 3, 3), (8, 8, 3, 3), (8,), (128, 5))]
    loss = block(*(inputs := variables(values)), T)
    f = graphc.function(inputs, [loss, *graphc.grad(loss, inputs[1:])], device=native, precision=precision)
    tensors = [torch.tensor(x).double().requires_grad_() for x in values]
    expected = [loss := block(*tensors, torch), *torch.autograd.grad(loss, tensors[1:])]
    errors = [error(got, want.detach()) for got, want in zip(f(*values), expected, strict=True)]
    step = 2**-8 if precision == "mixed_bfloat16" else 2**-11
    assert step / 20 < max(errors) < 4 * step
    maps = [text for step in f.latest_plan().steps for text in step.writes if "(4, 8, 8, 8)" in text]
    assert len(maps) >= 5 and all(f" {precision[6:]}(" in text for text in maps)


@mixed
def test_a_maximum_still_finds_what_it_came_from(native, precision, rng):
    """Small integers, so the products are exact, and only the storage of x / 3 could round."""
    x, w, v = (
        rng.integers(-3, 4, shape).astype("float32") for shape in ((2, 4, 6, 6), (8, 4, 1, 1), (8, 8, 1, 1))
    )
    inputs = variables([x, w, v])
    maps = T.nnet.conv2d(*inputs[:2]) / np.float32(3)
    chosen = [
        T.maximum(maps, np.float32(0.7)),
        T.maximum(np.float32(0.7), maps),
        pool_2d(maps, (3, 3), True, (2, 2)),
    ]
    chosen += [pool_2d(maps + 1, (2, 2), True), maps - maps.max(1, keepdims=True)]
    slopes = [graphc.grad((T.nnet.conv2d(y, inputs[2]) ** 2).sum() / 4096, inputs[1:]) for y in chosen]
    for outputs in slopes:
        got = graphc.function(inputs, outputs, device=native, precision=precision)(x, w, v)
        assert max(map(error, got, graphc.function(inputs, outputs)(x, w, v))) < 0.02


@mixed
def test_what_a_logarithm_or_a_softmax_reads_stays_float32(precision):
    x, w = T.fmatrices("xw")
    p = T.clip(T.nnet.sigmoid(x.dot(w)), np.float32(1e-7), np.float32(1 - 1e-7))
    masked = T.nnet.softmax(x.dot(w) - np.float32(1e9))
    f = graphc.function(
        [x, w], [T.log(1 - p).dot(w), p.dot(w), masked.dot(w.T + 1)], device="cpu", precision=precision
    )
    assert all(np.isfinite(result).all() for result in f(*np.full((2, 16, 16), 2, "float32")))


@pytest.mark.simulated
@pytest.mark.parametrize("precision", ["tf32", "mixed_bfloat16"])
def test_the_update_writes_the_weights_copy_and_nothing_leaves_it_stale(precision, rng):
    images, start, table = normal(rng, (2, 6, 5, 5), (8, 3, 3, 3), (3,))
    x, i, w = T.ftensor4(), T.lvector(), graphc.shared(start)
    y = T.nnet.conv2d(x, w, num_groups=2)
    updates = {w: w - np.float32(0.01) * graphc.grad((y**2).sum(), w)}
    f = graphc.function(
        [x, i], [y, T.constant(table)[i]], updates=updates, device="cuda", precision=precision
    )
    reference = graphc.function([x, (d := T.dtensor4())], T.nnet.conv2d(x.astype("float64"), d, num_groups=2))

    def kernels_of_a_checked_call():
        expected = reference(rounded(images, precision).astype("float32"), rounded(w.get_value(), precision))
        before = gpusim.counters()
        assert_allclose(f(images, [0])[0], expected, rtol=1e-4, atol=1e-4)
        return (gpusim.counters() - before).kernels

    launches = f.plan(images, [0]).launches
    assert [kernels_of_a_checked_call() for _ in range(4)] == [launches + 1, *[launches] * 3]
    with pytest.raises(IndexError):
        f(images, [3])
    assert kernels_of_a_checked_call() == launches + 1
    w.set_value(start * 2)
    assert kernels_of_a_checked_call() == launches + 1
    graphc.function([], updates={w: -w}, device="cuda")()
    assert [kernels_of_a_checked_call() for _ in range(2)] == [launches + 1, launches]
    w.get_value(borrow=True)[:] = start
    assert kernels_of_a_checked_call() == launches + 1


def small_network(rng):
    weights = [graphc.shared(x / 4) for x in normal(rng, (16, 16), (16, 16), (16, 16))]
    x, factor = T.fmatrix(), T.fscalar()
    return (
        [x, factor],
        weights,
        (T.tanh(T.tanh(x.dot(weights[0])).dot(weights[1])).dot(weights[2]) ** 2).sum() * factor,
    )


def test_the_loss_scale_keeps_small_gradients(native, rng):
    (inputs, weights, loss), (x,) = small_network(rng), normal(rng, (8, 16))
    slopes = graphc.grad(loss, weights)
    f, expected = (
        graphc.function(inputs, slopes, **options)
        for options in ({"device": native, "precision": "mixed_float16"}, {})
    )
    assert max(map(error, f(x, np.float32(2e-8)), expected(x, np.float32(2e-8)))) < 0.005
    f.loss_scale.set_value(1)
    assert max(map(error, f(x, np.float32(2e-8)), expected(x, np.float32(2e-8)))) > 0.1


def test_a_step_that_overflows_is_skipped_and_the_scale_follows(native, rng):
    (inputs, weights, loss), (x,) = small_network(rng), normal(rng, (8, 16))
    updates = graphc.optim.Adam(weights).updates(loss)
    f = graphc.function(inputs, loss, updates=updates, device=native, precision="mixed_float16")
    before = [state.get_value() for state in updates]
    assert np.isfinite(f(x, 1e4)) and f.loss_scale.get_value() == 512
    for state, value in zip(updates, before, strict=True):
        assert_array_equal(state.get_value(), value)
    scales = [(f(x, 0.25), f.loss_scale.get_value())[1] for _ in range(201 if native == "cpu" else 2)]
    assert scales == ([512] * 199 + [1024] * 2)[: len(scales)]
    assert all((state.get_value() != value).any() for state, value in zip(updates, before, strict=True))
    assert pickle.loads(pickle.dumps(f)).loss_scale.get_value() == scales[-1]


class Careless(graphc.Op):
    """Its gradient ignores the one that arrives, as some old losses do."""

    def make_node(self, x):
        return graphc.Apply(self, [x], [T.fscalar()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(inputs[0].sum())

    def grad(self, inputs, arriving):
        return [T.ones_like(inputs[0])]


def test_the_scale_leaves_every_kind_of_gradient_as_it_was(rng):
    """On NumPy, which stores no halves."""
    (value,), x, lstm = normal(rng, (4, 3, 3)), T.ftensor3(), nn.LSTM(3, 3)
    clipped, _ = graphc.scan(lambda row, h: T.tanh(graphc.gradient.grad_clip(h * row, -0.1, 0.1)), x, x[0])
    costs = [
        T.sin(graphc.gradient.grad_clip(x * 3, -0.5, 0.5)).sum(),
        (graphc.grad((T.tanh(x) ** 3).sum(), x) ** 2).sum(),
        Careless()(x * x) + (x**3).sum(),
        (lstm(x)[0] ** 2).sum(),
        clipped.sum(),
        graphc.recompute(lambda y: T.exp(y * y))(x).sum(),
        graphc.ifelse.ifelse(x.sum() > 0, x.cumsum(0), x.cumprod(1)).std(),
        (T.nnet.softmax(x @ x.swapaxes(1, 2), axis=2) @ x).prod(0).sum(),
    ]
    slopes = [graphc.grad(cost, x) for cost in costs]
    slopes.append(graphc.grad(x.sum(), x, known_grads={T.exp(x): x}))
    scaled = graphc.function([x], slopes, precision="mixed_float16")
    assert scaled.loss_scale is not None
    for got, expected in zip(scaled(value), graphc.function([x], slopes)(value), strict=True):
        assert_allclose(got, expected, rtol=2e-6, atol=1e-7)


@pytest.mark.cuda
def test_the_scale_passes_through_a_loop(rng):
    (value,), x, lstm = normal(rng, (3, 8, 8)), T.ftensor3(), nn.LSTM(8, 8)
    slopes = graphc.grad((lstm(x)[0] ** 2).sum() * np.float32(1e-7), lstm.parameters())
    f = graphc.function([x], slopes, device="cuda", precision="mixed_float16")
    f.loss_scale.set_value(2**20)  # at the start's 1,024, these gradients are still subnormal
    assert max(map(error, f(value), graphc.function([x], slopes)(value))) < 0.005


@pytest.mark.parametrize("square", [lambda g: g * g, lambda g: g**2, lambda g: g * (g + 1)])
def test_the_terms_of_a_mean_square_may_pass_float16s_range(native, square):
    x, w = inputs = variables(values := [np.full((16, 16), 300, "float32"), np.eye(16, dtype="float32")])
    y = (g := x.dot(w)) * square(g).mean(1, keepdims=True) ** np.float32(-0.5)
    assert_allclose(
        graphc.function(inputs, y.dot(w), device=native, precision="mixed_float16")(*values), 1, 0.005
    )


def test_an_activation_that_overflows_does_not_spoil_running_statistics(native, rng):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16)), T.fmatrix()
    loss = T.sin(model(x)).sum()
    updates = graphc.optim.SGD(model.parameters()).updates(loss)
    f = graphc.function([x], loss, updates=updates, device=native, precision="mixed_float16")
    f(normal(rng, (8, 16))[0] * np.float32(1e30))
    assert all(np.isfinite(value).all() for value in model.state_dict().values())
    other = graphc.shared(np.float32(8))
    assert f.copy(swap={f.loss_scale: other}).loss_scale is other
