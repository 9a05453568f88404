"""Each op as ONNX Runtime computes it from a saved file, against graphc's NumPy reference."""

import contextlib
import itertools

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.graph.traversal import toposort
from graphc.graph.types import DTYPES
from graphc.ifelse import ifelse
from graphc.ops.elemwise import SCALAR_OPS
from graphc.ops.pool import MODES, MaxPool, SumPool, Windows
from graphc.tensor.checks import Assert
from graphc.tensor.nnet.neighbours import images2neibs
from tests.onnx.saving_support import Saved, check

REFUSED = {"threefry", "count_quantile"}
FLOATS = [0, 1e-20, 1e-9, 1e-4, 0.1, 0.49, 0.5, 0.9, 0.999, 1, 1.5, 2, 2.5, 3, 7.3, 20, 30, 80, 1e12, np.inf]


def numbers(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype.startswith("float"):
        return np.array([*FLOATS, *(-x for x in FLOATS[1:]), np.nan], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([n for n in (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, high - 1, high) if n >= low], dtype)


@pytest.mark.parametrize("name", sorted(set(SCALAR_OPS) - REFUSED))
def test_an_elementwise_function_in_each_dtype(name, tmp_path):
    op, inputs, outputs, arguments = SCALAR_OPS[name], [], [], []
    for dtype in ("float32", "float64") if name == "relu_grad" else DTYPES:
        with contextlib.suppress(graphc.GraphTypeError):
            if op.signature(*[dtype] * op.arity)[0][-1] != dtype:
                continue  # it is cast to another of these
            own = [T.vector(dtype=dtype) for _ in range(op.arity)]
            grid = np.array(list(itertools.product(numbers(dtype), repeat=op.arity)), dtype)
            if name == "zeta":
                grid = grid[(grid[:, 0] > 1) & (grid[:, 0] < 10) & (grid[:, 1] > 1e-5) & (grid[:, 1] < 100)]
            outputs.append(op(*own))
            inputs += own
            arguments += list(grid.T.copy())
    f = graphc.function(inputs, outputs)
    for got, expected in zip(Saved.of(f, tmp_path)(*arguments), f(*arguments), strict=True):
        assert got.dtype == expected.dtype
        if got.dtype.kind != "f":
            np.testing.assert_array_equal(got, expected)
            continue
        # Only the absolute error is small in these, which cancel, and in the runtime's own sigmoid.
        is_absolute = name in ("gammaln", "psi", "j0", "j1", "logaddexp", "gammaincc")
        is_absolute |= name == "sigmoid" and got.itemsize == 4
        limits = np.finfo(got.dtype)
        relative = 2e-6 if got.itemsize == 4 else 1e-12
        np.testing.assert_allclose(got, expected, relative, 64 * limits.eps if is_absolute else limits.tiny)


def test_formulas_are_written_in_their_stable_forms(tmp_path):
    x = T.fmatrix("x")
    outputs = [
        T.log(1 + T.exp(x)),
        T.log(T.nnet.softmax(x)),
        T.log(T.exp(x).sum(1)),
        T.log(T.nnet.sigmoid(x)),
    ]
    logits = np.array([[1000, -1000, 0]], "float32")
    saved = check(tmp_path, [x], outputs, [logits])
    assert all(np.isfinite(y).all() for y in saved(logits))


def _block():
    a = T.ftensor3()
    return graphc.OpFromGraph([a], [a * 2, a.sum(0)])


# Of a float32 tensor x with three axes of two or more elements, and a vector i of indices from -2 to 1.
CASES = {
    "dimshuffle": lambda x, i: [x.dimshuffle(2, "x", 0, 1), x.sum(1, keepdims=True).dimshuffle(2, 0)],
    "reshape": lambda x, i: [x.reshape((-1, x.shape[1])), x.flatten(), x.flatten(2), x[:0].reshape((3, 0))],
    "shape": lambda x, i: [x.shape, x[1:, ::2].shape, x.size // 4, x.shape[0] - 9],
    "alloc": lambda x, i: [
        T.zeros_like(x),
        T.alloc(x[0], 3, *x[0].shape),
        T.tile(x, (2, 1, 2)),
        T.eye(i.size),
    ],
    "join": lambda x, i: [T.concatenate([x, x[:, :1] * 2, x[:, :0]], 1), T.stack([i, i]), T.roll(x, 1, 2)],
    "arange": lambda x, i: [T.arange(i.size), T.arange(5, i[0], -2), T.arange(0.5, i.size, 0.3)],
    "slices": lambda x, i: [x[1], x[-1, :, 0], x[::-1, 1:], x[:, -9::-1], x[9:0:-2], x[..., -9:9]],
    "symbolic slices": lambda x, i: [x[i[0]], x[i[0] :], x[: i[1], i[0] :: -1], x[:: i[0] * 2 + 1]],
    "set slices": lambda x, i: [
        T.set_subtensor(x[1:, -1], 3),
        T.set_subtensor(x[:, 2:1], 3),
        T.set_subtensor(x[::-2, :, 1::2], -x[::-2, :, 1::2]),
        T.inc_subtensor(x[i[0] :, : i[1]], 1),
        T.inc_subtensor(x[0, 1], x[1, 0]),
    ],
    "gather": lambda x, i: [
        x[i],
        x[:, i],
        x[i, :, i],
        x[i[:, None], i],
        x[i[:1], i],
        x.take(i * 9, 1, "wrap"),
    ],
    "scatter": lambda x, i: [
        T.set_subtensor(x[i], T.arange(i.size).dimshuffle(0, "x", "x")),
        T.inc_subtensor(x[:, i], 1),
        T.inc_subtensor(x[i, i], x[0, 0]),
    ],
    "masks": lambda x, i: [x[x > 0], *T.nonzero(x > 1), T.set_subtensor(x[x > 0], 0), T.repeat(i, i + 2)],
    "sums": lambda x, i: [
        x.sum(),
        x.sum((0, 2)),
        x.prod(1),
        x[:0].sum(0),
        (i + 2**60).sum(),
        (i + 9999).prod(),
    ],
    "means": lambda x, i: [x.mean(1), x.var((0, 1)), x.std(), i.mean(), (x + 1e4).var(0)],
    "extremes": lambda x, i: [x.max(0), x.min(), x.argmax(1), x.argmin((0, 2)), i.astype("uint64").max()],
    "truth": lambda x, i: [(x > 0).all(1), (x > 1).any((0, 1)), x[:0].all(0), (x > 0).max(0), (x > 0).sum()],
    "running": lambda x, i: [x.cumsum(1), x.cumprod(2), x[:, :0].cumprod(1), i.cumsum(), i.cumprod()],
    "sorting": lambda x, i: [
        x.sort(1),
        x.round().argsort(0),
        T.log(x).argsort(),
        i.astype("uint64").argsort(),
    ],
    "top k": lambda x, i: [T.topk(x, 2), T.argtopk(x.astype("float64"), -2, 0)],
    "searching": lambda x, i: [T.extra_ops.searchsorted(i.sort(), i, side) for side in ("left", "right")],
    "distinct": lambda x, i: [T.extra_ops.Unique()(i), T.extra_ops.Unique(axis=0)(x[i])],
    "products": lambda x, i: [
        x.dot(x[0].T),
        T.batched_dot(x, x.dimshuffle(0, 2, 1)),
        T.outer(i, i),
        i.astype("int8").dot(i.astype("int8")),
    ],
    "softmax": lambda x, i: [T.nnet.softmax(x[0]), T.nnet.logsoftmax(x[0]), T.log(T.exp(x).sum((0, 1)))],
    "cross-entropy": lambda x, i: [
        T.nnet.categorical_crossentropy(T.nnet.softmax(x[0, i]), i % 2),
        T.nnet.categorical_crossentropy(T.nnet.softmax(x[0]), abs(x[1])),
        T.nnet.categorical_crossentropy(abs(x[0, i]), i % 2),
    ],
    "attention": lambda x, i: [
        T.batched_dot(
            nn.Softmax(-1)(T.switch(T.tri(x.shape[1]), T.batched_dot(x, x.dimshuffle(0, 2, 1)), -np.inf)), x
        )
    ],
    "batch norm": lambda x, i: list(T.nnet.bn.batch_normalization_train(x, x[0], x[1])),
    "halves": lambda x, i: [
        T.tanh(x.astype("float16"))[::-1].sum(0),
        T.tile(x.astype("bfloat16") * 3, (1, 2, 1))[i].astype("float32"),
    ],
    "casts": lambda x, i: [(x * 9).astype("int8"), x.astype("bool"), i.astype("uint8").astype("float32")],
    "blocks": lambda x, i: [*_block()(x), graphc.recompute(T.tanh)(x), graphc.gradient.grad_clip(x, 0, 1)],
    "checks": lambda x, i: [Assert("never")(x, i.size > 0)],
    "patches": lambda x, i: [images2neibs(x[None], (2, 2), (1, 2), "ignore_borders")],
    "resizing": lambda x, i: [nn.ResizeBilinear(scale_factor=1.7)(x[None]), nn.Upsample((2, 3))(x[None])],
    "gradients": lambda x, i: [
        T.grad(cost, x) for cost in (x.cumprod(1).sum(), T.nnet.relu(x[i]).sum(), T.alloc(x, *x.shape).var())
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_one_file_serves_two_shapes(name, tmp_path, rng):
    x, i = T.ftensor3("x"), T.lvector("i")
    calls = [
        (rng.normal(size=shape).astype("float32"), np.array(index))
        for shape, index in [((2, 3, 4), [-2, 1, 0]), ((5, 4, 3), [1, -1, -1, 0, 1])]
    ]
    check(tmp_path, [x, i], CASES[name](x, i), *calls)


@pytest.mark.parametrize(
    "layer, op",
    [
        (nn.LeakyReLU(0.2), "LeakyRelu"),
        (lambda x: T.nnet.relu(x, np.float32(0.3)), "LeakyRelu"),
        (T.nnet.elu, "Elu"),
        (T.nnet.selu, "Elu"),
        (nn.GELU(), "Erf"),
        (lambda x: T.clip(x, 0, 1), "Clip"),
        (lambda x: nn.Upsample(2)(x), "Resize"),
        (lambda x: x.mean(1), "ReduceMean"),
        (nn.LayerNorm((3, 4)), "LayerNormalization"),
    ],
)
def test_a_layer_becomes_the_op_that_runtimes_know(layer, op, tmp_path, rng):
    for parameter in layer.parameters() if isinstance(layer, nn.Module) else ():
        parameter.set_value(rng.normal(size=parameter.get_value().shape).astype("float32"))
    x = T.ftensor3("x")
    saved = check(tmp_path, [x], layer(x), [rng.normal(size=(2, 3, 4)).astype("float32")])
    assert op in saved.ops and not {"Where", "Cast"} & set(saved.ops)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"border_mode": "half", "filter_flip": False},
        {"border_mode": "full", "subsample": (2, 3)},
        {"border_mode": ((0, 2), (3, 1)), "filter_dilation": (2, 1), "subsample": (1, 2)},
        {"num_groups": 2, "subsample": (2, 2)},
    ],
    ids=str,
)
@pytest.mark.parametrize("filters_vary", [False, True])
def test_a_convolution_and_its_transposes(options, filters_vary, tmp_path, rng):
    filters = rng.normal(size=(6, 4 // options.get("num_groups", 1), 3, 2)).astype("float32")
    x, w = T.ftensor4("x"), T.ftensor4("w") if filters_vary else graphc.shared(filters)
    y = T.nnet.conv2d(x, w, **options)
    calls = [
        [rng.normal(size=shape).astype("float32"), filters][: 1 + filters_vary]
        for shape in [(2, 4, 7, 8), (1, 4, 10, 6)]
    ]
    check(tmp_path, [x, w][: 1 + filters_vary], [y, *T.grad(T.sqr(y).sum(), [x, w])], *calls)


@pytest.mark.parametrize("kind, rank", [(nn.Conv1d, 1), (nn.Conv3d, 3), (nn.ConvTranspose2d, 2)])
def test_a_convolutional_layer(kind, rank, tmp_path, rng):
    x = T.TensorType("float32", [False] * (2 + rank))("x")
    calls = [[rng.normal(size=(2, 2, *[size] * rank)).astype("float32")] for size in (4, 5)]
    check(tmp_path, [x], kind(2, 3, 3, stride=2, padding=1)(x), *calls)


@pytest.mark.parametrize(
    "windows",
    [
        Windows((2, 2), (2, 2), (0, 0), True),
        Windows((2, 3), (2, 3), (0, 0), False),
        Windows((3, 4), (2, 1), (0, 0), False),
        Windows((2, 1), (3, 2), (0, 0), False),
        Windows((3, 3), (2, 2), (1, 2), True),
        Windows((3, 3), (2, 2), (1, 0), False),
        Windows((2, 2), (1, 1), (0, 0), True, (1, 1)),  # Darknet's
        Windows((3,), (2,), (1,), True),
        Windows((2, 2, 2), (1, 2, 1), (1, 0, 0), False),
        Windows((2, 2, 2, 2), (1, 2, 1, 2), (0, 0, 0, 0), True),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_pooling_in_each_mode(windows, dtype, tmp_path, rng):
    x = T.tensor4("x", dtype)
    outputs = [MaxPool(windows)(x), SumPool(windows, "sum")(x)]
    if dtype != "int32":
        outputs += [SumPool(windows, mode)(x) for mode in MODES[2:]]
        outputs += [T.grad(T.sqr(y).sum(), x) for y in outputs]
        outputs.append(T.grad(T.sqr(outputs[4]).sum(), x))
    shapes = [(2, 3, 7, 8), (3, 2, 6, 5)] + [(1, 1, 1, 2)] * (not windows.ignore_border)
    check(tmp_path, [x], outputs, *([rng.integers(-9, 3, shape).astype(dtype)] for shape in shapes))


def test_pooling_maps_that_are_known_to_hold_no_window(tmp_path):
    x = T.fmatrix("x")
    y = MaxPool(Windows((1, 3), (1, 3), (0, 0), True))(x.reshape((1, 1, -1, 2)))
    check(tmp_path, [x], y, [np.ones((3, 2), "float32")])


def test_pooling_in_which_the_first_maximum_wins(tmp_path, rng):
    x = T.ftensor4("x")
    slope = T.grad(T.sqr(nn.MaxPool2d(3, 2, 1)(x)).sum(), x)
    check(
        tmp_path,
        [x],
        [slope, T.grad(T.sqr(slope).sum(), x)],
        [rng.integers(3, size=(2, 2, 5, 6)).astype("f")],
    )


def test_the_gradient_of_attention(tmp_path, rng):
    q, k, v = inputs = [T.ftensor3(name) for name in "qkv"]
    scores = T.switch(T.tri(q.shape[1]), T.batched_dot(q, k.dimshuffle(0, 2, 1)) / 2, -np.inf)
    slopes = T.grad(T.sqr(T.batched_dot(nn.Softmax(-1)(scores), v)).sum(), inputs)
    assert "AttentionGrad" in {node.op.name for node in toposort(slopes)}
    check(tmp_path, inputs, slopes, rng.normal(size=(3, 2, 5, 4)).astype("float32"))


def _nested(x, n):
    return graphc.scan(lambda row: graphc.scan(lambda a, s: a + s, row, np.float32(0))[0], x)[0]


# Of a float32 matrix x and a number of steps n, which is at most its height.
LOOPS = {
    "sequences": lambda x, n: graphc.scan(lambda a, b: (a * b, a.sum()), [x, x[::-1]])[0],
    "steps": lambda x, n: graphc.scan(lambda h: T.tanh(h + x[0]), None, x[1], n_steps=n)[0],
    "backwards": lambda x, n: graphc.scan(lambda a, h: a + h / 2, x, x[0], go_backwards=True, n_steps=n)[0],
    "taps": lambda x, n: graphc.scan(
        lambda a, b, p, q: a * p - b * q, {"input": x, "taps": [-1, 1]}, {"initial": x[:2], "taps": [-2, -1]}
    )[0],
    "until": lambda x, n: graphc.scan(
        lambda h: (h * 2, graphc.until(abs(h).sum() > 20)), None, x[0], n_steps=n
    )[0],
    "reduce": lambda x, n: graphc.reduce(lambda a, h: T.maximum(a, h), x, x[0])[0],
    "nested": _nested,
    "varying shapes": lambda x, n: graphc.scan(lambda k: x[:k].sum(0), T.arange(x.shape[0]))[0],
    "invariant index": lambda x, n: graphc.scan(lambda h: h + x[:n][0], None, x[0], n_steps=n)[0],
    "gradient": lambda x, n: T.grad(graphc.scan(lambda a, h: T.tanh(a * h), x, x[0])[0].sum(), x),
    "ifelse": lambda x, n: ifelse(n > 2, [x[:n], x[0]], [x.T, x[1] * 2]),
    "lazy ifelse": lambda x, n: ifelse(n < x.shape[0], x[T.stack([n])], -x),
    "ifelse in a loop": lambda x, n: graphc.scan(lambda a, h: ifelse(a[0] > 0, h + a, -h), x, x[0])[0],
    "loop in an ifelse": lambda x, n: ifelse(n > 0, _nested(x, n), x),
    "shared by branches": lambda x, n: [ifelse(n > k, y * k, x) for y in [T.exp(x)] for k in range(4)],
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_or_a_branch(name, tmp_path, rng):
    x, n = T.fmatrix("x"), T.lscalar("n")
    calls = [
        (rng.normal(size=shape).astype("float32"), k) for shape, k in [((3, 2), 3), ((9, 4), 8), ((4, 3), 0)]
    ]
    assert {"Loop", "If"} & set(check(tmp_path, [x, n], LOOPS[name](x, n), *calls).ops)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer(kind, tmp_path, rng):
    x = T.ftensor3("x")
    calls = [[rng.normal(size=shape).astype("float32")] for shape in [(5, 2, 3), (2, 4, 3)]]
    check(tmp_path, [x], kind(3, 4, bidirectional=True)(x)[0], *calls)
