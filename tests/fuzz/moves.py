"""The ways in which a random graph grows. Each takes the case, and gives a new variable or None."""

from dataclasses import dataclass

import numpy as np

import graphc
import graphc.tensor as T
from graphc.graph.types import DTYPES
from graphc.tensor.signal.pool import pool_2d, pool_3d
from tests.fuzz import arrays

WEIGHTED = []

_UNARY = """abs_ neg sgn sqr sqrt inv exp exp2 expm1 log log2 log1p sin cos tanh arctan arcsinh erf erfc
floor ceil trunc round_half_to_even round_half_away_from_zero isnan isinf invert zeros_like ones_like"""
_UNARY = [getattr(T, name) for name in _UNARY.split()]
_UNARY += [T.nnet.relu, T.nnet.relu, T.nnet.sigmoid, T.nnet.softplus, T.nnet.elu, T.nnet.hard_sigmoid]
_BINARY = "add add add sub sub mul mul mul true_div int_div mod pow maximum minimum lt ge eq neq and_ or_ xor"
_BINARY = [getattr(T, name) for name in _BINARY.split()]
# What the rules look for, and its near misses.
_IDIOMS = [
    lambda a, b: T.log(1 + a),
    lambda a, b: T.log(1 - a),
    lambda a, b: T.log(1 + T.exp(a)),
    lambda a, b: T.exp(a) - 1,
    lambda a, b: b / (1 + T.exp(a)),
    lambda a, b: T.exp(a) / (1 + T.exp(a)),
    lambda a, b: T.log(T.nnet.sigmoid(a)),
    lambda a, b: T.log(1 - T.nnet.sigmoid(a)),
    lambda a, b: T.log(T.exp(a) + T.exp(b)),
    lambda a, b: T.log(T.exp(a).sum(-1)),
    lambda a, b: T.exp(a) / T.exp(a).sum(-1, keepdims=True),
    lambda a, b: T.log(T.nnet.softmax(a).T),
    lambda a, b: T.log(T.erfc(a)),
    lambda a, b: (a.T * T.as_tensor_variable(b).T).T + a,
    lambda a, b: T.neg(-a) * 1 - 0,
    lambda a, b: a**2 + a**3,
    lambda a, b: a**0.5,
    lambda a, b: a**-1,
    lambda a, b: a**-0.5 + a**-2 + a**4,
    lambda a, b: a / 1,
    lambda a, b: a / a + 0 * b,
    lambda a, b: T.switch(1, a, b),
    lambda a, b: T.ones_like(a) * b,
    lambda a, b: a - a.mean(0),
]


def move(weight):
    return lambda function: WEIGHTED.extend([function] * weight) or function


@dataclass
class Positions:
    """Draws indices, labels and counts."""

    low: int
    high: int
    is_size: bool = False  # so an extreme would only ask for memory

    def __call__(self, rng, shape, dtype):
        limits = np.iinfo(dtype)
        low, high = max(self.low, limits.min), min(self.high, limits.max)
        return np.array(rng.integers(low, max(high, low + 1), shape), dtype)


def _is_float(x):
    return x.dtype.startswith("float")


def _ranked(c):
    return x if (x := c.pick(lambda x: x.ndim)) is not None else c.new([c.choice(c.sizes)])


def _axis(c, x):
    return c.between(-x.ndim, x.ndim - 1)


def _integer(c, shape, *limits):
    dtypes = ["int64", "int32", "int8", *["uint8", "uint64"] * (limits[1] > 0)]
    return c.new(shape, c.choice(dtypes), Positions(*limits))


@move(10)
def unary(c):
    return c.choice(_UNARY)(c.pick())


@move(14)
def binary(c):
    operands = [x := c.pick(), c.partner(x)]
    return c.choice(_BINARY)(*operands[:: c.choice([1, -1])])


@move(6)
def idiom(c):
    return c.choice(_IDIOMS)(x := _ranked(c), c.partner(x))


@move(3)
def select(c):
    x = c.pick()
    a, b = c.partner(x), c.partner(x)
    return c.choice([T.clip, T.switch, lambda x, a, b: T.switch(x > a, x, b)])(x, a, b)


@move(4)
def cast(c):
    return c.pick().astype(c.choice(DTYPES))


