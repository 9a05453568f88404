"""Fusion across elements: a norm's rows, pooling and sums in an epilogue, and a concatenation's parts."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.tensor.signal.pool import pool_2d
from tests.support import assert_matches
from tests.torch_oracle import torch

F = torch.nn.functional
targets = pytest.mark.parametrize("target", ["cpu", "sm_90"])
EPS = np.float32(1e-5)


def variables(values):
    return [T.TensorType(x.dtype, [False] * x.ndim)() for x in values]


def normal(rng, *shapes):
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def against_torch(ours, theirs, all_values, device, gradients=True, **options):
    """The function, after it has agreed on each set of values."""
    inputs = variables(all_values[0])
    outputs = [y := ours(*inputs), *(graphc.grad(T.sin(y).sum(), inputs) if gradients else ())]
    f = graphc.function(inputs, outputs, device=device, **options)
    for values in all_values:
        tensors = [torch.tensor(x).double().requires_grad_() for x in values]
        exact = [y := theirs(*tensors), *(torch.autograd.grad(y.sin().sum(), tensors) if gradients else ())]
        for number, (got, wanted) in enumerate(zip(f(*values), exact, strict=True)):
            scale = max(1, wanted.abs().max().item())  # a sum is rounded at the size of its terms
            assert_matches(got / scale, wanted.detach().numpy() / scale, (number, values[0].shape))
    return f


def step_with(plan, op):
    (step,) = [step for step in plan.steps if op in step.ops]
    return step


def two_moments(x):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / T.sqrt(T.sqr(x).mean(-1, keepdims=True) - T.sqr(mean) + EPS)


def centred_once(x):
    centred = x - x.sum(-1)[..., None] / T.cast(x.shape[-1], "float32")
    return centred * (T.mean(centred * centred, -1)[..., None] + EPS) ** np.float32(-0.5)


def by_var(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / T.sqrt(x.var(axis, keepdims=True) + EPS)


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


NORMS = {
    "nn": (lambda x: nn.LayerNorm(40)(x), layer_norm),
    "two moments": (two_moments, layer_norm),
    "centred once": (centred_once, layer_norm),
    "var": (by_var, layer_norm),
    "rms": (
        lambda x: x / T.sqrt(T.sqr(x).mean(-1, keepdims=True) + EPS),
        lambda x: F.rms_norm(x, [40], eps=1e-5),
    ),
    "group": (
        lambda x: by_var(x.reshape((x.shape[0], 2, -1))).reshape(x.shape),
        lambda x: F.group_norm(x, 2),
    ),
    "instance": (lambda x: by_var(x, (2, 3)), F.instance_norm),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_kernel_however_it_is_written(native, name, rng):
    ours, theirs = NORMS[name]
    values = [normal(rng, shape, (6, 1, 1)) for shape in [(3, 6, 5, 40), (2, 6, 9, 40)]]

    def scaled(x, gain):
        return ours(x) * T.addbroadcast(gain, 1, 2)

    plan = against_torch(scaled, lambda x, gain: theirs(x) * gain, values[:1], native, False).latest_plan()
    assert [step.kernels for step in plan.steps] == [1] and plan.arena_bytes == 0
    against_torch(scaled, lambda x, gain: theirs(x) * gain, values, native)


def test_rows_that_are_few_and_long_or_lie_across_memory(native, rng):
    against_torch(
        by_var, layer_norm, [normal(rng, (2, 70_000)), normal(rng, (50, 30)), normal(rng, (1, 1))], native
    )
    across = [normal(rng, (3, 7, 50)), normal(rng, (1, 9, 3))]
    against_torch(lambda x: by_var(x, 1), lambda x: layer_norm(x.mT).mT, across, native)
    against_torch(lambda x: T.nnet.softmax(x, 1), lambda x: x.softmax(1), across, native)


def test_statistics_that_are_read_across_rows_wait_for_all_of_them(native, rng):
    def mixed(x):
        return x * x.sum(1)[None, :] + x.mean(1)[:, None] * x.T + (x - x.mean(1)[:, None]).T

    against_torch(mixed, mixed, [normal(rng, (33, 33))], native)


def convolved(x, w, b):
    return T.nnet.conv2d(x, w, border_mode="half", filter_flip=False) + b[None, :, None, None]


POOLS = {
    "max": (lambda z: nn.MaxPool2d(2)(nn.ReLU()(z)), lambda z: F.max_pool2d(z.relu(), 2)),
    "theano": (lambda z: pool_2d(T.nnet.relu(z), (2, 2), True), lambda z: F.max_pool2d(z.relu(), 2)),
    "tall": (lambda z: T.tanh(pool_2d(z, (2, 1), True)), lambda z: F.max_pool2d(z, (2, 1)).tanh()),
    "mean": (lambda z: nn.AvgPool2d(2)(nn.ReLU()(z)), lambda z: F.avg_pool2d(z.relu(), 2)),
    "three": (lambda z: nn.MaxPool2d(3)(z), lambda z: F.max_pool2d(z, 3)),
    "ragged": (lambda z: pool_2d(z, (2, 2), False), lambda z: F.max_pool2d(z, 2, ceil_mode=True)),
}


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("gradients", [False, True])
def test_pooling_after_a_convolution(native, name, gradients, rng):
    ours, theirs = POOLS[name]
    values = [
        normal(rng, (n, 8, h, w), (20, 8, 3, 3), 20) for n, h, w in [(3, 12, 18), (2, 13, 9), (3, 4, 7)]
    ]
    against_torch(
        lambda *x: ours(convolved(*x)), lambda *x: theirs(F.conv2d(*x, padding=1)), values, native, gradients
    )


@pytest.mark.parametrize("name", ["max", "tall", "three"])
def test_pooling_after_winograd(name, rng):
    ours, theirs = POOLS[name]
    values = [normal(rng, (6, 64, 31, 23), (64, 64, 3, 3), 64)]
    values[0][1] /= 24
    f = against_torch(
        lambda *x: ours(convolved(*x)), lambda *x: theirs(F.conv2d(*x, padding=1)), values, "cpu", False
    )
    assert "Winograd" in step_with(f.latest_plan(), "MaxPool").method
    values[0][0][1, 2, 3, 4] = 1e20  # the direct kernels then run
    np.testing.assert_allclose(
        f(*values[0])[0][0], theirs(F.conv2d(*map(torch.tensor, values[0]), padding=1))[0], atol=1e-4
    )


@targets
@pytest.mark.parametrize("name", ["max", "theano"])
def test_training_keeps_nothing_as_large_as_the_maps_before_pooling(target, name):
    x, w, b = T.ftensor4(), T.ftensor4(), T.fvector()
    y = POOLS[name][0](convolved(x, w, b))
    plan = graphc.function([x, w, b], graphc.grad(T.sin(y).sum(), [w, b])).plan(
        (4, 4, 32, 32), (16, 4, 3, 3), (16,), target=target
    )
    assert all("(4, 16, 16, 16)" in written for written in step_with(plan, "Conv2d").writes)
    assert {"Unpool", "UnpoolTies"} & set(step_with(plan, "Sum").ops)  # the bias's gradient takes no pass


@pytest.mark.parametrize("mode", ["max", "first", "average_inc_pad"])
@pytest.mark.parametrize(("size", "stride", "pad"), [(9, 1, 4), (7, 3, 0), (8, 8, 0)])
def test_large_windows_an_axis_at_a_time(native, mode, size, stride, pad, rng):
    def ours(x):
        if mode == "first":
            return nn.MaxPool2d(size, stride, pad)(x)
        return pool_2d(x, (size, size), True, (stride, stride), (pad, pad), mode)

    pool = F.avg_pool2d if mode == "average_inc_pad" else F.max_pool2d
    (x,) = normal(rng, (2, 3, 19, 26))
    against_torch(ours, lambda x: pool(x, size, stride, pad), [[x.round() if mode == "first" else x]], native)


def test_every_tie_gets_the_gradient_and_a_relu_half_of_it_at_zero(native):
    x, values = T.fmatrix(), np.array([[1, 1, 0, -1, -2, -2], [0, 1, 0, 0, -3, -2]], "float32")
    f = graphc.function([x], graphc.grad(pool_2d(T.nnet.relu(2 * x), (2, 2), True).sum(), x), device=native)
    assert f(values).tolist() == [[2, 2, 1, 0, 0, 0], [0, 2, 1, 1, 0, 0]]


def normalised_twice(library, x, w, v, stride, groups, channels=32):
    def norm(z):
        return nn.BatchNorm2d(channels)(z) if library is T else F.batch_norm(z, None, None, training=True)

    def conv(z, filters, stride=1, groups=1):
        if library is T:
            return T.nnet.conv2d(z, filters, None, None, "half", (stride, stride), False, num_groups=groups)
        return F.conv2d(z, filters, None, stride, 1, 1, groups)

    return conv(library.tanh(norm(conv(x, w))), v, stride, groups)


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 32), (2, 32)])
def test_batch_norms_sums_ride_on_the_convolutions(native, stride, groups, rng):
    values = [normal(rng, (n, 4, h, 7), (32, 4, 3, 3), (32, 32 // groups, 3, 3)) for n, h in [(3, 9), (5, 6)]]
    for each in values:
        each[2] /= 9
    f = against_torch(
        *(lambda *x, L=L: normalised_twice(L, *x, stride, groups) for L in (T, torch)), values, native
    )
    forward, backward = [step for step in f.latest_plan().steps if "Moment" in step.ops]
    assert {"Conv2d", "Mean"} <= set(forward.ops) and {"Conv2dGradInput", "Sum"} <= set(backward.ops)


def test_batch_norms_sums_ride_on_winograd_whose_tiles_hang_over(rng):
    values = [normal(rng, (12, 64, 31, 23), (64, 64, 3, 3), (64, 64, 3, 3))]
    values[0][2] /= 24
    f = against_torch(*(lambda *x, L=L: normalised_twice(L, *x, 1, 1, 64) for L in (T, torch)), values, "cpu")
    assert all("Winograd" in step.method for step in f.latest_plan().steps if "Moment" in step.ops)


def test_a_variance_from_plain_squares_is_right_for_a_large_mean_and_zero_for_a_constant(native, rng):
    x, norm = T.fmatrix(), nn.BatchNorm1d(2, momentum=1)
    f = graphc.function([x], norm(x @ np.eye(2, dtype="float32")), device=native)
    values = np.stack([rng.normal(1e4, 1, 5000), np.full(5000, 12345.678)], 1).astype("float32")
    assert not f(values)[:, 1].any()
    np.testing.assert_allclose(
        norm.running_var.get_value(), values.astype("float64").var(0, ddof=1), rtol=1e-5
    )


@targets
def test_a_dense_layers_bias_gradient_takes_no_step_of_its_own(target):
    model, x = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)), T.ftensor3()
    f = graphc.function([x], graphc.grad(T.sin(model(x)).sum(), model.parameters()))
    assert all("MatMul" in step.ops for step in f.plan((4, 50, 8), target=target).steps if "Sum" in step.ops)


def test_producers_write_straight_into_a_concatenation(native, rng):
    def dense_block(library, x, w, v):
        join, conv = (T.concatenate, T.nnet.conv2d) if library is T else (torch.cat, F.conv2d)
        first = library.tanh(conv(x, w))
        both = join([first, library.sin(conv(first, w))], 1)
        return conv(join([both, conv(both, v)], 1), join([v, w], 1))

    values = [normal(rng, (n, 5, 6, h), (5, 5, 1, 1), (5, 10, 1, 1)) for n, h in [(2, 7), (3, 4)]]
    forms = [lambda *x, L=L: dense_block(L, *x) for L in (T, torch)]
    plan = against_torch(*forms, values, native, False).latest_plan()
    assert sum(step.ops == ("Join",) for step in plan.steps) == 1  # of the filters, which are arguments
    against_torch(*forms, values, native, mode="debug")
