"""The CPU's kernels for data that lies across its loops: transposes, planes and narrow groups."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests.plan.test_joints import F, against_torch, normal
from tests.support import assert_matches
from tests.torch_oracle import torch


def methods(f):
    return {step.method for step in f.latest_plan().steps}


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "float32", "float64"])
def test_a_transpose_of_any_size_and_type(dtype, rng):
    x, y = T.tensor3(dtype=dtype), T.tensor3(dtype=dtype)
    f = graphc.function([x, y], T.maximum(x.transpose(0, 2, 1), y), device="cpu")
    for shape in (2, 67, 131), (3, 33, 9), (2, 5, 70), (4, 64, 64), (2, 0, 3):
        a, b = (rng.integers(-2, 100, shape).astype(dtype) for _ in range(2))
        np.testing.assert_array_equal(f(a, b.swapaxes(1, 2)), np.maximum(a, b).swapaxes(1, 2))
        assert shape != (2, 67, 131) or "transposing_map" in f.latest_plan().source


@pytest.mark.parametrize("rows", [40, 203])
def test_a_product_with_a_transposed_operand_or_result(rows, rng):
    a, b = T.dmatrices("a", "b")
    f = graphc.function([a, b], [a.dot(b.T), T.tanh(a.dot(b.T * 2)).T], device="cpu")
    x, y = rng.normal(size=(rows, 391)), rng.normal(size=(75, 391)) / 20
    for got, exact in zip(f(x, y), (x @ y.T, np.tanh(2 * x @ y.T).T), strict=True):
        assert_matches(got, exact)


def test_sums_down_columns_that_lie_in_runs(rng):
    x, value = T.dtensor4(), rng.normal(size=(3, 4, 50, 20))
    f = graphc.function([x], x.transpose(0, 2, 1, 3).reshape((3, 50, 80)).sum((0, 1)), device="cpu")
    assert_matches(f(value), value.sum((0, 2)).ravel())


def conv(groups, pad, gap=1, flip=False, stride=1):
    def ours(x, w):
        options = {"subsample": (stride, stride), "filter_dilation": (gap, gap), "num_groups": groups}
        return T.nnet.conv2d(x, w, border_mode=pad, filter_flip=flip, **options)

    return ours, lambda x, w: F.conv2d(x, w.flip(2, 3) if flip else w, None, stride, pad, gap, groups)


@pytest.mark.parametrize(
    ("channels", "kernel", "pad", "gap", "flip"),
    [
        (5, (3, 3), 1, 1, False),
        (1, (2, 3), 0, 2, True),
        (17, (7, 7), 3, 1, True),
        (3, (1, 5), (2, 6), 1, False),
    ],
)
def test_planes_are_convolved_where_they_lie(channels, kernel, pad, gap, flip, rng):
    (ours, theirs), (x, w, g) = conv(channels, pad, gap, flip), T.ftensor4s("x", "w", "g")
    outputs = [y := ours(x, w), *T.grad(None, [x, w], known_grads={y: g})]
    f = graphc.function([x, w, g], outputs, device="cpu")
    for size in (19, 37), (8, 21), (9, 7):
        values = normal(rng, (2, channels, *size), (channels, 1, *kernel))
        tensors = [torch.tensor(value).double().requires_grad_() for value in values]
        (slope,) = normal(rng, (maps := theirs(*tensors)).shape)
        exact = [maps, *torch.autograd.grad(maps, tensors, torch.tensor(slope).double())]
        for got, wanted in zip(f(*values, slope), exact, strict=True):
            assert_matches(got / 10, wanted.detach().numpy() / 10)
        assert size != (19, 37) or "planes" in methods(f)


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(19, 1, 1), (16, 1, 3), (35, 4, 4), (17, 2, 5)])
@pytest.mark.parametrize("stride", [1, 2])
def test_narrow_groups_go_side_by_side(groups, inputs, outputs, stride, rng):
    values = normal(rng, (3, groups * inputs, 9, 11), (groups * outputs, inputs, 3, 3))
    values[1] /= 6
    assert "groups side by side" in methods(against_torch(*conv(groups, 1, stride=stride), [values], "cpu"))


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(3, 17, 20), (1, 3, 20), (2, 2, 33)])
def test_wide_groups_and_images_of_few_channels(groups, inputs, outputs, rng):
    values = [normal(rng, (2, groups * inputs, n, 23), (groups * outputs, inputs, 3, 3)) for n in (10, 13)]
    against_torch(*conv(groups, 1, stride=2), [[x, w / 12] for x, w in values], "cpu")