@move(5)
def shuffle(c):
    x = c.pick()
    order = [int(a) for a in c.rng.permutation(x.ndim) if not (x.broadcastable[a] and c.chance(0.5))]
    if c.chance(0.3):
        order.insert(c.between(0, len(order)), "x")
    return x.dimshuffle(order)


@move(4)
def reshape(c):
    x = _ranked(c)
    sizes = [x.shape[int(axis)] for axis in c.rng.permutation(x.ndim)]
    if c.chance(0.3):
        sizes = [c.choice([n for n in range(1, 9) if np.prod(c.shape(x)) % n == 0]), -1][:: c.choice([1, -1])]
    elif c.chance(0.5):
        sizes = [*sizes[: c.between(0, x.ndim - 1)], -1]
    return x.flatten(c.between(1, x.ndim)) if c.chance(0.2) else x.reshape(sizes)


def _key(c, x):
    def bound(n):
        if c.chance(0.55):
            return None
        if c.chance(0.25):
            return _integer(c, (), -n - 1, n + 2) if c.chance(0.5) else x.shape[0] // 2
        return c.between(-n - 1, n + 1)

    def part(n):
        if n and c.chance(0.15):
            return c.between(-n, n - 1) if c.chance(0.7) else _integer(c, (), -n, n)
        step = (
            _integer(c, (), *c.choice([(-3, 0), (1, 4)]))
            if c.chance(0.05)
            else c.choice([None, None, -1, -1, 2, -2, 3, -3])
        )
        return slice(bound(n), bound(n), step) if c.chance(0.6) else slice(None, None, step)

    return tuple(map(part, c.shape(x)[: c.between(1, x.ndim)]))


def _fancy_key(c, x):
    shape, axis = [arrays.size(c.rng, 17) for _ in range(c.between(1, 2))], c.between(0, x.ndim - 1)
    if c.chance(0.15):
        return c.new(c.shape(x)[: axis + 1]) > 0  # of a leaf, so that no size turns on a rounding
    indices = [_integer(c, shape, -n, n) for n in c.shape(x)[axis : axis + c.between(1, 2)]]
    return (*[slice(None)] * axis, *indices)


@move(9)
def read(c):
    x = _ranked(c)
    return x[(_key if c.chance(0.7) else _fancy_key)(c, x)]


@move(5)
def write(c):
    x = _ranked(c)
    part = x[(_key if c.chance(0.6) else _fancy_key)(c, x)]
    y = T.as_tensor_variable(c.partner(part, x.dtype)).astype(x.dtype)
    return c.choice([T.set_subtensor, T.inc_subtensor])(part, y)


@move(8)
def reduce(c):
    x = _ranked(c)
    axes = [axis for axis in range(x.ndim) if c.chance(0.5)] or None
    folds = [T.sum, T.sum, T.sum, T.mean, T.max, T.min, T.prod, T.var, T.argmax, T.argmin, T.all, T.any]
    return c.choice([*folds, T.logsumexp])(x, axes, keepdims=c.chance(0.4))


@move(3)
def along(c):
    x = _ranked(c)
    return c.choice([T.cumsum, T.cumsum, T.cumprod, T.sort, T.argsort])(x, axis=_axis(c, x))


@move(2)
def softmax(c):
    return c.choice([T.nnet.softmax, T.nnet.logsoftmax])(_ranked(c))


@move(2)
def cross_entropy(c):
    """Its usual spellings, and those in which the labels or the rows broadcast."""
    x = c.pick(lambda x: x.ndim == 2 and _is_float(x))
    x = c.new([arrays.size(c.rng, 17), c.between(1, 9)], "float32") if x is None else x
    rows, classes = c.shape(x)
    labels, p = _integer(c, [c.choice([rows, rows, 1, 3])], -int(c.chance(0.3)), classes), T.nnet.softmax(x)
    each = T.arange(c.choice([labels.shape[0], x.shape[0], p.shape[0], rows, 1]))
    return c.choice(
        [
            lambda: T.nnet.categorical_crossentropy(p, labels),
            lambda: T.log(p)[each, labels],
            lambda: T.log(p[each, labels]),
            lambda: (c.partner(x) * T.log(p)).sum(c.choice([1, None, 0])),
        ]
    )()


