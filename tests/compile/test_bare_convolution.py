"""`graphc.Convolution`, on the caller's own arrays."""

import numpy as np
import pytest

import graphc
from tests.support import assert_matches
from tests.torch_oracle import torch


def problem(rng, space=(7, 6)):
    """Settings; x, weights, bias and the output's gradient; the output and the two gradients."""
    settings = {"stride": 2, "padding": 1, "groups": 2}
    shapes = (2, 4, *space), (6, 2, *[3] * len(space)), (6,)
    x, w, b = (torch.tensor(rng.normal(size=shape).astype("float32"), requires_grad=True) for shape in shapes)
    y = getattr(torch.nn.functional, f"conv{len(space)}d")(x, w, b, **settings)
    y.backward(g := torch.tensor(rng.normal(size=tuple(y.shape)).astype("float32")))
    return (
        settings,
        [t.detach().numpy() for t in (x, w, b, g)],
        [t.detach().numpy() for t in (y, x.grad, w.grad)],
    )


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize("space", [(9,), (7, 6), (4, 3, 5)])
def test_all_three_passes_on_host_arrays(device, space, rng):
    settings, (x, w, b, g), expected = problem(rng, space)
    conv = graphc.Convolution(**settings, device=device)
    results = conv.forward(x, w, b), conv.input_gradient(g, w, x.shape), conv.weight_gradient(g, x, w.shape)
    for pair in zip(results, expected, strict=True):
        assert_matches(*pair)


def test_any_order_in_memory_serves_for_arguments_and_results(rng):
    settings, (x, w, b, g), (y, by_x, _) = problem(rng)
    conv, out = graphc.Convolution(**settings), channels_last(np.empty_like(y))
    assert conv.forward(channels_last(x), np.repeat(w, 2, 0)[::2], b, out=out) is out
    assert_matches(out, y)
    assert_matches(conv.input_gradient(g, w, out=np.empty_like(x, order="F")), by_x)


def test_a_bad_call_says_why_and_writes_nothing(rng):
    settings, (x, w, b, g), (y, *_) = problem(rng)
    conv, out = graphc.Convolution(**settings, device="numpy"), np.zeros_like(y)
    for call, complaint in [
        (
            lambda: conv.forward(x[:, :2], w, out=out),
            "`x` has 2 channels, but the filters `weights` expect 4",
        ),
        (
            lambda: conv.forward(x[:1], w, out=out),
            r"out has shape \(2, 6, 4, 3\), but the result has shape \(1,",
        ),
        (
            lambda: conv.forward(x, w.astype("float64"), out=out),
            "weights is float64 in host memory, but x is",
        ),
        (lambda: conv.forward(x, w, out=out[:, :, ::2]), "no gaps"),
        (lambda: conv.forward(x, w, out=out.tolist()), "writable array"),
        (lambda: conv.forward(x, w, out=x), "out shares memory with x"),
        (lambda: conv.forward(x, w, b[:2], out=out), "length 6.*but 2"),
        (lambda: conv.forward(x[0], w), "3, 4 or 5 dimensions"),
        (lambda: conv.input_gradient(g, w), "give the result's `shape`"),
        (lambda: conv.input_gradient(g, w, (2, 4, 9, 9)), "convolving the image asked for"),
        (lambda: conv.input_gradient(g, w, (3, 4, 7, 6)), r"shape \(3, 4, 7, 6\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            call()
    assert not out.any()


class Foreign:
    """Another library's array: all that graphc may use of it is the interface."""

    def __init__(self, driver, value, stream):
        self.driver, self.stream = driver, stream
        self.memory, self.staged = (
            driver.mem_alloc(value.nbytes),
            driver.pagelocked_empty(value.size, value.dtype),
        )
        self.view = np.ndarray(value.shape, value.dtype, self.staged, strides=value.strides)
        self.view[...] = value
        driver.memcpy_htod_async(self.memory, self.staged, stream)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": value.shape,
            "strides": value.strides,
            "typestr": value.dtype.str,
            "data": (int(self.memory), False),
        }

    def read(self):
        self.driver.memcpy_dtoh_async(self.staged, self.memory, self.stream)
        self.stream.synchronize()
        return self.view.copy()


@pytest.mark.cuda
@pytest.mark.sanitize
def test_gpu_work_uses_the_callers_buffers_in_the_order_of_the_callers_stream(driver, rng):
    settings, arrays, expected = problem(rng)
    conv, stream = graphc.Convolution(**settings), driver.Stream(1)  # it does not wait for the default stream
    x, w, b, g = (Foreign(driver, value, stream) for value in (channels_last(arrays[0]), *arrays[1:]))
    outs = [Foreign(driver, np.zeros_like(value), stream) for value in expected]
    conv.forward(x, w, b, out=outs[0], stream=stream)
    conv.input_gradient(g, w, out=outs[1], stream=stream.handle)
    for out, value in zip(outs[:2], expected, strict=False):
        assert_matches(out.read(), value)

    late = Foreign(driver, 2 * arrays[3], stream)
    late.__cuda_array_interface__["stream"] = stream.handle
    made = conv.weight_gradient(late, x, (3, 3))
    driver.memcpy_dtoh(result := np.empty_like(expected[2]), made.__cuda_array_interface__["data"][0])
    assert_matches(result, 2 * expected[2])
    with pytest.raises(TypeError, match="weights is float32 in host memory, but x is float32 in GPU memory"):
        conv.forward(x, arrays[1])


@pytest.mark.cuda
def test_gpu_buffers_need_only_the_alignment_of_an_element(driver, rng):
    x, w = (rng.normal(size=shape).astype("float32") for shape in [(4, 16, 12, 12), (32, 16, 1, 1)])
    expected = np.einsum("nchw,fc->nhwf", x, w[:, :, 0, 0])

    def shifted(value):
        """Channels-last, one element into an allocation."""
        array = Foreign(driver, np.append(np.float32(7), value), None)
        address, view = int(array.memory) + 4, value.transpose(0, 3, 1, 2)
        array.__cuda_array_interface__ |= {
            "shape": view.shape,
            "strides": view.strides,
            "data": (address, False),
        }
        return array

    out = shifted(np.zeros(expected.shape, "float32"))
    graphc.Convolution().forward(*(shifted(a.transpose(0, 2, 3, 1).copy()) for a in (x, w)), out=out)
    driver.memcpy_dtoh(got := np.empty(1 + expected.size, "float32"), out.memory)
    assert_matches(got, np.append(7, expected))
