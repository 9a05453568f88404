"""float16 and bfloat16 as tensor types, against PyTorch, NumPy and ml_dtypes."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import graphc
import graphc.tensor as T
from graphc import checkpoints, nn
from graphc.tensor.random import MRG_RandomStreams
from graphc.tensor.signal.pool import pool_2d
from tests.support import run_python

halves = pytest.mark.parametrize("half", ["float16", "bfloat16"])
F = torch.nn.functional


def wide(x):
    return x.detach().float().numpy() if isinstance(x, torch.Tensor) else np.asarray(x, "float32")


def as_torch(x):
    return torch.tensor(wide(x)).to(getattr(torch, x.dtype.name))


def step_of(half):
    return float(ml_dtypes.finfo(half).eps)


@halves
def test_every_half_widens_exactly_and_floats_round_to_the_nearest_even(device, half, rng):
    every = np.arange(2**16, dtype="uint16").view(half)
    values = np.sort(wide(every)[np.isfinite(wide(every))]).astype("float64")
    ties = ((values[1:] + values[:-1]) / 2).astype("float32")[::7]
    beyond = np.float32([65519.996, 65520, 3.3961775e38, 3.4e38, np.inf, -np.inf, np.nan, 1e-45, -0.0])
    odd_nans = np.uint32([0x7F800001, 0xFFFFFFFF]).view("float32")
    floats = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), beyond, odd_nans])
    h, x = T.vector(dtype=half), T.fvector()
    widened, rounded = graphc.function([h, x], [h.astype("float32"), x.astype(half)], device=device)(
        every, floats
    )
    for got, expected in (
        (widened, wide(every)),
        (wide(rounded), wide(torch.tensor(floats).to(getattr(torch, half)))),
    ):
        assert_array_equal(got, expected)
        assert_array_equal(np.signbit(got)[got == 0], np.signbit(expected)[got == 0])


@halves
def test_each_op_rounds_as_in_pytorch_whatever_is_fused(device, half, rng):
    a, b = (rng.normal(size=(5, 24)).astype(half) for _ in range(2))
    formulas = [
        lambda x, y, lib: (x + y) * x - y / (abs(x) + 1),
        lambda x, y, lib: (x * 0.1 + 0.5) * 3,
        lambda x, y, lib: (x * 30000 + x * 30000) / 4,
        lambda x, y, lib: lib.where(x > y, x, lib.maximum(y, x * x)),
        lambda x, y, lib: lib.concatenate([x[::2], y[[4, 0]]], 0).T,
    ]
    x, y = T.matrix(dtype=half), T.matrix(dtype=half)
    results = graphc.function([x, y], [formula(x, y, T) for formula in formulas], device=device)(a, b)
    for got, formula in zip(results, formulas, strict=True):
        assert got.dtype == half
        assert_array_equal(wide(got), wide(formula(as_torch(a), as_torch(b), torch)))


@halves
def test_sums_are_not_taken_in_half_precision(device, half):
    x = T.matrix(dtype=half)
    outputs = [x.sum(0), x.mean(), x.T.dot(x), x.cumsum(0)[-1], (x * 300).var(), (x * 300).norm(2, 0)]
    outputs.append(T.inc_subtensor(x[T.zeros((x.shape[0],), "int32")], x)[0])
    results = graphc.function([x], outputs, device=device)(np.tile(np.array([1, 0], half), (8192, 8)))
    assert [result.dtype for result in results] == [half] * len(outputs)
    expected = [8192, 0.5, 8192, 8192, 150**2, 300 * 8192**0.5, 8193]
    assert_allclose([wide(result).flat[0] for result in results], expected, rtol=step_of(half) / 2)


@halves
def test_a_network_and_its_gradients(device, half, rng):
    values = [(rng.normal(size=shape) / 2).astype(half) for shape in ((4, 8, 6, 6), (8, 8, 3, 3), (72, 5))]
    x, w, v = inputs = [T.TensorType(half, [False] * value.ndim)() for value in values]
    maps = pool_2d(
        T.tanh(T.nnet.conv2d(x, w, border_mode=1, filter_flip=False) / 4), (2, 2), True, mode="sum"
    )
    loss = T.nnet.categorical_crossentropy(T.nnet.softmax(maps.flatten(2).dot(v) / 4), T.arange(4)).mean()
    results = graphc.function(inputs, [loss, *graphc.grad(loss, inputs)], device=device)(*values)
    x, w, v = tensors = [as_torch(value).double().requires_grad_() for value in values]
    maps = 4 * F.avg_pool2d(torch.tanh(F.conv2d(x, w, padding=1) / 4), 2)
    loss = F.cross_entropy(maps.flatten(1) @ v / 4, torch.arange(4))
    for got, expected in zip(results, [loss, *torch.autograd.grad(loss, tensors)], strict=True):
        assert got.dtype == half
        assert np.linalg.norm(wide(got) - wide(expected)) < 3 * step_of(half) * np.linalg.norm(wide(expected))


@halves
def test_a_loop_and_an_update_of_shared_halves(device, half, rng):
    start, rows = (rng.normal(size=shape).astype(half) for shape in ((6,), (5, 6)))
    state, x = graphc.shared(start), T.matrix(dtype=half)
    states, _ = graphc.scan(lambda row, last: last * 0.5 + row, x, state)
    f = graphc.function([x], states, updates={state: states[-1]}, device=device)
    expected = as_torch(start)
    for _ in range(2):
        for got, row in zip(f(rows), as_torch(rows), strict=True):
            assert_array_equal(wide(got), wide(expected := expected * 0.5 + row))
    assert_array_equal(wide(state.get_value()), wide(expected))


@halves
def test_stability_rules_see_through_the_rounding_but_not_through_a_cast(half):
    x = T.matrix(dtype=half)
    picked = T.log(T.nnet.softmax(x)[:, 0])
    outputs = [T.log(1 + T.exp(x)), picked, graphc.grad(picked.sum(), x)]
    outputs.append(T.log(T.nnet.softmax(x.astype("float32")).astype(half).astype("float32")))
    results = graphc.function([x], outputs)(np.array([[-128, 128]], half))
    for got, expected in zip(results, [[[0, 128]], [-256], [[1, -1]], [[-np.inf, 0]]], strict=True):
        assert_array_equal(wide(got), expected)


def test_promotion():
    h, b = T.vector(dtype="float16"), T.vector(dtype="bfloat16")
    pairs = [
        (h + b, "float32"),
        (b + T.fvector(), "float32"),
        (b * T.bvector(), "bfloat16"),
        (b / 3.1, "bfloat16"),
    ]
    pairs += [(b + T.dvector(), "float64"), (T.exp(b), "bfloat16"), (b.sum(dtype="float32"), "float32")]
    pairs += [(graphc.grad(b.astype("float32").sum(), b), "bfloat16")]
    assert [x.dtype for x, _ in pairs] == [dtype for _, dtype in pairs]
    assert graphc.grad((w := T.fvector()).astype("float16").sum(), w).dtype == "float32"
    assert T.eq(b, 0.1).eval({b: np.array([0.1], "bfloat16")}).all()
    for value in (np.float32([1]), np.float16([1])):
        with pytest.raises(graphc.GraphTypeError, match="could lose precision"):
            b.eval({b: value})


@halves
def test_norms_keep_their_statistics_in_float32(half, rng):
    value, x = (rng.normal(size=(3000, 32)) * 50).astype(half), T.matrix(dtype=half)
    layers = {nn.LayerNorm(32, dtype=half): 1, nn.BatchNorm1d(32, dtype=half): 0}
    for layer, axis in layers.items():
        exact, got = wide(value).astype("float64"), layer(x).eval({x: value})
        expected = (exact - exact.mean(axis, keepdims=True)) / exact.std(axis, keepdims=True)
        assert got.dtype == half
        assert_allclose(wide(got), expected, rtol=step_of(half), atol=1e-5)


@halves
def test_they_pass_through_dlpack_and_checkpoints(device, half, tmp_path):
    from safetensors.torch import load_file

    tensor, x = torch.randn(3, 4).to(getattr(torch, half)), T.matrix(dtype=half)
    for keep in (False, True):
        result = graphc.function([x], -x, device=device, keep_on_device=keep)(tensor.T)
        assert torch.equal(torch.from_dlpack(result.__dlpack__(dl_device=(1, 0))), -tensor.T)
    weights, again = graphc.shared(tensor), graphc.shared(np.zeros((3, 4), half))
    checkpoints.save({"w": weights}, tmp_path / "half.safetensors")
    checkpoints.load({"w": again}, tmp_path / "half.safetensors")
    assert torch.equal(load_file(tmp_path / "half.safetensors")["w"], tensor)
    assert torch.equal(torch.from_dlpack(again.get_value()), tensor)
    assert type(pickle.loads(pickle.dumps(again.get_value()))) is np.ndarray


def test_a_fresh_process_imports_ml_dtypes_only_for_bfloat16(tmp_path):
    x = T.vector(dtype="bfloat16")
    (tmp_path / "f").write_bytes(pickle.dumps(graphc.function([x], (x * x).astype("float32"))))
    program = f"""
