"""cuda-convnet2's layers against their formulas, which PyTorch differentiates. All are in float64."""

import itertools
import math
from functools import partial

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.nn import ccn2
from tests.nn.test_layers import expect_as_torch, ties
from tests.support import Batch
from tests.torch_oracle import torch

F = torch.nn.functional
DHWB, NCHW = (5, 7, 6, 3), (2, 3, 7, 6)


class Formula(torch.nn.Module):
    """A function of the input and of a layer's parameters."""

    def __init__(self, layer, function):
        super().__init__()
        self.function = function
        for name, value in layer.state_dict().items():
            setattr(self, name, torch.nn.Parameter(torch.tensor(value)))

    def forward(self, x):
        return self.function(x, *self.parameters())


def check(cases, device, rng):
    batch = Batch()
    for layer, function, x in cases:
        value = rng.normal(size=x) if isinstance(x, tuple) else x(rng)
        expect_as_torch(batch, layer, Formula(layer, function), [value], rng, layer)
    batch.run(device)


def starts(length, size, stride, pad=0):
    return [i * stride - pad for i in range(math.ceil((length + 2 * pad - size) / stride) + 1)]


def convolution(x, weight, bias, size, stride, pad=(0, 0), groups=1, local=False):
    rows, columns = (starts(*axis) for axis in zip(x.shape[1:3], size, stride, pad, strict=True))
    padded, filters = F.pad(x, (0, 0, 9, 9, 9, 9)), weight.shape[1]
    weights = weight.chunk(len(rows) * len(columns)) if local else itertools.repeat(weight)
    cells = []
    for (top, left), w in zip(itertools.product(rows, columns), weights, strict=False):
        patch = padded[:, top + 9 : top + 9 + size[0], left + 9 : left + 9 + size[1]].flatten(0, 2)
        pairs = zip(w.chunk(groups, 1), patch.chunk(groups), strict=True)
        cells.append(torch.cat([a.T @ b for a, b in pairs]) + bias[:filters, None])
    return torch.stack(cells, 1).unflatten(1, (len(rows), len(columns)))


def test_convolutions(device, rng):
    shared = partial(ccn2.SpatialConvolution, dtype="float64")
    local = partial(ccn2.SpatialConvolutionLocal, dtype="float64")
    check(
        [
            (shared(5, 7, 3, 2, 1), partial(convolution, size=(3, 3), stride=(2, 2), pad=(1, 1)), DHWB),
            (
                shared(6, 4, (2, 3), (3, 4), 0, 2, 4),
                partial(convolution, size=(2, 3), stride=(3, 4), groups=2),
                (6, 7, 8, 1),
            ),
            (shared(5, 1, 1), partial(convolution, size=(1, 1), stride=(1, 1)), DHWB),
            (
                local(5, 2, (7, 6), 3, 2, 1),
                partial(convolution, size=(3, 3), stride=(2, 2), pad=(1, 1), local=True),
                DHWB,
            ),
        ],
        device,
        rng,
    )


def every_maximum(cells, axes):
    top = cells.amax(axes, keepdim=True).detach()
    return (cells - cells.detach()).mul(cells == top).sum(axes) + top.squeeze(axes)


def pooling(x, reduce, size, stride):
    rows, columns = (starts(*axis) for axis in zip(x.shape[1:3], size, stride, strict=True))
    cells = [reduce(x[:, i : i + size[0], j : j + size[1]], (1, 2)) for i in rows for j in columns]
    return torch.stack(cells, 1).unflatten(1, (len(rows), len(columns)))


def test_pooling_rounds_up_and_only_ccn2_gives_every_tie_the_gradient(device, rng):
    def across(x):
        return torch.stack([every_maximum(x[c : c + 3], 0) for c in starts(6, 3, 2)])

    check(
        [
            (ccn2.SpatialMaxPooling(3, 2), lambda x: pooling(x, every_maximum, (3, 3), (2, 2)), ties(*DHWB)),
            (ccn2.SpatialMaxPooling(2), lambda x: pooling(x, every_maximum, (2, 2), (2, 2)), ties(*DHWB)),
            (ccn2.SpatialAvgPooling(3, 2), lambda x: pooling(x, torch.mean, (3, 3), (2, 2)), DHWB),
            (ccn2.SpatialAvgPooling((2, 2), (3, 1)), lambda x: pooling(x, torch.mean, (2, 2), (3, 1)), DHWB),
            (ccn2.SpatialCrossMaxPooling(3, 2), across, ties(6, 3, 4, 2)),
            (nn.CrossMapMaxPool(3, 2), lambda x: F.max_pool3d(x, (3, 1, 1), (2, 1, 1)), ties(2, 6, 3, 4)),
            (nn.CrossMapMaxPool(2, ceil_mode=True), lambda x: F.max_pool1d(x, 2, ceil_mode=True), ties(4, 5)),
        ],
        device,
        rng,
    )


