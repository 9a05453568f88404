"""Normalising: its values, its accuracy and its kernels. Batch norm's gradients are in test_gradients.py."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.darknet.normalisation import BatchNorm as DarknetNorm
from graphc.tensor.nnet import bn
from tests.support import Batch
from tests.torch_oracle import F, torch


@pytest.mark.sanitize
def test_training_and_inference_match_the_formulas(device, rng):
    batch, data = Batch(), rng.normal(size=(5, 33, 2, 3))
    x = batch.input(data)
    for name, axes, keep in [
        ("spatial", (0, 2, 3), False),
        ("per-activation", (0,), True),
        ([3, 1], (1, 3), False),
    ]:
        mean, var = data.mean(axes, keepdims=True), data.var(axes, keepdims=True)
        gamma, beta, old_mean, old_var = values = rng.uniform(1, 2, (4, *mean.shape))
        given = [batch.input(value if keep else value.squeeze(axes)) for value in values]
        y, *statistics = bn.batch_normalization_train(x, *given[:2], name, 0.01, 0.25, *given[2:])
        batch.expect(y, (data - mean) / np.sqrt(var + 0.01) * gamma + beta, name)
        unbiased = data.var(axes, keepdims=True, ddof=1)
        expected = [mean, (var + 0.01) ** -0.5, 0.75 * old_mean + mean / 4, 0.75 * old_var + unbiased / 4]
        for statistic, value in zip(statistics, expected, strict=True):
            batch.expect(statistic, value if keep else value.squeeze(axes), name)
        inferred = bn.batch_normalization_test(x, *given, name, 0.01)
        batch.expect(inferred, (data - old_mean) / np.sqrt(old_var + 0.01) * gamma + beta, name)
    batch.run(device)


def test_the_variance_survives_a_large_mean(device, rng):
    batch, data = Batch(), (1e4 + rng.normal(size=(3000, 2))).astype("float32")
    ones = np.ones(2, "float32")
    _, _, inverse = bn.batch_normalization_train(batch.input(data), ones, ones)
    batch.expect(inverse, (data.astype("float64").var(0) + 1e-4) ** -0.5)
    batch.run(device)


def by_batch(x):
    return F.batch_norm(x, None, None, training=True)


def by_spatial_op(x):
    ones = T.ones((x.shape[1],), x.dtype)
    return bn.batch_normalization_train(x, ones, 0 * ones, "spatial", 1e-5)[0]


def by_darknet(x):
    return (x - x.mean(0)) / (x.std(0) + 1e-6)


def by_deviation(x):
    return (x - x.mean()) / (x.std() + 1e-3)


def normalisers(dtype):
    """Each with its like in PyTorch, and a shape."""
    return [
        (nn.LayerNorm(3, dtype=dtype), lambda x: F.layer_norm(x, [3]), (2, 3)),
        (nn.LayerNorm((7, 47), dtype=dtype), lambda x: F.layer_norm(x, [7, 47]), (2, 7, 47)),
        (nn.BatchNorm1d(2, dtype=dtype), by_batch, (1001, 2)),
        (nn.BatchNorm3d(2, dtype=dtype), by_batch, (3, 2, 1, 3, 5)),
        (by_spatial_op, by_batch, (3, 2, 7, 1)),
        (DarknetNorm(2), by_darknet, (7, 2)),
    ]


def expect_as_in_float64(batch, ours, theirs, data, rng):
    """The value and the gradient, each to within rounding of its largest element."""
    x, tensor = batch.input(data), torch.tensor(data.astype("float64"), requires_grad=True)
    y, expected = ours(x), theirs(tensor)
    mix = rng.normal(size=tuple(expected.shape)).astype(data.dtype)
    (slope,) = torch.autograd.grad((expected * torch.tensor(mix)).sum(), tensor)
    for got, wanted in [(y, expected.detach()), (T.grad((y * batch.input(mix)).sum(), x), slope)]:
        size = np.asarray(float(wanted.abs().max()), data.dtype)
        batch.expect(got / size, wanted / float(size), data.shape, 2e-5)


def test_a_large_mean_does_not_blur_a_small_spread(device, rng):
    batch = Batch()
    moments = [(lambda x: x.var(0), lambda x: x.var(0, correction=0), (9, 2)), (T.cov, torch.cov, (2, 9))]
    for ours, theirs, shape in normalisers("float32") + moments:
        expect_as_in_float64(batch, ours, theirs, rng.normal(12345.678, 0.01, shape).astype("float32"), rng)
    batch.run(device)


@pytest.mark.parametrize(("dtype", "value"), [("float32", 12345.678), ("float64", 1e17 / 3)])
def test_normalising_a_constant_gives_zero(device, rng, dtype, value):
    batch = Batch()
    for ours, theirs, shape in normalisers(dtype):
        x, mix = batch.input(np.full(shape, value, dtype)), rng.normal(size=shape).astype(dtype)
        zeros = torch.zeros(shape, dtype=torch.float64, requires_grad=True)  # a shift changes nothing
        (slope,) = torch.autograd.grad(theirs(zeros), zeros, torch.tensor(mix).double())
        size = np.asarray(float(slope.abs().max()), dtype)
        y = ours(x)
        batch.expect(T.neq(y, 0), np.zeros(shape, bool), shape)
        batch.expect(T.grad((y * batch.input(mix)).sum(), x) / size, slope / float(size), shape, 2e-5)
        batch.expect(T.neq(x.std(0), 0), np.zeros(shape[1:], bool), shape)
    batch.run(device)


def test_the_mean_of_a_float32_constant_is_that_constant(device, rng):
    batch, values = Batch(), (rng.normal(size=50) * 10.0 ** rng.integers(-30, 38, 50)).astype("float32")
    for length in (3, 7, 1001):
        x = batch.input(np.tile(values, (length, 1)))
        batch.expect(T.eq(x.mean(0), values) & T.eq(x.var(0), 0), np.ones(50, bool), length)
    x, mix = batch.input(np.full(7, 12345.678, "float32")), rng.normal(size=7).astype("float32")
    batch.expect(by_deviation(x), np.zeros(7))
    batch.expect(T.grad((by_deviation(x) * mix).sum(), x) / 1000, mix - mix.mean(), tolerance=2e-5)
    batch.run(device)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_between_convolutions_it_takes_one_map_each_way(target, bias):
    (x, w), (gamma, beta) = T.ftensor4s("x", "w"), T.fvectors("gamma", "beta")
    maps = T.nnet.conv2d(x, w) + np.ones((4, 1, 1), "float32") if bias else T.nnet.conv2d(x, w)
    y, _, _ = bn.batch_normalization_train(maps, gamma, beta, "spatial")
    maps = T.nnet.conv2d(T.nnet.relu(y), w)
    f = graphc.function([x, w, gamma, beta], T.grad(None, [w, gamma, beta], known_grads={maps: T.tanh(maps)}))
    steps = f.plan((2, 4, 9, 9), (4, 4, 3, 3), (4,), (4,), target=target).steps
    assert sum("Conv2d" not in step.title for step in steps) == 2
    stored = [text for step in steps for text in step.writes if "float32(2, 4, 7, 7)" in text]
    assert len(stored) == 4  # its input and its activated output, and the gradient of each
    assert all("channels-last" in text for text in stored)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": "temporal"}, "axes must be"),
        ({"axes": (0, 3)}, "out of range"),
        ({"axes": (0,)}, "must all have 2 dimensions or all 3"),
        ({"epsilon": 1e-6}, "at least 1e-5"),
        ({"running_mean": np.ones(2)}, "both"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bn.batch_normalization_train(T.tensor3(), T.vector(), T.vector(), **{"axes": "spatial", **options})
