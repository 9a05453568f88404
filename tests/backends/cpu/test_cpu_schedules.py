"""The CPU's shortcuts, at sizes that bring them into play: bands, overlapping vectors, packing, patches."""

import gc

import numpy as np
import pytest
import scipy.special

import graphc
import graphc.tensor as T
from graphc.backends import devices
from graphc.backends.cpu import bands
from graphc.backends.script import Banded
from tests.support import Batch, assert_matches
from tests.torch_oracle import torch


@pytest.fixture
def banded(monkeypatch):
    """The length of each run of launches that is joined. Two threads are planned for on any machine."""
    lengths = []
    monkeypatch.setattr(devices, "thread_count", lambda: 2)
    monkeypatch.setattr(bands, "Banded", lambda run, tasks: lengths.append(len(run)) or Banded(run, tasks))
    return lengths


def standardised(library, x, axis):
    return library.tanh((x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True))


def test_passes_over_the_same_rows_run_together(rng, banded):
    x = T.fmatrix("x")
    f = graphc.function([x], T.nnet.softmax(standardised(T, T.nnet.softmax(x), 1)), device="cpu")
    for shape in [(512, 300), (36, 4099), (1, 7), (211, 500)]:
        value = rng.standard_normal(shape, "float32")
        exact = standardised(np, scipy.special.softmax(value.astype("float64"), 1), 1)
        assert_matches(f(value), scipy.special.softmax(exact, 1), shape)
    assert banded[0] == 3


def test_passes_that_read_other_rows_wait_for_them(rng, banded):
    batch, value = Batch(), rng.normal(size=(600, 600))
    x = batch.input(value)
    readers = [
        lambda a: a[::-1],
        lambda a: a.T,
        lambda a: a[0] + 1,
        lambda a: a.reshape((300, 1200)).T[:600, :1].sum(),
    ]
    for n, reader in enumerate(readers):
        y, expected = T.sin(x + n), np.sin(value + n)
        sums, expected_sums = y.sum(1), expected.sum(1)
        batch.expect(T.nnet.softmax(y), scipy.special.softmax(expected, 1))
        batch.expect(y, expected)
        batch.expect(reader(y) * sums[:, None], reader(expected) * expected_sums[:, None])
        batch.expect(y / sums[::-1, None], expected / expected_sums[::-1, None], tolerance=1e-8)
    batch.run("cpu")
    assert banded


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rows_of_every_awkward_length(rng, dtype):
    batch = Batch()
    for length in (5, 9, 17, 22, 33, 47, 129, 8195):
        value = rng.normal(size=(40, length)).astype(dtype)
        x, exact = batch.input(value), value.astype("float64")
        batch.expect(T.exp(x + x[0]), np.exp(exact + exact[0]), length)
        batch.expect(x > x[0], value > value[0], length)
        batch.expect(T.nnet.softmax(x), scipy.special.softmax(exact, 1), length)
        batch.expect(x.min(1), exact.min(1), length)
    batch.run("cpu")


def test_an_update_in_place_is_applied_once_where_vectors_would_overlap(rng):
    start, x = rng.standard_normal((300, 22), "float32"), T.fvector("x")
    w = graphc.shared(start)
    graphc.function([x], updates={w: w + T.exp(x)}, device="cpu")(np.zeros(22, "float32"))
    np.testing.assert_array_equal(w.get_value(), start + 1)


def test_writes_to_slices_are_split_at_their_edges(rng):
    batch, value = Batch(), rng.normal(size=(6, 40))
    x, expected = batch.input(value), value.copy()
    y = T.inc_subtensor(T.set_subtensor(x[:, 3:20], T.exp(x[:, :17]))[:, 30:10:-1], x[:, 20:])
    expected[:, 3:20] = np.exp(value[:, :17])
    expected[:, 30:10:-1] += value[:, 20:]
    expected[1:4, 39] = 7
    batch.expect(T.set_subtensor(y[1:4, 39], 7), expected)
    assert batch.run("cpu").latest_plan().steps[-1].kernels > 3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_operands_that_are_packed_or_copied_first(rng, dtype):
    batch = Batch()
    for rows, depth, columns in [(256, 300, 131), (512, 37, 70), (203, 600, 50)]:
        a, b = (rng.normal(size=s).astype(dtype) / 8 for s in [(depth, rows), (columns, depth)])
        x, y, exact = batch.input(a), batch.input(b), a.T.astype("float64") @ b.T
        batch.expect(x.T.dot(y.T), exact)
        batch.expect(x[:, 5:200].T.dot(y.T).T + 1, exact[5:200].T + 1)
    batch.run("cpu")


