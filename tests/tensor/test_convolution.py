"""Convolution and pooling with their gradients, against SciPy and against loops over windows."""

import itertools

import numpy as np
import pytest
import scipy.signal

import graphc.tensor as T
from graphc.tensor.signal.pool import pool_2d
from tests.support import Batch


def convolution_and_gradients(x, w, g, pads, stride, dilation, groups, flip):
    """By SciPy, one pair of planes at a time. `g` makes the output's gradient from its shape."""
    x, w = x.astype("float64"), w.astype("float64")
    padded = np.pad(x, [(0, 0), (0, 0), *pads])
    wide = np.zeros((*w.shape[:2], *((k - 1) * d + 1 for k, d in zip(w.shape[2:], dilation, strict=True))))
    taps, strided = np.s_[..., :: dilation[0], :: dilation[1]], np.s_[..., :: stride[0], :: stride[1]]
    mirror = np.s_[..., ::-1, ::-1] if flip else np.s_[...]
    wide[taps] = w[mirror]
    dense = np.zeros((len(x), len(w), *np.subtract(padded.shape[2:], wide.shape[2:]) + 1))
    top = np.zeros_like(dense)
    top[strided] = g = g(dense[strided].shape)
    by_image, by_filter = np.zeros_like(padded), np.zeros_like(wide)
    for n, f, c in np.ndindex(len(x), *w.shape[:2]):
        channel = f // (len(w) // groups) * w.shape[1] + c
        dense[n, f] += scipy.signal.correlate2d(padded[n, channel], wide[f, c], "valid")
        by_image[n, channel] += scipy.signal.convolve2d(top[n, f], wide[f, c], "full")
        by_filter[f, c] += scipy.signal.correlate2d(padded[n, channel], top[n, f], "valid")
    inner = by_image[:, :, pads[0][0] :, pads[1][0] :][:, :, : x.shape[2], : x.shape[3]]
    return g, [dense[strided], inner, by_filter[taps][mirror]]


# images, filters, padding, stride, dilation, groups, flip
GEOMETRIES = {
    "plain": [
        ((2, 1, 6, 7), (3, 1, 3, 3), ((0, 0), (0, 0)), (1, 1), (1, 1), 1, True),
        ((3, 5, 9, 8), (17, 5, 3, 2), ((1, 1), (1, 1)), (1, 1), (1, 1), 1, False),
        ((1, 33, 4, 4), (65, 33, 1, 1), ((0, 0), (0, 0)), (1, 1), (1, 1), 1, True),
        ((2, 3, 1, 1), (2, 3, 3, 4), ((2, 2), (3, 3)), (1, 1), (1, 1), 1, True),
        ((5, 2, 33, 31), (4, 2, 2, 2), ((0, 3), (4, 0)), (1, 1), (1, 1), 1, True),
    ],
    "strided": [
        ((2, 3, 8, 9), (4, 3, 3, 3), ((1, 1), (0, 0)), (2, 2), (1, 1), 1, True),
        ((2, 2, 7, 6), (3, 2, 1, 2), ((0, 0), (0, 1)), (2, 3), (1, 1), 1, False),
        ((1, 2, 2, 11), (2, 2, 2, 3), ((0, 0), (2, 1)), (3, 2), (1, 2), 1, True),
    ],
    "dilated and grouped": [
        ((2, 4, 8, 9), (6, 2, 3, 2), ((2, 2), (1, 0)), (1, 1), (2, 3), 2, True),
        ((2, 3, 9, 5), (3, 1, 3, 3), ((1, 1), (1, 1)), (2, 1), (3, 1), 3, False),
    ],
}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("family", "dtype"), [*((name, "float32") for name in GEOMETRIES), ("strided", "float64")]
)
def test_convolution_and_both_gradients(device, rng, family, dtype):
    batch = Batch()
    for case in GEOMETRIES[family]:
        images, filters = (rng.normal(size=shape).astype(dtype) for shape in case[:2])
        pads, stride, dilation, groups, flip = case[2:]
        top, expected = convolution_and_gradients(
            images, filters, lambda shape: (rng.normal(size=shape) / 10).astype(dtype), *case[2:]
        )
        x, w = batch.input(images), batch.input(filters)
        y = T.nnet.conv2d(x, w, None, None, pads, stride, flip, filter_dilation=dilation, num_groups=groups)
        for output, value in zip(
            [y, *T.grad(None, [x, w], known_grads={y: batch.input(top)})], expected, strict=True
        ):
            batch.expect(output, value, case)
    batch.run(device)