import pickle, sys, graphc
assert "ml_dtypes" not in sys.modules
assert pickle.load(open({str(tmp_path / "f")!r}, "rb"))([3]) == 9
"""
    run_python("-c", program, flags="device=numpy")


@halves
def test_debug_mode_and_the_nan_guard(native, half, rng):
    x, value = T.matrix(dtype=half), rng.normal(size=(9, 16)).astype(half)
    y = T.exp(T.tanh(x.dot(x.T)) * x[:, :9])
    assert np.isfinite(wide(graphc.function([x], y, "debug", device=native)(value))).all()
    with pytest.raises(graphc.NanError, match="exp"):
        graphc.function([x], T.exp(x), "nan_guard", device=native)(value + np.array(200, half))


@halves
def test_losses_are_rounded_only_at_their_end(half):
    x, labels = T.matrix(dtype=half), np.zeros(70000, "int64")
    got = nn.CrossEntropyLoss()(x, labels).eval({x: np.zeros((len(labels), 2), half)})
    assert got.dtype == half and got == np.array(np.log(2), half)
    errors = np.array([[300] + [0] * 9], half)
    assert nn.MSELoss()(x, errors * 0).eval({x: errors}) == np.array(9000, half)


@halves
@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_an_optimiser_of_halves_computes_in_float32(half, name):
    slopes = np.array([1e-4, 0, -3], half)
    p, twin = nn.Parameter([1, 1, 1], half), torch.ones(3, requires_grad=True)
    graphc.function([], [], updates=getattr(graphc.optim, name)([p], 0.05).updates([T.constant(slopes)]))()
    twin.grad = torch.tensor(wide(slopes))
    getattr(torch.optim, name)([twin], 0.05).step()
    assert_array_equal(wide(p.get_value()), wide(wide(twin).astype(half)))


@halves
def test_layers_draws_and_selections_take_halves(half, rng):
    model = nn.Sequential(
        nn.Embedding(9, 4, dtype=half), nn.Linear(4, 3, dtype=half), nn.BatchNorm1d(3, dtype=half)
    )
    y = graphc.function([], model(np.arange(9)))()
    assert y.dtype == half and abs(wide(y).mean(0)).max() < 0.02
    assert_array_equal(np.sort(wide(T.topk(T.constant(y), 2, sorted=False).eval())), np.sort(wide(y))[:, 1:])
    draws = wide(MRG_RandomStreams(1).uniform((50000,), dtype=half).eval())
    assert 0.99 < draws.max() < 1
    ones = np.ones((1, 1, 3), half)
    assert torch.from_dlpack(graphc.Convolution().forward(ones, ones)) == 3
