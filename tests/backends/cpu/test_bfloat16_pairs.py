"""Products in pairs of bfloat16, against float64 on factors rounded alike. Any host can imitate them."""

from dataclasses import replace

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc.backends import devices
from graphc.backends.cpu import device
from graphc.graph.types import numpy_dtype
from tests.gpu_support import assert_exact_sums, by_numpy, convolution, methods, normal, variables


@pytest.fixture(autouse=True, params=["the host's", "imitated"])
def pairs(request, monkeypatch):
    able = replace(device.host(), has_bfloat16=True)
    monkeypatch.setattr(device, "host", lambda: able)
    monkeypatch.setattr(devices, "_choose", devices._choose.__wrapped__)
    monkeypatch.setattr(graphc.config, "winograd", "off")
    if request.param == "imitated":
        source = device.CGenerator.source
        monkeypatch.setattr(
            device.CGenerator, "source", lambda *given: "#undef __AVX512BF16__\n" + source(*given)
        )


def rounded(x):
    return x.astype(numpy_dtype("bfloat16")).astype("float64")


def test_products_with_odd_and_varying_depths(rng):
    a, b = T.fmatrices("ab")
    f = graphc.function([a, b], [a.dot(b), b.T.dot(a.T)], device="cpu", precision="mixed_bfloat16")
    for rows, depth, columns in ((9, 33, 17), (200, 514, 70), (31, 1031, 65)):
        x, y = normal(rng, (rows, depth), (depth, columns))
        x[-1, -1] = np.inf  # which the padding of an odd depth must not meet
        exact = rounded(x) @ rounded(y)
        for got in (results := f(x, y))[0], results[1].T:
            assert_exact_sums(got[:-1], exact[:-1])
            np.testing.assert_array_equal(got[-1], exact[-1])
        assert methods(f.latest_plan()) == ["pairs of bfloat16"] * 2


def test_all_three_passes_of_a_convolution(rng):
    conv = convolution("forward", (17, 16), (3, 3), (33, 21), 3, stride=(2, 2), padding=(1, 1))
    x, w, g = inputs = variables(values := normal(rng, conv.images, conv.filters, conv.maps))
    y = T.nnet.conv2d(x, w, border_mode=1, subsample=(2, 2), filter_flip=False)
    outputs = [y, *graphc.grad(None, [x, w], known_grads={y: g})]
    f = graphc.function(inputs, outputs, device="cpu", precision="mixed_bfloat16")
    for got, exact in zip(f(*values), by_numpy(conv, *map(rounded, values)), strict=True):
        assert_exact_sums(got, exact)
    assert methods(f.latest_plan()) == ["pairs of bfloat16"] * 3


def test_float32_is_never_rounded_unasked(rng):
    a, h = T.fmatrix(), T.matrix(dtype="bfloat16")
    for precision in ("float32", "bfloat16", "mixed_float16"):
        plan = graphc.function([a, h], [a.dot(h), h.dot(h)], precision=precision).plan(
            (32, 32), (32, 32), target="cpu"
        )
        assert methods(plan) == ["pairs of bfloat16"]