@move(4)
def join(c):
    x = _ranked(c)
    axis, shape = _axis(c, x), list(c.shape(x))
    shape[axis] = arrays.size(c.rng, 8)
    parts = [c.choice([x, x[::-1], c.new(shape, x.dtype)]) for _ in range(c.choice([1, 1, 2, 9]))]
    return T.stack([x, x[::-1]], axis) if c.chance(0.2) else T.concatenate([*parts, x], axis)


@move(3)
def repeat(c):
    x, count = _ranked(c), c.between(0, 3)
    return c.choice(
        [
            lambda: T.alloc(x, count, *x.shape),
            lambda: T.tile(x, count),
            lambda: T.repeat(x, count, _axis(c, x)),
            lambda: T.roll(x, c.between(-5, 5), _axis(c, x)),
            lambda: x + T.arange(x.shape[-1], dtype=c.choice(["int64", "int8", "float32"])),
            lambda: x * x.shape[0],
            lambda: T.triu(x, c.between(-2, 2)) if x.ndim == 2 else None,
            lambda: T.diagonal(x, c.between(-2, 2)) if x.ndim > 1 else None,
        ]
    )()


@move(6)
def product(c):
    x = _ranked(c)
    shape, columns = c.shape(x), [arrays.size(c.rng, 67)] * c.chance(0.8)
    if x.ndim == 3 and c.chance(0.6):
        return T.batched_dot(x, c.new([shape[0], shape[2], *columns], x.dtype))
    if x.ndim == 2 and c.chance(0.3):
        return x.dot(x.T) if c.chance(0.5) else x.T.dot(x)
    return T.dot(x, c.new([shape[-1], *columns], x.dtype if c.chance(0.8) else None))


def _images(c, rank):
    if (x := c.pick(lambda x: x.ndim == rank + 2 and _is_float(x))) is not None and c.chance(0.8):
        return x
    if c.large and rank == 2:
        return c.new(
            [c.between(1, 4), c.choice([3, 16, 32, 40]), c.between(12, 30), c.between(12, 30)], "float32"
        )
    sides = [c.choice([1, 3, 5, 6, 7, 8, 11, 13][: 8 if rank == 2 else 4]) for _ in range(rank)]
    dtype = c.choice(["float32", "float32", "float64"])
    return c.new([arrays.size(c.rng, 3), c.choice([1, 2, 3, 4, 6, 8, 17]), *sides], dtype)


