"""Winograd's convolution against PyTorch's in float64, and the ways in which it stands aside."""

import itertools

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests.torch_oracle import torch

# (batch, channels, rows, columns), filters, their side, padding, flip
LAYERS = {
    "small maps": ((24, 128, 7, 8), 256, 3, 1, False),
    "odd sizes": ((2, 83, 39, 47), 94, 3, 0, True),
    "wide padding": ((2, 64, 30, 21), 100, 3, 2, False),
    "five taps": ((8, 90, 16, 23), 130, 5, 2, True),
    "several lots of images": ((6, 64, 70, 90), 80, 3, 1, False),
    "several groups of filters": ((1, 320, 14, 14), 384, 3, 1, False),
}


def three_passes(padding, flip):
    x, w, g = T.ftensor4("x"), T.ftensor4("w"), T.ftensor4("g")
    y = T.nnet.conv2d(x, w, border_mode=padding, filter_flip=flip)
    return graphc.function([x, w, g], [y, *T.grad(None, [x, w], known_grads={y: g})], device="cpu")


def by_pytorch(x, w, g, padding, flip):
    x, w = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, w))
    y = torch.nn.functional.conv2d(x, w.flip(2, 3) if flip else w, padding=padding)
    y.backward(torch.tensor(g, dtype=torch.float64))
    return y.detach().numpy(), x.grad.numpy(), w.grad.numpy()


def arguments(draw, shape, filters, side, padding):
    maps = (shape[0], filters, *(size + 2 * padding - side + 1 for size in shape[2:]))
    return [draw(size=s).astype("float32") for s in (shape, (filters, shape[1], side, side), maps)]


def assert_close(got, expected):
    assert np.abs(got - expected).max() < 1e-4 * np.sqrt(np.mean(expected**2))


@pytest.mark.parametrize("name", LAYERS)
def test_all_three_passes_are_right(rng, name):
    shape, filters, side, padding, flip = LAYERS[name]
    f, values = three_passes(padding, flip), arguments(rng.normal, shape, filters, side, padding)
    for got, expected in zip(f(*values), by_pytorch(*values, padding, flip), strict=True):
        assert_close(got, expected)
    assert str(f.latest_plan()).count("by Winograd") == 3


@pytest.mark.sweep
def test_sizes_that_vary(rng):
    f = three_passes(1, False)
    for shape in [(4, 48, 30, 31), (5, 48, 26, 33), (1, 48, 3, 2), (7, 48, 61, 40)]:
        values = arguments(rng.normal, shape, 64, 3, 1)
        for got, expected in zip(f(*values), by_pytorch(*values, 1, False), strict=True):
            assert_close(got, expected)


def test_an_infinity_or_a_nan_reaches_only_its_own_outputs(rng):
    f = three_passes(1, False)
    for spoilt, value in [(0, np.inf), (0, np.nan), (1, -np.inf), (2, np.nan), (2, np.inf)]:
        values = arguments(rng.normal, (4, 48, 30, 31), 64, 3, 1)
        values[spoilt][3, 5, 1, 1] = value  # no padding meets it
        for got, expected in zip(f(*values), by_pytorch(*values, 1, False), strict=True):
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(got[~finite], expected[~finite])
            assert_close(got[finite], expected[finite])


def test_a_value_that_only_the_transform_overflows_stays_finite(rng):
    x, w, g = arguments(rng.normal, (4, 48, 30, 31), 64, 3, 1)
    x[0, 0, 7, 7], w, g = 3e38, w / 10, g / 1000
    for got, expected in zip(three_passes(1, False)(x, w, g), by_pytorch(x, w, g, 1, False), strict=True):
        assert_close(got, expected)


SMALL = (4, 48, 30, 31), 64, 3, 1


def methods(f, values, direct):
    """For each pass, whether the data let it use Winograd's method, which gives other bits."""
    return [not np.array_equal(*pair) for pair in zip(f(*values), direct(*values), strict=True)]


@pytest.fixture
def direct(monkeypatch, rng):
    with monkeypatch.context() as patch:
        patch.setattr(graphc.config, "winograd", "off")
        (f := three_passes(1, False))(*arguments(rng.normal, *SMALL))
    return f