def test_a_loop_packs_its_weights_again_on_each_call(rng):
    h, w, steps = T.dmatrix("h"), T.dtensor3("w"), T.iscalar("steps")

    def layer(weights, state):
        inner, _ = graphc.scan(lambda s: T.tanh(s.dot(weights)), outputs_info=state, n_steps=steps)
        return inner[-1]

    f = graphc.function([h, w, steps], graphc.scan(layer, w, h)[0][-1], device="cpu")
    for count in (3, 1, 3):
        state, weights = rng.normal(size=(5, 37)), rng.normal(size=(2, 37, 37)) / 6
        got = f(state, weights, count)
        for matrix in np.repeat(weights, count, 0):
            state = np.tanh(state @ matrix)
        assert_matches(got, state)


# the images' shape, filters, their shape, stride, padding, dilation
FEW_CHANNELS_OR_SMALL_MAPS = [
    ((24, 20, 12, 12), 50, (5, 5), 1, 0, 1),
    ((6, 3, 63, 70), 64, (7, 7), 2, 3, 1),
    ((7, 1, 90, 100), 80, (3, 4), 3, 1, 2),
    ((5, 2, 40, 50), 40, (3, 3), 1, 4, 1),
]


@pytest.mark.parametrize("case", FEW_CHANNELS_OR_SMALL_MAPS, ids=str)
def test_the_images_gradient_by_patches(rng, case):
    shape, filters, kernel, stride, padding, dilation = case
    x, w, g = T.dtensor4("x"), T.dtensor4("w"), T.dtensor4("g")
    y = T.nnet.conv2d(x, w, border_mode=padding, subsample=(stride,) * 2, filter_dilation=(dilation,) * 2)
    f = graphc.function([x, w, g], T.grad(None, x, known_grads={y: g + 1}), device="cpu")
    for more in (2, 7):
        images = torch.zeros(shape[0] * more, *shape[1:], dtype=torch.float64, requires_grad=True)
        weights = rng.normal(size=(filters, shape[1], *kernel))
        out = torch.conv2d(images, torch.tensor(weights).flip(2, 3), None, stride, padding, dilation)
        out.backward(torch.tensor(slope := rng.normal(size=out.shape)) + 1)
        assert_matches(f(images.detach().numpy(), weights, slope), images.grad.numpy())
        assert "by patches" in str(f.latest_plan())


def test_a_large_result_is_reused_only_when_no_view_of_it_is_left():
    x = T.dscalar("x")
    f = graphc.function([x], T.alloc(x, 400, 400), device="cpu")
    first = f(1)
    address, corner = first.ctypes.data, first[:2, :2].T
    del first
    second, third = f(2), f(3)
    assert (corner == 1).all() and (second == 2).all() and (third == 3).all()
    assert second.flags.writeable and second.flags.c_contiguous
    del corner
    gc.collect()
    assert f(4).ctypes.data == address and (second == 2).all()


def test_a_single_run_is_not_cut_into_bands(rng):
    """One task copies all of the hidden row, so it must not start before the others have made it."""
    x, w, v = T.fmatrix("x"), T.fmatrix("w"), T.fmatrix("v")
    f = graphc.function([x, w, v], T.tanh(x.dot(w.T)).dot(v.T), device="cpu")
    w, v = (rng.normal(0, 0.02, shape).astype("float32") for shape in [(4096, 2048), (10, 4096)])
    for x in rng.normal(size=(40, 1, 2048)).astype("float32"):
        assert_matches(f(x, w, v), np.tanh(x @ w.T) @ v.T)


def test_a_loop_whose_length_varies_writes_nothing_past_its_end():
    x = T.fvector("x")
    f = graphc.function([x], T.tanh(x), device="cpu")
    f(np.ones(5, "float32"))
    for length in (3, 31, 33, 9000):
        out, values = np.full(length + 200, 7, "float32"), np.zeros(length + 200, "float32")
        ready = f.maker.region.segments[-1].ready({x: values[100:-100]}, f.maker.choice.device)
        ready.runner([values[100:-100]], into=[out[100:-100]])
        assert list(out) == [7] * 100 + [0] * length + [7] * 100
