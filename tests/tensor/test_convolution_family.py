"""Convolution in every rank and form, against one loop over output positions; and its relatives."""

import re

import numpy as np
import pytest
import scipy.signal

import graphc
import graphc.tensor as T
from graphc.tensor.nnet import abstract_conv
from tests.support import Batch, assert_matches


def by_positions(rng, images, filters, pads, stride, dilation, groups, flip, unshared=False):
    """Random (images, filters, gradient of the maps), and (maps, gradient of images, of filters)."""
    rank, x = len(stride), rng.normal(size=images)
    padded = np.pad(x, [(0, 0), (0, 0), *pads])
    spans = (np.array(filters[2:]) - 1) * dilation + 1
    out = tuple((padded.shape[2:] - spans) // stride + 1)
    w = rng.normal(size=(filters[0], *out, *filters[1:]) if unshared else filters)
    g = rng.normal(size=(len(x), len(w), *out))
    y, by_x, by_w = np.zeros_like(g), np.zeros_like(padded), np.zeros_like(w)
    mirror = (..., *[slice(None, None, -1 if flip else 1)] * rank)
    for f, *at in np.ndindex(g.shape[1:]):
        first = f // (len(w) // groups) * filters[1]
        window = map(slice, np.multiply(at, stride), np.multiply(at, stride) + spans, dilation)
        cells, own = (slice(None), slice(first, first + filters[1]), *window), (f, *at) if unshared else f
        y[:, f, *at] = np.tensordot(padded[cells], w[own][mirror], rank + 1)
        by_x[cells] += np.multiply.outer(g[:, f, *at], w[own][mirror])
        by_w[own][mirror] += np.tensordot(g[:, f, *at], padded[cells], 1)
    inner = (slice(low, low + size) for (low, _), size in zip(pads, images[2:], strict=True))
    return (x, w, g), (y, by_x[:, :, *inner], by_w)


# images, filters, padding, stride, dilation, groups, flip, and perhaps unshared
FORMS = {
    "one and three axes": [
        ((2, 4, 9), (6, 2, 3), ((2, 1),), (2,), (2,), 2, True),
        ((2, 2, 4, 5, 3), (3, 2, 2, 3, 1), ((1, 1), (0, 2), (0, 0)), (1, 2, 1), (2, 1, 1), 1, True),
    ],
    "depthwise": [
        ((2, 35, 6, 7), (35, 1, 3, 3), ((1, 1), (1, 1)), (1, 1), (1, 1), 35, True),
        ((1, 6, 5, 6), (12, 2, 2, 1), ((0, 2), (1, 0)), (2, 2), (2, 1), 3, False),
        ((3, 4, 60), (8, 1, 51), ((9, 5),), (1,), (1,), 4, True),
        ((9, 3, 70), (3, 1, 2), ((0, 0),), (1,), (1,), 3, True),
    ],
    "unshared": [
        ((2, 4, 5, 6), (6, 2, 3, 2), ((1, 0), (1, 1)), (2, 1), (1, 2), 2, True, True),
        ((2, 2, 5), (3, 2, 2), ((0, 0),), (1,), (1,), 1, False, True),
    ],
}


@pytest.mark.sanitize
@pytest.mark.parametrize("form", FORMS)
def test_convolution_and_both_gradients(device, rng, form):
    batch = Batch()
    for case in FORMS[form]:
        values, expected = by_positions(rng, *case)
        (x, w, g), (pads, stride, dilation, groups, flip, *unshared) = map(batch.input, values), case[2:]
        if len(stride) == 1:
            y = T.nnet.conv1d(x, w, None, None, pads, *stride, flip, *dilation, groups, *unshared)
            gradients = T.grad(None, [x, w], known_grads={y: g})
        else:
            settings, name = (pads, stride, flip, dilation, groups, *unshared), f"conv{len(stride)}d"
            y = getattr(abstract_conv, name)(x, w, None, None, *settings)
            gradients = [
                getattr(abstract_conv, f"{name}_grad_wrt_inputs")(g, w, x.shape, None, *settings),
                getattr(abstract_conv, f"{name}_grad_wrt_weights")(x, g, case[1], None, *settings),
            ]
        for output, value in zip([y, *gradients], expected, strict=True):
            batch.expect(output, value, case)
    batch.run(device)


def test_depthwise_gives_the_same_bits_once_its_sizes_vary(native, rng):
    x, w = T.ftensor3s("x", "w")
    y = T.nnet.conv1d(x, w, border_mode="half", subsample=2, num_groups=4)
    outputs = [y, *T.grad(T.sqr(y).sum(), [x, w])]
    f = graphc.function([x, w], outputs, device=native)
    first, second = (
        [rng.normal(size=shape).astype("float32") for shape in shapes]
        for shapes in ([(3, 4, 40), (4, 1, 3)], [(2, 4, 7), (8, 1, 4)])
    )
    before = f(*first)
    for got, expected in zip(f(*second), graphc.function([x, w], outputs)(*second), strict=True):
        assert_matches(got, expected)
    for got, expected in zip(f(*first), before, strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize(("groups", "tiled"), [(32, False), (2, True)])
def test_only_wide_groups_use_the_product_kernel(target, groups, tiled):
    x, w = T.ftensor4s("x", "w")
    cost = T.tanh(T.nnet.conv2d(x, w, num_groups=groups)).sum()
    f = graphc.function([x, w], T.grad(cost, [x, w]))
    steps = f.plan((2, 32, 9, 9), (32, 32 // groups, 3, 3), target=target).steps
    assert [bool(re.search(r"(contraction|tiled)_\d", s.source)) for s in steps if "Conv2d" in s.title] == [
        tiled
    ] * 3


def stretched(x, axis, up, down):
    cells = np.arange(x.shape[axis])
    points = (np.arange(0, len(cells) * up, down) - (up - 1) // 2) / up
    return np.apply_along_axis(lambda line: np.interp(points, cells, line), axis, x)


def test_the_relatives_of_convolution(device, rng):
    batch = Batch()
    video, kernel = rng.normal(size=(1, 4, 1, 5, 3)), rng.normal(size=(1, 3, 1, 2, 2))
    full = scipy.signal.convolve(video, kernel)
    x, w = batch.input(video), batch.input(kernel)
    batch.expect(T.nnet.conv3d2d.conv3d(x, w, border_mode="full"), full)
    batch.expect(
        T.nnet.conv3d2d.conv3d(x, w, border_mode=("half", "valid", "valid")), full[:, 1:5, :, 1:5, 1:3]
    )
    planes = [scipy.signal.convolve2d(plane, kernel[0, 0, 0], "valid") for plane in video[0, :, 0]]
    batch.expect(T.signal.conv.conv2d(x[0, :, 0], w[0, 0, 0]), planes)
    causal = abstract_conv.causal_conv1d(x[:, :1, 0, :, 0], w[:, :1, 0, :, 0], (1, 1, 2))
    batch.expect(causal[0, 0], np.convolve(video[0, 0, 0, :, 0], kernel[0, 0, 0, :, 0])[:5])
    mixed = T.nnet.separable_conv2d(x[:, :3, 0], w[0], np.ones((1, 3, 1, 1)), 3)
    batch.expect(mixed[0, 0], sum(map(scipy.signal.convolve2d, video[0, :3, 0], kernel[0, :, 0]))[1:5, 1:3])
    for ratio in (1, 2, 3, 4):
        expected = stretched(stretched(video[:, :, 0], 2, ratio, 1), 3, ratio, 1)
        batch.expect(abstract_conv.bilinear_upsampling(x[:, :, 0], ratio), expected, ratio)
    resampled = abstract_conv.bilinear_upsampling(x[:, :, 0], frac_ratio=((6, 4), (2, 3)))
    batch.expect(resampled, stretched(stretched(video[:, :, 0], 2, 3, 2), 3, 2, 3))
    batch.expect(abstract_conv.bilinear_kernel_2D((2, 3)), np.outer([1, 2, 1], [1, 2, 3, 2, 1]) / 6)
    batch.run(device)


def test_the_result_has_the_dtype_of_the_images():
    def dtype(images, filters):
        return T.nnet.conv2d(T.tensor4(dtype=images), T.tensor4(dtype=filters)).dtype

    assert (dtype("float32", "float64"), dtype("int32", "int8")) == ("float32", "int32")
    assert dtype("uint8", "float32") == "float32"


@pytest.mark.parametrize("unshared", [False, True])
@pytest.mark.parametrize(
    ("maps", "size"), [((1, 3, 2, 2), (9, 4)), ((1, 2, 2, 2), (4, 4)), ((1, 3, 2, 2), (-4, 4))]
)
def test_a_transposed_convolution_refuses_sizes_that_do_not_fit(device, unshared, maps, size):
    filters = np.ones((3, 2, 2, 1, 3, 3) if unshared else (3, 1, 3, 3))
    g, shape = T.tensor4("g"), T.lvector("shape")
    y = abstract_conv.AbstractConv2d_gradInputs(unshared=unshared)(filters, g, shape)
    with pytest.raises(graphc.ShapeError, match=r"test_convolution_family\.py"):
        graphc.function([g, shape], y, device=device)(np.ones(maps), size)


@pytest.mark.parametrize(
    ("images", "size"), [((2, 2, 4, 4), (3, 3)), ((1, 2, 4, 4), (2, 3)), ((1, 3, 4, 4), (3, 3))]
)
def test_the_weight_gradient_refuses_sizes_that_do_not_fit(device, images, size):
    x, g = T.tensor4s("x", "g")
    f = graphc.function(
        [x, g], abstract_conv.AbstractConv2d_gradWeights(num_groups=2)(x, g, size), device=device
    )
    with pytest.raises(graphc.ShapeError, match="the filters asked for"):
        f(np.ones(images), np.ones((1, 2, 2, 2)))


@pytest.mark.parametrize("border", ["valid", "full", 2, ((0, 3), 1)])
def test_each_shape_follows_from_the_other_two(border):
    images, filters, settings = (5, 4, 9, 8), (6, 2, 3, 2), (border, (1, 1), (2, 3))
    y = T.nnet.conv2d(
        np.ones(images), np.ones(filters), None, None, border, filter_dilation=(2, 3), num_groups=2
    )
    maps = y.eval().shape
    assert abstract_conv.get_conv_output_shape(images, filters, *settings) == maps
    assert abstract_conv.get_conv_gradinputs_shape(filters, maps, *settings, 2) == images
    assert abstract_conv.get_conv_gradweights_shape(images, maps, *settings, 2) == filters
    assert abstract_conv.get_conv_output_shape((5, 4, None, 8), filters, *settings) == (5, 6, None, maps[3])
    assert abstract_conv.check_conv_gradinputs_shape((None, 4, 9, None), filters, maps, *settings)
    assert not abstract_conv.check_conv_gradinputs_shape((None, 4, 10, None), filters, maps, *settings)