@move(6)
def convolve(c):
    x = _images(c, rank := c.choice([2, 2, 2, 2, 3]))
    channels = c.shape(x)[1]
    groups = c.choice([1, 1, 1, *(n for n in range(1, channels + 1) if channels % n == 0)])
    window = [c.choice([1, 2, 3, 3, 3, 5 if rank == 2 else 1]) for _ in range(rank)]
    filters = groups * c.choice([1, 2] if groups > 2 else [24, 32, 64] if c.large else [1, 2, 3, 8])
    w = c.new([filters, channels // groups, *window], x.dtype)
    return (T.nnet.conv2d if rank == 2 else T.nnet.conv3d)(
        x,
        w,
        border_mode=c.choice(["valid", "half", "full", tuple(c.between(0, 3) for _ in window)]),
        subsample=[c.choice([1, 1, 2, 3]) for _ in window],
        filter_flip=c.chance(0.5),
        filter_dilation=[c.choice([1, 1, 1, 2]) for _ in window],
        num_groups=groups,
    )


@move(4)
def pool(c):
    rank = c.choice([2, 2, 2, 3])
    x = c.pick(lambda x: x.ndim >= rank and _is_float(x))
    window, whole = [c.between(1, 6 - rank) for _ in range(rank)], c.chance(0.7)
    stride = [c.between(1, 4) for _ in window] if c.chance(0.6) else None
    pad = [c.between(0, n - 1) * whole * c.chance(0.5) for n in window]
    mode = c.choice(["max", "max", "sum", "average_inc_pad", "average_exc_pad"])
    x = _images(c, rank) if x is None else x
    return (pool_2d if rank == 2 else pool_3d)(x, window, whole, stride, pad, mode)


@move(3)
def normalise(c):
    """Statistics that come back to their rows, or to others."""
    x = _ranked(c)
    axes = [axis for axis in range(x.ndim) if c.chance(0.6 if axis else 0.2)] or [x.ndim - 1]
    if c.chance(0.2):
        scale = T.ones_like(x.sum(axes))
        return T.nnet.bn.batch_normalization_train(x, scale, scale / 2, tuple(axes), 0.1)[c.between(0, 2)]
    fold = c.choice([T.mean, T.mean, T.sum, T.max])
    centred = x - fold(x, axes, keepdims=True)
    spread = T.sqr(c.choice([x, centred])).mean(axes, keepdims=True)
    return c.choice(
        [centred / T.sqrt(spread + 1), (centred * spread).sum(axes), centred.T * spread.sum(), spread]
    )


@move(3)
def layer(c):
    """A convolution with what fuses into it across elements."""
    x, filters, groups = _images(c, 2), c.choice([3, 8, 17]), 1
    if c.chance(0.3):
        groups, each = c.choice([8, 16, 19]), c.between(1, 2)
        x, filters = c.new([2, groups * each, 6, c.between(3, 9)], x.dtype), groups * c.between(1, 3)
    elif c.chance(0.2):  # planes
        groups = filters = c.between(1, 3)
        x = c.new([2, groups, c.between(2, 9), c.choice([15, 16, 21])], x.dtype)
    w, bias = (
        c.new([filters, c.shape(x)[1] // groups, 3, c.choice([1, 3])], x.dtype),
        c.new([filters], x.dtype),
    )
    y = T.nnet.conv2d(x, w, border_mode="half", subsample=(c.between(1, 2), 1), num_groups=groups)
    y = c.choice([T.nnet.relu, graphc.nn.ReLU(), T.tanh, T.neg])(y + bias[None, :, None, None])
    window = c.between(1, 3), c.between(1, 2)
    return c.choice(
        [
            lambda: pool_2d(y, window, c.chance(0.8), mode=c.choice(["max", "max", "sum"])),
            lambda: graphc.nn.MaxPool2d(window)(y),
            lambda: y * y.sum((0, 2, 3), keepdims=True) + (y * y).mean((0, 2, 3), keepdims=True),
            lambda: T.nnet.bn.batch_normalization_train(y, bias, bias, "spatial", 0.1)[0],
            lambda: T.concatenate([y, T.nnet.conv2d(y, w[:, :1, :1, :1].dimshuffle(1, 0, 2, 3))], 1),
        ]
    )()


@move(2)
def attend(c):
    x = c.pick(lambda x: x.ndim in (2, 3) and _is_float(x) and max(c.shape(x)) < 140)
    q = c.new([2, c.choice([3, 17, 66]), arrays.size(c.rng, 9)], "float32") if x is None else x
    *batch, _, width = c.shape(q)
    k = q if c.chance(0.4) else c.new([*batch, arrays.size(c.rng, 100), width], q.dtype)
    scores = T.matmul(T.tanh(q), T.tanh(k).swapaxes(-1, -2))
    if c.chance(0.6):
        scores = T.switch(
            T.arange(k.shape[-2]) <= T.arange(q.shape[-2])[:, None], scores / 2, -np.float32(np.inf)
        )
    return T.matmul(T.nnet.softmax(scores, -1), T.sin(k))


@move(3)
def loop(c):
    x = _ranked(c)
    first, mix = T.zeros(list(x.shape)[1:], x.dtype), c.choice([T.add, T.maximum, T.mul])
    w = c.new([c.shape(x)[-1]] * 2, x.dtype) if x.ndim > 1 and c.shape(x)[-1] < 70 and c.chance(0.5) else None

    def step(row, t, state):
        new = mix(row, state if w is None else T.tanh(state.dot(w))).astype(x.dtype)
        new = T.patternbroadcast(new, first.broadcastable)
        return (new, graphc.until(t == c.seed % 5)) if stops else new  # no size may turn on a rounding

    stops = c.chance(0.15)
    rows, _ = graphc.scan(step, [x, T.arange(x.shape[0])], first, go_backwards=c.chance(0.3))
    return rows[-1] if c.chance(0.3) else rows


@move(2)
def loop_with_taps(c):
    """With two taps, an invariant, an output that is no state, and a count that may come from data."""
    x = _ranked(c)
    scale, first = (
        c.partner(x[0], x.dtype) if c.shape(x)[0] else 2,
        T.zeros([2, *list(x.shape)[1:]], x.dtype) + 1,
    )

    def step(row, before, last):
        new = T.patternbroadcast((row * scale - before + last).astype(x.dtype), last.broadcastable)
        return new, (last * row).sum()

    steps = _integer(c, (), 0, c.shape(x)[0] + 1) if c.chance(0.4) else None
    results, _ = graphc.scan(step, x, [{"initial": first, "taps": [-2, -1]}, None], n_steps=steps)
    return c.choice(results)[c.choice([slice(None), slice(-2, None), slice(None, None, -1)])]


@move(2)
def loop_of_products(c):
    """Some can be taken out of the loop: one with a row, one that is only returned, and a sum of them."""
    steps, batch, width, units = (arrays.size(c.rng, 7) for _ in range(4))
    x = c.pick(lambda x: x.ndim == 3 and _is_float(x) and max(c.shape(x)) < 70)
    x = c.new([steps, batch, width], "float32") if x is None else x
    w, u = c.new([c.shape(x)[2], units], x.dtype), c.new([units, units], x.dtype)
    view = c.choice(
        [lambda r: r, lambda r: r[::-1], lambda r: r.T.T * 2, lambda r: r[:, ::-1].reshape(r.shape)]
    )

    def step(row, h, total):
        new = T.unbroadcast(T.tanh(view(row).dot(w) + h.dot(u)), 0, 1)
        return new, T.unbroadcast(total + row.T.dot(new), 0, 1), new.dot(u)

    first = [T.unbroadcast(T.ones([n, w.shape[1]], x.dtype), 0, 1) for n in (x.shape[1], x.shape[2])]
    results, _ = graphc.scan(step, x, [*first, None], go_backwards=c.chance(0.3))
    return c.choice(results)[c.choice([slice(None), slice(-2, None), -1])]


@move(5)
def composite(c):
    """Functions that are built from several ops."""
    x, n = _ranked(c), c.between(0, 4)
    axis, flat = _axis(c, x), x.flatten()
    return c.choice(
        [
            lambda: T.extra_ops.diff(x, c.between(1, 2), axis),
            lambda: T.tensordot(x, x, [[axis], [axis]]) if np.prod(c.shape(x)) < 300 else None,
            lambda: T.outer(flat[:9], flat[::-1][:40]),
            lambda: T.take(x, _integer(c, [n], -9, 9), axis, c.choice(["wrap", "clip"])),
            lambda: T.topk(x, n + 1, axis, sorted=True),
            lambda: T.searchsorted(T.sort(flat), flat[:50], c.choice(["left", "right"])),
            lambda: T.extra_ops.to_one_hot(_integer(c, [n], 0, 5), 5),
            lambda: T.bincount(_integer(c, [n], 0, 9, True), minlength=n + 1),
            lambda: T.split(x, [n, x.shape[axis] - n], 2, axis)[c.between(0, 1)],
            lambda: T.repeat(x, _integer(c, [c.shape(x)[axis]], 0, 3, True), axis),
            lambda: T.nonzero(c.new(c.shape(x)))[-1],
            lambda: T.unbroadcast(x, *range(x.ndim)),
            lambda: T.std(x, axis) + T.ptp(x, axis),
            lambda: T.sum(x, axis, c.choice(DTYPES[1:])),
            lambda: x[:: n + 1].shape,
            lambda: graphc.gradient.grad_clip(x, -0.5, 0.5) if _is_float(x) else None,
            lambda: T.nnet.bn.batch_normalization_train(x, T.ones_like(x[:1]), x[:1], [0])[0],
        ]
    )()


@move(1)
def ctc(c):
    frames, batch, symbols = arrays.size(c.rng, 17), arrays.size(c.rng, 4), c.between(2, 6)
    scores = c.new([frames, batch, symbols], c.choice(["float32", "float64"]))
    labels = c.new([batch, arrays.size(c.rng, 4)], "int32", Positions(1, symbols))
    return T.nnet.ctc_loss(scores, labels, c.new([batch], "int32", Positions(frames // 2, frames + 1)))