def pooling_and_gradient(x, g, size, stride, pad, ignore_border, mode):
    def starts(length, size, stride, pad):
        if ignore_border:
            return list(range(-pad, length + pad - size + 1, stride))
        return [s for s in range(0, length, stride) if s == 0 or s - stride + size < length]

    rows, columns = map(starts, x.shape[2:], size, stride, pad)
    y, by_x = np.zeros((*x.shape[:2], len(rows), len(columns))), np.zeros_like(x)
    g = g(y.shape)
    for (i, top), (j, left) in itertools.product(enumerate(rows), enumerate(columns)):
        cells = np.s_[:, :, max(top, 0) : top + size[0], max(left, 0) : left + size[1]]
        window = x[cells]
        if mode == "max":
            y[:, :, i, j] = window.max((2, 3))
            slope = window == window.max((2, 3), keepdims=True)
        else:
            whole = mode == "average_inc_pad" and ignore_border
            slope = 1 if mode == "sum" else 1 / (size[0] * size[1] if whole else window[0, 0].size)
            y[:, :, i, j] = window.sum((2, 3)) * slope
        by_x[cells] += slope * g[:, :, i, j, None, None]
    return g, [y, by_x]


WINDOWS = [
    ((2, 2), (2, 2), (0, 0), True),
    ((3, 2), (3, 2), (0, 0), False),
    ((3, 3), (2, 1), (1, 2), True),
    ((3, 4), (2, 3), (0, 0), False),
    ((2, 1), (3, 4), (0, 0), False),
    ((6, 5), (1, 1), (2, 0), True),
    ((9, 12), (9, 12), (0, 0), False),
    ((9, 2), (1, 1), (0, 0), True),
]


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", ["max", "sum", "average_inc_pad", "average_exc_pad"])
def test_pooling_and_its_gradient(device, rng, mode):
    batch, images = Batch(), rng.integers(-9, 0, size=(2, 3, 7, 9)).astype("float64")  # with many ties
    x = batch.input(images)
    for size, stride, pad, ignore_border in WINDOWS:
        top, expected = pooling_and_gradient(
            images, lambda s: rng.normal(size=s), size, stride, pad, ignore_border, mode
        )
        y = pool_2d(x, size, ignore_border, stride, pad, mode)
        batch.expect(y, expected[0], size)
        batch.expect(T.grad(None, x, known_grads={y: batch.input(top)}), expected[1], size)
    batch.run(device)


def test_a_nan_anywhere_in_a_window_wins(device):
    batch, images = Batch(), np.ones((4, 2, 2), "float32")
    images.reshape(4, 4)[np.diag_indices(4)] = np.nan
    batch.expect(pool_2d(batch.input(images), (2, 2), True), np.full((4, 1, 1), np.nan))
    batch.run(device)


def test_declared_shapes_that_cannot_fit_fail_at_once():
    x, w = T.ftensor4s("x", "w")
    with pytest.raises(ValueError, match=r"(?s)`x` has 3 channels.*expect 4.*test_convolution\.py"):
        T.nnet.conv2d(x, w, input_shape=(None, 3, None, 8), filter_shape=(2, 4, 3, 3))
    assert T.nnet.conv2d(x, w, input_shape=(None, 4, None, 8), filter_shape=(2, 4, 3, 3)).ndim == 4