def across_maps(x, size, scale, power, least, blocked=False):
    firsts = [c // size * size if blocked else c - size // 2 for c in range(len(x))]
    sums = torch.stack([x[max(c, 0) : c + size].square().sum(0) for c in firsts])
    return x * (least + scale / size * sums) ** -power


def within_maps(x, size, scale, power, least, contrast=False):
    def around(z, reduce):
        rows, columns = (
            [slice(max(i - size // 2, 0), i - size // 2 + size) for i in range(n)] for n in z.shape[1:3]
        )
        return torch.stack([reduce(z[:, i, j], (1, 2)) for i in rows for j in columns], 1).reshape(z.shape)

    sums = around((x - around(x, torch.mean) if contrast else x).square(), torch.sum)
    return x * (least + scale / size**2 * sums) ** -power


def batch_first(function):
    return lambda x: function(x.permute(1, 2, 3, 0)).permute(3, 0, 1, 2)


def test_normalisation(device, rng):
    cross = ccn2.SpatialCrossResponseNormalization
    check(
        [
            (cross(3), lambda x: across_maps(x, 3, 1e-4, 0.75, 1), DHWB),
            (cross(4, 0.7, 0.6, 2), lambda x: across_maps(x, 4, 0.7, 0.6, 2), DHWB),
            (cross(3, 0.7, 0.6, 2, True), lambda x: across_maps(x, 3, 0.7, 0.6, 2, True), DHWB),
            (ccn2.SpatialResponseNormalization(3), lambda x: within_maps(x, 3, 1e-3, 0.75, 1), DHWB),
            (
                ccn2.SpatialContrastNormalization(2, 0.7, 0.6),
                lambda x: within_maps(x, 2, 0.7, 0.6, 1, True),
                DHWB,
            ),
            (nn.ResponseNorm2d(4, 0.7, 0.6, 2), batch_first(lambda x: within_maps(x, 4, 0.7, 0.6, 2)), NCHW),
            (nn.ContrastNorm2d(3, 0.7), batch_first(lambda x: within_maps(x, 3, 0.7, 0.75, 1, True)), NCHW),
        ],
        device,
        rng,
    )


def resampled(x, scale, target):
    def hats(old, new):
        places = np.clip(np.arange(new) * scale + (old - new * scale) / 2, 0, max(old - 1.01, 0))
        return torch.tensor(np.maximum(1 - abs(places[:, None] - np.arange(old)), 0))

    return torch.einsum("ih,jw,chwb->cijb", *map(hats, x.shape[1:3], target), x)


def test_resizing(device, rng):
    settings = [{"size": (10, 4)}, {"size": (1, 9), "align_corners": True}, {"scale_factor": 1.7}]
    cases = [(nn.ResizeBilinear(**s), partial(F.interpolate, mode="bilinear", **s), NCHW) for s in settings]
    cases += [
        (ccn2.SpatialResizeBilinear(1.3), lambda x: resampled(x, 1.3, (7, 6)), DHWB),
        (ccn2.SpatialResizeBilinear(0.6, 9), lambda x: resampled(x, 0.6, (9, 9)), (2, 5, 1, 3)),
    ]
    check(cases, device, rng)


@pytest.mark.parametrize("align_corners", [False, True])
def test_a_scale_factor_rounds_as_in_pytorch(device, rng, align_corners):
    """1.05 leaves a length of 10 as it is, and 100 times 1.15 is just under 115."""
    settings = [{"scale_factor": factor, "align_corners": align_corners} for factor in (1.05, 1.15, 0.29)]
    layers = [(nn.ResizeBilinear(**s), partial(F.interpolate, mode="bilinear", **s)) for s in settings]
    check([(*pair, (1, 2, 10, 100)) for pair in layers], device, rng)


def blurred(x):
    offsets = torch.arange(-2.0, 3, dtype=torch.float64)
    bell = torch.exp(-(offsets**2 + offsets[:, None] ** 2) / (2 * 1.3**2))
    return F.conv2d(x, (bell / bell.sum()).expand(3, 1, 5, 5), padding=2, groups=3)


def yuv(x):
    r, g, b = x.unbind(1)
    u, v = 0.436 * b - 0.09991 * r - 0.33609 * g, 0.615 * r - 0.55861 * g - 0.05639 * b
    return torch.stack([0.2126 * r + 0.7152 * g + 0.0722 * b, u, v], 1)


def lab(x, middle=0):
    r, g, b = x.unbind(1)
    fx, fy, fz = (
        torch.where(t > 216 / 24389, t.clamp(1e-3) ** (1 / 3), (24389 / 27 * t + 16) / 116)
        for t in (0.49 * r + 0.31 * g + 0.2 * b, 0.17697 * r + 0.8124 * g + 0.01063 * b, 0.01 * g + 0.99 * b)
    )
    return torch.stack([116 * fy - 16 - middle, 500 * (fx - fy), 200 * (fy - fz)], 1)


def test_blur_subsampling_and_colour(device, rng):
    def colours(rng):
        return rng.uniform(size=NCHW) * [0, 0.01, 0.02, 1, 1, -0.1]  # black, and both sides of the knee

    check(
        [
            (nn.GaussianBlur(3, 5, 1.3), blurred, NCHW),
            (nn.Subsample(2), lambda x: x[:, :, 0::2, 1::2], NCHW),
            (nn.Subsample((4, 9)), lambda x: x[:, :, 1::4, 3:4], NCHW),
            (nn.RGBToYUV(), yuv, NCHW),
            (nn.RGBToLab(), lab, colours),
            (nn.RGBToLab(center=True), partial(lab, middle=50), colours),
            (nn.Transpose((0, 3), (0, 2), (-4, 1)), lambda x: x.permute(1, 2, 3, 0), NCHW),
        ],
        device,
        rng,
    )


def test_image_layers_keep_float32_run_natively_and_follow_the_images_size(native, rng):
    x = T.ftensor4("x")
    layers = [nn.RGBToLab(), nn.GaussianBlur(3, 3, 1), nn.ResizeBilinear(scale_factor=1.5), nn.Subsample(2)]
    layers += [nn.ContrastNorm2d(3), nn.Permute(1, 2, 3, 0), ccn2.SpatialResizeBilinear(1.1)]
    y = nn.Sequential(*layers, ccn2.SpatialCrossMaxPooling(2))(x)
    f, reference = (graphc.function([x], y, device=device) for device in (native, "numpy"))
    assert y.dtype == "float32" and not any(word in str(f.plan(NCHW)) for word in ("NumPy", "host"))
    for shape, expected in [(NCHW, (2, 5, 5, 2)), ((1, 3, 4, 9), (2, 3, 7, 1))]:
        images = rng.uniform(size=shape).astype("float32")
        assert f(images).shape == expected
        np.testing.assert_allclose(f(images), reference(images), atol=1e-3, equal_nan=False)


def test_parameters_have_the_originals_shapes_and_range():
    for layer, shapes, fan_in in [
        (ccn2.SpatialConvolution(6, 32, 3, groups=2), [(27, 32), (32,)], 27),
        (ccn2.SpatialConvolutionLocal(3, 16, 8, 3, 2), [(4 * 4 * 27, 16), (4 * 4 * 16,)], 27),
    ]:
        values = layer.state_dict()
        assert [x.shape for x in values.values()] == shapes
        assert 0.9 < abs(values["weight"]).max() * math.sqrt(fan_in) <= 1 + 1e-6


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ccn2.SpatialMaxPooling(2)(T.ftensor3()), "depth, height, width, batch"),
        (lambda: ccn2.SpatialConvolution(3, 4, 3, groups=2), "2 groups"),
        (lambda: ccn2.SpatialConvolution(3, 4, 3, 0), "dH must be at least 1"),
        (lambda: ccn2.SpatialConvolutionLocal(3, 4, 2, 5), "does not fit"),
        (lambda: ccn2.SpatialResizeBilinear(0), "scale must be a positive"),
        (lambda: nn.Transpose((1, 4))(T.ftensor4()), "count from 0"),
        (lambda: nn.Transpose(0, 1), "pairs of axes"),
        (lambda: nn.ResizeBilinear(), "either size or scale_factor"),
        (lambda: nn.GaussianBlur(3, 4, 1), "must be odd"),
        (lambda: nn.CrossMapMaxPool(2)(T.fvector()), "batch, channels"),
        (lambda: nn.RGBToYUV()(np.zeros((1, 4, 2, 2))).eval(), "has 4 channels"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
