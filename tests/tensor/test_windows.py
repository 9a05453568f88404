"""Patches, and the pooling that goes beyond fixed windows in two dimensions."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import graphc
import graphc.tensor as T
from graphc.tensor.nnet.neighbours import images2neibs, neibs2images
from graphc.tensor.signal import pool
from tests.support import Batch
from tests.tensor.test_convolution import WINDOWS, pooling_and_gradient

PATCHES = {  # size, step, padding, np.pad's mode
    "valid": ((2, 3), (1, 2), (0, 0), "constant"),
    "ignore_borders": ((3, 2), (3, 2), (0, 0), "constant"),
    "half": ((3, 2), (3, 1), (1, 1), "constant"),
    "full": ((2, 3), (2, 2), (1, 2), "constant"),
    "wrap_centered": ((3, 5), (2, 3), (1, 2), "wrap"),
}


@pytest.mark.sanitize
def test_patches_and_their_gradient_in_every_mode(device, rng):
    batch, images = Batch(), rng.normal(size=(2, 3, 4, 7))
    x, numbers = batch.input(images), np.arange(1, images.size + 1).reshape(images.shape)
    for mode, (size, step, pad, filling) in PATCHES.items():
        padded = np.pad(numbers, [(0, 0), (0, 0), *zip(pad, pad, strict=True)], filling)
        cells = sliding_window_view(padded, size, (2, 3))[:, :, :: step[0], :: step[1]].reshape(
            -1, np.prod(size)
        )
        y, g = (
            images2neibs(x, batch.input(size) if mode == "half" else size, step, mode),
            rng.normal(size=cells.shape),
        )
        batch.expect(y, np.append(0, images)[cells], mode)
        by_x = np.bincount(cells.ravel(), g.ravel(), images.size + 1)[1:].reshape(images.shape)
        batch.expect(T.grad(None, x, known_grads={y: batch.input(g)}), by_x, mode)
    batch.expect(neibs2images(images2neibs(x, (2, 7)), (2, 7), x.shape), images)
    cropped = neibs2images(images2neibs(x, (3, 2), mode="ignore_borders"), (3, 2), x.shape, "ignore_borders")
    batch.expect(cropped, np.pad(images[:, :, :3, :6], [(0, 0), (0, 0), (0, 1), (0, 1)]))
    batch.run(device)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (((2, 2),), TypeError, "do not fit axis 3 of `x`"),
        (((5, 1),), TypeError, "do not fit axis 2 of `x`"),
        (((2, 3), None, "wrap_centered"), TypeError, "must be odd"),
        (((2, 1), (0, 1)), ValueError, "at least 1"),
    ],
)
def test_patches_that_do_not_fit_are_reported(device, arguments, error, message):
    x = T.tensor4("x")
    with pytest.raises(error, match=message):
        graphc.function([x], images2neibs(x, *arguments), device=device)(np.ones((1, 1, 4, 7)))


@pytest.mark.sanitize
def test_pooling_with_windows_given_at_the_call(device, rng):
    batch, images = Batch(), rng.integers(-9, 0, size=(2, 3, 7, 9)).astype("float64")  # with many ties
    x = batch.input(images)
    for mode in ("max", "sum", "average_inc_pad", "average_exc_pad"):
        for *geometry, ignore_border in WINDOWS[2:4]:
            g, expected = pooling_and_gradient(
                images, lambda s: rng.normal(size=s), *geometry, ignore_border, mode
            )
            size, stride, pad = map(batch.input, geometry)
            y = pool.pool_2d(x, size, ignore_border, stride, pad, mode)
            batch.expect(y, expected[0], mode)
            batch.expect(T.grad(None, x, known_grads={y: batch.input(g)}), expected[1], mode)
    spoiled = np.where(images == -1, np.nan, images)[:, :, :2, :2]
    z = batch.input(spoiled)
    batch.expect(pool.pool_2d(z, z.shape[2:], True), spoiled.max((2, 3), keepdims=True))
    batch.run(device)


def test_pooling_in_three_dimensions_and_the_gradient_classes(device, rng):
    batch, volume = Batch(), rng.integers(-4, 4, size=(2, 4, 6, 4)).astype("float32")
    x, blocks = batch.input(volume), volume.reshape(2, 2, 2, 2, 3, 2, 2)
    maxima, size = blocks.max((2, 4, 6), keepdims=True), (2, 3, 2)
    y = pool.pool_3d(x, T.constant(size), True)
    batch.expect(y, maxima.squeeze())
    batch.expect(pool.pool_3d(x, ds=size, mode="average_exc_pad"), blocks.mean((2, 4, 6)))
    batch.expect(
        pool.pool_3d(x.astype("int8"), size, mode="average_inc_pad"), blocks.mean((2, 4, 6)).astype("int8")
    )
    batch.expect(
        pool.MaxPoolGrad(True, 3)(x, y, y + 9, size),
        ((blocks == maxima) * (maxima + 9)).reshape(volume.shape),
    )
    batch.expect(
        pool.AveragePoolGrad(True, ndim=3)(x, y, size), (0 * blocks + maxima / 12).reshape(volume.shape)
    )
    ties = pool.DownsampleFactorMaxGradGrad(True, ndim=3)(x, y, T.ones_like(x), size)
    batch.expect(ties, (blocks == maxima).sum((2, 4, 6)))
    batch.expect(
        pool.max_pool_2d_same_size(x, (6, 4)), volume * (volume == volume.max((2, 3), keepdims=True))
    )
    batch.run(device)


@pytest.mark.parametrize("wrong", [(2, 2, 3), (3, 2, 2)])
def test_a_pooling_gradient_refuses_the_wrong_shape(device, wrong):
    x, g = T.tensor3s("x", "g")
    for y in (pool.MaxPoolGrad(True)(x, g, g, (2, 2)), pool.AveragePoolGrad(True)(x, g, (2, 2))):
        with pytest.raises(graphc.ShapeError):
            graphc.function([x, g], y, device=device)(np.ones((2, 4, 5)), np.ones(wrong))


def test_out_shape_is_the_shape_that_pooling_gives():
    x, images = T.tensor3(), np.ones((2, 7, 9))
    for size, stride, pad, ignore_border in WINDOWS:
        shape = pooling_and_gradient(images[None], np.ones, size, stride, pad, ignore_border, "sum")[0].shape
        assert pool.Pool.out_shape((None, 7, 9), size, ignore_border, stride, pad) == [None, *shape[2:]]
        symbolic = pool.Pool.out_shape(x.shape, size, ignore_border, stride, pad)
        assert tuple(T.stack(symbolic).eval({x: images})) == shape[1:]
