"""On a processor, a tile is loaded and stored in runs of 16, which may meet an edge, a margin or a jump."""

import pytest

import graphc
import graphc.tensor as T
from tests.backends.opencl.support import limited
from tests.support import assert_matches

pytestmark = pytest.mark.opencl

# The images, the filters, the padding and the stride.
LAYERS = {
    "jumps between images": ((3, 17, 7, 7), (20, 17, 1, 1), 0, 1),
    "margins": ((2, 3, 9, 10), (17, 3, 3, 3), 1, 1),
    "margins along the depth": ((7, 1, 5, 13), (1, 1, 5, 13), (1, 0), 1),
    "jumps between rows": ((2, 2, 4, 60), (3, 2, 2, 5), (0, 1), 1),
    "strides": ((2, 18, 15, 15), (16, 18, 3, 3), 1, 2),
}


@pytest.mark.parametrize("vector_bytes", [32, pytest.param(64, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_pass_at_fixed_and_at_varying_sizes(layer, vector_bytes, rng):
    images, filters, padding, stride = LAYERS[layer]
    x, w = T.ftensor4s("x", "w")
    y = T.nnet.conv2d(x, w, border_mode=padding, subsample=(stride, stride))
    outputs = [y, *graphc.grad((y * y).sum() / 64, [x, w])]
    weights = rng.standard_normal(filters, "float32") / 8
    with limited(vector_bytes=vector_bytes):
        f, oracle = (graphc.function([x, w], outputs, device=device) for device in ("opencl", "numpy"))
        for more in [(0, 0, 0, 0), (2, 0, 0, 0), (1, 0, 2, 3)]:
            value = rng.standard_normal([n + m for n, m in zip(images, more, strict=True)], "float32")
            for got, expected in zip(f(value, weights), oracle(value, weights), strict=True):
                assert_matches(got, expected, more)
