"""What the tests of the GPU's products share."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.backends.cuda import generator
from graphc.backends.cuda.libraries import ConvDescriptor
from graphc.backends.cuda.tile_core import on_the_core
from graphc.backends.cuda.tiles import WARPGROUP_TILES, tiles
from graphc.backends.devices import choose

PRECISIONS = ["float32", "tf32", "bfloat16", "mixed_float16"]


def architecture():
    """90 stands for sm_90."""
    return int(choose("cuda").device.gpu.architecture.removeprefix("sm_"))


def in_effect(precision):
    """What this GPU makes of a precision."""
    return precision.removeprefix("mixed_") if architecture() >= 80 else "float32"


def need(precision):
    """For a test of what only the tensor cores do."""
    if precision != "float32" == in_effect(precision):
        pytest.skip(f"{precision} needs sm_80")


def need_warpgroups():
    if architecture() != 90:
        pytest.skip("wgmma needs sm_90")


def all_tiles(precision):
    """The rule's, and then wgmma's."""
    return (*tiles(precision), *(WARPGROUP_TILES if precision != "float32" else ()))


def force(monkeypatch, tile):
    """Every product takes this tile, if it can."""
    monkeypatch.setattr(
        generator, "on_the_core", lambda product: on_the_core(product, tile) or on_the_core(product)
    )


def rounded(x, precision):
    """float32 values as a product of this precision sees them."""
    if (precision := in_effect(precision)) == "float32":
        return x.astype("float64")
    if precision == "float16":
        return x.astype("float16").astype("float64")
    bits, dropped = x.view("uint32"), {"tf32": 13, "bfloat16": 16}[precision]
    half = 1 << dropped - 1
    if precision == "bfloat16" or architecture() >= 90:  # ties go to even, and not up
        half = half - 1 + (bits >> dropped & 1)
    return (bits + half >> dropped << dropped).view("float32").astype("float64")


def assert_exact_sums(got, expected, label=""):
    """As near as float32 sums come, which is far nearer than a different rounding of the factors would."""
    assert got.shape == expected.shape, label
    assert np.abs(got - expected).max() <= 2e-5 * np.sqrt(np.mean(expected**2)), label


def normal(rng, *shapes):
    return [rng.normal(size=shape).astype("float32") for shape in shapes]


def variables(arrays):
    return [T.TensorType(x.dtype, (False,) * x.ndim)() for x in arrays]


def convolution(kind="forward", space=(7, 6), window=(3, 2), channels=(4, 6), batch=2, **settings):
    """`padding` is on both sides, unless `post_padding` is given."""
    ones, padding = (1,) * len(space), settings.pop("padding", (0,) * len(space))
    defaults = {"stride": ones, "dilation": ones, "pre_padding": padding, "post_padding": padding}
    defaults |= {"groups": 1, "dtype": "float32", "result_dtype": "float32", "tf32": False, "bias": False}
    s = defaults | settings
    axes = zip(space, window, s["stride"], s["dilation"], padding, s["post_padding"], strict=True)
    out = [len(range(-pre, n + post - gap * (k - 1), step)) for n, k, step, gap, pre, post in axes]
    c, f = channels
    return ConvDescriptor(kind, (batch, c, *space), (f, c // s["groups"], *window), (batch, f, *out), **s)


def by_numpy(conv, x, w, g):
    """The maps, and the gradients for the images and the weights: tap by tap, in float64."""
    x = np.pad(x.astype("float64"), [(0, 0), (0, 0), *zip(conv.pre_padding, conv.post_padding, strict=True)])
    x, g = (a.reshape(len(a), conv.groups, -1, *a.shape[2:]) for a in (x, g.astype("float64")))
    w = w.astype("float64").reshape(conv.groups, -1, *w.shape[1:])
    y, dx, dw = map(np.zeros_like, (g, x, w))
    for tap in np.ndindex(conv.filters[2:]):
        axes = zip(tap, conv.dilation, conv.stride, conv.maps[2:], strict=True)
        seen = ..., *(slice(i * gap, i * gap + n * step, step) for i, gap, step, n in axes)
        y += np.einsum("ngc...,gfc->ngf...", x[seen], w[..., *tap])
        dx[seen] += np.einsum("ngf...,gfc->ngc...", g, w[..., *tap])
        dw[..., *tap] = np.einsum("ngcs,ngfs->gfc", *(a.reshape(*a.shape[:3], -1) for a in (x[seen], g)))
    inside = ..., *(slice(pad, pad + n) for pad, n in zip(conv.pre_padding, conv.images[2:], strict=True))
    return y.reshape(conv.maps), dx[inside].reshape(conv.images), dw.reshape(conv.filters)


def three_passes(rng, images, filters, stride=1, padding=0, dilation=1, groups=1, flip=False):
    """A convolution with both its gradients: inputs, outputs, values, and the oracle for a precision."""
    axes = len(images) - 2
    steps = {"stride": (stride,) * axes, "padding": (padding,) * axes, "dilation": (dilation,) * axes}
    channels = images[1], filters[0]
    conv = convolution("forward", images[2:], filters[2:], channels, images[0], groups=groups, **steps)
    values = normal(rng, images, filters, conv.maps)
    x, w, g = inputs = variables(values)
    y = {2: T.nnet.conv2d, 3: T.nnet.conv3d}[axes](
        x,
        w,
        border_mode=padding,
        subsample=(stride,) * axes,
        filter_dilation=(dilation,) * axes,
        num_groups=groups,
        filter_flip=flip,
    )

    def oracle(precision):
        x, w, g = (rounded(value, precision) for value in values)
        flipped = tuple(range(2, 2 + axes)) if flip else ()
        y, dx, dw = by_numpy(conv, x, np.flip(w, flipped), g)
        return y, dx, np.flip(dw, flipped)

    return inputs, [y, *graphc.grad(None, [x, w], known_grads={y: g})], values, oracle


def methods(plan):
    def of(step):
        return [step.method, *(method for inner in step.body for method in of(inner))]

    return [method for step in plan.steps for method in of(step) if method]