def test_a_no_data_mark_reaches_only_its_own_outputs(rng):
    f = three_passes(1, False)
    for fill, channels, cells in itertools.product(
        [1e20, -9999, 999, 90], [slice(None), 7], [np.s_[1:2, :, 9:10, 9:10], np.s_[:, :, 3:, :27]]
    ):
        x, w, g = arguments(rng.normal, *SMALL)
        marked = np.zeros_like(x[:, :1], bool)
        marked[cells] = True
        clear = ~torch.nn.functional.max_pool2d(torch.tensor(marked).float(), 3, 1, 1).bool().numpy()
        x[cells][:, channels] = fill
        y, _, by_w = f(x, w, g * clear)  # the loss leaves out the outputs that met a mark
        expected_y, _, expected_w = by_pytorch(x, w, g * clear, 1, False)
        g[cells][:, channels] = fill
        by_x, expected_x = f(x, w, g)[1], by_pytorch(x, w, g, 1, False)[1]
        for got, expected, where in [
            (y, expected_y, clear),
            (by_x, expected_x, clear),
            (by_w, expected_w, True),
        ]:
            where = np.broadcast_to(where, got.shape)
            assert np.abs(got - expected)[where].max() < 1e-3 * np.sqrt(np.mean(expected[where] ** 2))


def test_a_large_channel_with_small_weights_does_not_hide_a_mark(rng):
    x, w, g = arguments(rng.normal, *SMALL)
    x[:, 0] *= 1e5
    w[:, 0] /= 1e5
    x[0, 1, 9, 9] = -99999
    got, expected = three_passes(1, False)(x, w, g)[0], by_pytorch(x, w, g, 1, False)[0]
    got[0, :, 8:11, 8:11] = expected[0, :, 8:11, 8:11] = 0
    assert_close(got, expected)


def test_sums_of_terms_of_one_sign_keep_it(rng):
    f = three_passes(1, False)
    for sign in (1, -1):
        x, w, g = (abs(a) * (rng.random(a.shape) < 0.02) for a in arguments(rng.normal, *SMALL))
        x[:, 0] = g[:, 0] = 1  # so that no window is empty
        w[1:, 0] = w[0, 1:] = 0
        for got, expected in zip(f(x, sign * w, g), by_pytorch(x, sign * w, g, 1, False), strict=True):
            np.testing.assert_array_equal(np.sign(got), np.sign(expected))


def test_one_image_of_one_sign_is_enough(rng, direct):
    f, (x, w, g) = three_passes(1, False), arguments(rng.normal, *SMALL)
    assert methods(f, (x, abs(w), g), direct)[0]
    x[-1] = abs(x[-1])
    assert not methods(f, (x, abs(w), g), direct)[0]


def test_ordinary_data_keep_the_method_and_empty_windows_give_zero(rng, direct):
    f, (x, w, g) = three_passes(1, False), arguments(rng.normal, *SMALL)
    x, g = np.maximum(x, 0), g * (rng.random(g.shape) < 0.1)  # after a ReLU, and from a pooling
    x[..., 17:] = g[..., 17:] = w[5] = 0  # padding, and a pruned filter
    assert methods(f, (x, w, g), direct) == [True] * 3
    assert not any(result[..., 18:].any() for result in f(x, w, g)[:2])
    x[0, 0, 9, 9] = -9999
    assert methods(f, (x, w, g), direct) == [False, True, True]


def test_turned_off_it_leaves_whole_numbers_exact(rng, monkeypatch):
    values = arguments(lambda size: rng.integers(-3, 4, size), (4, 48, 30, 31), 64, 3, 1)
    expected = by_pytorch(*values, 1, False)
    assert not np.array_equal(three_passes(1, False)(*values)[0], expected[0])
    monkeypatch.setattr(graphc.config, "winograd", "off")
    f = three_passes(1, False)
    for got, exact in zip(f(*values), expected, strict=True):
        np.testing.assert_array_equal(got, exact)
    assert "Winograd" not in str(f.latest_plan())


def test_filters_whose_size_has_varied_give_the_same_bits(rng):
    values, varied = arguments(rng.normal, (4, 48, 30, 31), 64, 3, 1), three_passes(1, False)
    varied(*arguments(rng.normal, (4, 48, 30, 31), 64, 2, 1))
    for got, expected in zip(varied(*values), three_passes(1, False)(*values), strict=True):
        np.testing.assert_array_equal(got, expected)
